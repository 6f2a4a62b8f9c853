"""Creating a plan, and the Jobs API request that it produces."""

import json
import os

import pytest

from rayjob.errors import ConfigError
from rayjob.job.patterns import compile_patterns
from rayjob.job.plan import Plan, create_plan
from rayjob.job.secrets import Secrets
from rayjob.protocol import codec
from rayjob.protocol.results import matches_patterns


@pytest.fixture
def plan_job(create_config, create_bundle):
    def plan_job(*argv, secret_values=None, **settings):
        config = create_config(*argv, **settings)
        bundle = create_bundle({"files/a": b"x"})
        plan, _ = create_plan(config, bundle, Secrets(secret_values or {}))
        return plan

    return plan_job


def create_request(plan):
    return plan.create_request(cluster_time=5, node_count=1)


def test_stored_plan_round_trips_and_produces_the_same_request(plan_job):
    settings = {"env": {"A": "$b"}, "num_gpus": 1, "outputs": ["*.pt"], "timeout": "2m"}
    plan = plan_job("run", "\udce9", secret_values={"KEY": "hunter2"}, **settings)
    loaded = codec.loads(Plan, codec.dumps(plan))
    assert loaded == plan
    assert create_request(loaded) == create_request(plan)


def test_plan_has_the_names_of_secrets_but_not_their_values(plan_job):
    plan = plan_job(secret_values={"KEY": "hunter2"})
    assert plan.secret_names == ("KEY",)
    assert b"hunter2" not in codec.dumps(plan)


def test_request_reserves_resources_for_the_driver(plan_job):
    assert create_request(plan_job(num_gpus=1))["entrypoint_num_gpus"] == 1


def test_supervisor_receives_only_the_variables_that_configure_it(plan_job):
    plan = plan_job(
        env={"PATH": "/x:$PATH", "HOME": "/proc", "RAY_JOB_STOP_SIGNAL": "SIGINT"},
        runtime_env={"env_vars": {"OLD": "${HOME}"}},
        secret_values={"PYTHONHASHSEED": "0"},
    )
    assert create_request(plan)["runtime_env"]["env_vars"] == {
        "RAY_JOB_STOP_SIGNAL": "SIGINT",
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    }


def test_metadata_shows_environment_variables(plan_job):
    request = create_request(plan_job(env={"PATH": "/x:$PATH"}))
    assert request["metadata"]["rayjob.env.PATH"] == "/x:$PATH"


def test_large_environment_variable_is_truncated_in_the_request(plan_job):
    request = create_request(plan_job(env={"LARGE": "x" * 10**5}))
    assert len(json.dumps(request)) < 5000


def test_entrypoint_escapes_unprintable_characters(plan_job):
    request = create_request(plan_job("run", "\x1b[2J", "\udce9"))
    assert request["entrypoint"].endswith(r"run '\x1b[2J' '\udce9'")


def test_entrypoint_truncates_a_long_command(plan_job):
    request = create_request(plan_job("run", *map(str, range(30_000))))
    assert len(request["entrypoint"]) < 2100


def test_settings_digest_ignores_the_nonce_and_secret_values(plan_job):
    first = plan_job(secret_values={"KEY": os.urandom(4).hex()})
    second = plan_job(secret_values={"KEY": os.urandom(4).hex()})
    assert first.metadata["rayjob.settings"] == second.metadata["rayjob.settings"]


def test_settings_digest_differs_between_settings(plan_job):
    variants = [{}, {"env": {"A": "1"}}, {"num_gpus": 1}, {"timeout": 5}]
    digests = {plan_job(**settings).metadata["rayjob.settings"] for settings in variants}
    assert len(digests) == len(variants)


@pytest.mark.parametrize(
    ("lines", "path", "expected"),
    [
        (["*.pt"], "a/b.pt", True),
        (["/*.pt"], "a/b.pt", False),
        (["out/"], "out/deep/x", True),
        (["out"], "a/out/x", True),
        (["out/", "!*.tmp"], "out/x.tmp", False),
        (["# comment", ""], "x", False),
    ],
)
def test_output_patterns_match_as_in_gitignore(lines, path, expected):
    assert matches_patterns(compile_patterns(lines, "outputs"), path) is expected


def test_pattern_above_the_project_is_rejected():
    with pytest.raises(ConfigError, match=r"`\.\./out/` matches nothing"):
        compile_patterns(["../out/"], "outputs")
