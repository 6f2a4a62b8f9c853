"""The settings that a bundle stores."""

import os
import posixpath
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any

from rayjob import cache
from rayjob.bundle.files.redaction import redact_run_settings
from rayjob.config.address import normalize_address
from rayjob.config.layers import Layer, Layers, merge_values
from rayjob.config.loader import Config, load_config
from rayjob.config.model import BundleSettings, RunSettings, get_source_and_target
from rayjob.config.project import get_script
from rayjob.errors import ConfigError, remove_credentials
from rayjob.protocol.codec import Key
from rayjob.urls import remove_logins

SettingValues = Mapping[str, Any]
SettingDigests = Mapping[str, tuple[str, ...]]
"""A digest of each item of each bundle setting; an item may contain a local path or a password."""


@dataclass(frozen=True)
class StoredSettings:
    """The settings in a bundle's manifest. `cluster_*` fields are from the cluster's own table."""

    project_name: Annotated[str, Key("name")] = ""
    job: Annotated[str | None, Key("job")] = None
    run_settings: Annotated[SettingValues, Key("run")] = field(default_factory=dict)
    jobs: Annotated[Mapping[str, SettingValues], Key("jobs")] = field(default_factory=dict)
    flags: Annotated[SettingValues, Key("flags")] = field(default_factory=dict)
    build_digests: Annotated[SettingDigests | None, Key("built_with")] = None
    """None if the bundle records neither its build settings nor the cluster it was built for."""
    cluster: Annotated[str | None, Key("cluster")] = None
    address: Annotated[str | None, Key("address")] = None
    cluster_run_settings: Annotated[SettingValues, Key("cluster_run")] = field(default_factory=dict)
    cluster_build_digests: Annotated[SettingDigests, Key("cluster_built_with")] = field(
        default_factory=dict
    )
    shared_build_digests: Annotated[SettingDigests, Key("shared_built_with")] = field(
        default_factory=dict
    )
    """Like `cluster_build_digests`, but only of the cluster's tables in configuration files."""
    script: Annotated[str | None, Key("script")] = None
    """The PEP 723 script that the bundle was built from, relative to the working directory."""

    @property
    def is_format_1(self) -> bool:
        return self.build_digests is None

    def remove_credentials(self) -> "StoredSettings":
        return replace(
            self,
            run_settings=redact_run_settings(self.run_settings),
            jobs={name: redact_run_settings(values) for name, values in self.jobs.items()},
            flags=redact_run_settings(self.flags),
            cluster_run_settings=redact_run_settings(self.cluster_run_settings),
            address=self.address and remove_credentials(self.address),
        )


def create_stored_settings(config: Config) -> StoredSettings:
    """Select the settings to store in the bundle that is built from `config`.

    The run settings and the address in a configuration file are read at each submission instead.
    """
    directory = config.project.directory
    script = get_script(config.project)
    jobs = {
        name: merge_run_settings(config.sources.jobs[name], directory)
        for name in _load_compatible_jobs(config)
    }
    stored = StoredSettings(
        project_name=config.project.member.name,
        job=config.job,
        run_settings=merge_run_settings(config.sources.base, directory),
        jobs=jobs,
        flags=merge_run_settings(_create_stored_flag_layers(config), directory),
        build_digests=_omit_defaults(compute_digests(config.layers.stack)),
        cluster_run_settings=merge_run_settings(config.project_cluster_layers, directory),
        cluster_build_digests=compute_digests(config.cluster_layers),
        shared_build_digests=compute_digests(config.shared_cluster_layers),
        script=os.path.relpath(script.path, directory) if script else None,
    ).remove_credentials()
    # If the cluster contributes no settings, the bundle is the same for every cluster.
    if not stored.cluster_run_settings and not stored.cluster_build_digests:
        return stored
    address = Layers(config.project_cluster_layers).values.get("address")
    if address:
        address = remove_credentials(normalize_address(address))
    return replace(stored, cluster=config.cluster.name, address=address)


