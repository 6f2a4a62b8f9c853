"""The node's cache: entries that jobs share, and their eviction.

An entry is a directory `KIND/KEY`, and is complete once it contains a `size` file. Each job lists
the entries that it retains in its state directory. Releases of rayjob share the cache, so its file
names and formats must not change.
"""

from __future__ import annotations

import hashlib
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from .context import JOB_STATES_DIRECTORY, JobContext, JobState
from .errors import log_message
from .locks import EXCLUSIVE_NONBLOCKING, SHARED, acquire_lock, hold_lock
from .ownership import check_owner, create_private_directory, create_work_directory
from .results.job_directory import JobDirectory
from .results.scan import scan_results

ENVIRONMENTS = "environments"
WHEELS = "wheels"
TOOLS = "tools"
CACHED_WORKDIRS = "spares"
_ENTRY_KINDS = (ENVIRONMENTS, WHEELS, TOOLS, CACHED_WORKDIRS)

SIZE_FILE = "size"
UV_CACHE_DIRECTORY = "uv"
UV_CACHE_LOCK = "uv.lock"
"""Has a shared lock while uv runs, and an exclusive lock while uv's cache is cleared."""
_EVICTION_LOCK = "lock"
"""Has a shared lock while a job registers or retains, and an exclusive lock during eviction."""
_TRASH_DIRECTORY = "trash"
_SUBDIRECTORIES = (
    *_ENTRY_KINDS,
    JOB_STATES_DIRECTORY,
    UV_CACHE_DIRECTORY,
    _TRASH_DIRECTORY,
    "home",
    "preload",
    "work",
)

_KEY_LENGTH = 24
_DEFAULT_SIZE_LIMIT_GB = 20
_JOB_EXPIRY_SECONDS = 3600
# A worker touches its job's usage lock, and then starts the Python that locks it. Even if the
# cache is full, a job is not evicted in between.
_JOB_GRACE_SECONDS = 60


def register_job(job: JobContext) -> None:
    """Create the job's state directory, and protect it from eviction until this process exits."""
    create_private_directory(job.cache_directory)
    # The cache directory may have existed with any mode, so each subdirectory is private too.
    for name in _SUBDIRECTORIES:
        create_private_directory(job.cache_directory / name)
    for name in (_EVICTION_LOCK, UV_CACHE_LOCK):
        check_owner(job.cache_directory / name)
    create_work_directory(job.work_directory, job.job_directory)
    with hold_lock(job.cache_directory / _EVICTION_LOCK, SHARED):
        job.state.directory.mkdir(mode=0o700, exist_ok=True)
        acquire_lock(job.state.usage_lock, SHARED)
        os.utime(job.state.usage_lock)


def compute_key(*inputs: object) -> str:
    """Return a cache key for `inputs`. The order of a dict's items does not affect it."""
    normalized = [sorted(value.items()) if isinstance(value, dict) else value for value in inputs]
    return hashlib.sha256(ascii(normalized).encode()).hexdigest()


def get_entry_path(job: JobContext, kind: str, key: str) -> Path:
    return job.cache_directory / kind / key[:_KEY_LENGTH]


def get_or_create_entry(
    job: JobContext, kind: str, key: str, populate: Callable[[Path], object]
) -> Path:
    """Return and retain the entry for `key`. If it is missing, one process calls `populate`."""
    entry = get_entry_path(job, kind, key)
    retain_entry(job, entry)
    if _has_content(entry):
        return entry
    with lock_entry(entry):
        if not _has_content(entry):
            shutil.rmtree(entry, ignore_errors=True)
            with create_entry(job, entry) as new_entry:
                populate(new_entry)
            new_entry.rename(entry)
    return entry


def retain_entry(job: JobContext, entry: Path) -> None:
    """Mark `entry` as recently used, and protect it from eviction until the job is evicted."""
    with (
        hold_lock(job.cache_directory / _EVICTION_LOCK, SHARED),
        job.state.retained_entries_file.open("a") as file,
    ):
        file.write(f"{_get_entry_id(entry)}\n")
    with suppress(FileNotFoundError):
        os.utime(entry)


@contextmanager
def lock_entry(entry: Path) -> Iterator[None]:
    """Hold the lock for creating `entry`, and log a message if that requires waiting."""
    lock_path = entry.with_suffix(".lock")
    with hold_lock(lock_path, EXCLUSIVE_NONBLOCKING) as is_acquired:
        if is_acquired:
            yield
            return
    log_message("waiting for another job that is installing the same packages on this node")
    with hold_lock(lock_path):
        yield


@contextmanager
def create_entry(job: JobContext, entry: Path) -> Iterator[Path]:
    """Yield a new directory `ENTRY-RANDOM`, and mark it as complete if the block succeeds.

    Other incomplete attempts at `entry` are deleted. Unless the caller holds `lock_entry`, that
    includes any that is in progress.
    """
    # The uv of a killed installer may still be writing, so no attempt reuses a directory.
    for earlier_attempt in entry.parent.glob(f"{entry.name}-*"):
        if not is_complete(earlier_attempt):
            shutil.rmtree(earlier_attempt, ignore_errors=True)
    directory = entry.with_name(f"{entry.name}-{os.urandom(3).hex()}")
    retain_entry(job, directory)
    directory.mkdir()
    try:
        yield directory
        (directory / SIZE_FILE).write_text(str(get_directory_size(directory)))
    except BaseException:
        shutil.rmtree(directory, ignore_errors=True)
        raise


def is_complete(entry: Path) -> bool:
    return (entry / SIZE_FILE).exists()


