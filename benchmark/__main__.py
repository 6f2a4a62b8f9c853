import argparse
import os
import platform
import statistics
import sys
import tempfile
from pathlib import Path

from support.clusters import CURRENT_RAY, RayCluster, get_ray_venv
from support.projects import UV

from benchmark import comparisons, features, history, images, inputs, scaling, shell, sweeps, watch
from benchmark.harness import Harness

SCENARIOS = {
    **comparisons.SCENARIOS,
    **features.SCENARIOS,
    **history.SCENARIOS,
    **images.SCENARIOS,
    **inputs.SCENARIOS,
    **scaling.SCENARIOS,
    **shell.SCENARIOS,
    **sweeps.SCENARIOS,
    **watch.SCENARIOS,
}


def main():
    parser = argparse.ArgumentParser(prog="scripts/benchmark")
    parser.add_argument("scenario", nargs="*", help=f"default: all of {', '.join(SCENARIOS)}")
    parser.add_argument("--runs", type=int, default=5, help="timed runs of each variant")
    options = parser.parse_args()
    if unknown := set(options.scenario) - SCENARIOS.keys():
        parser.error(f"no scenario {min(unknown)}")
    print(f"Ray {CURRENT_RAY}, Python {platform.python_version()}, {os.cpu_count()} cores")
    with (
        tempfile.TemporaryDirectory() as directory,
        RayCluster(get_ray_venv(CURRENT_RAY, "pip", "uv"), optimize=False) as ray,
    ):
        del os.environ["PYTHONPATH"]
        os.environ.update(ray.env, RAY_AUTH_MODE="token", RAYJOB_CACHE_DIR=f"{directory}/cache")
        os.environ.update(UV=UV, UV_PYTHON_PREFERENCE="system", XDG_DATA_HOME=f"{directory}/data")
        os.environ.update(RAYJOB_HISTORY_DIR=f"{directory}/history", UV_PYTHON_DOWNLOADS="never")
        harness = Harness(Path(directory), ray, options.runs)
        for name in options.scenario or SCENARIOS:
            for title, samples in SCENARIOS[name](harness):
                print_samples(title, samples)


def print_samples(title, samples):
    print(f"\n{title}")
    baseline = statistics.median(next(iter(samples.values())))
    for variant, values in samples.items():
        median = statistics.median(values)
        spread = f"({min(values):.2f} to {max(values):.2f})"
        print(f"  {variant:28} {median:8.2f}  {spread:20} {median / baseline:6.2f} x")
    sys.stdout.flush()


main()
