"""Formatting of rayjob's own messages."""

import pytest

from rayjob.cli import console
from rayjob.progress import format_names


@pytest.mark.parametrize(
    ("seconds", "expected"),
    [(1.24, "1.2s"), (59.6, "1m00s"), (3599, "59m59s"), (3660, "1h01m"), (48 * 3600, "2d")],
)
def test_duration_uses_largest_units(seconds, expected):
    assert console.format_duration(seconds) == expected


@pytest.mark.parametrize(
    ("names", "total_count", "expected"),
    [("ab", None, "a, b"), ("abc", None, "a, b and 1 more"), ("abc", 9, "a, b and 7 more")],
)
def test_names_beyond_limit_are_counted(names, total_count, expected):
    assert format_names(list(names), 2, total_count) == expected


def test_row_escapes_control_characters_and_aligns_lines(capsys):
    console.print_row("note", "first\x1b[2J\nsecond")
    assert capsys.readouterr().err == "     note  first\\x1b[2J\n           second\n"
