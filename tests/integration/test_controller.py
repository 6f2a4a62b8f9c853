"""Jobs that a controller starts on one node: `--after`, `retries`, and stopping sweeps."""

import os
import signal

import pytest
from support.clusters import find_processes, wait_until

pytestmark = pytest.mark.slow

WAIT_FOR_FILE = """
    while not os.path.exists(sys.argv[1]): time.sleep(0.1)
    sys.exit(int(open(sys.argv[1]).read() or 0))
"""


class Client:
    """Runs the CLI in the project `app`, against the cluster `ray`."""

    def __init__(self, ray, app):
        self.ray, self.app = ray, app

    def run(self, command, *argv):
        return self.app.run_cli(command, "--address", self.ray.url, *argv, env=self.ray.env)

    def submit(self, *argv):
        return self.run("submit", "--no-wait", *argv).ok.stdout.strip()

    def get_status(self, job_id):
        return self.run("status", job_id, "--json").ok.json

    def get_ray_statuses(self, job_id):
        """Return the status of each Ray job that `job_id` consists of, by the rest of its ID."""
        return {
            row["submission_id"].removeprefix(job_id): row["status"]
            for row in self.ray.get_json("/api/jobs/")
            if (row["submission_id"] or "").startswith(job_id)
        }

    def wait_until_running(self, job_id, suffix):
        wait_until(lambda: self.get_ray_statuses(job_id).get(suffix) == "RUNNING")


def test_retries_cover_failed_and_killed_commands_under_one_id(job, oldest_or_current_ray):
    ray = oldest_or_current_ray
    source = """
        attempt = int(os.environ["RAYJOB_ATTEMPT"])
        print("attempt", attempt, "of", os.environ["RAYJOB_ID"], os.environ["TOKEN"][::-1])
        if attempt == 1: sys.exit(125)
        if attempt == 2: time.sleep(1); os.kill(os.getppid(), 9); time.sleep(60)
    """
    app = job(source, retries=3, secrets=["TOKEN"])
    client = Client(ray, app)

    result = app.submit(ray, "--json", env={"TOKEN": "s3cr3t-value"}).ok
    job_id = result.json["id"]
    lines = [f"attempt {number} of {job_id} eulav-t3rc3s" for number in (1, 2, 3)]
    assert [line for line in result.stderr.splitlines() if line in lines] == lines
    assert "attempt 1 failed, retrying: the command exited with status 125" in result.stderr
    assert result.json["attempt_count"] == 3

    attempts = client.get_status(job_id)["attempts"]
    assert [attempt["exit_code"] for attempt in attempts] == [125, 137, 0]
    assert attempts[2]["started"] - attempts[1]["ended"] >= 4
    assert client.run("logs", job_id).ok.stdout.splitlines()[1::2] == lines
    assert client.run("list", "--json").json[-1]["id"] == job_id
    assert "s3cr3t-value" not in str(ray.get_json("/api/jobs/"))

    assert client.run("delete", job_id).ok
    assert client.get_ray_statuses(job_id) == {}
    assert not list(ray.cache_directory.glob(f"work/{job_id}*"))


@pytest.mark.parametrize(
    ("arguments", "exit_code", "message", "attempt_count"),
    [
        (["--", "python", "-c", "exit(3)"], 3, "status 3", 2),
        (["--timeout", "0.1"], 124, "past its `timeout`", 1),
        (["--", "no-such-program"], 125, "is not a program", 1),
        (["--num-gpus", "1", "--start-timeout", "1"], 125, "within its `start-timeout`", 1),
    ],
)
def test_retries_end(job, ray, arguments, exit_code, message, attempt_count):
    result = job("time.sleep(300)").submit(ray, "--retries", "1", "--json", *arguments)
    result.assert_failed(exit_code, message)
    assert result.json["attempt_count"] == attempt_count


def test_failure_cancels_the_chain_of_dependents(job, ray, tmp_path):
    client = Client(ray, job(WAIT_FOR_FILE))
    gate = tmp_path / "gate"
    first = client.submit("--", "python", "main.py", str(gate))
    second = client.submit("--after", first[-6:])
    arguments = ["--after", second, "--submission-id", f"{second}-next"]
    third = client.submit(*arguments)
    assert "attaching" in client.run("submit", "--no-wait", *arguments).ok.stderr
    wait_until(lambda: client.get_status(third).get("waiting_for") == f"{second} to succeed")

    gate.with_suffix(".new").write_text("7")
    gate.with_suffix(".new").rename(gate)
    client.run("wait", third).assert_failed(143, "cancelled", f"{second} ended as CANCELLED")
    assert f"{first} ended as FAILED" in client.run("status", second).ok.stdout
    assert list(client.get_ray_statuses(third)) == [""]
    client.run("submit", "--after", first).assert_failed(2, "which ended as FAILED")


def test_stop_reaches_queued_pending_and_running_points(job, ray, tmp_path):
    client = Client(ray, job(WAIT_FOR_FILE, num_cpus=2, retries=1))
    arguments = ["--sweep", "x=0,1,2,3,4", "--max-concurrent", "2"]
    sweep = client.submit(*arguments, "--", "python", "main.py", f"{tmp_path}/{{x}}")
    # The two points compete for the node's two CPUs.
    wait_until(lambda: [*client.get_ray_statuses(sweep).values()].count("RUNNING") == 2)

    assert client.run("stop", f"{sweep[-6:]}.2").ok
    assert client.run("stop", f"{sweep}.0").ok
    wait_until(lambda: ".3.attempt1" in client.get_ray_statuses(sweep))
    client.run("delete", sweep).assert_failed(2, "stop it first")
    assert client.run("stop", sweep, "--json").ok.json["status"] == "STOPPED"

    suffixes = ["", ".0.attempt1", ".1.attempt1", ".3.attempt1"]
    assert client.get_ray_statuses(sweep) == dict.fromkeys(suffixes, "STOPPED")
    assert {f"{sweep}.2", f"{sweep}.4"} <= {*client.get_status(sweep)["points"]["CANCELLED"]}
    assert client.run("delete", sweep).ok
    assert client.get_ray_statuses(sweep) == {}


def test_status_says_what_never_ran_after_the_controller_is_killed(job, ray, tmp_path):
    client = Client(ray, job(WAIT_FOR_FILE))
    arguments = ["--sweep", "x=0,1,2", "--max-concurrent", "1"]
    sweep = client.submit(*arguments, "--", "python", "main.py", f"{tmp_path}/{{x}}")
    client.wait_until_running(sweep, ".0.attempt1")

    (controller_pid,) = find_processes(f"{tmp_path}/{{x}}")
    os.kill(controller_pid, signal.SIGKILL)
    wait_until(lambda: client.get_ray_statuses(sweep)[""] == "FAILED")
    status = client.run("status", sweep).ok.stdout
    for text in ("1 running: 0", "2 never ran: 1-2", f"rayjob rerun {sweep} --resume"):
        assert text in status
    client.run("wait", f"{sweep}.1").assert_failed(125, "never ran, because its controller died")

    assert client.run("stop", sweep).ok
    assert client.get_ray_statuses(sweep) == {"": "FAILED", ".0.attempt1": "STOPPED"}
