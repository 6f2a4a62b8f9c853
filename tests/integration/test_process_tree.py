"""Every process of a job is inside the job, on real Ray."""

import pytest
from support.clusters import wait_until
from support.projects import create_job_source, run_command

pytestmark = pytest.mark.slow

# Reports what the driver and one of its tasks see. The arguments are `ray.init`'s address.
DRIVER = create_job_source("""
    import ray

    def describe_process():
        import helper
        names = ("SEED", "TOKEN", "LATE", "DELETED", "RAYJOB_ID", "RAYJOB_COMMIT", "PATH")
        values = {name: os.environ.get(name) for name in names}
        return {**values, "prefix": sys.prefix, "cwd": os.getcwd(), "helper": helper.NAME}

    os.environ["LATE"] = "set before ray.init"
    os.environ.pop("DELETED", None)
    ray.init(*sys.argv[1:])
    task = ray.remote(describe_process)
    overriding_task = task.options(runtime_env={"env_vars": {"SEED": "task"}})
    report({
        "driver": describe_process(),
        "task": ray.get(task.remote()),
        "overridden_seed": ray.get(overriding_task.remote())["SEED"],
    })
""")
NESTED_DRIVER = create_job_source("""
    import ray, subprocess

    @ray.remote(num_cpus=0)
    def start_engine():
        address = ray.get_runtime_context().gcs_address
        argv = [sys.executable, "sub/driver.py", address]
        return subprocess.check_output(argv, text=True, env=ENV)

    print(ray.get(start_engine.remote()))
""")


@pytest.fixture
def app(project):
    files = {
        "helper.py": "NAME = 'root'",
        "sub/helper.py": "NAME = 'sub'",
        "sub/driver.py": DRIVER,
    }
    return project(files=files, env={"SEED": "1", "DELETED": "1"}).lock()


def assert_task_matches_driver(report):
    assert report["task"] == report["driver"]
    assert "/environments/" in report["task"]["prefix"]
    assert report["task"]["helper"] == "sub"
    assert report["overridden_seed"] == "task"


def test_tasks_inherit_the_directory_and_variables_of_the_driver(app, ray):
    app.commit()
    script = 'cd sub && SEED="3 \\$HOME" TOKEN=$(rev ../token) PATH="$PWD:$PATH" python driver.py'
    app.write({"token": "54321-terces\n"})
    report = app.submit(ray, "--", "sh", "-c", script).report
    assert_task_matches_driver(report)
    task = report["task"]
    assert (task["SEED"], task["TOKEN"], task["DELETED"]) == ("3 $HOME", "secret-12345", None)
    assert task["LATE"] == "set before ray.init"
    assert task["cwd"].endswith("/sub")
    assert task["RAYJOB_COMMIT"] == app.run_git("rev-parse", "HEAD")
    assert task["RAYJOB_ID"] in [job["submission_id"] for job in ray.list_jobs()]

    def find_token():
        search = ["sh", "-c", 'grep -rlsF -D skip secret-12345 "$0"; true', ray.directory]
        return run_command(*search)

    assert "secret-12345" not in str(ray.get_json("/api/jobs/"))
    wait_until(lambda: "/private/" not in find_token())
    assert all("job-driver-" in path or "/feed" in path for path in find_token().split())


def test_unchanged_driver_sends_no_variables(job, any_ray):
    body = """
        import ray
        ray.init()
        env_vars = ray.get_runtime_context().runtime_env["env_vars"]
        report([name for name, value in env_vars.items() if "<set by" in value])
    """
    assert job(body).submit(any_ray).report == []


def test_driver_in_the_subprocess_of_a_task(app, oldest_or_current_ray):
    app.write({"main.py": NESTED_DRIVER.replace("ENV", "None")})
    report = app.submit(oldest_or_current_ray, "--", "python", "main.py").report
    assert_task_matches_driver(report)
    assert report["task"]["SEED"] == "1"


