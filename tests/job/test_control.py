"""Selecting jobs by their IDs."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rayjob import ConfigError
from rayjob.job.control import get_short_id, match_exact_id, match_partial_id
from rayjob.job.plan import generate_job_id

GENERATED_ID = "app-0106-120000-3fa2c1"
JOB_IDS = ["run-10", "nightly-abcdef", GENERATED_ID]


@pytest.mark.parametrize(
    ("query", "expected"), [("ab", "app-2-ab"), ("app", "app"), ("zz", None), ("", None)]
)
def test_partial_id_selects_the_one_job_that_contains_it(query, expected):
    assert match_partial_id(query, ["app-1-aa", "app-2-ab", "app"]) == expected


def test_ambiguous_partial_id_is_rejected():
    with pytest.raises(ConfigError, match="2 jobs match"):
        match_partial_id("-a", ["app-1-aa", "app-2-ab"])


@pytest.mark.parametrize(
    ("query", "expected"),
    [("run-10", "run-10"), (GENERATED_ID, GENERATED_ID), ("3fa2c1", GENERATED_ID), ("other", None)],
)
def test_exact_id_is_the_full_id_or_a_generated_suffix(query, expected):
    assert match_exact_id(query, JOB_IDS) == expected


@pytest.mark.parametrize("query", ["run-1", "3fa2", "a2c1", "120000", "abcdef", "app"])
def test_exact_id_rejects_any_other_substring(query):
    with pytest.raises(ConfigError, match="only a part of"):
        match_exact_id(query, JOB_IDS)


def test_exact_id_rejects_a_suffix_of_two_jobs():
    with pytest.raises(ConfigError, match="2 jobs match"):
        match_exact_id("3fa2c1", [GENERATED_ID, "lib-0107-000000-3fa2c1"])


@given(st.text(), st.none() | st.text(), st.binary(min_size=8, max_size=8).map(bytes.hex))
def test_short_id_of_a_generated_id_is_the_start_of_its_nonce(project_name, job_name, nonce):
    assert get_short_id(generate_job_id(project_name, job_name, nonce)) == nonce[:6]
