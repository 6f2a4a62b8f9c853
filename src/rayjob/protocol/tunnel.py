"""The tunnel, which multiplexes socket connections over one ordered byte stream in each direction.

The client and the node each have a `Multiplexer`. They exchange its bytes through the channel, in
the same numbered and acknowledged messages as a terminal's.
"""

from __future__ import annotations

import enum
import itertools
import os
import queue
import socket
import struct
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from . import channel

TUNNEL_READER = "tunnel"
"""The `reader` in the name of each of the client's messages."""
SYNC_PORT = 0
"""A connection to this port reaches the node's end of `shell --sync`."""
MAX_CONNECTION_COUNT = 256
WINDOW_BYTES = 2**20
"""A connection is not read while this much of its data is unwritten at the other end."""

_MAX_OUTGOING_BYTES = 2**21
_CHUNK_BYTES = 2**16
_DRAIN_TIMEOUT_SECONDS = 5
_FRAME_HEADER = struct.Struct(">BII")
"""The frame's type, the connection's ID, and a value. Only DATA has a payload, of that size."""
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)


class _FrameType(enum.IntEnum):
    OPEN = 0
    """The value is the port."""
    DATA = 1
    CREDIT = 2
    """The value is a number of bytes that have been written to the socket."""
    END = 3
    RESET = 4
    REFUSED = 5
    """The value is the port."""


def get_output_file(run_id: str) -> str:
    """Return the name of the channel file with the node's unacknowledged bytes."""
    return f"{channel.get_channel_directory(run_id)}/tunnel"


def get_network_id() -> str:
    """Return a value that is equal for processes that share a loopback interface."""
    try:
        with open("/proc/sys/kernel/random/boot_id", encoding="ascii") as file:
            return f"{file.read().strip()} {os.readlink('/proc/self/ns/net')}"
    except OSError:  # macOS has neither /proc nor network namespaces.
        return socket.gethostname()


class Multiplexer:
    """One end of the tunnel.

    The node passes `connect`, which opens a socket to a port or raises OSError. The client passes
    `on_refused`, which is called with such a port.
    """

    def __init__(
        self,
        connect: Callable[[int], socket.socket] | None = None,
        on_refused: Callable[[int], None] = lambda _: None,
    ) -> None:
        self.has_new_frames = threading.Event()
        """Set whenever a frame is added to the outgoing bytes."""
        self._connect = connect
        self._on_refused = on_refused
        self._incoming = bytearray()
        self._outgoing = bytearray()
        self._connections: dict[int, _Connection] = {}
        self._connection_ids = itertools.count()
        self._is_closed = False
        self._condition = threading.Condition()

    @property
    def has_connections(self) -> bool:
        return bool(self._connections)

    @property
    def is_drained(self) -> bool:
        """Whether each forwarded port's data has ended, and has been discarded."""
        with self._condition:
            connections = self._connections.values()
            is_reading = any(each.port != SYNC_PORT and each.is_reading for each in connections)
            return not is_reading and not self._outgoing

    def open_connection(self, local_socket: socket.socket, port: int) -> None:
        """Forward `local_socket` to `port` at the other end, and close it afterwards."""
        with self._condition:
            self._condition.wait_for(
                lambda: len(self._connections) < MAX_CONNECTION_COUNT or self._is_closed
            )
            if self._is_closed:
                local_socket.close()
                return
            connection_id = next(self._connection_ids)
            self._send_frame(connection_id, _FrameType.OPEN, port)
            self._start_connection(connection_id, port, lambda _: local_socket)

    def get_outgoing(self, max_bytes: int = _MAX_OUTGOING_BYTES) -> bytes:
        """Return the first bytes that have not been discarded."""
        with self._condition:
            return bytes(self._outgoing[:max_bytes])

    def discard_outgoing(self, byte_count: int) -> None:
        with self._condition:
            del self._outgoing[:byte_count]
            self._condition.notify_all()

    def handle_incoming(self, data: bytes) -> None:
        """Handle the next bytes from the other end. This never waits for a socket."""
        self._incoming += data
        while len(self._incoming) >= _FRAME_HEADER.size:
            frame_type, connection_id, value = _FRAME_HEADER.unpack_from(self._incoming)
            end = _FRAME_HEADER.size + (value if frame_type == _FrameType.DATA else 0)
            if len(self._incoming) < end:
                return
            payload = bytes(self._incoming[_FRAME_HEADER.size : end])
            del self._incoming[:end]
            if frame_type == _FrameType.REFUSED:
                self._on_refused(value)
            if frame_type == _FrameType.OPEN and self._connect:
                self._start_connection(connection_id, value, self._connect)
            elif connection := self._connections.get(connection_id):
                connection.handle_frame(frame_type, value, payload)

    def close(self) -> None:
        """Reset each connection, after the data that has been received for it."""
        with self._condition:
            self._is_closed = True
            self._condition.notify_all()
            connections = list(self._connections.values())
        for connection in connections:
            connection.handle_frame(_FrameType.RESET, 0, b"")

    def _start_connection(
        self, connection_id: int, port: int, connect: Callable[[int], socket.socket]
    ) -> None:
        connection = _Connection(port, partial(self._send_frame, connection_id))

        def forward_connection() -> None:
            try:
                connection.forward(connect(port))
            except OSError:
                self._send_frame(connection_id, _FrameType.REFUSED, port)
            finally:
                with self._condition:
                    del self._connections[connection_id]
                    self._condition.notify_all()

        with self._condition:
            self._connections[connection_id] = connection
        threading.Thread(target=forward_connection, daemon=True).start()

    def _send_frame(
        self, connection_id: int, frame_type: _FrameType, value: int = 0, payload: bytes = b""
    ) -> None:
        with self._condition:
            self._condition.wait_for(
                lambda: not payload or len(self._outgoing) < _MAX_OUTGOING_BYTES or self._is_closed
            )
            if not self._is_closed:
                self._outgoing += _FRAME_HEADER.pack(frame_type, connection_id, value) + payload
        self.has_new_frames.set()


