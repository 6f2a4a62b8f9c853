"""rayjob's own requests to an index. `uv lock` shows that uv accepts each of the settings."""

import ipaddress
import os
import time
import zipfile
from contextlib import ExitStack

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.oracle import install_from_bundle
from support.servers import HttpServer, IndexServer, PrivateCa

from rayjob import BuildError
from rayjob.bundle.lock.downloads import download_file, is_url_public
from rayjob.bundle.uv_config import UvConfig
from rayjob.config.project import Project
from rayjob.protocol import connections
from rayjob.protocol.connections import matches_insecure_host

KEYRING_SCRIPT = """#!/bin/sh
case "$*" in
  "get {service} me") echo keyring-password ;;
  "get {service} --mode creds") printf 'me\\nkeyring-password\\n' ;;
  *) exit 1 ;;
esac
"""


@pytest.fixture(autouse=True)
def _use_empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("RAYJOB_CACHE_DIR", str(tmp_path / "cache"))


@pytest.fixture
def ca(tmp_path, monkeypatch):
    for name in ("SSL_CERT_FILE", "SSL_CERT_DIR", "SSL_CLIENT_CERT"):
        monkeypatch.delenv(name, raising=False)
    return PrivateCa(tmp_path)


@pytest.fixture
def start_tls_index(ca, tmp_path):
    def start(**options):
        context = ca.create_server_context(**options)
        server = stack.enter_context(IndexServer(tmp_path / "corp", tls_context=context))
        server.add_wheel("dep", files={"dep.py": "private"})
        return server

    with ExitStack() as stack:
        yield start


@pytest.fixture
def create_uv_config(project):
    return lambda **settings: UvConfig(Project.find(project(uv=settings).directory))


def assert_dep_is_vendored(app):
    bundle = app.lock().build_bundle()
    assert bundle.environment.pins[0].files[0].path
    assert install_from_bundle(bundle) == {"dep.py": "private"}


# TLS


@pytest.mark.slow
@pytest.mark.parametrize("source", ["variable", "uv.toml", "pyproject.toml"])
def test_index_on_an_insecure_host_is_vendored(
    create_app, start_tls_index, tmp_path, monkeypatch, source
):
    index = start_tls_index()
    settings = index.get_uv_settings()
    if source == "variable":
        monkeypatch.setenv("UV_INSECURE_HOST", f"other.example {index.host}")
    elif source == "uv.toml":
        (tmp_path / "config/uv").mkdir(parents=True)
        (tmp_path / "config/uv/uv.toml").write_text(f'allow-insecure-host = ["{index.url}"]')
        monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    else:
        settings["allow-insecure-host"] = ["127.0.0.1"]
    assert_dep_is_vendored(create_app(deps=["dep"], uv=settings))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variable", "value"),
    [("SSL_CERT_FILE", "../ca/company.pem"), ("SSL_CERT_DIR", "../ca:../none")],
)
def test_index_with_a_private_ca_is_vendored(
    create_app, start_tls_index, monkeypatch, variable, value
):
    app = create_app(deps=["dep"], uv=start_tls_index().get_uv_settings())
    monkeypatch.chdir(app.directory)
    monkeypatch.setenv(variable, value)
    assert_dep_is_vendored(app)


@pytest.mark.slow
def test_default_index_with_a_private_ca_is_left_to_the_nodes(
    create_app, start_tls_index, ca, monkeypatch
):
    index = start_tls_index()
    index.add_wheel("uv", "0.14.0")
    app = create_app(deps=["dep"], uv=index.get_uv_settings(default=True))
    monkeypatch.setenv("SSL_CERT_FILE", str(ca.path))
    assert app.lock().build_bundle().environment.pins[0].files[0].url.startswith(index.url)


@pytest.mark.slow
def test_default_index_that_requires_a_client_certificate_is_vendored(
    create_app, start_tls_index, ca, monkeypatch
):
    index = start_tls_index(requires_client_certificate=True)
    index.add_wheel("uv", "0.14.0")
    app = create_app(deps=["dep"], uv=index.get_uv_settings(default=True))
    monkeypatch.chdir(app.directory)
    monkeypatch.setenv("SSL_CERT_FILE", str(ca.path))
    monkeypatch.setenv("SSL_CLIENT_CERT", "../client.pem")
    assert_dep_is_vendored(app)
    assert app.build_bundle().environment.installer.wheels[0].path


