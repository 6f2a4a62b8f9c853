"""Each interface at its usual size and at ten times that."""

import json
import os
import subprocess
import time
import urllib.request
from functools import partial
from pathlib import Path

from support.clusters import find_processes
from support.projects import RAYJOB, Project, run_command

import rayjob
from benchmark.harness import MODULE_SOURCE, measure_seconds


def measure_bundles(harness):
    apps = {}
    for count in (2_000, 20_000):
        files = {f"data/{n % 50}/{n}.txt": f"{n}{MODULE_SOURCE}" for n in range(count // 2)}
        files |= {f"src/app/m{n}.py": f"NUMBER = {n}\n{MODULE_SOURCE}" for n in range(count // 2)}
        directory = harness.directory / f"files{count}"
        app = Project(directory, name="app", backend="hatchling", files=files, entrypoint="true")
        app.write({"src/app/main.py": "EDIT = 0\n", ".gitignore": "dist"}).lock().commit()
        apps[f"{count:,} files"] = app

    def run_with_api(app):
        with rayjob.submit(project=app.directory, address=harness.ray.url) as job:
            assert job.wait().exit_code == 0

    def measure_after_edit(action, app):
        harness.edit_source(app)
        return measure_seconds(action, app)

    for title, action in {
        "rayjob build after a code edit": lambda app: app.run_cli("build").ok,
        "rayjob inspect": lambda app: app.run_cli("inspect", "dist/app-1.0.rayjob").ok,
        "rayjob.build() after a code edit": Project.build_bundle,
        "rayjob.submit().wait() after a code edit": run_with_api,
    }.items():
        variants = {name: partial(measure_after_edit, action, app) for name, app in apps.items()}
        yield f"{title} (s)", harness.measure_alternately(variants)


def measure_logs(harness):
    def read_logs(job):
        return harness.small.run_cli("logs", job).ok

    variants = {}
    for size in (10, 100):
        code = f"import os\nfor _ in range({size}): os.write(1, (b'x' * 99 + b'\\n') * 10_000)"
        job = harness.small.run_cli(
            "submit", "--no-wait", "--", "python", "-c", code
        ).ok.stdout.strip()
        variants[f"{size} MB"] = partial(measure_seconds, read_logs, job)
    harness.wait_until_idle()
    yield "rayjob logs (s)", harness.measure_alternately(variants)


def _fill_the_job_table(harness, count):
    """Ray records a job with an invalid runtime_env, and fails it without starting a process."""
    body = json.dumps({"entrypoint": "true", "runtime_env": {"working_dir": "nowhere"}}).encode()
    headers = {"Authorization": f"Bearer {harness.ray.token}"}
    for _ in range(count - len(harness.ray.list_jobs())):
        request = urllib.request.Request(f"{harness.ray.url}/api/jobs/", body, headers)
        urllib.request.urlopen(request).close()
    harness.wait_until_idle()


def measure_job_list(harness):
    samples = {}
    for count in (100, 1000):
        _fill_the_job_table(harness, count)
        name = f"{len(harness.ray.list_jobs()):,} jobs"
        samples |= harness.measure_alternately(
            {name: lambda: measure_seconds(lambda: harness.small.run_cli("list").ok)}
        )
    yield "rayjob list (s)", samples


def measure_follower_load(harness):
    """Measure the head's CPU use over a minute, minus its use with no follower.

    A follower polls less often as its job ages, so the job is four minutes old by then.
    """
    _fill_the_job_table(harness, 1000)
    code = "import time\nwhile True: print(time.time()); time.sleep(5)"
    job = harness.small.run_cli("submit", "--no-wait", "--", "python", "-c", code).ok.stdout.strip()

    (gcs,) = {*find_processes("/gcs_server ")} & {*find_processes(str(harness.ray.directory))}
    dashboard_pids = {pid for name in ("dashboard", "Dashboard") for pid in find_processes(name)}
    session_pids = run_command("ps", "-o", "pid=", "--sid", str(os.getsid(gcs))).split()
    pids = {gcs} | dashboard_pids & {*map(int, session_pids)}

    assert len(pids) > 2, "the dashboard's processes were not found"

    def measure_cores():
        def get_cpu_ticks():
            stats = (Path(f"/proc/{pid}/stat").read_text() for pid in pids)
            return sum(sum(map(int, stat.rpartition(") ")[2].split()[11:13])) for stat in stats)

        before = get_cpu_ticks()
        time.sleep(60)
        return (get_cpu_ticks() - before) / os.sysconf("SC_CLK_TCK") / 60

    time.sleep(150)
    idle = measure_cores()
    command = [*RAYJOB, "logs", "-f", job]
    popen_options = {
        "cwd": harness.small.directory,
        "stdout": subprocess.DEVNULL,
        "stderr": subprocess.DEVNULL,
    }
    clients = [subprocess.Popen(command, **popen_options) for _ in range(20)]
    time.sleep(30)
    busy = measure_cores()
    harness.small.run_cli("stop", job)
    assert {client.wait() for client in clients} == {143}
    yield (
        "The head's load from 20 followers, with 1,000 past jobs (cores)",
        {"rayjob": [busy - idle]},
    )


SCENARIOS = {
    "bundles": measure_bundles,
    "logs": measure_logs,
    "listing": measure_job_list,
    "followers": measure_follower_load,
}
