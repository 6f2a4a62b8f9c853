"""Prepares source builds on the nodes: uv's settings, and the requirements they cannot download.

A node must never look up a requirement on an index that the project would not have used for it.
So the client resolves each requirement that a node cannot search for, and the bundle pins it. If
the project has a private index, that is all of them, and the nodes search no index.
"""

import io
import sys
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import tomli

from rayjob import cache, progress
from rayjob.bundle.blob import Blob
from rayjob.bundle.lock.build_hook import get_dynamic_requirements
from rayjob.bundle.lock.export import ExportedPin, compute_lock_digest, format_origin, parse_pylock
from rayjob.bundle.lock.model import LockedEnvironment
from rayjob.bundle.lock.node_indexes import select_node_indexes
from rayjob.bundle.lock.node_settings import get_private_requirement_names, sanitize_settings
from rayjob.bundle.lock.vendoring import IndexProbe, VendoredFiles, fetch_file
from rayjob.bundle.target import select_required
from rayjob.bundle.uv_config import TomlTable
from rayjob.bundle.wheels import backend, build_system, git, wheel_file
from rayjob.bundle.wheels.context import EXTRA_BUILD_DEPENDENCIES
from rayjob.config.project import Pyproject, get_requirement_name
from rayjob.errors import ConfigError
from rayjob.process import CommandError, find_uv, run_command
from rayjob.protocol import codec
from rayjob.protocol.codec import Key
from rayjob.protocol.environment import LocalPackage, Pin

_LocalProjects = list[tuple[LocalPackage, Pyproject]]


@dataclass(frozen=True)
class _BuildInputs:
    """What the bundle gives to the nodes' builds."""

    settings: Annotated[Mapping[str, Any], Key("settings")]
    """uv's index and resolver settings."""
    pins: Annotated[tuple[Pin, ...], Key("pins")]
    files: Annotated[Mapping[str, str], Key("files")]
    """The local path of each vendored file, by its path in the bundle."""


@dataclass(frozen=True)
class _NodeBuild:
    """A package that a node may build."""

    name: str
    pyproject: Pyproject
    directory: Path
    """The source, which is a temporary copy unless `is_editable`."""
    is_editable: bool = False


def prepare_node_builds(locked: LockedEnvironment) -> LockedEnvironment:
    """Add the uv settings and the files that the nodes need to build source packages."""
    environment = locked.environment
    packages = [each for each in environment.packages if each.source or each.directory is not None]
    if not (packages or locked.built_on_nodes or any(map(_may_need_build, environment.pins))):
        return locked

    inputs = _get_build_inputs(locked, packages)
    entries = dict(locked.entries)
    entries |= {name: Blob.from_file(path) for name, path in inputs.files.items()}
    settings = sanitize_settings({**locked.build_context.settings, **inputs.settings})
    uv_config = locked.build_context.uv_config
    source_names = {pin.name for pin in environment.pins if pin.sdist or pin.archive}
    if names := sorted(name for name in source_names if not uv_config.is_build_allowed(name)):
        settings["no-build-package"] = names

    for package in packages:
        if package.source:
            path, subdirectory = package.source.path, package.source.subdirectory
            requirements = settings.get(EXTRA_BUILD_DEPENDENCIES, {}).get(package.name, [])
            entries[path] = _rewrite_build_system(entries[path], subdirectory, requirements)
    environment = replace(environment, uv_settings=settings, build_pins=inputs.pins)
    return replace(locked, environment=environment, entries=entries)


def _may_need_build(pin: Pin) -> bool:
    """Return whether a node that differs from the target might have to build `pin`."""
    return bool(pin.sdist) and not any(wheel.filename.endswith("-any.whl") for wheel in pin.wheels)


