"""Merges the results of all nodes into one tree, for a pull or for another job."""

from __future__ import annotations

import posixpath
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

from .results import (
    ResultFile,
    add_link_targets,
    get_link_target,
    is_in_trees,
    list_parents,
    matches_patterns,
)
from .spec import OutputPattern

METADATA_DIRECTORY = ".rayjob"
"""The subdirectory of an output directory that has the download state and partial downloads."""
_RESERVED_PATHS = frozenset(
    f"{METADATA_DIRECTORY}/{name}" for name in ("pulled.json", "pending.json", "lock", "partial")
)


@dataclass(frozen=True)
class DownloadItem:
    """A result, its path in the output directory, and where to read it."""

    name: str
    file: ResultFile
    source_index: int
    file_index: int
    """The index of `file` in its source's listing."""

    @property
    def content_id(self) -> str:
        """The file's SHA-256, or `-> TARGET` for a symbolic link."""
        return self.file.sha256 if self.file.link is None else f"-> {self.file.link}"


def select_items(
    listings: Sequence[Sequence[ResultFile]],
    driver_node: str | None = None,
    patterns: Sequence[OutputPattern] = (),
) -> list[DownloadItem]:
    """Merge the listings of all sources, and return the items that `patterns` select.

    They include the targets of the selected links. Without `patterns`, all items are selected.
    """
    items = _assign_names(_select_newest_versions(listings), driver_node)
    if patterns:
        files = [replace(item.file, path=item.name) for item in items]
        matches = [item.name for item in items if _is_match(patterns, item)]
        names = add_link_targets(matches, files)
        items = [item for item in items if item.name in names]
    return items


def has_hashes(items: Sequence[DownloadItem]) -> bool:
    return all(item.content_id or item.file.error for item in items)


def select_directories(
    directories: Sequence[ResultFile],
    items: Sequence[DownloadItem],
    patterns: Sequence[OutputPattern] = (),
) -> list[ResultFile]:
    """Return the safe `directories` that `patterns` select, or that `items` are in or link to."""
    parents = list_parents(item.name for item in items)
    targets = {get_link_target(item.file) for item in items}
    newest = {file.path: file for file in sorted(directories, key=lambda file: file.modified_ns)}
    return [
        directory
        for path, directory in sorted(newest.items())
        if _is_safe_path(path)
        and (
            not patterns
            or path in parents
            or matches_patterns(patterns, f"{path}/")
            or is_in_trees(path, targets)
        )
    ]


def _is_match(patterns: Sequence[OutputPattern], item: DownloadItem) -> bool:
    paths = {item.file.path, item.name}
    if item.file.error:  # It may be a directory that cannot be listed.
        paths.add(f"{item.file.path}/")
    return any(matches_patterns(patterns, path) for path in paths)


def _select_newest_versions(listings: Sequence[Sequence[ResultFile]]) -> list[DownloadItem]:
    """Return one item for each path and node, preferring an original to its collected copy.

    An unmodified file of the bundle is omitted if any node has a modified one at that path.
    """
    items = [
        DownloadItem(file.path, file, source_index, file_index)
        for source_index, listing in enumerate(listings)
        for file_index, file in enumerate(listing)
    ]
    modified_paths = {item.name for item in items if not item.file.is_unmodified}
    newest: dict[tuple[str, str], DownloadItem] = {}
    for item in sorted(
        items, key=lambda item: (bool(item.file.error), item.file.is_collected_copy)
    ):
        if not (item.file.is_unmodified and item.name in modified_paths):
            newest.setdefault((item.name, item.file.node), item)
    return list(newest.values())


def _assign_names(items: Sequence[DownloadItem], driver_node: str | None) -> list[DownloadItem]:
    """Give `items` unique names, and sort them by name.

    Identical files at one path become one item. Where they differ, the file of `driver_node`
    retains the path, or else the newest, and each other one gets its node's address as a suffix.
    """

    def get_node_priority(item: DownloadItem) -> tuple[bool, int, str]:
        return item.file.node != driver_node, -item.file.modified_ns, item.file.node

    parents = list_parents(item.name for item in items)
    taken_names = {*map(_normalize_case, parents), *_RESERVED_PATHS, METADATA_DIRECTORY}
    items_by_content: dict[tuple[str, str], DownloadItem] = {}
    renamed_paths: dict[tuple[str | None, str], str] = {}
    for item in sorted(items, key=get_node_priority):
        file = item.file
        content = (file.path, item.content_id or file.node)
        duplicate = items_by_content.get(content)
        name = duplicate.name if duplicate else file.path
        while not duplicate and _normalize_case(name) in taken_names:
            name = _add_node_suffix(name, file.node)
        taken_names.add(_normalize_case(name))
        if name != file.path:
            renamed_paths[file.path, file.node] = name
            item = replace(item, name=name)
        if not duplicate or duplicate.file.error:
            items_by_content[content] = item
    named_items = [_retarget_link(item, renamed_paths) for item in items_by_content.values()]
    return sorted(named_items, key=lambda item: item.name)


def _retarget_link(
    item: DownloadItem, renamed_paths: Mapping[tuple[str | None, str], str]
) -> DownloadItem:
    """Make a link follow its own node's file, if that has got a suffix."""
    file = item.file
    target_name = renamed_paths.get((get_link_target(file), file.node))
    if not target_name or not file.link:
        return item
    link = posixpath.join(posixpath.dirname(file.link), posixpath.basename(target_name))
    return replace(item, file=replace(file, link=link))


def is_safe_item(item: DownloadItem) -> bool:
    """Validate an entry of a listing, which any job on its node could have written."""
    file = item.file
    if not _is_safe_path(item.name):
        return False
    if file.link is not None:
        return _is_safe_link_target(file.link, depth=item.name.count("/"))
    return file.size >= 0 and re.fullmatch("([0-9a-f]{64})?", file.sha256) is not None


def _is_safe_path(path: str) -> bool:
    components = _normalize_case(path).split("/")
    if "\0" in path or any(component in ("", ".", "..") for component in components):
        return False
    return components[0] != ".git" and "/".join(components[:2]) not in _RESERVED_PATHS


def _is_safe_link_target(target: str, depth: int) -> bool:
    """Return whether a link that is `depth` directories deep stays inside the output directory.

    The check is lexical. That is sound since no parent of a link is a link, and `..` is accepted
    only at the start of `target`, where it cannot follow another link.
    """
    if not target or target.startswith("/") or "\0" in target:
        return False
    components = target.split("/")
    parent_count = len(list(takewhile(lambda component: component == "..", components)))
    return parent_count <= depth and ".." not in components[parent_count:]


def _add_node_suffix(name: str, node_name: str) -> str:
    """Turn `log.txt` into `log~ADDRESS.txt`, where `node_name` is `HOST (ADDRESS)`."""
    address = re.sub(r"[^\w.-]+", "-", node_name.rpartition("(")[2]).strip("-.") or "node"
    stem, extension = posixpath.splitext(name)
    return f"{stem}~{address}{extension}"


def _normalize_case(name: str) -> str:
    """Fold the case of `name` on macOS, whose file systems are case-insensitive by default."""
    return name.casefold() if sys.platform == "darwin" else name
