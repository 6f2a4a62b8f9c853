"""rayjob compared with its peers. A scenario yields titles, each with its variants' samples."""

import os
import re
import shutil
import subprocess
import time
from functools import partial

from support.projects import UV, run_command

from benchmark import submitters
from benchmark.harness import MEDIUM, PANDAS, measure_seconds

WITH_PEERS = {"rayjob": submitters.prepare_rayjob, **submitters.PEERS}
TRAIN_JOB = """\
import ray.train, torch
from ray.train.torch import TorchTrainer, prepare_model
EDIT = 0

def train():
    model = prepare_model(torch.nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model(torch.ones(3, 2)).sum().backward()
    optimizer.step()
    sums = torch.tensor([1, 3] if ray.train.get_context().get_world_rank() else [2, 3])
    torch.distributed.all_reduce(sums)
    print("RESULT", EDIT, sums.tolist())

if __name__ == "__main__":
    ray.init(runtime_env={"env_vars": {"GLOO_SOCKET_IFNAME": "lo"}})
    TorchTrainer(train, scaling_config=ray.train.ScalingConfig(num_workers=2)).fit()
"""
SMALL_PACKAGES = [
    "toolz",
    "inflection",
    "wcwidth",
    "iniconfig",
    "itsdangerous",
    "blinker",
    "decorator",
]


def measure_after_edit(harness, app, prepare, **options):
    expected = harness.edit_source(app)
    run = prepare(harness.ray, app, **options)
    harness.wait_until_idle()
    start_time = time.perf_counter()
    output = run()
    elapsed = time.perf_counter() - start_time
    assert expected in output or "--no-wait" in options.get("flags", ()), output
    return elapsed


def create_variants(harness, app, variants, **options):
    return {
        name: partial(measure_after_edit, harness, app, prepare, **options)
        for name, prepare in variants.items()
    }


def measure_resubmit(harness, size):
    variants = create_variants(
        harness,
        getattr(harness, size),
        {**WITH_PEERS, "preinstalled": submitters.prepare_preinstalled},
    )
    variants |= create_preload_variant(harness, getattr(harness, size))
    yield f"Resubmit after a code edit, {size} (s)", harness.measure_alternately(variants)


def create_preload_variant(harness, app):
    """Run the job until the node has learned its imports, so that no peer competes with that."""
    variants = {"preload = true": submitters.prepare_rayjob_with_preload}
    for _ in range(2):
        measure_after_edit(harness, app, submitters.prepare_rayjob_with_preload)
    return create_variants(harness, app, variants)


def measure_train_resubmit(harness):
    app = harness.create_project("train", ["ray[train]", "torch"], work="pass")
    app.write({"src/app/main.py": TRAIN_JOB})
    variants = create_variants(harness, app, WITH_PEERS) | create_preload_variant(harness, app)
    yield "Resubmit after a code edit, Ray Train (s)", harness.measure_alternately(variants)


def measure_phases(harness):
    """Split a resubmit at the start and end times of Ray's own record."""

    def split_phases(prepare):
        elapsed = measure_after_edit(harness, harness.medium, prepare)
        exit_time = time.time()
        job = max(harness.ray.list_jobs(), key=lambda job: job["start_time"])
        start, end = job["start_time"] / 1000, job["end_time"] / 1000
        return start - (exit_time - elapsed), end - start, exit_time - end

    samples = harness.measure_alternately(
        {
            prepare.__name__.removeprefix("prepare_"): partial(split_phases, prepare)
            for prepare in (submitters.prepare_rayjob, submitters.prepare_preinstalled)
        }
    )
    for number, title in enumerate(["Until Ray accepts the job", "The job", "After its end"]):
        yield (
            f"{title}, medium (s)",
            {name: [x[number] for x in xs] for name, xs in samples.items()},
        )


def measure_added_dependency(harness):
    app = harness.create_project("growing", MEDIUM, PANDAS, members=1)
    packages_to_add = iter(SMALL_PACKAGES)
    samples = harness.measure_alternately(
        create_variants(harness, app, WITH_PEERS), lambda: app.run_uv("add", next(packages_to_add))
    )
    yield "One dependency added, medium (s)", samples


def measure_on_cold_node(harness, app, prepare, **options):
    cache = harness.directory / f"cold-{os.urandom(4).hex()}"
    elapsed = measure_after_edit(harness, app, prepare, cache=cache, **options)
    time.sleep(3)  # The node cleans up after the job.
    shutil.rmtree(cache, ignore_errors=True)
    os.sync()
    return elapsed


