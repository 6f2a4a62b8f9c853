"""Every use that a node makes of Ray's private behaviour.

The only other uses are in `boot/`, which runs before this module can be imported.
docs/reference/ray-internals.md lists them all, and tests/node/test_ray_internals.py checks them on
every supported Ray version.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
import signal
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, Literal

from ..protocol.channel import get_message_prefix
from ..protocol.events import CANCELLED_MESSAGE
from ..protocol.job_record import JOB_ID_TAG, TAG_PREFIX, JobRecord
from ..protocol.spec import NODE_COUNT_KEY, UV_RUN_VARIABLE

JOB_CONFIG_VARIABLE = "RAY_JOB_CONFIG_JSON_ENV_VAR"
SETUP_HOOK_VARIABLE = "__RAY_WORKER_PROCESS_SETUP_HOOK_ENV_VAR"
RAYLET_PID_VARIABLE = "RAYJOB_RAYLET"
"""Set by `boot/stub.sh`, which finds the raylet among its ancestors."""
DEFAULT_TOKEN_PATH = "~/.ray/auth_token"
HEAD_NODE_RESOURCE = "node:__internal_head__"

_JOB_RECORD_PREFIX = "_ray_internal_job_info_"
_JOB_RECORD_NAMESPACE = b"job"
_RAY_VARIABLE = re.compile(
    r"RAY_(ADDRESS|AUTH_\w+|JOB_\w+|RAYLET_PID|NODE_ID|CLIENT_MODE|OVERRIDE_JOB_RUNTIME_ENV"
    r"|ENABLE_UV_RUN_RUNTIME_ENV|worker_niceness)|__RAY_\w+|PYTHON(UNBUFFERED|BREAKPOINT)"
    r"|RAY_LD_PRELOAD\w*|(?!RAY_)\w+_VISIBLE_(DEVICES|CORES|CHIPS|MODULES)|SPT_NOENV"
    r"|(RBLN|FURIOSA)_DEVICES|ONEAPI_DEVICE_SELECTOR|ZE_AFFINITY_MASK"
)
_DEFAULT_STOP_TIMEOUT_SECONDS = 3
_ECHO_POLL_SECONDS = 0.005
_ECHO_POLL_COUNT = 2000


@dataclass(frozen=True)
class JobConfig:
    """The configuration that the Jobs API passes to the driver's `ray.init`.

    A change to it affects the workers, but not the job's supervisor.
    """

    runtime_env: Mapping[str, Any]
    metadata: Mapping[str, str]

    @classmethod
    def from_environment(cls) -> JobConfig:
        data = json.loads(os.environ[JOB_CONFIG_VARIABLE])
        return cls(data["runtime_env"], data["metadata"])

    def to_environment(self) -> dict[str, str]:
        """Return the environment variables that make `ray.init` use this configuration."""
        data = {"runtime_env": self.runtime_env, "metadata": self.metadata}
        return {
            JOB_CONFIG_VARIABLE: json.dumps(data),
            # A script's own `runtime_env` then takes precedence, rather than raising a conflict.
            "RAY_OVERRIDE_JOB_RUNTIME_ENV": "1",
        }

    @property
    def submission_id(self) -> str:
        return self.metadata["job_submission_id"]

    @property
    def job_id(self) -> str:
        """The ID that the user sees, which all attempts of a job share."""
        return self.metadata.get(TAG_PREFIX + JOB_ID_TAG) or self.submission_id

    @property
    def submitted_metadata(self) -> dict[str, str]:
        """The job's metadata without the keys that Ray adds."""
        added_keys = ("job_submission_id", "job_name")
        return {key: value for key, value in self.metadata.items() if key not in added_keys}

    @property
    def is_single_node(self) -> bool:
        """Whether the cluster had one node when the job was submitted."""
        return self.metadata.get(NODE_COUNT_KEY) == "1"

    def replace_runtime_env(self, **fields: object) -> JobConfig:
        """Return a copy with `fields` set in `runtime_env`. A value of None removes the field."""
        merged = {**self.runtime_env, **fields}
        runtime_env = {name: value for name, value in merged.items() if value is not None}
        return replace(self, runtime_env=runtime_env)


# The session directory


def get_session_directory(working_dir: Path) -> Path:
    """Return SESSION for a `working_dir` at SESSION/runtime_resources/working_dir_files/NAME."""
    return working_dir.parents[2]


def list_session_directories(session_directory: Path) -> list[Path]:
    """Return the directory of each start of Ray that had the same temporary directory."""
    return sorted({session_directory, *session_directory.parent.glob("session_[0-9]*")})


def is_unpacked_by_ray(path: str) -> bool:
    """Return whether `path` is inside a directory that Ray created for a `runtime_env`."""
    return "/runtime_resources/" in path


