"""The launcher's entry point, which dispatches on its first argument.

The job's entrypoint passes `-- COMMAND`; the command is there only for display. Every other
invocation passes `MODE STATE_NAME GCS_ADDRESS [ARGUMENTS]`. Each mode imports only its own modules,
to keep the start of a worker fast.

`rayjob shell --in` runs the launcher of an existing job, which may be of another release, so
`--worker` and the modes that end in `-image` must keep their names and arguments.
"""

from __future__ import annotations

import os
import site
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ..protocol import codec
from ..protocol.spec import SUBMIT_TIME_KEY, get_manifest_suffix
from ..protocol.standby import STANDBY_METADATA
from . import ray_internals
from .context import JobContext
from .errors import create_failure


def main(ray_working_dir: str) -> None:
    mode, *arguments = sys.argv[1:]
    in_image = mode.endswith("-image")
    if not in_image:
        _add_node_python_path()
    if mode == "--":
        _run_entrypoint(Path(ray_working_dir))
        return

    state_name, gcs_address, *arguments = arguments
    job = JobContext(Path(ray_working_dir), state_name, gcs_address)
    try:
        _run_mode(job, mode, arguments)
    except Exception as error:
        failure = codec.dumps(create_failure(error, job.cache_directory))
        if in_image:
            with suppress(OSError):
                job.state.get_image_failure_file(arguments[0]).write_bytes(failure)
        else:
            os.write(1, b"\n" + failure)  # `parse_launcher_result` reads the last line.
        sys.exit(1)


def _add_node_python_path() -> None:
    """Restore the node's PYTHONPATH, which -E ignores, and its user's site-packages.

    A worker's launcher has the job's PYTHONPATH and HOME.
    """
    node_env = ray_internals.read_raylet_file("environ")
    sys.path += [path for path in node_env.get("PYTHONPATH", "").split(":") if path]
    if site.ENABLE_USER_SITE and node_env.get("HOME") not in (None, os.environ.get("HOME")):
        user_base = node_env.get("PYTHONUSERBASE") or f"{node_env['HOME']}/.local"
        user_site = site.getusersitepackages().replace(site.getuserbase(), user_base)
        if user_site not in sys.path:
            sys.path.insert(1, user_site)


def _run_entrypoint(ray_working_dir: Path) -> None:
    config = ray_internals.JobConfig.from_environment()
    state_name = ray_working_dir.name
    if SUBMIT_TIME_KEY not in config.metadata:
        state_name += get_manifest_suffix(config.submission_id)
    job = JobContext(ray_working_dir, state_name, os.environ["RAY_ADDRESS"])

    if STANDBY_METADATA.items() <= config.metadata.items():
        from .standby import wait_for_activation

        config = wait_for_activation(job, config)
        job = JobContext(ray_working_dir, state_name, job.gcs_address)
    if job.spec.queue:
        from .controller.scheduler import run_controller

        run_controller(job, job.spec.queue, config.submission_id)
    system_job = job.spec.system_job
    if system_job:
        from .system_job_cleanup import start_cleanup

        start_cleanup(job, system_job, config.submission_id)
    if system_job and not system_job.is_exec:
        from .system_jobs import run_system_driver

        run_system_driver(job, system_job, config)
    else:
        from .run.driver import run_driver

        run_driver(job, config)


def _run_mode(job: JobContext, mode: str, arguments: Sequence[str]) -> None:
    if mode == "--worker":
        from .run.worker import start_worker

        start_worker(job, arguments)
    elif mode == "--set-up-node":
        from .run.driver import set_up_this_node

        set_up_this_node(job)
    elif mode == "--system-job":
        from .system_jobs import run_on_node

        run_on_node(job, *arguments)
    elif mode == "--init-in-image":
        from .run.process_tree import run_as_container_init

        run_as_container_init(arguments)
    elif mode in ("--check-image", "--install-in-image"):
        _set_up_in_image(job, arguments, install=mode == "--install-in-image")
    else:
        raise ValueError(f"unknown launcher mode {mode!r}")


def _set_up_in_image(job: JobContext, arguments: Sequence[str], *, install: bool) -> None:
    """Check the image's Ray and Python against the host's and, if `install`, install the job."""
    from .install import containers, setup

    environment_name, image_id, host_ray_version, host_python_version = arguments
    containers.check_image_versions(job, host_ray_version, host_python_version)
    if install:
        job.state.worker_script_file.write_text(str(ray_internals.get_worker_script()))
        setup.install_job(job, environment_name, image_id)
