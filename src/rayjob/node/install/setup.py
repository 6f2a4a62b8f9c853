"""Sets up a node for one environment of a job, once, however many processes request it."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ...protocol import codec
from ...protocol.filesystem import write_atomically
from ...protocol.spec import ENVIRONMENT_VARIABLE, MAIN_ENVIRONMENT
from ..context import JobContext
from ..daemon import run_detached
from ..errors import SetupError, create_failure, decode_setup_error, log_message
from ..inputs.manifest import has_start_files
from ..locks import EXCLUSIVE_NONBLOCKING, acquire_lock, hold_lock
from ..workdir import add_generated_files, populate_workdir
from .editable import GENERATED_DIRECTORY
from .env_vars import apply_env_vars, get_job_env_vars
from .environment import get_or_create_venv, get_ray_version
from .start_script import write_start_script

RETRY_DELAY_SECONDS = 10
"""For this long after a setup has failed, tasks get the same error instead of a new attempt."""
_MAX_ATTEMPTS = 3
_POLL_INTERVAL_SECONDS = 0.02
_SLOW_SETUP_SECONDS = 5


def get_environment_name(job: JobContext) -> str:
    """Return the name of the environment that this process has requested."""
    name = job.get_setting(ENVIRONMENT_VARIABLE) or MAIN_ENVIRONMENT
    if name not in job.spec.environments:
        names = ", ".join(sorted(filter(None, job.spec.environments))) or "none"
        raise SetupError(
            f"{ENVIRONMENT_VARIABLE} is {name!r}, which names no environment (there are: {names})",
            f"define it in [tool.rayjob.environments], or leave {ENVIRONMENT_VARIABLE} empty",
        )
    return name


def get_start_script_path(job: JobContext, environment_name: str) -> Path:
    """Return the path of the start script, which exists only once setup is complete."""
    return job.state.get_start_script(environment_name, in_image=job.spec.image is not None)


def set_up_in_foreground(job: JobContext, environment_name: str) -> None:
    """Set up the node in this process, unless it is already set up.

    The driver uses this: the output appears in the job's log, and stopping the job stops the setup.
    """
    with hold_lock(job.state.get_setup_lock(environment_name)):
        if not _is_set_up(job, environment_name):
            _set_up_with_retries(job, environment_name)


def set_up_in_background(job: JobContext, environment_name: str) -> None:
    """Wait until the node is set up, starting a daemon for that if none is running.

    Workers use this: Ray kills a worker that takes 60 s to start, and the setup must continue.
    """
    start_time = time.time()
    attempt_count = 0
    lock_path = job.state.get_setup_lock(environment_name)
    while not _is_set_up(job, environment_name):
        _raise_recent_failure(job, environment_name, start_time)
        lock_descriptor = acquire_lock(lock_path, EXCLUSIVE_NONBLOCKING)
        if lock_descriptor is None:
            time.sleep(_POLL_INTERVAL_SECONDS)
            continue
        try:
            # The previous holder of the lock may have finished or failed since the checks above.
            _raise_recent_failure(job, environment_name, start_time)
            attempt_count += 1
            if attempt_count > _MAX_ATTEMPTS:
                raise SetupError(
                    f"the installer was killed {_MAX_ATTEMPTS} times", "check the node's memory"
                )
            if not _is_set_up(job, environment_name):
                _run_setup_daemon(job, environment_name, lock_descriptor)
        finally:
            os.close(lock_descriptor)


def install_job(job: JobContext, environment_name: str, image_id: str = "") -> None:
    """Create the job's files, environment and start script, on the host or in a container."""
    _check_ray_version(job.spec.ray_version)
    _check_node_secrets(job.spec.node_secrets)
    env_vars = get_job_env_vars(job)
    reference = job.spec.environments[environment_name]
    populate_workdir(job)
    with apply_env_vars(env_vars):
        venv = get_or_create_venv(job, reference, env_vars, image_id)
    add_generated_files(job, venv / GENERATED_DIRECTORY)
    script_path = get_start_script_path(job, environment_name)
    write_start_script(job, script_path, environment_name, venv, env_vars)


def _is_set_up(job: JobContext, environment_name: str) -> bool:
    return get_start_script_path(job, environment_name).exists()


def _check_ray_version(pinned_version: str | None) -> None:
    node_version = get_ray_version()
    if pinned_version and node_version and pinned_version != node_version:
        raise SetupError(
            f"the bundle is pinned to Ray {pinned_version}, and the node has {node_version}",
            f'set `ray-version = "{node_version}"` and build again',
        )


def _check_node_secrets(names: Sequence[str]) -> None:
    for name in names:
        is_optional = name.endswith("?")
        if not is_optional and name not in os.environ:
            raise SetupError(f"the secret {name} is not set", "add it to the Ray pods' `env`")


def _set_up_with_retries(job: JobContext, environment_name: str) -> None:
    from .runner import InstallerKilledError

    for attempt in range(1, _MAX_ATTEMPTS + 1):
        try:
            if job.spec.image:
                from . import containers

                if has_start_files(job.spec):
                    populate_workdir(job)  # Only the host can reach Ray and the store.
                containers.run_launcher_in_image(job, environment_name)
            else:
                install_job(job, environment_name)
            return
        except InstallerKilledError:
            if attempt == _MAX_ATTEMPTS:
                raise
            log_message("the installer was killed; retrying")


def _raise_recent_failure(job: JobContext, environment_name: str, start_time: float) -> None:
    failure_file = job.state.get_setup_failure_file(environment_name)
    with suppress(OSError):
        if failure_file.stat().st_mtime > start_time - RETRY_DELAY_SECONDS:
            raise decode_setup_error(failure_file.read_bytes())


def _run_setup_daemon(job: JobContext, environment_name: str, lock_descriptor: int) -> None:
    """Set up the node in a daemon that inherits the setup lock, and wait for it to exit."""
    import select

    # A failure is also sent through a pipe, since the disk may be full.
    failure_reader, failure_writer = os.pipe()

    def set_up_and_report() -> None:
        try:
            _set_up_with_retries(job, environment_name)
        except Exception as error:
            failure = codec.dumps(create_failure(error, job.cache_directory))
            with suppress(OSError):
                write_atomically(job.state.get_setup_failure_file(environment_name), failure)
            os.write(failure_writer, failure)

    run_detached(set_up_and_report, job.state.log_file, pass_fds=(lock_descriptor, failure_writer))
    os.close(failure_writer)
    readable, _, _ = select.select([failure_reader], [], [], _SLOW_SETUP_SECONDS)
    if not readable:
        log_message(
            f"tasks are waiting for the install on {job.node_name}; see {job.state.log_file} there"
        )
    with open(failure_reader, "rb") as pipe:
        failure = pipe.read()
    if failure:
        raise decode_setup_error(failure)
