"""The events that nodes report to the client, each stored as one line of JSON."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Optional, TypeVar, Union

from . import codec
from .codec import Key

_EventT = TypeVar("_EventT")

SETUP_FAILED_STATUS = 125
TIMEOUT_STATUS = 124
CANCELLED_MESSAGE = "Cancelled by rayjob before it started."
"""The message in Ray's record of a job that was cancelled while PENDING."""


@dataclass(frozen=True)
class Failure:
    """An error message, and what the user can do about it."""

    message: Annotated[str, Key("message")]
    fix: Annotated[str, Key("fix")] = ""
    is_transient: Annotated[bool, Key("transient")] = False
    """Whether another attempt could succeed, as after a network error."""

    def __str__(self) -> str:
        return f"{self.message}\nfix: {self.fix}" if self.fix else self.message


@dataclass(frozen=True)
class LauncherStarted:
    """The launcher is running, and is setting up the driver's node."""

    node: Annotated[str, Key("node")]
    is_exit_status_ignored: Annotated[bool, Key("status_ignored")] = False
    """Whether Ray will report SUCCEEDED however the launcher ends, even if it is killed."""


@dataclass(frozen=True)
class CommandStarted:
    """The setup is complete, and the command is starting."""

    network_id: Annotated[str, Key("network")] = ""
    """The node's `tunnel.get_network_id`, if the job has a tunnel."""


@dataclass(frozen=True)
class Notice:
    """A message to show to the user."""

    text: Annotated[str, Key("text")]


@dataclass(frozen=True)
class SetupFailed:
    """A node could not be set up."""

    failure: Annotated[Failure, Key("failure")]
    for_driver: Annotated[bool, Key("for_driver")] = False
    """Whether the job fails. Otherwise, only tasks that are scheduled on that node do."""


@dataclass(frozen=True)
class StopRequested:
    """Ray is stopping the job, and may kill the launcher before it emits `JobFinished`."""


@dataclass(frozen=True)
class OutputsCollected:
    """The job's results have been copied off their nodes. `failure` concerns only `outputs`."""

    failure: Annotated[Optional[Failure], Key("failure")] = None
    files: Annotated[tuple[str, ...], Key("files")] = ()
    """The first of the `file_count` files that the job wrote on any node."""
    file_count: Annotated[int, Key("file_count")] = 0
    uncollected_files: Annotated[tuple[str, ...], Key("uncollected")] = ()
    """The first of the `uncollected_count` files that are only on a worker."""
    uncollected_count: Annotated[int, Key("uncollected_count")] = 0


@dataclass(frozen=True)
class CheckpointsWritten:
    """Ray Train or Tune has written a checkpoint outside the job's private directory."""

    location: Annotated[str, Key("location")]
    """The path or URL of the experiment's directory."""
    node_address: Annotated[Optional[str], Key("node_address")] = None
    """The node that has `location`, unless that is in a bucket or behind one of `links`."""


@dataclass(frozen=True)
class ResourceUsage:
    """What the command's processes on the driver's node have used."""

    memory_bytes: Annotated[int, Key("memory")] = 0
    """The current use, which is 0 once the command has ended."""
    peak_memory_bytes: Annotated[int, Key("peak_memory")] = 0
    cpu_seconds: Annotated[float, Key("cpu_seconds")] = 0


@dataclass(frozen=True)
class JobFinished:
    """The launcher's last event, with the command's result."""

    exit_status: Annotated[int, Key("status")]
    """Negative for a signal."""
    log_size: Annotated[int, Key("log_size")] = 0
    log_crc: Annotated[int, Key("log_crc")] = 0
    """With `log_size`, lets the client verify that it has the complete log."""
    timed_out: Annotated[bool, Key("timed_out")] = False
    exception: Annotated[str, Key("exception")] = ""
    """The exception line of the last traceback, if the output ends with one."""
    fix: Annotated[str, Key("fix")] = ""
    """What to do about an error in the output that rayjob recognizes."""
    task_setup_failed: Annotated[bool, Key("task_set_up_failed")] = False
    """Whether the output ends with the error of a task whose node could not be set up."""
    project_directory: Annotated[Optional[str], Key("folder")] = None
    files: Annotated[tuple[str, ...], Key("files")] = ()
    """The first of the `file_count` files that the job wrote on the driver's node."""
    file_count: Annotated[int, Key("file_count")] = 0
    usage: Annotated[Optional[ResourceUsage], Key("usage")] = None
    out_of_memory: Annotated[Optional[bool], Key("out_of_memory")] = None
    """True if the node's kernel killed a process for lack of memory just before the command ended,
    and False if it killed none while the command ran."""


@dataclass(frozen=True)
class NodeReport:
    """The result of `rayjob doctor` for one node."""

    node: Annotated[str, Key("node")]
    python_version: Annotated[str, Key("python")]
    ray_version: Annotated[Optional[str], Key("ray")]
    platform: Annotated[str, Key("platform")]
    uv: Annotated[Optional[str], Key("uv")]
    cache_directory: Annotated[str, Key("cache")]
    free_bytes: Annotated[int, Key("free_bytes")]
    work_directory: Annotated[str, Key("work")]
    work_bytes: Annotated[int, Key("work_bytes")]
    unsupported_variables: Annotated[tuple[str, ...], Key("unread_variables")] = ()
    host_errors: Annotated[Mapping[str, str], Key("hosts")] = field(default_factory=dict)
    """The connection error for each host, which is empty if the host is reachable."""
    engine: Annotated[Optional[str], Key("engine")] = None
    image_failure: Annotated[Optional[Failure], Key("image_failure")] = None


@dataclass(frozen=True)
class NodeFailed:
    """A system job failed on this node."""

    node: Annotated[str, Key("node")]
    failure: Annotated[Failure, Key("failure")]


@dataclass(frozen=True)
class SystemJobStarted:
    """A system job is about to run on these nodes."""

    node_ids: Annotated[tuple[str, ...], Key("node_ids")]


Event = Union[
    LauncherStarted,
    CommandStarted,
    Notice,
    SetupFailed,
    StopRequested,
    OutputsCollected,
    CheckpointsWritten,
    JobFinished,
    NodeReport,
    NodeFailed,
    SystemJobStarted,
]
_EVENT_TYPES: dict[str, type[Event]] = {
    "Began": LauncherStarted,
    "Started": CommandStarted,
    "Note": Notice,
    "SetupFailed": SetupFailed,
    "Stopping": StopRequested,
    "Kept": OutputsCollected,
    "CheckpointsWritten": CheckpointsWritten,
    "Ended": JobFinished,
    "NodeReport": NodeReport,
    "NodeFailed": NodeFailed,
    "Serving": SystemJobStarted,
}
"""The event classes by stored kind, which must not change when a class is renamed."""
_STORED_KINDS = {event_type: kind for kind, event_type in _EVENT_TYPES.items()}


def find_last_event(events: Sequence[Event], event_type: type[_EventT]) -> Optional[_EventT]:
    return next((event for event in reversed(events) if isinstance(event, event_type)), None)


def encode_event(event: Event) -> bytes:
    data = {"kind": _STORED_KINDS[type(event)], **codec.to_plain(event)}
    return json.dumps(data).encode() + b"\n"


def decode_event(line: bytes) -> Optional[Event]:
    """Return the event, or None if its kind is unknown or a full disk truncated `line`."""
    try:
        data = json.loads(line)
        event: Event = codec.from_plain(_EVENT_TYPES[data["kind"]], data)
    except (ValueError, KeyError, TypeError):
        return None
    return event
