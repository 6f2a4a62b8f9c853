"""`submit --watch`, from a save to the line with the result."""

import subprocess
import time
from functools import partial

from support.projects import UV

from benchmark import submitters
from benchmark.comparisons import measure_after_edit

IDLE_SECONDS = 5
"""The time between two saves, in which the standby job starts."""


def measure_watch(harness, size):
    app = getattr(harness, size)
    command = [UV, "run", "rayjob", "submit", "preload", "--watch"]

    def measure_save():
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        harness.wait_until_idle()
        with subprocess.Popen(command, cwd=app.directory, **pipes) as client:
            try:
                read_until(client, "watching")
                time.sleep(IDLE_SECONDS)
                expected = harness.edit_source(app)
                start_time = time.perf_counter()
                read_until(client, expected)
                elapsed = time.perf_counter() - start_time
                read_until(client, "watching")
            finally:
                client.terminate()
        return elapsed

    variants = {
        "rayjob --watch with preload": measure_save,
        "(a) uv run": partial(measure_after_edit, harness, app, submitters.prepare_uv_run),
    }
    yield f"From a save to the result, {size} (s)", harness.measure_alternately(variants)


def read_until(client, text):
    lines = []
    for line in client.stdout:
        lines.append(line)
        if text in line:
            return
        assert "watching" not in line, "".join(lines)
    raise AssertionError("".join(lines))


SCENARIOS = {f"watch_{size}": partial(measure_watch, size=size) for size in ("medium", "torch")}