def clear_uv_cache(cache_directory: Path, lock_mode: int = EXCLUSIVE_NONBLOCKING) -> None:
    """Empty uv's cache, unless `lock_mode` is non-blocking and uv is running.

    Installed files are hard links into that cache, so deleting an environment alone frees nothing.
    """
    uv_cache = cache_directory / UV_CACHE_DIRECTORY
    with hold_lock(cache_directory / UV_CACHE_LOCK, lock_mode) as is_acquired:
        if is_acquired and uv_cache.is_dir():
            _move_to_trash(cache_directory, uv_cache)
            create_private_directory(uv_cache)


def evict_entries(job: JobContext) -> None:
    """Evict expired jobs, and least recently used entries until the cache is within its limit."""
    size_limit = float(job.get_setting("RAYJOB_NODE_CACHE_GB") or _DEFAULT_SIZE_LIMIT_GB) * 1e9
    trash_directory = job.cache_directory / _TRASH_DIRECTORY
    with hold_lock(job.cache_directory / _EVICTION_LOCK, EXCLUSIVE_NONBLOCKING) as is_acquired:
        if not is_acquired:
            return
        create_private_directory(trash_directory)
        _EvictionPass(job.cache_directory, size_limit).run()
    # Deletion is slow, and starting jobs wait for the lock.
    for path in trash_directory.iterdir():
        shutil.rmtree(path, ignore_errors=True)


def get_age(path: Path) -> float:
    """Return the seconds since `path` was modified, or infinity if it does not exist."""
    with suppress(OSError):
        return time.time() - path.stat().st_mtime
    return float("inf")


def get_directory_size(directory: Path) -> int:
    """Return the total size in bytes of the files under `directory`."""
    total_size = 0
    for parent, _, names in os.walk(directory):
        for name in names:
            with suppress(OSError):
                total_size += os.lstat(f"{parent}/{name}").st_size
    return total_size


class _EvictionPass:
    """Moves jobs and entries to the trash, oldest first. The caller holds the eviction lock."""

    def __init__(self, cache_directory: Path, size_limit: float) -> None:
        self._cache_directory = cache_directory
        self._size_limit = size_limit
        self._jobs = _list_jobs(cache_directory)
        self._entries = _list_entries(cache_directory)
        self._retained_ids = {job.directory: _read_retained_ids(job) for job in self._jobs}
        self._sizes = {job.directory: _read_size(job.size_file) for job in self._jobs}
        self._sizes |= {entry: _read_size(entry / SIZE_FILE) for entry in self._entries}

    def run(self) -> None:
        self._evict_unretained_entries()
        for job in self._jobs:
            is_full = self._is_over_limit()
            minimum_age = _JOB_GRACE_SECONDS if is_full else _JOB_EXPIRY_SECONDS
            if get_age(job.usage_lock) < minimum_age:
                break
            self._evict_job_if_idle(job)
            if is_full:
                self._evict_unretained_entries()

    def _is_over_limit(self) -> bool:
        return sum(self._sizes.values()) > self._size_limit

    def _evict_unretained_entries(self) -> None:
        """Evict the incomplete entries that no job retains, and complete ones if over the limit."""
        retained_ids = set().union(*self._retained_ids.values())
        for entry in self._entries:
            is_evicted = entry not in self._sizes
            if is_evicted or _get_entry_id(entry) in retained_ids:
                continue
            if not is_complete(entry):
                self._evict(entry)
            elif self._is_over_limit():
                if entry.parent.name == ENVIRONMENTS:
                    clear_uv_cache(self._cache_directory)
                self._evict(entry)

    def _evict_job_if_idle(self, job: JobState) -> None:
        with hold_lock(job.usage_lock, EXCLUSIVE_NONBLOCKING) as is_idle:
            if not is_idle:
                return
            with suppress(OSError):
                job_directory = JobDirectory(job.job_directory_link.readlink())
                results = scan_results(job_directory).files
                job_directory.remove_unmodified_files({local.absolute_path for local in results})
            self._evict(job.directory)
            del self._retained_ids[job.directory]

    def _evict(self, directory: Path) -> None:
        _move_to_trash(self._cache_directory, directory)
        del self._sizes[directory]


def _list_jobs(cache_directory: Path) -> list[JobState]:
    """Return the state of every job, least recently used first."""
    jobs = map(JobState, (cache_directory / JOB_STATES_DIRECTORY).iterdir())
    return sorted(jobs, key=lambda job: get_age(job.usage_lock), reverse=True)


def _list_entries(cache_directory: Path) -> list[Path]:
    """Return every shared entry, least recently used first."""
    paths = [path for kind in _ENTRY_KINDS for path in (cache_directory / kind).iterdir()]
    # Release 0.1.0 stored its environments here.
    legacy_directory = cache_directory / "deps"
    with suppress(OSError):
        if legacy_directory.lstat().st_uid == os.getuid():
            paths += legacy_directory.iterdir()
    entries = [path for path in paths if path.is_dir() and not path.is_symlink()]
    return sorted(entries, key=get_age, reverse=True)


def _get_entry_id(entry: Path) -> str:
    return f"{entry.parent.name}/{entry.name}"


def _has_content(entry: Path) -> bool:
    """Return whether `entry` has more than its size file. A disk cleaner may delete old files."""
    return entry.is_dir() and len(os.listdir(entry)) > 1


def _move_to_trash(cache_directory: Path, path: Path) -> None:
    trash_directory = cache_directory / _TRASH_DIRECTORY
    create_private_directory(trash_directory)
    path.rename(trash_directory / os.urandom(8).hex())


def _read_retained_ids(job: JobState) -> list[str]:
    with suppress(OSError):
        return job.retained_entries_file.read_text().split()
    return []


def _read_size(size_file: Path) -> int:
    with suppress(OSError, ValueError):
        return int(size_file.read_bytes())
    return 0
