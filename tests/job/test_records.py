"""Job records: their stored format, and jobs that are restored from them."""

import json

import pytest
from support.projects import REPOSITORY

from rayjob import ClusterError
from rayjob.job import records
from rayjob.protocol import codec
from rayjob.protocol.run_record import Attempt, RunRecord, load_record


def test_record_of_format_1_keeps_every_field():
    data = (REPOSITORY / "tests/data/job-record-1.json").read_bytes()
    assert codec.to_plain(load_record(data, "head")) == json.loads(data)


def test_record_of_a_later_format_is_refused():
    with pytest.raises(ClusterError, match="upgrade rayjob"):
        records._parse_record(b'{"format": 2}', "head")


@pytest.mark.parametrize(
    ("attempt", "expected"),
    [
        (Attempt(ended=2, exit_status=0), ("SUCCEEDED", 0)),
        (Attempt(ended=2, exit_status=-9), ("FAILED", 137)),
        (Attempt(ended=2, exit_status=0, is_stopped=True), ("STOPPED", 143)),
        (Attempt(), ("UNKNOWN", None)),
    ],
)
def test_restored_job_has_the_recorded_status(attempt, expected):
    job = records._restore_job(RunRecord(1, "abcdef+12", "id", "python a.py", attempts=(attempt,)))
    assert (job.status, job.exit_code) == expected
    assert (job.run_id, job.command) == ("abcdef+12", "python a.py")
