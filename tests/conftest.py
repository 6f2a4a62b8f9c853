import os
import re
import signal
import socket
import sys

import filelock
import pytest
from hypothesis import settings
from support.clusters import (
    CURRENT_RAY,
    OLDER_RAYS,
    RayCluster,
    get_ray_venv,
    parametrize_ray_versions,
)
from support.default_index import memoize_default_index
from support.nodes import FakeNode
from support.projects import UV, Project, create_job_source, create_wheel, run_command
from support.servers import IndexServer
from support.uv_cache import UV_CACHE_DIRECTORY, compile_cached_packages

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=150
)
settings.load_profile("seeded")

_IS_XDIST_WORKER = "PYTEST_XDIST_WORKER" in os.environ
_INHERITED_VARIABLES = re.compile(
    r"RAY(JOB)?_(?!TEST).*|UV_.*|(?i:\w+_proxy)|VIRTUAL_ENV|PYTHON(PATH|DONT.*)|NO_COLOR"
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Group the quick tests: those that need Ray, so that it starts once, and the rest by file."""
    # An idle cluster uses CPU time too, so the tests of the shared clusters run last.
    items.sort(key=lambda item: "clusters" in item.fixturenames)
    for item in items:
        if item.get_closest_marker("slow"):
            continue
        if "clusters" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group("quick-ray"))
        else:
            item.add_marker(pytest.mark.xdist_group(f"{item.path.parent.name}/{item.path.stem}"))


@pytest.fixture(scope="session", autouse=True)
def _clean_environment(tmp_path_factory):
    for name in filter(_INHERITED_VARIABLES.fullmatch, list(os.environ)):
        del os.environ[name]
    # A shell's `&` makes a process ignore Ctrl-C, and its children inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    user_directory = tmp_path_factory.mktemp("user")
    (user_directory / "gitconfig").write_text(
        '[user]\nname = Test\nemail = test@example.com\n[protocol "file"]\nallow = always\n'
    )
    # uv leaves a lock file in TMPDIR for each project, and a relock mirrors every ancestor of a
    # project, such as /tmp. xdist's workers must share these locks.
    run_directory = tmp_path_factory.getbasetemp()
    if _IS_XDIST_WORKER:
        run_directory = run_directory.parent
    (run_directory / "tmp").mkdir(exist_ok=True)
    os.environ.update(
        TMPDIR=str(run_directory / "tmp"),
        GIT_CONFIG_GLOBAL=str(user_directory / "gitconfig"),
        RAYJOB_CACHE_DIR=str(user_directory / "cache"),
        RAYJOB_CONFIG=os.devnull,  # It replaces the user's and the system's configuration files.
        RAYJOB_HISTORY_DIR=str(user_directory / "data/history"),
        XDG_DATA_HOME=str(user_directory / "data"),
        UV=UV,  # `uv run pytest` sets it to its own uv, which may be another release.
        UV_CACHE_DIR=str(UV_CACHE_DIRECTORY),
        UV_PYTHON=sys._base_executable,
        UV_PYTHON_DOWNLOADS="never",
    )
    compile_cached_packages()


@pytest.fixture(scope="session", autouse=True)
def _memoize_default_index():
    with pytest.MonkeyPatch.context() as monkeypatch:
        memoize_default_index(monkeypatch)
        yield


def _add_vendor_packages(venv, wheels):
    """Install them only once: a change would invalidate environments on another running cluster."""
    with filelock.FileLock(f"{venv}.lock"):
        if not (venv / "bin/imagetool").exists():
            tool = "imagetool = imagelib:VERSION.isdigit"
            vendor = create_wheel(wheels, "imagelib", "2.8.0+vendor", ["imagedep"], scripts=tool)
            run_command(
                UV, "pip", "install", "--python", venv, vendor, create_wheel(wheels, "imagedep")
            )


@pytest.fixture(scope="session")
def running_clusters():
    by_version = {}
    yield by_version
    for cluster in by_version.values():
        cluster.stop()


@pytest.fixture(autouse=True)
def _clean_up_clusters(request, running_clusters):
    # An older Ray's tests form one xdist group, so a test outside it shows that they are done.
    groups = {marker.args[0] for marker in request.node.iter_markers("xdist_group")}
    if not _IS_XDIST_WORKER or (
        "clusters" in request.fixturenames and groups.isdisjoint(OLDER_RAYS)
    ):
        groups.add(CURRENT_RAY)
    for version in running_clusters.keys() - groups:
        running_clusters.pop(version).stop()
    if "clusters" in request.fixturenames:
        for cluster in running_clusters.values():
            cluster.delete_logs_of_exited_processes()


@pytest.fixture(scope="session")
def clusters(running_clusters, tmp_path_factory):
    """Shared clusters by Ray version. Their nodes have no pip and no uv, and misleading uv variables."""

    def get_cluster(version):
        if version not in running_clusters:
            venv = get_ray_venv(version)
            _add_vendor_packages(venv, tmp_path_factory.mktemp("vendor"))
            env = {"UV_PYTHON": "/nowhere", "UV_SYSTEM_PYTHON": "1", "VIRTUAL_ENV": str(venv)}
            env["NODE_VARIABLE"] = "1"
            auth = "token" if version == CURRENT_RAY else "disabled"
            running_clusters[version] = RayCluster(venv, auth=auth, env=env)
        return running_clusters[version]

    return get_cluster


@pytest.fixture
def ray(clusters):
    return clusters(CURRENT_RAY)


@pytest.fixture(params=parametrize_ray_versions())
def any_ray(request, clusters):
    return clusters(request.param)


@pytest.fixture(params=parametrize_ray_versions(older_versions=OLDER_RAYS[-1:]))
def oldest_or_current_ray(request, clusters):
    return clusters(request.param)


@pytest.fixture(scope="session")
def node(tmp_path_factory):
    node = FakeNode(tmp_path_factory.mktemp("node"))
    yield node
    node.close()


@pytest.fixture(scope="session")
def shared_project(tmp_path_factory):
    """Return a factory of locked projects that a module's tests share."""
    return lambda **options: Project(tmp_path_factory.mktemp("shared") / "app", **options).lock()


@pytest.fixture
def project(tmp_path):
    def create_project(name="app", **options):
        return Project(tmp_path / name, **options)

    return create_project


@pytest.fixture
def job(project):
    """Return a factory of locked flat projects whose entrypoint runs the source `body`."""

    def create_job(body, files=None, **options):
        files = {"main.py": create_job_source(body), **(files or {})}
        return project(files=files, entrypoint="python main.py", **options).lock()

    return create_job


@pytest.fixture
def closed_url():
    """A loopback URL that refuses connections: its port is bound, and nothing listens."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{reserved.getsockname()[1]}"


@pytest.fixture
def index(tmp_path):
    with IndexServer(tmp_path / "index") as server:
        yield server
