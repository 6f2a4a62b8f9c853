"""Parsing of URLs in text, and recognition of their credentials."""

import json
import random
import string

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rayjob.errors import remove_credentials
from rayjob.urls import iter_urls, looks_like_token, remove_logins

URL_FRAGMENTS = ["://", "https", "redis", "password", "simple", "a", "1", *"@:/?&;=#[]'\"\\ \n"]
URL_LIKE_TEXT = st.lists(st.sampled_from(URL_FRAGMENTS), max_size=25).map("".join)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("redis://:hunter2@h", "redis://h"),
        ("https://me:$ecret@h/x", "https://h/x"),
        ("https://:hunter2@h/x", "https://h/x"),
        ("https://me:hun/ter2@h/repo.git@v1", "https://h/repo.git@v1"),
        ("https://me:/hunter2@h", "https://h"),
        ("https://me:hun#te?r2@h/x", "https://h/x"),
        ("postgresql://me:12/34@h:5432/x", "postgresql://h:5432/x"),
        ("mysql+pymysql://me:a@b/c@h/x", "mysql+pymysql://h/x"),
        ("postgresql://me:it's@h/x", "postgresql://h/x"),
        ("postgresql://h/x?password=hunter2&ssl=1", "postgresql://h/x?ssl=1"),
        ("jdbc:sqlserver://h;user=me;Password=hunter2;a=1", "jdbc:sqlserver://h;user=me;a=1"),
        ("(`https://h/a.whl?sv=1&sig=a%2Fb#sha256=0`)", "(`https://h/a.whl?sv=1#sha256=0`)"),
        ("a @ https://h/a.whl?token=x; os_name == 'a'", "a @ https://h/a.whl; os_name == 'a'"),
        ("https://h/a?X-Amz-Credential=a&X-Amz-Signature=b", "https://h/a"),
        ("https://h/a?key=k3Xq9TzLw2Rb7VnA", "https://h/a"),
        ("redis://:a@h1,redis://:b@h2", "redis://h1,redis://h2"),
        ("['https://a:b@h1','https://c:d@h2']", "['https://h1','https://h2']"),
        ("https://proxy/?to=https://me:hunter2@h", "https://proxy/?to=https://h"),
        ("https://h/k3Xq-9TzLw_2Rb7VnA/simple/a/", "https://h/TOKEN/simple/a/"),
    ],
)
def test_credentials_are_removed(text, expected):
    assert remove_credentials(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        "git+https://h:8443/repo.git@v1",
        "git+ssh://git@h/repo.git@v1",
        "https://[::1]/@scope/a",
        "http://h:${PORT}/@scope/a",
        "abfss://container@account/x",
        "postgresql://h:5432/x?user=me@server",
        "mongodb://h1:27017,h2:27017/x?appName=a@b",
        "https://me:${PASSWORD}@h/x?token=${TOKEN}",
        "https://me:$PASSWORD@h/x?token=$TOKEN",
        "https://h/x?page_token=abc",
        "https://h/x?key=name&max_tokens=5&design=a&token=",
        '{"url":"https://h:80","email":"me@h"}',
        "https://h/k3Xq9TzLw2Rb7VnA/data.csv",
        "https://h/simple/averylongpackagename/",
        "https://h/org/3fa85f64-5717-4562-b3fc-2c963f66afa6/_packaging/feed/pypi/simple",
    ],
)
def test_url_without_credentials_is_unchanged(text):
    assert remove_credentials(text) == text


@given(st.text(string.ascii_letters + string.digits + "/?#@:!$&*+,;=%~._-", min_size=1))
def test_any_password_is_removed_from_a_database_url(password):
    assert remove_credentials(f"postgresql://me:x{password}x@h/db") == "postgresql://h/db"


@given(URL_LIKE_TEXT)
def test_parsed_url_is_the_original_text(text):
    for offset, url in iter_urls(text):
        assert text.startswith(url.format_after_scheme(), offset)


@given(st.lists(URL_LIKE_TEXT.map("https://h/x?password={}".format), max_size=3))
def test_redacted_json_is_valid(values):
    assert len(json.loads(remove_credentials(json.dumps(values)))) == len(values)


def test_removing_logins_preserves_the_location():
    location = "h/k3Xq9TzLw2Rb7VnA/simple/a.whl?sig=1"
    assert remove_logins(f"https://me:hunter2@{location}") == f"https://{location}"


@pytest.mark.parametrize(
    "alphabet",
    [
        string.ascii_letters + string.digits + "-_",
        string.ascii_lowercase,
        string.ascii_uppercase,
        "0123456789abcdef",
    ],
)
def test_random_text_is_a_token(alphabet):
    generator = random.Random(0)
    tokens = ["".join(generator.choices(alphabet, k=20)) for _ in range(500)]
    assert [token for token in tokens if not looks_like_token(token)] == []


@pytest.mark.parametrize(
    "alphabet",
    [string.ascii_lowercase + "-_", string.ascii_uppercase + "_", string.ascii_lowercase + "0123-"],
)
@pytest.mark.parametrize(("length", "max_miss_count"), [(20, 10), (32, 2)])
def test_single_case_text_with_separators_is_a_token(alphabet, length, max_miss_count):
    generator = random.Random(0)
    tokens = ["".join(generator.choices(alphabet, k=length)) for _ in range(500)]
    assert sum(not looks_like_token(token) for token in tokens) <= max_miss_count


@pytest.mark.parametrize(
    "segment",
    [
        "pypi-remote-cache",
        "datascienceplatform",
        "pypi-internal-pkgs",
        "py310_cu121_pyt221",
        "onnxruntime-cuda-12",
        "python_packages_proxy",
        "PublicPackages-Nightly",
        "k8s-py3-manylinux2014",
        "rocm-rel-6.2.0rc1",
        "torch-2.1.0+cu121.html",
        "scientific-python-nightly-wheels",
    ],
)
def test_words_and_versions_are_not_a_token(segment):
    assert not looks_like_token(segment)
