"""However a job ends, each process of its command gets one SIGTERM and a grace period."""

import os
import resource
import signal

import pytest
from support.clusters import is_running, wait_until
from support.projects import create_job_source

from rayjob.protocol.events import JobFinished, Notice, StopRequested

RLIMIT_LOCKS = 10
TRAINING_SCRIPT = """
    import signal
    def save(*_):
        print("saving"); time.sleep(0.3)
        open("checkpoint", "a").write("saved")
        sys.exit()
    signal.signal(signal.SIGTERM, signal.SIG_IGN if sys.argv[1:] else save)
    print(os.getpid(), os.getcwd(), "ready"); time.sleep(600)
"""
COMMANDS = {
    "python": ("python", "train.py"),
    "script": ("bash", "-c", "python train.py; echo evaluating"),
    "daemon": ("bash", "-c", '(setsid env -i "$(which python)" -u train.py &); sleep 600; true'),
}
with_each_command = pytest.mark.parametrize(
    ("argv", "preload"),
    [
        pytest.param(COMMANDS["script"], [], id="script"),
        pytest.param(COMMANDS["daemon"], [], id="daemon", marks=pytest.mark.slow),
        pytest.param(COMMANDS["python"], ["json"], id="preload", marks=pytest.mark.slow),
    ],
)


@pytest.fixture(scope="module")
def app(shared_project):
    return shared_project(files={"train.py": create_job_source(TRAINING_SCRIPT)})


class TrainingJob:
    """A job whose train.py has installed its signal handler."""

    def __init__(self, node, app, argv, **settings):
        self._node = node
        self._plan, uploads = node.create_plan(app, *argv, **settings)
        self.launcher = node.start_launcher(self._plan, uploads)
        log_path = node.get_log_path(self._plan)
        wait_until(lambda: b" ready\n" in log_path.read_bytes())
        self.pid, directory = log_path.read_text().partition(" ready\n")[0].split()[-2:]
        self.checkpoint = node.directory / directory / "checkpoint"

    def wait(self):
        return self._node.wait_for_launcher(self._plan, self.launcher)


@with_each_command
def test_timeout_lets_every_process_save_before_the_job_ends(node, app, argv, preload):
    training = TrainingJob(node, app, argv, preload=preload, timeout=3)
    result = training.wait()
    assert result.exit_code == 124
    assert result.stdout.endswith(" ready\nsaving\n")
    assert result.get_event(JobFinished).files == ("checkpoint",)
    assert not is_running(training.pid)


@with_each_command
def test_killed_launcher_lets_every_process_save_and_end(node, app, argv, preload):
    training = TrainingJob(node, app, argv, preload=preload)
    os.killpg(training.launcher.pid, signal.SIGKILL)
    training.wait()
    wait_until(lambda: not is_running(training.pid))
    assert training.checkpoint.read_text() == "saved"


def test_stop_waits_for_every_process_and_adds_no_second_signal(node, app):
    training = TrainingJob(node, app, COMMANDS["script"])
    node.stop_launcher(training.launcher)
    result = training.wait()
    assert result.stdout.endswith(" ready\nsaving\n")
    assert StopRequested() in result.events
    assert result.get_event(JobFinished).files == ("checkpoint",)


@pytest.mark.slow
def test_stop_reaches_a_daemon_that_ray_does_not_signal(node, app):
    training = TrainingJob(node, app, COMMANDS["daemon"])
    node.stop_launcher(training.launcher)
    training.wait()
    assert training.checkpoint.read_text() == "saved"


@pytest.mark.slow
def test_processes_that_ignore_sigterm_are_killed_after_the_grace_period(node, app):
    argv = ("bash", "-c", "setsid python train.py --ignore-sigterm; true")
    timed_out = TrainingJob(node, app, argv, timeout=3)
    orphaned = TrainingJob(node, app, argv)
    orphaned.launcher.kill()
    orphaned.wait()
    assert timed_out.wait().exit_code == 124
    assert not is_running(timed_out.pid)
    assert wait_until(lambda: not is_running(orphaned.pid))


@pytest.mark.slow
def test_timeout_reaches_the_process_group_where_no_tag_can_be_set(node, app):
    plan, uploads = node.create_plan(app, *COMMANDS["script"], timeout=3)
    launcher = node.start_launcher(plan, uploads)
    resource.prlimit(launcher.pid, RLIMIT_LOCKS, (1000, 1000))
    result = node.wait_for_launcher(plan, launcher)
    assert result.get_event(JobFinished).files == ("checkpoint",)


def test_process_left_running_is_terminated_and_reported(node, app):
    result = node.run_job(app, "sh", "-c", "setsid sleep 600 & echo $!").ok
    assert not is_running(result.stdout.strip())
    assert "left running" in result.get_event(Notice).text


def test_process_substitution_writes_its_last_output(node, app):
    result = node.run_job(app, "bash", "-c", "exec > >(sleep 0.1; tee log); echo done").ok
    assert result.stdout == "done\n"


def test_command_can_leave_its_process_group_whose_id_then_stays_reserved(node, app):
    body = """
        group_id = os.getpgrp()
        os.setsid()
        time.sleep(0.2)
        report(os.path.exists(f"/proc/{group_id}"))
    """
    assert node.run_job(app, "python", "-c", create_job_source(body)).report is True


@pytest.mark.slow
def test_timeout_does_not_reach_a_job_forked_by_the_same_server(node, app):
    settings = {"preload": ["json"], "env": {"SERVER": "new"}}
    first = TrainingJob(node, app, COMMANDS["python"], timeout=6, **settings)
    second = TrainingJob(node, app, COMMANDS["python"], **settings)
    assert first.wait().exit_code == 124
    assert is_running(second.pid)
    node.stop_launcher(second.launcher)
    assert second.wait().exit_code == 0
