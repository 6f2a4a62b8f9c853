"""Cancelling, stopping, waiting for and deleting jobs, by ID and by filter."""

import os
import signal
import time

import pytest
from support.clusters import (
    CURRENT_RAY,
    OLDER_RAYS,
    is_running,
    parametrize_ray_versions,
    wait_until,
)
from support.jobs import get_job_record
from support.projects import Project

import rayjob

pytestmark = pytest.mark.slow

SAVE_ON_SIGTERM = """
    import signal
    def save_model(*_):
        time.sleep(float(sys.argv[1])); print("saving")
        open("model.pt", "w").write("saved")
        sys.exit()
    signal.signal(signal.SIGTERM, save_model)
    print(os.getpid()); time.sleep(300)
"""


def bind_cli(ray, app, **env):
    """Return a function that runs the CLI in the project `app`, against the cluster `ray`."""
    return lambda *argv: app.run_cli(*argv, "--address", ray.url, env={**ray.env, **env})


def count_listed_drivers(ray):
    return sum(row["type"] == "DRIVER" for row in ray.get_json("/api/jobs/"))


def list_supervisor_states(ray, job_id):
    actors = ray.get_json("/api/v0/actors?limit=10000")["data"]["result"]["result"]
    return [actor["state"] for actor in actors if actor["name"].endswith(job_id)]


def extract_ids(result):
    return [job["id"] for job in result.json]


def assert_newest_job_is_cancelled(ray, run_cli):
    job_id = run_cli("status", "--json").json["id"]
    assert wait_until(lambda: list_supervisor_states(ray, job_id) == ["DEAD"])
    assert "status  CANCELLED" in run_cli("status").ok.stdout
    assert extract_ids(run_cli("list", "--status", "cancelled", "--json"))[-1] == job_id
    assert not [name for name in extract_ids(run_cli("list", "--json")) if "rayjob-cancel" in name]


def test_start_timeout_cancels_pending_job(job, ray):
    run_cli = bind_cli(ray, job("pass", num_gpus=1, start_timeout=2))
    driver_count = count_listed_drivers(ray)

    result = run_cli("submit", "--json")
    result.assert_failed(125, "1 GPU for the driver, which no node has", "cancelled")
    assert result.json["failed_in"] == "scheduling"
    assert_newest_job_is_cancelled(ray, run_cli)
    assert count_listed_drivers(ray) == driver_count


def test_stop_cancels_pending_job(job, oldest_or_current_ray):
    ray = oldest_or_current_ray
    run_cli = bind_cli(ray, job("pass", num_gpus=1))
    driver_count = count_listed_drivers(ray)
    assert run_cli("submit", "--no-wait").exit_code == 0

    assert "cancelled" in run_cli("stop").ok.stderr
    assert_newest_job_is_cancelled(ray, run_cli)
    assert count_listed_drivers(ray) == driver_count


