"""The job record: what is stored about one run, on the head and in the `store`.

It outlives Ray's session, so it is stored user data. Format 0, of rayjob 0.2.0, has only `files`,
which are the collected `outputs`, and `run_id`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Literal, Optional

from . import channel, codec
from .codec import Key
from .events import ResourceUsage
from .inputs import InputSpec
from .results import NONCE_PREFIX_LENGTH, Location, ResultFile
from .spec import OutputPattern

RECORD_FORMAT = 1
RECORD_NAME = "listing"
INDEX_PATH = "rayjob/recorded-runs"
"""The head's `RunIndex`, relative to Ray's logs."""
MAX_PACKED_FILE_BYTES = 2**18
STORE_PREFIX = "outputs/"
LOG_PART_BYTES = 2**22
"""The size of each part of a log in a store, except the last."""


@dataclass(frozen=True)
class Attempt:
    """One execution of the job's command. Times are Unix times."""

    node: Annotated[str, Key("node")] = ""
    """The name of the driver's node."""
    started: Annotated[float, Key("started")] = 0
    ended: Annotated[Optional[float], Key("ended")] = None
    exit_status: Annotated[Optional[int], Key("status")] = None
    """Negative for a signal. None while the command runs, and if the launcher was killed."""
    is_stopped: Annotated[bool, Key("stopped")] = False
    usage: Annotated[Optional[ResourceUsage], Key("usage")] = None


@dataclass(frozen=True)
class RunRecord:
    format: Annotated[int, Key("format")] = 0
    run_id: Annotated[str, Key("run")] = ""
    job_id: Annotated[str, Key("id")] = ""
    command: Annotated[str, Key("command")] = ""
    """As Ray's record shows it, without credentials."""
    metadata: Annotated[Mapping[str, str], Key("metadata")] = field(default_factory=dict)
    attempts: Annotated[tuple[Attempt, ...], Key("attempts")] = ()
    files: Annotated[tuple[ResultFile, ...], Key("files")] = ()
    """The results of every node. An output of the head is listed again if it is in a store."""
    directories: Annotated[tuple[ResultFile, ...], Key("directories")] = ()
    unlisted_nodes: Annotated[tuple[str, ...], Key("unlisted_nodes")] = ()
    """The addresses of nodes that may have results which `files` lacks."""
    state: Annotated[Literal["open", "sealed", "in-use"], Key("state")] = "open"
    """`sealed` once the results cannot change; `in-use` if a process has outlived the job."""
    inputs: Annotated[tuple[InputSpec, ...], Key("inputs")] = ()
    """The run's inputs, each with its run ID and digest."""
    outputs: Annotated[tuple[OutputPattern, ...], Key("outputs")] = ()
    deleted_paths: Annotated[tuple[str, ...], Key("deleted")] = ()
    has_restored_files: Annotated[bool, Key("restored")] = False
    """This and `deleted_paths` combine the `ResultListing`s that the collector has got."""
    log_size: Annotated[Optional[int], Key("log_size")] = None
    """For a run of a manifest, the size of its log once all of that is in the store."""

    @property
    def last_attempt(self) -> Attempt:
        return self.attempts[-1] if self.attempts else Attempt()


@dataclass(frozen=True)
class RunIndex:
    """The job records on the head, without their results."""

    runs: Annotated[tuple[RunRecord, ...], Key("runs")] = ()


def load_record(data: bytes, location: Location) -> RunRecord:
    """Decode a record that was read from `location`. Raise ValueError if it is damaged."""
    record = codec.loads(RunRecord, data)
    if record.format:
        return record
    return replace(record, files=tuple(replace(file, location=location) for file in record.files))


def get_record_link(run_id: str) -> str:
    """Return the link, relative to the head's logs, to the directory of the record and content."""
    return f"{channel.get_channel_directory(run_id)}/record"


def get_store_key(job_id: str, name: str) -> str:
    """Return the key in a store for `name`, the name of an output, a record or a log's part."""
    return f"{STORE_PREFIX}{job_id}/{name}"


def get_log_part_name(run_id: str, index: int) -> str:
    return f"log.{run_id[:NONCE_PREFIX_LENGTH]}.{index}"


def get_record_names(run_id: str) -> list[str]:
    """Return the names of two records in a store: this run's, then the job ID's latest run's."""
    if not run_id:
        return [RECORD_NAME]
    return [f"{RECORD_NAME}.{run_id[:NONCE_PREFIX_LENGTH]}", RECORD_NAME]
