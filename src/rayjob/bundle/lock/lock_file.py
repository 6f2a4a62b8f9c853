"""The project's lock, and comparisons between its pins and those of a relock."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from packaging.utils import InvalidWheelFilename, parse_wheel_filename

from rayjob import cache
from rayjob.bundle.lock.export import ExportedPin, export_pins, format_origin, get_identity
from rayjob.bundle.lock.temporary_workspace import TemporaryWorkspace
from rayjob.bundle.target import Target, is_python_allowed, select_required
from rayjob.bundle.uv_config import TomlTable, UvConfig
from rayjob.bundle.wheels.sources import LocalSource
from rayjob.config.model import BundleSettings
from rayjob.config.readers import read_toml
from rayjob.errors import ConfigError, remove_credentials
from rayjob.protocol.environment import Pin


@dataclass(frozen=True)
class Lock:
    """The project's lock, and the pins that the job's settings select from it."""

    uv_config: UvConfig
    data: TomlTable
    pins: list[ExportedPin]

    @property
    def local_projects(self) -> list[Path]:
        sources = (pin for pin in self.pins if isinstance(pin, LocalSource))
        return [Path(source.directory) for source in sources if source.directory]


def load_lock(uv_config: UvConfig, settings: BundleSettings, target: Target) -> Lock:
    project = uv_config.project
    if not project.lock_path.exists():
        return _lock_script(uv_config, settings, target)
    data = _read_lock_file(project.lock_path)
    return Lock(uv_config, data, export_pins(project, settings, project.root.directory))


def _lock_script(uv_config: UvConfig, settings: BundleSettings, target: Target) -> Lock:
    """Lock a script that has no lock, without writing to the user's directory."""
    project = uv_config.project
    script = project.root
    with cache.create_temporary_directory() as directory:
        workspace = TemporaryWorkspace(directory, uv_config, settings, [])
        workspace.update_lock()
        data = _read_lock_file(workspace.lock_path)
        has_requires_python = "requires-python" in script.get_table("project")
        if has_requires_python or is_python_allowed(data["requires-python"], target):
            return Lock(uv_config, data, export_pins(project, settings, script.directory))

        # uv used the local Python as the lower bound. On a node, `uv run` would use the node's.
        metadata = workspace.documents[script.path]["project"]
        metadata["requires-python"] = f">={target.python_minor_version}"
        workspace.update_lock()
        script = replace(script, data={**script.data, "project": metadata})
        uv_config = replace(uv_config, project=replace(project, member=script, root=script))
        return Lock(uv_config, _read_lock_file(workspace.lock_path), workspace.export_pins())


def _read_lock_file(path: Path) -> TomlTable:
    return {"package": [], **read_toml(path)}


def get_versions(pins: list[ExportedPin], target: Target) -> dict[str, str]:
    """Return the version of each package that the default node requires."""
    required = select_required(pins, target.default_node)
    return {pin.name: pin.version for pin in required if pin.version}


def get_extras_in_use(lock_data: TomlTable) -> dict[str, list[str]]:
    """Return, for each package, the extras that any package in the lock requires of it."""
    extras: dict[str, set[str]] = {}
    for package in lock_data["package"]:
        dependencies = list(package.get("dependencies", []))
        for optional_dependencies in package.get("optional-dependencies", {}).values():
            dependencies += optional_dependencies
        for dependency in dependencies:
            extras.setdefault(dependency["name"], set()).update(dependency.get("extra", []))
    return {name: sorted(names) for name, names in extras.items()}


def is_final_release(version: str | None) -> bool:
    return re.fullmatch(r"[\d.]+", version or "") is not None


def reconcile_pins(
    old_pins: Sequence[ExportedPin],
    new_pins: Sequence[ExportedPin],
    target: Target,
    may_change_source: Collection[str] = (),
) -> list[ExportedPin]:
    """Return `new_pins`, with the files of `old_pins` for each release that did not change.

    Raise ConfigError if a package that is not in `may_change_source` changed its source.
    """
    for node in target.candidate_nodes:
        old_origins = {pin.name: format_origin(pin) for pin in select_required(old_pins, node)}
        for pin in select_required(new_pins, node):
            new_origin = format_origin(pin)
            old_origin = old_origins.get(pin.name, new_origin)
            if old_origin != new_origin and pin.name not in may_change_source:
                raise ConfigError(
                    f"uv.lock takes {pin.name} from {remove_credentials(old_origin)}, and with the "
                    "current uv settings, locking for the cluster would take it from "
                    f"{remove_credentials(new_origin)}",
                    "name the right index in [[tool.uv.index]] and run `uv lock`",
                )
    unchanged = {get_identity(pin): pin for pin in old_pins}
    return [replace(unchanged.get(get_identity(pin), pin), marker=pin.marker) for pin in new_pins]


def format_constraint(pin: Pin, marker: str | None = None) -> str:
    """Return a requirement for `pin`'s version where `marker` is true and it is installable.

    uv may lock a release for a Python older than all of its wheels, such as Ray 2.61 for 3.10,
    but rejects a constraint that asks for that.
    """
    markers = [f"({item})" for item in (pin.marker, marker) if item]
    if oldest_python := _get_oldest_wheel_python(pin):
        markers.append(f"python_version >= '{oldest_python}'")
    requirement = f"{pin.name}=={pin.version}"
    return f"{requirement}; {' and '.join(markers)}" if markers else requirement


def _get_oldest_wheel_python(pin: Pin) -> str | None:
    """Return a version such as "3.11" if every file of `pin` is a wheel with one CPython tag."""
    minors = []
    for file in pin.files:
        try:
            _name, _version, _build, tags = parse_wheel_filename(file.filename)
        except InvalidWheelFilename:  # An sdist can be installed on any Python.
            return None
        python_tag, *other_python_tags = {tag.interpreter for tag in tags}
        minor = python_tag.removeprefix("cp3")
        if other_python_tags or not minor.isdigit():
            return None
        minors.append(int(minor))
    return f"3.{min(minors)}" if minors else None
