"""Building a job's result from Ray's record and the launcher's events."""

import pytest

from rayjob.job.result import build_result
from rayjob.protocol.events import (
    CommandStarted,
    Failure,
    JobFinished,
    LauncherStarted,
    OutputsCollected,
    ResourceUsage,
    SetupFailed,
)
from rayjob.protocol.job_record import JobRecord

START_EVENTS = [LauncherStarted("node"), CommandStarted()]
WORKER_SETUP_FAILED = SetupFailed(Failure("no index"))
DRIVER_SETUP_FAILED = SetupFailed(Failure("no uv"), for_driver=True)

# Each case has Ray's exit code, the events, and the expected exit code, phase and message.
FAILURES = {
    "exception": (
        3,
        [*START_EVENTS, JobFinished(3, exception="KeyError: 'a'")],
        (3, "command", "status 3: KeyError: 'a'"),
    ),
    "unrelated worker setup failure": (
        1,
        [*START_EVENTS, WORKER_SETUP_FAILED, JobFinished(1)],
        (1, "command", "status 1"),
    ),
    "task setup failure": (
        1,
        [*START_EVENTS, WORKER_SETUP_FAILED, JobFinished(1, task_setup_failed=True)],
        (1, "set-up", "status 1"),
    ),
    "signal": (-9, [*START_EVENTS, JobFinished(-9)], (137, "command", "SIGKILL")),
    "exit code lost by Ray": (None, [*START_EVENTS, JobFinished(7)], (7, "command", "status 7")),
    "timeout": (
        124,
        [*START_EVENTS, JobFinished(124, timed_out=True)],
        (124, "command", "`timeout`"),
    ),
    "outputs not collected": (
        125,
        [*START_EVENTS, OutputsCollected(Failure("disk")), JobFinished(125)],
        (125, "outputs", "disk"),
    ),
    "driver setup failure": (
        125,
        [LauncherStarted("node"), DRIVER_SETUP_FAILED],
        (125, "set-up", "no uv"),
    ),
    "killed during setup": (-9, [LauncherStarted("node")], (125, "set-up", "setup was killed")),
    "supervisor lost": (None, START_EVENTS, (125, "cluster", "supervisor")),
}


@pytest.mark.parametrize(
    ("driver_exit_code", "events", "expected"), FAILURES.values(), ids=FAILURES
)
def test_failure_is_classified_by_its_cause(driver_exit_code, events, expected):
    job = JobRecord("job", "FAILED", driver_exit_code=driver_exit_code, node="node")
    expected_exit_code, expected_phase, expected_message = expected
    result = build_result(job, events)
    assert result.exit_code == expected_exit_code
    assert result.failed_in == expected_phase
    assert expected_message in result.message


@pytest.mark.parametrize(
    ("exit_status", "out_of_memory", "expected_message"),
    [
        (-9, True, "SIGKILL\nit ran out of memory"),
        (137, True, "status 137\nit ran out of memory"),
        (1, True, "status 1\njust before, the kernel killed a process"),
        (-9, False, "SIGKILL\nit was not killed by the kernel for lack of memory"),
        (137, None, "status 137\nit is unknown whether"),
    ],
)
def test_kill_says_whether_memory_was_the_cause(exit_status, out_of_memory, expected_message):
    usage = ResourceUsage(peak_memory_bytes=4 * 10**9)
    end_event = JobFinished(exit_status, usage=usage, out_of_memory=out_of_memory)
    result = build_result(JobRecord("job", "FAILED"), [*START_EVENTS, end_event])
    assert expected_message in result.message
    assert result.message.endswith("its peak memory was 4.0 GB")
    assert result.out_of_memory is out_of_memory
    assert ("`memory`" in result.fix) == (out_of_memory is not False)


@pytest.mark.parametrize(
    "end_event",
    [JobFinished(1, out_of_memory=False), JobFinished(124, timed_out=True, out_of_memory=True)],
)
def test_other_failures_do_not_mention_memory(end_event):
    result = build_result(JobRecord("job", "FAILED"), [*START_EVENTS, end_event])
    assert "memory" not in result.message + result.fix
    assert result.out_of_memory is None


def test_kill_by_the_memory_monitor_of_ray_is_recognized():
    message = (
        "Unexpected error occurred: 1 worker(s) were killed due to the node running low on memory."
        "\nTop 10 memory users:\n1936\t0.05\tpython ray/_private/runtime_env/agent/main.py"
    )
    result = build_result(JobRecord("job", "FAILED", message=message, node="node"), START_EVENTS)
    assert result.out_of_memory is True
    assert "ran out of memory" in result.message


def test_killed_launcher_leaves_the_last_sample():
    job = JobRecord("job", "FAILED", driver_exit_code=-9)
    result = build_result(job, START_EVENTS, last_sample=ResourceUsage(10**6, 2 * 10**6, 1.5))
    assert result.usage == ResourceUsage(0, 2 * 10**6, 1.5)
    assert "unknown whether it ran out of memory; its peak memory was 2 MB" in result.message


def test_duration_comes_from_the_job_record():
    job = JobRecord("job", "SUCCEEDED", started=10, ended=52.5)
    assert build_result(job, events=[]).seconds == 42.5
