"""Several nodes, in a network namespace that reaches nothing but a loopback index."""

import os
import signal
import threading
import time
from collections import namedtuple

import pytest
from support.clusters import CURRENT_RAY, OLDER_RAYS, find_processes, is_running, wait_until
from support.isolated_cluster import start_isolated_cluster
from support.projects import create_job_source, run_command
from support.servers import IndexServer

from rayjob.node.install.setup import RETRY_DELAY_SECONDS

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("many-nodes")]
# Each cluster takes minutes, so the Rays in between are tested on one node only.
newest_and_oldest_ray = pytest.mark.parametrize(
    "cluster", [CURRENT_RAY, OLDER_RAYS[-1]], indirect=True
)
one_ray = pytest.mark.parametrize("cluster", [CURRENT_RAY], indirect=True)

JOB_PRELUDE = """
    import ray
    ray.init()
    def describe():
        import helpers, {name}
        return [ray.util.get_node_ip_address(), {name}.VERSION, open("data.txt").read()]
    def run_on(number, **options):
        return ray.get(ray.remote(describe).options(resources={{f"n{{number}}": 1}}, **options).remote())
    def wait_for(path):
        while not os.path.exists(path): time.sleep(0.1)
"""


IsolatedCluster = namedtuple("IsolatedCluster", ["ray", "index"])


@pytest.fixture(scope="module")
def cluster(request, tmp_path_factory):
    """A three-node cluster whose workers may take 12 s to start, and its index."""
    env = {"RAY_worker_register_timeout_seconds": "12"}
    directory = tmp_path_factory.mktemp("cluster")
    with start_isolated_cluster(request.param, directory, (2, 3), env) as (ray, index):
        yield IsolatedCluster(ray, index)


@pytest.fixture
def cold_job(cluster, job):
    """Return a factory of jobs with a dependency that no node has installed."""
    index, name = cluster.index, f"dep{os.urandom(4).hex()}"
    index.add_wheel(name)

    def create_job(body, **settings):
        app = job(
            "",
            {"helpers.py": "", "data.txt": "data"},
            deps=[name],
            uv=index.get_uv_settings(default=True),
            **settings,
        )
        app.write(
            {"main.py": create_job_source(JOB_PRELUDE.format(name=name)) + create_job_source(body)}
        ).build_bundle()
        app.find_installs = lambda number: [
            *cluster.ray.get_cache_directory(number).glob(f"environments/{'?' * 24}/lib/*/*/{name}")
        ]
        index.requests.clear()
        return app

    yield create_job
    index.before_file = lambda request: None


def block_uv_cache(ray, number):
    """Replace a node's uv cache directory with a file, and return its path."""
    path = ray.get_cache_directory(number) / "uv"
    run_command("rm", "-rf", path)
    path.parent.mkdir(exist_ok=True)
    path.write_text("not a directory")
    return path


@newest_and_oldest_ray
def test_every_node_installs_once_eagerly_and_a_late_one_on_its_first_task(
    cluster, cold_job, tmp_path
):
    ray = cluster.ray
    job_count = len(ray.get_json("/api/jobs/"))
    (storage := tmp_path / "storage").mkdir()
    body = f"""
        print("up"); wait_for("{tmp_path}/go")
        ray.get(ray.remote(lambda: open("out/made", "w").close()).options(resources={{"n2": 1}}).remote())
        report([run_on(2), run_on(3), run_on(4)])
    """
    app = cold_job(body, links={"out": str(storage)})
    with app.start_submit(ray) as client:
        wait_until(lambda: all(map(app.find_installs, (1, 2, 3))))
        ray.add_worker(4)
        (tmp_path / "go").touch()
        stdout, stderr = client.communicate()
    ray.remove_worker(4)
    assert client.returncode == 0, stdout + stderr
    assert all(f'["127.0.0.{n}", "1.0", "data"]' in stdout for n in (2, 3, 4))
    assert [len(app.find_installs(n)) for n in (1, 2, 3, 4)] == [1] * 4
    assert (storage / "made").exists()
    assert len(ray.get_json("/api/jobs/")) == job_count + 1


