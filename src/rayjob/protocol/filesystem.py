"""Atomic writes, file hashes and stat signatures, for the client and the nodes."""

from __future__ import annotations

import hashlib
import os
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, Protocol

CHUNK_SIZE = 2**20
PRIVATE_MODE = 0o600
DEFAULT_MODE = 0o666
TEMPORARY_GLOB = ".tmp-*.rayjob"
"""The names of temporary files. The suffix excludes one that is left behind from every bundle."""


class Hash(Protocol):
    """A `hashlib` hash object, whose type has no public name."""

    def update(self, data: bytes, /) -> None: ...
    def digest(self) -> bytes: ...
    def hexdigest(self) -> str: ...


@contextmanager
def open_atomically(path: Path | str, mode: int = PRIVATE_MODE) -> Iterator[BinaryIO]:
    """Open a temporary file that replaces `path` if the block succeeds.

    Readers see the old content or the new, never a part. The umask applies to `mode`.
    """
    temporary_path = _get_temporary_path(path)
    try:
        descriptor = os.open(temporary_path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
        with open(descriptor, "wb", buffering=CHUNK_SIZE) as file:
            yield file
        os.replace(temporary_path, path)
    except BaseException:
        with suppress(OSError):
            os.unlink(temporary_path)
        raise


def write_atomically(path: Path | str, data: bytes, mode: int = PRIVATE_MODE) -> None:
    """Replace the content of `path` with `data` in one step."""
    with open_atomically(path, mode) as file:
        file.write(data)


@contextmanager
def create_directory_atomically(path: Path) -> Iterator[Path]:
    """Yield an empty temporary directory that becomes `path` if the block succeeds.

    The rename raises OSError if `path` is a directory that is not empty.
    """
    temporary_path = Path(_get_temporary_path(path))
    try:
        temporary_path.mkdir()
        yield temporary_path
        temporary_path.rename(path)
    except BaseException:
        shutil.rmtree(temporary_path, ignore_errors=True)
        raise


def read_chunks(file: BinaryIO) -> Iterator[bytes]:
    """Yield the rest of `file` in chunks of at most `CHUNK_SIZE` bytes."""
    return iter(lambda: file.read(CHUNK_SIZE), b"")


def write_chunks(file: BinaryIO, chunks: Iterable[bytes]) -> str:
    """Write `chunks` to `file`, and return their SHA-256."""
    digest = hashlib.sha256()
    for chunk in chunks:
        file.write(chunk)
        digest.update(chunk)
    return digest.hexdigest()


def hash_chunks(chunks: Iterable[bytes], algorithm: str = "sha256") -> Hash:
    """Return a hash object that has been updated with each of `chunks`."""
    digest = hashlib.new(algorithm)
    for chunk in chunks:
        digest.update(chunk)
    return digest


def hash_file(path: Path | str, algorithm: str = "sha256") -> Hash:
    """Return a hash object that has been updated with the content of `path`."""
    with open(path, "rb", buffering=0) as file:
        return hash_chunks(read_chunks(file), algorithm)


def get_stat_signature(status: os.stat_result) -> tuple[int, int, int]:
    """Return values that change with every write: unlike size and mtime, ctime cannot be reset.

    Nodes store these values, so their order must not change.
    """
    return (status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def order_by_time(paths: Iterable[Path]) -> None:
    """Give `paths` increasing modification times in the past, a second apart."""
    now = int(time.time())
    for age, path in enumerate(reversed(list(paths)), start=1):
        os.utime(path, (now - age, now - age))


def _get_temporary_path(path: Path | str) -> str:
    # The name does not include that of `path`, which may already have the maximum length.
    return os.path.join(os.path.dirname(path), TEMPORARY_GLOB.replace("*", os.urandom(8).hex()))
