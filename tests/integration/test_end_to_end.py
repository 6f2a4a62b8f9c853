"""The main paths, from a project to its result on a real Ray."""

import os
import signal
import subprocess
from pathlib import Path

import pytest
from support.clusters import (
    CURRENT_RAY,
    create_python_directory,
    find_processes,
    parametrize_ray_versions,
    wait_until,
)
from support.projects import (
    RAYJOB,
    REPOSITORY,
    UV,
    Project,
    create_job_source,
    run_cli,
    run_command,
)

WORKSPACE_JOB = """
    import ray
    def describe():
        import gitdep, sibling, six
        data = open("data/arguments.txt").read()
        return [six.__version__, gitdep.STATE, sibling.NAME, data, ray.__version__]
    ray.init()
    report([describe(), ray.get(ray.remote(describe).remote())])
"""


@pytest.fixture(scope="module")
def member(tmp_path_factory):
    directory = tmp_path_factory.mktemp("workspace")
    remote = Project(
        directory / "gitdep", backend="hatchling", files={"gitdep/__init__.py": "STATE = 'locked'"}
    )
    remote.commit()
    root = Project(directory / "root", uv={"workspace": {"members": ["packages/*"]}})
    Project(root / "packages/sibling", backend="hatchling")
    sources = {
        "sibling": {"workspace": True},
        "gitdep": {"git": remote.directory.as_uri(), "branch": "main"},
    }
    app = Project(
        root / "packages/app",
        deps=["sibling", "gitdep", "six", "ray[default]>=2.61"],
        backend="hatchling",
        files={
            "src/app/__init__.py": "",
            "src/app/main.py": create_job_source(WORKSPACE_JOB),
            "data/arguments.txt": "tide",
        },
        uv={"sources": sources},
        entrypoint="python -m app.main",
    )
    app.data["project"]["requires-python"] = ">=3.11"
    app.save()
    root.run_uv("lock", "--upgrade-package", "six==1.15.0")
    root.commit()
    remote.write({"gitdep/__init__.py": "STATE = 'moved'"}).commit()
    return app


@pytest.mark.parametrize("version", parametrize_ray_versions())
def test_driver_and_task_see_the_lock_on_any_ray(member, clusters, version):
    def take_snapshot():
        return member.take_snapshot() | {"lock": (member / "../../uv.lock").read_bytes()}

    before = take_snapshot()
    run = member.submit(clusters(version))
    assert run.report == [["1.15.0", "locked", "sibling", "tide", version]] * 2
    assert (f"ray {CURRENT_RAY} → {version}" in run.stderr) == (version != CURRENT_RAY)
    assert take_snapshot() == before


def test_an_edit_runs_and_installs_nothing(project, ray):
    files = {"src/app/__init__.py": "VALUE = 1", "src/app/old.py": ""}
    code = "import app, pkgutil; print(app.VALUE, [m.name for m in pkgutil.iter_modules(app.__path__)])"
    app = project(
        deps=["six==1.14.0"], backend="hatchling", files=files, entrypoint=["python", "-c", code]
    ).lock()
    first = app.submit(ray).ok
    assert first.stdout == "1 ['old']\n"
    assert "+ six==1.14.0" in first.stderr

    before = (app / "src/app/__init__.py").stat()
    app.write({"src/app/__init__.py": "VALUE = 2", "src/app/new.py": ""})
    os.utime(app / "src/app/__init__.py", ns=(before.st_atime_ns, before.st_mtime_ns))
    (app / "src/app/old.py").unlink()
    second = app.submit(ray).ok
    assert second.stdout == "2 ['new']\n"
    assert "install" not in second.stderr.lower()


