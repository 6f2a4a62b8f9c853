"""Resolves a job's pins: those of the lock, with the cluster's Ray and the extra requirements."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from rayjob import cache, progress
from rayjob.bundle.lock.export import ExportedPin, export_pins
from rayjob.bundle.lock.extra_requirements import EXTRA_GROUP, add_extra_requirements, is_cacheable
from rayjob.bundle.lock.lock_file import (
    Lock,
    get_extras_in_use,
    get_versions,
    is_final_release,
    load_lock,
    reconcile_pins,
)
from rayjob.bundle.lock.model import ExtraRequirements
from rayjob.bundle.lock.ray_pin import pin_ray
from rayjob.bundle.lock.requirements_file import merge_pins, resolve_requirements_file
from rayjob.bundle.lock.temporary_workspace import TemporaryWorkspace
from rayjob.bundle.target import (
    Target,
    check_pins_are_installable,
    check_python_version,
    select_required,
)
from rayjob.bundle.uv_config import TomlTable, UvConfig
from rayjob.bundle.wheels.sources import LocalSource
from rayjob.config.model import BundleSettings
from rayjob.config.project import canonicalize_name
from rayjob.errors import ConfigError
from rayjob.protocol.environment import Pin, ProvidedPackage


@dataclass(frozen=True)
class Resolution:
    requires_python: str
    ray_version: str | None
    pins: list[Pin]
    sources: list[LocalSource]
    provided: list[ProvidedPackage]
    versions: dict[str, str]
    """The version of every package on the default node, including the provided ones."""
    notes: list[str]
    lock_changes: list[str]
    is_cacheable: bool
    """False if an extra requirement follows a git branch or the latest release."""
    has_added_builds: bool
    """Whether a requirements file adds a package that must be built from source."""


@dataclass(frozen=True)
class _PinSets:
    """The job's pins after each step of the resolution."""

    with_ray: list[ExportedPin]
    """The lock's pins, with the cluster's Ray."""
    complete: list[ExportedPin]
    """`with_ray` and the extra requirements."""
    pruned: list[ExportedPin]
    """`complete` without the packages that `provided` lists, and those that only they need."""
    notes: Sequence[str] = ()
    """If Ray was pinned: a note about that, and then one for each other version that moved."""


def resolve_pins(
    uv_config: UvConfig, settings: BundleSettings, target: Target, extra: ExtraRequirements
) -> Resolution:
    """Resolve the packages of one environment for `target`."""
    lock = load_lock(uv_config, settings, target)
    check_python_version(lock.data["requires-python"], target)
    _check_no_conflicts(lock.pins, target)

    locked_versions = get_versions(lock.pins, target)
    ray_version = target.ray or locked_versions.get("ray")
    should_pin_ray = _should_pin_ray(locked_versions.get("ray"), settings, target)
    pin_sets = _compute_pin_sets(lock, settings, target, extra, should_pin_ray)
    requires_python = lock.data["requires-python"]
    has_added_builds = False
    if extra.file:
        added_pins = resolve_requirements_file(extra.file, pin_sets.complete, uv_config, target)
        locked_names = {pin.name for pin in pin_sets.complete}
        has_added_builds = any(
            _needs_build(pin, target) for pin in added_pins if pin.name not in locked_names
        )
        complete = merge_pins(pin_sets.complete, added_pins, target)
        pruned = merge_pins(pin_sets.pruned, added_pins, target)
        pin_sets = replace(pin_sets, complete=complete, pruned=pruned)
        requires_python = f"=={target.python_minor_version}.*"

    provided_names = _get_provided_names(settings, lock.pins, pin_sets.complete)
    # A nightly or vendor build of Ray is in no index, so it has no pin. Nodes use their own Ray.
    required = [
        pin
        for pin in pin_sets.pruned
        if pin.name not in provided_names and (pin.name != "ray" or pin.version == ray_version)
    ]
    pins = [pin for pin in required if isinstance(pin, Pin)]
    check_pins_are_installable(pins, target)

    versions = get_versions(pin_sets.complete, target)
    return Resolution(
        requires_python=requires_python,
        ray_version=ray_version,
        pins=pins,
        sources=_list_local_sources(required, target, lock.data),
        provided=_list_provided_packages(provided_names, pin_sets.complete, lock.data),
        versions=versions,
        notes=list(pin_sets.notes),
        lock_changes=[*pin_sets.notes[1:], *_describe_replaced_sources(lock, extra)],
        is_cacheable=is_cacheable(extra, pin_sets.with_ray, pin_sets.complete),
        has_added_builds=has_added_builds,
    )


