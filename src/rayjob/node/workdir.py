"""A job's working directory on a node: its own copy of the bundle's files, and its links.

Between the jobs of a large project, the node prepares a cached working directory for the next job
to take over. That job then copies and compiles only the files that have changed.
"""

from __future__ import annotations

import json
import os
import posixpath
import shutil
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ..protocol import codec
from ..protocol.filesystem import open_atomically, order_by_time
from ..protocol.spec import LAUNCHER_DIRECTORY
from ..protocol.uploads import FILE_ATTRIBUTES_PATH, FILES_PREFIX, FileAttributes, resolve_links
from . import cache, secrets
from .context import TREE_PREFIX, JobContext
from .errors import SetupError
from .inputs.manifest import StartManifest, has_start_files
from .inputs.placement import place_files
from .locks import hold_lock
from .results.job_directory import (
    DirectoryRecord,
    JobDirectory,
    StoredSignature,
    get_stored_signature,
)

_Signatures = dict[str, StoredSignature]
"""The stat signatures of unmodified copies, by their paths relative to the job directory."""

_GITIGNORE_MARKER = "# rayjob keeps these out of Ray's uploads; job "

_MIN_CACHED_FILE_COUNT = 100
"""With fewer files, copying them is as fast as using a cached working directory."""
_MAX_CACHED_FILE_SIZE = 2**20
_CACHED_FILES_DIRECTORY = "files"
_CACHED_LISTING_FILE = "list"
"""Maps each path in a cached working directory to `[[sha256, mode], stat signature]`, as JSON."""


def populate_workdir(job: JobContext) -> None:
    """Create the job's files and links, without overwriting anything that the job has written."""
    directory = JobDirectory(job.private_directory)
    links = _get_links(job)
    directory.register(job)
    with suppress(FileExistsError):
        job.state.job_directory_link.symlink_to(job.private_directory)
    _check_link_targets(job.spec.links)

    # Several nodes may share the job directory on a network file system.
    with hold_lock(directory.metadata_directory / "lock"):
        record = directory.read_record()
        if record and not record.is_reclaimed and job.job_directory.exists():
            return
        manifest = _download_start_files(job, links) if has_start_files(job.spec) else None
        staging_directory = directory.metadata_directory / "staging"
        shutil.rmtree(staging_directory, ignore_errors=True)
        signatures = _stage_files(job, staging_directory, links)
        if job.job_directory.exists():
            signatures = _move_missing_files(staging_directory, job.job_directory, signatures)
        else:
            job.job_directory.parent.mkdir(parents=True, exist_ok=True)
            staging_directory.rename(job.job_directory)
        record = replace(
            record or DirectoryRecord(),
            project_name=job.spec.project_name,
            tree_prefix=TREE_PREFIX,
            project_prefix=job.spec.project_prefix,
            node_name=job.node_name,
            copied_files=signatures,
            copied_directories=_list_created_directories(job),
            link_paths=[*links, *_list_launcher_paths(job)],
            state_directory=str(job.state.directory),
            is_reclaimed=False,
        )
        if manifest:
            record = place_files(directory, record, manifest)
        directory.write_record(record)
    total_size = sum(size for size, *_ in [*signatures.values(), *record.input_files.values()])
    job.state.size_file.write_text(str(total_size))


def add_generated_files(job: JobContext, source_directory: Path) -> None:
    """Copy what the node's editable builds generated into the job directory, as the job's files."""
    if not source_directory.exists():
        return
    directory = JobDirectory(job.private_directory)
    with hold_lock(directory.metadata_directory / "lock"):
        record = directory.read_record()
        assert record
        signatures = dict(record.copied_files)
        for source in filter(Path.is_file, source_directory.rglob("*")):
            path = str(source.relative_to(source_directory))
            destination = job.job_directory / path
            if destination.exists() and not _has_signature(str(destination), signatures.get(path)):
                continue  # The job has written this file.
            destination.parent.mkdir(parents=True, exist_ok=True)
            with (
                source.open("rb") as file,
                open_atomically(destination, source.stat().st_mode) as copy,
            ):
                shutil.copyfileobj(file, copy)
            signatures[path] = get_stored_signature(destination.stat())
        directory.write_record(replace(record, copied_files=signatures))


