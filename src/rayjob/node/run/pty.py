"""Forwarding the client's standard input to the command, through a pipe or a pseudo-terminal."""

from __future__ import annotations

import fcntl
import os
import select
import signal
import struct
import subprocess
import termios
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Protocol

from ...protocol import channel, terminal
from ...protocol.events import SETUP_FAILED_STATUS, Failure, SetupFailed
from ...protocol.filesystem import write_atomically
from ...protocol.spec import StdinSpec
from ...protocol.terminal import InputMessage, OutputMessage
from ..context import JobContext
from ..ray_internals import KeyValueStore

_MAX_PENDING_OUTPUT_BYTES = 2**20
"""With this much output that the client has not acknowledged, the command's writes block."""
_MAX_PENDING_INPUT_BYTES = 2**22
"""With this much input that the command has not read, no more messages are received."""
_OUTPUT_BATCH_BYTES = _MAX_PENDING_OUTPUT_BYTES // 4
_CHUNK_BYTES = 2**16
_FAST_POLL_SECONDS = 0.005
_SLOW_POLL_SECONDS = 0.05
_HANG_UP_TIMEOUT_SECONDS = 5
"""The time from SIGHUP to SIGKILL."""
_OPEN_TERMINAL_SCRIPT = 'exec 0<>"$0" 1>&0 2>&0; exec "$@"'
"""A session leader that opens a terminal by name acquires it as its controlling terminal."""


class SpawnFunction(Protocol):
    def __call__(
        self, argv: Sequence[str], stdin: int, *, new_session: bool
    ) -> subprocess.Popen[bytes]: ...


def compute_poll_delay(idle_seconds: float) -> float:
    """Return the time until the next request to Ray's store, which grows with `idle_seconds`."""
    return min(max(_FAST_POLL_SECONDS, idle_seconds / 500), _SLOW_POLL_SECONDS)


