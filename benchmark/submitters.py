"""The submission methods. Each does its untimed preparation and returns the function to time.

`cache` names an empty directory for the node's caches, which makes the node cold.
"""

import io
import json
import os
import sys
import time
import urllib.request
import zipfile

from support.projects import UV, run_command

COMMAND = ["python", "-m", "app.main"]


def prepare_rayjob(ray, app, flags=(), arguments=(), cache=None):
    flags = [*flags, *([f"--env=RAYJOB_NODE_CACHE={cache}"] if cache else [])]
    return lambda: app.run_uv("run", "rayjob", "submit", *flags, "--", *COMMAND, *arguments)


def prepare_rayjob_with_preload(ray, app, arguments=(), cache=None):
    flags = [f"--env=RAYJOB_NODE_CACHE={cache}"] if cache else []

    def run():
        output = app.run_uv("run", "rayjob", "submit", "preload", *flags, "--", *arguments)
        assert "`preload` is not used" not in output, output
        return output

    return run


def prepare_uv_run(ray, app, flags=(), cache=None):
    env = {"RAY_ENABLE_UV_RUN_RUNTIME_ENV": "1", **({"UV_CACHE_DIR": str(cache)} if cache else {})}
    command = ["uv", "run", "--frozen", "--no-dev", "--python", sys._base_executable, *COMMAND]
    return lambda: _run_ray_job_submit(ray, app.directory, {"env_vars": env}, flags, command)


def prepare_uv_field(ray, app, flags=(), cache=None):
    runtime_env = {
        "uv": _create_uv_field(app, cache),
        "env_vars": {"PYTHONPATH": _get_python_path(app)},
    }
    return lambda: _run_ray_job_submit(ray, app.directory, runtime_env, flags, COMMAND)


def prepare_preinstalled(ray, app, arguments=()):
    """The project's own environment is on the node already; only the edited package is sent."""
    python = app / ".venv/bin/python"

    def send_request(method, path, body=None):
        headers = {"Authorization": f"Bearer {ray.token}", "Content-Type": "application/json"}
        request = urllib.request.Request(ray.url + path, body, headers, method=method)
        with urllib.request.urlopen(request) as response:
            return json.loads(response.read() or "null")

    def run():
        with zipfile.ZipFile(upload := io.BytesIO(), "w") as archive:
            for path in (app / "src/app").glob("*.py"):
                archive.write(path, f"app/{path.name}")
        name = f"floor_{os.urandom(8).hex()}.zip"
        send_request("PUT", f"/api/packages/gcs/{name}", upload.getvalue())
        request = {
            "entrypoint": " ".join([str(python), *COMMAND[1:], *arguments]),
            "runtime_env": {"working_dir": f"gcs://{name}", "py_executable": str(python)},
        }
        job = (
            "/api/jobs/"
            + send_request("POST", "/api/jobs/", json.dumps(request).encode())["job_id"]
        )
        while send_request("GET", job)["status"] in ("PENDING", "RUNNING"):
            time.sleep(0.1)
        return send_request("GET", f"{job}/logs")["logs"]

    return run


def _run_ray_job_submit(ray, directory, runtime_env, flags, command):
    flags = [*flags, "--working-dir", ".", "--runtime-env-json", json.dumps(runtime_env)]
    submit = [ray.venv / "bin/ray", "job", "submit", "--address", ray.url]
    return run_command(*submit, *flags, "--", *command, cwd=directory)


def _create_uv_field(app, cache):
    """Ray's default is `--no-cache`; these options are the fastest that it accepts."""
    flags = ["--no-dev", "--no-hashes", "--no-annotate", "--no-header", "--no-emit-workspace"]
    pins = run_command(UV, "export", "--frozen", *flags, cwd=app.directory).splitlines()
    options = ["--no-deps", *([f"--cache-dir={cache}"] if cache else [])]
    return {"packages": pins, "uv_pip_install_options": options}


def _get_python_path(app):
    return ":".join(["src", *(f"libs/{path.name}/src" for path in app.directory.glob("libs/*"))])


PEERS = {"(a) uv run": prepare_uv_run, "(b) pins in the uv field": prepare_uv_field}
