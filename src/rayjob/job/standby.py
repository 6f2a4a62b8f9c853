"""A standby job: one that is submitted ahead, so that the next job skips Ray's start-up."""

import json
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import Any

from rayjob.cluster.dashboard import Dashboard
from rayjob.errors import ClusterError
from rayjob.job.control import stop_job_by_id
from rayjob.job.plan import Plan, Reservation, generate_job_id, generate_nonce
from rayjob.job.start import select_destination, start_heartbeats, start_job, upload_job
from rayjob.job.uploads import Upload, create_launcher_upload, send_upload
from rayjob.protocol import codec
from rayjob.protocol.job_record import NONCE_TAG, TAG_PREFIX
from rayjob.protocol.standby import (
    HEARTBEAT_INTERVAL_SECONDS,
    STANDBY_METADATA,
    get_activation_name,
)

_ACTIVATION_TIMEOUT_SECONDS = 20
_MIN_POLL_SECONDS = 0.02
_NAME_TAGS = (f"{TAG_PREFIX}project", f"{TAG_PREFIX}job")


class StandbyLostError(ClusterError):
    """A standby job has ended, so the job must be submitted with another ID."""


class Standby:
    """A standby job that can become one job like `previous_plan`'s. Call `close` in any case."""

    def __init__(self, cluster: Dashboard, previous_plan: Plan) -> None:
        self._cluster = cluster
        self._previous_plan = previous_plan
        self._nonce = generate_nonce()
        project_name, job_name = map(previous_plan.metadata.get, _NAME_TAGS)
        self._id = generate_job_id(project_name or "", job_name, self._nonce)
        self._is_closed = threading.Event()

    @classmethod
    def submit(cls, cluster: Dashboard, previous_plan: Plan) -> "Standby | None":
        """Return None for a controller, or a driver whose resources Ray would hold while idle."""
        if previous_plan.spec.queue or previous_plan.reservation != Reservation():
            return None
        standby = cls(cluster, previous_plan)
        plan = standby.adopt_plan(previous_plan)
        # With the previous job's uploads, only the changed ones remain to be unpacked. Without
        # `eager`, no other node gets this spec, which can run nothing.
        spec = replace(plan.spec, command=(), environments={}, secrets_upload=None, eager=False)
        start_job(cluster, replace(plan, spec=spec, metadata=STANDBY_METADATA), uploads=[])
        start_heartbeats(cluster, standby._nonce, HEARTBEAT_INTERVAL_SECONDS, standby._is_closed)
        return standby

    def can_run(self, plan: Plan) -> bool:
        """Return whether the job is still waiting, and Ray would have started `plan` like it."""
        is_compatible = _get_fixed_values(plan) == _get_fixed_values(self._previous_plan)
        if self._is_closed.is_set() or not is_compatible:
            return False
        record = self._cluster.find_submission(self._id)
        return record is not None and not record.is_finished

    def adopt_plan(self, plan: Plan) -> Plan:
        """Return `plan` with this job's ID and nonce."""
        return replace(
            plan,
            id=self._id,
            spec=replace(plan.spec, nonce=self._nonce, job_directory_name=self._id),
            metadata={**plan.metadata, TAG_PREFIX + NONCE_TAG: self._nonce},
        )

    def start_job(self, plan: Plan, uploads: Sequence[Upload]) -> int:
        """Run an adopted `plan`, and return the number of bytes uploaded."""
        cluster = self._cluster
        with ThreadPoolExecutor(max_workers=1) as pool:
            # This replaces the standby job's upload of that name, which `upload_job` skips.
            launcher_upload = create_launcher_upload(plan.spec)
            future = pool.submit(send_upload, select_destination(cluster, plan), launcher_upload)
            bytes_sent, request = upload_job(cluster, plan, uploads)
        bytes_sent += future.result()
        try:
            self._send_message({"request": request, "spec": codec.to_plain(plan.spec)})
            self._wait_for_activation()
        finally:
            self._is_closed.set()
        return bytes_sent

    def close(self) -> None:
        """End the job unless it has been used. If this fails, it ends for lack of heartbeats."""
        if not self._is_closed.is_set():
            self._is_closed.set()
            with suppress(ClusterError):
                self._send_message({})

    def _wait_for_activation(self) -> None:
        """Wait until Ray's record describes the user's job, which precedes its command."""
        start_time = time.monotonic()
        while (record := self._cluster.find_submission(self._id)) and record.is_system_job:
            elapsed_seconds = time.monotonic() - start_time
            if record.is_finished:
                break
            if elapsed_seconds > _ACTIVATION_TIMEOUT_SECONDS:
                stop_job_by_id(self._cluster, self._id)
            time.sleep(max(_MIN_POLL_SECONDS, elapsed_seconds / 10))
        if not record or record.is_system_job:
            raise StandbyLostError(f"the standby job {self._id} has ended", "submit the job again")

    def _send_message(self, message: dict[str, Any]) -> None:
        self._cluster.send_message(get_activation_name(self._nonce), json.dumps(message).encode())


def _get_fixed_values(plan: Plan) -> object:
    """Return the values that Ray has used, or that are in the job's ID, before the activation."""
    return (
        plan.reservation,
        plan.extra_runtime_env,
        plan.create_runtime_env()["env_vars"],
        plan.spec.store_url,
        plan.spec.queue,
        [plan.metadata.get(key) for key in _NAME_TAGS],
    )
