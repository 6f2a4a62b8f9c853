"""Converts environment variables and flags to the layers that override every file."""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING

from rayjob.config.layers import Layer
from rayjob.config.model import Settings
from rayjob.config.validation import validate_settings
from rayjob.protocol.spec import UV_RUN_VARIABLE

if TYPE_CHECKING:
    from rayjob.config.loader import Config

# The start of a gitignore pattern that has a slash before its end.
_ANCHOR = re.compile(r"^(!?)(?![#!])(?=.*/.)/?")


def create_override_layers(config: "Config", directory: Path) -> list[Layer]:
    """Return `Config.overrides`. The paths in the flags of `uv run` are relative to `directory`."""
    return [
        *_create_external_layers(config),
        *_create_start_directory_layers(config),
        *_create_flag_layers(config, directory),
    ]


def _create_external_layers(config: "Config") -> list[Layer]:
    """Create the layers for Ray's environment variables and `--address`."""
    layers = []
    hook_variable = os.environ.get(UV_RUN_VARIABLE)
    # Ray's hook skips hash checks, so the variable cannot override an explicit `false`.
    if hook_variable and config.layers.values.get("uv-run-runtime-env") is not False:
        values = {"uv-run-runtime-env": hook_variable.lower() in ("1", "true")}
        layers.append(Layer(values, f"${UV_RUN_VARIABLE}", Path.cwd()))
    cluster = config.optional_cluster
    if cluster and cluster.address:
        layers.append(Layer({"address": cluster.address}, cluster.reason, Path.cwd()))
    return layers


def _create_start_directory_layers(config: "Config") -> list[Layer]:
    """Convert the request's `excludes` and `modules` to settings relative to the project."""
    prefix = f"{config.start_directory}/" if config.start_directory else ""
    pattern_prefix = re.sub(r"([\\*?\[])", r"\\\1", prefix)
    patterns = [
        _ANCHOR.sub(lambda match: f"{match[1]}/{pattern_prefix}", pattern, count=1)
        for pattern in config.request.excludes
    ]
    paths = map(os.path.abspath, config.request.modules)
    files = [{"source": path, "target": prefix + os.path.basename(path)} for path in paths]
    lists = {"exclude": patterns, "additional-files": files}
    values = {key: items for key, items in lists.items() if items}
    return [Layer(values, "--runtime-env", config.directory)] if values else []


def _create_flag_layers(config: "Config", directory: Path) -> list[Layer]:
    """Create the layers for the flags of `uv run`, and then for rayjob's own flags."""
    uv_run = config.uv_run
    uv_settings = dict(uv_run.settings)
    validate_settings(Settings, uv_settings, "`uv run`")
    layers = []
    if uv_settings:
        layers.append(Layer(uv_settings, "`uv run`", directory))
    for path in uv_run.env_files:
        layers.append(Layer({"env-file": path}, "`uv run`", directory))

    # A higher layer replaces a list, but a flag must extend the list that `uv run` was given.
    flags = dict(config.request.flags)
    for key, items in uv_settings.items():
        if key not in flags or not isinstance(items, list):
            continue
        if key in ("packages", "from-source"):
            items = [_resolve_requirement_path(item, directory) for item in items]
        flags[key] = [*items, *flags[key]]
    if "entrypoint" in flags or list(uv_run.command) != config.settings.command:
        flags["entrypoint"] = list(uv_run.command)
    return [*layers, Layer(flags, "flags", config.request.flags_directory)]


def _resolve_requirement_path(requirement: str, directory: Path) -> str:
    """Make `requirement` absolute if it is an existing path relative to `directory`."""
    resembles_path = "/" in requirement or requirement.endswith((".whl", "."))
    if resembles_path and os.path.exists(directory / requirement):
        return str(directory / requirement)
    return requirement
