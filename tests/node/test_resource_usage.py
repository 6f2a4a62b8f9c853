"""The launcher measures the command's memory and CPU time, and detects out-of-memory kills."""

import os
import re
import signal
from contextlib import suppress
from pathlib import Path

import pytest
from support.clusters import wait_until
from support.projects import create_job_source

from rayjob.protocol import channel, codec
from rayjob.protocol.events import JobFinished, ResourceUsage

pytestmark = pytest.mark.slow

MEGABYTE = 10**6
SCRIPTS = {
    "spike.py": """
        while time.process_time() < 0.3:
            pass
        data = b"x" * 200 * 10**6
        os.kill(os.getpid(), 9)
    """,
    "forks.py": """
        data = b"x" * 200 * 10**6
        del data
        data = b"x" * 100 * 10**6
        os.fork()
        os.fork()
        own_data = b"y" * 10 * 10**6
        time.sleep(600)
    """,
}


@pytest.fixture(scope="module")
def app(shared_project):
    return shared_project(files={name: create_job_source(body) for name, body in SCRIPTS.items()})


@pytest.fixture
def memory_cgroup():
    """Return the `cgroup.procs` of a new child of this process's cgroup, limited to 100 MB."""
    cgroups = Path("/proc/self/cgroup").read_text()
    if match := re.search(r"(?m)^\d+:memory:(.*)", cgroups):
        parent = f"/sys/fs/cgroup/memory{match[1]}"
        limits = {"memory.limit_in_bytes": 100 * MEGABYTE, "memory.swappiness": 0}
    else:
        parent = f"/sys/fs/cgroup{cgroups.partition('0::')[2].strip()}"
        limits = {"memory.max": 100 * MEGABYTE, "memory.swap.max": 0}
    directory = Path(parent, f"rayjob-test-{os.getpid()}")
    try:
        try:
            directory.mkdir()
            for name, value in limits.items():
                with (directory / name).open("r+") as file:
                    file.write(str(value))
        except OSError as error:
            pytest.skip(f"cannot create a memory cgroup: {error}")
        yield directory / "cgroup.procs"
    finally:
        with suppress(OSError):
            directory.rmdir()


def read_oom_kill_count():
    return re.search(r"oom_kill (\d+)", Path("/proc/vmstat").read_text())[1]


@pytest.mark.parametrize(
    ("argv", "preload"),
    [
        pytest.param(("python", "spike.py"), [], id="python"),
        pytest.param(("sh", "-c", "python spike.py; exit $?"), [], id="shell"),
        pytest.param(("python", "spike.py"), ["json"], id="preload"),
    ],
)
def test_usage_includes_the_time_after_the_last_sample(node, app, argv, preload):
    initial_count = read_oom_kill_count()
    result = node.run_job(app, *argv, preload=preload)
    finished = result.get_event(JobFinished)
    assert result.exit_code == 137
    assert 200 * MEGABYTE < finished.usage.peak_memory_bytes < 260 * MEGABYTE
    assert finished.usage.memory_bytes == 0
    assert finished.usage.cpu_seconds >= 0.3
    # The counter is that of the whole machine.
    assert finished.out_of_memory is False or read_oom_kill_count() != initial_count


def test_usage_excludes_the_launcher(node, app):
    usage = node.run_job(app, "true").ok.get_event(JobFinished).usage
    assert usage.peak_memory_bytes < 10 * MEGABYTE


@pytest.mark.parametrize("preload", [[], ["json"]], ids=["fresh", "preload"])
def test_sample_counts_shared_pages_once_and_outlives_the_launcher(node, app, preload):
    plan, uploads = node.create_plan(app, "python", "forks.py", preload=preload)
    launcher = node.start_launcher(plan, uploads)
    path = node.session_directory / "logs" / channel.get_usage_file(plan.spec.nonce)

    def read_sample():
        return codec.loads(ResourceUsage, path.read_bytes() if path.exists() else "{}")

    def has_all_forks():
        sample = read_sample()
        return 140 * MEGABYTE < sample.memory_bytes < 200 * MEGABYTE < sample.peak_memory_bytes

    try:
        wait_until(has_all_forks)
    finally:
        os.killpg(launcher.pid, signal.SIGKILL)
        node.wait_for_launcher(plan, launcher)
    assert 200 * MEGABYTE < read_sample().peak_memory_bytes < 260 * MEGABYTE
    assert read_sample().cpu_seconds > 0


@pytest.mark.parametrize(
    ("script", "expected_status"),
    [("exec python spike.py", -signal.SIGKILL), ("python spike.py; exit $?", 137)],
)
def test_out_of_memory_kill_is_detected(node, app, memory_cgroup, script, expected_status):
    result = node.run_job(app, "sh", "-c", f'echo $$ >"$0" && {script}', str(memory_cgroup))
    finished = result.get_event(JobFinished)
    assert finished.exit_status == expected_status
    assert finished.out_of_memory is True
    assert 80 * MEGABYTE < finished.usage.peak_memory_bytes < 150 * MEGABYTE