def find_working_dir(path: str) -> str | None:
    """Return the `working_dir` that Ray unpacked and that contains `path`, if any."""
    match = re.match(r".*/runtime_resources/working_dir_files/[^/]+", path)
    return match[0] if match else None


def list_py_module_candidates(session_directory: Path, uri: str) -> Iterator[Path]:
    """Yield the directories into which Ray may have unpacked the `py_modules` entry `uri`."""
    parent = session_directory / "runtime_resources" / "py_modules_files"
    stem = uri.rpartition("/")[2][: -len(".zip")]
    yield parent / stem
    # For a URI in an object store, Ray 2.61 uses its hash, and 2.47 its escaped text.
    scheme = uri.partition(":")[0]
    uri_hash = hashlib.sha1(uri.encode(), usedforsecurity=False).hexdigest()
    yield parent / f"{scheme}_{uri_hash}"
    yield from parent.glob(f"*{stem}")


# The raylet


@cache
def read_raylet_file(name: Literal["cmdline", "environ"]) -> dict[str, str]:
    """Return the raylet's flags or environment variables, or nothing where there is no /proc."""
    try:
        content = Path("/proc", os.environ[RAYLET_PID_VARIABLE], name).read_bytes()
    except (OSError, KeyError):
        return {}
    assignments = [entry.partition("=") for entry in os.fsdecode(content).split("\0")]
    return {key: value for key, _, value in assignments if key}


def identify_raylet() -> None:
    """Let a task that `boot/stub.sh` did not start inspect its raylet, which is its parent."""
    os.environ.setdefault(RAYLET_PID_VARIABLE, str(os.getppid()))


def get_default_token_path() -> str:
    """Return `DEFAULT_TOKEN_PATH` in the node's home directory, which may not be this process's."""
    home = read_raylet_file("environ").get("HOME") or os.path.expanduser("~")
    return DEFAULT_TOKEN_PATH.replace("~", home)


def get_node_address() -> str | None:
    return read_raylet_file("cmdline").get("--node_ip_address")


def get_node_id() -> str:
    return read_raylet_file("cmdline").get("--node_id", "")


def is_head_node() -> bool:
    """Return whether this is the head node, which is assumed if the raylet cannot be inspected."""
    flags = read_raylet_file("cmdline")
    return "--head" in flags or not flags


# Drivers and the supervisor


def wait_for_entrypoint_echo(log_path: Path, ray_version: str | None) -> None:
    """Wait for the line that Ray 2.52 and later log just after they start the entrypoint."""
    if _parse_release(ray_version) < (2, 52):
        return
    for _ in range(_ECHO_POLL_COUNT):
        if b"Running entrypoint for job" in log_path.read_bytes():
            return
        time.sleep(_ECHO_POLL_SECONDS)


def get_stop_timeout() -> int:
    """Return the seconds from a stop's SIGTERM to its SIGKILL, as Ray's supervisor reads them."""
    seconds = os.environ.get("RAY_JOB_STOP_WAIT_TIME_S", "")
    return int(seconds) if seconds.isdigit() else _DEFAULT_STOP_TIMEOUT_SECONDS


def is_set_by_ray(variable_name: str) -> bool:
    """Return whether Ray sets that variable separately for each driver or worker."""
    return bool(_RAY_VARIABLE.fullmatch(variable_name))


def get_command_env() -> dict[str, str]:
    """Return the entrypoint's variables, without those that only stop Ray assigning it devices.

    Workers inherit a driver's variables, and Ray must assign them theirs.
    """
    node_env = read_raylet_file("environ")
    return {
        name: value
        for name, value in os.environ.items()
        if name in node_env or not name.startswith("RAY_EXPERIMENTAL_NOSET_")
    }


def disable_uv_hook() -> None:
    """Keep `ray.init` from replacing `py_executable` because an ancestor process is `uv run`."""
    sys.modules["ray"]._private.ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV = False


def is_exit_status_ignored() -> bool:
    """Return whether the supervisor, which is this process's parent, will report any exit as 0.

    On a cluster with Ray's subreaper flag, every worker ignores SIGCHLD.
    """
    with suppress(OSError):
        status = Path(f"/proc/{os.getppid()}/status").read_bytes()
        ignored_signals = int(status.partition(b"SigIgn:")[2].split()[0], 16)
        return bool(ignored_signals >> (signal.SIGCHLD - 1) & 1)
    return False


