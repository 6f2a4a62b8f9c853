"""A local wheel is rebuilt whenever uv would rebuild it, and is cached only if that is safe."""

import zipfile

import pytest
from support.oracle import install_with_uv_sync
from support.projects import Project, read_wheel_files

from rayjob import cache
from rayjob.bundle.wheels.cache_keys import evaluate_cache_keys
from rayjob.config.project import Pyproject

CODE_GENERATION_HOOK = """
from pathlib import Path
from hatchling.builders.hooks.plugin.interface import BuildHookInterface

class Hook(BuildHookInterface):
    def initialize(self, version, build_data):
        module = Path("src/app/generated.py")
        text = Path("../schema/a.txt").read_text()
        if module.read_text() != text:
            module.write_text(text)
"""


@pytest.fixture(autouse=True)
def _treat_files_as_stable(monkeypatch):
    monkeypatch.setattr(cache, "is_stable", lambda _: True)


@pytest.mark.slow
def test_wheel_is_rebuilt_when_a_file_in_cache_keys_changes(project):
    files = {
        "hatch_build.py": CODE_GENERATION_HOOK,
        "src/app/generated.py": "old",
        "../schema/a.txt": "old",
    }
    cache_keys = [{"file": "pyproject.toml"}, {"file": "../schema/*.{txt,json}"}]
    app = project(backend="hatchling", files=files, uv={"cache-keys": cache_keys}, editable=False)
    app.data["tool"]["hatch"] = {"build": {"hooks": {"custom": {}}}}
    app.save().lock()
    assert read_wheel_files(app.build_bundle(), "app")["app/generated.py"] == b"old"
    app.write({"../schema/a.txt": "new"})
    assert read_wheel_files(app.build_bundle(), "app")["app/generated.py"] == b"new"
    assert install_with_uv_sync(app)["app/generated.py"] == "new"


@pytest.mark.slow
def test_member_wheel_is_rebuilt_when_the_root_gitignore_changes(project):
    root = project("root", uv={"workspace": {"members": ["lib"]}}, files={".gitignore": "*.txt"})
    lib = Project(root / "lib", backend="hatchling", files={"src/lib/a.txt": ""}, editable=False)
    root.lock().commit()
    assert "lib/a.txt" not in read_wheel_files(lib.build_bundle(), "lib")
    root.write({".gitignore": ""})
    assert "lib/a.txt" in read_wheel_files(lib.build_bundle(), "lib")
    assert "lib/a.txt" in install_with_uv_sync(lib)


@pytest.mark.parametrize("kind", ["file", "dir", "env", "git"])
def test_each_kind_of_cache_key_detects_a_change(project, monkeypatch, tmp_path, kind):
    cache_keys = ["../a.txt", {"dir": "../build"}, {"env": "FLAVOUR"}, {"git": {"commit": True}}]
    app = project(uv={"cache-keys": cache_keys})
    app.commit()
    pyproject = Pyproject.read(app.directory)
    initial_state = evaluate_cache_keys(pyproject)
    if kind == "file":
        (tmp_path / "a.txt").touch()
    elif kind == "dir":
        (tmp_path / "build").mkdir()
    elif kind == "env":
        monkeypatch.setenv("FLAVOUR", "mint")
    else:
        app.commit()
    assert evaluate_cache_keys(pyproject) != initial_state


@pytest.mark.slow
@pytest.mark.parametrize("exclude", [[], [".env"]])
def test_wheel_with_a_secret_is_not_cached(project, exclude, monkeypatch, tmp_path):
    monkeypatch.setenv("RAYJOB_CACHE_DIR", str(tmp_path / "cache"))
    app = project(backend="hatchling", files={"src/app/.env": "KEY=1"}, exclude=exclude).lock()
    assert "app/.env" not in read_wheel_files(app.build_bundle(), "app")
    cached_wheels = list(cache.get_root().rglob("app-*.whl"))
    assert cached_wheels
    for path in cached_wheels:
        with zipfile.ZipFile(path) as archive:
            assert "app/.env" not in archive.namelist()
