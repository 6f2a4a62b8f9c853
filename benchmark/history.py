"""The cost of recording history in a submit, and the duration of a rerun."""

import os
import subprocess
import sys
import time
from functools import partial

from support.projects import RAYJOB, Project

import rayjob
from benchmark.harness import MODULE_SOURCE, measure_seconds
from rayjob.bundle.builder import build_bundle
from rayjob.bundle.submit_config import load_submit_config
from rayjob.config.loader import Request
from rayjob.history import recorder
from rayjob.job.plan import create_plan
from rayjob.job.secrets import Secrets


def _create_project(harness, name, files, megabytes=0):
    settings = {"additional_files": ["data.bin"]} if megabytes else {}
    app = Project(
        harness.directory / name,
        "app",
        backend="hatchling",
        files=files,
        entrypoint="true",
        **settings,
    )
    with (app / "data.bin").open("wb") as file:
        file.writelines(os.urandom(2**20) for _ in range(megabytes))
    return app.write({"src/app/main.py": "EDIT = 0\n", ".gitignore": "data.bin"}).lock()


def measure_recording(harness):
    """The step is timed by itself: it is smaller than the spread between whole submits."""
    files = {f"data/{n % 50}/{n}.txt": f"{n}{MODULE_SOURCE}" for n in range(2500)}
    files |= {f"src/app/m{n}.py": f"NUMBER = {n}\n{MODULE_SOURCE}" for n in range(2500)}
    apps = {
        "small": harness.small,
        "large": harness.large,
        "5,000 files": _create_project(harness, "history-files", files),
        "80 MB of data": _create_project(harness, "history-data", {}, megabytes=80),
    }

    def measure_after_edit(app):
        harness.edit_source(app)
        config = load_submit_config(Request(project=app.directory, address=harness.ray.url), None)
        bundle = build_bundle(config)
        plan, uploads = create_plan(config, bundle, Secrets())
        start_time = time.perf_counter()
        with recorder.Recorder(config).prepare(bundle, plan, uploads) as commit:
            commit()
        return 1000 * (time.perf_counter() - start_time)

    variants = {name: partial(measure_after_edit, app) for name, app in apps.items()}
    yield (
        "Recording history, in a resubmit after a code edit (ms)",
        harness.measure_alternately(variants),
    )


def measure_recording_memory(harness):
    app = _create_project(harness, "history-gibibyte", {}, megabytes=1024)
    command = [*RAYJOB, "submit", "--no-wait", "--address", harness.ray.url]
    client = subprocess.Popen(command, cwd=app.directory, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(client.pid, 0)
    client.returncode = os.waitstatus_to_exitcode(status)
    assert client.returncode == 0
    harness.wait_until_idle()
    (app / "data.bin").unlink()
    peak = usage.ru_maxrss / (10**6 if sys.platform == "darwin" else 10**3)
    yield "Client memory in a first submit (MB)", {"a 1 GiB file": [peak]}


def measure_reruns(harness):
    def run_with_cli(app, job):
        assert "RESULT" in app.run_cli("rerun", job.id).ok.stdout

    def run_with_api(_, job):
        assert job.rerun().wait().exit_code == 0

    def measure_when_idle(action, app, job):
        harness.wait_until_idle()
        return measure_seconds(action, app, job)

    with rayjob.connect(address=harness.ray.url) as cluster:
        apps = {"small": harness.small, "large": harness.large}
        jobs = {
            name: rayjob.submit(project=x.directory, cluster=cluster) for name, x in apps.items()
        }
        for title, action in {
            "rayjob rerun": run_with_cli,
            "Job.rerun().wait()": run_with_api,
        }.items():
            variants = {
                name: partial(measure_when_idle, action, app, jobs[name])
                for name, app in apps.items()
            }
            yield f"{title} (s)", harness.measure_alternately(variants)


SCENARIOS = {
    "history": measure_recording,
    "history_memory": measure_recording_memory,
    "reruns": measure_reruns,
}
