"""Derives a job's status from Ray's records of its controller and its attempts.

The client and the controller both use this, so they agree on whether a job has finished.
"""

from __future__ import annotations

import itertools
import shlex
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Optional

from . import codec
from .events import CANCELLED_MESSAGE
from .job_record import (
    ENTRYPOINT,
    FINAL_TAG,
    PARAMETERS_TAG,
    QUEUE_STATE_TAG,
    QUEUE_TAG,
    TAG_PREFIX,
    JobRecord,
)
from .queue import (
    QueueSpec,
    QueueState,
    get_attempt_id,
    get_point_id,
    parse_point_id,
    substitute_values,
)

SubmissionFinder = Callable[[str], Optional[JobRecord]]
"""Returns Ray's record for a submission ID."""
_MAX_REASON_LENGTH = 300


def find_job(find_submission: SubmissionFinder, job_id: str) -> JobRecord | None:
    """Return the job `job_id` as the user sees it. It may be a sweep, or a point of one."""
    record = find_submission(job_id)
    if record:
        return _present_record(record, find_submission)
    point = parse_point_id(job_id)
    controller = find_submission(point[0]) if point else None
    if not point or not controller or not controller.is_sweep:
        return None
    queue = JobQueue(controller, find_submission)
    return queue.find_job(point[1]) if point[1] in queue.indexes else None


def list_jobs(submissions: Iterable[JobRecord]) -> list[JobRecord]:
    """Return one record for each job or sweep among `submissions`, and none for an attempt."""
    records = {record.id: record for record in submissions}
    nonces = {record.nonce for record in records.values() if record.is_controller}
    return [
        _present_record(record, records.get)
        for record in records.values()
        if not record.is_attempt or record.nonce not in nonces
    ]


def _present_record(record: JobRecord, find_submission: SubmissionFinder) -> JobRecord:
    if not record.is_controller:
        return record
    queue = JobQueue(record, find_submission)
    if record.is_sweep:
        return queue.get_sweep()
    return queue.find_job(0) or replace(record, controller=record)


