"""The client's end of the tunnel, and the local ports of `shell --port`."""

import errno
import re
import select
import socket
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass

from rayjob.cluster.dashboard import Dashboard
from rayjob.cluster.http import OUTAGE_TIMEOUT_SECONDS
from rayjob.errors import ClusterError, ConfigError
from rayjob.job.interactive import expire_messages, read_output_message
from rayjob.progress import log
from rayjob.protocol import channel, tunnel
from rayjob.protocol.terminal import InputMessage

_MAX_PORT = 65535
_MAX_MESSAGE_BYTES = 2**19
"""By default, nginx rejects a request of over 1 MiB."""
_MAX_MESSAGES_IN_FLIGHT = 8
_MAX_POLL_SECONDS = 1
_UNCONNECTED_POLL_SECONDS = 10
_ACCEPT_POLL_SECONDS = 0.2


@dataclass(frozen=True)
class ForwardedPort:
    """A listening loopback socket, whose connections are forwarded to `remote_port`."""

    listener: socket.socket
    remote_port: int

    @property
    def local_port(self) -> int:
        return int(self.listener.getsockname()[1])


def parse_port_mapping(text: str) -> tuple[int, int]:
    """Return the local and the remote port of `[LOCAL:]REMOTE`. LOCAL may be 0."""
    match = re.fullmatch(r"(?:([0-9]{1,5}):)?([0-9]{1,5})", text)
    if match:
        local_port, remote_port = int(match[1] or match[2]), int(match[2])
        if local_port <= _MAX_PORT and 0 < remote_port <= _MAX_PORT:
            return local_port, remote_port
    raise ConfigError(
        f"--port {text!r} is not [LOCAL:]REMOTE, with ports up to {_MAX_PORT}",
        "pass --port 6006, or --port 7000:6006 to reach the node's port 6006 as 7000",
    )


def listen_on_port(text: str) -> ForwardedPort:
    """Listen on the local port of `[LOCAL:]REMOTE`."""
    local_port, remote_port = parse_port_mapping(text)
    try:
        listener = socket.create_server(("127.0.0.1", local_port), backlog=socket.SOMAXCONN)
    except OSError as error:
        problem = "is in use" if error.errno == errno.EADDRINUSE else f"cannot be opened: {error}"
        raise ConfigError(
            f"the local port {local_port} {problem}",
            f"pass --port LOCAL:{remote_port} with another LOCAL; 0 selects a free port",
        ) from None
    listener.setblocking(False)
    return ForwardedPort(listener, remote_port)


def reject_forwarding_loop(ports: Sequence[ForwardedPort], node_network_id: str) -> None:
    """Raise ConfigError if the node would connect to one of the listeners of `ports`."""
    looping_ports = {port.local_port for port in ports} & {port.remote_port for port in ports}
    if looping_ports and node_network_id == tunnel.get_network_id():
        port = min(looping_ports)
        raise ConfigError(
            f"the shell's node is this machine, so port {port} would be forwarded to itself",
            "remove --port, as the server is reachable without it; or pass --port LOCAL:REMOTE "
            f"with another LOCAL, such as --port 0:{port}",
        )


