"""Moves the downloaded files of a `StartManifest` into the job's directory."""

from __future__ import annotations

import os
import shutil
from dataclasses import replace
from pathlib import Path

from ...protocol.results import ResultFile, get_link_target, is_in_trees, list_parents
from ..results.job_directory import DirectoryRecord, JobDirectory, get_stored_signature
from .manifest import StartManifest


def get_download_directory(directory: JobDirectory) -> Path:
    """Return the directory that has each verified file under its index in the manifest."""
    return directory.metadata_directory / "downloads"


def place_files(
    directory: JobDirectory, record: DirectoryRecord, manifest: StartManifest
) -> DirectoryRecord:
    """Move the files of `manifest` to their paths, and return `record` with their signatures."""
    download_directory = get_download_directory(directory)
    link_names = {record.tree_prefix + path for path in record.link_paths}
    # When a node is set up again after an eviction, what the job has written must stay.
    earlier_names = {*record.input_files, *record.restored_files}
    input_files = dict(record.input_files)
    restored_files = dict(record.restored_files)
    for index, start_file in enumerate(manifest.files):
        file = start_file.file
        is_input = start_file.is_input
        name = _get_name(record, file.path, is_input)
        path = directory.path / name
        if is_in_trees(name, link_names) or (name in earlier_names and os.path.lexists(path)):
            continue
        _create_parents(directory.path, name)
        _remove_path(path)
        if file.link is None:
            (download_directory / str(index)).rename(path)
            path.chmod(file.mode or (0o755 if file.executable else 0o644))
        else:
            path.symlink_to(file.link if is_input else _get_link_text(record, file))
        _set_time(path, file)
        signatures = input_files if is_input else restored_files
        signatures[name] = get_stored_signature(path.lstat())
    shutil.rmtree(download_directory)

    record = replace(record, input_files=input_files, restored_files=restored_files)
    return _place_directories(directory, record, manifest)


def _place_directories(
    directory: JobDirectory, record: DirectoryRecord, manifest: StartManifest
) -> DirectoryRecord:
    """Create the empty directories, and give all of them their times and modes."""
    file_names = {*record.list_copies(), *(record.tree_prefix + path for path in record.link_paths)}
    is_driver_node = directory.driver_marker.exists()
    created_paths = list(record.copied_directories)
    # Creating a directory changes the time of its parent, so that comes later.
    for entry in sorted(manifest.directories, key=lambda entry: entry.file.path, reverse=True):
        name = _get_name(record, entry.file.path, entry.is_input)
        if is_in_trees(name, file_names):
            continue
        path = directory.path / name
        path.mkdir(parents=True, exist_ok=True)
        path.chmod(entry.file.mode | 0o700)
        _set_time(path, entry.file)
        if entry.is_input or not is_driver_node:
            created_paths.append(name.removeprefix(record.tree_prefix))
    return replace(record, copied_directories=created_paths)


def _get_name(record: DirectoryRecord, path: str, is_input: bool) -> str:
    if is_input:
        return os.path.normpath(record.tree_prefix + record.project_prefix + path)
    return record.get_name(path)


def _get_link_text(record: DirectoryRecord, file: ResultFile) -> str:
    """Convert a link's target from the layout of a pull to that of the private directory."""
    if file.link and os.path.isabs(file.link):
        return file.link
    target_name = record.get_name(get_link_target(file) or "")
    return os.path.relpath(f"/{target_name}", os.path.dirname(f"/{record.get_name(file.path)}"))


def _create_parents(root: Path, name: str) -> None:
    """Make each parent of `name` a directory, so that nothing is written through a link."""
    for parent in (f"{root}/{parent}" for parent in sorted(list_parents([name]))):
        if os.path.islink(parent) or not os.path.isdir(parent):
            _remove_path(Path(parent))
            os.mkdir(parent)


def _remove_path(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _set_time(path: Path, file: ResultFile) -> None:
    if file.modified_ns:
        os.utime(path, ns=(file.modified_ns, file.modified_ns), follow_symlinks=False)