def measure_cold_node(harness):
    app = harness.medium
    app.run_uv("run", "rayjob", "submit", "--dry-run")
    variants = {
        name: partial(measure_on_cold_node, harness, app, prepare)
        for name, prepare in WITH_PEERS.items()
    }
    yield "Cold node, medium (s)", harness.measure_alternately(variants, warm_up=False)


def measure_actor_start(harness):
    def start_actors(prepare):
        harness.wait_until_idle()
        return float(
            re.search(
                r"SECONDS (\S+)", prepare(harness.ray, harness.medium, arguments=["actors"])()
            )[1]
        )

    variants = {
        "rayjob": partial(start_actors, submitters.prepare_rayjob),
        "preinstalled": partial(start_actors, submitters.prepare_preinstalled),
    }
    variants["preload = true"] = partial(start_actors, submitters.prepare_rayjob_with_preload)
    yield "16 actors start on a warm node (s)", harness.measure_alternately(variants)


def measure_upload_size(harness):
    app = harness.create_project("heavy", MEDIUM, PANDAS, members=1)
    app.write({f"data/{number}.bin": os.urandom(10**7) for number in range(8)})

    def measure_kilobytes():
        harness.edit_source(app)
        amount, unit = re.search(
            r"\((\d+) (.B) uploaded", submitters.prepare_rayjob(harness.ray, app)()
        ).groups()
        return int(amount) * {"kB": 1, "MB": 1000}[unit]

    yield (
        "Code edit beside 80 MB of data (kB uploaded)",
        harness.measure_alternately({"rayjob": measure_kilobytes}),
    )


def measure_time_to_acceptance(harness):
    variants = {
        "rayjob": submitters.prepare_rayjob,
        "ray job submit --no-wait": submitters.prepare_uv_field,
    }
    for size in ("medium", "large"):
        samples = harness.measure_alternately(
            create_variants(harness, getattr(harness, size), variants, flags=["--no-wait"])
        )
        yield f"Command to job accepted, {size} (s)", samples


def measure_output_latency(harness):
    code = "import time\nfor _ in range(5): time.sleep(0.43); print(time.time())"
    command = [UV, "run", "rayjob", "submit", "--", "python", "-c", code]
    samples = {"a line arrives": [], "exit after the last line": []}
    for _ in range(harness.runs):
        harness.wait_until_idle()
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        with subprocess.Popen(command, cwd=harness.small.directory, **pipes) as client:
            for line in client.stdout:
                samples["a line arrives"].append(time.time() - float(line))
        samples["exit after the last line"].append(time.time() - float(line))
    yield "Delays (s)", samples


def measure_short_commands(harness):
    app = harness.small
    ray = [harness.ray.venv / "bin/ray", "job"]
    submitters.prepare_rayjob(harness.ray, app)()
    status = ["status", harness.ray.list_jobs()[-1]["submission_id"], "--address", harness.ray.url]
    for arguments in (["--help"], status):
        variants = {
            "rayjob": partial(
                measure_seconds,
                run_command,
                app / ".venv/bin/rayjob",
                *arguments,
                cwd=app.directory,
            ),
            "uv run rayjob": partial(measure_seconds, app.run_uv, "run", "rayjob", *arguments),
            "ray job": partial(measure_seconds, run_command, *ray, *arguments),
        }
        yield f"{arguments[0]} (s)", harness.measure_alternately(variants)


def measure_build_hook(harness):
    plain, hooked = (
        harness.create_project(name, MEDIUM, PANDAS, members=1) for name in ("plain", "hooked")
    )
    hooked.run_cli("init", "--hook")

    def build(app):
        harness.edit_source(app)
        return measure_seconds(app.run_uv, "build")

    variants = {"without the hook": partial(build, plain), "with it": partial(build, hooked)}
    yield "uv build after a code edit, medium (s)", harness.measure_alternately(variants)
    apps = {"without the hook": plain, "with it": hooked}
    variants = {name: partial(measure_seconds, app.run_uv, "sync") for name, app in apps.items()}
    yield "uv sync, medium (s)", harness.measure_alternately(variants)


SCENARIOS = {
    **{
        size: partial(measure_resubmit, size=size) for size in ("small", "medium", "large", "torch")
    },
    "train": measure_train_resubmit,
    "phases": measure_phases,
    "added": measure_added_dependency,
    "cold": measure_cold_node,
    "actors": measure_actor_start,
    "uploaded": measure_upload_size,
    "accepted": measure_time_to_acceptance,
    "latency": measure_output_latency,
    "commands": measure_short_commands,
    "hook": measure_build_hook,
}
