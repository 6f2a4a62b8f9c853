"""`uv run` inside a job runs in the job's environment, or is rejected."""

import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.projects import UV, create_wheel

from rayjob.node.run.nested_uv import check_run_flags, parse_flags
from rayjob.protocol.events import JobFinished, SetupFailed

pytestmark = pytest.mark.xdist_group("nested-uv")

CHECK_PREFIX = "python -c 'import os, sys; assert sys.prefix == os.environ[\"EXPECTED\"]'"
OTHER_PROJECT = '[project]\nname = "other"\nversion = "1"\n'


@pytest.fixture(scope="module")
def app(shared_project, tmp_path_factory):
    wheels = tmp_path_factory.mktemp("wheels")
    app = shared_project(
        files={"other/pyproject.toml": OTHER_PROJECT, "sub/a.txt": ""}, extras=["gpu"]
    )
    app.data["project"]["optional-dependencies"] = {"gpu": []}
    wheel = create_wheel(wheels, "pytest")
    app.data["dependency-groups"] = {"dev": [f"pytest @ {wheel.as_uri()}"]}
    return app.save().lock()


def run_script(node, app, script):
    return node.run_job(app, "bash", "-ec", f"export EXPECTED=$VIRTUAL_ENV; {script}")


def test_uv_run_uses_the_environment_of_the_job(node, app):
    result = run_script(
        node, app, f"uv sync --frozen; cd sub; uv run --locked --extra gpu {CHECK_PREFIX}"
    ).ok
    assert result.stdout == ""
    assert result.get_event(JobFinished).files == ()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("uv run --group dev python -V", "rayjob submit -- uv run --group dev"),
        ("uv run --with six python -V", "`--with` cannot"),
        ("uv run --isolated python -V", "`--isolated` cannot"),
        ("uv run --directory other python -V", "unset UV_PROJECT_ENVIRONMENT UV_NO_SYNC"),
        ("UV_ISOLATED=1 uv run python -V", "`--isolated` cannot"),
        ("uv sync --all-extras", "`--all-extras` cannot"),
        (f"{UV} sync", "`uv sync` would modify"),
        ("uv add six", "`uv add` would modify"),
        ("uv venv --clear", "`uv venv` would replace"),
    ],
)
def test_command_that_needs_other_packages_is_rejected(node, app, script, expected):
    result = run_script(node, app, script)
    assert result.exit_code != 0
    assert expected in result.stdout


@pytest.mark.slow
def test_another_project_can_have_its_own_environment(node, app):
    script = "cd other; unset UV_PROJECT_ENVIRONMENT UV_NO_SYNC; EXPECTED=$PWD/.venv; uv run"
    assert run_script(node, app, f"{script} {CHECK_PREFIX}").exit_code == 0


@pytest.mark.parametrize(
    ("command_line", "is_allowed"),
    [
        ("python train.py --group other --with x", True),
        ("--env-file .env -qm app --extra other", True),
        ("--extra=GPU --package my_app -- --isolated", True),
        ("--extra gpu,cpu main.py", False),
        ("--env-file .env --dev main.py", False),
        ("--python 3.1 main.py", False),
        (f"--python {sys.prefix}/bin/python main.py", True),
        ("--all-extras main.py", False),
    ],
)
def test_check_run_flags(command_line, is_allowed):
    flags = parse_flags(command_line.split())
    assert (check_run_flags(flags, ["--extra=gpu", "--package=my-app"]) is None) == is_allowed


@given(st.lists(st.text()))
def test_arguments_of_the_command_are_not_flags(arguments):
    assert parse_flags(["--extra", "gpu", "python", *arguments]) == [("--extra", "gpu")]


def test_missing_program_names_its_group(node, app):
    assert "--group dev" in node.run_job(app, "pytest").get_event(SetupFailed).failure.fix


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("pytest", "--group dev"),
        ("python -m pytest", "--group dev"),
        ("uv run pytest", "--group dev"),
        ("source .venv/bin/activate", "$VIRTUAL_ENV"),
        ("git rev-parse HEAD", "RAYJOB_COMMIT"),
    ],
)
def test_failure_names_the_fix(node, app, script, expected):
    assert expected in run_script(node, app, script).get_event(JobFinished).fix
