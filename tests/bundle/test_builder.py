"""Building bundles with each build backend, directly and through `uv build`."""

import os
import shutil
import time

import pytest
from support.projects import REPOSITORY, Project, get_pinned_versions, read_wheel_files

import rayjob
from rayjob import Bundle

each_backend = pytest.mark.parametrize(
    "backend",
    [
        "uv_build",
        pytest.param("setuptools", marks=pytest.mark.slow),
        pytest.param("flit", marks=pytest.mark.slow),
    ],
)
PACKAGE_FILES = {
    "src/app/__init__.py": "",
    "src/app/module.py": "",
    ".gitignore": "*.egg-info\n.venv",
}


@each_backend
def test_build_leaves_no_output_in_project_to_affect_next_build(project, backend):
    app = project(backend=backend, files=PACKAGE_FILES).lock()
    snapshot = app.take_snapshot()
    assert "app/module.py" in read_wheel_files(app.build_bundle(), "app")
    assert app.take_snapshot() == snapshot
    (app / "src/app/module.py").unlink()
    assert "app/module.py" not in read_wheel_files(app.build_bundle(), "app")


@each_backend
def test_hook_writes_same_bundle_as_api(project, tmp_path, backend):
    app = project(backend=backend, files=PACKAGE_FILES).with_hook().lock()
    app.run_uv("build")
    expected = app.build_bundle().write(tmp_path).read_bytes()
    assert (app / "dist/app-1.0.rayjob").read_bytes() == expected


@each_backend
def test_project_with_hook_installs_without_rayjob(project, backend):
    app = project(backend=backend, files=PACKAGE_FILES).with_hook().lock()
    assert "Installed 1 package" in app.run_uv("sync")


def test_bundle_is_identical_from_any_directory_or_copy(project, tmp_path):
    root = project(
        "root",
        uv={"workspace": {"members": ["m/*"]}},
        files={"shared.txt": ""},
        additional_files=["shared.txt"],
    )
    app = Project(root / "m/app", backend="uv_build", files={"examples/x/run.py": ""})
    Project(root / "m/other", backend="uv_build")
    root.lock().commit()
    copy = shutil.copytree(root.directory, tmp_path / "elsewhere", copy_function=shutil.copy)

    def read_archive(bundle):
        return bundle.write(tmp_path / "out").read_bytes()

    expected = read_archive(app.build_bundle())
    assert read_archive(rayjob.build(project=app / "examples/x")) == expected
    assert read_archive(rayjob.build(project=copy, package="app")) == expected


def test_caches_detect_edit_that_preserves_size_and_mtime(project):
    padding = "#" * 2**21
    files = {"src/app/__init__.py": "A", "large.txt": f"A{padding}"}
    app = project(backend="uv_build", files=files).lock()
    time.sleep(2.1)  # Only files whose ctime is stable are cached.
    assert app.build_bundle().digest == app.build_bundle().digest

    for name, text in {"src/app/__init__.py": "B", "large.txt": f"B{padding}"}.items():
        status = (app / name).stat()
        app.write({name: text})
        os.utime(app / name, ns=(status.st_atime_ns, status.st_mtime_ns))
    bundle = app.build_bundle()
    assert read_wheel_files(bundle, "app")["app/__init__.py"] == b"B"
    assert bundle.entries["files/src/app/__init__.py"].read() == b"B"
    assert bundle.entries["files/large.txt"].read()[:1] == b"B"


@pytest.mark.slow
def test_rayjob_and_its_exclusive_dependencies_are_omitted(project):
    sources = {"rayjob": {"path": str(REPOSITORY)}}
    bundle = project(deps=["rayjob", "click"], uv={"sources": sources}).lock().build_bundle()
    assert set(get_pinned_versions(bundle)) <= {"click", "colorama"}
    assert bundle.environment.packages == ()


def test_local_package_gets_installer_when_nodes_provide_all_dependencies(project, index):
    index.add_wheel("uv", "0.14.0")
    app = project(backend="uv_build", uv=index.get_uv_settings(default=True), provided=True)
    bundle = app.lock().build_bundle()
    assert bundle.environment.installer.wheels[0].path in bundle.entries


@pytest.mark.slow
def test_each_workspace_member_gets_its_own_bundle(project):
    root = project("root", uv={"workspace": {"members": ["m/*"]}, "package": False})
    for name, requirement in (("one", "six"), ("two", "mdurl")):
        Project(root / f"m/{name}", backend="hatchling", deps=[requirement]).with_hook()
    del root.data["project"]
    root.save().lock().run_uv("build", "--package", "one")
    assert [path.name for path in (root / "dist").glob("*.rayjob")] == ["one-1.0.rayjob"]
    root.run_uv("build", "--all-packages")
    assert set(get_pinned_versions(Bundle.open(root / "dist/two-1.0.rayjob"))) == {"mdurl"}
