"""Files that git ignores are not listed, inside a repository or outside one."""

import os
import random
import shutil

import pytest
from support.projects import Project, run_command

from rayjob import ConfigError
from rayjob.bundle.gitignore import load_workspace_rules
from rayjob.bundle.tree import follow_links, scan_tree


def list_files(directory, root=None):
    return set(scan_tree(directory, root=root).files) - {"pyproject.toml", ".gitignore"}


@pytest.fixture
def workspace(project):
    root = project("root", files={".gitignore": "login.txt\n!\n"})
    Project(root / "a/app", files={"login.txt": "", "included.txt": ""})
    return root


def test_gitignore_of_repository_root_applies(workspace):
    workspace.commit()
    assert list_files(workspace / "a/app") == {"included.txt"}


@pytest.mark.parametrize(
    ("variable", "value", "fix"),
    [("GIT_TEST_ASSUME_DIFFERENT_OWNER", "1", "safe.directory"), ("PATH", "", "install git")],
)
def test_repository_that_git_cannot_read_is_rejected(workspace, monkeypatch, variable, value, fix):
    workspace.commit()
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    monkeypatch.setenv(variable, value)
    with pytest.raises(ConfigError, match=f"(?s)git cannot list.*{fix}"):
        list_files(workspace / "a/app")


def test_gitignore_of_workspace_root_applies_without_repository(workspace):
    assert list_files(workspace / "a/app", workspace.directory) == {"included.txt"}


@pytest.mark.parametrize("pattern", ["*", "a", "a/app"])
def test_project_ignored_by_enclosing_repository_uses_its_own_gitignore(workspace, pattern):
    workspace.write({".gitignore": pattern, "a/app/.gitignore": "login.txt"}).commit()
    assert list_files(workspace / "a/app") == {"included.txt"}


def test_ignored_file_in_linked_directory_is_not_listed(workspace):
    workspace.write({"shared/login.txt": "", "shared/b.txt": ""})
    (workspace / "a/app/shared").symlink_to("../../shared")
    workspace.commit()
    tree = follow_links(scan_tree(workspace / "a/app"), workspace.directory)
    assert set(tree.files) == {"pyproject.toml", "included.txt", "shared/b.txt"}


def install_git_wrapper(directory, monkeypatch, script):
    """Put a `git` on PATH that runs `script`, in which $GIT is the real one."""
    directory.mkdir()
    (directory / "git").write_text(f"#!/bin/sh\nGIT={shutil.which('git')}\n{script}\n")
    (directory / "git").chmod(0o755)
    monkeypatch.setenv("PATH", f"{directory}:{os.environ['PATH']}")


def test_ignored_file_is_not_listed_if_git_omits_it_from_ignored_files(
    workspace, tmp_path, monkeypatch
):
    workspace.commit()
    workspace.write({"new/login.txt": "", "new/a.txt": ""})
    # git 2.30 does not report an ignored file in an untracked directory.
    script = 'case "$*" in *--ignored*) ;; *) exec $GIT "$@" ;; esac'
    install_git_wrapper(tmp_path / "bin", monkeypatch, script)
    assert {name for name in list_files(workspace.directory) if "new/" in name} == {"new/a.txt"}


def test_decomposed_names_match_the_precomposed_ones_of_macos_git(project, tmp_path, monkeypatch):
    app = project(files={".gitignore": "*.log", "cafe\u0301.log": "", "cafe\u0301.txt": ""})
    app.commit()
    script = '$GIT "$@" | LC_ALL=C sed "s/e\u0301/\u00e9/g"'
    install_git_wrapper(tmp_path / "bin", monkeypatch, script)
    assert list_files(app.directory) == {"cafe\u0301.txt"}


def test_empty_directory_is_listed_unless_ignored(project):
    app = project(files={".gitignore": "out/"})
    app.commit()
    for name in ("out/a", "logs/a", "logs/out"):
        (app / name).mkdir(parents=True)
    assert scan_tree(app.directory).empty_directories == ["logs/a/"]


@pytest.mark.parametrize("seed", range(6))
def test_workspace_rules_match_separate_query_for_each_member(project, seed):
    rng = random.Random(seed)
    members = ["libs/a", "libs/b", "libs/c", "nested", "untracked/d", "hidden/e"]
    names = ["x.py", "x.log", "out/x.py", "logs/x.log", "new/deep/x.log", "new/y.py"]
    patterns = ["*.log", "out/", "/x.py", "!x.log", "deep", "libs/c", "*.py"]
    files = {f"{member}/{name}": "" for member in members for name in rng.sample(names, 4)}
    files |= {f"{member}/.gitignore": "\n".join(rng.sample(patterns, 2)) for member in members}
    root = project(files={".gitignore": "\n".join(["hidden", *rng.sample(patterns, 2)])})
    root.write({name: text for name, text in files.items() if name.startswith("libs")}).commit()
    root.write(files)
    run_command("git", "init", cwd=root / "nested")

    directories = [root.directory, *(root / member for member in members)]
    rules = load_workspace_rules(directories, root.directory)
    assert root.directory in rules
    assert len(rules) > 1
    for directory in directories:
        actual = scan_tree(directory, rules.get(directory), root=root.directory)
        expected = scan_tree(directory, root=root.directory)
        assert list(actual.files) == list(expected.files)
        assert list(actual.ignored) == list(expected.ignored)
