"""The job's files that a node's build has read. A cached build is valid while they are unchanged.

They are found by access time, which covers any build system and any path in the checkout.
"""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from ...protocol.uploads import FILES_PREFIX
from .. import cache
from ..context import JobContext

_INPUTS_FILE = "inputs.json"


def reset_access_times(paths: Iterable[Path]) -> None:
    """Make the next read of each of `paths` visible, even on a `relatime` mount."""
    for path in paths:
        os.utime(path, ns=(0, path.stat().st_mtime_ns))


def select_read_files(paths: Iterable[Path], directory: Path) -> list[Path]:
    """Return those `paths` under `directory` that may have been read since their reset."""
    probe = directory / "access-time-probe"
    probe.write_text("probe")
    reset_access_times([probe])
    probe.read_text()
    if not probe.stat().st_atime_ns:  # The file system does not record reads.
        return list(paths)
    return [path for path in paths if not path.exists() or path.stat().st_atime_ns]


def record_inputs(job: JobContext, entry: Path, names: Iterable[str]) -> None:
    """Add the files `names` to the inputs of the cache entry `entry`."""
    inputs = _get_hashes(job, [*read_inputs(entry), *names])
    (entry / _INPUTS_FILE).write_text(json.dumps(inputs))


def read_inputs(entry: Path) -> Mapping[str, str | None]:
    """Return the SHA-256 of each input of `entry`, by its path in the job directory."""
    inputs: dict[str, str | None] = {}
    with suppress(FileNotFoundError):
        inputs = json.loads((entry / _INPUTS_FILE).read_bytes())
    return inputs


def get_current_entry(job: JobContext, key: str, get_or_create: Callable[[str], Path]) -> Path:
    """Return a cache entry that was built from the job's versions of its inputs.

    If the entry for `key` was built from other versions, these versions extend the key.
    """
    while True:
        entry = get_or_create(key)
        inputs = read_inputs(entry)
        current_inputs = _get_hashes(job, inputs)
        if current_inputs == inputs:
            return entry
        key = cache.compute_key(key, current_inputs)


def _get_hashes(job: JobContext, names: Iterable[str]) -> dict[str, str | None]:
    files = {name: job.uploads.files.get(FILES_PREFIX + name) for name in sorted(names)}
    return {name: file.sha256 if file else None for name, file in files.items()}
