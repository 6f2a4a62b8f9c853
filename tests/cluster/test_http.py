"""Sessions to a fake dashboard, for conditions that a real one cannot be held in."""

import json
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.clusters import wait_until
from support.servers import HttpServer, PrivateCa

from rayjob import ClusterError, ConfigError
from rayjob.bundle.blob import Blob
from rayjob.cluster import dashboard, http
from rayjob.config.loader import Request, load_config
from rayjob.job import uploads
from rayjob.submission import open_dashboard

NODE = {"node_id": "head", "is_head_node": True, "resources_total": {}, "node_ip": "127.0.0.1"}


class FakeDashboard(HttpServer):
    """Responds as Ray 2.55 does with token authentication."""

    def __init__(self, **options):
        self.token = "first-token"
        self.nodes = [NODE]
        self.objects = {}
        self.before_request = lambda request: None
        """A fault hook, which returns true if the request must get no response."""
        super().__init__(**options)

    def handle_request(self, request):
        route = request.path.partition("?")[0]
        bodies_by_route = {
            "/api/version": {"ray_version": "2.55.0"},
            "/api/v0/nodes": {"data": {"result": {"result": self.nodes}}},
            "/api/v0/logs/file": "log",
            "/api/jobs/": [],
        }
        if self.before_request(request):
            request.close_connection = True
        elif route == "/api/authentication_mode":
            request.reply(200, b'{"authentication_mode": "token"}')
        elif request.headers["Authorization"] != f"Bearer {self.token}":
            request.reply(403, b"Forbidden: Invalid authentication token")
        elif route in bodies_by_route:
            request.reply(200, json.dumps(bodies_by_route[route]).encode())
        elif request.command == "PUT":
            self.objects[route.rpartition("/")[2]] = request.body
            request.reply(200)
        elif route.rpartition("/")[2] in self.objects:
            request.reply(200)
        else:
            request.reply(404, b"does not exist")


@pytest.fixture
def token_path(tmp_path, monkeypatch):
    path = tmp_path / ".ray/auth_token"
    path.parent.mkdir()
    path.write_text("first-token")
    monkeypatch.setenv("HOME", str(tmp_path))
    return path


@pytest.fixture
def connect(project, token_path):
    def connect_to(server, **settings):
        app = project(clusters={"c": {"address": server.url, **settings}})
        return open_dashboard(load_config(Request(project=app.directory)))

    return connect_to


@pytest.fixture
def server():
    with FakeDashboard() as server:
        yield server


# Token rotation


@pytest.mark.parametrize("source", ["token-file", "RAY_AUTH_TOKEN_PATH", "default"])
def test_rotated_token_is_read_again(connect, server, token_path, monkeypatch, source):
    if source != "default":
        token_path = token_path.rename(token_path.with_name("other"))
    if source == "RAY_AUTH_TOKEN_PATH":
        monkeypatch.setenv(source, str(token_path))
    with connect(
        server, **({source: str(token_path)} if source == "token-file" else {})
    ) as cluster:
        server.token = "second-token"
        token_path.write_text(server.token)
        assert cluster.list_jobs() == []
        server.token = "third-token"
        token_path.write_text(server.token)
        assert b"".join(cluster.read_log_file("head", "file")) == b'"log"'
    assert not any("X-Ray-Authorization" in headers for _, _, headers in server.requests)


def test_token_file_that_is_replaced_after_the_cluster_token_is_waited_for(
    connect, server, token_path
):
    steps = [token_path.unlink, token_path.touch, lambda: token_path.write_text("second-token")]

    def run_next_step(_request):
        if steps:
            steps.pop(0)()

    with connect(server, **{"token-file": str(token_path)}) as cluster:
        server.token = "second-token"
        server.before_request = run_next_step
        assert cluster.list_jobs() == []


def test_token_that_stays_invalid_is_reported(connect, server):
    with connect(server) as cluster:
        server.token = "second-token"
        cluster.session.retry_timeout = 0.1
        with pytest.raises(ClusterError, match=r"(?s)HTTP 403.*token-file"):
            cluster.list_jobs()


# A cluster that is starting