def list_commands(config: Config) -> list[list[str]]:
    """Return the distinct commands of `config` and of the other jobs that its bundle can run."""
    commands = []
    for job_config in (config, *_load_compatible_jobs(config).values()):
        command = list(job_config.settings.command)
        if command and command not in commands:
            commands.append(command)
    return commands


def _create_stored_flag_layers(config: Config) -> list[Layer]:
    request = config.request
    layers = []
    if not config.has_transient_flags:
        layers.append(Layer(request.flags, "flags", request.flags_directory))
    if request.is_script and config.job is None:
        entrypoint = ["python", get_script_path(config)]
        layers.append(Layer({"entrypoint": entrypoint}, "flags", config.project.directory))
    return layers


def get_script_path(config: Config) -> str:
    """Return the path of the command's script, relative to the job's working directory."""
    return posixpath.normpath(posixpath.join(config.start_directory, config.uv_run.target or ""))


def _load_compatible_jobs(config: Config) -> dict[str, Config]:
    """Load the named jobs that need the same package and bundle settings as `config`."""
    if all(name == config.job for name in config.sources.jobs):
        return dict.fromkeys(config.sources.jobs, config)

    # Unlike `config`, a fresh load has no forced layers, and so is comparable with the others.
    expected_inputs = _get_build_inputs(load_config(config.request))
    flags = {key: value for key, value in config.request.flags.items() if key != "entrypoint"}
    jobs = {}
    for name in config.sources.jobs:
        if name == config.job:
            jobs[name] = config
            continue
        with suppress(ConfigError):
            request = replace(config.request, job=name, argv=(), args=(), flags=flags)
            job_config = load_config(request)
            if _get_build_inputs(job_config) == expected_inputs:
                jobs[name] = job_config
    return jobs


def _get_build_inputs(config: Config) -> tuple[Path, SettingDigests]:
    return config.project.member.path, compute_digests(config.layers.stack)


def merge_run_settings(layers: list[Layer], project_directory: Path) -> SettingValues:
    """Merge the run settings of `layers`, making their paths relative to `project_directory`."""
    run_keys = RunSettings.get_keys()
    merged: dict[str, Any] = {}
    for layer in layers:
        values = {key: layer.values[key] for key in run_keys if key in layer.values}
        if values.get("env-file"):
            values["env-file"] = _rebase_path(values["env-file"], layer, project_directory)
        if "secret-files" in values and layer.base_directory != project_directory:
            values["secret-files"] = [
                {"source": _rebase_path(source, layer, project_directory), "target": target}
                for source, target in map(get_source_and_target, values["secret-files"])
            ]
        merged = merge_values(merged, values)
    return merged


def _rebase_path(path: str, layer: Layer, project_directory: Path) -> str:
    if os.path.isabs(path) or path.startswith("~"):
        return path
    return os.path.relpath(layer.base_directory / path, project_directory)


def compute_digests(layers: Iterable[Layer]) -> SettingDigests:
    """Digest the bundle settings that `layers` set."""
    values = Layers(list(layers)).values
    keys = [key for key in BundleSettings.get_keys() if key in values]
    return {key: _compute_item_digests(values[key]) for key in keys}


def _compute_item_digests(value: object) -> tuple[str, ...]:
    items = value if isinstance(value, list) else [value]
    return tuple(cache.compute_digest(remove_logins(repr(item)))[:16] for item in items)


def _omit_defaults(digests: SettingDigests) -> SettingDigests:
    """Writing a setting's default value must not change the bundle."""
    return {key: items for key, items in digests.items() if {*items} != get_built_items({}, key)}


def get_built_items(build_digests: SettingDigests, key: str) -> set[str]:
    """Return the item digests of the value that `key` had at build time, set or by default."""
    if key in build_digests:
        return set(build_digests[key])
    return set(_compute_item_digests(BundleSettings().to_dict()[key]))
