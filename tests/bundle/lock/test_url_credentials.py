"""The credentials in the URLs of indexes and wheels reach no bundle, cache or message."""

import io
import os
import zipfile
from pathlib import Path

import pytest
from support.oracle import install_from_bundle, install_with_uv_sync

from rayjob import RayjobError
from rayjob.bundle.credentials import iter_authorizations
from rayjob.bundle.files.secret_search import redact_errors
from rayjob.bundle.uv_config import UvConfig
from rayjob.config.loader import Request, load_config

TOKEN = "k3Xq-9TzLw_2Rb7VnA"


def read_recursively(data):
    if not zipfile.is_zipfile(io.BytesIO(data)):
        return data
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return b"".join(read_recursively(archive.read(name)) for name in archive.namelist())


@pytest.fixture
def find_leaks(tmp_path, monkeypatch):
    """Return a function that lists the bundle and the cache files that contain a credential."""
    monkeypatch.setenv("RAYJOB_CACHE_DIR", str(tmp_path / "cache"))

    def find_paths(bundle, credential):
        cache_paths = filter(Path.is_file, Path(os.environ["RAYJOB_CACHE_DIR"]).rglob("*"))
        paths = [bundle.write(tmp_path), *cache_paths]
        return [
            path for path in paths if credential.encode() in read_recursively(path.read_bytes())
        ]

    return find_paths


def serve_index_under(index, token):
    """Serve `index` at a URL that has `token` and no `simple` segment, and return that URL."""
    index.prefix = f"/{token}"
    handle_request = index.handle_request

    def handle_renamed_request(request):
        request.path = request.path.replace("/org/", "/simple/")
        handle_request(request)

    index.handle_request = handle_renamed_request
    return f"{index.url}/{token}/org/"


@pytest.mark.parametrize("token", [TOKEN, "kxqatzlewrbovnia", "kxqa-tzle-wrbo-vnia"])
def test_index_token_is_not_stored(create_app, index, find_leaks, token):
    index.add_wheel("dep")
    app = create_app(deps=["dep"], uv={"index": [{"url": serve_index_under(index, token)}]}).lock()
    bundle = app.build_bundle()
    assert find_leaks(bundle, token) == []
    assert install_from_bundle(bundle) == install_with_uv_sync(app)


def test_token_of_a_flat_index_is_not_stored(create_app, index, find_leaks):
    index.add_wheel("dep")
    app = create_app(deps=["dep"], uv={"find-links": [f"{serve_index_under(index, TOKEN)}dep/"]})
    assert find_leaks(app.lock().build_bundle(), TOKEN) == []


def test_wheel_signature_is_not_stored(create_app, index, find_leaks):
    def require_signature(request):
        if TOKEN not in request.path:
            request.reply(403)
        return TOKEN not in request.path

    index.before_file = require_signature
    url = f"{index.url}/files/{index.add_wheel('dep').name}?sv=1&sig={TOKEN}"
    app = create_app(deps=[f"dep @ {url}"], backend="uv_build", editable=False).lock()
    bundle = app.build_bundle()
    assert find_leaks(bundle, TOKEN) == []
    assert install_from_bundle(bundle) == install_with_uv_sync(app)


def test_index_token_is_not_in_an_error_from_uv(create_app, index, monkeypatch):
    index.add_wheel("dep")
    app = create_app(deps=["dep"], uv={"index": [{"url": serve_index_under(index, TOKEN)}]}).lock()
    index.handle_request = lambda request: request.reply(400)
    with (
        pytest.raises(RayjobError, match="/TOKEN/org") as caught,
        redact_errors(load_config(Request(project=app.directory))),
    ):
        app.build_bundle(packages=["other"])
    assert TOKEN not in str(caught.value)


def test_netrc_that_is_not_utf_8_is_ignored(create_app, tmp_path, monkeypatch):
    (tmp_path / "netrc").write_bytes(b"# caf\xe9\nmachine host login a password b\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    uv_config = UvConfig(load_config(Request(project=create_app().directory)).project)
    assert list(iter_authorizations("https://host/simple", uv_config)) == []
