"""The summary that `submit` and `wait` print for a finished job."""

import shlex

import pytest

from rayjob.cli.follow import JobReporter
from rayjob.cli.options import RequestOptions
from rayjob.job.result import build_result
from rayjob.protocol.events import CheckpointsWritten, JobFinished, OutputsCollected
from rayjob.protocol.job_record import JobRecord


@pytest.fixture
def print_summary(capsys):
    """Return a function that returns the summary of a successful job with these events."""

    def print_and_capture(*events, **options):
        result = build_result(JobRecord("job", "SUCCEEDED"), events)
        JobReporter(RequestOptions(cluster="gpu")).print_result(result, **options)
        return capsys.readouterr().err

    return print_and_capture


def test_summary_lists_the_files_of_every_node(print_summary):
    collection = OutputsCollected(files=("log", "model.pt"), file_count=3)
    summary = print_summary(collection, JobFinished(0, files=("log",), file_count=1))
    assert "log, model.pt and 1 more; fetch with: rayjob pull job --cluster gpu\n" in summary
    assert "worker" not in summary


def test_summary_lists_the_driver_files_if_the_collector_listed_none(print_summary):
    summary = print_summary(OutputsCollected(), JobFinished(0, files=("log",), file_count=1))
    assert "wrote  log; fetch with" in summary


@pytest.mark.parametrize("suggest_pull", [True, False])
def test_summary_names_the_files_that_are_only_on_a_worker(print_summary, suggest_pull):
    names = tuple(f"shard{number}" for number in range(20))
    collection = OutputsCollected(uncollected_files=names, uncollected_count=2000)
    summary = print_summary(collection, JobFinished(0), suggest_pull=suggest_pull)
    assert "lost when that node is removed: shard0, shard1, " in summary
    assert "shard9 and 1990 more\n" in summary
    assert "rayjob pull job --cluster gpu\n" in summary
    assert "`outputs`" in summary


def test_summary_says_only_where_checkpoints_in_shared_storage_are(print_summary):
    events = [CheckpointsWritten(f"s3://bucket/run{number}") for number in (0, 0, 1, 2, 3, 4)]
    summary = print_summary(*events, JobFinished(0))
    assert summary.count("wrote checkpoints to s3://bucket/run0\n") == 1
    assert "and to 2 more directories" in summary
    assert "fetch" not in summary


def test_command_that_fetches_checkpoints_quotes_the_path(print_summary):
    path = "/home/ray/it's $HOME; *"
    summary = print_summary(CheckpointsWritten(path, "10.0.0.7"), JobFinished(0))
    argv = shlex.split(summary.partition("fetch with: ")[2].splitlines()[0])
    assert argv[:4] == ["rayjob", "submit", "--resources", '{"node:10.0.0.7": 0.001}']
    assert argv[-7:] == ["--cluster", "gpu", "--", "cp", "-a", path, "ray-checkpoints"]
