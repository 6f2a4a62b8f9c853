"""Readers for the user's text, TOML, YAML and env files. Each error names the file and cause."""

import os
import re
import subprocess
import sys
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any

import tomli

from rayjob import cache
from rayjob.config.command import validate_exec_size
from rayjob.errors import ConfigError
from rayjob.process import find_uv

# `uv run` sets these itself, regardless of the env file.
_UV_RUN_VARIABLES = {"PATH", "UV", "UV_RUN_RECURSION_DEPTH", "VIRTUAL_ENV"}
_ASSIGNMENT = re.compile(r"(?m)^[ \t]*(?:export[ \t]+)?([A-Za-z_][\w.]*)[ \t]*=")
_UV_PARSE_WARNING = re.compile(r"Failed to parse environment file.*?at position \d+: (.*)")


def read_text(path: Path) -> str:
    """Read a UTF-8 file, dropping a byte-order mark."""
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ConfigError(
            f"{path} is not UTF-8 text ({error.reason})", "save it as UTF-8"
        ) from None
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}", "check the path") from None


def read_toml(path: Path) -> dict[str, Any]:
    return parse_toml(read_text(path), path)


def parse_toml(text: str, path: Path) -> dict[str, Any]:
    """Parse `text`; `path` is used only in error messages."""
    try:
        return tomli.loads(text)
    except tomli.TOMLDecodeError as error:
        raise ConfigError(f"{path} is not valid TOML: {error}", _suggest_toml_fix(error)) from None


def read_yaml(path: Path) -> dict[str, Any]:
    """Read a YAML mapping, rejecting duplicate keys."""
    import yaml

    class UniqueKeyLoader(yaml.SafeLoader):
        # By default PyYAML silently keeps the last of two equal keys.
        def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
            node = super().compose_mapping_node(anchor)
            seen_keys = set()
            for key_node, _ in node.value:
                key = str(key_node.value)
                if key in seen_keys:
                    problem = f"it has `{key}` twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key_node.start_mark)
                seen_keys.add(key)
            return node

    try:
        document = yaml.load(read_text(path), UniqueKeyLoader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        location = f"{path}, line {mark.line + 1}," if mark else path
        reason = getattr(error, "problem", None) or getattr(error, "reason", "")
        raise ConfigError(f"{location} is not valid YAML: {reason}", "fix it") from None
    if document is None:  # The file has only comments.
        return {}
    if not isinstance(document, dict):
        raise ConfigError(f"{path} is not a YAML mapping", "write it as `key: value` lines")
    return document


def read_env_file(
    path: Path, environment: Mapping[str, str] = os.environ, protected_names: Container[str] = ()
) -> dict[str, str]:
    """Return the variables of an env file, as `uv run --env-file` sets them in `environment`.

    `environment` expands `$NAME`, and overrides the file. Raise ConfigError if it replaces a value
    that the file gives to one of `protected_names`.
    """
    text = read_text(path)
    if "\0" in text:
        raise _create_syntax_error(path, text, "\0")

    # uv never overrides a variable that is set, so only an empty environment reveals every name.
    unexpanded = _evaluate_env_file(path, text, {})
    referenced = {
        name: value
        for name, value in environment.items()
        if f"${name}" in text or f"${{{name}" in text
    }

    def evaluate_without(omitted_name: str) -> dict[str, str]:
        inherited = {name: value for name, value in referenced.items() if name != omitted_name}
        return _evaluate_env_file(path, text, inherited) if inherited else unexpanded

    for name, value in unexpanded.items():
        is_overridden = name in protected_names and environment.get(name, value) != value
        if is_overridden and evaluate_without(name)[name] not in ("", environment[name]):
            raise ConfigError(
                f"{name} has one value in {path}, and another in your environment",
                f"to send your environment's, which `uv run` would use, pass --secret {name}; "
                f"to send the file's, run `unset {name}`",
            )

    expanded = evaluate_without("")
    names = [name for name in (*_ASSIGNMENT.findall(text), *unexpanded) if name in unexpanded]
    return {name: environment.get(name, expanded[name]) for name in names}


def _suggest_toml_fix(error: tomli.TOMLDecodeError) -> str:
    """Point out a non-ASCII character, such as a typographic quote, after the error's column."""
    line = error.doc.split("\n")[error.lineno - 1]
    for character in line[error.colno - 1 :]:
        if not character.isascii():
            return f"replace {character!r} (U+{ord(character):04X}) with its plain form"
    return "fix that line"


def _evaluate_env_file(path: Path, text: str, inherited: Mapping[str, str]) -> dict[str, str]:
    """Return the variables named in `text` that a process has under `uv run --env-file`."""
    argv = [find_uv(), "run", "--no-project", "--no-config", "--python", sys.executable]
    argv += ["--cache-dir", str(cache.get_root() / "uv"), "--env-file", "/dev/stdin"]
    argv += ["--", "/usr/bin/env", "-0"]
    result = subprocess.run(argv, input=text.encode(), env=inherited, capture_output=True)
    _check_uv_result(result, path, text)

    env_vars = {}
    for assignment in result.stdout.decode(errors="surrogateescape").split("\0"):
        name, _, value = assignment.partition("=")
        if name and name in text and name not in _UV_RUN_VARIABLES:
            env_vars[name] = value
    return env_vars


def _check_uv_result(result: subprocess.CompletedProcess[bytes], path: Path, text: str) -> None:
    # At an invalid line uv only warns, and ignores the rest. Its warning quotes the secret.
    stderr = result.stderr.decode(errors="replace")
    parse_warning = _UV_PARSE_WARNING.search(stderr)
    if parse_warning:
        raise _create_syntax_error(path, text, parse_warning[1])
    if "environment file" in stderr:
        raise ConfigError(f"uv cannot read {path}", f"see why: uv run --env-file {path} true")
    if result.returncode:
        # The likely cause is a value that is too large for execve().
        parts = _ASSIGNMENT.split(text)
        validate_exec_size([], dict(zip(parts[1::2], parts[2::2], strict=True)))
        raise ConfigError(f"uv cannot read {path}: {stderr.strip()}", "fix what it names")


def _create_syntax_error(path: Path, text: str, fragment: str) -> ConfigError:
    """Create an error that gives the line number of `fragment`, without quoting it."""
    location = str(path)
    for line_number, line in enumerate(text.split("\n"), start=1):
        if fragment.strip() in line and not line.lstrip().startswith("#"):
            location = f"{path}, line {line_number},"
            break
    return ConfigError(
        f"{location} is not NAME=value as uv reads it", "put the value in single quotes"
    )
