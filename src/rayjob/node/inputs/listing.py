"""Lists another run's results as a pull does: from its nodes' directories and from its record."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ...protocol import codec
from ...protocol.inputs import RunReference
from ...protocol.naming import DownloadItem, has_hashes, select_directories, select_items
from ...protocol.results import ResultFile, ResultListing, select_paths
from ...protocol.run_record import RECORD_NAME, RunRecord, get_record_names, load_record
from ...protocol.spec import OutputPattern
from ..context import JobContext
from ..errors import TransientSetupError, log_message
from ..locks import EXCLUSIVE_NONBLOCKING, hold_lock
from ..ray_internals import JobConfig
from ..remote_tasks import NodeGroup, RayNode
from ..results.job_directory import JobDirectory
from ..results.record_storage import list_collected_files
from ..results.snapshot import prepare_results
from ..results.transfer import StoreClient
from .manifest import StartFile

_POLL_SECONDS = 0.1
_WAIT_MESSAGE_SECONDS = 5


@dataclass(frozen=True)
class RunResults:
    """The selected results of one run."""

    reference: RunReference
    items: Sequence[DownloadItem]
    directories: Sequence[ResultFile]
    contents: Sequence[tuple[str, Sequence[str]]]
    """For each listing but the record's, its node's ID and the absolute path of each file."""
    deleted_paths: frozenset[str]
    has_restored_files: bool
    lost_nodes: Sequence[str]
    """The nodes that have left with results that are not listed."""
    outputs: Sequence[OutputPattern]

    def create_start_file(self, item: DownloadItem, path: str, is_input: bool = False) -> StartFile:
        start_file = StartFile(replace(item.file, path=path), self.reference, is_input=is_input)
        if item.source_index == len(self.contents):
            return start_file
        node_id, absolute_paths = self.contents[item.source_index]
        return replace(start_file, node_id=node_id, absolute_path=absolute_paths[item.file_index])


class RunReader:
    """Reads the results of finished runs, from the driver's node of `job`."""

    def __init__(self, job: JobContext, nodes: NodeGroup) -> None:
        self._job = job
        self._nodes = nodes
        self._is_single_node = JobConfig.from_environment().is_single_node

    def list_results(
        self,
        reference: RunReference,
        patterns: Sequence[OutputPattern],
        is_input: bool = False,
        queries_workers: bool = True,
    ) -> RunResults | None:
        """Return the results that `patterns` select, or None if the run has left nothing.

        Where nodes have different files at one path, the newest gets it; for an input, the
        driver's does, as in a pull. Without `queries_workers`, only the collected copies count.
        """
        record = self._wait_for_record(reference) or _read_stored_record(reference)
        nodes = [self._nodes.head]
        if queries_workers:
            nodes += self._select_workers(record, patterns)
        # A node cannot apply a pattern to a suffixed name, or follow a link of another node.
        for hashed_patterns in (patterns, ()):
            rows = codec.to_plain(hashed_patterns)
            responses = self._nodes.query_nodes(
                nodes, list_run_files, reference.run_id, rows, timeout=None
            )
            if nodes[0].id not in responses:
                raise TransientSetupError(
                    f"the head did not list the results of {reference.job_id}", "try again"
                )
            listings = [codec.loads(ResultListing, data) for data, _ in responses.values()]
            if not record and not any(listing.node for listing in listings):
                return None
            listings.append(convert_record(record or RunRecord(), listings, is_input))
            driver_node = record.last_attempt.node if record and is_input else None
            items = select_items([listing.files for listing in listings], driver_node, patterns)
            if has_hashes(items):
                break

        listed_addresses = {
            node.address for node in nodes if any(_has_name(node, each.node) for each in listings)
        }
        lost_nodes = sorted(set(record.unlisted_nodes if record else ()) - listed_addresses)
        if lost_nodes:
            names = ", ".join(lost_nodes)
            log_message(f"the newest files of {reference.job_id} on {names} were never copied")
        directories = [file for listing in listings for file in listing.directories]
        return RunResults(
            reference,
            items,
            select_directories(directories, items, patterns),
            contents=[(node_id, paths) for node_id, (_, paths) in responses.items()],
            deleted_paths=frozenset(path for each in listings for path in each.deleted_paths),
            has_restored_files=any(listing.has_restored_files for listing in listings),
            lost_nodes=lost_nodes,
            outputs=record.outputs if record else (),
        )

    def _wait_for_record(self, reference: RunReference) -> RunRecord | None:
        """Return the run's record on the head, once it is sealed or its recorder has died."""
        start_time = time.monotonic()
        has_reported = False
        is_recording = True
        while True:
            data = self._nodes.run_task(self._nodes.head.id, read_record, reference.run_id)
            record = load_record(data, "head") if data else None
            if not is_recording or (record and record.state != "open"):
                return record
            is_recording = self._is_recording(reference, record)
            elapsed_seconds = time.monotonic() - start_time
            if 0 < self._job.spec.setup_timeout < elapsed_seconds:
                raise TransientSetupError(
                    f"the results of {reference.job_id} are still being copied after "
                    f"{elapsed_seconds:.0f} s",
                    "try again, or raise `setup-timeout`",
                )
            if elapsed_seconds > _WAIT_MESSAGE_SECONDS and not has_reported:
                has_reported = True
                log_message(f"waiting for the results of {reference.job_id} to be copied")
            time.sleep(_POLL_SECONDS * is_recording)

    def _is_recording(self, reference: RunReference, record: RunRecord | None) -> bool:
        if record and record.last_attempt.node == self._job.node_name:
            return has_recorder(self._job, reference.run_id)
        nodes = self._list_live_nodes(may_be_only_node=not record)
        if record:
            nodes = [node for node in nodes if _has_name(node, record.last_attempt.node)]
        return any(self._nodes.query_nodes(nodes, has_recorder, reference.run_id).values())

    def _select_workers(
        self, record: RunRecord | None, patterns: Sequence[OutputPattern]
    ) -> list[RayNode]:
        """Return the live workers that may have a selected result which was not collected."""
        if not record or record.last_attempt.ended is None:
            nodes = self._list_live_nodes(may_be_only_node=True)
            return [node for node in nodes if not node.is_head]
        paths = select_paths(patterns, record.files)
        files = [file for file in record.files if not patterns or file.path in paths]
        names = {file.node for file in files if not file.location}
        names.update(f"({address})" for address in record.unlisted_nodes)
        if self._nodes.this_node.is_head:
            names.discard(self._job.node_name)
        return [
            node
            for node in (self._list_live_nodes() if names else ())
            if not node.is_head and any(_has_name(node, name) for name in names)
        ]

    def _list_live_nodes(self, may_be_only_node: bool = False) -> list[RayNode]:
        if may_be_only_node and self._is_single_node:
            return [self._nodes.this_node]  # This saves loading Ray.
        return [node for node in self._nodes.list_nodes() if node.is_alive]


