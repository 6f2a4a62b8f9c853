"""Follows a job until it finishes. Only a terminal status or a timeout ends that."""

import itertools
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import IO

from rayjob.cluster.dashboard import Dashboard
from rayjob.errors import ClusterError, RayjobError, remove_credentials
from rayjob.job.logs import JobLogFiles, LogReader
from rayjob.job.output import OutputFilter
from rayjob.job.raylet_log import RayletErrorLog
from rayjob.job.result import (
    Result,
    build_controlled_result,
    build_result,
    build_start_timeout_result,
    describe_outputs_failure,
    fetch_usage_sample,
    get_pending_reason,
)
from rayjob.progress import log
from rayjob.protocol.events import (
    SETUP_FAILED_STATUS,
    TIMEOUT_STATUS,
    Event,
    Notice,
    OutputsCollected,
    SetupFailed,
    StopRequested,
    find_last_event,
)
from rayjob.protocol.job_record import JobRecord

_MIN_POLL_SECONDS = 0.1
_MAX_PENDING_POLL_SECONDS = 10
_MAX_QUEUE_POLL_SECONDS = 5
_FIRST_QUEUE_NOTE_SECONDS = 3
_RAY_START_TIMEOUT_SECONDS = 900
# The times after which to warn that a job is still PENDING.
_FIRST_WARNING_SECONDS = 5
_RAYLET_WARNING_SECONDS = 15
_WARNING_INTERVAL_SECONDS = 60


class WaitTimeoutError(RayjobError, TimeoutError):
    """The timeout expired before the job finished."""

    exit_code = TIMEOUT_STATUS


