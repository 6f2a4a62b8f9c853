"""The node's end of `shell --sync`, which applies the client's edits to a job directory.

It changes only a path that still has the signature in the directory's record. It updates that
signature, so a synced file is no more a result than the bundle's other files are.
"""

from __future__ import annotations

import glob
import json
import os
import posixpath
import socket
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import IO, cast

from ...protocol import codec, sync
from ...protocol.events import Notice
from ...protocol.filesystem import open_atomically, write_atomically, write_chunks
from ...protocol.job_record import TAG_PREFIX
from ...protocol.sync import SyncBatch, SyncListing, SyncReply
from ...protocol.uploads import FILES_PREFIX
from .. import ray_internals
from ..context import JobContext
from ..locks import hold_lock
from ..results.job_directory import DirectoryRecord, JobDirectory, get_stored_signature
from ..workdir import read_attributes
from .command import find_started_job


class _SkippedError(Exception):
    """A path is left unchanged, for the reason in the message."""


def start_sync_server(job: JobContext, store: ray_internals.KeyValueStore) -> socket.socket:
    """Serve the directory of `job`, or of the job that it runs in. Return the client's socket."""
    is_exec = job.spec.system_job is not None
    if job.spec.system_job:
        (run_id,) = job.spec.system_job.run_ids.values()
        job = find_started_job(job, run_id)

    def report_change(batch: SyncBatch) -> None:
        own_id = ray_internals.JobConfig.from_environment().submission_id
        if not job.state.has_driver_finished:
            tags = {f"{TAG_PREFIX}dirty": "true"}
            ray_internals.update_job_metadata(store, batch.target_submission_id or own_id, tags)
        if is_exec:
            text = f"`shell --sync` has changed this job's files; {sync.SYNC_LOG_NAME} lists them"
            job.emit_event(Notice(f"{text}, and a rerun will not have those changes"))

    directory = SyncedDirectory(job, logs_changes=is_exec)
    own_socket, client_socket = socket.socketpair()
    threading.Thread(target=directory.serve, args=[own_socket, report_change], daemon=True).start()
    return client_socket


