"""Which uv the client runs, and the platforms that it refuses."""

import os
import shutil
import sys
from types import SimpleNamespace

import pytest
from support.projects import UV, run_cli, run_command

from rayjob.plugin import backend
from rayjob.process import find_uv

find_uv_uncached = find_uv.__wrapped__
AS_WINDOWS = (
    "import sys, pathlib, rayjob.__main__; sys.platform = 'win32'; sys.modules['fcntl'] = None; "
)


@pytest.fixture
def path_directory(tmp_path, monkeypatch):
    """The first directory on PATH. No uv has started this process."""
    directory = tmp_path / "bin"
    directory.mkdir()
    monkeypatch.setenv("PATH", f"{directory}{os.pathsep}{os.defpath}")
    monkeypatch.delenv("UV")
    return directory


def write_script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


def test_uv_on_path_is_preferred_to_the_dependency(path_directory):
    (path_directory / "uv").symlink_to(UV)
    assert find_uv_uncached() == str(path_directory / "uv")


def test_parent_uv_is_preferred_to_the_one_on_path(path_directory, monkeypatch):
    (path_directory / "uv").symlink_to(UV)
    monkeypatch.setenv("UV", UV)
    assert find_uv_uncached() == UV


def test_shim_is_resolved_to_its_executable(path_directory):
    write_script(path_directory / "uv", f'touch "$0.called"; exec "{UV}" "$@"')
    assert os.path.samefile(find_uv_uncached(), UV)
    assert (path_directory / "uv.called").exists()


@pytest.mark.parametrize("body", ["echo 'no version is set' >&2; exit 1", "exit 0"])
def test_dependency_replaces_a_broken_uv(path_directory, body):
    write_script(path_directory / "uv", body)
    assert find_uv_uncached() == UV


@pytest.mark.slow
def test_uv_that_is_too_old_is_replaced_until_it_is_upgraded(project, tmp_path, monkeypatch):
    run_command(UV, "pip", "install", "--target", tmp_path / "old", "uv==0.9.0", cwd=tmp_path)
    old_uv = tmp_path / "old/bin/uv"
    app = project(deps=["six"], backend="uv_build")
    run_command(old_uv, "lock", cwd=app.directory)
    command = [old_uv, "run", "--no-project", sys.executable, "-m", "rayjob"]
    result = run_cli("build", cwd=app.directory, command=command).ok
    assert "no index has" not in result.stderr

    monkeypatch.setenv("UV", str(old_uv))
    assert find_uv_uncached() == UV
    old_uv.unlink()  # It is a hard link into uv's cache.
    shutil.copy(UV, old_uv)
    assert find_uv_uncached() == str(old_uv)


def test_command_line_refuses_windows(tmp_path):
    command = [sys.executable, "-c", f"{AS_WINDOWS}rayjob.__main__.main()"]
    run_cli("submit", cwd=tmp_path, command=command).assert_failed(2, "Windows", "WSL")


def test_api_refuses_windows(tmp_path):
    result = run_cli(cwd=tmp_path, command=[sys.executable, "-c", f"{AS_WINDOWS}rayjob.submit"])
    assert "ConfigError: rayjob runs on Linux and macOS" in result.stderr


def test_build_on_windows_succeeds_without_a_bundle(project, monkeypatch, capsys):
    app = project(backend="hatchling", build_backend="hatchling.build")
    monkeypatch.chdir(app.directory)
    monkeypatch.setattr(backend, "sys", SimpleNamespace(**{**vars(sys), "platform": "win32"}))
    filename = backend.build_wheel(str(app / "dist"))
    assert os.listdir(app / "dist") == [filename]
    assert "no bundle was written" in capsys.readouterr().err
