"""The recorder: a detached process on the driver's node that maintains the job's record.

It outlives a launcher that is stopped or killed. As it has the launcher's only connection to Ray,
it also starts the setup of the other nodes.
"""

from __future__ import annotations

import os
import select
import shlex
import sys
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from ...protocol import channel, codec
from ...protocol.events import (
    SETUP_FAILED_STATUS,
    Failure,
    JobFinished,
    Notice,
    OutputsCollected,
    SetupFailed,
    StopRequested,
    find_last_event,
)
from ...protocol.results import MAX_REPORTED_FILES
from ...protocol.run_record import RECORD_FORMAT, Attempt, RunRecord
from ...protocol.spec import SUBMIT_TIME_KEY
from ..context import JobContext
from ..errors import describe_setup_failure
from ..inputs import manifest
from ..ray_internals import JobConfig, update_job_metadata
from ..remote_tasks import PendingNodes, RayNode, log_error
from ..results import record_storage, transfer
from ..results.collector import ResultCollector, describe_error
from ..results.job_directory import JobDirectory
from ..results.log_upload import LogUploader
from .process_tree import find_worker_tags, has_raylet_exited

_POLL_SECONDS = 2
_EXIT_DELAY_SECONDS = 10
_RESERVED_WORKER_SECONDS = 60
"""A job this short must not wait at its end for a process to start on each node."""
_WORKER_EXIT_TIMEOUT_SECONDS = 3
_WORKER_POLL_SECONDS = 0.05


