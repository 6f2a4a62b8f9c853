"""Determines why a job is pending, and how a finished job ended."""

import signal
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from rayjob.cluster.dashboard import Dashboard
from rayjob.errors import ClusterError, remove_credentials
from rayjob.progress import format_size
from rayjob.protocol import channel, codec
from rayjob.protocol.events import (
    SETUP_FAILED_STATUS,
    CheckpointsWritten,
    CommandStarted,
    Event,
    Failure,
    JobFinished,
    LauncherStarted,
    OutputsCollected,
    ResourceUsage,
    SetupFailed,
    find_last_event,
)
from rayjob.protocol.job_record import START_TIMEOUT_MESSAGE, JobRecord

FailurePhase = Literal["scheduling", "set-up", "command", "outputs", "cluster"]

_KILLED_EXIT_CODE = 128 + signal.SIGKILL
_RAY_MEMORY_KILL_TEXT = "running low on memory"
_START_TIMEOUT_FIX = "reserve less for the driver, add such a node, or raise `start-timeout`"
_MEMORY_FIX = "use less memory, or reserve more for the driver with `memory`"


@dataclass(frozen=True)
class Result:
    """How a job ended."""

    id: str
    status: str
    exit_code: int
    """The exit code of `rayjob submit`, which is 0 only if the job succeeded."""
    failed_in: FailurePhase | None = None
    message: str = ""
    fix: str = ""
    node: str | None = None
    """The driver's node."""
    folder: str | None = None
    """The job's project directory on `node`."""
    files: list[str] = field(default_factory=list)
    """Up to 1,000 of the files that the job wrote, on any node."""
    file_count: int = 0
    uncollected_files: list[str] = field(default_factory=list)
    """The first of the `uncollected_count` files that are only on a worker."""
    uncollected_count: int = 0
    output_complete: bool = True
    seconds: float = 0
    """The time from when Ray accepted the job until it ended."""
    usage: ResourceUsage | None = None
    out_of_memory: bool | None = None
    """After a kill, whether a lack of memory was the cause, or None if that is unknown."""
    checkpoints: list[CheckpointsWritten] = field(default_factory=list)
    """Where Ray Train and Tune wrote checkpoints that `pull` does not fetch."""
    attempt_count: int = 1


class PendingReason(NamedTuple):
    description: str
    """A phrase that completes "waiting for"."""
    is_unsatisfiable: bool = False
    """Whether no live node has the resources, even when it is idle."""


def build_result(
    job: JobRecord,
    events: Sequence[Event],
    node_is_alive: bool = True,
    last_sample: ResourceUsage | None = None,
) -> Result:
    """Build the result of a finished job from Ray's record and the launcher's events.

    `last_sample` is the usage to report if the launcher was killed.
    """
    start_event = find_last_event(events, LauncherStarted)
    end_event = find_last_event(events, JobFinished)
    job = _apply_launcher_status(job, start_event, end_event)
    collection = find_last_event(events, OutputsCollected) or OutputsCollected()
    # `end_event` lists only the driver's node.
    listing = end_event if end_event and not collection.file_count else collection
    checkpoints = [event for event in events if isinstance(event, CheckpointsWritten)]
    usage = end_event.usage if end_event else last_sample

    result = Result(
        id=job.id,
        status=job.status,
        exit_code=job.exit_code or 0,
        message=job.message if job.cancelled else "",
        node=start_event.node if start_event else None,
        folder=end_event.project_directory if end_event else None,
        files=list(listing.files),
        file_count=listing.file_count,
        uncollected_files=list(collection.uncollected_files),
        uncollected_count=collection.uncollected_count,
        seconds=max(0, (job.ended or job.started) - job.started),
        usage=replace(usage, memory_bytes=0) if usage else None,
        checkpoints=list(dict.fromkeys(checkpoints)),
    )
    if job.status != "FAILED":
        return result

    phase, failure = _classify_failure(job, events, node_is_alive)
    out_of_memory = end_event.out_of_memory if end_event else None
    is_timed_out = end_event and end_event.timed_out
    was_killed = result.exit_code == _KILLED_EXIT_CODE
    if phase == "command" and not is_timed_out and (was_killed or out_of_memory):
        result = replace(result, out_of_memory=out_of_memory)
        failure = _add_memory_diagnosis(failure, result)
    elif job.driver_exit_code is None and _RAY_MEMORY_KILL_TEXT in job.message:
        result = replace(result, out_of_memory=True)
    failed_before_command = phase == "set-up" and not find_last_event(events, CommandStarted)
    return replace(
        result,
        exit_code=SETUP_FAILED_STATUS if failed_before_command else result.exit_code,
        failed_in=phase,
        message=remove_credentials(failure.message),
        fix=remove_credentials(failure.fix),
    )


