"""Ray's record of a job, whether rayjob or another client submitted it."""

from __future__ import annotations

import json
import re
import shlex
import signal
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from .events import CANCELLED_MESSAGE, SETUP_FAILED_STATUS
from .results import NONCE_PREFIX_LENGTH
from .spec import LAUNCHER_DIRECTORY, SUBMIT_TIME_KEY, get_manifest_suffix

TAG_PREFIX = "rayjob."
"""The prefix of the tags, which are the keys that rayjob adds to a job's metadata."""
SYSTEM_JOB_TAG = "errand"
NONCE_TAG = "run"
COMMAND_TAG = "command"
"""On a run of a manifest, whose entrypoint does not show the command."""
QUEUE_TAG = "queue"
"""On a controller: its `QueueSpec`, without credentials and without what only it needs."""
QUEUE_STATE_TAG = "queue-state"
JOB_ID_TAG = "id"
"""On an attempt: the ID that the user sees."""
RUN_ID_TAG = "run-id"
"""On an attempt, whose `NONCE_TAG` is that of its controller."""
PARAMETERS_TAG = "parameters"
FINAL_TAG = "final"
"""On an attempt whose failure must not be retried."""
EXIT_STATUS_TAG = "exit-status"
"""Where Ray reports every job as SUCCEEDED: `unknown`, until the launcher has exited with 0."""
START_TIMEOUT_MESSAGE = "it got no resources within its `start-timeout`"
ENTRYPOINT = f"exec bash {LAUNCHER_DIRECTORY}/stub.sh --"
STOPPED_EXIT_CODE = 143
_RAY_START_TIMEOUT_MESSAGE = "Job supervisor actor failed to start within"
_LAUNCHER_UPLOAD_PATTERN = re.compile(r".*/rayjob_job_([0-9a-f]+)\.zip")
_SYSTEM_JOB_ID_PATTERN = re.compile(r"rayjob-[a-z-]+-[0-9a-f]{16}")


