"""The download state of an output directory: which run wrote each file, and with which content."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from rayjob.errors import RayjobError
from rayjob.protocol.filesystem import DEFAULT_MODE, write_atomically
from rayjob.protocol.naming import METADATA_DIRECTORY

STATE_NAME = "pulled.json"
PENDING_STATE_NAME = "pending.json"
"""Lists the files that a pull is about to write. It remains only if that pull is killed."""


@dataclass(frozen=True)
class PulledFile:
    """What the download state records about a file that an earlier pull wrote."""

    content: str
    """Its `DownloadItem.content_id`."""
    stat_signature: tuple[int, int, int]
    run_label: str | None
    """`ID@TOKEN` of the run that wrote it. rayjob 0.2.0 did not record this."""


def read_state(output_directory: Path, name: str = STATE_NAME) -> dict[str, PulledFile]:
    """Return the files that earlier pulls wrote, by their paths in `output_directory`."""
    path = output_directory / METADATA_DIRECTORY / name
    try:
        rows = json.loads(path.read_bytes())
        return {file_name: _parse_state_row(row) for file_name, row in rows.items()}
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError, AttributeError) as error:
        reason = error.strerror if isinstance(error, OSError) else "it is not in rayjob's format"
        raise RayjobError(
            f"cannot read {path}, the record of earlier pulls: {reason}",
            "delete that file and pull again; files that exist are then not overwritten",
        ) from None


def has_other_run(output_directory: Path, run_label: str) -> bool:
    """Return whether `output_directory` still has a file of a run other than `run_label`."""
    files = read_state(output_directory, PENDING_STATE_NAME) | read_state(output_directory)
    return any(
        file.run_label not in (run_label, None) and os.path.lexists(output_directory / name)
        for name, file in files.items()
    )


def write_state(
    output_directory: Path, files: Mapping[str, PulledFile], name: str = STATE_NAME
) -> None:
    rows = {
        path: [file.content, *file.stat_signature, file.run_label] for path, file in files.items()
    }
    state_path = output_directory / METADATA_DIRECTORY / name
    write_atomically(state_path, json.dumps(rows).encode(), DEFAULT_MODE)


def _parse_state_row(row: object) -> PulledFile:
    match row:
        case [str(content), int(size), int(mtime), int(ctime)]:
            return PulledFile(content, (size, mtime, ctime), None)
        case [str(content), int(size), int(mtime), int(ctime), str() | None as run_label]:
            return PulledFile(content, (size, mtime, ctime), run_label)
    raise ValueError(row)
