"""Serves a node's results for a pull that the job's record cannot satisfy.

The dashboard serves only entire files in Ray's log directory, so this system job writes the listing
there, and then each range that the client requests as a file of its own.
"""

from __future__ import annotations

import os
import signal
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import replace
from itertools import count
from pathlib import Path

from ...protocol import channel, codec
from ...protocol.filesystem import open_atomically, write_atomically
from ...protocol.results import (
    CHUNK_BYTES,
    RangeRequest,
    get_chunk_path,
    get_large_file_path,
    get_listing_path,
)
from ...protocol.spec import SystemJobSpec
from ..context import JobContext
from ..ray_internals import KeyValueStore
from .job_directory import JobDirectory
from .record_storage import link_record, list_collected_files
from .scan import LocalFile, LocalResults, read_range
from .snapshot import prepare_results

_FAST_POLLING_SECONDS = 10
"""For this long after a request, the server polls more often for the next."""


def serve_files(system_job: JobContext, spec: SystemJobSpec, node_id: str) -> None:
    """Serve the results of the run in `spec` until the client has finished or the job is ended."""
    parent_pid = os.getppid()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # Delete the snapshots and chunks first.
    with ExitStack() as stack:
        stack.callback(_delete_chunks, system_job)
        # Hash the files while this thread imports Ray and connects.
        with ThreadPoolExecutor(1) as pool:
            future_files = pool.submit(_publish_files, system_job, spec, stack)
            key_value_store = KeyValueStore(system_job.gcs_address)
        files = future_files.result()

        for request_index in count():
            message_name = channel.get_message_name(system_job.run_id, node_id, request_index)
            request = _receive_request(key_value_store, message_name, parent_pid)
            if request is None or not request.file_indexes:
                break
            for chunk_index in request.received_chunks:
                _get_chunk_file(system_job, chunk_index).unlink(missing_ok=True)
            _write_chunk(request, files, _get_chunk_file(system_job, request_index))


def _publish_files(
    system_job: JobContext, spec: SystemJobSpec, stack: ExitStack
) -> Sequence[LocalFile]:
    """Write the listing of results, after a symbolic link to each large one, and return them."""
    (run_id,) = spec.run_ids.values()
    job_directory = JobDirectory.find_by_run_id(system_job, run_id)
    results = LocalResults()
    if job_directory:
        link_record(system_job, run_id, job_directory)
        results = stack.enter_context(
            prepare_results(job_directory, spec.patterns, spec.snapshot_age)
        )
        results = replace(results, files=[*results.files, *list_collected_files(job_directory)])
    for file_index, local in enumerate(results.files):
        if local.file.size > CHUNK_BYTES and local.file.sha256:
            link_name = get_large_file_path(system_job.run_id, file_index)
            system_job.prepare_channel_file(link_name).symlink_to(local.absolute_path)
    listing_path = system_job.prepare_channel_file(get_listing_path(system_job.run_id))
    write_atomically(listing_path, codec.dumps(results.to_listing()))
    return results.files


def _receive_request(
    key_value_store: KeyValueStore, message_name: str, parent_pid: int
) -> RangeRequest | None:
    """Wait for a request. Return None if the end of the system job has ended the parent."""
    start_time = time.monotonic()
    while os.getppid() == parent_pid:
        message = key_value_store.pop_upload(message_name)
        if message is not None:
            return codec.loads(RangeRequest, message)
        time.sleep(0.01 if time.monotonic() - start_time < _FAST_POLLING_SECONDS else 0.2)
    return None


def _delete_chunks(system_job: JobContext) -> None:
    directory = system_job.log_directory / channel.get_channel_directory(system_job.run_id)
    for path in directory.glob("part*"):
        path.unlink(missing_ok=True)


def _get_chunk_file(system_job: JobContext, request_index: int) -> Path:
    return system_job.prepare_channel_file(get_chunk_path(system_job.run_id, request_index))


def _write_chunk(request: RangeRequest, files: Sequence[LocalFile], path: Path) -> None:
    """Write the requested range to `path`.

    A file that has shrunk or been deleted is padded with zeros, and fails the client's hash check.
    """
    file_offset = request.start
    chunk_offset = 0
    with open_atomically(path) as chunk_file:
        for file_index in request.file_indexes:
            local = files[file_index]
            length = min(local.file.size - file_offset, request.length - chunk_offset)
            chunk_file.seek(chunk_offset)
            with suppress(FileNotFoundError):
                chunk_file.writelines(read_range(local.absolute_path, file_offset, length))
            file_offset = 0
            chunk_offset += length
        chunk_file.truncate(request.length)
