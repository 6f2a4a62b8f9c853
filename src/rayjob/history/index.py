"""Lists the jobs in the history.

A record's file name has every value needed to select a job, so listing opens no file.
"""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from rayjob import cache

_FILE_NAME_PATTERN = re.compile(r"(\d+)\+(\w+)\+(\w+)\+(\w+)\+([\w.-]+)", re.ASCII)
_FAILURE_PREFIX = "not recorded: "


class IndexEntry(NamedTuple):
    """The values in a record's file name. Entries sort from oldest to newest."""

    timestamp_ns: int
    submitter: str
    project_key: str
    """The result of `get_project_key`."""
    nonce: str
    """Unique to the submission, whereas `id` may be reused, or used on several clusters."""
    id: str

    @property
    def file_name(self) -> str:
        return f"{self.timestamp_ns}+{self.submitter}+{self.project_key}+{self.nonce}+{self.id}"

    @property
    def path(self) -> Path:
        return get_records_directory() / self.file_name

    @property
    def has_record(self) -> bool:
        """False for a job that was evicted, whose file is empty, or that failed to record."""
        try:
            return self.path.stat().st_size > 0
        except OSError:
            return False

    def mark_failed(self, reason: str) -> None:
        """Store why the job has no record, in a symbolic link, which needs no free disk block."""
        try:
            self.path.symlink_to(_FAILURE_PREFIX + reason)
        except OSError:  # Some file systems have no links.
            self.path.touch(0o600)

    def read_failure(self) -> str | None:
        """Return the `reason` of `mark_failed`, or None if there is none."""
        try:
            return os.readlink(self.path).removeprefix(_FAILURE_PREFIX)
        except OSError:
            return None


def get_history_directory() -> Path:
    directory = os.environ.get("RAYJOB_HISTORY_DIR") or cache.get_user_directory("data") / "history"
    return Path(directory).absolute()


def get_records_directory() -> Path:
    return get_history_directory() / "jobs"


def create_records_directory() -> None:
    """Create the history directory and its records directory, readable only by the user."""
    get_history_directory().mkdir(mode=0o700, parents=True, exist_ok=True)
    get_records_directory().mkdir(mode=0o700, exist_ok=True)


def get_project_key(project_name: str) -> str:
    """Return a short digest of `project_name` that is safe in a file name."""
    return cache.compute_digest(project_name)[:12]


def list_entries() -> list[IndexEntry]:
    """Return the entries of the local history, oldest first."""
    try:
        return parse_entries(os.listdir(get_records_directory()))
    except OSError:
        return []


def parse_entries(file_names: Iterable[str]) -> list[IndexEntry]:
    """Return the entries for `file_names`, oldest first, ignoring names of other files."""
    entries = []
    for file_name in file_names:
        if match := _FILE_NAME_PATTERN.fullmatch(file_name):
            timestamp, submitter, project_key, nonce, job_id = match.groups()
            entries.append(IndexEntry(int(timestamp), submitter, project_key, nonce, job_id))
    return sorted(entries)


def is_recorded(job_id: str, nonce: str | None = None) -> bool:
    """Return whether the local history has `job_id`, and if `nonce` is set, that submission."""
    return any(
        entry.id == job_id and nonce in (None, entry.nonce) and entry.has_record
        for entry in list_entries()
    )
