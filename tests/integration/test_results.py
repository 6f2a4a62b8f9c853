"""Downloading a job's results from a Ray cluster."""

import hashlib
import json
import os
import sys
from random import Random

import pytest
from support.clusters import CURRENT_RAY, OLDER_RAYS, wait_until
from support.isolated_cluster import start_isolated_cluster
from support.jobs import get_dashboard
from support.projects import PEAK_MEMORY_WRAPPER, RAYJOB, run_cli, run_command
from support.servers import FaultProxy, create_random_faults

import rayjob


def read_record(ray, job_id):
    path = ray.cache_directory / f"work/.rayjob/{job_id}/kept/listing"
    return {"state": "open", **(json.loads(path.read_bytes()) if path.exists() else {})}


def list_system_jobs(ray):
    return [job for job in ray.list_jobs() if job["submission_id"].startswith("rayjob-")]


def read_pulled_files(directory):
    files = (
        path for path in directory.rglob("*") if path.is_file() and ".rayjob" not in path.parts
    )
    return {str(path.relative_to(directory)): path.read_text() for path in files}


def test_output_is_downloaded_and_usable_in_the_next_job(job, ray):
    app = job("os.mkdir('out'); open('out/model.pt', 'w').write('weights'); open('log.txt', 'w')")
    app.commit()
    job_id = app.submit(ray, "--output", "out/", "--json").ok.json["id"]
    model = app / f"rayjob-runs/{job_id}/out/model.pt"
    assert model.read_text() == "weights"
    assert app.run_git("status", "--porcelain") == ""
    assert app.submit(ray, "--file", f"{model}:in.pt", "--", "cat", "in.pt").ok.stdout == "weights"


@pytest.mark.slow
def test_results_are_available_from_start_until_deletion(
    job, oldest_or_current_ray, tmp_path, monkeypatch
):
    ray = oldest_or_current_ray
    monkeypatch.setenv("RAY_AUTH_TOKEN", ray.env["RAY_AUTH_TOKEN"])
    body = """
        import signal
        signal.signal(signal.SIGTERM, lambda *_: (open("last", "w").write("saved"), sys.exit()))
        for n in range(10): open(f"f{n}", "w").write(str(n))
        os.chmod("f1", 0o755); print("ready"); time.sleep(300)
    """
    app = job(body, {"key.json": "hunter2"}, secret_files=["key.json"])
    output_directory = tmp_path / "pulled"
    with rayjob.submit(project=app.directory, address=ray.url) as submitted:
        wait_until(lambda: submitted.logs() == b"ready\n")
        assert submitted.pull("f[12]", to=output_directory).fetched == ["f1", "f2"]
        assert os.access(output_directory / "f1", os.X_OK)

        assert submitted.stop() == "STOPPED"
        assert [file.path for file in submitted.files()] == [*(f"f{n}" for n in range(10)), "last"]
        options = ["-o", output_directory, "--address", ray.url, "--json"]
        assert app.run_cli("pull", submitted.id[-6:], *options).ok.json["present"] == ["f1", "f2"]
        assert (output_directory / "last").read_text() == "saved"

        job_directory = submitted.wait().folder
        submitted.delete()
        assert not os.path.exists(job_directory)
        assert get_dashboard(submitted).find_job(submitted.id) is None


@pytest.mark.slow
def test_second_run_with_the_same_id_overwrites_nothing_of_the_first(job, ray):
    app = job("open('model.pt', 'w').write(sys.argv[1])", outputs=["model.pt"])

    def run_on_cluster(*arguments):
        return app.run_cli(*arguments, "--address", ray.url, env=ray.env)

    def submit_nightly(content):
        return app.submit(ray, "--submission-id", "nightly", "--", "python", "main.py", content)

    assert submit_nightly("A").exit_code == 0
    assert run_on_cluster("delete", "nightly").exit_code == 0
    assert "in rayjob-runs/nightly@" in submit_nightly("B").ok.stderr
    result = run_on_cluster("pull", "nightly", "-o", "rayjob-runs/nightly")
    result.assert_failed(2, "model.pt", "would overwrite")
    assert (app / "rayjob-runs/nightly/model.pt").read_text() == "A"
    assert [path.read_text() for path in app.directory.glob("rayjob-runs/*@*/model.pt")] == ["B"]


