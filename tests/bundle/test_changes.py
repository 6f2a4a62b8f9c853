"""Detecting changes to the files of a job."""

import os

import pytest
from support.projects import Project

from rayjob.bundle.changes import ChangeWatcher
from rayjob.config.loader import Request, load_config

FILES = {"main.py": "A", "src/app/module.py": "", "logs/a.log": "", ".gitignore": "*.log\n.env"}


def load_project_config(app):
    return load_config(Request(project=app.directory))


def get_changes(watcher, app):
    return {os.path.relpath(path, app.directory) for path in watcher.wait_for_changes(0)}


@pytest.fixture
def app(project):
    app = project(files=FILES, exclude=["notes/"])
    app.run_git("init", "-q")
    return app


def test_reports_each_written_added_and_removed_file_once(app):
    watcher = ChangeWatcher(load_project_config(app))
    assert get_changes(watcher, app) == set()
    app.write({"main.py": "AB", "src/app/new/deep/other.py": ""})
    (app / "src/app/module.py").unlink()
    assert get_changes(watcher, app) == {
        "main.py",
        "src/app/new/deep/other.py",
        "src/app/module.py",
    }
    assert get_changes(watcher, app) == set()


def test_atomic_save_is_one_change(app):
    watcher = ChangeWatcher(load_project_config(app))
    app.write({"main.py.tmp": "B"})
    (app / "main.py.tmp").replace(app / "main.py")
    assert get_changes(watcher, app) == {"main.py"}


def test_ignored_excluded_downloaded_and_editor_files_are_no_change(app):
    watcher = ChangeWatcher(load_project_config(app))
    names = ["logs/a.log", "b.log", "notes/a.md", "rayjob-runs/1/a.py", ".venv/a.py"]
    app.write(dict.fromkeys([*names, ".main.py.swp", "main.py~", "__pycache__/a.pyc"], "text"))
    assert get_changes(watcher, app) == set()


def test_ignored_files_that_settings_name_are_watched(app):
    app.write({".env": "A=1", "key.log": ""})
    app.update_settings(env_file=".env", secret_files=["key.log"], additional_files=["logs/*.log"])
    watcher = ChangeWatcher(load_project_config(app))
    names = {".env", "key.log", "logs/a.log", "logs/new.log", "uv.lock"}
    app.write(dict.fromkeys(names, "A=22"))
    assert get_changes(watcher, app) == names


def test_watching_continues_while_files_cannot_be_selected(app):
    app.update_settings(additional_files=["missing.log"])
    watcher = ChangeWatcher(load_project_config(app))
    app.write({"main.py": "AB"})
    assert get_changes(watcher, app) == {"main.py"}
    app.write({"missing.log": ""})
    assert get_changes(watcher, app) == {"missing.log"}


def test_module_that_script_starts_to_import_is_reported_with_the_script(tmp_path):
    header = "# /// script\n# ///\n"
    (tmp_path / "job.py").write_text(header)
    (tmp_path / "helper.py").write_text("")
    watcher = ChangeWatcher(load_config(Request(job="job.py", working_dir=tmp_path)))
    (tmp_path / "job.py").write_text(f"{header}import helper")
    assert watcher.wait_for_changes(0) == {tmp_path / "job.py", tmp_path / "helper.py"}


@pytest.mark.slow
def test_update_adds_path_dependency_and_reports_edit_during_build(project, tmp_path):
    library = Project(tmp_path / "library", backend="uv_build", files={"a.txt": "", "b.txt": ""})
    app = project(deps=["library"], uv={"sources": {"library": {"path": "../library"}}})
    config = load_project_config(app.lock())
    watcher = ChangeWatcher(config)
    bundle = app.build_bundle()
    library.write({"a.txt": "during the build"})
    watcher.update(config, bundle)
    assert get_changes(watcher, app) == {"../library/a.txt"}
    library.write({"b.txt": "later"})
    assert get_changes(watcher, app) == {"../library/b.txt"}


@pytest.mark.slow
def test_finds_new_file_in_directory_that_had_only_ignored_files(app):
    watcher = ChangeWatcher(load_project_config(app))
    app.write({"logs/plot.py": ""})
    assert watcher.wait_for_changes(60) == {app / "logs/plot.py"}


def test_local_sources_are_watched_before_any_build(project, tmp_path):
    sources = {"a": {"path": "../a"}, "b": [{"path": "../b.whl"}], "c": {"path": "../missing"}}
    app = project(uv={"sources": sources})
    lock = '[[package]]\r\nsource = { editable = "../d" }\r\n[[package]]\nsource = { path = "../e.zip" }'
    app.write({"uv.lock": lock})
    names = {"../a/module.py", "../b.whl", "../d/module.py", "../e.zip"}
    app.write(dict.fromkeys(names, ""))
    watcher = ChangeWatcher(load_project_config(app))
    app.write(dict.fromkeys(names, "changed"))
    assert get_changes(watcher, app) == names


def test_path_dependency_that_failed_build_added_is_watched(app):
    app.write({"../library/module.py": ""})
    watcher = ChangeWatcher(load_project_config(app))
    app.write({"uv.lock": '[[package]]\nsource = { directory = "../library" }'})
    assert get_changes(watcher, app) == {"uv.lock"}
    watcher.add_declared_packages()
    app.write({"../library/module.py": "fixed"})
    assert get_changes(watcher, app) == {"../library/module.py"}
