"""Discovery of the project and its workspace. uv is the oracle."""

import subprocess

import pytest
from support import projects

from rayjob.config.project import Project

MEMBER_PATHS = ["libs/a", "libs/b", "libs/.hidden", "apps/x/deep"]
WORKSPACE_TABLES = [
    {"members": ["libs/*"]},
    {"members": ["./libs/a/", "apps/x/deep"]},
    {"members": ["libs/*", "apps/*/*"], "exclude": ["libs/b"]},
    {"members": ["libs/[ab]", "apps/*/*"], "exclude": ["apps/*"]},
    {"members": ["libs/*", "apps/*/*"], "exclude": ["**/deep"]},
    {"members": ["libs/*", "unmanaged"]},
    {},
]


@pytest.fixture(params=WORKSPACE_TABLES, ids=str)
def workspace(request, project):
    root = project("root", uv={"workspace": request.param}, files={"libs/a/src/x.py": ""})
    for path in MEMBER_PATHS:
        projects.Project(root / path, name=path.rpartition("/")[2].strip("."))
    projects.Project(root / "unmanaged", uv={"managed": False})
    return root


def run_uv_workspace(directory, *arguments):
    argv = [projects.UV, "workspace", *arguments]
    result = subprocess.run(argv, cwd=directory, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()


def test_workspace_members_match_uv(workspace):
    directories = Project.find(workspace.directory).root.member_directories
    expected = sorted(run_uv_workspace(workspace.directory, "list", "--paths"))
    assert list(map(str, directories)) == expected


def test_workspace_root_matches_uv(workspace):
    for path in [*MEMBER_PATHS, "libs/a/src", "libs"]:
        (expected,) = run_uv_workspace(workspace / path, "dir")
        assert str(Project.find(workspace / path).root.directory) == expected
