"""The messages that connect a client's standard input, and its terminal, to a job's command."""

import struct
from dataclasses import dataclass
from typing import Optional

from . import channel

INPUT_READER = "input"
"""The `reader` in the name of each `InputMessage`."""
HEARTBEAT_SECONDS = 10
"""An idle client sends an empty message at this interval."""

_INPUT_HEADER = struct.Struct(">QHH?")
_OUTPUT_HEADER = struct.Struct(">QQI?")


@dataclass(frozen=True)
class InputMessage:
    """A numbered message from the client."""

    data: bytes = b""
    output_offset: int = 0
    """Acknowledges the output up to this offset, which the node can then discard."""
    rows: int = 0
    columns: int = 0
    eof: bool = False
    """Whether the client's standard input has ended."""

    def encode(self) -> bytes:
        return _INPUT_HEADER.pack(self.output_offset, self.rows, self.columns, self.eof) + self.data

    @classmethod
    def decode(cls, encoded: bytes) -> "InputMessage":
        output_offset, rows, columns, eof = _INPUT_HEADER.unpack_from(encoded)
        return cls(encoded[_INPUT_HEADER.size :], output_offset, rows, columns, eof)


@dataclass(frozen=True)
class OutputMessage:
    """The node's reply, with the terminal's output that the client has not acknowledged.

    That output is not written to the job's log, because it includes the echo of the input.
    """

    offset: int
    """The position of `data` in the terminal's output."""
    input_count: int
    """The number of input messages that the node has received."""
    data: bytes = b""
    finished: bool = False
    """Whether the output ends with `data`."""

    def encode(self) -> bytes:
        header = _OUTPUT_HEADER.pack(self.offset, self.input_count, len(self.data), self.finished)
        return header + self.data

    @classmethod
    def decode(cls, encoded: bytes) -> Optional["OutputMessage"]:
        """Return the message, or None if `encoded` is truncated."""
        if len(encoded) < _OUTPUT_HEADER.size:
            return None
        offset, input_count, size, finished = _OUTPUT_HEADER.unpack_from(encoded)
        data = encoded[_OUTPUT_HEADER.size :]
        return cls(offset, input_count, data, finished) if len(data) == size else None


def get_output_file(run_id: str) -> str:
    """Return the name of the channel file that contains the latest `OutputMessage`."""
    return f"{channel.get_channel_directory(run_id)}/screen"
