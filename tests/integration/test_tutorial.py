"""The manual's commands work as written, starting from an empty directory."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.clusters import OLDER_RAYS, create_python_directory
from support.manual import extract_samples, read_page
from support.projects import EXCLUDE_NEWER, RAYJOB, REPOSITORY, UV, run_cli

from rayjob.cluster.local import get_local_jobs_directory

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", autouse=True)
def _default_to_python_3_15(tmp_path_factory):
    bin_directory = Path(create_python_directory(tmp_path_factory.mktemp("machine") / "bin"))
    (bin_directory / "uv").symlink_to(UV)
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("UV_PYTHON")
        patch.setenv("UV_TOOL_DIR", str(bin_directory.with_name("tools")))
        patch.setenv("UV_TOOL_BIN_DIR", str(bin_directory))
        patch.setenv("PATH", f"{bin_directory}:/usr/bin:/bin")
        yield


@pytest.fixture(scope="module")
def project_directory(tmp_path_factory):
    """The quick start's project, after its first job has run."""
    directory = create_quick_start_project(tmp_path_factory.mktemp("tutorial"))
    assert "sum of squares: 285\n" in run_shell(read_quick_start("sh")[1], directory)
    assert read_quick_start("toml")[0] in (directory / "pyproject.toml").read_text()
    return directory


@pytest.fixture
def example_directory(tmp_path, monkeypatch):
    """A locked copy of the example project, with a history of its own."""
    monkeypatch.setenv("RAYJOB_HISTORY_DIR", str(tmp_path / "history"))
    directory = tmp_path / "example"
    ignored = shutil.ignore_patterns(".venv", "uv.lock", "rayjob-runs", "dist", "__pycache__")
    shutil.copytree(REPOSITORY / "example_project", directory, ignore=ignored)
    run_shell("uv lock", directory)
    return directory


def read_quick_start(language):
    return extract_samples(read_page("tutorial/quick-start.md"), language)


def run_shell(script, directory, expected_exit_code=0):
    """Run `script` with sh, and return its combined stdout and stderr."""
    env = {
        **os.environ,
        "RAYJOB": str(REPOSITORY),
        "UV_EXCLUDE_NEWER": EXCLUDE_NEWER,
        "UV_PYTHON_DOWNLOADS": "never",
    }
    process = subprocess.run(
        ["sh", "-ec", script],
        cwd=directory,
        env=env,
        text=True,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    assert process.returncode == expected_exit_code, process.stdout
    return process.stdout


def create_quick_start_project(parent_directory):
    run_shell(read_quick_start("sh")[0], parent_directory)
    directory = parent_directory / "hello"
    (directory / "main.py").write_text(read_quick_start("python")[0])
    return directory


@pytest.mark.xdist_group("local")
def test_quick_start_fails_then_succeeds_pulls_and_reruns(project_directory):
    main_path = project_directory / "main.py"
    program, faulty_lines, fixed_lines = read_quick_start("python")
    failing_submit, passing_submit, pull, rerun = read_quick_start("sh")[2:6]

    main_path.write_text(program + faulty_lines)
    output = run_shell(failing_submit, project_directory, expected_exit_code=1)
    assert read_quick_start("text")[0] in output

    main_path.write_text(program + fixed_lines)
    output = run_shell(passing_submit, project_directory)
    assert "results/total.txt; fetch with: rayjob pull" in output
    assert not (project_directory / "results").exists()
    assert run_shell(pull, project_directory).endswith("\n285\n")

    main_path.write_text("raise SystemExit('a rerun must not run the current source')")
    assert "sum of squares: 2470\n" in run_shell(rerun, project_directory)


def test_api_pipeline_runs_on_local_cluster_and_its_sweep_outlives_it(example_directory):
    sample = extract_samples(read_page("reference/python-api.md"), "python")[1]
    assert (example_directory / "pipeline.py").read_text().endswith(sample)
    output = run_shell(f"{sys.executable} pipeline.py", example_directory)
    assert "best: {'rate': '0.2'}\n" in output
    assert "test loss: 2.46\n" in output

    def run_json(*arguments):
        return run_cli(*arguments, "--json", cwd=example_directory).ok.json

    sweep_id = next(job["id"] for job in run_json("list", "--history") if "{" in job["command"])
    ranking = run_json("list", "--sweep", sweep_id[-6:], "--metric", "metrics.json:validation.loss")
    assert [point["id"] for point in ranking] == [f"{sweep_id}.1", f"{sweep_id}.0"]
    pulls = run_json("pull", sweep_id[-6:], "metrics.json")
    assert [pulled["folder"] for pulled in pulls] == [f"rayjob-runs/{sweep_id}.{n}" for n in (0, 1)]
    assert run_json("pull", f"{sweep_id[-6:]}.1", "model.json")["fetched"] == ["model.json"]

    assert run_json("delete", sweep_id[-6:]) == {"id": sweep_id, "deleted": True}
    assert not list(get_local_jobs_directory().glob(f"{sweep_id}*"))
    run_cli("list", "--sweep", sweep_id, cwd=example_directory).assert_failed(125, "knows no job")


def test_pipeline_page_leads_to_the_best_model(example_directory, ray, tmp_path, monkeypatch):
    page = read_page("how-to/pipelines.md")
    assert extract_samples(page, "toml")[0] in (example_directory / "pyproject.toml").read_text()
    train_source = (example_directory / "src/wordstats/train.py").read_text()
    assert extract_samples(page, "python")[0] in train_source

    (tmp_path / "config.toml").write_text(f'clusters.test.address = "{ray.url}"')
    env = {"RAYJOB_CONFIG": str(tmp_path / "config.toml"), "RAYJOB_CLUSTER": "test", **ray.env}
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    function = f'rayjob() {{ {shlex.join(RAYJOB)} "$@"; }}\n'
    output = run_shell(function + "".join(extract_samples(page, "sh")), example_directory)

    assert re.search(r"\.1 +SUCCEEDED +2.27852 +\S+ +2 +0.2\n\S+\.0 +SUCCEEDED +2.82762 ", output)
    assert "resuming after epoch 3\n" in output
    assert "test loss: 2.46\n" in output
    assert json.loads((example_directory / "best/model.json").read_text())["epoch"] == 10
    assert [path.name for path in example_directory.glob("rayjob-runs/*/[!.]*")] == ["score.json"]


@pytest.mark.xdist_group(OLDER_RAYS[0])
def test_quick_start_runs_on_cluster_with_older_python(clusters, tmp_path):
    scripts = read_quick_start("sh")
    init_command = scripts[1].splitlines()[0]
    remote_submit = scripts[6].replace("http://head:8265", clusters(OLDER_RAYS[0]).url)
    output = run_shell(f"{init_command}\n{remote_submit}", create_quick_start_project(tmp_path))
    assert "Python 3.12" in output
    assert "sum of squares: 285\n" in output
