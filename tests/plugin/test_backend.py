"""The build hook, with real build frontends."""

import tarfile

import pytest
import tomli
from support.clusters import find_python
from support.projects import REPOSITORY, UV, run_command

from rayjob.init.setup import InitOptions, apply_setup, plan_setup
from rayjob.plugin.backend import is_release_build, remove_hook_settings

HOOK_PATH = '".rayjob-tools/rayjob_hook.py"'
WRAPPER = 'tool.rayjob.build-backend = "a:b"\n[build-system]\nbuild-backend = "rayjob_hook"\n'
UNWRAPPED = WRAPPER.replace("rayjob_hook", "a:b")


@pytest.fixture
def app_that_cannot_be_bundled(project):
    return project(backend="hatchling", additional_files=["absent"]).with_hook().lock()


@pytest.mark.parametrize(
    ("env", "files", "output_directory", "expected"),
    [
        ({}, [], "dist", True),
        ({}, ["PKG-INFO"], "dist", False),
        ({}, ["cache/CACHEDIR.TAG"], "cache/builds-v0/tmp", False),
        ({}, ["cache/CACHEDIR.TAG"], "cache/app/dist", True),
        ({"PIP_BUILD_TRACKER": "x"}, [], "dist", False),
        ({"PIP_BUILD_TRACKER": "x", "RAYJOB_BUNDLE": "1"}, [], "dist", True),
        ({"RAYJOB_BUNDLE": "0"}, [], "dist", False),
        ({"RAYJOB_NESTED": "1", "RAYJOB_BUNDLE": "1"}, [], "dist", False),
    ],
)
def test_only_build_started_by_user_is_release_build(
    project, monkeypatch, env, files, output_directory, expected
):
    app = project(files=dict.fromkeys(files, ""))
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    assert is_release_build(app.directory, app / output_directory) is expected


def test_source_builds_without_rayjob_or_index(project):
    app = project(backend="uv_build").with_hook()
    app.run_uv("build", env={"RAYJOB_BUNDLE": "0"})
    app.run_uv("build", "--no-sources", "--offline", "--wheel", env={"RAYJOB_NESTED": "1"})
    assert list(app.directory.glob("dist/*.rayjob")) == []


@pytest.mark.slow
def test_wheel_that_includes_every_python_file_does_not_include_hook(project):
    app = project(backend="hatchling")
    app.data["tool"]["hatch"] = {"build": {"include": ["*.py"]}}
    app.save().run_uv("build", "--wheel")
    expected = next(app.directory.glob("dist/*.whl")).read_bytes()
    app.with_hook().run_uv("build", "--wheel", env={"RAYJOB_BUNDLE": "0"})
    assert next(app.directory.glob("dist/*.whl")).read_bytes() == expected


@pytest.mark.slow
def test_sdist_has_neither_hook_nor_wheel_of_rayjob(project):
    app = project(backend="hatchling")
    assert app.run_cli("init", "--hook", "--dependency").ok
    bundles = set()
    for _ in range(2):  # The second build finds the environment that the first has created.
        app.run_uv("build", "--sdist", env={"PATH": "/usr/bin:/bin"})
        bundles.add((app / "dist/app-1.0.rayjob").read_bytes())
    assert len(bundles) == 1
    assert (app / ".rayjob-tools/.venv/bin/rayjob").exists() and not (app / ".venv").exists()
    with tarfile.open(app / "dist/app-1.0.tar.gz") as sdist:
        assert [name for name in sdist.getnames() if "rayjob" in name] == []


