"""The settings models: units, immutability, import cost and the JSON Schema."""

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError
from support.projects import run_cli
from support.settings import load_project_config

from rayjob import ConfigError
from rayjob.config.model import Settings, ToolSettings, create_json_schema
from rayjob.config.validation import validate_settings
from rayjob.config.value_types import parse_size

SCHEMA = create_json_schema(ToolSettings)
SCHEMA_VALIDATOR = jsonschema.Draft202012Validator(SCHEMA)
SCALARS = st.sampled_from([None, True, 0, -1, 2.5, "", "a", "/a", "4h", "3.12"])
NESTED_KEYS = st.sampled_from(["a", "source", "target", "env", "port"])
VALUES = st.recursive(
    SCALARS,
    lambda children: st.lists(children, max_size=2) | st.dictionaries(NESTED_KEYS, children),
    max_leaves=4,
)


@pytest.mark.parametrize(
    ("unit", "unit_bytes"), [("", 1), ("MB", 10**6), ("GiB", 2**30), ("Ki", 1024)]
)
@given(count=st.integers(0, 10**6))
def test_size_is_converted_to_bytes(unit, unit_bytes, count):
    assert parse_size(f"{count}{unit}") == count * unit_bytes


@pytest.mark.parametrize(
    ("timeout", "expected"), [(5, 5), ("0.5", 0.5), ("90m", 5400), ("4h", 14400), ("1h 30m", 5400)]
)
def test_timeout_is_converted_to_seconds(project, timeout, expected):
    assert load_project_config(project(timeout=timeout)).settings.timeout_seconds == expected


def test_settings_are_frozen():
    with pytest.raises(ValidationError, match="frozen"):
        Settings().wait = False


@pytest.mark.parametrize("arguments", [["--help"], ["submit", "--help"]], ids=" ".join)
def test_help_does_not_import_pydantic(tmp_path, arguments):
    result = run_cli(*arguments, cwd=tmp_path, env={"PYTHONPROFILEIMPORTTIME": "1"}).ok
    assert "rayjob.cli" in result.stderr
    assert "pydantic" not in result.stderr


def test_config_command_prints_a_valid_schema(tmp_path):
    schema = run_cli("config", "--schema", cwd=tmp_path).ok.json
    assert schema == SCHEMA
    jsonschema.Draft202012Validator.check_schema(schema)


def test_schema_accepts_nested_tables():
    cluster = {"port-forward": {"port": 8265}, "env": {"A": "1"}}
    SCHEMA_VALIDATOR.validate({"clusters": {"dev": cluster}, "jobs": {"train": {"extras": ["a"]}}})


@pytest.mark.parametrize(
    "table",
    [
        {"entry-point": "x"},
        {"num-gpus": -1},
        {"jobs": {"train": {"address": "head"}}},
        {"clusters": {"dev": {"port-forward": {"port": 70000}}}},
    ],
    ids=str,
)
def test_schema_rejects_invalid_settings(table):
    assert not SCHEMA_VALIDATOR.is_valid(table)


@given(st.sampled_from(ToolSettings.get_keys()), VALUES)
def test_any_value_is_rejected_with_a_fix_or_matches_the_schema(key, value):
    try:
        settings = validate_settings(ToolSettings, {key: value}, "test")
    except ConfigError as error:
        assert key in error.message
        assert error.fix
    else:
        assert SCHEMA_VALIDATOR.is_valid({key: value})
        assert validate_settings(ToolSettings, settings.to_dict(), "test") == settings