def test_start_timeout_is_enforced_without_client(job, ray, tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", ray.token)
    release_file = tmp_path / "release"
    marker_file = tmp_path / "ran"
    app = job(
        f"print('up')\nwhile not os.path.exists('{release_file}'): time.sleep(0.05)", num_cpus=2
    )
    # The first job reserves every CPU until the second job's start timeout has expired.
    with app.start_submit(ray) as blocking_client:
        try:
            blocking_client.stdout.readline()
            late_job = rayjob.submit(
                project=app.directory,
                address=ray.url,
                entrypoint=["touch", str(marker_file)],
                start_timeout=1,
            )
            wait_until(lambda: time.time() > get_job_record(late_job).started + 1)
        finally:
            release_file.touch()
    with late_job:
        wait_until(lambda: get_job_record(late_job).is_finished)
        assert late_job.status() == "FAILED"
    assert not marker_file.exists()


def test_filters_select_own_jobs_unless_all_users_is_passed(project, ray, tmp_path):
    app = project(entrypoint="sleep 300").lock()
    commit = app.commit()
    run_as_user = bind_cli(ray, app)
    run_as_other_user = bind_cli(ray, app, XDG_DATA_HOME=str(tmp_path / "other"))
    sweep = ("--metadata", "sweep=a")
    own_ids = [run_as_user("submit", "--no-wait", *sweep).ok.stdout.strip() for _ in range(2)]
    other_id = run_as_other_user("submit", "--no-wait", *sweep).ok.stdout.strip()

    # `list` shows every user's jobs, but the default job is the user's newest.
    table = run_as_user("list", *sweep).ok.stdout
    assert table.count("sweep=a") == 3
    assert table.count(commit[:7]) == 3
    assert "USER" in table
    assert run_as_user("status", "--json").json["id"] == own_ids[1]

    # `stop` requires confirmation, and leaves the other user's job running.
    run_as_user("stop", *sweep).assert_failed(2, "--yes", own_ids[0])
    assert extract_ids(run_as_user("stop", *sweep, "--yes", "--json")) == own_ids
    list_running = ("list", "--status=RUNNING", *sweep, "--json")
    assert wait_until(lambda: extract_ids(run_as_user(*list_running))) == [other_id]

    run_as_user("delete", other_id).assert_failed(2, "stop it first")
    assert run_as_other_user("stop").exit_code == 0
    short_ids = [job_id[-6:] for job_id in (*own_ids, other_id)]
    assert run_as_user("wait", *short_ids).assert_failed(143).stderr.count("stopped") == 3

    assert run_as_user("delete", *sweep, "--all-users", "--yes").exit_code == 0
    assert run_as_user("list", *sweep, "--json").json == []


def test_stop_and_delete_reject_partial_id(project, ray):
    run_cli = bind_cli(ray, project(entrypoint="sleep 300").lock())
    assert run_cli("submit", "--no-wait", "--submission-id", "run-10").exit_code == 0

    run_cli("stop", "run-1").assert_failed(2, "only a part of run-10")
    assert run_cli("status", "run-1", "--json").json["status"] in ("PENDING", "RUNNING")
    assert run_cli("stop", "run-10").exit_code == 0

    run_cli("delete", "run-1").assert_failed(2, "only a part of run-10")
    run_cli("delete", ".").assert_failed(125, "knows no job")
    assert "deleted  run-10" in run_cli("delete", "run-10").ok.stderr


def test_wait_fails_if_no_job_matches_filters(project, ray):
    run_cli = bind_cli(ray, project())
    run_cli("wait", "--metadata", "sweep=typo").assert_failed(2, "no job matches")


@pytest.mark.parametrize(
    ("any_ray", "cause"),
    [
        (CURRENT_RAY, "timeout"),
        *parametrize_ray_versions("stop", older_versions=OLDER_RAYS[-1:]),
        *parametrize_ray_versions("killed launcher", older_versions=OLDER_RAYS[-1:]),
    ],
    indirect=["any_ray"],
)
def test_child_of_shell_script_saves_outputs_on_termination(job, any_ray, cause):
    files = {"train.sh": 'echo $PPID; python main.py "$1"; echo evaluating'}
    app = job(SAVE_ON_SIGTERM, files, outputs=["model.pt"])
    # Longer than Ray takes to kill the launcher's process group, and within a stop's 3 s.
    save_seconds = "0.5" if cause == "stop" else "4"
    flags = ["--timeout", "5"] if cause == "timeout" else []
    with app.start_submit(any_ray, *flags, "--", "bash", "train.sh", save_seconds) as client:
        launcher_pid = int(client.stdout.readline())
        python_pid = int(client.stdout.readline())
        if cause == "stop":
            assert bind_cli(any_ray, app)("stop").exit_code == 0
        elif cause == "killed launcher":
            os.kill(launcher_pid, signal.SIGKILL)
        _, stderr = client.communicate()

    assert client.returncode == {"timeout": 124, "stop": 143, "killed launcher": 137}[cause]
    model_paths = app.directory.glob("rayjob-runs/*/model.pt")
    assert [path.read_text() for path in model_paths] == ["saved"], stderr
    assert not is_running(python_pid)


def test_job_timeout_is_enforced_after_wait_times_out(project, ray, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", ray.token)
    app = project(entrypoint="sleep 300").lock()
    with rayjob.submit(project=app.directory, address=ray.url, timeout=3) as job:
        with pytest.raises(TimeoutError):
            job.wait(timeout=0.5)
        wait_until(lambda: get_job_record(job).is_finished)
        result = job.wait(timeout=0)
    assert result.exit_code == 124
    assert result.message == "the command ran past its `timeout`"


def test_default_job_in_workspace_root_includes_members(project, ray):
    root = project("root", uv={"workspace": {"members": ["m/*"]}})
    Project(root / "m/member", entrypoint="echo from the member")
    assert root.lock().submit(ray, "--package", "member").exit_code == 0
    assert bind_cli(ray, root)("logs").ok.stdout == "from the member\n"