class SyncedDirectory:
    """A job directory. Several sessions may sync it at once."""

    def __init__(self, job: JobContext, logs_changes: bool) -> None:
        self._job = job
        self._logs_changes = logs_changes
        self._root = os.path.realpath(job.job_directory)
        self._directory = JobDirectory(job.private_directory)
        self._synced_path = self._directory.metadata_directory / "synced"
        self._bundled_versions = _list_bundled_versions(job)

    def serve(
        self, connection: socket.socket, on_first_change: Callable[[SyncBatch], None]
    ) -> None:
        """Apply each batch from `connection`, until it ends."""
        has_changed = False
        with suppress(EOFError, ConnectionError), connection, connection.makefile("rwb") as file:
            stream = cast(IO[bytes], file)
            sync.write_block(stream, codec.dumps(self._create_listing()))
            while True:
                stream.flush()
                batch = codec.loads(SyncBatch, sync.read_block(stream))
                reply = self._apply_batch(batch, stream)
                if len(reply.skipped_paths) < len(batch.versions) and not has_changed:
                    has_changed = True
                    on_first_change(batch)
                sync.write_block(stream, codec.dumps(reply))

    def _create_listing(self) -> SyncListing:
        versions = {**self._bundled_versions, **self._read_synced_versions()}
        return SyncListing(
            self._job.spec.project_prefix,
            {path: version for path, version in versions.items() if version},
            {name: reference.digest for name, reference in self._job.spec.environments.items()},
        )

    def _apply_batch(self, batch: SyncBatch, stream: IO[bytes]) -> SyncReply:
        """Apply `batch`, reading its files from `stream`."""
        with hold_lock(self._directory.metadata_directory / "lock"):
            record = self._directory.read_record()
            assert record
            signatures = dict(record.copied_files)
            record = replace(record, copied_files=signatures)
            synced_versions = self._read_synced_versions()
            owned_paths = {*self._bundled_versions, *synced_versions}
            changes: dict[str, str | None] = {}
            skipped_paths = {}
            try:
                for path, version in batch.versions.items():
                    chunks = _iter_file_chunks(stream, version)
                    try:
                        if self._apply_change(record, path, path in owned_paths, version, chunks):
                            changes[path] = version
                            signatures.pop(path, None)
                            if version not in (None, sync.DIRECTORY_VERSION):
                                status = os.lstat(f"{self._root}/{path}")
                                signatures[path] = get_stored_signature(status)
                    except (_SkippedError, OSError) as error:
                        skipped_paths[path] = getattr(error, "strerror", None) or str(error)
                    for _ in chunks:
                        pass
            finally:
                self._record_changes(record, synced_versions, changes)
        return SyncReply(skipped_paths, self._job.state.ray_init_marker.exists())

    def _apply_change(
        self,
        record: DirectoryRecord,
        path: str,
        is_owned: bool,
        version: str | None,
        chunks: Iterable[bytes],
    ) -> bool:
        """Return False if the job has no use for `path`, because one of its `links` hides it."""
        if f"{path}/".startswith(tuple(f"{link}/" for link in record.link_paths)):
            return False
        destination = Path(self._root, path)

        def check_destination() -> None:
            if os.path.realpath(destination.parent) != str(destination.parent):
                raise _SkippedError("its directory is a symbolic link on the node")
            if version == sync.DIRECTORY_VERSION or path.endswith("/"):
                return
            with suppress(FileNotFoundError):
                signature = get_stored_signature(destination.lstat())
                if not is_owned or signature != record.copied_files.get(path):
                    raise _SkippedError("it was changed on the node; delete it there, and save it")

        # Replacing it would let Ray upload what the links point to, such as secret files.
        link_parents = map(posixpath.dirname, record.link_paths)
        if destination.name == ".gitignore" and posixpath.dirname(path) in link_parents:
            raise _SkippedError("the node's copy also lists the job's links")
        check_destination()
        if version is None:
            self._delete_path(destination, path.endswith("/"))
            return True
        destination.parent.mkdir(parents=True, exist_ok=True)
        if version == sync.DIRECTORY_VERSION:
            destination.mkdir(exist_ok=True)
        elif version.startswith(sync.LINK_PREFIX):
            destination.unlink(missing_ok=True)
            destination.symlink_to(version.removeprefix(sync.LINK_PREFIX))
        else:
            mode, expected_sha256 = version.split()
            with open_atomically(destination, int(mode, 8)) as file:
                if write_chunks(file, chunks) != expected_sha256:
                    raise _SkippedError("it changed while it was being sent")
                check_destination()
                file.flush()
                _advance_modification_time(file.fileno(), destination)
        return True

    def _delete_path(self, path: Path, is_directory: bool) -> None:
        """Delete `path`, its bytecode, and the directories that this leaves empty."""
        if not is_directory:
            path.unlink(missing_ok=True)
        bytecode_directory = path.parent / "__pycache__"
        if path.suffix == ".py" and not bytecode_directory.is_symlink():
            for bytecode in bytecode_directory.glob(f"{glob.escape(path.stem)}.*.pyc"):
                bytecode.unlink()
            with suppress(OSError):
                bytecode_directory.rmdir()
        # An empty directory could be imported as a namespace package.
        cwd = Path(os.path.realpath(self._job.cwd))
        with suppress(OSError):
            for directory in [path, *path.parents] if is_directory else path.parents:
                if cwd.is_relative_to(directory):
                    break
                directory.rmdir()

    def _read_synced_versions(self) -> dict[str, str | None]:
        with suppress(FileNotFoundError):
            return dict(json.loads(self._synced_path.read_bytes()))
        return {}

    def _record_changes(
        self,
        record: DirectoryRecord,
        synced_versions: Mapping[str, str | None],
        changes: Mapping[str, str | None],
    ) -> None:
        if not changes:
            return
        directories = [path.rstrip("/") for path in changes if path.endswith("/")]
        directories = [*record.copied_directories, *directories]
        self._directory.write_record(replace(record, copied_directories=directories))
        write_atomically(self._synced_path, json.dumps({**synced_versions, **changes}).encode())
        if self._logs_changes:
            now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
            lines = [f"{now}\t{path}\t{changes[path] or 'deleted'}\n" for path in changes]
            flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW
            log_path = self._job.project_directory / sync.SYNC_LOG_NAME
            with open(os.open(log_path, flags, 0o666), "a", encoding="utf-8") as file:
                file.writelines(lines)


def _list_bundled_versions(job: JobContext) -> dict[str, str]:
    symlinks = read_attributes(job).symlinks
    versions = {path: sync.LINK_PREFIX + target for path, target in symlinks.items()}
    for path, file in job.uploads.files.items():
        if path.startswith(FILES_PREFIX):
            file_version = sync.get_file_version(file.sha256, file.mode)
            version = sync.DIRECTORY_VERSION if path.endswith("/") else file_version
            versions[path.removeprefix(FILES_PREFIX)] = version
    return versions


def _iter_file_chunks(stream: IO[bytes], version: str | None) -> Iterator[bytes]:
    while sync.is_file_version(version) and (chunk := sync.read_block(stream)):
        yield chunk


def _advance_modification_time(descriptor: int, replaced_path: Path) -> None:
    """Make a new module's mtime exceed that of the one it replaces, in whole seconds.

    Python reuses bytecode if the source has the same size and the same mtime in seconds.
    """
    with suppress(FileNotFoundError):
        earliest_time = int(replaced_path.lstat().st_mtime) + 1
        if replaced_path.suffix == ".py" and os.fstat(descriptor).st_mtime < earliest_time:
            os.utime(descriptor, (earliest_time, earliest_time))
