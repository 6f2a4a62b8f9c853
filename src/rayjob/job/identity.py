"""Identifies the submitter of a job. A user name is not enough: in containers it is `root`."""

import getpass
import hashlib
import os
from contextlib import suppress
from functools import cache
from pathlib import Path

from rayjob.cache import get_user_directory


def get_user_name() -> str:
    with suppress(KeyError, OSError):
        return os.environ.get("SUDO_USER") or getpass.getuser()
    return f"uid {os.getuid()}"


def get_submitter_id() -> str:
    """Return an ID that is stable and unique for this user name and data directory."""
    installation_id = _get_installation_id(get_user_directory("data"))
    return hashlib.sha256(f"{get_user_name()} {installation_id}".encode()).hexdigest()[:16]


@cache
def _get_installation_id(data_directory: Path) -> str:
    """Return the random ID stored in `data_directory`, or the host name if none can be stored."""
    # The ID is the target of a symbolic link, which concurrent processes create atomically.
    path = data_directory / "submitter"
    with suppress(OSError):
        data_directory.mkdir(parents=True, exist_ok=True)
        path.symlink_to(os.urandom(16).hex())
    with suppress(OSError):
        return os.readlink(path)
    return os.uname().nodename
