"""Forwards standard input to a job's command, and connects it to the terminal if there is one."""

import os
import re
import select
import sys
import termios
import threading
import time
import tty
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from rayjob.cluster.dashboard import Dashboard
from rayjob.errors import ClusterError
from rayjob.job.output import write_all
from rayjob.protocol import channel, terminal
from rayjob.protocol.events import CommandStarted, Event
from rayjob.protocol.spec import StdinSpec
from rayjob.protocol.terminal import HEARTBEAT_SECONDS, InputMessage, OutputMessage

_STDIN = 0
_STDOUT = 1
_INPUT_CHUNK_SIZE = 2**20
_MAX_MESSAGES_IN_FLIGHT = 8
_MAX_UNACKNOWLEDGED_BYTES = 2**13
_COMMON_TERM = re.compile(r"(xterm|screen)(-256color)?|linux|vt100|vt220|ansi|dumb")
"""The terminals that every terminfo database describes. Nodes and images rarely have others."""
_RESET_SEQUENCE = b"\x1b[?1049l\x1b[?25h\x1b[0m\x1b[?2004l\x1b[?1000l"
"""Resets the terminal modes that an interrupted full-screen program leaves enabled."""


def create_input_spec() -> StdinSpec:
    """Describe this process's terminal, or a plain pipe if it has none."""
    if not (os.isatty(_STDIN) and os.isatty(_STDOUT)):
        return StdinSpec()
    rows, columns = _get_terminal_size()
    term = os.environ.get("TERM", "xterm")
    return StdinSpec(rows, columns, term if _COMMON_TERM.fullmatch(term) else "xterm-256color")


