"""Writes the output of a job's command and workers to a stream."""

import io
import re
import select
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import IO

from rayjob.cluster.dashboard import ALL_LINES, ClusterNode, Dashboard, LogFileNotFoundError
from rayjob.errors import ClusterError, ConfigError, remove_credentials
from rayjob.job.logs import JobLogFiles, LogReader
from rayjob.job.records import NO_END_MESSAGE, StoredRun
from rayjob.progress import log
from rayjob.protocol import channel
from rayjob.protocol.job_record import COMMAND_TAG, JobRecord

_OLD_LOGS_PREFIX = "old/"
"""Ray moves the logs of exited workers there, once it has 200 log files open."""
_RAY_DRIVER_LINE = re.compile(r"Running entrypoint for job |.* -- Runtime env is setting up\.")
_RAY_WORKER_LINE = re.compile(rb"(?m)^:(job_id|task_name|actor_name|task_attempt_\w+):.*\n")


def write_driver_logs(
    cluster: Dashboard, job: JobRecord, sink: IO[bytes], last_lines: int | None
) -> None:
    """Write the command's output so far to `sink`, or only its `last_lines` last lines."""
    _reject_sweep(job)
    attempts = job.counted_attempts or [job]
    if last_lines is not None:
        attempts = [attempt for attempt in attempts if attempt.node][-1:]
    for number, attempt in enumerate(attempts, start=1):
        if not attempt.node:
            continue
        if len(attempts) > 1:
            write_all(sink, f"==> attempt {number} <==\n".encode())
        output = OutputFilter(attempt.launcher_nonce, sink, last_lines)
        is_complete = LogReader(JobLogFiles(cluster, attempt), output.write).read_remaining()
        output.close()
        if is_complete:
            continue
        if attempt is not attempts[-1]:
            log.warning("the node of attempt %d does not serve all of its log", number)
            continue
        raise ClusterError(
            f"the driver's node does not serve all of the log of {job.id}",
            "if that node is alive, check its disk and any proxy in front of the dashboard",
        )


def write_stored_log(run: StoredRun, sink: IO[bytes], last_lines: int | None) -> None:
    """Write the command's output from a store. Raise ClusterError if that lacks some of it."""
    job = run.job
    if not job.get_tag(COMMAND_TAG):
        raise ClusterError(
            f"{run.store_url} has no log of {job.id}: only a manifest's runs store theirs",
            "read it from the job's cluster",
        )
    output = OutputFilter(job.launcher_nonce, sink, last_lines)
    expected_size = run.record.log_size if run.record else None
    size = 0
    for part in run.read_log():
        # Ray may append its own lines to the log after the launcher has exited.
        output.write(part if expected_size is None else part[: max(0, expected_size - size)])
        size += len(part)
    output.close()
    if job.status == "UNKNOWN":
        log.warning("the log may be incomplete: %s", NO_END_MESSAGE)
    elif expected_size is None or size < expected_size:
        raise ClusterError(
            f"{run.store_url} has only the first {size} bytes of the log of {job.id}",
            "check the store's lifecycle rule, and that the Ray pods can write to it",
        )


def _reject_sweep(job: JobRecord) -> None:
    if job.is_sweep:
        raise ConfigError(
            f"{job.id} is a sweep, and each of its points has its own log",
            f"give a point's ID; `rayjob list --sweep {job.id}` shows them",
        )


def write_worker_logs(
    cluster: Dashboard, job: JobRecord, sink: IO[bytes], last_lines: int | None
) -> None:
    """Write the logs of the job's workers, of which Ray forwards only a part to the driver."""
    cluster.require_log_files("reading workers' logs")
    _reject_sweep(job)
    if last_lines == 0:
        return
    nodes = cluster.list_live_nodes()
    runs = job.attempts or [job]
    for ray_job_id in [each for run in runs for each in _list_ray_job_ids(cluster, run, nodes)]:
        for node in nodes:
            for name in _list_worker_logs(cluster, node, ray_job_id):
                pid, _, stream = name.rpartition("-")[2].partition(".")
                header = f"==> worker {pid} on {node.address}, std{stream} <==\n".encode()
                chunks = _read_worker_log(cluster, node, name, last_lines or ALL_LINES)
                _write_worker_log(sink, header, chunks)


