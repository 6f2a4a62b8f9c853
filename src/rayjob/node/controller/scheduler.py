"""The controller's loop: wait for the dependencies, then start, retry and stop its jobs.

It decides from Ray's records alone, and each attempt has a fixed ID, so nothing starts twice.
"""

from __future__ import annotations

import os
import signal
import time
from collections import deque
from dataclasses import replace
from functools import partial
from typing import NoReturn

from ...protocol import channel, codec
from ...protocol.controlled_jobs import JobQueue, find_job
from ...protocol.events import SETUP_FAILED_STATUS
from ...protocol.job_record import (
    EXIT_STATUS_TAG,
    QUEUE_STATE_TAG,
    START_TIMEOUT_MESSAGE,
    TAG_PREFIX,
    JobRecord,
)
from ...protocol.queue import STOP_READER, Dependency, QueueSpec, QueueState
from .. import ray_internals, secrets
from ..context import JobContext
from ..errors import create_failure, log_message
from .attempts import AttemptRunner

_POLL_SECONDS = 0.2
_FIRST_BACKOFF_SECONDS = 2
_MAX_BACKOFF_SECONDS = 300
_STOP_POLL_SECONDS = 1


def run_controller(job: JobContext, queue: QueueSpec, submission_id: str) -> NoReturn:
    """Run the jobs of `queue`, and exit with 0 if all have succeeded."""
    secrets.delete_secrets(job)  # The controller only keeps Ray from deleting the upload.
    controller = Controller(job, queue, submission_id)
    signal.signal(signal.SIGTERM, lambda *_: controller.request_stop())
    try:
        exit_status = controller.run()
    except Exception as error:
        failure = create_failure(error, job.cache_directory)
        log_message(str(failure))
        controller.publish_state(error=failure.message.strip().rpartition("\n")[2])
        exit_status = SETUP_FAILED_STATUS
    os._exit(exit_status)


