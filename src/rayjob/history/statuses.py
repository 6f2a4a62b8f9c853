"""The last status that this machine has seen for each job of the history.

Each status is an empty file whose name has all its values, so recording one needs no lock, and
reading them opens no file.
"""

import os
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from rayjob.cluster.dashboard import Dashboard
from rayjob.history import index
from rayjob.protocol.events import CANCELLED_MESSAGE
from rayjob.protocol.job_record import JobRecord

_FILE_NAME_PATTERN = re.compile(r"(\w+)\+([A-Z]+)\+(\d*)\+(\d+)", re.ASCII)


class RecordingDashboard(Dashboard):
    """A connection that records the status in each of the Jobs API's responses."""

    def submit_job(self, request: Mapping[str, Any]) -> bool:
        is_accepted = super().submit_job(request)
        if is_accepted:
            _record_status(JobRecord.from_json({**request, "status": "PENDING"}))
        return is_accepted

    def find_job(self, job_id: str) -> JobRecord | None:
        job = super().find_job(job_id)
        # Listing the history would slow every poll, so eviction removes other jobs' statuses.
        if job:
            _record_status(job)
        return job

    def list_jobs(self) -> list[JobRecord]:
        jobs = super().list_jobs()
        nonces = {entry.nonce for entry in index.list_entries()}
        file_names = set(_list_file_names())
        for job in jobs:
            if job.nonce in nonces and _get_file_name(job) not in file_names:
                _record_status(job)
        return jobs


def read_statuses() -> dict[str, JobRecord]:
    """Return each job's last status by its nonce, as a record without ID, command and metadata."""
    statuses = []
    for match in filter(None, map(_FILE_NAME_PATTERN.fullmatch, _list_file_names())):
        nonce, status, exit_code, end_time_ms = match.groups()
        is_cancelled = status == "CANCELLED"
        job = JobRecord(
            id="",
            status="STOPPED" if is_cancelled else status,
            message=CANCELLED_MESSAGE if is_cancelled else "",
            driver_exit_code=int(exit_code) if exit_code else None,
            ended=int(end_time_ms) / 1000 or None,
        )
        statuses.append((nonce, job))
    # A status only advances, in whichever order concurrent processes have recorded it.
    statuses.sort(key=lambda item: (item[1].is_finished, item[1].status == "RUNNING"))
    return dict(statuses)


def remove_statuses(retained_nonces: Collection[str]) -> None:
    """Remove the statuses of the jobs whose nonce is not in `retained_nonces`."""
    for file_name in _list_file_names():
        if file_name.partition("+")[0] not in retained_nonces:
            (_get_directory() / file_name).unlink()


def _record_status(job: JobRecord) -> None:
    """Record the status of a job that rayjob submitted, unless the history is not writable."""
    file_name = _get_file_name(job)
    # A point, an attempt or a manifest's run shares its nonce with others, but not its status.
    is_part = job.parameters or job.is_manifest_run or (job.is_attempt and not job.controller)
    if job.is_system_job or is_part or not _FILE_NAME_PATTERN.fullmatch(file_name):
        return
    directory = _get_directory()
    with suppress(OSError):
        directory.mkdir(mode=0o700, exist_ok=True)
        (directory / file_name).touch(0o600)


def _get_file_name(job: JobRecord) -> str:
    exit_code = "" if job.exit_code is None else job.exit_code
    return f"{job.nonce or ''}+{job.display_status}+{exit_code}+{(job.ended or 0) * 1000:.0f}"


def _list_file_names() -> list[str]:
    try:
        return os.listdir(_get_directory())
    except OSError:
        return []


def _get_directory() -> Path:
    return index.get_history_directory() / "statuses"
