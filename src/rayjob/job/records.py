"""Reads job records from the head or a store. They outlive Ray's own records of the jobs."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import count
from typing import TYPE_CHECKING, TypeVar

from rayjob import progress
from rayjob.cluster.dashboard import Dashboard, LogFileNotFoundError
from rayjob.cluster.http import OUTAGE_TIMEOUT_SECONDS
from rayjob.errors import ClusterError, UnreachableError
from rayjob.protocol import codec
from rayjob.protocol.events import ResourceUsage
from rayjob.protocol.job_record import (
    ENTRYPOINT,
    JOB_ID_TAG,
    NONCE_TAG,
    PARAMETERS_TAG,
    RUN_ID_TAG,
    TAG_PREFIX,
    JobRecord,
)
from rayjob.protocol.results import Location
from rayjob.protocol.run_record import (
    INDEX_PATH,
    LOG_PART_BYTES,
    RECORD_FORMAT,
    RECORD_NAME,
    RunIndex,
    RunRecord,
    get_log_part_name,
    get_record_link,
    get_record_names,
    get_store_key,
    load_record,
)
from rayjob.protocol.spec import SUBMIT_TIME_KEY, SystemJobSpec

if TYPE_CHECKING:
    from rayjob.cluster.object_store import ObjectStore

T = TypeVar("T")

NO_END_MESSAGE = "the job is still running, or its cluster was deleted before it ended"
_MAX_DAMAGED_RESPONSES = 10
_RETRY_DELAY_SECONDS = 0.2


class DamagedRecordError(ClusterError):
    """A store has an object with the name of a record, which cannot be parsed."""


class StoredRun:
    """A run's record, `outputs` and log in an object store."""

    def __init__(
        self, store_url: str, job_id: str, run_id_prefix: str, store: "ObjectStore | None" = None
    ) -> None:
        """Select the run by `run_id_prefix`, or if that is empty, the latest run of `job_id`."""
        from rayjob.cluster.object_store import ObjectStore

        self._store = store or ObjectStore(store_url)
        self._run_id_prefix = run_id_prefix
        self.store_url = store_url
        self.job_id = job_id

    @cached_property
    def record(self) -> RunRecord | None:
        # rayjob 0.2.0 wrote only the last of these names.
        for name in get_record_names(self._run_id_prefix):
            if self._store.has_object(get_store_key(self.job_id, name)):
                try:
                    record = _parse_record(b"".join(self.read_content(name, 0)), "store")
                except ValueError as error:
                    raise DamagedRecordError(
                        f"the record of {self.job_id} in {self.store_url} is damaged: {error}",
                        f"restore or delete its object {get_store_key(self.job_id, name)}",
                    ) from None
                return record if record.run_id.startswith(self._run_id_prefix) else None
        return None

    @property
    def job(self) -> JobRecord:
        """What Ray's record would be. rayjob 0.2.0 did not store the job ID in the record."""
        return _restore_job(replace(self.record or RunRecord(), job_id=self.job_id))

    def read_log(self) -> Iterator[bytes]:
        """Yield as much of the driver's log as the store has."""
        for index in count():
            name = get_log_part_name(self.job.run_id or "", index)
            if not self._store.has_object(get_store_key(self.job_id, name)):
                return
            part = b"".join(self.read_content(name, 0))
            yield part
            if len(part) < LOG_PART_BYTES:  # A running job may complete it, and add the next.
                return

    def read_content(self, name: str, offset: int) -> Iterator[bytes]:
        return self._store.read_object(get_store_key(self.job_id, name), offset)


def read_head_record(cluster: Dashboard, head_id: str, run_id: str) -> RunRecord | None:
    """Return the record of `run_id`, or None if the head does not serve one."""
    path = f"{get_record_link(run_id)}/{RECORD_NAME}"
    return _read_head_file(cluster, head_id, path, partial(_parse_record, location="head"))


def read_recorded_usage(cluster: Dashboard, job: JobRecord) -> ResourceUsage | None:
    """Return what an ended job's driver used, which its node need not be alive for."""
    if not job.run_id or not cluster.serves_log_files:
        return None
    record = read_head_record(cluster, cluster.get_head_id(), job.run_id)
    usage = record.last_attempt.usage if record else None
    return replace(usage, memory_bytes=0) if usage else None


