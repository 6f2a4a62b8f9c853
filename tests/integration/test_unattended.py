"""Pipelines, retries and sweeps on two nodes, with the client killed after it has submitted."""

import json
import os
import time
import urllib.error
from contextlib import ExitStack

import pytest
from support.clusters import CURRENT_RAY, wait_until
from support.isolated_cluster import start_isolated_cluster
from support.projects import create_job_source

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("unattended")]

INPUT_MEGABYTES = int(os.environ.get("RAYJOB_TEST_INPUT_MB", 120))
UPLOAD_RETENTION_SECONDS = 10

PREPARE = """
    import hashlib, ray
    @ray.remote(resources={"n2": 1})
    def write_data(megabytes):
        digest, block = hashlib.sha256(), os.urandom(10**6)
        with open("data.bin", "wb") as file:
            for index in range(megabytes):
                chunk = index.to_bytes(8) + block[8:]
                file.write(chunk); digest.update(chunk)
        return digest.hexdigest(), os.stat("data.bin").st_mtime_ns
    while not os.path.exists(sys.argv[2]): time.sleep(0.1)
    report(ray.get(write_data.remote(int(sys.argv[1]))))
"""
CONSUME = """
    import hashlib, ray
    def describe():
        digest = hashlib.file_digest(open("data.bin", "rb"), "sha256").hexdigest()
        return digest, os.stat("data.bin").st_mtime_ns
    remote = ray.remote(describe).options(resources={"n2": 1}).remote()
    report([describe(), ray.get(remote), os.environ["TOKEN"] == "s3cr3t" + "-value"])
"""
TRAIN = """
    import ray
    @ray.remote(resources={"spot": 1}, max_retries=0)
    def train():
        first_epoch = int(open("checkpoint").read()) if os.path.exists("checkpoint") else 0
        with open("checkpoint", "w") as file: file.write(str(first_epoch + 5))
        if os.environ["RAYJOB_ATTEMPT"] == "1": time.sleep(600)
        return first_epoch
    report(ray.get(train.remote()))
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    env = {"RAY_RUNTIME_ENV_TEMPORARY_REFERENCE_EXPIRATION_S": str(UPLOAD_RETENTION_SECONDS)}
    directory = tmp_path_factory.mktemp("cluster")
    with ExitStack() as stack:
        ray, index = stack.enter_context(start_isolated_cluster(CURRENT_RAY, directory, [2], env))
        for number in (2, 3, 4):
            stack.enter_context(ray.serve_gcs_on_worker(number))
        yield ray, index


@pytest.fixture
def ray(cluster):
    return cluster[0]


@pytest.fixture
def create_app(cluster, job):
    def create(body, files=None, **settings):
        return job(body, files, uv=cluster[1].get_uv_settings(default=True), **settings)

    return create


def submit_and_kill_client(ray, app, *arguments, env=None):
    """Return the job's ID."""
    with app.start_submit(ray, *arguments, env=env) as client:
        lines = []
        while not lines or lines[-1].split()[:1] != ["job"]:
            lines.append(client.stderr.readline())
            assert lines[-1], lines
        client.kill()
    return lines[-1].split()[1]


def run_cli(ray, app, command, *arguments):
    return app.run_cli(command, "--address", ray.url, *arguments, env=ray.env)


def follow_report(ray, app, job_id):
    output = run_cli(ray, app, "logs", "-f", job_id).ok.stdout
    return json.loads(output.rpartition("REPORT ")[2].splitlines()[0])


def has_upload(ray, uri):
    """Return whether Ray has the upload, and make it retain that for a while."""
    try:
        ray.get_json(f"/api/packages/{uri.replace('://', '/')}")
    except urllib.error.HTTPError:
        return False
    except json.JSONDecodeError:  # The response has no body.
        return True


def test_large_result_feeds_a_queued_job_whose_secrets_last_until_it_ends(
    ray, create_app, tmp_path
):
    app = create_app(PREPARE, {"consume.py": create_job_source(CONSUME)})
    gate = tmp_path / "gate"
    command = ["python", "main.py", str(INPUT_MEGABYTES), str(gate)]
    first = submit_and_kill_client(ray, app, "--output", "data.bin", "--", *command)
    arguments = ["--input", f"{first}:data.bin", "--secret", "TOKEN", "--", "python", "consume.py"]
    second = submit_and_kill_client(ray, app, *arguments, env={"TOKEN": "s3cr3t-value"})
    secrets_uri = ray.get_json(f"/api/jobs/{second}")["runtime_env"]["py_modules"][-1]
    time.sleep(UPLOAD_RETENTION_SECONDS + 2)  # From now on, only the controller retains uploads.
    gate.touch()

    on_head, on_worker, has_secret = follow_report(ray, app, second)
    assert on_head == on_worker == follow_report(ray, app, first)
    assert has_secret
    wait_until(lambda: ray.get_json(f"/api/jobs/{second}")["status"] == "SUCCEEDED")
    time.sleep(5)
    assert not has_upload(ray, secrets_uri)
    assert run_cli(ray, app, "delete", first, second).ok


def test_job_whose_worker_is_killed_finishes_from_its_checkpoint(ray, create_app):
    app = create_app(TRAIN, outputs=["checkpoint"], retries=1)
    ray.add_worker(3, '--resources={"spot": 1}')
    job_id = submit_and_kill_client(ray, app)
    collected_files = f"work/.rayjob/{job_id}*/kept/{'?' * 64}"
    wait_until(lambda: [*ray.cache_directory.glob(collected_files)])
    wait_until(lambda: "checkpoint" in run_cli(ray, app, "pull", job_id, "--list").stdout)

    ray.kill_node(3)
    ray.add_worker(4, '--resources={"spot": 1}')
    assert follow_report(ray, app, job_id) == 5
    attempts = run_cli(ray, app, "status", job_id, "--json").json["attempts"]
    assert [attempt["status"] for attempt in attempts] == ["FAILED", "SUCCEEDED"]
    ray.kill_node(4)


def test_twelve_points_run_two_at_a_time_and_survive_a_failure(ray, create_app, tmp_path):
    source = """
        with open(sys.argv[1], "a") as file: file.write(json.dumps(sys.argv[2:]) + chr(10))
        sys.exit(sys.argv[2:] == ["0", "a b"])
    """
    app = create_app(source)
    texts = ["a b", "$(exit) {x}", "'\""]
    flags = ["--sweep", "x=0,1,2,3", "--sweep", f"y={','.join(texts)}"]
    command = ["python", "main.py", str(tmp_path / "calls"), "{x}", "{y}"]
    sweep = submit_and_kill_client(ray, app, *flags, "--max-concurrent", "2", "--", *command)

    assert run_cli(ray, app, "wait", sweep).exit_code == 1
    calls = map(json.loads, (tmp_path / "calls").read_text().splitlines())
    assert sorted(calls) == sorted([str(x), y] for x in range(4) for y in texts)
    points = run_cli(ray, app, "status", sweep, "--json").json["points"]
    assert (points["FAILED"], len(points["SUCCEEDED"])) == ([f"{sweep}.0"], 11)
    rows = [row for row in ray.list_jobs() if row["submission_id"].startswith(f"{sweep}.")]
    concurrency = [
        sum(other["start_time"] <= row["start_time"] < other["end_time"] for other in rows)
        for row in rows
    ]
    assert max(concurrency) == 2
