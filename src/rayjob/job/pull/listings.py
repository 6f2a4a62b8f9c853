"""Lists a run's results: from its record on the head or in a store, or by asking its nodes."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property

from rayjob import progress
from rayjob.cluster.dashboard import Dashboard
from rayjob.errors import ClusterError
from rayjob.job.logs import JobLogFiles, LogReader
from rayjob.job.pull.sources import ContentReader, RecordSource, ResultSource, create_head_reader
from rayjob.job.records import StoredRun, read_head_record
from rayjob.progress import log
from rayjob.protocol.events import (
    CommandStarted,
    Event,
    JobFinished,
    LauncherStarted,
    OutputsCollected,
    find_last_event,
)
from rayjob.protocol.job_record import JobRecord
from rayjob.protocol.results import Location, ResultFile
from rayjob.protocol.run_record import RunRecord
from rayjob.protocol.spec import OutputPattern, SystemJobSpec

_COLLECTION_TIMEOUT_SECONDS = 600
_COLLECTION_POLL_SECONDS = 0.5
_SEAL_TIMEOUT_SECONDS = 5
"""How long after the job's end to wait for its record, rather than ask its nodes."""
_SEAL_POLL_SECONDS = 0.05
_SNAPSHOT_AGE_SECONDS = 10


@dataclass(frozen=True)
class Listing:
    """The results of a run. A file that no source can read has an `error`."""

    sources: Sequence[ResultSource] = ()
    directories: Sequence[ResultFile] = ()
    driver_node: str | None = None
    lost_nodes: Sequence[str] = ()
    """The nodes that have left with results that are not listed."""


class ClusterListings:
    """The listings of a job that ran on `cluster`."""

    def __init__(
        self, cluster: Dashboard, job: JobRecord, run_id: str, store_url: str | None
    ) -> None:
        """`store_url` is that of the user's settings, for a job whose own is not recorded."""
        self._cluster = cluster
        self._job = job
        self._run_id = run_id
        self._store_url = job.get_tag("store") if job.get_tag("outputs") else None
        # The records of rayjob 0.2.0 have no tags, and KubeRay may have dropped them from Ray's.
        if not job.get_tag("project"):
            self._store_url = store_url
        self._is_running = not job.is_finished
        self._start_time = time.monotonic()

    def read_sealed_listing(self) -> Listing | None:
        """Return the results in the record on the head, or None if they may be incomplete."""
        if not self._job.is_finished or not self._cluster.serves_log_files:
            return None
        record = self._wait_for_seal()
        self._is_running = bool(record and record.state == "in-use")
        if not record or record.state != "sealed" or record.unlisted_nodes:
            return None
        readers: dict[Location, ContentReader] = {
            "head": create_head_reader(self._cluster, self._head_id, self._run_id),
            "store": lambda name, offset: self._stored_run.read_content(name, offset),
        }
        # Without a hash, a file that only its node has is requested from that node.
        files = [file if file.location else replace(file, sha256="") for file in record.files]
        return Listing([RecordSource(files, readers)], record.directories, record.last_attempt.node)

    @contextmanager
    def open_listing(self, patterns: Sequence[OutputPattern], is_retry: bool) -> Iterator[Listing]:
        """Yield the results on the live nodes, and those that the record adds."""
        from rayjob.job.pull.node_source import open_node_sources

        launcher_started = find_last_event(self._events, LauncherStarted)
        if self._store_url and not self._cluster.serves_log_files:
            log.warning(
                "Ray %s serves no files when it requires a token, so only `outputs` are available",
                self._cluster.ray_version,
            )
            yield create_store_listing(self._stored_run, lists_other_files=False)
            return

        elapsed_seconds = time.monotonic() - self._start_time
        snapshot_age = get_snapshot_age(self._is_running, is_retry, elapsed_seconds)
        spec = SystemJobSpec(
            "serve-files",
            {self._job.id: self._run_id},
            patterns=tuple(patterns),
            snapshot_age=snapshot_age,
        )
        with open_node_sources(self._cluster, spec) as node_sources:
            record = self._read_record()
            node_names = {source.listing.node for source in node_sources}
            directories = [file for source in node_sources for file in source.listing.directories]
            yield Listing(
                sources=[*node_sources, self._create_record_source(record, node_names)],
                directories=[*directories, *record.directories],
                driver_node=launcher_started.node if launcher_started else record.last_attempt.node,
                lost_nodes=self._list_lost_nodes(record, node_names),
            )

    @cached_property
    def _head_id(self) -> str:
        return self._cluster.get_head_id()

    @cached_property
    def _stored_run(self) -> StoredRun:
        return StoredRun(self._store_url or "", self._job.id, self._run_id)

    @cached_property
    def _events(self) -> Sequence[Event]:
        return _read_events_after_collection(self._cluster, self._job) if self._job.node else ()

    def _wait_for_seal(self) -> RunRecord | None:
        age_seconds = self._cluster.get_cluster_time() - (self._job.ended or 0)
        deadline = time.monotonic() + min(
            _SEAL_TIMEOUT_SECONDS - age_seconds, _SEAL_TIMEOUT_SECONDS
        )
        while True:
            record = read_head_record(self._cluster, self._head_id, self._run_id)
            if (record and record.state != "open") or time.monotonic() > deadline:
                return record
            time.sleep(_SEAL_POLL_SECONDS)

    def _read_record(self) -> RunRecord:
        """Return the record that lists the `outputs` too, wherever they are stored."""
        record = read_head_record(self._cluster, self._head_id, self._run_id) or RunRecord()
        is_complete = record.last_attempt.ended is not None
        if self._store_url and not is_complete:
            return self._stored_run.record or record
        return record

    def _create_record_source(self, record: RunRecord, node_names: set[str]) -> RecordSource:
        """Return the record's files in the store, and its others as errors.

        The nodes' own listings take precedence, so an error remains only if they lack the file.
        """
        files = []
        for file in record.files:
            is_node_alive = file.node in node_names
            if file.location == "store":
                files.append(file)
            elif not is_node_alive:
                files.append(replace(file, error=f"only {file.node} had it, and has left"))
            elif record.state == "sealed":
                files.append(replace(file, error=f"it has been deleted from {file.node}"))
        if self._store_url:
            return RecordSource(files, {"store": self._stored_run.read_content})
        return RecordSource(files, {})

    def _list_lost_nodes(self, record: RunRecord, node_names: set[str]) -> list[str]:
        nodes = self._cluster.list_live_nodes()
        lost_names = set(record.unlisted_nodes) - {node.address for node in nodes}
        if self._job.is_finished and record.last_attempt.ended is None:
            # The job ended with its driver's node, or with Ray, so its last files were not listed.
            recorded_names = {file.node for file in record.files} | {record.last_attempt.node}
            if record.format:
                lost_names |= recorded_names - node_names - {""}
            is_driver_lost = self._job.node and all(node.id != self._job.node for node in nodes)
            if is_driver_lost and not lost_names:
                lost_names.add("the driver's node")
        return sorted(lost_names)


