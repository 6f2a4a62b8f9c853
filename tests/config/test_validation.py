"""Error messages for invalid settings."""

import os
from decimal import Decimal
from pathlib import Path
from types import MappingProxyType

import pytest
from support.settings import load_project_config

from rayjob import ConfigError
from rayjob.config.model import Settings
from rayjob.config.validation import validate_settings


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (
            {"jobs": {"a": {"numGpus": 1}}},
            r"pyproject.toml: unknown key `tool.rayjob.jobs.a.numGpus`\nfix: did you mean `num-gpus`",
        ),
        ({"clusters": {"a": {"port-forward": {"namespce": "x"}}}}, "did you mean `namespace`"),
        ({"address": "a:8265"}, r"into a \[tool.rayjob.clusters.NAME\]"),
        ({"env": {"THREADS": 1}}, "env.THREADS` has the wrong type\nfix: write text in quotes"),
        ({"additional_files": [{"source": "a"}]}, "additional-files.0` lacks `target`"),
        ({"additional_files": [{"sorce": "a", "target": "a"}]}, "did you mean `source`"),
        ({"additional_files": [{"source": "a", "target": "../a"}]}, "stays inside"),
        ({"entrypoint": "a && b"}, "sh -c 'a && b'"),
        ({"entrypoint": "A=1 b"}, "sh -c"),
        ({"entrypoint": "python 'open"}, "closing quotation"),
        ({"memory": "lots"}, "4GiB"),
        ({"setup_timeout": 0}, "-1 for no limit"),
        ({"runtime_env": {"pip": ["six"]}}, "use `packages`"),
        ({"default_cluster": "prd", "clusters": {"prod": {}}}, "did you mean `prod`"),
    ],
)
def test_error_in_pyproject_names_the_key_and_the_fix(project, settings, expected):
    with pytest.raises(ConfigError, match=expected):
        load_project_config(project(**settings))


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({"timeout": "soon"}, "90m"),
        ({"timeout": 0}, "positive"),
        ({"num-gpus": -1}, "0 or more"),
        ({"num-gpus": float("nan")}, "0 or more"),
        ({"num_gpus": 1}, "did you mean `num-gpus`"),
        ({"preload": ["scikit-learn"]}, "preload.0"),
        ({"container-engine": "dokcer"}, "did you mean `docker`"),
        ({"port-forward": {"port": 70000}}, "1 to 65535"),
        ({"entrypoint": ["a\0"]}, "NUL"),
        ({"entrypoint": "python\u00a0main.py"}, "U.00A0"),
        ({"entrypoint": os.fsdecode(b"cat caf\xe9 | wc")}, "sh -c"),
        ({"env": {"A B": "c"}}, "`env.A B` is not valid\nfix: expected a variable name"),
    ],
)
def test_value_that_violates_a_constraint_is_rejected(values, expected):
    with pytest.raises(ConfigError, match=expected):
        validate_settings(Settings, values, "test")


@pytest.mark.parametrize(
    ("values", "key_path", "expected_type"),
    [
        ({"wait": "true"}, "wait", "true or false"),
        ({"wait": 1}, "wait", "true or false"),
        ({"num-gpus": "1"}, "num-gpus", "a number"),
        ({"num-gpus": True}, "num-gpus", "a number"),
        ({"num-gpus": Decimal(1)}, "num-gpus", "a number"),
        ({"port-forward": {"port": 80.0}}, "port-forward.port", "a whole number"),
        ({"port-forward": "head"}, "port-forward", "a table"),
        ({"extras": ("gpu",)}, "extras", "a list in [brackets]"),
        ({"env": MappingProxyType({})}, "env", "a table"),
        ({"env": {None: "a"}}, "env.None", "text in quotes"),
        ({"env-file": Path("a")}, "env-file", "text in quotes"),
        ({"container-engine": 1}, "container-engine", "text in quotes"),
        ({"timeout": True}, "timeout", "a number or text in quotes"),
        ({"provided": "torch"}, "provided", "a list in [brackets] or true or false"),
        ({"provided": ["torch", 1]}, "provided.1", "text in quotes"),
        ({"secret-files": [1]}, "secret-files.0", "text in quotes or a table"),
        (
            {"secret-files": [{"source": 1, "target": "a"}]},
            "secret-files.0.source",
            "text in quotes",
        ),
    ],
)
def test_value_of_the_wrong_type_is_not_coerced(values, key_path, expected_type):
    with pytest.raises(ConfigError) as error:
        validate_settings(Settings, values, "test")
    assert error.value.message == f"test: `{key_path}` has the wrong type"
    assert error.value.fix == f"write {expected_type}"


def test_error_does_not_quote_a_secret_value(project):
    result = project(secrets=["KEY=hunter2"]).run_cli("config")
    result.assert_failed(2, "secrets.0", "not its value")
    assert "hunter2" not in result.stderr


def test_error_is_not_chained_to_the_pydantic_error_that_has_the_value():
    with pytest.raises(ConfigError) as error:
        validate_settings(Settings, {"secrets": ["KEY=hunter2"]}, "test")
    assert error.value.__context__ is None
