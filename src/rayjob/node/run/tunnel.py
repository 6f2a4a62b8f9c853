"""The node's end of the tunnel: a detached process that lasts as long as the command.

It removes the forwarded bytes from Ray's store and logs even if the launcher is killed.
"""

from __future__ import annotations

import os
import socket
import threading
import time
from contextlib import suppress

from ...protocol import channel, tunnel
from ...protocol.filesystem import write_atomically
from ...protocol.terminal import InputMessage, OutputMessage
from ..context import JobContext
from ..daemon import run_detached
from ..ray_internals import KeyValueStore
from .pty import compute_poll_delay

_CONNECT_TIMEOUT_SECONDS = 30
_DRAIN_TIMEOUT_SECONDS = 1.5
_EXIT_TIMEOUT_SECONDS = 2.5
_LATE_MESSAGE_SECONDS = 5
"""The client sends messages until it learns that the command has ended."""


class TunnelProcess:
    """The launcher's handle of the process."""

    def __init__(self, job: JobContext) -> None:
        self._socket, child_socket = socket.socketpair()
        with child_socket:
            run_detached(
                lambda: _TunnelServer(job, child_socket).run(),
                job.state.log_file,
                pass_fds=[child_socket.fileno()],
            )

    def close(self) -> None:
        """Wait until the process has delivered its last bytes, and has removed them."""
        with self._socket, suppress(OSError):
            self._socket.settimeout(_EXIT_TIMEOUT_SECONDS)
            self._socket.shutdown(socket.SHUT_WR)
            self._socket.recv(1)


class _TunnelServer:
    def __init__(self, job: JobContext, launcher_socket: socket.socket) -> None:
        self._job = job
        self._launcher_socket = launcher_socket
        self._output_path = job.prepare_channel_file(tunnel.get_output_file(job.run_id))
        self._store = KeyValueStore(job.gcs_address)
        self._multiplexer = tunnel.Multiplexer(self._connect)
        self._deadline: float | None = None
        self._output_offset = 0
        self._input_count = 0
        self._published_message: OutputMessage | None = None

    def run(self) -> None:
        threading.Thread(target=self._wait_for_launcher, daemon=True).start()
        try:
            self._exchange_messages()
        finally:
            self._multiplexer.close()
            self._output_path.unlink(missing_ok=True)
            self._launcher_socket.close()
            self._store.delete_messages(self._job.run_id, tunnel.TUNNEL_READER)
        time.sleep(_LATE_MESSAGE_SECONDS)
        self._store.delete_messages(self._job.run_id, tunnel.TUNNEL_READER)

    def _wait_for_launcher(self) -> None:
        self._launcher_socket.recv(1)
        self._deadline = time.monotonic() + _DRAIN_TIMEOUT_SECONDS
        # If Ray has stopped, a request to its store would be retried for minutes.
        time.sleep(4 * _LATE_MESSAGE_SECONDS)
        self._output_path.unlink(missing_ok=True)
        os._exit(0)

    def _exchange_messages(self) -> None:
        has_new_frames = self._multiplexer.has_new_frames
        last_activity_time = time.monotonic()
        while not self._is_finished():
            has_output = has_new_frames.is_set()
            has_new_frames.clear()
            has_input = self._receive_messages()
            if has_input or has_output:
                last_activity_time = time.monotonic()
            if has_input or has_output or not self._published_message:
                self._publish_output()
            has_new_frames.wait(compute_poll_delay(time.monotonic() - last_activity_time))

    def _is_finished(self) -> bool:
        if self._deadline is None:
            return False
        return self._multiplexer.is_drained or time.monotonic() > self._deadline

    def _receive_messages(self) -> bool:
        """Handle the client's next messages, and return whether there were any."""
        first_number = self._input_count
        while data := self._store.pop_upload(self._get_message_name(self._input_count)):
            # If a response was lost, the client has stored the previous message twice.
            self._store.delete(f"gcs://{self._get_message_name(self._input_count - 1)}")
            message = InputMessage.decode(data)
            self._multiplexer.discard_outgoing(message.output_offset - self._output_offset)
            self._multiplexer.handle_incoming(message.data)
            self._output_offset = message.output_offset
            self._input_count += 1
        return self._input_count > first_number

    def _publish_output(self) -> None:
        data = self._multiplexer.get_outgoing()
        message = OutputMessage(self._output_offset, self._input_count, data)
        if message != self._published_message:
            self._published_message = None
            with suppress(OSError):  # On a full disk, the next poll retries.
                write_atomically(self._output_path, message.encode())
                self._published_message = message

    def _get_message_name(self, number: int) -> str:
        return channel.get_message_name(self._job.run_id, tunnel.TUNNEL_READER, number)

    def _connect(self, port: int) -> socket.socket:
        if port == tunnel.SYNC_PORT:
            from .sync import start_sync_server

            return start_sync_server(self._job, self._store)
        try:
            connection = socket.create_connection(("127.0.0.1", port), _CONNECT_TIMEOUT_SECONDS)
        except ConnectionRefusedError:  # A server that listens on `localhost` may use only IPv6.
            connection = socket.create_connection(("::1", port), _CONNECT_TIMEOUT_SECONDS)
        connection.settimeout(None)
        return connection
