"""Makes each `ray.init` in a job's environment start its workers in that environment.

`boot/site_hook.py` calls this module in the job's own process. That may be the command, or any
descendant of the command or of a worker.
"""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from typing import Any

from ...protocol import channel
from ...protocol.spec import ENVIRONMENT_VARIABLE, JOB_ID_VARIABLE
from .. import ray_internals
from ..context import ENV_PLACEHOLDER, JobContext
from ..errors import SetupError
from ..install import driver_changes
from ..install.env_vars import create_placeholders, replace_environ
from ..ray_internals import JobConfig, KeyValueStore
from .worker_config import configure_workers

_IMPORT_PATH_VARIABLE = "RAYJOB_IMPORT_PATH"
_PACKAGE_FIELDS = {"py_executable", "pip", "uv", "conda", "image_uri", "container"}


def call_ray_init(
    job: JobContext,
    init: Callable[..., object],
    options: dict[str, Any],
    user_env: Mapping[str, str],
) -> object:
    """Call `init(**options)`. `user_env` is the environment without what rayjob and Ray added."""
    address = options.get("address")
    if address in (None, "auto"):
        address = os.environ.get("RAY_ADDRESS") or job.gcs_address
    options = {**options, "address": address}
    if "://" in address:
        _validate_client_options(options)
        return init(**options)
    if address == "local":
        # The new cluster's workers are descendants of this process, and it has no uploads.
        with replace_environ({ray_internals.JOB_CONFIG_VARIABLE: None}):
            return init(**options)

    config = _get_job_config(job)
    runtime_env, expanded_env = _prepare_runtime_env(job, options.get("runtime_env") or {})
    options["runtime_env"] = runtime_env
    changes = driver_changes.find_changes(job, sys.prefix, {**user_env, **expanded_env})
    driver_id = os.urandom(8).hex() if changes else ""
    env_vars = {
        **config.runtime_env["env_vars"],
        **create_placeholders(changes.variables),
        # Serve's controller passes on its own job's values unless these are set.
        driver_changes.DRIVER_ID_VARIABLE: driver_id,
        _IMPORT_PATH_VARIABLE: os.fsencode("\0".join(_list_script_directories(job))).hex(),
    }
    if ENVIRONMENT_VARIABLE in os.environ:
        env_vars[ENVIRONMENT_VARIABLE] = os.environ[ENVIRONMENT_VARIABLE]
    config = config.replace_runtime_env(env_vars=env_vars)

    with ExitStack() as on_failure:
        if changes:
            driver_changes.install_changes(job, driver_id, changes)
            uri = driver_changes.get_upload_uri(driver_id)
            store = KeyValueStore(job.gcs_address)
            store.put(uri, changes.to_upload())
            on_failure.callback(store.delete_prefix, uri)
            py_modules = runtime_env.get("py_modules") or config.runtime_env.get("py_modules", [])
            runtime_env["py_modules"] = [*py_modules, uri]
        ray_internals.disable_uv_hook()
        with replace_environ(config.to_environment()):
            context = init(**options)
        on_failure.pop_all()
    ray_job_id = sys.modules["ray"].get_runtime_context().get_job_id()
    with suppress(OSError):
        job.state.ray_init_marker.touch()
        job.prepare_channel_file(channel.get_driver_marker(job.run_id, ray_job_id)).touch()
    return context


def _validate_client_options(options: Mapping[str, Any]) -> None:
    """Raise SetupError unless a Ray Client connection states which packages its tasks get."""
    if _PACKAGE_FIELDS.isdisjoint(options.get("runtime_env") or {}):
        raise SetupError(
            "rayjob: through a `ray://` address, tasks would get the node's packages instead of "
            "the job's",
            "call `ray.init()` with no address; for another cluster's own packages, pass "
            '`runtime_env={"py_executable": "python"}`',
        )


def _get_job_config(job: JobContext) -> JobConfig:
    """Return the launcher's configuration, or rebuild it for a process that did not inherit it."""
    if ray_internals.JOB_CONFIG_VARIABLE in os.environ:
        return JobConfig.from_environment()
    job_id = os.environ.get(JOB_ID_VARIABLE, "")
    runtime_env = ray_internals.read_job_runtime_env(
        job.gcs_address, job.spec.submission_id or job_id, job.spec.nonce
    )
    if runtime_env is None:
        raise SetupError(
            f"rayjob: `ray.init` needs Ray's record of the job {job_id}, which has been deleted",
            "submit the job again",
        )
    # With the job's metadata, Ray would report this driver instead of the command's.
    return configure_workers(job, job_id, JobConfig(runtime_env, metadata={}))


def _prepare_runtime_env(
    job: JobContext, requested: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the caller's `runtime_env`, and the values of its `env_vars` that Ray cannot expand.

    Those refer to variables that a worker gets only after Ray has started it.
    """
    env_vars = dict(requested.get("env_vars") or {})
    # A task's subprocess may pass on the task's whole `runtime_env`.
    env_vars.pop(driver_changes.DRIVER_ID_VARIABLE, None)
    env_vars.pop(_IMPORT_PATH_VARIABLE, None)
    node_env = ray_internals.read_raylet_file("environ")
    late_names = {name for name, value in os.environ.items() if node_env.get(name) != value}
    expanded_env = {}
    for name, value in list(env_vars.items()):
        is_placeholder = str(value).endswith(ENV_PLACEHOLDER)
        if not is_placeholder and late_names.intersection(re.findall(r"\$\{?(\w+)", str(value))):
            expanded_env[name] = os.path.expandvars(env_vars.pop(name))

    runtime_env = {**requested, "env_vars": env_vars}
    # The tasks must see the files that this driver sees, if its task has its own `working_dir`.
    working_dir = ray_internals.find_working_dir(os.getcwd())
    if working_dir:
        runtime_env.setdefault("working_dir", working_dir)
    return runtime_env, expanded_env


def _list_script_directories(job: JobContext) -> list[str]:
    """Return the script's and the current directory, if they precede the standard library.

    Ray adds those to the workers' `sys.path`, unless the job has a `working_dir`. Paths in the
    private directory are relative to the job directory.
    """
    script_directory = os.path.dirname(os.path.realpath(sys.argv[0]))
    candidates = set(map(os.path.realpath, [script_directory, os.curdir, str(job.cwd)]))
    candidates.discard(os.path.realpath(f"{sys.prefix}/bin"))
    private_prefix = f"{os.path.realpath(job.private_directory)}/"
    directories = []
    for path in map(os.path.realpath, sys.path):
        if path == os.path.realpath(os.path.dirname(os.__file__)):
            break
        if path in candidates:
            relative_path = os.path.relpath(path, os.path.realpath(job.job_directory))
            directories.append(relative_path if path.startswith(private_prefix) else path)
    return directories
