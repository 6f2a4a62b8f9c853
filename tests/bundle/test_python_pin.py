"""The note for a cluster whose Python is not the one that `.python-version` requests."""

import logging
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.projects import Project
from support.settings import load_project_config

from rayjob.bundle.python_pin import (
    _convert_to_specifiers,
    find_bundle_python_request,
    find_project_python_request,
    report_python_change,
)
from rayjob.bundle.target import Target, is_python_allowed
from rayjob.config.project import Script
from rayjob.process import find_uv

CLUSTER = Target(python="3.12.8")
GLOBAL_PIN = "../../config/uv/.python-version"


@pytest.fixture(autouse=True)
def _capture_notes(caplog):
    caplog.set_level(logging.INFO, "rayjob")


def format_note(request, path=".python-version", python="3.12.8"):
    return f"the job runs on the cluster's Python {python}, but {path} requests {request}"


def report_change(app, target=CLUSTER):
    report_python_change(find_project_python_request(load_project_config(app).project), target)


@pytest.mark.parametrize("version", ["3.11", "3.1", "3.12.3", "cpython@3.11", ">=3.13", "3.14t"])
def test_other_version_is_reported(project, caplog, version):
    report_change(project(files={".python-version": f"# A comment\n\n{version}\r\n3.12\n"}))
    assert caplog.messages == [format_note(version)]


@pytest.mark.parametrize("version", ["3.12", "3.12.8", "3", ">=3.11,<3.13", "", "/opt/python3.11"])
def test_request_that_allows_the_version_is_not_reported(project, caplog, version):
    report_change(project(files={".python-version": version}))
    assert caplog.messages == []


@pytest.mark.parametrize("target", [Target(), Target(python="3.11")])
def test_unknown_part_of_the_cluster_version_is_not_reported(project, caplog, target):
    report_change(project(files={".python-version": "3.11.4"}), target)
    assert caplog.messages == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("paths", "expected_path"),
    [
        (["../.python-version", "../../.python-version"], "../.python-version"),
        ([".python-version", "../.python-versions"], "../.python-versions"),
        (["../../.python-version", GLOBAL_PIN], GLOBAL_PIN),
        ([".python-version", "../../.python-version"], None),
    ],
)
def test_file_is_the_one_that_uv_run_reads(project, tmp_path, monkeypatch, paths, expected_path):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.delenv("UV_PYTHON", raising=False)
    root = project("root", uv={"workspace": {"members": ["member"]}})
    # No such Python exists, so the error of `uv run` names the version that it has read.
    versions = {path: f"3.9{index}" for index, path in enumerate(paths)}
    member = Project(root / "member", files=versions)
    result = subprocess.run([find_uv(), "run", "true"], cwd=member.directory, capture_output=True)
    request = find_project_python_request(load_project_config(member).project)
    if expected_path:
        assert f"Python {versions[expected_path]}" in result.stderr.decode()
        assert (request.display_path, request.text) == (expected_path, versions[expected_path])
    else:
        assert (result.returncode, request) == (0, None)


def test_script_reads_the_file_of_any_ancestor(tmp_path):
    path = tmp_path / "scripts/job.py"
    path.parent.mkdir()
    path.write_text("# /// script\n# ///\n")
    (tmp_path / ".python-version").write_text("3.11")
    request = find_project_python_request(Script.from_path(path).as_project(path.parent))
    assert request.display_path == "../.python-version"


@pytest.mark.parametrize("requires_python", ["==3.12.4", ">=3.12.3,<3.12.9"])
def test_python_with_no_patch_number_may_be_any_patch_release(requires_python):
    assert is_python_allowed(requires_python, Target(python="3.12"))
    assert not is_python_allowed(requires_python, Target(python="3.12.9"))
    assert not is_python_allowed(requires_python, Target(python="3.13"))


def test_build_reports_the_current_request_with_a_cached_resolution(project, caplog):
    app = project(provided=True, python_version="3.12").lock()
    for version in ("3.11", "3.11", "3.12", "3.13"):
        app.write({".python-version": version}).build_bundle()
    expected_versions = ("3.11", "3.11", "3.13")
    assert caplog.messages == [format_note(item, python="3.12") for item in expected_versions]


def test_version_file_of_a_built_bundle_is_reported(project, caplog):
    bundle = project(files={".python-version": "3.11"}, provided=True).lock().build_bundle()
    report_python_change(find_bundle_python_request(bundle), CLUSTER)
    assert caplog.messages == [format_note("3.11")]


@pytest.mark.slow
@pytest.mark.parametrize("excluded_names", [[], ["uv.lock"]])
def test_bundle_of_a_member_has_the_request_of_the_workspace_root(project, excluded_names):
    workspace = {"workspace": {"members": ["member"]}}
    root = project("root", uv=workspace, files={".python-version": "3.14"}, provided=True)
    member = Project(root / "member", files={".python-version": "3.11"})
    root.write({".gitignore": "\n".join(excluded_names)}).lock()
    request = find_bundle_python_request(member.build_bundle())
    assert (request.display_path, request.text) == ("../.python-version", "3.14")


@given(
    st.sampled_from(["3.{}", "3{}", "python3.{}", "cpython-3.{}-linux-x86_64-gnu", "3.{}t"]),
    st.integers(9, 15),
    st.integers(9, 15),
)
def test_request_allows_only_its_minor_version(template, requested_minor, cluster_minor):
    specifiers = _convert_to_specifiers(template.format(requested_minor))
    is_allowed = is_python_allowed(specifiers, Target(python=f"3.{cluster_minor}.1"))
    assert is_allowed == (requested_minor == cluster_minor)
