"""The slow path of a worker's start, for when `boot/stub.sh` cannot run a start script itself."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NoReturn

from ...protocol.channel import SETUP_FAILURE_PREFIX
from .. import ray_internals, workdir
from ..context import JobContext
from ..errors import SetupError, create_failure
from ..install import driver_changes, setup
from ..install.env_vars import restore_node_env_vars
from . import monitor

_FAILURE_VARIABLE = "RAYJOB_FAILURE"


def start_worker(job: JobContext, worker_argv: Sequence[str]) -> NoReturn:
    """Set up this node, and replace this process with the worker.

    `worker_argv` is the path of Ray's `default_worker.py` and its flags.
    """
    original_env = dict(os.environ)
    try:
        _reject_ray_managed_packages(original_env)
        environment_name = setup.get_environment_name(job)
        deferred_env_names = restore_node_env_vars(job)
        monitor.register_job(job)
        setup.set_up_in_background(job, environment_name)
        driver_changes.fetch_changes(job, os.environ.get(driver_changes.DRIVER_ID_VARIABLE, ""))
        _restore_task_links(job)
    except Exception as error:
        restore_node_env_vars(job)
        failure = create_failure(error, job.cache_directory)
        _exec_failing_worker(worker_argv, f"{SETUP_FAILURE_PREFIX} {job.node_name}: {failure}")

    start_script = setup.get_start_script_path(job, environment_name)
    script_argv = [str(start_script), "worker", "python"]
    if job.spec.image:
        from ..install import containers

        script_argv += [job.state.worker_script_file.read_text(), *worker_argv[1:]]
        image = containers.get_job_image(job)
        argv = containers.build_run_argv(
            job, image, script_argv, deferred_env_names=deferred_env_names
        )
        os.execvp(argv[0], argv)
    os.execve("/bin/sh", ["sh", *script_argv, *worker_argv], original_env)


def install_failure_hook() -> None:
    """Make this worker fail its task with the setup's error. Ray calls this as its setup hook."""
    start_time = time.time()

    def fail_task() -> None:
        # A worker that Ray started in advance must not report a stale failure to a later task.
        if time.time() - start_time > setup.RETRY_DELAY_SECONDS:
            os._exit(1)
        raise RuntimeError(os.environ[_FAILURE_VARIABLE])

    ray_internals.patch_function_loader(fail_task)


def _reject_ray_managed_packages(env: Mapping[str, str]) -> None:
    """Raise SetupError if Ray has activated an environment for the task's own `runtime_env`."""
    prefixes = [env.get("VIRTUAL_ENV", ""), env.get("CONDA_PREFIX", "")]
    if any(ray_internals.is_unpacked_by_ray(prefix) for prefix in prefixes):
        raise SetupError(
            "a `pip`, `uv` or `conda` runtime_env cannot be combined with the locked packages",
            "drop that field, and add its packages with `uv add` or `packages`",
        )


def _restore_task_links(job: JobContext) -> None:
    """Add the job's symbolic links to the task's own `working_dir`, if it has one."""
    cwd = Path.cwd()
    if cwd != job.ray_working_dir and ray_internals.is_unpacked_by_ray(str(cwd)):
        workdir.restore_links(job, cwd)


def _exec_failing_worker(worker_argv: Sequence[str], message: str) -> NoReturn:
    """Become a worker that fails its task with `message`. Ray silently restarts one that exits."""
    env = {
        **os.environ,
        _FAILURE_VARIABLE: message,
        "PYTHONPATH": sys.path[0],
        "RAYJOB_START": "",  # Otherwise `boot/sitecustomize.py` would run the stub again.
        ray_internals.SETUP_HOOK_VARIABLE: f"{__name__}.{install_failure_hook.__name__}",
    }
    os.execve(sys.executable, [sys.executable, *worker_argv], env)
