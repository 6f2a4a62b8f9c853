"""`preload` with real Ray workers."""

import pytest
from support.clusters import CURRENT_RAY, RayCluster, get_ray_venv
from support.projects import create_wheel

from rayjob.node.preload.server import MAX_SERVERS

pytestmark = pytest.mark.slow


def test_forks_have_their_own_random_state_and_rays_thread_count(job, oldest_or_current_ray):
    body = """
        import ray
        def probe():
            import numpy, threadpoolctl
            return {
                "is_forked": "rayjob_node" in sys.modules,
                "random": numpy.random.random(),
                "thread_count": max(pool["num_threads"] for pool in threadpoolctl.threadpool_info()),
                "variable": os.environ.get("TASK_VARIABLE"),
            }
        ray.init()
        task = ray.remote(max_calls=1)(probe)
        all_options = [{}, {}, {"num_cpus": 2}]
        for name in ("TASK_VARIABLE", "OPENBLAS_VERBOSE"):
            all_options.append({"runtime_env": {"env_vars": {name: "0"}}})
        report([probe(), *(ray.get(task.options(**options).remote()) for options in all_options)])
    """
    app = job(body, deps=["numpy", "threadpoolctl"], python=">=3.11", preload=["numpy.random"])
    result = app.submit(oldest_or_current_ray)

    assert len({process["random"] for process in result.report}) == 6
    assert [process["is_forked"] for process in result.report] == [True] * 5 + [False]
    assert [process["variable"] for process in result.report] == [None] * 4 + ["0", None]
    assert [task["thread_count"] for task in result.report[1:4]] == [1, 1, 2]
    assert result.stderr.count("`preload` is not used") == 1
    assert "reads OPENBLAS_VERBOSE" in result.stderr
    assert (
        1
        <= len(list(oldest_or_current_ray.cache_directory.glob("preload/*.socket")))
        <= MAX_SERVERS
    )


def test_library_that_reads_the_thread_count_gets_that_of_its_task(job, ray):
    body = """
        import ray
        @ray.remote(num_cpus=2)
        def get_thread_count():
            import numexpr
            return ["rayjob_node" in sys.modules, numexpr.nthreads, numexpr.get_num_threads()]
        report(ray.get(get_thread_count.remote()))
    """
    result = job(body, deps=["numexpr"], python=">=3.12", preload=["numexpr"]).submit(ray)
    assert result.report == [True, 2, 2]


def test_task_under_a_profiler_is_not_forked(job, ray):
    body = """
        import ray
        task = ray.remote(lambda: "rayjob_node" in sys.modules)
        # The effect of Ray's `nsight` field on a worker, without the profiler.
        profiled_task = task.options(runtime_env={"py_executable": "env python"})
        report(ray.get([task.remote(), profiled_task.remote()]))
    """
    assert job(body, preload=["ray"]).submit(ray).report == [True, False]


def test_task_that_changes_an_input_before_its_import_fails(job, ray, tmp_path):
    body = """
        import ray
        @ray.remote
        def read_setting():
            os.environ["SETTING"] = "changed"
            import reader
        ray.get(read_setting.remote())
    """
    wheel = create_wheel(tmp_path, "reader", files={"reader.py": "import os; os.getenv('SETTING')"})
    result = job(body, packages=[str(wheel)], preload=["reader"]).submit(ray)
    assert result.exit_code == 1
    assert "the import of `reader` reads SETTING" in result.stdout


def test_learned_modules_exclude_one_whose_input_a_task_changes(job, ray, tmp_path):
    body = """
        import ray
        @ray.remote(max_calls=1)
        def read_setting(name):
            os.environ[name] = "changed"
            import reader, safe
            return [reader.VALUE, safe.IMPORT_PID != os.getpid()]
        report(ray.get(read_setting.remote("SETTING")))
    """
    files = {
        "reader.py": "import os; VALUE = os.getenv('SETTING')",
        "safe.py": "import os; IMPORT_PID = os.getpid()",
    }
    app = job(body, packages=[str(create_wheel(tmp_path, "reader", files=files))], preload=True)
    first, second = (app.submit(ray) for _ in range(2))
    assert first.report == ["changed", False]
    assert second.report == ["changed", True]
    assert "`preload` is not used" not in first.stderr + second.stderr


def test_ray_itself_is_preloaded_for_workers_only_from_2_61(job, any_ray):
    body = """
        import ray
        def is_forked(): return "rayjob_node" in sys.modules
        report([is_forked(), ray.get(ray.remote(is_forked).remote())])
    """
    result = job(body, preload=["ray"]).submit(any_ray)
    is_driver_forked, is_worker_forked = result.report
    assert is_driver_forked
    if any_ray.venv == get_ray_venv(CURRENT_RAY):
        assert is_worker_forked
        assert "needs Ray 2.61" not in result.stderr
    else:
        assert not is_worker_forked
        assert "needs Ray 2.61" in result.stderr


GPU_PROBE = """
    import ray
    ray.init()
    def probe():
        return {"is_forked": "rayjob_node" in sys.modules, "devices": os.environ["CUDA_VISIBLE_DEVICES"]}
    report([probe(), ray.get(ray.remote(num_gpus=1)(probe).remote())])
"""


@pytest.fixture(scope="class")
def gpu_cluster():
    # Ray does not check that the GPUs exist.
    env = {"CUDA_VISIBLE_DEVICES": "4,5"}
    with RayCluster(get_ray_venv(CURRENT_RAY), "--num-gpus=2", env=env) as cluster:
        yield cluster


@pytest.mark.xdist_group("preload-gpus")
class TestGpus:
    def test_each_fork_sees_the_gpu_that_ray_assigned(self, job, gpu_cluster):
        result = job(GPU_PROBE, num_gpus=1, preload=["json"]).submit(gpu_cluster)
        driver, worker = result.report
        assert driver["is_forked"], result.stderr
        assert worker["is_forked"], result.stderr
        assert {driver["devices"], worker["devices"]} == {"4", "5"}

    def test_worker_falls_back_if_an_import_reads_the_gpus(self, job, gpu_cluster, tmp_path):
        files = {"reader.py": "import os; os.getenv('CUDA_VISIBLE_DEVICES')"}
        wheel = create_wheel(tmp_path, "reader", files=files)
        app = job(GPU_PROBE, num_gpus=1, packages=[str(wheel)], preload=["reader"])
        result = app.submit(gpu_cluster)
        driver, worker = result.report
        assert driver["is_forked"]
        assert not worker["is_forked"]
        assert "an import reads CUDA_VISIBLE_DEVICES" in result.stderr


def test_ray_can_kill_a_fork_and_detects_its_crash(job, oldest_or_current_ray):
    body = """
        import ray
        ray.init()
        @ray.remote
        class Actor:
            def get_pid(self): return os.getpid()
        actor = Actor.remote()
        pid = ray.get(actor.get_pid.remote())
        ray.kill(actor)
        while os.path.exists(f"/proc/{pid}"): time.sleep(0.05)
        try: ray.get(ray.remote(max_retries=0)(lambda: os._exit(3)).remote())
        except ray.exceptions.WorkerCrashedError: report("rayjob_node" in sys.modules)
    """
    assert job(body, preload=["json"], timeout=120).submit(oldest_or_current_ray).report is True
