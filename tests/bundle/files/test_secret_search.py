"""A bundle that contains the value of a known credential is rejected."""

import base64
import gzip
import io
import json
import random
import zipfile
from dataclasses import replace

import pytest

from rayjob import Bundle, ConfigError
from rayjob.bundle.blob import Blob
from rayjob.bundle.files.secret_search import reject_known_secrets
from rayjob.config.loader import Request, load_config
from rayjob.protocol.environment import DistributionFile, Pin
from rayjob.protocol.filesystem import CHUNK_SIZE

SECRET = "k3Xq9TzLw2Rb7VnA5hYc8MdE"


def create_zip(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def get_build_error(app, **options):
    with pytest.raises(ConfigError, match="must not contain a secret") as caught:
        reject_known_secrets(
            load_config(Request(project=app.directory)), app.build_bundle(**options)
        )
    assert SECRET not in str(caught.value)
    return caught.value.message


@pytest.fixture(scope="module")
def app_and_bundle(shared_project):
    app = shared_project(secrets=["API_TOKEN?"], secret_files=["login"])
    return app, app.build_bundle()


@pytest.fixture
def search(app_and_bundle, monkeypatch):
    """Return a function that searches a bundle with `entries`, and returns the error's message."""
    app, bundle = app_and_bundle
    monkeypatch.setenv("API_TOKEN", SECRET)

    def search_entries(entries, secret_file=""):
        config = load_config(Request(project=app.write({"login": secret_file}).directory))
        blobs = {
            path: Blob.from_bytes(content)
            if isinstance(content, bytes)
            else Blob.from_file(content)
            for path, content in entries.items()
        }
        try:
            reject_known_secrets(config, replace(bundle, entries=blobs))
        except ConfigError as error:
            return error.message
        return None

    return search_entries


def test_every_copy_of_an_env_file_value_is_named(project):
    files = {
        "vars.txt": f"API_TOKEN={SECRET}\n",
        "notes/old settings": f"DEBUG=1\nAPI_TOKEN={SECRET}\n",
        "main.py": f"token = {SECRET!r}",
    }
    message = get_build_error(project(files=files, env_file="vars.txt").lock())
    assert message.splitlines()[1:] == [
        "  main.py contains the value of API_TOKEN in vars.txt",
        "  notes/old settings contains the value of API_TOKEN in vars.txt",
    ]


def test_common_values_in_the_source_are_accepted(project):
    text = (
        "DEBUG=true\nREGION=us-east-1\nDB=postgresql://postgres:postgres@db/x\nPASSWORD=changeme\n"
    )
    files = dict.fromkeys(["vars.txt", "compose.yaml", "main.py"], text)
    app = project(files=files, env_file="vars.txt").lock()
    assert app.list_bundled_files() >= {"compose.yaml", "main.py"}


def test_template_of_an_env_file_is_rejected_only_for_a_random_value(project):
    template = "API_KEY=sk-ant-api03-...\nDB=postgresql://mlflow:mlflow_pass123@localhost/db\n"
    files = {".env.example": template, ".env": f"{template}HF_TOKEN={SECRET}\n"}
    app = project(files=files, env_file=".env").lock()
    assert ".env.example" in app.list_bundled_files()
    app.write({".env.example": files[".env"]})
    assert ".env.example contains the value of HF_TOKEN" in get_build_error(app)


def test_secret_in_the_manifest_is_rejected(project, monkeypatch):
    monkeypatch.setenv("API_TOKEN", SECRET)
    app = project(secrets=["API_TOKEN"]).lock()
    assert "the manifest" in get_build_error(app, env={"HEADER": f"Bearer {SECRET}"})


def test_index_password_in_an_application_table_is_rejected(project, monkeypatch):
    monkeypatch.setenv("UV_INDEX_CORP_PASSWORD", SECRET)
    app = project()
    app.data["tool"]["app"] = {"mirror": f"https://me:{SECRET}@host/simple"}
    message = get_build_error(app.save().lock())
    assert "pyproject.toml contains the value of UV_INDEX_CORP_PASSWORD" in message


def test_secret_in_a_local_wheel_is_rejected(project, monkeypatch):
    monkeypatch.setenv("API_TOKEN", SECRET)
    project("lib", backend="uv_build", files={"src/lib/__init__.py": f"KEY = {SECRET!r}\n" * 9})
    app = project(deps=["lib"], uv={"sources": {"lib": {"path": "../lib"}}}, secrets=["API_TOKEN"])
    message = get_build_error(app.lock())
    assert "lib/__init__.py in lib-1.0-py3-none-any.whl contains the secret API_TOKEN" in message


def test_prebuilt_bundle_is_searched_for_the_secrets_of_the_submission(
    project, tmp_path, monkeypatch
):
    files = {"src/app/__init__.py": f"KEY = {SECRET!r}\n" * 9}
    app = project(backend="uv_build", files=files, editable=False, entrypoint="true").lock()
    path = app.build_bundle().write(tmp_path)
    monkeypatch.setenv("API_TOKEN", SECRET)
    config = load_config(Request(project=app.directory, flags={"secrets": ["API_TOKEN"]}))
    with pytest.raises(
        ConfigError, match=r"(?s)app/__init__.py in app-1.0.*build the bundle again"
    ):
        reject_known_secrets(config, Bundle.open(path), is_prebuilt=True)


@pytest.mark.parametrize("compress", [gzip.compress, lambda data: create_zip({"a": data})])
def test_secret_in_a_compressed_backup_is_rejected(search, compress):
    data = compress(SECRET.encode() * 9)
    assert SECRET.encode() not in data
    assert "backup contains" in search({"files/backup": data})


@pytest.mark.parametrize("data", [b"PK\x03\x04 truncated", b"\x1f\x8b truncated"])
def test_damaged_archive_is_accepted(search, data):
    assert search({"files/a": data}) is None


def test_secret_across_two_chunks_of_a_large_file_is_rejected(search, tmp_path):
    path = tmp_path / "large"
    with path.open("wb") as file:
        file.seek(11 * 10**6 // CHUNK_SIZE * CHUNK_SIZE - 1)
        file.write(SECRET.encode())
    assert "large contains" in search({"files/large": path})


def test_copy_of_a_secret_file_is_rejected_even_with_a_weak_password(search):
    content = b"PASSWORD=hunter2\n"
    entries = {
        "files/copy": content,
        "files/login.example": content,
        "sources/lib.zip": create_zip({"copy": content}),
    }
    assert search(entries, secret_file=content).splitlines()[1:] == [
        "  copy contains the content of login",
        "  copy in lib.zip contains the content of login",
    ]


def test_private_key_is_found_with_escaped_line_breaks(search):
    body = base64.encodebytes(random.Random(0).randbytes(600)).decode()
    key = f"-----BEGIN PRIVATE KEY-----\n{body}-----END PRIVATE KEY-----\n"
    source = f"KEY = {json.dumps(key)}".encode()
    assert "main.py contains" in search({"files/main.py": source}, secret_file=key)


def test_unchanged_content_is_searched_again_only_for_new_secrets(search, monkeypatch):
    other_secret = SECRET[::-1]
    entries = {"files/data": bytes(2**20) + other_secret.encode()}
    assert search(entries) is None
    with monkeypatch.context() as patch:
        patch.delattr(Blob, "iter_chunks")
        assert search(entries) is None
    monkeypatch.setenv("API_TOKEN", other_secret)
    assert "data contains" in search(entries)
    assert "data contains" in search(entries)


def test_vendored_sdist_of_a_build_requirement_is_accepted(app_and_bundle, monkeypatch):
    app, bundle = app_and_bundle
    monkeypatch.setenv("API_TOKEN", SECRET)
    path = "wheels/tool-1.0.tar.gz"
    pin = Pin("tool", "1.0", sdist=DistributionFile(path=path))
    bundle = replace(
        bundle,
        environment=replace(bundle.environment, build_pins=(pin,)),
        entries={
            path: Blob.from_bytes(gzip.compress(b"source")),
            "files/main.py": Blob.from_bytes(SECRET.encode()),
        },
    )
    config = load_config(Request(project=app.write({"login": ""}).directory))
    with pytest.raises(ConfigError) as caught:
        reject_known_secrets(config, bundle)
    assert caught.value.message.splitlines()[1:] == ["  main.py contains the secret API_TOKEN"]
