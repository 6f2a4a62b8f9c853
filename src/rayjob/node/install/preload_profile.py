"""Selects a job's profile for `preload = true`, and discards one that an edit has outdated."""

from __future__ import annotations

import json
import os
import re
import shutil
import sys
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ...protocol.filesystem import write_atomically
from ..cache import compute_key, get_age
from ..context import JobContext
from ..preload.client import Profile, list_entries
from ..preload.learning import read_entries, write_entry

_EXPIRY_SECONDS = 30 * 86400
_IMPORT_PATTERN = re.compile(r"import[ \t]+(\([^)]*|(?:\\\n|[^\n;#])*)")
_FROM_PATTERN = re.compile(r"from\s+([\w.]+)\s+$")
_NAME_PATTERN = re.compile(r"(?:^|[,(])[\s\\]*([\w.]+)")
_ASSIGNMENT_PATTERN = re.compile(
    r"""(?:environ(?:\[(?=.*\]\s*\+?=[^=])|\.(?:setdefault|pop)\()|putenv\()\s*(?:["'](\w+)["'])?"""
    r"|environ(?:\.update\(|\s*\|=)|load_dotenv\("
)


class SourceSummary(NamedTuple):
    """What the job's source appears to do. It decides only when a profile is learned again."""

    import_sites: dict[str, list[int]]
    """For each module, a checksum of each import's file and of the text before it in its line.

    So an import that is commented out or indented counts as removed.
    """
    assigned_variables: list[str]
    dynamic_assignments: list[str]
    """The hashes of the lines that assign variables whose names are known only at run time."""


def prepare_profile(job: JobContext, venv: Path, can_preload_ray: bool) -> Profile:
    """Return what earlier runs of the job's program have learned on this node."""
    # The launcher's path identifies the release, which may have its own format.
    key = compute_key(sys.path[0], job.spec.project_name, venv.name, _get_program(job.spec.command))
    directory = job.cache_directory / "preload" / f"{key[:24]}.profile"
    if not directory.exists():
        _delete_expired_profiles(directory.parent)
        directory.mkdir(exist_ok=True)
    inline_sources = [("-c", text) for text in job.spec.command if "-c" in job.spec.command]
    summary = summarize_sources([*inline_sources, *_read_sources(job.job_directory)])

    summary_path = directory / "source"
    with suppress(OSError):
        previous_summary = SourceSummary(*json.loads(summary_path.read_bytes()))
        if _is_outdated(str(directory), previous_summary, summary):
            for entry in list_entries(str(directory)):
                (directory / entry).unlink(missing_ok=True)
    write_atomically(summary_path, json.dumps(summary).encode())
    if not can_preload_ray:
        write_entry(str(directory), unsafe_modules={"ray": "preloading Ray needs Ray 2.61"})
    return Profile(str(directory), list_entries(str(directory)), summary.assigned_variables)


def summarize_sources(sources: Iterable[tuple[str, str]]) -> SourceSummary:
    """Search each name's source with regular expressions, since parsing thousands takes seconds."""
    import_sites: dict[str, list[int]] = {}
    variables, assignments = set(), set()
    for file_name, source in sources:
        for match in _IMPORT_PATTERN.finditer(source):
            names = _NAME_PATTERN.findall(re.sub("#.*", "", match[1]))
            line_start = source.rfind("\n", 0, match.start()) + 1
            package = _FROM_PATTERN.search(source, line_start, match.start())
            if package:
                names = [package[1], *(f"{package[1]}.{name}" for name in names)]
            site = zlib.crc32(os.fsencode(f"{file_name}:{source[line_start : match.start()]}"))
            for name in names:
                import_sites.setdefault(name, []).append(site)
        if "env" in source:
            for match in _ASSIGNMENT_PATTERN.finditer(source):
                if match[1]:
                    variables.add(match[1])
                else:
                    assignments.add(compute_key(source[match.start() :].partition("\n")[0]))
    return SourceSummary(import_sites, sorted(variables), sorted(assignments))


def _is_outdated(directory: str, old: SourceSummary, new: SourceSummary) -> bool:
    """Return whether the job has lost a learned import, or may now change an import's input."""
    if not set(new.dynamic_assignments) <= set(old.dynamic_assignments):
        return True
    removed_modules = {
        module
        for module, sites in old.import_sites.items()
        if Counter(sites) - Counter(new.import_sites.get(module, ()))
    }
    entries = list_entries(directory) if removed_modules else []
    return not removed_modules.isdisjoint(read_entries(directory, entries).changed_variables)


def _delete_expired_profiles(parent_directory: Path) -> None:
    for directory in parent_directory.glob("*.profile"):
        if get_age(directory) > _EXPIRY_SECONDS:
            shutil.rmtree(directory, ignore_errors=True)


def _get_program(command: Sequence[str]) -> str:
    """Return the script or module that `command` runs, or "-c"."""
    if not command[0].startswith("python"):
        return command[0]
    return next((word for word in command[1:] if word == "-c" or not word.startswith("-")), "")


def _read_sources(directory: Path) -> Iterator[tuple[str, str]]:
    for parent, _, names in os.walk(directory):
        for name in names:
            if name.endswith(".py"):
                with suppress(OSError), open(f"{parent}/{name}", errors="replace") as file:
                    yield f"{parent[len(str(directory)) :]}/{name}", file.read()
