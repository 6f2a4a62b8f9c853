"""Submits and stops the Ray jobs that are a controller's attempts."""

from __future__ import annotations

import io
import shlex
import signal
import time
import zipfile
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from ...protocol import codec
from ...protocol.controlled_jobs import describe_job, get_job_metadata
from ...protocol.inputs import RunReference
from ...protocol.job_record import (
    EXIT_STATUS_TAG,
    FINAL_TAG,
    JOB_ID_TAG,
    QUEUE_TAG,
    RUN_ID_TAG,
    TAG_PREFIX,
    JobRecord,
)
from ...protocol.queue import QueueSpec, get_attempt_id, get_attempt_nonce, substitute_values
from ...protocol.spec import (
    LAUNCHER_DIRECTORY,
    NODE_COUNT_KEY,
    SPEC_FILE,
    SUBMIT_TIME_KEY,
    Spec,
    get_launcher_upload_name,
)
from .. import ray_internals
from ..context import JobContext
from ..errors import SetupError, log_message
from .jobs_api import JobsApi


class AttemptRunner:
    """Starts and stops the attempts of the jobs of `controller`."""

    def __init__(
        self,
        job: JobContext,
        queue: QueueSpec,
        controller: JobRecord,
        store: ray_internals.KeyValueStore,
    ) -> None:
        self._job = job
        self._queue = queue
        self._controller = controller
        self._store = store
        self._api = JobsApi(store)
        self._stopped_ids: set[str] = set()

    def start_attempt(self, job: JobRecord, index: int, run_ids: Mapping[str, str]) -> None:
        """Start the next attempt of `job`. `run_ids` has each dependency's run ID by its job ID."""
        spec = self._create_spec(job, index, run_ids)
        upload_name = get_launcher_upload_name(spec.nonce)
        self._api.upload_package(upload_name, self._create_upload(spec))
        self._api.submit_job(self._create_request(job, index, spec, upload_name))
        record = ray_internals.find_submission(self._store, spec.submission_id)
        if not record or record.run_id != spec.nonce:
            raise SetupError(f"another job has the ID {spec.submission_id}; delete that job")
        log_message(f"started {spec.submission_id}")

    def stop_attempt(self, attempt: JobRecord) -> None:
        if attempt.submission_id not in self._stopped_ids:
            self._stopped_ids.add(attempt.submission_id)
            self._api.stop_job(attempt.submission_id)
        if attempt.status == "PENDING":
            ray_internals.cancel_pending_job(self._ray, self._store, attempt.submission_id)

    def fail_pending_attempt(self, attempt: JobRecord, message: str) -> None:
        """End an attempt that has not started, so that it is not retried."""
        metadata = {**attempt.metadata, TAG_PREFIX + FINAL_TAG: "true"}
        fields = {"status": "FAILED", "message": message, "metadata": metadata}
        ray_internals.cancel_pending_job(self._ray, self._store, attempt.submission_id, fields)

    def _create_spec(self, job: JobRecord, index: int, run_ids: Mapping[str, str]) -> Spec:
        spec = self._job.spec
        submission_id = get_attempt_id(job.id, len(job.attempts) + 1)
        nonce = get_attempt_nonce(spec.nonce, submission_id)
        values = self._queue.sweep.get_values(index) if self._queue.sweep else {}

        def resolve_run(run: RunReference) -> RunReference:
            return replace(run, run_id=run.run_id or run_ids[run.job_id])

        return replace(
            spec,
            queue=None,
            nonce=nonce,
            submission_id=submission_id,
            job_directory_name=f"{job.id}.{nonce[:6]}",
            command=substitute_values(spec.command, values),
            inputs=tuple(replace(item, source=resolve_run(item.source)) for item in spec.inputs),
            resumed_runs=self._queue.resumed_runs.get(str(index), spec.resumed_runs),
            earlier_attempts=tuple(
                RunReference(job.id, attempt.run_id, spec.store_url)
                for attempt in job.counted_attempts
                if attempt.run_id
            ),
            start_timeout=0,  # The controller enforces it.
        )

    def _create_request(
        self, job: JobRecord, index: int, spec: Spec, upload_name: str
    ) -> dict[str, Any]:
        controller = self._controller
        displayed_queue = codec.loads(QueueSpec, controller.get_tag(QUEUE_TAG) or "")
        entrypoint, metadata = describe_job(shlex.split(controller.command), displayed_queue, index)
        tags = {JOB_ID_TAG: job.id, RUN_ID_TAG: spec.nonce, "start-timeout": "0"}
        if ray_internals.is_exit_status_ignored():
            tags[EXIT_STATUS_TAG] = "unknown"
        request = self._queue.request
        return {
            **request,
            "submission_id": spec.submission_id,
            "entrypoint": entrypoint,
            "runtime_env": {**request["runtime_env"], "working_dir": f"gcs://{upload_name}"},
            "metadata": {
                **get_job_metadata(controller),
                **metadata,
                **{TAG_PREFIX + name: value for name, value in tags.items()},
                SUBMIT_TIME_KEY: f"{time.time():.3f}",
                NODE_COUNT_KEY: str(self._store.count_live_nodes()),
            },
        }

    def _create_upload(self, spec: Spec) -> bytes:
        """Create a `working_dir` as the client does, with the spec last."""
        buffer = io.BytesIO(self._launcher_archive)
        with zipfile.ZipFile(buffer, "a", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr(SPEC_FILE, codec.dumps(spec))
        return buffer.getvalue()

    @cached_property
    def _launcher_archive(self) -> bytes:
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
            for path in (self._job.ray_working_dir / LAUNCHER_DIRECTORY).iterdir():
                if path.is_file():
                    archive.writestr(f"{LAUNCHER_DIRECTORY}/{path.name}", path.read_bytes())
        return buffer.getvalue()

    @cached_property
    def _ray(self) -> Any:
        handler = signal.getsignal(signal.SIGTERM)
        ray = ray_internals.connect_hidden_driver(self._job.gcs_address)
        signal.signal(signal.SIGTERM, handler)  # `ray.init` installs one that exits.
        return ray
