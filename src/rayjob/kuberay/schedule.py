"""Validates a RayCronJob's schedule by the rules of the operator's parser, robfig/cron 3."""

import calendar
import re
import zoneinfo
from typing import NamedTuple

from rayjob.errors import ConfigError

_DESCRIPTOR_PATTERN = (
    r"@(yearly|annually|monthly|weekly|daily|midnight|hourly|every (\d+(\.\d+)?[hms])+)"
)
_RANGE_PATTERN = r"(?:[*?]|(?P<first>\w+)(?:-(?P<last>\w+))?)(?:/(?P<step>\d+))?"
_LEAP_YEAR = 2000


class _Field(NamedTuple):
    label: str
    minimum: int
    maximum: int
    names: str = ""
    """The names of the values from `minimum`, separated by spaces."""


_FIELDS = (
    _Field("minute", 0, 59),
    _Field("hour", 0, 23),
    _Field("day of the month", 1, 31),
    _Field("month", 1, 12, "jan feb mar apr may jun jul aug sep oct nov dec"),
    _Field("day of the week", 0, 6, "sun mon tue wed thu fri sat"),
)


def validate_schedule(schedule: str) -> None:
    """Raise ConfigError if the operator would reject `schedule`, or if it is never due."""
    if "TZ=" in schedule:
        raise ConfigError(f"KubeRay rejects a time zone in `{schedule}`", "use --time-zone")
    if re.fullmatch(_DESCRIPTOR_PATTERN, schedule, re.ASCII):
        return
    try:
        _validate_fields(schedule.split())
    except ValueError as error:
        raise ConfigError(
            f"the schedule `{schedule}` is invalid: {error}",
            "give minute, hour, day, month and day of the week, as in '0 3 * * mon-fri'; "
            "or @hourly, @daily, @weekly, @monthly or '@every 1h30m'",
        ) from None


def validate_time_zone(name: str) -> None:
    known_names = zoneinfo.available_timezones()  # Empty on a machine without the database.
    if not name or (known_names and name not in known_names):
        raise ConfigError(
            f"`{name}` is not a time zone", "give its name in the tz database, as in Europe/Paris"
        )


def _validate_fields(texts: list[str]) -> None:
    if len(texts) != len(_FIELDS):
        raise ValueError(f"it needs {len(_FIELDS)} fields, and has {len(texts)}")
    _, _, days, months, _ = (
        {value for item in text.split(",") for value in _parse_range(item, field)}
        for text, field in zip(texts, _FIELDS, strict=True)
    )
    # A restricted day of the week is an alternative to the day of the month. Without a next time,
    # the operator would consider the schedule overdue, and create RayJobs continuously.
    is_any_weekday = not {"*", "?", "*/1", "?/1"}.isdisjoint(texts[-1].split(","))
    last_day = max(calendar.monthrange(_LEAP_YEAR, month)[1] for month in months)
    if is_any_weekday and min(days) > last_day:
        raise ValueError(f"none of its months has a day {min(days)}")


def _parse_range(text: str, field: _Field) -> range:
    match = re.fullmatch(_RANGE_PATTERN, text, re.ASCII)
    if not match:
        raise ValueError(f"`{text}` is neither a {field.label} nor a range")
    first, last = field.minimum, field.maximum
    if match["first"]:
        first = _parse_value(match["first"], field)
    if match["last"]:
        last = _parse_value(match["last"], field)
    elif match["first"] and not match["step"]:
        last = first
    step = int(match["step"] or 1)
    if first > last or step == 0:
        raise ValueError(f"the range `{text}` is empty")
    return range(first, last + 1, step)


def _parse_value(text: str, field: _Field) -> int:
    names = field.names.split()
    if text.lower() in names:
        return field.minimum + names.index(text.lower())
    if not text.isdigit() or not field.minimum <= int(text) <= field.maximum:
        raise ValueError(
            f"the {field.label} `{text}` is not from {field.minimum} to {field.maximum}"
        )
    return int(text)
