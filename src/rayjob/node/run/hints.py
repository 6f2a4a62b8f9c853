"""Fixes for a command that works in a checkout but not in a job, or that imports for long."""

from __future__ import annotations

import re
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from ...protocol.events import Notice
from ...protocol.spec import Spec
from ..context import JobContext

_MIN_IMPORT_SECONDS = 3

_MISSING_NAME = re.compile(
    r"No module named '?([\w-]+)|([\w.-]+): (?:command )?not found|Failed to spawn: `?([\w.-]+)"
)
_GIT_ERROR = re.compile(
    r"not a git repository|InvalidGitRepositoryError|'git', '(rev-parse|describe|log)'"
    r"|\bgit: (command )?not found|No such file or directory: 'git'"
)


@contextmanager
def suggest_preload(job: JobContext) -> Iterator[None]:
    """Suggest `preload` if the job's processes on this node import for most of the block's time."""
    start_time = time.monotonic()
    yield
    total_seconds = time.monotonic() - start_time
    with suppress(OSError, ValueError):
        rows = map(str.split, (job.state.directory / "imports").read_text().splitlines())
        import_seconds = measure_union((float(start), float(end)) for start, end in rows)
        if import_seconds > max(_MIN_IMPORT_SECONDS, total_seconds / 2):
            message = (
                f"imports took {import_seconds:.1f} s of the command's {total_seconds:.1f} s; "
                "`preload = true` in [tool.rayjob] does them once for each node"
            )
            job.emit_event(Notice(message))


def measure_union(intervals: Iterable[tuple[float, float]]) -> float:
    """Return the length that at least one of `intervals` covers."""
    length = 0.0
    previous_end = float("-inf")
    for start, end in sorted(intervals):
        if end > previous_end:
            length += end - max(start, previous_end)
            previous_end = end
    return length


def suggest_fix(spec: Spec, output: str) -> str:
    """Return a fix for an error in the end of the command's `output`, or ""."""
    for groups in reversed(_MISSING_NAME.findall(output)):
        fix = suggest_package_flag(spec, "".join(groups))
        if fix:
            return fix
    if re.search(r"\.venv/bin/[\w.]+: (No such file|not found)", output):
        return "a job has no .venv: its environment is already active, and is at $VIRTUAL_ENV"
    if _GIT_ERROR.search(output):
        return "a job has no git repository; its commit is in the variable RAYJOB_COMMIT"
    return ""


def suggest_package_flag(spec: Spec, name: str) -> str:
    """Return a fix if the program or module `name` is named like an omitted package, or ""."""
    package = name.lower().replace("_", "-")
    flag = spec.omitted_packages.get(package)
    return f"submit with `{flag}`, which installs {package}" if flag else ""
