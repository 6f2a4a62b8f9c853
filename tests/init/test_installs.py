"""rayjob, installed in each way that users install it."""

import shutil
from pathlib import Path

import pytest
from support.clusters import CURRENT_RAY, OLDER_RAYS, find_python
from support.projects import EXCLUDE_NEWER, REPOSITORY, UV, run_cli, run_command

pytestmark = pytest.mark.slow

JOB_BODY = """
    import ray
    def get_versions():
        import app, six
        return {"six": six.__version__, "python": "%d.%d" % sys.version_info[:2]}
    report(ray.get(ray.remote(get_versions).remote()))
    open("result.txt", "w").close()
"""
LIBRARY_TESTS = [
    "tests/bundle/lock/test_downloads.py",
    "tests/bundle/test_exclude.py",
    "tests/cli/test_console.py",
    "tests/cluster/test_http.py",
    "tests/init/test_setup.py",
    "tests/test_cache.py",
    "tests/test_cli.py",
]
PRINT_PYTHON_VERSION = "import sys; print('%d.%d' % sys.version_info[:2])"
IMPORT_ALL_MODULES = """
import pkgutil, rayjob
for module in pkgutil.walk_packages(rayjob.__path__, "rayjob."):
    __import__(module.name)
"""


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """The requirements that install rayjob from a wheel and from a git repository."""
    directory = tmp_path_factory.mktemp("sources")
    run_command(UV, "build", "-o", directory, REPOSITORY)
    shutil.unpack_archive(next(directory.glob("*.tar.gz")), directory / "git")
    (repository,) = (directory / "git").iterdir()
    (repository / "PKG-INFO").unlink()
    for arguments in (["init", "-q"], ["add", "-A"], ["commit", "-qm", "rayjob"]):
        run_command("git", *arguments, cwd=repository)
    return {"wheel": str(next(directory.glob("*.whl"))), "git": f"git+{repository.as_uri()}"}


@pytest.fixture
def app(job):
    return job(JOB_BODY, backend="hatchling", deps=["six==1.15.0"])


@pytest.mark.parametrize(
    ("method", "source"),
    [("dev dependency", "wheel"), ("uvx", "wheel"), ("uv tool", "git")],
)
def test_each_installation_can_init_build_and_submit(app, ray, sources, tmp_path, source, method):
    env = {
        "UV_TOOL_DIR": str(tmp_path / "tools"),
        "UV_TOOL_BIN_DIR": str(tmp_path / "bin"),
        **ray.env,
        "PATH": f"{tmp_path / 'bin'}:/usr/bin:/bin",
    }
    if method == "dev dependency":
        app.run_uv("add", "--dev", sources[source])
        command = [UV, "run", "rayjob"]
    elif method == "uv tool":
        app.run_uv("tool", "install", sources[source], env=env)
        command = [tmp_path / "bin/rayjob"]
    else:
        command = [UV, "tool", "run", "--from", sources[source], "rayjob"]

    def run_rayjob(*arguments):
        return run_cli(*arguments, cwd=app.directory, env=env, command=command).ok

    flags = ["--dependency"] if method == "uvx" else []
    run_rayjob("init", "--hook", *flags, "--address", ray.url)
    assert "app-1.0.rayjob" in app.run_uv("build", env=env)
    assert run_rayjob("submit").report["six"] == "1.15.0"
    if method == "uv tool":
        assert "rayjob" not in (app / "uv.lock").read_text()
        command = [UV, "run", "rayjob"]
        assert run_rayjob("submit").report["six"] == "1.15.0"


