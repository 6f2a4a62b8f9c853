"""Unpacks a recorded job as a uv project."""

import io
import os
import posixpath
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomli

from rayjob import progress
from rayjob.bundle.blob import Blob
from rayjob.bundle.model import Manifest
from rayjob.bundle.settings import compute_digests
from rayjob.config.layers import Layer
from rayjob.errors import ConfigError
from rayjob.history.record import EXTRA_FILES_PREFIX, PASSWORD_MARKER, HistoryEntry
from rayjob.protocol.environment import Environment, LocalPackage
from rayjob.protocol.filesystem import order_by_time
from rayjob.protocol.uploads import FILES_PREFIX

VENDORED_DIRECTORY = ".rayjob-carried"
"""The directory of a checkout with the wheels and sources of packages that are not editable."""

_SELECTION_KEYS = {
    "extras": ("--extra", "optional-dependencies"),
    "groups": ("--group", "dev-dependencies"),
}
"""For each setting, its flag of `uv run` and its table in uv.lock."""

_LockPackage = Mapping[str, Any]
"""A `[[package]]` table of uv.lock."""


@dataclass(frozen=True)
class Checkout:
    """An unpacked job. The field names are the keys of `rayjob checkout --json`."""

    folder: Path
    """The directory in which the job's command started."""
    command: tuple[str, ...]
    """The `uv run` command that runs the job's command there, with the job's packages."""
    missing: tuple[str, ...]
    """A description of each thing that `uv run` needs, or the job had, and the checkout lacks."""


def create_checkout(entry: HistoryEntry, output_directory: Path) -> Checkout:
    """Write the files of `entry` into `output_directory`, which must be empty or not exist."""
    _require_empty_directory(output_directory)
    manifest = entry.bundle.manifest
    plan = entry.record.plan
    start_directory = posixpath.join(manifest.workdir, plan.spec.start_directory)
    vendored_files = _get_vendored_files(entry)
    files = {**_get_project_files(entry), **vendored_files}
    _write_files(output_directory, files, [start_directory, *manifest.directories])
    _restore_links_and_times(output_directory, manifest)

    command = [argument.removesuffix(PASSWORD_MARKER) for argument in plan.spec.command]
    missing: list[str] = []
    if entry.bundle.settings.script:
        # uv reads the script's header only without `python`. The flags pin the versions that ran.
        if command[0] == "python":
            del command[0]
        flags = _build_uv_flags(entry, [], output_directory)
    else:
        flags, missing = _inspect_project(entry, output_directory)
    if missing and vendored_files:
        missing[-1] += f" (what ran is in {output_directory / VENDORED_DIRECTORY})"
    if plan.secret_names:
        missing.append(f"the secrets {', '.join(plan.secret_names)}")
    return Checkout(
        folder=output_directory / start_directory,
        command=("uv", "run", *flags, *command),
        missing=tuple(missing),
    )


def _require_empty_directory(path: Path) -> None:
    if os.path.lexists(path) and (not path.is_dir() or any(path.iterdir())):
        raise ConfigError(f"{path} exists, and is not an empty directory", "name a new directory")


def _get_project_files(entry: HistoryEntry) -> dict[str, Blob]:
    files = {
        path.removeprefix(EXTRA_FILES_PREFIX): blob for path, blob in entry.extra_files.items()
    }
    for path, blob in entry.bundle.entries.items():
        if path.startswith(FILES_PREFIX):
            files[path.removeprefix(FILES_PREFIX)] = blob
    return files


def _get_vendored_files(entry: HistoryEntry) -> dict[str, Blob]:
    paths = _find_vendored_paths(entry.bundle.environment)
    return {f"{VENDORED_DIRECTORY}/{path}": entry.bundle.entries[path] for path in paths}


def _find_vendored_paths(environment: Environment) -> Iterator[str]:
    """Yield the bundle entries from which packages were installed, other than editable ones."""
    for package in environment.packages:
        if package.is_editable:
            continue
        if package.wheel:
            yield package.wheel
        if package.source and package.source.path:
            yield package.source.path
    for pin in environment.pins:
        yield from (file.path for file in pin.files if file.path)


def _write_files(
    output_directory: Path, files: Mapping[str, Blob], directories: Iterable[str]
) -> None:
    open_flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
    try:
        for directory in {*directories, *map(posixpath.dirname, files)}:
            (output_directory / directory).mkdir(parents=True, exist_ok=True)
        with progress.report_step("writing", sum(blob.size for blob in files.values())) as advance:
            for name, blob in files.items():
                descriptor = os.open(output_directory / name, open_flags, blob.mode)
                with open(descriptor, "wb") as file:
                    file.writelines(blob.iter_chunks())
                advance(blob.size)
    except OSError as error:
        raise ConfigError(
            f"cannot write {error.filename or output_directory}: {error.strerror}",
            f"remove {output_directory}, which is incomplete, and choose another directory",
        ) from None


def _restore_links_and_times(output_directory: Path, manifest: Manifest) -> None:
    for name, target in manifest.symlinks.items():
        (output_directory / name).parent.mkdir(parents=True, exist_ok=True)
        (output_directory / name).symlink_to(target)
    order_by_time(output_directory / name for name in manifest.modification_order)


