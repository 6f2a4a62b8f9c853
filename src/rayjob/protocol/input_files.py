"""Selects the files of an input among a run's results, in the same way on the client and nodes."""

from __future__ import annotations

import hashlib
import json
import posixpath
import re
from collections.abc import Collection, Iterable, Iterator, Sequence

from .events import Failure
from .inputs import InputSpec
from .naming import DownloadItem
from .results import ResultFile, get_link_target, is_in_trees, list_parents
from .spec import OutputPattern
from .uploads import resolve_links


def create_patterns(path: str) -> tuple[OutputPattern, ...]:
    """Return patterns for the tree at `path`, and for any of its parents that is a link."""
    if path == ".":
        return ()
    parents = [rf"^{re.escape(parent)}\Z" for parent in sorted(list_parents([path]))]
    return (OutputPattern("|".join([rf"^{re.escape(path)}(/|\Z)", *parents]), include=True),)


def compute_digest(items: Sequence[DownloadItem]) -> str:
    """Return the SHA-256 of an input's only file, or else that of its files' paths and hashes."""
    rows = sorted({(item.file.path, item.content_id) for item in items})
    if len(rows) == 1 and items[0].file.link is None:
        return items[0].content_id
    return hashlib.sha256(json.dumps(rows).encode()).hexdigest()


def map_paths(
    spec: InputSpec, items: Sequence[DownloadItem], directories: Collection[str] = ()
) -> dict[str, str]:
    """Return the name of one of `items` or `directories` for each path that an input creates.

    A link that leaves the input is replaced by its target.
    """
    files = {item.name: item.file for item in items}
    links = {name: file.link for name, file in files.items() if file.link is not None}

    def map_tree(path: str, target: str, outer_roots: Sequence[str]) -> Iterator[tuple[str, str]]:
        root = resolve_links(path, links, follow_last=True)
        if root in links or any(_is_in_tree(outer_root, root) for outer_root in outer_roots):
            return  # The links form a cycle.
        for name in (name for name in [*files, *directories] if _is_in_tree(name, root)):
            destination = posixpath.normpath(f"{target}/{posixpath.relpath(name, root)}")
            link_target = get_link_target(files[name]) if name in files else None
            if link_target is None or _is_in_tree(link_target, root):
                yield destination, name
            else:
                yield from map_tree(link_target, destination, [*outer_roots, root])

    target = spec.target
    if target.endswith("/") and resolve_links(spec.path, links, follow_last=True) in files:
        target += posixpath.basename(spec.path)
    return dict(map_tree(spec.path, target, []))


def check_items(spec: InputSpec, items: Sequence[DownloadItem]) -> Failure | None:
    """Return why `items`, which `create_patterns` selected, cannot be the input `spec`."""
    job_id = spec.source.job_id
    unreadable_file = next((item.file for item in items if item.file.error), None)
    if unreadable_file:
        return _describe_unreadable_file(spec, unreadable_file)
    if not map_paths(spec, items):
        return Failure(
            f"the input {spec.label} is missing: {job_id} has no result at `{spec.path}`",
            f"`rayjob pull {job_id} --list` shows its results; PATH is not a pattern",
        )
    digest = compute_digest(items)
    if spec.digest and digest != spec.digest:
        return Failure(
            f"the input {spec.label} has changed: its hash was {spec.short_digest}, "
            f"and is {digest[: len(spec.short_digest)]}",
            "to use it as it is now, give it again with --input",
        )
    return None


def check_collisions(
    spec: InputSpec, paths: Iterable[str], existing_paths: Collection[str]
) -> Failure | None:
    """Return a failure if a file at one of `paths` would replace, or be under, an existing one."""
    existing_directories = list_parents(existing_paths)
    for path in paths:
        if path in existing_directories or is_in_trees(path, existing_paths):
            return Failure(
                f"the input {spec.label} collides at `{path}` with one of the job's files, links, "
                "secret files or other inputs",
                f"give it another target, as in {spec.query}:{spec.path}:TARGET, "
                "or `exclude` the project's file",
            )
    return None


def describe_missing_run(spec: InputSpec) -> Failure:
    return Failure(
        f"the input {spec.label} is missing: the results of {spec.source.job_id} have been "
        "deleted, or are on another cluster",
        f"name another job: --input JOB:{spec.path}:{spec.target}",
    )


def _describe_unreadable_file(spec: InputSpec, file: ResultFile) -> Failure:
    return Failure(
        f"the input {spec.label} is incomplete: cannot read {file.path}: {file.error}",
        f"run {spec.source.job_id} again, with that path among its `outputs`",
    )


def _is_in_tree(path: str, root: str) -> bool:
    return root == "." or f"{path}/".startswith(f"{root}/")
