"""A job's environment variables. Its command and workers get them; Ray's supervisor does not."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

from .. import ray_internals, secrets
from ..context import ENV_PLACEHOLDER, JobContext

RESERVED_ENV_VARS = ("PYTHONPATH", "RAY_ADDRESS")
"""Never set verbatim: Ray extends PYTHONPATH, and RAY_ADDRESS must name the job's own cluster."""
SEARCH_PATH_ENV_VARS = ("PATH", "LD_LIBRARY_PATH")
"""A worker needs the node's values of these until its start script runs."""
_MAX_RAY_VALUE_LENGTH = 1000


def get_job_env_vars(job: JobContext) -> dict[str, str]:
    """Return all the job's environment variables, including secrets."""
    return {**job.public_env, **secrets.load_secrets(job).env_vars}


def get_worker_env_vars(job: JobContext) -> dict[str, str]:
    """Return the `env_vars` for the workers' runtime_env, where a task can override them.

    Ray logs these values, expands `$` in them, and needs the node's PATH to start a worker. Any
    value that this would expose or alter is passed as a placeholder, which the start script fills.
    """
    env_vars = create_placeholders(job.public_env)
    for name, value in job.spec.env.items():
        if name in env_vars and name not in SEARCH_PATH_ENV_VARS and _is_safe_for_ray(value):
            env_vars[name] = value
    return env_vars | create_placeholders(secrets.load_secrets(job).env_vars)


def create_placeholders(names: Iterable[str]) -> dict[str, str]:
    """Return the `env_vars` that make the start script set the variables `names`."""
    return {name: _get_placeholder(name) for name in names if name not in RESERVED_ENV_VARS}


def has_empty_placeholder(name: str) -> bool:
    """Return whether every program would warn about ENV_PLACEHOLDER as the value of `name`."""
    return name in ("LD_PRELOAD", "LANG") or name.startswith("LC_")


def restore_node_env_vars(job: JobContext) -> list[str]:
    """Undo `get_worker_env_vars` in `os.environ`, and return the names that were restored.

    In a worker's launcher, Ray and the container engine need the node's values. A variable that
    the task has overridden is not restored.
    """
    node_env = ray_internals.read_raylet_file("environ")
    names = [
        name
        for name, value in os.environ.items()
        if value.endswith(ENV_PLACEHOLDER) or value == job.spec.env.get(name)
    ]
    for name in names:
        if name in node_env:
            os.environ[name] = node_env[name]
        elif name == "PATH":
            os.environ[name] = os.environ[name].removesuffix(f":{ENV_PLACEHOLDER}")
        else:
            del os.environ[name]
    return names


@contextmanager
def apply_env_vars(env_vars: Mapping[str, str]) -> Iterator[None]:
    """Add `env_vars` to `os.environ` for the duration of the block.

    The node's PATH is appended to the job's, so that installers and builds still find its programs.
    """
    if "PATH" in env_vars:
        env_vars = {**env_vars, "PATH": env_vars["PATH"] + os.pathsep + os.environ.get("PATH", "")}
    with replace_environ(env_vars):
        yield


@contextmanager
def replace_environ(env_vars: Mapping[str, str | None]) -> Iterator[None]:
    """Set `env_vars` in `os.environ` for the duration of the block. None deletes a variable."""
    original_values = {name: os.environ.get(name) for name in env_vars}
    _update_environ(env_vars)
    try:
        yield
    finally:
        _update_environ(original_values)


def _get_placeholder(name: str) -> str:
    if name in SEARCH_PATH_ENV_VARS:
        return f"${{{name}}}:{ENV_PLACEHOLDER}"
    return "" if has_empty_placeholder(name) else ENV_PLACEHOLDER


def _update_environ(env_vars: Mapping[str, str | None]) -> None:
    for name, value in env_vars.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def _is_safe_for_ray(value: str) -> bool:
    return "$" not in value and value.isascii() and len(value) <= _MAX_RAY_VALUE_LENGTH
