"""Splitting of a job's command into argv, and the kernel's limits on its size."""

import re
import shlex
from collections.abc import Mapping, Sequence

from rayjob.errors import ConfigError

_QUOTED_OR_ESCAPED = re.compile(r"""'[^']*'|"(?:\\.|[^"\\])*"|\\.""", re.DOTALL)
_LINE_CONTINUATION = "\\\n"
_NON_ASCII_SPACE = re.compile(r"[^\S\x00-\x7f]")
_SHELL_OPERATOR = re.compile(r"[|&;<>]+|`|\$\(")
_SHELL_ASSIGNMENT = re.compile(r"\s*\w+=")
# An option, `key=value`, Hydra's `~key`, or argparse's `@file`.
_NON_PROGRAM_ARGUMENT = re.compile(r"[-@]|~[^/]|[\w.+~@:$/\[\]-]+=")

# execve() accepts strings of 128 KiB, and by default 2 MiB in total, of which the node needs some.
_MAX_STRING_BYTES = 128 * 1024 - 1
_MAX_TOTAL_BYTES = 1_500_000
_STRING_OVERHEAD_BYTES = 9  # A pointer and a terminating NUL.


def split_command(command: str) -> list[str]:
    """Split `command` as a POSIX shell would. Raise ValueError if only a shell could run it."""
    single_line = _QUOTED_OR_ESCAPED.sub(
        lambda match: "" if match[0] == _LINE_CONTINUATION else match[0], command
    )
    argv = shlex.split(single_line)
    unquoted_text = _QUOTED_OR_ESCAPED.sub("_", single_line)
    space = _NON_ASCII_SPACE.search(unquoted_text)
    if space:
        raise ValueError(f"replace the space U+{ord(space[0]):04X} with a plain one, or quote it")
    operator = _SHELL_OPERATOR.search(unquoted_text) or _SHELL_ASSIGNMENT.match(unquoted_text)
    if operator:
        # pydantic cannot report a message that contains surrogate escapes.
        quoted_command = shlex.quote(command).encode(errors="backslashreplace").decode()
        raise ValueError(
            f"no shell runs the command, so `{operator[0].strip()}` has no meaning; "
            f"write: sh -c {quoted_command}"
        )
    return argv


def is_command_suffix(argv: Sequence[str]) -> bool:
    """Return whether `argv` starts with an option or an override, and so names no program."""
    return bool(_NON_PROGRAM_ARGUMENT.match(argv[0]))


def validate_exec_size(argv: Sequence[str], env_vars: Mapping[str, str]) -> None:
    """Raise ConfigError if Linux could not start a process with `argv` and `env_vars`."""
    sizes = {}
    for position, argument in enumerate(argv, start=1):
        sizes[f"argument {position} of the command"] = _count_bytes(argument)
    for name, value in env_vars.items():
        sizes[f"the variable {name}"] = _count_bytes(f"{name}={value}")
    if not sizes:
        return

    fix = "pass it in a file, with `additional-files` or `secret-files`"
    largest = max(sizes, key=sizes.__getitem__)
    if sizes[largest] > _MAX_STRING_BYTES:
        raise ConfigError(
            f"{largest} takes {sizes[largest]:,} bytes, and Linux allows {_MAX_STRING_BYTES:,}", fix
        )
    total_bytes = sum(sizes.values()) + _STRING_OVERHEAD_BYTES * len(sizes)
    if total_bytes > _MAX_TOTAL_BYTES:
        raise ConfigError(
            f"the command's {len(argv):,} arguments and {len(env_vars):,} variables take "
            f"{total_bytes:,} bytes, and the limit is {_MAX_TOTAL_BYTES:,}; "
            f"the largest is {largest}",
            fix,
        )


def _count_bytes(text: str) -> int:
    return len(text.encode(errors="surrogateescape"))
