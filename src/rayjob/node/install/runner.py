"""Runs a setup command with live output, and kills it if it stops making progress."""

from __future__ import annotations

import os
import select
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from ..errors import TransientSetupError, log_message

NO_TIMEOUT = -1

_POLL_INTERVAL_SECONDS = 0.5
_STATUS_INTERVAL_SECONDS = 10
_READ_SIZE = 65536
_OUTPUT_TAIL_SIZE = 4000
_BYTES_PER_ACTIVITY_UNIT = 100_000


class InstallerKilledError(TransientSetupError):
    """The command was killed by SIGKILL. Unlike after a failure, a retry may succeed."""


class SetupCommandError(TransientSetupError):
    """The command exited with an error."""

    def __init__(self, description: str, output: str, fix: str) -> None:
        super().__init__(f"failed while {description}:\n{output}", fix)


def run_setup_command(
    argv: Sequence[str | Path],
    description: str,
    timeout: float,
    fix: str = "",
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
) -> None:
    """Run `argv`, and copy its output to stderr.

    `description` is a phrase for messages, such as "installing numpy". If `timeout` is positive,
    the command is killed after that many seconds without output, disk writes or CPU use.
    """
    process = subprocess.Popen(
        argv,
        env=env,
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    )
    try:
        output_tail = _forward_output(process, _StallDetector(process.pid, description, timeout))
        exit_status = process.wait()
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
    if exit_status == -signal.SIGKILL:
        raise InstallerKilledError(
            f"the installer was killed while {description}", "check the node's memory"
        )
    if exit_status != 0:
        raise SetupCommandError(description, output_tail.decode(errors="replace").strip(), fix)


class _StallDetector:
    """Tracks when the processes of a session last made progress."""

    def __init__(self, session_id: int, description: str, timeout: float) -> None:
        self._session_id = session_id
        self._description = description
        self._timeout = timeout
        self._last_activity = 0.0
        self._last_progress_time = self._last_message_time = time.monotonic()

    def record_output(self) -> None:
        self._last_progress_time = self._last_message_time = time.monotonic()

    def check_progress(self) -> None:
        """Raise SetupError if the timeout has expired, and log a status line periodically."""
        now = time.monotonic()
        activity = _measure_activity(self._session_id)
        # The total can also decrease, when a process exits.
        if abs(activity - self._last_activity) >= 1:
            self._last_activity = activity
            self._last_progress_time = now
        idle_seconds = now - self._last_progress_time
        if 0 < self._timeout < idle_seconds:
            raise TransientSetupError(
                f"no progress for {self._timeout:g} s while {self._description}",
                "check the node's network and the output above, or raise `setup-timeout`",
            )
        if now - self._last_message_time > _STATUS_INTERVAL_SECONDS:
            log_message(f"still {self._description} (last progress {idle_seconds:.0f} s ago)")
            self._last_message_time = now


def _forward_output(process: subprocess.Popen[bytes], stall_detector: _StallDetector) -> bytes:
    """Copy the output of `process` to stderr until it ends, and return its last bytes."""
    assert process.stdout
    output_tail = b""
    while True:
        readable, _, _ = select.select([process.stdout], [], [], _POLL_INTERVAL_SECONDS)
        if readable:
            chunk = os.read(process.stdout.fileno(), _READ_SIZE)
            if not chunk:
                return output_tail
            # If the disk is full, the command reports that itself.
            with suppress(OSError):
                os.write(2, chunk)
            output_tail = (output_tail + chunk)[-_OUTPUT_TAIL_SIZE:]
            stall_detector.record_output()
        elif process.poll() is not None:
            return output_tail
        else:
            stall_detector.check_progress()


def _measure_activity(session_id: int) -> float:
    """Return the CPU seconds plus the 100 kB units written by the processes of a session.

    This shows the progress of a download or a compiler that prints nothing.
    """
    activity = 0.0
    for stat_path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            # The fields after the process name; see proc_pid_stat(5).
            fields = stat_path.read_text().rpartition(") ")[2].split()
            if int(fields[3]) != session_id:
                continue
            cpu_ticks = sum(map(int, fields[11:15]))
            activity += cpu_ticks / os.sysconf("SC_CLK_TCK")
            bytes_written = int(stat_path.with_name("io").read_text().split()[3])
            activity += bytes_written / _BYTES_PER_ACTIVITY_UNIT
    return activity
