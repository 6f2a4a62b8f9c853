"""The time that an input adds to a job, against a plain copy of the same files."""

import shutil
from functools import partial

import rayjob
from benchmark.features import WRITERS
from benchmark.harness import measure_seconds


def measure_inputs(harness):
    submit = partial(rayjob.submit, project=harness.small.directory)

    def measure_job(**settings):
        harness.wait_until_idle()
        jobs = []

        def run_job():
            jobs.append(submit(entrypoint=["true"], **settings))
            assert jobs[0].wait().exit_code == 0

        seconds = measure_seconds(run_job)
        with jobs[0] as job:
            job.delete()
        return seconds

    def measure_copy(source_directory):
        seconds = measure_seconds(shutil.copytree, source_directory, harness.directory / "copy")
        shutil.rmtree(harness.directory / "copy")
        return seconds

    for name, code in WRITERS.items():
        code = f"import os; os.mkdir('data'); os.chdir('data')\n{code}"
        with submit(entrypoint=["python", "-c", code]) as source:
            variants = {
                "job without inputs": measure_job,
                "job with the input": partial(measure_job, inputs=[f"{source.id}:data"]),
                "copy alone": partial(measure_copy, f"{source.wait().folder}/data"),
            }
            samples = harness.measure_alternately(variants)
            source.delete()
        yield f"Seconds from submit to exit with {name} as an input", samples


SCENARIOS = {"inputs": measure_inputs}
