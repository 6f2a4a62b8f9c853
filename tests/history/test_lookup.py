import pytest

from rayjob import ConfigError
from rayjob.history import index, lookup


@pytest.fixture(autouse=True)
def _record_jobs(record_job):
    """Two jobs of the project `a`, and two of the project `b` that share an ID."""
    for job_id, project_name in [("a-1", "a"), ("a-2", "a"), ("b-1", "b"), ("b-1", "b")]:
        record_job(job_id, {}, project_name)


def test_latest_job_of_a_project():
    assert lookup.find_latest_entry(["a"]).id == "a-2"


def test_latest_job_of_any_project():
    assert lookup.find_latest_entry(None).id == "b-1"


def test_project_without_jobs_has_no_latest_job():
    with pytest.raises(ConfigError, match="no job of c"):
        lookup.find_latest_entry(["c"])


def test_unique_part_of_an_id_selects_a_job():
    assert lookup.find_entry("2").id == "a-2"


def test_nonce_prefix_selects_one_job_of_a_reused_id():
    nonce = index.list_entries()[2].nonce
    assert lookup.find_entry(f"b-1@{nonce[:6]}").record.plan.spec.nonce == nonce


@pytest.mark.parametrize(
    ("partial_id", "message"),
    [("a-", "2 jobs match"), ("b-1", "b-1@"), ("c", "no job"), ("", "no job")],
)
def test_ambiguous_or_unknown_id_is_rejected(partial_id, message):
    with pytest.raises(ConfigError, match=message):
        lookup.find_entry(partial_id)


def test_is_recorded_requires_the_exact_id():
    assert index.is_recorded("a-1")
    assert not index.is_recorded("-1")


def test_is_recorded_compares_the_nonce():
    assert index.is_recorded("a-1", index.list_entries()[0].nonce)
    assert not index.is_recorded("a-1", "another")
