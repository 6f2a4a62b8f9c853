"""Conversion of `ray job submit --runtime-env` to a request. Every field is applied or rejected."""

import os
import re
import shlex
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, Field, model_validator

from rayjob.config.loader import Request
from rayjob.config.model import StrictModel
from rayjob.config.validation import reject_reserved_fields, validate_settings
from rayjob.config.value_types import ModuleName, Name, Text, TimeoutSeconds, VariableName
from rayjob.errors import ConfigError

_WORKING_DIR_REFERENCE = "${RAY_RUNTIME_ENV_CREATE_WORKING_DIR}"
# Ray's installer would read these on the node, and rayjob resolves `packages` on the client.
_INSTALLER_VARIABLE = re.compile(
    r"(PIP|UV)_(INDEX|EXTRA_INDEX_URL|FIND_LINKS|NO_INDEX|CONSTRAINT|OVERRIDE|PRE(RELEASE)?)"
)
# These affect only the output and the cache of the installer on a node.
_IGNORED_OPTION = re.compile(
    r"-[qv]+|--(quiet|verbose|disable-pip-version-check|no-warn-script-location|no-progress)"
    r"|--no-cache(-dir)?"
)
_PASSED_FIELDS = {
    *("env_vars", "config", "worker_process_setup_hook", "java_jars"),
    *("nsight", "ray_nsight", "rocprof_sys", "ray_rocprof_sys"),
}


class _RayModel(StrictModel):
    """A mapping with Ray's keys. Pydantic allows no leading underscore, so `ray_` stands for it."""

    model_config = ConfigDict(alias_generator=lambda name: re.sub("^ray_", "_", name))

    @model_validator(mode="before")
    @classmethod
    def _drop_null_values(cls, table: object) -> object:
        """In YAML, a key whose entries are all commented out has the value null."""
        if not isinstance(table, dict):
            return table
        return {key: value for key, value in table.items() if value is not None}


class _Pip(_RayModel):
    packages: list[Text] | Text = Field(default=[])
    pip_install_options: list[Text] = Field(default=[])
    pip_check: bool = False
    """A resolution always passes this check."""


class _Uv(_RayModel):
    packages: list[Text] | Text = Field(default=[])
    uv_pip_install_options: list[Text] = Field(default=[])
    uv_check: bool = False


class _Container(_RayModel):
    image: Name
    run_options: list[Text] = Field(default=[])


class _Config(_RayModel):
    setup_timeout_seconds: TimeoutSeconds | None = None
    eager_install: bool | None = None
    log_files: list[Text] | None = None


class _RuntimeEnv(_RayModel):
    working_dir: Text | None = None
    excludes: list[Text] = Field(default=[])
    py_modules: list[Text] = Field(default=[])
    pip: _Pip | list[Text] | Text | None = None
    uv: _Uv | list[Text] | Text | None = None
    env_vars: dict[VariableName, Text] = Field(default={})
    image_uri: Name | None = None
    container: _Container | None = None
    config: _Config = Field(default_factory=_Config)
    preload_modules: list[ModuleName] | None = None
    worker_process_setup_hook: Text | None = None
    java_jars: list[Text] | None = None
    nsight: Text | dict[str, Text] | None = None
    ray_nsight: Text | dict[str, Text] | None = None
    rocprof_sys: Text | dict[str, dict[str, Text]] | None = None
    ray_rocprof_sys: Text | dict[str, dict[str, Text]] | None = None


