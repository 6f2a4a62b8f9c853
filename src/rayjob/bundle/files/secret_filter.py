"""Excludes secrets from everything that enters a bundle.

The filter runs on the selected files and on the built wheels, so it does not matter whether a
glob, a symbolic link, a build backend or a build hook included a secret.
"""

import os
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cache

from rayjob import progress
from rayjob.bundle.blob import Blob
from rayjob.bundle.files.job_files import SelectedFile
from rayjob.bundle.files.redaction import (
    is_packaging_file,
    redact_file,
    redact_member,
    redact_script,
)
from rayjob.bundle.files.secret_detector import SecretDetector, looks_like_secret
from rayjob.bundle.tree import Tree, follow_links
from rayjob.bundle.wheels.packages import BuiltPackage
from rayjob.config.loader import Config
from rayjob.config.project import has_script_header
from rayjob.errors import ConfigError
from rayjob.protocol.filesystem import read_chunks

_MAX_SCRIPT_BYTES = 2**20
_COMMON_IMPORT_ROOTS = ("", "src/")

FilteredMembers = dict[str, bytes | None]
"""The archive members to include, each with its redacted content, or None if it is unchanged."""

_Sources = Mapping[str, SelectedFile]
"""The files that a member is a copy of, by their names in the package's tree."""


class SecretFilter:
    """Excludes and redacts secrets, and records what it excluded."""

    def __init__(
        self, config: Config, files: Iterable[SelectedFile], packages: Iterable[BuiltPackage]
    ) -> None:
        self._config = config
        self._paths_listed_by_name = {file.path for file in files if file.is_listed_by_name}
        directories = [package.tree.directory for package in packages if package.tree]
        self._detector = SecretDetector(config, directories, self._paths_listed_by_name)
        self.excluded_secrets: set[str] = set()
        """The display names of the excluded secrets."""
        self.installed_files: dict[str, SelectedFile] = {}
        """The files that the job gets as members of wheels that are not editable, by path."""

    def filter_files(self, files: Mapping[str, SelectedFile]) -> dict[str, Blob]:
        """Read `files`, and return the redacted content of those that are not secrets."""
        blobs = {}
        total_size = sum(file.status.st_size for file in files.values())
        with progress.report_step("reading files", total_size) as advance:
            for name, file in files.items():
                blob = Blob.from_file(file.path, in_memory=not file.is_explicit)
                if self._detector.is_secret(file.path, file.status, blob):
                    self._exclude_secret(file)
                else:
                    blobs[name] = _redact_blob(name, file, blob)
                advance(file.status.st_size)
        return blobs

    def filter_archive(
        self, archive: zipfile.ZipFile, package: BuiltPackage, is_editable: bool = False
    ) -> FilteredMembers:
        """Apply the filter and `exclude` to a wheel, or to the source archive of a git package."""
        tree = package.tree and follow_links(package.tree, self._config.project.root.directory)
        matcher = _SourceMatcher(tree, self._detector.declared_files)
        members: FilteredMembers = {}
        for info in archive.infolist():
            if info.is_dir():
                continue
            name = info.filename
            sources = matcher.find_sources(info)
            # No pattern may remove what installs an editable package, such as its `.pth` file.
            if tree and (sources or not is_editable) and self._is_excluded(name, tree, sources):
                continue
            secrets = self._find_member_secrets(archive, info, package, sources)
            self.excluded_secrets.update(secrets)
            if not secrets:
                members[name] = redact_member(archive, name)
                if not package.locked_source.editable and ".dist-info/" not in name:
                    self.installed_files |= {file.path: file for file in sources.values()}
        return members

    def _exclude_secret(self, file: SelectedFile) -> None:
        """Record that `file` is excluded. Raise ConfigError if the user requested it."""
        name = self._format_path(file.path)
        if file.is_listed_by_name:
            raise ConfigError(
                f"{name} is declared a secret, but is also in `additional-files`",
                "remove it from `additional-files`",
            )
        if file.is_in_command and not self._detector.is_declared(file.status):
            raise ConfigError(
                f"the command names {name}, which is excluded because it looks like a secret",
                "list it in `secret-files`, or in `additional-files` if it is not a secret",
            )
        self.excluded_secrets.add(name)

    def _find_member_secrets(
        self,
        archive: zipfile.ZipFile,
        info: zipfile.ZipInfo,
        package: BuiltPackage,
        sources: _Sources,
    ) -> list[str]:
        """Return the display names of a member's secret sources, or its own if it has no source."""
        if sources:
            is_secret = self._detector.is_secret
            paths = (file.path for file in sources.values() if is_secret(file.path, file.status))
            return list(map(self._format_path, paths))
        # Every file of a commit is tracked; a file that a build copied from elsewhere is not.
        is_secret_member = looks_like_secret(
            info.filename,
            info.file_size,
            read_content=lambda: archive.read(info),
            is_tracked=lambda: bool(package.locked_source.git),
        )
        return [f"{info.filename} in {package.locked_source.name}"] if is_secret_member else []

    def _is_excluded(self, member: str, tree: Tree, sources: _Sources) -> bool:
        if ".dist-info/" in member:
            return False
        if not sources:  # A generated member has the name that it would have in the source tree.
            return any(tree.is_excluded(root + member) for root in _COMMON_IMPORT_ROOTS)
        return all(
            tree.is_excluded(name) and file.path not in self._paths_listed_by_name
            for name, file in sources.items()
        )

    def _format_path(self, path: str) -> str:
        return os.path.relpath(path, self._config.project.directory)