def _apply_launcher_status(
    job: JobRecord, start_event: LauncherStarted | None, end_event: JobFinished | None
) -> JobRecord:
    """Return a finished `job` with the exit status that the launcher recorded.

    Ray 2.47 and 2.52 lose it if the output is not UTF-8, as does Ray's subreaper flag.
    """
    if job.status == "STOPPED":
        return job
    if end_event:
        status = "FAILED" if end_event.exit_status else "SUCCEEDED"
        return replace(job, status=status, driver_exit_code=end_event.exit_status)
    if start_event and start_event.is_exit_status_ignored:
        return replace(job, status="FAILED", driver_exit_code=-signal.SIGKILL)
    return job


def build_controlled_result(job: JobRecord, last_result: Result | None) -> Result:
    """Build the result of a job that has a controller, from that of its last attempt, if any."""
    result = Result(job.id, job.status, job.exit_code or 0)
    resume_fix = f"to continue: rayjob rerun {job.id} --resume"
    if last_result and job.status == job.attempts[-1].status:
        result = last_result
        if job.note:
            result = replace(result, message=f"{result.message}\n{job.note}", fix=resume_fix)
    elif job.cancelled:
        result = replace(result, message=job.note or job.message)
    elif job.status == "FAILED":
        phase: FailurePhase = "command" if job.driver_exit_code else "cluster"
        fix = resume_fix if job.is_sweep else f"to run it: rayjob rerun {job.id}"
        result = replace(result, failed_in=phase, message=job.message, fix=fix)
    seconds = max(0, (job.ended or job.started) - job.started)
    return replace(result, seconds=seconds, attempt_count=len(job.counted_attempts))


def build_start_timeout_result(job: JobRecord, timeout: float, reason: str) -> Result:
    """Build the result of a job that waited for `reason` until its start timeout expired."""
    message = f"gave up after {timeout:g} s of waiting for {reason}"
    if job.cancelled:
        message += "\nthe job is cancelled"
    return Result(
        id=job.id,
        status=job.status,
        exit_code=SETUP_FAILED_STATUS,
        failed_in="scheduling",
        message=message,
        fix=_START_TIMEOUT_FIX,
        seconds=timeout,
    )


def get_pending_reason(cluster: Dashboard, job: JobRecord) -> PendingReason:
    """Determine what a PENDING job is waiting for."""
    if job.waiting_for:
        return PendingReason(job.waiting_for)
    resources = job.required_resources
    requirements = [_format_resource(name, amount) for name, amount in resources.items()]
    labels = job.get_tag("labels")
    if labels:
        requirements.append(f"a node labelled {labels}")
    if not requirements:
        return PendingReason("Ray to unpack the uploads and start the driver")

    description = ", ".join(requirements)
    for node in cluster.list_live_nodes():
        if all(node.resources.get(name, 0) >= amount for name, amount in resources.items()):
            return PendingReason(f"{description} to be free for the driver")
    return PendingReason(
        f"{description} for the driver, which no node has; the cluster may scale up",
        is_unsatisfiable=True,
    )


def fetch_usage_sample(cluster: Dashboard, job: JobRecord) -> ResourceUsage | None:
    """Return the launcher's most recent sample, if the driver's node serves one."""
    if job.run_id and job.node and cluster.serves_log_files:
        with suppress(ClusterError, ValueError):
            chunks = cluster.read_log_file(job.node, channel.get_usage_file(job.run_id))
            return codec.loads(ResourceUsage, b"".join(chunks))
    return None


def describe_outputs_failure(failure: Failure) -> Failure:
    return Failure(
        f"the job's `outputs` could not all be collected: {failure.message}", failure.fix
    )


