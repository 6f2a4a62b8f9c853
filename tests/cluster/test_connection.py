"""Authentication, proxies, TLS and unreliable connections."""

import shutil
import subprocess
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import parse_qs

import pytest
import trustme
from support.clusters import (
    CURRENT_RAY,
    RayCluster,
    get_ray_venv,
    is_listening,
    parametrize_ray_versions,
    wait_until,
)
from support.servers import FaultProxy, HttpServer, create_random_faults

import rayjob
from rayjob.cluster import watchdog
from rayjob.cluster.local import iter_free_ports

COUNTER_SOURCE = "for n in range(20): print(n); time.sleep(0.05)"
COUNTER_OUTPUT = "".join(f"{n}\n" for n in range(20))
NGINX_CONFIG = """
daemon off; pid {directory}/pid; error_log {directory}/log; master_process off; events {{}}
http {{
  access_log off; client_body_temp_path {directory}; proxy_temp_path {directory};
  fastcgi_temp_path {directory}; uwsgi_temp_path {directory}; scgi_temp_path {directory};
  server {{
    listen 127.0.0.1:{port} ssl;
    ssl_certificate {directory}/server.pem; ssl_certificate_key {directory}/server.pem;
    location /team/ray/ {{
      if ($http_authorization != "Bearer gateway") {{ return 401; }}
      proxy_set_header Authorization "";
      proxy_pass {upstream}/;
    }}
  }}
}}
"""


def list_request_paths(server, method=None):
    return [path for request_method, path, _ in server.requests if method in (None, request_method)]


def list_authorized_paths(server):
    return [path for _, path, headers in server.requests if "Authorization" in headers]


# Authentication


@pytest.fixture
def token_env_project(project, ray):
    """A project whose cluster has its token in the variable CLUSTER_TOKEN."""
    return project(clusters={"c": {"address": ray.url, "token-env": "CLUSTER_TOKEN"}})


@pytest.mark.parametrize("version", parametrize_ray_versions())
def test_token_is_sent_only_if_the_cluster_requires_it(project, clusters, version):
    with FaultProxy(clusters(version)) as proxy:
        env = {**proxy.env, "RAY_ADDRESS": "http://127.0.0.1:9"}
        assert project().run_cli("list", "--address", proxy.url, env=env).ok
    paths = list_request_paths(proxy)
    assert paths == ["/api/authentication_mode", "/api/version", "/api/jobs/"]
    requires_token = version == CURRENT_RAY
    assert list_authorized_paths(proxy) == (paths[1:] if requires_token else [])


def test_token_is_read_from_token_file(project, ray):
    cluster = {"address": ray.url, "token-file": "token.txt"}
    app = project(clusters={"c": cluster}, files={"token.txt": f"\ufeff{ray.token}\r\n"})
    assert app.run_cli("list", "--cluster", "c").ok


def test_token_is_read_from_token_env(token_env_project, ray):
    assert token_env_project.run_cli("list", "--cluster", "c", env={"CLUSTER_TOKEN": ray.token}).ok


def test_unset_token_env_is_a_config_error(token_env_project):
    token_env_project.run_cli("list", "--cluster", "c").assert_failed(2, "CLUSTER_TOKEN")


def test_rejected_token_is_not_printed(token_env_project):
    env = {"CLUSTER_TOKEN": "invalid-value"}
    result = token_env_project.run_cli("list", "--cluster", "c", env=env)
    result.assert_failed(125, "403")
    assert "invalid-value" not in result.stderr


def test_token_of_a_named_cluster_is_not_sent_to_an_explicit_address(token_env_project, ray):
    env = {"CLUSTER_TOKEN": ray.token, "HOME": str(token_env_project.directory)}
    result = token_env_project.run_cli("list", "--address", ray.url, env=env)
    result.assert_failed(125, "401", "RAY_AUTH_TOKEN")


def test_gateway_that_forwards_its_authorization_header_is_diagnosed(project, ray):
    cluster = {"address": ray.url, "headers": {"Authorization": "Bearer gateway"}}
    result = project(clusters={"c": cluster}).run_cli("list", env=ray.env)
    result.assert_failed(125, "403", "have the gateway drop")


