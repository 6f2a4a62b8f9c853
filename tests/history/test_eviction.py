from concurrent.futures import ThreadPoolExecutor
from random import Random

import pytest

from rayjob import ConfigError
from rayjob.history import index, lookup
from rayjob.protocol.filesystem import TEMPORARY_GLOB


def test_oldest_jobs_are_evicted_first(record_job, measure_history, monkeypatch):
    monkeypatch.setenv("RAYJOB_HISTORY_SIZE", "1MB")
    shared_content = Random("shared").randbytes(200_000)
    for n in range(12):
        files = {"files/shared": shared_content, "files/unique": Random(n).randbytes(150_000)}
        record_job(f"job-{n:02}", files)
        assert measure_history() <= 10**6
    for job_id in ("job-10", "job-11"):
        assert lookup.find_entry(job_id).bundle.entries["files/shared"].read() == shared_content
    with pytest.raises(ConfigError, match="job-00 is no longer in the history"):
        lookup.find_entry("-00")


def test_eviction_removes_the_temporary_record_of_a_killed_submit(record_job, monkeypatch):
    monkeypatch.setenv("RAYJOB_HISTORY_SIZE", "300kB")
    record_job("first", {"files/a": Random(1).randbytes(200_000)})
    temporary_path = index.get_records_directory() / TEMPORARY_GLOB.replace("*", "0")
    temporary_path.touch()
    record_job("second", {"files/a": Random(2).randbytes(200_000)})
    assert not temporary_path.exists()


@pytest.fixture
def oversized_job(record_job, monkeypatch):
    """Record the job `small`, and then the job `large`, which exceeds the size limit."""
    monkeypatch.setenv("RAYJOB_HISTORY_SIZE", "100kB")
    record_job("small", {"files/a": b"a"})
    record_job("large", {"files/a": bytes(200_000)})


def test_oversized_job_is_reported(oversized_job, caplog):
    (warning,) = caplog.get_records("setup")
    assert "cannot record this job" in warning.getMessage()
    assert "RAYJOB_HISTORY_SIZE is 100 kB" in warning.getMessage()


def test_oversized_job_evicts_nothing(oversized_job):
    assert index.is_recorded("small")


def test_oversized_job_is_still_the_latest(oversized_job):
    with pytest.raises(ConfigError, match=r"large could not be recorded .*: its bundle has 200 kB"):
        lookup.find_latest_entry(["app"])


def test_concurrent_submits_leave_every_retained_job_intact(record_job, monkeypatch, caplog):
    monkeypatch.setenv("RAYJOB_HISTORY_SIZE", "1MB")
    shared_files = {f"files/{n}": Random(n).randbytes(100) for n in range(20)}
    job_ids = [f"job-{n:02}" for n in range(40)]

    def record_unique_job(job_id):
        files = {**shared_files, "files/unique": Random(job_id).randbytes(50_000)}
        return record_job(job_id, files).digest

    with ThreadPoolExecutor(20) as pool:
        digests = dict(zip(job_ids, pool.map(record_unique_job, job_ids), strict=True))
    retained_ids = [job_id for job_id in job_ids if index.is_recorded(job_id)]
    assert caplog.text == ""
    assert len(index.list_entries()) == 40
    assert 5 < len(retained_ids) < 40
    for job_id in retained_ids:
        assert lookup.find_entry(job_id).bundle.digest == digests[job_id]
