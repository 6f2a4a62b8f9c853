"""Copying the command's output to Ray's log and to the tail buffer, and finding its exception.

Ray passes the log file itself to an entrypoint, so a write to /dev/stderr would truncate it. The
command therefore writes to a pipe.
"""

from __future__ import annotations

import os
import re
import select
import threading
import time
import zlib
from collections import deque
from contextlib import suppress
from pathlib import Path

from ...protocol import channel
from ...protocol.channel import TailBufferLine, TextEncoder
from ..context import JobContext

_CHUNK_BYTES = 2**15
"""With this much pending output, a line is added to the tail buffer at once."""
_TAIL_BYTES = 2**15
_PIPE_READ_BYTES = 2**20
_FLUSH_INTERVAL_SECONDS = 0.03
_IDLE_POLL_SECONDS = 0.25
_MAX_TAIL_BUFFER_BYTES = 32 * 2**20
_RETAINED_CHUNK_COUNT = 64
"""A new tail buffer file starts with this many of the most recent chunks."""

_MAX_EXCEPTION_LENGTH = 300
_TRACEBACK_HEADER = "Traceback (most recent call last):"
_TRACEBACK = rb"(?:Traceback .*\n)?(?: .*\n)*.*\n?"
_CHAINED_TRACEBACKS = rb"(?:\n(?:During handling|The above exception) .*\n\n%s)*" % _TRACEBACK
_SECONDARY_TRACEBACK = (
    rb"(?m)^Exception (?:in thread|ignored) .*\n" + _TRACEBACK + _CHAINED_TRACEBACKS
)
_COLOR_CODE = r"\x1b\[[\d;]*m"
_EXCEPTION_LINE = r"([a-z_]\w*\.)*[A-Z]\w*(\(.*\))?(: |:?$)"
_CONVENTIONAL_EXCEPTION_NAME = r"[\w.]*(Error|Exception)\b"


class LogWriter:
    """Redirects the standard output and error of this process and its children, and copies them."""

    def __init__(self, job: JobContext, log_path: Path) -> None:
        self.size = 0
        """The size of the log, including what Ray wrote before the redirection."""
        self.crc = 0
        self.tail = b""
        """The end of the log."""
        self._pending = b""
        """Output that is not in the tail buffer yet."""
        self._events_path = job.events_path
        self._events_size = 0
        tail_buffer_path = job.log_directory / channel.get_tail_buffer_file(job.run_id)
        self._tail_buffer = _TailBufferWriter(tail_buffer_path)
        self._text_encoder = TextEncoder() if job.spec.text_log else None
        self._log_fd = os.dup(1)
        self.output_reader, output_writer = os.pipe()
        self._stop_reader, self._stop_writer = os.pipe()

        with log_path.open("rb") as existing_log:
            while data := existing_log.read(_CHUNK_BYTES):
                self._record_output(data)
        os.dup2(output_writer, 1)
        os.dup2(output_writer, 2)
        os.close(output_writer)
        self._start_thread()

    def wait_until_copied(self) -> None:
        """Wait until the log has all output that has been written so far."""
        self._stop_thread()
        self._start_thread()

    def drain(self) -> None:
        """Copy what is in the pipe and stop, without waiting for its writers to close it."""
        self._stop_thread()
        if self._text_encoder:
            self._write_log(self._text_encoder.encode_output(b"", final=True))

    def flush(self) -> None:
        """Add pending output to the tail buffer, with the current size of the events file.

        Any process may append events, so the size has to be polled.
        """
        previous_size = self._events_size
        with suppress(OSError):
            self._events_size = self._events_path.stat().st_size
            if self._text_encoder and self._events_size > previous_size:
                new_events = self._events_path.read_bytes()[previous_size : self._events_size]
                self._write_log(self._text_encoder.encode_events(new_events))
        if self._pending or self._events_size != previous_size:
            self._tail_buffer.append(self._pending, self.size, self._events_size)
            self._pending = b""

    def _start_thread(self) -> None:
        self._thread = threading.Thread(target=self._copy_until_stopped, daemon=True)
        self._thread.start()

    def _stop_thread(self) -> None:
        os.write(self._stop_writer, b"x")
        self._thread.join()
        os.read(self._stop_reader, 1)

    def _copy_until_stopped(self) -> None:
        last_flush_time = 0.0
        while True:
            timeout = _FLUSH_INTERVAL_SECONDS if self._pending else _IDLE_POLL_SECONDS
            readable = select.select([self.output_reader, self._stop_reader], [], [], timeout)[0]
            if self._stop_reader in readable:
                if select.select([self.output_reader], [], [], 0)[0]:
                    self._copy_available_output()
                return
            if readable:
                self._copy_available_output()
            if time.monotonic() - last_flush_time >= _FLUSH_INTERVAL_SECONDS:
                self.flush()
                last_flush_time = time.monotonic()

    def _copy_available_output(self) -> None:
        data = os.read(self.output_reader, _PIPE_READ_BYTES)
        self._write_log(self._text_encoder.encode_output(data) if self._text_encoder else data)
        self._record_output(data)

    def _write_log(self, data: bytes) -> None:
        # On a full disk the command continues, and the client finds the log shorter than `size`.
        with suppress(OSError):
            while data:
                byte_count = os.write(self._log_fd, data)
                data = data[byte_count:]

    def _record_output(self, data: bytes) -> None:
        self.size += len(data)
        self.crc = zlib.crc32(data, self.crc)
        self.tail = (self.tail + data)[-_TAIL_BYTES:]
        self._pending += data
        if len(self._pending) >= _CHUNK_BYTES:
            self.flush()


