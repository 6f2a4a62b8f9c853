"""The task functions that list a node's results, and copy them to the head or the store.

Their arguments and return values have built-in types; see `RemoteTaskRunner`.
"""

from __future__ import annotations

import time
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any, BinaryIO, Literal

from ...protocol import codec
from ...protocol.filesystem import hash_chunks, write_chunks
from ...protocol.results import select_paths
from ...protocol.run_record import get_record_names, get_store_key
from ..context import JobContext
from .job_directory import JobDirectory
from .scan import LocalFile, LocalResults, hash_results, read_range, scan_results, select_smallest

SourceFile = tuple[str, str, int]
"""A file's absolute path, SHA-256 and size."""
FileRange = tuple[SourceFile, int, int]
"""A file, and the offset and length of a range in it."""

NO_RESULTS_SIGNATURE = "0:0"
CHANGING_SIGNATURE = "changing"
MAX_LISTED_FILES = 100_000
"""Beyond this number, only a node's `outputs` are listed in the record."""

_STABLE_OUTPUT_SECONDS = 3
"""While the job runs, an output is copied only once it has been unmodified for this long."""
_STABLE_RESULT_SECONDS = 10
"""The same for other results. An autoscaler waits longer than this to remove an idle node."""
_BATCH_BYTES = 16 * 2**20
_UPLOAD_THREADS = 8


def get_signature_key_prefix(run_id: str) -> str:
    """Return the prefix that, with a node's ID, is the key of that node's results signature."""
    return f"rayjob/outputs/{run_id}/"


def compute_signature(job: JobContext, is_final: bool) -> str:
    """Return `OUTPUTS:OTHERS`, whose parts change whenever those results on this node do."""
    return _compute_signature(job, scan_results(JobDirectory(job.private_directory)), is_final)


def list_results(
    job: JobContext, is_final: bool, hashes_outputs: bool, max_other_bytes: float
) -> tuple[str, bytes, list[str], bool]:
    """List this node's results, and hash those to copy: stable ones, or all if `is_final`.

    Return their signature, which is empty if an output is unstable; the encoded `ResultListing`;
    the absolute path of each of its files; and whether it has all results.
    """
    job_directory = JobDirectory(job.private_directory)
    results = scan_results(job_directory)
    signature = _compute_signature(job, results, is_final)
    outputs, others = _split_outputs(job, results.files)
    is_complete = len(others) <= MAX_LISTED_FILES
    if not is_complete:
        others = []

    stable_outputs = _select_stable(outputs, 0 if is_final else _STABLE_OUTPUT_SECONDS)
    stable_others = _select_stable(others, 0 if is_final else _STABLE_RESULT_SECONDS)
    paths = {local.file.path for local in stable_outputs} if hashes_outputs else set()
    if max_other_bytes >= 0:
        paths |= select_smallest((local.file for local in stable_others), max_other_bytes)
    files = hash_results(job_directory, [*outputs, *others], paths)

    if len(stable_outputs) < len(outputs):
        signature = ""
    directories = results.directories[:MAX_LISTED_FILES]
    listing = replace(results, files=files, directories=directories).to_listing()
    listing = replace(listing, has_restored_files=listing.has_restored_files and is_complete)
    return signature, codec.dumps(listing), [local.absolute_path for local in files], is_complete


def split_into_batches(files: Sequence[SourceFile]) -> Iterator[list[FileRange]]:
    """Cover `files` with ranges, grouped into batches of at most `_BATCH_BYTES`."""
    batch: list[FileRange] = []
    batch_bytes = 0
    for file in files:
        _, _, size = file
        # An empty file needs one empty range.
        for start in range(0, size or 1, _BATCH_BYTES):
            length = min(size - start, _BATCH_BYTES)
            if batch_bytes + length > _BATCH_BYTES:
                yield batch
                batch = []
                batch_bytes = 0
            batch.append((file, start, length))
            batch_bytes += length
    if batch:
        yield batch


def read_ranges(_: JobContext, ranges: Sequence[FileRange]) -> list[bytes]:
    """Return the content of each range, which is empty if its file no longer exists."""
    contents = []
    for (path, _sha256, _size), start, length in ranges:
        try:
            contents.append(b"".join(read_range(path, start, length)))
        except FileNotFoundError:
            contents.append(b"")
    return contents