# Task functions


def read_record(job: JobContext, run_id: str) -> bytes:
    """Return the encoded record of `run_id` on this node, or nothing."""
    directory = JobDirectory.find_by_run_id(job, run_id)
    try:
        return (directory.collected_directory / RECORD_NAME).read_bytes() if directory else b""
    except FileNotFoundError:
        return b""


def has_recorder(job: JobContext, run_id: str) -> bool:
    """Return whether the recorder of `run_id` is running on this node."""
    directory = JobDirectory.find_by_run_id(job, run_id)
    if not directory or not directory.driver_marker.exists():
        return False
    with hold_lock(directory.driver_marker, EXCLUSIVE_NONBLOCKING) as is_acquired:
        return not is_acquired


def list_run_files(job: JobContext, run_id: str, rows: list[object]) -> tuple[bytes, list[str]]:
    """Return this node's encoded `ResultListing` for `run_id`, and each file's absolute path.

    The files that match the patterns in `rows` have hashes.
    """
    directory = JobDirectory.find_by_run_id(job, run_id)
    if not directory:
        return codec.dumps(ResultListing()), []
    patterns = [codec.from_plain(OutputPattern, row) for row in rows]
    with prepare_results(directory, patterns, snapshot_age=0) as results:
        files = [*results.files, *list_collected_files(directory)]
    listing = replace(results, files=files).to_listing()
    # Where two nodes have equal files, the collected copy is a link to the head's own.
    return codec.dumps(listing), [os.path.realpath(local.absolute_path) for local in files]


def _read_stored_record(reference: RunReference) -> RunRecord | None:
    if not reference.store_url:
        return None
    for name in get_record_names(reference.run_id):
        try:
            store = StoreClient(reference.store_url, reference.job_id)
            with store.open_object(name, "rb") as file:
                record = load_record(file.read(), "store")
        except Exception as error:  # The cloud libraries have no common base exception.
            if re.search("NoSuchKey|not found", str(error)):
                continue
            raise TransientSetupError(
                f"cannot read the record of {reference.job_id} in {reference.store_url}: {error}",
                "check that the nodes can read the store",
            ) from None
        return record if record.run_id == reference.run_id else None
    return None


def convert_record(
    record: RunRecord, listings: Sequence[ResultListing], is_input: bool
) -> ResultListing:
    """Return the record's files in the store, and its others as errors.

    The nodes' own `listings` take precedence, so an error remains only if they lack the file.
    """
    node_names = {listing.node for listing in listings}
    files = []
    for file in record.files:
        if file.location == "store":
            files.append(file)
        elif file.node not in node_names:
            files.append(replace(file, error=f"it was not copied off {file.node}"))
        elif record.state == "sealed":
            files.append(replace(file, error=f"it has been deleted from {file.node}"))
    if not is_input:  # A version that was lost must not hide an older one of another node.
        listed_files = [*files, *(file for listing in listings for file in listing.files)]
        readable_paths = {file.path for file in listed_files if not file.error}
        files = [file for file in files if not file.error or file.path not in readable_paths]
    return ResultListing(
        tuple(files), record.directories, "", record.deleted_paths, record.has_restored_files
    )


def _has_name(node: RayNode, node_name: str) -> bool:
    return node_name.endswith(f"({node.address})")
