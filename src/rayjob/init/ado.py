"""Converts ado's remote execution context to `[tool.rayjob]` settings."""

import os
import re
import shlex
from pathlib import Path
from typing import Any, Literal

from pydantic import ConfigDict, Field

from rayjob.config.model import StrictModel
from rayjob.config.readers import read_yaml
from rayjob.config.validation import validate_settings
from rayjob.errors import ConfigError

_RAY_PIN = re.compile(r"(?i)ray\s*(?P<extras>\[.*\])?\s*==\s*(?P<version>[\w.]+)")

_Table = dict[str, Any]


def _format_key(field_name: str) -> str:
    camel_case = re.sub(r"_(.)", lambda match: match[1].upper(), field_name)
    return camel_case.replace("Pypi", "PyPI")


class _AdoModel(StrictModel):
    model_config = ConfigDict(alias_generator=_format_key)


class _AdoPortForward(_AdoModel):
    namespace: str
    service_name: str
    local_port: int | None = None


class _AdoExecution(_AdoModel):
    cluster_url: str
    type: Literal["cluster"] = "cluster"
    port_forward: _AdoPortForward | None = None


class _AdoPackages(_AdoModel):
    from_pypi: list[str] = Field(default=[])
    from_source: list[str] = Field(default=[])


class _AdoRuntimeEnv(_AdoModel):
    setup_timeout_seconds: int | None = None
    eager_install: bool | None = None


class _AdoContext(_AdoModel):
    execution_type: _AdoExecution
    packages: _AdoPackages | None = None
    additional_files: list[str] = Field(default=[])
    env_vars: dict[str, str] = Field(default={})
    wait: bool = True
    runtime_env: _AdoRuntimeEnv | None = None


def convert_context(path: Path, project_directory: Path) -> tuple[_Table, _Table]:
    """Convert the context file at `path`. Return the top-level settings and the cluster's."""
    context = validate_settings(_AdoContext, read_yaml(path), str(path))
    packages = context.packages or _AdoPackages()
    settings, cluster = _convert_packages(packages, path, project_directory)
    if context.additional_files:
        settings["additional-files"] = [
            {
                "source": _rebase_path(source, project_directory),
                "target": os.path.basename(os.path.abspath(source)),
            }
            for source in context.additional_files
        ]
    settings |= _convert_run_settings(context)
    return settings, _convert_connection(context.execution_type) | cluster


def suggest_operation_command(project_directory: Path) -> str | None:
    """Return the command that runs the project's first ado operation, if it has one."""
    for pattern in ("*.y*ml", "[!.]*/*.y*ml"):
        for path in sorted(project_directory.glob(pattern)):
            if path.is_file() and re.search(rb"(?m)^operation:", path.read_bytes()):
                relative_path = str(path.relative_to(project_directory))
                return f"ado create operation -f {shlex.quote(relative_path)}"
    return None


def _convert_connection(execution: _AdoExecution) -> _Table:
    forward = execution.port_forward
    if not forward:
        return {"address": execution.cluster_url}
    table: _Table = {"namespace": forward.namespace, "service": forward.service_name}
    if forward.local_port:
        table["local-port"] = forward.local_port
    return {"port-forward": table}


def _convert_packages(
    packages: _AdoPackages, context_path: Path, project_directory: Path
) -> tuple[_Table, _Table]:
    """Return the top-level settings and the cluster's that install `packages`."""
    if not packages.from_pypi and not packages.from_source:
        return {}, {"provided": True}
    cluster: _Table = {}
    requirements = []
    for requirement in packages.from_pypi:
        ray_pin = _RAY_PIN.fullmatch(requirement.strip())
        if ray_pin:
            cluster["ray-version"] = ray_pin["version"]
            if ray_pin["extras"]:
                requirements.append(f"ray{ray_pin['extras']}")
        elif not requirement.endswith(".whl") or "://" in requirement:
            requirements.append(requirement)
        elif os.path.exists(os.path.expanduser(requirement)):
            requirements.append(_rebase_path(requirement, project_directory))
        elif os.path.isabs(requirement):
            cluster.setdefault("cluster-wheels", []).append(requirement)
        else:
            raise ConfigError(
                f"{context_path}: the wheel {requirement} does not exist",
                "run `rayjob init` in the directory where you run ado",
            )

    source_paths = [_rebase_path(path, project_directory) for path in packages.from_source]
    settings = {
        "packages": requirements,
        "from-source": [path for path in source_paths if path != "."],
    }
    return {key: values for key, values in settings.items() if values}, cluster


def _convert_run_settings(context: _AdoContext) -> _Table:
    settings: _Table = {}
    env = dict(context.env_vars)
    uv_run_switch = env.pop("RAY_ENABLE_UV_RUN_RUNTIME_ENV", None)
    if uv_run_switch:
        settings["uv-run-runtime-env"] = uv_run_switch.lower() in ("1", "true")
    if env:
        settings["env"] = env
    if not context.wait:
        settings["wait"] = False
    runtime_env = context.runtime_env or _AdoRuntimeEnv()
    if runtime_env.setup_timeout_seconds is not None:
        settings["setup-timeout"] = runtime_env.setup_timeout_seconds
    if runtime_env.eager_install is not None:
        settings["eager-install"] = runtime_env.eager_install
    return settings


def _rebase_path(path: str, project_directory: Path) -> str:
    """Make one of ado's paths, which start from the current directory, relative to the project."""
    if os.path.isabs(path) or path.startswith("~"):
        return path
    return Path(os.path.relpath(path, project_directory)).as_posix()
