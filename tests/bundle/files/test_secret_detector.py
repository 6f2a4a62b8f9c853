"""Backups of secrets, and the files of a `secrets` directory."""

import pytest
from support.projects import Project

PROJECT_FILES = {"pyproject.toml", "uv.lock"}
PROBABLE_SECRETS = [
    "#.env#",
    "..env.swp",
    ".env copy",
    ".env~",
    ".vars.txt.swo",
    "credentials.json.bak",
    "db_password.txt",
    "deploy/secrets/prod/db",
    "id_rsa.old~",
    "secrets/db_password.txt",
    "vars.txt.orig",
]
OTHER_FILES = [
    ".env.example",
    "main.py~",
    "secrets/README.md",
    "src/secrets/__init__.py",
    "src/secrets/schema.json",
    "tokens.txt",
]


@pytest.fixture
def app(tmp_path):
    """A project that is itself in a directory named `secrets`."""
    files = dict.fromkeys([*PROBABLE_SECRETS, *OTHER_FILES, "vars.txt"], "")
    return Project(tmp_path / "secrets/app", files=files, env_file="vars.txt").lock()


def test_untracked_probable_secrets_are_excluded(app):
    assert app.list_bundled_files() == {*PROJECT_FILES, *OTHER_FILES}


def test_tracked_probable_secrets_are_included(app):
    app.commit()
    assert app.list_bundled_files() == {*PROJECT_FILES, *OTHER_FILES, *PROBABLE_SECRETS}


def test_tracked_env_fixture_is_included_if_listed_by_name(project):
    name = "tests/apps/.env"
    app = project(files={name: "A=1"}).lock()
    app.commit()
    assert app.build_bundle().excluded_secrets == (name,)
    assert name in app.list_bundled_files(additional_files=[name])