def _rewrite_build_system(source_zip: Blob, subdirectory: str, requirements: list[str]) -> Blob:
    """Return `source_zip` with a build system that gets `requirements` and does not use rayjob."""
    with _open_zip(source_zip) as archive:
        name = str(Path(subdirectory, "pyproject.toml"))
        text = archive.read(name).decode("utf-8-sig") if name in archive.namelist() else ""
        pyproject = Pyproject(Path(), tomli.loads(text))
        # `uv build` applies `extra-build-dependencies` only to a package with a [project] name.
        missing = [] if pyproject.get_table("project") else requirements
        if not missing and not build_system.requires_rayjob(pyproject):
            return source_zip

        def write_zip(directory: Path) -> None:
            import tomli_w

            rewritten = build_system.remove_rayjob_hook(pyproject)
            rewritten.get_table("build-system")["requires"] += missing
            changes = {name: tomli_w.dumps(rewritten.data).encode()}
            with (directory / "source.zip").open("wb") as file:
                wheel_file.replace_members(archive, changes, file)

        key = (source_zip.sha256, name, missing)
        directory = cache.get_or_create_directory("sources", key, write_zip)
        return Blob.from_file(directory / "source.zip")


def _open_zip(blob: Blob) -> zipfile.ZipFile:
    content = blob.content
    return zipfile.ZipFile(content if isinstance(content, str) else io.BytesIO(content))


def _get_build_inputs(locked: LockedEnvironment, packages: list[LocalPackage]) -> _BuildInputs:
    """Return the cached build inputs, or collect and cache them."""
    projects = [(package, _read_pyproject(locked, package)) for package in packages]
    key = _create_cache_key(locked, projects)
    if data := cache.get_value("build-inputs", key):
        inputs = codec.from_plain(_BuildInputs, data)
        if all(Path(path).is_file() for path in inputs.files.values()):
            return inputs

    with progress.report_step("preparing the nodes' builds"):
        collector = _BuildInputCollector(locked, projects)
        collector.add_builds()
    inputs = collector.get_inputs()
    if collector.is_cacheable:
        cache.set_value("build-inputs", key, codec.to_plain(inputs))
    return inputs


def _read_pyproject(locked: LockedEnvironment, package: LocalPackage) -> Pyproject:
    source = next(
        source
        for source in locked.sources
        if source.name == package.name and source.marker == package.marker
    )
    if source.git:
        checkout = git.get_checkout(source.name, source.git, locked.build_context.uv_config)
        return Pyproject.read(checkout / source.git.subdirectory)
    return Pyproject.read(Path(str(source.directory)))


def _create_cache_key(locked: LockedEnvironment, projects: _LocalProjects) -> object:
    context = locked.build_context
    project = context.uv_config.project
    target = context.target
    assumed_target = (target.assumed_python, target.assumed_platform)
    return (
        # For a script with no lock, the digest costs a resolution.
        compute_lock_digest(project) if projects or locked.built_on_nodes else project.lock_path,
        [pin.name for pin in locked.environment.pins if any(file.path for file in pin.files)],
        [(each.name, each.directory) for each, _ in projects],
        [(pyproject.data, _hash_setup_files(pyproject)) for _, pyproject in projects],
        (locked.built_on_nodes, locked.vendored, assumed_target, target.platforms),
        (context.cache_key, context.versions),
        cache.get_value("invalidations", project.lock_path),  # See `invalidate_cache`.
    )


def _hash_setup_files(pyproject: Pyproject) -> list[str]:
    """Hash the only other files that uv assumes a package's build requirements to depend on."""
    paths = (pyproject.directory / name for name in ("setup.py", "setup.cfg"))
    return [Blob.from_file(path).sha256 for path in paths if path.is_file()]


