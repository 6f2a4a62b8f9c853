"""Jobs that start with the results of other jobs, through the command line and on real Ray."""

import hashlib
import os
from functools import partial
from pathlib import Path

import pytest
from support.clusters import CURRENT_RAY, wait_until
from support.isolated_cluster import start_isolated_cluster

from rayjob.cluster.local import get_local_jobs_directory

pytestmark = pytest.mark.slow

JOBS = {
    "prepare": {"entrypoint": ["sh", "-c", "echo $VALUE >data; test $VALUE != bad"]},
    "train": {"entrypoint": "cat in/data", "inputs": ["prepare:data:in/"]},
}
DATA_SHA256 = hashlib.sha256(b"1\n").hexdigest()
COUNT = 'echo x >>count; cat count; test "$1" = good -o $(wc -l <count) = 2'


def run_cli(app, ray, command, *arguments):
    return app.run_cli(command, "--address", ray.url, *arguments, env=ray.env)


def get_job_id(run):
    return next(line.split()[1] for line in run.stderr.splitlines() if line.split()[:1] == ["job"])


def test_named_input_is_pinned_checked_and_shown(project, ray):
    app = project(f"app{os.urandom(4).hex()}", jobs=JOBS, files={"README": ""}).lock()
    cli = partial(run_cli, app, ray)
    cli("submit", "train").assert_failed(2, "rayjob submit prepare")
    first = cli("submit", "prepare", "--env", "VALUE=1", "--json").ok.json
    cli("submit", "prepare", "--env", "VALUE=bad").assert_failed(1)

    initial_ids = ray.list_job_ids()
    cli("submit", "train", "--input", "prepare:typo").assert_failed(2, "no result at `typo`")
    cli("submit", "train", "--input", "prepare:data:README").assert_failed(2, "collides")
    assert ray.list_job_ids() <= initial_ids

    original = cli("submit", "train").ok
    assert original.stdout == "1\n"
    assert f"comes from {first['id']}, since the newer run" in original.stderr
    label = f"{first['id']}:data:in/ (hash {DATA_SHA256[:12]})"
    assert label in cli("status").ok.stdout

    second = cli("submit", "prepare", "--env", "VALUE=2", "--json").ok.json
    assert cli("rerun", get_job_id(original)).ok.stdout == "1\n"
    changed = cli("rerun", "--input", f"{second['id'][-6:]}:data:in/").ok
    assert changed.stdout == "2\n"
    difference = app.run_cli("diff", get_job_id(original), get_job_id(changed)).ok.stdout
    assert f"{label} -> {second['id']}:data:in/" in difference

    Path(first["folder"], "data").write_text("edited\n")
    cli("rerun", get_job_id(original)).assert_failed(125, "has changed")


def test_rerun_of_a_queued_job_gets_the_input_that_it_waited_for(project, ray, tmp_path):
    app = project(f"app{os.urandom(4).hex()}", jobs=JOBS).lock()
    cli = partial(run_cli, app, ray)
    script = f"until test -e {tmp_path}/gate; do sleep 0.1; done; echo 1 >data"
    app.update_settings(jobs=JOBS | {"prepare": {"entrypoint": ["sh", "-c", script]}})
    source_id = get_job_id(cli("submit", "prepare", "--no-wait").ok)
    job_id = get_job_id(cli("submit", "train", "--no-wait").ok)
    cli("rerun", source_id, "--resume").assert_failed(2, "cannot resume")
    stopped_id = get_job_id(cli("submit", "--after", source_id, "--no-wait", "--", "true").ok)
    assert cli("stop", stopped_id).ok
    queue = cli("rerun", stopped_id, "--dry-run").ok.json["spec"]["queue"]
    assert [dependency["id"] for dependency in queue["dependencies"]] == [source_id]
    (tmp_path / "gate").touch()
    assert cli("wait", job_id).ok
    label = f"{source_id}:data:in/ (hash {DATA_SHA256[:12]})"
    assert cli("status", job_id, "--json").ok.json["inputs"] == label
    (planned_input,) = cli("rerun", job_id, "--dry-run").ok.json["spec"]["inputs"]
    assert planned_input["digest"] == DATA_SHA256


