"""Reads a job's results from its nodes, through a system job that serves them."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from itertools import groupby

from rayjob import progress
from rayjob.cluster.dashboard import Dashboard, LogFileNotFoundError
from rayjob.cluster.http import OUTAGE_TIMEOUT_SECONDS
from rayjob.errors import ClusterError, UnreachableError
from rayjob.job.pull.sources import FileOffsets, skip_bytes
from rayjob.job.system_jobs import RunningSystemJob, start_system_job
from rayjob.protocol import channel, codec
from rayjob.protocol.events import SystemJobStarted
from rayjob.protocol.results import (
    CHUNK_BYTES,
    RangeRequest,
    ResultFile,
    ResultListing,
    get_chunk_path,
    get_large_file_path,
    get_listing_path,
)
from rayjob.protocol.spec import SystemJobSpec

_MAX_FILES_PER_CHUNK = 5000
_LISTING_ATTEMPTS = 10
_INITIAL_DELAY_SECONDS = 0.01
_MAX_DELAY_SECONDS = 1


class NodeSource:
    """The results on a node, which a system job serves through the dashboard's log API.

    That API has no range requests, so the node stages each requested range as a chunk file.
    """

    def __init__(self, cluster: Dashboard, system_job: RunningSystemJob, node_id: str) -> None:
        """`node_id` is empty on a cluster that has one node."""
        self._cluster = cluster
        self._system_job = system_job
        self._run_id = system_job.job.run_id or ""
        self._message_recipient = node_id
        self._node_id = node_id or system_job.job.node or ""
        self._request_count = 0
        self.listing = self._read_listing()
        self.files: Sequence[ResultFile] = self.listing.files

    def stream_files(self, offsets: FileOffsets) -> Iterator[bytes]:
        def is_entire_large_file(file_offset: tuple[int, int]) -> bool:
            file_index, offset = file_offset
            return offset == 0 and self.files[file_index].size > CHUNK_BYTES

        for is_large, group in groupby(offsets, is_entire_large_file):
            if is_large:
                for file_index, _ in group:
                    yield from self._stream_large_file(file_index)
            else:
                yield from self._stream_chunks(list(group))

    def request_shutdown(self) -> None:
        self._send_request(RangeRequest())

    def _stream_large_file(self, file_index: int) -> Iterator[bytes]:
        """Read a file through its link, which saves a copy. After a failure, resume in chunks."""
        size = self.files[file_index].size
        link_name = get_large_file_path(self._run_id, file_index)
        offset = 0
        with suppress(UnreachableError, LogFileNotFoundError):
            for data in self._cluster.read_log_file(self._node_id, link_name):
                if offset == size:  # The file has grown since it was listed.
                    break
                listed_data = data[: size - offset]
                yield listed_data
                offset += len(listed_data)
        yield from self._stream_chunks([(file_index, offset)])

    def _stream_chunks(self, offsets: FileOffsets) -> Iterator[bytes]:
        """Request one chunk ahead, so that the node stages it while the previous one downloads."""
        requests = list(create_range_requests(self.files, offsets))
        first_chunk_index = self._request_count
        for position, request in enumerate(requests):
            chunk_index = first_chunk_index + position
            received_chunks = (chunk_index - 1,) if chunk_index else ()
            sent_count = self._request_count - first_chunk_index
            for unsent_request in requests[sent_count : position + 2]:
                self._send_request(replace(unsent_request, received_chunks=received_chunks))
            yield from self._read_file(get_chunk_path(self._run_id, chunk_index), request.length)

    def _send_request(self, request: RangeRequest) -> None:
        name = channel.get_message_name(self._run_id, self._message_recipient, self._request_count)
        self._cluster.send_message(name, codec.dumps(request))
        self._request_count += 1

    def _read_listing(self) -> ResultListing:
        for _ in range(_LISTING_ATTEMPTS):
            with suppress(ValueError):  # The response was truncated.
                data = b"".join(self._read_file(get_listing_path(self._run_id)))
                return codec.loads(ResultListing, data)
        raise ClusterError(
            f"a node's list of files was damaged in each of {_LISTING_ATTEMPTS} downloads",
            "check any proxy in front of the dashboard",
        )

    def _read_file(self, name: str, expected_length: int | None = None) -> Iterator[bytes]:
        """Yield a file of the node's logs. Wait until it exists, and resume after a failure."""
        received_bytes = 0
        last_progress_time = time.monotonic()
        delay = _INITIAL_DELAY_SECONDS
        while True:
            try:
                response = self._cluster.read_log_file(self._node_id, name)
                for data in skip_bytes(response, received_bytes):
                    received_bytes += len(data)
                    yield data
                    last_progress_time = time.monotonic()
                    delay = _INITIAL_DELAY_SECONDS
                if expected_length is None or received_bytes >= expected_length:
                    return
                raise UnreachableError(
                    f"a response ended after {received_bytes} of {expected_length} bytes",
                    "check any proxy in front of the dashboard",
                )
            except LogFileNotFoundError:
                # There is no timeout for this, since the node may be hashing terabytes.
                last_progress_time = time.monotonic()
                self._check_system_job()
            except UnreachableError:
                if time.monotonic() - last_progress_time > OUTAGE_TIMEOUT_SECONDS:
                    raise
            delay = min(delay * 1.2, _MAX_DELAY_SECONDS)
            time.sleep(delay)

    def _check_system_job(self) -> None:
        self._system_job.poll_events()
        self._system_job.raise_failures()
        if self._system_job.is_finished:
            raise ClusterError("the nodes stopped serving the files", "pull again") from None


@contextmanager
def open_node_sources(cluster: Dashboard, spec: SystemJobSpec) -> Iterator[list[NodeSource]]:
    """Start a system job that serves a job's results, and yield a source for each node."""
    cluster.require_log_files("fetching a job's files")
    with ExitStack() as stack:
        with progress.report_step("asking the nodes for the job's files"):
            system_job = stack.enter_context(start_system_job(cluster, spec))
            node_ids = system_job.wait_for_event(SystemJobStarted).node_ids
            sources = [NodeSource(cluster, system_job, node_id) for node_id in node_ids]
        yield sources
        with suppress(ClusterError):
            for source in sources:
                source.request_shutdown()
            system_job.is_ending = True


def create_range_requests(
    files: Sequence[ResultFile], offsets: FileOffsets
) -> Iterator[RangeRequest]:
    """Cover each file from its offset to its end. Only a request's first file has an offset."""
    file_indexes: list[int] = []
    start = 0
    length = 0
    for file_index, offset in offsets:
        size = files[file_index].size
        while offset < size:
            is_full = length == CHUNK_BYTES or len(file_indexes) == _MAX_FILES_PER_CHUNK
            if file_indexes and (is_full or offset):
                yield RangeRequest(tuple(file_indexes), start, length)
                file_indexes = []
                length = 0
            if not file_indexes:
                start = offset
            file_indexes.append(file_index)
            range_length = min(size - offset, CHUNK_BYTES - length)
            offset += range_length
            length += range_length
    if file_indexes:
        yield RangeRequest(tuple(file_indexes), start, length)
