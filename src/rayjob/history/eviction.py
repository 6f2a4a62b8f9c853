"""Enforces the history's size limit.

The `usage` file has one line for each write, with the number of bytes added, so that a submit need
not measure the directory. It is also the lock: writers share it, and eviction takes it exclusively.
"""

import fcntl
import os
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from io import FileIO

from rayjob.config.value_types import parse_size
from rayjob.errors import ConfigError
from rayjob.history import index, statuses
from rayjob.history.index import IndexEntry
from rayjob.history.objects import (
    LISTING_SUFFIX,
    PARTS_SUFFIX,
    ObjectDatabase,
    estimate_disk_usage,
)
from rayjob.history.record import SubmissionRecord
from rayjob.protocol.filesystem import TEMPORARY_GLOB

_DEFAULT_SIZE_LIMIT = "10GB"
_TARGET_FRACTION = 0.8
"""Eviction shrinks the history to this fraction of the limit, so that it rarely needs to run."""
_MAX_ENTRIES = 5000
_MAX_WRITES_BETWEEN_EVICTIONS = 500
_LOCK_TIMEOUT_SECONDS = 20
_LOCK_POLL_SECONDS = 0.02


def get_size_limit() -> int:
    """Return the history's size limit in bytes."""
    text = os.environ.get("RAYJOB_HISTORY_SIZE") or _DEFAULT_SIZE_LIMIT
    try:
        return parse_size(text)
    except ValueError as error:
        raise ConfigError(f"RAYJOB_HISTORY_SIZE is {text!r}: {error}", "fix or unset it") from None


@contextmanager
def open_for_writing(new_entry: IndexEntry) -> Iterator[ObjectDatabase]:
    """Block eviction while `new_entry` is written, then evict other entries if necessary."""
    history_directory = index.get_history_directory()
    database = ObjectDatabase(history_directory)
    index.create_records_directory()
    database.directory.mkdir(mode=0o700, exist_ok=True)
    with open(history_directory / "usage", "a+b", buffering=0) as usage_file:
        _acquire_shared_lock(usage_file)
        try:
            yield database
        finally:
            with suppress(OSError):
                usage_file.write(b"%d\n" % database.added_bytes)
            # OSError: other writers have the lock, and the last of them will evict.
            # ConfigError: a record has a newer format, so only a later release can evict safely.
            with suppress(OSError, ConfigError):
                _evict_if_due(usage_file, database, new_entry)


def _acquire_shared_lock(usage_file: FileIO) -> None:
    deadline = time.monotonic() + _LOCK_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        with suppress(BlockingIOError):
            fcntl.flock(usage_file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            return
        time.sleep(_LOCK_POLL_SECONDS)
    raise TimeoutError(f"another rayjob process has locked it for {_LOCK_TIMEOUT_SECONDS} s")


def _evict_if_due(usage_file: FileIO, database: ObjectDatabase, new_entry: IndexEntry) -> None:
    usage_file.seek(0)
    sizes = [int(line) for line in usage_file.readall().split() if line.isdigit()]
    if sum(sizes) > get_size_limit() or len(sizes) > _MAX_WRITES_BETWEEN_EVICTIONS:
        fcntl.flock(usage_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        remaining_bytes = _evict_entries(database, new_entry)
        usage_file.truncate(0)
        usage_file.write(b"%d\n" % remaining_bytes)


def _evict_entries(database: ObjectDatabase, new_entry: IndexEntry) -> int:
    """Retain `new_entry` and the newest entries that fit, and return their total size in bytes."""
    object_sizes = database.measure_objects()
    entries = sorted(
        index.list_entries(), key=lambda entry: (entry == new_entry, entry), reverse=True
    )
    evicted_entries, live_objects, live_bytes = _plan_eviction(
        entries[:_MAX_ENTRIES], database, object_sizes
    )
    for entry in evicted_entries:
        os.truncate(entry.path, 0)
    for entry in entries[_MAX_ENTRIES:]:
        entry.path.unlink()
    statuses.remove_statuses({entry.nonce for entry in entries[:_MAX_ENTRIES]})
    for name in sorted(object_sizes.keys() - live_objects, key=_get_removal_order):
        database.remove_object(name)
    # Eviction excludes all writers, so a temporary record is from one that was killed.
    for path in index.get_records_directory().glob(TEMPORARY_GLOB):
        path.unlink()
    return live_bytes


def _plan_eviction(
    entries: Iterable[IndexEntry], database: ObjectDatabase, object_sizes: Mapping[str, int]
) -> tuple[list[IndexEntry], set[str], int]:
    """Return the entries to evict, and the objects and the total size of the remaining entries.

    `entries` are in order of priority. A damaged entry is evicted, and the first intact one never.
    """
    target_bytes = get_size_limit() * _TARGET_FRACTION
    evicted_entries = []
    live_objects: set[str] = set()
    live_bytes = 0
    for entry in entries:
        if not entry.has_record:
            continue
        try:
            data = entry.path.read_bytes()
            record = SubmissionRecord.loads(data)
            required_objects = {record.description_hash}
            for listing_hash in record.listing_hashes:
                if listing_hash + LISTING_SUFFIX not in live_objects:
                    required_objects.update(database.find_reachable(listing_hash, object_sizes))
        except (ValueError, FileNotFoundError):
            evicted_entries.append(entry)
            continue
        new_objects = required_objects - live_objects
        entry_bytes = estimate_disk_usage(len(data))
        entry_bytes += sum(object_sizes.get(name, 0) for name in new_objects)
        if live_objects and live_bytes + entry_bytes > target_bytes:
            evicted_entries.append(entry)
        else:
            live_objects |= new_objects
            live_bytes += entry_bytes
    return evicted_entries, live_objects, live_bytes


def _get_removal_order(object_name: str) -> int:
    """Order an object before those that it refers to, in case eviction is interrupted."""
    if object_name.endswith(LISTING_SUFFIX):
        return 0
    if object_name.endswith(PARTS_SUFFIX):
        return 1
    return 2