@newest_and_oldest_ray
def test_another_node_applies_the_changes_of_the_driver_to_its_own_paths(cluster, job):
    body = """
        import ray
        os.environ["DATA"] = os.path.abspath("data.txt")
        os.environ["LD_LIBRARY_PATH"] = sys.prefix + "/lib"
        os.makedirs("outputs/1"); os.chdir("outputs/1")
        ray.init()

        @ray.remote(resources={"n2": 1})
        def describe():
            is_own_prefix = os.environ["LD_LIBRARY_PATH"] == sys.prefix + "/lib"
            return [os.getcwd(), os.environ["DATA"], is_own_prefix]

        report(ray.get(describe.remote()))
    """
    app = job(body, uv=cluster.index.get_uv_settings(default=True))
    cwd, data_path, is_own_prefix = app.submit(cluster.ray).report
    assert cwd.startswith(str(cluster.ray.get_cache_directory(2)))
    assert data_path == cwd.removesuffix("outputs/1") + "data.txt"
    assert is_own_prefix


@one_ray
def test_a_node_without_the_driver_preloads_too(cluster, cold_job):
    body = """
        forked = ray.remote(lambda: "rayjob_node" in sys.modules)
        report([ray.get(forked.options(resources={"n2": 1}).remote()), run_on(2)])
    """
    run = cold_job(body, preload=["json"]).submit(cluster.ray)
    is_forked, description = run.report
    assert is_forked, run.stderr
    assert description == ["127.0.0.2", "1.0", "data"]


@one_ray
def test_without_eager_install_only_nodes_with_tasks_install(cluster, cold_job):
    # The task brings modules of its own, so Ray does not fetch the bundle's for it.
    body = """
        uris = ray.get_runtime_context().runtime_env["py_modules"]
        report(run_on(2, runtime_env={"py_modules": uris[:1]}))
    """
    app = cold_job(body, eager_install=False)
    assert app.submit(cluster.ray).report == ["127.0.0.2", "1.0", "data"]
    assert not app.find_installs(3)


@newest_and_oldest_ray
def test_files_are_restored_when_a_task_sets_its_own_working_dir(cluster, cold_job):
    body = """
        own = ray.get_runtime_context().runtime_env["py_modules"][0]
        where = ray.remote(num_cpus=0, resources={"n2": 1})(lambda: ray.util.get_node_ip_address())
        report([ray.get(where.options(runtime_env={"working_dir": own}).remote()), run_on(2)])
    """
    report = cold_job(body, eager_install=False).submit(cluster.ray).report
    assert report == ["127.0.0.2", ["127.0.0.2", "1.0", "data"]]


@one_ray
def test_many_actors_on_a_cold_node_share_one_install_even_if_it_is_killed(cluster, cold_job):
    ray, index = cluster
    count = 8
    body = f"""
        @ray.remote(num_cpus=0, resources={{"n2": 1}})
        class Actor:
            def describe(self): return describe()
        report(ray.get([actor.describe.remote() for actor in [Actor.remote() for _ in range({count})]]))
    """
    app, killed = cold_job(body, eager_install=False), []

    def kill_the_first_installer(request):
        if not killed and (
            uv := find_processes(f"pip install --python {ray.get_cache_directory(2)}")
        ):
            installer = int(run_command("ps", "-o", "ppid=", "-p", uv[0]))
            for pid in (installer, uv[0]):
                os.kill(pid, signal.SIGKILL)
            killed.append(installer)

    index.before_file = kill_the_first_installer
    assert app.submit(ray).report == [["127.0.0.2", "1.0", "data"]] * count
    assert killed
    assert len(app.find_installs(2)) == 1
    assert all(
        (path / "size").exists()
        for path in ray.get_cache_directory(2).glob("environments/*-??????")
    )


