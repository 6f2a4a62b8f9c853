"""Generates the script that starts each process of a job: `sh SCRIPT driver|worker COMMAND`.

The script is POSIX sh, since it also runs in images. It normally uses only builtins, since every
worker runs it.
"""

from __future__ import annotations

import json
import os
import shlex
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from ...protocol import events
from ...protocol.filesystem import write_atomically
from ...protocol.spec import ATTEMPT_VARIABLE
from .. import process_tag, ray_internals, secrets
from ..context import ENV_PLACEHOLDER, JobContext
from .editable import read_setup_lines
from .env_vars import RESERVED_ENV_VARS, has_empty_placeholder
from .environment import get_ray_version

VENV_TOKEN = "\0venv\0"
"""In a variable's value, stands for the path of the process's virtual environment."""
_UV_TARGET_ENV_VARS = ("UV_PYTHON", "UV_SYSTEM_PYTHON")
_SCRIPT_HEADER_SIZE = 1000


def write_start_script(
    job: JobContext, path: Path, environment_name: str, venv: Path, env_vars: Mapping[str, str]
) -> None:
    """Write the start script to `path`, after the files that it and the site hook read."""
    _write_import_paths(job, environment_name, venv)
    launcher_fields = [sys.path[0], str(job.ray_working_dir), job.state_name, job.gcs_address]
    _write_fields(job.state.launcher_file, launcher_fields)
    venv_link = job.state.get_venv_link(environment_name)
    venv_link.unlink(missing_ok=True)
    venv_link.symlink_to(venv)

    export_lines = _render_exports(env_vars)
    if job.spec.secrets_upload:
        # Secret values may be stored only in the secrets directory.
        exports_path = job.secrets_directory / "variables"
        _write_lines(exports_path, export_lines)
        export_lines = [f". {_quote(exports_path)} || exit"]

    lines = [
        f": >{_quote(job.state.usage_lock)}",
        f"_venv={_quote(venv)} _cwd={_quote(job.cwd)}",
        *_render_uv_settings(),
        'if [ -n "$RAYJOB_DRIVER" ]; then',
        f'. {_quote(job.state.get_driver_script_link(""))}"$RAYJOB_DRIVER" || exit',
        "else",
        *export_lines,
        "fi",
        *_render_pythonpath_filter(job),
        *_render_activation(job),
        "_role=$1; shift",
        f'[ "$_role" != worker ] || {process_tag.get_worker_tag_command(job.state_name)}',
    ]
    if not job.spec.preload and job.spec.auto_preload is None and not job.spec.image:
        (job.state.directory / "imports").touch()  # This enables `site_hook.ImportTimer`.
    # In a container, the fork server would not outlive the process that starts it.
    if (job.spec.preload or job.spec.auto_preload) and not job.spec.image:
        config_path = _write_preload_config(job, venv)
        lines.append(_render_preload_dispatch(job, venv, config_path))
    lines.append('exec "$@"')
    _write_lines(path, lines)


def render_driver_script(env_vars: Mapping[str, str | None], cwd: Path) -> bytes:
    """Return what the start script runs in place of the job's exports, for a driver's workers."""
    return _join_lines([*_render_exports(env_vars), f"_cwd={_quote(cwd)}"])


def _join_lines(lines: Iterable[str]) -> bytes:
    return os.fsencode("".join(f"{line}\n" for line in lines))


def _write_lines(path: Path, lines: Iterable[str]) -> None:
    write_atomically(path, _join_lines(lines))


def _write_fields(path: Path, fields: Iterable[str | Path]) -> None:
    write_atomically(path, b"\0".join(map(os.fsencode, fields)))


def _write_import_paths(job: JobContext, environment_name: str, venv: Path) -> None:
    """Write the job's directories and the editable setup lines."""
    import_paths = job.spec.environments[environment_name].import_paths
    fields: list[str | Path] = [
        job.job_directory,
        job.cwd,
        *(job.job_directory / path for path in import_paths),
        *read_setup_lines(job, venv),
    ]
    _write_fields(job.state.get_import_paths_file(venv), fields)


def _render_uv_settings() -> list[str]:
    """Return lines that point uv at the job's environment instead of the node's own packages."""
    resets = [
        f'[ "${name}" != {_quote(os.environ[name])} ] || unset {name}'
        for name in _UV_TARGET_ENV_VARS
        if name in os.environ
    ]
    return [*resets, 'export UV_PROJECT_ENVIRONMENT="$_venv" UV_NO_SYNC=1']


def _render_exports(env_vars: Mapping[str, str | None]) -> list[str]:
    """Return lines that set `env_vars`, except those that a worker's task has overridden."""
    lines = [f"_job_path={_quote_value(env_vars.get('PYTHONPATH') or '')}"]
    if "HOME" in env_vars and "RAY_AUTH_TOKEN_PATH" not in os.environ:
        # Ray looks for the node's token in the home directory, which the job has changed.
        token_path = ray_internals.get_default_token_path()
        if os.path.exists(token_path):
            lines.append(f"export RAY_AUTH_TOKEN_PATH={_quote(token_path)}")
    placeholder = _quote(ENV_PLACEHOLDER)
    for name, value in env_vars.items():
        if name.isidentifier() and name not in RESERVED_ENV_VARS:
            action = f"unset {name}" if value is None else f"export {name}={_quote_value(value)}"
            # This matches in the driver, and if the variable is unset or ends in the placeholder.
            default = ":-" if has_empty_placeholder(name) else "-"
            subject = f"$1${{{name}{default}{placeholder}}}"
            lines.append(f"case {subject} in driver*|*{placeholder}) {action} ;; esac")
    return lines


