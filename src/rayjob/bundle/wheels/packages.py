"""Prepares each directory or git package: as a wheel, or as source for the nodes to build."""

import os
import tempfile
import zipfile
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

from rayjob import cache, progress
from rayjob.bundle.blob import Blob, write_member
from rayjob.bundle.layout import Layout
from rayjob.bundle.target import check_wheel_compatibility
from rayjob.bundle.tree import Tree, follow_links, scan_project_trees, scan_tree
from rayjob.bundle.wheels import git, local, node_builds
from rayjob.bundle.wheels.backend import build_wheel
from rayjob.bundle.wheels.build_system import is_declarative
from rayjob.bundle.wheels.context import BuildContext
from rayjob.bundle.wheels.portability import requires_node_build
from rayjob.bundle.wheels.sources import GitSource, LocalSource
from rayjob.bundle.wheels.wheel_file import read_wheel_metadata
from rayjob.config.loader import Config
from rayjob.config.project import Pyproject, canonicalize_name
from rayjob.config.validation import suggest_choice
from rayjob.errors import ConfigError
from rayjob.process import CommandError
from rayjob.protocol.editable import relocate_editable
from rayjob.protocol.wheels import write_wheel

_MAX_CONCURRENT_BUILDS = 4


@dataclass(frozen=True)
class EditableWheel:
    """An editable wheel, relocated to the job's directory."""

    path: Path
    import_paths: Sequence[str]
    """The local directories that it adds to `sys.path`."""
    hook_paths: Sequence[str]
    """The local packages and modules that its import hooks provide."""
    unresolved_paths: Sequence[str]
    """All those paths as the wheel has them, before symbolic links are resolved."""


@dataclass(frozen=True, eq=False)
class BuiltPackage:
    """A package as its backend built it, before excluded files and secrets are removed."""

    locked_source: LocalSource
    """Its `editable` says whether the job imports the package from its files."""
    context: BuildContext
    version: str | None = None
    wheel: Path | None = None
    """The regular wheel. An editable package has one only in a bundle that is built to be kept."""
    editable_wheel: EditableWheel | None = None
    is_built_on_node: bool = False
    build_key: str | None = None
    overrides_source: bool = False
    """Whether `uv run` would install it as editable, but the nodes cannot."""
    source_zip: Path | None = None
    """The files of a commit, for the nodes to build."""
    tree: Tree | None = None
    """The package's files, if it comes from a directory. They are listed after all the builds."""


