"""Runs a command that must not outlive rayjob, even if rayjob receives SIGKILL.

As a script, this file is the watchdog process between rayjob and the command. It kills the command
and all its descendants when its standard input closes, which happens however rayjob exits.
"""

import os
import shutil
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import IO, NamedTuple


class _ProcessInfo(NamedTuple):
    pid: int
    parent_pid: int
    group_id: int


def start_process(
    command: Sequence[str],
    output: int | IO[bytes],
    env: Mapping[str, str] | None = None,
    temporary_directory: str = "",
) -> "subprocess.Popen[bytes]":
    """Start `command` under a watchdog, and return the watchdog process.

    `temporary_directory` is the command's working directory, and is deleted when it exits.
    """
    return subprocess.Popen(
        [sys.executable, "-I", "-S", __file__, temporary_directory, *command],
        stdin=subprocess.PIPE,
        stdout=output,
        stderr=subprocess.STDOUT,
        env=env,
        start_new_session=True,  # rayjob handles Ctrl-C, and may still need the command then.
    )


def stop_process(watchdog: "subprocess.Popen[bytes]") -> None:
    """Kill the command of `watchdog`, and wait until it has exited."""
    assert watchdog.stdin
    watchdog.stdin.close()
    watchdog.wait()


def _run_watchdog(temporary_directory: str, *command: str) -> None:
    child = subprocess.Popen(
        command, stdin=subprocess.DEVNULL, cwd=temporary_directory or None, start_new_session=True
    )
    _wait_for_shutdown(child)
    for group_id in _find_process_groups(child.pid):
        with suppress(OSError):
            os.killpg(group_id, signal.SIGKILL)
    exit_status = child.wait()
    if temporary_directory:
        for _ in range(3):  # A process that is being killed may still create a file.
            shutil.rmtree(temporary_directory, ignore_errors=True)
    os._exit(exit_status & 0xFF)


def _wait_for_shutdown(child: "subprocess.Popen[bytes]") -> None:
    """Block until standard input closes, `child` exits, or SIGTERM arrives."""
    shutdown = threading.Event()

    def wait_for_parent() -> None:
        os.read(0, 1)
        shutdown.set()

    def wait_for_child() -> None:
        child.wait()
        shutdown.set()

    signal.signal(signal.SIGTERM, lambda *_: shutdown.set())
    for target in (wait_for_parent, wait_for_child):
        threading.Thread(target=target, daemon=True).start()
    shutdown.wait()


def _find_process_groups(leader_pid: int) -> set[int]:
    """Return the group of `leader_pid` and those of its descendants.

    Ray starts each worker and driver in a process group of its own.
    """
    processes = _list_processes()
    pids = {leader_pid} | {process.pid for process in processes if process.group_id == leader_pid}
    while True:
        child_pids = {process.pid for process in processes if process.parent_pid in pids}
        if child_pids <= pids:
            break
        pids |= child_pids
    return {leader_pid} | {process.group_id for process in processes if process.pid in pids}


def _list_processes() -> list[_ProcessInfo]:
    try:
        table = subprocess.check_output(["ps", "-A", "-o", "pid=,ppid=,pgid="], text=True)
    except (OSError, subprocess.SubprocessError):
        return []
    return [_ProcessInfo(*map(int, line.split())) for line in table.splitlines()]


if __name__ == "__main__":
    _run_watchdog(*sys.argv[1:])
