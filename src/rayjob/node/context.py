"""One job as a node sees it: its spec, its identifiers and its paths.

A job has five identifiers:

job ID
    Ray's submission ID, which users see and may choose. Ray names the job's log after it.
submission nonce (`Spec.nonce`)
    A random string for each submission. All runs of one KubeRay manifest share it.
run ID (`JobContext.run_id`)
    Identifies one run, also where a job ID is reused: the nonce and the manifest suffix.
state directory name (`JobContext.state_name`)
    The name of Ray's `working_dir` and the manifest suffix. A worker's stub finds the job by it.
job directory name (`JobContext.private_directory.name`)
    `Spec.job_directory_name` and the manifest suffix. It names the directory of the job's files.

The manifest suffix is empty unless the job is a run of a manifest; see `get_manifest_suffix`.
"""

from __future__ import annotations

import os
import re
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from ..protocol import channel, codec, events
from ..protocol.spec import SPEC_FILE, Spec
from . import ray_internals
from .boot.site_hook import ENV_PLACEHOLDER as ENV_PLACEHOLDER
from .errors import SetupError
from .ownership import select_cache_directory, select_work_directory
from .uploads import Uploads

_DEFAULT_COLLECT_GB = "2"
JOB_STATES_DIRECTORY = "jobs"
"""The directory of the node's cache that contains each job's state directory."""
TREE_PREFIX = "_/_/job/"
"""The path of the bundle's files in the private directory, so that `../../..` is still private."""


class JobState:
    """The paths in `jobs/STATE_NAME`, a job's state directory in the node's cache.

    It needs no spec, so it also serves for other jobs. Releases share the cache, so the file names
    must not change. `boot/stub.sh`, `boot/site_hook.py` and `preload/fork.py` cannot import this
    module, and repeat the names `run*`, `paths.*`, `launcher` and `used`.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.usage_lock = directory / "used"
        """Every live Python of the job has a shared lock on it. Its mtime is the last use."""
        self.retained_entries_file = directory / "holds"
        """Lists the shared cache entries that must not be evicted before this job is."""
        self.size_file = directory / "size"
        """The number of bytes that evicting the job would free in its job directory."""
        self.job_directory_link = directory / "root"
        """A symbolic link to the job's private directory."""
        self.launcher_file = directory / "launcher"
        """The launcher's path and the arguments of `JobContext`, separated by NUL."""
        self.driver_config_file = directory / "driver"
        """The driver's `runtime_env` and device variables, as JSON, for `rayjob shell --in`."""
        self.image_file = directory / "image"
        """The container engine, image ID and digests that the job uses on this node."""
        self.image_lock = directory / "image.lock"
        """Locked by the process that pulls the image and writes `image_file`."""
        self.worker_script_file = directory / "worker-script"
        """Contains the path of Ray's `default_worker.py` inside the image."""
        self.monitor_lock = directory / "housekeeping"
        """Locked by the job's monitor process for as long as it watches the job."""
        self.driver_finished_marker = directory / "ended"
        """Exists, only on the driver's node, once the driver has finished."""
        self.ray_init_marker = directory / "connected"
        """Exists once a process of the job on this node has called `ray.init`."""
        self.log_file = directory / "log"
        """The output of the job's detached processes, such as background installs."""

    @property
    def has_driver_finished(self) -> bool:
        """Whether the driver ran on this node and has finished."""
        return self.driver_finished_marker.exists()

    def get_start_script(self, environment_name: str, *, in_image: bool) -> Path:
        """Return the script that starts a process in the environment. It exists once setup is done.

        The two kinds have different names, since the stub must run only a script for the host.
        """
        prefix = "run-in-image" if in_image else "run"
        return self.directory / f"{prefix}.{environment_name}"

    def get_driver_script_link(self, driver_id: str) -> Path:
        """Return the symbolic link to the script that applies a driver's `DriverChanges`."""
        return self.directory / f"run-for-driver.{driver_id}"

    def list_start_scripts(self) -> list[Path]:
        return list(self.directory.glob("run*"))

    def get_setup_lock(self, environment_name: str) -> Path:
        """Return the file that is locked by the process that sets up the environment."""
        return self.directory / f"lock.{environment_name}"

    def get_setup_failure_file(self, environment_name: str) -> Path:
        """Return the file with the `Failure` of the environment's last background setup."""
        return self.directory / f"failed.{environment_name}"

    def get_image_failure_file(self, environment_name: str) -> Path:
        """Return the file in which the launcher in a container leaves a `Failure` for the host."""
        return self.directory / f"failed-in-image.{environment_name}"

    def get_venv_link(self, environment_name: str) -> Path:
        """Return the symbolic link to the environment's virtual environment."""
        return self.directory / f"venv.{environment_name}"

    def get_import_paths_file(self, venv: Path) -> Path:
        """Return the file with the job's `sys.path` entries for `venv`, separated by NUL."""
        return self.directory / f"paths.{venv.name}"

    def get_preload_config_file(self, venv: Path) -> Path:
        """Return the file with the `PreloadConfig` for `venv`.

        The preload client adds a marker with the suffix `.said` once it has reported a fallback.
        """
        return self.directory / f"preload.{venv.name}"


