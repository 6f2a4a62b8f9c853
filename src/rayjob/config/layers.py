"""Layers of unparsed settings: their precedence, and the `[tool.rayjob]` tables that supply them.

Every sequence of layers is ordered from the lowest precedence to the highest.
"""

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from rayjob.config.model import Settings, ToolSettings
from rayjob.config.project import (
    Project,
    Pyproject,
    Script,
    canonicalize_name,
    find_scripts_with_settings,
)
from rayjob.config.uv_run import parse_uv_run
from rayjob.config.validation import find_close_match, reject_reserved_fields, validate_settings
from rayjob.errors import ConfigError

LOCAL_CLUSTER = "local"
ADDITIVE_KEYS = {"additional-files", "exclude", "outputs", "secrets", "secret-files"}
"""The lists that a higher layer extends instead of replacing."""
LOCK_SPECIFIC_KEYS = {"extras", "groups", "environments", "build-on-node", "build-locally"}
"""The settings whose values refer to one project's lock file."""
POLICY_KEYS = {"require-clean", "strict-pins", "required-version"}
"""The restrictions that a higher layer can add to, but not remove."""

# A later pattern can negate an earlier one, so these lists keep their duplicates.
_PATTERN_KEYS = {"exclude", "outputs"}
# A layer that sets one key of a pair discards the lower layers' value for the other.
_EXCLUSIVE_KEYS = {
    "address": "port-forward",
    "port-forward": "address",
    "token-env": "token-file",
    "token-file": "token-env",
}
_NON_SETTING_KEYS = {"clusters", "jobs", "default-cluster", "build-backend"}


@dataclass(frozen=True)
class Layer:
    """The settings from one source, such as a table or the flags."""

    values: Mapping[str, Any]
    origin: str
    """The source, as messages and `rayjob config` name it."""
    base_directory: Path
    """The directory against which relative paths in `values` are resolved."""

    def resolve_path(self, path: str) -> Path:
        """Expand the `~` of a `path` in `values`, and join it to `base_directory`."""
        return self.base_directory / os.path.expanduser(path)

    def omit_keys(self, keys: Collection[str]) -> "Layer":
        return self.select_keys(self.values.keys() - set(keys))

    def select_keys(self, keys: Collection[str]) -> "Layer":
        return replace(self, values={key: self.values[key] for key in self.values if key in keys})


@dataclass(frozen=True)
class Layers:
    """A stack of layers, and the settings that result from merging it."""

    stack: Sequence[Layer]

    @cached_property
    def values(self) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        for layer in self.stack:
            merged = merge_values(merged, layer.values)
        return merged

    @cached_property
    def settings(self) -> Settings:
        return validate_settings(Settings, self.values, "settings")

    def find_layers(self, key: str) -> list[Layer]:
        """Return the layers that contribute to the merged value of `key`."""
        layers = [layer for layer in self.stack if key in layer.values]
        if key in POLICY_KEYS and self.values.get(key):
            return [layer for layer in layers if layer.values[key]]
        is_merged = key in ADDITIVE_KEYS or isinstance(self.values.get(key), dict)
        return layers if is_merged else layers[-1:]

    def iter_items(self, key: str) -> Iterator[tuple[Layer, Any]]:
        """Yield each item of the list setting `key`, with the layer that supplies it."""
        for layer in self.find_layers(key):
            for item in layer.values[key]:
                yield layer, item

    def get_path(self, key: str) -> Path | None:
        """Resolve the path setting `key` against its layer's base directory."""
        value = self.values.get(key)
        if not isinstance(value, str):
            return None
        return self.find_layers(key)[0].resolve_path(value)


@dataclass(frozen=True)
class ConfigSources:
    """The layers that files or a bundle define, before a job and cluster are selected."""

    base: list[Layer] = field(default_factory=list)
    jobs: dict[str, list[Layer]] = field(default_factory=dict)
    clusters: dict[str, list[Layer]] = field(default_factory=dict)
    default_cluster: str | None = None
    stored_cluster: list[Layer] = field(default_factory=list)
    """From a bundle: the settings of the selected cluster, used if it is not in `clusters`."""
    stored_flags: list[Layer] = field(default_factory=list)
    """From a bundle: the settings that were passed to `rayjob.build`."""
    default_reason: str = "default-cluster"
    """How messages refer to `default_cluster`."""


def merge_values(lower: Mapping[str, Any], higher: Mapping[str, Any]) -> dict[str, Any]:
    """Merge the values of two layers, giving `higher` precedence."""
    retained = {
        key: value for key, value in lower.items() if _EXCLUSIVE_KEYS.get(key) not in higher
    }
    merged = _merge_tables(retained, higher)
    for key in ADDITIVE_KEYS & higher.keys():
        lower_items = lower.get(key, [])
        new_items = higher[key]
        if key not in _PATTERN_KEYS:
            new_items = [item for item in new_items if item not in lower_items]
        merged[key] = [*lower_items, *new_items]
    for key in POLICY_KEYS & higher.keys():
        if lower.get(key):
            has_two_specifiers = isinstance(higher[key], str)
            merged[key] = f"{lower[key]},{higher[key]}" if has_two_specifiers else lower[key]
    return merged