class Recorder:
    """Maintains the record of one run.

    `result_reader` gets the command's `JobFinished`, and ends when its processes have.
    `collected_writer` is closed once the results are safe. Ray is loaded only from `watch_time`, a
    Unix time before which no other node is expected to run the job's tasks.
    """

    def __init__(
        self,
        job: JobContext,
        config: JobConfig,
        result_reader: int,
        collected_writer: int,
        watch_time: float,
        size_limit: float,
    ) -> None:
        self._job = job
        self._config = config
        self._result_reader = result_reader
        self._collected_writer = collected_writer
        self._watch_time = watch_time
        self._is_eager = job.spec.eager and not config.is_single_node
        self._collector = ResultCollector(job, _create_record(job, config), size_limit)
        self._has_reserved_workers = False
        log_path = job.log_directory / channel.get_log_file(config.submission_id)
        self._log_uploader = LogUploader(job, config.job_id, log_path)

    def run(self) -> None:
        threading.Thread(target=_exit_after_raylet, daemon=True).start()
        if self._job.spec.manifest_metadata:
            self._log_uploader.start()
            _run_logging_errors(self._publish_manifest_metadata)
        self._watch_job()
        nodes = self._collect_final_results()
        os.close(self._collected_writer)
        if len(nodes) > 1:
            prefix = transfer.get_signature_key_prefix(self._job.run_id)
            self._collector.key_value_store.delete_prefix(prefix)
        self._seal_record(nodes)

    def _publish_manifest_metadata(self) -> None:
        """Add the metadata to Ray's record. The launcher forks, so it cannot connect to Ray."""
        store = self._collector.key_value_store
        update_job_metadata(store, self._config.submission_id, self._job.spec.manifest_metadata)

    def _watch_job(self) -> None:
        """Publish the record, and collect results as they appear, until the job has ended."""
        start_time = time.monotonic()
        if manifest.has_start_files(self._job.spec):
            _run_logging_errors(self._collector.publish_record)
            _run_logging_errors(self._publish_start_manifest)
        _run_logging_errors(self._start_other_nodes)
        _run_logging_errors(self._collector.publish_record)
        while not self._wait_for_end(_POLL_SECONDS):
            if time.time() > self._watch_time:
                _run_logging_errors(self._collector.collect_changed_results)
            is_long_job = time.monotonic() - start_time > _RESERVED_WORKER_SECONDS
            if self._has_reserved_workers and is_long_job:
                self._collector.task_runner.release_workers()

    def _wait_for_end(self, timeout: float) -> bool:
        readable, _, _ = select.select([self._result_reader], [], [], timeout)
        return bool(readable)

    def _publish_start_manifest(self) -> None:
        """Wait until the launcher has written the `StartManifest`, and tell the nodes its path."""
        collector = self._collector
        path = JobDirectory(self._job.private_directory).start_manifest_path
        while not path.exists():
            if self._wait_for_end(_WORKER_POLL_SECONDS) and not path.exists():
                return
        inputs = codec.loads(manifest.StartManifest, path.read_bytes()).inputs
        collector.record = replace(collector.record, inputs=inputs)
        location = manifest.ManifestLocation(collector.this_node.id, str(path))
        key = manifest.get_location_key(self._job.run_id)
        collector.key_value_store.put(key, codec.dumps(location))

    def _start_other_nodes(self) -> None:
        if time.time() < self._watch_time:
            return
        collector = self._collector
        nodes = [node for node in collector.list_nodes() if node.is_alive]
        is_eager = self._is_eager and not self._wait_for_end(0)
        other_nodes = self._reserve_workers(nodes, with_uploads=is_eager)
        # The launcher installs the driver's environment on its own node.
        nodes = nodes if len(self._job.spec.environments) > 1 else other_nodes
        if is_eager and nodes:
            threading.Thread(target=self._set_up_nodes, args=[nodes], daemon=True).start()

    def _reserve_workers(
        self, nodes: Sequence[RayNode], with_uploads: bool = False
    ) -> list[RayNode]:
        """Start a process on each of the other live `nodes`, and return those nodes."""
        collector = self._collector
        nodes = [node for node in nodes if node.is_alive and node.id != collector.this_node.id]
        if nodes:
            collector.task_runner.reserve_workers([node.id for node in nodes], with_uploads)
            self._has_reserved_workers = True
        return nodes

    def _set_up_nodes(self, nodes: Sequence[RayNode]) -> None:
        """Install the job's environments on `nodes`, so that no task has to wait for that."""
        from ..install.containers import IMAGE_ENV_VAR

        env = {IMAGE_ENV_VAR: os.environ.get(IMAGE_ENV_VAR, "")}
        runner = self._collector.task_runner
        for result in runner.run_launchers("--set-up-node", nodes, env):
            if self._wait_for_end(0):
                return
            if isinstance(result, PendingNodes):
                self._job.emit_event(Notice(f"still installing on {', '.join(result.addresses)}"))
            elif result.failure:
                failure = describe_setup_failure(result.node, result.failure)
                self._job.emit_event(SetupFailed(failure))

    def _collect_final_results(self) -> list[RayNode]:
        """Complete the record, and emit `OutputsCollected`. Return the nodes that were asked."""
        job = self._job
        collector = self._collector
        with open(self._result_reader, "rb", closefd=False) as file:
            encoded_result = file.read()
        nodes = [collector.this_node]
        try:
            if time.time() > self._watch_time or job.state.ray_init_marker.exists():
                nodes = collector.list_nodes()
                if self._has_reserved_workers:
                    collector.task_runner.release_unready_workers()
                self._reserve_workers(nodes)
            failure = collector.collect_final_results(nodes)
        except Exception as error:
            failure = describe_error(job, error)
            if not self._config.is_single_node:
                collector.record = replace(collector.record, unlisted_nodes=("the workers",))

        self._end_attempt(encoded_result, failure)
        if job.spec.manifest_metadata:
            _run_logging_errors(self._complete_log)
        try:
            collector.publish_record()
        except Exception as error:
            failure = failure or describe_error(job, error)
        job.emit_event(self._create_event(failure if job.spec.outputs else None, len(nodes)))
        return nodes

    def _complete_log(self) -> None:
        log_size = self._log_uploader.upload_new_output(is_final=True)
        self._collector.record = replace(self._collector.record, log_size=log_size)

    def _end_attempt(self, encoded_result: bytes, failure: Failure | None) -> None:
        record = self._collector.record
        is_stopped = find_last_event(self._job.read_events(), StopRequested) is not None
        attempt = replace(record.last_attempt, ended=time.time(), is_stopped=is_stopped)
        if encoded_result:
            result = codec.loads(JobFinished, encoded_result)
            has_failed = failure and self._job.spec.outputs and not result.exit_status
            exit_status = SETUP_FAILED_STATUS if has_failed else result.exit_status
            attempt = replace(attempt, exit_status=exit_status, usage=result.usage)
        self._collector.record = replace(record, attempts=(attempt,))

    def _create_event(self, failure: Failure | None, node_count: int) -> OutputsCollected:
        if node_count == 1:
            return OutputsCollected(failure)
        paths = sorted({file.path for file in self._collector.record.files})
        uncollected_paths = self._collector.list_uncollected_paths()
        return OutputsCollected(
            failure,
            files=tuple(paths[:MAX_REPORTED_FILES]),
            file_count=len(paths),
            uncollected_files=tuple(uncollected_paths[:MAX_REPORTED_FILES]),
            uncollected_count=len(uncollected_paths),
        )

    def _seal_record(self, nodes: Sequence[RayNode]) -> None:
        """Seal the record once Ray has ended the job's workers, which may write until then."""
        collector = self._collector
        live_nodes = [node for node in nodes if node.is_alive]
        deadline = time.monotonic() + _WORKER_EXIT_TIMEOUT_SECONDS
        while any(collector.query_nodes(live_nodes, has_worker_processes).values()):
            if time.monotonic() > deadline:
                encoded_record = codec.dumps(replace(collector.record, state="in-use"))
                collector.run_task(collector.head.id, record_storage.update_record, encoded_record)
                return
            time.sleep(_WORKER_POLL_SECONDS)

        earlier_record = collector.record
        if len(nodes) > 1:
            collector.collect_late_results(live_nodes)
        if collector.record != earlier_record:
            collector.publish_record()
        if self._has_reserved_workers and collector.this_node.is_head:
            collector.task_runner.release_workers()
        encoded_record = codec.dumps(collector.record)
        collector.run_task(collector.head.id, record_storage.seal_record, encoded_record)


def has_worker_processes(job: JobContext) -> bool:
    """Return whether one of the job's workers, or a descendant of one, runs on this node."""
    return bool(find_worker_tags(job.state_name))


def _exit_after_raylet() -> None:
    """End this process soon after Ray has stopped: connecting would retry for many minutes."""
    while not has_raylet_exited():
        time.sleep(_POLL_SECONDS)
    time.sleep(_EXIT_DELAY_SECONDS)
    os._exit(0)


def _run_logging_errors(step: Callable[[], None]) -> None:
    try:
        step()
    except Exception as error:  # The final pass retries, and reports a failure.
        log_error(error)


def _create_record(job: JobContext, config: JobConfig) -> RunRecord:
    started = float(config.metadata.get(SUBMIT_TIME_KEY) or time.time())
    return RunRecord(
        format=RECORD_FORMAT,
        run_id=job.run_id,
        job_id=config.job_id,
        command=shlex.join(sys.argv[2:]),
        metadata=config.submitted_metadata,
        attempts=(Attempt(job.node_name, started),),
        outputs=job.spec.outputs,
    )
