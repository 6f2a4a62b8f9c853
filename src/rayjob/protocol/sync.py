"""The messages of `shell --sync`, which are length-prefixed blocks on a tunnel connection.

The node sends a `SyncListing`. For each `SyncBatch` from the client, which is followed by the
content of its regular files, the node then sends a `SyncReply`. An empty block ends a file.
"""

import struct
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import IO, Annotated, Optional

from .codec import Key

SYNC_LOG_NAME = "rayjob-synced.txt"
"""With `--in`, this result of the job lists what sync has changed."""
LINK_PREFIX = "link "
DIRECTORY_VERSION = "directory"

_BLOCK_HEADER = struct.Struct(">I")


@dataclass(frozen=True)
class SyncListing:
    """What rayjob has put in the job directory.

    The version of a path is `get_file_version`, LINK_PREFIX and a target, or DIRECTORY_VERSION.
    """

    project_prefix: Annotated[str, Key("project")]
    versions: Annotated[Mapping[str, str], Key("versions")]
    environment_digests: Annotated[Mapping[str, str], Key("environments")]


@dataclass(frozen=True)
class SyncBatch:
    versions: Annotated[Mapping[str, Optional[str]], Key("versions")]
    """The new version of each path, in the order of application. None deletes the path."""
    target_submission_id: Annotated[str, Key("submission")] = ""
    """With `--in`, Ray's ID for the running job or its current attempt."""


@dataclass(frozen=True)
class SyncReply:
    skipped_paths: Annotated[Mapping[str, str], Key("skipped")] = field(default_factory=dict)
    """The reason for each path that was left unchanged."""
    has_workers: Annotated[bool, Key("has_workers")] = False
    """Whether the job has called `ray.init`."""


def get_file_version(sha256: str, mode: int) -> str:
    return f"{mode:o} {sha256}"


def is_file_version(version: Optional[str]) -> bool:
    return version is not None and version[0].isdigit()


def write_block(stream: IO[bytes], data: bytes) -> None:
    stream.write(_BLOCK_HEADER.pack(len(data)) + data)


def read_block(stream: IO[bytes]) -> bytes:
    """Raise EOFError if the connection ends before the block does."""
    (size,) = _BLOCK_HEADER.unpack(_read_exactly(stream, _BLOCK_HEADER.size))
    return _read_exactly(stream, size)


def _read_exactly(stream: IO[bytes], size: int) -> bytes:
    try:
        data = stream.read(size)
    except OSError as error:  # Callers report an OSError as a problem with a file.
        raise EOFError from error
    if len(data) < size:
        raise EOFError
    return data
