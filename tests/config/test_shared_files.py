"""The user's and the system's configuration files."""

import os
from base64 import b64decode
from unittest.mock import patch

import pytest
import tomli
import tomli_w
from hypothesis import given
from hypothesis import strategies as st
from support.manual import extract_samples, read_page
from support.projects import run_cli
from support.servers import HttpServer
from support.settings import load_project_config

import rayjob
from rayjob import ConfigError, RayjobError
from rayjob.cluster.connection import _get_basic_auth_headers
from rayjob.config.address import parse_dashboard_url
from rayjob.config.layers import Layer, Layers
from rayjob.config.loader import Request, load_config

TOKEN = "zq8Xv2Lk9PwT4mRb7Yc1"


@pytest.fixture(autouse=True)
def write_config(tmp_path, monkeypatch):
    """A function that writes the file of the `user` or the `system`, and returns its path."""
    monkeypatch.delenv("RAYJOB_CONFIG", raising=False)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "user"))
    monkeypatch.setenv("XDG_CONFIG_DIRS", f"{tmp_path}/missing:{tmp_path}/system")
    monkeypatch.chdir(tmp_path)

    def write_file(scope, **settings):
        path = tmp_path / scope / "rayjob/config.toml"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(tomli_w.dumps({k.replace("_", "-"): v for k, v in settings.items()}))
        return path

    write_file("system")  # The search for the system's file then never reaches /etc.
    return write_file


def test_config_shows_the_file_of_each_value(write_config, project):
    table = {"address": "head", "num-cpus": 1, "num-gpus": 1, "memory": 1}
    system = write_config("system", default_cluster="prod", clusters={"prod": table})
    user = write_config("user", clusters={"prod": {"num-gpus": 2, "memory": 2}})
    app = project(clusters={"prod": {"memory": 3}})
    shown = app.run_cli("config", "--json").ok.json
    assert shown["cluster"] == {"name": "prod", "reason": f"default-cluster in {system}"}
    assert [shown["settings"][key] for key in ("num-cpus", "num-gpus", "memory")] == [
        {"value": 1, "source": f"{system} [clusters.prod]"},
        {"value": 2, "source": f"{user} [clusters.prod]"},
        {"value": 3, "source": "pyproject.toml [tool.rayjob.clusters.prod]"},
    ]


def test_rayjob_config_replaces_both_files(write_config, monkeypatch):
    write_config("system", clusters={"a": {}})
    write_config("user", clusters={"b": {}})
    monkeypatch.setenv("RAYJOB_CONFIG", str(write_config("other", clusters={"c": {}})))
    assert load_config(Request()).cluster_names == ["c", "local"]
    monkeypatch.setenv("RAYJOB_CONFIG", "missing.toml")
    with pytest.raises(ConfigError, match=r"RAYJOB_CONFIG names /.*missing\.toml"):
        load_config(Request())


def test_paths_are_relative_to_the_file(write_config, project):
    path = write_config("user", clusters={"prod": {"token-file": "token"}})
    assert load_project_config(project()).layers.get_path("token-file") == path.parent / "token"


def test_file_may_have_a_bom_and_crlf(write_config):
    write_config("user").write_bytes(b'\xef\xbb\xbf[clusters.a]\r\naddress = "head"\r\n')
    assert load_config(Request()).settings.address == "head"


def test_sample_in_the_manual_is_valid(write_config):
    (sample,) = extract_samples(read_page("how-to/teams.md"), "toml")
    write_config("user").write_text(sample)
    config = load_config(Request(cluster="prod"))
    config.check_required_version()
    assert config.settings.store == tomli.loads(sample)["clusters"]["prod"]["store"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("[tool.rayjob.clusters.a]", "omit `tool.rayjob`"),
        ("require-clean = true", r"into a \[clusters.NAME\]"),
        ("[cluster.a]", "did you mean `clusters`"),
        ("[clusters.a]\nadress = 'head'", "did you mean `address`"),
        ("clusters = [", "not valid TOML"),
        ("default-cluster = 'a'", "`a`, which is not defined"),
        ("required-version = 'new'", "expected a version"),
        ("required-version = '>=99'\nfuture-key = 1", "`required-version` is >=99"),
    ],
)
def test_invalid_file_is_named(write_config, text, expected):
    path = write_config("user")
    path.write_text(text)
    with pytest.raises(ConfigError, match=expected) as raised:
        load_config(Request())
    assert str(path) in raised.value.message


@pytest.mark.parametrize(
    ("settings", "ray_address", "expected_address"),
    [
        ({}, "", "dev"),
        ({}, "variable", "variable"),
        ({"default-cluster": "prod"}, "variable", "prod"),
        ({"clusters": {"own": {"address": "own"}}}, "", "own"),
        ({"clusters": {"prod": {"address": "own"}}}, "", "own"),
        ({"clusters": {"prod": {"num-gpus": 1}}}, "", "dev"),
    ],
)
def test_default_of_the_files_has_the_lowest_precedence(
    write_config, project, monkeypatch, settings, ray_address, expected_address
):
    clusters = {"dev": {"address": "dev"}, "prod": {"address": "prod"}}
    write_config("user", default_cluster="dev", clusters=clusters)
    monkeypatch.setenv("RAY_ADDRESS", ray_address)
    assert load_project_config(project(**settings)).settings.address == expected_address


