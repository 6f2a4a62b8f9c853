"""A build by rayjob gets the same settings as a build by `uv sync`."""

import io
import json
import zipfile

import pytest
from support.oracle import create_source_files, install_with_uv_sync
from support.projects import read_wheel_files

SETUP_PY = """
import json, os, helper, setuptools
open("dep.py", "w").write(json.dumps([helper.VERSION, os.environ["FLAVOUR"]]))
setuptools.setup(name="dep", version="1.0", py_modules=["dep"])
"""
BUILD_SETTINGS = {
    "extra-build-dependencies": {"dep": ["helper"]},
    "extra-build-variables": {"dep": {"FLAVOUR": "mint"}},
    "config-settings-package": {"dep": {"mode": "fast"}},
    "build-constraint-dependencies": ["helper<2"],
}


@pytest.fixture(autouse=True)
def _publish_helper(index):
    index.add_wheel("helper", "1.0")
    index.add_wheel("helper", "2.0")


def read_build_report(bundle):
    """Return what the test backend recorded about the build of `dep`."""
    return json.loads(read_wheel_files(bundle, "dep")["dep.json"])


@pytest.mark.slow
@pytest.mark.parametrize("source", ["directory", "unnamed", "git", "sdist"])
def test_build_gets_the_project_settings(project, index, tmp_path, source):
    files = create_source_files("dep", named=source in ("directory", "git"))
    dep = project("dep").write(files)
    uv = {**index.get_uv_settings(), **BUILD_SETTINGS}
    if source == "sdist":
        index.add_sdist("dep", files)
        index.add_wheel("uv", "0.14.0")
    elif source == "git":
        dep.commit()
        uv["sources"] = {"dep": {"git": dep.directory.as_uri()}}
    else:
        # The directory name must not be mistaken for the package name.
        uv["sources"] = {"dep": {"path": str(dep.directory.rename(tmp_path / "renamed"))}}
    app = project(deps=["dep"], uv=uv).lock()
    bundle = app.build_bundle(vendor=source == "sdist")

    expected = {"FLAVOUR": "mint", "helper": "1.0", "settings": {"mode": "fast"}}
    assert json.loads(install_with_uv_sync(app)["dep.json"]) == expected
    wheel = bundle.entries["wheels/dep-1.0-py3-none-any.whl"].read()
    assert json.loads(zipfile.ZipFile(io.BytesIO(wheel)).read("dep.json")) == expected


@pytest.mark.slow
def test_build_with_only_setup_py_gets_the_project_settings(project, index):
    dep = project("dep", files={"setup.py": SETUP_PY})
    (dep / "pyproject.toml").unlink()
    uv = {**index.get_uv_settings(), **BUILD_SETTINGS, "sources": {"dep": {"path": "../dep"}}}
    app = project(deps=["dep"], uv=uv).lock()
    expected = '["1.0", "mint"]'
    assert read_wheel_files(app.build_bundle(), "dep")["dep.py"].decode() == expected
    assert install_with_uv_sync(app)["dep.py"] == expected


@pytest.mark.slow
def test_changed_runtime_version_or_setting_invalidates_a_cached_wheel(project, index):
    dep = project("dep").write(create_source_files("dep"))
    dep.commit()
    uv = index.get_uv_settings() | {"sources": {"dep": {"git": dep.directory.as_uri()}}}
    uv["extra-build-dependencies"] = {"dep": [{"requirement": "helper", "match-runtime": True}]}
    for version, flavour in (("1.0", "mint"), ("2.0", "mint"), ("2.0", "lime")):
        uv["extra-build-variables"] = {"dep": {"FLAVOUR": flavour}}
        app = project(deps=["dep", f"helper=={version}"], uv=uv).lock()
        report = read_build_report(app.build_bundle())
        assert report["helper"] == version
        assert report["FLAVOUR"] == flavour
    assert report == json.loads(install_with_uv_sync(app)["dep.json"])


@pytest.mark.slow
def test_build_that_requires_rayjob_by_name_gets_the_running_one(project, index):
    index.add_wheel("rayjob", "99")
    project("dep").write(create_source_files("dep", ["rayjob"]))
    uv = index.get_uv_settings() | {"sources": {"dep": {"path": "../dep"}}}
    app = project(deps=["dep"], uv=uv).lock()
    assert read_build_report(app.build_bundle())["rayjob"] is True
    assert not [path for _, path, _ in index.requests if "rayjob" in path]
