"""The table of `list` in a terminal of 80 columns."""

import sys

import pytest

from rayjob.cli.job_list import format_table
from rayjob.protocol.job_record import JobRecord

COMMAND = "python scripts/train.py --config configs/base.yaml --lr {} --epochs 100"
RATES = ["0.1", "0.01", "0.001"]


def create_sweep(get_metadata=lambda index: {}):
    tags = {"rayjob.user": "alexandra", "rayjob.commit": "a" * 40, "sweep": "learning-rates"}
    return [
        JobRecord(
            f"wordstats-0104-101500-3fa2b{index}",
            "SUCCEEDED",
            COMMAND.format(rate),
            metadata=tags | get_metadata(index),
        )
        for index, rate in enumerate(RATES)
    ]


@pytest.fixture
def format_in_terminal(monkeypatch):
    def format_rows(jobs):
        monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
        monkeypatch.setenv("COLUMNS", "80")
        monkeypatch.setenv("NO_COLOR", "1")
        lines = format_table(jobs, now=600).splitlines()
        assert max(map(len, lines)) <= 80
        return lines[1:]

    return format_rows


def test_differing_arguments_and_full_ids_are_visible(format_in_terminal):
    jobs = create_sweep()
    for line, job, rate in zip(format_in_terminal(jobs), jobs, RATES, strict=True):
        assert line.startswith(job.id)
        assert f"--lr {rate} " in line


def test_differing_user_metadata_and_arguments_are_all_visible(format_in_terminal):
    jobs = create_sweep(lambda index: {"rayjob.user": f"user{index}", "seed": str(index)})
    for index, line in enumerate(format_in_terminal(jobs)):
        expected = {f"3fa2b{index}", f"user{index}", f"seed={index}", RATES[index]}
        assert expected <= set(line.split())


def test_table_that_fits_has_every_column(format_in_terminal):
    job = JobRecord("run", "FAILED", "python a.py", metadata={"rayjob.user": "me", "k": "v"})
    assert format_in_terminal([job]) == ["run  FAILED  10m00s  me    k=v       python a.py"]


def test_nothing_is_omitted_in_a_pipe():
    last_line = format_table(create_sweep(), now=600).splitlines()[-1]
    assert last_line.endswith(f"alexandra  aaaaaaa  sweep=learning-rates  {COMMAND.format(0.001)}")
