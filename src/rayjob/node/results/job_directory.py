"""A job's private directory on a node, and the metadata that rayjob stores about it.

The metadata directory, `.rayjob/NAME` next to the private directory `NAME`, contains:

`record`
    The `DirectoryRecord`, which identifies the unmodified copies of the bundle's files.
`outputs`
    On the driver's node, the job's `outputs` patterns.
`driver`
    On the driver's node, the nonce that the job's attempts share. The recorder has a lock on it.
`start-files`
    On the driver's node, the `StartManifest`, if the job starts with the results of other runs.
`hashes`
    The stat signature and SHA-256 of each result that has been hashed.
`kept/`
    On the head, the job's `RunRecord`, and the content of its results, named by hash.
"""

from __future__ import annotations

import json
import os
import re
import shutil
import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from ...protocol import codec
from ...protocol.filesystem import get_stat_signature, write_atomically
from ...protocol.results import NONCE_PREFIX_LENGTH, OUTSIDE_PROJECT_PREFIX, PARENT_DIRECTORY_NAME
from ...protocol.spec import OutputPattern, remove_manifest_suffix
from .. import ray_internals
from ..context import JobContext, JobState
from ..errors import SetupError
from ..locks import EXCLUSIVE_NONBLOCKING, hold_lock
from ..ownership import METADATA_PARENT_NAME, check_owner

StoredSignature = list[int]
"""A stat signature as JSON decodes it."""

_RECORD_NAME = "record"
_SESSION_LINKS_PATH = "rayjob/runs"
_RECORD_KEYS = {
    "project_name": "name",
    "tree_prefix": "tree",
    "project_prefix": "project",
    "node_name": "node",
    "copied_files": "copies",
    "copied_directories": "directories",
    "link_paths": "links",
    "state_directory": "entry",
    "is_reclaimed": "reclaimed",
    "input_files": "inputs",
    "restored_files": "restored",
}
"""The stored key of each field of `DirectoryRecord`. The keys must not change."""
_NONCE_SUFFIX_PATTERN = re.compile(rf"\.[0-9a-f]{{{NONCE_PREFIX_LENGTH}}}$")
"""Follows a user's own job ID in the name of a job directory."""
_WORKER_EXIT_TIMEOUT_SECONDS = 10
"""A job's workers exit shortly after the job has finished."""


@dataclass(frozen=True)
class DirectoryRecord:
    """What rayjob put in a job directory.

    It bypasses the codec's type checks, since it may list 100,000 files and every job reads it.
    """

    project_name: str = ""
    tree_prefix: str = ""
    """The job directory's path in the private directory. The paths below are relative to it."""
    project_prefix: str = ""
    """The project's path in the job directory: empty, or ending in a slash."""
    node_name: str = ""
    copied_files: Mapping[str, StoredSignature] = field(default_factory=dict)
    """The signature of each file when it was copied from the bundle, by its path."""
    copied_directories: Sequence[str] = ()
    """The directories that rayjob created, other than the parents of files."""
    link_paths: Sequence[str] = ()
    """The links to storage and to secret files, and the launcher's files. None is a result."""
    state_directory: str = ""
    """The job's state directory in the node's cache."""
    is_reclaimed: bool = False
    """Whether the unmodified copies have been removed to free space."""
    input_files: Mapping[str, StoredSignature] = field(default_factory=dict)
    """The signature of each file of `inputs`, by its name in the private directory."""
    restored_files: Mapping[str, StoredSignature] = field(default_factory=dict)
    """The same for each result of an earlier run or attempt."""

    def list_copies(self) -> dict[str, StoredSignature]:
        """Return the signature of each file that the job got, by name in the private directory."""
        copies = {self.tree_prefix + path: item for path, item in self.copied_files.items()}
        return {**copies, **self.input_files, **self.restored_files}

    def get_name(self, result_path: str) -> str:
        """Return the name in the private directory for which `get_result_path` is `result_path`."""
        first, _, rest = result_path.partition("/")
        if self.project_prefix and f"{first}/" == OUTSIDE_PROJECT_PREFIX:
            return os.path.normpath(self.tree_prefix + rest)
        parent = self.tree_prefix
        while first == PARENT_DIRECTORY_NAME and os.path.normpath(parent) != ".":
            parent += "../"
            result_path = rest
            first, _, rest = rest.partition("/")
        if parent == self.tree_prefix:
            parent += self.project_prefix
        return os.path.normpath(parent + result_path)

    def get_result_path(self, name: str) -> str:
        """Return the path under which the file `name` in the private directory is pulled."""
        project_prefix = self.tree_prefix + self.project_prefix
        if name.startswith(project_prefix):
            return name.removeprefix(project_prefix)
        if name.startswith(self.tree_prefix):
            return OUTSIDE_PROJECT_PREFIX + name.removeprefix(self.tree_prefix)
        relative_path = os.path.relpath(f"/{name}", f"/{self.tree_prefix}")
        parts = relative_path.split("/")
        return "/".join(PARENT_DIRECTORY_NAME if part == ".." else part for part in parts)


class JobDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.metadata_directory = path.parent / METADATA_PARENT_NAME / path.name
        self.collected_directory = self.metadata_directory / "kept"
        self.driver_marker = self.metadata_directory / "driver"
        self.start_manifest_path = self.metadata_directory / "start-files"
        self._record_path = self.metadata_directory / _RECORD_NAME
        self._outputs_path = self.metadata_directory / "outputs"

    @property
    def job_id(self) -> str:
        return _NONCE_SUFFIX_PATTERN.sub("", remove_manifest_suffix(self.path.name))

    @classmethod
    def find_by_run_id(cls, job: JobContext, run_id: str) -> JobDirectory | None:
        """Return the directory that was registered for `run_id` on the node of `job`, if any."""
        links = list_run_links(job, run_id)
        return cls(links[0].readlink()) if links else None

    def register(self, job: JobContext) -> None:
        """Create the metadata directory, and the links for `find_by_run_id`.

        A system job lacks the variables that may have chosen this path, so it needs the link in
        the session directory. That in the work directory outlives Ray's temporary directory.
        """
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.metadata_directory.mkdir(parents=True, exist_ok=True)
        for link_directory in _get_link_directories(job):
            link_directory.mkdir(parents=True, exist_ok=True)
            with suppress(FileExistsError):
                (link_directory / job.run_id).symlink_to(self.path)

    def read_submission_nonce(self) -> str | None:
        with suppress(FileNotFoundError):
            return self.driver_marker.read_text()
        return None

    def read_record(self) -> DirectoryRecord | None:
        try:
            data = json.loads(self._record_path.read_bytes())
        except FileNotFoundError:
            return None
        values = {name: data[key] for name, key in _RECORD_KEYS.items() if key in data}
        return DirectoryRecord(**values)

    def write_record(self, record: DirectoryRecord) -> None:
        data = {key: getattr(record, name) for name, key in _RECORD_KEYS.items()}
        write_atomically(self._record_path, json.dumps(data).encode())

    def read_outputs(self) -> list[OutputPattern]:
        """Return the patterns of the bundle's files that are results even if unmodified."""
        try:
            rows = json.loads(self._outputs_path.read_bytes())
        except FileNotFoundError:
            return []
        return [codec.from_plain(OutputPattern, row) for row in rows]

    def write_outputs(self, patterns: Sequence[OutputPattern]) -> None:
        write_atomically(self._outputs_path, codec.dumps(patterns))

    def remove_unmodified_files(self, retained_paths: Collection[str]) -> None:
        """Remove bytecode and the unmodified copies, which a later worker restores.

        `retained_paths` are the absolute paths of copies that are results.
        """
        record = self.read_record()
        if record is None:
            return
        self.write_record(replace(record, is_reclaimed=True))
        for name, signature in record.list_copies().items():
            path = self.path / name
            with suppress(OSError):
                is_unmodified = get_stored_signature(path.lstat()) == signature
                if is_unmodified and str(path) not in retained_paths:
                    path.unlink()
        for bytecode_directory in list(self.path.rglob("__pycache__")):
            shutil.rmtree(bytecode_directory, ignore_errors=True)

    def delete(self, job_id: str) -> None:
        """Delete the directory, its metadata and the job's state. Fail if the job has a process."""
        record = self.read_record()
        if record and record.state_directory:
            _delete_state(JobState(Path(record.state_directory)), job_id)
        _delete_tree(self.path)
        # The rename keeps a process that is still sealing the job's record from adding files.
        deleted_directory = self.metadata_directory.with_name(f".deleted-{os.urandom(8).hex()}")
        with suppress(FileNotFoundError):
            self.metadata_directory.rename(deleted_directory)
        _delete_tree(deleted_directory)