class TunnelClient:
    """Exchanges the tunnel's bytes with the node, from `start` until `close`."""

    def __init__(self, cluster: Dashboard, ports: Sequence[ForwardedPort]) -> None:
        self._cluster = cluster
        self._run_id = ""
        self._ports = ports
        self._multiplexer = tunnel.Multiplexer(on_refused=self._report_refused_port)
        self._refused_ports: set[int] = set()
        self._closed = threading.Event()
        self._thread: threading.Thread | None = None
        # The number of messages that were sent, and that the node has read.
        self._sent_count = 0
        self._delivered_count = 0
        # The number of the node's bytes that were received, and that were acknowledged.
        self._output_offset = 0
        self._acknowledged_offset = 0

    def start(self, run_id: str, node_id: str) -> None:
        self._run_id = run_id
        self._thread = threading.Thread(target=self._run, args=[node_id], daemon=True)
        self._thread.start()
        for port in self._ports:
            threading.Thread(target=self._accept_connections, args=[port], daemon=True).start()

    def connect(self, remote_port: int) -> socket.socket:
        """Return a socket that is connected to `remote_port`."""
        own_socket, forwarded_socket = socket.socketpair()
        self._multiplexer.open_connection(forwarded_socket, remote_port)
        return own_socket

    def close(self) -> None:
        self._closed.set()
        self._multiplexer.has_new_frames.set()
        if self._thread:
            self._thread.join(timeout=1)
        self._multiplexer.close()

    def _accept_connections(self, port: ForwardedPort) -> None:
        while not self._closed.is_set():
            try:
                if select.select([port.listener], [], [], _ACCEPT_POLL_SECONDS)[0]:
                    connection, _ = port.listener.accept()
                    connection.setblocking(True)
                    self._multiplexer.open_connection(connection, port.remote_port)
            except (OSError, ValueError):  # The listener is closed, or no descriptor is available.
                self._closed.wait(_ACCEPT_POLL_SECONDS)

    def _run(self, node_id: str) -> None:
        try:
            self._exchange_messages(node_id)
        except ClusterError as error:
            if not self._closed.is_set():
                log.warning("--port and --sync have stopped: %s\n%s", error.message, error.fix)
        self._multiplexer.close()
        numbers = range(self._delivered_count, self._sent_count)
        expire_messages(self._cluster, map(self._get_message_name, numbers))

    def _exchange_messages(self, node_id: str) -> None:
        """Poll the node, at an interval that grows with the idle time."""
        has_new_frames = self._multiplexer.has_new_frames
        last_activity_time = time.monotonic()
        while not self._closed.is_set():
            has_new_frames.clear()
            has_sent = self._send_messages()
            if has_sent:
                last_activity_time = time.monotonic()
                time.sleep(0.005)  # Until the node reads the acknowledgement, it repeats its bytes.
            has_received = self._receive_message(node_id)
            idle_seconds = time.monotonic() - last_activity_time
            is_waiting = self._delivered_count < self._sent_count
            if has_received:
                last_activity_time = time.monotonic()
            elif is_waiting and idle_seconds > OUTAGE_TIMEOUT_SECONDS:
                message = f"the node has not responded for {idle_seconds:.0f} s"
                raise ClusterError(message, "exit the shell, and open another")
            else:
                is_connected = is_waiting or self._multiplexer.has_connections
                max_delay = _MAX_POLL_SECONDS if is_connected else _UNCONNECTED_POLL_SECONDS
                has_new_frames.wait(min(0.002 + idle_seconds / 20, max_delay))

    def _send_messages(self) -> bool:
        """Send the outgoing bytes and an acknowledgement. Return whether anything was sent."""
        first_number = self._sent_count
        while self._sent_count - self._delivered_count < _MAX_MESSAGES_IN_FLIGHT:
            data = self._multiplexer.get_outgoing(_MAX_MESSAGE_BYTES)
            if not data and self._acknowledged_offset == self._output_offset:
                break
            name = self._get_message_name(self._sent_count)
            self._sent_count += 1
            self._cluster.send_message(name, InputMessage(data, self._output_offset).encode())
            self._multiplexer.discard_outgoing(len(data))
            self._acknowledged_offset = self._output_offset
            if len(data) < _MAX_MESSAGE_BYTES:
                break
        return self._sent_count > first_number

    def _receive_message(self, node_id: str) -> bool:
        """Read the node's message, and return whether it has anything new."""
        message = read_output_message(self._cluster, node_id, tunnel.get_output_file(self._run_id))
        if not message:
            return False
        data = message.data[self._output_offset - message.offset :]
        has_progress = message.input_count > self._delivered_count
        self._delivered_count = message.input_count
        self._output_offset += len(data)
        self._multiplexer.handle_incoming(data)
        return has_progress or bool(data)

    def _report_refused_port(self, port: int) -> None:
        if port not in self._refused_ports:
            self._refused_ports.add(port)
            log.warning("nothing listens on the node's port %d yet; start the server there", port)

    def _get_message_name(self, number: int) -> str:
        return channel.get_message_name(self._run_id, tunnel.TUNNEL_READER, number)