@pytest.mark.slow
def test_a_bundle_from_uv_build_is_reproducible_and_runs_with_no_checkout(project, ray, tmp_path):
    files = {"data.txt": "bundled"}
    app = project(
        backend="hatchling",
        files=files,
        entrypoint="cat data.txt",
        jobs={"hi": {"entrypoint": "echo hi"}},
    )
    app.with_hook().lock().commit()
    bundle = app / "dist/app-1.0.rayjob"
    assert str(bundle) in app.run_uv("build")
    first = bundle.read_bytes()
    app.run_uv("build")
    assert bundle.read_bytes() == first
    assert (
        Path(app.run_cli("build", "-o", tmp_path / "out").ok.stdout.strip()).read_bytes() == first
    )

    (empty := tmp_path / "empty").mkdir()
    submit = ["submit", "--bundle", bundle, "--address", ray.url]
    assert run_cli(*submit, cwd=empty, env=ray.env).ok.stdout == "bundled"
    assert run_cli(*submit, "hi", "--", "there", cwd=empty, env=ray.env).ok.stdout == "hi there\n"


FLAT_JOB = """
    import helpers, ray, six
    ray.init()
    report([*ray.get(ray.remote(helpers.describe).remote()), os.environ["RAY_ENABLE_UV_RUN_RUNTIME_ENV"]])
"""
HELPERS = {"helpers.py": "def describe():\n    import six\n    return __name__, six.__version__\n"}


@pytest.mark.slow
def test_a_flat_project_under_uv_run_runs_tasks_while_its_driver_reserves_a_cpu(job, ray):
    app = job(FLAT_JOB, HELPERS, deps=["six==1.15.0"])
    arguments = ["submit", "--address", ray.url, "--entrypoint-num-cpus", "1"]
    run = run_cli(*arguments, cwd=app.directory, env=ray.env, command=[UV, "run", *RAYJOB])
    assert run.report == ["helpers", "1.15.0", "0"]
    assert "RAY_ENABLE_UV_RUN_RUNTIME_ENV" not in run.stderr


@pytest.mark.slow
def test_ray_uv_hook_uses_the_pins(job, project, any_ray):
    project("lib", backend="hatchling")
    path = f"{os.path.dirname(UV)}/uv"
    app = job(
        FLAT_JOB.replace("ray, six", "lib, ray, six"),
        HELPERS,
        deps=["six==1.15.0", "lib"],
        uv={"sources": {"lib": {"path": "../lib"}}},
    )
    (tools := app.directory.parent / "tools").mkdir()
    (tools / "uv").symlink_to(path)
    app.update_settings(
        env={"PATH": f"{tools}:{any_ray.venv}/bin:/usr/bin:/bin", "UV_SYSTEM_PYTHON": "0"}
    )
    run = app.submit(any_ray, env={"RAY_ENABLE_UV_RUN_RUNTIME_ENV": "1"})
    assert run.report == ["helpers", "1.15.0", "1"]
    assert "=1 ($RAY_ENABLE_UV_RUN_RUNTIME_ENV)" in run.stderr


@pytest.mark.slow
def test_client_side_error_starts_no_job(job, ray, closed_url):
    app = job("pass")
    initial_ids = ray.list_job_ids()
    app.run_cli("submit", "--address", closed_url).assert_failed(125, "cannot reach", "fix:")
    app.update_settings(additional_files=["absent.bin"]).submit(ray).assert_failed(
        2, "absent.bin", "fix:"
    )
    app.update_settings(additional_files=[], uv_run_runtime_env=True, links={"out": "/tmp"})
    app.submit(ray).assert_failed(2, "`links`", "uv hook")
    app.data["project"]["dependencies"] = ["six"]
    app.save().submit(ray).assert_failed(2, "out of date", "uv lock")
    app.update_settings(fromSource=[]).submit(ray).assert_failed(
        2, "pyproject.toml", "fromSource", "`from-source`"
    )
    assert ray.list_job_ids() <= initial_ids


def test_a_dry_run_prints_the_plan_and_sends_nothing(job, ray):
    app = job("pass", num_cpus=1, secrets=["KEY"])
    initial_ids = ray.list_job_ids()
    run = app.submit(ray, "--dry-run", "--", "--fast", env={"KEY": "hunter2-hunter2"}).ok
    assert run.json["command"] == ["python", "main.py", "--fast"]
    assert run.json["request"]["entrypoint_num_cpus"] == 1
    assert run.json["secrets"] == ["KEY"]
    assert "hunter2" not in run.stdout + run.stderr
    assert ray.list_job_ids() <= initial_ids


