"""Stores a job's record and the content of its results on the head, for the dashboard to serve.

The functions that take a `JobContext` and bytes are task functions; see `RemoteTaskRunner`.
"""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ...protocol import codec
from ...protocol.filesystem import write_atomically
from ...protocol.results import ResultFile, select_paths
from ...protocol.run_record import (
    INDEX_PATH,
    MAX_PACKED_FILE_BYTES,
    RECORD_NAME,
    Attempt,
    RunIndex,
    RunRecord,
    get_record_link,
    load_record,
)
from ..context import JobContext
from ..daemon import set_idle_priority
from .job_directory import JobDirectory, list_run_links
from .scan import LocalFile, hash_results, read_range, scan_results, select_smallest

_FIRST_PASS_BYTES = 10**8
"""The record is sealed once the `outputs` and this much of the smallest results are hashed."""
_SECOND_PASS_BYTES = 10**10
"""Larger results are hashed only when they are pulled, since they may never be."""
_MIN_PACKED_FILE_COUNT = 20
_PACK_BYTES = 2**20


def create_record(job: JobContext, encoded_record: bytes) -> int:
    """Store the job's first record, and return the free bytes on that disk."""
    job_directory = JobDirectory(job.private_directory)
    job_directory.register(job)
    job_directory.collected_directory.mkdir(mode=0o700, exist_ok=True)
    update_record(job, encoded_record)
    link_record(job, job.run_id, job_directory)
    if not (job.log_directory / INDEX_PATH).exists():
        write_index(job)
    return shutil.disk_usage(job_directory.collected_directory).free


def update_record(job: JobContext, encoded_record: bytes) -> None:
    """Replace the job's record, and delete the content that it no longer lists."""
    _write_record(JobDirectory(job.private_directory), codec.loads(RunRecord, encoded_record))


def seal_record(job: JobContext, encoded_record: bytes) -> None:
    """Store the final record, with the head's own results, so that a pull needs no system job."""
    job_directory = JobDirectory(job.private_directory)
    record = codec.loads(RunRecord, encoded_record)
    results = scan_results(job_directory)
    other_files = [file for file in record.files if file.node != results.node_name or file.location]
    own_files = [local.file for local in results.files]

    def add_own_files(paths: Collection[str]) -> list[ResultFile]:
        hashed_files = hash_results(job_directory, results.files, paths)
        return [*other_files, *(_link_content(job_directory, local) for local in hashed_files)]

    paths = select_paths(job.spec.outputs, own_files) | select_smallest(
        own_files, _FIRST_PASS_BYTES
    )
    files = _pack_small_files(job_directory.collected_directory, add_own_files(paths))
    record = replace(record, files=tuple(files), state="sealed")
    _write_record(job_directory, record)

    later_paths = select_smallest(own_files, _SECOND_PASS_BYTES) - paths
    if later_paths:
        set_idle_priority()
        packed_files = {(file.path, file.node, file.location): file for file in files if file.pack}
        files = [
            packed_files.get((file.path, file.node, file.location), file)
            for file in add_own_files(paths | later_paths)
        ]
        _write_record(job_directory, replace(record, files=tuple(files)))


def list_collected_files(job_directory: JobDirectory) -> list[LocalFile]:
    """Return the copies of other nodes' results that are stored on this node."""
    directory = job_directory.collected_directory
    try:
        record = load_record((directory / RECORD_NAME).read_bytes(), "head")
    except FileNotFoundError:
        return []
    return [
        LocalFile(file, f"{directory}/{file.sha256}")
        for file in record.files
        if file.is_collected_copy and file.location == "head"
    ]


def link_record(job: JobContext, run_id: str, job_directory: JobDirectory) -> None:
    """Make the dashboard of the current session serve the record of `run_id`, if it is here."""
    if job_directory.collected_directory.exists():
        link = job.prepare_channel_file(get_record_link(run_id))
        with suppress(FileExistsError):
            link.symlink_to(job_directory.collected_directory)


def write_index(job: JobContext) -> None:
    """Publish the records of all runs on this node, which Ray forgets when it restarts."""
    runs = []
    for run_id, link in {link.name: link for link in list_run_links(job)}.items():
        with suppress(OSError, ValueError):
            job_directory = JobDirectory(link.readlink())
            runs.append(_read_summary(job_directory, run_id))
            link_record(job, run_id, job_directory)
    write_atomically(job.prepare_channel_file(INDEX_PATH), codec.dumps(RunIndex(tuple(runs))))


def _read_summary(job_directory: JobDirectory, run_id: str) -> RunRecord:
    """Return a run's record without its results. rayjob 0.2.0 stored only its directory's name."""
    with suppress(FileNotFoundError):
        data = json.loads((job_directory.collected_directory / RECORD_NAME).read_bytes())
        if data.get("format"):
            return codec.from_plain(RunRecord, {**data, "files": [], "directories": []})
    attempt = Attempt(started=job_directory.metadata_directory.stat().st_mtime)
    return RunRecord(run_id=run_id, job_id=job_directory.job_id, attempts=(attempt,))


def _write_record(job_directory: JobDirectory, record: RunRecord) -> None:
    directory = job_directory.collected_directory
    write_atomically(directory / RECORD_NAME, codec.dumps(record))
    listed_names = {RECORD_NAME}
    for file in record.files:
        if file.location == "head":
            listed_names.update([file.sha256, file.pack])
    for name in set(os.listdir(directory)) - listed_names:
        (directory / name).unlink()


def _link_content(job_directory: JobDirectory, local: LocalFile) -> ResultFile:
    """Give a hashed file of the head its name in the record's directory."""
    if local.file.sha256:
        with suppress(FileExistsError):
            os.symlink(local.absolute_path, job_directory.collected_directory / local.file.sha256)
    has_content = local.file.sha256 or local.file.link is not None
    return replace(local.file, location="head") if has_content else local.file


def _pack_small_files(directory: Path, files: Sequence[ResultFile]) -> list[ResultFile]:
    """Return `files`, after concatenating the small ones: a request for each would be slow."""
    small_files = [
        file for file in files if file.location == "head" and 0 < file.size <= MAX_PACKED_FILE_BYTES
    ]
    if len(small_files) < _MIN_PACKED_FILE_COUNT:
        return list(files)
    paths = select_smallest(small_files, _FIRST_PASS_BYTES)
    packed_files = {}
    pack_index = 0
    offset = 0
    # A full disk leaves the remaining files unpacked.
    with suppress(OSError):
        # A pull reads the files in this order.
        for file in sorted(small_files, key=lambda file: file.path):
            if file.path not in paths:
                continue
            if offset >= _PACK_BYTES:
                pack_index += 1
                offset = 0
            pack_name = f"pack{pack_index}"
            content_path = os.path.realpath(directory / file.sha256)
            content = b"".join(read_range(content_path, 0, file.size))
            with (directory / pack_name).open("ab") as pack:
                pack.write(content)
            packed_files[file] = replace(file, pack=pack_name, pack_offset=offset)
            offset += len(content)
    return [packed_files.get(file, file) for file in files]