class _Connection:
    """Copies between one socket and its frames, with a thread for each direction."""

    def __init__(self, port: int, send_frame: Callable[..., None]) -> None:
        self.port = port
        self.is_reading = True
        self._send_frame = send_frame
        self._received: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        """Data to write; b"" for its end, and None for a reset."""
        self._condition = threading.Condition()
        self._credit = WINDOW_BYTES
        self._is_reset = False

    def handle_frame(self, frame_type: int, value: int, payload: bytes) -> None:
        with self._condition:
            if frame_type == _FrameType.CREDIT:
                self._credit += value
            elif frame_type in (_FrameType.DATA, _FrameType.END):
                self._received.put(payload)
            else:
                self._is_reset = True
                self._received.put(None)
            self._condition.notify_all()

    def forward(self, sock: socket.socket) -> None:
        """Return when both directions have ended, or either end has reset the connection."""
        with suppress(OSError):  # It may be a Unix socket.
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        reader = threading.Thread(target=self._read_socket, args=[sock], daemon=True)
        reader.start()
        try:
            has_written_end = self._write_socket(sock)
        except OSError:
            # A server may respond and close before it has read the whole request.
            reader.join(_DRAIN_TIMEOUT_SECONDS)
            self._reset()
            has_written_end = False
        with self._condition:
            self._condition.wait_for(lambda: not self.is_reading or self._is_reset)
        with sock, suppress(OSError):
            if not has_written_end:
                # With an orderly close, truncated data would seem complete.
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
            sock.shutdown(socket.SHUT_RD)  # This interrupts the reader.
            reader.join()

    def _write_socket(self, sock: socket.socket) -> bool:
        """Write the received data, and return whether it ended without a reset."""
        written_bytes = 0
        while data := self._received.get():
            sock.sendall(data)
            written_bytes += len(data)
            if written_bytes >= WINDOW_BYTES // 8:
                self._send_frame(_FrameType.CREDIT, written_bytes)
                written_bytes = 0
        if data is not None:
            sock.shutdown(socket.SHUT_WR)
        return data is not None

    def _read_socket(self, sock: socket.socket) -> None:
        while True:
            with self._condition:
                self._condition.wait_for(lambda: self._credit or self._is_reset)
            try:
                data = b"" if self._is_reset else sock.recv(min(self._credit, _CHUNK_BYTES))
            except OSError:
                self._reset()
            if self._is_reset:
                return
            self._send_frame(_FrameType.DATA if data else _FrameType.END, len(data), data)
            with self._condition:
                self._credit -= len(data)
                self.is_reading = bool(data)
                self._condition.notify_all()
            if not data:
                return

    def _reset(self) -> None:
        self._send_frame(_FrameType.RESET)
        self.handle_frame(_FrameType.RESET, 0, b"")