class JobContext:
    """The spec of a job, and where its files are on this node."""

    def __init__(self, ray_working_dir: Path, state_name: str, gcs_address: str) -> None:
        self.ray_working_dir = ray_working_dir
        """Where Ray unpacked the job's `working_dir`, which has only the spec and the launcher."""
        self.state_name = state_name
        self.gcs_address = gcs_address
        self.spec = codec.loads(Spec, (ray_working_dir / SPEC_FILE).read_bytes())
        manifest_suffix = state_name[len(ray_working_dir.name) :]
        self.run_id = self.spec.nonce + manifest_suffix

        self.session_directory = ray_internals.get_session_directory(ray_working_dir)
        self.log_directory = self.session_directory / "logs"
        self.secrets_directory = get_secrets_directory(self.session_directory, self.run_id)

        default_cache = self.session_directory.parent / f"rayjob-{os.getuid()}"
        node_cache = self.get_setting("RAYJOB_NODE_CACHE")
        self.cache_directory = (
            select_cache_directory(Path(node_cache)) if node_cache else default_cache
        )
        self.state = JobState(self.cache_directory / JOB_STATES_DIRECTORY / state_name)

        work_directory = self.get_setting("RAYJOB_WORK_DIR") or self.cache_directory / "work"
        self.work_directory = select_work_directory(Path(work_directory))
        """The parent of every job's private directory."""
        directory_name = self.spec.job_directory_name + manifest_suffix
        self.private_directory = self.work_directory / directory_name
        """Contains `job_directory`, and whatever the job writes above that."""
        self.job_directory = self.private_directory / TREE_PREFIX
        """The job's own copy of the bundle's files."""
        self.project_directory = self.job_directory / self.spec.project_prefix
        self.cwd = self.project_directory / self.spec.start_directory

    @cached_property
    def public_env(self) -> dict[str, str]:
        """The job's environment variables that are not secrets."""
        expanded = {name: _expand_env_var(value) for name, value in self.spec.expanding_env.items()}
        return {**expanded, **self.spec.env}

    @cached_property
    def node_name(self) -> str:
        """The host name and address of this node, for messages."""
        hostname = os.uname().nodename
        address = ray_internals.get_node_address()
        return f"{hostname} ({address})" if address else hostname

    @cached_property
    def uploads(self) -> Uploads:
        return Uploads(self.spec.uploads, self.session_directory, self.gcs_address)

    def get_collection_size_limit(self) -> float:
        """Return how many bytes of the results on workers, other than `outputs`, go to the head."""
        text = self.get_setting("RAYJOB_COLLECT_GB") or _DEFAULT_COLLECT_GB
        if not re.fullmatch(r"\d+(\.\d*)?", text):
            raise SetupError(f"RAYJOB_COLLECT_GB is {text!r}", "set it to a number, such as 10")
        return float(text) * 1e9

    @property
    def container_home_directory(self) -> Path:
        return self.cache_directory / "home"

    @property
    def events_path(self) -> Path:
        return self.log_directory / channel.get_events_file(self.run_id)

    def get_setting(self, name: str) -> str | None:
        """Return the environment variable `name` from the task, else the job, else the node."""
        value = os.environ.get(name)
        node_value = ray_internals.read_raylet_file("environ").get(name)
        is_set_by_task = value not in (None, ENV_PLACEHOLDER, node_value)
        return value if is_set_by_task else self.public_env.get(name, value)

    def create_secrets_directory(self) -> None:
        self.secrets_directory.parent.mkdir(mode=0o700, exist_ok=True)
        self.secrets_directory.mkdir(exist_ok=True)

    def prepare_channel_file(self, name: str) -> Path:
        """Return the path of the file that the client fetches as `name`, and create its parent."""
        path = self.log_directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def read_events(self) -> list[events.Event]:
        """Return the events that have been emitted on this node."""
        try:
            lines = self.events_path.read_bytes().splitlines()
        except OSError:
            return []
        return [event for event in map(events.decode_event, lines) if event]

    def emit_event(self, event: events.Event) -> None:
        """Append `event` to the events file."""
        # If the disk is full, the client falls back on Ray's job record, and reports what it lacks.
        with suppress(OSError):
            self.events_path.parent.mkdir(parents=True, exist_ok=True)
            with self.events_path.open("ab") as file:
                file.write(events.encode_event(event))


def get_secrets_directory(session_directory: Path, run_id: str) -> Path:
    """Return the directory for a run's secrets, which is deleted with a local cluster's session."""
    return session_directory / "rayjob" / "private" / run_id


def _expand_env_var(value: str) -> str:
    """Substitute the node's environment variables in `value`, as Ray does for `env_vars`.

    An unset `${NAME}` in capitals is removed, and any other unset reference is left unchanged.
    """
    node_env = ray_internals.read_raylet_file("environ") or os.environ

    def get_replacement(match: re.Match[str]) -> str:
        return node_env.get(match[1].strip("{}"), match[0])

    expanded = re.sub(r"\$(\w+|\{[^}]*\})", get_replacement, value)
    return re.sub(r"\$\{[A-Z0-9_]+\}", "", expanded)
