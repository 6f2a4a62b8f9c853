"""The error and fix for a project whose Python version has no Ray wheel."""

import platform
import re
import sys

import pytest
from support.clusters import create_python_directory
from support.projects import UV, run_cli, run_command

from rayjob.cluster.python_support import find_project_python
from rayjob.config.loader import Request, load_config

SUPPORTED_PYTHON = f"3.{sys.version_info.minor}"
EXPECTED_FIX = (
    f'`requires-python = ">={SUPPORTED_PYTHON}"` in pyproject.toml, '
    f"then run `uv python pin {SUPPORTED_PYTHON}`"
)


@pytest.fixture
def app(project, index, monkeypatch, tmp_path):
    """A project on Python 3.15, whose index has a Ray only for the Python that runs the tests."""
    monkeypatch.delenv("UV_PYTHON")
    monkeypatch.setenv("PATH", create_python_directory(tmp_path / "bin"), prepend=":")
    abi = f"cp3{sys.version_info.minor}"
    index.add_wheel("ray", "2.61.0", tag=f"{abi}-{abi}-linux_{platform.machine()}")
    files = {".python-version": "3.15"}
    return project(python=">=3.15", files=files, uv=index.get_uv_settings(), entrypoint="true")


def assert_explains_missing_wheel(text):
    assert "Ray has no wheel for Python 3.15" in text
    assert EXPECTED_FIX in text
    assert "No solution found" not in text


def add_ray_dependency(app):
    app.data["project"]["dependencies"] = ["ray"]
    return app.save()


@pytest.mark.slow
def test_submit_to_the_local_cluster_reports_the_fix(app):
    result = app.lock().run_cli("submit", "--cluster", "local").assert_failed(2)
    assert_explains_missing_wheel(result.stderr)


def test_uv_python_overrides_the_pinned_version(app, monkeypatch):
    app.data["project"]["requires-python"] = ">=3.10"
    monkeypatch.setenv("UV_PYTHON", SUPPORTED_PYTHON)
    config = load_config(Request(project=app.save().directory))
    assert find_project_python(config).version.startswith(f"{SUPPORTED_PYTHON}.")


@pytest.mark.slow
def test_doctor_fails_for_the_local_cluster(app):
    result = app.lock().run_cli("doctor", "--cluster", "local")
    assert result.exit_code == 1
    assert_explains_missing_wheel(result.stdout)


@pytest.mark.slow
def test_doctor_explains_a_lock_that_uv_cannot_check(app, closed_url):
    add_ray_dependency(app.lock())
    findings = app.run_cli("doctor", "--address", closed_url, "--json").json
    (lock_finding,) = (finding for finding in findings if finding["check"] == "lock")
    assert_explains_missing_wheel(lock_finding["detail"] + lock_finding["fix"])


@pytest.mark.slow
def test_init_warns_about_a_project_that_can_be_locked(app):
    assert_explains_missing_wheel(app.run_cli("init").ok.stderr)


@pytest.mark.slow
def test_init_rejects_a_project_that_requires_ray_until_the_fix_is_applied(app):
    snapshot = add_ray_dependency(app).take_snapshot()
    message = app.run_cli("init", "--dependency").assert_failed(2).stderr
    assert_explains_missing_wheel(message)
    assert app.take_snapshot() == snapshot

    app.data["project"]["requires-python"] = re.search(r'requires-python = "(.*?)"', message)[1]
    for args in re.findall(r"`uv ([^`]*)`", message.partition("fix:")[2]):
        run_command(UV, *args.split(), cwd=app.save().directory)
    assert "no wheel" not in app.run_cli("init").ok.stderr


@pytest.mark.slow
def test_requires_python_is_not_mentioned_if_it_allows_the_other_python(app):
    app.data["project"]["requires-python"] = ">=3.10"
    result = app.save().lock().run_cli("submit", "--cluster", "local")
    assert f"fix: run `uv python pin {SUPPORTED_PYTHON}`" in result.assert_failed(2).stderr


@pytest.mark.slow
def test_fix_for_a_script_changes_its_header(app, index, tmp_path):
    header = '# /// script\n# requires-python = ">=3.15"\n# ///\n'
    (tmp_path / "job.py").write_text(header)
    env = {"UV_DEFAULT_INDEX": index.simple_url}
    result = run_cli("submit", "--cluster", "local", "job.py", cwd=tmp_path, env=env)
    result.assert_failed(2, f'`requires-python = "=={SUPPORTED_PYTHON}.*"` in the header of job.py')


@pytest.mark.slow
def test_index_without_ray_is_not_attributed_to_the_python_version(app, index):
    app.data["tool"]["uv"] |= index.get_uv_settings(default=True)
    for wheel in index.directory.glob("ray-*"):
        wheel.unlink()
    result = app.save().lock().run_cli("submit", "--cluster", "local")
    assert "uv python pin" not in result.stderr
