"""Advisory file locks, which coordinate the processes of all jobs on a node."""

from __future__ import annotations

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

SHARED = fcntl.LOCK_SH
EXCLUSIVE = fcntl.LOCK_EX
EXCLUSIVE_NONBLOCKING = fcntl.LOCK_EX | fcntl.LOCK_NB


def acquire_lock(path: Path, mode: int = EXCLUSIVE) -> int | None:
    """Lock `path`, creating it if necessary, and return a descriptor that holds the lock.

    Return None if `mode` is `EXCLUSIVE_NONBLOCKING` and the file is already locked.
    """
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, mode)
    except BlockingIOError:
        os.close(descriptor)
        return None
    return descriptor


@contextmanager
def hold_lock(path: Path, mode: int = EXCLUSIVE) -> Iterator[bool]:
    """Lock `path` for the duration of the block, and yield whether the lock was acquired."""
    descriptor = acquire_lock(path, mode)
    try:
        yield descriptor is not None
    finally:
        if descriptor is not None:
            os.close(descriptor)