class JobFollower:
    """Polls a job's status, output and events.

    Each status request makes the head read its entire job table. So a running job is followed
    through its tail buffer, which also reports its end, and its status is requested less often as
    it gets older.
    """

    def __init__(
        self,
        cluster: Dashboard,
        job_id: str,
        cancel: Callable[[], object],
        timeout: float | None = None,
        on_event: Callable[[Event], object] = lambda _: None,
    ) -> None:
        self._cluster = cluster
        self._job_id = job_id
        self._submission_id: str | None = None
        """Ray's ID for the attempt that is being followed."""
        self._cancel = cancel
        self._on_event = on_event
        self._deadline = math.inf if timeout is None else time.monotonic() + timeout
        self._status_latency = 0.0
        self._raylet_log = RayletErrorLog(cluster)

    def wait_for_result(self, sink: IO[bytes] | None, last_lines: int | None = None) -> Result:
        """Write the job's output to `sink` until it finishes, starting `last_lines` lines back."""
        job = self._fetch_job()
        if job.controller:
            return self._follow_attempts(job, sink, last_lines)
        return self._follow_run(job, sink, last_lines)

    def _follow_attempts(
        self, job: JobRecord, sink: IO[bytes] | None, last_lines: int | None
    ) -> Result:
        """Follow each attempt of a job that has a controller, until no other will start."""
        shows_all_output = sink and last_lines is None
        followed_count = 0 if shows_all_output else max(0, len(job.attempts) - 1)
        result = None
        while True:
            job = self._wait_for_attempt(job, followed_count)
            if len(job.attempts) <= followed_count:
                return build_controlled_result(job, result)
            attempt = job.attempts[followed_count]
            followed_count += 1
            self._submission_id = attempt.submission_id
            result = self._follow_run(attempt, sink, None if result else last_lines)
            self._submission_id = None
            job = self._fetch_job()
            is_retried = not job.is_finished or len(job.attempts) > followed_count
            attempts = job.attempts[:followed_count]
            if is_retried and attempts and not attempts[-1].has_expired:
                number = sum(not each.has_expired for each in attempts)
                log.warning("attempt %d failed, retrying: %s", number, result.message)

    def _wait_for_attempt(self, job: JobRecord, attempt_index: int) -> JobRecord:
        """Return the job's record once it has that attempt, or has finished."""
        start_time = time.monotonic()
        reported_reason = ""
        while len(job.attempts) <= attempt_index and not job.is_finished:
            elapsed = time.monotonic() - start_time
            is_reportable = not job.attempts and elapsed > _FIRST_QUEUE_NOTE_SECONDS
            if is_reportable and job.waiting_for not in ("", reported_reason):
                reported_reason = job.waiting_for
                log.info("waiting for %s", reported_reason)
            enforce_controller_timeout(self._cluster, job)
            delay = max(_MIN_POLL_SECONDS, 3 * self._status_latency, elapsed / 20)
            self._sleep(min(delay, _MAX_QUEUE_POLL_SECONDS))
            job = self._fetch_job()
        return job

    def _follow_run(self, job: JobRecord, sink: IO[bytes] | None, last_lines: int | None) -> Result:
        start_timeout = float(job.get_tag("start-timeout") or _RAY_START_TIMEOUT_SECONDS)
        job = self._wait_while_pending(job, start_timeout)
        if job.status == "PENDING":
            return self._handle_start_timeout(job, start_timeout)

        output = OutputFilter(job.launcher_nonce, sink, last_lines) if sink else None
        files = JobLogFiles(self._cluster, job)
        reader = LogReader(files, output.write if output else None, self._handle_event)
        if output and last_lines is not None:
            reader.read_remaining()
            output.flush_backlog()

        job = self._wait_while_running(job, reader)
        output_complete = not job.node or reader.read_remaining(job)
        if output:
            output.close()
        if not output_complete:
            log.warning("some of the output is lost: the driver's node does not serve all its log")
        return self._build_final_result(job, reader, output_complete)

    def _wait_while_pending(self, job: JobRecord, start_timeout: float) -> JobRecord:
        """Return the job's record once it has started, or once `start_timeout` has expired."""
        start_time = time.monotonic()
        timeout_note = f" (for up to {start_timeout:g} s)" if start_timeout > 0 else ""
        has_warned = self._warn_if_unsatisfiable(job, timeout_note)
        warning_times = _iter_warning_times(skip_early=has_warned)
        warning_time = next(warning_times)

        # The launcher has the same deadline a second earlier, so the command cannot start late.
        start_deadline = job.started + start_timeout + 1 if start_timeout > 0 else math.inf
        while job.status == "PENDING" and self._cluster.get_cluster_time() <= start_deadline:
            poll_time = time.monotonic()
            self._raylet_log.start_watching(job)
            elapsed = time.monotonic() - start_time
            if elapsed > warning_time:
                reason = get_pending_reason(self._cluster, job).description + timeout_note
                if warning_time == _RAYLET_WARNING_SECONDS and not job.required_resources:
                    reason += self._raylet_log.describe_new_errors()
                log.warning("waiting for %s", reason)
                warning_time = next(warning_times)
            delay = max(_MIN_POLL_SECONDS, self._status_latency, elapsed / 20)
            next_poll_time = poll_time + min(delay, _MAX_PENDING_POLL_SECONDS)
            self._sleep(max(0, next_poll_time - time.monotonic()))
            job = self._fetch_job()
        return job

    def _warn_if_unsatisfiable(self, job: JobRecord, timeout_note: str) -> bool:
        """Warn if no node has the resources of a PENDING job, and return whether that is so."""
        if job.status != "PENDING" or not job.required_resources:
            return False
        reason = get_pending_reason(self._cluster, job)
        if reason.is_unsatisfiable:
            log.warning("waiting for %s%s", reason.description, timeout_note)
        return reason.is_unsatisfiable

    def _handle_start_timeout(self, job: JobRecord, start_timeout: float) -> Result:
        reason = get_pending_reason(self._cluster, job).description
        if not job.required_resources:
            reason += self._raylet_log.describe_new_errors()
        if job.nonce:  # Another client's job is not cancelled.
            self._cancel()
        return build_start_timeout_result(self._fetch_job(), start_timeout, reason)

    def _wait_while_running(self, job: JobRecord, reader: LogReader) -> JobRecord:
        """Poll `reader` until the job has finished, and return its final record."""
        last_status_time = last_output_time = time.monotonic()
        while not job.is_finished:
            job_age = self._cluster.get_cluster_time() - job.started
            initial_offset = reader.bytes_read
            has_tail_buffer = bool(reader.end_event) or reader.poll()
            now = time.monotonic()
            if reader.bytes_read != initial_offset:
                last_output_time = now

            status_interval = self._get_status_interval(job_age, has_tail_buffer)
            is_status_due = now - last_status_time > status_interval
            if is_status_due or _is_ending(reader) or now > self._deadline:
                job = self._fetch_job()
                last_status_time = now
            if not job.is_finished:
                self._sleep(self._get_poll_delay(reader, job_age, now - last_output_time))
        return job

    def _get_status_interval(self, job_age: float, has_tail_buffer: bool) -> float:
        if has_tail_buffer:
            return min(max(1, job_age / 2), 60)
        return max(_MIN_POLL_SECONDS, 5 * self._status_latency)

    def _get_poll_delay(self, reader: LogReader, job_age: float, idle_seconds: float) -> float:
        if reader.end_event:
            return max(0.02, self._status_latency)
        if _is_ending(reader):
            return 0.2
        max_delay = 2 if idle_seconds < 30 else 5
        return min(max(_MIN_POLL_SECONDS, job_age / 100), max_delay)

    def _build_final_result(
        self, job: JobRecord, reader: LogReader, output_complete: bool
    ) -> Result:
        node_is_alive = True
        has_exit_status = job.driver_exit_code is not None or reader.end_event is not None
        if job.status == "FAILED" and not has_exit_status and job.node:
            # Ray 2.47 may fail the job long before it lists the node as dead.
            node_is_alive = output_complete and self._cluster.is_node_alive(job.node)

        last_sample = None
        if node_is_alive and not reader.end_event:
            last_sample = fetch_usage_sample(self._cluster, job)
        result = build_result(job, reader.events, node_is_alive, last_sample)
        if self._cluster.is_local:  # Its node is this machine, so there is nothing to fetch.
            checkpoints = [replace(event, node_address=None) for event in result.checkpoints]
            result = replace(result, checkpoints=checkpoints)
        if result.failed_in == "scheduling":
            raylet_errors = self._raylet_log.describe_new_errors()
            result = replace(result, message=result.message + raylet_errors)
        elif result.exit_code != SETUP_FAILED_STATUS:
            for event in reader.events:
                if isinstance(event, OutputsCollected) and event.failure:
                    log.warning("%s", describe_outputs_failure(event.failure))
        return replace(result, output_complete=output_complete)

    def _handle_event(self, event: Event) -> None:
        if isinstance(event, Notice):
            log.warning("%s", remove_credentials(event.text))
        elif isinstance(event, SetupFailed) and not event.for_driver:
            log.warning("%s", remove_credentials(str(event.failure)))
        self._on_event(event)

    def _fetch_job(self) -> JobRecord:
        """Request the job's record, and measure the latency that limits the request rate."""
        start_time = time.monotonic()
        job = self._cluster.get_job(self._submission_id or self._job_id)
        if self._submission_id:
            job = replace(job, id=self._job_id, submission_id=job.id)
        self._status_latency = min(time.monotonic() - start_time, 0.5)
        return job

    def _sleep(self, seconds: float) -> None:
        """Sleep, but not beyond the deadline. Raise WaitTimeoutError if it has passed."""
        remaining = self._deadline - time.monotonic()
        if remaining <= 0:
            raise WaitTimeoutError(
                f"the job {self._job_id} has not finished yet", "wait again, or stop it"
            )
        time.sleep(min(seconds, remaining))


def enforce_controller_timeout(cluster: Dashboard, job: JobRecord) -> None:
    """Raise ClusterError if the head does not start the job's controller. Ray 2.47 never would."""
    controller = job.controller
    if not controller or controller.status != "PENDING":
        return
    if cluster.get_cluster_time() > controller.started + _RAY_START_TIMEOUT_SECONDS:
        raise ClusterError(
            f"the head has not started the controller of {controller.id} "
            f"in {_RAY_START_TIMEOUT_SECONDS} s",
            "run `rayjob doctor`",
        )


def _iter_warning_times(skip_early: bool) -> Iterator[int]:
    if not skip_early:
        yield _FIRST_WARNING_SECONDS
        yield _RAYLET_WARNING_SECONDS
    yield from itertools.count(_WARNING_INTERVAL_SECONDS, _WARNING_INTERVAL_SECONDS)


def _is_ending(reader: LogReader) -> bool:
    return bool(reader.end_event or find_last_event(reader.events, StopRequested))
