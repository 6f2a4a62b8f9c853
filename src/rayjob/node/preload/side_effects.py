"""Detects whether a program has done anything that running it again would repeat."""

from __future__ import annotations

import os
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

_EFFECT_EVENTS = frozenset(
    """
    os.chmod os.chown os.fork os.forkpty os.kill os.killpg os.link os.posix_spawn os.remove
    os.rename os.rmdir os.symlink os.system os.truncate os.utime socket.connect socket.sendmsg
    socket.sendto sqlite3.connect subprocess.Popen _posixsubprocess.fork_exec
    """.split()  # noqa: SIM905
)
_OBSERVED_EVENTS = _EFFECT_EVENTS | {"open", "os.mkdir"}
_CACHE_WRITER_PATTERN = re.compile(r"importlib._bootstrap_external|/node/preload/learning.py")


class SideEffectMonitor:
    """Observes this process through audit events, and the kernel's count of its writes."""

    def __init__(self) -> None:
        self._has_effect = not os.path.samestat(os.fstat(0), os.stat(os.devnull))
        self._created_directories: list[str] = []
        self._expected_write_count = _read_write_count()
        self._cpus = os.sched_getaffinity(0)

        # Audit hooks cannot be removed, so this must be fast.
        def observe_event(event: str, arguments: tuple[Any, ...]) -> None:
            if event in _OBSERVED_EVENTS and not self._has_effect:
                self._record_event(event, arguments)

        sys.addaudithook(observe_event)

    def roll_back(self) -> bool:
        """Undo what the program has done outside its memory, and return whether that succeeded."""
        write_count = _read_write_count()
        if self._has_effect or write_count < 0 or write_count != self._expected_write_count:
            return False
        os.sched_setaffinity(0, self._cpus)
        for directory in reversed(self._created_directories):
            with suppress(OSError):  # It was not created, or has bytecode.
                os.rmdir(directory)
        return True

    def _record_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR | os.O_CREAT):
            return
        if _CACHE_WRITER_PATTERN.search(sys._getframe(2).f_code.co_filename):
            # Each file of bytecode or of a profile is written with one call, and then renamed.
            self._expected_write_count += event == "os.rename"
        elif event != "os.mkdir":
            self._has_effect = True
        elif not os.path.exists(arguments[0]):
            self._created_directories.append(os.path.abspath(arguments[0]))


def _read_write_count() -> int:
    """Return the number of write calls of this process, or -1 if the kernel does not count them."""
    with suppress(OSError, IndexError):
        return int(re.findall(r"syscw: (\d+)", Path("/proc/self/io").read_text())[0])
    return -1
