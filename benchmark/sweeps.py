"""Sweeps: submitting, waiting, refilling slots, and reading the points of a large one."""

import os
import re
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from support.clusters import find_processes, wait_until
from support.jobs import get_dashboard, get_job_record

import rayjob
from benchmark import submitters
from benchmark.harness import measure_seconds

CONCURRENCY = 2
SHORT_POINT_COUNT = 20
RANKED_POINT_COUNT = 100
WRITE_METRIC = (
    "import json, sys; json.dump(dict(loss=-int(sys.argv[1])), open('metrics.json', 'w'))"
)
METRIC = "metrics.json:loss"


def _format_sweep_flags(point_count):
    return [
        f"--sweep=n={','.join(map(str, range(point_count)))}",
        f"--max-concurrent={CONCURRENCY}",
    ]


def _submit_sweep(app, point_count, **options):
    return rayjob.submit_sweep(
        project=app.directory,
        parameters={"n": range(point_count)},
        max_concurrent=CONCURRENCY,
        args=["{n}"],
        **options,
    )


def _list_points(sweep):
    return get_dashboard(sweep).list_points(get_job_record(sweep))


def _read_pss_megabytes(pid):
    rollup = Path(f"/proc/{pid}/smaps_rollup").read_text()
    return int(re.search(r"(?m)^Pss: +(\d+) kB", rollup)[1]) * 1024 / 10**6


def _measure_controller_memory(marker):
    """Return the PSS of the controller whose command has `marker`, and of Ray's supervisor."""
    (pid,) = find_processes(f"{marker} {{n}}")
    parent_pid = Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()[1]
    assert "JobSupervisor" in Path(f"/proc/{parent_pid}/cmdline").read_text()
    return _read_pss_megabytes(pid) + _read_pss_megabytes(parent_pid)


def measure_large_sweep(harness):
    app = harness.small
    marker = os.urandom(8).hex()
    command = ["python", "-c", "import time; time.sleep(600)", marker]
    memory_samples = []

    def submit_with_cli():
        flags = ["--no-wait", *_format_sweep_flags(1000)]
        return app.run_cli("submit", *flags, "--", *command, "{n}").ok.stdout.strip()

    def submit_with_api():
        with _submit_sweep(app, 1000, entrypoint=command) as sweep:
            return sweep.id

    def wait_until_full(sweep):
        wait_until(lambda: all(p.status == "RUNNING" for p in _list_points(sweep)[:CONCURRENCY]))

    def measure_acceptance(submit):
        harness.edit_source(app)
        harness.wait_until_idle()
        start_time = time.perf_counter()
        sweep = rayjob.Sweep(cluster, submit())
        seconds = time.perf_counter() - start_time
        wait_until_full(sweep)
        memory_samples.append(_measure_controller_memory(marker))
        sweep.stop()
        return seconds

    with rayjob.connect(project=app.directory) as cluster:
        variants = {"rayjob submit --sweep": submit_with_cli, "submit_sweep()": submit_with_api}
        timed = {name: partial(measure_acceptance, submit) for name, submit in variants.items()}
        yield "1,000 points, until accepted (s; target 3)", harness.measure_alternately(timed)
        yield "1,000 points, PSS on the head (MB; target 150)", {"rayjob": memory_samples}

        sweep = rayjob.Sweep(cluster, submit_with_api())
        wait_until_full(sweep)
        variants = {
            "rayjob status": lambda: app.run_cli("status", sweep.id).ok,
            "rayjob list --sweep": lambda: app.run_cli("list", "--sweep", sweep.id).ok,
            "Sweep.points()": sweep.points,
        }
        timed = {name: partial(measure_seconds, action) for name, action in variants.items()}
        yield "1,000 points, of which 998 are queued (s)", harness.measure_alternately(timed)
        sweep.stop()


def measure_short_points(harness):
    """Each point is the benchmark's usual job, which connects to Ray and runs two tasks."""
    app = harness.small
    refill_samples = []

    def run_loop():
        run_job = submitters.prepare_uv_run(harness.ray, app)
        with ThreadPoolExecutor(CONCURRENCY) as pool:
            outputs = list(pool.map(lambda _: run_job(), range(SHORT_POINT_COUNT)))
        assert all(" [3, 6]" in output for output in outputs)

    def run_with_cli():
        flags = _format_sweep_flags(SHORT_POINT_COUNT)
        assert app.run_cli("submit", *flags, "--", *submitters.COMMAND, "{n}").ok

    def run_with_api():
        with _submit_sweep(app, SHORT_POINT_COUNT) as sweep:
            assert sweep.wait().exit_code == 0
            points = _list_points(sweep)
        end_times = sorted(point.ended for point in points)
        for point, end_time in zip(points[CONCURRENCY:], end_times, strict=False):
            refill_samples.append(point.started - end_time)

    def measure_after_edit(action):
        harness.edit_source(app)
        harness.wait_until_idle()
        return measure_seconds(action)

    variants = {
        "(a) uv run, in a loop": run_loop,
        "rayjob submit --sweep": run_with_cli,
        "submit_sweep().wait()": run_with_api,
    }
    submitters.prepare_uv_run(harness.ray, app)()
    assert app.run_cli("submit").ok
    timed = {name: partial(measure_after_edit, action) for name, action in variants.items()}
    title = f"{SHORT_POINT_COUNT} short points, {CONCURRENCY} at a time (s; target 0.5 x)"
    yield title, harness.measure_alternately(timed, warm_up=False)
    yield "From a point's end until Ray accepts the next (s; target 1)", {"rayjob": refill_samples}


def measure_ranking(harness):
    app = harness.small
    entrypoint = ["python", "-c", WRITE_METRIC]
    with _submit_sweep(app, RANKED_POINT_COUNT, entrypoint=entrypoint) as sweep:
        assert sweep.wait().exit_code == 0
        best_id = f"{sweep.id}.{RANKED_POINT_COUNT - 1}"

        def rank_with_cli():
            result = app.run_cli("list", "--sweep", sweep.id, "--metric", METRIC, "--json")
            assert result.ok.json[0]["id"] == best_id

        def rank_with_api():
            assert sweep.best(METRIC).id == best_id

        variants = {
            "rayjob list --metric": rank_with_cli,
            "Sweep.best()": rank_with_api,
            "rayjob status": lambda: app.run_cli("status", sweep.id).ok,
        }
        timed = {name: partial(measure_seconds, action) for name, action in variants.items()}
        yield f"{RANKED_POINT_COUNT} finished points (s)", harness.measure_alternately(timed)


def measure_sweeps(harness):
    yield from measure_large_sweep(harness)
    yield from measure_short_points(harness)
    yield from measure_ranking(harness)


SCENARIOS = {"sweep": measure_sweeps}
