"""Commands that start with `uv run`."""

import re
import shlex

import pytest
from support.projects import UV, Project, run_command
from support.settings import load_project_config

from rayjob import ConfigError
from rayjob.config.uv_run import SHORT_FLAGS, SWITCHES, VALUE_FLAGS, parse_uv_run

SUPPORTED_FLAGS = SWITCHES | VALUE_FLAGS


@pytest.fixture(scope="module")
def documented_flags():
    """Each spelling of each flag in `uv run --help`, with its long name and a sample value."""
    pattern = r"(?m)^  (?:(-\w), |    )(--[\w-]+)(?:\.\.\.)?( <)?"
    matches = re.findall(pattern, run_command(UV, "run", "--help"))
    assert len(matches) > 60
    flags = []
    for short_name, long_name, takes_value in matches:
        sample_value = "linux" if long_name == "--python-platform" else "3.12"
        values = [sample_value] if takes_value else []
        flags += [(spelling, long_name, values) for spelling in (short_name, long_name) if spelling]
    return flags


@pytest.fixture
def workspace(project):
    """A workspace whose root has entrypoints that run the member `m`."""
    root = project(
        "root",
        uv={"workspace": {"members": ["m", "other"]}},
        entrypoint="uv run --package m serve",
        jobs={"train": {"entrypoint": "uv run --package m fit", "num-gpus": 1, "env": {"A": "1"}}},
        files={"main.py": ""},
    )
    Project(root / "m", entrypoint="member-command", env={"B": "2"}, files={"main.py": ""})
    Project(root / "other")
    return root


def test_supported_flags_take_a_value_as_in_uv(documented_flags):
    for spelling, long_name, values in documented_flags:
        if long_name in SUPPORTED_FLAGS:
            command = parse_uv_run(["uv", "run", spelling, *values, "tool", "--flag"]).command
            assert command[-2:] == ("tool", "--flag")
            assert "3.12" not in command
            assert SHORT_FLAGS.get(spelling, spelling) == long_name


def test_unsupported_flags_are_rejected(documented_flags):
    for spelling, long_name, values in documented_flags:
        if long_name not in SUPPORTED_FLAGS:
            with pytest.raises(ConfigError, match=f"{spelling}` has no counterpart"):
                parse_uv_run(["uv", "run", spelling, *values, "tool", "--flag"])


def test_every_supported_flag_exists_in_uv(documented_flags):
    long_names = {long_name for _, long_name, _ in documented_flags}
    assert SUPPORTED_FLAGS - long_names <= {"--dev"}  # uv hides `--dev` from its help.


def test_uv_run_flag_is_equivalent_to_the_rayjob_flag(project):
    app = project()
    config = load_project_config(app, argv=shlex.split("uv run --extra gpu --isolated python a.py"))
    expected = load_project_config(app, argv=["python", "a.py"], flags={"extras": ["gpu"]})
    assert config.settings == expected.settings


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--extra a,b --extra=c", {"extras": ["a", "b", "c"]}),
        ("--all-extras --no-extra B", {"extras": ["a"]}),
        ("--all-groups --no-dev", {"groups": ["lint"]}),
        ("--no-dev --dev --group lint --no-group lint", {"groups": ["dev"]}),
        ("--dev --no-dev", {"groups": []}),
        ("-w 'a[x,y]>=1,<2,b' -qwc", {"packages": ["a[x,y]>=1,<2", "b", "c"]}),
        ("--no-editable -p3.12", {"editable": False, "python-version": "3.12"}),
        ("--with-editable ../lib", {"from-source": ["../lib"]}),
        ("-qm", {"entrypoint": ["python", "-m", "x"]}),
        ("--script", {"entrypoint": ["python", "x"]}),
    ],
)
def test_flags_are_converted_to_settings(project, flags, expected):
    app = project()
    app.data["project"]["optional-dependencies"] = {"a": [], "b": []}
    app.data["dependency-groups"] = {"dev": [], "lint": []}
    config = load_project_config(app.save(), argv=shlex.split(f"uv run {flags} x"))
    settings = config.settings.to_dict()
    assert {key: settings[key] for key in expected} == expected


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("uv -q --offline run x", "x"),
        ("/usr/bin/uv run -- x", "x"),
        ("uv run tool", "python tool"),
        ("uv pip list", "uv pip list"),
        ("uv run python s.py", "python s.py"),
    ],
)
def test_job_runs_the_command_that_uv_would_start(project, command, expected):
    app = project(files={"tool/__main__.py": "", "s.py": "# /// script\n# ///\n"})
    assert load_project_config(app, argv=command.split()).settings.command == expected.split()


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("uv run -", "stdin"),
        ("uv run https://example.com/s.py", "URL"),
        ("uv run --no-project x", "no counterpart"),
        ("uv run --python .venv x", "must name a version"),
        ("uv run --extra", "needs a value"),
        ("uv run --with= python x", "needs a value"),
        ("uv run --no-dev=false x", "takes no value"),
        ("uv run --frozen", "not followed by a command"),
    ],
)
def test_unsupported_command_is_rejected(project, command, expected):
    with pytest.raises(ConfigError, match=expected):
        load_project_config(project(), argv=command.split())