def read_sources(project: Project, target: Project | None = None) -> ConfigSources:
    """Read the `[tool.rayjob]` tables of `project` and its workspace root.

    `target` is another package that the entrypoint of `project` runs. It adds its settings and
    clusters at a lower precedence, but not its entrypoint or jobs.
    """
    target = target or project
    project_directories = {pyproject.directory for pyproject in project.pyprojects}
    pyprojects = {item.directory: item for item in [*target.pyprojects, *project.pyprojects]}
    base = []
    jobs: dict[str, list[Layer]] = {}
    clusters: dict[str, list[Layer]] = {}
    default_cluster = None
    for directory, pyproject in pyprojects.items():
        table, settings = _read_tool_table(pyproject)
        display_path = os.path.relpath(pyproject.path, target.directory)
        belongs_to_project = directory in project_directories

        values = {key: value for key, value in table.items() if key not in _NON_SETTING_KEYS}
        is_inherited = directory != project.directory
        if not belongs_to_project or (is_inherited and _runs_other_member(settings, project)):
            values.pop("entrypoint", None)
        base.append(create_layer(values, f"{display_path} [tool.rayjob]", directory))

        for name, values in table.get("clusters", {}).items():
            origin = f"{display_path} [tool.rayjob.clusters.{name}]"
            clusters.setdefault(name, []).append(create_layer(values, origin, directory))
        if belongs_to_project:
            for name, values in table.get("jobs", {}).items():
                origin = f"{display_path} [tool.rayjob.jobs.{name}]"
                jobs.setdefault(name, []).append(create_layer(values, origin, directory))
        default_cluster = table.get("default-cluster", default_cluster)
    return ConfigSources(base, jobs, clusters, default_cluster)


def read_script_sources(
    script: Script, enclosing: ConfigSources, inherit_settings: bool
) -> ConfigSources:
    """Read the header of `script` on top of the clusters of its `enclosing` project.

    With `inherit_settings`, the script also inherits that project's settings and jobs.
    """
    header = read_sources(Project(script, script))
    if header.jobs or "entrypoint" in header.base[0].values:
        raise ConfigError(
            f"{script.path}: a script is its own entrypoint and its only job",
            "remove `entrypoint` and `jobs` from the header",
        )
    clusters = {name: inherit_layers(layers) for name, layers in enclosing.clusters.items()}
    for name, layers in header.clusters.items():
        clusters.setdefault(name, []).extend(layers)
    default_cluster = header.default_cluster or enclosing.default_cluster
    if not inherit_settings:
        return ConfigSources(header.base, {}, clusters, default_cluster)
    base = [*inherit_layers(enclosing.base), *header.base]
    jobs = {name: inherit_layers(layers) for name, layers in enclosing.jobs.items()}
    return ConfigSources(base, jobs, clusters, default_cluster)


def read_script_clusters(directory: Path, shared_names: Collection[str] = ()) -> ConfigSources:
    """Read the clusters that the scripts in `directory` define without conflict.

    Commands that take no script, such as `rayjob status`, find their cluster this way. A
    script's `default-cluster` may also be one of `shared_names`.
    """
    definitions: dict[str, list[Layer]] = {}
    default_names = set()
    for script in find_scripts_with_settings(directory):
        with suppress(ConfigError):
            sources = read_sources(Project(script, script))
            for name, layers in sources.clusters.items():
                definitions.setdefault(name, []).extend(layers)
            if sources.default_cluster:
                default_names.add(sources.default_cluster)

    clusters = {}
    for name, (first, *others) in definitions.items():
        if all(layer.values == first.values for layer in others):
            clusters[name] = [first]
    defined_names = {*clusters, *shared_names, LOCAL_CLUSTER}
    has_default = len(default_names) == 1 and default_names <= defined_names
    default_cluster = default_names.pop() if has_default else None
    return ConfigSources(clusters=clusters, default_cluster=default_cluster)


def _merge_tables(lower: Mapping[str, Any], higher: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(lower)
    for key, value in higher.items():
        if isinstance(value, dict) and isinstance(lower.get(key), dict):
            merged[key] = _merge_tables(lower[key], value)
        else:
            merged[key] = value
    return merged


def create_layer(values: Mapping[str, Any], origin: str, base_directory: Path) -> Layer:
    reject_reserved_fields(values.get("runtime-env", {}), origin)
    return Layer(values, origin, base_directory)


def inherit_layers(layers: list[Layer]) -> list[Layer]:
    """Copy a project's layers for a script, which has a lock file of its own."""
    return [layer.omit_keys(LOCK_SPECIFIC_KEYS) for layer in layers]


def _runs_other_member(settings: ToolSettings, project: Project) -> bool:
    """Return whether the entrypoint is `uv run --package NAME` for a different member."""
    package = parse_uv_run(settings.command).package
    return package is not None and canonicalize_name(package) != project.member.name


def _read_tool_table(pyproject: Pyproject) -> tuple[dict[str, Any], ToolSettings]:
    """Return the validated `[tool.rayjob]` table, both unparsed and parsed."""
    misspelled_name = next(_iter_misspelled_tables(pyproject), None)
    if misspelled_name:
        raise ConfigError(
            f"{pyproject.path}: unknown table [{misspelled_name}]", "write [tool.rayjob]"
        )
    table = pyproject.get_table("tool", "rayjob")
    settings = validate_settings(ToolSettings, table, str(pyproject.path), ["tool", "rayjob"])
    return table, settings


def _iter_misspelled_tables(pyproject: Pyproject) -> Iterator[str]:
    """Yield the names of tables that were probably meant to be `tool.rayjob`."""
    for key in pyproject.get_table("tool"):
        if key != "rayjob" and _resembles_rayjob(key):
            yield f"tool.{key}"
    yield from filter(_resembles_rayjob, pyproject.data)
    for key in pyproject.data:
        if key != "tool" and find_close_match(key, ["tool"]):
            yield f"{key}.rayjob"


def _resembles_rayjob(key: str) -> bool:
    return key.lower().replace("-", "").replace("_", "").strip() in ("rayjob", "rayjobs")
