"""The types of the settings' values, with their parsers and validators.

A validator's ValueError becomes the `fix` of an error message, so it states what was expected.
"""

import re
from collections.abc import Callable
from math import inf
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, WithJsonSchema
from pydantic_core import PydanticKnownError

from rayjob.config.command import split_command

if TYPE_CHECKING:
    from packaging.specifiers import SpecifierSet

_BYTES_PER_UNIT = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
_BYTES_PER_UNIT |= {"ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}
_SECONDS_PER_UNIT = {"d": 86400, "h": 3600, "m": 60, "s?": 1}
_SIZE_PATTERN = r"(\d+(?:\.\d+)?) ?((?:[kmgt]i?)?)b?"
_DURATION_PATTERN = "".join(rf"(?:(\d+(?:\.\d+)?) ?{unit} ?)?" for unit in _SECONDS_PER_UNIT)


def parse_size(size: int | str) -> int:
    """Convert a size such as "4GiB" to bytes."""
    match = re.fullmatch(_SIZE_PATTERN, str(size).strip().lower())
    if not match:
        raise ValueError('expected a number of bytes, or a size such as "4GiB"')
    number, unit = match.groups()
    return int(float(number) * _BYTES_PER_UNIT[unit])


def parse_duration(duration: float | str) -> float:
    """Convert a duration such as "1h 30m" to seconds."""
    if not isinstance(duration, str):
        seconds = duration
    elif match := re.fullmatch(_DURATION_PATTERN, duration.strip().lower()):
        terms = zip(match.groups("0"), _SECONDS_PER_UNIT.values(), strict=True)
        seconds = sum(float(count) * unit_seconds for count, unit_seconds in terms)
    else:
        seconds = 0
    if not 0 < seconds < inf:
        raise ValueError('expected a positive number of seconds, or a time such as "90m" or "4h"')
    return seconds


def parse_required_version(text: str) -> "SpecifierSet":
    """Parse version specifiers. As in uv, a bare version requires exactly that version."""
    from packaging.specifiers import SpecifierSet

    return SpecifierSet(re.sub(r"(^|,)\s*(?=\d)", r"\1==", text))


def _require(check: Callable[[Any], object]) -> AfterValidator:
    """Create a validator that calls `check` and returns the value unchanged."""

    def validate_value(value: object) -> object:
        check(value)
        return value

    return AfterValidator(validate_value)


def _require_match(pattern: str, expected: str) -> AfterValidator:
    # pydantic's own `pattern` rejects surrogate escapes, and its message shows only the regex.
    def check_match(text: str) -> None:
        if not re.fullmatch(pattern, text, re.DOTALL):
            raise ValueError(f"expected {expected}")

    return _require(check_match)


def _check_number_type(value: object) -> object:
    """Reject what even a strict float converts through `__float__`, such as a Decimal."""
    if not isinstance(value, int | float):
        raise PydanticKnownError("float_type")
    return value


def _check_non_negative(number: float) -> None:
    if not 0 <= number < inf:
        raise ValueError("expected a number, 0 or more")


def _check_port(port: int) -> None:
    if not 1 <= port <= 65535:
        raise ValueError("expected a number, 1 to 65535")


def _check_timeout(seconds: float) -> None:
    if seconds != -1 and not 0 < seconds < inf:
        raise ValueError("expected a positive number of seconds, or -1 for no limit")


def _check_specifiers(text: str) -> None:
    from packaging.specifiers import InvalidSpecifier

    try:
        parse_required_version(text)
    except InvalidSpecifier:
        raise ValueError('expected a version, or specifiers such as ">=0.3,<1"') from None


def _check_no_nul(text: str) -> None:
    # Bytes that are not UTF-8 arrive as surrogate escapes, and reach the job unchanged.
    if b"\0" in text.encode(errors="surrogateescape"):
        raise ValueError("expected text without NUL characters")


def _check_relative_path(text: str) -> None:
    path = PurePosixPath(text)
    if path.is_absolute() or ".." in path.parts:
        raise ValueError("expected a relative path that stays inside the working directory")


Text = Annotated[str, _require(_check_no_nul)]
RelativePath = Annotated[Text, _require(_check_relative_path)]
NodePath = Annotated[str, _require_match(r"/[^\x00]*", "an absolute path on the nodes")]
CommandLine = list[Text] | Annotated[Text, _require(split_command)]
Name = Annotated[
    str, _require_match(r"[^\s\x00-][^\s\x00]*", "a name without spaces or a leading dash")
]
EnvironmentName = Annotated[
    str, _require_match(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}", "letters, digits, - and _")
]
VariableName = Annotated[
    str, _require_match(r"[A-Za-z_][A-Za-z0-9_]*", "a variable name such as HF_TOKEN")
]
SecretName = Annotated[
    str, _require_match(r"[A-Za-z_][A-Za-z0-9_]*\??", "the name of a variable, not its value")
]
ModuleName = Annotated[
    str, _require_match(r"[^\W\d]\w*(\.[^\W\d]\w*)*", "a module's name, as after `import`")
]
StoreUrl = Annotated[
    str, _require_match(r"(s3|gs)://[\w.-]+(/[\w./-]*)?", "an s3:// or gs:// prefix")
]
RayVersion = Annotated[
    str, _require_match(r"\d+\.\d+\.\d+[\w.+]*", 'a full version such as "2.52.1"')
]
RequiredVersion = Annotated[
    Annotated[str, _require(_check_specifiers)] | None,
    Field(description="The rayjob versions that may build and submit jobs."),
]
PythonVersion = Annotated[str, _require_match(r"3\.\d+(\.\d+)?", 'a version such as "3.12"')]
PythonPlatform = Annotated[
    str,
    _require_match(
        r"linux|macos|(x86_64|aarch64)-"
        r"(unknown-linux-(gnu|musl)|apple-darwin|manylinux(2014|_2_\d+))",
        'a Linux or macOS platform as uv spells it, such as "aarch64-manylinux_2_28"',
    ),
]

Number = Annotated[float, BeforeValidator(_check_number_type)]
ResourceAmount = Annotated[
    Number, _require(_check_non_negative), WithJsonSchema({"type": "number", "minimum": 0})
]
ByteCount = Annotated[
    int, _require(_check_non_negative), WithJsonSchema({"type": "integer", "minimum": 0})
]
Port = Annotated[
    int, _require(_check_port), WithJsonSchema({"type": "integer", "minimum": 1, "maximum": 65535})
]
Size = ByteCount | Annotated[str, _require(parse_size)]
Duration = Annotated[Number | str, _require(parse_duration)]
TimeoutSeconds = Annotated[Number, _require(_check_timeout)]