class OutputFilter:
    """Splits a job's log: setup output goes to the logger, and the command's output to `sink`.

    With `last_lines`, output is buffered until `flush_backlog`, which writes only that many lines.
    """

    def __init__(self, nonce: str | None, sink: IO[bytes], last_lines: int | None = None) -> None:
        # None once the marker has been read, and for a job that rayjob did not submit.
        self._start_marker = channel.get_start_marker(nonce) if nonce else None
        self._sink = sink
        self._backlog_limit = last_lines
        # The last item is the incomplete line, which is empty after a newline.
        self._backlog: deque[bytes] = deque([b""], maxlen=(last_lines or 0) + 1)
        self._partial_setup_line = b""
        self._setup_failed = False

    def write(self, chunk: bytes) -> None:
        if self._start_marker:
            chunk = self._consume_setup_output(chunk, self._start_marker)
        if self._backlog_limit is None:
            write_all(self._sink, chunk)
        else:
            partial_line = self._backlog.pop() if self._backlog else b""
            self._backlog.extend((partial_line + chunk).split(b"\n"))

    def flush_backlog(self) -> None:
        """Write the buffered lines, and stop buffering."""
        if self._backlog_limit is None:
            return
        if self._backlog_limit > 0:
            lines = list(self._backlog)
            if lines[-1]:  # An incomplete line counts towards the limit.
                lines = lines[-self._backlog_limit :]
            write_all(self._sink, b"\n".join(lines))
        self._backlog_limit = None

    def close(self) -> None:
        self.flush_backlog()
        self._log_setup_line(self._partial_setup_line)

    def _consume_setup_output(self, chunk: bytes, start_marker: bytes) -> bytes:
        """Log the lines before `start_marker`, and return the part of `chunk` after it."""
        data = self._partial_setup_line + chunk
        setup_output, marker, command_output = data.partition(start_marker)
        lines = setup_output.split(b"\n")
        if marker:
            self._start_marker = None
            self._partial_setup_line = b""
        else:
            self._partial_setup_line = lines.pop()
        for line in lines:
            self._log_setup_line(line)
        return command_output

    def _log_setup_line(self, line: bytes) -> None:
        text = remove_credentials(line.decode(errors="replace").rstrip())
        if text.startswith(channel.SETUP_FAILURE_PREFIX):
            self._setup_failed = True
        if not text or _RAY_DRIVER_LINE.match(text) or self._backlog_limit is not None:
            return
        if self._setup_failed:
            kind = "failure"
        elif text.startswith(channel.LAUNCHER_PREFIX):
            kind = "step"
        else:
            kind = "detail"
        log.info("%s", text.removeprefix(channel.LAUNCHER_PREFIX), extra={"from_node": kind})


def write_all(sink: IO[bytes], data: bytes) -> None:
    """Write and flush all of `data`, even if `sink` is non-blocking."""
    if not data:
        return
    remaining = memoryview(data)
    while remaining:
        remaining = remaining[_write_available(sink, bytes(remaining)) :]
        if remaining:
            select.select([], [sink], [])
    while True:
        try:
            sink.flush()
            return
        except BlockingIOError:
            select.select([], [sink], [])


def _write_available(sink: IO[bytes], data: bytes) -> int:
    """Write as much of `data` as `sink` accepts now, and return the number of bytes written."""
    try:
        byte_count: int | None = sink.write(data)
    except BlockingIOError as error:
        return error.characters_written
    if byte_count is not None:
        return byte_count
    # A raw stream returns None if it would block. A user-defined class may never return a count.
    return 0 if isinstance(sink, io.RawIOBase) else len(data)


def _list_ray_job_ids(
    cluster: Dashboard, job: JobRecord, nodes: Iterable[ClusterNode]
) -> list[str]:
    """Return the ID of each driver that the job has started, oldest first."""
    ray_job_ids = {job.ray_job_id} if job.ray_job_id else set()
    if job.run_id:
        glob = channel.get_driver_marker(job.run_id, "*")
        for node in nodes:
            names = cluster.list_log_files(node.id, glob)
            ray_job_ids.update(name.rpartition("-")[2] for name in names)
    # Ray's IDs are the little-endian bytes of a counter.
    return sorted(ray_job_ids, key=lambda ray_job_id: bytes.fromhex(ray_job_id)[::-1])


def _list_worker_logs(cluster: Dashboard, node: ClusterNode, ray_job_id: str) -> list[str]:
    """Return the name of each log once, even if Ray moves it between the two requests."""
    glob = f"worker-*-{ray_job_id}-*"
    names = cluster.list_log_files(node.id, glob)
    names += cluster.list_log_files(node.id, _OLD_LOGS_PREFIX + glob)
    return list({name.removeprefix(_OLD_LOGS_PREFIX): name for name in names}.values())


def _read_worker_log(
    cluster: Dashboard, node: ClusterNode, name: str, lines: int
) -> Iterator[bytes]:
    """Yield the log `name`, also if Ray has moved it since it was listed."""
    try:
        yield from cluster.read_log_file(node.id, name, lines)
    except LogFileNotFoundError:
        moved_name = _OLD_LOGS_PREFIX + name.removeprefix(_OLD_LOGS_PREFIX)
        yield from cluster.read_log_file(node.id, moved_name, lines)


def _write_worker_log(sink: IO[bytes], header: bytes, chunks: Iterable[bytes]) -> None:
    """Write a worker's log without Ray's own lines. `header` precedes it unless it is empty."""
    partial_line = b""
    with suppress(LogFileNotFoundError):
        for chunk in chunks:
            lines, newline, partial_line = (partial_line + chunk).rpartition(b"\n")
            output = _RAY_WORKER_LINE.sub(b"", lines + newline)
            if output:
                write_all(sink, header + output)
                header = b""
    if partial_line:
        write_all(sink, header + partial_line + b"\n")
