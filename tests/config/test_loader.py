"""Project discovery, precedence, and the selection of the cluster and the command."""

from pathlib import Path

import pytest
from support.projects import Project
from support.settings import load_project_config

from rayjob import ConfigError
from rayjob.config.loader import Request, load_config

ONE_CLUSTER = {"a": {"address": "a:8265"}}
TWO_CLUSTERS = {**ONE_CLUSTER, "b": {"address": "b:8265"}}


@pytest.fixture
def member(project):
    """A workspace member with settings in its root, its cluster, itself and a job."""
    root = project(
        "root",
        uv={"workspace": {"members": ["packages/*"]}},
        env={"A": "root", "B": "root", "C": "root", "D": "root", "E": "root"},
        exclude=["*.log"],
        extras=["base"],
        clusters={"dev": {"address": "dev:8265", "env": {"C": "cluster", "D": "cluster"}}},
    )
    return Project(
        root / "packages/app",
        env={"B": "member", "C": "member"},
        exclude=["*.tmp"],
        jobs={"train": {"env": {"D": "job", "E": "job"}, "extras": ["gpu"]}},
        files={"examples/x/notes.txt": ""},
    )


def test_each_layer_overrides_the_previous_one(member):
    settings = load_project_config(member, job="train", flags={"env": {"E": "flag"}}).settings
    assert settings.env == {"A": "root", "B": "member", "C": "cluster", "D": "job", "E": "flag"}


def test_additive_list_is_extended(member):
    assert load_project_config(member, job="train").settings.exclude == ["*.log", "*.tmp"]


def test_other_list_is_replaced(member):
    assert load_project_config(member, job="train").settings.extras == ["gpu"]


def test_member_is_found_from_a_subdirectory(member):
    config = load_config(Request(project=member / "examples/x"))
    assert config.settings == load_project_config(member).settings


def test_member_is_found_by_name(member):
    config = load_config(Request(project=member / "../..", package="App"))
    assert config.settings == load_project_config(member).settings


def test_misspelled_member_gets_a_suggestion(member):
    with pytest.raises(ConfigError, match="did you mean `app`"):
        load_project_config(member, package="ap")


def test_missing_project_error_suggests_uv_init():
    config = load_config(Request(project=Path("/")))
    with pytest.raises(ConfigError, match="uv init"):
        _ = config.project


def test_config_command_prints_each_value_with_its_source(member):
    stdout = member.run_cli("config", "train").ok.stdout
    assert 'env.A = "root"  # ../../pyproject.toml [tool.rayjob]' in stdout
    assert 'env.D = "job"  # pyproject.toml [tool.rayjob.jobs.train]' in stdout


def test_config_json_includes_defaults(member):
    settings = member.run_cli("config", "--json").ok.json["settings"]
    assert settings["wait"] == {"value": True, "source": "default"}


def test_shell_completion_lists_jobs(member):
    env = {"_RAYJOB_COMPLETE": "bash_complete", "COMP_WORDS": "rayjob submit tr", "COMP_CWORD": "2"}
    assert member.run_cli(env=env).ok.stdout.strip() == "plain,train"


@pytest.mark.parametrize(
    ("settings", "env", "request_fields", "expected_address"),
    [
        (
            {"clusters": TWO_CLUSTERS},
            {"RAY_ADDRESS": "env:1"},
            {"address": "flag:1", "cluster": "a"},
            "flag:1",
        ),
        ({"clusters": TWO_CLUSTERS}, {"RAYJOB_CLUSTER": "b"}, {"cluster": "a"}, "a:8265"),
        ({"clusters": TWO_CLUSTERS, "default_cluster": "a"}, {"RAYJOB_CLUSTER": "b"}, {}, "b:8265"),
        (
            {"clusters": TWO_CLUSTERS, "default_cluster": "a"},
            {"RAY_ADDRESS": "env:1"},
            {},
            "a:8265",
        ),
        ({"clusters": ONE_CLUSTER}, {"RAY_ADDRESS": "env:1"}, {}, "a:8265"),
        (
            {"clusters": TWO_CLUSTERS},
            {"RAY_ADDRESS": "env:1", "RAY_API_SERVER_ADDRESS": "api:1"},
            {},
            "api:1",
        ),
        (
            {"clusters": ONE_CLUSTER, "default_cluster": "local"},
            {"RAY_ADDRESS": "env:1"},
            {},
            "env:1",
        ),
        ({}, {"RAY_ADDRESS": "env:1"}, {"cluster": "local"}, None),
    ],
)
def test_cluster_selection_precedence(
    project, monkeypatch, settings, env, request_fields, expected_address
):
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    config = load_project_config(project(**settings), **request_fields)
    assert config.settings.address == expected_address


