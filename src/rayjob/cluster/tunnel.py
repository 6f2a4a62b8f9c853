"""A `kubectl port-forward` process that starts on demand and restarts after it exits."""

import queue
import re
import shutil
import subprocess
import threading
import time
from contextlib import suppress
from typing import IO

from rayjob import progress
from rayjob.cluster import watchdog
from rayjob.cluster.endpoint import Endpoint, is_port_free
from rayjob.config.model import PortForward
from rayjob.errors import ClusterError, ConfigError, UnreachableError

_START_TIMEOUT_SECONDS = 30
_FORWARDING_LINE = re.compile(r"Forwarding from 127\.0\.0\.1:(\d+)")
_FIXES_BY_PATTERN = {
    "logged in|Unauthorized|Username|system:anonymous": "log in to the Kubernetes cluster",
    "Forbidden": "request permission to get services and pods, and to create pods/portforward",
    "NotFound|service port": "check `namespace`, `service` and `port` in `port-forward`",
    "not running": "wait until the Ray head's pod is running",
}

_LineQueue = queue.Queue[str | None]
"""Lines of a process's output, followed by None at its end."""


class Tunnel(Endpoint):
    """A dashboard that is reached through a forwarded local port."""

    bypasses_proxy = True

    def __init__(self, settings: PortForward) -> None:
        if not settings.namespace or not settings.service:
            raise ConfigError("`port-forward` is incomplete", "set `namespace` and `service`")
        self._settings = settings
        self._tool = _find_tool(settings)
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()
        self._is_closed = False

    def get_url(self) -> str:
        with self._lock:
            if self._is_closed:
                raise ClusterError("the connection was closed", "connect again")
            if self._process is None or self._process.poll() is not None:
                with progress.report_step(f"starting {self._tool} port-forward"):
                    self._url = f"http://127.0.0.1:{self._start_forwarding()}"
            return self._url

    def get_persistent_url(self) -> None:
        return None

    def close(self) -> None:
        self._is_closed = True
        self._stop_forwarding()

    def _start_forwarding(self) -> int:
        """Start the process, and return the local port once it listens."""
        self._stop_forwarding()
        process = watchdog.start_process(self._build_command(), subprocess.PIPE)
        self._process = process
        lines: _LineQueue = queue.Queue(maxsize=100)
        threading.Thread(target=_drain_output, args=(process.stdout, lines), daemon=True).start()

        deadline = time.monotonic() + _START_TIMEOUT_SECONDS
        reason = "it exited without output"
        try:
            while (line := lines.get(timeout=max(0, deadline - time.monotonic()))) is not None:
                match = _FORWARDING_LINE.search(line)
                if match:
                    return int(match[1])
                reason = line or reason
        except queue.Empty:
            reason = f"no forwarding after {_START_TIMEOUT_SECONDS} s"
        self._stop_forwarding()
        raise UnreachableError(f"{self._tool} port-forward failed: {reason}", self._get_fix(reason))

    def _stop_forwarding(self) -> None:
        process = self._process
        if process:
            self._process = None
            watchdog.stop_process(process)

    def _build_command(self) -> list[str]:
        settings = self._settings
        command = [self._tool, "port-forward", f"--namespace={settings.namespace}"]
        if settings.context:
            command.append(f"--context={settings.context}")
        # Without --address, kubectl continues with IPv6 alone if the IPv4 port is in use.
        command += ["--address=127.0.0.1", f"svc/{settings.service}"]
        if settings.local_port and is_port_free(settings.local_port):
            command.append(f"{settings.local_port}:{settings.port}")
        else:
            command.append(f":{settings.port}")  # kubectl selects the local port.
        return command

    def _get_fix(self, reason: str) -> str:
        for pattern, fix in _FIXES_BY_PATTERN.items():
            if re.search(pattern, reason):
                return fix
        return f"check that `{self._tool} get services` works"


def _find_tool(settings: PortForward) -> str:
    candidates = [settings.tool] if settings.tool else ["kubectl", "oc"]
    for tool in candidates:
        if shutil.which(tool):
            return tool
    raise ClusterError(f"`port-forward` needs {' or '.join(candidates)}", "put it on PATH")


def _drain_output(stream: IO[bytes], lines: _LineQueue) -> None:
    """Read `stream` to its end, and discard the lines that do not fit in `lines`.

    kubectl prints a line for each connection, and blocks if its output is not read.
    """
    with stream:
        for line in stream:
            with suppress(queue.Full):
                lines.put_nowait(line.decode(errors="replace").strip())
    with suppress(queue.Full):
        lines.put_nowait(None)
