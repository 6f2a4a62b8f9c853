"""Reads a job's log and events through the dashboard."""

import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from rayjob.cluster.dashboard import ALL_LINES, Dashboard, LogFileNotFoundError
from rayjob.errors import ClusterError
from rayjob.protocol import channel
from rayjob.protocol.events import Event, JobFinished, decode_event
from rayjob.protocol.job_record import JobRecord

_MAX_FAILED_ATTEMPTS = 12
_END_EVENT_RETRIES = 2
_TAIL_BUFFER_DELAY_SECONDS = 2
"""The time that a launcher may take to create its tail buffer."""
_TAIL_BUFFER_LINE_COUNTS = (1, 16, 256, ALL_LINES)


@dataclass(frozen=True)
class JobLogFiles:
    """The files of a job in its driver's log directory.

    No method retries, and a proxy may truncate any response without an error.
    """

    cluster: Dashboard
    job: JobRecord

    @property
    def has_tail_buffer(self) -> bool:
        return bool(self.job.run_id) and self.cluster.serves_log_files

    def read_log(self, lines: int = ALL_LINES) -> Iterator[bytes]:
        if self.cluster.serves_log_files:
            return self._read_file(channel.get_log_file(self.job.log_id), lines)
        if lines != ALL_LINES:
            return iter([b""])  # The text route cannot return only the last lines.
        output, _ = self._read_text_log()
        return iter([output])

    def read_events(self) -> bytes:
        if self.cluster.serves_log_files:
            return b"".join(self._read_file(channel.get_events_file(self.job.run_id or "")))
        _, events = self._read_text_log()
        return events

    def read_tail_buffer(self, lines: int) -> Iterator[channel.TailBufferLine]:
        partial_line = b""
        for chunk in self._read_file(channel.get_tail_buffer_file(self.job.run_id or ""), lines):
            *complete_lines, partial_line = (partial_line + chunk).split(b"\n")
            yield from map(channel.TailBufferLine.decode, complete_lines)

    def _read_file(self, name: str, lines: int = ALL_LINES) -> Iterator[bytes]:
        if not self.job.node:
            raise LogFileNotFoundError("the job has not started")
        return self.cluster.read_log_file(self.job.node, name, lines)

    def _read_text_log(self) -> tuple[bytes, bytes]:
        return channel.decode_text(self.cluster.get_job_log(self.job.log_id))


