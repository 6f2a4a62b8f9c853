"""A node's uv.toml and pip.conf, and the hosts that `doctor` probes."""

import os

import pytest
from support.servers import HttpServer, IndexServer

from rayjob.node.install.node_config import apply_node_config
from rayjob.node.install.probes import probe_hosts
from rayjob.protocol.environment import DistributionFile, Environment, Pin


def create_pin(name, server_url, index="default", marker=None):
    """Return a pin on `server_url`, or a vendored one if that is None."""
    filename = f"{name}-1.0-py3-none-any.whl"
    url = server_url and f"{server_url}/files/{filename}"
    file = DistributionFile(url=url, path=None if url else f"wheels/{filename}")
    return Pin(name, "1.0", marker, index, wheels=(file,))


def create_environment(server_url, **fields):
    pins = (create_pin("dep", server_url),)
    return Environment(pins=pins, installer=create_pin("uv", server_url), **fields)


def get_added_variables(environment):
    original = dict(os.environ)
    with apply_node_config(environment):
        variables = dict(os.environ.items() - original.items())
    assert os.environ == original
    return variables


@pytest.fixture(autouse=True)
def write_config(tmp_path, monkeypatch):
    """Isolate the test from this machine's configuration, and return a writer of files."""
    for name in [name for name in os.environ if name.startswith(("PIP_", "SSL_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "user"))
    monkeypatch.setenv("XDG_CONFIG_DIRS", str(tmp_path / "system"))

    def write(relative_path, text):
        path = tmp_path / relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        if path.name == "pip.conf":
            monkeypatch.setenv("PIP_CONFIG_FILE", str(path))

    write("system/uv/uv.toml", "")
    return write


def test_connection_settings_are_merged_below_the_variables(write_config, monkeypatch):
    system_settings = "allow-insecure-host = ['a']\nhttp-proxy = 'system'\nhttps-proxy = 'system'"
    write_config("system/uv/uv.toml", f"{system_settings}\nsystem-certs = true\nno-build = true")
    write_config("user/uv/uv.toml", "allow-insecure-host = ['b']\nhttp-proxy = 'user'")
    monkeypatch.setenv("https_proxy", "variable")
    monkeypatch.setenv("UV_INSECURE_HOST", "c")
    assert get_added_variables(Environment()) == {
        "UV_INSECURE_HOST": "b a c",
        "UV_SYSTEM_CERTS": "true",
        "HTTP_PROXY": "user",
    }


def test_pip_settings_apply_to_the_mirror_in_pip_index_url(write_config, monkeypatch):
    write_config("pip.conf", "[global]\ntrusted_host =\n a\n b\ncert = 1\n[install]\ncert = 2%")
    assert get_added_variables(Environment()) == {}
    monkeypatch.setenv("PIP_INDEX_URL", "https://a/simple")
    monkeypatch.setenv("PIP_CLIENT_CERT", "3")
    expected = {"UV_INSECURE_HOST": "a b", "SSL_CERT_FILE": "2%", "SSL_CLIENT_CERT": "3"}
    assert get_added_variables(Environment()) == expected


def test_mirror_in_a_file_is_used_only_if_the_locked_host_fails(write_config, index, closed_url):
    index.add_wheel("dep")
    with HttpServer(lambda request: request.reply(200)) as mirror:
        write_config("user/uv/uv.toml", f"index = [{{name='a', url='{mirror.url}', default=true}}]")
        assert get_added_variables(create_environment(index.url)) == {}
        assert not mirror.requests
        variables = get_added_variables(create_environment(closed_url))
    assert variables == {"UV_DEFAULT_INDEX": f"a={mirror.url}"}


def test_unreachable_mirror_in_a_file_is_not_used(write_config, closed_url):
    write_config("pip.conf", f"[global]\nindex-url = {closed_url}/simple")
    assert get_added_variables(create_environment(closed_url)) == {}


def test_mirror_in_a_file_never_replaces_the_projects_index_in_builds(
    write_config, index, closed_url
):
    write_config("pip.conf", f"[global]\nindex-url = {index.simple_url}")
    uv_settings = {"index": [{"url": closed_url, "default": True}]}
    assert get_added_variables(create_environment(closed_url, uv_settings=uv_settings)) == {}


@pytest.mark.parametrize("text", ["index-url = hunter2", "index = 'hunter2'", "pip = 1"])
def test_invalid_files_are_ignored_and_not_quoted(write_config, closed_url, capfd, text):
    write_config("user/uv/uv.toml", text)
    write_config("pip.conf", text)
    assert get_added_variables(create_environment(closed_url)) == {}
    stderr = capfd.readouterr().err
    assert "pip.conf: it cannot be read" in stderr
    assert "hunter2" not in stderr


@pytest.mark.parametrize("has_mirror", [False, True])
def test_no_host_is_probed_for_a_vendored_environment(closed_url, monkeypatch, has_mirror):
    if has_mirror:
        monkeypatch.setenv("UV_DEFAULT_INDEX", closed_url)
    pins = (create_pin("dep", None), create_pin("other", closed_url, marker="os_name == 'nt'"))
    environment = Environment(pins=pins, installer=create_pin("uv", None))
    assert probe_hosts([environment], needs_uv=True) == {}


def test_host_of_uv_is_probed_only_if_the_node_needs_uv(closed_url):
    environment = Environment(installer=create_pin("uv", closed_url))
    assert probe_hosts([environment], needs_uv=False) == {}
    (error,) = probe_hosts([environment], needs_uv=True).values()
    assert "refused" in error


def test_mirror_is_probed_with_its_login_and_other_hosts_without(
    index, closed_url, tmp_path, monkeypatch
):
    index.add_wheel("dep")
    index.add_wheel("other")
    pins = (create_pin("dep", closed_url), create_pin("other", index.url, index="other"))
    environment = Environment(pins=pins, installer=create_pin("uv", closed_url))
    with IndexServer(index.directory, login="me:hunter2") as mirror:
        monkeypatch.setenv("UV_DEFAULT_INDEX", f"corp={mirror.simple_url}")
        monkeypatch.setenv("UV_INDEX_CORP_USERNAME", "me")
        monkeypatch.setenv("UV_INDEX_CORP_PASSWORD", "hunter2")
        assert probe_hosts([environment], needs_uv=True) == {mirror.host: "", index.host: ""}
    assert ["Authorization" in headers for _, _, headers in index.requests] == [False]