@dataclass(frozen=True)
class JobRecord:
    """Ray's job details without the runtime_env, where other clients often put secrets."""

    id: str
    """The job ID, which is Ray's submission ID unless a controller has started the job."""
    status: str
    """PENDING, RUNNING, SUCCEEDED, FAILED or STOPPED."""
    entrypoint: str = ""
    message: str = ""
    driver_exit_code: int | None = None
    node: str | None = None
    """The ID of the driver's node."""
    ray_job_id: str | None = None
    """The ID that Ray assigns when the driver calls `ray.init`."""
    started: float = 0
    """The Unix time, on the cluster's clock, at which Ray accepted the job."""
    ended: float | None = None
    metadata: Mapping[str, str] = field(default_factory=dict)
    is_restored: bool = False
    """Whether Ray has forgotten the job, and these values are from rayjob's record on the head."""
    submission_id: str = ""
    """If this is or ends with an attempt, Ray's ID for that."""
    controller: JobRecord | None = None
    """Ray's record of the controller, if the job has one."""
    attempts: tuple[JobRecord, ...] = ()
    """The attempts that the controller has started. The other fields describe the last one."""
    points: tuple[JobRecord, ...] = ()
    """The points of a restored sweep. `Dashboard.list_points` returns those of any sweep."""
    waiting_for: str = ""
    """What a job that is PENDING in its controller waits for."""
    note: str = ""
    """Why the controller did not start the job, or did not retry it."""

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> JobRecord:
        """Parse a job in a response of the Jobs API."""
        metadata = data.get("metadata") or {}
        if data.get("entrypoint") == ENTRYPOINT:
            # A run of a manifest has no metadata until its launcher starts.
            working_dir = (data.get("runtime_env") or {}).get("working_dir") or ""
            match = _LAUNCHER_UPLOAD_PATTERN.fullmatch(working_dir)
            metadata = {TAG_PREFIX + NONCE_TAG: match[1], **metadata} if match else metadata
        exit_status = metadata.get(TAG_PREFIX + EXIT_STATUS_TAG)
        if data["status"] == "SUCCEEDED" and exit_status == "unknown":
            data = {**data, "status": "FAILED", "driver_exit_code": -signal.SIGKILL}
        return cls(
            id=str(data.get("submission_id") or data["job_id"]),
            status=data["status"],
            entrypoint=data.get("entrypoint") or "",
            message=data.get("message") or "",
            driver_exit_code=data.get("driver_exit_code"),
            node=data.get("driver_node_id"),
            ray_job_id=data.get("job_id"),
            started=(data.get("start_time") or 0) / 1000,
            ended=data["end_time"] / 1000 if data.get("end_time") else None,
            metadata=metadata,
        )

    @property
    def is_finished(self) -> bool:
        return self.status not in ("PENDING", "RUNNING")

    @property
    def is_system_job(self) -> bool:
        # Ray recreates a record that is deleted too early, without its metadata.
        return bool(self.get_tag(SYSTEM_JOB_TAG) or _SYSTEM_JOB_ID_PATTERN.fullmatch(self.id))

    @property
    def is_controller(self) -> bool:
        return self.get_tag(QUEUE_TAG) is not None

    @property
    def is_sweep(self) -> bool:
        return bool(self.points) or "sweep" in json.loads(self.get_tag(QUEUE_TAG) or "{}")

    @property
    def is_attempt(self) -> bool:
        return self.get_tag(JOB_ID_TAG) is not None

    @property
    def is_manifest_run(self) -> bool:
        """Whether KubeRay submitted the job. All runs of a manifest have the same nonce."""
        return self.run_id == f"{self.nonce}{get_manifest_suffix(self.id)}"

    @property
    def has_expired(self) -> bool:
        """Whether Ray's own start timeout ended it. A controller submits such an attempt again."""
        return self.message.startswith(_RAY_START_TIMEOUT_MESSAGE)

    @property
    def counted_attempts(self) -> list[JobRecord]:
        """The attempts that the user sees, and that count towards `retries`."""
        return [attempt for attempt in self.attempts if not attempt.has_expired]

    @property
    def parameters(self) -> dict[str, str]:
        """The values of a sweep's point, without credentials. Empty for any other job."""
        parameters: dict[str, str] = json.loads(self.get_tag(PARAMETERS_TAG) or "{}")
        return parameters

    @property
    def log_id(self) -> str:
        """The submission ID after which Ray names the log."""
        return self.submission_id or self.id

    @property
    def cancelled(self) -> bool:
        """Whether rayjob stopped the job while it was PENDING."""
        return self.message == CANCELLED_MESSAGE

    @property
    def display_status(self) -> str:
        return "CANCELLED" if self.cancelled else self.status

    @property
    def exit_code(self) -> int | None:
        """The exit code as a shell reports it, or None if the job has not finished."""
        if self.status != "FAILED":
            return {"SUCCEEDED": 0, "STOPPED": STOPPED_EXIT_CODE}.get(self.status)
        exit_code = self.driver_exit_code or SETUP_FAILED_STATUS
        return 128 - exit_code if exit_code < 0 else exit_code

    @property
    def command(self) -> str:
        """The entrypoint without the part that starts the launcher."""
        if not self.nonce:
            return self.entrypoint
        return self.get_tag(COMMAND_TAG) or self.entrypoint.partition("stub.sh --")[2].strip()

    @property
    def required_resources(self) -> dict[str, float]:
        """The amount of each resource that the driver reserves."""
        resources = {}
        for assignment in shlex.split(self.get_tag("needs") or ""):
            name, _, amount = assignment.rpartition("=")
            resources[name] = float(amount)
        return resources

    @property
    def nonce(self) -> str | None:
        """The submission nonce, or None if rayjob did not submit the job."""
        return self.get_tag(NONCE_TAG)

    @property
    def launcher_nonce(self) -> str | None:
        """The nonce in the spec of the launcher that has written the log."""
        return self.get_tag(RUN_ID_TAG) or self.nonce

    @property
    def run_id(self) -> str | None:
        """The ID in the names of the job's files on nodes, or None if no launcher runs the job."""
        if not self.nonce or not self.entrypoint.startswith(ENTRYPOINT):
            return None
        if self.get_tag(RUN_ID_TAG) or self.controller or self.is_controller:
            return self.get_tag(RUN_ID_TAG)
        if SUBMIT_TIME_KEY in self.metadata:
            return self.nonce
        return self.nonce + get_manifest_suffix(self.id)

    @property
    def run_label(self) -> str:
        """`ID@TOKEN`, which distinguishes runs that have the same ID."""
        return f"{self.id}@{(self.run_id or '')[:NONCE_PREFIX_LENGTH]}"

    def get_tag(self, name: str) -> str | None:
        """Return the value of `rayjob.NAME` in the job's metadata."""
        return self.metadata.get(TAG_PREFIX + name)

    def to_json(self) -> dict[str, Any]:
        """Return the representation that the CLI prints with `--json`."""
        return {
            "id": self.id,
            "status": self.status,
            "cancelled": self.cancelled,
            "exit_code": self.exit_code,
            "command": self.command,
            "started": self.started,
            "ended": self.ended,
            "metadata": dict(self.metadata),
            **({"parameters": self.parameters} if self.parameters else {}),
        }
