"""Directories on volumes that other users can write to, such as Kubernetes' `emptyDir`."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path

from .errors import SetupError

METADATA_PARENT_NAME = ".rayjob"
"""The directory in the work directory that has the metadata of each job directory."""


def select_cache_directory(directory: Path) -> Path:
    """Return `directory`, or this user's subdirectory of it if `directory` is another user's.

    `boot/stub.sh` repeats this rule.
    """
    subdirectory = _get_user_subdirectory(directory)
    # In a container, the engine creates the parent of the mounted `subdirectory`.
    is_shared = _get_owner(directory) not in (None, os.getuid())
    return subdirectory if is_shared or _get_owner(subdirectory) == os.getuid() else directory


def select_work_directory(directory: Path) -> Path:
    """Return `directory`, or this user's subdirectory of it if another user's jobs are there."""
    is_shared = _is_foreign(directory / METADATA_PARENT_NAME)
    return _get_user_subdirectory(directory) if is_shared else directory


def create_work_directory(directory: Path, job_directory: Path) -> None:
    """Create `directory`, and reject what another user has put where `job_directory` belongs."""
    if directory == _get_user_subdirectory(directory.parent):
        create_private_directory(directory)
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    create_private_directory(directory / METADATA_PARENT_NAME)
    for path in (job_directory, *job_directory.parents):
        if directory in path.parents:
            check_owner(path)


def create_private_directory(path: Path) -> None:
    """Create `path` with mode 700 if it is missing, and reject it if another user created it."""
    with suppress(FileExistsError):
        path.mkdir(mode=0o700, parents=True)
    check_owner(path)


def check_owner(path: Path) -> None:
    """Raise SetupError if `path` belongs to a user other than this one and root."""
    with suppress(FileNotFoundError):
        owner = path.lstat().st_uid
        if owner != 0 and _is_foreign(path):
            raise SetupError(
                f"{path} belongs to user {owner}, and Ray runs as user {os.getuid()}",
                "remove it, or set RAYJOB_NODE_CACHE and RAYJOB_WORK_DIR on the node to "
                "directories that Ray's user owns",
            )


def _get_user_subdirectory(directory: Path) -> Path:
    return directory / f"rayjob-{os.getuid()}"


def _get_owner(path: Path) -> int | None:
    with suppress(OSError):
        return path.stat().st_uid
    return None


def _is_foreign(path: Path) -> bool:
    """Return whether `path` exists and another user created it. A symbolic link is not followed."""
    try:
        owner = path.lstat().st_uid
    except OSError:
        return False
    if owner == os.getuid():
        return False
    import tempfile

    # NFS with `root_squash`, SMB and FUSE mounts may assign a fixed owner to this user's files.
    with suppress(OSError), tempfile.TemporaryFile(dir=path.parent) as file:
        return owner != os.fstat(file.fileno()).st_uid
    return True