@dataclass(frozen=True)
class PackageBuilder:
    """Builds the local packages of one environment."""

    config: Config
    context: BuildContext
    layout: Layout
    output_directory: Path
    include_regular_wheels: bool
    """Whether to build a regular wheel of each editable package too."""

    def build_packages(self, sources: Sequence[LocalSource]) -> list[BuiltPackage]:
        """Return the package of each of `sources`, in order."""
        is_editable = self.config.settings.editable
        sources = [replace(each, editable=each.editable and is_editable) for each in sources]
        with ThreadPoolExecutor(_MAX_CONCURRENT_BUILDS) as pool:
            git_packages = {
                source: pool.submit(self._build_from_git, source, source.git)
                for source in sources
                if source.git
            }
            packages = self._build_from_directories([s for s in sources if not s.git], pool)
            packages |= {source: future.result() for source, future in git_packages.items()}
        for package in packages.values():
            self._check_compatibility(package)
        return [packages[source] for source in sources]

    def _build_from_git(self, source: LocalSource, git_source: GitSource) -> BuiltPackage:
        def list_files() -> dict[str, Blob]:
            checkout = git.get_checkout(source.name, git_source, self.context.uv_config).resolve()
            tree = follow_links(scan_tree(checkout), checkout)
            return {name: Blob.from_file(tree.get_path(name)) for name in tree.files}

        package = BuiltPackage(source, self.context, source.version)
        if not self._is_assigned_to_nodes(source.name):
            wheel = git.get_wheel(source.name, source.version, git_source, self.context)
            if wheel and self._is_usable(source, wheel):
                return replace(package, wheel=wheel, version=_get_version(wheel))
        return replace(
            package,
            is_built_on_node=True,
            build_key=self.context.get_rebuild_nonce(source.name),
            source_zip=create_source_zip(("all files", vars(git_source)), list_files),
        )

    def _build_from_directories(
        self, sources: Sequence[LocalSource], pool: ThreadPoolExecutor
    ) -> dict[LocalSource, BuiltPackage]:
        local_sources = [source for source in sources if self._can_build_here(source)]
        editable_sources = [
            source
            for source in sources
            if source.editable and self.include_regular_wheels
            if not self._is_assigned_to_nodes(source.name)
        ]
        builds = {each: pool.submit(self._build_regular_wheel, each) for each in editable_sources}
        # No node installs the wheel of a package that it builds, and that may work only there.
        regular_wheels = {
            source: build.result()
            for source, build in builds.items()
            if source in local_sources or not isinstance(build.exception(), CommandError)
        }

        packages = {}
        for source, installed in self._install_wheels(local_sources, regular_wheels).items():
            package = self._create_local_package(source, installed, regular_wheels.get(source))
            if package:
                packages[source] = package
        for source in sources:
            if source not in packages:
                packages[source] = self._create_node_package(source, regular_wheels.get(source))
        return packages

    def _install_wheels(
        self, sources: Sequence[LocalSource], regular_wheels: Mapping[LocalSource, Path]
    ) -> dict[LocalSource, local.InstalledWheel]:
        trees = {source: self._scan_package(source) for source in sources if not source.editable}
        with local.find_modified_sources(trees, self.context) as modified_names:
            installed = local.install_wheels(
                sources, self.context, self.output_directory, modified_names
            )
        # uv's cached editable wheel may have an older version or README than the regular wheel.
        outdated = [
            source
            for source, wheel in regular_wheels.items()
            if source in installed and read_wheel_metadata(wheel) != installed[source].metadata
        ]
        outdated_names = [source.name for source in outdated]
        return installed | local.install_wheels(
            outdated, self.context, self.output_directory, outdated_names
        )

    def _create_local_package(
        self, source: LocalSource, installed: local.InstalledWheel, regular_wheel: Path | None
    ) -> BuiltPackage | None:
        """Return None if the build has turned out to be specific to this machine."""
        directory = Path(tempfile.mkdtemp(dir=self.output_directory))
        if not source.editable:
            path = installed.get_or_write_archive(directory)
            package = BuiltPackage(source, self.context, _get_version(path), path)
            return package if self._is_usable(source, path) else None
        try:
            relocated = relocate_editable(
                installed.dist_info_name, installed.members, self.layout.find_import_name
            )
        except ValueError as error:
            raise ConfigError(
                f"the editable package {source.name} is imported from {error}, which is outside "
                "the workspace and its local packages",
                "move that directory into the package, or set `editable = false`",
            ) from None
        path = write_wheel(installed.dist_info_name, relocated.members, directory)
        wheel = EditableWheel(
            path,
            import_paths=[*map(os.path.realpath, relocated.import_paths)],
            hook_paths=[*map(os.path.realpath, relocated.hook_paths)],
            unresolved_paths=[*relocated.import_paths, *relocated.hook_paths],
        )
        package = BuiltPackage(source, self.context, _get_version(path), regular_wheel, wheel)
        return package if self._is_usable(source, path) else None

    def _create_node_package(self, source: LocalSource, regular_wheel: Path | None) -> BuiltPackage:
        pyproject = Pyproject.read(source.real_directory)
        has_environments = bool(self.config.settings.environments)
        is_editable = source.editable and node_builds.can_build_editable(
            source.name, pyproject, self.context, has_environments
        )
        tree = self._scan_package(source)
        build_key = node_builds.compute_build_key(source.name, tree, self.context)
        if regular_wheel:
            version: str | None = _get_version(regular_wheel)
        else:
            version = source.version or node_builds.find_version(pyproject, build_key, self.context)
        return BuiltPackage(
            replace(source, editable=is_editable),
            self.context,
            version,
            regular_wheel if is_editable else None,
            is_built_on_node=True,
            build_key=build_key,
            overrides_source=source.editable and not is_editable,
        )

    def _build_regular_wheel(self, source: LocalSource) -> Path:
        directory = Path(tempfile.mkdtemp(dir=self.output_directory))
        with progress.report_step(f"building {source.name}"):
            return build_wheel(source.name, source.real_directory, directory, self.context)

    def _scan_package(self, source: LocalSource) -> Tree:
        directory = source.real_directory
        trees = scan_project_trees(self.config, [directory], self.layout.package_directories)
        return follow_links(trees[directory], self.config.project.root.directory)

    def _is_assigned_to_nodes(self, name: str) -> bool:
        # A build without isolation imports the locked packages, which only the nodes have.
        names = map(canonicalize_name, self.config.settings.build_on_node)
        return name in names or self.context.is_isolation_disabled(name)

    def _can_build_here(self, source: LocalSource) -> bool:
        if self._is_assigned_to_nodes(source.name):
            return False
        pyproject = Pyproject.read(source.real_directory)
        if source.name in self.context.locally_built_names or is_declarative(pyproject):
            return True
        tree = self._scan_package(source)
        filenames = (name for name in tree.files if not tree.is_excluded(name))
        return not requires_node_build(pyproject, filenames, self.context)

    def _is_usable(self, source: LocalSource, wheel: Path) -> bool:
        return is_pure(wheel) or source.name in self.context.locally_built_names

    def _check_compatibility(self, package: BuiltPackage) -> None:
        wheel = package.editable_wheel.path if package.editable_wheel else package.wheel
        if wheel and not is_pure(wheel) and not package.is_built_on_node:
            check_wheel_compatibility(wheel, self.context.target, package.locked_source.marker)


def check_build_settings(
    config: Config, sources: Sequence[LocalSource], locked_names: Collection[str]
) -> None:
    """Raise ConfigError if `build-on-node` or `build-locally` names a package that it cannot."""
    on_node = set(map(canonicalize_name, config.settings.build_on_node))
    locally = set(map(canonicalize_name, config.settings.build_locally))
    source_names = {source.name for source in sources}
    for key, names, known_names, description in (
        ("build-on-node", on_node, source_names, "a git or path dependency"),
        ("build-locally", locally, {*locked_names}, "a package"),
    ):
        if names - known_names:
            name = min(names - known_names)
            raise ConfigError(
                f"`{key}` names {name}, which is not {description} of this job",
                suggest_choice(name, sorted(known_names)),
            )
    if on_node & locally:
        raise ConfigError(
            f"both `build-on-node` and `build-locally` name {min(on_node & locally)}",
            "remove it from one of them",
        )


def create_source_zip(cache_key: object, get_files: Callable[[], Mapping[str, Blob]]) -> Path:
    """Return the cached zip for `cache_key`, creating it from `get_files()` if necessary."""

    def write_zip(directory: Path) -> None:
        with zipfile.ZipFile(directory / "source.zip", "w") as archive:
            for name, blob in get_files().items():
                write_member(archive, name, blob.iter_chunks(), blob.size, blob.mode)

    return cache.get_or_create_directory("sources", cache_key, write_zip) / "source.zip"


def is_pure(wheel: Path) -> bool:
    return wheel.name.endswith("-any.whl")


def _get_version(wheel: Path) -> str:
    return wheel.name.split("-")[1]
