"""The client's on-disk cache, and its other per-user directories.

An entry is named by the digest of all of its inputs, and is created atomically.
"""

import hashlib
import json
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

import platformdirs

from rayjob.errors import BuildError, RayjobError
from rayjob.protocol import filesystem

_MAX_IDLE_SECONDS = 14 * 24 * 3600
# File systems round timestamps, so a second write within this interval may not change them.
_TIMESTAMP_RESOLUTION_SECONDS = 2

_pruned_directories: set[Path] = set()


def get_user_directory(kind: Literal["cache", "data"]) -> Path:
    find_directory = platformdirs.user_cache_dir if kind == "cache" else platformdirs.user_data_dir
    # A container's arbitrary UID often has neither HOME nor a passwd entry. platformdirs then
    # raises RuntimeError or, in older releases, leaves the `~` in the path.
    with suppress(RuntimeError):
        path = find_directory("rayjob")
        if not path.startswith("~"):
            return Path(path)
    raise RayjobError("this user has no home directory", "set HOME to a writable directory")


def get_root() -> Path:
    root = os.environ.get("RAYJOB_CACHE_DIR") or get_user_directory("cache")
    return Path(root).absolute()


def compute_digest(*parts: object) -> str:
    """Return the SHA-256 of `parts` as canonical JSON."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()


def get_file_signature(status: os.stat_result) -> tuple[int, ...]:
    """Return values that change whenever a file is written or replaced."""
    return (*filesystem.get_stat_signature(status), status.st_ino)


def is_stable(status: os.stat_result) -> bool:
    """Return whether the file is old enough for the next write to change its signature."""
    return time.time() - status.st_ctime > _TIMESTAMP_RESOLUTION_SECONDS


def get_value(kind: str, key: object) -> Any:
    """Return the JSON value cached under `key`, or None."""
    path = _get_entry_path(kind, key)
    touch_entry(path)
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None


def set_value(kind: str, key: object, value: object) -> None:
    """Cache a JSON value under `key`, unless the cache is full or read-only."""
    path = _get_entry_path(kind, key)
    with suppress(OSError):
        _prepare_directory(path.parent)
        filesystem.write_atomically(path, json.dumps(value).encode())


def get_or_create_directory(kind: str, key: object, populate: Callable[[Path], object]) -> Path:
    """Return the directory cached under `key`. If it is missing, one process calls `populate`."""
    path = _get_entry_path(kind, key)
    if not os.path.exists(path):
        from filelock import FileLock

        with _report_write_errors(get_root(), "RAYJOB_CACHE_DIR"):
            _prepare_directory(path.parent)
            with FileLock(f"{path}.lock"):
                if not path.exists():
                    with filesystem.create_directory_atomically(path) as temporary_directory:
                        populate(temporary_directory)
    touch_entry(path)
    return path


def add_file(kind: str, sha256: str, source_path: Path) -> Path:
    """Copy a file into the cache under its name and hash, and return the copy's path."""
    directory = _get_entry_path(kind, (source_path.name, sha256))
    path = directory / source_path.name
    # Concurrent writers have the same bytes, so no lock is needed.
    if not path.exists():
        with _report_write_errors(get_root(), "RAYJOB_CACHE_DIR"):
            _prepare_directory(directory.parent)
            directory.mkdir(exist_ok=True)
            with source_path.open("rb") as source, filesystem.open_atomically(path) as copy:
                shutil.copyfileobj(source, copy)
    touch_entry(directory)
    return path


def find_file(kind: str, sha256: str, name: str) -> Path | None:
    """Return the path of a file that `add_file` has cached, if it has."""
    path = _get_entry_path(kind, (name, sha256)) / name
    touch_entry(path.parent)
    return path if os.path.exists(path) else None


def touch_entry(path: Path) -> None:
    """Mark an entry as used, which postpones its eviction."""
    with suppress(OSError):
        os.utime(path)


@contextmanager
def create_temporary_directory() -> Iterator[Path]:
    """Yield a private directory that is deleted after the block."""
    with (
        _report_write_errors(os.environ.get("TMPDIR", "/tmp"), "TMPDIR"),
        tempfile.TemporaryDirectory(prefix="rayjob-", ignore_cleanup_errors=True) as name,
    ):
        yield Path(name)


@contextmanager
def _report_write_errors(directory: str | Path, variable_name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BuildError(
            f"cannot write in {directory}: {error}",
            f"free disk space there, or set {variable_name} to a writable directory",
        ) from None


def _get_entry_path(kind: str, key: object) -> Path:
    return get_root() / "v4" / kind / compute_digest(key)[:32]


def _prepare_directory(directory: Path) -> None:
    """Create `directory`, and evict its idle entries once per process."""
    directory.mkdir(parents=True, exist_ok=True, mode=0o700)
    if directory in _pruned_directories:
        return
    _pruned_directories.add(directory)
    for entry in os.scandir(directory):
        with suppress(OSError):
            if time.time() - entry.stat().st_mtime <= _MAX_IDLE_SECONDS:
                continue
            if entry.is_dir():
                shutil.rmtree(entry.path)
            else:
                os.unlink(entry.path)
