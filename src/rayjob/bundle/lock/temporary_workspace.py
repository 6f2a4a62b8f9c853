"""A temporary mirror of the workspace, for relocking without modifying the user's files."""

import copy
import os
import zipfile
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import tomli_w

from rayjob import cache
from rayjob.bundle.lock.export import (
    ExportedPin,
    export_pins,
    format_origin,
    get_script_flags,
    group_extras_by_package,
)
from rayjob.bundle.uv_config import TomlTable, UvConfig, ensure_list
from rayjob.bundle.wheels import wheel_file
from rayjob.bundle.wheels.sources import LocalSource
from rayjob.config.model import BundleSettings
from rayjob.config.project import (
    Pyproject,
    canonicalize_name,
    get_requirement_extras,
    get_requirement_name,
    get_script,
)
from rayjob.process import find_uv, run_command
from rayjob.protocol.environment import DistributionFile, Pin
from rayjob.urls import remove_logins

_PREFERENCE_KEYS = ("name", "version", "source", "resolution-markers", "sdist", "wheels")
_STUB_WHEEL_METADATA = "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


class TemporaryWorkspace:
    """Mirrors absolute paths under `directory` with symlinks, so that `../` sources resolve.

    Edit `documents`, then call `update_lock` and `export_pins`.
    """

    def __init__(
        self,
        directory: Path,
        uv_config: UvConfig,
        settings: BundleSettings,
        local_projects: Iterable[Path],
    ) -> None:
        self._directory = directory.resolve()
        self._project = uv_config.project
        self._script = get_script(uv_config.project)
        self._settings = settings
        self._uv_config = uv_config
        self._pins_by_stub: dict[Path, Pin] = {}

        root = self._project.root
        self.documents: dict[Path, TomlTable] = {}
        """Each project's pyproject.toml by its directory, and a script's header by its path."""
        for path in {*root.member_directories, *local_projects}:
            if data := Pyproject.read(path).data:
                self.documents[path] = copy.deepcopy(data)
        self._create_mirror()

        if self._script:
            self.documents[root.path] = copy.deepcopy(root.data)
        elif "uv" not in root.get_table("tool") and not (root.directory / "uv.toml").exists():
            # uv ignores a parent directory's settings once a [tool.uv] table is added here.
            self.uv_settings.update(copy.deepcopy(uv_config.project_settings))

    @property
    def uv_settings(self) -> TomlTable:
        """The root's mutable [tool.uv] table."""
        path = self._script.path if self._script else self._project.root.directory
        settings: TomlTable = self.documents[path].setdefault("tool", {}).setdefault("uv", {})
        return settings

    @property
    def constraints(self) -> list[str]:
        """The root's mutable `constraint-dependencies`."""
        constraints: list[str] = self.uv_settings.setdefault("constraint-dependencies", [])
        return constraints

    @property
    def lock_path(self) -> Path:
        return self.get_mirror_path(self._project.lock_path)

    def get_mirror_path(self, path: Path) -> Path:
        return self._directory / path.relative_to(path.anchor)

    def add_requirements(self, group: str, requirements: list[str]) -> None:
        """Add a dependency group. A script has no groups, so its dependencies are extended."""
        if self._script:
            metadata = self.documents[self._script.path]["project"]
            metadata["dependencies"] = [*metadata.get("dependencies", []), *requirements]
        else:
            groups = self.documents[self._project.directory].setdefault("dependency-groups", {})
            groups[group] = requirements

    def remove_unused_requirements(self, lock: TomlTable) -> None:
        """Clear each workspace member, extra and group that the job does not use."""
        used_extras = self._find_used_extras(lock)
        group_owners = {pyproject.directory for pyproject in self._list_group_owners()}
        for member in self._list_members():
            groups = self._settings.groups if member.directory in group_owners else []
            _clear_unused_requirements(member, used_extras.get(member.name), groups)

    def prefer_pins(self, pins: Sequence[ExportedPin], lock: TomlTable) -> None:
        """Make `update_lock` keep the versions and commits of `pins` where it can."""
        # uv treats a lock that does not satisfy the project as a list of preferences.
        releases = {(pin.name, pin.version) for pin in pins}
        packages = [
            {key: package[key] for key in _PREFERENCE_KEYS if key in package}
            for package in lock["package"]
            if (package["name"], package.get("version")) in releases
            and package["source"].keys() & {"registry", "git"}
        ]
        self.lock_path.write_text(tomli_w.dumps({**lock, "package": packages}), "utf-8")

    def has_stub(self, pin: Pin) -> bool:
        return self._get_stub_path(pin) in self._pins_by_stub

    def add_stub(self, pin: Pin, metadata: bytes) -> None:
        """Offer uv a wheel that has only `metadata`. `export_pins` replaces it with `pin`."""
        path = self._get_stub_path(pin)
        path.parent.mkdir(parents=True, exist_ok=True)
        dist_info = path.name.replace("-py3-none-any.whl", ".dist-info")
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr(f"{dist_info}/METADATA", metadata)
            archive.writestr(f"{dist_info}/WHEEL", _STUB_WHEEL_METADATA)
        self._pins_by_stub[path] = pin
        for directory, data in self.documents.items():
            self._redirect_index_sources(Pyproject(directory, data), pin, path.parent)

    def update_lock(self) -> None:
        """Write `documents` and run `uv lock`."""
        for path, data in self.documents.items():
            mirror_path = self.get_mirror_path(path)
            if self._script and path == self._script.path:
                mirror_path.write_text(_format_script_header(data), "utf-8")
            else:
                (mirror_path / "pyproject.toml").write_text(tomli_w.dumps(data), "utf-8")

        # uv may build a package to read its metadata, and that build may require rayjob.
        env = wheel_file.create_rayjob_index(self._directory / ".index")
        if self._pins_by_stub:
            links = sorted({path.parent.as_uri() for path in self._pins_by_stub})
            env["UV_FIND_LINKS"] = ",".join(filter(None, [os.environ.get("UV_FIND_LINKS"), *links]))
        # Ray is already installed on the nodes, so `exclude-newer` must not reject its version.
        flags = [f"--exclude-newer-package={name}=false" for name in ("ray", "rayjob")]
        flags += get_script_flags(self._project)
        run_command(find_uv(), "lock", *flags, cwd=self._mirror_root, env=env)

    def export_pins(
        self, extra_groups: Sequence[str] = (), prune: Sequence[str] = ()
    ) -> list[ExportedPin]:
        """Return the pins of the temporary lock, with paths to the original files."""
        pins = export_pins(self._project, self._settings, self._mirror_root, extra_groups, prune)
        return [self._replace_stub(pin) or self._restore_paths(pin) for pin in pins]

    @property
    def _mirror_root(self) -> Path:
        return self.get_mirror_path(self._project.root.directory)

    def _create_mirror(self) -> None:
        """Create each project directory and its ancestors, and symlink their other children."""
        root = self._project.root
        directories = {root.directory, *self.documents}
        # uv rejects a `backend-path` that leaves the project through a symlink.
        for directory, data in self.documents.items():
            names = Pyproject(directory, data).get_table("build-system").get("backend-path", [])
            directories.update(filter(Path.is_dir, ((directory / n).resolve() for n in names)))
        directories |= {parent for directory in directories for parent in directory.parents}
        directory_paths = set(map(str, directories))
        for directory in sorted(directories):
            mirror_directory = self.get_mirror_path(directory)
            mirror_directory.mkdir(exist_ok=True)
            rewritten_names = set()
            if directory in self.documents:
                rewritten_names |= {"pyproject.toml", "uv.lock"}
            if directory == root.directory:
                rewritten_names |= {root.path.name, root.lock_path.name}
            with suppress(PermissionError):
                for name in set(os.listdir(directory)) - rewritten_names:
                    child = os.path.join(directory, name)
                    if child not in directory_paths:
                        os.symlink(child, os.path.join(mirror_directory, name))

    def _get_stub_path(self, pin: Pin) -> Path:
        """Return a path in a directory that is specific to `pin`'s name and index."""
        directory_name = cache.compute_digest(pin.name, format_origin(pin))[:16]
        filename = f"{pin.name.replace('-', '_')}-{pin.version}-py3-none-any.whl"
        return self._directory / ".stubs" / directory_name / filename

    def _redirect_index_sources(self, pyproject: Pyproject, pin: Pin, directory: Path) -> None:
        """Replace `pin`'s index with `directory` in its sources, which ignore `find-links`."""
        index_names = {
            index["name"]
            for index in self._uv_config.named_indexes
            if _normalize_index_url(index["url"]) == _normalize_index_url(format_origin(pin))
        }
        uv_settings = pyproject.get_table("tool", "uv")
        sources = [
            source
            for name, value in uv_settings.get("sources", {}).items()
            for source in ensure_list(value)
            if canonicalize_name(name) == pin.name and source.get("index") in index_names
        ]
        for source in sources:
            source["index"] = directory.name
        if sources:
            index = {"name": directory.name, "url": directory.as_uri(), "format": "flat"}
            uv_settings.setdefault("index", []).append({**index, "explicit": True})

    def _replace_stub(self, pin: ExportedPin) -> Pin | None:
        """Return the locked pin that `pin` is a stub of, if it is one."""
        paths = [wheel.path for wheel in pin.wheels if wheel.path] if isinstance(pin, Pin) else []
        for path in paths:
            if Path(path) in self._pins_by_stub:
                return replace(self._pins_by_stub[Path(path)], marker=pin.marker)
        return None

    def _list_members(self) -> list[Pyproject]:
        directories = self._project.root.member_directories
        return [Pyproject(directory, self.documents[directory]) for directory in directories]

    def _list_group_owners(self) -> list[Pyproject]:
        """Return the projects in which uv looks for the selected dependency groups."""
        return [self._project.root, *self._project.selected_members]

    def _restore_paths(self, pin: ExportedPin) -> ExportedPin:
        def restore_path(path: str | None) -> str | None:
            return path and os.path.normpath(path.removeprefix(str(self._directory)))

        def restore_file(file: DistributionFile) -> DistributionFile:
            return replace(file, path=restore_path(file.path)) if file.path else file

        if isinstance(pin, LocalSource):
            return replace(pin, directory=restore_path(pin.directory))
        return replace(
            pin,
            wheels=tuple(map(restore_file, pin.wheels)),
            sdist=pin.sdist and restore_file(pin.sdist),
            archive=pin.archive and restore_file(pin.archive),
        )

    def _find_used_extras(self, lock: TomlTable) -> dict[str, set[str]]:
        """Return the extras in use of each package that the job depends on; "" is the package.

        This traverses the lock, because `uv export` omits virtual packages.
        """
        dependencies: dict[tuple[str, str], list[TomlTable]] = defaultdict(list)
        for package in lock["package"]:
            dependencies[package["name"], ""] += package.get("dependencies", [])
            for extra, extra_dependencies in package.get("optional-dependencies", {}).items():
                dependencies[package["name"], extra] += extra_dependencies

        used_extras: dict[str, set[str]] = {}
        pending = self._list_direct_dependencies()
        while pending:
            dependency = pending.pop()
            visited = used_extras.setdefault(dependency["name"], set())
            for extra in {"", *dependency.get("extra", [])} - visited:
                visited.add(extra)
                pending += dependencies[dependency["name"], extra]
        return used_extras

    def _list_direct_dependencies(self) -> list[TomlTable]:
        """Return the selected members and group requirements, as dependency tables of uv.lock."""
        extras_by_package = group_extras_by_package(self._project, self._settings)
        if None in extras_by_package:
            shared_extras = extras_by_package.pop(None)
            for member in self._list_members():
                extras_by_package.setdefault(member.name, []).extend(shared_extras)
        dependencies = [{"name": name, "extra": names} for name, names in extras_by_package.items()]
        for pyproject in self._list_group_owners():
            for text in _list_group_requirements(pyproject, self._settings.groups):
                name = get_requirement_name(text)
                dependencies.append({"name": name, "extra": get_requirement_extras(text)})
        return dependencies


