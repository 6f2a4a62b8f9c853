"""A forked process is equivalent to a new Python process, or else a new one is started."""

import os
import py_compile
import signal
import zipfile
from importlib.util import resolve_name
from pathlib import Path
from random import Random

import pytest
from support.clusters import is_running, wait_until
from support.projects import Project, create_job_source, create_wheel

from rayjob.node.preload.import_hooks import _resolve_name
from rayjob.node.preload.server import MAX_SERVERS
from rayjob.protocol.events import JobFinished, Notice

SLOW_MODULE = """\
import os, random
IMPORT_PID = os.getpid()
UNSEEDED = random.Random()
SEEDED = random.Random(1)
os.environ["SET_BY_IMPORT"] = "1"
try: import plugin
except ImportError: plugin = None
def is_forked(): return IMPORT_PID != os.getpid()
def main(): print(is_forked())
"""
MODULES = {
    "slow.py": SLOW_MODULE,
    "threaded.py": "import threading, time; threading.Thread(target=time.sleep, args=[99], daemon=True).start()",
    "seeder.py": "import random; random.seed(7)",
    "reader.py": "import os; TOKEN = os.environ.get('TOKEN')",
}
PROBE = """
    import atexit, signal, slow, __main__
    atexit.register(print, "at exit")
    signals = (signal.SIGINT, signal.SIGTERM, signal.SIGCHLD, signal.SIGPIPE)
    state = {
        "argv": sys.argv,
        "path": sys.path,
        "cwd": os.getcwd(),
        "globals": {k: str(v)[:20] for k, v in vars(__main__).items() if k.startswith("__") and k != "__loader__"},
        "env": {k: v for k, v in os.environ.items() if not k.startswith(("RAY_JOB", "RAYJOB", "OLDPWD"))},
        "handlers": [str(signal.getsignal(number)) for number in signals],
        "flags": str(sys.flags),
        "stdin": sys.stdin.read(),
        "seeded": slow.SEEDED.random(),
    }
    state = json.loads(json.dumps(state).replace(os.environ["RAYJOB_ID"], "JOB"))
    report({"is_forked": slow.is_forked(), "state": state})
"""


@pytest.fixture(scope="module")
def app(tmp_path_factory):
    directory = tmp_path_factory.mktemp("preload")
    wheel = create_wheel(directory, "slow", files=MODULES, scripts="tool = slow:main")
    return Project(
        directory / "app",
        deps=["slow"],
        backend="uv_build",
        uv={"sources": {"slow": {"path": f"../{wheel.name}"}}},
        files={"probe.py": create_job_source(PROBE)},
        preload=["slow"],
    ).lock()


def create_python_argv(body):
    return "python", "-c", "import slow\n" + create_job_source(body)


def get_notices(result):
    return [event.text for event in result.events if isinstance(event, Notice)]


def assert_falls_back(node, app, expected_reason, **settings):
    """Assert that a job runs in a new Python process, and reports the reason exactly once."""
    result = node.run_job(app, *create_python_argv("report(slow.is_forked())"), **settings)
    assert result.report is False
    (notice,) = get_notices(result)
    assert expected_reason in notice


@pytest.mark.parametrize(
    "arguments",
    [["probe.py", "a"], ["-m", "probe", "a"], ["-u", "-c", create_job_source(PROBE), "a"]],
    ids=["script", "-m", "-c"],
)
def test_fork_has_the_state_of_a_new_python_process(node, app, arguments):
    unforked = node.run_job(app, "python", *arguments, preload=[])
    forked = node.run_job(app, "python", *arguments)
    assert not unforked.report["is_forked"]
    assert forked.report["is_forked"]
    assert get_notices(forked) == []
    assert forked.report["state"] == unforked.report["state"]
    assert forked.stdout.endswith("at exit\n")


@pytest.mark.slow
@pytest.mark.parametrize("program", ["program.pyz", "program.pyc"])
def test_zip_application_and_bytecode_run_in_a_new_python_process(node, app, tmp_path, program):
    (tmp_path / "__main__.py").write_text("import slow; print(slow.is_forked())")
    py_compile.compile(str(tmp_path / "__main__.py"), str(tmp_path / "program.pyc"))
    with zipfile.ZipFile(tmp_path / "program.pyz", "w") as archive:
        archive.write(tmp_path / "__main__.py", "__main__.py")
    result = node.run_job(app, "python", str(tmp_path / program))
    assert result.ok.stdout == "False\n"
    (notice,) = get_notices(result)
    assert "a fork cannot run" in notice


def test_console_script_is_forked(node, app):
    assert node.run_job(app, "tool").ok.stdout == "True\n"


