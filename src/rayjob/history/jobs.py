"""The history's jobs as `list --history` shows them, without a cluster."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from rayjob.cluster.dashboard import Dashboard
from rayjob.errors import ConfigError
from rayjob.history import index
from rayjob.history.record import PASSWORD_MARKER, SubmissionRecord
from rayjob.history.statuses import read_statuses
from rayjob.protocol.job_record import ENTRYPOINT, TAG_PREFIX, JobRecord

_UNKNOWN_STATUS = "UNKNOWN"
"""The status of a job for which this machine has recorded none."""


@dataclass(frozen=True)
class RecordedJob:
    """A job of the history, with its last known status."""

    job: JobRecord
    cluster: str | None = None
    """The cluster's name, or else its address."""
    is_final: bool = False
    """False if the status may have changed since this machine saw it."""

    def to_json(self) -> dict[str, Any]:
        return {**self.job.to_json(), "cluster": self.cluster, "final": self.is_final}


def iter_cluster_jobs(cluster: Dashboard) -> Iterator[JobRecord]:
    """Yield the jobs that were submitted to `cluster`, newest first."""
    for recorded in iter_recorded_jobs():
        if recorded.cluster == (cluster.name or cluster.address):
            yield recorded.job


def iter_recorded_jobs() -> Iterator[RecordedJob]:
    """Yield the jobs, newest first. An evicted or unreadable one has no command and metadata."""
    statuses = read_statuses()
    for entry in reversed(index.list_entries()):
        job = replace(
            statuses.get(entry.nonce) or JobRecord("", _UNKNOWN_STATUS),
            id=entry.id,
            started=entry.timestamp_ns / 1e9,
            metadata={f"{TAG_PREFIX}submitter": entry.submitter},
        )
        is_final = entry.nonce in statuses and job.is_finished
        try:
            record = SubmissionRecord.loads(entry.path.read_bytes())
        except (OSError, ValueError, ConfigError):
            yield RecordedJob(job, is_final=is_final)
            continue
        plan = record.plan
        entrypoint = f"{ENTRYPOINT} {plan.display_command}"
        job = replace(job, entrypoint=entrypoint, metadata={**job.metadata, **plan.metadata})
        address = (record.connection.get("address") or "").removesuffix(PASSWORD_MARKER)
        yield RecordedJob(job, record.cluster or address or None, is_final)
