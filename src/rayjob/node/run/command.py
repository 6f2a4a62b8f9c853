"""Builds the invocation of the user's command: its argv, environment and directory."""

from __future__ import annotations

import json
import os
import shutil
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ...protocol.filesystem import write_atomically
from ...protocol.spec import (
    ATTEMPT_VARIABLE,
    JOB_ID_VARIABLE,
    LAUNCHER_DIRECTORY,
    MAIN_ENVIRONMENT,
    UV_RUN_VARIABLE,
    StdinSpec,
    remove_manifest_suffix,
)
from .. import workdir
from ..context import JobContext, JobState
from ..errors import SetupError
from ..install import setup
from ..install.driver_changes import THREAD_COUNT_VARIABLE
from ..install.env_vars import apply_env_vars, get_job_env_vars
from ..ray_internals import JobConfig, get_command_env
from ..results.job_directory import JobDirectory
from . import monitor
from .hints import suggest_package_flag
from .worker_config import configure_workers

_DEVICE_VARIABLE_SUFFIX = "_VISIBLE_DEVICES"
_DISABLE_HISTORY_SOURCE = """\
try: __import__('readline').write_history_file = lambda *_: None
except ImportError: pass
"""


@dataclass(frozen=True)
class Invocation:
    """The arguments of the process that runs the command."""

    argv: list[str]
    env: Mapping[str, str]
    cwd: Path | None = None
    in_container: bool = False


def pin_image(job: JobContext) -> None:
    """Resolve the job's image, if it has one, and export its ID and digests.

    Call this before any other node resolves the image, so that all nodes run the same one.
    """
    if job.spec.image:
        from ..install import containers

        image = containers.get_job_image(job)
        containers.check_driver_gpu(job, image)
        os.environ[containers.IMAGE_ENV_VAR] = " ".join([image.id, *image.digests])


def prepare_driver_command(job: JobContext, config: JobConfig) -> Invocation:
    """Set up this node for the job, and return the invocation of its command."""
    if job.spec.uv_run:
        return _prepare_uv_run(job, config)
    environment_name = setup.get_environment_name(job)
    setup.set_up_in_foreground(job, environment_name)

    env = _create_driver_env(job, config.job_id, config)
    devices = {name: value for name, value in env.items() if name.endswith(_DEVICE_VARIABLE_SUFFIX)}
    driver_config = json.dumps([config.runtime_env, devices])
    write_atomically(job.state.driver_config_file, driver_config.encode())
    env.update(_prepare_terminal_env(job, env))
    return _build_invocation(job, environment_name, job.spec.command, job.spec.stdin, env)


def prepare_exec_command(
    exec_job: JobContext, job_id: str, run_id: str, config: JobConfig
) -> Invocation:
    """Return an invocation of `exec_job`'s command like that of the driver of the run `run_id`.

    It has that driver's directory, environment, variables and devices. This is `rayjob shell --in`.
    """
    job = find_started_job(exec_job, run_id)
    monitor.register_job(job)
    pin_image(job)
    environment_name = setup.get_environment_name(job)
    setup.set_up_in_foreground(job, environment_name)

    runtime_env, devices = json.loads(job.state.driver_config_file.read_bytes())
    env = _create_driver_env(job, job_id, replace(config, runtime_env=runtime_env))
    env = {name: value for name, value in env.items() if not name.endswith(_DEVICE_VARIABLE_SUFFIX)}
    env.update(devices)
    env.update(_prepare_terminal_env(exec_job, env))
    return _build_invocation(job, environment_name, exec_job.spec.command, exec_job.spec.stdin, env)


def find_started_job(exec_job: JobContext, run_id: str) -> JobContext:
    """Return the run `run_id`, whose driver must have started on this node."""
    job_directory = JobDirectory.find_by_run_id(exec_job, run_id)
    record = job_directory.read_record() if job_directory else None
    state = JobState(Path(record.state_directory)) if record else None
    if not state or not state.driver_config_file.exists():
        raise SetupError("that job has not started its command on this node", "wait until it has")
    state_name = state.directory.name
    ray_working_dir = exec_job.ray_working_dir.with_name(remove_manifest_suffix(state_name))
    return JobContext(ray_working_dir, state_name, exec_job.gcs_address)


def _create_driver_env(job: JobContext, job_id: str, config: JobConfig) -> dict[str, str]:
    return {
        **get_command_env(),
        **configure_workers(job, job_id, config).to_environment(),
        JOB_ID_VARIABLE: job_id,
        THREAD_COUNT_VARIABLE: os.environ.get("OMP_NUM_THREADS", ""),
    }


def _prepare_terminal_env(job: JobContext, env: Mapping[str, str]) -> dict[str, str]:
    """Return the variables to add to `env` if the job's command runs in a terminal."""
    stdin_spec = job.spec.stdin
    if not stdin_spec or not stdin_spec.is_terminal:
        return {}
    job.create_secrets_directory()
    startup_script = job.secrets_directory / "startup.py"
    startup_script.write_text(_DISABLE_HISTORY_SOURCE)
    return {
        "TERM": stdin_spec.term,
        "PS1": "rayjob:\\W\\$ ",
        # By default, Ray makes `breakpoint()` wait for a remote debugger.
        "PYTHONBREAKPOINT": "",
        "RAY_DEBUG": env.get("RAY_DEBUG", "legacy"),
        # Shells and Python must not save the input, which may contain secrets.
        "HISTFILE": os.devnull,
        "LESSHISTFILE": os.devnull,
        "PYTHON_HISTORY": os.devnull,
        "PYTHONSTARTUP": str(startup_script),
        "IPYTHONDIR": str(job.secrets_directory),
    }