class InteractiveSession:
    """Exchanges input and terminal output with a job's command, in two threads.

    Pass `handle_event` to the job's follower. The terminal is restored when the `with` block exits.
    """

    def __init__(self, cluster: Dashboard, job_id: str, stdin_spec: StdinSpec) -> None:
        self._cluster = cluster
        self._job_id = job_id
        self._run_id = ""
        self._node_id = ""
        self._has_terminal = stdin_spec.is_terminal
        self._terminal_size = (stdin_spec.rows, stdin_spec.columns)
        self._original_terminal_mode: list[Any] | None = None
        self._heartbeat_interval = min(HEARTBEAT_SECONDS, stdin_spec.client_timeout / 3)
        self._last_send_time = time.monotonic()
        # The number of input messages that were sent, and that the node has read.
        self._sent_count = 0
        self._delivered_count = 0
        # The number of output bytes that were written, and that were acknowledged to the node.
        self._output_offset = 0
        self._acknowledged_offset = 0
        self._send_lock = threading.Lock()
        self._wakeup = threading.Event()
        self._closed = threading.Event()
        self._threads: list[threading.Thread] = []

    def __enter__(self) -> "InteractiveSession":
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        self._closed.set()
        self._wakeup.set()
        if self._original_terminal_mode:
            with suppress(OSError, termios.error):
                termios.tcsetattr(_STDIN, termios.TCSANOW, self._original_terminal_mode)
                if error_type:
                    os.write(_STDOUT, _RESET_SEQUENCE)
        for thread in self._threads:
            thread.join(timeout=1)
        if not error_type:
            numbers = range(self._delivered_count, self._sent_count)
            expire_messages(self._cluster, map(self._get_message_name, numbers))

    def handle_event(self, event: Event) -> None:
        """Start forwarding when the command has started."""
        if not isinstance(event, CommandStarted):
            return
        job = self._cluster.get_job(self._job_id)
        self._run_id = job.run_id or ""
        self._node_id = job.node or ""
        if self._has_terminal:
            self._original_terminal_mode = termios.tcgetattr(_STDIN)
            tty.setraw(_STDIN, termios.TCSANOW)
        self._start_thread(self._forward_input)
        self._start_thread(self._forward_output)

    def _start_thread(self, target: Callable[[], None]) -> None:
        def run_target() -> None:
            # An outage that outlasts the retries also ends the follower, which reports it.
            with suppress(ClusterError, OSError):
                target()

        thread = threading.Thread(target=run_target, daemon=True)
        self._threads.append(thread)
        thread.start()

    def _forward_input(self) -> None:
        while not self._closed.is_set():
            if self._sent_count - self._delivered_count > _MAX_MESSAGES_IN_FLIGHT:
                self._closed.wait(0.01)
            elif _is_stdin_readable(timeout=0.05):
                data = _read_available_input()
                self._send_message(data, eof=not data)
                self._wakeup.set()
                if not data:
                    return

    def _forward_output(self) -> None:
        """Poll for terminal output, more slowly while there is neither input nor output."""
        last_activity_time = time.monotonic()
        output_file = terminal.get_output_file(self._run_id)
        while not self._closed.is_set():
            message = read_output_message(self._cluster, self._node_id, output_file)
            if message:
                self._delivered_count = message.input_count
                data = message.data[self._output_offset - message.offset :]
                if data:
                    write_all(sys.stdout.buffer, data)
                    self._output_offset += len(data)
                    last_activity_time = time.monotonic()
            if self._is_update_due(is_output_finished=bool(message and message.finished)):
                self._send_message()

            idle_seconds = time.monotonic() - last_activity_time
            if self._wakeup.wait(min(0.002 + idle_seconds / 20, 0.25)):
                self._wakeup.clear()
                last_activity_time = time.monotonic()

    def _is_update_due(self, is_output_finished: bool) -> bool:
        """Return whether the node needs an acknowledgement, a new terminal size or a heartbeat."""
        max_unacknowledged_bytes = 0 if is_output_finished else _MAX_UNACKNOWLEDGED_BYTES
        if self._output_offset - self._acknowledged_offset > max_unacknowledged_bytes:
            return True
        if self._has_terminal and _get_terminal_size() != self._terminal_size:
            return True
        return time.monotonic() - self._last_send_time > self._heartbeat_interval

    def _send_message(self, data: bytes = b"", eof: bool = False) -> None:
        """Send `data`, with the terminal's size and an acknowledgement of the output so far."""
        with self._send_lock:
            self._terminal_size = _get_terminal_size() if self._has_terminal else (0, 0)
            self._acknowledged_offset = self._output_offset
            self._last_send_time = time.monotonic()
            rows, columns = self._terminal_size
            message = InputMessage(data, self._acknowledged_offset, rows, columns, eof)
            self._cluster.send_message(self._get_message_name(self._sent_count), message.encode())
            self._sent_count += 1

    def _get_message_name(self, number: int) -> str:
        return channel.get_message_name(self._run_id, terminal.INPUT_READER, number)


def read_output_message(cluster: Dashboard, node_id: str, name: str) -> OutputMessage | None:
    """Return the message in the channel file `name`, or None if the request fails."""
    try:
        return OutputMessage.decode(b"".join(cluster.read_log_file(node_id, name)))
    except ClusterError:
        return None


def expire_messages(cluster: Dashboard, names: Iterable[str]) -> None:
    """Make Ray delete unread messages, which it does only for objects that were retained."""
    with suppress(ClusterError):
        for name in names:
            cluster.retain_object(name)


def _read_available_input() -> bytes:
    """Read standard input until it would block or a chunk is full. Return b"" at its end."""
    data = os.read(_STDIN, _INPUT_CHUNK_SIZE)
    while data and len(data) < _INPUT_CHUNK_SIZE and _is_stdin_readable(timeout=0):
        chunk = os.read(_STDIN, _INPUT_CHUNK_SIZE)
        if not chunk:
            break
        data += chunk
    return data


def _is_stdin_readable(timeout: float) -> bool:
    readable, _, _ = select.select([_STDIN], [], [], timeout)
    return bool(readable)


def _get_terminal_size() -> tuple[int, int]:
    """Return the number of rows and columns."""
    size = os.get_terminal_size(_STDOUT)
    return size.lines or 24, size.columns or 80
