"""Listing a project's files: default exclusions, symbolic links and size limits."""

import os
import subprocess

import pytest
from support.projects import RAYJOB, Project

from rayjob import Bundle, ConfigError
from rayjob.bundle import tree
from rayjob.protocol.filesystem import open_atomically

PROJECT_FILES = {"pyproject.toml", "uv.lock"}


@pytest.mark.parametrize("is_repository", [True, False])
def test_ignored_files_secrets_and_caches_are_excluded(project, is_repository):
    excluded_names = [
        ".env",
        ".env.prod",
        "deploy/server.pem",
        ".venv/lib/x.py",
        "env2/pyvenv.cfg",
        "__pycache__/x.pyc",
        "run.log",
        "sub/out/x.bin",
        "rayjob-runs/1/model.pt",
    ]
    included_files = {
        ".gitignore": "*.log",
        "sub/.gitignore": "out/\n!included.log",
        "sub/included.log": "",
        ".env.example": "",
    }
    app = project().lock().write(included_files)
    if is_repository:
        app.commit()
        with (app / ".git/large").open("wb") as file:
            file.truncate(150 * 10**6)
    app.write(dict.fromkeys([*excluded_names, "untracked.py"], "x"))
    assert app.list_bundled_files() == {*PROJECT_FILES, *included_files, "untracked.py"}


def test_exclude_pattern_does_not_match_parents_of_project(project):
    app = project(".hidden/app", files={"main.py": "1", ".notes": ""}, exclude=[".*"]).lock()
    assert app.list_bundled_files() == {*PROJECT_FILES, "main.py"}
    assert app.write({"main.py": "2"}).build_bundle().entries["files/main.py"].read() == b"2"


@pytest.mark.slow
def test_redirected_output_and_cache_directory_are_excluded(project):
    app = project(backend="uv_build").lock()
    env = {**os.environ, "RAYJOB_CACHE_DIR": str(app / "cache")}
    with (app / "train.log").open("w") as log:
        result = subprocess.run(
            [*RAYJOB, "build"], cwd=app.directory, env=env, stdout=log, stderr=log
        )
    assert result.returncode == 0, (app / "train.log").read_text()
    entries = Bundle.open(app / "dist/app-1.0.rayjob").entries
    names = {name.removeprefix("files/") for name in entries if name.startswith("files/")}
    assert names == {*PROJECT_FILES, "src/app/__init__.py"}


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["build/a.sh", "dist/a.js", ".cache/a.json", "a.egg-info/PKG-INFO"]
)
def test_tracked_file_is_included_whatever_its_directory_is_named(project, name):
    app = project(files={name: ""}).lock()
    app.commit()
    assert name in app.list_bundled_files()


def test_link_that_leaves_the_checkout_is_rejected_unless_excluded(project):
    app = project().lock()
    (app / "link").symlink_to("/etc")
    with pytest.raises(ConfigError, match=r'(?s)outside the project.*exclude = \["/link"\]'):
        app.build_bundle()
    assert app.list_bundled_files(exclude=["link"]) == PROJECT_FILES


def test_size_limit_error_gives_the_line_that_excludes_the_heaviest_directory(project):
    root = project("root", uv={"workspace": {"members": ["app"]}})
    app = Project(root / "app")
    for number in range(30):
        root.write({f"docs/videos/{number}.mp4": ""})
        os.truncate(root / f"docs/videos/{number}.mp4", 4 * 10**6)
    root.lock()
    expected = r'(?s)120 MB  \.\./docs/videos/.*`exclude = \["/docs/videos/"\]`.* in \.\./pyproject'
    with pytest.raises(ConfigError, match=expected):
        app.build_bundle()
    root.update_settings(exclude=["/docs/videos/"])
    assert app.list_bundled_files() == {*PROJECT_FILES, "app/pyproject.toml"}


@pytest.mark.parametrize(
    ("size", "additional_files", "fix"),
    [(150 * 10**6, [], "additional-files"), (5 * 2**30, ["data"], "storage")],
)
def test_size_limit_error_lists_largest_paths(project, size, additional_files, fix):
    app = project(files={"data/large.bin": ""}).lock()
    os.truncate(app / "data/large.bin", size)
    with pytest.raises(ConfigError, match=f"(?s)B  data/large.bin.*{fix}"):
        app.build_bundle(additional_files=additional_files)


def test_partly_written_bundle_is_excluded(project):
    app = project().lock()
    with open_atomically(app / "app.rayjob"):
        assert app.list_bundled_files() == {"pyproject.toml", "uv.lock"}


def test_untracked_build_directory_of_setuptools_is_excluded(project):
    app = project(files={"build/lib/app/private.py": ""}).lock()
    (app / "build/bdist.linux-x86_64").mkdir()
    assert app.list_bundled_files() == PROJECT_FILES


def test_excluded_files_do_not_count_toward_the_file_limit(project, monkeypatch):
    monkeypatch.setattr(tree, "MAX_FILE_COUNT", 5)
    app = project(files={f"images/{number}.jpg": "" for number in range(10)}).lock()
    with pytest.raises(ConfigError, match="over 5 files"):
        app.build_bundle()
    assert app.list_bundled_files(exclude=["*.jpg"]) == PROJECT_FILES
