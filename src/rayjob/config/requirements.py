"""Classifies the items of `packages`, which are lines of a requirements file. uv parses them."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from rayjob.config.readers import read_text
from rayjob.errors import ConfigError

COMMAND_LINE_OPTION = re.compile(
    r"--(pre|no-deps|no-cache(-dir)?)"
    r"|--(prerelease|resolution|index-strategy|exclude-newer|torch-backend"
    r"|keyring-provider|trusted-host|allow-insecure-host)[\s=]+\S+"
)
"""The options that uv ignores or rejects in a file, and accepts as arguments."""

_FILE_OPTION = re.compile(
    r"-[rceif].*|--(no-index|require-hashes)"
    r"|--(requirement|constraint|editable|(extra-)?index-url|find-links|(no|only)-binary)[\s=].*"
)
_INCLUDE = re.compile(
    r"(?:(?P<requirements>-r|--requirement)|-c|--constraint)[\s=]*(['\"]?)(?P<path>.+)\2"
)
_SPECIFIER = re.compile(r"[A-Za-z0-9][\w.-]*\s*(\[[^\]]*\])?\s*(@\s*([\w+]+:/)?/.*|[(<>=!~;].*)?")
_FILE_SYNTAX = re.compile(r"\$\{|\s--|^[\w.-]+\.(whl|zip|tar|tgz|tar\.\w+)\b")
_SETTING_OPTION = re.compile(r"(-[if]|--[a-z-]+)[\s=]*(['\"]?)(.+)\2")
_SETTING_KEYS = {
    **dict.fromkeys(("-i", "--index-url"), "index-url"),
    **dict.fromkeys(("-f", "--find-links"), "find-links"),
    **dict.fromkeys(("--trusted-host", "--allow-insecure-host"), "allow-insecure-host"),
    "--extra-index-url": "extra-index-url",
    "--keyring-provider": "keyring-provider",
}
_TRAILING_OPTION = re.compile(r"\s(-[rceif]\b|--(?!hash\b)[a-z][\w-]*)")
_COMMENT = re.compile(r"(?m)(^|[ \t])#.*")


def is_specifier(line: str) -> bool:
    """Return whether `line` means the same in a pyproject.toml as in a requirements file."""
    return bool(_SPECIFIER.fullmatch(line)) and not _FILE_SYNTAX.search(line)


def split_lines(text: str) -> list[str]:
    """Return the logical lines of `text`, without comments."""
    lines = re.sub(r"\\\n|\\\Z", "", _COMMENT.sub("", text)).split("\n")
    return [line.strip() for line in lines if line.strip()]


def expand_variables(line: str) -> str:
    """Replace `${NAME}` as pip and uv do."""
    return re.sub(r"\$\{([A-Z0-9_]+)\}", lambda match: os.environ.get(match[1], match[0]), line)


def list_option_values(lines: Iterable[str], *keys: str) -> list[str]:
    """Return the value of each option in `lines` whose name in uv.toml is one of `keys`."""
    matches = filter(None, map(_SETTING_OPTION.fullmatch, lines))
    return [match[3] for match in matches if _SETTING_KEYS.get(match[1]) in keys]


def expand_includes(
    lines: Iterable[str],
    directory: Path,
    origin: str,
    with_constraints: bool = True,
    parents: tuple[Path, ...] = (),
) -> list[str]:
    """Replace each `-r` line with its file's lines, and by default follow each `-c` with them.

    Raise ConfigError for an option that uv would ignore, or that the nodes would not apply.
    """
    expanded = []
    for line in lines:
        _validate_option(line, origin)
        include = _INCLUDE.fullmatch(line)
        links = list_option_values([line], "find-links")
        if links and os.path.exists(directory / links[0]):
            expanded.append(f"--find-links {(directory / links[0]).absolute()}")
        elif not include or not include["requirements"]:
            expanded.append(line)
        if not include or not (include["requirements"] or with_constraints):
            continue
        name = expand_variables(include["path"])
        if "://" in name:
            raise ConfigError(f"{origin}: `{line}` names a URL", "download the file, and name it")
        path = directory / name
        if path.resolve() in parents:
            raise ConfigError(f"{origin}: `{line}` makes {path} include itself", "remove that line")
        included_lines = split_lines(read_text(path))
        ancestors = (*parents, path.resolve())
        expanded += expand_includes(
            included_lines, path.parent, str(path), with_constraints, ancestors
        )
    return expanded


def _validate_option(line: str, origin: str) -> None:
    # uv would take a second option for a part of the first one's value.
    trailing_option = _TRAILING_OPTION.search(line)
    if trailing_option:
        raise ConfigError(
            f"{origin}: `{trailing_option[1]}` is not at the start of its line",
            "write each option on a line of its own",
        )
    is_supported = _FILE_OPTION.fullmatch(line) or COMMAND_LINE_OPTION.fullmatch(line)
    if line.startswith("-") and not is_supported:
        # A value, such as that of `--proxy`, may be a credential.
        option = re.sub(r"[\s=].*", " ...", line)
        raise ConfigError(
            f"{origin}: the install option `{option}` is not supported",
            "remove it, or set its equivalent in [tool.uv]",
        )
