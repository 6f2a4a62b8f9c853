"""Detects files that were modified after installation, in an environment or in uv's cache.

Jobs share an environment, and its files are hard links into uv's cache. A job that writes to one,
or changes its mode, would therefore affect later jobs, and later environments too.
"""

from __future__ import annotations

import base64
import csv
import marshal
import os
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ...protocol.filesystem import hash_file
from .. import cache

_CHECKSUM_FILE = "seal"
# uv creates .lock in an environment even to list its packages.
_EXCLUDED_ROOT_FILES = (_CHECKSUM_FILE, cache.SIZE_FILE, ".lock")

_NANOSECONDS_PER_SECOND = 10**9
_VERIFIED_MARKER = 271_828_182
"""The nanoseconds in the mtime of a file that has been verified. Any write replaces them."""
_MODE_MASK = 0o777
"""These bits of the seconds in that mtime hold the file's mode, which RECORD does not have."""


def write_checksum(venv: Path) -> None:
    (venv / _CHECKSUM_FILE).write_text(_compute_checksum(venv))


def verify_checksum(venv: Path) -> bool:
    """Return whether `venv` is complete, and unchanged since `write_checksum`."""
    with suppress(OSError):
        if cache.is_complete(venv):
            return (venv / _CHECKSUM_FILE).read_text() == _compute_checksum(venv)
    return False


def verify_installed_files(site_packages: Path, trusted_since: float) -> bool:
    """Return whether the files that uv has linked from its cache have their hashes and modes.

    Files that pass are marked as verified, and need no hashing in later environments. Files with
    an mtime of `trusted_since` or later were just unpacked, and pass without hashing.
    """
    is_intact = True
    for path, recorded_hash in _read_records(site_packages):
        try:
            status = os.stat(path)
        except FileNotFoundError:
            continue
        if not recorded_hash:
            continue
        seconds, nanoseconds = divmod(status.st_mtime_ns, _NANOSECONDS_PER_SECOND)
        if nanoseconds == _VERIFIED_MARKER:
            is_intact &= seconds & _MODE_MASK == status.st_mode & _MODE_MASK
        elif status.st_mtime >= trusted_since or _matches_hash(path, recorded_hash):
            _mark_as_verified(path, status)
        else:
            is_intact = False
    return is_intact


def _compute_checksum(venv: Path) -> str:
    """Return a checksum of each file's name, size, mtime and mode, and each directory's mode.

    Bytecode is excluded, since Python validates it against its source.
    """
    checksum = 0
    pending_directories = [""]
    while pending_directories:
        directory = pending_directories.pop()
        files, subdirectories = _scan_directory(f"{venv}{directory}")
        if not directory:
            files = [file for file in files if file[0] not in _EXCLUDED_ROOT_FILES]
        # From version 3 on, marshal's output depends on reference counts.
        checksum += zlib.crc32(marshal.dumps((directory, sorted(files)), 2))
        pending_directories += (
            f"{directory}/{name}" for name in subdirectories if name != "__pycache__"
        )
    return str(checksum)


def _scan_directory(path: str) -> tuple[list[tuple[str, int, int, int]], list[str]]:
    """Return the name, size, mtime and mode of each file in `path`, and its subdirectories."""
    files = []
    subdirectories = []
    # With a descriptor, each stat call resolves a single name instead of a full path.
    descriptor = os.open(path, os.O_RDONLY)
    try:
        for entry in os.scandir(descriptor):
            if entry.is_dir(follow_symlinks=False):
                subdirectories.append(entry.name)
                if entry.name != "__pycache__":
                    files.append((entry.name, 0, 0, entry.stat().st_mode))
            else:
                status = entry.stat(follow_symlinks=False)
                files.append((entry.name, status.st_size, status.st_mtime_ns, status.st_mode))
    finally:
        os.close(descriptor)
    return files, subdirectories


def _read_records(site_packages: Path) -> Iterator[tuple[str, str]]:
    """Yield the path and the recorded hash of each file that uv has installed."""
    for record in site_packages.glob("*.dist-info/RECORD"):
        is_provided_by_node = record.is_symlink()
        if is_provided_by_node:
            continue
        rows = csv.reader(record.read_text("utf-8").splitlines())
        for relative_path, recorded_hash, *_ in filter(None, rows):
            yield f"{site_packages}/{relative_path}", recorded_hash


def _matches_hash(path: str, recorded_hash: str) -> bool:
    algorithm, _, expected = recorded_hash.partition("=")
    actual = base64.urlsafe_b64encode(hash_file(path, algorithm).digest()).decode()
    return actual.rstrip("=") == expected.rstrip("=")


def _mark_as_verified(path: str, status: os.stat_result) -> None:
    seconds = status.st_mtime_ns // _NANOSECONDS_PER_SECOND
    # The mtime must not move into the future.
    seconds -= (seconds - status.st_mode) & _MODE_MASK
    marked_mtime_ns = seconds * _NANOSECONDS_PER_SECOND + _VERIFIED_MARKER
    os.utime(path, ns=(status.st_atime_ns, marked_mtime_ns))