@newest_and_oldest_ray
def test_an_install_may_exceed_rays_worker_start_timeout(cluster, cold_job):
    ray, index = cluster
    app = cold_job("report(run_on(2))", eager_install=False)
    index.before_file = lambda _: (
        bool(find_processes(f"install --python {ray.get_cache_directory(2)}")) and time.sleep(15)
    )
    assert app.submit(ray).report[0] == "127.0.0.2"


@one_ray
def test_a_failed_install_on_a_worker_fails_its_tasks_but_not_the_next_job(cluster, cold_job):
    ray = cluster.ray
    app = cold_job("report(run_on(3, max_retries=-1))")
    blocked = block_uv_cache(ray, 3)
    run = app.submit(ray)
    assert run.exit_code == 1
    assert "set-up failed on" in run.stdout
    assert "(127.0.0.3)" in run.stdout
    assert str(blocked) in run.stdout
    assert "failed  in set-up" in run.stderr
    blocked.unlink()
    assert app.submit(ray).report[0] == "127.0.0.3"


@one_ray
def test_a_full_disk_leaves_no_partial_environment(cluster, cold_job):
    ray = cluster.ray
    (cache := ray.get_cache_directory(5)).mkdir()
    run_command("mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", cache)
    try:
        ray.add_worker(5)
        app = cold_job("report(run_on(5, max_retries=-1))", eager_install=False)
        run = app.submit(ray).assert_failed(1, "failed  in set-up")
        assert "set-up failed on" in run.stdout
        assert "(127.0.0.5)" in run.stdout
        assert "No space left" in run.stdout
        assert "memory" not in run.stdout + run.stderr
        assert not [
            path
            for kind in ("environments", "tools")
            for path in (cache / kind).iterdir()
            if path.is_dir()
        ]
        run_command("mount", "-o", "remount,size=300m", cache)
        assert app.submit(ray).report[0] == "127.0.0.5"
    finally:
        ray.remove_worker(5)
        run_command("umount", "--lazy", cache)


@one_ray
def test_a_later_task_installs_again_and_a_handled_setup_failure_is_not_reported(cluster, cold_job):
    ray = cluster.ray
    blocked = block_uv_cache(ray, 3)
    body = f"""
        try: run_on(3)
        except RuntimeError: os.unlink("{blocked}"); time.sleep({RETRY_DELAY_SECONDS + 1})
        report(run_on(3)); sys.exit("my own fault")
    """
    run = cold_job(body).submit(ray).assert_failed(1, "failed  in command")
    assert 'REPORT ["127.0.0.3"' in run.stdout
    assert blocked.is_dir()


@one_ray
def test_a_job_level_setup_hook_disturbs_neither_installs_nor_doctor(cluster, cold_job):
    body = "report(ray.get(ray.remote(lambda: os.environ['HOOKED']).options(resources={'n2': 1}).remote()))"
    app = cold_job(body, runtime_env={"worker_process_setup_hook": "helpers.setup"})
    app.write({"helpers.py": "import os\ndef setup(): os.environ['HOOKED'] = 'yes'"})
    run = app.submit(cluster.ray)
    assert run.report == "yes"
    assert "set-up failed" not in run.stderr
    stdout = app.run_cli("doctor", "--address", cluster.ray.url, env=cluster.ray.env).ok.stdout
    assert all(
        f"(127.0.0.{number}): reaches {cluster.index.host}" in stdout for number in (1, 2, 3)
    )


