"""Reads the content of a job's results: from the head, a store or a local job directory."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Protocol

from rayjob.cluster.dashboard import Dashboard, LogFileNotFoundError
from rayjob.cluster.http import OUTAGE_TIMEOUT_SECONDS
from rayjob.errors import ClusterError, UnreachableError
from rayjob.protocol.results import CHUNK_BYTES, Location, ResultFile
from rayjob.protocol.run_record import get_record_link

if TYPE_CHECKING:
    from rayjob.node.results.scan import LocalFile

FileOffsets = Sequence[tuple[int, int]]
"""Pairs of a file's index in a source's listing, and the offset from which to read it."""
ContentReader = Callable[[str, int], Iterator[bytes]]
"""Yields the stored content that has a name, from an offset."""

_ZERO_BLOCK_BYTES = 2**20
_MAX_PREFETCHED_FILE_BYTES = 2**20
_MAX_PREFETCHED_FILES = 16
_PREFETCH_THREADS = 8
_RETRY_DELAY_SECONDS = 0.2


class FileServerRequiredError(ClusterError):
    """The record's content is gone, or a large download must resume, which needs a system job."""


class ResultSource(Protocol):
    files: Sequence[ResultFile]

    def stream_files(self, offsets: FileOffsets) -> Iterator[bytes]:
        """Yield the concatenated contents of files, each ending exactly at its listed size."""


class DirectorySource:
    """The results in a job directory of the local cluster."""

    def __init__(self, local_files: Sequence["LocalFile"]) -> None:
        self._local_files = local_files
        self.files: Sequence[ResultFile] = [local.file for local in local_files]

    def stream_files(self, offsets: FileOffsets) -> Iterator[bytes]:
        for file_index, offset in offsets:
            length = self.files[file_index].size - offset
            yield from _fit_to_length(self._read_file(file_index, offset, length), length)

    def _read_file(self, file_index: int, offset: int, length: int) -> Iterator[bytes]:
        from rayjob.node.results.scan import read_range

        with suppress(FileNotFoundError):
            yield from read_range(self._local_files[file_index].absolute_path, offset, length)


@dataclass
class RecordSource:
    """The results in a job's record, whose content `readers` get from each file's location."""

    files: Sequence[ResultFile]
    readers: Mapping[Location, ContentReader]

    def stream_files(self, offsets: FileOffsets) -> Iterator[bytes]:
        prefetched: deque[tuple[Future[bytes], int, int]] = deque()
        with ThreadPoolExecutor(_PREFETCH_THREADS) as pool:

            @lru_cache(maxsize=_MAX_PREFETCHED_FILES)
            def prefetch(location: Location, name: str) -> Future[bytes]:
                return pool.submit(lambda: b"".join(self.readers[location](name, 0)))

            def drain_queue(remaining_count: int) -> Iterator[bytes]:
                while len(prefetched) > remaining_count:
                    future, start, length = prefetched.popleft()
                    yield from _fit_to_length([future.result()[start : start + length]], length)

            for file_index, offset in offsets:
                file = self.files[file_index]
                length = file.size - offset
                if file.size >= _MAX_PREFETCHED_FILE_BYTES and length:
                    # A large file is streamed directly, so all the files before it must come first.
                    yield from drain_queue(0)
                    chunks = self.readers[file.location](file.sha256, offset)
                    yield from _fit_to_length(chunks, length)
                elif length:
                    yield from drain_queue(_MAX_PREFETCHED_FILES)
                    future = prefetch(file.location, file.pack or file.sha256)
                    prefetched.append((future, file.pack_offset + offset, length))
            yield from drain_queue(0)


def create_head_reader(cluster: Dashboard, head_id: str, run_id: str) -> ContentReader:
    """Return a reader of the content that is stored with the record of `run_id` on the head."""

    def read_content(name: str, offset: int) -> Iterator[bytes]:
        path = f"{get_record_link(run_id)}/{name}"
        deadline = time.monotonic() + OUTAGE_TIMEOUT_SECONDS
        # The dashboard has no range requests, so a retry downloads the start again.
        while offset <= CHUNK_BYTES:
            try:
                for data in skip_bytes(cluster.read_log_file(head_id, path), offset):
                    offset += len(data)
                    yield data
                return
            except LogFileNotFoundError:
                break
            except UnreachableError:
                if time.monotonic() > deadline:
                    break
            time.sleep(_RETRY_DELAY_SECONDS)
        raise FileServerRequiredError(f"the head does not serve {path}", "pull again")

    return read_content


def _fit_to_length(chunks: Iterable[bytes], length: int) -> Iterator[bytes]:
    """Truncate `chunks` to `length` bytes, or pad them with zeros, which fail the hash check."""
    for chunk in chunks:
        yield chunk[:length]
        length = max(0, length - len(chunk))
    for offset in range(0, length, _ZERO_BLOCK_BYTES):
        yield bytes(min(_ZERO_BLOCK_BYTES, length - offset))


def skip_bytes(chunks: Iterable[bytes], byte_count: int) -> Iterator[bytes]:
    """Yield what follows the first `byte_count` bytes of `chunks`."""
    for chunk in chunks:
        if len(chunk) > byte_count:
            yield chunk[byte_count:]
        byte_count = max(0, byte_count - len(chunk))