class _SourceMatcher:
    """Finds the local files that the members of a wheel are copies of, in order to filter them."""

    def __init__(self, tree: Tree | None, declared_secrets: Mapping[str, os.stat_result]) -> None:
        self._tree = tree
        self._names_by_size: dict[int, list[str]] = defaultdict(list)
        self._statuses = {**tree.files, **tree.ignored, **declared_secrets} if tree else {}
        for name, status in self._statuses.items():
            self._names_by_size[status.st_size].append(name)
        self._compute_crc = cache(_compute_crc)

    def find_sources(self, member: zipfile.ZipInfo) -> _Sources:
        """Return the possible sources of `member`, which the backend may have moved or renamed."""
        for names in self._iter_candidates(member):
            assert self._tree
            copies = {
                name: SelectedFile(self._tree.get_path(name), self._statuses[name])
                for name in names
                if self._compute_crc(self._tree.get_path(name)) == member.CRC
            }
            if copies:
                return copies
        return {}

    def _iter_candidates(self, member: zipfile.ZipInfo) -> Iterator[list[str]]:
        """Yield groups of names, starting with the most likely."""
        same_size = self._names_by_size.get(member.file_size)
        if not same_size:
            return
        usual_names = (root + member.filename for root in _COMMON_IMPORT_ROOTS)
        yield [name for name in usual_names if name in self._statuses]
        suffix = f"/{os.path.basename(member.filename)}"
        yield [name for name in same_size if f"/{name}".endswith(suffix)]
        if member.file_size:
            yield same_size


def _redact_blob(name: str, file: SelectedFile, blob: Blob) -> Blob:
    if is_packaging_file(name):
        return Blob.from_bytes(redact_file(name, blob.read(), file.path), blob.executable)
    # `uv run --script` accepts a file with any name.
    if name.endswith(".py") or (file.is_in_command and file.status.st_size < _MAX_SCRIPT_BYTES):
        source = blob.read()
        if has_script_header(source):
            return Blob.from_bytes(redact_script(source), blob.executable)
    return blob


def _compute_crc(path: str) -> int | None:
    crc = 0
    try:
        with open(path, "rb") as file:
            for chunk in read_chunks(file):
                crc = zlib.crc32(chunk, crc)
    except OSError:  # Then the backend could not read it either.
        return None
    return crc
