"""`shell` and `submit -i`, in a real pseudo-terminal."""

import hashlib
import os
import signal
import subprocess
import time

import pytest
from support.clusters import wait_until
from support.projects import RAYJOB, run_command
from support.servers import FaultProxy, create_random_faults
from support.terminals import open_terminal

from rayjob.client import create_submitted_job
from rayjob.config.loader import Request
from rayjob.protocol.spec import StdinSpec
from rayjob.submission import SubmitOptions, submit_request

pytestmark = pytest.mark.slow

SHELL_PROMPT = "rayjob:.*[$#] "
PDB_PROMPT = r"\(Pdb\) "


def test_shell_is_a_terminal_in_job_environment(job, oldest_or_current_ray):
    app = job("pass", deps=["six==1.15.0"], secrets=["KEY"])
    typed_secret = os.urandom(6).hex()
    with open_terminal(app, oldest_or_current_ray, "shell") as terminal:
        terminal.expect(SHELL_PROMPT)
        # The job's packages, files and secrets.
        terminal.send_keys(
            "python -c 'import six; print(six.__version__)'; ls; echo $KEY\r",
            r"(?s)1\.15\.0.*main\.py.*hunter2",
        )
        # The window size.
        terminal.resize(30, 100)
        terminal.send_keys(
            'until [ "$(stty size)" = "30 100" ]; do sleep 0.1; done; echo $((6*7))x\r', "42x"
        )
        # Ctrl-C interrupts only the foreground command.
        terminal.send_keys("sh -c 'echo $((5*5))y; exec sleep 300'\r", "25y")
        terminal.send_keys("\x03", "rayjob:")
        terminal.send_keys("echo status $?\r", "status 130")
        # A full-screen program.
        terminal.send_keys(
            "python -c \"import curses; print('got', curses.wrapper(lambda s: s.getkey()))\"\r",
            r"\x1b\[\?1049h",
        )
        terminal.send_keys("q", "got q")
        # Large output.
        terminal.send_keys("seq 200000\r", r"199999\r\n200000\r\n")
        # Input that Python and bash would write to their history files.
        terminal.send_keys("python\r", ">>> ")
        terminal.send_keys(f"'{typed_secret}'\r", ">>> ")
        terminal.send_keys("\x04", "rayjob:")
        terminal.send_keys(f": {typed_secret}; (exit 7)\r", "rayjob:")
        terminal.send_keys("\x04")
        assert terminal.wait_for_exit() == 7

    assert b"".join(b"%d\r\n" % number for number in range(2, 200001)) in terminal.output
    search_script = 'grep -rlsF --exclude-dir=site-packages "$0" "$1"; true'
    assert (
        run_command("sh", "-c", search_script, typed_secret, oldest_or_current_ray.directory) == ""
    )


def test_pdb_works_through_unreliable_connection(job, ray):
    app = job("import ray; ray.init()\nrate = 1\nbreakpoint()\nprint('rate is', rate)")
    with (
        FaultProxy(ray, create_random_faults(seed=5)) as proxy,
        open_terminal(app, proxy, "submit", "-i") as terminal,
    ):
        terminal.expect(PDB_PROMPT)
        for key in "rate = 42\r":
            terminal.send_keys(key)
            time.sleep(0.05)
        terminal.expect(PDB_PROMPT)
        terminal.send_keys("c\r", "rate is 42")
        assert terminal.wait_for_exit() == 0


def test_shell_in_running_job_shares_its_state_and_exits_on_sigterm(job, ray):
    source = "open('marker', 'w').write('from the driver'); print('up'); time.sleep(300)"
    app = job(source, secrets=["KEY"])
    with app.start_submit(ray, env={"KEY": "job-secret"}) as client:
        assert client.stdout.readline() == "up\n"
        job_id = app.run_cli("status", "--json", "--address", ray.url, env=ray.env).json["id"]
        try:
            with open_terminal(app, ray, "shell", "--in", job_id[-6:]) as terminal:
                terminal.expect(SHELL_PROMPT)
                terminal.send_keys("cat marker; echo $KEY\r", "from the driverjob-secret")
                terminal.process.send_signal(signal.SIGTERM)
                assert terminal.wait_for_exit() == 130
        finally:
            assert app.run_cli("stop", job_id, "--address", ray.url, env=ray.env).exit_code == 0
    assert wait_until(lambda: all(job["status"] != "RUNNING" for job in ray.list_jobs()))


def test_ray_debug_reaches_task_breakpoint_from_shell_in_job(job, ray):
    source = """
        import ray
        def task(rate):
            breakpoint()
        ray.get(ray.remote(task).remote(41))
    """
    app = job(source)
    job_id = app.submit(ray, "--no-wait", "--env", "RAY_DEBUG=legacy").ok.stdout.strip()

    def run_on_job(subcommand):
        return app.run_cli(subcommand, job_id, "--address", ray.url, env=ray.env)

    wait_until(lambda: "ray debug" in run_on_job("logs").stdout)
    with open_terminal(app, ray, "shell", "--in", job_id, "--", "ray", "debug") as terminal:
        terminal.expect("Enter breakpoint index")
        terminal.send_keys("0\r", PDB_PROMPT)
        terminal.send_keys("p rate + 1\r", "42")
        terminal.send_keys("c\r")
        assert run_on_job("wait").exit_code == 0


def test_binary_stdin_arrives_intact(project, ray):
    data = os.urandom(20 * 10**6)
    process = subprocess.run(
        [*RAYJOB, "submit", "-i", "--address", ray.url, "--", "sha256sum"],
        cwd=project().lock().directory,
        env={**os.environ, **ray.env},
        input=data,
        capture_output=True,
    )
    expected_digest = hashlib.sha256(data).hexdigest().encode()
    assert process.stdout.split()[:1] == [expected_digest], process.stderr


def test_interactive_job_fails_after_client_timeout(project, ray, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", ray.token)
    request = Request(argv=["bash"], project=project().lock().directory, address=ray.url)
    options = SubmitOptions(stdin=StdinSpec(24, 80, "xterm", client_timeout=2))
    submission = submit_request(request, None, options)
    with create_submitted_job(submission, owns_connection=True) as job:
        result = job.wait()
    assert result.exit_code == 125
    assert "client was silent" in result.message