def _classify_failure(
    job: JobRecord, events: Sequence[Event], node_is_alive: bool
) -> tuple[FailurePhase, Failure]:
    """Return the phase in which a FAILED job failed, and the cause."""
    command_started = find_last_event(events, CommandStarted) is not None
    for event in events:
        if isinstance(event, SetupFailed) and event.for_driver:
            return ("cluster" if command_started else "set-up"), event.failure
    if job.driver_exit_code is None:
        return _classify_ray_failure(job, node_is_alive)

    start_event = find_last_event(events, LauncherStarted)
    end_event = find_last_event(events, JobFinished)
    if start_event and not command_started and not end_event:
        return "set-up", Failure(f"setup was killed on {start_event.node}", "check its memory")

    outputs_event = find_last_event(events, OutputsCollected)
    if outputs_event and outputs_event.failure and job.exit_code == SETUP_FAILED_STATUS:
        return "outputs", describe_outputs_failure(outputs_event.failure)
    if end_event and end_event.timed_out:
        return "command", Failure("the command ran past its `timeout`", "raise `timeout`")

    failure = _describe_command_failure(job, end_event.exception if end_event else "")
    if end_event and not failure.fix:
        failure = replace(failure, fix=end_event.fix)
    if end_event and end_event.task_setup_failed:
        return "set-up", failure
    return "command", failure


def _classify_ray_failure(job: JobRecord, node_is_alive: bool) -> tuple[FailurePhase, Failure]:
    """Classify a failure without an exit code by its message: Ray 2.47 never sets `error_type`."""
    ray_message = job.message.strip()
    if _RAY_MEMORY_KILL_TEXT in ray_message:
        message = "the driver's node ran out of memory, so Ray's memory monitor killed the job"
        return "cluster", Failure(message, _MEMORY_FIX)
    if ray_message.startswith(START_TIMEOUT_MESSAGE):
        return "scheduling", Failure(f"the job was cancelled: {ray_message}", _START_TIMEOUT_FIX)
    if "runtime_env" in ray_message:
        lines = [line for line in ray_message.splitlines() if line.strip()]
        message = "\n".join(["Ray could not prepare the job:", *lines[-4:]])
        fix = "check `runtime-env` and `store`; if an upload has expired, submit again"
        return "set-up", Failure(message, fix)
    if not job.node:
        message = f"Ray could not start the driver: {ray_message[:600]}"
        return "scheduling", Failure(message, "run `rayjob doctor`")
    if node_is_alive:
        cause = "Ray lost the job's supervisor"
    else:
        cause = "the driver's node died or is unreachable"
    return "cluster", Failure(f"{cause}: {ray_message[:600]}", "submit the job again")


def _describe_command_failure(job: JobRecord, exception: str) -> Failure:
    exit_code = job.exit_code or 0
    message = f"the command exited with status {exit_code}"
    if job.driver_exit_code and job.driver_exit_code < 0:
        with suppress(ValueError):
            message = f"the command was ended by {signal.Signals(-job.driver_exit_code).name}"
    if exception:
        message += f": {exception}"

    fix = ""
    if "RuntimeEnvSetupError" in exception:
        fix = "a task's own `pip`, `uv` or `conda` cannot be used: add its packages with `uv add`"
    return Failure(message, fix)


def _add_memory_diagnosis(failure: Failure, result: Result) -> Failure:
    """Add to a command's `failure` whether a lack of memory caused it."""
    if result.out_of_memory and result.exit_code == _KILLED_EXIT_CODE:
        diagnosis = "it ran out of memory, and the kernel killed it"
        fix = _MEMORY_FIX
    elif result.out_of_memory:
        diagnosis = "just before, the kernel killed a process on its node for lack of memory"
        fix = failure.fix or _MEMORY_FIX
    elif result.out_of_memory is None:
        diagnosis = "it is unknown whether it ran out of memory"
        fix = f"if it did, {_MEMORY_FIX}"
    else:
        diagnosis = "it was not killed by the kernel for lack of memory"
        fix = "find what sent SIGKILL, such as a user or a watchdog on the node"
    if result.usage and result.usage.peak_memory_bytes:
        diagnosis += f"; its peak memory was {format_size(result.usage.peak_memory_bytes)}"
    return Failure(f"{failure.message}\n{diagnosis}", fix)


def _format_resource(name: str, amount: float) -> str:
    return f"{format_size(amount)} of memory" if name == "memory" else f"{amount:g} {name}"