@pytest.mark.slow
def test_job_is_followed_and_pulled_while_the_token_file_is_rotated(job, ray):
    """The proxy translates the current token to Ray's, and rotates it at every fifth request."""
    request_count = 0
    lock = threading.Lock()

    def translate_token(request):
        nonlocal request_count
        with lock:
            if request.headers["Authorization"] == f"Bearer {token_path.read_text()}":
                request.headers.replace_header("Authorization", f"Bearer {ray.token}")
            request_count += 1
            if request_count % 5 == 0:
                token_path.write_text(f"token-{request_count}")

    with FaultProxy(ray, translate_token) as proxy:
        cluster = {"address": proxy.url, "token-file": "../token"}
        app = job(
            f"open('result.txt', 'w').write('done')\n{COUNTER_SOURCE}", clusters={"c": cluster}
        )
        token_path = app.directory.parent / "token"
        token_path.write_text("token-0")
        assert app.run_cli("submit").ok.stdout == COUNTER_OUTPUT
        assert app.run_cli("pull", "--json").ok.json["fetched"] == ["result.txt"]


# Gateways and proxies


@pytest.fixture
def tls_gateway(ray, tmp_path):
    """The URL of an nginx with a path prefix and its own token. Its CA is `tmp_path/ca.pem`."""
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    certificate = authority.issue_cert("127.0.0.1")
    certificate.private_key_and_cert_chain_pem.write_to_path(tmp_path / "server.pem")

    port = next(iter_free_ports())
    config_path = tmp_path / "nginx.conf"
    config_path.write_text(NGINX_CONFIG.format(directory=tmp_path, port=port, upstream=ray.url))
    command = ["nginx", "-e", "stderr", "-c", str(config_path)]
    nginx = watchdog.start_process(command, subprocess.DEVNULL)
    try:
        wait_until(lambda: is_listening(port))
        yield f"https://127.0.0.1:{port}/team/ray"
    finally:
        watchdog.stop_process(nginx)


@pytest.mark.parametrize(
    ("status", "body", "expected_message"),
    [
        (302, b"", "redirects to"),
        (200, b"<html>Sign in</html>", "login"),
        (502, b"<html>Bad Gateway</html>", "502"),
    ],
)
def test_server_that_is_not_ray_is_reported_and_gets_no_token(
    project, status, body, expected_message
):
    def handle_request(request):
        request.reply(status, body, Location=f"{login_server.url}/login?state=abc")

    with (
        HttpServer(lambda request: request.reply(200)) as login_server,
        HttpServer(handle_request) as gateway,
    ):
        result = project().run_cli("list", "--address", gateway.url, env={"RAY_AUTH_TOKEN": "t"})
    result.assert_failed(125, expected_message)
    assert not login_server.requests
    assert not list_authorized_paths(gateway)


@pytest.mark.slow
def test_request_size_limit_of_a_proxy_is_diagnosed(job, ray):
    with FaultProxy(ray, lambda request: 413 if request.command == "PUT" else None) as proxy:
        job("pass").submit(proxy).assert_failed(125, "413", "client_max_body_size")


@pytest.mark.slow
def test_http_proxy_variable_is_honoured(project, ray):
    with FaultProxy(ray) as proxy:
        env = {**ray.env, "HTTP_PROXY": proxy.url}
        assert project().run_cli("list", "--address", ray.url, env=env).ok
    assert list_request_paths(proxy)[-1] == f"{ray.url}/api/jobs/"


@pytest.mark.slow
def test_no_proxy_variable_is_honoured(project, ray):
    with FaultProxy(ray) as proxy:
        env = {**ray.env, "HTTP_PROXY": proxy.url, "NO_PROXY": "127.0.0.1"}
        assert project().run_cli("list", "--address", ray.url, env=env).ok
    assert not proxy.requests


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("nginx"), reason="nginx is not installed")
def test_job_runs_through_a_tls_gateway_once_its_ca_is_configured(job, ray, tls_gateway):
    cluster = {"address": tls_gateway, "headers": {"Authorization": "Bearer ${GATEWAY_TOKEN}"}}
    env = {**ray.env, "GATEWAY_TOKEN": "gateway"}
    app = job(COUNTER_SOURCE, clusters={"c": cluster})
    app.run_cli("submit", env=env).assert_failed(125, "TLS", "`verify`")

    app.update_settings(clusters={"c": {**cluster, "verify": "../ca.pem"}})
    assert app.run_cli("submit", env=env).ok.stdout == COUNTER_OUTPUT


# Faults and load


@pytest.mark.slow
def test_expired_uploads_are_sent_again_to_a_cluster_without_authentication(job):
    env = {"RAY_RUNTIME_ENV_TEMPORARY_REFERENCE_EXPIRATION_S": "3"}
    app = job("print('ran')")

    def submit_and_list_uploads(proxy):
        proxy.requests.clear()
        assert app.submit(proxy).ok.stdout == "ran\n"
        return {path for path in list_request_paths(proxy, "PUT") if "_data_" in path}

    with (
        RayCluster(get_ray_venv(CURRENT_RAY), auth="disabled", env=env) as ray,
        FaultProxy(ray) as proxy,
    ):
        first_uploads = submit_and_list_uploads(proxy)
        time.sleep(6)
        second_uploads = submit_and_list_uploads(proxy)
    assert first_uploads
    assert second_uploads == first_uploads


