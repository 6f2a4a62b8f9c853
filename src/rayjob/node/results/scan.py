"""Finds and hashes the results in a job's private directory.

A result is anything there other than an unmodified copy of one of the bundle's files. Such a copy
is a result too if it is one of the job's `outputs`, or the target of a link that is a result. An
unmodified input is a result only as such a target. What was restored from an earlier run is a
result on the driver's node, and on other nodes once it is modified.
"""

from __future__ import annotations

import json
import os
import stat
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from ...protocol.filesystem import CHUNK_SIZE, hash_chunks, write_atomically
from ...protocol.results import (
    ResultFile,
    ResultListing,
    add_link_targets,
    get_link_target,
    is_in_trees,
    list_parents,
    matches_patterns,
)
from .job_directory import DirectoryRecord, JobDirectory, StoredSignature, get_stored_signature


@dataclass(frozen=True)
class LocalFile:
    """A result, and where its content is stored on this node."""

    file: ResultFile
    absolute_path: str
    signature: StoredSignature = field(default_factory=list)
    """The stat signature that `file` describes. Empty for a copy, whose hash is not cached."""


@dataclass(frozen=True)
class LocalResults:
    files: Sequence[LocalFile] = ()
    directories: Sequence[ResultFile] = ()
    node_name: str = ""
    deleted_paths: tuple[str, ...] = ()
    has_restored_files: bool = False

    def to_listing(self) -> ResultListing:
        return ResultListing(
            files=tuple(local.file for local in self.files),
            directories=tuple(self.directories),
            node=self.node_name,
            deleted_paths=self.deleted_paths,
            has_restored_files=self.has_restored_files,
        )


class _Entry(NamedTuple):
    name: str
    """Relative to the private directory."""
    status: os.stat_result
    error: str = ""
    """Why a directory cannot be listed."""


def scan_results(job_directory: JobDirectory) -> LocalResults:
    """Return the job's results on this node, without their hashes."""
    record = job_directory.read_record()
    if record is None:
        return LocalResults()
    scanner = _Scanner(job_directory.path, record)
    copies = record.list_copies()
    excluded_names = {record.tree_prefix + path for path in record.link_paths}

    modified_entries, unmodified_entries, directory_entries = [], [], []
    for entry in _walk_directory(job_directory.path, excluded_names):
        if stat.S_ISDIR(entry.status.st_mode) and not entry.error:
            directory_entries.append(entry)
        elif copies.get(entry.name) == get_stored_signature(entry.status):
            unmodified_entries.append(entry)
        else:
            modified_entries.append(entry)

    files = scanner.describe_files(modified_entries)
    outputs = job_directory.read_outputs()
    is_driver_node = job_directory.driver_marker.exists()
    restored_paths = set(map(record.get_result_path, record.restored_files))
    if outputs or restored_paths or any(local.file.link for local in files):
        candidates = [*files, *scanner.describe_files(unmodified_entries, is_unmodified=True)]
        input_paths = set(map(record.get_result_path, record.input_files))
        paths = [
            local.file.path
            for local in candidates
            if not local.file.is_unmodified
            or (is_driver_node and local.file.path in restored_paths)
            or (local.file.path not in input_paths and matches_patterns(outputs, local.file.path))
        ]
        restored_paths -= {local.file.path for local in candidates}
        result_paths = add_link_targets(paths, [local.file for local in candidates])
        files = [local for local in candidates if local.file.path in result_paths]

    targets = {get_link_target(local.file) for local in files}
    created_names = _list_created_directories(record) if directory_entries else ()
    directories = [
        scanner.describe_entry(entry)
        for entry in directory_entries
        if entry.name not in created_names
        or is_in_trees(record.get_result_path(entry.name), targets)
    ]
    # Eviction removes the unmodified copies, except on the driver's node.
    deleted_paths = () if record.is_reclaimed and not is_driver_node else sorted(restored_paths)
    return LocalResults(files, directories, record.node_name, tuple(deleted_paths), is_driver_node)


def hash_results(
    job_directory: JobDirectory, files: Iterable[LocalFile], paths: Collection[str]
) -> list[LocalFile]:
    """Return `files`, with a hash or an error for those at `paths`. Deleted ones are omitted."""
    hash_cache = _HashCache(job_directory.metadata_directory / "hashes")
    hashed_files = []
    for local in files:
        file = local.file
        if file.path in paths and file.link is None and not file.error and not file.sha256:
            try:
                file = replace(file, sha256=hash_cache.hash_file(local))
            except FileNotFoundError:
                continue
            except OSError as error:
                file = replace(file, error=error.strerror or str(error))
        hashed_files.append(LocalFile(file, local.absolute_path, local.signature))
    hash_cache.save()
    return hashed_files


def select_smallest(files: Iterable[ResultFile], max_bytes: float) -> set[str]:
    """Return the paths of as many of `files` as fit in `max_bytes`."""
    paths = set()
    for file in sorted(files, key=lambda file: file.size):
        max_bytes -= file.size
        if max_bytes < 0 and file.size:
            break
        paths.add(file.path)
    return paths