def copy_bundle_files(job: JobContext, directory: Path) -> None:
    """Create `directory` with the bundle's files and symbolic links, and no secret."""
    _write_entries(job, directory, _list_paths_to_copy(job, links=()), {}, links=())


def restore_links(job: JobContext, working_dir: Path) -> None:
    """Recreate the job's links in a `working_dir` that Ray uploaded from the job directory.

    The links were excluded from that upload by `_exclude_from_ray_uploads`.
    """
    links = _get_links(job)
    if not links:
        return
    marker = _get_gitignore_marker(job).encode()
    for gitignore in working_dir.rglob(".gitignore"):
        after_marker = gitignore.read_bytes().partition(marker)[2]
        original_parent = os.fsdecode(after_marker.partition(b"\n")[0])
        for path, target in links.items():
            parent, name = posixpath.split(path)
            if (parent or ".") == original_parent:
                with suppress(FileExistsError):
                    gitignore.with_name(name).symlink_to(target)


def cache_workdir(job: JobContext) -> None:
    """Prepare a cached working directory for the project's next job, if the project is large.

    The files are copied from the uploads, since the job may have modified its own.
    """
    record = JobDirectory(job.private_directory).read_record()
    entry = _get_cache_entry(job)
    if not record or len(record.copied_files) < _MIN_CACHED_FILE_COUNT or entry.exists():
        return
    listing = {}
    with cache.create_entry(job, entry) as new_entry:
        for path, signature in record.copied_files.items():
            size = signature[0]
            is_upload = FILES_PREFIX + path in job.uploads.files
            if not is_upload or size > _MAX_CACHED_FILE_SIZE or path.endswith(".gitignore"):
                continue
            cached_file = new_entry / _CACHED_FILES_DIRECTORY / path
            job.uploads.extract_file(FILES_PREFIX + path, cached_file)
            with suppress(OSError):
                if cached_file.read_bytes() == (job.job_directory / path).read_bytes():
                    _copy_bytecode(job.job_directory / path, signature, cached_file)
            listing[path] = (_get_content_id(job, path), get_stored_signature(cached_file.stat()))
        (new_entry / _CACHED_LISTING_FILE).write_text(json.dumps(listing))
    new_entry.rename(entry)


def _get_links(job: JobContext) -> dict[str, str]:
    """Return the targets of `links` and of secret files, by path in the job directory."""
    links = {}
    for path, target in job.spec.links.items():
        links[posixpath.normpath(job.spec.project_prefix + path)] = target
    for path, secret_file in secrets.get_secret_files(job).items():
        links[path] = str(secret_file)
    symlinks = read_attributes(job).symlinks if links else {}
    return {resolve_links(path, symlinks): target for path, target in links.items()}


def _download_start_files(job: JobContext, links: Collection[str]) -> StartManifest:
    """Download the files that the job gets from other runs, for `place_files`."""
    from .inputs.download import download_start_files

    gitignores = [posixpath.join(posixpath.dirname(link), ".gitignore") for link in links]
    files = [path for path in _list_paths_to_copy(job, links) if not path.endswith("/")]
    return download_start_files(job, {*files, *read_attributes(job).symlinks, *links, *gitignores})


def _list_created_directories(job: JobContext) -> list[str]:
    paths = [path for path in job.uploads.files if path.endswith("/")]
    directories = [path.removeprefix(FILES_PREFIX).rstrip("/") for path in paths]
    return [*directories, os.path.relpath(job.cwd, job.job_directory)]


