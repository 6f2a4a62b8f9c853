"""A sweep's flags, its limits, and the substitution of its values."""

import itertools
import random

import pytest

from rayjob.config.sweep import (
    create_sweep,
    expand_arguments,
    parse_sweep_flags,
    validate_sweep_command,
)
from rayjob.errors import ConfigError
from rayjob.protocol import codec
from rayjob.protocol.queue import Sweep, substitute_values

FRAGMENTS = ["a", "1", ",", "=", " ", "{x}", "{y}", "}", "$HOME", "'", '"', "\\1", "\n", "é", ";"]


def generate_value(generator):
    return "".join(generator.choices(FRAGMENTS, k=generator.randint(1, 4)))


@pytest.mark.parametrize("seed", range(20))
def test_every_combination_reaches_the_arguments_unchanged(seed):
    generator = random.Random(seed)
    grid = {name: [generate_value(generator) for _ in range(3)] for name in "xy"}
    flags = [
        f"{name}={','.join(value.replace(',', chr(92) + ',') for value in values)}"
        for name, values in grid.items()
    ]
    sweep = codec.loads(Sweep, codec.dumps(create_sweep(parse_sweep_flags(flags), None)))

    command = ["{x}", "--y={y}", '{"z": {z}}']
    commands = [substitute_values(command, sweep.get_values(index)) for index in sweep.indexes]
    expected = [(x, f"--y={y}", '{"z": {z}}') for x, y in itertools.product(*grid.values())]
    assert commands == expected


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["lr"], "empty value"),
        (["lr=1,,2"], "empty value"),
        (["lr=1", "lr=2"], "twice"),
        (["l r=1"], "cannot name"),
        ([f"{name}={','.join('0123456789')}" for name in "abcde"], "100,000 points"),
        ([f"a={'x' * 50_000}"], "40 kB"),
        ([], "needs a parameter"),
    ],
)
def test_invalid_flags_are_rejected(flags, message):
    with pytest.raises(ConfigError, match=message):
        create_sweep(parse_sweep_flags(flags), None)


@pytest.mark.parametrize(
    ("values", "message"),
    [("abc", "not a list"), (3, "not a list"), ([], "no values"), (itertools.count(), "limit")],
)
def test_invalid_api_values_are_rejected(values, message):
    with pytest.raises(ConfigError, match=message):
        create_sweep({"x": values}, None)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (["train", "--lr", "0.1"], "no argument contains {x}"),
        (["{x}"], "cannot vary the program"),
        (["sh", "-c", "train {x}"], "a shell would interpret"),
        (["env", "A=1", "/bin/bash", "-euc", "train {x}"], "a shell would interpret"),
        (["bash", "-Eec", "train {x}"], "a shell would interpret"),
        (["bash", "-ceuo", "pipefail", "train {x}"], "a shell would interpret"),
        (["bash", "-c", "-o", "pipefail", "train {x}"], "a shell would interpret"),
        (["bash", "-o", "pipefail", "-c", "--", "train {x}"], "a shell would interpret"),
    ],
)
def test_command_that_would_lose_or_interpret_values_is_rejected(command, message):
    with pytest.raises(ConfigError, match=message):
        validate_sweep_command(create_sweep({"x": ["1", "a; b"]}, None), command)


def test_value_may_be_a_url_with_a_password_but_not_a_part_of_one():
    validate_sweep_command(create_sweep({"x": ["pg://alice:hunter2@db"]}, None), ["run", "{x}/t"])
    with pytest.raises(ConfigError, match="would put credentials") as error:
        validate_sweep_command(create_sweep({"x": ["alice:hunter2@db"]}, None), ["run", "pg://{x}"])
    assert "hunter2" not in str(error.value)


def test_shell_may_get_plain_values_in_its_script_and_any_as_arguments():
    sweep = create_sweep({"x": [0.1, 1e-3], "y": ["a; b"]}, None)
    command = ["sh", "-c", 'train {x} "$1"', "sh", "{y}"]
    validate_sweep_command(sweep, command)
    scripts = ['train 0.1 "$1"', 'train 0.001 "$1"']
    assert expand_arguments(sweep, command) == ["sh", "-c", *scripts, "sh", "a; b"]