def test_resumed_sweep_runs_only_its_failed_point_from_that_points_results(project, ray, tmp_path):
    app = project().lock()
    cli = partial(run_cli, app, ray)
    run = cli("submit", "--sweep", "kind=good,bad", "--", "sh", "-c", COUNT, "sh", "{kind}")
    sweep_id = get_job_id(run.assert_failed(1))
    cli("submit", "--input", f"{sweep_id}:count", "--", "true").assert_failed(2, "is a sweep")

    resumed_id = get_job_id(cli("rerun", sweep_id, "--resume").ok)
    assert cli("status", resumed_id, "--json").json["points"] == {"SUCCEEDED": [f"{resumed_id}.1"]}
    cli("rerun", resumed_id, "--resume").assert_failed(2, "none can be resumed")

    whole_sweep = cli("rerun", sweep_id, "--dry-run").ok.json["spec"]["queue"]
    assert whole_sweep["sweep"]["parameters"] == {"kind": ["good", "bad"]}
    point = cli("rerun", f"{sweep_id[-6:]}.1", "--dry-run").ok.json["spec"]
    assert (point["command"][-1], point.get("queue")) == ("bad", None)
    assert "sh good -> " in app.run_cli("diff", f"{sweep_id}.0", f"{sweep_id}.1").ok.stdout
    assert (
        app.run_cli("checkout", f"{sweep_id}.1", tmp_path / "out", "--json").ok.json["command"][-1]
        == "bad"
    )
    app.run_cli("diff", f"{sweep_id}.0", f"{sweep_id}.2").assert_failed(2, "has no point 2")


def test_inputs_attempts_and_resumes_outlive_the_local_cluster(project):
    command = ["sh", "-c", COUNT, "sh", "bad"]
    jobs = {"count": {"entrypoint": command, "retries": 1, "outputs": ["count"]}}
    app = project(deps=[f"ray[default]=={CURRENT_RAY}"], python=">=3.11", jobs=jobs).lock()
    job_id = get_job_id(app.run_cli("submit", "count", "--cluster", "local").ok)
    flags = ["--resume", "--retries", "0", "--input", "count:count:old"]
    assert app.run_cli("rerun", *flags, "--", "cat", "count", "old").ok.stdout == "x\n" * 4

    assert app.run_cli("delete", job_id, "--cluster", "local").ok
    assert not list(get_local_jobs_directory().glob(f"{job_id}*"))


WORKER_PRELUDE = """
    import ray, subprocess
    def run_on(number, script):
        run = ray.remote(lambda: subprocess.getoutput(script))
        return ray.get(run.options(resources={f"n{number}": 1}).remote())
"""


def test_files_of_a_worker_reach_the_driver_and_a_late_node(job, tmp_path):
    body = f"""
    if not os.path.exists("state"):
        run_on(2, "head -c 40000000 /dev/urandom >big; touch empty old; echo 1 >state")
        report(run_on(2, "sha256sum big; stat -c %y big"))
    elif sys.argv[1:] == ["late"]:
        open("{tmp_path}/ready", "w")
        script = "sha256sum in; stat -c %y in"
        report([subprocess.getoutput(script), run_on(3, script), run_on(3, "rm old; echo 2 >state")])
    """
    with (
        start_isolated_cluster(CURRENT_RAY, tmp_path, [2]) as (ray, index),
        ray.serve_gcs_on_worker(2),
        ray.serve_gcs_on_worker(3),
    ):
        app = job(WORKER_PRELUDE + body, uv=index.get_uv_settings(default=True))
        cli = partial(run_cli, app, ray)
        first = cli("submit", "--env", "RAYJOB_COLLECT_GB=0.001")
        expected = first.report.replace("big", "in")

        arguments = ["--resume", "--input", f"{get_job_id(first)}:big:in", "--no-wait"]
        second_id = get_job_id(cli("rerun", *arguments, "--", "python", "main.py", "late").ok)
        wait_until((tmp_path / "ready").exists)
        ray.add_worker(3)
        assert cli("logs", "-f", second_id).report == [expected, expected, ""]

        ray.remove_worker(3)
        third = cli("rerun", "--resume", "--", "sh", "-c", "ls; cat state").ok
        assert set(third.stdout.split()) >= {"big", "empty", "in", "2"}
        assert "old" not in third.stdout.split()
        assert "state~" not in third.stdout