def test_first_node_is_waited_for(connect, server, monkeypatch):
    monkeypatch.setattr(dashboard, "_NODE_POLL_INTERVAL_SECONDS", 0.01)
    with connect(server) as cluster:
        node_lists = [[NODE], [NODE], [], []]
        server.before_request = lambda _: setattr(server, "nodes", node_lists.pop())
        assert cluster.serves_log_files
    assert "node_id=head" in server.requests[-1][1]


def test_cluster_with_no_node_is_reported(connect, server):
    server.nodes = []
    with connect(server) as cluster:
        cluster.session.retry_timeout = 0
        with pytest.raises(ClusterError, match="no node has registered"):
            cluster.require_log_files("pull")


# Slow links


def create_upload(name, size):
    blob = Blob.from_bytes(random.Random(name).randbytes(size))
    return uploads.Upload("files", name, {"0": uploads.BlobRange(name, blob)})


@pytest.mark.slow
def test_concurrent_uploads_arrive_through_a_slow_link(connect, monkeypatch):
    # As 5 Mbit/s for four connections, with time running 20 times as fast.
    monkeypatch.setattr(http, "_CONNECT_TIMEOUT_SECONDS", 5 / 20)
    monkeypatch.setattr(http, "_READ_TIMEOUT_SECONDS", 30 / 20)
    monkeypatch.setattr(
        http, "_MIN_UPLOAD_BYTES_PER_SECOND", http._MIN_UPLOAD_BYTES_PER_SECOND * 20
    )
    body = random.Random(1).randbytes(10**7)
    chunks = [body[offset : offset + 2**20] for offset in range(0, len(body), 2**20)]
    with (
        FakeDashboard(bytes_per_second=5e6 / 8 / 4 * 20) as server,
        connect(server) as cluster,
        ThreadPoolExecutor(4) as pool,
    ):
        cluster.session.retry_timeout = 0
        list(pool.map(lambda name: cluster.put_object(name, lambda: chunks, len(body)), "abcd"))
    assert [server.objects[name] == body for name in "abcd"] == [True] * 4


@pytest.mark.slow
def test_upload_that_fails_after_the_retry_timeout_is_retried(connect, server):
    def drop_first_request(_request):
        server.before_request = lambda _: None
        time.sleep(0.4)
        return True

    with connect(server) as cluster:
        cluster.session.retry_timeout = 0.3
        server.before_request = drop_first_request
        cluster.send_message("name", b"content")
    assert server.objects == {"name": b"content"}


def test_finished_upload_is_retained_while_another_is_being_sent(connect, server, monkeypatch):
    monkeypatch.setattr(uploads, "_RETAIN_INTERVAL_SECONDS", 0.01)
    retain_counts = []

    def delay_second_upload(request):
        if request.command == "PUT" and request.path.endswith("second"):
            wait_until(lambda: count_retain_requests() > 2)
            retain_counts.append(count_retain_requests())

    def count_retain_requests():
        return sum(
            method == "GET" and path.endswith("first") for method, path, _ in server.requests
        )

    server.before_request = delay_second_upload
    with connect(server) as cluster:
        cluster.session.retry_timeout = 0
        uploads.send_uploads([create_upload("first", 10), create_upload("second", 10)], cluster)
    assert retain_counts
    assert server.objects.keys() == {"first", "second"}


# TLS


@pytest.mark.parametrize("source", ["REQUESTS_CA_BUNDLE", "SSL_CERT_FILE", "verify", "no verify"])
def test_private_ca_is_trusted_once_it_is_configured(connect, tmp_path, monkeypatch, source):
    ca = PrivateCa(tmp_path)
    with FakeDashboard(tls_context=ca.create_server_context()) as server:
        with pytest.raises(ClusterError, match="CERTIFICATE_VERIFY_FAILED"):
            connect(server)
        settings = {"verify": {"verify": str(ca.path)}, "no verify": {"verify": False}}.get(source)
        if not settings:
            monkeypatch.setenv(source, str(ca.path))
        with connect(server, **(settings or {})) as cluster:
            assert cluster.list_jobs() == []


def test_ca_file_without_a_certificate_is_a_config_error(connect, server, token_path):
    server.url = server.url.replace("http:", "https:")
    with pytest.raises(ConfigError, match="cannot load CA certificates"):
        connect(server, verify=str(token_path))
