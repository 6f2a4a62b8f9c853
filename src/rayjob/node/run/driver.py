"""The job's entrypoint, which sets up the nodes, runs the command and reports its result."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import replace
from typing import NoReturn

from ...protocol import channel
from ...protocol.events import (
    SETUP_FAILED_STATUS,
    CommandStarted,
    JobFinished,
    LauncherStarted,
    Notice,
    SetupFailed,
)
from ...protocol.job_record import EXIT_STATUS_TAG, FINAL_TAG, TAG_PREFIX
from ...protocol.results import MAX_REPORTED_FILES
from ...protocol.spec import LAUNCHER_DIRECTORY, SUBMIT_TIME_KEY
from .. import ray_internals
from ..context import JobContext
from ..errors import SetupError, create_failure, describe_setup_failure, log_message
from ..install import setup
from ..install.environment import get_ray_version
from ..ray_internals import JobConfig
from ..results.job_directory import JobDirectory
from ..results.scan import scan_results
from . import monitor
from .command import pin_image, prepare_driver_command, prepare_exec_command
from .command_process import CommandProcess
from .hints import suggest_fix, suggest_preload
from .log_writer import (
    LogWriter,
    ends_with_setup_failure,
    find_exception_line,
    strip_secondary_tracebacks,
)
from .recorder_process import RecorderProcess

_LATE_START_SECONDS = 5


def run_driver(job: JobContext, config: JobConfig) -> NoReturn:
    """Run the job's command, emit its events, and exit with its status or signal."""
    log_path = job.log_directory / channel.get_log_file(config.submission_id)
    ray_internals.wait_for_entrypoint_echo(log_path, get_ray_version())
    is_status_ignored = ray_internals.is_exit_status_ignored()
    job.emit_event(LauncherStarted(job.node_name, is_status_ignored))
    # If this is inherited as ignored, `wait` returns 0 for any child.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)

    config = replace(config, metadata={**job.spec.manifest_metadata, **config.metadata})
    log_writer = LogWriter(job, log_path)
    command = CommandProcess(job, log_writer.output_reader)
    result = _run_command(job, config, command, log_writer)
    log_writer.drain()

    result = _add_log_summary(result, job, log_writer)
    job.emit_event(result)
    log_writer.flush()
    with suppress(OSError):
        job.state.driver_finished_marker.touch()
    if not command.stop_requested:
        _amend_ray_record(job, config, result, is_status_ignored)
    _exit_with_status(result.exit_status)


def set_up_this_node(job: JobContext) -> None:
    """Install all of the job's environments on this node."""
    monitor.register_job(job)
    for environment_name in job.spec.environments:
        setup.set_up_in_background(job, environment_name)


def _run_command(
    job: JobContext, config: JobConfig, command: CommandProcess, log_writer: LogWriter
) -> JobFinished:
    """Set up the node, run the command, and wait until its results have been collected."""
    eager_setup = None
    recorder = RecorderProcess(job, config)
    try:
        monitor.register_job(job)
        _enforce_start_timeout(job, config)
        if (job.spec.preload or job.spec.auto_preload) and job.spec.image:
            job.emit_event(Notice("`preload` is not used in an image"))
        if job.spec.system_job:
            ((target_job_id, target_run_id),) = job.spec.system_job.run_ids.items()
            invocation = prepare_exec_command(job, target_job_id, target_run_id, config)
        else:
            pin_image(job)
            recorder.start()
            eager_setup = _start_eager_setup(job, config)
            invocation = prepare_driver_command(job, config)
            if job.spec.outputs:
                JobDirectory(job.private_directory).write_outputs(job.spec.outputs)
        job.emit_event(CommandStarted(_get_network_id(job)))
        os.write(1, channel.get_start_marker(job.spec.nonce))
        command.start(invocation)
    except Exception as error:
        _report_setup_error(job, error)
        result = JobFinished(SETUP_FAILED_STATUS)
    else:
        with suggest_preload(job):
            result = command.wait()

    command.close()
    if eager_setup:
        eager_setup.kill()
    result = _add_modified_files(result, job)
    if job.spec.manifest_metadata:
        log_writer.wait_until_copied()  # The recorder uploads the log.
    collection_failure = recorder.finish(result)
    if collection_failure and result.exit_status == 0:
        result = replace(result, exit_status=SETUP_FAILED_STATUS)
    return result


