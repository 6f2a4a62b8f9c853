"""Converts the selected files and the built packages to a bundle's entries."""

import platform
import re
import zipfile
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from rayjob import cache
from rayjob.bundle.blob import Blob, create_read_error
from rayjob.bundle.files.job_files import SelectedFile
from rayjob.bundle.files.secret_filter import FilteredMembers, SecretFilter
from rayjob.bundle.files.selection import FileSelection
from rayjob.bundle.limits import enforce_bundle_limits, enforce_implicit_limit
from rayjob.bundle.tree import Tree, follow_links
from rayjob.bundle.wheels.packages import BuiltPackage, create_source_zip, is_pure
from rayjob.bundle.wheels.wheel_file import copy_archive
from rayjob.config.loader import Config
from rayjob.errors import BuildError
from rayjob.protocol.environment import LocalPackage, SourceArchive
from rayjob.protocol.uploads import FILES_PREFIX

_COMPILED_LIBRARY = re.compile(r"\.(so(\.\d+)*|dylib|a)$")


@dataclass(frozen=True)
class BundleEntries:
    packages: Mapping[BuiltPackage, LocalPackage]
    """The manifest's record of each built package."""
    archives: Mapping[str, Blob]
    """The wheels and source archives that those records refer to."""
    files: Mapping[str, Blob]
    """The entries under `files/`."""
    excluded_secrets: tuple[str, ...]
    installed_paths: frozenset[str]
    """The local files that the job gets as members of wheels that are not editable."""


def create_entries(
    config: Config, selection: FileSelection, packages: Sequence[BuiltPackage], vendored_size: int
) -> BundleEntries:
    """Filter `selection` and `packages`, and enforce the size limits.

    `vendored_size` is the total size of the bundle's other entries.
    """
    secret_filter = SecretFilter(config, selection.files.values(), packages)
    packer = _PackagePacker(config, selection, secret_filter, vendored_size)
    packer.enforce_limits()  # Before any file is read.
    files = secret_filter.filter_files(selection.files)
    records = {package: packer.add_package(package) for package in packages}
    packer.enforce_limits()
    return BundleEntries(
        packages=records,
        archives=packer.archives,
        files={FILES_PREFIX + name: blob for name, blob in files.items()},
        excluded_secrets=tuple(sorted(secret_filter.excluded_secrets)),
        installed_paths=frozenset(secret_filter.installed_files),
    )


def read_selected_files(
    config: Config,
    selection: FileSelection,
    packages: Sequence[BuiltPackage],
    paths: Collection[str],
) -> dict[str, Blob | None]:
    """Return what `create_entries` would for the files at `paths`; None for those it would omit."""
    secret_filter = SecretFilter(config, selection.files.values(), packages)
    _PackagePacker(config, selection, secret_filter, vendored_size=0).enforce_limits()
    files = {name: file for name, file in selection.files.items() if file.path in paths}
    names = filter(None, map(selection.layout.find_name, paths))
    omitted_names = [name for name in names if not selection.has_file_or_link(name)]
    return {**dict.fromkeys([*omitted_names, *files]), **secret_filter.filter_files(files)}