@pytest.mark.parametrize("quote", "\"'")
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"[tool.hatch.build.hooks.custom]\n# A comment.\npath = {HOOK_PATH}\n[x]", "[x]"),
        (f"[tool.hatch]\nbuild.hooks.custom.path = {HOOK_PATH}\nx = 1", "tool.hatch.x = 1"),
        (f"build = {{ x = 1, hooks.custom = {{ path = {HOOK_PATH} }} }}", "build.x = 1"),
        (f'{WRAPPER}backend-path = [\n  ".rayjob-tools",\n]\n', UNWRAPPED),
        (f'{WRAPPER}backend-path = [ ".rayjob-tools" ]\n', UNWRAPPED),
        ('exclude = [".rayjob-tools"]', 'exclude = [".rayjob-tools"]'),
    ],
)
def test_hook_settings_are_removed_in_any_formatting(text, expected, newline, quote):
    text = text.replace("\n", newline).replace('"', quote)
    assert tomli.loads(remove_hook_settings(text)) == tomli.loads(expected)


@pytest.mark.slow
def test_hook_does_not_bundle_during_installation(app_that_cannot_be_bundled, tmp_path):
    app = app_that_cannot_be_bundled
    app.run_uv("sync")
    app.run_uv("sync", "--no-editable")
    app.run_uv("pip", "install", "--target", tmp_path / "target", ".")
    assert (tmp_path / "target/app").is_dir()


@pytest.mark.slow
def test_bundle_error_fails_build_unless_bundling_is_disabled(app_that_cannot_be_bundled):
    app = app_that_cannot_be_bundled
    with pytest.raises(AssertionError, match="`absent` in `additional-files`"):
        app.run_uv("build")
    assert "Successfully built" in app.run_uv("build", env={"RAYJOB_BUNDLE": "0"})


@pytest.mark.slow
def test_hook_runs_on_oldest_python_supported_on_nodes(project):
    app = project(backend="flit", python=">=3.9").with_hook()
    output = app.run_uv("build", "--python", find_python("3.9"), env={"RAYJOB_BUNDLE": "0"})
    assert "Successfully built" in output


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["hatchling", "setuptools"])
def test_other_frontends_write_bundle_and_installable_distributions(project, tmp_path, backend):
    app = project(backend=backend, files={".gitignore": "*.egg-info\nbuild\n"})
    if backend == "hatchling":
        app.data["tool"]["hatch"] = {"build": {"targets": {"sdist": {"include": ["/src"]}}}}
    apply_setup(plan_setup(app.save().lock().directory, None, InitOptions(hook=True)))
    # With UV_PYTHON set, Hatch's uv would install into that Python rather than its environment.
    env = {"UV_PYTHON": "", "UV": UV}
    venv = tmp_path / "venv"
    run_command(UV, "venv", venv)
    run_command(UV, "pip", "install", "--python", venv, "build", "hatch", "pip", "twine")

    run_command(venv / "bin/python", "-m", "build", "-o", "../by-build", cwd=app.directory, env=env)
    bundle_bytes = (tmp_path / "by-build/app-1.0.rayjob").read_bytes()
    if backend == "hatchling":
        run_command(venv / "bin/hatch", "build", "../by-hatch", cwd=app.directory, env=env)
        assert (tmp_path / "by-hatch/app-1.0.rayjob").read_bytes() == bundle_bytes

    distributions = [*tmp_path.glob("by-build/*.whl"), *tmp_path.glob("by-build/*.tar.gz")]
    run_command(venv / "bin/twine", "check", *distributions)
    app.write({"uv.lock": "With this, any attempt to bundle would fail the installation."})
    for index, source in enumerate([app.directory, *distributions]):
        target = tmp_path / f"target-{index}"
        run_command(venv / "bin/pip", "install", "--target", target, source, env=env)
        assert (target / "app").is_dir()


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["hatchling", "flit"])
def test_build_can_use_hook_of_rayjob_required_by_url(project, backend):
    app = project(backend=backend)
    build_system = app.data["build-system"]
    build_system["requires"] = [*build_system["requires"], f"rayjob @ {REPOSITORY.as_uri()}"]
    if backend == "hatchling":
        app.data["tool"]["hatch"] = {"build": {"hooks": {"rayjob": {}}}}
    else:
        app.update_settings(build_backend=build_system["build-backend"])
        build_system["build-backend"] = "rayjob.plugin.backend"
    assert "app-1.0.rayjob" in app.save().lock().run_uv("build")