class JobQueue:
    """The jobs of one controller. Without a sweep, it has one job, whose index is 0."""

    def __init__(self, controller: JobRecord, find_submission: SubmissionFinder) -> None:
        self._controller = controller
        self._find_submission = find_submission
        self._spec = codec.loads(QueueSpec, controller.get_tag(QUEUE_TAG) or "{}")
        self._state = codec.loads(QueueState, controller.get_tag(QUEUE_STATE_TAG) or "{}")
        self.indexes = self._spec.sweep.indexes if self._spec.sweep else [0]
        self._command = [controller.command]
        with suppress(ValueError):
            self._command = shlex.split(controller.command)

    def get_sweep(self) -> JobRecord:
        controller = self._controller
        sweep = replace(controller, controller=controller, node=None, message="")
        count = self._state.unsuccessful_count
        if self._state.cancellation:
            return self._cancel_job(sweep)
        if not controller.is_finished:
            is_waiting = controller.status == "PENDING" or self._state.waiting_for
            return self._queue_job(sweep) if is_waiting else sweep
        if controller.status == "STOPPED":
            return replace(sweep, message=controller.message if controller.cancelled else "")
        if count == 0:
            return sweep
        if count is None:
            message = f"the sweep is incomplete, because its controller {self._describe_end()}"
            return replace(sweep, status="FAILED", message=message, driver_exit_code=None)
        message = f"{count} of its {len(self.indexes)} points did not succeed"
        return replace(sweep, status="FAILED", message=message, driver_exit_code=1)

    def list_points(self) -> list[JobRecord]:
        return [job for job in map(self.find_job, self.indexes) if job]

    def find_job(self, index: int) -> JobRecord | None:
        """Return the job `index`, or None if it has been deleted."""
        controller = self._controller
        job_id = get_point_id(controller.id, index) if self._spec.sweep else controller.id
        attempts = self._list_attempts(job_id)
        is_stopped = controller.status == "STOPPED" or index in self._state.stopped_indexes
        if not attempts:
            return self._find_unstarted_job(job_id, index, is_stopped)

        started = attempts[0].started if self._spec.sweep else controller.started
        job = replace(attempts[-1], started=started, controller=controller, attempts=attempts)
        if not self._is_retry_due(attempts):
            return job
        if is_stopped:
            return replace(job, status="STOPPED")
        if controller.is_finished:
            return replace(job, note=f"not retried, because its controller {self._describe_end()}")
        return replace(job, status="PENDING", ended=None, waiting_for="its next attempt")

    def _list_attempts(self, job_id: str) -> tuple[JobRecord, ...]:
        attempts = []
        for number in itertools.count(1):
            attempt = self._find_submission(get_attempt_id(job_id, number))
            if not attempt or attempt.nonce != self._controller.nonce:
                break
            attempts.append(replace(attempt, id=job_id, submission_id=attempt.id))
        return tuple(attempts)

    def _is_retry_due(self, attempts: tuple[JobRecord, ...]) -> bool:
        if attempts[-1].status != "FAILED" or attempts[-1].get_tag(FINAL_TAG):
            return False
        failure_count = sum(not attempt.has_expired for attempt in attempts)
        return failure_count <= self._spec.retries or attempts[-1].has_expired

    def _find_unstarted_job(self, job_id: str, index: int, is_stopped: bool) -> JobRecord | None:
        controller = self._controller
        if index < self._state.next_index and index not in self._state.stopped_indexes:
            return None
        entrypoint, tags = describe_job(self._command, self._spec, index)
        metadata = {**get_job_metadata(controller), **tags}
        job = JobRecord(
            job_id,
            controller.status,
            entrypoint,
            started=controller.started,
            ended=controller.ended,
            metadata=metadata,
            controller=controller,
        )
        if is_stopped or self._state.cancellation:
            return self._cancel_job(job)
        if controller.is_finished:
            message = f"the job never ran, because its controller {self._describe_end()}"
            return replace(job, status="FAILED", message=message)
        return self._queue_job(job)

    def _queue_job(self, job: JobRecord) -> JobRecord:
        if self._state.waiting_for:
            reason = f"{', '.join(self._state.waiting_for)} to succeed"
        elif self._state.next_index:
            reason = "a free slot in its sweep"
        else:
            reason = "Ray to start its controller"
        return replace(job, status="PENDING", waiting_for=reason)

    def _cancel_job(self, job: JobRecord) -> JobRecord:
        return replace(
            job,
            status="STOPPED",
            message=CANCELLED_MESSAGE,
            note=self._state.cancellation,
            ended=job.ended or job.started,
        )

    def _describe_end(self) -> str:
        if self._state.error:
            return f"failed: {self._state.error}"
        reason = (
            self._controller.message.strip().partition("\n")[0].partition(", last available")[0]
        )
        return f"died: {reason[:_MAX_REASON_LENGTH]}"


def get_job_metadata(controller: JobRecord) -> dict[str, str]:
    """Return the metadata that a controller passes on to its jobs."""
    own_keys = (TAG_PREFIX + QUEUE_TAG, TAG_PREFIX + QUEUE_STATE_TAG)
    return {key: value for key, value in controller.metadata.items() if key not in own_keys}


def describe_job(command: list[str], spec: QueueSpec, index: int) -> tuple[str, dict[str, str]]:
    """Return the entrypoint and the additional metadata of the job `index`.

    `command` and `spec` are those that Ray's record shows, which have no credentials.
    """
    values = spec.sweep.get_values(index) if spec.sweep else {}
    tags = {TAG_PREFIX + PARAMETERS_TAG: codec.dumps(values).decode()} if values else {}
    return f"{ENTRYPOINT} {shlex.join(substitute_values(command, values))}", tags
