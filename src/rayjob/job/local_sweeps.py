"""Saves Ray's records of the `local` cluster's sweeps, which `list` and `pull` read later."""

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Annotated

from rayjob.cluster.dashboard import Dashboard
from rayjob.cluster.local import get_local_jobs_directory
from rayjob.job.control import get_short_id
from rayjob.job.pull.local_jobs import delete_local_job, list_local_jobs
from rayjob.protocol import codec
from rayjob.protocol.codec import Key
from rayjob.protocol.filesystem import write_atomically
from rayjob.protocol.job_record import JobRecord


@dataclass(frozen=True)
class _SavedSubmission:
    """The fields of `JobRecord` that are stored."""

    id: Annotated[str, Key("id")]
    status: Annotated[str, Key("status")]
    entrypoint: Annotated[str, Key("entrypoint")]
    driver_exit_code: Annotated[int | None, Key("exit_code")]
    node: Annotated[str | None, Key("node")]
    started: Annotated[float, Key("started")]
    ended: Annotated[float | None, Key("ended")]
    metadata: Annotated[Mapping[str, str], Key("metadata")]


@dataclass(frozen=True)
class _SavedSweep:
    submissions: Annotated[tuple[_SavedSubmission, ...], Key("submissions")]


class SavedSweeps(Dashboard):
    """A read-only `local` cluster that has ended, whose jobs are the saved sweeps."""

    address = "the `local` cluster's history of sweeps"
    is_local = True

    def __init__(self) -> None:
        self.name = None

    def close(self) -> None:
        pass

    def get_cluster_time(self) -> float:
        return time.time()

    def find_submission(self, job_id: str) -> JobRecord | None:
        return self._records.get(job_id)

    def _list_submissions(self) -> list[JobRecord]:
        return list(self._records.values())

    @cached_property
    def _records(self) -> dict[str, JobRecord]:
        records = {}
        for path in _get_directory().glob("*.json"):
            with suppress(OSError, ValueError):
                for item in codec.loads(_SavedSweep, path.read_bytes()).submissions:
                    records[item.id] = JobRecord(**vars(item))
        return records


def save_sweep(sweep: JobRecord, points: Sequence[JobRecord]) -> None:
    """Save the controller and the attempts. The unfinished ones end with the cluster."""
    submissions = []
    for record in [sweep.controller or sweep, *(run for point in points for run in point.attempts)]:
        if not record.is_finished:
            record = replace(record, status="STOPPED", ended=time.time())
        values = {field.name: getattr(record, field.name) for field in fields(_SavedSubmission)}
        submissions.append(replace(_SavedSubmission(**values), id=record.log_id))
    _get_directory().mkdir(mode=0o700, parents=True, exist_ok=True)
    write_atomically(_get_sweep_path(sweep.id), codec.dumps(_SavedSweep(tuple(submissions))))


def find_saved_sweep(query: str) -> str | None:
    """Return the ID of the saved sweep whose full or short ID is `query`."""
    sweep_ids = (path.stem for path in _get_directory().glob("*.json"))
    return next((each for each in sweep_ids if query in (each, get_short_id(each))), None)


def delete_saved_sweep(sweep_id: str) -> None:
    """Delete the directories of the sweep's points, and then its records."""
    dashboard = SavedSweeps()
    point_ids = {point.id for point in dashboard.list_points(dashboard.get_job(sweep_id))}
    # A point has a directory for each attempt, and each pass deletes its newest one.
    while remaining_ids := point_ids & list_local_jobs().keys():
        for point_id in remaining_ids:
            delete_local_job(point_id)
    _get_sweep_path(sweep_id).unlink()


def _get_sweep_path(sweep_id: str) -> Path:
    return _get_directory() / f"{sweep_id}.json"


def _get_directory() -> Path:
    return get_local_jobs_directory().with_name("sweeps")
