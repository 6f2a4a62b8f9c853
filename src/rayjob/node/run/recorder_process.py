"""Starts the recorder, and decides whether the job's end waits for it."""

from __future__ import annotations

import os
import select
import time
from contextlib import suppress
from dataclasses import replace

from ...protocol import codec
from ...protocol.events import Failure, JobFinished, Notice, OutputsCollected, find_last_event
from ...protocol.job_record import NONCE_TAG, TAG_PREFIX
from ...protocol.spec import LOCAL_CLUSTER_VARIABLE, SUBMIT_TIME_KEY
from .. import ray_internals
from ..context import JobContext
from ..daemon import run_detached
from ..errors import SetupError
from ..locks import acquire_lock
from ..ray_internals import JobConfig
from ..results.job_directory import JobDirectory

_NODE_JOIN_SECONDS = 10
"""No node is expected to join a single-node cluster and run a task sooner after the submission."""
_PROGRESS_INTERVAL_SECONDS = 30
_COLLECTION_TIMEOUT_SECONDS = 300
"""After this, a job without `outputs` ends, and the recorder goes on."""


class RecorderProcess:
    """The launcher's handle of the detached `Recorder`."""

    def __init__(self, job: JobContext, config: JobConfig) -> None:
        self._job = job
        self._config = config
        self._pipes: tuple[int, int] | None = None
        self._watch_time = 0.0
        self._uploads_outputs = bool(job.spec.outputs and job.spec.store_url)
        if config.is_single_node and ray_internals.is_head_node() and not self._uploads_outputs:
            self._watch_time = float(config.metadata[SUBMIT_TIME_KEY]) + _NODE_JOIN_SECONDS

    def start(self) -> None:
        job = self._job
        job_directory = JobDirectory(job.private_directory)
        job_directory.register(job)
        job_directory.driver_marker.write_text(
            self._config.metadata.get(TAG_PREFIX + NONCE_TAG, "")
        )
        if LOCAL_CLUSTER_VARIABLE in os.environ and not self._uploads_outputs:
            return
        size_limit = job.get_collection_size_limit()
        result_reader, result_writer = os.pipe()
        collected_reader, collected_writer = os.pipe()

        def run_recorder() -> None:
            from .recorder import Recorder

            pipes = (result_reader, collected_writer)
            Recorder(job, self._config, *pipes, self._watch_time, size_limit).run()

        # A job that starts with this one's results waits for the lock.
        lock_descriptor = acquire_lock(job_directory.driver_marker)
        assert lock_descriptor is not None
        descriptors = (result_reader, collected_writer, lock_descriptor)
        run_detached(run_recorder, job.state.log_file, pass_fds=descriptors)
        for descriptor in descriptors:
            os.close(descriptor)
        self._pipes = (result_writer, collected_reader)

    def finish(self, result: JobFinished) -> Failure | None:
        """Report the command's end. Return the failure to collect its `outputs`, if any."""
        job = self._job
        if self._pipes is None and job.spec.manifest_metadata:
            with suppress(SetupError, OSError):  # Only the store will tell why the setup failed.
                self.start()
        if self._pipes is None:
            return None
        result_writer, collected_reader = self._pipes
        with suppress(BrokenPipeError), open(result_writer, "wb") as file:
            file.write(codec.dumps(replace(result, files=())))
        if not self._may_lose_results(result):
            return None
        deadline = time.monotonic() + _COLLECTION_TIMEOUT_SECONDS
        while not select.select([collected_reader], [], [], _PROGRESS_INTERVAL_SECONDS)[0]:
            if not job.spec.outputs and time.monotonic() > deadline:
                job.emit_event(Notice("the job's results are still being copied off its nodes"))
                return None
            job.emit_event(Notice("still copying the job's results off its nodes"))

        event = find_last_event(job.read_events(), OutputsCollected)
        if event is None:
            fix = f"see {job.state.log_file} on {job.node_name}"
            event = OutputsCollected(Failure("the process that copies the results died", fix))
            job.emit_event(event if job.spec.outputs else Notice(str(event.failure)))
        return event.failure if job.spec.outputs else None

    def _may_lose_results(self, result: JobFinished) -> bool:
        """Return whether results could be lost if a node were removed as soon as the job ends.

        Otherwise, the recorder makes the same checks after the job has ended.
        """
        job = self._job
        if time.time() < self._watch_time:
            return False
        # KubeRay may delete the cluster when a manifest's job ends.
        if job.spec.outputs or job.spec.manifest_metadata:
            return True
        has_files_on_worker = bool(result.file_count) and not ray_internals.is_head_node()
        return has_files_on_worker or job.state.ray_init_marker.exists()