def connect_hidden_driver(gcs_address: str) -> ModuleType:
    """Connect as a driver that the Jobs API does not list, and return the `ray` module.

    Its tasks run on the nodes' own Python, in the job's `working_dir`.
    """
    working_dir = JobConfig.from_environment().runtime_env["working_dir"]
    runtime_env = {"working_dir": working_dir, "config": {"eager_install": False}}
    os.environ.update(JobConfig(runtime_env, metadata={}).to_environment())
    os.environ[UV_RUN_VARIABLE] = "0"
    import ray

    node_address = get_node_address()
    address_option = {"_node_ip_address": node_address} if node_address else {}
    ray.init(
        gcs_address,
        namespace="_ray_internal_rayjob",
        log_to_driver=False,
        logging_level="error",
        **address_option,
    )
    module: ModuleType = ray
    return module


# The GCS


class KeyValueStore:
    """The GCS's key-value store, which has each upload under its URI, and each job's record."""

    def __init__(self, gcs_address: str) -> None:
        from ray._raylet import GcsClient

        self._client = GcsClient(address=gcs_address)

    def get(self, key: str, namespace: bytes | None = None) -> bytes | None:
        value: bytes | None = self._client.internal_kv_get(key.encode(), namespace)
        return value

    def put(self, key: str, value: bytes, namespace: bytes | None = None) -> None:
        overwrite = True
        self._client.internal_kv_put(key.encode(), value, overwrite, namespace)

    def list_keys(self, prefix: str, namespace: bytes | None = None) -> list[str]:
        return [key.decode() for key in self._client.internal_kv_keys(prefix.encode(), namespace)]

    def delete(self, key: str, namespace: bytes | None = None, *, is_prefix: bool = False) -> None:
        self._client.internal_kv_del(key.encode(), is_prefix, namespace)

    def delete_prefix(self, prefix: str) -> None:
        self.delete(prefix, is_prefix=True)

    def pop_upload(self, name: str) -> bytes | None:
        """Delete the upload `name` and return its content, or None if it does not exist."""
        uri = f"gcs://{name}"
        content = self.get(uri)
        if content is not None:
            self.delete(uri)
        return content

    def delete_messages(self, run_id: str, reader: str = "") -> None:
        """Delete the run's unread messages to `reader`, or to any reader."""
        self.delete_prefix(f"gcs://{get_message_prefix(run_id, reader)}".removesuffix("_"))

    def pin_upload(self, uri: str, seconds: int) -> None:
        """Keep the upload for that long, even if no job references it."""
        self._client.pin_runtime_env_uri(uri, seconds)

    def unpack_py_module(self, uri: str, session_directory: Path) -> None:
        """Unpack an upload as Ray's agent would. The agent then finds it, and later evicts it."""
        import asyncio

        from ray._private.runtime_env.packaging import download_and_unpack_package

        parent = next(list_py_module_candidates(session_directory, uri)).parent
        asyncio.run(download_and_unpack_package(uri, str(parent), self._client))

    def list_node_ids(self) -> list[str]:
        """Return the ID of every node that has ever joined the cluster."""
        return [node_id.hex() for node_id in self._client.get_all_node_info()]

    def count_live_nodes(self) -> int:
        nodes = self._client.get_all_node_info().values()
        return sum(node.state == node.ALIVE for node in nodes)


def read_dashboard_address(store: KeyValueStore) -> str:
    """Return the dashboard's host and port, as the head reaches it."""
    return (store.get("dashboard", b"dashboard") or b"").decode()


def get_auth_headers() -> dict[str, str]:
    """Return the headers with which this node authenticates to the dashboard."""
    try:
        from ray._private.authentication import http_token_authentication
    except ImportError:  # Ray has tokens from 2.52.
        return {}
    headers: dict[str, str] = http_token_authentication.get_auth_headers_if_auth_enabled({})
    return headers


class JobStatusReader:
    """Reads the status of the jobs whose record contains `nonce`: several, for a manifest."""

    def __init__(self, gcs_address: str, nonce: str) -> None:
        self._store = KeyValueStore(gcs_address)
        self._nonce = nonce.encode()
        self._candidate_keys = self._store.list_keys(_JOB_RECORD_PREFIX, _JOB_RECORD_NAMESPACE)

    def is_running(self) -> bool:
        """Return whether any of the jobs is still running."""
        self._candidate_keys = [key for key in self._candidate_keys if self._is_job_running(key)]
        return bool(self._candidate_keys)

    def _is_job_running(self, key: str) -> bool:
        record = self._store.get(key, _JOB_RECORD_NAMESPACE) or b""
        return self._nonce in record and json.loads(record)["status"] == "RUNNING"


def read_job_runtime_env(gcs_address: str, job_id: str, nonce: str) -> dict[str, Any] | None:
    """Return the `runtime_env` of the submission `nonce`, or None if `job_id` is not that."""
    record = _read_job_record(KeyValueStore(gcs_address), job_id)
    return json.loads(record["runtime_env_json"]) if nonce in json.dumps(record) else None