@pytest.mark.parametrize("command", ["uv run s.py", "uv run --script s.py"])
def test_script_with_a_header_replaces_the_project(project, command):
    app = project(files={"s.py": "#!/bin/python\r\n# /// script\r\n# ///\r\n"})
    assert load_project_config(app, argv=command.split()).project.member.path == app / "s.py"


@pytest.mark.parametrize(
    ("command", "expected_paths"),
    [
        ("", ["a", "b", "c"]),
        ("uv run --env-file=a x", ["sub/a"]),
        ("uv run --no-env-file x", []),
        ("x", ["default"]),
    ],
)
def test_env_file_flag_replaces_the_setting_and_is_relative_to_the_start_directory(
    project, monkeypatch, command, expected_paths
):
    app = project(entrypoint="uv run --env-file a --env-file 'b c' x", env_file="default")
    monkeypatch.chdir(app.write({"sub/x": ""}) / "sub")
    config = load_project_config(app, argv=command.split())
    assert config.env_files == [app / path for path in expected_paths]


def test_job_that_runs_another_member_retains_its_settings(workspace):
    config = load_project_config(workspace, job="train", argv=["--fast"])
    assert config.project.member.name == "m"
    assert config.job == "train"
    assert config.settings.command == ["fit", "--fast"]
    assert config.settings.num_gpus == 1
    assert config.settings.env == {"A": "1", "B": "2"}


def test_root_entrypoint_overrides_that_of_the_member_it_runs(workspace):
    assert load_project_config(workspace).settings.command == ["serve"]


def test_member_does_not_inherit_an_entrypoint_that_runs_another_member(workspace):
    config = load_project_config(workspace, package="other")
    assert config.project.member.name == "other"
    assert config.settings.command == []


def test_path_that_names_a_different_file_in_the_member_is_rejected(workspace, monkeypatch):
    monkeypatch.chdir(workspace.directory)
    with pytest.raises(ConfigError, match=r"would run .*root/main\.py"):
        load_project_config(workspace, argv=shlex.split("uv run --package m python main.py"))


@pytest.mark.slow
def test_all_extras_includes_those_that_the_build_backend_defines(project):
    app = project(backend="setuptools", files={"gpu.txt": "six"})
    app.data["project"]["dynamic"] = ["optional-dependencies"]
    app.data["tool"]["setuptools"] = {
        "dynamic": {"optional-dependencies": {"gpu": {"file": "gpu.txt"}}}
    }
    config = load_project_config(app.save().lock(), argv=["uv", "run", "--all-extras", "x"])
    assert config.settings.extras == ["gpu"]
