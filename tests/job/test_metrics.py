"""Reading a metric from a JSON result, and ranking by it."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rayjob.errors import ConfigError
from rayjob.job.metrics import (
    Measurement,
    Metric,
    MetricUnavailableError,
    select_best,
    sort_measurements,
)
from rayjob.protocol.job_record import JobRecord


def extract_value(key, content):
    return Metric.parse(f"./m.json:{key}").extract_value(content)


@pytest.mark.parametrize(
    ("key", "content"),
    [
        ("a.b", b'{"a": {"b": 2}}'),
        ("a.b", b'{"a.b": 2.0, "a": {"b": 3}}'),
        ("val/acc:top1", b'{"val/acc:top1": 2}'),
        ("epochs.-1.loss", b'{"epochs": [{"loss": 1}, {"loss": 2}]}'),
        ("a", b'\xef\xbb\xbf{\r\n"a": 2}\r\n'),
        ("a", '{"a": 2}'.encode("utf-16")),
    ],
)
def test_key_selects_a_number(key, content):
    assert extract_value(key, content) == 2


@given(st.lists(st.text("ab.0-/", min_size=1), min_size=1, max_size=4), st.integers())
def test_any_nested_names_can_be_joined_with_dots(names, value):
    document = value
    for name in reversed(names):
        document = {name: document}
    assert extract_value(".".join(names), json.dumps(document).encode()) == value


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b'{"a": NaN}', "a is NaN"),
        (b'{"a": -Infinity}', "a is -Infinity"),
        (b'{"a": "1"}', "a is not a number"),
        (b'{"a": true}', "a is not a number"),
        (b'{"a": null}', "a is not a number"),
        (b'{"b": 1, "c": 2}', "m.json has no a, only b, c"),
        (b'"a"', "m.json has no a"),
        (b'{"a": 1}\n{"a": 2}', "m.json is not JSON"),
        (b"\x80", "m.json is not JSON"),
        (b"", "m.json is not JSON"),
    ],
)
def test_unusable_value_has_a_reason(content, reason):
    with pytest.raises(MetricUnavailableError, match=f"^{reason}$"):
        extract_value("a", content)


@pytest.mark.parametrize("text", ["", "m.json", "m.json:", ":loss"])
def test_metric_needs_a_file_and_a_key(text):
    with pytest.raises(ConfigError, match="FILE:KEY"):
        Metric.parse(text)


@given(
    st.lists(st.tuples(st.sampled_from(["SUCCEEDED", "FAILED"]), st.none() | st.integers(-3, 3))),
    st.booleans(),
)
def test_best_is_the_extreme_of_the_jobs_that_succeeded(outcomes, highest_first):
    measurements = [Measurement(JobRecord("job", status), value) for status, value in outcomes]
    ranking = sort_measurements(measurements, highest_first)
    is_missing = [item.value is None for item in ranking]
    assert is_missing == sorted(is_missing)

    values = [value for status, value in outcomes if status == "SUCCEEDED" and value is not None]
    if values:
        best = select_best(ranking, Metric("m.json", "a"))
        assert best is ranking[0]
        assert best.value == (max if highest_first else min)(values)
    else:
        with pytest.raises(ConfigError):
            select_best(ranking, Metric("m.json", "a"))