class InputForwarder:
    """Writes each `InputMessage` to the command, and publishes an `OutputMessage` in reply.

    Only a terminal's output is included in the reply. With a pipe, it goes to the job's log.
    """

    def __init__(self, job: JobContext, stdin_spec: StdinSpec) -> None:
        self._job = job
        self._stdin_spec = stdin_spec
        self._output_path = job.prepare_channel_file(terminal.get_output_file(job.run_id))
        self._fd = -1
        """The terminal's master, or the pipe's write end. It is -1 when closed."""
        self._input_thread = threading.Thread(target=self._forward_input, daemon=True)
        self._output_thread = threading.Thread(target=self._forward_output, daemon=True)

        self._pending_input = b""
        self._input_ended = False
        self._command_finished = False
        self._client_timed_out = False

        self._lock = threading.Lock()
        """Guards the fields of the `OutputMessage`, which are the next three."""
        self._output_offset = 0
        self._input_count = 0
        self._pending_output = b""

    def start(self, argv: Sequence[str], spawn: SpawnFunction) -> subprocess.Popen[bytes]:
        """Start the command by calling `spawn`, and start forwarding."""
        if self._stdin_spec.is_terminal:
            self._process = self._spawn_with_terminal(argv, spawn)
        else:
            self._process = self._spawn_with_pipe(argv, spawn)
        self._publish_output()
        self._input_thread.start()
        if self._stdin_spec.is_terminal:
            self._output_thread.start()
        return self._process

    def finish(self, exit_status: int) -> int:
        """Wait until the client has all of the output, and return the job's exit status."""
        self._command_finished = True
        self._input_thread.join()
        if self._stdin_spec.is_terminal:
            self._output_thread.join()
        self._output_path.unlink(missing_ok=True)
        if not self._client_timed_out:
            return exit_status
        timeout = self._stdin_spec.client_timeout
        message = f"the client was silent for {timeout:g} s, so the command was ended"
        self._job.emit_event(SetupFailed(Failure(message, "check the connection"), for_driver=True))
        return SETUP_FAILED_STATUS

    def _spawn_with_terminal(
        self, argv: Sequence[str], spawn: SpawnFunction
    ) -> subprocess.Popen[bytes]:
        # The slave stays open in this process, so that reading the master never fails.
        self._fd, slave_fd = os.openpty()
        self._resize_terminal(self._stdin_spec.rows, self._stdin_spec.columns)
        os.set_blocking(self._fd, False)
        shell_argv = ["/bin/sh", "-c", _OPEN_TERMINAL_SCRIPT, os.ttyname(slave_fd), *argv]
        return spawn(shell_argv, slave_fd, new_session=True)

    def _spawn_with_pipe(
        self, argv: Sequence[str], spawn: SpawnFunction
    ) -> subprocess.Popen[bytes]:
        reader, self._fd = os.pipe()
        os.set_blocking(self._fd, False)
        process = spawn(argv, reader, new_session=False)
        os.close(reader)
        return process

    def _forward_input(self) -> None:
        """Handle the client's messages until it has acknowledged all output, or has timed out."""
        store = KeyValueStore(self._job.gcs_address)
        last_message_time = last_activity_time = time.monotonic()
        has_published_finish = False
        while not self._client_timed_out:
            self._write_pending_input()
            message = self._receive_message(store)
            if message:
                self._handle_message(message)
                last_message_time = time.monotonic()
                if message.data:
                    last_activity_time = last_message_time
                continue
            if self._is_output_complete():
                if not self._pending_output:
                    break
                if not has_published_finish:
                    has_published_finish = True
                    self._publish_output(finished=True)
            idle_seconds = time.monotonic() - last_message_time
            if not self._expects_messages():
                last_message_time = time.monotonic()
            elif idle_seconds > self._stdin_spec.client_timeout:
                self._hang_up()
            if self._pending_input or len(self._pending_output) > _OUTPUT_BATCH_BYTES:
                last_activity_time = time.monotonic()
            time.sleep(compute_poll_delay(time.monotonic() - last_activity_time))
        store.delete_messages(self._job.run_id, terminal.INPUT_READER)

    def _receive_message(self, store: KeyValueStore) -> InputMessage | None:
        if self._is_input_buffer_full():
            return None
        name = channel.get_message_name(self._job.run_id, terminal.INPUT_READER, self._input_count)
        data = store.pop_upload(name)
        return InputMessage.decode(data) if data else None

    def _handle_message(self, message: InputMessage) -> None:
        self._pending_input += message.data
        self._input_ended |= message.eof
        self._write_pending_input()
        if message.rows and self._stdin_spec.is_terminal:
            self._resize_terminal(message.rows, message.columns)
        with self._lock:
            acknowledged_bytes = message.output_offset - self._output_offset
            if acknowledged_bytes > 0:
                self._pending_output = self._pending_output[acknowledged_bytes:]
                self._output_offset = message.output_offset
            self._input_count += 1
        self._publish_output(finished=self._is_output_complete())

    def _write_pending_input(self) -> None:
        """Write as much input as the command accepts, and close a pipe after the last of it."""
        try:
            while self._pending_input and self._fd >= 0:
                byte_count = os.write(self._fd, self._pending_input[:_CHUNK_BYTES])
                self._pending_input = self._pending_input[byte_count:]
                select.select([], [self._fd], [], _FAST_POLL_SECONDS if self._pending_input else 0)
        except BlockingIOError:
            return
        except OSError:  # The command has closed its standard input.
            self._pending_input = b""
        if self._has_piped_input_ended() and self._fd >= 0:
            os.close(self._fd)
            self._fd = -1

    def _forward_output(self) -> None:
        """Publish the terminal's output until the command has finished and all of it is read."""
        while not self._client_timed_out:
            # Read before the terminal is, so that no output of the command is missed.
            command_finished = self._command_finished
            if len(self._pending_output) > _MAX_PENDING_OUTPUT_BYTES:
                time.sleep(0.01)
            elif select.select([self._fd], [], [], 0.02)[0]:
                data = self._read_output_batch()
                with self._lock:
                    self._pending_output += data
                self._publish_output()
                # A process that the command left running may never stop printing.
                if command_finished and len(data) < _OUTPUT_BATCH_BYTES:
                    return
            elif command_finished:
                return

    def _read_output_batch(self) -> bytes:
        data = b""
        with suppress(OSError):  # BlockingIOError: there is no more for now.
            while len(data) < _OUTPUT_BATCH_BYTES:
                data += os.read(self._fd, _CHUNK_BYTES)
        return data

    def _publish_output(self, *, finished: bool = False) -> None:
        with self._lock, suppress(OSError):
            message = OutputMessage(
                self._output_offset, self._input_count, self._pending_output, finished
            )
            write_atomically(self._output_path, message.encode())

    def _is_input_buffer_full(self) -> bool:
        return len(self._pending_input) >= _MAX_PENDING_INPUT_BYTES

    def _has_piped_input_ended(self) -> bool:
        return self._input_ended and not self._stdin_spec.is_terminal

    def _expects_messages(self) -> bool:
        needs_client = self._stdin_spec.has_tunnel or not self._has_piped_input_ended()
        return needs_client and not self._is_input_buffer_full()

    def _is_output_complete(self) -> bool:
        return self._command_finished and not self._output_thread.is_alive()

    def _resize_terminal(self, rows: int, columns: int) -> None:
        fcntl.ioctl(self._fd, termios.TIOCSWINSZ, struct.pack("HHHH", rows, columns, 0, 0))

    def _hang_up(self) -> None:
        """End the command with a signal. If its input were closed, it would seem complete."""
        self._client_timed_out = True
        with suppress(OSError):
            if not self._command_finished:
                os.kill(self._process.pid, signal.SIGHUP)
            deadline = time.monotonic() + _HANG_UP_TIMEOUT_SECONDS
            while not self._command_finished and time.monotonic() < deadline:
                time.sleep(_SLOW_POLL_SECONDS)
            if not self._command_finished:
                os.kill(self._process.pid, signal.SIGKILL)
