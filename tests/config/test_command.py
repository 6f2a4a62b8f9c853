"""Splitting of a command, and the limits on its size."""

import os
import shlex
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.settings import load_project_config

from rayjob import ConfigError
from rayjob.config.command import split_command, validate_exec_size
from rayjob.job.secrets import collect_secrets

MAX_ARGUMENT_BYTES = 128 * 1024 - 1
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="the limit is that of Linux")


@given(st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\0")), max_size=5))
def test_splitting_reverses_shell_quoting(arguments):
    argv = ["run", *arguments]
    assert split_command(shlex.join(argv)) == argv


@given(st.text())
def test_splitting_any_text_returns_strings_or_raises_with_a_message(text):
    try:
        argv = split_command(text)
    except ValueError as error:
        assert str(error)
    else:
        assert all(isinstance(argument, str) for argument in argv)


@pytest.mark.parametrize(
    ("request_fields", "expected"),
    [
        ({"flags": {"env": {"BIG": "x" * 400_000}}}, "the variable BIG"),
        ({"flags": {"secrets": ["TOKEN"]}}, "the variable TOKEN"),
        ({"argv": ["echo", "é" * 70_000]}, "argument 2 of the command"),
        ({"argv": ["echo", *["x" * 60] * 30_000]}, "30,001 arguments"),
    ],
)
def test_oversized_value_is_named_but_not_quoted(project, monkeypatch, request_fields, expected):
    monkeypatch.setenv("TOKEN", "hunter2" * 60_000)
    with pytest.raises(ConfigError, match=expected) as error:
        collect_secrets(load_project_config(project(), **request_fields))
    assert "hunter2" not in str(error.value)


def test_many_short_arguments_are_accepted(project):
    argv = ["echo", *map(str, range(30_000))]
    config = load_project_config(project(), argv=argv)
    assert collect_secrets(config).names == []
    assert config.settings.command == argv


def test_bytes_that_are_not_utf_8_are_preserved(project):
    latin_1_text = os.fsdecode(b"caf\xe9")
    flags = {"env": {"A": latin_1_text}}
    config = load_project_config(project(), argv=["echo", latin_1_text], flags=flags)
    assert collect_secrets(config).names == []
    assert config.settings.command == ["echo", latin_1_text]
    assert config.settings.env == {"A": latin_1_text}


@linux_only
def test_longest_argument_that_the_kernel_accepts_is_accepted():
    argv = ["true", "x" * MAX_ARGUMENT_BYTES]
    subprocess.run(argv, check=True)
    validate_exec_size(argv, {})


@linux_only
def test_shortest_argument_that_the_kernel_rejects_is_rejected():
    argv = ["true", "x" * (MAX_ARGUMENT_BYTES + 1)]
    with pytest.raises(OSError, match="too long"):
        subprocess.run(argv)
    with pytest.raises(ConfigError, match="argument 2"):
        validate_exec_size(argv, {})