def read_range(path: str, start: int, length: int) -> Iterator[bytes]:
    """Yield up to `length` bytes of the file at `path`, from offset `start`."""
    # The job may have replaced the file with a symbolic link since it was listed.
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW)
    with open(descriptor, "rb", buffering=0) as file:
        file.seek(start)
        while length and (chunk := file.read(min(length, CHUNK_SIZE))):
            length -= len(chunk)
            yield chunk


class _Scanner:
    """Describes the entries of the private directory `root` as results."""

    def __init__(self, root: Path, record: DirectoryRecord) -> None:
        self._root = root
        self._real_prefix = f"{os.path.realpath(root)}/"
        self._record = record
        self._excluded_names = {record.tree_prefix + path for path in record.link_paths}

    def describe_files(
        self, entries: Iterable[_Entry], is_unmodified: bool = False
    ) -> list[LocalFile]:
        files = []
        for entry in entries:
            with suppress(FileNotFoundError):
                file = self.describe_entry(entry, is_unmodified)
                signature = get_stored_signature(entry.status)
                files.append(LocalFile(file, f"{self._root}/{entry.name}", signature))
        return files

    def describe_entry(self, entry: _Entry, is_unmodified: bool = False) -> ResultFile:
        mode = entry.status.st_mode
        path = self._record.get_result_path(entry.name)
        return ResultFile(
            path=path,
            size=entry.status.st_size if stat.S_ISREG(mode) else 0,
            sha256="",
            node=self._record.node_name,
            executable=stat.S_ISREG(mode) and bool(mode & stat.S_IXUSR),
            link=self._read_link(entry.name, path) if stat.S_ISLNK(mode) else None,
            mode=mode & 0o777,
            modified_ns=entry.status.st_mtime_ns,
            is_unmodified=is_unmodified,
            error=entry.error,
        )

    def _read_link(self, name: str, result_path: str) -> str:
        """Return the target of a link: relative among the pulled results, or else absolute."""
        link_path = self._real_prefix + name
        target = os.path.join(os.path.dirname(link_path), os.readlink(link_path))
        # Only the parents are resolved, so that a link to a link remains one.
        parent, base_name = os.path.split(target.rstrip("/"))
        target = os.path.normpath(os.path.join(os.path.realpath(parent), base_name))
        target_name = target.removeprefix(self._real_prefix)
        if target_name == target or is_in_trees(target_name, self._excluded_names):
            return target
        # With the slash, the project's and the workspace's own directories get their paths too.
        target_path = self._record.get_result_path(f"{target_name}/")
        return os.path.relpath(f"/{target_path}", os.path.dirname(f"/{result_path}"))


class _HashCache:
    """The hashes of results, each valid for as long as its file's stat signature is unchanged."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._rows: dict[str, tuple[StoredSignature, str]] = {}
        self._is_modified = False
        with suppress(OSError, ValueError):
            self._rows = json.loads(path.read_bytes())

    def hash_file(self, local: LocalFile) -> str:
        """Return the SHA-256 of a file. If it has grown, ignore what exceeds its listed size."""
        cached_signature, sha256 = self._rows.get(local.file.path, (None, ""))
        if cached_signature != local.signature:
            sha256 = hash_chunks(read_range(local.absolute_path, 0, local.file.size)).hexdigest()
            if local.signature:
                self._rows[local.file.path] = (local.signature, sha256)
                self._is_modified = True
        return sha256

    def save(self) -> None:
        if self._is_modified:
            with suppress(OSError):
                write_atomically(self._path, json.dumps(self._rows).encode())


def _walk_directory(root: Path, excluded_names: Collection[str]) -> Iterator[_Entry]:
    """Yield each directory, regular file and link under `root`.

    The job may be running, so any of them can disappear during the walk.
    """
    directories: deque[_Entry | None] = deque([None])
    while directories:
        directory = directories.popleft()
        prefix = f"{directory.name}/" if directory else ""
        try:
            entries = _list_entries(root, prefix, excluded_names)
        except (FileNotFoundError, NotADirectoryError):
            continue
        except OSError as error:
            if directory is None:
                raise
            yield directory._replace(error=error.strerror or str(error))
            continue
        if directory:
            yield directory
        for entry in entries:
            if stat.S_ISDIR(entry.status.st_mode):
                directories.append(entry)
            elif stat.S_ISREG(entry.status.st_mode) or stat.S_ISLNK(entry.status.st_mode):
                yield entry


def _list_entries(root: Path, prefix: str, excluded_names: Collection[str]) -> list[_Entry]:
    entries = []
    for child in sorted(os.scandir(f"{root}/{prefix}"), key=lambda child: child.name):
        name = prefix + child.name
        if name in excluded_names or child.name == "__pycache__":
            continue
        try:
            entries.append(_Entry(name, child.stat(follow_symlinks=False)))
        except (FileNotFoundError, NotADirectoryError):
            continue
    return entries


def _list_created_directories(record: DirectoryRecord) -> set[str]:
    """Return the names of the directories that rayjob created in the private directory."""
    directories = [f"{path}/" for path in record.copied_directories]
    paths = [*record.copied_files, *record.link_paths, *directories, record.project_prefix]
    return list_parents([*(record.tree_prefix + path for path in paths), *record.input_files])
