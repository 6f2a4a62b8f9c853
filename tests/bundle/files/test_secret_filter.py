"""Secrets are excluded from a bundle, however they were selected."""

import io
import os
import zipfile

import pytest
import tomli
from support.projects import UV, Project, create_wheel, read_wheel_files, run_command

from rayjob import ConfigError

PROJECT_FILES = {"pyproject.toml", "uv.lock"}
PRIVATE_KEY = "-----BEGIN OPENSSH PRIVATE KEY-----\nhunter2\n-----END OPENSSH PRIVATE KEY-----\n"
CREDENTIAL_NAMES = [
    ".aws/credentials",
    ".docker/config.json",
    ".env",
    ".env-prod",
    ".netrc",
    ".npmrc",
    ".pgpass",
    ".streamlit/secrets.toml",
    "a/.env.local",
    "client_secret_1.json",
    "credentials.json",
    "gcp-credentials.json",
    "id_ed25519_work",
    "kaggle.json",
    "terraform.tfstate",
    "tls.key",
]


def unpack_recursively(data):
    if not zipfile.is_zipfile(io.BytesIO(data)):
        return data
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return b"".join(unpack_recursively(archive.read(name)) for name in archive.namelist())


def read_all_content(bundle, directory):
    """Write `bundle` to `directory`, and return the content of every file in it or its archives."""
    return unpack_recursively(bundle.write(directory).read_bytes())


@pytest.fixture
def app_with_ignored_secret(project):
    return project(files={"conf/.env": "", "conf/a.txt": "", ".gitignore": "conf"}).lock()


@pytest.fixture(scope="module")
def app_with_passwords(shared_project):
    headers = {"X-Gateway-Password": 'hunter2"', "X-Pin": "1", "X-Token": "${TOKEN}"}
    return shared_project(
        clusters={"prod": {"address": "https://me:hunter2@ray.example", "headers": headers}},
        env={"DB": "postgres://me:hunter2@db.example/x", "PLAIN": "1"},
        jobs={"load": {"entrypoint": "load https://me:hunter2@data.example/x"}},
        uv={"extra-build-dependencies": {"x": ["y @ https://me:hunter2@files.example/y.zip"]}},
    )


@pytest.fixture(scope="module")
def redacted_bundle(app_with_passwords):
    return app_with_passwords.build_bundle()


def test_untracked_credentials_are_excluded_and_reported(project):
    harmless = [".env.example", ".env.prod.sample", "id_rsa.pub", "secrets.py", "tokenizer.json"]
    files = dict.fromkeys([*CREDENTIAL_NAMES, *harmless], "x")
    app = project(files={**files, "ca.pem": "-----BEGIN CERTIFICATE"}).lock()
    assert app.list_bundled_files() == {*PROJECT_FILES, *harmless, "ca.pem"}
    assert app.build_bundle().excluded_secrets == tuple(sorted(CREDENTIAL_NAMES))


def test_tracked_files_are_excluded_only_if_certainly_secret(project):
    included = {
        "data/answers.key": "a",
        "conf/defaults.env": "A=1",
        "keys.py": f"'''\n{PRIVATE_KEY}'''",
    }
    account = '{"type": "service_account", "private_key": "-----BEGIN PRIVATE KEY-----\\\\n"}'
    secrets = {".env": "A=1", "deploy": PRIVATE_KEY, "proj-1a2b.json": account, "vars.txt": "A=1"}
    app = project(files=included | secrets, env_file="vars.txt").lock()
    app.commit()
    assert app.list_bundled_files() == {*PROJECT_FILES, *included}
    assert set(app.build_bundle().excluded_secrets) == set(secrets)


def test_link_to_secret_is_excluded(project):
    app = project(files={".env": "A=1"}).lock()
    (app / "settings.txt").symlink_to(".env")
    assert app.list_bundled_files() == PROJECT_FILES


def test_secret_in_listed_directory_is_excluded(app_with_ignored_secret):
    assert "conf/.env" not in app_with_ignored_secret.list_bundled_files(additional_files=["conf"])


def test_secret_listed_by_name_is_included(app_with_ignored_secret):
    assert "conf/.env" in app_with_ignored_secret.list_bundled_files(additional_files=["conf/.env"])


def test_secret_in_command_is_rejected(app_with_ignored_secret):
    with pytest.raises(ConfigError, match="secret-files"):
        app_with_ignored_secret.build_bundle(entrypoint="load conf/.env")


def test_secrets_of_other_jobs_are_excluded_from_files_and_wheels(project):
    files = {
        "src/app/__init__.py": "",
        "src/app/.env": "A=1",
        "src/app/login.json": "x",
        "vars.txt": "A=1",
    }
    jobs = {"other": {"env-file": "vars.txt", "secret-files": ["src/app/login.json"]}}
    app = project(backend="uv_build", files=files, jobs=jobs).lock()
    assert app.list_bundled_files() == {*PROJECT_FILES, "src/app/__init__.py"}
    members = read_wheel_files(app.build_bundle(), "app")
    assert [name for name in members if name.startswith("app/")] == ["app/__init__.py"]


