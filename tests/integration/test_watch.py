"""`submit --watch`, on real clusters."""

import json
import queue
import signal
import threading
from contextlib import closing, contextmanager
from types import SimpleNamespace

import pytest
from support.clusters import CURRENT_RAY, wait_until
from support.isolated_cluster import start_isolated_cluster
from support.projects import create_job_source

from rayjob.cli import watch
from rayjob.cli.follow import JobReporter
from rayjob.cli.options import RequestOptions
from rayjob.config.loader import Request
from rayjob.errors import ClusterError

NO_RAY = SimpleNamespace(env={})
REPORT_JOB = """
    import ray, edit
    def describe():
        import edit
        return [edit.VALUE, os.environ.get("SETTING"), os.environ.get("TOKEN")]
    open("out.txt", "w").write(str(edit.VALUE))
    report({"id": os.environ["RAYJOB_ID"], "cwd": os.getcwd(), "task": ray.get(ray.remote(describe).remote())})
"""
SLEEP_JOB = """
    import edit
    report({"id": os.environ["RAYJOB_ID"], "value": edit.VALUE})
    time.sleep(edit.VALUE)
"""


class WatchClient:
    def __init__(self, process):
        self.process = process
        self._stdout, self._stderr = queue.SimpleQueue(), queue.SimpleQueue()
        self._all_lines = []
        for stream, lines in ((process.stdout, self._stdout), (process.stderr, self._stderr)):
            threading.Thread(target=self._copy_lines, args=(stream, lines), daemon=True).start()

    def read_report(self):
        return json.loads(self._read_until(self._stdout, "REPORT ")[-1].partition(" ")[2])

    def read_messages(self, text="watching"):
        return "".join(self._read_until(self._stderr, text))

    def _copy_lines(self, stream, lines):
        for line in stream:
            self._all_lines.append(line)
            lines.put(line)
        lines.put("")

    def _read_until(self, source, text):
        lines = []
        while not lines or text not in lines[-1]:
            try:
                lines.append(source.get(timeout=90))
            except queue.Empty:
                lines.append("")
            assert lines[-1], "".join(self._all_lines)
        return lines


@contextmanager
def start_watch(app, ray, *flags, **options):
    with app.start_submit(ray, "--watch", *flags, **options) as process:
        yield WatchClient(process)
        process.send_signal(signal.SIGINT)


def list_standby_ids(ray, app, statuses=("RUNNING",)):
    jobs = (job for job in ray.list_jobs() if job["status"] in statuses)
    ids = [job["submission_id"] for job in jobs if "standby" in job["metadata"].values()]
    return [job_id for job_id in ids if job_id.startswith(app.name)]


@pytest.mark.parametrize(
    "flags",
    ["--no-wait", "--submission-id=a", "--bundle=a", "-i", "--sweep=a=1", "--after=a", "--json"],
)
def test_incompatible_flag_is_rejected(flags):
    from click.testing import CliRunner

    from rayjob.cli import cli

    result = CliRunner().invoke(cli, ["submit", "--watch", flags])
    assert result.exit_code == 2
    assert f"--watch cannot be combined with {flags.partition('=')[0]}" in result.output


@pytest.mark.slow
def test_standby_job_becomes_an_ordinary_job(job, oldest_or_current_ray):
    ray = oldest_or_current_ray
    files = {"edit.py": "VALUE = 1", ".env": "TOKEN=first-token", ".gitignore": ".env"}
    app = job(REPORT_JOB, files, name="reporter", outputs=["out.txt"], env_file=".env", retries=2)

    def run_cli(*arguments):
        return app.run_cli(*arguments, "--address", ray.url, env=ray.env).ok

    with start_watch(app, ray) as client:
        first = client.read_report()
        client.read_messages()
        (standby_id,) = wait_until(lambda: list_standby_ids(ray, app))
        assert standby_id not in run_cli("list").stdout
        assert run_cli("status", "--json").json["id"] == first["id"]

        app.write({"pyproject.toml": "[broken"})
        assert "error:" in client.read_messages()
        app.write({"edit.py": "VALUE = 2", ".env": "TOKEN=second-token"})
        app.update_settings(env={"SETTING": "new"}, entrypoint="python main.py 'a b'")
        second = client.read_report()
        assert "succeeded" in client.read_messages("succeeded")
        assert second["id"] == standby_id and second["cwd"] != first["cwd"]
        assert second["task"] == [2, "new", "second-token"]
        assert (app / f"rayjob-runs/{standby_id}/out.txt").read_text() == "2"
        client.read_messages()

        status = run_cli("status", "--json").json
        plan = run_cli("submit", "--dry-run", "--retries=0").json
        expected_metadata = {
            **plan["request"]["metadata"],
            "rayjob.run": status["metadata"]["rayjob.run"],
        }
        assert (status["id"], status["command"]) == (standby_id, "python main.py 'a b'")
        assert expected_metadata.items() <= status["metadata"].items()
        assert status["started"] == pytest.approx(
            float(status["metadata"]["rayjob.submitted"]), abs=1
        )
        assert json.dumps(second) in run_cli("logs").stdout
        assert "edit.py" in app.run_cli("diff", first["id"], standby_id).stdout
    assert client.process.returncode == 130
    wait_until(lambda: not list_standby_ids(ray, app, ["PENDING", "RUNNING"]))