def _describe_replaced_sources(lock: Lock, extra: ExtraRequirements) -> list[str]:
    locked_names = {pin.name for pin in lock.pins}
    locked_directories = {directory.resolve() for directory in lock.local_projects}
    return [
        f"`from-source` replaces the locked {name}"
        for name, directory in extra.sources.items()
        if name in locked_names and directory not in locked_directories
    ]


def _needs_build(pin: ExportedPin, target: Target) -> bool:
    if isinstance(pin, LocalSource):
        return True
    files = (node.select_file(pin) for node in target.nodes)
    return any(file and not file.is_wheel for file in files)


def _check_no_conflicts(pins: list[ExportedPin], target: Target) -> None:
    """Check for conflicts between the extras of different members, which uv does not detect."""
    for node in target.candidate_nodes:
        pin_counts = Counter(pin.name for pin in select_required(pins, node))
        for name, count in pin_counts.items():
            if count > 1:
                raise ConfigError(
                    f"the selected `extras` need {name} in two versions or from two sources",
                    "remove one of the conflicting extras",
                )


def _should_pin_ray(locked_version: str | None, settings: BundleSettings, target: Target) -> bool:
    if locked_version in (None, target.ray) or settings.provided is True:
        return False
    return is_final_release(target.ray)


def _compute_pin_sets(
    lock: Lock,
    settings: BundleSettings,
    target: Target,
    extra: ExtraRequirements,
    should_pin_ray: bool,
) -> _PinSets:
    """Apply the cluster's Ray, `extra` and `provided` to the lock, relocking only if necessary."""
    project = lock.uv_config.project
    prune = _get_listed_provided_names(settings)
    if not should_pin_ray and extra.is_empty:
        if not prune:
            return _PinSets(lock.pins, lock.pins, lock.pins)
        if project.lock_path.exists():
            pruned = export_pins(project, settings, project.root.directory, prune=prune)
            return _PinSets(lock.pins, lock.pins, pruned)

    with (
        cache.create_temporary_directory() as directory,
        progress.report_step("pinning for the cluster"),
    ):
        local_projects = [*lock.local_projects, *extra.sources.values()]
        workspace = TemporaryWorkspace(directory, lock.uv_config, settings, local_projects)
        workspace.remove_unused_requirements(lock.data)
        workspace.prefer_pins(lock.pins, lock.data)

        with_ray = lock.pins
        notes: list[str] = []
        if should_pin_ray:
            with_ray, notes = pin_ray(workspace, lock, settings, target)
        complete = with_ray
        extra_groups = []
        if not extra.is_empty:
            complete = add_extra_requirements(workspace, lock, settings, with_ray, extra, target)
            extra_groups.append(EXTRA_GROUP)
        elif not should_pin_ray:
            workspace.update_lock()

        pruned = complete
        if prune:
            pruned = reconcile_pins(complete, workspace.export_pins(extra_groups, prune), target)
    return _PinSets(with_ray, complete, pruned, notes)


def _get_listed_provided_names(settings: BundleSettings) -> list[str]:
    if isinstance(settings.provided, bool):
        return []
    return [canonicalize_name(name) for name in settings.provided]


def _get_provided_names(
    settings: BundleSettings, locked_pins: list[ExportedPin], all_pins: list[ExportedPin]
) -> list[str]:
    """Return the listed names; for `provided = true`, every locked package but local projects."""
    if settings.provided is not True:
        return _get_listed_provided_names(settings)
    local_names = {pin.name for pin in all_pins if isinstance(pin, LocalSource) and pin.directory}
    return sorted({pin.name for pin in locked_pins} - local_names)


def _list_provided_packages(
    names: Sequence[str], pins: list[ExportedPin], lock_data: TomlTable
) -> list[ProvidedPackage]:
    extras_in_use = get_extras_in_use(lock_data)
    packages = []
    for name in names:
        if name == "ray":
            continue
        extras = tuple(extras_in_use.get(name, ()))
        matching_pins = [pin for pin in pins if pin.name == name] or [Pin(name)]
        packages += [ProvidedPackage(name, p.version, p.marker, extras) for p in matching_pins]
    return packages


def _list_local_sources(
    pins: list[ExportedPin], target: Target, lock_data: TomlTable
) -> list[LocalSource]:
    """Return the directory and git packages that some node requires."""
    sources = [
        pin
        for pin in pins
        if isinstance(pin, LocalSource) and pin.name != "ray" and target.find_node(pin.marker)
    ]
    name_counts = Counter(source.name for source in sources)
    # uv 0.14 omits this flag when it exports a pylock.toml.
    lfs_names = {
        package["name"]
        for package in lock_data["package"]
        if "lfs=true" in package["source"].get("git", "")
    }
    return [
        replace(
            source,
            git=source.git and replace(source.git, lfs=source.name in lfs_names),
            path_prefix=f"{index}/" if name_counts[source.name] > 1 else "",
        )
        for index, source in enumerate(sources)
    ]
