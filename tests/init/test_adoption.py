"""`init` and `init --hook` change nothing for those who do not use rayjob."""

import os
import shutil
import sys
import tarfile
from pathlib import Path

import pytest
import tomli
from differential.layouts import MORE_BACKENDS
from support.projects import BACKENDS, UV, get_pinned_versions, run_command

pytestmark = pytest.mark.slow

# A teammate's machine, which has no rayjob. setuptools is reproducible only with a fixed time.
TEAMMATE_ENV = {"PATH": "/usr/bin:/bin", "SOURCE_DATE_EPOCH": "1700000000"}


@pytest.fixture(scope="module")
def pip(tmp_path_factory):
    venv = tmp_path_factory.mktemp("pip")
    run_command(UV, "venv", venv)
    requirements = [table["requires"][0] for table in (BACKENDS | MORE_BACKENDS).values()]
    run_command(UV, "pip", "install", "--compile-bytecode", "--python", venv, "pip", *requirements)
    return venv / "bin/pip"


def list_installed_files(directory):
    paths = (path.relative_to(directory) for path in directory.rglob("*") if path.is_file())
    return sorted(str(path) for path in paths if "__pycache__" not in path.parts)


def observe_teammate(app, pip, directory):
    """Return the results of everyday commands in a new clone of `app`."""
    clone = directory / "clone"
    image = directory / "image"
    app.commit()
    run_command("git", "clone", "-q", app.directory, clone)

    def run(*command, cwd=clone):
        return run_command(*command, cwd=cwd, env=TEAMMATE_ENV)

    results = {"pins": run(UV, "export", "--locked", "--quiet", "--all-groups")}
    run(UV, "build")
    results["dist"] = sorted(os.listdir(clone / "dist"))
    results["wheel"] = next(clone.glob("dist/*.whl")).read_bytes()
    with tarfile.open(clone / "dist/app-1.0.tar.gz") as sdist:
        results["sdist"] = sdist.getnames()
        pyproject = tomli.load(sdist.extractfile("app-1.0/pyproject.toml"))
    pyproject["tool"].pop("rayjob", None)
    results["sdist's pyproject.toml"] = pyproject

    flags = ["--no-compile", "--no-build-isolation", "--target", directory / "target"]
    env = {**TEAMMATE_ENV, "PATH": f"{pip.parent}:{TEAMMATE_ENV['PATH']}"}
    run_command(pip, "install", *flags, ".", "--group", "dev", cwd=clone, env=env)
    results["pip"] = list_installed_files(directory / "target")

    # The two layers of uv's Docker guide.
    image.mkdir()
    for name in ("pyproject.toml", "uv.lock"):
        shutil.copy(app / name, image)
    run(UV, "sync", "--locked", "--no-install-project", cwd=image)
    results["dependency layer"] = list_installed_files(image / ".venv/lib")
    shutil.copytree(app.directory, image, dirs_exist_ok=True)
    run(UV, "sync", "--locked", "--no-editable", cwd=image)
    results["project layer"] = list_installed_files(image / ".venv/lib")
    return results


@pytest.mark.parametrize("backend", BACKENDS | MORE_BACKENDS)
def test_teammate_gets_same_results_after_init_and_after_hook(project, pip, tmp_path, backend):
    app = project(deps=["urllib3<2"], files={"src/app/__init__.py": "", "main.py": ""})
    app.data["build-system"] = dict((BACKENDS | MORE_BACKENDS)[backend])
    if backend == "uv_build":
        # uv's built-in backend and the package on the index each write their version in a wheel.
        uv_version = run_command(UV, "--version").split()[1]
        app.data["build-system"]["requires"] = [f"uv_build>=0.10,<={uv_version}"]
    app.data["dependency-groups"] = {"dev": ["six"]}
    del app.data["tool"]["rayjob"]
    expected = observe_teammate(app.save().lock(), pip, tmp_path / "before")
    assert "urllib3==1.26" in expected["pins"]
    assert {"app/__init__.py", "six.py"} <= set(expected["pip"])

    assert app.run_cli("init").ok
    if backend == "hatchling":  # Without --hook, `init` makes the same edit for every backend.
        assert observe_teammate(app, pip, tmp_path / "default") == expected
    assert "twine upload dist/*" in app.run_cli("init", "--hook").ok.stderr
    assert observe_teammate(app, pip, tmp_path / "hook") == expected

    app.run_uv("build", env={"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"})
    assert (app / "dist/app-1.0.rayjob").exists()


def test_wrapped_backend_with_dynamic_metadata_can_be_locked_again(project):
    app = project(backend="setuptools", files={"deps.txt": "six"})
    del app.data["project"]["dependencies"]
    app.data["project"]["dynamic"] = ["dependencies"]
    app.data["tool"]["setuptools"] = {"dynamic": {"dependencies": {"file": ["deps.txt"]}}}
    assert app.save().lock().run_cli("init", "--hook").ok
    assert {"six", "mdurl"} <= get_pinned_versions(app.build_bundle(packages=["mdurl"])).keys()
