"""A real etcd and Kubernetes API server, with a fake kubelet that forwards to a local port."""

import json
import os
import socket
import ssl
import struct
import subprocess
import threading
import zlib
from contextlib import ExitStack, contextmanager, suppress

import trustme

from rayjob.cluster import watchdog
from rayjob.cluster.local import iter_free_ports
from support.clusters import wait_until
from support.projects import run_command

# The first 32 bits of a SPDY/3 control frame. Those of a data frame are its stream ID.
_SYN_STREAM = 0x80030001
_SYN_REPLY = 0x80030002
_PING = 0x80030006
_FLAG_FIN = 1
_UPGRADE_RESPONSE = (
    b"HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: SPDY/3.1\r\n"
    b"X-Stream-Protocol-Version: portforward.k8s.io\r\n\r\n"
)


@contextmanager
def start_kubernetes(tools_directory, directory, target_port):
    """Yield the client's environment and the kubelet.

    The service `ml/head` forwards to `target_port`. The kubeconfig context `right` has a valid
    token, and `wrong` an invalid one.
    """
    certificate = trustme.CA().issue_cert("127.0.0.1")
    ssl_context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    certificate.configure_cert(ssl_context)
    certificate.private_key_pem.write_to_path(directory / "key.pem")
    (directory / "tokens.csv").write_text("right,admin,1,system:masters\n")
    kubelet = FakeKubelet(ssl_context, target_port)

    ports = iter_free_ports()
    etcd_url = f"http://127.0.0.1:{next(ports)}"
    etcd_argv = [
        f"{tools_directory}/etcd",
        f"--data-dir={directory}/etcd",
        f"--listen-peer-urls=http://127.0.0.1:{next(ports)}",
        f"--listen-client-urls={etcd_url}",
        f"--advertise-client-urls={etcd_url}",
    ]
    api_port = next(ports)
    api_server_argv = [
        f"{tools_directory}/kube-apiserver",
        f"--etcd-servers={etcd_url}",
        f"--secure-port={api_port}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",
        f"--cert-dir={directory}",
        f"--token-auth-file={directory}/tokens.csv",
        "--authorization-mode=RBAC",
        f"--service-account-key-file={directory}/key.pem",
        f"--service-account-signing-key-file={directory}/key.pem",
        "--service-account-issuer=test",
        "--disable-admission-plugins=ServiceAccount",
    ]
    (directory / "config").write_text(json.dumps(_create_kubeconfig(api_port)))
    env = {
        "KUBECONFIG": str(directory / "config"),
        "KUBECACHEDIR": str(directory),
        "PATH": f"{tools_directory}:{os.environ['PATH']}",
    }

    with ExitStack() as stack:
        for argv in (etcd_argv, api_server_argv):
            process = watchdog.start_process(argv, subprocess.DEVNULL)
            stack.callback(watchdog.stop_process, process)
        kubectl = f"{tools_directory}/kubectl"
        wait_until(lambda: _is_api_server_ready(kubectl, env))
        _create_head_service(kubectl, env, kubelet.port)
        yield env, kubelet


class FakeKubelet:
    """A server that forwards every port-forward request to `target_port`."""

    def __init__(self, ssl_context, target_port):
        self._ssl_context = ssl_context
        self._target_port = target_port
        self._connections = []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        _start_thread(self._accept_connections)

    def drop_connections(self):
        while self._connections:
            with suppress(OSError):
                # SSLSocket.shutdown would discard the TLS state that another thread is using.
                socket.socket.shutdown(self._connections.pop(), socket.SHUT_RDWR)

    def _accept_connections(self):
        while True:
            client_socket, _ = self._listener.accept()
            _start_thread(self._serve_connection, client_socket)

    def _serve_connection(self, client_socket):
        with (
            suppress(OSError, struct.error),
            self._ssl_context.wrap_socket(client_socket, server_side=True) as connection,
        ):
            self._connections.append(connection)
            _SpdySession(connection, self._target_port).serve_forever()