def list_job_directories(work_directory: Path) -> list[JobDirectory]:
    """Return the job directories in `work_directory`, in the order of their records' mtimes."""
    record_paths = work_directory.glob(f"{METADATA_PARENT_NAME}/*/{_RECORD_NAME}")
    return [
        JobDirectory(work_directory / record_path.parent.name)
        for record_path in sorted(record_paths, key=os.path.getmtime)
    ]


def list_run_links(job: JobContext, run_id: str | None = None) -> list[Path]:
    """Return the links to the job directory of `run_id`, or of all runs, on the node of `job`.

    Each is named after its run ID. Those in the directories of Ray's earlier sessions are included.
    """
    sessions = ray_internals.list_session_directories(job.session_directory)
    directories = [*_get_link_directories(job), *(path / _SESSION_LINKS_PATH for path in sessions)]
    return [
        directory / name
        for directory in dict.fromkeys(directories)
        for name in _list_own_directory(directory)
        if run_id in (None, name)
    ]


def get_stored_signature(status: os.stat_result) -> StoredSignature:
    """Return the stat signature as a list, which compares equal to one that was read from JSON."""
    return list(get_stat_signature(status))


def get_run_links_directory(work_directory: Path) -> Path:
    return work_directory / METADATA_PARENT_NAME / ".runs"


def _get_link_directories(job: JobContext) -> list[Path]:
    return [
        job.session_directory / _SESSION_LINKS_PATH,
        get_run_links_directory(job.work_directory),
    ]


def _list_own_directory(path: Path) -> list[str]:
    """Return the names in `path`, or none if it is missing or belongs to another user's Ray."""
    with suppress(OSError, SetupError):
        check_owner(path)
        return os.listdir(path)
    return []


def _delete_tree(path: Path) -> None:
    """Delete `path`, in which the job may have created directories without permissions."""
    if not path.exists():
        return
    os.chmod(path, 0o700)
    for parent, names, _ in os.walk(path):
        for directory in (f"{parent}/{name}" for name in names):
            if not os.path.islink(directory):
                with suppress(PermissionError):  # `rmtree` reports it if it matters.
                    os.chmod(directory, 0o700)
    shutil.rmtree(path)


def _delete_state(state: JobState, job_id: str) -> None:
    """Delete a job's state directory as soon as none of its processes has the usage lock."""
    deadline = time.monotonic() + _WORKER_EXIT_TIMEOUT_SECONDS
    while state.directory.exists():
        with hold_lock(state.usage_lock, EXCLUSIVE_NONBLOCKING) as is_unused:
            if is_unused:
                shutil.rmtree(state.directory, ignore_errors=True)
                return
        if time.monotonic() > deadline:
            raise SetupError(
                f"a process of {job_id} still runs, such as a detached actor or a Serve replica",
                "end it, and delete the job again",
            )
        time.sleep(0.1)
