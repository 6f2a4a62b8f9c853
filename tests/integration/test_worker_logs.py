"""`logs --workers` prints the logs of all of a job's workers."""

import os
import re
from contextlib import suppress

import pytest
from support.clusters import CURRENT_RAY, RayCluster, get_ray_venv, wait_until

DRIVERS = """
    import ray, subprocess

    def print_in_task():
        print("task of", name)
        if name == "second":
            subprocess.check_call([sys.executable, "main.py", "nested"])

    for name in sys.argv[1:]:
        ray.init(log_to_driver=False)
        ray.get(ray.remote(num_cpus=0)(print_in_task).remote())
        ray.shutdown()
"""


def provoke_move(log_directory):
    """Return whether a task's log has been moved. Ray moves only those that it has just read."""
    for path in log_directory.glob("worker-*"):
        with suppress(FileNotFoundError), path.open("r+b") as file:
            file.seek(0, os.SEEK_END)
            file.write(b"\n")
    return any("task of" in path.read_text() for path in log_directory.glob("old/*"))


@pytest.mark.slow
@pytest.mark.parametrize("version", [CURRENT_RAY, "2.47.1"])
def test_worker_logs_of_every_driver_are_printed_after_ray_moves_them(job, version):
    app = job(DRIVERS)
    with RayCluster(get_ray_venv(version), env={"RAY_LOG_MONITOR_MAX_OPEN_FILES": "3"}) as ray:
        assert app.submit(ray, "--", "python", "main.py", "first", "second").exit_code == 0
        wait_until(lambda: provoke_move(ray.directory / "ray/session_latest/logs"))
        result = app.run_cli("logs", "--workers", "--address", ray.url, env=ray.env).ok
    assert re.findall(r"task of (\w+)", result.stdout) == ["first", "second", "nested"]