def convert_runtime_env(
    fields: dict[str, Any], origin: str, working_dir: Path | None = None
) -> Request:
    """Return the request that is equivalent to `fields`. `working_dir` overrides that field."""
    unknown_names = fields.keys() - set(_RuntimeEnv.get_keys())
    reject_reserved_fields({name: None for name in unknown_names if fields[name]}, origin)
    runtime_env = validate_settings(_RuntimeEnv, fields, origin)
    if not working_dir and runtime_env.working_dir:
        _reject_url(runtime_env.working_dir, f"{origin}: `working_dir`")
        working_dir = Path(runtime_env.working_dir)

    wheels = [path for path in runtime_env.py_modules if path.endswith(".whl")]
    modules = [path for path in runtime_env.py_modules if path not in wheels]
    for path in modules:
        _reject_url(path, f"{origin}: `py_modules`")
    working_path = os.path.abspath(working_dir or ".")
    lines = _list_requirement_lines(runtime_env, origin)
    settings = {
        "packages": [line.replace(_WORKING_DIR_REFERENCE, working_path) for line in lines] + wheels,
        "setup-timeout": runtime_env.config.setup_timeout_seconds,
        "eager-install": runtime_env.config.eager_install,
        "preload": runtime_env.preload_modules,
        "runtime-env": _select_passed_fields(runtime_env, has_modules=bool(modules)),
        **_convert_container(runtime_env, origin),
    }
    flags = {key: value for key, value in settings.items() if value not in (None, [], {})}
    return Request(
        flags=flags, working_dir=working_dir, excludes=runtime_env.excludes, modules=modules
    )


def _reject_url(path: str, description: str) -> None:
    if "://" in path:
        raise ConfigError(
            f"{description} must be a local path, not the URL {path}",
            "unpack it, and name the directory",
        )


def _list_requirement_lines(runtime_env: _RuntimeEnv, origin: str) -> list[str]:
    """Convert the `pip` or `uv` field to lines of a requirements file."""
    if runtime_env.pip and runtime_env.uv:
        raise ConfigError(f"{origin} has both `pip` and `uv`", "merge them into one")
    field = runtime_env.pip or runtime_env.uv or []
    options: list[str] = []
    if isinstance(field, _Pip):
        options = field.pip_install_options
    elif isinstance(field, _Uv):
        options = field.uv_pip_install_options
    packages = field if isinstance(field, list | str) else field.packages
    if not packages:
        return []
    for name in filter(_INSTALLER_VARIABLE.fullmatch, runtime_env.env_vars):
        raise ConfigError(
            f"{origin}: {name} in `env_vars` does not apply to `pip` or `uv`, "
            "which are resolved on this machine",
            "list its option among the packages, as in `--extra-index-url URL`",
        )
    # Each option starts a line, and its value follows on that line.
    text = " ".join(options).strip()
    text = re.sub(r"--default-index[\s=]+(?=\w+://)", "--index-url ", text)
    text = re.sub(r"--index[\s=]+(?=\w+://)", "--extra-index-url ", text)
    option_lines = re.split(r"\s+(?=-)", text)
    lines = [line for line in option_lines if line and not _IGNORED_OPTION.fullmatch(line)]
    return lines + ([f"-r {packages}"] if isinstance(packages, str) else packages)


def _select_passed_fields(runtime_env: _RuntimeEnv, has_modules: bool) -> dict[str, Any]:
    """Return the `runtime-env` setting. Unlike `env`, its `env_vars` expand ${NAME} on the node."""
    fields = runtime_env.model_dump(include=_PASSED_FIELDS, by_alias=True, exclude_none=True)
    fields["config"] = runtime_env.config.model_dump(include={"log_files"}, exclude_none=True)
    if has_modules:
        # They are copied to the start directory. As in Ray, they shadow the installed packages.
        paths = (".", fields["env_vars"].get("PYTHONPATH"))
        fields["env_vars"]["PYTHONPATH"] = ":".join(filter(None, paths))
    return {name: value for name, value in fields.items() if value}


def _convert_container(runtime_env: _RuntimeEnv, origin: str) -> dict[str, Any]:
    container = runtime_env.container
    if not container:
        return {"image": runtime_env.image_uri}
    if runtime_env.image_uri:
        raise ConfigError(f"{origin} has both `image_uri` and `container`", "remove one of them")
    arguments = []
    for index, option in enumerate(container.run_options):
        description = f"{origin}: `container.run_options.{index}`"
        if "$" in option:
            raise ConfigError(f"{description} has a `$`, which no node expands", "write the value")
        # Ray 2.61 takes each item as one argument. Earlier releases pass them through a shell.
        is_shell_text = re.match(r"-[\w-]+(\s|=['\"]|=\S*\s+-)", option)
        try:
            arguments += shlex.split(option) if is_shell_text else [option]
        except ValueError:
            raise ConfigError(f"{description} has an unclosed quote", "close it") from None
    return {"image": container.image, "container-options": arguments}
