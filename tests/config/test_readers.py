"""Reading of TOML files and env files. uv is the oracle for both."""

import shlex
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.projects import UV, Project
from support.settings import load_project_config

from rayjob import ConfigError
from rayjob.config.readers import read_env_file
from rayjob.job.secrets import collect_secrets

LINE_PREFIXES = st.sampled_from(["A=", "B = ", "export B=", "\tURL=", "# "])
VALUE_FRAGMENTS = st.sampled_from(
    [
        "x",
        "é",
        "'a $A'",
        '"a\\n$A"',
        "$HOST",
        "${HOST}",
        "$A",
        "${B}",
        " # c",
        "\\$",
        " y",
        '"',
        "'1\nB=2'",
    ]
)
ENV_FILES = st.lists(
    st.builds(
        "{}{}{}".format,
        LINE_PREFIXES,
        st.lists(VALUE_FRAGMENTS, max_size=3).map("".join),
        st.sampled_from(["\n", "\r\n"]),
    ),
    max_size=3,
).map("".join)
SHELL_VARIABLES = st.dictionaries(st.sampled_from(["A", "B", "HOST"]), st.sampled_from(["", "sh"]))


def read_with_uv(directory, *filenames):
    """Return the variables that `uv run` sets, or None if it cannot parse a file."""
    argv = [UV, "run", "--no-project", "-p", sys.executable]
    for filename in filenames:
        argv += ["--env-file", filename]
    result = subprocess.run([*argv, "env", "-0"], cwd=directory, capture_output=True, check=True)
    if b"Failed to parse" in result.stderr:
        return None
    assignments = (item.partition("=") for item in result.stdout.decode().split("\0"))
    return {name: value for name, _, value in assignments if name in ("A", "B", "URL")}


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("[project]", "\ufeff[project]"),
        ("\n", "\r\n"),
        ('entrypoint = "true"', 'entrypoint = "true"\nenv = {\n}'),
    ],
    ids=["byte-order mark", "CRLF", "TOML 1.1"],
)
def test_toml_variant_that_uv_accepts_gives_the_same_wheel_and_settings(project, old, new):
    app = project(backend="uv_build", entrypoint="true").lock()
    wheel_path = "wheels/app-1.0-py3-none-any.whl"
    expected_hash = app.build_bundle().entries[wheel_path].sha256
    text = (app / "pyproject.toml").read_text()
    assert old in text
    app.write({"pyproject.toml": text.replace(old, new)})
    assert app.build_bundle().entries[wheel_path].sha256 == expected_hash
    assert load_project_config(app).settings.command == ["true"]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('[project]\nname = "a"'.encode("utf-16"), "save it as UTF-8"),
        ("[project]\nname = \u201ca\u201d".encode(), "U.201C"),
        (b'[project]\nname = "a"\n[tool.ray-job]', r"write \[tool.rayjob\]"),
    ],
)
def test_invalid_pyproject_error_names_the_cause(project, content, expected):
    app = project().write({"pyproject.toml": content})
    with pytest.raises(ConfigError, match=expected):
        load_project_config(app)


def test_non_ascii_text_is_read_without_a_utf_8_locale(project):
    env = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    output = project(env={"A": "café"}).run_cli("config", "--json", env=env).ok.json
    assert output["settings"]["env.A"]["value"] == "café"


def test_several_env_files_are_merged_as_in_uv(project, monkeypatch):
    monkeypatch.setenv("HOST", "db")
    app = project(files={"a": 'A=1\nURL=pg://$HOST/x\nB="a\\$b"\n', "b": "A=2"})
    monkeypatch.chdir(app.directory)
    config = load_project_config(app, argv=shlex.split("uv run --env-file a --env-file b x"))
    expected = {"A": "2", "URL": "pg://db/x", "B": "a$b"}
    assert read_with_uv(app.directory, "a", "b") == expected
    assert collect_secrets(config).values == expected


@pytest.mark.slow
@settings(max_examples=120)
@given(st.lists(ENV_FILES, min_size=1, max_size=2), SHELL_VARIABLES)
def test_any_env_files_are_evaluated_or_rejected_as_in_uv(tmp_path_factory, texts, shell_variables):
    files = {f"vars{index}": text for index, text in enumerate(texts)}
    app = Project(tmp_path_factory.mktemp("env") / "app", files=files)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.chdir(app.directory)
        for name, value in shell_variables.items():
            monkeypatch.setenv(name, value)
        expected = read_with_uv(app.directory, *files)
        argv = ["uv", "run", "--env-file", " ".join(files), "x"]
        config = load_project_config(app, argv=argv, flags={"secrets": ["A?", "B?"]})
        if expected is None:
            with pytest.raises(ConfigError, match="not NAME=value"):
                collect_secrets(config)
        else:
            inherited = {name: value for name, value in shell_variables.items() if name != "HOST"}
            values = collect_secrets(config).values
            assert inherited | values == expected


def test_shell_variable_overrides_the_env_file(tmp_path, monkeypatch):
    monkeypatch.setenv("A", "2")
    monkeypatch.setenv("UNLISTED", "local")
    path = tmp_path / "a b"
    path.write_bytes(b"\xef\xbb\xbfA=1\r\nB=runs/${A}\r\nC=$UNLISTED\r\nPYTHONHOME=/x\r\n")
    assert read_env_file(path) == {"A": "2", "B": "runs/2", "C": "local", "PYTHONHOME": "/x"}


@pytest.mark.parametrize("line", ["SEED=2", "SEED=", "SEED=${SEED}"])
def test_env_file_may_repeat_or_forward_a_shell_variable(project, monkeypatch, line):
    monkeypatch.setenv("SEED", "2")
    app = project(files={"vars": line}, env_file="vars")
    assert collect_secrets(load_project_config(app)).values == {"SEED": "2"}


def test_shell_variable_that_contradicts_the_env_file_is_sent_only_on_request(project, monkeypatch):
    monkeypatch.setenv("SEED", "2")
    app = project(files={"vars": "SEED=1\nOUT=runs/$SEED"}, env_file="vars")
    with pytest.raises(ConfigError, match=r"(?s)SEED has one value in .*--secret SEED"):
        collect_secrets(load_project_config(app))
    config = load_project_config(app, flags={"secrets": ["SEED"]})
    assert collect_secrets(config).values == {"SEED": "2", "OUT": "runs/2"}


def test_env_setting_overrides_the_env_file_and_expands_in_it(project):
    app = project(files={"vars": "A=1\nB=runs/$A"}, env_file="vars", env={"A": "3"})
    assert collect_secrets(load_project_config(app)).values == {"B": "runs/3"}


def test_env_file_name_that_a_shell_would_drop_is_rejected(project):
    app = project(files={"vars": "model.lr=0.5"}, env_file="vars")
    with pytest.raises(ConfigError, match=r"(?s)vars sets `model\.lr`.*model_lr"):
        collect_secrets(load_project_config(app))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("A=1\nB=hunter2 x\n", "line 2"),
        ("A=1\n\nhunter2\n", "line 3"),
        ("A=1\nB='hunter2\nC=1\n", "line 2"),
        ("A=hunter2\0", "line 1"),
        (f"A=1\nBIG={'hunter2' * 60_000}", "the variable BIG"),
    ],
    ids=["space", "no name", "open quote", "NUL", "400 kB"],
)
def test_env_file_error_gives_the_location_but_not_the_secret(tmp_path, text, expected):
    (tmp_path / "vars").write_text(text)
    with pytest.raises(ConfigError, match=expected) as error:
        read_env_file(tmp_path / "vars")
    assert "hunter2" not in str(error.value)
