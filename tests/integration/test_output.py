"""A job's output is complete on every supported Ray, with and without a token."""

import os
import subprocess

import pytest
from support.clusters import CURRENT_RAY, RayCluster, get_ray_venv, parametrize_ray_versions
from support.projects import RAYJOB

SCRIPT = r"echo a; until [ -e $0 ]; do sleep 0.1; done; echo b >/dev/stderr; printf 'c\377\r' | tee /dev/stderr; exit 3"
"""Prints one line, and the rest only once the file `$0` exists."""
SCRIPT_OUTPUT = b"a\nb\nc\xff\rc\xff\r"


def run_on_cluster(app, ray, *args):
    return app.run_cli(*args, "--address", ray.url, env=ray.env)


def assert_output_is_streamed_and_logged(app, ray, tmp_path):
    resume_path = tmp_path / "resume"
    with app.start_submit(ray, "--", "sh", "-c", SCRIPT, str(resume_path)) as client:
        stdout = client.stdout.buffer.readline()
        resume_path.touch()
        stdout += client.stdout.buffer.read()
        stderr = client.stderr.read()
    assert stdout == SCRIPT_OUTPUT
    assert client.returncode == 3
    assert "lost" not in stderr

    assert run_on_cluster(app, ray, "logs").ok.stdout_bytes == SCRIPT_OUTPUT
    last_two_lines = SCRIPT_OUTPUT.removeprefix(b"a\n")
    assert run_on_cluster(app, ray, "logs", "--tail", "2").ok.stdout_bytes == last_two_lines


@pytest.mark.parametrize("version", parametrize_ray_versions())
def test_output_is_streamed_and_logged(project, clusters, tmp_path, version):
    assert_output_is_streamed_and_logged(project().lock(), clusters(version), tmp_path)


@pytest.mark.slow
def test_output_is_streamed_and_logged_without_authentication(project, tmp_path):
    with RayCluster(get_ray_venv(CURRENT_RAY), auth="disabled") as ray:
        assert_output_is_streamed_and_logged(project().lock(), ray, tmp_path)


@pytest.mark.slow
def test_ray_2_52_with_a_token_serves_output_but_no_files(project, tmp_path):
    app = project().lock()
    with RayCluster(get_ray_venv("2.52.1"), auth="token") as ray:
        assert_output_is_streamed_and_logged(app, ray, tmp_path)
        for command in ("pull", "shell"):
            run_on_cluster(app, ray, command).assert_failed(125, "2.52.1", "route for log files")
        assert "serves no files" in run_on_cluster(app, ray, "doctor").ok.stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("redirection", "expected_exit_code"), [(">&-", 0), (">/dev/full", 125)], ids=["closed", "full"]
)
def test_unwritable_stdout_causes_no_traceback(job, ray, redirection, expected_exit_code):
    command = [*RAYJOB, "submit", "--address", ray.url]
    process = subprocess.run(
        ["sh", "-c", f'"$@" {redirection}', "sh", *command],
        cwd=job("print('x')").directory,
        env={**os.environ, **ray.env},
        capture_output=True,
        text=True,
    )
    assert process.returncode == expected_exit_code
    assert "Traceback" not in process.stderr


@pytest.mark.slow
def test_worker_logs_include_output_that_ray_did_not_forward(job, oldest_or_current_ray):
    app = job("""
        import ray
        ray.init(log_to_driver=False)
        ray.get(ray.remote(lambda: print("from a task")).remote())
    """)
    assert "from a task" not in app.submit(oldest_or_current_ray).ok.stdout
    result = run_on_cluster(app, oldest_or_current_ray, "logs", "--workers").ok
    assert "stdout <==\nfrom a task\n" in result.stdout
