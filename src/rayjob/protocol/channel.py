"""The channel between the client and a node, which needs only the dashboard's port.

A node sends data as files in Ray's log directory, which the dashboard serves in full or by their
last lines. The client sends data as small numbered uploads, which the node removes from Ray's
key-value store. The file names here are relative to the log directory.
"""

import binascii
import codecs
import re
from dataclasses import dataclass

LAUNCHER_PREFIX = "rayjob: "
"""Distinguishes the launcher's lines in a job's log from the installer's."""
SETUP_FAILURE_PREFIX = f"{LAUNCHER_PREFIX}set-up failed on"
"""Starts the error message of a driver or task whose node could not be set up."""

_ESCAPE_BASE = 0xF0000
"""In a text log, the 256 private-use characters from this code point represent single bytes."""
_EVENTS_DELIMITER = chr(_ESCAPE_BASE + 256)
_UNSAFE_CHARACTER = re.compile(f"[\r\udc80-\udcff{chr(_ESCAPE_BASE)}-{_EVENTS_DELIMITER}]")
_ESCAPED_BYTE = re.compile(f"[{chr(_ESCAPE_BASE)}-{chr(_ESCAPE_BASE + 255)}]")


def get_log_file(job_id: str) -> str:
    """Return the name that Ray gives to the job's log."""
    return f"job-driver-{job_id}.log"


def get_channel_directory(run_id: str) -> str:
    return f"rayjob/{run_id}"


def get_events_file(run_id: str) -> str:
    return f"{get_channel_directory(run_id)}/events"


def get_tail_buffer_file(run_id: str) -> str:
    return f"{get_channel_directory(run_id)}/feed"


def get_driver_marker(run_id: str, ray_job_id: str) -> str:
    """Return the empty file that attributes a driver to the run. Ray reports only the last one."""
    return f"{get_channel_directory(run_id)}/driver-{ray_job_id}"


def get_usage_file(run_id: str) -> str:
    """Return the file with the most recent `ResourceUsage` of a running command."""
    return f"{get_channel_directory(run_id)}/usage"


def get_message_prefix(run_id: str, reader: str) -> str:
    """Return the common prefix of the names of all messages to `reader`."""
    return f"rayjob_message_{run_id}_{reader}_"


def get_message_name(run_id: str, reader: str, sequence_number: int) -> str:
    """Return the name of the upload that contains a message to `reader`."""
    return f"{get_message_prefix(run_id, reader)}{sequence_number}.zip"


def get_start_marker(nonce: str) -> bytes:
    """Return the line in a job's log that separates the setup's output from the command's."""
    return f"{LAUNCHER_PREFIX}starting the command [{nonce}]\n".encode()


@dataclass(frozen=True)
class TailBufferLine:
    """A line of the tail buffer, which repeats the recent part of a job's log.

    Ray can serve the last lines of a file, but cannot serve a file from an offset.
    """

    offset: int
    """The position of `data` in the log."""
    events_size: int
    """The size of the events file when the line was written."""
    data: bytes = b""

    def encode(self) -> bytes:
        return b"%d %d %s" % (self.offset, self.events_size, binascii.b2a_base64(self.data))

    @classmethod
    def decode(cls, line: bytes) -> "TailBufferLine":
        offset, events_size, data = line.split(b" ")
        return cls(int(offset), int(events_size), binascii.a2b_base64(data))


class TextEncoder:
    r"""Encodes output and events as a text log, for a dashboard that serves no log files.

    `/api/jobs/ID/logs` fails on bytes that are not UTF-8 and turns `\r` into `\n`, so those are
    escaped. Other text is unchanged.
    """

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")

    def encode_output(self, data: bytes, final: bool = False) -> bytes:
        """Encode the next part of the output. An incomplete character is buffered until `final`."""
        text = self._decoder.decode(data, final)
        return _UNSAFE_CHARACTER.sub(_escape_character, text).encode()

    def encode_events(self, lines: bytes) -> bytes:
        delimiter = _EVENTS_DELIMITER.encode()
        return delimiter + lines + delimiter


def decode_text(text: str) -> tuple[bytes, bytes]:
    """Return the output and the events that a `TextEncoder` encoded as `text`."""
    parts = text.split(_EVENTS_DELIMITER)
    output = _ESCAPED_BYTE.sub(_unescape_byte, "".join(parts[::2]))
    events = "".join(parts[1::2])
    return output.encode("utf-8", "surrogateescape"), events.encode()


def _escape_character(match: "re.Match[str]") -> str:
    data = match[0].encode("utf-8", "surrogateescape")
    return "".join(chr(_ESCAPE_BASE + byte) for byte in data)


def _unescape_byte(match: "re.Match[str]") -> str:
    byte = ord(match[0]) - _ESCAPE_BASE
    return bytes([byte]).decode("utf-8", "surrogateescape")