def test_nested_driver_that_passes_on_the_runtime_env_of_its_task(job, ray):
    engine = create_job_source("""
        import ray
        ray.init(runtime_env=json.loads(sys.argv[1]))
        report(ray.get(ray.remote(lambda: [os.environ["SEED"], open("data").read()]).remote()))
    """)
    body = """
        import ray, subprocess
        os.environ["SEED"] = "outer"
        ray.init(runtime_env={"working_dir": "sub"})

        @ray.remote(num_cpus=0)
        def start_engine():
            runtime_env = {"env_vars": ray.get_runtime_context().runtime_env["env_vars"]}
            argv = [sys.executable, "engine.py", json.dumps(runtime_env)]
            return subprocess.check_output(argv, text=True, env={**os.environ, "SEED": "inner"})

        print(ray.get(start_engine.remote()))
    """
    app = job(body, {"sub/engine.py": engine, "sub/data": "sub", "data": "root"})
    assert app.submit(ray).report == ["inner", "sub"]


def test_unusual_changes_of_a_driver_reach_its_tasks(job, ray):
    body = """
        import ray, tempfile
        os.environ.update(DATA="/data", LC_ALL="C.UTF-8", LD_PRELOAD="libm.so.6")
        del os.environ["NODE_VARIABLE"]
        with tempfile.TemporaryDirectory(dir="..") as directory:
            os.chdir(directory)
            ray.init(runtime_env={"env_vars": {"OUT": "${DATA}/out"}})
            os.chdir("../job")
        names = ["OUT", "LC_ALL", "LD_PRELOAD", "NODE_VARIABLE"]
        report(ray.get(ray.remote(lambda: list(map(os.environ.get, names))).remote()))
    """
    assert job(body).submit(ray).report == ["/data/out", "C.UTF-8", "libm.so.6", None]
    assert "setlocale" not in (ray.directory / "ray/session_latest/logs/raylet.err").read_text()


def test_driver_with_an_empty_environment(app, ray):
    # Ray needs these to find its token, and to use only the loopback address.
    env = "{name: os.environ[name] for name in ('HOME', 'RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER')}"
    app.write({"main.py": NESTED_DRIVER.replace("ENV", env)})
    report = app.submit(ray, "--", "python", "main.py").report
    assert report["task"]["prefix"] == report["driver"]["prefix"]
    assert (report["task"]["SEED"], report["task"]["helper"]) == ("1", "sub")


def test_driver_under_uv_run_on_a_node_without_uv(app, ray):
    app.write({"run.sh": "uv run --locked python sub/driver.py"})
    assert_task_matches_driver(app.submit(ray, "--", "bash", "run.sh").report)


def test_ray_client_driver_is_rejected(app, ray, closed_url):
    address = closed_url.replace("http", "ray")
    result = app.submit(ray, "--", "python", "sub/driver.py", address)
    assert result.exit_code == 1
    assert "call `ray.init()` with no address" in result.stdout


def test_driver_on_the_python_of_the_node_is_rejected(app, ray):
    result = app.submit(ray, "--", f"{ray.venv}/bin/python", "sub/driver.py")
    assert result.exit_code == 1
    assert "a Python that is not the job's" in result.stdout


def test_patching_ray_does_not_affect_the_node_or_later_jobs(job, ray):
    app = job("""
        import ray
        report(hasattr(ray, "PATCHED"))
        with open(ray.__file__, "a") as file:
            file.write("PATCHED = True")
    """)
    (original,) = ray.venv.glob("lib/*/site-packages/ray/__init__.py")
    content = original.read_bytes()
    try:
        assert [app.submit(ray).report, app.submit(ray).report] == [False, False]
        assert original.read_bytes() == content
    finally:
        if original.read_bytes() != content:
            original.write_bytes(content)


def test_driver_can_start_a_cluster_of_its_own(job, ray):
    body = """
        import ray
        ray.init("local", num_cpus=1, include_dashboard=False, object_store_memory=10**8,
                 _node_ip_address="127.0.0.1", _temp_dir=sys.argv[1])
        report(ray.get(ray.remote(lambda: sys.prefix).remote()) == sys.prefix)
    """
    assert job(body).submit(ray, "--", "python", "main.py", f"{ray.directory}/own").report
