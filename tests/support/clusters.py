"""Temporary Ray clusters that use only the loopback interface."""

import ctypes
import functools
import json
import os
import re
import secrets
import shutil
import socket
import socketserver
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock
import platformdirs
import pytest

from rayjob.cluster import watchdog
from rayjob.cluster.local import iter_free_ports
from support.projects import EXCLUDE_NEWER, UV, run_command

TEST_CACHE_DIRECTORY = Path(
    os.environ.get("RAYJOB_TEST_CACHE") or platformdirs.user_cache_dir("rayjob-tests")
)
CURRENT_RAY = "2.61.0"
OLDER_RAYS = ["2.52.1", "2.47.1"]
OLDER_RAY_PYTHON = "3.12"
"""The older Rays have no wheels for the Python that runs the tests."""
_PROCESS_LOG_NAME = re.compile(r"(worker-|python-core-).*[-_](?P<pid>\d+)\.(out|err|log)")
_CLONE_NEWNET = 0x40000000
_INHERITED_VARIABLES = ("LANG", "SSL_CERT_FILE", "SSL_CERT_DIR", "UV_SYSTEM_CERTS")
_STARTUP_HOOK = (
    # The launcher runs with -E, and so without the hook.
    "import os, sys; path = os.environ.get('TEST_NODE_STARTUP_FILE'); "
    "path and not sys.flags.ignore_environment and os.path.exists(path) "
    "and exec(open(path).read(), {})\n"
)
_OPTIMIZED_NODE_VARIABLES = {
    # Nothing reads Ray's metrics or its hardware statistics.
    "RAY_enable_metrics_collection": "0",
    "REPORTER_UPDATE_INTERVAL_MS": "600000",
    # The monitor sees the memory of the whole machine, and so of the other tests.
    "RAY_memory_monitor_refresh_ms": "0",
    # Ray marks a killed node dead after five checks, and a stalled one after five timeouts of 10 s.
    "RAY_health_check_period_ms": "1000",
}
_SHARED_MEMORY = Path("/dev/shm")
_MIN_FREE_SHARED_MEMORY_BYTES = 10 * 2**30


def parametrize_ray_versions(*values, older_versions=OLDER_RAYS):
    """Return test parameters `(version, *values)`. One xdist worker starts each older Ray."""
    older = [
        pytest.param(version, *values, marks=[pytest.mark.slow, pytest.mark.xdist_group(version)])
        for version in older_versions
    ]
    return [pytest.param(CURRENT_RAY, *values), *older]


def get_ray_venv(version, *extra_requirements, python=None, parent=TEST_CACHE_DIRECTORY):
    """Return a venv with that Ray and neither pip nor uv. It is cached between runs."""
    if python is None:
        python = find_python(OLDER_RAY_PYTHON) if version in OLDER_RAYS else sys._base_executable
    name = "-".join([version, *extra_requirements, Path(python).resolve().as_posix()])
    venv = parent / "".join(char if char.isalnum() else "_" for char in name)[-90:]
    parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(f"{venv}.lock"):
        if not (venv / "complete").exists():
            run_command(UV, "venv", "--clear", "--python", python, venv)
            requirements = [f"ray[default]=={version}", *extra_requirements]
            run_command(
                UV,
                "pip",
                "install",
                "--exclude-newer",
                EXCLUDE_NEWER,
                "--python",
                venv,
                *requirements,
            )
            (venv / "complete").touch()
    return venv


@functools.cache
def find_python(version):
    """Return the path of that Python, from uv, from those that .ci/run installs, or from pyenv."""
    completed = subprocess.run(
        [UV, "python", "find", "--system", version], capture_output=True, cwd="/"
    )
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    paths = [
        *completed.stdout.decode().splitlines(),
        *TEST_CACHE_DIRECTORY.glob(f"python{version}/bin/python"),
    ]
    paths += pyenv.glob(f"versions/{version}.*/bin/python")
    return paths[0] if paths else pytest.skip(f"run `uv python install {version}`")


def create_python_directory(directory):
    """Return a PATH entry whose default Python is 3.15, and that has the tests' Python too."""
    directory.mkdir()
    for name in ("python", "python3", "python3.15"):
        (directory / name).symlink_to(find_python("3.15"))
    (directory / f"python3.{sys.version_info.minor}").symlink_to(sys._base_executable)
    return str(directory)


def wait_until(condition, timeout=90):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition was not met in time"
        time.sleep(0.1)
    return value


def is_listening(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port), 1):
        return True
    return False


def find_processes(text):
    """Return the IDs of the processes whose command line contains `text`."""
    rows = run_command("ps", "-A", "-ww", "-o", "pid=,args=").splitlines()
    return [int(row.split()[0]) for row in rows if text in row]


