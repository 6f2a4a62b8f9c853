"""The `local` cluster: a temporary Ray head that communicates only within this machine."""

import os
import random
import secrets
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from rayjob import cache, progress
from rayjob.cluster import watchdog
from rayjob.cluster.endpoint import Endpoint, is_port_free
from rayjob.cluster.python_support import (
    PythonInterpreter,
    explain_missing_ray,
    find_project_python,
)
from rayjob.config.loader import Config
from rayjob.errors import ClusterError
from rayjob.process import find_uv, run_command
from rayjob.protocol.spec import LOCAL_CLUSTER_VARIABLE

_START_TIMEOUT_SECONDS = 120
_TOKEN_FILENAME = "token"
_UNINHERITED_VARIABLES = {
    "PYTHONDONTWRITEBYTECODE",
    "PYTHONPATH",
    "RAY_ADDRESS",
    "RAY_API_SERVER_ADDRESS",
    "RAY_AUTH_TOKEN",
    "RAY_JOB_HEADERS",
    "UV_PROJECT_ENVIRONMENT",
    "UV_PYTHON",
    "VIRTUAL_ENV",
}


class _RayPorts(NamedTuple):
    dashboard: int
    gcs: int
    client_server: int
    dashboard_agent: int


class LocalRay(Endpoint):
    """A single-node cluster that starts on the first call of `get_url`."""

    bypasses_proxy = True
    is_local = True

    def __init__(self, config: Config, ray_version: str | None) -> None:
        self._project_directory = config.directory
        python = find_project_python(config)
        with explain_missing_ray(config, ray_version):
            self._venv = _install_ray(self._project_directory, python, ray_version)
        dist_info = next(self._venv.glob("lib/*/site-packages/ray-*.dist-info"))
        self.ray_version = dist_info.stem.partition("-")[2]
        self.python_version = python.version
        self.token = secrets.token_hex(32)
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()

    def get_url(self) -> str:
        with self._lock:
            if self._process is None:
                self._start_ray()
        return self._url

    def get_persistent_url(self) -> None:
        return None

    def close(self) -> None:
        if self._process:
            watchdog.stop_process(self._process)

    def _start_ray(self) -> None:
        home = self._create_home_directory()
        ports = _RayPorts(*islice(iter_free_ports(), 4))
        command = self._build_command(home, ports)
        env = self._build_environment(home)
        self._url = f"http://127.0.0.1:{ports.dashboard}"

        with tempfile.TemporaryFile() as log_file, progress.report_step("starting a local Ray"):
            self._process = watchdog.start_process(command, log_file, env, str(home))
            if _wait_for_port(ports.dashboard_agent, self._process):
                return
            self.close()
            log_file.seek(0)
            output = log_file.read()[-2000:].decode(errors="replace")
            raise ClusterError(
                f"the local Ray did not start:\n{output}",
                "see Ray's message above, or use a cluster with --address",
            )

    def _create_home_directory(self) -> Path:
        # A socket path is limited to about 100 bytes, and macOS's TMPDIR uses half of them.
        home = Path(tempfile.mkdtemp(prefix="rj", dir="/tmp"))
        (home / _TOKEN_FILENAME).write_text(self.token)
        # Without this file, the dashboard queries the cloud providers' metadata addresses.
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        return home

    def _build_command(self, home: Path, ports: _RayPorts) -> list[str]:
        return [
            f"{self._venv}/bin/python",
            "-m",
            "ray.scripts.scripts",
            "start",
            "--head",
            "--block",
            "--node-ip-address=127.0.0.1",
            "--dashboard-host=127.0.0.1",
            f"--dashboard-port={ports.dashboard}",
            f"--port={ports.gcs}",
            f"--temp-dir={home}/ray",
            f"--ray-client-server-port={ports.client_server}",
            f"--dashboard-agent-listen-port={ports.dashboard_agent}",
            "--min-worker-port=0",
            "--max-worker-port=0",
            "--disable-usage-stats",
        ]

    def _build_environment(self, home: Path) -> dict[str, str]:
        inherited = {
            name: value for name, value in os.environ.items() if name not in _UNINHERITED_VARIABLES
        }
        uv = find_uv()
        uv_cache_directory = run_command(uv, "cache", "dir", cwd=self._project_directory).strip()
        return {
            **inherited,
            "HOME": str(home),
            "PATH": os.pathsep.join([f"{self._venv}/bin", os.environ["PATH"], os.path.dirname(uv)]),
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN_PATH": str(home / _TOKEN_FILENAME),
            # Under `uv run`, Ray's uv hook would apply to the dashboard's connection, and hang it.
            "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
            # With 0, Ray keeps 127.0.0.1 instead of looking up the machine's external address.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            # With usage statistics disabled, Ray still sends one report of that fact.
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
            # Environments, and the files that a job writes, outlive the cluster.
            "RAYJOB_NODE_CACHE": str(cache.get_root() / "node"),
            "RAYJOB_WORK_DIR": str(get_local_jobs_directory()),
            LOCAL_CLUSTER_VARIABLE: "1",
            "UV_CACHE_DIR": os.path.abspath(uv_cache_directory),
        }


def get_local_jobs_directory() -> Path:
    """Return the directory that contains the files of the `local` cluster's jobs."""
    return cache.get_user_directory("data") / "jobs"


def iter_free_ports() -> Iterator[int]:
    """Yield free ports below the ephemeral range, which Ray's other processes use."""
    return filter(is_port_free, random.sample(range(20000, 32000), 1000))


def _wait_for_port(port: int, process: "subprocess.Popen[bytes]") -> bool:
    """Return whether `port` accepts a connection before `process` exits or the timeout expires."""
    deadline = time.monotonic() + _START_TIMEOUT_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True
        time.sleep(0.05)
    return False


def _install_ray(
    project_directory: Path, python: PythonInterpreter, ray_version: str | None
) -> Path:
    """Return a cached virtual environment that has only Ray installed."""
    requirement = f"ray[default]=={ray_version}" if ray_version else "ray[default]"

    def run_uv(*args: str | Path) -> None:
        run_command(find_uv(), *args, cwd=project_directory)

    def create_venv(venv: Path) -> None:
        with progress.report_step(f"installing {requirement} for the local cluster"):
            run_uv("venv", "--relocatable", "--python", python.executable, venv)
            run_uv("pip", "install", "--no-sources", "--python", venv, requirement)

    return cache.get_or_create_directory("local", (python, requirement), create_venv)
