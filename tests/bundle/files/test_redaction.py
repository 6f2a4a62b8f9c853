"""Redaction of packaging files."""

import pytest
import tomli
import tomli_w
from hypothesis import given
from hypothesis import strategies as st

from rayjob.bundle.files.redaction import redact_file, redact_run_settings, redact_script

TOKEN = "k3Xq-9TzLw_2Rb7VnA"


def create_pyproject_data(headers):
    return {"tool": {"rayjob": {"clusters": {"a": {"headers": headers}}, "env": {"A": "x"}}}}


@given(st.binary().filter(lambda data: b"://" not in data))
def test_file_without_credentials_is_unchanged(data):
    for name in ("pyproject.toml", "requirements.txt", "uv.lock"):
        assert redact_file(name, data) == data


@pytest.mark.slow
@given(
    headers=st.dictionaries(st.text(min_size=1), st.text().map("x{}".format), min_size=1),
    bom=st.sampled_from(["", "\ufeff"]),
)
def test_literal_http_headers_are_removed(headers, bom):
    text = bom + tomli_w.dumps(create_pyproject_data(headers)).replace("\n", "\r\n")
    redacted = redact_file("pyproject.toml", text.encode())
    assert tomli.loads(redacted.decode()) == create_pyproject_data({})


def test_absolute_lock_path_becomes_relative_unless_pyproject_has_it(tmp_path):
    (tmp_path / "pyproject.toml").write_text('lib = { path = "/mnt/lib" }')
    lock = f'{{ directory = "/mnt/lib" }} {{ editable = "{tmp_path}/other" }}'.encode()
    redacted = redact_file("uv.lock", lock, f"{tmp_path}/uv.lock")
    assert redacted == b'{ directory = "/mnt/lib" } { editable = "other" }'


def test_token_in_index_path_is_replaced():
    lock = b'source = { registry = "https://host/a1B2c3D4e5F6g7H8i9/simple" }'
    assert redact_file("uv.lock", lock) == lock.replace(b"a1B2c3D4e5F6g7H8i9", b"TOKEN")


@pytest.mark.parametrize(
    ("name", "template"),
    [
        ("pyproject.toml", '[[tool.uv.index]]\nurl = "https://host/{}/org/"  # A comment.\n'),
        ("pyproject.toml", "[tool.uv]\nfind-links = [\n  'https://host/{}/links.html',\n]\n"),
        ("pyproject.toml", '[[tool.poetry.source]]\nurl = "https://host/{}"\n'),
        ("pyproject.toml", '[tool.rayjob.env]\nPIP_INDEX_URL = "https://host/{}"\n'),
        ("uv.toml", 'extra-index-url = ["https://host/{}/org"]'),
        ("uv.lock", 'source = {{ registry = "https://host/{0}" }}\nurl = "https://cdn/{0}/a.whl"'),
        ("requirements.txt", "-i https://host/{}/org\nray\n"),
        ("requirements.txt", "--extra-index-url=https://host/{}\n"),
        ("pip.conf", "[global]\nextra-index-url =\n  https://host/{}\n"),
        ("setup.cfg", "[easy_install]\nindex_url = https://host/{}\n"),
    ],
)
def test_token_is_replaced_in_any_index_url(name, template):
    redacted = redact_file(name, template.format(TOKEN).encode())
    assert redacted == template.format("TOKEN").encode()


@pytest.mark.parametrize(
    ("name", "template"),
    [
        ("pyproject.toml", '[tool.app]\ndb = "{0}"\n[tool.rayjob.env]\nDB = "{1}"\n# {1}\n'),
        ("pyproject.toml", 'tool = {{ uv.index-url = "{1}", app = {{ db = "{0}", x = nan }} }}'),
        ("pyproject.toml", '[app]\ndb = "{0}"\n[project]\ndependencies = ["a @ {1}"]\n'),
        ("setup.cfg", "[options]\ndependency_links = {1}\n[alembic]\nurl = {0}\n"),
        ("a-1.dist-info/METADATA", "Name: a\nRequires-Dist: b @ {1}\n\nConnect to {0}\n"),
    ],
)
def test_only_packaging_configuration_is_redacted(name, template):
    url = "postgresql://reader:reader@db/x"
    redacted = redact_file(name, template.format(url, url).encode())
    assert redacted == template.format(url, "postgresql://db/x").encode()


def test_only_packaging_configuration_of_a_script_is_redacted():
    template = """# /// script
# tool.app.db = "{0}"
# [[tool.uv.index]]
# url = "{1}"
# ///
print("{0}")
"""
    url = f"https://me:hunter2@host/{TOKEN}"
    redacted = redact_script(template.format(url, url).encode())
    assert redacted == template.format(url, "https://host/TOKEN").encode()


def test_hashes_and_revisions_in_a_lock_are_unchanged():
    commit = "9fceb02d0ae598e95dc970b74767f19372d61af8"
    lock = f"""
        source = {{ git = "ssh://git@host/a.git?subdirectory=b&rev={commit}#{commit}" }}
        source = {{ registry = "https://host/simple" }}
        sdist = {{ url = "https://files.host/packages/9f/{commit}/a-1.tar.gz" }}
    """.encode()
    assert redact_file("uv.lock", lock) == lock


@pytest.mark.parametrize(
    ("name", "url"),
    [
        ("CACHE", "redis://:hunter2@host"),
        ("DB", "postgresql://me:hun/ter2@host/x"),
        ("DB", "postgresql://host/x?password=hunter2"),
        ("API", "https://me:1234/hunter2@host/x"),
        ("API", "https://me:a@b/hunter2@host/x"),
        ("MAIL", "smtp://me:2024#hunter2@host"),
        ("UV_DEFAULT_INDEX", f"https://host/{TOKEN}/org"),
    ],
)
def test_variable_with_credentials_becomes_a_secret(name, url):
    settings = {"env": {name: url, "DATA": "https://host/data?version=2"}}
    expected = {"env": {"DATA": "https://host/data?version=2"}, "secrets": [name]}
    assert redact_run_settings(settings) == expected
    pyproject = tomli_w.dumps({"tool": {"rayjob": settings}}).encode()
    assert b"hunter2" not in redact_file("pyproject.toml", pyproject)


@pytest.mark.parametrize(
    ("name", "url"),
    [
        ("REGISTRY", "https://host:8080/@scope/pkg"),
        ("REPOSITORY", "git+https://host:8443/repo@v1"),
        ("SOURCE", f"https://host/{TOKEN}/simple/x"),
    ],
)
def test_variable_without_credentials_is_unchanged(name, url):
    assert redact_run_settings({"env": {name: url}}) == {"env": {name: url}}
