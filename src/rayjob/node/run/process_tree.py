"""Finding, signalling and terminating every process that a command has started."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NoReturn

from .. import process_tag, ray_internals

GRACE_PERIOD_SECONDS = 30
"""The time from SIGTERM to SIGKILL."""
EXIT_DELAY_SECONDS = 1
"""The time that a process such as `tee` gets to exit by itself after the command has."""
_KILL_TIMEOUT_SECONDS = 5
_MIN_POLL_SECONDS = 0.02
_MAX_POLL_SECONDS = 0.25


@dataclass(frozen=True)
class ProcessTree:
    """The processes, other than the caller, in process group `group` or with one of `tags`.

    A subreaper would also adopt the fork server, which other jobs share, and would not see that
    server's forks.
    """

    group: int | None
    tags: frozenset[int]

    def list_pids(self) -> list[int]:
        return [pid for pid in list_pids() if self._is_member(pid)]

    def send_signal(self, signal_number: int) -> bool:
        """Send `signal_number` to each process, and return whether any received it."""
        targets = list(filter(is_running, self.list_pids()))
        if sys.platform != "linux" and self.group:
            targets = [-self.group]  # `kill` takes a group's ID negated.
        delivered = False
        for target in targets:
            with suppress(OSError):
                os.kill(target, signal_number)
                delivered = True
        return delivered

    def has_processes(self) -> bool:
        return self.send_signal(0)

    def terminate(self, delay: float = 0) -> bool:
        """After `delay` seconds send SIGTERM, and after the grace period SIGKILL.

        Return as soon as no process is left, and report whether any had to be signalled.
        """
        if self._wait_until_empty(delay):
            return False
        self.send_signal(signal.SIGTERM)
        if not self._wait_until_empty(GRACE_PERIOD_SECONDS):
            # Repeated, since a process can fork between the listing and the signal.
            self._wait_until_empty(_KILL_TIMEOUT_SECONDS, signal.SIGKILL)
        return True

    def _wait_until_empty(self, timeout: float, signal_number: int = 0) -> bool:
        """Send `signal_number` repeatedly, and return whether all exited within `timeout`."""
        start_time = time.monotonic()
        while self.send_signal(signal_number):
            elapsed = time.monotonic() - start_time
            if elapsed >= timeout:
                return False
            time.sleep(min(max(_MIN_POLL_SECONDS, elapsed / 10), _MAX_POLL_SECONDS))
        return True

    def _is_member(self, pid: int) -> bool:
        with suppress(OSError):
            if os.getpgid(pid) == self.group:
                return True
        return process_tag.read_tag(pid) in self.tags


def list_pids() -> list[int]:
    """Return the IDs of all other processes, or none where there is no /proc."""
    names = os.listdir("/proc") if sys.platform == "linux" else []
    return [int(name) for name in names if name.isdigit() and int(name) != os.getpid()]


def is_running(pid: int) -> bool:
    """Return whether `pid` exists and is not a zombie, which a container's init may never reap."""
    with suppress(IndexError):
        fields = read_stat_fields(pid)
        state = fields[0]
        thread_count = int(fields[17])
        return state != b"Z" or thread_count > 1
    return False


def read_stat_fields(pid: int) -> list[bytes]:
    """Return the fields of /proc/PID/stat from the state on, or none if `pid` does not exist."""
    with suppress(OSError), open(f"/proc/{pid}/stat", "rb") as stat:
        return stat.read().rpartition(b") ")[2].split()
    return []


def find_worker_tags(state_name: str) -> set[int]:
    """Return the tag of each worker of a job that is running, or that has a running descendant."""
    worker_tags = process_tag.get_worker_tags(state_name)
    tags = ((pid, process_tag.read_tag(pid)) for pid in list_pids())
    return {tag for pid, tag in tags if tag is not None and tag in worker_tags and is_running(pid)}


def has_raylet_exited() -> bool:
    """Return whether this node's raylet is known, and no longer runs."""
    raylet_pid = os.environ.get(ray_internals.RAYLET_PID_VARIABLE, "")
    return bool(raylet_pid) and not is_running(int(raylet_pid))


def run_as_container_init(argv: Sequence[str]) -> NoReturn:
    """Run `argv`, forward stop signals to its process tree, and exit after the whole tree.

    The engine signals only a container's first process, and kills the rest when that one exits.
    """
    tag = process_tag.create_tag()
    tree = ProcessTree(os.getpgrp(), frozenset([tag]))
    exit_delay: float = EXIT_DELAY_SECONDS

    def forward_signal(signal_number: int, _: object) -> None:
        nonlocal exit_delay
        # A terminal has already sent Ctrl-C to the command.
        if signal_number != signal.SIGINT or not os.isatty(0):
            exit_delay = float("inf")  # The launcher on the host enforces the deadline.
            tree.send_signal(signal_number)

    for signal_number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(signal_number, forward_signal)
    process_tag.set_tag(tag)
    exit_status = subprocess.call(argv)
    tree.terminate(exit_delay)
    os._exit(128 - exit_status if exit_status < 0 else exit_status)
