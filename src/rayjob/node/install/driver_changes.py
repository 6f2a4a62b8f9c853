"""The variables and current directory that a driver has changed, which its workers inherit.

A local Ray's workers are descendants of the driver, so they get both. Here the changes are sent to
each node. Any value may be a secret, so Ray's `env_vars`, which it logs, have only the names.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

from ...protocol.filesystem import write_atomically
from .. import ray_internals
from ..context import JobContext
from ..errors import SetupError, log_message
from .env_vars import SEARCH_PATH_ENV_VARS, get_job_env_vars
from .start_script import VENV_TOKEN, render_driver_script

DRIVER_ID_VARIABLE = "RAYJOB_DRIVER"
"""In a worker, the ID of its driver's changes; empty if there are none."""
THREAD_COUNT_VARIABLE = "RAYJOB_THREADS"
"""The OMP_NUM_THREADS that Ray gave the job's command."""
FOREIGN_DRIVER_ID = "foreign"
"""The ID of a driver whose Python is not that of the job's environment."""

_PER_PROCESS_NAME = re.compile(
    r"_|(OLD)?PWD|SHLVL|E?UID|PPID|(SHELL|BASH)OPTS|BASH_FUNC_.*|HOSTNAME|LC_CTYPE"
    r"|RAYJOB_\w+|VIRTUAL_ENV|UV|UV_(RUN_RECURSION_DEPTH|PROJECT_ENVIRONMENT|NO_SYNC)"
)
_DROPPED_NAMES = {"PYTHONPATH", "OMP_NUM_THREADS", "UV_PYTHON", "UV_SYSTEM_PYTHON"}
"""The node's variables that a job's process may lack although it has not deleted them."""
# Tokens stand for what differs between nodes. No real value has a NUL.
_PRIVATE_DIRECTORY_TOKEN = "\0private\0"
_NODE_VALUE_TOKEN = "\0node\0"
# The empty zip archive. Ray unpacks nothing from an upload that has data before it.
_EMPTY_ARCHIVE = b"PK\x05\x06".ljust(22, b"\0")


@dataclass(frozen=True)
class DriverChanges:
    variables: Mapping[str, str | None]
    """None for a variable that the driver has deleted."""
    cwd: str | None
    """None if it is still the job's."""

    def __bool__(self) -> bool:
        return bool(self.variables or self.cwd)

    def to_upload(self) -> bytes:
        """Return the content of an upload, which Ray retains for as long as the driver needs it."""
        return json.dumps(asdict(self)).encode() + _EMPTY_ARCHIVE


def get_upload_uri(driver_id: str) -> str:
    return f"gcs://rayjob_data_{driver_id}.zip"


def find_changes(job: JobContext, venv: str, environ: Mapping[str, str]) -> DriverChanges:
    """Return how `environ` and the current directory differ from those that the job starts with."""
    job_env = get_job_env_vars(job)
    initial_env = {**_get_node_env(job), "PYTHONPATH": "", **job_env}
    initial_env["PATH"] = f"{venv}/bin:{initial_env.get('PATH', '')}"
    # Ray gives each process a thread count. That of a worker is set too late to be recorded.
    thread_count = environ.get("OMP_NUM_THREADS", "")
    initial_env.setdefault("OMP_NUM_THREADS", environ.get(THREAD_COUNT_VARIABLE, thread_count))
    variables: dict[str, str | None] = {}
    for name, value in environ.items():
        if _is_per_process(name) or value == initial_env.get(name):
            continue
        if name.isidentifier() and name.isascii():
            variables[name] = _insert_tokens(job, venv, name, value)
        else:
            log_message(f"tasks do not get the variable {name!r}; pass it in their `env_vars`")
    # Without RAYJOB_JOB, the process was started with an empty environment.
    if "RAYJOB_JOB" in environ:
        for name in initial_env.keys() - environ.keys() - _DROPPED_NAMES:
            if name.isidentifier() and not _is_per_process(name):
                variables[name] = None
        if "PYTHONPATH" in job_env.keys() - environ.keys():
            variables["PYTHONPATH"] = None

    cwd = os.getcwd()
    is_cwd_changed = cwd != os.path.realpath(job.cwd) and not ray_internals.is_unpacked_by_ray(cwd)
    return DriverChanges(variables, _insert_tokens(job, venv, "", cwd) if is_cwd_changed else None)


def install_changes(job: JobContext, driver_id: str, changes: DriverChanges) -> None:
    """Write the script that applies `changes` to a worker on this node."""
    variables: dict[str, str | None] = {**get_job_env_vars(job)}
    for name, value in changes.variables.items():
        variables[name] = value and _replace_tokens(job, name, value)
    cwd = Path(_replace_tokens(job, "", changes.cwd)) if changes.cwd else job.cwd
    cwd.mkdir(parents=True, exist_ok=True)  # A failure here has a message; the script's has none.

    job.create_secrets_directory()
    script = job.secrets_directory / f"driver.{driver_id}"
    write_atomically(script, render_driver_script(variables, cwd))
    temporary_link = job.state.directory / f"link.{os.getpid()}"
    temporary_link.symlink_to(script)
    temporary_link.rename(job.state.get_driver_script_link(driver_id))


def fetch_changes(job: JobContext, driver_id: str) -> None:
    """Install the changes of the driver `driver_id` on this node, unless it has them."""
    if driver_id == FOREIGN_DRIVER_ID:
        raise SetupError(
            "`ray.init` was called by a Python that is not the job's, so the driver and its tasks "
            "would have different packages",
            "start the driver with `python` from PATH, and add its packages with `uv add`",
        )
    if not driver_id or job.state.get_driver_script_link(driver_id).exists():
        return
    upload = ray_internals.KeyValueStore(job.gcs_address).get(get_upload_uri(driver_id))
    if upload is None:
        raise SetupError("Ray no longer has the driver's variables", "submit the job again")
    install_changes(job, driver_id, DriverChanges(**json.loads(upload[: -len(_EMPTY_ARCHIVE)])))


def _is_per_process(name: str) -> bool:
    return bool(_PER_PROCESS_NAME.fullmatch(name)) or ray_internals.is_set_by_ray(name)


def _get_node_env(job: JobContext) -> Mapping[str, str]:
    if job.spec.image:
        return {"HOME": str(job.container_home_directory)}
    return ray_internals.read_raylet_file("environ")


def _insert_tokens(job: JobContext, venv: str, name: str, value: str) -> str:
    """Replace the parts of `value` that are specific to this node."""
    value = value.replace(venv, VENV_TOKEN)
    for directory in (os.path.realpath(job.private_directory), str(job.private_directory)):
        value = value.replace(directory, _PRIVATE_DIRECTORY_TOKEN)
    # A GPU node has entries in these that the driver's node may lack.
    if name in SEARCH_PATH_ENV_VARS:
        node_value = _get_node_env(job).get(name)
        if not node_value:
            return f"{value}:{_NODE_VALUE_TOKEN}"
        return f":{value}:".replace(f":{node_value}:", f":{_NODE_VALUE_TOKEN}:")[1:-1]
    return value


def _replace_tokens(job: JobContext, name: str, value: str) -> str:
    node_value = _get_node_env(job).get(name, "")
    if not node_value:
        value = ":".join(entry for entry in value.split(":") if entry != _NODE_VALUE_TOKEN)
    value = value.replace(_NODE_VALUE_TOKEN, node_value)
    return value.replace(_PRIVATE_DIRECTORY_TOKEN, str(job.private_directory))
