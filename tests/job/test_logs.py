"""Reading a job's log through a faulty connection."""

import io
import random
import time
import zlib
from types import SimpleNamespace

import pytest

from rayjob import ClusterError
from rayjob.cluster.dashboard import ALL_LINES, LogFileNotFoundError
from rayjob.job.logs import JobLogFiles, LogReader
from rayjob.protocol import channel
from rayjob.protocol.events import JobFinished, encode_event
from rayjob.protocol.job_record import ENTRYPOINT, JobRecord

JOB_ID = "job"
NONCE = "nonce"
LOG_FILE = channel.get_log_file(JOB_ID)
EVENTS_FILE = channel.get_events_file(NONCE)
TAIL_BUFFER_FILE = channel.get_tail_buffer_file(NONCE)


def create_job_record(status):
    metadata = {"rayjob.run": NONCE, "rayjob.submitted": "1"}
    return JobRecord(JOB_ID, status, ENTRYPOINT, node="node", metadata=metadata)


class FakeLogServer:
    """A dashboard that serves one job's files. `inject_fault` may truncate a response, or raise."""

    serves_log_files = True

    def __init__(self, inject_fault=lambda data: data):
        self.files = {}
        self._inject_fault = inject_fault

    def read_log_file(self, node_id, name, lines=ALL_LINES):
        if name not in self.files:
            raise LogFileNotFoundError(name)
        all_lines = io.BytesIO(self.files[name]).readlines()
        selected_lines = all_lines if lines == ALL_LINES else all_lines[-lines:]
        yield self._inject_fault(b"".join(selected_lines))

    def is_node_alive(self, node_id):
        return True

    @property
    def log(self):
        return self.files.get(LOG_FILE, b"")

    def write_output(self, data):
        """Append to the log and the tail buffer, as the launcher does."""
        events_size = len(self.files.get(EVENTS_FILE, b""))
        data_line = channel.TailBufferLine(len(self.log), events_size, data)
        self._append(LOG_FILE, data)
        size_line = channel.TailBufferLine(len(self.log), events_size)
        self._append(TAIL_BUFFER_FILE, data_line.encode() + size_line.encode())

    def finish_job(self):
        event = JobFinished(0, log_size=len(self.log), log_crc=zlib.crc32(self.log))
        self._append(EVENTS_FILE, encode_event(event))
        self.write_output(b"")

    def _append(self, name, data):
        self.files[name] = self.files.get(name, b"") + data


@pytest.fixture(autouse=True)
def _disable_retry_delays(monkeypatch):
    fake_time = SimpleNamespace(monotonic=time.monotonic, sleep=lambda _: None)
    monkeypatch.setattr("rayjob.job.logs.time", fake_time)


@pytest.mark.parametrize("seed", range(40))
def test_each_byte_is_read_exactly_once_despite_random_faults(seed):
    rng = random.Random(seed)

    def inject_fault(data):
        if rng.random() < 0.15:
            raise ClusterError("502")
        if rng.random() < 0.25:
            return data[: rng.randrange(len(data) + 1)]
        return data

    server = FakeLogServer(inject_fault)
    received = io.BytesIO()
    reader = LogReader(JobLogFiles(server, create_job_record("RUNNING")), received.write)
    for _ in range(30):
        for _ in range(rng.choice([0, 1, 1, 40])):
            server.write_output(rng.randbytes(rng.randrange(1, 50)))
        if rng.random() < 0.1:
            server.files.pop(TAIL_BUFFER_FILE, None)
        reader.poll()
        assert server.log.startswith(received.getvalue())

    server.finish_job()
    assert reader.read_remaining(create_job_record("SUCCEEDED")) is True
    assert received.getvalue() == server.log


@pytest.mark.parametrize(
    "job",
    [create_job_record("SUCCEEDED"), JobRecord(JOB_ID, "SUCCEEDED", node="node")],
    ids=["rayjob", "other client"],
)
def test_log_that_a_proxy_always_truncates_is_reported_incomplete(job):
    server = FakeLogServer(lambda data: data[:1000])
    server.write_output(b"".join(b"line %d\n" % number for number in range(1000)))
    server.finish_job()
    reader = LogReader(JobLogFiles(server, job), io.BytesIO().write)
    assert reader.read_remaining() is False


def test_overwritten_log_is_reported_incomplete():
    server = FakeLogServer()
    server.write_output(b"original")
    server.finish_job()
    server.files |= {LOG_FILE: b"replaced", TAIL_BUFFER_FILE: b""}
    reader = LogReader(JobLogFiles(server, create_job_record("SUCCEEDED")), io.BytesIO().write)
    assert reader.read_remaining() is False