class Controller:
    def __init__(self, job: JobContext, queue: QueueSpec, submission_id: str) -> None:
        self._job = job
        self._spec = queue
        self._store = ray_internals.KeyValueStore(job.gcs_address)
        self._find_submission = partial(ray_internals.find_submission, self._store)
        record = self._find_submission(submission_id)
        assert record
        self._record = record
        self._runner = AttemptRunner(job, queue, record, self._store)
        self._state = QueueState()
        self._queue = JobQueue(record, self._find_submission)
        self._queued_indexes = deque(self._queue.indexes)
        self._slots: dict[int, float | None] = {}
        """For each started, unfinished job: since when it has waited while no other point ran."""
        self._run_ids: dict[str, str] = {}
        """The run ID of each dependency that has succeeded, by its job ID."""
        self._success_count = 0
        self._last_exit_code = 0
        self._is_stopping = False
        self._next_stop_poll_time = 0.0

    def request_stop(self) -> None:
        self._is_stopping = True

    def run(self) -> int:
        """Return the exit status, once no job is left."""
        while not self._is_stopping and self._has_pending_dependencies():
            self._poll_stop_requests()
            time.sleep(_POLL_SECONDS)
        if self._state.cancellation:
            log_message(f"cancelled, because {self._state.cancellation}")
            return SETUP_FAILED_STATUS

        while True:
            self._poll_stop_requests()
            self._update_slots()
            self._fill_slots()
            if not self._slots:
                break
            time.sleep(_POLL_SECONDS)

        unsuccessful_count = len(self._queue.indexes) - self._success_count
        self.publish_state(unsuccessful_count=unsuccessful_count)
        return min(unsuccessful_count, 1) if self._spec.sweep else self._last_exit_code

    def publish_state(self, **changes: object) -> None:
        state = replace(self._state, **changes)  # type: ignore[arg-type]
        if state == self._state:
            return
        self._state = state
        tags = {TAG_PREFIX + QUEUE_STATE_TAG: codec.dumps(state).decode()}
        ray_internals.update_job_metadata(self._store, self._record.id, tags)
        self._record = replace(self._record, metadata={**self._record.metadata, **tags})
        self._queue = JobQueue(self._record, self._find_submission)

    # Dependencies

    def _has_pending_dependencies(self) -> bool:
        """Return whether to wait. If a dependency has not succeeded, cancel the jobs."""
        waiting_for = []
        for dependency in self._spec.dependencies:
            if dependency.job_id in self._run_ids:
                continue
            job = self._find_dependency(dependency)
            if job and not job.is_finished:
                waiting_for.append(job.id)
            elif job and job.status == "SUCCEEDED":
                self._run_ids[job.id] = job.run_id or ""
            else:
                outcome = f"ended as {job.display_status}" if job else "was deleted"
                self.publish_state(cancellation=f"{dependency.job_id} {outcome}")
                return False
        self.publish_state(waiting_for=tuple(waiting_for))
        return bool(waiting_for)

    def _find_dependency(self, dependency: Dependency) -> JobRecord | None:
        job = find_job(self._find_submission, dependency.job_id)
        if not job or job.nonce != dependency.nonce:
            return None
        is_unconfirmed = job.run_id and not job.get_tag(EXIT_STATUS_TAG)
        if job.status == "SUCCEEDED" and is_unconfirmed and ray_internals.is_exit_status_ignored():
            return replace(job, status="FAILED")
        return job

    # Jobs

    def _poll_stop_requests(self, force: bool = False) -> None:
        """Read the requests to stop single points. Listing keys is slow in a large GCS."""
        if not self._spec.sweep or (time.monotonic() < self._next_stop_poll_time and not force):
            return
        self._next_stop_poll_time = time.monotonic() + _STOP_POLL_SECONDS
        prefix = f"gcs://{channel.get_message_prefix(self._job.spec.nonce, STOP_READER)}"
        keys = self._store.list_keys(prefix)
        indexes = {int(key.removeprefix(prefix).removesuffix(".zip")) for key in keys}
        self.publish_state(stopped_indexes=tuple(sorted({*self._state.stopped_indexes, *indexes})))
        for key in keys:
            self._store.delete(key)

    def _update_slots(self) -> None:
        jobs = {index: self._queue.find_job(index) for index in self._slots}
        is_any_running = any(job and job.status == "RUNNING" for job in jobs.values())
        for index, job in jobs.items():
            if job is None or job.is_finished:
                self._release_slot(index, job)
            elif self._is_stopping or index in self._state.stopped_indexes:
                self._stop_job(index, job)
            elif job.attempts[-1].is_finished:
                self._retry_if_due(index, job)
            else:
                self._enforce_start_timeout(index, job, is_any_running)

    def _release_slot(self, index: int, job: JobRecord | None) -> None:
        del self._slots[index]
        if job:
            log_message(f"{job.id} ended as {job.display_status}")
            self._success_count += job.status == "SUCCEEDED"
            self._last_exit_code = job.exit_code or 0

    def _stop_job(self, index: int, job: JobRecord) -> None:
        if job.attempts[-1].is_finished:
            self._release_slot(index, replace(job, status="STOPPED"))
        else:
            self._runner.stop_attempt(job.attempts[-1])

    def _retry_if_due(self, index: int, job: JobRecord) -> None:
        attempt = job.attempts[-1]
        if not attempt.has_expired:
            backoff = _FIRST_BACKOFF_SECONDS * 2 ** (len(job.counted_attempts) - 1)
            if time.time() < (attempt.ended or 0) + min(backoff, _MAX_BACKOFF_SECONDS):
                return
            self._slots[index] = None
        self._runner.start_attempt(job, index, self._run_ids)

    def _enforce_start_timeout(self, index: int, job: JobRecord, is_any_running: bool) -> None:
        """Fail a job that gets no resources, unless other points may be holding them."""
        pending_since = self._slots[index]
        if is_any_running or pending_since is None:
            pending_since = self._slots[index] = time.monotonic()
        timeout = self._job.spec.start_timeout
        if 0 < timeout < time.monotonic() - pending_since:
            message = f"{START_TIMEOUT_MESSAGE} of {timeout:g} s"
            self._runner.fail_pending_attempt(job.attempts[-1], message)

    def _fill_slots(self) -> None:
        slot_count = self._spec.sweep.max_concurrent if self._spec.sweep else 1
        while self._queued_indexes and len(self._slots) < slot_count and not self._is_stopping:
            self._poll_stop_requests(force=True)
            index = self._queued_indexes.popleft()
            job = self._queue.find_job(index)
            if job and not job.is_finished:
                self._runner.start_attempt(job, index, self._run_ids)
                self._slots[index] = None
                self.publish_state(next_index=index + 1)
