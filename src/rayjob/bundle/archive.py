"""Reads and writes the `.rayjob` file, a reproducible, uncompressed zip.

Older formats are converted as they are read, so other modules handle only the current one.
"""

import json
import os
import struct
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

import tomli

from rayjob import cache, progress
from rayjob.bundle.blob import Blob, write_member
from rayjob.errors import BuildError, ConfigError
from rayjob.protocol import codec
from rayjob.protocol.environment import DistributionFile, Environment, LocalPackage, Pin
from rayjob.protocol.filesystem import DEFAULT_MODE, hash_chunks, open_atomically
from rayjob.protocol.uploads import FILES_PREFIX

FORMAT_VERSION = 3

_MANIFEST_NAME = "manifest.json"
_PYLOCK_NAME = "pylock.toml"
_MAX_MANIFEST_BYTES = 100 * 2**20
# A member's local header ends with the lengths of its name and of its extra field.
_LOCAL_HEADER_SIZE = 30
_LOCAL_HEADER_LENGTHS = struct.Struct("<HH")
_CORRUPTION_ERRORS = (
    zipfile.BadZipFile,
    struct.error,
    EOFError,
    OSError,
    RuntimeError,  # zipfile raises it and its subclasses for corrupt flags and versions.
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
)

ManifestData = dict[str, Any]
"""The parsed content of manifest.json."""


def write_archive(
    path: Path, manifest: ManifestData, environment: Environment, entries: Mapping[str, Blob]
) -> None:
    """Write a bundle atomically to `path`. Its pylock.toml describes `environment`."""
    members = {_PYLOCK_NAME: _create_pylock(environment, entries), **dict(sorted(entries.items()))}
    members = {_MANIFEST_NAME: _encode_manifest(manifest, members), **members}
    total_size = sum(blob.size for blob in entries.values())
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with (
            open_atomically(path, DEFAULT_MODE) as file,
            zipfile.ZipFile(file, "w") as archive,
            progress.report_step("writing", total_size) as advance,
        ):
            for name, blob in members.items():
                write_member(archive, name, blob.iter_chunks(), blob.size, blob.mode)
                advance(blob.size)
    except OSError as error:
        raise BuildError(
            f"cannot write {path}: {error.strerror}", "choose another directory"
        ) from None


@contextmanager
def open_archive(path: Path, size_limit: int) -> Iterator[tuple[ManifestData, dict[str, Blob]]]:
    """Verify the bundle at `path`, and yield its manifest, in the current format, and entries.

    A decoding error in the block is reported as corruption of the file too.
    """
    try:
        with zipfile.ZipFile(path) as archive:
            manifest = _read_manifest(archive, path)
            _validate_members(archive, manifest, size_limit)
            entries = _verify_entries(archive, path, manifest)
        pylock = entries.pop(_PYLOCK_NAME)
        if manifest["format"] == 1:
            manifest = _convert_format_1(manifest, pylock)
        yield manifest, entries
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise ConfigError(
            f"cannot read {path}: {error.strerror}",
            "pass the path of a .rayjob file that `uv build` or `rayjob build` wrote",
        ) from None
    except _CORRUPTION_ERRORS as error:
        reason = str(error).partition("\n")[0]
        raise ConfigError(
            f"{path} is damaged, truncated or not a bundle: {reason}", "copy or build it again"
        ) from None


def validate_relative_paths(paths: Iterable[str]) -> None:
    """Raise ValueError if one of `paths` could resolve outside its base directory."""
    for path in paths:
        components = path.replace("\\", "/").split("/")
        if path.startswith("/") or "//" in path or ".." in components:
            raise ValueError(f"the entry {path!r} escapes its directory")


def validate_environment_paths(environment: Environment, entries: Mapping[str, Blob]) -> None:
    """Raise ValueError if `environment` has an unsafe import path or a file not in `entries`."""
    directories = (package.directory for package in environment.packages)
    validate_relative_paths([*environment.import_paths, *filter(None, directories)])
    missing_paths = set(environment.bundle_paths) - entries.keys()
    if missing_paths:
        raise ValueError(f"{min(missing_paths)!r} is missing")


def _encode_manifest(manifest: ManifestData, members: Mapping[str, Blob]) -> Blob:
    listing = {
        name: {"sha256": blob.sha256, "size": blob.size, "executable": blob.executable}
        for name, blob in members.items()
    }
    text = json.dumps({"format": FORMAT_VERSION, **manifest, "entries": listing})
    return Blob.from_bytes(text.encode())


def _create_pylock(environment: Environment, entries: Mapping[str, Blob]) -> Blob:
    """Create a PEP 751 lock for other tools. rayjob reads the pins from the manifest."""
    import tomli_w

    packages = [
        *codec.to_plain(environment.pins),
        *(_describe_local_package(package, entries) for package in environment.packages),
    ]
    lock = {
        "lock-version": "1.0",
        "created-by": "rayjob",
        "requires-python": environment.requires_python,
        "packages": sorted(packages, key=lambda package: package["name"]),
    }
    return Blob.from_bytes(tomli_w.dumps(lock).encode())


