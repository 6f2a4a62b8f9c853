"""Measures the memory and CPU time of the command's processes, and detects out-of-memory kills."""

from __future__ import annotations

import json
import os
import re
import resource
import sys
import threading
import time
from contextlib import suppress

from ...protocol import channel, codec
from ...protocol.events import ResourceUsage
from ...protocol.filesystem import write_atomically
from ..context import JobContext
from .process_tree import ProcessTree, read_stat_fields

_MIN_INTERVAL_SECONDS = 0.1
_MAX_INTERVAL_SECONDS = 2
_MAX_CORE_FRACTION = 0.01
"""Sampling uses at most this part of one core, which takes precedence over the intervals."""
_OOM_WINDOW_SECONDS = 5
"""An out-of-memory kill explains the command's exit only if it is this recent."""
_MAXRSS_UNIT_BYTES = 1 if sys.platform == "darwin" else 1024


class UsageSampler:
    """Samples a process tree in a thread, and writes each sample to the job's channel."""

    def __init__(self, job: JobContext, tree: ProcessTree | None) -> None:
        """Without `tree`, only out-of-memory kills are detected."""
        self._job = job
        self._tree = tree
        self._usage = ResourceUsage()
        self._oom_kill_count = _read_oom_kill_count()
        self._oom_kill_time: float | None = None
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._sample_until_stopped, daemon=True)
        self._thread.start()

    def stop(self) -> bool | None:
        """Stop sampling, and return the value of `JobFinished.out_of_memory`."""
        self._stop_event.set()
        self._thread.join()
        self._poll_oom_kills()
        if self._oom_kill_count is None:
            return None
        if self._oom_kill_time is None:
            return False
        return True if time.monotonic() - self._oom_kill_time < _OOM_WINDOW_SECONDS else None

    def get_final_usage(self, rusage: resource.struct_rusage) -> ResourceUsage | None:
        """Combine the samples with the command's `rusage`, which covers the time between them."""
        if not self._tree:
            return None
        # Until its `exec`, a child has the launcher's memory, and `ru_maxrss` counts that.
        launcher_bytes = _read_sizes("/proc/self/status").get("VmHWM", 0)
        peak_bytes = rusage.ru_maxrss * _MAXRSS_UNIT_BYTES
        if peak_bytes <= launcher_bytes:
            peak_bytes = 0
        cpu_seconds = rusage.ru_utime + rusage.ru_stime
        for tag in self._tree.tags:
            # With `preload`, the command is a proxy. `preload/server.py` writes this for the fork.
            fork_usage_path = self._job.state.directory / f"usage.{tag}"
            with suppress(OSError, ValueError):
                fork_usage = resource.struct_rusage(json.loads(fork_usage_path.read_bytes()))
                peak_bytes = fork_usage.ru_maxrss * _MAXRSS_UNIT_BYTES
                cpu_seconds += fork_usage.ru_utime + fork_usage.ru_stime
        self._publish_usage(0, peak_bytes, cpu_seconds)
        return self._usage

    def _sample_until_stopped(self) -> None:
        start_time = time.monotonic()
        next_sample_time = start_time
        interval = _MIN_INTERVAL_SECONDS
        while not self._stop_event.wait(interval):
            self._poll_oom_kills()
            now = time.monotonic()
            if self._tree and now >= next_sample_time:
                initial_cpu_time = time.thread_time()
                self._sample_tree(self._tree)
                cost_seconds = time.thread_time() - initial_cpu_time
                next_sample_time = now + cost_seconds / _MAX_CORE_FRACTION
            interval = min(max(interval, (now - start_time) / 5), _MAX_INTERVAL_SECONDS)

    def _sample_tree(self, tree: ProcessTree) -> None:
        pids = tree.list_pids()
        statuses = {pid: _read_sizes(f"/proc/{pid}/status") for pid in pids}
        resident_sizes = {pid: status.get("VmRSS", 0) for pid, status in statuses.items()}
        memory_bytes = max(resident_sizes.values(), default=0)
        if not memory_bytes:
            return
        if len(pids) > 1:
            # Forks, such as a data loader's, share pages. PSS counts those once, but is slower.
            proportional_bytes = sum(
                _read_sizes(f"/proc/{pid}/smaps_rollup").get("Pss", 0) for pid in pids
            )
            memory_bytes = max(memory_bytes, proportional_bytes)
        peak_bytes = max(status.get("VmHWM", 0) for status in statuses.values())
        self._publish_usage(memory_bytes, peak_bytes, sum(map(_read_cpu_seconds, pids)))

    def _publish_usage(self, memory_bytes: int, peak_bytes: int, cpu_seconds: float) -> None:
        """Write a sample, in which neither the peak nor the CPU time is below an earlier one."""
        self._usage = ResourceUsage(
            memory_bytes,
            max(memory_bytes, peak_bytes, self._usage.peak_memory_bytes),
            # The total drops when a process exits whose parent is outside the tree.
            max(round(cpu_seconds, 2), self._usage.cpu_seconds),
        )
        with suppress(OSError):
            path = self._job.log_directory / channel.get_usage_file(self._job.run_id)
            write_atomically(path, codec.dumps(self._usage))

    def _poll_oom_kills(self) -> None:
        oom_kill_count = _read_oom_kill_count()
        if oom_kill_count != self._oom_kill_count:
            self._oom_kill_count = oom_kill_count
            self._oom_kill_time = time.monotonic()


def _read_oom_kill_count() -> int | None:
    """Return the number of the kernel's out-of-memory kills since boot, in any cgroup."""
    with suppress(OSError, IndexError), open("/proc/vmstat") as file:
        return int(file.read().partition("\noom_kill ")[2].split()[0])
    return None


def _read_sizes(path: str) -> dict[str, int]:
    """Return the `NAME: SIZE kB` lines of a file in /proc, in bytes."""
    with suppress(OSError), open(path, errors="replace") as file:
        rows = re.findall(r"(?m)^(\w+):\s*(\d+) kB$", file.read())
        return {name: int(size) * 1024 for name, size in rows}
    return {}


def _read_cpu_seconds(pid: int) -> float:
    """Return the user and system time of `pid`, and of the children that it has reaped."""
    return sum(map(int, read_stat_fields(pid)[11:15])) / os.sysconf("SC_CLK_TCK")
