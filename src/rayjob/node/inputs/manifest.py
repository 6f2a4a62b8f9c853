"""The list of the files that a job gets from other runs.

The driver's node creates it once, so that every node gets the same files, whenever it joins.
"""

from dataclasses import dataclass
from typing import Annotated

from ...protocol.codec import Key
from ...protocol.inputs import InputSpec, RunReference
from ...protocol.results import ResultFile
from ...protocol.spec import Spec


@dataclass(frozen=True)
class StartFile:
    """A result of the run `source`. `file.path` is its path in this job's project."""

    file: Annotated[ResultFile, Key("file")]
    source: Annotated[RunReference, Key("source")]
    node_id: Annotated[str, Key("node")] = ""
    absolute_path: Annotated[str, Key("content")] = ""
    """The content's path on `node_id`. Empty if it is in the source's store."""
    is_input: Annotated[bool, Key("input")] = False


@dataclass(frozen=True)
class StartManifest:
    files: Annotated[tuple[StartFile, ...], Key("files")] = ()
    """Each replaces any earlier one that conflicts with it."""
    directories: Annotated[tuple[StartFile, ...], Key("directories")] = ()
    inputs: Annotated[tuple[InputSpec, ...], Key("inputs")] = ()
    """The job's inputs, with their digests."""


@dataclass(frozen=True)
class ManifestLocation:
    """Stored in Ray's key-value store, for which a manifest can be too large."""

    node_id: Annotated[str, Key("node")]
    absolute_path: Annotated[str, Key("path")]


def has_start_files(spec: Spec) -> bool:
    return bool(spec.inputs or spec.resumed_runs or (spec.earlier_attempts and spec.outputs))


def get_location_key(run_id: str) -> str:
    return f"rayjob/start-files/{run_id}"