def _build_invocation(
    job: JobContext,
    environment_name: str,
    command: Sequence[str],
    stdin_spec: StdinSpec | None,
    env: Mapping[str, str],
) -> Invocation:
    """Return the invocation that runs `command` through the environment's start script."""
    start_script = setup.get_start_script_path(job, environment_name)
    script_argv = [str(start_script), "driver", *command]
    if job.spec.image:
        return _build_container_invocation(job, script_argv, stdin_spec, env)
    _check_program_exists(job, environment_name, command[0])
    return Invocation(["/bin/sh", *script_argv], env, job.ray_working_dir)


def _build_container_invocation(
    job: JobContext,
    script_argv: Sequence[str],
    stdin_spec: StdinSpec | None,
    env: Mapping[str, str],
) -> Invocation:
    from ..install import containers

    image = containers.get_job_image(job)
    container_name = f"rayjob-{os.urandom(6).hex()}"
    flags = [f"--name={container_name}"]
    if stdin_spec:
        flags.append("-it" if stdin_spec.is_terminal else "-i")
    containers.remove_container_on_exit(image, container_name)
    init_argv = containers.get_launcher_argv(job, "--init-in-image", "sh", *script_argv)
    argv = containers.build_run_argv(job, image, init_argv, env, flags=flags)
    return Invocation(argv, env, in_container=True)


def _check_program_exists(job: JobContext, environment_name: str, program: str) -> None:
    """Raise SetupError unless the start script would find `program`."""
    venv = job.state.get_venv_link(environment_name).readlink()
    job_path = get_job_env_vars(job).get("PATH", os.environ["PATH"])
    directories = [venv / "bin", *(job.cwd / entry for entry in job_path.split(os.pathsep))]
    name_or_path = str(job.cwd / program) if "/" in program else program
    if not shutil.which(name_or_path, path=os.pathsep.join(map(str, directories))):
        raise SetupError(
            f"`{program}` is not a program in the job's environment",
            suggest_package_flag(job.spec, program)
            or "run a script as `python FILE`; a tool must be among the job's dependencies",
        )


def _prepare_uv_run(job: JobContext, config: JobConfig) -> Invocation:
    """Return an invocation under `uv run`, from which Ray's own hook configures the workers.

    This is the setting `uv-run-runtime-env = true`.
    """
    from ..install.uv import find_installed_uv

    job_env = {**job.public_env, UV_RUN_VARIABLE: "1", "UV_NO_CONFIG": "1"}
    job_env |= {JOB_ID_VARIABLE: config.job_id, "RAYJOB_COMMIT": job.spec.commit}
    job_env[ATTEMPT_VARIABLE] = str(job.spec.attempt_number)
    with apply_env_vars(job_env):
        uv = find_installed_uv()
    if not uv:
        raise SetupError("`uv-run-runtime-env = true` needs a recent uv on the nodes", "install it")

    workdir.populate_workdir(job)
    requirements_file = _write_requirements_file(job)
    argv = [uv, "run", "--quiet", "--no-project", "--python", sys.executable]
    argv += ["--with-requirements", requirements_file, *job.spec.command]

    # Without a `working_dir`, Ray's hook uploads the current directory, which must be complete.
    env_vars = {**config.runtime_env.get("env_vars", {}), **job_env}
    config = config.replace_runtime_env(working_dir=None, py_modules=None, env_vars=env_vars)
    env = {**os.environ, **job_env, **config.to_environment()}
    env["RAY_RUNTIME_ENV_IGNORE_GITIGNORE"] = "1"
    return Invocation(argv, env, job.cwd)


def _write_requirements_file(job: JobContext) -> str:
    """Write the main environment's requirements, and return the path relative to `job.cwd`."""
    from ...protocol.markers import MarkerEnvironment
    from ..install import dependencies, plan

    environment = dependencies.read_environment(job, job.spec.environments[MAIN_ENVIRONMENT])
    markers = MarkerEnvironment.from_current_interpreter()
    requirements = [
        _extract_distribution(job, package.wheel or "")
        for package in environment.packages
        if markers.requires_package(package)
    ]
    for pin, file in plan.select_files(environment, markers):
        if file.path:
            requirements.append(_extract_distribution(job, file.path))
        else:
            fragment = f"#subdirectory={file.subdirectory}" if file.subdirectory else ""
            requirements.append(f"{pin.name} @ {file.url}{fragment}")

    relative_path = f"{LAUNCHER_DIRECTORY}/pins.txt"
    (job.cwd / LAUNCHER_DIRECTORY).mkdir(exist_ok=True)
    (job.cwd / relative_path).write_text("".join(f"{line}\n" for line in requirements))
    return relative_path


def _extract_distribution(job: JobContext, bundle_path: str) -> str:
    """Copy a distribution from the bundle into `job.cwd`, and return it as a requirement."""
    # uv caches a wheel by its path, so the path includes the hash of the content.
    content_hash = job.uploads.files[bundle_path].sha256[:16]
    filename = bundle_path.rpartition("/")[2]
    relative_path = f"{LAUNCHER_DIRECTORY}/{content_hash}/{filename}"
    job.uploads.extract_file(bundle_path, job.cwd / relative_path)
    return f"./{relative_path}"
