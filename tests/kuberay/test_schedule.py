"""Schedules and time zones, by the rules of the KubeRay operator."""

from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rayjob.errors import ConfigError
from rayjob.kuberay.schedule import validate_schedule, validate_time_zone


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ("", "has 0"),
        ("0 0 3 * * *", "has 6"),
        ("60 * * * *", "minute `60`"),
        ("0 0 * * 7", "from 0 to 6"),
        ("0 0 0 * *", "from 1 to 31"),
        ("0 0 L * *", "`L`"),
        ("0 0 * mon *", "month `mon`"),
        ("0 0 * * fri-sun", "is empty"),
        ("*/0 * * * *", "is empty"),
        ("0 0 * * 1#2", "`1#2`"),
        ("\N{ARABIC-INDIC DIGIT ONE} * * * *", "neither a minute"),
        ("0 0 30,31 feb *", "has a day 30"),
        ("@reboot", "@daily"),
        ("@every 1d", "@every 1h30m"),
        ("CRON_TZ=UTC 0 3 * * *", "--time-zone"),
    ],
)
def test_invalid_schedule_is_rejected(schedule, expected):
    with pytest.raises(ConfigError) as raised:
        validate_schedule(schedule)
    assert expected in f"{raised.value.message} {raised.value.fix}"


@pytest.mark.parametrize(
    "schedule",
    [
        "* * * * ?",
        "5/15 0-23/2 1,15 JAN-jun Mon-fri",
        "0 0 29 2 *",
        "0 0 31 2 mon",
        "@midnight",
        "@every 1.5h30m",
    ],
)
def test_valid_schedule_is_accepted(schedule):
    assert validate_schedule(schedule) is None


@given(st.lists(st.text("019*?/-,monjan_", min_size=1, max_size=4), min_size=5, max_size=5))
def test_any_schedule_raises_no_other_error(fields):
    with suppress(ConfigError):
        assert validate_schedule(" ".join(fields)) is None


@pytest.mark.parametrize("name", ["", "Paris", "europe/paris"])
def test_unknown_time_zone_is_rejected(name, monkeypatch):
    monkeypatch.setattr("zoneinfo.available_timezones", lambda: {"Europe/Paris"})
    with pytest.raises(ConfigError, match="not a time zone"):
        validate_time_zone(name)
