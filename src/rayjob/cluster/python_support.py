"""Uses uv to find a project's Python version, and whether Ray has a wheel for it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from rayjob.config.loader import Config
from rayjob.config.project import Pyproject, get_script
from rayjob.errors import ConfigError, RayjobError
from rayjob.process import CommandError, find_uv, run_command

_CANDIDATE_PYTHONS = [f"3.{minor}" for minor in range(15, 9, -1)]
_UV_RESOLUTION_FAILURE = "No solution found"
_PRINT_VERSION_AND_EXECUTABLE = (
    "import platform, sys; print(platform.python_version(), sys._base_executable, end='')"
)


class PythonInterpreter(NamedTuple):
    executable: str
    """The real path of the base interpreter, outside any virtual environment."""
    version: str


class MissingRayError(ConfigError):
    """Ray has no wheel for the project's Python."""

    def explains(self, error: RayjobError) -> bool:
        """Return whether `error` is uv's report that it cannot resolve Ray."""
        mentions_ray = "ray" in error.message.replace("`", " ").split()
        return _UV_RESOLUTION_FAILURE in error.message and mentions_ray


def find_project_python(config: Config) -> PythonInterpreter:
    """Return the interpreter that `uv run` uses."""
    project = config.optional_project
    script = get_script(project) if project else None
    request = ["--script", str(script.path)] if script else []
    if os.environ.get("UV_PYTHON"):
        # `uv run` reads this variable, but `uv python find` (0.14) does not.
        request = [os.environ["UV_PYTHON"]]
    fix = "install one with `uv python install`"
    path = run_command(find_uv(), "python", "find", *request, cwd=config.directory, fix=fix).strip()
    output = run_command(path, "-I", "-c", _PRINT_VERSION_AND_EXECUTABLE, cwd=config.directory)
    version, _, base_executable = output.partition(" ")
    return PythonInterpreter(os.path.realpath(base_executable), version)


def find_missing_ray(
    config: Config, ray_version: str | None = None, preferred_python: str | None = None
) -> MissingRayError | None:
    """Return an error if the indexes have Ray only for other Pythons than the project's.

    Return None if uv cannot determine that, for example because the indexes are unreachable.
    """
    requirement = f"ray=={ray_version}" if ray_version else "ray>=2.47"
    preferred = [_get_minor_version(preferred_python)] if preferred_python else []
    with suppress(CommandError):
        interpreter = find_project_python(config)
        current = _get_minor_version(interpreter.version)
        for candidate in dict.fromkeys([current, *preferred, *_CANDIDATE_PYTHONS]):
            if not _has_wheel(config, interpreter, requirement, candidate):
                continue
            if candidate == current:
                return None
            ray = f"Ray {ray_version}" if ray_version else "Ray"
            return MissingRayError(
                f"{ray} has no wheel for Python {current}, which this project uses, so neither "
                "`uv run` nor the `local` cluster can install it",
                _describe_python_switch(config, candidate),
            )
    return None


@contextmanager
def explain_missing_ray(config: Config, ray_version: str | None = None) -> Iterator[None]:
    """Replace the block's error with a `MissingRayError` if that applies."""
    try:
        yield
    except RayjobError as error:
        raise find_missing_ray(config, ray_version) or error from None


def _has_wheel(
    config: Config, interpreter: PythonInterpreter, requirement: str, python_version: str
) -> bool:
    args = ["pip", "compile", "-", "--no-deps", "--no-sources", "--only-binary=ray"]
    args += [f"--python={interpreter.executable}", f"--python-version={python_version}"]
    env = {"UV_HTTP_RETRIES": "0"}
    try:
        run_command(find_uv(), *args, cwd=config.directory, stdin=requirement, env=env)
    except CommandError as error:
        if _UV_RESOLUTION_FAILURE not in error.output:
            raise
        return False
    return True


def _describe_python_switch(config: Config, python_version: str) -> str:
    """Return the steps that move the project to `python_version`.

    `requires-python` comes first, because uv rejects a pin that it does not allow.
    """
    project = config.optional_project
    script = get_script(project) if project else None
    if script:
        return f'set `requires-python = "=={python_version}.*"` in the header of {script.filename}'

    steps = []
    pyprojects = map(Pyproject.read, project.root.member_directories) if project else []
    paths = [
        os.path.relpath(pyproject.path)
        for pyproject in pyprojects
        if not _allows_python(pyproject, python_version)
    ]
    if paths:
        steps.append(f'set `requires-python = ">={python_version}"` in {" and ".join(paths)}')
    if os.environ.get("UV_PYTHON"):
        steps.append("unset UV_PYTHON")
    pin_step = f"run `uv python pin {python_version}`"
    steps.append(f"{pin_step} and `uv lock`" if project else pin_step)
    return ", then ".join(steps)


def _allows_python(pyproject: Pyproject, python_version: str) -> bool:
    requires_python = str(pyproject.get_table("project").get("requires-python", ""))
    try:
        return f"{python_version}.99" in SpecifierSet(requires_python)
    except InvalidSpecifier:
        return False


def _get_minor_version(version: str) -> str:
    return ".".join(version.split(".")[:2])