def list_all_jobs(cluster: Dashboard, refresh: bool = False) -> list[JobRecord]:
    """Return the jobs that Ray has forgotten but that have files on the head, and then Ray's.

    Each job publishes the head's index of them. A system job does if none has since Ray started,
    and with `refresh`.
    """
    if cluster.is_local or not cluster.serves_log_files:
        return cluster.list_jobs()
    head_id = cluster.get_head_id()
    parse_index = partial(codec.loads, RunIndex)
    index = None if refresh else _read_head_file(cluster, head_id, INDEX_PATH, parse_index)
    if index is None:
        from rayjob.job.system_jobs import run_system_job

        with progress.report_step("looking for the jobs from before Ray's start"):
            run_system_job(cluster, SystemJobSpec("index")).raise_failures()
        index = _read_head_file(cluster, head_id, INDEX_PATH, parse_index) or RunIndex()

    jobs = cluster.list_jobs()
    # A controller's nonce stands for all of its attempts.
    known_runs = {job.nonce if job.controller else job.run_id for job in jobs}
    runs = sorted(map(_restore_job, index.runs), key=lambda run: run.started)
    runs = [run for run in runs if known_runs.isdisjoint([run.nonce, run.run_id])]
    return [*_group_points(_group_attempts(runs)), *jobs]


def _group_attempts(runs: Sequence[JobRecord]) -> list[JobRecord]:
    """Return one record for each job that the restored `runs` belong to."""
    attempts_by_job = defaultdict(list)
    for run in runs:
        attempts_by_job[run.id, run.nonce].append(run)
    return [
        replace(attempts[-1], attempts=tuple(attempts)) if attempts[-1].is_attempt else attempts[-1]
        for attempts in attempts_by_job.values()
    ]


def _group_points(jobs: Sequence[JobRecord]) -> list[JobRecord]:
    """Replace the restored points among `jobs` by their sweeps.

    A sweep's status is unknown, since a point that never ran has no record.
    """
    points_by_nonce = defaultdict(list)
    for job in jobs:
        if job.parameters:
            points_by_nonce[job.nonce].append(job)
    sweeps = [
        JobRecord(
            id=points[0].id.rpartition(".")[0],
            status="UNKNOWN",
            started=points[0].started,
            ended=points[-1].ended,
            metadata={
                key: value
                for key, value in points[0].metadata.items()
                if key.removeprefix(TAG_PREFIX) not in (JOB_ID_TAG, RUN_ID_TAG, PARAMETERS_TAG)
            },
            is_restored=True,
            points=tuple(points),
        )
        for points in points_by_nonce.values()
    ]
    other_jobs = [job for job in jobs if not job.parameters]
    return sorted([*other_jobs, *sweeps], key=lambda job: job.started)


def _restore_job(run: RunRecord) -> JobRecord:
    """Return what Ray's record of `run` would be. Without a recorded end, the status is UNKNOWN."""
    attempt = run.last_attempt
    status = "SUCCEEDED" if attempt.exit_status == 0 else "FAILED"
    if attempt.ended is None:
        status = "UNKNOWN"
    job = JobRecord(
        id=run.job_id,
        status="STOPPED" if attempt.is_stopped else status,
        entrypoint=f"{ENTRYPOINT} {run.command}",
        driver_exit_code=attempt.exit_status,
        started=attempt.started,
        ended=attempt.ended or attempt.started,
        metadata=run.metadata,
        is_restored=True,
    )
    if job.run_id == run.run_id:
        return job
    identity = {TAG_PREFIX + NONCE_TAG: run.run_id, SUBMIT_TIME_KEY: str(attempt.started)}
    return replace(job, metadata={**run.metadata, **identity})


def _parse_record(data: bytes, location: Location) -> RunRecord:
    record = load_record(data, location)
    if record.format > RECORD_FORMAT:
        raise ClusterError(
            f"the record of {record.job_id} has format {record.format}, and this rayjob reads up "
            f"to format {RECORD_FORMAT}",
            "upgrade rayjob",
        )
    return record


def _read_head_file(
    cluster: Dashboard, head_id: str, path: str, parse: Callable[[bytes], T]
) -> T | None:
    """Download and parse a file of the head's logs, with retries. Return None if it is missing."""
    deadline = time.monotonic() + OUTAGE_TIMEOUT_SECONDS
    damaged_count = 0
    with suppress(LogFileNotFoundError):
        while damaged_count < _MAX_DAMAGED_RESPONSES:
            try:
                return parse(b"".join(cluster.read_log_file(head_id, path)))
            except ValueError:  # A proxy has truncated the response.
                damaged_count += 1
            except UnreachableError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(_RETRY_DELAY_SECONDS)
        raise ClusterError(
            f"the head's file {path} was damaged in each of {damaged_count} downloads",
            "check any proxy in front of the dashboard",
        )
    return None