def _read_job_record(store: KeyValueStore, submission_id: str) -> dict[str, Any]:
    """Return Ray's record of a job, which is empty if there is none."""
    data = store.get(_JOB_RECORD_PREFIX + submission_id, _JOB_RECORD_NAMESPACE)
    return dict(json.loads(data or "{}"))


def find_submission(store: KeyValueStore, submission_id: str) -> JobRecord | None:
    record = _read_job_record(store, submission_id)
    return JobRecord.from_json({**record, "submission_id": submission_id}) if record else None


def read_job_status(store: KeyValueStore, submission_id: str) -> str | None:
    return _read_job_record(store, submission_id).get("status")


def update_job_metadata(store: KeyValueStore, submission_id: str, tags: Mapping[str, str]) -> None:
    """Add `tags` to the metadata of a running job. Only the job's own entrypoint may call this.

    Ray does not write the record while the entrypoint runs, so no update is lost.
    """
    record = _read_job_record(store, submission_id)
    if record.get("status") == "RUNNING":
        record["metadata"] = {**(record.get("metadata") or {}), **tags}
        _write_job_record(store, submission_id, record)


def replace_job_request(
    store: KeyValueStore, submission_id: str, request: Mapping[str, Any]
) -> bool:
    """Make a running job's record that of `request`, accepted now. Return whether it is running."""
    record = _read_job_record(store, submission_id)
    if record.get("status") != "RUNNING":
        return False
    record.update(
        entrypoint=request["entrypoint"],
        metadata=request["metadata"],
        runtime_env_json=json.dumps(request["runtime_env"]),
        start_time=int(time.time() * 1000),
    )
    _write_job_record(store, submission_id, record)
    return True


def _write_job_record(store: KeyValueStore, submission_id: str, record: Mapping[str, Any]) -> None:
    key = _JOB_RECORD_PREFIX + submission_id
    store.put(key, json.dumps(record).encode(), _JOB_RECORD_NAMESPACE)


def delete_job_record(store: KeyValueStore, job_id: str) -> None:
    store.delete(_JOB_RECORD_PREFIX + job_id, _JOB_RECORD_NAMESPACE)


def end_job_record(store: KeyValueStore, job_id: str, old_status: str, **fields: object) -> bool:
    """Set `fields`, with a final status, if the job has `old_status`; return whether it had.

    Ray never replaces a final status.
    """
    record = _read_job_record(store, job_id)
    if record.get("status") != old_status:
        return False
    record.update(fields, end_time=int(time.time() * 1000))
    _write_job_record(store, job_id, record)
    return True


def cancel_pending_job(
    ray: Any, store: KeyValueStore, job_id: str, fields: Mapping[str, object] | None = None
) -> None:
    """Stop the job if it is PENDING. `fields` replace the final status and message in its record.

    Ray's own `stop` leaves such a job waiting, and requesting resources from the autoscaler.
    """
    # The status changes first, so that a supervisor that starts now does not run the command.
    fields = fields or {"status": "STOPPED", "message": CANCELLED_MESSAGE}
    if not end_job_record(store, job_id, "PENDING", **fields):
        return
    with suppress(ValueError):  # The actor does not exist.
        supervisor = ray.get_actor(
            f"_ray_internal_job_actor_{job_id}", namespace="SUPERVISOR_ACTOR_RAY_NAMESPACE"
        )
        ray.kill(supervisor)


# Workers


def get_worker_script() -> Path:
    """Return the first argument of a `py_executable`, for the Ray that this Python imports."""
    from importlib.util import find_spec

    ray_spec = find_spec("ray")
    assert ray_spec and ray_spec.origin
    return Path(ray_spec.origin).parent / "_private/workers/default_worker.py"


def can_preload_ray(ray_version: str | None) -> bool:
    """Return whether a worker can be forked from a process that has already imported Ray.

    Ray 2.52 reads a worker's job ID from `RAY_JOB_ID` during its import; 2.61 reads it later.
    """
    return _parse_release(ray_version) >= (2, 61)


def patch_function_loader(replacement: Callable[[], object]) -> None:
    """Make this worker call `replacement` instead of unpickling user code, and exit after one task.

    Ray reports an exception from this step with its message, and never retries the task.
    """
    from ray._private import function_manager

    original_pickle = function_manager.pickle

    def loads(data: bytes) -> object:
        # Ray first unpickles a record, its local variable `vals`, and then the code inside it.
        if sys._getframe(1).f_locals.get("vals") is data:
            return {**original_pickle.loads(data), "max_calls": 1}
        return replacement()

    function_manager.pickle = SimpleNamespace(loads=loads, dumps=original_pickle.dumps)


def _parse_release(ray_version: str | None) -> tuple[int, ...]:
    """Return the major and minor version numbers, or `(0,)` if Ray is not installed."""
    return tuple(int(number) for number in (ray_version or "0").split(".")[:2])