def _list_launcher_paths(job: JobContext) -> list[str]:
    """Return the directory in which the launcher stores the inputs of Ray's uv hook, if any."""
    path = os.path.relpath(job.cwd / LAUNCHER_DIRECTORY, job.job_directory)
    return [path] if job.spec.uv_run else []


def read_attributes(job: JobContext) -> FileAttributes:
    if FILE_ATTRIBUTES_PATH not in job.uploads.files:
        return FileAttributes()
    return codec.loads(FileAttributes, job.uploads.read_file(FILE_ATTRIBUTES_PATH))


def _check_link_targets(links: Mapping[str, str]) -> None:
    for path, target in links.items():
        if not os.path.exists(target):
            raise SetupError(
                f"`links` maps `{path}` to {target}, which does not exist",
                "mount or create it on every node",
            )


def _stage_files(job: JobContext, staging_directory: Path, links: Mapping[str, str]) -> _Signatures:
    """Create `staging_directory` with all the files and links of the job."""
    paths = _list_paths_to_copy(job, links)
    signatures = _take_cached_workdir(job, staging_directory, paths)

    _write_entries(job, staging_directory, paths, signatures, links)
    os.makedirs(staging_directory / os.path.relpath(job.cwd, job.job_directory), exist_ok=True)

    for path, target in links.items():
        (staging_directory / path).parent.mkdir(parents=True, exist_ok=True)
        (staging_directory / path).symlink_to(target)
        signatures.update(_exclude_from_ray_uploads(job, staging_directory, path))
    return signatures


def _write_entries(
    job: JobContext,
    root: Path,
    paths: Collection[str],
    signatures: _Signatures,
    links: Collection[str],
) -> None:
    """Write the symbolic links and the `paths` that `signatures` lacks, and update that."""
    attributes = read_attributes(job)
    symlinks = _remove_hidden_paths(attributes.symlinks, links)
    for directory in sorted({posixpath.dirname(path) for path in [*paths, *symlinks]}):
        os.makedirs(f"{root}/{directory}", exist_ok=True)

    new_paths = [path for path in paths if not path.endswith("/") and path not in signatures]
    for path in new_paths:
        job.uploads.copy_file(FILES_PREFIX + path, f"{root}/{path}")
    for path in symlinks:
        os.symlink(attributes.symlinks[path], f"{root}/{path}")
    ordered_paths = _remove_hidden_paths(attributes.modification_order, links)
    order_by_time(root / path for path in ordered_paths)
    for path in {*new_paths, *symlinks, *ordered_paths}:
        signatures[path] = get_stored_signature(os.lstat(f"{root}/{path}"))


def _list_paths_to_copy(job: JobContext, links: Collection[str]) -> list[str]:
    paths = (path for path in job.uploads.files if path.startswith(FILES_PREFIX))
    return _remove_hidden_paths((path.removeprefix(FILES_PREFIX) for path in paths), links)


def _remove_hidden_paths(paths: Iterable[str], links: Collection[str]) -> list[str]:
    # A placeholder such as results/.gitkeep must not be written to the target of a link.
    link_prefixes = tuple(f"{link}/" for link in links)
    return [path for path in paths if not f"{path}/".startswith(link_prefixes)]


def _exclude_from_ray_uploads(job: JobContext, root: Path, link_path: str) -> _Signatures:
    """Add `link_path` to the .gitignore in its directory, and return that file's signature.

    `ray.init(runtime_env={"working_dir": "."})` follows links, but every version of Ray respects
    .gitignore. The run ID in the marker also gives each job's upload a different hash.
    """
    parent, name = posixpath.split(link_path)
    pattern = "".join(f"\\{char}" if char in "\\*?[ " else char for char in name)
    gitignore = posixpath.join(parent, ".gitignore")
    with (root / gitignore).open("ab") as file:
        file.write(os.fsencode(f"\n{_get_gitignore_marker(job)}{parent or '.'}\n/{pattern}\n"))
    return {gitignore: get_stored_signature((root / gitignore).stat())}


