"""The files that a bundle includes, and their state in the job's working directory."""

import os
from pathlib import Path

import pytest
from support.projects import Project

from rayjob import ConfigError
from rayjob.bundle.builder import build_bundle
from rayjob.config.loader import Request, load_config

PROJECT_FILES = {"pyproject.toml", "uv.lock"}


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    """A workspace whose root lists shared.txt in `additional-files`."""
    root = Project(
        tmp_path_factory.mktemp("workspace") / "root",
        uv={"workspace": {"members": ["m/*"]}},
        files={"shared.txt": ""},
        additional_files=["shared.txt"],
    )
    Project(root / "m/app", backend="uv_build", files={"examples/x/run.py": ""})
    Project(root / "m/other", backend="uv_build")
    root.lock().commit()
    return root


@pytest.fixture(scope="module")
def app_with_results(shared_project):
    return shared_project(files={"rayjob-runs/1/a.pt": "", "rayjob-runs/2/b.pt": ""})


@pytest.fixture(scope="module")
def app_with_subdirectories(shared_project):
    files = dict.fromkeys(["main.py", "x/main.py", "parent.yaml", "y/unused"], "")
    return shared_project(files=files, project_files=False)


def test_additional_files_accepts_globs_directories_and_mappings(project, tmp_path):
    (tmp_path / "vocab.bin").write_text("v")
    files = dict.fromkeys(["data/a.csv", "data/deep/b.csv", "data/c.txt", "ck/x/y", "cfg.yaml"], "")
    app = project(files={**files, ".gitignore": "*"}, project_files=False).lock()
    items = ["data/**/*.csv", "ck", {"source": "../vocab.bin", "target": "models/v.bin"}]
    names = app.list_bundled_files(additional_files=items, entrypoint="run --config=cfg.yaml")
    assert names == {"data/a.csv", "data/deep/b.csv", "ck/x/y", "models/v.bin", "cfg.yaml"}


def test_additional_file_outside_project_requires_target(project, tmp_path):
    (tmp_path / "vocab.bin").write_text("v")
    with pytest.raises(ConfigError, match=r'target = "vocab.bin"'):
        project().lock().build_bundle(additional_files=["../vocab.bin"])


def test_member_has_inherited_file_in_root_and_working_directory(workspace):
    assert workspace.list_bundled_files(package="app") == {
        *PROJECT_FILES,
        "shared.txt",
        "m/app/shared.txt",
        "m/app/pyproject.toml",
        "m/app/examples/x/run.py",
        "m/app/src/app/__init__.py",
    }


def test_workspace_root_does_not_include_members(workspace):
    assert not any(name.startswith("m/") for name in workspace.list_bundled_files())


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"additional_files": ["**/*.toml", "**/*"]}, []),
        ({"entrypoint": "eval rayjob-runs/1/a.pt"}, ["rayjob-runs/1/a.pt"]),
        ({"additional_files": ["rayjob-runs/2"]}, ["rayjob-runs/2/b.pt"]),
    ],
)
def test_pulled_results_are_included_only_by_name(app_with_results, settings, expected):
    assert app_with_results.list_bundled_files(**settings) == {*PROJECT_FILES, *expected}


def test_inherited_additional_file_does_not_replace_file_of_member(project):
    uv = {"workspace": {"members": ["app"]}}
    root = project("root", uv=uv, files={"conf/a.yaml": "root"}, additional_files=["conf"])
    app = Project(root / "app", files={"conf/a.yaml": "member"})
    root.lock()
    assert app.build_bundle().entries["files/app/conf/a.yaml"].read() == b"member"


@pytest.mark.parametrize(
    ("runs", "expected"), [("a", {"data/x"}), ("ab", {"data/a/data/x", "data/b/data/x"})]
)
def test_glob_with_one_matching_directory_maps_it_to_the_target(project, runs, expected):
    app = project(files={f"runs/{run}/data/x": "" for run in runs}, project_files=False).lock()
    item = {"source": "runs/*/data", "target": "data"}
    assert app.list_bundled_files(additional_files=[item]) == expected


def test_additional_files_keep_their_order_by_modification_time(project, node):
    names = [f"checkpoints/{name}" for name in ("b.pt", "c.pt", "a.pt")]
    app = project(files={**dict.fromkeys(names, ""), ".gitignore": "checkpoints"}).lock()
    for number, name in enumerate(names):
        os.utime(app / name, (number, number))
    result = node.run_job(app, "ls", "-tr", "checkpoints", additional_files=["checkpoints"])
    assert result.ok.stdout.split() == ["b.pt", "c.pt", "a.pt"]


def test_command_paths_are_relative_to_start_directory(app_with_subdirectories, monkeypatch):
    monkeypatch.chdir(app_with_subdirectories / "x")
    config = load_config(Request(argv=["python", "main.py", "--config=../parent.yaml"]))
    assert set(build_bundle(config).entries) == {"files/x/main.py", "files/parent.yaml"}


def test_start_directory_without_selected_files_is_created(app_with_subdirectories, monkeypatch):
    monkeypatch.chdir(app_with_subdirectories / "y")
    assert build_bundle(load_config(Request(argv=["ls"]))).manifest.directories == ("y/",)


def test_bundle_includes_command_files_of_every_job_it_can_run(project):
    jobs = {name: {"entrypoint": f"python {name}.py"} for name in ("train", "test", "other")}
    jobs["other"]["exclude"] = ["x"]
    files = {f"{name}.py": "" for name in jobs}
    bundle = project(files=files, project_files=False, jobs=jobs).lock().build_bundle("train")
    assert set(bundle.settings.jobs) == {"train", "test"}
    assert set(bundle.entries) == {"files/train.py", "files/test.py"}


@pytest.mark.slow
def test_job_receives_special_files_intact(job, project, ray):
    submodule = project("submodule", files={"part.txt": "submodule"})
    submodule.commit()
    body = """
        import runpy, subprocess
        runpy.run_module("examples.x")
        report({
            "executable": subprocess.getoutput("./tool.sh"),
            "empty directory": os.listdir("empty"),
            "link": open("link.txt").read(),
            "non-ASCII name": open("caf\\u00e9 menu.txt").read(),
            "submodule": open("vendored/part.txt").read(),
            "indirect reference": open(open("conf/a.yaml").read()).read(),
        })
    """
    files = {
        "tool.sh": "#!/bin/sh\necho ran",
        "café menu.txt": "soup",
        "examples/x.py": "",
        "conf/a.yaml": "conf/b.yaml",
        "conf/b.yaml": "included",
    }
    app = job(body, files)
    (app / "tool.sh").chmod(0o755)
    (app / "link.txt").symlink_to("café menu.txt")
    (app / "empty").mkdir()
    app.commit()
    app.run_git("submodule", "add", submodule.directory.as_uri(), "vendored")
    assert app.submit(ray).report == {
        "executable": "ran",
        "empty directory": [],
        "link": "soup",
        "non-ASCII name": "soup",
        "submodule": "submodule",
        "indirect reference": "included",
    }


@pytest.mark.slow
def test_files_written_by_job_are_reported_and_isolated_from_next_job(job, ray):
    body = """
        report(open("data.csv").read())
        open("data.csv", "w").write("rewritten")
        os.mkdir("results")
        open("results/checkpoint", "w").write("weights")
    """
    app = job(body, {"data.csv": "original"})
    first = app.submit(ray, "--json").ok
    assert first.json["files"] == ["data.csv", "results/checkpoint"]
    assert "data.csv, results/checkpoint" in first.stderr
    assert app.submit(ray).report == "original"
    assert Path(first.json["folder"], "results/checkpoint").read_text() == "weights"