@pytest.mark.slow
def test_growing_large_file_is_downloaded_as_it_was_listed(job, ray, tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", ray.token)
    body = """
        with open("a", "w") as a, open("z", "w") as z, open("log", "wb", 0) as log:
            print("first", file=a, flush=True); print("last", file=z, flush=True)
            log.write(bytes(70 * 2**20)); print("ready")
            while True: log.write(b"x"); time.sleep(0.001)
    """
    with rayjob.submit(project=job(body).directory, address=ray.url) as submitted:
        wait_until(lambda: submitted.logs() == b"ready\n")
        assert submitted.pull(to=tmp_path / "pulled").fetched == ["a", "log", "z"]
        submitted.stop()
    assert (tmp_path / "pulled/log").read_bytes().rstrip(b"x") == bytes(70 * 2**20)
    assert (tmp_path / "pulled/z").read_text() == "last\n"
    wait_until(lambda: not list(ray.directory.glob("ray/session_latest/logs/rayjob/*/part*")))


@pytest.mark.slow
def test_ended_job_is_pulled_while_the_cluster_accepts_no_job(job, oldest_or_current_ray):
    ray = oldest_or_current_ray
    body = """
        import ray
        ray.get(ray.remote(lambda: open("model.pt", "w").write("weights")).remote())
        for n in range(30): open(f"small{n}", "w").write(str(n))
    """
    app = job(body)
    job_id = app.submit(ray, "--json", "--metadata", f"sweep={app.directory}").ok.json["id"]
    wait_until(lambda: read_record(ray, job_id)["state"] == "sealed")

    with FaultProxy(ray, lambda request: 503 if request.command == "POST" else None) as proxy:
        options = ["--address", proxy.url, "-o", "pulled", "--json"]
        filters = ["--metadata", f"sweep={app.directory}"]
        (pulled,) = app.run_cli("pull", *filters, *options, env=ray.env).ok.json
    assert len(pulled["fetched"]) == 31
    assert (app / f"pulled/{job_id}/model.pt").read_text() == "weights"
    assert (app / f"pulled/{job_id}/small29").read_text() == "29"

    (app / f"pulled/{job_id}/model.pt").write_text("mine")
    result = app.run_cli("pull", *filters, "--address", ray.url, "-o", "pulled", env=ray.env)
    result.assert_failed(125, "skipped model.pt")


@pytest.mark.slow
def test_file_that_a_detached_actor_writes_after_the_job_is_pulled(job, ray, tmp_path):
    body = f"""
        import ray
        class Writer:
            def __init__(self): open("early", "w").close()
            def write_late(self):
                while not os.path.exists("{tmp_path}/go"): time.sleep(0.1)
                open("late", "w").close()
                os.unlink("{tmp_path}/go")
                os._exit(0)
        actor = ray.remote(num_cpus=0)(Writer).options(lifetime="detached").remote()
        actor.write_late.remote()
        while not os.path.exists("early"): time.sleep(0.1)
        time.sleep(0.5)
    """
    app = job(body)
    job_id = app.submit(ray, "--json").ok.json["id"]
    wait_until(lambda: read_record(ray, job_id)["state"] == "in-use")
    (tmp_path / "go").touch()
    wait_until(lambda: not (tmp_path / "go").exists())
    pulled = app.run_cli("pull", job_id, "--address", ray.url, "--json", env=ray.env).ok.json
    assert pulled["fetched"] == ["early", "late"]


@pytest.mark.slow
def test_checkpoints_that_are_rewritten_all_the_time_arrive_complete(
    job, ray, tmp_path, monkeypatch
):
    monkeypatch.setenv("RAY_AUTH_TOKEN", ray.token)
    body = """
        def save(path, step):
            with open(path, "wb", 0) as file:
                for _ in range(10): file.write(bytes([step % 256]) * 2**18); time.sleep(0.01)
        for step in range(10**6):
            save("in-place.pt", step); save("tmp", step); os.replace("tmp", "replaced.pt")
            if not step: print("ready")
    """
    with rayjob.submit(project=job(body).directory, address=ray.url) as submitted:
        wait_until(lambda: submitted.logs() == b"ready\n")
        pulled = submitted.pull("*.pt", to=tmp_path / "pulled")
        submitted.stop()
    assert pulled.fetched == ["in-place.pt", "replaced.pt"]
    for name in pulled.fetched:
        content = (tmp_path / "pulled" / name).read_bytes()
        assert content == content[:1] * (10 * 2**18)


KILLED_CLIENT = """
import os, sys, rayjob
from rayjob.job import system_jobs
from rayjob.job.pull.node_source import NodeSource
system_jobs._CLIENT_TIMEOUT_SECONDS = 2
NodeSource.stream_files = lambda *_: os._exit(9)
rayjob.Job(rayjob.connect(address=sys.argv[1]), sys.argv[2]).pull()
"""


@pytest.mark.slow
def test_system_job_of_a_killed_client_ends_and_leaves_no_trace(job, ray):
    app = job("open('model.pt', 'w').write('x'); print('ready'); time.sleep(300)")
    job_id = app.submit(ray, "--no-wait").ok.stdout.strip()
    wait_until(lambda: list(ray.cache_directory.glob(f"work/{job_id}/**/model.pt")))
    client = [sys.executable, "-c", KILLED_CLIENT]
    assert run_cli(ray.url, job_id, cwd=app.directory, env=ray.env, command=client).exit_code == 9
    assert list_system_jobs(ray)
    assert app.run_cli("stop", job_id, "--address", ray.url, env=ray.env).exit_code == 0
    wait_until(lambda: not list_system_jobs(ray))


TWO_NODE_JOB = """
    import ray
    def write(name):
        os.makedirs("out/empty", exist_ok=True)
        for path in ("out/model.pt", "scratch.txt"): open(path, "w").write(name)
    def write_on_worker():
        write("worker")
        for n in range(300): open(f"out/{n}", "w").write(str(n))
        os.symlink(os.path.abspath("scratch.txt"), "last")
        open("too-large.bin", "wb").write(bytes(2 * 10**6))
    write("head")
    ray.get(ray.remote(write_on_worker).options(resources={"n2": 1}).remote())
"""


@pytest.mark.slow
@pytest.mark.parametrize("version", [CURRENT_RAY, OLDER_RAYS[-1]])
def test_results_arrive_after_the_worker_was_removed_and_the_head_restarted(job, tmp_path, version):
    with start_isolated_cluster(version, tmp_path, [2]) as (ray, index):

        def run_on_cluster(*arguments):
            return app.run_cli(*arguments, "--address", ray.url, env=ray.env)

        app = job(
            TWO_NODE_JOB,
            uv=index.get_uv_settings(default=True),
            env={"RAYJOB_COLLECT_GB": "0.001"},
        )
        submitted = app.submit(ray, "--json").ok
        job_id = submitted.json["id"]
        assert submitted.json["uncollected_files"] == ["too-large.bin"]
        assert "too-large.bin" in submitted.stderr
        assert run_on_cluster("pull", "*.bin", "--json").ok.json["fetched"] == ["too-large.bin"]

        ray.restart_head()
        assert run_on_cluster("list", "--json").ok.json == []
        status = run_on_cluster("status", "--json").ok.json
        assert (status["id"], status["status"]) == (job_id, "SUCCEEDED")
        assert status["usage"]["peak_memory_bytes"] == submitted.json["usage"]["peak_memory_bytes"]
        run_on_cluster("pull", "-o", "all").assert_failed(125, "too-large.bin", "127.0.0.2")
        expected = {
            "out/model.pt": "head",
            "out/model~127.0.0.2.pt": "worker",
            "scratch.txt": "head",
            "scratch~127.0.0.2.txt": "worker",
            "last": "worker",
            **{f"out/{n}": str(n) for n in range(300)},
        }
        assert read_pulled_files(app / "all") == expected
        assert (app / "all/out/empty").is_dir()
        assert run_on_cluster("pull", job_id[-6:], "out/", "-o", "some").exit_code == 0

        assert run_on_cluster("delete", job_id).exit_code == 0
        assert not list(ray.cache_directory.glob(f"work/**/{job_id}"))
        assert not list(ray.directory.glob(f"ray/session_*/logs/job-driver-{job_id}.log"))
        wait_until(lambda: not list_system_jobs(ray))


LARGE_RESULTS_JOB = """
    import random, ray
    ray.init()
    def write_small_files():
        for n in range(6000):
            os.makedirs(f"out/{n % 50}", exist_ok=True)
            open(f"out/{n % 50}/{n}", "w").write(str(n) * 50)
        open("log.txt", "w").write("not an output")
    ray.get(ray.remote(write_small_files).options(resources={"n2": 1}).remote())
    block = random.Random(1).randbytes(10**6)
    with open("large.bin", "wb") as file:
        for n in range(400): file.write(b"%08d" % n + block[8:])
    print("written")
    while not os.path.exists(sys.argv[1]): time.sleep(0.1)
"""


def compute_large_file_sha256():
    block = Random(1).randbytes(10**6)
    digest = hashlib.sha256()
    for n in range(400):
        digest.update(b"%08d" % n + block[8:])
    return digest.hexdigest()


@pytest.mark.slow
def test_400_mb_and_6000_files_are_pulled_despite_faults_and_a_node_lost_in_the_job(job, tmp_path):
    exit_marker = tmp_path / "exit"

    def count_collected_files():
        return sum("location" in file for file in read_record(ray, job_id).get("files", ()))

    with start_isolated_cluster(CURRENT_RAY, tmp_path, [2]) as (ray, index):
        app = job(LARGE_RESULTS_JOB, uv=index.get_uv_settings(default=True), outputs=["out/"])
        submitted = app.submit(ray, "--no-wait", "--", "python", "main.py", exit_marker).ok
        job_id = submitted.stdout.strip()
        wait_until(lambda: count_collected_files() == 6001, timeout=200)
        ray.remove_worker(2)
        exit_marker.touch()
        waited = app.run_cli("wait", "--address", ray.url, env=ray.env).ok
        assert "127.0.0.2 left the cluster" in waited.stderr

        with FaultProxy(ray, create_random_faults(seed=3)) as proxy:
            measured_rayjob = [sys.executable, "-c", PEAK_MEMORY_WRAPPER, *RAYJOB]
            arguments = ["pull", "--address", proxy.url, "-o", "pulled"]
            pulled = run_cli(*arguments, cwd=app.directory, env=ray.env, command=measured_rayjob).ok

    peak_memory_kb = int(pulled.stderr.split()[-1])
    assert peak_memory_kb < 200_000
    for n in range(6000):
        assert (app / f"pulled/out/{n % 50}/{n}").read_text() == str(n) * 50
    assert (app / "pulled/log.txt").read_text() == "not an output"
    large_file = app / "pulled/large.bin"
    assert run_command("sha256sum", large_file).split()[0] == compute_large_file_sha256()
    large_file.unlink()
