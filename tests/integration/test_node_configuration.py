"""A cluster with Ray's subreaper flag, whose Ray is installed as by `pip install --user`."""

import signal
import sys

import pytest
from support.clusters import CURRENT_RAY, RayCluster, get_ray_venv

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("node-configuration")]


@pytest.fixture(scope="module")
def ray(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    (home / "ray_bootstrap_config.yaml").write_text("{}")  # See `RayCluster._start`.
    script = home / ".local/bin/ray"
    script.parent.mkdir(parents=True)
    script.write_text(f"#!{sys._base_executable}\nfrom ray.scripts.scripts import main\nmain()\n")
    script.chmod(0o755)
    (home / ".local/lib").symlink_to(get_ray_venv(CURRENT_RAY) / "lib")
    env = {"HOME": str(home), "RAY_kill_child_processes_on_worker_exit_with_raylet_subreaper": "1"}
    with RayCluster(home / ".local", auth="disabled", env=env) as cluster:
        yield cluster


def test_task_gets_a_secret_after_the_node_was_idle(job, ray, tmp_path):
    body = """
        import glob, ray, shutil
        ray.init()
        # Delete what the monitor of an idle node deletes.
        os.unlink(os.environ["RAYJOB_JOB"] + "/run.")
        (secrets_directory,) = glob.glob(sys.argv[1] + "/ray/session_latest/rayjob/private/*/")
        shutil.rmtree(secrets_directory)
        report(ray.get(ray.remote(lambda: os.environ["KEY"]).remote()))
    """
    app = job(body, secrets=["KEY"], env={"HOME": str(tmp_path)})
    command = ["python", "main.py", str(ray.directory)]
    assert app.submit(ray, "--", *command, env={"KEY": "value"}).report == "value"


def test_failed_command_fails_the_job(job, ray):
    app = job("import subprocess; sys.exit(subprocess.call(['sh', '-c', 'exit 3']))")
    assert app.submit(ray, "--submission-id", "failing").exit_code == 3
    assert ray.get_json("/api/jobs/failing")["status"] == "FAILED"


def test_killed_launcher_fails_the_job(job, ray):
    app = job("os.kill(os.getppid(), 9)")
    assert app.submit(ray).exit_code == 128 + signal.SIGKILL
    status = app.run_cli("status", "--json", "--address", ray.url, env=ray.env).json
    assert (status["status"], status["exit_code"]) == ("FAILED", 128 + signal.SIGKILL)
