"""Copies a job's results off its nodes, while it runs and when it ends.

`outputs` go to the store if there is one. They otherwise go to the head, as do the other results of
workers, up to a size limit. On each node, the job's monitor publishes a signature of the results in
Ray's key-value store, and the collector sends a task to a node only when that changes: the
autoscaler never removes a node that receives tasks.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from ...protocol import codec
from ...protocol.events import Failure, Notice
from ...protocol.results import Location, ResultFile, ResultListing, select_paths
from ...protocol.run_record import RunRecord
from ..context import JobContext
from ..errors import SetupError
from ..remote_tasks import NodeGroup, RayNode, log_error
from . import record_storage, transfer
from .transfer import NO_RESULTS_SIGNATURE, SourceFile

_MAX_DISK_FRACTION = 0.25
"""The share of the head's free space that one job's other results may take."""
_FINAL_ATTEMPTS = 3
_MAX_ROTATION_SECONDS = 600
"""An output that changes for longer than this is a log, rather than the next checkpoint."""


@dataclass
class _NodeResults:
    """What the collector knows about the results on one node."""

    node: RayNode
    signature: str = NO_RESULTS_SIGNATURE
    """The signature when the results were last copied."""
    files: Sequence[ResultFile] = ()
    directories: Sequence[ResultFile] = ()
    other_bytes: int = 0
    """The size of the copied files that are not `outputs`."""
    is_listed: bool = True
    """Whether `files` has all of the node's results."""
    pending_outputs: Sequence[str] = field(default_factory=list)
    pending_since: Mapping[str, float] = field(default_factory=dict)
    """The monotonic time at which each of `pending_outputs` was first pending."""
    deleted_paths: Sequence[str] = ()
    has_restored_files: bool = False

    @property
    def uncollected_paths(self) -> list[str]:
        """The results that only this node has, unless it is the head."""
        return [file.path for file in self.files if not file.location and not self.node.is_head]

    def set_pending_outputs(self, paths: Sequence[str]) -> bool:
        """Store `paths`, and return whether one of them may be the successor of a deleted file."""
        now = time.monotonic()
        self.pending_outputs = paths
        self.pending_since = {path: self.pending_since.get(path, now) for path in paths}
        return any(now - since < _MAX_ROTATION_SECONDS for since in self.pending_since.values())

    def retain_earlier_copies(self, files: Sequence[ResultFile]) -> list[ResultFile]:
        """Return `files`, with its earlier copy in place of each one that was not copied."""
        earlier_copies = {file.path: file for file in self.files if file.location}
        return [file if file.location else earlier_copies.get(file.path, file) for file in files]


