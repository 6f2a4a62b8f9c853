"""Prepares a node's results for a pull, with snapshots of the files that the job still rewrites."""

from __future__ import annotations

import errno
import fcntl
import os
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace

from ...protocol.results import select_paths
from ...protocol.spec import OutputPattern
from .job_directory import JobDirectory
from .scan import LocalFile, LocalResults, hash_results, scan_results

_WRITER_TIMEOUT_SECONDS = 2
"""A file that stays open for writing this long, such as a log, is read as far as it is listed."""
_POLL_SECONDS = 0.01


@contextmanager
def prepare_results(
    job_directory: JobDirectory, patterns: Sequence[OutputPattern], snapshot_age: float
) -> Iterator[LocalResults]:
    """Yield the results, with hashes for those that `patterns` select, or for all without any.

    A selected file that was modified within `snapshot_age` seconds is replaced by a snapshot.
    """
    results = scan_results(job_directory)
    files = [local.file for local in results.files]
    paths = select_paths(patterns, files) if patterns else {file.path for file in files}
    cutoff_ns = (time.time() - snapshot_age) * 1e9
    recent_files = [
        local
        for local in results.files
        if snapshot_age and local.file.path in paths and _was_written_since(local, cutoff_ns)
    ]
    with ExitStack() as stack:
        snapshots = {}
        if recent_files:
            with suppress(OSError):  # A full disk must not prevent the pull that would free it.
                directory = tempfile.TemporaryDirectory(dir=job_directory.metadata_directory)
                snapshots = _take_snapshots(recent_files, stack.enter_context(directory))
        local_files = [snapshots.get(local.file.path, local) for local in results.files]
        yield replace(results, files=hash_results(job_directory, local_files, paths))


def _was_written_since(local: LocalFile, cutoff_ns: float) -> bool:
    file = local.file
    _, _, changed_ns = local.signature
    return file.link is None and not file.is_unmodified and changed_ns > cutoff_ns


def _take_snapshots(files: Sequence[LocalFile], directory: str) -> dict[str, LocalFile]:
    """Return a snapshot of each of `files` that its writer closes in time, by path."""
    snapshots: dict[str, LocalFile] = {}
    deadline = None
    while files and (deadline is None or time.monotonic() < deadline):
        pending_files = []
        for local in files:
            snapshot_path = f"{directory}/{len(snapshots)}"
            try:
                snapshots[local.file.path] = _take_snapshot(local, snapshot_path)
            except (BlockingIOError, FileNotFoundError):
                pending_files.append(local)
            except OSError:
                with suppress(OSError):
                    os.unlink(snapshot_path)
        files = pending_files
        deadline = deadline or time.monotonic() + _WRITER_TIMEOUT_SECONDS
        time.sleep(_POLL_SECONDS)
    return snapshots


def _take_snapshot(local: LocalFile, snapshot_path: str) -> LocalFile:
    """Copy a file to `snapshot_path`. Raise BlockingIOError if it is being written."""
    descriptor = os.open(local.absolute_path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    with open(descriptor, "rb") as source:
        _take_read_lease(descriptor)
        before = os.fstat(descriptor)
        # The job's own writes must not fail.
        if 2 * before.st_size > shutil.disk_usage(os.path.dirname(snapshot_path)).free:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        with open(snapshot_path, "wb") as snapshot:
            shutil.copyfileobj(source, snapshot)
        after = os.fstat(descriptor)
    if (before.st_size, before.st_mtime_ns) != (after.st_size, after.st_mtime_ns):
        raise BlockingIOError
    file = replace(local.file, size=after.st_size, modified_ns=after.st_mtime_ns)
    return LocalFile(file, snapshot_path)


def _take_read_lease(descriptor: int) -> None:
    """Make writers wait until `descriptor` is closed. Raise BlockingIOError if there is one now."""
    if sys.platform != "linux":
        return
    try:
        # The kernel announces a waiting writer with a signal, and SIGURG is ignored by default.
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except BlockingIOError:
        raise
    except OSError:  # The file system has no leases, or the file is another user's.
        return