class _BuildInputCollector:
    """Resolves the requirements of each build, and pins those that nodes cannot search for."""

    def __init__(self, locked: LockedEnvironment, projects: _LocalProjects) -> None:
        self._locked = locked
        self._projects = projects
        self._context = locked.build_context
        self._uv_config = locked.build_context.uv_config
        self._target = locked.build_context.target
        self._root_sources = self._uv_config.get_sources(self._uv_config.project.root)
        self._private_url_names = get_private_requirement_names(self._context.settings)
        self._reserved_names = self._list_reserved_names()
        self._indexes = select_node_indexes(locked, bool(self._reserved_names))
        self._vendored_files = VendoredFiles(self._context)
        self._pins: list[Pin] = []
        self._origins: dict[str, dict[str, tuple[str, ...]]] = {}
        """For each requirement and each build that has it, its origin on each candidate node."""
        self._added_sdists: set[tuple[str, str | None]] = set()

    @property
    def is_cacheable(self) -> bool:
        return self._vendored_files.is_cacheable and not self._vendored_files.input_hashes

    def add_builds(self) -> None:
        """Add the builds of the local packages, and of the pins that have no wheel."""
        if self._indexes.is_search_allowed and not self._reserved_names:
            return
        for package, pyproject in self._projects:
            with self._open_local_build(package, pyproject) as build:
                self._add_build(build)
        for pin in self._locked.environment.pins:
            if pin.name in self._locked.built_on_nodes and self._target.find_node(pin.marker):
                self._add_sdist_build(pin)

    def get_inputs(self) -> _BuildInputs:
        pins = list(self._pins)
        for name in sorted({pin.name for pin in pins}):
            self._check_single_origin(name)
        # A hook may return a reserved name only on a node, which then must not find it.
        pins += map(Pin, sorted(self._reserved_names - self._origins.keys()))
        return _BuildInputs(self._indexes.settings, tuple(pins), self._vendored_files.files)

    def _list_reserved_names(self) -> set[str]:
        """Return the names that some build takes from a source of their own, not by a search."""
        names = set(self._private_url_names)
        for requirements in self._context.settings.get(EXTRA_BUILD_DEPENDENCIES, {}).values():
            names.update(_select_sources(self._root_sources, requirements))
        for package, pyproject in self._projects:
            names.update(self._get_sources(package.name, pyproject))
        return names - {"rayjob"}

    def _get_sources(self, name: str, pyproject: Pyproject) -> TomlTable:
        """Return the `tool.uv.sources` that apply to the build requirements of package `name`."""
        inherited_sources = self._root_sources
        if pyproject.directory not in self._uv_config.project.root.member_directories:
            extra_requirements = self._context.get_extra_requirements(name)
            inherited_sources = _select_sources(inherited_sources, extra_requirements)
        return inherited_sources | self._uv_config.get_sources(pyproject)

    @contextmanager
    def _open_local_build(
        self, package: LocalPackage, pyproject: Pyproject
    ) -> Iterator[_NodeBuild]:
        if package.directory is not None:
            yield _NodeBuild(package.name, pyproject, pyproject.directory, is_editable=True)
            return
        assert package.source
        source_zip = self._locked.entries[package.source.path]
        with cache.create_temporary_directory() as root, _open_zip(source_zip) as archive:
            archive.extractall(root)
            directory = root / package.source.subdirectory
            yield _NodeBuild(package.name, pyproject, directory)

    def _add_sdist_build(self, pin: Pin) -> None:
        file = pin.sdist or pin.archive
        if not file or (pin.name, pin.version) in self._added_sdists:
            return
        if not self._uv_config.is_build_allowed(pin.name):
            return
        self._added_sdists.add((pin.name, pin.version))
        if not file.path:
            sdist = fetch_file(pin.name, file, self._uv_config)
        elif file.path in self._locked.entries:
            sdist = Path(str(self._locked.entries[file.path].content))
        else:
            sdist = Path(self._vendored_files.files[file.path])
        with backend.unpack_sdist(sdist) as root:
            directory = root / (file.subdirectory or "")
            # uv ignores the `tool.uv.sources` of an sdist.
            table = Pyproject.read(directory).get_table("build-system")
            pyproject = Pyproject(sdist, {"build-system": table})
            self._add_build(_NodeBuild(pin.name, pyproject, directory))

    def _add_build(self, build: _NodeBuild) -> None:
        if self._context.is_isolation_disabled(build.name):
            return

        requirements = build_system.exclude_rayjob(
            build_system.get_build_requirements(build.pyproject)
        )
        requirements += self._context.get_extra_requirements(build.name)
        sources = self._get_sources(build.name, build.pyproject)
        python = self._context.select_python([Pyproject.read(build.directory)])
        project = self._create_project(build.name, requirements, sources, python.minor_version)
        with project as project_directory:
            requirements += get_dynamic_requirements(
                build.name, build.directory, project_directory, self._context, build.is_editable
            )
        resolved = self._resolve_requirements(build.name, requirements, sources)
        self._record_origins(build.name, resolved)

        pinned_names = self._private_url_names | _select_sources(sources, requirements).keys()
        searched_pins, pins = [], []
        for pin in resolved:
            if not isinstance(pin, Pin):
                raise ConfigError(
                    f"the nodes build {build.name}, which needs {pin.name} from git or from a "
                    "directory",
                    f"provide {pin.name} as a wheel, or list {build.name} in `build-locally`",
                )
            if self._indexes.is_search_allowed and pin.name not in pinned_names:
                searched_pins.append(pin)
            else:
                pins.append(pin)
        # A requirement with no wheel is one more build.
        for pin in (*searched_pins, *self._add_pins(pins)):
            if self._context.is_installed_from_source(pin, self._target.nodes):
                self._add_sdist_build(pin)

    def _create_project(
        self, name: str, requirements: list[str], sources: TomlTable, python_version: str
    ) -> AbstractContextManager[Path]:
        """Create a temporary project that depends on the build requirements of package `name`."""
        overrides = {
            "sources": _select_sources(sources, requirements),
            "constraint-dependencies": [
                *self._context.get_constraints(name),
                build_system.FORBID_RAYJOB,
            ],
        }
        return self._uv_config.create_temporary_project(requirements, python_version, overrides)

    def _resolve_requirements(
        self, name: str, requirements: list[str], sources: TomlTable
    ) -> list[ExportedPin]:
        """Return the pins that some node requires. Those that all require have no marker."""
        command = (find_uv(), "export", "--format=pylock.toml", "--python", sys.executable)
        python_version = self._target.python_minor_version
        with self._create_project(name, requirements, sources, python_version) as directory:
            try:
                exported = parse_pylock(run_command(*command, cwd=directory), directory)
            except CommandError as error:
                raise ConfigError(
                    f"cannot resolve the build requirements of {name} for the nodes:\n"
                    f"{error.output}",
                    "fix its `build-system.requires`, or uv's indexes",
                ) from None
        pins = []
        for pin in exported:
            is_required = [select_required([pin], node) for node in self._target.candidate_nodes]
            if any(is_required):
                pins.append(replace(pin, marker=None) if all(is_required) else pin)
        return pins

    def _record_origins(self, build_name: str, pins: list[ExportedPin]) -> None:
        for name in {pin.name for pin in pins}:
            candidates = [pin for pin in pins if pin.name == name]
            self._origins.setdefault(name, {})[build_name] = tuple(
                next(map(format_origin, select_required(candidates, node)), "")
                for node in self._target.candidate_nodes
            )

    def _check_single_origin(self, name: str) -> None:
        """Raise ConfigError if two builds on one node, which share pins, disagree about `name`."""
        origins_by_build = self._origins[name]
        for node_origins in zip(*origins_by_build.values(), strict=True):
            builds = dict(zip(node_origins, origins_by_build, strict=True))
            uses = [f"{build} from {origin}" for origin, build in builds.items() if origin]
            if len(uses) > 1:
                raise ConfigError(
                    f"the nodes' builds take {name} from two sources: {uses[0]}, and {uses[1]}",
                    f"list {name} in `extra-build-dependencies` for both, so that its entry in "
                    "[tool.uv.sources] applies to both",
                )

    def _add_pins(self, pins: list[Pin]) -> list[Pin]:
        """Pin `pins` for the nodes' builds, and vendor those that the nodes cannot download."""
        probe = IndexProbe.from_pins([] if self._locked.vendored else pins, self._uv_config)
        private_pins, public_pins = [], []
        for pin in pins:
            index = pin.index or ""
            # An index cannot list an archive, whose file name need not have a version.
            is_unlistable = bool(pin.archive and not pin.archive.is_wheel)
            is_private = probe.is_private(pin) or self._indexes.is_vendored(index)
            if not (self._locked.vendored or is_private or is_unlistable):
                # A node replaces the index of a build pin with its mirror of the default index.
                is_default = self._uv_config.is_default_index(index)
                public_pins.append(pin if is_default else replace(pin, index=None))
            elif any(node.requires_package(pin) for node in self._target.nodes):
                private_pins.append(pin)
            else:
                public_pins.append(Pin(pin.name))
        added_pins = [*public_pins, *self._vendored_files.add_pins(private_pins, as_wheels=True)]
        self._pins += [pin for pin in added_pins if pin not in self._pins]
        return added_pins


def _select_sources(sources: TomlTable, requirements: list[str]) -> TomlTable:
    names = {get_requirement_name(text) for text in requirements}
    return {name: source for name, source in sources.items() if name in names}
