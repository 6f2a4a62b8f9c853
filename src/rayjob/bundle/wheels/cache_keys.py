"""Evaluates `tool.uv.cache-keys`, for the results that uv does not cache itself."""

import os
import re
from contextlib import suppress
from pathlib import Path

from rayjob.bundle.blob import Blob
from rayjob.config.project import Pyproject
from rayjob.process import CommandError, run_command


def evaluate_cache_keys(pyproject: Pyproject) -> list[object]:
    """Return the current state of each item in `tool.uv.cache-keys`."""
    directory = pyproject.directory
    states: list[object] = []
    for item in pyproject.get_table("tool", "uv").get("cache-keys", []):
        cache_key = {"file": item} if isinstance(item, str) else item
        if "file" in cache_key:
            for pattern in _expand_braces(cache_key["file"]):
                states += _hash_matching_files(pattern, directory)
        if "dir" in cache_key:
            states.append((directory / cache_key["dir"]).is_dir())
        if "env" in cache_key:
            states.append(os.environ.get(cache_key["env"]))
        if "git" in cache_key:
            with suppress(CommandError):
                states.append(run_command("git", "show-ref", "--head", "--tags", cwd=directory))
    return states


def _hash_matching_files(pattern: str, directory: Path) -> list[tuple[str, str]]:
    # Like uv's, the wildcards of `Path.glob` match hidden files. Before Python 3.13, a final `**`
    # matches only directories.
    relative_pattern = os.path.relpath(directory / pattern, directory)
    paths = directory.glob(re.sub(r"\*\*$", "**/*", relative_pattern))
    return [
        (os.path.relpath(path, directory), Blob.from_file(path).sha256)
        for path in sorted(paths)
        if path.is_file()
    ]


def _expand_braces(pattern: str) -> list[str]:
    """Expand each `{a,b}` in a glob pattern."""
    match = re.search(r"\{([^{}]*)\}", pattern)
    if not match:
        return [pattern]
    patterns = []
    for alternative in match[1].split(","):
        patterns += _expand_braces(pattern[: match.start()] + alternative + pattern[match.end() :])
    return patterns
