"""Relocks with the requirements of `packages` and `from-source`, moving no locked version."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from rayjob.bundle.lock import conflict_report
from rayjob.bundle.lock.export import ExportedPin
from rayjob.bundle.lock.lock_file import (
    Lock,
    format_constraint,
    get_extras_in_use,
    get_versions,
    is_final_release,
    reconcile_pins,
)
from rayjob.bundle.lock.model import ExtraRequirements
from rayjob.bundle.lock.temporary_workspace import TemporaryWorkspace
from rayjob.bundle.lock.unlisted_releases import UnlistedReleases, list_registry_pins
from rayjob.bundle.target import Target
from rayjob.bundle.wheels.sources import LocalSource
from rayjob.config.model import BundleSettings
from rayjob.config.project import Pyproject, canonicalize_name, get_requirement_name
from rayjob.errors import BuildError, ConfigError
from rayjob.process import CommandError

EXTRA_GROUP = "rayjob-additions"
# An exact version, a local wheel or a git commit.
_IMMUTABLE_REQUIREMENT = re.compile(
    r"[\w.-]+\s*(\[.*\])?\s*(===?\s*[^*,;]+|@ file:.*\.whl|@.*@[0-9a-f]{40}\b.*)"
)


def add_extra_requirements(
    workspace: TemporaryWorkspace,
    lock: Lock,
    settings: BundleSettings,
    pins: list[ExportedPin],
    extra: ExtraRequirements,
    target: Target,
) -> list[ExportedPin]:
    """Relock with `extra`, which must not change the version of any of `pins`."""
    retained_pins = [pin for pin in pins if pin.name not in extra.sources]
    workspace.constraints.extend(map(format_constraint, list_registry_pins(retained_pins)))
    if is_final_release(target.ray) and all(pin.name != "ray" for pin in pins):
        workspace.constraints.append(f"ray=={target.ray}")

    requirements = list(extra.packages)
    extras_in_use = get_extras_in_use(lock.data)
    for name, directory in extra.sources.items():
        requirements.append(_override_source(workspace, name, directory, extras_in_use.get(name)))
    workspace.add_requirements(EXTRA_GROUP, requirements)
    _lock_with_extra_requirements(workspace, UnlistedReleases(lock, settings), retained_pins)

    may_change_source = {*extra.sources, *_get_direct_reference_names(extra.packages)}
    exported = workspace.export_pins([EXTRA_GROUP])
    new_pins = reconcile_pins(pins, exported, target, may_change_source)
    old_versions = get_versions(pins, target)
    for name, version in get_versions(new_pins, target).items():
        if name not in extra.sources and old_versions.get(name, version) != version:
            raise ConfigError(
                f"`packages` would move {name} from the locked {old_versions[name]} to {version}",
                "change the lock with `uv add` instead",
            )
    return [
        replace(pin, editable=True)
        if isinstance(pin, LocalSource) and pin.name in extra.sources
        else pin
        for pin in new_pins
    ]


def is_cacheable(
    extra: ExtraRequirements, old_pins: list[ExportedPin], new_pins: list[ExportedPin]
) -> bool:
    """Return whether everything that `extra` adds would resolve to the same pins again."""
    added_names = {pin.name for pin in new_pins} - {pin.name for pin in old_pins}
    requirements = extra.file.expanded_lines if extra.file else extra.packages
    added_names |= _get_direct_reference_names(requirements)
    immutable = list(filter(_IMMUTABLE_REQUIREMENT.fullmatch, requirements))
    # An exact version does not identify the content of a directory or a git branch.
    source_names = {pin.name for pin in new_pins if isinstance(pin, LocalSource)}
    exact_names = set(map(get_requirement_name, immutable)) - source_names
    return added_names <= {*exact_names, *_get_direct_reference_names(immutable), *extra.sources}


def _override_source(
    workspace: TemporaryWorkspace, name: str, directory: Path, extras: Sequence[str] | None
) -> str:
    """Make every requirement on package `name` use `directory`; return that requirement."""
    for path, data in workspace.documents.items():
        sources = Pyproject(path, data).get_table("tool", "uv", "sources")
        for key in list(sources):
            if canonicalize_name(key) == name:
                del sources[key]
    if directory in workspace.documents:
        directory = workspace.get_mirror_path(directory)
    # An override replaces every requirement on the package, including its extras.
    extras_suffix = f"[{','.join(extras)}]" if extras else ""
    requirement = f"{name}{extras_suffix} @ {directory.as_uri()}"
    workspace.uv_settings.setdefault("override-dependencies", []).append(requirement)
    return requirement


def _lock_with_extra_requirements(
    workspace: TemporaryWorkspace, unlisted: UnlistedReleases, pins: list[ExportedPin]
) -> None:
    try:
        workspace.update_lock()
    except CommandError as error:
        if unlisted.try_adding_stubs(workspace, pins, error):
            _lock_with_extra_requirements(workspace, unlisted, pins)
            return
        if conflict_report.is_conflict(error.output):
            raise BuildError(
                f"`packages` and `from-source` conflict with the locked versions:\n{error.output}",
                "choose compatible versions, or change the lock with `uv add`",
            ) from None
        raise BuildError(
            f"cannot lock `packages` and `from-source`:\n{error.output}",
            "fix what uv reports above",
        ) from None


def _get_direct_reference_names(lines: Sequence[str]) -> set[str]:
    return {get_requirement_name(line) for line in lines if "@" in line and line[0] != "-"}