def is_running(pid):
    with suppress(OSError):
        return ") Z" not in Path(f"/proc/{pid}/stat").read_text()
    return False


def _can_use_shared_memory():
    """Return whether /dev/shm can hold a cluster's files, whose deletion from a disk takes long."""
    with suppress(OSError, AttributeError):
        status = os.statvfs(_SHARED_MEMORY)
        free_bytes = status.f_bavail * status.f_frsize
        return free_bytes > _MIN_FREE_SHARED_MEMORY_BYTES and not status.f_flag & os.ST_NOEXEC
    return False


def _install_startup_hook(venv):
    (site_packages,) = venv.glob("lib/*/site-packages")
    path = site_packages / "test_node_startup.pth"
    with filelock.FileLock(f"{venv}.lock"):
        if not path.exists() or path.read_text() != _STARTUP_HOOK:
            path.write_text(_STARTUP_HOOK)


class RayCluster:
    """A cluster for tests. With `optimize=False`, it also has an ordinary cluster's CPU cost.

    Containers need `in_memory=False`, as they cannot mount a directory in /dev/shm.
    """

    def __init__(
        self,
        venv,
        *options,
        auth="token",
        env=None,
        prefix=(),
        owner=None,
        optimize=True,
        in_memory=True,
    ):
        self.venv, self._owner, self._optimize = venv, owner, optimize
        if optimize:
            _install_startup_hook(venv)
        in_memory = in_memory and optimize and _can_use_shared_memory()
        parent_directory = _SHARED_MEMORY if in_memory else "/tmp"
        self.directory = Path(tempfile.mkdtemp(prefix="rt", dir=parent_directory))
        self._ports = iter_free_ports()
        self.port, self._gcs_port = next(self._ports), next(self._ports)
        self.url = f"http://127.0.0.1:{self.port}"
        self.token = secrets.token_hex(16) if auth == "token" else None
        self.env = {"RAY_AUTH_TOKEN": self.token or "a-token-that-nobody-asked-for"}
        self.cache_directory = (
            self.directory / f"ray/rayjob-{os.getuid() if owner is None else owner}"
        )
        self._node_env = {"RAY_AUTH_MODE": auth, **(env or {})}
        self._nodes = {}
        role_options = ["--head", "--node-ip-address=127.0.0.1", "--dashboard-host=127.0.0.1"]
        role_options += [f"--temp-dir={self.directory}/ray", f"--dashboard-port={self.port}"]
        role_options += [
            f"--port={self._gcs_port}",
            f"--ray-client-server-port={next(self._ports)}",
        ]
        if optimize:
            role_options.append("--no-monitor")  # The autoscaler, which can add no node here.
        # 0: Ray keeps 127.0.0.1 rather than looking up the machine's outward address.
        head_env = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        self._start_head = lambda: self._start(1, [*role_options, *options], head_env, prefix)
        self._start_head()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()

    def stop(self):
        for number in sorted(self._nodes, reverse=True):
            self.kill_node(number)

    def restart_head(self):
        """Stop every node, and start the head again with the same temporary directory."""
        saved_directory = self.directory.with_suffix(".saved")
        self.directory.rename(saved_directory)  # The head's watchdog would delete it.
        self.stop()
        shutil.rmtree(self.directory, ignore_errors=True)
        saved_directory.rename(self.directory)
        self._start_head()

    def add_worker(self, number, *options, env=None):
        """Start a node on 127.0.0.NUMBER, with the resource `nNUMBER` and its own directories."""
        routes = Path("/proc/thread-self/net/route").read_text().splitlines()[1:]
        assert not routes, "a worker listens on every interface: start it in a network namespace"
        role_options = [
            f"--address=127.0.0.1:{self._gcs_port}",
            f"--node-ip-address=127.0.0.{number}",
        ]
        role_options.append(f"--resources={json.dumps({f'n{number}': 100})}")
        worker_env = {
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",
            "RAYJOB_NODE_CACHE": str(self.get_cache_directory(number)),
        }
        # Ray gives every node the head's temporary directory, and empties a working_dir to unpack it.
        temporary_directory = self.directory / f"temp{number}"
        temporary_directory.mkdir()
        mount = f'mount --bind {temporary_directory} {self.directory}/ray && exec "$@"'
        prefix = ["unshare", "--mount", "sh", "-c", mount, "sh"]
        self._start(number, [*role_options, *options], {**worker_env, **(env or {})}, prefix)

    @contextmanager
    def serve_gcs_on_worker(self, number):
        """Forward the GCS's port on 127.0.0.NUMBER, where a driver on that worker looks for it.

        Ray replaces the head's 127.0.0.1 with the worker's own address.
        """
        gcs_address = ("127.0.0.1", self._gcs_port)

        def copy_data(source, destination):
            with suppress(OSError):
                while data := source.recv(2**16):
                    destination.sendall(data)
                destination.shutdown(socket.SHUT_WR)

        class Forwarder(socketserver.BaseRequestHandler):
            def handle(self):
                with socket.create_connection(gcs_address) as gcs:
                    threading.Thread(
                        target=copy_data, args=(gcs, self.request), daemon=True
                    ).start()
                    copy_data(self.request, gcs)

        address = (f"127.0.0.{number}", self._gcs_port)
        with socketserver.ThreadingTCPServer(address, Forwarder) as server:
            server.daemon_threads = True
            threading.Thread(target=server.serve_forever, daemon=True).start()
            try:
                yield
            finally:
                server.shutdown()

    def get_free_port(self):
        return next(self._ports)

    def get_cache_directory(self, number):
        return self.cache_directory if number == 1 else self.directory / f"cache{number}"

    def kill_node(self, number):
        watchdog.stop_process(self._nodes.pop(number))

    def remove_worker(self, number):
        """Kill a worker and wait until Ray marks it dead, so that Ray schedules no job there."""

        def get_states():
            nodes = self.get_json("/api/v0/nodes")["data"]["result"]["result"]
            return [node["state"] for node in nodes if node["node_ip"] == f"127.0.0.{number}"]

        self.kill_node(number)
        wait_until(lambda: "ALIVE" not in get_states())

    def delete_logs_of_exited_processes(self):
        """Keep the head's log directory small: Ray lists it 50 times a second."""
        for path in (self.directory / "ray/session_latest/logs").iterdir():
            match = _PROCESS_LOG_NAME.fullmatch(path.name)
            if match and not is_running(match["pid"]):
                path.unlink(missing_ok=True)

    def get_json(self, path):
        headers = {"Authorization": f"Bearer {self.token}"} if self.token else {}
        with urllib.request.urlopen(
            urllib.request.Request(self.url + path, headers=headers)
        ) as response:
            return json.load(response)

    def list_jobs(self):
        return [job for job in self.get_json("/api/jobs/") if job["submission_id"]]

    def list_job_ids(self):
        """Compare these and not their count, as an earlier test's system job may still be deleted."""
        return {job["submission_id"] for job in self.list_jobs()}

    def _start(self, number, role_options, env, prefix):
        home = self.directory / f"home{number}"
        agent_port = next(self._ports)
        (home / ".ray").mkdir(parents=True, exist_ok=True)
        (home / ".ray/auth_token").write_text(self.token or "")
        # Without this file the dashboard asks the cloud metadata addresses where it is.
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        if self._optimize:
            startup_file = home / "startup.py"
            shutil.copy(Path(__file__).with_name("node_startup.py"), startup_file)
            Path(f"{startup_file}.socket").unlink(missing_ok=True)
            env = {**_OPTIMIZED_NODE_VARIABLES, "TEST_NODE_STARTUP_FILE": str(startup_file), **env}
        if self._owner is not None:
            run_command("chown", "-R", self._owner, self.directory)
        command = [
            *prefix,
            f"{self.venv}/bin/ray",
            "start",
            "--block",
            "--disable-usage-stats",
        ]
        command += ["--min-worker-port=0", "--max-worker-port=0", "--num-cpus=2"]
        command += [
            "--object-store-memory=200000000",
            f"--dashboard-agent-listen-port={agent_port}",
        ]
        env = {
            **{name: os.environ[name] for name in _INHERITED_VARIABLES if name in os.environ},
            "HOME": str(home),
            "PATH": f"{self.venv}/bin:/usr/bin:/bin",
            "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
            **self._node_env,
            **env,
        }
        log = self.directory / f"node{number}.log"
        with log.open("wb") as output:
            node = watchdog.start_process(
                [*command, *role_options], output, env, str(self.directory) * (number == 1)
            )
        self._nodes[number] = node
        wait_until(
            lambda: (
                node.poll() is not None or (is_listening(agent_port) and is_listening(self.port))
            )
        )
        assert node.poll() is None, "Ray did not start"


@contextmanager
def enter_network_namespace():
    """Move this thread and its future children to a network namespace with only loopback."""
    libc = ctypes.CDLL(None, use_errno=True)
    with open("/proc/thread-self/ns/net") as original_namespace:
        if libc.unshare(_CLONE_NEWNET):
            raise PermissionError(ctypes.get_errno(), "cannot make a network namespace")
        try:
            subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
            yield
        finally:
            libc.setns(original_namespace.fileno(), _CLONE_NEWNET)