def _normalize_index_url(url: str) -> str:
    return remove_logins(url).removeprefix("file://").rstrip("/")


def _format_script_header(data: TomlTable) -> str:
    metadata = {key: value for key, value in data["project"].items() if key != "name"}
    text = tomli_w.dumps({**metadata, "tool": {"uv": data.get("tool", {}).get("uv", {})}})
    return "".join(f"# {line}\n" for line in ["/// script", *text.split("\n"), "///"])


def _clear_unused_requirements(
    pyproject: Pyproject, extras: set[str] | None, groups: Collection[str]
) -> None:
    """Clear all but `extras` and `groups`. If `extras` is None, clear the dependencies too.

    The names of cleared extras and groups remain, as `conflicts` and `default-groups` may use them.
    """
    metadata = pyproject.get_table("project")
    if extras is None and metadata:
        # If no field is dynamic, uv does not build the package to read its metadata.
        metadata.update(dependencies=[], dynamic=[], version=metadata.get("version", "0"))

    used_extras = _expand_extras(pyproject, extras or ())
    for name, extra_requirements in _get_extras(pyproject).items():
        if name not in used_extras:
            extra_requirements.clear()

    used_groups = _expand_groups(pyproject, groups)
    for name, group_requirements in _get_groups(pyproject).items():
        if name not in used_groups:
            group_requirements.clear()
    if "dev" not in used_groups:
        pyproject.get_table("tool", "uv").pop("dev-dependencies", None)

    _remove_unused_sources(pyproject, used_extras, used_groups)


