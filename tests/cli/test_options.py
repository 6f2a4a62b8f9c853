"""Conversion of flags to typed options, and of those to a request."""

import inspect
from dataclasses import fields, is_dataclass

import pytest

from rayjob.cli import cli
from rayjob.cli.flags import ArgvCommand
from rayjob.cli.options import FilterOptions, RequestOptions
from rayjob.errors import ConfigError


def parse_settings(**flags):
    return RequestOptions(**flags).to_request().flags


@pytest.mark.parametrize("command", cli.commands.values(), ids=cli.commands)
def test_every_flag_reaches_its_command(command):
    declared_names = {parameter.name for parameter in command.params if parameter.expose_value}
    if isinstance(command, ArgvCommand):
        declared_names.add("argv")
    required_names = set()
    field_names = set()
    for name, parameter in inspect.signature(command.callback).parameters.items():
        if is_dataclass(parameter.annotation):
            field_names |= {field.name for field in fields(parameter.annotation)}
        else:
            required_names.add(name)
    assert declared_names - field_names == required_names


def test_omitted_flags_override_no_setting():
    assert parse_settings() == {}


def test_zero_and_false_override_settings():
    assert parse_settings(num_gpus=0, wait=False) == {"num-gpus": 0, "wait": False}


def test_list_flag_extends_base_setting():
    request = RequestOptions(packages=["six"]).to_request({"packages": ["idna"]})
    assert request.flags == {"packages": ["idna", "six"]}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("data/a.csv", "data/a.csv"),
        ("../m.pt", {"source": "../m.pt", "target": "m.pt"}),
        ("/runs/1/:in", {"source": "/runs/1/", "target": "in"}),
        ("/runs/*.csv", {"source": "/runs/*.csv", "target": "."}),
    ],
)
def test_file_flag_maps_source_to_target(text, expected):
    assert parse_settings(files=[text]) == {"additional-files": [expected]}


def test_metadata_flag_accepts_assignments_and_json():
    settings = parse_settings(metadata=["a=b=c", '{"d": "e"}'])
    assert settings == {"metadata": {"a": "b=c", "d": "e"}}


@pytest.mark.parametrize(("text", "expected"), [("600", 600), ("1.5", 1.5), ("90m", "90m")])
def test_timeout_flag_is_seconds_or_duration(text, expected):
    assert parse_settings(timeout=text) == {"timeout": expected}


@pytest.mark.parametrize(
    ("text", "expected"), [("False", False), ("1", True), ("ca.pem", "ca.pem")]
)
def test_verify_flag_is_boolean_or_path(text, expected):
    assert parse_settings(verify=text) == {"verify": expected}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"env": ["SEED"]}, "--env takes NAME=VALUE"),
        ({"resources": "[1]"}, "--resources is not a JSON object"),
        ({"metadata": ["{team"]}, "--metadata is not a JSON object"),
    ],
)
def test_malformed_value_names_its_flag(flags, message):
    with pytest.raises(ConfigError, match=message):
        parse_settings(**flags)


@pytest.mark.parametrize(
    ("filters", "expected"),
    [
        (FilterOptions(statuses=["FAILED"]), True),
        (FilterOptions(all_users=True), False),
        (FilterOptions(mine=True, all_users=True), True),
    ],
)
def test_filters_match_own_jobs_unless_all_users_is_passed(filters, expected):
    assert filters.to_job_filter(mine_by_default=True).mine is expected
