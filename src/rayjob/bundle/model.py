"""The bundle and its manifest, as specified in docs/reference/bundle-format.md."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

from rayjob import cache
from rayjob.bundle.archive import (
    open_archive,
    validate_environment_paths,
    validate_relative_paths,
    write_archive,
)
from rayjob.bundle.blob import Blob
from rayjob.bundle.format_1 import redact_bundle
from rayjob.bundle.limits import MAX_BUNDLE_BYTES
from rayjob.bundle.settings import StoredSettings
from rayjob.config.loader import Config
from rayjob.protocol import codec
from rayjob.protocol.codec import Key
from rayjob.protocol.environment import Environment
from rayjob.protocol.uploads import FILES_PREFIX

BUNDLE_SUFFIX = ".rayjob"

JsonObject = dict[str, Any]


@dataclass(frozen=True)
class Manifest:
    name: Annotated[str, Key("name")]
    version: Annotated[str, Key("version")]
    commit: Annotated[str | None, Key("commit")] = None
    dirty: Annotated[bool, Key("dirty")] = False
    ray_version: Annotated[str | None, Key("ray_version")] = None
    lock_changes: Annotated[tuple[str, ...] | None, Key("lock_changes")] = None
    """Describes each package but Ray that differs from the lock. None if that was not recorded."""
    launcher_settings: Annotated[tuple[str, ...], Key("launcher_settings")] = ()
    """The bundle settings in use that only the launcher implements."""
    workdir: Annotated[str, Key("workdir")] = ""
    """The project's directory under `files/`; empty, or with a trailing slash."""
    directories: Annotated[tuple[str, ...], Key("folders")] = ()
    """The directories under `files/` that must exist even if they contain no file."""
    symlinks: Annotated[Mapping[str, str], Key("symlinks")] = field(default_factory=dict)
    """The relative target of each symbolic link under `files/`."""
    modification_order: Annotated[tuple[str, ...], Key("modification_order")] = ()
    """Files under `files/` that get increasing modification times."""
    settings: Annotated[StoredSettings, Key("settings")] = field(default_factory=StoredSettings)

    def validate_paths(self, entry_paths: Iterable[str]) -> None:
        """Raise ValueError if creating the job's files would write outside its directory."""
        names = [self.workdir, *self.directories, *self.symlinks]
        validate_relative_paths([self.name, *names, *self.modification_order])
        names += [
            path.removeprefix(FILES_PREFIX) for path in entry_paths if path.startswith(FILES_PREFIX)
        ]
        link_prefixes = tuple(f"{name}/" for name in self.symlinks)
        for name in names:
            if name.startswith(link_prefixes):
                raise ValueError(f"the entry {name!r} is under a symbolic link")


@dataclass(frozen=True)
class Bundle:
    """A project, its pins and its files, ready to submit."""

    manifest: Manifest
    environment: Environment
    entries: Mapping[str, Blob]
    """The wheels, source archives and files, by their paths in the archive."""
    environments: Mapping[str, Environment] = field(default_factory=dict)
    """The environments other than the main one, by name."""
    excluded_secrets: tuple[str, ...] = ()
    """The files that the secret filter excluded. They are not recorded in the archive."""
    package_directories: tuple[Path, ...] = field(default=(), compare=False)
    """The local packages' directories on this machine. They are not recorded either."""
    read_files: Callable[[Config, Collection[str]], Mapping[str, Blob | None]] | None = field(
        default=None, compare=False, repr=False
    )
    """For a bundle that was just built: selects and filters the files at some absolute paths
    again, without building. It returns each one's content, or None, by name under `files/`."""

    @classmethod
    def open(cls, path: str | Path) -> "Bundle":
        """Read and verify a `.rayjob` file."""
        with open_archive(Path(path), MAX_BUNDLE_BYTES) as (data, entries):
            manifest = codec.from_plain(Manifest, data)
            manifest.validate_paths(entries)
            main_environment = codec.from_plain(Environment, data["environment"])
            named_environments = {
                name: codec.from_plain(Environment, values)
                for name, values in dict(data["environments"]).items()
            }
            for environment in (main_environment, *named_environments.values()):
                validate_environment_paths(environment, entries)
            return redact_bundle(cls(manifest, main_environment, entries, named_environments))

    def write(self, folder: str | Path) -> Path:
        """Write `NAME-VERSION.rayjob`, or `SCRIPT.rayjob`, into `folder`, and return its path."""
        if self.settings.script:
            stem = Path(self.settings.script).stem
        else:
            stem = f"{self.manifest.name.replace('-', '_')}-{self.manifest.version}"
        path = Path(folder, stem + BUNDLE_SUFFIX)
        write_archive(path, self._serialize_manifest(), self.environment, self.entries)
        return path

    @property
    def settings(self) -> StoredSettings:
        return self.manifest.settings

    @cached_property
    def digest(self) -> str:
        """The SHA-256 that identifies the manifest, the environments and the entries."""
        entries = {path: (blob.sha256, blob.executable) for path, blob in self.entries.items()}
        return cache.compute_digest(self._serialize_manifest(), entries)

    @property
    def size(self) -> int:
        """The total size of the entries, in bytes."""
        return sum(blob.size for blob in self.entries.values())

    def _serialize_manifest(self) -> JsonObject:
        environments = {"environment": self.environment, "environments": self.environments}
        return {**codec.to_plain(self.manifest), **codec.to_plain(environments)}