@pytest.mark.slow
@pytest.mark.xdist_group("local")
def test_the_demo_runs_the_example_and_leaves_no_ray_behind(tmp_path, monkeypatch):
    monkeypatch.delenv("UV_PYTHON")
    monkeypatch.setenv("PATH", create_python_directory(tmp_path / "bin"), prepend=":")
    before = set(Path("/tmp").glob("rj*"))
    run = run_cli(cwd=REPOSITORY, command=["scripts/demo"]).ok
    assert "171 phrases in 6 paragraphs" in run.stdout
    assert set(Path("/tmp").glob("rj*")) <= before


@pytest.mark.slow
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.xdist_group("local")
def test_the_local_cluster_ends_with_its_client(job, signal_number):
    body = """
        open("result.txt", "w").write("mine")
        print(os.environ["RAY_AUTH_TOKEN_PATH"], os.getcwd(), os.getpid(), os.environ["RAYJOB_ID"])
        time.sleep(300)
    """
    secret = f"hunter2-{os.urandom(4).hex()}"
    app = job(body, {"key.txt": secret, "vars": f"KEY={secret}"}, ray_version=CURRENT_RAY)
    app.update_settings(secret_files=["key.txt"], env_file="vars")
    command = [*RAYJOB, "submit", "--cluster", "local"]
    with subprocess.Popen(command, cwd=app.directory, stdout=subprocess.PIPE, text=True) as client:
        token, cwd, driver, job_id = client.stdout.readline().split()
        cluster_directory = Path(token).parent
        assert find_processes(str(cluster_directory))
        if signal_number == signal.SIGINT:
            app.run_cli("delete", "--cluster", "local", job_id).assert_failed(2, "still runs")
        client.send_signal(signal_number)
    assert client.returncode == (130 if signal_number == signal.SIGINT else -signal_number)
    wait_until(
        lambda: not find_processes(str(cluster_directory)) and not cluster_directory.exists()
    )
    wait_until(lambda: int(driver) not in find_processes("main.py"))
    assert Path(cwd, "result.txt").read_text() == "mine"
    directories = [os.environ["RAYJOB_CACHE_DIR"], os.environ["XDG_DATA_HOME"]]
    search = 'grep -rlsF --exclude-dir=site-packages "$0" "$@"; true'
    assert run_command("sh", "-c", search, secret, *directories) == ""
    assert "1 file" in app.run_cli("pull", "--cluster", "local", "-o", "got").ok.stderr
    assert (app / "got/result.txt").read_text() == "mine"
    app.run_cli("delete", "--cluster", "local", job_id[:-1]).assert_failed(2, "only a part")
    assert app.run_cli("delete", "--cluster", "local", job_id[-6:]).exit_code == 0
    assert not Path(cwd).exists()


def test_submit_prints_few_lines_and_names_the_exception_of_a_failure(job, ray, index):
    index.add_wheel("tiny")
    app = job(
        "open('out.txt', 'w'); {}['lr'] if sys.argv[1:] else 0",
        deps=["tiny"],
        uv=index.get_uv_settings(),
    )
    app.write({".env": "A=1"})

    def get_stderr_lines(*arguments):
        run = app.run_cli(*arguments, "--address", ray.url, env=ray.env)
        return [line for line in run.stderr.splitlines() if "busy" not in line]

    assert len(get_stderr_lines("submit")) <= 8
    assert [line.split()[0] for line in get_stderr_lines("submit")] == [
        *("running", "excluded", "job", "wrote", "succeeded")
    ]
    failed = app.run_cli("submit", "--address", ray.url, "--", "--fail", env=ray.env)
    assert (
        failed.stderr.splitlines()[-1] == "error: the command exited with status 1: KeyError: 'lr'"
    )
    assert "KeyError: 'lr'" in app.run_cli("status", "--address", ray.url, env=ray.env).ok.stdout
    assert "after 0.0s" not in get_stderr_lines("wait")[1]
