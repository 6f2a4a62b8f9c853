"""Port forwarding, with the real kubectl and oc and a real Kubernetes API server."""

import os
import signal
import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
from support.clusters import CURRENT_RAY, TEST_CACHE_DIRECTORY, find_processes, wait_until
from support.kubernetes import start_kubernetes
from support.projects import RAYJOB

TOOLS_DIRECTORY = Path(
    os.environ.get("RAYJOB_TEST_KUBERNETES") or TEST_CACHE_DIRECTORY / "kubernetes/bin"
)
COUNTER_SOURCE = "for n in range(40): print(n); time.sleep(0.1)"

pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("kubernetes"),
    pytest.mark.skipif(
        not (TOOLS_DIRECTORY / "kube-apiserver").exists(),
        reason=f"no Kubernetes in {TOOLS_DIRECTORY}; see .ci/run",
    ),
]


@pytest.fixture(scope="module")
def kubernetes(clusters, tmp_path_factory):
    """A Kubernetes cluster whose service `head` forwards to Ray: its `env` and its `kubelet`."""
    ray = clusters(CURRENT_RAY)
    directory = tmp_path_factory.mktemp("kube")
    with start_kubernetes(TOOLS_DIRECTORY, directory, ray.port) as (env, kubelet):
        yield SimpleNamespace(env={**env, **ray.env}, kubelet=kubelet)


def create_cluster_settings(overrides=None):
    return {"k8s": {"port-forward": {"namespace": "ml", "service": "head", **(overrides or {})}}}


def find_tunnel_pids():
    return find_processes("port-forward --namespace=ml")


@contextmanager
def follow_counter_job(job, kubernetes):
    """Yield a `rayjob submit` process that has printed the job's first line."""
    app = job(COUNTER_SOURCE, clusters=create_cluster_settings())
    with subprocess.Popen(
        [*RAYJOB, "submit"],
        cwd=app.directory,
        env={**os.environ, **kubernetes.env},
        stdout=subprocess.PIPE,
        text=True,
    ) as client:
        assert client.stdout.readline() == "0\n"
        yield client


@pytest.mark.parametrize("tool", ["kubectl", "oc"])
def test_each_command_opens_and_closes_a_tunnel_on_a_free_port(job, kubernetes, tool):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        _, occupied_port = listener.getsockname()
        settings = create_cluster_settings({"tool": tool, "local-port": occupied_port})
        app = job("print('forwarded')", clusters=settings)
        assert app.run_cli("submit", env=kubernetes.env).ok.stdout == "forwarded\n"
    assert app.run_cli("status", "--json", env=kubernetes.env).json["status"] == "SUCCEEDED"
    assert not find_tunnel_pids()


@pytest.mark.parametrize("fault", ["connection dropped", "kubectl killed"])
def test_tunnel_restarts_without_losing_output(job, kubernetes, fault):
    with follow_counter_job(job, kubernetes) as client:
        if fault == "connection dropped":
            kubernetes.kubelet.drop_connections()
        else:
            os.kill(max(find_tunnel_pids()), signal.SIGKILL)
        assert client.stdout.read() == "".join(f"{n}\n" for n in range(1, 40))
        assert client.wait() == 0
    wait_until(lambda: not find_tunnel_pids())


def test_tunnel_exits_when_rayjob_is_killed(job, kubernetes):
    with follow_counter_job(job, kubernetes) as client:
        client.kill()
    wait_until(lambda: not find_tunnel_pids())


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"context": "wrong"}, "logged in"),
        ({"service": "missing"}, 'services "missing" not found'),
        ({"port": 1}, "service port 1"),
    ],
)
def test_kubectl_error_is_reported_with_a_fix(project, kubernetes, overrides, expected_message):
    app = project(clusters=create_cluster_settings(overrides))
    app.run_cli("list", env=kubernetes.env).assert_failed(125, expected_message, "fix:")
