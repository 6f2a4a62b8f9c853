"""Resolves the job's command: what it runs, in which package, and from which directory."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from rayjob.config.cluster_selection import select_cluster
from rayjob.config.command import is_command_suffix
from rayjob.config.layers import ConfigSources, read_script_sources, read_sources
from rayjob.config.model import BundleSettings
from rayjob.config.project import Project, Script, get_script
from rayjob.config.uv_run import UvRun, parse_uv_run
from rayjob.errors import ConfigError

if TYPE_CHECKING:
    from rayjob.config.loader import Config, Request


@dataclass(frozen=True)
class Invocation:
    """The job's command, as the user would run it locally."""

    uv_run: UvRun
    is_configured: bool
    """Whether the command starts with `entrypoint`, instead of being typed in full."""
    directory: Path
    """The directory against which the command's relative paths are resolved."""
    working_dir: Path | None


def create_invocation(
    request: Request, entrypoint: list[str], project_directory: Path
) -> Invocation:
    """Combine `entrypoint` with the request's arguments, which replace or extend it."""
    argv = request.argv
    is_configured = not argv or is_command_suffix(argv) or bool(request.job and entrypoint)
    if not is_configured:
        command = [*argv, *request.args]
        default_directory = Path()
    elif entrypoint or not argv:
        command = [*entrypoint, *argv, *request.args]
        default_directory = project_directory
    else:
        raise ConfigError(
            f"there is no entrypoint to append `{argv[0]}` to",
            "give the whole command after `--`, or set `entrypoint` in [tool.rayjob]",
        )
    directory = (request.working_dir or default_directory).resolve()
    return Invocation(parse_uv_run(command), is_configured, directory, request.working_dir)


def resolve_bundle_command(
    config: Config, invocation: Invocation, has_entrypoint_flag: bool
) -> Config:
    """Set `uv_run` and `start_directory` for a bundle that is already built."""
    uv_run = invocation.uv_run
    if invocation.is_configured and not has_entrypoint_flag and not _has_cluster_entrypoint(config):
        # This is the stored entrypoint, so the bundle was built with its flags.
        uv_run = uv_run.without_build_flags(BundleSettings.get_keys())
    elif uv_run.select_all:
        raise ConfigError(
            f"`uv run --all-{min(uv_run.select_all)}` cannot change a bundle that is built already",
            "drop the flag, or build it with those extras or groups",
        )
    return _set_start_directory(replace(config, uv_run=uv_run), invocation)


def _has_cluster_entrypoint(config: Config) -> bool:
    """Return whether the entrypoint comes from a local table of the selected cluster."""
    project_layers = config.sources.clusters.get(config.cluster_name or "", [])
    origins = {layer.origin for layer in (*config.shared_cluster_layers, *project_layers)}
    return any(layer.origin in origins for layer in config.layers.find_layers("entrypoint"))


def resolve_project_command(initial_config: Config, invocation: Invocation) -> Config:
    """Switch to the package or script that the command runs; set `uv_run` and `start_directory`."""
    config = initial_config
    uv_run = invocation.uv_run
    if invocation.is_configured and (uv_run.package or uv_run.project):
        target = Project.find(invocation.directory / (uv_run.project or "."), uv_run.package)
        config = _switch_project(config, target, read_sources(config.project, target))
    config = _set_start_directory(config, invocation)

    initial_project = initial_config.optional_project
    script = get_script(initial_project) if initial_project else None
    if script is None:
        path = uv_run.find_script(invocation.directory, config.directory / config.start_directory)
        script = Script.from_path(path, initial_project) if path else None
        if script:
            config = _switch_to_script(initial_config, script, invocation)

    start_path = config.directory / config.start_directory
    if script:
        uv_run = uv_run.with_script_path(os.path.relpath(script.path, start_path))
    else:
        uv_run = uv_run.resolve_target(invocation.directory, start_path)
    if uv_run.select_all:
        uv_run = uv_run.expand_select_all(config.project)
    return replace(config, uv_run=uv_run)


def _switch_to_script(config: Config, script: Script, invocation: Invocation) -> Config:
    inherit_settings = invocation.is_configured or config.job is not None
    sources = read_script_sources(script, config.sources, inherit_settings)
    config = _switch_project(config, script.as_project(config.directory), sources)
    return _set_start_directory(config, invocation)


def _switch_project(config: Config, project: Project | None, sources: ConfigSources) -> Config:
    cluster = select_cluster(config.request, sources, config.shared_sources)
    return replace(config, optional_project=project, sources=sources, optional_cluster=cluster)


def _set_start_directory(config: Config, invocation: Invocation) -> Config:
    """Start a typed command in the current directory, and a configured one in the project's."""
    default_directory = config.directory if invocation.is_configured else Path()
    directory = (invocation.working_dir or default_directory).resolve()
    if directory.is_relative_to(config.directory):
        start_directory = "/".join(directory.relative_to(config.directory).parts)
    elif invocation.working_dir:
        raise ConfigError(
            f"the working directory {invocation.working_dir} "
            f"is not inside the project {config.directory}",
            "drop --working-dir, and include its files with `additional-files`",
        )
    else:
        start_directory = ""
    return replace(config, start_directory=start_directory)