@pytest.mark.parametrize(
    ("python_version", "resolution", "ray_version"),
    [
        ("3.10", "lowest-direct", CURRENT_RAY),
        pytest.param(
            "3.15", "highest", OLDER_RAYS[0], marks=pytest.mark.xdist_group(OLDER_RAYS[0])
        ),
    ],
)
def test_client_runs_on_oldest_and_newest_python(
    app, clusters, tmp_path, python_version, resolution, ray_version
):
    ray = clusters(ray_version)
    python = find_python(python_version)
    app.data["project"]["dependencies"].append("ray")
    app.write({".python-version": python_version}).save().lock(env={"UV_PYTHON": str(python)})
    app.write({"vars.txt": "A=1"})
    app.update_settings(env_file="vars.txt", exclude=["*.log"], packages=["mdurl"])

    venv = tmp_path / "venv"
    run_command(UV, "venv", "--python", python, venv)
    resolver_flags = ["--resolution", resolution, "--exclude-newer", EXCLUDE_NEWER]
    run_command(UV, "pip", "install", "--python", venv, *resolver_flags, REPOSITORY)
    env = {
        **ray.env,
        "UV": str(venv / "bin/uv"),
        "UV_PYTHON": str(venv),
        "RAYJOB_CACHE_DIR": str(tmp_path / "cache"),
    }

    def run_rayjob(*arguments):
        return run_cli(*arguments, cwd=app.directory, env=env, command=[venv / "bin/rayjob"]).ok

    node_python_version = run_command(ray.venv / "bin/python", "-c", PRINT_PYTHON_VERSION).strip()
    report = run_rayjob("submit", "--address", ray.url).report
    assert report == {"six": "1.15.0", "python": node_python_version}
    assert run_rayjob("status", "--address", ray.url, "--json").json["status"] == "SUCCEEDED"
    assert run_rayjob("pull", "--address", ray.url, "--json").json["fetched"] == ["result.txt"]
    assert "six==1.15.0" in run_rayjob("inspect").stdout
    bundle_path = run_rayjob("build").stdout.strip()
    assert "six==1.15.0" in run_rayjob("inspect", bundle_path).stdout
    assert run_rayjob("init", "--hook", "--json").json["changes"]
    run_command(venv / "bin/python", "-c", IMPORT_ALL_MODULES)


def test_oldest_libraries_pass_the_tests_of_the_code_that_calls_them(tmp_path):
    venv = tmp_path / "venv"
    install = [UV, "pip", "install", "--python", venv, "--exclude-newer", EXCLUDE_NEWER]
    run_command(UV, "venv", "--python", find_python("3.10"), venv)
    run_command(*install, "--resolution", "lowest-direct", REPOSITORY)
    run_command(*install, "hypothesis", "pytest-timeout", "pytest-xdist", "trustme")
    pytest_command = [venv / "bin/pytest", "-p", "no:cacheprovider", "--basetemp", tmp_path / "t"]
    assert " passed" in run_command(*pytest_command, *LIBRARY_TESTS, cwd=REPOSITORY)


def test_rayjob_installed_from_url_is_required_by_that_url(project, sources, index):
    wheel = Path(shutil.copy(sources["wheel"], index.directory))
    url = f"{index.url}/files/{wheel.name}"
    app = project(backend="hatchling")
    command = [UV, "tool", "run", "--from", url, "rayjob"]
    assert run_cli("init", "--hook", "--dependency", cwd=app.directory, command=command).ok
    assert f'"rayjob @ {url}"' in (app / "pyproject.toml").read_text()
    assert list(app.directory.glob(".rayjob-tools/*.whl")) == []
    assert "app-1.0.rayjob" in app.run_uv("build")


@pytest.mark.parametrize("backend", ["hatchling", "flit"])
def test_node_builds_dependency_that_has_hook(project, job, ray, backend):
    lib = project("lib", backend=backend)
    assert lib.run_cli("init", "--hook").ok
    lib.commit()
    uv_settings = {"sources": {"lib": {"git": lib.directory.as_uri()}}}
    app = job("import lib; report(lib.NAME)", deps=["lib"], uv=uv_settings, build_on_node=["lib"])
    assert app.submit(ray).report == "lib"
