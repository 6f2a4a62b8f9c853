"""Writing the output of a job's command and workers."""

import fnmatch
import io
import os
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rayjob.cluster.dashboard import ClusterNode, LogFileNotFoundError
from rayjob.job.output import OutputFilter, write_all, write_worker_logs
from rayjob.protocol import channel
from rayjob.protocol.job_record import JobRecord

NONCE = "nonce"


@given(
    fragments=st.lists(st.sampled_from([b"a", b"\n", b"b\nc"])),
    last_lines=st.none() | st.integers(0, 4),
    chunk_size=st.integers(1, 9),
)
def test_filter_writes_only_the_requested_command_output(fragments, last_lines, chunk_size):
    command_output = b"".join(fragments)
    log = b"setup output\n" + channel.get_start_marker(NONCE) + command_output
    sink = io.BytesIO()
    output_filter = OutputFilter(NONCE, sink, last_lines)
    for offset in range(0, len(log), chunk_size):
        output_filter.write(log[offset : offset + chunk_size])
    output_filter.close()

    expected_lines = io.BytesIO(command_output).readlines()
    if last_lines is not None:
        expected_lines = expected_lines[max(0, len(expected_lines) - last_lines) :]
    assert sink.getvalue() == b"".join(expected_lines)


@pytest.mark.parametrize("buffering", [0, -1], ids=["raw", "buffered"])
def test_write_all_writes_everything_to_a_non_blocking_stream(buffering):
    data = os.urandom(10**6)
    received = io.BytesIO()
    read_descriptor, write_descriptor = os.pipe()
    os.set_blocking(write_descriptor, False)
    with open(read_descriptor, "rb") as source:
        reader = threading.Thread(target=lambda: received.write(source.read()))
        reader.start()
        with open(write_descriptor, "wb", buffering) as sink:
            write_all(sink, data)
        reader.join()
    assert received.getvalue() == data


class MovingLogServer:
    """A dashboard whose one worker log moves to `old/` after `request_count` requests."""

    def __init__(self, request_count):
        self._remaining_requests = request_count

    def require_log_files(self, purpose):
        pass

    def list_live_nodes(self):
        return [ClusterNode("node", True, {}, "head")]

    def list_log_files(self, node_id, glob):
        return fnmatch.filter([self._get_current_name()], glob)

    def read_log_file(self, node_id, name, lines):
        if name != self._get_current_name():
            raise LogFileNotFoundError(name)
        yield b":job_id:02000000\nprinted\n"

    def _get_current_name(self):
        self._remaining_requests -= 1
        return ("old/" if self._remaining_requests < 0 else "") + "worker-ab-02000000-7.out"


def read_worker_logs(server, last_lines=None):
    sink = io.BytesIO()
    write_worker_logs(server, JobRecord("job", "RUNNING", ray_job_id="02000000"), sink, last_lines)
    return sink.getvalue()


@pytest.mark.parametrize("request_count", range(4))
def test_worker_log_is_written_once_whenever_ray_moves_it(request_count):
    output = read_worker_logs(MovingLogServer(request_count))
    assert output == b"==> worker 7 on head, stdout <==\nprinted\n"


def test_tail_of_zero_lines_writes_no_worker_log():
    assert read_worker_logs(MovingLogServer(9), last_lines=0) == b""
