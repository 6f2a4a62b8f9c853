"""Background processes that outlive the process that starts them."""

from __future__ import annotations

import os
import signal
import sys
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path

_LOWEST_PRIORITY = 19


def run_detached(
    action: Callable[[], object], log_path: Path, pass_fds: Collection[int] = ()
) -> None:
    """Run `action` in a daemon process, which survives when Ray kills the job or the worker.

    The daemon writes its output to `log_path`. It inherits only the descriptors in `pass_fds`,
    and with them their locks.
    """
    child_pid = os.fork()
    if child_pid:
        os.waitpid(child_pid, 0)
        return
    try:
        os.setsid()
        # Ray kills a process's descendants, so fork again to leave that tree.
        if os.fork() == 0:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            close_descriptors(pass_fds)
            _redirect_standard_streams(log_path)
            action()
    except Exception:
        import traceback

        traceback.print_exc()
    finally:
        os._exit(0)


def set_idle_priority() -> None:
    """Let this process use only CPU time that no other process needs."""
    os.nice(_LOWEST_PRIORITY)
    # That is not enough: Ray's workers have a high nice value too, and Linux may divide CPU time
    # among sessions (autogroups) before it divides it among processes.
    if sys.platform == "linux":
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
            Path("/proc/self/autogroup").write_text(str(_LOWEST_PRIORITY))


def close_descriptors(pass_fds: Collection[int]) -> None:
    """Close all descriptors except the standard streams and `pass_fds`."""
    for descriptor in map(int, os.listdir("/dev/fd")):
        if descriptor > 2 and descriptor not in pass_fds:
            with suppress(OSError):
                os.close(descriptor)


def _redirect_standard_streams(log_path: Path) -> None:
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    try:
        log_descriptor = os.open(log_path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    except OSError:
        log_descriptor = os.open(os.devnull, os.O_WRONLY)
    os.dup2(log_descriptor, 1)
    os.dup2(log_descriptor, 2)