class _SpdySession:
    """The subset of SPDY that port-forward uses: pairs of an error stream and a data stream."""

    def __init__(self, connection, target_port):
        self._connection = connection
        self._target_port = target_port
        self._send_lock = threading.Lock()
        self._header_compressor = zlib.compressobj()
        self._idle_stream_ids = []
        self._target_sockets = {}

    def serve_forever(self):
        reader = self._connection.makefile("rb")
        while reader.readline().strip():  # Skip the HTTP request.
            pass
        self._connection.sendall(_UPGRADE_RESPONSE)
        while True:
            frame_id, flags_and_length = struct.unpack(">II", reader.read(8))
            payload = reader.read(flags_and_length & 0xFFFFFF)
            if frame_id == _SYN_STREAM:
                self._accept_stream(payload[:4])
            elif frame_id == _PING:
                self._send_frame(_PING, payload)
            else:
                self._forward_request(frame_id, payload, is_last=bool(flags_and_length >> 24))

    def _accept_stream(self, packed_stream_id):
        empty_headers = self._header_compressor.compress(bytes(4))
        empty_headers += self._header_compressor.flush(zlib.Z_SYNC_FLUSH)
        self._send_frame(_SYN_REPLY, packed_stream_id + empty_headers)
        self._idle_stream_ids.append(int.from_bytes(packed_stream_id, "big"))

    def _forward_request(self, stream_id, payload, is_last):
        if stream_id in self._idle_stream_ids and payload:
            # Only a data stream has a payload. The oldest other idle stream is its error stream.
            self._idle_stream_ids.remove(stream_id)
            target_address = ("127.0.0.1", self._target_port)
            self._target_sockets[stream_id] = socket.create_connection(target_address)
            _start_thread(self._forward_response, stream_id, self._idle_stream_ids.pop(0))
        if stream_id in self._target_sockets:
            with suppress(OSError):
                self._target_sockets[stream_id].sendall(payload)
                if is_last:
                    self._target_sockets[stream_id].shutdown(socket.SHUT_WR)

    def _forward_response(self, stream_id, error_stream_id):
        with suppress(OSError):
            while payload := self._target_sockets[stream_id].recv(16384):
                self._send_frame(stream_id, payload)
            self._send_frame(stream_id, flags=_FLAG_FIN)
            self._send_frame(error_stream_id, flags=_FLAG_FIN)

    def _send_frame(self, frame_id, payload=b"", flags=0):
        header = struct.pack(">II", frame_id, flags << 24 | len(payload))
        with self._send_lock:
            self._connection.sendall(header + payload)


def _start_thread(function, *arguments):
    threading.Thread(target=function, args=arguments, daemon=True).start()


def _create_kubeconfig(api_port):
    cluster = {"server": f"https://127.0.0.1:{api_port}", "insecure-skip-tls-verify": True}
    names = ("right", "wrong")
    return {
        "clusters": [{"name": "c", "cluster": cluster}],
        "users": [{"name": name, "user": {"token": name}} for name in names],
        "contexts": [{"name": name, "context": {"cluster": "c", "user": name}} for name in names],
        "current-context": "right",
    }


def _is_api_server_ready(kubectl, env):
    argv = [kubectl, "get", "--raw=/readyz"]
    return subprocess.run(argv, env={**os.environ, **env}, capture_output=True).returncode == 0


def _create_head_service(kubectl, env, kubelet_port):
    """Create the service `ml/head`, and its running pod on a node with the fake kubelet."""

    def create_resource(kind, name, **fields):
        metadata = {"name": name, "labels": {"app": "head"}}
        resource = {"apiVersion": "v1", "kind": kind, "metadata": metadata, **fields}
        run_command(kubectl, "create", "-n", "ml", "-f", "-", env=env, stdin=json.dumps(resource))

    node_status = {
        "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
        "daemonEndpoints": {"kubeletEndpoint": {"Port": kubelet_port}},
    }
    pod_spec = {"nodeName": "node", "containers": [{"name": "ray", "image": "none"}]}
    service_spec = {"selector": {"app": "head"}, "ports": [{"port": 8265}]}
    create_resource("Namespace", "ml")
    create_resource("Node", "node", status=node_status)
    create_resource("Pod", "head", spec=pod_spec)
    create_resource("Service", "head", spec=service_spec)
    patch = json.dumps({"status": {"phase": "Running"}})
    run_command(
        kubectl, "patch", "-n", "ml", "pod/head", "--subresource=status", "-p", patch, env=env
    )