def _amend_ray_record(
    job: JobContext, config: JobConfig, result: JobFinished, is_status_ignored: bool
) -> None:
    """Add to Ray's record what it would lack for a controller or `rayjob list` to be right."""
    tags = {}
    if is_status_ignored and not result.exit_status:
        tags[TAG_PREFIX + EXIT_STATUS_TAG] = "0"
    if result.exit_status and config.job_id != config.submission_id and _is_final(job, result):
        tags[TAG_PREFIX + FINAL_TAG] = "true"
    if not tags and not is_status_ignored:
        return
    store = ray_internals.KeyValueStore(job.gcs_address)
    ray_internals.update_job_metadata(store, config.submission_id, tags)
    if is_status_ignored and result.exit_status:
        fields = {"status": "FAILED", "driver_exit_code": result.exit_status}
        ray_internals.end_job_record(store, config.submission_id, "RUNNING", **fields)


def _is_final(job: JobContext, result: JobFinished) -> bool:
    """Return whether `retries` does not cover the failure."""
    return result.timed_out or any(
        isinstance(event, SetupFailed) and event.for_driver and not event.failure.is_transient
        for event in job.read_events()
    )


def _enforce_start_timeout(job: JobContext, config: JobConfig) -> None:
    """Raise SetupError if the job was pending for longer than `start-timeout`.

    Without a client to cancel it, Ray starts a job whenever its resources become available.
    """
    if SUBMIT_TIME_KEY not in config.metadata:
        return
    pending_seconds = time.time() - float(config.metadata[SUBMIT_TIME_KEY])
    if 0 < job.spec.start_timeout < pending_seconds:
        raise SetupError(
            f"the job started after {pending_seconds:.0f} s, past its `start-timeout`; "
            "nothing was run",
            "submit it again, or raise `start-timeout`",
        )
    if pending_seconds > _LATE_START_SECONDS:
        # If `ray job stop` was called on the pending job, its signal arrives just after the start.
        time.sleep(1)


def _get_network_id(job: JobContext) -> str:
    if not (job.spec.stdin and job.spec.stdin.has_tunnel):
        return ""
    from ...protocol.tunnel import get_network_id

    return get_network_id()


def _start_eager_setup(job: JobContext, config: JobConfig) -> subprocess.Popen[bytes] | None:
    """On a single node, start installing the other environments. Otherwise, the recorder does."""
    if not job.spec.eager or not config.is_single_node or len(job.spec.environments) == 1:
        return None
    launcher = str(job.ray_working_dir / LAUNCHER_DIRECTORY)
    argv = [sys.executable, "-E", launcher, "--set-up-node", job.state_name, job.gcs_address]
    return subprocess.Popen(argv, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def _report_setup_error(job: JobContext, error: Exception) -> None:
    cause = create_failure(error, job.cache_directory)
    failure = describe_setup_failure(job.node_name, cause)
    log_message(str(failure))
    job.emit_event(SetupFailed(failure, for_driver=True))


def _add_modified_files(result: JobFinished, job: JobContext) -> JobFinished:
    paths = []
    with suppress(OSError):
        results = scan_results(JobDirectory(job.private_directory))
        paths = sorted(local.file.path for local in results.files)
    return replace(
        result,
        project_directory=str(job.project_directory) if job.job_directory.exists() else None,
        files=tuple(paths[:MAX_REPORTED_FILES]),
        file_count=len(paths),
    )


def _add_log_summary(result: JobFinished, job: JobContext, log_writer: LogWriter) -> JobFinished:
    result = replace(result, log_size=log_writer.size, log_crc=log_writer.crc)
    if result.exit_status == 0:
        return result
    command_output = log_writer.tail.rpartition(channel.get_start_marker(job.spec.nonce))[2]
    command_output = strip_secondary_tracebacks(command_output)
    return replace(
        result,
        exception=find_exception_line(command_output),
        fix=suggest_fix(job.spec, command_output.decode(errors="replace")),
        task_setup_failed=ends_with_setup_failure(command_output),
    )


def _exit_with_status(exit_status: int) -> NoReturn:
    """Exit with `exit_status`, or die by that signal if it is negative."""
    if exit_status < 0:
        signal_number = -exit_status
        with suppress(OSError):  # SIGKILL has no handler to reset.
            signal.signal(signal_number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal_number])
        os.kill(os.getpid(), signal_number)
    os._exit(exit_status)