@pytest.mark.slow
def test_jobs_share_a_server_but_no_random_state_code_or_secret(node, app, monkeypatch):
    body = """
        import app, random
        report({
            "server_pid": slow.IMPORT_PID,
            "global_random": random.random(),
            "instance_random": slow.UNSEEDED.random(),
            "code": app.NAME,
            "secret": os.environ["TOKEN"],
        })
    """

    def run_job(name):
        monkeypatch.setenv("TOKEN", f"hunter2-{name}")
        app.write({"src/app/__init__.py": f"NAME = {name!r}"})
        return node.run_job(app, *create_python_argv(body), secrets=["TOKEN"]).report

    first = run_job("one")
    second = run_job("two")
    shared_keys = [key for key in first if first[key] == second[key]]
    assert shared_keys == ["server_pid"]
    assert b"hunter2" not in Path(f"/proc/{first['server_pid']}/environ").read_bytes()


def test_fork_keeps_a_seed_that_an_import_sets(node, app):
    body = "import random, seeder; report([slow.is_forked(), random.random()])"
    result = node.run_job(app, *create_python_argv(body), preload=["slow", "seeder"])
    is_forked, value = result.report
    assert is_forked
    assert value == Random(7).random()


@pytest.mark.slow
@pytest.mark.parametrize(
    "body", ["1 / 0", "sys.exit('bye')", "os.kill(os.getpid(), 9)", "raise KeyboardInterrupt"]
)
def test_fork_fails_with_the_output_and_status_of_a_new_python_process(node, app, body):
    unforked = node.run_job(app, *create_python_argv(body), preload=[])
    forked = node.run_job(app, *create_python_argv(body))
    assert forked.stdout == unforked.stdout
    assert forked.get_event(JobFinished).exit_status == unforked.get_event(JobFinished).exit_status


@pytest.mark.parametrize(
    ("signal_number", "expected_output"), [(signal.SIGTERM, "saving\n"), (signal.SIGKILL, "")]
)
def test_stop_reaches_the_fork_and_its_child(node, app, signal_number, expected_output):
    body = """
        import signal, subprocess
        signal.signal(signal.SIGTERM, lambda *_: (print("saving"), sys.exit(0)))
        print(os.getpid(), subprocess.Popen(["sleep", "600"]).pid, "ready")
        time.sleep(600)
    """
    plan, uploads = node.create_plan(app, *create_python_argv(body))
    launcher = node.start_launcher(plan, uploads)
    wait_until(lambda: node.get_log_path(plan).read_bytes().endswith(b" ready\n"))

    node.stop_launcher(launcher, signal_number)

    pids, _, output = node.wait_for_launcher(plan, launcher).stdout.partition(" ready\n")
    assert output == expected_output
    fork_pid, child_pid = pids.split()
    assert wait_until(lambda: not is_running(fork_pid) and not is_running(child_pid))


def test_falls_back_if_an_import_starts_a_thread(node, app):
    assert_falls_back(node, app, "starts a thread", preload=["slow", "threaded"])


def test_falls_back_if_an_import_needs_the_jobs_files(node, app):
    assert_falls_back(node, app, "`import app` fails", preload=["slow", "app"])


def test_falls_back_if_an_import_reads_a_secret(node, app, monkeypatch):
    monkeypatch.setenv("TOKEN", "hunter2")
    assert_falls_back(node, app, "reads TOKEN", preload=["slow", "reader"], secrets=["TOKEN"])


def test_falls_back_if_the_job_has_a_module_that_an_import_searched_for(node, app):
    app.write({"plugin.py": ""})
    try:
        assert_falls_back(node, app, "module `plugin`")
    finally:
        (app / "plugin.py").unlink()


@pytest.mark.slow
def test_falls_back_if_the_job_has_a_sitecustomize(node, app):
    app.write({"src/sitecustomize.py": ""})
    try:
        assert_falls_back(node, app, "module `sitecustomize`")
    finally:
        (app / "src/sitecustomize.py").unlink()


def test_import_hook_resolves_relative_names_as_python_does():
    generator = Random(0)
    for _ in range(200):
        package = ".".join(generator.choices("abc", k=generator.randint(1, 4)))
        name = ".".join(generator.choices("abc", k=generator.randint(0, 2)))
        level = generator.randint(0, package.count(".") + 1)
        assert _resolve_name(name, package, level) == resolve_name("." * level + name, package)


def get_server_pid(node, app, **env):
    """Run a job, and return the PID of the server that it was forked from."""
    result = node.run_job(app, *create_python_argv("report(slow.IMPORT_PID)"), env=env)
    assert get_notices(result) == []
    return result.report


@pytest.mark.slow
def test_killed_server_is_replaced(node, app):
    killed_pid = get_server_pid(node, app)
    os.kill(killed_pid, signal.SIGKILL)
    assert get_server_pid(node, app) != killed_pid


@pytest.mark.slow
def test_least_recently_used_server_is_evicted(node, app):
    oldest_pid = get_server_pid(node, app)
    newer_pids = {get_server_pid(node, app, NUMBER=str(number)) for number in range(MAX_SERVERS)}
    assert len(newer_pids - {oldest_pid}) == MAX_SERVERS
    assert wait_until(lambda: not is_running(oldest_pid))
    assert all(map(is_running, newer_pids))
