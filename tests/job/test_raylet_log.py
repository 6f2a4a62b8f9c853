"""Only the lines that `raylet.err` gained while a job was pending are quoted."""

from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.clusters import CURRENT_RAY, RayCluster, get_ray_venv, wait_until

from rayjob.cluster.dashboard import ClusterNode, LogFileNotFoundError
from rayjob.config.loader import Request, load_config
from rayjob.job.follower import JobFollower
from rayjob.job.raylet_log import RayletErrorLog, remove_overlap
from rayjob.submission import open_dashboard

PENDING_JOB = SimpleNamespace(node=None)


class FakeDashboard:
    def __init__(self, content):
        self.content = content

    def list_live_nodes(self):
        return [ClusterNode("head", True, {}, "127.0.0.1")]

    def read_log_file(self, node_id, name, lines):
        if not self.content:
            raise LogFileNotFoundError(name)
        return self.content.encode().splitlines(keepends=True)[-lines:]


@given(old_count=st.integers(0, 12), new_count=st.integers(0, 12), limit=st.integers(1, 8))
def test_overlap_of_two_tails_is_removed(old_count, new_count, limit):
    lines = [str(index) for index in range(old_count + new_count)]
    assert remove_overlap(lines[:old_count][-limit:], lines[-limit:]) == lines[old_count:][-limit:]


@pytest.mark.parametrize("old_content", ["", "old error\n", "same error\n"])
def test_only_new_lines_are_quoted(old_content):
    cluster = FakeDashboard(old_content)
    raylet_log = RayletErrorLog(cluster)
    raylet_log.start_watching(PENDING_JOB)
    assert raylet_log.describe_new_errors() == ""

    cluster.content += "same error\nraylet(+0x12) [0x55aa]\n"
    raylet_log.start_watching(PENDING_JOB)
    assert raylet_log.describe_new_errors().splitlines()[2:] == ["same error"]


def test_nothing_is_quoted_for_a_job_that_was_never_seen_pending():
    assert RayletErrorLog(FakeDashboard("old error\n")).describe_new_errors() == ""


@pytest.mark.slow
def test_start_timeout_quotes_only_the_errors_of_its_own_job(tmp_path):
    with RayCluster(get_ray_venv(CURRENT_RAY), auth="disabled") as ray:
        message = follow_unstartable_job(ray, tmp_path)
    assert "encodings" in message
    assert "an earlier job" not in message


def follow_unstartable_job(ray, tmp_path):
    """Return the message of a job that times out. Ray would go on restarting its supervisor."""
    log_path = ray.directory / "ray/session_latest/logs/raylet.err"
    wait_until(log_path.exists)
    with log_path.open("a") as log:
        log.write("an error of an earlier job\n")
    # Ray passes this variable to the Python of the job's supervisor, which then cannot start.
    request = {
        "submission_id": "unstartable",
        "entrypoint": "true",
        "runtime_env": {"env_vars": {"PYTHONHOME": str(tmp_path / "missing-home")}},
        "metadata": {"rayjob.start-timeout": "12"},
    }
    with open_dashboard(load_config(Request(project=tmp_path, address=ray.url))) as dashboard:
        dashboard.submit_job(request)
        follower = JobFollower(dashboard, request["submission_id"], cancel=lambda: None)
        return follower.wait_for_result(sink=None).message