@pytest.mark.slow
def test_build_requirement_on_an_insecure_host_is_vendored(create_app, start_tls_index):
    index = start_tls_index()
    build_system = '[build-system]\nrequires = ["dep"]\nbuild-backend = "dep"\n'
    index.add_sdist("lib", {"pyproject.toml": build_system, "lib.c": ""})
    settings = {**index.get_uv_settings(), "allow-insecure-host": [index.host]}
    environment = create_app(deps=["lib"], uv=settings).lock().build_bundle().environment
    assert [pin.name for pin in environment.build_pins if pin.files[0].path] == ["dep"]
    assert environment.uv_settings["no-index"]


def test_insecure_host_does_not_apply_to_a_redirect_to_another_host(
    create_uv_config, start_tls_index, ca, tmp_path
):
    index = start_tls_index()
    location = f"{index.url}/files/dep-1.0-py3-none-any.whl"
    context = ca.create_server_context()
    with HttpServer(lambda request: request.reply(302, Location=location), context) as server:
        uv_config = create_uv_config(**{"allow-insecure-host": [server.host]})
        with pytest.raises(BuildError, match=r"(?s)CERTIFICATE_VERIFY_FAILED.*SSL_CERT_FILE"):
            download_file(f"{server.url}/dep.whl", tmp_path / "file", uv_config)
    assert len(server.requests) == 1
    assert not index.requests


def test_private_ca_for_a_host_on_the_internet_is_assumed_to_be_on_the_nodes(
    create_uv_config, start_tls_index, ca, monkeypatch
):
    url = f"{start_tls_index().url}/files/dep-1.0-py3-none-any.whl"
    monkeypatch.setenv("SSL_CERT_FILE", str(ca.path))
    assert is_url_public(url, create_uv_config(), is_default=False, is_file=True) is False
    monkeypatch.setattr(ipaddress.IPv4Address, "is_global", True)
    assert is_url_public(url, create_uv_config(), is_default=False, is_file=True) is True


def test_ca_in_the_system_store_is_trusted(create_uv_config, start_tls_index, ca, monkeypatch):
    monkeypatch.setattr(connections, "_SYSTEM_CA_PATHS", [ca.path.with_name("missing"), ca.path])
    url = f"{start_tls_index().url}/files/dep-1.0-py3-none-any.whl"
    download_file(url, ca.path.with_name("file"), create_uv_config())
    assert zipfile.is_zipfile(ca.path.with_name("file"))


def test_invalid_client_certificate_is_ignored(create_uv_config, start_tls_index, ca, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(ca.path))
    monkeypatch.setenv("SSL_CLIENT_CERT", str(ca.path))
    url = start_tls_index().simple_url
    assert is_url_public(url, create_uv_config(), is_default=True, is_file=False)
    download_file(f"{url}/dep/", ca.path.with_name("file"), create_uv_config())
    assert "dep-1.0" in ca.path.with_name("file").read_text()


@given(
    scheme=st.sampled_from([None, "http", "https"]),
    host=st.sampled_from(["index.example", "example", "a.index.example"]),
    port=st.sampled_from([None, 443, 8443]),
    url_port=st.sampled_from([None, 443, 8443]),
)
def test_insecure_host_matches_only_if_each_of_its_parts_does(scheme, host, port, url_port):
    url = f"https://index.example{f':{url_port}' if url_port else ''}/simple"
    text = f"{f'{scheme}://' if scheme else ''}{host}{f':{port}' if port else ''}"
    expected = scheme != "http" and host == "index.example" and port in (None, url_port or 443)
    for pattern in (text, f"{text}/simple", {"scheme": scheme, "host": host, "port": port}):
        assert matches_insecure_host(url, pattern) is expected
    assert matches_insecure_host(url, "*")


@pytest.mark.parametrize(
    ("status", "expected"), [(200, True), (400, False), (403, False), (404, False), (503, None)]
)
def test_file_is_classified_by_its_status(create_uv_config, status, expected):
    with HttpServer(lambda request: request.reply(status)) as server:
        assert is_url_public(server.url, create_uv_config(), False, is_file=True) is expected


# Proxies, redirects, timeouts and retries


