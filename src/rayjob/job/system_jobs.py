"""System jobs: short jobs that rayjob submits for operations that Ray's API does not offer.

They cancel a PENDING job, serve or delete a job's files, or inspect the nodes. Each removes itself
from Ray's list a few seconds after its end.
"""

import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import TypeVar

from rayjob.cluster.dashboard import Dashboard
from rayjob.cluster.http import OUTAGE_TIMEOUT_SECONDS
from rayjob.errors import ClusterError
from rayjob.job.logs import JobLogFiles, LogReader
from rayjob.job.plan import Plan, Reservation, generate_nonce
from rayjob.job.raylet_log import RayletErrorLog
from rayjob.job.start import start_heartbeats, start_job
from rayjob.progress import log
from rayjob.protocol.events import Event, JobFinished, NodeFailed, find_last_event
from rayjob.protocol.job_record import NONCE_TAG, SYSTEM_JOB_TAG, TAG_PREFIX, JobRecord
from rayjob.protocol.spec import Spec, SystemJobSpec

_EventT = TypeVar("_EventT")
_START_TIMEOUT_SECONDS = 600
"""A busy head can take minutes to start the job's supervisor."""
_START_WARNING_SECONDS = 20
_HEARTBEAT_INTERVAL_SECONDS = 10
_CLIENT_TIMEOUT_SECONDS = OUTAGE_TIMEOUT_SECONDS + 3 * _HEARTBEAT_INTERVAL_SECONDS
_STATUS_INTERVAL_SECONDS = 2


class RunningSystemJob:
    """A system job that has started, and the events that it has reported so far."""

    def __init__(self, cluster: Dashboard, job: JobRecord, raylet_log: RayletErrorLog) -> None:
        self.job = job
        self.is_ending = False
        """Whether the job has been asked to exit, and so needs no stop."""
        self._raylet_log = raylet_log
        self._cluster = cluster
        self._reader = LogReader(JobLogFiles(cluster, job), sink=None)
        self._last_status_time = time.monotonic()
        self._lock = threading.Lock()

    @property
    def events(self) -> Sequence[Event]:
        return self._reader.events

    @property
    def is_finished(self) -> bool:
        """Whether the launcher has reported its end."""
        return self._reader.end_event is not None

    def wait_for_event(self, event_type: type[_EventT]) -> _EventT:
        delay = 0.02
        while (event := find_last_event(self.events, event_type)) is None:
            self.poll_events()
            delay = min(delay * 1.1, 1)
            time.sleep(delay)
        return event

    def poll_events(self) -> None:
        """Read new events. Raise ClusterError if the job has died without reporting its end."""
        with self._lock:
            with suppress(ClusterError):
                self._reader.read_events()
            is_status_due = time.monotonic() - self._last_status_time > _STATUS_INTERVAL_SECONDS
            if is_status_due and not self.is_finished:
                self._check_status()

    def raise_failures(self) -> None:
        """Raise ClusterError for the first node that has reported a failure."""
        for event in self.events:
            if isinstance(event, NodeFailed):
                raise ClusterError(f"on {event.node}: {event.failure.message}", event.failure.fix)

    def _check_status(self) -> None:
        # The job may have removed its record already.
        self.job = self._cluster.find_job(self.job.id) or replace(self.job, status="STOPPED")
        self._last_status_time = time.monotonic()
        if self.job.is_finished:
            self._reader.read_remaining(self.job)
            if not self.is_finished:
                raise _create_failure_error(self.job, self._raylet_log)


def run_system_job(
    cluster: Dashboard, system_job: SystemJobSpec, base_spec: Spec | None = None
) -> RunningSystemJob:
    """Run a system job to its end. The returned object has its events."""
    with start_system_job(cluster, system_job, base_spec) as running_job:
        running_job.wait_for_event(JobFinished)
    return running_job


@contextmanager
def start_system_job(
    cluster: Dashboard, system_job: SystemJobSpec, base_spec: Spec | None = None
) -> Iterator[RunningSystemJob]:
    """Start a system job, which ends when the block exits or this process is killed."""
    system_job = replace(system_job, client_timeout=_CLIENT_TIMEOUT_SECONDS)
    spec = replace(base_spec or Spec(nonce=""), text_log=not cluster.serves_log_files)
    plan = create_system_job_plan(system_job, spec)
    start_job(cluster, plan, uploads=[])
    raylet_log = RayletErrorLog(cluster)
    running_job = None
    has_exited = threading.Event()
    start_heartbeats(cluster, plan.spec.nonce, _HEARTBEAT_INTERVAL_SECONDS, has_exited)
    try:
        job = _wait_until_started(cluster, plan.id, raylet_log)
        running_job = RunningSystemJob(cluster, job, raylet_log)
        yield running_job
    finally:
        has_exited.set()
        if not running_job or not (running_job.is_finished or running_job.is_ending):
            abort_system_job(cluster, plan.id)


def create_system_job_plan(
    system_job: SystemJobSpec,
    base_spec: Spec,
    resources: Mapping[str, float] | None = None,
) -> Plan:
    """Create the plan of a system job whose driver reserves `resources`."""
    nonce = generate_nonce()
    spec = replace(
        base_spec,
        nonce=nonce,
        job_directory_name=nonce,
        command=base_spec.command or (system_job.kind,),
        system_job=system_job,
    )
    tags = {
        NONCE_TAG: nonce,
        SYSTEM_JOB_TAG: system_job.kind,
        "start-timeout": str(_START_TIMEOUT_SECONDS),
    }
    return Plan(
        id=f"rayjob-{system_job.kind}-{nonce}",
        spec=spec,
        reservation=Reservation(resources=resources or {}),
        metadata={TAG_PREFIX + name: value for name, value in tags.items()},
    )


def abort_system_job(cluster: Dashboard, job_id: str) -> None:
    """Stop a system job. If it has failed, it may never have run, and so is deleted from here."""
    with suppress(ClusterError):
        job = cluster.get_job(job_id)
        if job.status == "FAILED":
            cluster.delete_job(job_id)
        elif not job.is_finished:
            cluster.stop_job(job_id)


def _wait_until_started(cluster: Dashboard, job_id: str, raylet_log: RayletErrorLog) -> JobRecord:
    start_time = time.monotonic()
    has_warned = False
    while True:
        job = cluster.get_job(job_id)
        if job.status != "PENDING":
            return job
        elapsed_seconds = time.monotonic() - start_time
        if elapsed_seconds > _START_TIMEOUT_SECONDS:
            raise _create_failure_error(job, raylet_log)
        if elapsed_seconds > _START_WARNING_SECONDS and not has_warned:
            has_warned = True
            log.warning(
                "waiting for the head to start rayjob's system job (for up to %d s)%s",
                _START_TIMEOUT_SECONDS,
                raylet_log.describe_new_errors(),
            )
        raylet_log.start_watching(job)
        time.sleep(min(max(0.05, elapsed_seconds / 20), 2))


def _create_failure_error(job: JobRecord, raylet_log: RayletErrorLog) -> ClusterError:
    if job.is_finished:
        reason = job.message.strip()[-1500:]
    else:
        reason = f"it did not start in {_START_TIMEOUT_SECONDS} s"
    return ClusterError(
        f"rayjob's system job failed: {reason}{raylet_log.describe_new_errors()}",
        "check in Ray's dashboard that the head can run jobs",
    )