def _get_gitignore_marker(job: JobContext) -> str:
    return f"{_GITIGNORE_MARKER}{job.run_id} in "


def _move_missing_files(source: Path, destination: Path, paths: Collection[str]) -> _Signatures:
    """Move those `paths` that `destination` lacks from `source`, and then delete `source`."""
    signatures = {}
    for path in paths:
        target = destination / path
        if not os.path.lexists(target):
            target.parent.mkdir(parents=True, exist_ok=True)
            (source / path).rename(target)
            signatures[path] = get_stored_signature(target.lstat())
    shutil.rmtree(source)
    return signatures


def _get_cache_entry(job: JobContext) -> Path:
    key = cache.compute_key(job.spec.project_name)
    return cache.get_entry_path(job, cache.CACHED_WORKDIRS, key)


def _get_content_id(job: JobContext, path: str) -> list[object]:
    file = job.uploads.files[FILES_PREFIX + path]
    return [file.sha256, file.mode]


def _take_cached_workdir(job: JobContext, destination: Path, paths: Collection[str]) -> _Signatures:
    """Move the project's cached working directory, if any, to `destination`.

    Return the signatures of those `paths` that are up to date in it, and delete its other files.
    """
    taken_entry = destination.with_name("cached-workdir")
    shutil.rmtree(taken_entry, ignore_errors=True)
    try:
        # The rename is atomic, so only one job gets the entry.
        _get_cache_entry(job).rename(taken_entry)
        listing = json.loads((taken_entry / _CACHED_LISTING_FILE).read_bytes())
        (taken_entry / _CACHED_FILES_DIRECTORY).rename(destination)
    except (OSError, ValueError):
        return {}
    finally:
        shutil.rmtree(taken_entry, ignore_errors=True)

    required_paths = set(paths)
    signatures = {}
    for path, (content_id, signature) in listing.items():
        cached_file = f"{destination}/{path}"
        is_current = path in required_paths and _get_content_id(job, path) == content_id
        if is_current and _has_signature(cached_file, signature):
            signatures[path] = signature
        else:
            _delete_stale_file(cached_file)
    return signatures


def _has_signature(path: str, signature: StoredSignature | None) -> bool:
    try:
        return get_stored_signature(os.stat(path)) == signature
    except FileNotFoundError:
        return False


def _delete_stale_file(path: str) -> None:
    """Delete `path`, its bytecode, and the directories that this leaves empty."""
    with suppress(FileNotFoundError):
        os.unlink(path)
    bytecode_path = _find_bytecode(path)
    if bytecode_path:
        os.unlink(bytecode_path)
    # An empty directory could be imported as a namespace package.
    parent = os.path.dirname(path)
    for directory in (f"{parent}/__pycache__", parent):
        with suppress(OSError):
            os.removedirs(directory)


def _copy_bytecode(job_file: Path, signature: StoredSignature, cached_file: Path) -> None:
    """Give `cached_file` the bytecode of `job_file`, if that file still has `signature`."""
    if not _has_signature(str(job_file), signature):
        return
    bytecode_path = _find_bytecode(str(job_file))
    if bytecode_path:
        # Python accepts the bytecode only if the source has the mtime that is recorded in it.
        _, mtime_ns, _ = signature
        os.utime(cached_file, ns=(mtime_ns, mtime_ns))
        bytecode_directory = cached_file.parent / "__pycache__"
        bytecode_directory.mkdir(exist_ok=True)
        shutil.copy(bytecode_path, bytecode_directory)


def _find_bytecode(source_path: str) -> str | None:
    from importlib.util import cache_from_source

    if not source_path.endswith(".py"):
        return None
    bytecode_path = cache_from_source(source_path)
    return bytecode_path if os.path.exists(bytecode_path) else None
