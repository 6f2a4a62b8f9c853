"""Finding the exception at the end of a command's output."""

import pytest

from rayjob.node.run.log_writer import find_exception_line

TRACEBACK = 'Traceback (most recent call last):\n  File "a.py", line 1\n'


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        (f"{TRACEBACK}KeyError: 'lr'\n", "KeyError: 'lr'"),
        (f"{TRACEBACK}OSError: a\n{TRACEBACK}app.Stop\nBye: now\n", "app.Stop"),
        (
            f"{TRACEBACK}ray.exceptions.RayTaskError(ValueError): \x1b[36mray::f()\x1b[39m\n  File\nValueError: x",
            "ValueError: x",
        ),
        ("Error: no traceback\n", ""),
    ],
)
def test_exception_line_is_read_from_the_last_traceback(output, expected):
    assert find_exception_line(output.encode()) == expected