def select_attempt(cluster: Dashboard, job: JobRecord) -> JobRecord:
    """Return the last attempt of `job` that has got its files. A later one died in its setup."""
    if len(job.attempts) < 2 or job.status == "SUCCEEDED":
        return job
    attempts = (attempt for attempt in reversed(job.attempts) if _has_files(cluster, attempt))
    return next(attempts, job)


def _has_files(cluster: Dashboard, attempt: JobRecord) -> bool:
    if not attempt.run_id or not (attempt.node or attempt.is_restored):
        return False
    if not attempt.is_finished or cluster.is_local or not cluster.serves_log_files:
        return True
    record = read_head_record(cluster, cluster.get_head_id(), attempt.run_id)
    if record and (record.has_restored_files or record.files):
        return True
    if attempt.is_restored:  # The head's own files are listed only when the attempt ends.
        return bool(record and record.last_attempt.ended is None)
    is_recording = not record or record.last_attempt.ended is None
    return is_recording and cluster.is_node_alive(attempt.node or "")


def create_store_listing(stored_run: StoredRun, lists_other_files: bool = True) -> Listing:
    """Return the `outputs` in a store, and the record's other results as errors."""
    record = stored_run.record or RunRecord()
    error = "it is not one of `outputs`, so only the cluster has it"
    files = [
        file if file.location == "store" else replace(file, error=error)
        for file in record.files
        if file.location == "store" or lists_other_files
    ]
    source = RecordSource(files, {"store": stored_run.read_content})
    attempt = record.last_attempt
    lost_nodes = record.unlisted_nodes
    if lists_other_files and record.format and attempt.ended is None:
        lost_nodes = (*lost_nodes, attempt.node)
    return Listing([source], record.directories, attempt.node, lost_nodes)


def get_snapshot_age(is_running: bool, is_retry: bool, elapsed_seconds: float = 0) -> float:
    """Return how recently a file must have changed to be read from a snapshot.

    A retry includes each file that has changed since the pull started, `elapsed_seconds` ago.
    """
    if is_retry:
        return _SNAPSHOT_AGE_SECONDS + elapsed_seconds
    return _SNAPSHOT_AGE_SECONDS if is_running else 0


def _read_events_after_collection(cluster: Dashboard, job: JobRecord) -> Sequence[Event]:
    """Return the job's events, once any final collection of its `outputs` has ended.

    If the launcher was stopped or killed, Ray reports the job as finished before that collection.
    """
    reader = LogReader(JobLogFiles(cluster, job), None)
    reader.read_remaining()
    was_killed = job.is_finished and not find_last_event(reader.events, JobFinished)
    was_interrupted = job.status == "STOPPED" or was_killed
    has_collector = job.get_tag("outputs") and find_last_event(reader.events, CommandStarted)
    if was_interrupted and has_collector and cluster.serves_log_files:
        with progress.report_step("waiting for the job's outputs to be copied"):
            collected = _wait_for_collection(cluster, job, reader)
        if collected is None:
            log.warning("some of the job's `outputs` may be missing: copying has not finished")
        elif collected.failure:
            log.warning("some of the job's `outputs` may be missing: %s", collected.failure.message)
    return reader.events


def _wait_for_collection(
    cluster: Dashboard, job: JobRecord, reader: LogReader
) -> OutputsCollected | None:
    """Return the collector's last event, or None on timeout or if its node has left the cluster."""
    deadline = time.monotonic() + _COLLECTION_TIMEOUT_SECONDS
    while True:
        collected = find_last_event(reader.events, OutputsCollected)
        if collected or time.monotonic() > deadline or not cluster.is_node_alive(job.node or ""):
            return collected
        time.sleep(_COLLECTION_POLL_SECONDS)
        with suppress(ClusterError):
            reader.read_events()
