"""The index of an upload, which maps its numbered members to the files of the bundle."""

import posixpath
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated

from .codec import Key

INDEX_FILENAME = "index.json"
FILES_PREFIX = "files/"
"""Starts the bundle path of each file of the job directory."""
FILE_ATTRIBUTES_PATH = "attributes.json"
"""The path of the `FileAttributes` in the uploads. It is absent if they are empty."""
MAX_LINK_COUNT = 40
"""Linux follows no more symbolic links than this in one path."""


@dataclass(frozen=True)
class FileAttributes:
    """The fields of a bundle's manifest that a node needs to create the job directory."""

    symlinks: Annotated[Mapping[str, str], Key("symlinks")] = field(default_factory=dict)
    modification_order: Annotated[tuple[str, ...], Key("modification_order")] = ()


@dataclass(frozen=True)
class UploadIndex:
    """A table whose row N describes the member named N.

    It is stored by column, which is faster to decode: a node reads thousands of rows for each job.
    """

    paths: Annotated[tuple[str, ...], Key("paths")] = ()
    sha256s: Annotated[tuple[str, ...], Key("sha256s")] = ()
    """The hash of each complete file, even if the member is only a chunk of it."""
    modes: Annotated[tuple[int, ...], Key("modes")] = ()
    offset: Annotated[int, Key("start")] = 0
    """For a file that is split into several uploads, the offset of this upload's only member."""
    env_vars: Annotated[Mapping[str, str], Key("variables")] = field(default_factory=dict)
    """The secret environment variables. Only the secrets upload has any."""


def resolve_links(name: str, symlinks: Mapping[str, str], follow_last: bool = False) -> str:
    """Return the name among a job's files at which creating the normalized `name` would write."""
    for _ in range(MAX_LINK_COUNT):
        parts = name.split("/")
        depths = range(1, len(parts) + follow_last)
        depth = next((depth for depth in depths if "/".join(parts[:depth]) in symlinks), 0)
        if not depth:
            break
        target = symlinks["/".join(parts[:depth])]
        name = posixpath.normpath("/".join([*parts[: depth - 1], target, *parts[depth:]]))
    return name