@pytest.mark.slow
def test_save_stops_the_run_and_killed_client_leaves_no_standby_job(job, ray):
    app = job(SLEEP_JOB, {"edit.py": "VALUE = 600"}, name="sleeper", num_cpus=1)
    with start_watch(app, ray) as client:
        first = client.read_report()
        app.write({"edit.py": "VALUE = 0"})
        assert client.read_report()["value"] == 0
        client.read_messages()
        assert ray.get_json(f"/api/jobs/{first['id']}")["status"] == "STOPPED"
        assert not list_standby_ids(ray, app, ["PENDING", "RUNNING"]), "it would reserve the CPU"

        app.update_settings(num_cpus=0)
        client.read_report()
        client.read_messages()
        (standby_id,) = wait_until(lambda: list_standby_ids(ray, app))
        assert app.run_cli("stop", standby_id, "--address", ray.url, env=ray.env).ok
        app.write({"edit.py": "VALUE = 0.0"})
        assert client.read_report()["id"] != standby_id
        client.read_messages()
        wait_until(lambda: list_standby_ids(ray, app))
        client.process.kill()
    wait_until(lambda: not list_standby_ids(ray, app))


@pytest.mark.slow
def test_run_that_an_outage_left_is_stopped_before_the_next(job, ray, monkeypatch):
    app = job(SLEEP_JOB, {"edit.py": "VALUE = 600"}, name="outage")
    for name, value in ray.env.items():
        monkeypatch.setenv(name, value)
    job_ids = []

    def lose_connection(dashboard, plan, *_):
        job_ids.append(plan.id)
        raise ClusterError("no response", "check the cluster")

    def save_file(*_):
        app.write({"edit.py": f"VALUE = 0  # {len(job_ids)}"})

    monkeypatch.setattr(watch, "follow_job", lose_connection)
    monkeypatch.setattr(watch.console, "print_exception", save_file)
    request = Request(project=app.directory, address=ray.url)
    with closing(watch._WatchSession(request, JobReporter(RequestOptions()))) as session:
        session.run_next_job()
        session.run_next_job()
    assert len(job_ids) == 2
    assert ray.get_json(f"/api/jobs/{job_ids[0]}")["status"] == "STOPPED"
    wait_until(lambda: ray.get_json(f"/api/jobs/{job_ids[1]}")["status"] == "SUCCEEDED")


@pytest.mark.slow
def test_late_node_gets_uploads_after_their_pin_has_expired(job, tmp_path):
    env = {"RAY_RUNTIME_ENV_TEMPORARY_REFERENCE_EXPIRATION_S": "3"}
    body = """
        import ray
        def describe():
            import edit
            return [edit.VALUE, os.environ["TOKEN"], ray.util.get_node_ip_address()]
        time.sleep(4)
        report(ray.get(ray.remote(describe).options(resources={"n2": 1}).remote()))
    """
    with start_isolated_cluster(CURRENT_RAY, tmp_path, [], env) as (ray, index):
        app = job(
            "", {"edit.py": "VALUE = 1"}, secrets=["TOKEN"], uv=index.get_uv_settings(default=True)
        )
        with start_watch(app, ray, env={"TOKEN": "a-secret-token"}) as client:
            client.read_messages()
            (standby_id,) = wait_until(lambda: list_standby_ids(ray, app))
            app.write({"edit.py": "VALUE = 2", "main.py": create_job_source(body)})
            assert standby_id in client.read_messages("uploaded")
            ray.add_worker(2)
            assert client.read_report() == [2, "a-secret-token", "127.0.0.2"]


@pytest.mark.slow
def test_local_cluster_stays_up(job):
    app = job(
        "import edit; report([edit.VALUE, os.environ['RAY_ADDRESS']])", {"edit.py": "VALUE = 1"}
    )
    with start_watch(app, NO_RAY, "--cluster=local", address=False) as client:
        _, address = client.read_report()
        client.read_messages()
        app.write({"edit.py": "VALUE = 2"})
        assert client.read_report() == [2, address]
