"""Two multiplexers whose streams are cut into random pieces, with real sockets."""

import random
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from queue import SimpleQueue

import pytest
from support.clusters import wait_until

from rayjob.protocol import tunnel

REFUSED_PORT = 2


class Tunnel:
    def __init__(self):
        self.refused_ports = []
        self._server_sockets = SimpleQueue()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._lock = threading.Lock()
        self.client = tunnel.Multiplexer(on_refused=self.refused_ports.append)
        self.node = tunnel.Multiplexer(self._connect_to_server)
        self._closed = threading.Event()
        for ends in ((self.client, self.node), (self.node, self.client)):
            threading.Thread(target=self._copy_stream, args=ends, daemon=True).start()

    def connect(self, port=1):
        application_socket, forwarded_socket = self._create_socket_pair()
        self.client.open_connection(forwarded_socket, port)
        return application_socket

    def accept(self):
        return self._server_sockets.get()

    def close(self):
        self._closed.set()
        for item in (self.client, self.node, self._listener):
            item.close()

    def _create_socket_pair(self):
        with self._lock:
            return socket.create_connection(self._listener.getsockname()), self._listener.accept()[
                0
            ]

    def _connect_to_server(self, port):
        if port == REFUSED_PORT:
            raise ConnectionRefusedError
        forwarded_socket, server_socket = self._create_socket_pair()
        self._server_sockets.put(server_socket)
        return forwarded_socket

    def _copy_stream(self, source, destination):
        rng = random.Random(1)
        while not self._closed.is_set():
            source.has_new_frames.clear()
            while data := source.get_outgoing(rng.choice([1, 7, 1000, 300_000])):
                destination.handle_incoming(data)
                source.discard_outgoing(len(data))
            source.has_new_frames.wait(0.1)


@pytest.fixture
def ends():
    instance = Tunnel()
    yield instance
    instance.close()


def send_and_end(sock, data):
    sock.sendall(data)
    sock.shutdown(socket.SHUT_WR)


def read_to_end(sock):
    return b"".join(iter(lambda: sock.recv(2**20), b""))


def test_concurrent_connections_deliver_their_bytes_in_both_directions(ends):
    sizes = [0, 1, 70_000, tunnel.WINDOW_BYTES, 3 * tunnel.WINDOW_BYTES + 1]
    pairs = [(ends.connect(), ends.accept()) for _ in sizes]
    rng = random.Random(2)
    with ThreadPoolExecutor(4 * len(sizes)) as pool:
        transfers = []
        for (first, second), size in zip(pairs, sizes, strict=True):
            for sender, receiver in ((first, second), (second, first)):
                data = rng.randbytes(size)
                pool.submit(send_and_end, sender, data)
                transfers.append((pool.submit(read_to_end, receiver), data))
        assert all(future.result() == data for future, data in transfers)
    wait_until(lambda: not ends.client.has_connections and not ends.node.has_connections)


def test_unread_connection_blocks_only_its_own_sender(ends):
    _unread_socket, sender = ends.connect(), ends.accept()
    sender.settimeout(0.1)
    with pytest.raises(TimeoutError):
        for _ in range(200):
            sender.sendall(bytes(2**20))
    client, server = ends.connect(), ends.accept()
    send_and_end(server, b"response")
    assert read_to_end(client) == b"response"


def test_refused_connection_is_reset_and_reported(ends):
    with pytest.raises(ConnectionResetError):
        ends.connect(REFUSED_PORT).recv(1)
    assert ends.refused_ports == [REFUSED_PORT]


def test_closed_client_ends_an_endless_response(ends):
    client, server = ends.connect(), ends.accept()
    client.close()
    with pytest.raises(ConnectionError):
        while True:
            server.sendall(bytes(2**16))
    wait_until(lambda: not ends.client.has_connections and not ends.node.has_connections)


def test_closed_tunnel_resets_a_connection_instead_of_ending_it(ends):
    client, server = ends.connect(), ends.accept()
    server.sendall(b"x")
    assert client.recv(1) == b"x"
    ends.client.close()
    with pytest.raises(ConnectionResetError):
        client.recv(1)


def test_connection_beyond_the_limit_waits_for_another_to_end(ends, monkeypatch):
    monkeypatch.setattr(tunnel, "MAX_CONNECTION_COUNT", 1)
    first_pair = ends.connect(), ends.accept()
    with ThreadPoolExecutor(1) as pool:
        second = pool.submit(ends.connect)
        with suppress(TimeoutError):
            second.result(0.02)
        assert not second.done()
        for sock in first_pair:
            sock.close()
        send_and_end(second.result(), b"request")
    assert read_to_end(ends.accept()) == b"request"