@pytest.mark.slow
def test_proxy_in_the_settings_is_used(create_app, index, closed_url):
    index.add_wheel("dep", files={"dep.py": "private"})
    index.add_wheel("uv", "0.14.0")
    # The index ignores the host of a request, and so serves as the proxy.
    settings = {
        "http-proxy": index.url,
        "index": [{"url": f"{closed_url}/simple", "default": True}],
    }
    bundle = create_app(deps=["dep"], uv=settings).lock().build_bundle(vendor=True)
    assert install_from_bundle(bundle) == {"dep.py": "private"}


def test_no_proxy_in_the_settings_is_honoured(create_uv_config, closed_url, tmp_path):
    uv_config = create_uv_config(**{"http-proxy": closed_url, "no-proxy": ["127.0.0.1"]})
    with HttpServer(lambda request: request.reply(200, b"content")) as server:
        download_file(server.url, tmp_path / "file", uv_config)
    assert (tmp_path / "file").read_bytes() == b"content"


def test_credentials_do_not_follow_a_redirect_to_another_origin(create_uv_config, tmp_path):
    def redirect(request):
        request.reply(302 if "Authorization" in request.headers else 401, Location=storage.url)

    with (
        HttpServer(lambda request: request.reply(200, b"content")) as storage,
        HttpServer(redirect) as server,
    ):
        download_file(f"http://me:pw@{server.host}/f", tmp_path / "file", create_uv_config())
    assert (tmp_path / "file").read_bytes() == b"content"
    assert ["Authorization" in headers for _, _, headers in storage.requests] == [False]


@pytest.mark.slow
def test_download_is_retried_as_often_as_uv_http_retries_allows(
    create_uv_config, tmp_path, monkeypatch
):
    def handle_request(request):
        request.close_connection = True
        match len(server.requests):
            case 1 | 2:
                request.reply(503)
            case 3:
                request.reply(200, b"truncated", Content_Length=100)
            case _:
                request.reply(200, b"content")

    with HttpServer(handle_request) as server:
        monkeypatch.setenv("UV_HTTP_RETRIES", "0")
        with pytest.raises(BuildError, match=r"(?s)HTTP 503.*UV_HTTP_RETRIES"):
            download_file(server.url, tmp_path / "file", create_uv_config())
        monkeypatch.delenv("UV_HTTP_RETRIES")
        download_file(server.url, tmp_path / "file", create_uv_config())
    assert (tmp_path / "file").read_bytes() == b"content"


@pytest.mark.slow
def test_uv_http_timeout_is_honoured(create_uv_config, tmp_path, monkeypatch):
    monkeypatch.setenv("UV_HTTP_TIMEOUT", "1")
    monkeypatch.setenv("UV_HTTP_RETRIES", "0")
    with (
        HttpServer(lambda _: time.sleep(5)) as server,
        pytest.raises(BuildError, match="read timeout=1"),
    ):
        download_file(server.url, tmp_path / "file", create_uv_config())


# Credential stores


@pytest.mark.slow
def test_credentials_of_uv_auth_login_are_used(create_app, index, tmp_path, monkeypatch):
    monkeypatch.setenv("UV_CREDENTIALS_DIR", str(tmp_path / "credentials"))
    index.add_wheel("dep", files={"dep.py": "private"})
    index.login = "me:stored-password"
    app = create_app(deps=["dep"], uv=index.get_uv_settings())
    app.run_uv("auth", "login", index.simple_url, "--username=me", "--password=stored-password")
    assert_dep_is_vendored(app)


@pytest.mark.slow
@pytest.mark.parametrize("has_username", [True, False])
@pytest.mark.parametrize("service", ["host", "simple_url"])
def test_credentials_in_the_keyring_are_used(
    create_app, index, tmp_path, monkeypatch, service, has_username
):
    index.add_wheel("dep", files={"dep.py": "private"})
    index.login = "me:keyring-password"
    (tmp_path / "keyring").write_text(KEYRING_SCRIPT.format(service=getattr(index, service)))
    (tmp_path / "keyring").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    options = (
        {"url": f"http://me@{index.host}/simple"} if has_username else {"authenticate": "always"}
    )
    settings = {**index.get_uv_settings(**options), "keyring-provider": "subprocess"}
    assert_dep_is_vendored(create_app(deps=["dep"], uv=settings))