@pytest.mark.slow
def test_lost_and_truncated_responses_start_one_job_and_lose_no_output(job, oldest_or_current_ray):
    ray = oldest_or_current_ray
    faults_by_path = {"/api/jobs/": ["lose the reply"], "/api/v0/logs/file": ["drop", "cut"] * 3}

    def select_fault(request):
        faults = faults_by_path.get(request.path.partition("?")[0])
        return faults.pop() if faults else None

    initial_ids = ray.list_job_ids()
    with FaultProxy(ray, select_fault) as proxy:
        assert job(COUNTER_SOURCE).submit(proxy).ok.stdout == COUNTER_OUTPUT
    assert len(ray.list_job_ids() - initial_ids) == 1


@pytest.mark.slow
def test_transient_404s_and_truncated_responses_lose_no_output(job, ray):
    first_request_time = None
    request_counts = Counter()

    def select_fault(request):
        nonlocal first_request_time
        # Count per file: of two files that are requested alternately, one would always be truncated.
        filename = parse_qs(request.path).get("filename", [""])[0]
        if filename:
            first_request_time = first_request_time or time.monotonic()
            request_counts[filename] += 1
        if first_request_time and 0.3 < time.monotonic() - first_request_time < 1.8:
            return 404
        return "shorten" if request_counts[filename] % 2 else None

    with FaultProxy(ray, select_fault) as proxy:
        result = job(COUNTER_SOURCE).submit(proxy, "--json").ok
    assert request_counts
    assert COUNTER_OUTPUT in result.stderr
    assert result.json["output_complete"] is True


@pytest.mark.slow
def test_long_log_is_followed_through_the_tail_buffer_and_leaves_no_request_open(job, ray):
    source = "for n in range(30): os.write(1, b'same\\n' * 4000); time.sleep(0.05)"
    with FaultProxy(ray) as proxy:
        assert job(source).submit(proxy).ok.stdout == "same\n" * 120_000
        wait_until(lambda: not proxy.active_requests)
    paths = list_request_paths(proxy)
    log_request_count = sum("job-driver" in path for path in paths)
    tail_buffer_request_count = sum("feed" in path for path in paths)
    assert log_request_count < tail_buffer_request_count


@pytest.mark.slow
def test_concurrent_submits_through_random_faults_return_correct_results(job, ray):
    job_count = 5
    app = job(r"""
        n = int(sys.argv[1])
        for line in range(5):
            os.write(1, b"%d %d \xff\r" % (n, line) * 500 + b"\n"); time.sleep(0.1)
        sys.exit(n % 5)
    """)
    initial_ids = ray.list_job_ids()

    def submit_job(number):
        return app.submit(proxy, "--", "python", "main.py", str(number))

    with FaultProxy(ray, create_random_faults(seed=7)) as proxy, ThreadPoolExecutor(3) as pool:
        results = list(pool.map(submit_job, range(job_count)))
    for number, result in enumerate(results):
        expected_lines = [b"%d %d \xff\r" % (number, line) * 500 + b"\n" for line in range(5)]
        assert result.exit_code == number % 5, result.stderr
        assert result.stdout_bytes == b"".join(expected_lines)
    assert len(ray.list_job_ids() - initial_ids) == job_count


@pytest.mark.slow
def test_concurrent_submits_from_one_checkout_install_the_environment_once(project, ray):
    job_count = 3
    entrypoint = ["python", "-c", "import app, six; print(app.NAME)"]
    app = project(backend="hatchling", deps=["six==1.13.0"], entrypoint=entrypoint).lock()
    with ThreadPoolExecutor(job_count) as pool:
        results = list(pool.map(lambda _: app.submit(ray).ok, range(job_count)))
    assert [result.stdout for result in results] == ["app\n"] * job_count
    assert sum("+ six==1.13.0" in result.stderr for result in results) == 1


def test_token_from_a_variable_is_sent_in_the_path_but_not_shown(tmp_path, monkeypatch):
    monkeypatch.setenv("GATEWAY_TOKEN", "zq8Xv2Lk9PwT4mRb7Yc1")
    body = b'{"ray_version": "2.61.0", "authentication_mode": "disabled"}'
    with HttpServer(lambda request: request.reply(200, body)) as server:
        address = server.url + "/${GATEWAY_TOKEN}"
        with rayjob.connect(address=address, project=tmp_path) as cluster:
            assert rayjob.Job(cluster, "id").url == f"{address}/#/jobs/id"
    assert server.requests[0][1].startswith("/zq8Xv2Lk9PwT4mRb7Yc1/api/")
