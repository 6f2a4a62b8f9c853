"""File content that is identified by its hash and read lazily, and reproducible zip members."""

import hashlib
import os
import stat
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from rayjob import cache
from rayjob.errors import BuildError
from rayjob.protocol.filesystem import CHUNK_SIZE, hash_chunks

REGULAR_MODE = 0o644
EXECUTABLE_MODE = 0o755

_MAX_IN_MEMORY_BYTES = 2**20
_ZIP_SYSTEM_UNIX = 3
_RETRY_FIX = "try again; if another program keeps changing it, `exclude` it"


@dataclass(frozen=True, slots=True)
class Blob:
    sha256: str
    size: int
    executable: bool
    content: bytes | str
    """The bytes, or the path of a file that contains them at `offset`."""
    offset: int = 0
    stat_signature: tuple[int, ...] = ()
    """The signature of that file when it was hashed."""

    @classmethod
    def from_bytes(cls, data: bytes, executable: bool = False) -> "Blob":
        return cls(hashlib.sha256(data).hexdigest(), len(data), executable, data)

    @classmethod
    def from_file(cls, path: str | Path, in_memory: bool = False) -> "Blob":
        """Hash the file at `path`. With `in_memory`, retain a small file to avoid a second read."""
        path = str(path)
        try:
            descriptor = os.open(path, os.O_RDONLY)  # `open` would double the system calls.
            try:
                status = os.fstat(descriptor)
                executable = bool(status.st_mode & stat.S_IXUSR)
                if in_memory and status.st_size <= _MAX_IN_MEMORY_BYTES:
                    return cls.from_bytes(_read_all(descriptor, status.st_size), executable)
            finally:
                os.close(descriptor)
        except OSError as error:
            raise create_read_error(path, error) from None
        sha256 = _get_file_hash(path, status)
        signature = cache.get_file_signature(status)
        return cls(sha256, status.st_size, executable, path, stat_signature=signature)

    @property
    def mode(self) -> int:
        return EXECUTABLE_MODE if self.executable else REGULAR_MODE

    def read(self) -> bytes:
        return b"".join(self.iter_chunks())

    def iter_chunks(self, start: int = 0, length: int | None = None) -> Iterator[bytes]:
        """Yield `length` bytes from `start`. Raise BuildError if they no longer match `sha256`."""
        if length is None:
            length = self.size - start
        if isinstance(self.content, bytes):
            yield self.content[start : start + length]
        else:
            yield from _read_range(self.content, self.offset + start, length)
            self._verify_file(self.content)

    def _verify_file(self, path: str) -> None:
        # Uploads are content-addressed: with a stale hash, later jobs would get the wrong content.
        try:
            signature = cache.get_file_signature(os.stat(path))
        except OSError as error:
            raise create_read_error(path, error) from None
        if signature == self.stat_signature:
            return
        # A log that was only appended to still starts with the bytes that were hashed.
        if hash_chunks(_read_range(path, self.offset, self.size)).hexdigest() != self.sha256:
            raise _create_changed_error(path)


def get_member_mode(member: zipfile.ZipInfo) -> int:
    """Return the permissions of `member`, normalized to regular or executable."""
    unix_mode = member.external_attr >> 16
    return EXECUTABLE_MODE if unix_mode & stat.S_IXUSR else REGULAR_MODE


def write_member(
    archive: zipfile.ZipFile,
    name: str,
    chunks: Iterable[bytes],
    size: int,
    mode: int = REGULAR_MODE,
    compress: bool = False,
) -> None:
    """Write a member whose header depends on neither the time nor the platform."""
    info = zipfile.ZipInfo(name)
    info.create_system = _ZIP_SYSTEM_UNIX
    info.external_attr = (stat.S_IFREG | mode) << 16
    info.file_size = size
    if compress:
        info.compress_type = zipfile.ZIP_DEFLATED
        info._compresslevel = 1  # type: ignore[attr-defined]  # Public only from Python 3.13.
    elif size <= _MAX_IN_MEMORY_BYTES:
        data = b"".join(chunks)
        info.CRC = zlib.crc32(data)
        info.compress_size = size
        _write_raw_member(archive, info, data)
        return
    with archive.open(info, "w") as member:
        for chunk in chunks:
            member.write(chunk)


def _write_raw_member(archive: zipfile.ZipFile, info: zipfile.ZipInfo, raw_data: bytes) -> None:
    """Write a member whose CRC and sizes are already in `info`.

    `ZipFile.open` would write the header twice, with a seek in between.
    """
    assert archive.fp
    info.header_offset = archive.start_dir
    archive.start_dir += archive.fp.write(info.FileHeader() + raw_data)
    archive.filelist.append(info)


def create_read_error(path: str | Path, error: OSError) -> BuildError:
    if isinstance(error, FileNotFoundError):
        return BuildError(f"{path} was deleted while it was being bundled", _RETRY_FIX)
    return BuildError(f"cannot read {path}: {error.strerror}", "make it readable, or `exclude` it")


def _create_changed_error(path: str) -> BuildError:
    return BuildError(f"{path} changed while it was being bundled", _RETRY_FIX)


def _get_file_hash(path: str, status: os.stat_result) -> str:
    """Return the SHA-256 of the first `status.st_size` bytes of a file that may be growing."""
    # Hashing takes about 0.7 s of CPU time per GB, so the hashes of large files are cached.
    is_cacheable = status.st_size > _MAX_IN_MEMORY_BYTES and cache.is_stable(status)
    cache_key = (path, cache.get_file_signature(status))
    sha256: str | None = cache.get_value("hashes", cache_key) if is_cacheable else None
    if sha256 is None:
        sha256 = hash_chunks(_read_range(path, 0, status.st_size)).hexdigest()
        if is_cacheable:
            cache.set_value("hashes", cache_key, sha256)
    return sha256


def _read_all(descriptor: int, expected_size: int) -> bytes:
    """Read a file to its end, with one system call if it has `expected_size`."""
    data = os.read(descriptor, expected_size + 1)
    while len(data) != expected_size and (chunk := os.read(descriptor, CHUNK_SIZE)):
        data += chunk
    return data


def _read_range(path: str, start: int, length: int) -> Iterator[bytes]:
    remaining = length
    try:
        with open(path, "rb", buffering=0) as file:
            file.seek(start)
            while remaining and (chunk := file.read(min(remaining, CHUNK_SIZE))):
                remaining -= len(chunk)
                yield chunk
    except OSError as error:
        raise create_read_error(path, error) from None
    if remaining:
        raise _create_changed_error(path)
