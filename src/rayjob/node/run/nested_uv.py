"""Decides which uv commands may run inside a job.

The start script makes the job's environment uv's project environment, and sets UV_NO_SYNC. So
`uv run` starts its command there, and ignores whatever would have selected other packages.
`boot/installer_guard.py` calls this module when uv queries the environment's Python, and so
does the environment's own `uv` script.
"""

from __future__ import annotations

import os
import re
import shutil
import signal
import sys
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NoReturn

from ...protocol.events import Failure
from ..boot.installer_guard import UNCACHED_PYTHON, is_enabled
from ..context import JobContext
from ..errors import SetupError
from ..install.setup import get_environment_name

_SUBCOMMANDS = ("pip", "run", "sync", "add", "remove", "venv", "tool")
_ALLOWED_SWITCHES = re.compile(
    r"-[qvnms]+|--(locked|frozen|(in)?exact|check|active|offline|quiet|verbose|module|script"
    r"|compile-bytecode|native-tls|system-certs|no-(sync|dev|default-groups|project|progress|cache"
    r"|config|env-file|editable|install-project|python-downloads))"
)
_ALLOWED_VALUE_FLAGS = re.compile(
    r"--(env-file|directory|project|color|cache-dir|link-mode|no-extra|no-group)"
)
_SELECTION_FLAGS = ("--extra", "--group", "--package")
_PYTHON_FLAGS = ("-p", "--python")
_CHECKED_FLAGS = _SELECTION_FLAGS + _PYTHON_FLAGS
_VENV_VALUE_FLAGS = re.compile(r"-p|--(python|prompt|link-mode|directory|project|color|cache-dir)")
_PROJECT_TABLE = re.compile(rb"(?m)^\s*\[(project|tool\.uv\.workspace)\]")


def check_uv_command(job: JobContext, argv: Sequence[str]) -> Failure | None:
    """Return why uv's `argv` would not do what it does in a checkout, or None if it would."""
    subcommand = next((argument for argument in argv if argument in _SUBCOMMANDS), None)
    if not _is_project_environment():
        return None
    if subcommand == "venv":
        return _check_venv_arguments(argv[argv.index("venv") + 1 :])
    if subcommand != "run":
        return None
    arguments = list(argv[1:])
    arguments.remove("run")
    if is_enabled(os.environ.get("UV_ISOLATED", "")):
        arguments.insert(0, "--isolated")
    return _check_selection(job, arguments)


def parse_flags(arguments: Sequence[str]) -> list[tuple[str, str]]:
    """Return the flags of `uv run` with their values, up to the command or an unknown flag."""
    remaining = list(arguments)
    flags = []
    while remaining and remaining[0].startswith("-") and remaining[0] not in ("-", "--"):
        flag, separator, value = remaining.pop(0).partition("=")
        takes_value = flag in _CHECKED_FLAGS or _ALLOWED_VALUE_FLAGS.fullmatch(flag)
        if takes_value and not separator and remaining:
            value = remaining.pop(0)
        flags.append(("--group", "dev") if flag == "--dev" else (flag, value))
    return flags


def check_run_flags(
    flags: Sequence[tuple[str, str]], selections: Collection[str]
) -> Failure | None:
    """Return a failure for the first flag that requests what the environment may not have."""
    for flag, value in flags:
        if flag in _SELECTION_FLAGS:
            names = (re.sub(r"[-_.]+", "-", name).lower() for name in value.split(","))
            is_allowed = all(f"{flag}={name}" in selections for name in names)
        elif flag in _PYTHON_FLAGS:
            version = ".".join(map(str, sys.version_info[:3]))
            is_own_version = f"{version}.".startswith(f"{value.removeprefix('python')}.")
            is_allowed = is_own_version or f"{value}/".startswith(f"{sys.prefix}/")
        else:
            is_allowed = any(
                pattern.fullmatch(flag) for pattern in (_ALLOWED_SWITCHES, _ALLOWED_VALUE_FLAGS)
            )
        if not is_allowed:
            option = f"{flag} {value}" if flag in _CHECKED_FLAGS else flag
            return Failure(
                f"uv's `{option}` cannot change the job's environment",
                f"submit the job as `rayjob submit -- uv run {option} ...`; inside the job, "
                "uv accepts only the extras, groups and package that it was submitted with",
            )
    return None


def exec_uv(job: JobContext, arguments: Sequence[str]) -> NoReturn:
    """Run uv. This is the environment's `uv`, for which the job's project is already synced."""
    if list(arguments[:1]) == ["sync"] and _is_project_environment():
        failure = _check_selection(job, arguments[1:])
        sys.exit(f"rayjob: {failure}" if failure else 0)
    # Skip this script, and its copy in any other environment of rayjob's.
    directories = [
        path for path in os.get_exec_path() if not os.path.exists(f"{path}/../{UNCACHED_PYTHON}")
    ]
    executable = shutil.which("uv", path=os.pathsep.join(directories)) or _fetch_uv(job)
    # Python ignores these signals, and uv's command would inherit that.
    for signal_number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(signal_number, signal.SIG_DFL)
    os.execv(executable, [executable, *arguments])


def _fetch_uv(job: JobContext) -> str:
    from ..install.dependencies import read_environment
    from ..install.node_config import apply_node_config
    from ..install.uv import get_pinned_uv

    environment = read_environment(job, job.spec.environments[get_environment_name(job)])
    try:
        with apply_node_config(environment):
            return get_pinned_uv(job, environment.installer)
    except SetupError as error:
        sys.exit(f"rayjob: {error}")


def _is_project_environment() -> bool:
    project_environment = os.environ.get("UV_PROJECT_ENVIRONMENT") or "/"
    return os.path.realpath(project_environment) == os.path.realpath(sys.prefix)


def _check_selection(job: JobContext, arguments: Sequence[str]) -> Failure | None:
    flags = parse_flags(arguments)
    selections = job.spec.selections.get(get_environment_name(job), ())
    return check_run_flags(flags, selections) or _check_project(job, dict(flags))


def _check_venv_arguments(arguments: Sequence[str]) -> Failure | None:
    for previous, argument in zip(["", *arguments], arguments):
        if not argument.startswith("-") and not _VENV_VALUE_FLAGS.fullmatch(previous):
            return None
    return Failure(
        "`uv venv` would replace the job's environment, which other jobs on this node share",
        "remove that command, or name a directory: `uv venv .venv`",
    )


def _check_project(job: JobContext, flags: Mapping[str, str]) -> Failure | None:
    """Return a failure if uv's project is not the job's. This process has uv's directory."""
    if "--no-project" in flags or "--package" in flags:
        return None
    start = Path(flags.get("--project") or os.environ.get("UV_PROJECT") or ".").resolve()
    for directory in (start, *start.parents):
        content = _read_pyproject(directory)
        if not _PROJECT_TABLE.search(content):
            continue
        # A task's own `working_dir` has a copy of the file.
        if content == _read_pyproject(job.project_directory):
            return None
        return Failure(
            f"this uv command is for the project in {directory}, but the environment is that of "
            f"{job.spec.project_name}",
            "run the program without uv; or, to give that project its own environment, "
            "`unset UV_PROJECT_ENVIRONMENT UV_NO_SYNC` first",
        )
    return None


def _read_pyproject(directory: Path) -> bytes:
    path = directory / "pyproject.toml"
    return path.read_bytes() if path.is_file() else b""