def write_ranges(
    job: JobContext, ranges: Sequence[FileRange], contents: Sequence[bytes]
) -> list[str]:
    """Store `contents` on the head. Return the hashes of the files now complete and verified."""
    directory = JobDirectory(job.private_directory).collected_directory
    completed_hashes = []
    for ((_, sha256, size), start, length), content in zip(ranges, contents):
        partial_path = directory / f"{sha256}.part"
        try:
            with partial_path.open("ab" if start else "wb") as file:
                file.write(content)
        except OSError:
            partial_path.unlink(missing_ok=True)
            raise
        if start + length < size:
            continue
        if hash_chunks(read_range(str(partial_path), 0, size)).hexdigest() == sha256:
            partial_path.rename(directory / sha256)
            completed_hashes.append(sha256)
        else:
            partial_path.unlink()
    return completed_hashes


def upload_files(job: JobContext, job_id: str, files: Sequence[SourceFile]) -> list[str]:
    """Upload `files` to the store, and return the hashes of those that were unchanged."""
    writer = StoreClient(job.spec.store_url or "", job_id)
    with ThreadPoolExecutor(_UPLOAD_THREADS) as pool:
        outcomes = pool.map(writer.upload_file, files)
        return [sha256 for (_, sha256, _), was_uploaded in zip(files, outcomes) if was_uploaded]


def upload_record(job: JobContext, job_id: str, encoded_record: bytes) -> None:
    writer = StoreClient(job.spec.store_url or "", job_id)
    for name in get_record_names(job.run_id):
        with writer.open_object(name, "wb") as stored_object:
            stored_object.write(encoded_record)


class _ChangedFileError(Exception):
    """Aborts an upload, which would replace another run's object of that hash with other bytes."""


class StoreClient:
    """Accesses a job's outputs in a store, with the libraries that Ray itself needs for one."""

    def __init__(self, store_url: str, job_id: str) -> None:
        import smart_open

        self._open_url = smart_open.open
        self._store_url = store_url.rstrip("/")
        self._job_id = job_id
        self._transport_params = {}
        if self._store_url.startswith("s3:"):
            self._transport_params["client"] = _get_s3_client()

    def open_object(self, name: str, mode: Literal["rb", "wb"]) -> BinaryIO:
        url = f"{self._store_url}/{get_store_key(self._job_id, name)}"
        stream: BinaryIO = self._open_url(
            url, mode, compression="disable", transport_params=self._transport_params
        )
        return stream

    def upload_file(self, file: SourceFile) -> bool:
        """Upload `file` under its hash. Return False, and store nothing, if it has changed."""
        path, sha256, size = file
        errors = (FileNotFoundError, _ChangedFileError)
        with suppress(*errors), self.open_object(sha256, "wb") as stream:
            if write_chunks(stream, read_range(path, 0, size)) != sha256:
                raise _ChangedFileError
            return True
        return False


@cache
def _get_s3_client() -> Any:
    import boto3

    return boto3.client("s3")


def _split_outputs(
    job: JobContext, files: Sequence[LocalFile]
) -> tuple[list[LocalFile], list[LocalFile]]:
    """Return those of `files` that are `outputs`, and the others."""
    paths = select_paths(job.spec.outputs, [local.file for local in files])
    outputs = [local for local in files if local.file.path in paths]
    return outputs, [local for local in files if local.file.path not in paths]


def _select_stable(files: Sequence[LocalFile], seconds: float) -> Sequence[LocalFile]:
    """Return the `files` that have not changed for `seconds`, by ctime, which a job cannot set."""
    cutoff_ns = (time.time() - seconds) * 1e9
    return [local for local in files if not seconds or local.signature[2] <= cutoff_ns]


def _compute_signature(job: JobContext, results: LocalResults, is_final: bool) -> str:
    outputs, others = _split_outputs(job, results.files)
    stable_others = _select_stable(others, 0 if is_final else _STABLE_RESULT_SECONDS)
    others_signature = _hash_signatures(stable_others)
    if not results.files and results.directories:
        others_signature = f"{len(results.directories)} directories"
    if results.deleted_paths:
        others_signature += f" {len(results.deleted_paths)} deleted"
    if len(stable_others) < len(others):
        # It omits the unstable files, so that a growing log causes no task at each poll.
        others_signature += f" {CHANGING_SIGNATURE}"
    return f"{_hash_signatures(outputs)}:{others_signature}"


def _hash_signatures(files: Sequence[LocalFile]) -> str:
    rows = [(local.file.path, local.signature) for local in files]
    return str(zlib.crc32(ascii(rows).encode())) if rows else "0"
