"""Requests to the index that replaces the default index on a node."""

import copy
import hashlib
import os
from dataclasses import replace

import pytest
from support.projects import UV, create_wheel
from support.servers import HttpServer, IndexServer, PrivateCa

from rayjob.node.errors import SetupError
from rayjob.node.install.mirror import Mirror
from rayjob.protocol.environment import DistributionFile

WHEEL_NAME = "dep-1.0-py3-none-any.whl"


class PrivateMirror(IndexServer):
    """An index with absolute links, which sends no challenge to a client without a login."""

    def handle_request(self, request):
        self.prefix = self.url
        if "Authorization" in request.headers:
            super().handle_request(request)
        else:
            request.reply(401)


def test_relative_link_is_resolved_against_the_redirected_url():
    def handle_request(request):
        if request.path.startswith("/simple/"):
            request.reply(302, Location="/root/pypi/+simple/dep/")
        else:
            request.reply(200, f'<a href="../../+f/{WHEEL_NAME}#sha256=1">a</a>'.encode())

    with HttpServer(handle_request) as server:
        urls = Mirror("corp", f"{server.url}/simple").list_file_urls("dep", timeout=5)
    assert urls == {WHEEL_NAME: f"{server.url}/root/pypi/+f/{WHEEL_NAME}"}


def test_login_is_read_from_netrc_unless_that_is_not_utf_8(tmp_path, monkeypatch):
    path = tmp_path / "netrc"
    monkeypatch.setenv("NETRC", str(path))
    mirror = Mirror("corp", "https://host/simple")
    path.write_bytes(b"machine host login a password b\n")
    assert mirror.get_login_env() == {"UV_INDEX_CORP_USERNAME": "a", "UV_INDEX_CORP_PASSWORD": "b"}
    path.write_bytes(b"# caf\xe9\n" + path.read_bytes())
    assert mirror.get_login_env() == {}


@pytest.mark.parametrize(
    "page",
    [
        f"<A HREF=/files/{WHEEL_NAME}#sha256=1>",
        f"<base href='/files/'><a href = '{WHEEL_NAME}'><!-- <a href='old.whl'> -->",
        f'<a href="http://[">, <a href="/files/{WHEEL_NAME.replace("-", "&#45;")}">',
    ],
)
def test_links_are_parsed_as_html(page):
    with HttpServer(lambda request: request.reply(200, page.encode())) as server:
        urls = Mirror("corp", f"{server.url}/simple").list_file_urls("dep", timeout=5)
    assert urls == {WHEEL_NAME: f"{server.url}/files/{WHEEL_NAME}"}


def test_login_is_not_sent_to_another_server_that_a_page_links_to():
    with HttpServer(lambda request: request.reply(401, WWW_Authenticate="Basic")) as storage:
        with pytest.raises(OSError, match="401"):
            Mirror("corp", "http://me:hunter2@127.0.0.1:1/simple").fetch_url(storage.url, 5)
        assert ["Authorization" in headers for _, _, headers in storage.requests] == [False]


def test_mirror_can_be_a_directory(tmp_path, monkeypatch):
    (tmp_path / "dep").mkdir()
    (tmp_path / "dep/index.html").write_text(f'<a href="{WHEEL_NAME}">')
    wheel = create_wheel(tmp_path / "dep", "dep")
    monkeypatch.setenv("UV_DEFAULT_INDEX", str(tmp_path))
    mirror = Mirror.from_env()
    assert mirror.list_file_urls("absent", 5) == {}
    url = mirror.list_file_urls("dep", 5)[WHEEL_NAME]
    assert mirror.fetch_url(url, 5).body == wheel.read_bytes()


@pytest.mark.parametrize("url", ["https://me:hunter2/x@host/", "me:hunter2@host", "https://["])
def test_invalid_url_is_reported_without_its_password(monkeypatch, url):
    monkeypatch.setenv("UV_DEFAULT_INDEX", url)
    with pytest.raises(SetupError, match="UV_DEFAULT_INDEX") as error:
        Mirror.from_env()
    assert "hunter2" not in str(error.value)


def configure_mirror(mirror, authority, source, directory):
    """Return the variables of a node that finds `mirror` and its login through `source`."""
    path = directory / source
    if source == "url":
        return {"UV_DEFAULT_INDEX": f"http://me:hunter2@{mirror.host}/simple"}
    if source == "variables":
        login = {"UV_INDEX_CORP_USERNAME": "me", "UV_INDEX_CORP_PASSWORD": "hunter2"}
        return {"UV_DEFAULT_INDEX": f"corp={mirror.simple_url}", **login}
    if source == "netrc":
        path.write_text("machine 127.0.0.1 login me password hunter2")
        return {"PIP_INDEX_URL": mirror.simple_url, "NETRC": str(path)}
    ca_path, client_path = authority.path, authority.client_path
    url = f"https://me:hunter2@{mirror.host}/simple"
    if source == "uv.toml":
        path.write_text(f"allow-insecure-host = ['{mirror.host}']\nindex-url = '{url}'")
        return {"UV_CONFIG_FILE": str(path), "SSL_CLIENT_CERT": str(client_path)}
    path.write_text(f"[global]\nindex-url = {url}\ncert = {ca_path}\nclient-cert = {client_path}")
    return {"PIP_CONFIG_FILE": str(path)}


def add_installer(bundle, index):
    """Return `bundle` with a uv from `index`, which is unique and so not in the node's cache."""
    script = f'#!/bin/sh\nexec {UV} "$@"  # {os.urandom(4).hex()}\n'
    wheel = index.add_wheel("uv", "0.14.0", files={"uv-0.14.0.data/scripts/uv": script})
    hashes = {"sha256": hashlib.sha256(wheel.read_bytes()).hexdigest()}
    file = DistributionFile(f"{index.url}/files/{wheel.name}", hashes=hashes)
    installer = replace(bundle.environment.installer, wheels=(file,))
    return replace(bundle, environment=replace(bundle.environment, installer=installer))


@pytest.mark.slow
@pytest.mark.parametrize("source", ["url", "variables", "netrc", "uv.toml", "pip.conf"])
def test_node_without_uv_installs_from_a_private_mirror(node, project, index, tmp_path, source):
    index.add_wheel("dep", files={"dep.py": f"# {os.urandom(4).hex()}"})
    app = project(deps=["dep"], uv=index.get_uv_settings(default=True)).lock()
    bundle = add_installer(app.build_bundle(), index)
    index.before_file = lambda request: request.reply(403) or True

    authority = PrivateCa(tmp_path)
    tls_context = None
    if source in ("uv.toml", "pip.conf"):
        tls_context = authority.create_server_context(requires_client_certificate=True)
    with PrivateMirror(index.directory, "me:hunter2", tls_context) as mirror:
        node_without_uv = copy.copy(node)
        node_without_uv.env = configure_mirror(mirror, authority, source, tmp_path)
        node_without_uv.env |= {"HOME": str(tmp_path), "PATH": f"{node.venv}/bin:/usr/bin:/bin"}
        result = node_without_uv.run_job(app, "python", "-c", "import dep", bundle=bundle).ok
    assert f"fetching uv from {mirror.host}" in result.stderr
    assert "hunter2" not in result.stderr
