"""Startup and error handling that all commands share."""

import signal
import subprocess
import sys

import pytest
from support.projects import RAYJOB, run_cli
from support.servers import HttpServer

REMOVE_HOME_DIRECTORY = """
import os, pwd
pwd.getpwuid = {}.__getitem__
for name in list(os.environ):
    if name in ("HOME", "USER", "LOGNAME") or name.startswith(("XDG_", "RAYJOB_")):
        del os.environ[name]
os.environ["RAYJOB_CONFIG"] = os.devnull
"""
INTERRUPT_FIRST_IMPORT = f"""
import os, sys
def interrupt(event, args):
    if event == "import" and args[0] == "click":
        os.kill(os.getpid(), {signal.SIGINT:d})
sys.addaudithook(interrupt)
"""
PRINT_MODULES_AT_EXIT = """
import os, sys
exit_process = os._exit
def print_modules(exit_code):
    print(*sys.modules, file=sys.stderr, flush=True)
    exit_process(exit_code)
os._exit = print_modules
"""


def run_with_prelude(prelude, *argv, cwd):
    """Run the CLI in a process that first executes the source `prelude`."""
    command = [sys.executable, "-c", f"{prelude}\nfrom rayjob.__main__ import main; main()"]
    return run_cli(*argv, cwd=cwd, command=command)


@pytest.mark.parametrize("argv", [["build"], ["rerun"], ["pull", "--cluster", "local"]])
def test_missing_home_directory_is_reported(project, argv):
    result = run_with_prelude(REMOVE_HOME_DIRECTORY, *argv, cwd=project().lock().directory)
    result.assert_failed(125, "set HOME")


def test_ctrl_c_during_imports_prints_nothing(tmp_path):
    result = run_with_prelude(INTERRUPT_FIRST_IMPORT, "list", cwd=tmp_path)
    assert result.exit_code == 130
    assert result.stderr == ""


def test_closed_standard_streams_cause_no_error(project):
    command = ["sh", "-c", '"$@" <&- >&-', "sh", *RAYJOB, "config"]
    process = subprocess.run(command, cwd=project().directory, capture_output=True)
    assert process.stderr == b""
    assert process.returncode == 0


def test_help_imports_only_command_line_modules(tmp_path):
    modules = run_with_prelude(PRINT_MODULES_AT_EXIT, "--help", cwd=tmp_path).ok.stderr.split()
    subpackages = {name.split(".")[1] for name in modules if name.startswith("rayjob.")}
    assert subpackages == {"__main__", "cli", "errors", "progress"}
    assert not {"pydantic", "rich", "urllib3"} & set(modules)


@pytest.mark.parametrize(
    "command", ["delete", "stop", "wait", "status", "logs", "pull", "rerun", "shell --in"]
)
def test_empty_job_id_is_a_usage_error(tmp_path, command):
    with HttpServer(lambda request: request.reply(404)) as server:
        result = run_cli(*command.split(), "", "--address", server.url, cwd=tmp_path)
    result.assert_failed(2, "empty")
    assert server.requests == []
