"""Relocking with locked releases that their index no longer lists.

`uv run` installs such a release from the URL in the lock, but `uv lock` cannot select it. A stub
wheel with the release's metadata makes it a candidate again.
"""

import zipfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from rayjob import cache
from rayjob.bundle.lock import conflict_report
from rayjob.bundle.lock.export import ExportedPin, get_identity
from rayjob.bundle.lock.lock_file import Lock, format_constraint
from rayjob.bundle.lock.temporary_workspace import TemporaryWorkspace
from rayjob.bundle.lock.vendoring import fetch_file
from rayjob.bundle.uv_config import TomlTable
from rayjob.bundle.wheels.wheel_file import read_wheel_metadata
from rayjob.config.model import BundleSettings
from rayjob.errors import BuildError
from rayjob.process import CommandError
from rayjob.protocol.environment import DistributionFile, Pin


@dataclass(frozen=True)
class UnlistedReleases:
    """Finds the unlisted releases of `lock` on demand, as that takes another run of `uv lock`."""

    lock: Lock
    settings: BundleSettings

    def add_stubs(self, workspace: TemporaryWorkspace, pins: Sequence[ExportedPin]) -> bool:
        """Add a stub to `workspace` for each unlisted one of `pins`; return whether any is new.

        Afterwards uv can select all the locked versions together, so only an edit to `workspace`
        can cause a conflict. Raise CommandError if stubs cannot achieve that.
        """
        identities = set(map(get_identity, pins))
        new_stubs = [
            (pin, metadata)
            for pin, metadata in self._stubs
            if get_identity(pin) in identities and not workspace.has_stub(pin)
        ]
        for pin, metadata in new_stubs:
            workspace.add_stub(pin, metadata)
        return bool(new_stubs)

    def try_adding_stubs(
        self, workspace: TemporaryWorkspace, pins: Sequence[ExportedPin], error: CommandError
    ) -> bool:
        """Return whether stubs were added that may fix `error`, a failure to lock `workspace`."""
        try:
            return conflict_report.is_conflict(error.output) and self.add_stubs(workspace, pins)
        except CommandError:
            return False

    @cached_property
    def _stubs(self) -> list[tuple[Pin, bytes]]:
        return _find_unlisted_releases(self.lock, self.settings)


def _find_unlisted_releases(lock: Lock, settings: BundleSettings) -> list[tuple[Pin, bytes]]:
    """Lock the unmodified project at its locked versions. Return the stubs that this needs."""
    pins = list_registry_pins(lock.pins)
    stubs: list[tuple[Pin, bytes]] = []
    with cache.create_temporary_directory() as directory:
        workspace = TemporaryWorkspace(directory, lock.uv_config, settings, lock.local_projects)
        workspace.remove_unused_requirements(lock.data)
        workspace.prefer_pins(lock.pins, lock.data)
        workspace.constraints.extend(map(format_constraint, pins))
        while True:
            try:
                workspace.update_lock()
                return stubs
            except CommandError as error:
                candidates = [pin for pin in pins if not workspace.has_stub(pin)]
                missing_pins = _select_missing_pins(candidates, error.output)
                if not missing_pins:
                    raise
            for pin in missing_pins:
                metadata = _fetch_metadata(pin, lock) or _derive_metadata(pin, lock)
                workspace.add_stub(pin, metadata)
                stubs.append((pin, metadata))


def _select_missing_pins(pins: list[Pin], output: str) -> list[Pin]:
    if not conflict_report.is_conflict(output):
        return []
    unavailable_names = conflict_report.find_unavailable_packages(output)
    # uv omits that a version is missing if the requirement has an extra or a marker.
    mentioned_names = conflict_report.find_mentioned_names(output)
    unavailable_pins = [pin for pin in pins if pin.name in unavailable_names]
    return unavailable_pins or [pin for pin in pins if pin.name in mentioned_names]


def list_registry_pins(pins: Sequence[ExportedPin]) -> list[Pin]:
    """Return the pins that come from an index, which are the ones that have other versions."""
    return [pin for pin in pins if isinstance(pin, Pin) and not pin.archive]


def _fetch_metadata(pin: Pin, lock: Lock) -> bytes | None:
    """Return the METADATA of one of `pin`'s wheels, or None if it cannot be downloaded."""
    if not pin.wheels:
        return None
    wheel = min(pin.wheels, key=lambda file: file.size or 0)
    if wheel.url:
        # An index may serve the metadata separately (PEP 658), which avoids a large download.
        with suppress(BuildError):
            metadata_file = DistributionFile(url=f"{wheel.url}.metadata")
            metadata = fetch_file(pin.name, metadata_file, lock.uv_config).read_bytes()
            if metadata.startswith(b"Metadata-Version:"):
                return metadata
    with suppress(BuildError, zipfile.BadZipFile):
        return read_wheel_metadata(fetch_file(pin.name, wheel, lock.uv_config))
    return None


def _derive_metadata(pin: Pin, lock: Lock) -> bytes:
    """Return metadata that requires the locked versions, as the lock does not record the bounds."""
    lines = ["Metadata-Version: 2.1", f"Name: {pin.name}", f"Version: {pin.version}"]
    for package in lock.data["package"]:
        if (package["name"], package.get("version")) != (pin.name, pin.version):
            continue
        lines += _format_requirements(package.get("dependencies", []), None, lock)
        for extra, dependencies in package.get("optional-dependencies", {}).items():
            lines.append(f"Provides-Extra: {extra}")
            lines += _format_requirements(dependencies, extra, lock)
    return "".join(f"{line}\n" for line in lines).encode()


def _format_requirements(dependencies: list[TomlTable], extra: str | None, lock: Lock) -> list[str]:
    """Return a `Requires-Dist` line for each of the job's pins that `dependencies` name.

    Each has the marker of that pin, as a marker in uv.lock may refer to the project's own extras.
    """
    lines = []
    for dependency in dependencies:
        extras = f"[{','.join(dependency['extra'])}]" if dependency.get("extra") else ""
        for pin in lock.pins:
            if pin.name != dependency["name"]:
                continue
            specifier = f"=={pin.version}" if pin.version else ""
            markers = filter(None, [pin.marker, extra and f"extra == '{extra}'"])
            marker = " and ".join(f"({item})" for item in markers)
            line = f"Requires-Dist: {pin.name}{extras}{specifier}"
            lines.append(f"{line}; {marker}" if marker else line)
    return lines
