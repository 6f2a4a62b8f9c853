"""The requests that a node sends without uv."""

import base64
from urllib.parse import quote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.projects import UV
from support.servers import HttpServer, IndexServer, PrivateCa

from rayjob.node.install.download import fetch_url, get_host, parse_login, remove_login
from rayjob.node.install.uv import get_ca_variables
from rayjob.protocol import connections

LOGIN_CHARACTERS = "a1:@/?#%[] é"
LOGIN = ("me", "hunter2")
AUTHORIZATION = f"Basic {base64.b64encode(b'me:hunter2').decode()}"


def reply_ok(request):
    request.reply(200, b"ok")


def list_authorizations(server):
    return [headers.get("Authorization") for _, _, headers in server.requests]


@pytest.fixture(autouse=True)
def netrc_path(tmp_path, monkeypatch):
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    return tmp_path / "netrc"


@pytest.fixture
def tls_server(tmp_path):
    with HttpServer(reply_ok, PrivateCa(tmp_path).create_server_context()) as server:
        yield server


@settings(max_examples=50)
@given(username=st.text(LOGIN_CHARACTERS), password=st.text(LOGIN_CHARACTERS, min_size=1))
def test_login_is_split_from_a_url(username, password):
    url = f"https://{quote(username, safe='')}:{quote(password, safe='')}@host:1/a@b"
    assert parse_login(url) == (username, password)
    assert (remove_login(url), get_host(url)) == ("https://host:1/a@b", "host:1")


def test_login_is_sent_to_a_server_that_sends_no_challenge():
    def handle_request(request):
        request.reply(200 if request.headers["Authorization"] == AUTHORIZATION else 404, b"ok")

    with HttpServer(handle_request) as server:
        assert fetch_url(server.url, 5, login=LOGIN).body == b"ok"


def test_login_follows_a_redirect_only_to_the_same_server():
    def redirect(request):
        request.reply(302, Location="/second" if request.path == "/first" else storage.url)

    with HttpServer(reply_ok) as storage, HttpServer(redirect) as server:
        assert fetch_url(f"http://me:hunter2@{server.host}/first", 5).body == b"ok"
    assert list_authorizations(server) == [AUTHORIZATION, AUTHORIZATION]
    assert list_authorizations(storage) == [None]


def test_netrc_login_is_sent_once_a_server_requires_one(tmp_path, netrc_path):
    netrc_path.write_text("machine 127.0.0.1 login me password hunter2")
    with IndexServer(tmp_path / "index", login="me:hunter2") as server:
        wheel = server.add_wheel("dep")
        assert fetch_url(f"{server.url}/files/{wheel.name}", 5).body == wheel.read_bytes()
    assert list_authorizations(server) == [None, AUTHORIZATION]


@pytest.mark.parametrize(
    ("status", "headers", "expected"),
    [
        (401, {"WWW_Authenticate": 'Bearer realm="x"'}, "401"),
        (302, {"Location": "/"}, "10 redirects"),
        (302, {"Location": "file:///dev/null"}, "unknown url type"),
        (302, {"Location": "http://me:hunter2/x@127.0.0.1/"}, "not valid"),
    ],
)
def test_failure_is_an_os_error_without_the_password(status, headers, expected):
    with (
        HttpServer(lambda request: request.reply(status, **headers)) as server,
        pytest.raises(OSError, match=expected) as error,
    ):
        fetch_url(f"http://me:hunter2@{server.host}/", 5)
    assert "hunter2" not in str(error.value)


def test_transient_failures_are_retried(monkeypatch):
    def handle_request(request):
        request.close_connection = True
        if len(server.requests) == 1:
            request.reply(503)
        elif len(server.requests) > 2:
            request.reply(200, b"ok", Content_Length=9 if len(server.requests) == 3 else 2)

    monkeypatch.setattr("rayjob.node.install.download._RETRY_DELAYS_SECONDS", (0, 0, 0))
    with HttpServer(handle_request) as server:
        assert fetch_url(server.url, 5).body == b"ok"


@pytest.mark.parametrize("variable", ["HTTP_PROXY", "all_proxy"])
def test_proxy_is_used_unless_no_proxy_matches(monkeypatch, variable):
    with HttpServer(reply_ok) as proxy, HttpServer(reply_ok) as server:
        monkeypatch.setenv(variable, f"http://me:hunter2@{proxy.host}")
        fetch_url(server.url, 5)
        monkeypatch.setenv("NO_PROXY", "127.0.0.0/8")
        fetch_url(server.url, 5)
    assert [headers["Proxy-Authorization"] for _, _, headers in proxy.requests] == [AUTHORIZATION]
    assert len(server.requests) == 1


@pytest.mark.parametrize("entry", ["127.0.0.1", "other {host}", "https://{host}", "*"])
def test_certificate_is_not_verified_for_an_insecure_host(tls_server, monkeypatch, entry):
    monkeypatch.setenv("UV_INSECURE_HOST", entry.format(host=tls_server.host))
    assert fetch_url(tls_server.url, 5).body == b"ok"


def test_certificate_is_verified_for_other_hosts(tls_server, monkeypatch):
    monkeypatch.setenv("UV_INSECURE_HOST", "localhost 127.0.0.1:1 http://127.0.0.1")
    with pytest.raises(OSError, match="CERTIFICATE_VERIFY_FAILED"):
        fetch_url(tls_server.url, 5)


def test_private_ca_and_client_certificate_are_used(tmp_path, monkeypatch):
    authority = PrivateCa(tmp_path)
    monkeypatch.setenv("SSL_CERT_FILE", str(authority.path))
    monkeypatch.setenv("SSL_CLIENT_CERT", str(authority.client_path))
    tls_context = authority.create_server_context(requires_client_certificate=True)
    with HttpServer(reply_ok, tls_context) as server:
        assert fetch_url(server.url, 5).body == b"ok"


@pytest.fixture
def ca_path(tls_server, tmp_path, monkeypatch):
    """Return the CA of `tls_server`, and unset the variables that name others."""
    for name in ("SSL_CERT_FILE", "SSL_CERT_DIR", "UV_SYSTEM_CERTS"):
        monkeypatch.delenv(name, raising=False)
    return tmp_path / "ca/company.pem"


def test_system_ca_is_trusted_by_a_python_that_has_its_own_store(tls_server, ca_path, monkeypatch):
    monkeypatch.setattr(connections, "_SYSTEM_CA_PATHS", [str(ca_path)])
    assert fetch_url(tls_server.url, 5).body == b"ok"


def test_ca_directory_needs_no_hashed_names(tls_server, ca_path, monkeypatch):
    monkeypatch.setenv("SSL_CERT_DIR", str(ca_path.parent))
    assert fetch_url(tls_server.url, 5).body == b"ok"


def test_every_supported_uv_is_given_the_system_store(ca_path, tmp_path, monkeypatch):
    monkeypatch.setattr(connections, "_SYSTEM_CA_PATHS", [str(ca_path)])
    monkeypatch.setenv("UV_NATIVE_TLS", "true")  # uv 0.14 ignores it.
    old_uv = tmp_path / "uv"
    old_uv.write_text("#!/bin/sh\necho uv 0.13.0")
    old_uv.chmod(0o755)
    assert get_ca_variables(str(old_uv)) == {"SSL_CERT_FILE": str(ca_path)}
    assert get_ca_variables(str(UV)) == {"UV_TLS_CA_STORE": "system,bundled"}
