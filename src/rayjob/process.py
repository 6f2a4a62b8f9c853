"""The client's subprocess runner, for uv and git."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path

from rayjob.cache import get_file_signature, get_value, set_value
from rayjob.errors import BuildError

NESTED_VARIABLE = "RAYJOB_NESTED"
"""Set for every child process, so that the build hook does not bundle a second time."""

_MIN_UV_RELEASE = [0, 10]
_MAX_STDERR_LINES = 40
_DROPPED_VARIABLES = re.compile(
    # These would point uv or git to another project, or prevent uv from checking the lock.
    r"UV_(FROZEN|LOCKED|(NO_)?PROJECT|WORKING_DIR(ECTORY)?|SYSTEM_PYTHON|ISOLATED)|VIRTUAL_ENV"
    r"|GIT_(DIR|WORK_TREE|INDEX_FILE)"
    # rayjob's settings select the job's packages.
    r"|UV_((NO_)?DEV|NO_(GROUP|DEFAULT_GROUPS|EDITABLE)|(NO|ONLY)_INSTALL_\w+)"
    # `uv run` does not read these, and `uv build` and `uv pip` would.
    r"|UV_((BUILD_)?CONSTRAINT|OVERRIDE|EXCLUDE|REQUIRE_HASHES|TORCH_BACKEND)"
)


class CommandError(BuildError):
    def __init__(self, failure: str, output: str, fix: str) -> None:
        super().__init__(f"{failure}:\n{output}", fix)
        self.output = output


def run_command(
    *command: str | Path,
    cwd: Path,
    failure: str = "",
    fix: str = "",
    env: Mapping[str, str] | None = None,
    stdin: str = "",
) -> str:
    """Run `command` and return its stdout. On failure, raise CommandError with its stderr."""
    failure = failure or f"`{Path(command[0]).name} {command[1]}` failed"
    try:
        completed = subprocess.run(
            command,
            cwd=cwd,
            env={**get_child_environment(), NESTED_VARIABLE: "1", "NO_COLOR": "1", **(env or {})},
            input=stdin.encode(),
            capture_output=True,
        )
    except OSError as error:
        raise CommandError(failure, str(error), f"install {Path(command[0]).name}") from error
    if completed.returncode:
        lines = completed.stderr.decode(errors="replace").strip().splitlines()
        raise CommandError(
            failure, "\n".join(f"  {line}" for line in lines[-_MAX_STDERR_LINES:]), fix
        )
    return os.fsdecode(completed.stdout)


def get_child_environment() -> dict[str, str]:
    """Return the environment variables for a child process, valid in any working directory."""
    env = {
        name: value for name, value in os.environ.items() if not _DROPPED_VARIABLES.fullmatch(name)
    }
    for name in ("UV_CONFIG_FILE", "UV_CACHE_DIR", "SSL_CERT_FILE", "SSL_CLIENT_CERT", "NETRC"):
        if env.get(name):
            env[name] = os.path.abspath(env[name])
    if env.get("SSL_CERT_DIR"):
        directories = filter(None, env["SSL_CERT_DIR"].split(os.pathsep))
        env["SSL_CERT_DIR"] = os.pathsep.join(map(os.path.abspath, directories))
    return env


@cache
def find_uv() -> str:
    """Return the user's uv, which wrote the lock, or else rayjob's own dependency.

    The user's is the one that started rayjob, or else the one on PATH, if it is recent enough.
    """
    path = shutil.which(os.environ.get("UV", "")) or shutil.which("uv")
    if path:
        with suppress(CommandError, OSError):
            path = _resolve_shim(os.path.abspath(path))
            if _get_uv_release(path) >= _MIN_UV_RELEASE:
                return path
    from uv import find_uv_bin

    return find_uv_bin()


def _resolve_shim(path: str) -> str:
    """Return the executable behind a version manager's shim, which depends on the directory."""
    with open(path, "rb") as file:
        if file.read(2) != b"#!" and Path(path).resolve().name == "uv":
            return path
    flags = ("--no-project", "--no-config", "--python", sys.executable)
    return run_command(path, "run", *flags, "printenv", "UV", cwd=Path.cwd()).rstrip("\n")


def _get_uv_release(path: str) -> list[int]:
    key = (path, get_file_signature(os.stat(path)))
    release = get_value("uv-releases", key)
    if release is None:
        output = run_command(path, "--version", cwd=Path("/"))
        release = [int(number) for number in re.findall(r"\d+", output)[:2]]
        set_value("uv-releases", key, release)
    return list(release)