def _inspect_project(entry: HistoryEntry, output_directory: Path) -> tuple[list[str], list[str]]:
    """Return the `uv run` flags for an unpacked project, and descriptions of what it lacks."""
    manifest = entry.bundle.manifest
    local_packages = {package.name: package for package in entry.bundle.environment.packages}
    lock_path = _find_lock(output_directory, manifest.workdir)
    flags = []
    missing = []
    if lock_path and (output_directory / manifest.workdir / "pyproject.toml").exists():
        lock_packages = tomli.loads(lock_path.read_text("utf-8")).get("package", [])
        missing_sources = _find_missing_sources(lock_packages, lock_path.parent, output_directory)
        for name, path in missing_sources.items():
            if name in local_packages:
                missing.append(f"{path}, the source of {name}")
        if missing_sources:
            flags.append("--frozen")
        flags += _build_uv_flags(entry, lock_packages, output_directory)
        for key in _SELECTION_KEYS:
            item_count = len({*(entry.bundle.settings.build_digests or {}).get(key, ())})
            if len(_list_selected_names(entry, lock_packages, key)) < item_count:
                missing.append(f"flags for some of the `{key}` that the bundle was built with")
    else:
        missing.append("pyproject.toml and uv.lock; `rayjob inspect` lists the job's packages")
    project_package = local_packages.get(manifest.name)
    if project_package and not _has_source(entry, project_package):
        missing.append(f"the source of {manifest.name}, which ran as a wheel")
    return flags, missing


def _has_source(entry: HistoryEntry, package: LocalPackage) -> bool:
    """Return whether the job's files include the modules of the project's own `package`."""
    if package.is_editable:
        return True
    entries = entry.bundle.entries
    archive_path = package.wheel or (package.source.path if package.source else "")
    with zipfile.ZipFile(io.BytesIO(entries[archive_path].read())) as archive:
        suffixes = tuple(f"/{name}" for name in archive.namelist() if name.endswith(".py"))
    return any(path.startswith(FILES_PREFIX) and path.endswith(suffixes) for path in entries)


def _find_lock(output_directory: Path, workdir: str) -> Path | None:
    """Return the nearest uv.lock in or above the project directory, within `output_directory`."""
    for directory in (Path(workdir), *Path(workdir).parents):
        lock_path = output_directory / directory / "uv.lock"
        if lock_path.exists():
            return lock_path
    return None


def _find_missing_sources(
    lock_packages: Sequence[_LockPackage], lock_directory: Path, output_directory: Path
) -> dict[str, str]:
    """Return, by package name, the local paths in the lock that the checkout does not contain."""
    missing_sources = {}
    for package in lock_packages:
        for kind, source in package.get("source", {}).items():
            if kind not in ("editable", "directory", "virtual", "path"):
                continue
            path = Path(os.path.abspath(lock_directory / source))
            markers = [path] if kind == "path" else [path / "pyproject.toml", path / "setup.py"]
            is_inside = path.is_relative_to(os.path.abspath(output_directory))
            if not is_inside or not any(marker.exists() for marker in markers):
                missing_sources[package["name"]] = source
    return missing_sources


def _build_uv_flags(
    entry: HistoryEntry, lock_packages: Sequence[_LockPackage], output_directory: Path
) -> list[str]:
    """Return flags for the job's extras and groups, and for its packages that the lock lacks."""
    flags = []
    for key, (flag, _) in _SELECTION_KEYS.items():
        names = _list_selected_names(entry, lock_packages, key)
        flags += [f"{flag}={name}" for name in names if "[" not in name]
    vendored_directory = (output_directory / VENDORED_DIRECTORY).absolute()
    requirements = _find_unlocked_requirements(
        entry.bundle.environment, lock_packages, vendored_directory
    )
    return flags + [f"--with={requirement}" for requirement in requirements]


def _list_selected_names(
    entry: HistoryEntry, lock_packages: Sequence[_LockPackage], key: str
) -> list[str]:
    """Return the job's `extras` or `groups`. A prebuilt bundle has only their digests."""
    digests = (entry.bundle.settings.build_digests or {}).get(key, ())
    _, lock_key = _SELECTION_KEYS[key]
    built_names = [
        name
        for package in lock_packages
        if package["name"] == entry.bundle.manifest.name
        for name in package.get(lock_key, {})
        if compute_digests([Layer({key: [name]}, "", Path())])[key][0] in digests
    ]
    return list(dict.fromkeys([*entry.record.settings.get(key, []), *built_names]))


def _find_unlocked_requirements(
    environment: Environment, lock_packages: Sequence[_LockPackage], vendored_directory: Path
) -> Iterator[str]:
    locked_versions = {(package["name"], package.get("version")) for package in lock_packages}
    for pin in environment.pins:
        if (pin.name, pin.version) in locked_versions:
            continue
        vendored_paths = [file.path for file in pin.files if file.path]
        if vendored_paths:
            yield str(vendored_directory / vendored_paths[0])
        elif pin.marker:
            yield f"{pin.name}=={pin.version}; {pin.marker}"
        else:
            yield f"{pin.name}=={pin.version}"
    locked_names = {name for name, _ in locked_versions}
    for package in environment.packages:
        if package.name not in locked_names and package.wheel and not package.is_editable:
            yield str(vendored_directory / package.wheel)
