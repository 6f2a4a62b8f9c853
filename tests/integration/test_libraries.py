"""Ray Data, Train, Tune and Serve, unchanged, on a cluster that has only ray[default]."""

import shlex

import pytest
from support.clusters import CURRENT_RAY, RayCluster, get_ray_venv

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("libraries")]

DATA = """
    import ray
    def double(batch):
        import six
        return {"n": batch["id"] * 2, "six": [six.__version__] * len(batch["id"])}
    rows = ray.data.range(100).map_batches(double).take_all()
    report([int(sum(row["n"] for row in rows)), sorted({row["six"] for row in rows})])
"""
TUNE = """
    from ray import tune
    def objective(config):
        import tempfile
        open(f"{(directory := tempfile.mkdtemp())}/x", "w").write(str(config["x"]))
        tune.report({"score": (config["x"] - 2) ** 2}, checkpoint=tune.Checkpoint.from_directory(directory))
    run_config = tune.RunConfig(storage_path=os.path.abspath("checkpoints"))
    tuner = tune.Tuner(objective, param_space={"x": tune.grid_search([1, 2, 3])}, run_config=run_config)
    report(tuner.fit().get_best_result("score", "min").config)
"""
TRAIN = """
    import ray.train
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer
    def loop():
        import helpers, six
        rank = ray.train.get_context().get_world_rank()
        open(f"{os.environ['OUT']}/rank{rank}", "w").write(f"{six.__version__} {helpers.NAME}")
        import shutil, tempfile
        shutil.copy(f"{os.environ['OUT']}/rank{rank}", directory := tempfile.mkdtemp())
        ray.train.report({}, ray.train.Checkpoint.from_directory(directory) if rank == 0 else None)
    run_config = ray.train.RunConfig(name=os.environ["NAME"])
    DataParallelTrainer(loop, scaling_config=ray.train.ScalingConfig(num_workers=2), run_config=run_config).fit()
"""
SERVE = """
    from ray import serve
    @serve.deployment(ray_actor_options={"num_cpus": 0})
    class Model:
        def __call__(self):
            import helpers, six
            return [six.__version__, helpers.NAME]
    serve.start(http_options={"host": "127.0.0.1", "port": int(sys.argv[2])})
    handle = serve.run(Model.bind(), name=sys.argv[1], route_prefix="/" + sys.argv[1])
    report(handle.remote().result())
"""
DELETE_APPLICATION = """
    before = sorted(serve.status().applications)
    serve.delete("first")
    report([before, sorted(serve.status().applications)])
"""
TWO_ENVIRONMENTS = """
    import ray
    from ray import serve
    OLD = {"env_vars": {"RAYJOB_ENVIRONMENT": "old"}}
    def version():
        import humanize
        return humanize.__version__
    stage = lambda row: {"version": version()}
    rows = ray.data.range(2).map(stage, runtime_env=OLD).take_all()
    @serve.deployment(ray_actor_options={"num_cpus": 0, "runtime_env": OLD})
    class Model:
        def __call__(self):
            return version()
    serve.start(http_options={"host": "127.0.0.1", "port": int(sys.argv[1].partition("=")[2])})
    served = serve.run(Model.bind()).remote().result()
    serve.shutdown()
    report([version(), rows[0]["version"], served])
"""
with_preload = pytest.mark.parametrize("program", [["pandas"]], ids=["preload"], indirect=True)


@pytest.fixture(scope="module")
def ray():
    with RayCluster(get_ray_venv(CURRENT_RAY), "--num-cpus=4") as cluster:
        cluster.serve_port = cluster.get_free_port()
        yield cluster


@pytest.fixture(params=[[], ["pandas"]], ids=["fresh", "preload"])
def program(job, request):
    def create_program(body, six="1.15.0"):
        files = {"helpers.py": f"NAME = 'with {six}'"}
        app = job(body, files, python=">=3.11", deps=[f"ray[data,train,tune,serve]=={CURRENT_RAY}"])
        app.data["project"]["dependencies"].append(f"six=={six}")
        return app.update_settings(preload=request.param).lock()

    return create_program


@with_preload
def test_data_pipelines_run_each_with_its_own_pins(program, ray):
    for six in ("1.15.0", "1.16.0"):
        assert program(DATA, six).submit(ray).report == [9900, [six]]


@with_preload
def test_tune_search_finds_the_best_trial_and_saves_checkpoints(program, ray):
    app = program(TUNE)
    run = app.submit(ray, "--output", "checkpoints/")
    assert run.report == {"x": 2}
    assert "wrote checkpoints" not in run.stderr
    saved = app.directory.glob("rayjob-runs/*/checkpoints/**/x")
    assert sorted(path.read_text() for path in saved) == ["1", "2", "3"]


@pytest.mark.parametrize("program", [[]], ids=["fresh"], indirect=True)
def test_tune_checkpoints_behind_a_link_are_located(program, ray, tmp_path):
    shared_directory = tmp_path / "shared"
    shared_directory.mkdir()
    run = program(TUNE).update_settings(links={"checkpoints": str(shared_directory)}).submit(ray)
    assert run.report == {"x": 2}
    (experiment_directory,) = shared_directory.iterdir()
    assert run.stderr.count(f"wrote checkpoints to {experiment_directory}\n") == 1


def test_train_workers_see_the_lock_and_save_a_checkpoint(program, ray, tmp_path):
    app = program(TRAIN)
    summary = app.submit(
        ray, "--env", f"OUT={tmp_path}", "--env", f"NAME={tmp_path.name}"
    ).ok.stderr
    assert [path.read_text() for path in tmp_path.glob("rank*")] == ["1.15.0 with 1.15.0"] * 2

    assert f"/ray_results/{tmp_path.name} on 127.0.0.1" in summary
    fetch_command = summary.partition("\n           fetch with: rayjob ")[2].splitlines()[0]
    assert app.run_cli(*shlex.split(fetch_command), env=ray.env).exit_code == 0
    saved = app.directory.glob("rayjob-runs/*/ray-checkpoints/checkpoint_*/rank0")
    assert [path.read_text() for path in saved] == ["1.15.0 with 1.15.0"]


@with_preload
def test_serve_applications_run_each_with_its_own_pins_and_are_updated_and_deleted(program, ray):
    port = str(ray.serve_port)
    for name, six in [("first", "1.15.0"), ("second", "1.16.0")]:
        run = program(SERVE, six).submit(ray, "--", "python", "main.py", name, port)
        assert run.report == [six, f"with {six}"]

    app = program(SERVE + DELETE_APPLICATION, "1.16.0").write({"helpers.py": "NAME = 'new'"})
    run = app.submit(ray, "--", "python", "main.py", "second", port)
    assert 'REPORT ["1.16.0", "new"]' in run.stdout
    assert run.report == [["first", "second"], ["second"]]


def test_a_data_stage_and_a_serve_deployment_select_an_environment(job, ray):
    app = job(TWO_ENVIRONMENTS, deps=["ray[data,serve]"], python=">=3.11")
    app.update_settings(extras=["new"], environments={"old": {"extras": ["old"]}})
    app.with_conflicting_extras("humanize==4.8.0", "humanize==4.9.0").lock()
    run = app.submit(ray, "--", f"--port={ray.serve_port}")
    assert run.report == ["4.9.0", "4.8.0", "4.8.0"]