class _TailBufferWriter:
    """Writes the tail buffer, and starts a new file when it is too large or after an error."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file_size = 0
        self._recent_chunks: deque[bytes] = deque(maxlen=_RETAINED_CHUNK_COUNT)

    def append(self, data: bytes, log_size: int, events_size: int) -> None:
        """Append `data`, which is the part of the log that ends at `log_size`."""
        chunk = TailBufferLine(log_size - len(data), events_size, data).encode() if data else b""
        # Clients poll the last line, so one without data keeps that cheap while the job is quiet.
        chunk += TailBufferLine(log_size, events_size).encode()
        self._recent_chunks.append(chunk)
        try:
            if self._file_size == 0 or self._file_size > _MAX_TAIL_BUFFER_BYTES:
                self._path.unlink(missing_ok=True)
                self._file_size = 0
                chunk = b"".join(self._recent_chunks)
            with self._path.open("ab") as file:
                self._file_size += file.write(chunk)
        except OSError:
            # Without a tail buffer, as on a full disk, clients read the log itself.
            self._file_size = 0
            with suppress(OSError):
                self._path.unlink()


def strip_secondary_tracebacks(output: bytes) -> bytes:
    """Remove the tracebacks of threads and exit handlers, unless `output` has no other.

    Such an exception does not end the process, so it is less likely to explain the failure.
    """
    stripped = re.sub(_SECONDARY_TRACEBACK, b"", output)
    return stripped if _TRACEBACK_HEADER.encode() in stripped else output


def find_exception_line(output: bytes) -> str:
    """Return the line that names the exception of the last traceback, or "" if there is none."""
    text = re.sub(_COLOR_CODE, "", output.decode(errors="replace"))
    # This exception quotes a traceback of Ray's agent, which does not help the job's author.
    runtime_env_error = re.search(r"(?m)^ray\.exceptions\.RuntimeEnvSetupError.*", text)
    line = runtime_env_error[0] if runtime_env_error else _search_last_traceback(text)
    return line.strip()[:_MAX_EXCEPTION_LENGTH]


def ends_with_setup_failure(output: bytes) -> bool:
    """Return whether the last traceback is that of a task whose node could not be set up."""
    last_traceback = output.rpartition(b"Traceback (most recent")[2]
    return channel.SETUP_FAILURE_PREFIX.encode() in last_traceback


def _search_last_traceback(text: str) -> str:
    _, header, traceback = text.rpartition(_TRACEBACK_HEADER)
    if not header:
        return ""
    candidates = [line for line in traceback.splitlines() if re.match(_EXCEPTION_LINE, line)]
    errors = [line for line in candidates if re.match(_CONVENTIONAL_EXCEPTION_NAME, line)]
    if errors:
        return errors[-1]  # A `RayTaskError` is followed by the exception that caused it.
    return candidates[0] if candidates else ""
