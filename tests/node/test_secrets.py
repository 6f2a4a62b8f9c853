"""Where a node stores a job's secrets, and when it deletes them."""

import os
import stat
from dataclasses import dataclass
from pathlib import Path

import pytest
from support.clusters import wait_until
from support.nodes import FakeNode, LauncherResult
from support.projects import create_job_source, run_command

from rayjob.job.pull.local_jobs import get_directory_results

pytestmark = pytest.mark.xdist_group("node-secrets")

SECRET = f"hunter2-{os.urandom(4).hex()}"
JOB_SOURCE = """
    print(os.environ["TOKEN"] == open("keys/a.json").read())
    while not os.path.exists(sys.argv[1]):
        time.sleep(0.02)
    os.unlink("keys/a.json")
    open("keys/a.json", "w").write("rotated")
    open("output", "w")
"""


@dataclass
class JobWithSecrets:
    """A finished job, and what was observed on its node while it ran."""

    node_directory: Path
    secrets_directory: Path
    secrets_directory_mode: int
    files_with_secret: list[Path]
    result: LauncherResult


def find_files_with_secret(directory):
    output = run_command("sh", "-c", 'grep -rlsF "$0" "$1"; true', SECRET, directory)
    return [Path(line) for line in output.splitlines()]


@pytest.fixture(scope="module")
def finished_job(tmp_path_factory, shared_project):
    directory = tmp_path_factory.mktemp("secrets")
    world_readable_cache = directory / "cache"
    world_readable_cache.mkdir(mode=0o755)
    node = FakeNode(directory / "node", env={"RAYJOB_NODE_CACHE": str(world_readable_cache)})
    secrets_directory = node.session_directory / "rayjob/private"
    continue_marker = directory / "continue"

    app = shared_project(
        files={"keys/a.json": SECRET}, secrets=["TOKEN"], secret_files=["keys/a.json"]
    )
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("TOKEN", SECRET)
        argv = ["python", "-c", create_job_source(JOB_SOURCE), str(continue_marker)]
        plan, contents = node.create_plan(app, *argv)
    launcher = node.start_launcher(plan, contents)
    try:
        wait_until(lambda: node.get_log_path(plan).read_bytes().endswith(b"True\n"))
        files_with_secret = find_files_with_secret(directory)
        mode = stat.S_IMODE(secrets_directory.stat().st_mode)
    finally:
        continue_marker.touch()
    result = node.wait_for_launcher(plan, launcher)
    return JobWithSecrets(directory, secrets_directory, mode, files_with_secret, result)


def test_secrets_are_stored_only_in_the_secrets_directory(finished_job):
    assert finished_job.files_with_secret
    for path in finished_job.files_with_secret:
        assert path.is_relative_to(finished_job.secrets_directory)


def test_secrets_directory_is_private(finished_job):
    assert finished_job.secrets_directory_mode == 0o700


def test_secrets_are_deleted_after_the_job(finished_job):
    wait_until(lambda: not find_files_with_secret(finished_job.node_directory))


def test_secret_file_that_the_job_replaced_is_not_a_result(finished_job):
    results = get_directory_results("job", finished_job.result.private_directory)
    assert [file.path for file in results.list_files()] == ["output"]
