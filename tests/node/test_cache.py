"""Eviction from a node's cache."""

import os
from dataclasses import dataclass
from pathlib import Path

import pytest
from support.clusters import wait_until
from support.nodes import FakeNode, LauncherResult
from support.projects import create_job_source
from support.servers import IndexServer

pytestmark = pytest.mark.xdist_group("node-cache")

WRITE_RESULTS = "open('result.txt', 'w').write('result'); open('edited.txt', 'a').write(' edited')"
WAIT_THEN_IMPORT = """
    print("ready")
    while not os.path.exists(sys.argv[1]):
        time.sleep(0.05)
    import busy
"""


@dataclass
class Eviction:
    """The state of a node that evicted all it could, with one idle job and one running job."""

    installed_packages: set[str]
    idle_job_directory: Path
    running_job_result: LauncherResult


def list_installed_packages(node):
    return {path.name for path in node.cache_directory.glob("environments/*-*/lib/*/*/*")}


@pytest.fixture(scope="module")
def eviction(tmp_path_factory, shared_project):
    directory = tmp_path_factory.mktemp("eviction")
    node = FakeNode(directory / "node")
    continue_marker = directory / "continue"
    with IndexServer(directory / "index") as index:
        index.add_wheel("idle")
        index.add_wheel("busy")
        files = {"unmodified.txt": "original", "edited.txt": "original"}
        idle_project = shared_project(files=files, deps=["idle"], uv=index.get_uv_settings())
        idle_result = node.run_job(idle_project, "python", "-c", WRITE_RESULTS).ok

        busy_project = shared_project(deps=["busy"], uv=index.get_uv_settings())
        argv = ["python", "-c", create_job_source(WAIT_THEN_IMPORT), str(continue_marker)]
        plan, contents = node.create_plan(busy_project, *argv)
        launcher = node.start_launcher(plan, contents)
        try:
            wait_until(lambda: node.get_log_path(plan).read_bytes().endswith(b"ready\n"))
            for usage_lock in node.cache_directory.glob("jobs/*/used"):
                os.utime(usage_lock, (0, 0))
            result = node.run_job(shared_project(), "true", env={"RAYJOB_NODE_CACHE_GB": "0"})
            assert result.exit_code == 0
            wait_until(lambda: "idle" not in list_installed_packages(node))
            installed_packages = list_installed_packages(node)
        finally:
            continue_marker.touch()
        running_job_result = node.wait_for_launcher(plan, launcher)
    return Eviction(installed_packages, idle_result.project_directory, running_job_result)


def test_full_cache_evicts_only_the_environments_of_idle_jobs(eviction):
    assert eviction.installed_packages & {"idle", "busy"} == {"busy"}


def test_running_job_survives_eviction(eviction):
    assert eviction.running_job_result.exit_code == 0


def test_eviction_deletes_only_the_files_that_a_job_did_not_modify(eviction):
    contents = {path.name: path.read_text() for path in eviction.idle_job_directory.glob("*.txt")}
    assert contents == {"result.txt": "result", "edited.txt": "original edited"}
