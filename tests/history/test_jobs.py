"""`list --history`, and the statuses that it shows."""

import json
import shutil
from random import Random

import pytest
from click.testing import CliRunner
from support.projects import REPOSITORY

import rayjob
from rayjob.cli import cli
from rayjob.history import index, lookup, statuses
from rayjob.protocol.events import CANCELLED_MESSAGE


def run_command(*arguments):
    result = CliRunner().invoke(cli, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def list_history(*arguments):
    return json.loads(run_command("list", "--history", "--json", *arguments).stdout)


def list_ids(*arguments):
    return [job["id"] for job in list_history(*arguments)]


@pytest.fixture(scope="module")
def shared_app(shared_project):
    return shared_project(entrypoint="python main.py")


@pytest.fixture
def submitted(shared_app, dashboard):
    """A job that was submitted and not followed."""
    with dashboard.submit(shared_app, args=["a b"], metadata={"sweep": "a"}) as job:
        yield job


def test_submitted_job_is_listed_as_last_seen_pending(submitted, dashboard):
    result = run_command("list", "--history")
    _, row = result.stdout.splitlines()
    assert row.startswith(f"{submitted.id}  PENDING?  ")
    assert dashboard.url in row
    assert row.endswith("sweep=a   python main.py 'a b'")
    assert "? marks the last status seen" in result.stderr


@pytest.mark.parametrize(
    "fields",
    [
        {"status": "RUNNING"},
        {"status": "SUCCEEDED", "end_time": 1700000000123},
        {"status": "FAILED", "driver_exit_code": -9, "end_time": 1700000000999},
        {"status": "STOPPED", "message": CANCELLED_MESSAGE},
    ],
    ids=lambda fields: fields["status"],
)
def test_list_updates_the_history(submitted, dashboard, fields):
    dashboard.jobs[submitted.id] |= fields
    listed_job = json.loads(run_command("list", "--json", "--address", dashboard.url).stdout)[-1]
    (recorded_job,) = list_history()
    assert recorded_job.pop("final") == (fields["status"] != "RUNNING")
    for key in ("id", "status", "cancelled", "exit_code", "command", "ended"):
        assert recorded_job[key] == listed_job[key]
    assert len(statuses.read_statuses()) == 1  # The cluster also has other tests' jobs.


def test_status_from_the_python_api_is_recorded(submitted, dashboard):
    dashboard.jobs[submitted.id]["status"] = "SUCCEEDED"
    with rayjob.connect(address=dashboard.url) as cluster:
        rayjob.Job(cluster, submitted.id).status()
    result = run_command("list", "--history", "--status", "succeeded")
    assert f"{submitted.id}  SUCCEEDED  " in result.stdout
    assert result.stderr == ""


def test_late_response_does_not_replace_a_final_status(submitted, dashboard):
    for status in ("FAILED", "RUNNING"):
        dashboard.jobs[submitted.id]["status"] = status
        submitted.status()
    assert list_history()[0]["status"] == "FAILED"


def test_later_job_with_the_same_id_does_not_change_the_status(submitted, dashboard):
    dashboard.jobs[submitted.id] |= {"status": "FAILED", "metadata": {"rayjob.run": "other"}}
    submitted.status()
    assert list_history()[0]["status"] == "PENDING"


def test_nonce_from_the_cluster_is_not_used_as_a_path(submitted, dashboard, history_directory):
    dashboard.jobs[submitted.id]["metadata"] = {"rayjob.run": "../escaped"}
    submitted.status()
    assert list(history_directory.glob("escaped*")) == []


def test_filters_select_jobs_before_the_limit(submitted, record_job):
    record_job("second", {})
    record_job("third", {})
    assert list_ids("-n", "2", "--mine") == ["second", "third"]
    assert list_ids("-n", "1", "--metadata", "sweep=a") == [submitted.id]
    assert list_ids("--status", "PENDING") == [submitted.id]


@pytest.mark.slow
def test_cluster_selects_its_jobs(app, dashboard, record_job):
    record_job("elsewhere", {})
    app.update_settings(clusters={"prod": {"address": dashboard.url}})
    job = dashboard.submit(app, cluster="prod")
    assert list_ids("--cluster", "prod") == [job.id]


def test_connection_flag_is_rejected(closed_url):
    result = CliRunner().invoke(cli, ["list", "--history", "--address", closed_url])
    assert result.exit_code == 2
    assert "--cluster NAME" in result.stderr


def test_missing_history_has_no_jobs(history_directory):
    assert list_history() == []
    assert not history_directory.exists()


@pytest.mark.parametrize("content", [b"", b"{", b'{"format": 2}', b'{"format": 99}'])
def test_job_without_a_readable_record_is_listed(record_job, content):
    record_job("job", {})
    index.list_entries()[0].path.write_bytes(content)
    assert list_ids("--mine") == ["job"]


def test_history_of_an_earlier_release_has_unknown_statuses(tmp_path):
    shutil.unpack_archive(REPOSITORY / "tests/data/release-0.2.0.zip", tmp_path)
    (job,) = list_history()
    assert (job["id"], job["status"], job["final"]) == ("id", "UNKNOWN", False)
    assert job["metadata"].items() >= lookup.find_entry("id").record.plan.metadata.items()


def test_eviction_removes_only_the_statuses_of_unlisted_jobs(
    submitted, dashboard, record_job, monkeypatch
):
    (entry,) = index.list_entries()
    dashboard.jobs[submitted.id]["metadata"]["rayjob.run"] = "other"
    submitted.status()
    assert statuses.read_statuses().keys() == {entry.nonce, "other"}
    monkeypatch.setenv("RAYJOB_HISTORY_SIZE", "210kB")
    for seed in range(2):
        record_job(f"large-{seed}", {"files/a": Random(seed).randbytes(200_000)})
    assert not entry.has_record
    assert statuses.read_statuses().keys() == {entry.nonce}
