"""The driver's launcher without Ray: arguments, variables, output and the job's result."""

import os

import pytest
from support.clusters import find_python
from support.nodes import FakeNode
from support.projects import create_job_source

from rayjob.protocol.events import JobFinished, SetupFailed

SHELL_METACHARACTERS = "a$HOME ${PATH} ${NOPE} `id` 'q' \"d\" \\ \n é"


@pytest.fixture(scope="module")
def app(shared_project):
    return shared_project(files={"sub/note.txt": ""})


def create_python_argv(body):
    return "python", "-c", create_job_source(body)


def test_writing_to_dev_stderr_loses_no_output(node, app):
    script = "echo a; echo b >/dev/stderr; echo c | tee /dev/stderr; echo d"
    result = node.run_job(app, "sh", "-c", script)
    assert result.ok.stdout == "a\nb\nc\nc\nd\n"
    assert result.get_event(JobFinished).log_size == node.get_log_path(result.plan).stat().st_size


@pytest.mark.slow
def test_arguments_of_any_content_and_number_reach_the_command(node, app):
    arguments = ["{'a': 1}", "$HOME", ";", "", "a\nb", "`id`", "é", "caf\udce9"]
    arguments += map(str, range(30_000))
    argv = create_python_argv("report([os.fsencode(argument).hex() for argument in sys.argv[1:]])")
    result = node.run_job(app, *argv, *arguments)
    assert result.report == [os.fsencode(argument).hex() for argument in arguments]


def test_variables_that_would_break_ray_reach_the_command(node, project):
    env_file = "PYTHONHASHSEED=0\nRAY_AUTH_TOKEN=t\nPYTHONPATH=lib\nRAY_ADDRESS=http://elsewhere\n"
    env = {"PATH": "/x:$PATH", "HOME": "/proc", "TEXT": SHELL_METACHARACTERS, "BIG": "x" * 100_000}
    app = project(files={"vars": env_file, "lib/helper.py": ""}, env_file="vars", env=env).lock()
    body = "import helper; report([sys.flags.hash_randomization, dict(os.environ)])"

    hash_randomization, actual_env = node.run_job(app, *create_python_argv(body)).report

    assert hash_randomization == 0
    assert actual_env["RAY_AUTH_TOKEN"] == "t"
    assert actual_env["RAY_ADDRESS"] == "127.0.0.1:9"
    expected_env = env | {"PATH": f"{actual_env['VIRTUAL_ENV']}/bin:/x:$PATH"}
    assert {name: actual_env[name] for name in env} == expected_env


def test_command_runs_in_the_start_directory(node, app):
    assert node.run_job(app, "ls", start="sub").ok.stdout == "note.txt\n"


@pytest.mark.parametrize(
    ("script", "expected_status"), [("exit 7", 7), ("kill -9 $$", -9), ("kill -TERM $$", -15)]
)
def test_launcher_exits_with_the_commands_status_or_signal(node, app, script, expected_status):
    plan, uploads = node.create_plan(app, "sh", "-c", script)
    launcher = node.start_launcher(plan, uploads)
    result = node.wait_for_launcher(plan, launcher)
    assert launcher.returncode == expected_status
    assert result.get_event(JobFinished).exit_status == expected_status


def test_reported_exception_ignores_threads_and_exit_handlers(node, app):
    body = """
        import atexit, threading
        def fail_later():
            time.sleep(0.2)
            try: 1 / 0
            finally: [].pop()
        atexit.register(int, "x")
        threading.Thread(target=fail_later).start()
        {}["lr"]
    """
    result = node.run_job(app, *create_python_argv(body))
    assert result.get_event(JobFinished).exception == "KeyError: 'lr'"


def test_failed_job_reports_its_exception_and_at_most_1000_file_names(node, app):
    body = "for n in range(1200): open(f'f{n:04}', 'w')\n{}['lr']"
    finished = node.run_job(app, *create_python_argv(body)).get_event(JobFinished)
    assert finished.exception == "KeyError: 'lr'"
    assert finished.file_count == 1200
    assert len(finished.files) == 1000


def test_unknown_program_is_a_setup_failure_with_a_fix(node, app):
    result = node.run_job(app, "trian")
    assert result.exit_code == 125
    assert "python FILE" in result.get_event(SetupFailed).failure.fix


def test_unknown_environment_is_a_setup_failure(node, app):
    result = node.run_job(app, "true", env={"RAYJOB_ENVIRONMENT": "vllm"})
    assert "'vllm', which names no environment" in result.get_event(SetupFailed).failure.message


@pytest.fixture
def python_3_9_node(tmp_path):
    node = FakeNode(tmp_path / "node", find_python("3.9"), "packaging==24.2")
    yield node
    node.close()


def test_launcher_runs_on_python_3_9_with_an_old_packaging(python_3_9_node, project, index):
    node = python_3_9_node
    for name in ("dep", "formac"):
        index.add_wheel(name)
    app = project(
        python=">=3.9",
        deps=["dep", "formac; sys_platform == 'darwin' and platform_release >= '20.0'"],
        backend="uv_build",
        uv=index.get_uv_settings(),
        secrets=["USER?"],
    ).lock()
    body = """
        import app, dep, importlib.util
        report({"minor": sys.version_info.minor, "has_formac": bool(importlib.util.find_spec("formac"))})
    """
    result = node.run_job(app, *create_python_argv(body), preload=["dep"])
    assert result.report == {"minor": 9, "has_formac": False}

    # That job does not import every module of the launcher.
    launcher = next(node.session_directory.glob("rayjob/launcher-*"))
    paths = [path.relative_to(launcher) for path in launcher.rglob("[!_]*.py")]
    modules = [".".join(path.with_suffix("").parts) for path in paths]
    source = f"import sys; sys.path.insert(0, {str(launcher)!r}); import {', '.join(modules)}"
    assert node.run_job(app, str(node.venv / "bin/python"), "-c", source).ok.stdout == ""
