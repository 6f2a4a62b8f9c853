"""`init --dependency` moves no locked version."""

import pytest
from support.projects import create_wheel

from rayjob import ConfigError
from rayjob.init.lock import read_locked_versions, update_lock


@pytest.fixture
def app(project, tmp_path):
    """A project that has locked shared 1.0, and may also use 2.0."""
    wheels = tmp_path / "wheels"
    create_wheel(wheels, "shared", "1.0")
    app = project(deps=["shared"], uv={"no-index": True, "find-links": [str(wheels)]}).lock()
    create_wheel(wheels, "shared", "2.0")
    create_wheel(wheels, "helper", "2.0", ["shared>=2"])
    app.data["dependency-groups"] = {"dev": ["helper"]}
    return app.save()


def test_older_release_of_new_package_is_selected_to_keep_a_version(app, tmp_path):
    create_wheel(tmp_path / "wheels", "helper", "1.0", ["shared"])
    update_lock(app / "uv.lock")
    assert read_locked_versions(app / "uv.lock") == {"shared": {"1.0"}, "helper": {"1.0"}}
    app.run_uv("lock", "--check")


def test_version_that_moves_for_only_some_pythons_is_rejected(app):
    app.data["project"]["dependencies"].append("shared<2; python_version < '3.12'")
    app.data["dependency-groups"] = {"dev": ["helper; python_version >= '3.12'"]}
    with pytest.raises(ConfigError, match=r"shared from 1\.0 to 1\.0 and 2\.0"):
        update_lock(app.save() / "uv.lock")


@pytest.mark.slow
def test_dependency_that_would_move_urllib3_is_rejected(project):
    app = project(deps=["urllib3"])
    app.run_uv("lock", "--upgrade-package", "urllib3==1.26.20")
    snapshot = app.take_snapshot()
    app.run_cli("init", "--dependency").assert_failed(2, "urllib3 from 1.26.20 to 2.")
    assert app.take_snapshot() == snapshot


@pytest.mark.slow
def test_old_versions_are_kept_and_remove_restores_pins(project):
    app = project(deps=["typing-extensions", "click"], backend="flit")
    app.run_uv("lock", "-P", "typing-extensions==4.12.2", "-P", "click==8.1.3")
    assert app.run_cli("init").ok
    pyproject = (app / "pyproject.toml").read_bytes()
    pins = app.run_uv("export", "--locked", "--quiet")
    assert app.run_cli("init", "--dependency", "--hook").ok
    assert read_locked_versions(app / "uv.lock")["typing-extensions"] == {"4.12.2"}
    app.run_uv("lock", "--check")

    app.write({".rayjob-tools/.venv/pyvenv.cfg": "", ".rayjob-tools/__pycache__/hook.pyc": ""})
    assert app.run_cli("init", "--remove").ok
    assert (app / "pyproject.toml").read_bytes() == pyproject
    assert app.run_uv("export", "--locked", "--quiet") == pins
    assert not (app / ".rayjob-tools").exists()


def test_fork_that_would_lose_its_version_is_rejected(app):
    forks = ["shared<2; python_version < '3.12'", "shared>=2; python_version >= '3.12'"]
    app.data["project"]["dependencies"] = forks
    groups = app.data.pop("dependency-groups")
    app.save().run_uv("lock")
    app.data["project"]["dependencies"] = ["shared"]
    app.data["dependency-groups"] = groups
    with pytest.raises(ConfigError, match=r"shared from 1\.0 and 2\.0 to 2\.0"):
        update_lock(app.save() / "uv.lock")