def test_secrets_declared_by_dependency_or_uv_run_are_excluded(project):
    project("lib", backend="uv_build", files={"login.json": "x"}, secret_files=["login.json"])
    app = project(
        deps=["lib"],
        uv={"sources": {"lib": {"path": "../lib", "editable": True}}},
        jobs={"other": {"entrypoint": "uv run --env-file vars.txt train"}},
        files={"vars.txt": "A=1"},
    )
    assert app.lock().build_bundle().excluded_secrets == ("../lib/login.json", "vars.txt")


@pytest.mark.slow
@pytest.mark.parametrize("editable", [True, False])
def test_force_included_secrets_are_removed_from_wheel(project, tmp_path, editable):
    secret_names = {".env", "id_rsa", "login.json"}
    files = {f"conf/{name}": f"hunter2 {name}" for name in secret_names}
    files |= {"conf/a.yaml": "harmless", ".env": "hunter2", ".gitignore": "conf\n.env"}
    app = project(backend="hatchling", files=files, secret_files=["conf/login.json"])
    wheel_target = {"force-include": {"conf": "app/conf", ".env": "app/renamed.txt"}}
    app.data["tool"]["hatch"] = {"build": {"targets": {"wheel": wheel_target}}}
    bundle = app.save().lock().build_bundle(editable=editable)

    content = read_all_content(bundle, tmp_path)
    assert b"hunter2" not in content
    assert b"harmless" in content
    assert {os.path.basename(name.split()[0]) for name in bundle.excluded_secrets} == secret_names

    wheel = tmp_path / "app-1.0-py3-none-any.whl"
    wheel.write_bytes(bundle.entries[bundle.environment.packages[0].wheel].read())
    run_command(UV, "pip", "install", "--target", tmp_path / "site", wheel)
    assert os.listdir(tmp_path / "site/app/conf") == ["a.yaml"]


@pytest.mark.parametrize("editable", [True, False])
def test_exclude_applies_to_wheel_members(project, tmp_path, editable):
    files = {"src/app/__init__.py": "", "src/app/login.json": "hunter2", ".gitignore": "*.json"}
    app = project(backend="uv_build", files=files, exclude=["login.json"], editable=editable).lock()
    assert b"hunter2" not in read_all_content(app.build_bundle(), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("editable", [True, False])
def test_size_limit_applies_to_wheel_members(project, editable):
    files = {"src/app/__init__.py": "", "src/app/large.bin": "", ".gitignore": "*.bin"}
    app = project(backend="uv_build", files=files, editable=editable).lock()
    os.truncate(app / "src/app/large.bin", 101 * 10**6)
    with pytest.raises(ConfigError, match=r"101 MB  src/app/large\.bin"):
        app.build_bundle()


def test_secrets_are_excluded_from_source_archives(project, tmp_path):
    files = {".npmrc": "hunter2", "notes.txt": "hunter2", "lib.c": "harmless"}
    project("lib", backend="hatchling", files=files)
    remote = project("remote", backend="hatchling", files={"deploy": PRIVATE_KEY})
    remote.commit()
    sources = {"lib": {"path": "../lib"}, "remote": {"git": remote.directory.as_uri()}}
    app = project(deps=sources, uv={"sources": sources}, build_on_node=list(sources)).lock()
    bundle = app.build_bundle(exclude=["../lib/notes.txt"])

    content = read_all_content(bundle, tmp_path)
    assert b"hunter2" not in content
    assert b"harmless" in content
    assert bundle.excluded_secrets == ("../lib/.npmrc", "deploy in remote")


def test_bundle_contains_no_password_from_settings(redacted_bundle, tmp_path):
    assert b"hunter2" not in read_all_content(redacted_bundle, tmp_path)


def test_pyproject_retains_header_references_and_metadata(app_with_passwords, redacted_bundle):
    pyproject = tomli.loads(redacted_bundle.entries["files/pyproject.toml"].read().decode())
    assert pyproject["tool"]["rayjob"]["clusters"]["prod"]["headers"] == {"X-Token": "${TOKEN}"}
    assert pyproject["project"] == app_with_passwords.data["project"]


def test_variable_with_password_is_stored_as_secret_name(redacted_bundle):
    settings = redacted_bundle.settings.run_settings
    assert settings["env"] == {"PLAIN": "1"}
    assert settings["secrets"] == ["DB"]


def test_bundled_lock_is_usable_without_local_absolute_paths(tmp_path):
    create_wheel(tmp_path / "links", "dep")
    env = {"UV_FIND_LINKS": str(tmp_path / "links"), "UV_NO_INDEX": "1"}
    app = Project(tmp_path / "app", deps=["dep"]).lock(env=env)
    assert str(tmp_path) in (app / "uv.lock").read_text()
    with pytest.MonkeyPatch.context() as patch:
        for name, value in env.items():
            patch.setenv(name, value)
        bundled_lock = app.build_bundle().entries["files/uv.lock"].read()
    assert str(tmp_path).encode() not in bundled_lock
    assert "dep==1.0" in app.write({"uv.lock": bundled_lock}).run_uv("sync", "--frozen")