class ResultCollector(NodeGroup):
    """Collects the results of one run, and maintains its record."""

    def __init__(self, job: JobContext, record: RunRecord, size_setting: float) -> None:
        super().__init__(job)
        self.record = record
        self._size_setting = size_setting
        self._outputs_location: Location = "store" if job.spec.store_url else "head"
        self._results: dict[str, _NodeResults] = {}
        """By node ID."""
        self._size_limit: float | None = None
        """For the results that are not `outputs`. None until the record is on the head."""

    def publish_record(self) -> None:
        """Write the record to the head and the store. Only `outputs` depend on either."""
        encoded_record = codec.dumps(self.record)
        self._write_record_to("head", lambda: self._write_head_record(encoded_record))
        if self._job.spec.store_url:
            arguments = (self._job, self.record.job_id, encoded_record)
            self._write_record_to("store", lambda: transfer.upload_record(*arguments))

    def collect_changed_results(self) -> None:
        """Copy the stable results of each node whose signature has changed."""
        changed_ids = {
            node_id
            for node_id, signature in self._read_signatures().items()
            if node_id not in self._results or signature != self._results[node_id].signature
        }
        earlier_record = self.record
        try:
            for node in self.list_nodes() if changed_ids else ():
                if node.id in changed_ids and node.is_alive:
                    self._collect_from_node(self._get_results(node), is_final=False)
        finally:
            if self.record != earlier_record:
                self.publish_record()

    def collect_final_results(self, nodes: Sequence[RayNode]) -> Failure | None:
        """Copy what is left on `nodes`, and return the first failure that concerns `outputs`."""
        live_nodes = [node for node in nodes if node.is_alive]
        signatures = self.query_nodes(live_nodes, transfer.compute_signature, True)
        published_signatures = self._read_signatures() if len(nodes) > 1 else {}
        failures = []
        for node in nodes:
            results = self._get_results(node)
            try:
                if node.id not in signatures:
                    self._check_lost_node(results, published_signatures.get(node.id))
                elif signatures[node.id] != results.signature or results.uncollected_paths:
                    self._collect_all_from_node(results)
            except Exception as error:
                results.is_listed = False
                failures.append(describe_error(self._job, error))
        self._update_record()
        if failures and not self._job.spec.outputs:
            self._job.emit_event(Notice(f"results may be missing: {failures[0].message}"))
        return failures[0] if failures and self._job.spec.outputs else None

    def collect_late_results(self, nodes: Sequence[RayNode]) -> None:
        """Copy what was written after `collect_final_results`. A node may have left since."""
        signatures = self.query_nodes(nodes, transfer.compute_signature, True)
        for node_id, signature in signatures.items():
            results = self._results.get(node_id)
            if results and signature != results.signature:
                results.is_listed = False  # Until the copy has succeeded.
                try:
                    self._collect_from_node(results, is_final=True)
                except Exception as error:
                    log_error(error)
        self._update_record()

    def list_uncollected_paths(self) -> list[str]:
        """Return the results that are only on a worker."""
        nodes = self._results.values()
        return sorted({path for results in nodes for path in results.uncollected_paths})

    def _get_results(self, node: RayNode) -> _NodeResults:
        results = self._results.setdefault(node.id, _NodeResults(node))
        results.node = node
        return results

    def _write_record_to(self, location: Location, write: Callable[[], None]) -> None:
        try:
            write()
        except Exception as error:
            if self._job.spec.outputs and location == self._outputs_location:
                raise
            log_error(error)

    def _write_head_record(self, encoded_record: bytes) -> None:
        if self._size_limit is not None:
            self.run_task(self.head.id, record_storage.update_record, encoded_record)
            return
        free_bytes = self.run_task(self.head.id, record_storage.create_record, encoded_record)
        self._size_limit = min(self._size_setting, free_bytes * _MAX_DISK_FRACTION)

    def _check_lost_node(self, results: _NodeResults, signature: str | None) -> None:
        """Report a node that has left or does not answer, unless it is known to have no results."""
        node = results.node
        if signature is None and not node.is_alive:
            return
        event = "did not answer" if node.is_alive else "left the cluster"
        if signature == results.signature and transfer.CHANGING_SIGNATURE not in signature:
            message = f"{node.address} {event} during the job, after its results were collected"
            self._job.emit_event(Notice(message))
            return
        results.is_listed = False
        outputs_signature = (signature or NO_RESULTS_SIGNATURE).partition(":")[0]
        if node.is_alive or outputs_signature != results.signature.partition(":")[0]:
            raise SetupError(
                f"{node.address} {event} before its newest files were copied",
                "run the job again; `rayjob pull` fetches the files that were copied",
            )
        self._job.emit_event(Notice(f"{node.address} {event} before its newest files were copied"))

    def _collect_all_from_node(self, results: _NodeResults) -> None:
        for _ in range(_FINAL_ATTEMPTS):
            self._collect_from_node(results, is_final=True)
            if not results.pending_outputs:
                if not results.is_listed and not results.node.is_head:
                    message = f"not all results were copied off {results.node.address}; pull them"
                    self._job.emit_event(Notice(f"{message} before that node is removed"))
                return
        path = results.pending_outputs[0]
        errors = [file.error for file in results.files if file.path == path and file.error]
        if errors:
            raise SetupError(f"cannot read {path}: {errors[0]}", "make the job leave it readable")
        raise SetupError(
            f"{path} was still being written",
            "make the job wait for the processes that write its outputs",
        )

    def _collect_from_node(self, results: _NodeResults, is_final: bool) -> None:
        """List the node's results, and copy those that are new."""
        node = results.node
        copies_outputs = not node.is_head or self._outputs_location == "store"
        used_bytes = sum(
            other.other_bytes for other in self._results.values() if other is not results
        )
        max_other_bytes = -1 if node.is_head else max(0, (self._size_limit or 0) - used_bytes)
        signature, encoded_listing, absolute_paths, is_listed = self.run_task(
            node.id, transfer.list_results, is_final, copies_outputs, max_other_bytes
        )
        listing = codec.loads(ResultListing, encoded_listing)
        sources = dict(zip(listing.files, absolute_paths))
        output_paths = select_paths(self._job.spec.outputs, listing.files)
        outputs = [file for file in listing.files if file.path in output_paths]
        others = [file for file in listing.files if file.path not in output_paths]

        is_rotating = False
        if copies_outputs:
            outputs = self._copy_files(node, outputs, sources, self._outputs_location)
            pending_paths = [file.path for file in outputs if not file.location]
            is_rotating = results.set_pending_outputs(pending_paths)
            outputs = results.retain_earlier_copies(outputs)
        if is_rotating:  # A deleted checkpoint is the only copy until its successor has one.
            paths = select_paths(self._job.spec.outputs, results.files)
            paths -= {file.path for file in listing.files}
            outputs += [file for file in results.files if file.location and file.path in paths]
        else:
            results.deleted_paths = listing.deleted_paths
        if not node.is_head:
            try:
                others = self._copy_files(node, others, sources, "head")
            except Exception as error:  # The node may be leaving; if not, the next pass retries.
                log_error(error)
                signature = signature and f"{signature} failed"
                is_listed = False
            is_changing = not signature or transfer.CHANGING_SIGNATURE in signature
            if not is_listed or (is_changing and not is_final):
                others = results.retain_earlier_copies(others)
            if not is_listed and not others:
                earlier_copies = [file for file in results.files if file.location == "head"]
                others = [file for file in earlier_copies if file.path not in output_paths]

        results.files = [*outputs, *others]
        results.directories = listing.directories
        results.has_restored_files = listing.has_restored_files
        results.other_bytes = sum(file.size for file in others if file.location)
        results.is_listed = is_listed
        if not results.pending_outputs:
            results.signature = signature
        self._update_record()

    def _copy_files(
        self,
        node: RayNode,
        files: Sequence[ResultFile],
        absolute_paths: Mapping[ResultFile, str],
        location: Location,
    ) -> list[ResultFile]:
        """Copy the hashed `files` to `location`. Return `files`, with the location of each copy."""
        hashes = {file.sha256 for file in self.record.files if file.location == location} - {""}
        new_files = {
            file.sha256: (absolute_paths[file], file.sha256, file.size)
            for file in files
            if file.sha256 and file.sha256 not in hashes
        }
        if new_files:
            hashes.update(self._transfer_files(node, list(new_files.values()), location))
        return [
            replace(file, location=location, is_collected_copy=True)
            if file.sha256 in hashes or file.link is not None
            else file
            for file in files
        ]

    def _transfer_files(
        self, node: RayNode, files: Sequence[SourceFile], location: Location
    ) -> list[str]:
        """Copy `files` from a node, and return the hashes of those that were unchanged."""
        if location == "store":
            return self.run_task(node.id, transfer.upload_files, self.record.job_id, files)
        runner = self.task_runner
        hashes = []
        for batch in transfer.split_into_batches(files):
            contents = runner.submit_task(node.id, transfer.read_ranges, batch)
            if self.this_node.is_head:
                contents = runner.ray.get(contents)
            # Otherwise, passing the reference makes Ray send the data directly to the head.
            hashes += self.run_task(self.head.id, transfer.write_ranges, batch, contents)
        return hashes

    def _update_record(self) -> None:
        nodes = self._results.values()
        self.record = replace(
            self.record,
            files=tuple(file for results in nodes for file in results.files),
            directories=tuple(file for results in nodes for file in results.directories),
            deleted_paths=tuple(path for results in nodes for path in results.deleted_paths),
            has_restored_files=any(results.has_restored_files for results in nodes),
            unlisted_nodes=tuple(
                results.node.address for results in nodes if not results.is_listed
            ),
        )

    def _read_signatures(self) -> dict[str, str]:
        """Return the latest signature that each node has published, by node ID."""
        prefix = transfer.get_signature_key_prefix(self._job.run_id)
        return {
            key.removeprefix(prefix): (self.key_value_store.get(key) or b"").decode()
            for key in self.key_value_store.list_keys(prefix)
        }


def describe_error(job: JobContext, error: Exception) -> Failure:
    """Return the failure that an error in the collection of `outputs` stands for."""
    if isinstance(error, SetupError):
        return error.failure
    # Ray wraps a task's exception, and has the original in `cause`.
    message = str(getattr(error, "cause", error)).strip()
    destination = job.spec.store_url or "the head's disk"
    return Failure(message, f"check that the nodes can write to {destination}")