def _describe_local_package(package: LocalPackage, entries: Mapping[str, Blob]) -> dict[str, Any]:
    def describe_entry(path: str, subdirectory: str = "") -> DistributionFile:
        hashes = {"sha256": entries[path].sha256}
        return DistributionFile(path=path, hashes=hashes, subdirectory=subdirectory or None)

    pin = Pin(package.name, marker=package.marker)
    if package.wheel:
        pin = replace(pin, version=package.version, wheels=(describe_entry(package.wheel),))
    elif package.source:
        pin = replace(pin, archive=describe_entry(package.source.path, package.source.subdirectory))
    table: dict[str, Any] = codec.to_plain(pin)
    if not pin.files and package.directory is not None:
        table["directory"] = {"path": FILES_PREFIX + package.directory, "editable": True}
    return table


def _read_manifest(archive: zipfile.ZipFile, path: Path) -> ManifestData:
    # This check comes first, so that nothing is ever decompressed.
    for info in archive.infolist():
        if info.compress_type != zipfile.ZIP_STORED:
            raise ValueError(f"{info.filename!r} was repacked with compression")
    if archive.getinfo(_MANIFEST_NAME).file_size > _MAX_MANIFEST_BYTES:
        raise ValueError("its manifest is too large")
    manifest: ManifestData = json.loads(archive.read(_MANIFEST_NAME))
    version = manifest["format"]
    if version > FORMAT_VERSION:
        raise ConfigError(
            f"{path} has the newer bundle format {version}; this rayjob reads {FORMAT_VERSION}",
            "use the rayjob that built it, or a later one",
        )
    return manifest


def _validate_members(archive: zipfile.ZipFile, manifest: ManifestData, size_limit: int) -> None:
    validate_relative_paths(archive.namelist())
    mismatched_names = set(archive.namelist()) ^ {_MANIFEST_NAME, *manifest["entries"]}
    if mismatched_names:
        name = min(mismatched_names)
        raise ValueError(f"{name!r} is in only one of the archive and its manifest")
    total_size = sum(info.file_size for info in archive.infolist())
    # The limit does not count manifest.json and pylock.toml.
    if total_size > size_limit + 2 * _MAX_MANIFEST_BYTES:
        raise ValueError("it exceeds the size limit of a bundle")


def _verify_entries(
    archive: zipfile.ZipFile, path: Path, manifest: ManifestData
) -> dict[str, Blob]:
    """Check each member's hash, and return blobs that refer to byte ranges of `path`.

    Unlike zipfile's streams, these give random access to a large member.
    """
    entries = {}
    absolute_path = str(path.absolute())
    with path.open("rb") as file:
        status = os.fstat(file.fileno())
        signature = cache.get_file_signature(status)
        with progress.report_step("verifying", status.st_size) as advance:
            for info in archive.infolist():
                name = info.filename
                if name == _MANIFEST_NAME:
                    continue
                offset = _read_data_offset(file, info)
                if offset + info.file_size > status.st_size:
                    raise ValueError(f"{name} is truncated")
                listed = manifest["entries"][name]
                blob = Blob(
                    sha256=listed["sha256"],
                    size=info.file_size,
                    executable=listed["executable"],
                    content=absolute_path,
                    offset=offset,
                    stat_signature=signature,
                )
                if hash_chunks(blob.iter_chunks()).hexdigest() != blob.sha256:
                    raise ValueError(f"{name} does not have the hash in its manifest")
                entries[name] = blob
                advance(blob.size)
    return entries


def _read_data_offset(file: BinaryIO, info: zipfile.ZipInfo) -> int:
    """Return the offset of a member's data, which follows its variable-length local header."""
    header_end = info.header_offset + _LOCAL_HEADER_SIZE
    file.seek(header_end - _LOCAL_HEADER_LENGTHS.size)
    lengths: tuple[int, ...] = _LOCAL_HEADER_LENGTHS.unpack(file.read(_LOCAL_HEADER_LENGTHS.size))
    return header_end + sum(lengths)


def _convert_format_1(manifest: ManifestData, pylock: Blob) -> ManifestData:
    """Convert a format 1 manifest to the current format.

    Format 1 stored the pins only in pylock.toml, and every other key at the top level. Two values
    cannot be recovered, and are left unset: the digests of the build settings, and the installer
    of an environment that has only local wheels.
    """
    lock = tomli.loads(pylock.read().decode())
    local_names = {package["name"] for package in manifest["packages"]}
    environment = {
        **manifest,
        "requires_python": lock["requires-python"],
        "pins": [pin for pin in lock["packages"] if pin["name"] not in local_names],
        "uv_settings": manifest["build_settings"],
    }
    return {**manifest, "settings": manifest, "environment": environment, "environments": {}}
