"""Cold nodes that have the packages of `rayjob image`, compared with cold nodes that have none.

The Dockerfile's build step runs without a container engine, as the peers run without one too.
"""

import os
import shutil
import socket
import sys
from contextlib import contextmanager
from functools import partial
from unittest import mock

from support.clusters import CURRENT_RAY, RayCluster, enter_network_namespace
from support.projects import Project, run_command
from support.servers import IndexServer

from benchmark import submitters
from benchmark.comparisons import measure_on_cold_node
from benchmark.harness import JOB, TORCH, TORCH_IMPORTS, measure_seconds
from rayjob.bundle.lock.vendoring import INSTALLER_REQUIREMENT

WORKER_NUMBERS = (2, 3, 4)
SPREAD_TASKS = """
    nodes = [{"node:__internal_head__": 0.01}, {"n2": 1}, {"n3": 1}, {"n4": 1}]
    tasks = [ray.remote(work).options(resources=node).remote(3) for node in nodes]
    print("RESULT", ray.get(tasks))
"""


def install_image_packages(harness, app):
    """Return the directory that the image of `app` would have."""
    directory = harness.directory / f"image-{app.directory.name}"
    app.run_cli("image", "--base=base", "-o", directory).ok  # noqa: B018
    context, output = directory / "rayjob-context", directory / "packages"
    run_command(harness.ray.venv / "bin/python", context / "build.py", context, output)
    os.sync()
    return output


@contextmanager
def reserve_closed_url():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{reserved.getsockname()[1]}"


def measure_prepared_node(harness):
    app = harness.torch
    packages = install_image_packages(harness, app)

    run_on_cold_node = partial(measure_on_cold_node, harness, app)
    app.run_uv("run", "rayjob", "submit", "--dry-run")
    with reserve_closed_url() as proxy:
        flags = [f"--env=RAYJOB_IMAGE_DIR={packages}", f"--env=HTTPS_PROXY={proxy}"]
        variants = {
            "rayjob image": partial(run_on_cold_node, submitters.prepare_rayjob, flags=flags),
            "rayjob": partial(run_on_cold_node, submitters.prepare_rayjob),
            "(a) uv run": partial(run_on_cold_node, submitters.prepare_uv_run),
        }
        yield "Cold node, torch (s)", harness.measure_alternately(variants, warm_up=False)
    shutil.rmtree(packages)


def measure_four_prepared_nodes(harness):
    """Start new nodes for each run. In their network namespace, the index is on loopback."""
    requirements = [f"ray[default]=={CURRENT_RAY}", "torch", "transformers"]
    wheels = harness.directory / "four-nodes-index"
    pip = [harness.ray.venv / "bin/pip", "download", "--no-cache-dir", "--dest", wheels]
    run_command(*pip, *requirements, INSTALLER_REQUIREMENT)
    for path in list(wheels.iterdir()):
        name, _, rest = path.name.partition("-")
        path.rename(wheels / f"{name.lower()}-{rest}")

    with enter_network_namespace(), IndexServer(wheels) as index:
        source = JOB.format(work=TORCH, imports=TORCH_IMPORTS).partition('    if "actors"')[0]
        marker = f"sys_platform == 'linux' and platform_machine == '{os.uname().machine}'"
        app = Project(
            harness.directory / "four-nodes",
            python=f"=={sys.version_info.major}.{sys.version_info.minor}.*",
            deps=requirements,
            files={"app/__init__.py": "", "app/main.py": source + SPREAD_TASKS},
            uv={**index.get_uv_settings(default=True), "environments": [marker]},
        ).lock(env={"UV_PYTHON": sys._base_executable})
        packages = install_image_packages(harness, app)

        def submit_with_rayjob(ray):
            return lambda: app.submit(ray, "--", *submitters.COMMAND).ok.stdout

        def run_on_new_nodes(prepare, env=None):
            with (
                RayCluster(harness.ray.venv, env=env, optimize=False) as ray,
                mock.patch.dict(os.environ, ray.env),
            ):
                for number in WORKER_NUMBERS:
                    ray.add_worker(number)
                app.submit(ray, "--dry-run", "--", "python")
                run = prepare(ray)

                def run_and_check():
                    assert "RESULT [3, 3, 3, 3]" in run()

                os.sync()
                return measure_seconds(run_and_check)

        image_env = {"RAYJOB_IMAGE_DIR": str(packages), "UV_OFFLINE": "1"}
        variants = {
            "rayjob image": partial(run_on_new_nodes, submit_with_rayjob, image_env),
            "(a) uv run": partial(run_on_new_nodes, partial(submitters.prepare_uv_run, app=app)),
        }
        # The peer takes many minutes, so each result is printed as soon as it is known.
        for name, variant in variants.items():
            samples = harness.measure_alternately({name: variant}, warm_up=False)
            yield "Four cold nodes, torch (s)", samples


SCENARIOS = {
    "cold_torch": measure_prepared_node,
    "cold_four": measure_four_prepared_nodes,
}