def test_missing_cluster_error_lists_the_clusters(project):
    app = project(clusters=TWO_CLUSTERS, entrypoint="true")
    app.run_cli("submit").assert_failed(2, "a, b, local")


def test_address_flag_inherits_no_credentials(project):
    cluster = {"address": "a:8265", "token-env": "T", "headers": {"X-Key": "k"}}
    settings = load_project_config(project(clusters={"a": cluster}), address="other:8265").settings
    assert settings.token_env is None
    assert settings.headers == {}


@pytest.mark.parametrize(
    ("job", "argv", "expected"),
    [
        (None, [], "train --a"),
        (None, ["python", "x.py"], "python x.py"),
        (None, ["--b"], "train --a --b"),
        (None, ["model.lr=3"], "train --a model.lr=3"),
        (None, ["~lr", "x"], "train --a ~lr x"),
        (None, ["db@a:b=c"], "train --a db@a:b=c"),
        (None, ["@args.txt"], "train --a @args.txt"),
        ("test", ["x"], "check x"),
        (None, ["uv", "run", "--frozen", "x.py", "--extra"], "python x.py --extra"),
        (None, ["uv", "run", "-m", "app.x"], "python -m app.x"),
    ],
)
def test_argv_replaces_or_extends_the_entrypoint(project, job, argv, expected):
    app = project(entrypoint="train --a", jobs={"test": {"entrypoint": "uv run check"}})
    assert load_project_config(app, job=job, argv=argv).settings.command == expected.split()


@pytest.mark.parametrize("args", ["lr=0.1", [1], b"x"])
def test_args_must_be_a_list_of_strings(project, args):
    with pytest.raises(ConfigError, match="`args` is not a list"):
        load_project_config(project(entrypoint="x"), args=args)


@pytest.mark.parametrize(
    ("request_fields", "expected"),
    [
        ({"argv": ["python", "main.py"]}, "examples/x"),
        ({"argv": ["uv", "run", "main.py"]}, "examples/x"),
        ({}, ""),
        ({"argv": ["--epochs", "3"]}, ""),
        ({"job": "test", "argv": ["x"]}, ""),
        ({"flags": {"entrypoint": "python main.py"}}, ""),
        ({"working_dir": Path("..")}, "examples"),
        ({"working_dir": Path("../.."), "argv": ["python", "main.py"]}, ""),
    ],
)
def test_only_a_typed_command_starts_in_the_current_directory(
    project, monkeypatch, request_fields, expected
):
    app = project(entrypoint="train", jobs={"test": {}}, files={"examples/x/main.py": ""})
    monkeypatch.chdir(app / "examples/x")
    assert load_config(Request(**request_fields)).start_directory == expected


def test_working_directory_outside_the_project_is_rejected(project, tmp_path):
    with pytest.raises(ConfigError, match="not inside the project"):
        load_project_config(project(), working_dir=tmp_path)


@pytest.mark.parametrize(
    ("settings", "expected"), [({}, True), ({"uv_run_runtime_env": False}, False)]
)
def test_uv_hook_variable_applies_unless_the_setting_is_false(
    project, monkeypatch, settings, expected
):
    monkeypatch.setenv("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "1")
    assert load_project_config(project(**settings)).settings.uv_run_runtime_env is expected


def test_directory_with_only_requirements_is_told_how_to_convert(tmp_path):
    (tmp_path / "requirements.txt").write_text("six\n")
    with pytest.raises(ConfigError, match=r"-r requirements\.txt"):
        _ = load_config(Request(project=tmp_path)).project
