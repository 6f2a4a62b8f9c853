"""Quotes `raylet.err`, where Ray writes why a worker could not start. The job's log is empty."""

import re
from collections.abc import Sequence
from contextlib import suppress

from rayjob.cluster.dashboard import Dashboard, LogFileNotFoundError
from rayjob.errors import ClusterError, remove_credentials
from rayjob.protocol.job_record import JobRecord

_LINE_COUNT = 200
_NATIVE_STACK_FRAME = re.compile(r"\[0x[0-9a-f]+\]")


class RayletErrorLog:
    """The lines that were added to `raylet.err` since a job was first seen PENDING.

    All jobs share that file. Most of its lines have no time, and Ray does not report its size.
    """

    def __init__(self, cluster: Dashboard) -> None:
        self._cluster = cluster
        self._node_id: str | None = None
        self._old_lines: list[str] | None = None
        self._has_started = False

    def start_watching(self, job: JobRecord) -> None:
        """Record the current end of the file on the first call."""
        if self._has_started:
            return
        self._has_started = True
        with suppress(ClusterError):
            head_ids = (node.id for node in self._cluster.list_live_nodes() if node.is_head)
            self._node_id = job.node or next(head_ids, None)
            self._old_lines = self._read_lines()

    def describe_new_errors(self) -> str:
        """Return the last new lines as a suffix for a message, or an empty string."""
        if self._old_lines is None:
            return ""
        try:
            new_lines = remove_overlap(self._old_lines, self._read_lines())
        except ClusterError:
            return ""
        # A native stack trace would displace the message that precedes it.
        lines = [
            line for line in new_lines if line.strip() and not _NATIVE_STACK_FRAME.search(line)
        ]
        excerpt = remove_credentials("\n".join(lines[-12:]).strip())[-2000:]
        return f"\nnew lines in the node's raylet.err:\n{excerpt}" if excerpt else ""

    def _read_lines(self) -> list[str]:
        if not self._node_id:
            return []
        try:
            data = b"".join(self._cluster.read_log_file(self._node_id, "raylet.err", _LINE_COUNT))
        except LogFileNotFoundError:
            return []
        return data.decode(errors="replace").splitlines()


def remove_overlap(old_lines: Sequence[str], lines: Sequence[str]) -> Sequence[str]:
    """Return `lines` without its longest prefix that is a suffix of `old_lines`."""
    for length in range(min(len(old_lines), len(lines)), 0, -1):
        if old_lines[-length:] == lines[:length]:
            return lines[length:]
    return lines