@one_ray
def test_results_of_a_driver_on_a_worker_are_pulled_from_the_head_and_deleted(cluster, job):
    ray = cluster.ray
    body = "os.mkdir('out'); open('out/model.pt', 'w').write('m'); open('log', 'w').write('l')"
    uv = cluster.index.get_uv_settings(default=True)
    app = job(body, uv=uv, resources={"n2": 1}, outputs=["out/"], eager_install=False)
    with ray.serve_gcs_on_worker(2):
        job_id = app.submit(ray, "--json").ok.json["id"]
        record_path = ray.cache_directory / f"work/.rayjob/{job_id}/kept/listing"
        wait_until(lambda: b'"sealed"' in record_path.read_bytes())
    assert (app / f"rayjob-runs/{job_id}/out/model.pt").read_text() == "m"

    (ray.get_cache_directory(2) / f"work/{job_id}/_/_/job/log").unlink()
    pulled = app.run_cli("pull", "--address", ray.url, "--json", env=ray.env).ok.json
    assert (pulled["fetched"], pulled["present"]) == (["log"], ["out/model.pt"])
    assert app.run_cli("delete", job_id, "--address", ray.url, env=ray.env).exit_code == 0
    assert not [
        path for n in (1, 2) for path in ray.get_cache_directory(n).glob(f"work/**/{job_id}")
    ]


@one_ray
def test_vendored_and_mirrored_bundles_need_no_index(cluster, cold_job, tmp_path):
    ray, index = cluster
    app = cold_job("report(run_on(2))", eager_install=False)
    vendored, plain = (app.build_bundle(vendor=v).write(tmp_path / str(v)) for v in (True, False))
    for number in (1, 2):
        run_command("rm", "-rf", ray.get_cache_directory(number) / "tools")
    index.before_file = lambda request: request.reply(503) or True
    index.requests.clear()
    assert app.submit(ray, "--bundle", vendored).report[1] == "1.0"
    run_command("rm", "-rf", ray.get_cache_directory(2) / "tools")
    with IndexServer(index.directory) as mirror:
        assert (
            app.submit(
                ray, "--bundle", plain, "--env", f"UV_DEFAULT_INDEX={mirror.simple_url}"
            ).report[1]
            == "1.0"
        )
    assert not index.requests


@one_ray
def test_daemons_of_tasks_end_with_the_job_and_those_of_detached_actors_stay(cluster, cold_job):
    body = """
        import subprocess
        def start_daemon():
            return int(subprocess.getoutput("setsid sleep 300 >/dev/null 2>&1 & echo $!"))
        @ray.remote(resources={"n2": 1}, num_cpus=0)
        class Server:
            def start(self): return [os.getpid(), start_daemon()]
        task = ray.remote(max_calls=1)(start_daemon)
        tasks = [task.options(resources={name: 0.01}).remote() for name in ("n2", "node:127.0.0.1")]
        actor = Server.options(lifetime="detached").remote()
        server = ray.get(actor.start.remote())
        pids = ray.get(tasks)
        time.sleep(7)  # Longer than the interval at which a node looks for them.
        report([server, pids, [open(f"/proc/{pid}/stat").read().split()[2] for pid in pids]])
    """
    (actor_pid, actor_daemon), task_daemons, states = cold_job(body).submit(cluster.ray).report
    assert states == ["S", "S"]
    wait_until(lambda: not any(map(is_running, task_daemons)))
    assert is_running(actor_daemon)
    os.kill(actor_pid, signal.SIGKILL)
    wait_until(lambda: not is_running(actor_daemon))


@newest_and_oldest_ray
def test_when_the_drivers_node_dies_the_status_still_arrives(cluster, cold_job):
    ray = cluster.ray
    ray.add_worker(6)
    app = cold_job("", resources={"n6": 1}, eager_install=False)
    # No `ray.init`: on a worker, Ray would take the head's 127.0.0.1 for the worker's own address.
    app.write({"main.py": create_job_source("print('up'); time.sleep(300)")})
    with app.start_submit(ray) as client:
        while client.stdout.readline() not in ("up\n", ""):
            pass
        threading.Thread(target=ray.kill_node, args=[6]).start()
        stderr = client.stderr.read()
    assert client.returncode == 125
    assert "the driver's node died" in stderr
    assert "output is lost" in stderr