class _PackagePacker:
    """Creates the archives of built packages, and tracks the size of the bundle."""

    def __init__(
        self,
        config: Config,
        selection: FileSelection,
        secret_filter: SecretFilter,
        vendored_size: int,
    ) -> None:
        self._project = config.project
        self._selection = selection
        self._secret_filter = secret_filter
        self._sizes = {name: file.status.st_size for name, file in selection.files.items()}
        self._selected_paths = {file.path for file in selection.files.values()}
        self._counted_sizes = set(self._sizes.values())
        self._sizes["vendored packages"] = vendored_size
        self._implicit_sizes = {
            file.path: file.status.st_size
            for file in selection.files.values()
            if not file.is_explicit
        }
        self.archives: dict[str, Blob] = {}

    def enforce_limits(self) -> None:
        enforce_implicit_limit(self._implicit_sizes, self._project.directory, self._selection.trees)
        archive_sizes = {name: blob.size for name, blob in self.archives.items()}
        enforce_bundle_limits(self._sizes | archive_sizes)

    def add_package(self, package: BuiltPackage) -> LocalPackage:
        """Add the wheels and the source archive of `package`, and return its manifest record."""
        source = package.locked_source
        record = LocalPackage(source.name, package.version, source.marker)
        try:
            if package.wheel:
                record = replace(record, wheel=self._add_wheel("wheels", package, package.wheel))
            if package.editable_wheel:
                path = self._add_wheel("editable", package, package.editable_wheel.path)
                record = replace(record, editable=path)
            if not package.is_built_on_node:
                is_compiled = not is_pure(Path(record.editable or record.wheel or ""))
                return replace(record, glibc=_get_glibc_version() if is_compiled else None)
            record = replace(record, build_key=package.build_key)
            if source.editable:
                prefix = self._selection.layout.get_prefix(source.real_directory)
                return replace(record, directory=prefix)
            return replace(
                record, source=self._add_source(package), overrides_source=package.overrides_source
            )
        except zipfile.BadZipFile as error:
            raise BuildError(
                f"an archive that was built for {source.name} is damaged: {error}",
                f"delete {cache.get_root()} and try again",
            ) from None
        except FileNotFoundError as error:
            raise create_read_error(error.filename, error) from None

    def _add_wheel(self, directory: str, package: BuiltPackage, wheel: Path) -> str:
        with zipfile.ZipFile(wheel) as archive:
            members = self._secret_filter.filter_archive(archive, package, directory == "editable")
            if package.tree:
                self._add_member_sizes(package, archive, members)
            blob = _create_filtered_archive(wheel, archive, members)
        return self._add_archive(directory, package, wheel.name, blob)

    def _add_source(self, package: BuiltPackage) -> SourceArchive:
        source = package.locked_source
        if package.source_zip:
            with zipfile.ZipFile(package.source_zip) as archive:
                members = self._secret_filter.filter_archive(archive, package)
                blob = _create_filtered_archive(package.source_zip, archive, members)
        else:
            assert package.tree
            blob = self._create_source_archive(package.tree)
        path = self._add_archive("sources", package, f"{source.name}.zip", blob)
        if source.git:
            return SourceArchive(path, source.git.subdirectory, source.git.commit)
        return SourceArchive(path)

    def _create_source_archive(self, tree: Tree) -> Blob:
        tree = follow_links(tree, self._project.root.directory)
        files = {
            name: SelectedFile(tree.get_path(name), status, is_explicit=True)
            for name, status in tree.files.items()
            if not tree.is_excluded(name)
        }
        blobs = self._secret_filter.filter_files(files)
        cache_key = {name: (blob.sha256, blob.executable) for name, blob in blobs.items()}
        return Blob.from_file(create_source_zip(cache_key, lambda: blobs))

    def _add_archive(self, directory: str, package: BuiltPackage, name: str, blob: Blob) -> str:
        path = f"{directory}/{package.locked_source.path_prefix}{name}"
        self.archives[path] = blob
        return path

    def _add_member_sizes(
        self, package: BuiltPackage, archive: zipfile.ZipFile, members: FilteredMembers
    ) -> None:
        """Count the members of a local wheel that are neither selected files nor compiled code."""
        for path, file in self._secret_filter.installed_files.items():
            if path not in self._selected_paths:
                self._implicit_sizes[path] = file.status.st_size
                self._counted_sizes.add(file.status.st_size)
        # A member of the same size as a file that has been counted is presumably a copy of it.
        for name in members:
            size = archive.getinfo(name).file_size
            if size not in self._counted_sizes and not _COMPILED_LIBRARY.search(name):
                self._implicit_sizes[f"{name} in {package.locked_source.name}"] = size
        enforce_implicit_limit(self._implicit_sizes, self._project.directory, self._selection.trees)


def _get_glibc_version() -> str | None:
    library, version = platform.libc_ver()
    return version if library == "glibc" else None


def _create_filtered_archive(
    path: Path, archive: zipfile.ZipFile, members: FilteredMembers
) -> Blob:
    """Return `archive`, which was read from `path`, with only `members`. Only that is cached."""
    original = Blob.from_file(path, in_memory=True)
    redacted = {name: content for name, content in members.items() if content is not None}
    file_count = sum(not info.is_dir() for info in archive.infolist())
    if not redacted and len(members) == file_count:
        if isinstance(original.content, bytes) or path.is_relative_to(cache.get_root()):
            return original
        return Blob.from_file(cache.add_file("wheels", original.sha256, path))

    def write_copy(directory: Path) -> None:
        with (directory / path.name).open("wb") as file:
            copy_archive(archive, members, file)

    # Copying takes about 0.4 s per 10,000 members, and the copy may be too large for memory.
    cache_key = (path.name, original.sha256, list(members), redacted)
    directory = cache.get_or_create_directory("screened", cache_key, write_copy)
    return Blob.from_file(directory / path.name)
