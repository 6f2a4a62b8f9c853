"""Parses and validates the parameters of a sweep."""

import math
import os
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence

from rayjob.errors import ConfigError, remove_credentials
from rayjob.protocol import codec
from rayjob.protocol.queue import PLACEHOLDER, Sweep, substitute_values

DEFAULT_MAX_CONCURRENT = 4
_MAX_POINT_COUNT = 10_000
_MAX_PARAMETER_BYTES = 40_000
"""Ray passes them to the controller in one variable, which Linux limits to 128 kB."""
_NAME = re.compile(r"[A-Za-z_][\w.-]*", re.ASCII)
_UNESCAPED_COMMA = re.compile(r"(?<!\\),")
_SHELL = re.compile(r"(a|ba|da|k|z|c|tc|fi)?sh")
_SHELL_COMMAND_FLAG = re.compile(r"-[A-Za-z]*c[A-Za-z]*")
_SHELL_OPTION_FLAG = re.compile(r"[-+][A-Za-z]*[oO][A-Za-z]*")
"""Its next argument names an option, as in `-o pipefail`."""


def parse_sweep_flags(items: Sequence[str]) -> dict[str, list[str]]:
    r"""Parse the values of --sweep, each of which is NAME=V1,V2. `\,` is a comma in a value."""
    parameters = {}
    for item in items:
        name, _, text = item.partition("=")
        values = [value.replace("\\,", ",") for value in _UNESCAPED_COMMA.split(text)]
        if not all(values):
            raise ConfigError(
                f"--sweep {name} has an empty value; is a shell variable unset?",
                f"write --sweep {name or 'NAME'}=V1,V2",
            )
        if name in parameters:
            raise ConfigError(f"--sweep {name} is given twice", f"write {name}=V1,V2 once")
        parameters[name] = values
    return parameters


def create_sweep(parameters: Mapping[str, Iterable[object]], max_concurrent: int | None) -> Sweep:
    """Create a sweep over `parameters`, whose values are converted with `str`."""
    if not parameters:
        raise ConfigError("a sweep needs a parameter", "add one, as in --sweep lr=0.1,0.01")
    if max_concurrent is not None and max_concurrent < 1:
        raise ConfigError(f"`max-concurrent` is {max_concurrent}", "set it to 1 or more")
    grid = {name: _convert_values(name, values) for name, values in parameters.items()}
    sweep = Sweep(grid, max_concurrent or DEFAULT_MAX_CONCURRENT)
    point_count = math.prod(map(len, grid.values()))
    if point_count > _MAX_POINT_COUNT:
        raise ConfigError(
            f"the sweep has {point_count:,} points, and the limit is {_MAX_POINT_COUNT:,}",
            "split it into several sweeps",
        )
    if len(codec.dumps(sweep)) > _MAX_PARAMETER_BYTES:
        raise ConfigError(
            f"the sweep's values exceed {_MAX_PARAMETER_BYTES // 1000} kB",
            "put them in a file, and sweep over an index into it",
        )
    return sweep


def validate_sweep_command(sweep: Sweep, command: Sequence[str]) -> None:
    """Raise ConfigError unless each point has its own command, in which its values stay text."""
    if _list_names(sweep, command[:1]):
        raise ConfigError(
            f"a sweep cannot vary the program, `{command[0]}`", "vary one of its arguments"
        )
    used_names = _list_names(sweep, command)
    for name in sweep.parameters:
        if name not in used_names:
            raise ConfigError(
                f"no argument contains {{{name}}}, so the points would run the same command",
                f"add it after `--`, as in: -- --{name} '{{{name}}}'",
            )
    for name in _list_names(sweep, _find_shell_scripts(command)):
        for value in sweep.parameters[name]:
            if shlex.quote(value) != value:
                raise ConfigError(
                    f"a shell would interpret the value {value!r} of {{{name}}} in its script",
                    f"""pass it as an argument: sh -c 'program "$1"' sh '{{{name}}}'""",
                )
    _reject_assembled_credentials(sweep, command)


def _reject_assembled_credentials(sweep: Sweep, command: Sequence[str]) -> None:
    """Raise ConfigError for a URL whose credentials show only once its parts are joined.

    The command and the values are stored separately, each without the credentials that it has.
    """
    stored_parameters = {
        name: tuple(map(remove_credentials, values)) for name, values in sweep.parameters.items()
    }
    for argument in command:
        template = remove_credentials(argument)
        for text in expand_arguments(Sweep(stored_parameters, 1), [template]):
            if remove_credentials(text) != text:
                raise ConfigError(
                    f"a value would put credentials into `{template}`, and values are stored",
                    "sweep over whole URLs, or pass the credentials in `secrets`",
                )


def expand_arguments(sweep: Sweep | None, command: Sequence[str]) -> list[str]:
    """Return `command` with each argument replaced by all the forms that it takes in `sweep`."""
    if sweep is None:
        return list(command)
    arguments: list[str] = []
    for argument in command:
        grid = Sweep({name: sweep.parameters[name] for name in _list_names(sweep, [argument])}, 1)
        for index in grid.indexes:
            arguments += substitute_values([argument], grid.get_values(index))
    return arguments


def _convert_values(name: str, values: Iterable[object]) -> tuple[str, ...]:
    if not _NAME.fullmatch(name):
        raise ConfigError(
            f"{name!r} cannot name a sweep's parameter",
            "use letters, digits, dots, dashes and underscores, and start with a letter",
        )
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise ConfigError(f"the values of {name} are not a list", f"write [{values!r}]")
    texts = tuple(str(value) for value, _ in zip(values, range(_MAX_POINT_COUNT + 1), strict=False))
    if not texts or any("\0" in text for text in texts):
        raise ConfigError(f"{name} has no values, or one with a NUL character", "fix its values")
    return texts


def _list_names(sweep: Sweep, arguments: Iterable[str]) -> list[str]:
    """Return the parameters of `sweep` that occur in `arguments`."""
    names = {name for argument in arguments for name in PLACEHOLDER.findall(argument)}
    return [name for name in sweep.parameters if name in names]


def _find_shell_scripts(command: Sequence[str]) -> Iterator[str]:
    """Yield each argument that a shell in `command` runs, as in `sh -c SCRIPT`."""
    is_in_shell = expects_script = False
    for previous, argument in zip(["", *command], command, strict=False):
        if is_in_shell and _SHELL_OPTION_FLAG.fullmatch(previous):
            continue
        if expects_script and not argument.startswith(("-", "+")):
            yield argument
            is_in_shell = expects_script = False
        elif is_in_shell and _SHELL_COMMAND_FLAG.fullmatch(argument):
            expects_script = True
        elif _SHELL.fullmatch(os.path.basename(argument)):
            is_in_shell = True