def _render_pythonpath_filter(job: JobContext) -> list[str]:
    """Return lines that replace the uploads and the node's paths in PYTHONPATH with the job's.

    Ray puts every upload on PYTHONPATH, and appends the node's own value.
    """
    node_paths = ray_internals.read_raylet_file("environ").get("PYTHONPATH", "").split(":")
    hidden_paths = dict.fromkeys(["", job.ray_working_dir, *node_paths, *job.uploads.directories])
    patterns = "|".join([*map(_quote, hidden_paths), "*/py_modules_files/*rayjob_data_*"])
    return [
        "_remaining=$PYTHONPATH: _filtered=",
        'while [ -n "$_remaining" ]; do',
        "  _item=${_remaining%%:*}",
        f"  case $_item in {patterns}) ;; *) _filtered=$_filtered$_item: ;; esac",
        "  _remaining=${_remaining#*:}",
        "done",
        'PYTHONPATH=$_filtered$_job_path; export PYTHONPATH="${PYTHONPATH%:}"',
        '[ -n "$PYTHONPATH" ] || unset PYTHONPATH',
    ]


def _render_activation(job: JobContext) -> list[str]:
    """Return lines that activate the environment, and change to the job's working directory."""
    return [
        'export VIRTUAL_ENV="$_venv"',
        'case :$PATH: in *":$_venv/bin:"*) ;; *) export PATH="$_venv/bin:$PATH" ;; esac',
        f"export RAYJOB_JOB={_quote(job.state.directory)}; unset RAYJOB_START RAYJOB_DRIVER",
        f"export RAYJOB_COMMIT={_quote(job.spec.commit)}",
        f"export {ATTEMPT_VARIABLE}={job.spec.attempt_number}",
        'export RAYJOB_RAYLET="${RAY_RAYLET_PID:-$RAYJOB_RAYLET}"',
        # A task that has its own working_dir stays in it.
        f"case $PWD in {_quote(job.ray_working_dir)}) ;; */working_dir_files/*) _cwd= ;; esac",
        '[ -n "$_cwd" ] || { _cwd=.; unset RAYJOB_IMPORT_PATH; }',
        # The driver may have deleted the directory in which it called `ray.init`.
        '[ -d "$_cwd" ] || command -p mkdir -p "$_cwd"',
        'cd "$_cwd" || exit',
    ]


def _write_preload_config(job: JobContext, venv: Path) -> Path:
    from ..preload.client import PreloadConfig

    # Every worker imports Ray, so it is preloaded if its version allows that.
    can_preload_ray = ray_internals.can_preload_ray(get_ray_version())
    ray_modules = ["ray"] if can_preload_ray else []
    profile = None
    if job.spec.auto_preload:
        from .preload_profile import prepare_profile

        profile = prepare_profile(job, venv, can_preload_ray)
    config = PreloadConfig(
        socket_directory=str(job.cache_directory / "preload"),
        modules=[] if profile else [*ray_modules, *job.spec.preload],
        profile=profile,
        can_preload_ray=can_preload_ray,
        secret_names=list(secrets.load_secrets(job).env_vars),
        job_env=job.public_env,
        events_path=str(job.events_path),
        notice_template=events.encode_event(events.Notice("@")).decode(),
    )
    config_path = job.state.get_preload_config_file(venv)
    write_atomically(config_path, json.dumps(config._asdict()).encode())
    return config_path


def _render_preload_dispatch(job: JobContext, venv: Path, config_path: Path) -> str:
    """Return a line that runs a Python command in the fork server, unless stdin is a terminal."""
    from ..preload.client import build_bootstrap_code

    programs = ["python", "python3"]
    if _is_console_script(venv, job.spec.command[0]):
        programs.append(job.spec.command[0])
    patterns = "|".join(map(_quote, programs))
    client_command = shlex.join(
        [str(venv / "bin/python"), "-SE", "-c", build_bootstrap_code("client"), str(config_path)]
    )
    command = f'[ -t 0 ] || exec {client_command} "$_role" "$@"'
    return f"case $1 in {patterns}) {command} ;; esac"


def _is_console_script(venv: Path, program: str) -> bool:
    """Return whether `program` is a script that runs with the Python of `venv`."""
    with suppress(OSError), (venv / "bin" / program).open("rb") as script:
        return os.fsencode(venv / "bin/python") in script.read(_SCRIPT_HEADER_SIZE)
    return False


def _quote_value(value: str) -> str:
    return '"$_venv"'.join(map(shlex.quote, value.split(VENV_TOKEN)))


def _quote(value: object) -> str:
    return shlex.quote(str(value))
