"""The parts of an environment from which each job sets up its editable packages."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from ...protocol.editable import SETUP_DIRECTORY
from ..context import JobContext

GENERATED_DIRECTORY = "generated"
"""In an environment, the files that the node's editable builds added to the job's files."""


def read_setup_lines(job: JobContext, venv: Path) -> list[str]:
    """Return the lines in `SETUP_DIRECTORY`, with absolute paths, in `site`'s order."""
    lines = []
    paths = venv.glob(f"lib/*/site-packages/*.dist-info/{SETUP_DIRECTORY}/*")
    for path in sorted(paths, key=lambda path: path.name):
        for line in os.fsdecode(path.read_bytes()).splitlines():
            prefix, separator, job_path = line.partition("./")
            if separator and prefix in ("", "#"):
                line = f"{prefix}{job.job_directory / job_path}"
            lines.append(line)
    return lines


def list_import_directories(job: JobContext, import_paths: Sequence[str], venv: Path) -> list[str]:
    """Return a PYTHONPATH with the editable packages, for a build that runs before the site hook.

    `import_paths` is the field of `Environment`.
    """
    directories = [str(job.job_directory / path) for path in import_paths]
    for line in read_setup_lines(job, venv):
        if line.startswith("/"):
            directories.append(line)
        elif line.startswith("#"):
            directories.append(os.path.dirname(line[1:].removesuffix("/__init__.py")))
    return directories