@pytest.mark.parametrize(("address", "expected"), [("http://head:8265/", "TOKEN"), ("other", None)])
def test_credentials_stay_with_their_address(write_config, project, address, expected):
    write_config("user", clusters={"prod": {"address": "head", "token-env": "TOKEN"}})
    app = project(clusters={"prod": {"address": address}})
    assert load_project_config(app).settings.token_env == expected


def test_script_uses_a_cluster_without_its_extras(write_config, tmp_path):
    write_config("user", clusters={"a": {}, "gpu": {"address": "head", "extras": ["gpu"]}})
    header = '# /// script\n# [tool.rayjob]\n# default-cluster = "gpu"\n# ///\n'
    (tmp_path / "job.py").write_text(header)
    settings = load_config(Request(job="job.py")).settings
    assert (settings.address, settings.extras) == ("head", [])
    assert load_config(Request()).cluster.name == "gpu"


@pytest.mark.parametrize(
    "selection", [{"cluster": "prod"}, {"cluster": "alias"}, {"address": "http://u:p@head:8265/"}]
)
def test_project_and_flags_cannot_turn_a_policy_off(write_config, project, selection):
    enabled = {"require-clean": True, "strict-pins": True}
    disabled = dict.fromkeys(enabled, False)
    path = write_config("system", clusters={"prod": {"address": "head", **enabled}})
    write_config("user", clusters={"prod": disabled})
    app = project(clusters={"prod": disabled, "alias": {"address": "head:8265", **disabled}})
    config = load_project_config(app, flags=disabled, **selection)
    assert config.settings.require_clean and config.settings.strict_pins
    origins = [layer.origin for layer in config.layers.find_layers("strict-pins")]
    assert origins == [f"{path} [clusters.prod]"]
    assert not load_project_config(app, address="other").settings.require_clean


@given(st.lists(st.booleans(), min_size=1))
def test_policy_is_true_if_any_layer_sets_it(values):
    layers = Layers([Layer({"strict-pins": value}, "", None) for value in values])
    assert layers.values["strict-pins"] == any(values)


@pytest.mark.parametrize("unmet", ["0.0.1", "<0.1", ">=0.1, !=0.*,!=1.*"])
def test_every_required_version_must_be_met(write_config, project, unmet):
    path = write_config("system", required_version=unmet)
    write_config("user", required_version=">=0.1")
    with pytest.raises(ConfigError, match="and this is rayjob") as raised:
        load_project_config(project(required_version=">=0.1")).check_required_version()
    assert f"is {unmet} in {path}," in raised.value.message


@given(st.text(st.characters(exclude_categories=["C", "Z"]), min_size=1))
def test_any_password_survives_expansion(password):
    with patch.dict(os.environ, PASSWORD=password, GATEWAY="gateway:80/ray"):
        url = parse_dashboard_url("https://me:${PASSWORD}@${GATEWAY}", "test")
    assert url.endswith("@gateway:80/ray")
    if password.isascii():
        (header,) = _get_basic_auth_headers(url).values()
        assert b64decode(header.split()[1]).decode() == f"me:{password}"


def test_unset_variable_is_an_error_only_on_connection(write_config):
    write_config("user", clusters={"prod": {"address": "${RAYJOB_TEST_UNSET}"}})
    assert load_config(Request()).settings.address == "${RAYJOB_TEST_UNSET}"
    with pytest.raises(ConfigError, match="export RAYJOB_TEST_UNSET"):
        rayjob.connect()


@pytest.mark.parametrize(
    "template",
    [
        "http://me:${SECRET}@HOST",
        "http://HOST/${SECRET}",
        "http://HOST?a=${SECRET}",
        "ray://${SECRET}",
        "ray://${SECRET}@HOST",
    ],
)
def test_errors_omit_an_expanded_credential(monkeypatch, template):
    monkeypatch.setenv("SECRET", TOKEN)
    with (
        HttpServer(lambda request: request.reply(404, request.path.encode())) as server,
        pytest.raises(RayjobError) as raised,
    ):
        rayjob.connect(address=template.replace("HOST", server.url.removeprefix("http://")))
    assert TOKEN.lower() not in str(raised.value).lower()


@pytest.mark.slow
def test_completion_offers_shared_clusters(write_config, tmp_path):
    write_config("user", clusters={"prod": {}})
    env = {"_RAYJOB_COMPLETE": "bash_complete", "COMP_WORDS": "rayjob list --cluster p"}
    assert run_cli(cwd=tmp_path, env={**env, "COMP_CWORD": "3"}).ok.stdout == "plain,prod\n"


@pytest.mark.parametrize(
    ("defined", "given"),
    [
        ("https://${UNSET_USER}:${UNSET_PASSWORD}@gateway/ray", "https://me:secret@gateway/ray"),
        ("https://gateway/ray", "https://Gateway:443/ray/"),
        ("http://head:80", "http://head"),
    ],
)
def test_policy_applies_to_every_spelling_of_an_address(write_config, defined, given):
    write_config("system", clusters={"prod": {"address": defined, "require-clean": True}})
    assert load_config(Request(address=given)).settings.require_clean
    assert not load_config(Request(address=f"{given}/other")).settings.require_clean


def test_path_in_home_of_unknown_user_is_reported(write_config, closed_url):
    write_config("user", clusters={"prod": {"address": closed_url, "verify": "~.ray/ca.pem"}})
    with pytest.raises(ConfigError, match=r"~\.ray/ca\.pem, which does not exist"):
        rayjob.connect()
