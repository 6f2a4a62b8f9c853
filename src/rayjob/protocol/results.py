"""The messages and file names with which a client lists and downloads a job's result files."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from posixpath import dirname, join, normpath
from typing import Annotated, Literal, Optional

from . import channel
from .codec import Key
from .spec import OutputPattern

OUTSIDE_PROJECT_PREFIX = "_workspace/"
"""The path prefix of a result that is in the workspace, but outside the project directory."""
PARENT_DIRECTORY_NAME = "_parent"
"""Replaces each `..` in the path of a result that is above the job directory."""
CHUNK_BYTES = 64 * 2**20
"""The maximum length of a `RangeRequest`."""
MAX_REPORTED_FILES = 1000
"""The number of paths that an event lists."""
NONCE_PREFIX_LENGTH = 6
"""The length of TOKEN in `ID@TOKEN`, which distinguishes runs that have the same job ID."""

Location = Literal["", "head", "store"]


@dataclass(frozen=True)
class ResultFile:
    """A file, symbolic link or directory that a job created or modified."""

    path: Annotated[str, Key("path")]
    """Relative to the project directory."""
    size: Annotated[int, Key("size")]
    sha256: Annotated[str, Key("sha256")]
    """Empty for a link or directory, and for a file that has not been hashed."""
    node: Annotated[str, Key("node")]
    """The name of the node on which the job wrote it."""
    executable: Annotated[bool, Key("executable")] = False
    link: Annotated[Optional[str], Key("link")] = None
    """The target, if this is a symbolic link."""
    is_collected_copy: Annotated[bool, Key("copy")] = False
    """Whether this is a collected copy, which may be older than the original."""
    mode: Annotated[int, Key("mode")] = 0
    """The permission bits. Like `modified_ns`, they are 0 in what rayjob 0.2.0 stored."""
    modified_ns: Annotated[int, Key("modified_ns")] = 0
    is_unmodified: Annotated[bool, Key("unmodified")] = False
    """Whether it is as the job got it: from the bundle, as an input, or from an earlier run."""
    error: Annotated[str, Key("error")] = ""
    """Why the file cannot be read."""
    location: Annotated[Location, Key("location")] = ""
    """In a job record, where the content is stored under `sha256`. Empty if only `node` has it."""
    pack: Annotated[str, Key("pack")] = ""
    """The file on the head that has the content too, at `pack_offset`, among other small files."""
    pack_offset: Annotated[int, Key("pack_offset")] = 0


@dataclass(frozen=True)
class ResultListing:
    """The results on one node."""

    files: Annotated[tuple[ResultFile, ...], Key("files")] = ()
    directories: Annotated[tuple[ResultFile, ...], Key("directories")] = ()
    node: Annotated[str, Key("node")] = ""
    """The node's name, or empty if the job has no directory there."""
    deleted_paths: Annotated[tuple[str, ...], Key("deleted")] = ()
    """The restored results of earlier runs that the job has deleted."""
    has_restored_files: Annotated[bool, Key("restored")] = False
    """Whether this is the driver's node, whose `files` include those of the earlier runs."""


@dataclass(frozen=True)
class RangeRequest:
    """Asks a node for a chunk: `length` bytes from offset `start` of some files, concatenated."""

    file_indexes: Annotated[tuple[int, ...], Key("files")] = ()
    """Indexes into the node's listing. If empty, the client has finished."""
    start: Annotated[int, Key("start")] = 0
    length: Annotated[int, Key("length")] = 0
    received_chunks: Annotated[tuple[int, ...], Key("received")] = ()
    """The indexes of earlier chunks, which the node can delete."""


def get_listing_path(run_id: str) -> str:
    """Return the path of a node's listing. Like those below, it is relative to Ray's logs."""
    return f"{channel.get_channel_directory(run_id)}/listing"


def get_chunk_path(run_id: str, request_index: int) -> str:
    """Return the path at which a node stages the chunk for a `RangeRequest`."""
    return f"{channel.get_channel_directory(run_id)}/part{request_index}"


def get_large_file_path(run_id: str, file_index: int) -> str:
    """Return the path of the symbolic link to a listed file that is larger than a chunk."""
    return f"{channel.get_channel_directory(run_id)}/part-whole{file_index}"


def matches_patterns(patterns: Sequence[OutputPattern], path: str) -> bool:
    """Return whether `patterns` select `path`. As in .gitignore, the last match decides."""
    for pattern in reversed(patterns):
        if re.search(pattern.regex, path):
            return pattern.include
    return False


def get_link_target(file: ResultFile) -> Optional[str]:
    """Return the path of the result that `file` links to, or None if it is not a link."""
    return None if file.link is None else normpath(join(dirname(file.path), file.link))


def add_link_targets(paths: Iterable[str], files: Sequence[ResultFile]) -> set[str]:
    """Return `paths`, and the paths of the `files` that are reached through links among them."""
    selected = set(paths)
    links = [file for file in files if file.link is not None]
    targets: set[Optional[str]] = set()
    while True:
        new_targets = {get_link_target(link) for link in links if link.path in selected} - targets
        if not new_targets:
            return selected
        targets |= new_targets
        selected.update(file.path for file in files if is_in_trees(file.path, new_targets))


def is_in_trees(path: str, roots: Collection[Optional[str]]) -> bool:
    """Return whether `path` or one of its parents is in `roots`."""
    while path and path not in roots:
        path = path.rpartition("/")[0]
    return bool(path)


def list_parents(paths: Iterable[str]) -> set[str]:
    """Return every directory that contains one of the relative `paths`."""
    parents: set[str] = set()
    for path in paths:
        while (path := path.rpartition("/")[0]) and path not in parents:
            parents.add(path)
    return parents


def select_paths(patterns: Sequence[OutputPattern], files: Sequence[ResultFile]) -> set[str]:
    """Return the paths of the `files` that `patterns` match, and of their links' targets."""
    matches = [file.path for file in files if matches_patterns(patterns, file.path)]
    return add_link_targets(matches, files)