def _remove_unused_sources(pyproject: Pyproject, extras: set[str], groups: set[str]) -> None:
    def is_used(source: TomlTable) -> bool:
        if "extra" in source and canonicalize_name(source["extra"]) not in extras:
            return False
        return "group" not in source or canonicalize_name(source["group"]) in groups

    table = pyproject.get_table("tool", "uv").get("sources", {})
    for name, sources in list(table.items()):
        table[name] = [source for source in ensure_list(sources) if is_used(source)]
        if not table[name]:
            del table[name]


def _get_extras(pyproject: Pyproject) -> dict[str, list[str]]:
    extras = pyproject.get_table("project", "optional-dependencies")
    return {canonicalize_name(name): requirements for name, requirements in extras.items()}


def _get_groups(pyproject: Pyproject) -> dict[str, list[str | TomlTable]]:
    groups = pyproject.get_table("dependency-groups")
    return {canonicalize_name(name): items for name, items in groups.items()}


def _expand_extras(pyproject: Pyproject, names: Iterable[str]) -> set[str]:
    """Return `names` and the project's other extras that they require, recursively."""
    extras = _get_extras(pyproject)
    expanded = set(names)
    pending = list(expanded)
    while pending:
        for requirement in extras.get(pending.pop(), []):
            if get_requirement_name(requirement) == pyproject.name:
                new_names = set(get_requirement_extras(requirement)) - expanded
                expanded |= new_names
                pending += new_names
    return expanded


def _expand_groups(pyproject: Pyproject, names: Iterable[str]) -> set[str]:
    """Return `names` and the dependency groups that they include, recursively."""
    groups = _get_groups(pyproject)
    expanded = set()
    pending = list(names)
    while pending:
        name = canonicalize_name(pending.pop())
        if name not in expanded:
            expanded.add(name)
            items = groups.get(name, [])
            pending += [item["include-group"] for item in items if isinstance(item, dict)]
    return expanded


def _list_group_requirements(pyproject: Pyproject, names: Iterable[str]) -> list[str]:
    expanded = _expand_groups(pyproject, names)
    groups = _get_groups(pyproject)
    items = [item for name in expanded for item in groups.get(name, [])]
    if "dev" in expanded:
        items += pyproject.get_table("tool", "uv").get("dev-dependencies", [])
    return [item for item in items if isinstance(item, str)]