class LogReader:
    """Passes each byte of a job's log to `sink` exactly once, and collects the job's events.

    Ray serves a complete file or its last lines, without offsets. So this reads the launcher's tail
    buffer, whose lines have offsets, and rereads the log from its start only if there is no tail
    buffer or the reader is too far behind it. Without a `sink`, only events are read.
    """

    def __init__(
        self,
        files: JobLogFiles,
        sink: Callable[[bytes], object] | None,
        on_event: Callable[[Event], object] = lambda _: None,
    ) -> None:
        self.events: list[Event] = []
        self.end_event: JobFinished | None = None
        self.bytes_read = 0
        self._files = files
        self._sink = sink
        self._on_event = on_event
        self._crc = 0
        self._event_bytes_read = 0
        # The largest file sizes that the tail buffer has reported.
        self._log_size = 0
        self._events_size = 0
        self._was_idle = False
        self._next_reread_time = time.monotonic()
        if files.has_tail_buffer:
            self._next_reread_time += _TAIL_BUFFER_DELAY_SECONDS

    def poll(self) -> bool:
        """Try once to read new output and events, and return whether the tail buffer was read."""
        has_tail_buffer = False
        with suppress(ClusterError):
            has_tail_buffer = self._read_tail_buffer()
        with suppress(ClusterError):
            if has_tail_buffer:
                if self._sink is not None and self.bytes_read < self._log_size:
                    self._reread_throttled(include_events=False)
            elif time.monotonic() >= self._next_reread_time:
                self._reread_throttled(include_events=True)
            if self._has_unread_events:
                self.read_events()
        return has_tail_buffer

    def read_remaining(self, job: JobRecord | None = None) -> bool:
        """Read up to the current end of the log, with retries, and return False if output is lost.

        `job` is a newer record of the job. If it is finished, the end of the log is final.
        """
        if job:
            self._files = replace(self._files, job=job)
        failure_count = 0
        while True:
            initial_offset = self.bytes_read
            with suppress(ClusterError):
                is_complete = self._try_read_remaining(failure_count < _END_EVENT_RETRIES)
                if is_complete is not None:
                    return is_complete
            failure_count = 0 if self.bytes_read > initial_offset else failure_count + 1
            if failure_count > _MAX_FAILED_ATTEMPTS or not self._is_driver_node_alive():
                return self._sink is None
            time.sleep(0.05 * failure_count)

    def read_events(self) -> None:
        """Try once to read new events."""
        data = self._files.read_events()[self._event_bytes_read :]
        complete_lines = data[: data.rfind(b"\n") + 1]
        for line in complete_lines.splitlines(keepends=True):
            self._event_bytes_read += len(line)
            event = decode_event(line)
            if event is None:
                continue
            self.events.append(event)
            if isinstance(event, JobFinished):
                self.end_event = event
            self._on_event(event)

    @property
    def _has_unread_events(self) -> bool:
        return self._event_bytes_read < self._events_size

    def _is_driver_node_alive(self) -> bool:
        node_id = self._files.job.node
        return self._files.cluster.is_node_alive(node_id) if node_id else False

    def _try_read_remaining(self, expect_end_event: bool) -> bool | None:
        """Return whether the output is complete, or None if another attempt may read more."""
        job = self._files.job
        if job.run_id and not self.end_event:
            with suppress(LogFileNotFoundError):
                self._read_tail_buffer()
            with suppress(LogFileNotFoundError):
                self.read_events()
            # The event may never come: a launcher that is killed or out of disk does not write it.
            may_get_end_event = expect_end_event or self._has_unread_events
            if job.is_finished and not self.end_event and may_get_end_event:
                return None
        if self._sink is None:
            return True
        if self.end_event and self.end_event.log_size:
            return self._read_to_final_size(self.end_event)
        return self._read_to_last_line()

    def _read_to_final_size(self, end_event: JobFinished) -> bool | None:
        if self.bytes_read < end_event.log_size:
            with suppress(LogFileNotFoundError):
                self._read_tail_buffer()
        if self.bytes_read < end_event.log_size:
            self._reread_log()
        if self.bytes_read < end_event.log_size:
            return None
        # The checksum is not comparable once lines that Ray appended have been read.
        return self.bytes_read > end_event.log_size or self._crc == end_event.log_crc

    def _read_to_last_line(self) -> bool | None:
        """Read a log of unknown size. A complete response includes the line that was last."""
        last_line = b"".join(self._files.read_log(lines=1))[-1000:]
        if self._reread_log(last_line) and self.bytes_read >= self._log_size:
            return True
        return None

    def _reread_throttled(self, include_events: bool) -> None:
        """Reread the log, for at most a fifth of the elapsed time however long the log is."""
        start_time = time.monotonic()
        if self.bytes_read and start_time < self._next_reread_time:
            return
        if self._sink:
            self._reread_log()
        if include_events and self._files.job.run_id:
            self.read_events()
        self._next_reread_time = start_time + 5 * (time.monotonic() - start_time)

    def _reread_log(self, expected: bytes = b"") -> bool:
        """Read the log from its start, and return whether it contains `expected`."""
        offset = 0
        window = b""
        contains_expected = not expected
        for chunk in self._files.read_log():
            self._consume_chunk(offset, chunk)
            offset += len(chunk)
            if not contains_expected:
                window = window[-len(expected) :] + chunk
                contains_expected = expected in window
        return contains_expected

    def _read_tail_buffer(self) -> bool:
        """Request more and more lines until they reach `bytes_read`; return whether any came."""
        if not self._files.has_tail_buffer:
            return False
        line_counts: tuple[int, ...] = _TAIL_BUFFER_LINE_COUNTS
        if self._sink and not self._was_idle:
            line_counts = line_counts[1:]  # The last line alone has only the file sizes.

        initial_offset = self.bytes_read
        has_lines = False
        for requested_count in line_counts:
            received_count = self._consume_lines(self._files.read_tail_buffer(requested_count))
            has_lines = has_lines or received_count > 0
            is_caught_up = not self._sink or self.bytes_read >= self._log_size
            if is_caught_up or received_count < requested_count:
                break
        self._was_idle = 0 < self.bytes_read == initial_offset
        return has_lines

    def _consume_lines(self, lines: Iterable[channel.TailBufferLine]) -> int:
        """Process lines of the tail buffer, and return their number."""
        line_count = 0
        for line in lines:
            line_count += 1
            self._log_size = max(self._log_size, line.offset + len(line.data))
            self._events_size = max(self._events_size, line.events_size)
            if line.offset <= self.bytes_read:
                self._consume_chunk(line.offset, line.data)
        return line_count

    def _consume_chunk(self, offset: int, chunk: bytes) -> None:
        """Pass the unread part of `chunk`, which starts at `offset` in the log, to the sink."""
        data = chunk[self.bytes_read - offset :]
        # Ray may append its own lines to the log after the launcher has exited.
        if self.end_event and self.end_event.log_size:
            data = data[: max(0, self.end_event.log_size - self.bytes_read)]
        if data and self._sink:
            self.bytes_read += len(data)
            self._crc = zlib.crc32(data, self._crc)
            self._sink(data)
