"""Results, terminals, scripts and environments, through the command line and the API."""

import os
import shutil
import statistics
import sys
import time
import urllib.request
from functools import partial

from support.clusters import CURRENT_RAY
from support.jobs import get_job_record
from support.projects import EXCLUDE_NEWER, run_cli
from support.terminals import open_terminal

import rayjob
from benchmark.harness import measure_seconds

WRITERS = {
    "one small file": "open('a', 'w').write('a')",
    "10,000 files": "for n in range(10_000): open(f'f{n}', 'w').write(str(n) * 200)",
    "2 GB": "import os; b = os.urandom(10**6)\nwith open('big', 'wb') as f: f.writelines([b] * 2000)",
}


def measure_pulls(harness):
    output_directory = harness.directory / "pulled"

    def measure_fresh_pull(action):
        shutil.rmtree(output_directory, ignore_errors=True)
        harness.wait_until_idle()
        return measure_seconds(action)

    def send_bare_request(job):
        """Download the same bytes with one request, through a link among the node's logs."""
        link = harness.ray.directory / "ray/session_latest/logs/bare"
        link.unlink(missing_ok=True)
        link.symlink_to(f"{job.wait().folder}/big")
        query = f"node_id={get_job_record(job).node}&filename=bare&lines=-1&timeout=600"
        headers = {"Authorization": f"Bearer {harness.ray.token}"}
        request = urllib.request.Request(
            f"{harness.ray.url}/api/v0/logs/file?{query}", None, headers
        )
        output_directory.mkdir()
        with (
            urllib.request.urlopen(request) as response,
            (output_directory / "big").open("wb") as file,
        ):
            shutil.copyfileobj(response, file, 2**20)
        assert (output_directory / "big").stat().st_size == 2 * 10**9

    for name, code in WRITERS.items():
        with rayjob.submit(
            project=harness.small.directory, entrypoint=["python", "-c", code]
        ) as job:
            assert job.wait().exit_code == 0
            variants = {
                "rayjob pull": lambda job=job: (
                    harness.small.run_cli("pull", job.id, "-o", output_directory).ok
                ),
                "Job.pull()": partial(job.pull, to=output_directory),
                **({"one bare request": partial(send_bare_request, job)} if name == "2 GB" else {}),
            }
            samples = harness.measure_alternately(
                {
                    variant: partial(measure_fresh_pull, action)
                    for variant, action in variants.items()
                }
            )
            job.delete()
        yield f"Pulling {name} (s)", samples
    shutil.rmtree(output_directory)


def measure_shell(harness):
    samples = {"until the prompt (s)": [], "a key's echo, median of 20 (s)": []}
    for number in range(-1, harness.runs):
        start_time = time.perf_counter()
        with open_terminal(harness.medium, harness.ray, "shell") as terminal:
            terminal.expect("rayjob:.*[$#] ")
            prompt_seconds = time.perf_counter() - start_time
            echoes = []
            for key in "abcdefghijklmnopqrstu":
                time.sleep(0.2)
                echoes.append(measure_seconds(terminal.send_keys, key, key))
            terminal.send_keys("\x15exit\r")
            assert terminal.wait_for_exit() == 0
        for values, value in zip(
            samples.values(), (prompt_seconds, statistics.median(echoes)), strict=True
        ):
            if number >= 0:
                values.append(value)
    yield "rayjob shell, medium", samples


def measure_scripts(harness):
    directory = harness.directory / "script"
    directory.mkdir()
    header = f'dependencies = ["ray=={CURRENT_RAY}", "pandas"]\n[tool.uv]\nexclude-newer = "{EXCLUDE_NEWER}"'
    # Without this, uv uses the machine's default Python, for which Ray may have no wheel.
    requires_python = f'requires-python = "==3.{sys.version_info.minor}.*"'
    lines = ["/// script", requires_python, *header.splitlines(), "///"]
    body = (
        "import ray\nprint(ray.get([ray.remote(lambda: len(dir(__import__('pandas')))).remote()]))"
    )

    def measure_after_edit(action):
        text = "".join(f"# {line}\n" for line in lines)
        (directory / "job.py").write_text(f"{text}{body}\n# {os.urandom(4).hex()}\n")
        harness.wait_until_idle()
        return measure_seconds(action)

    def run_with_api():
        with rayjob.submit(str(directory / "job.py"), address=harness.ray.url) as job:
            assert job.wait().exit_code == 0

    variants = {
        "rayjob submit job.py": lambda: (
            run_cli("submit", "job.py", "--address", harness.ray.url, cwd=directory).ok
        ),
        "rayjob.submit()": run_with_api,
    }
    timed = {variant: partial(measure_after_edit, action) for variant, action in variants.items()}
    yield "A script with no lock, after an edit (s)", harness.measure_alternately(timed)


def measure_environments(harness):
    app = harness.create_project("several", [], "return sum(range(n))")
    app.data["dependency-groups"] |= {"tables": ["pandas"], "text": ["tabulate"]}
    tables = {name: {"groups": [name]} for name in ("tables", "text")}
    app.update_settings(jobs={"one": {}, "three": {"environments": tables}}).lock()

    def measure_after_edit(job):
        expected = harness.edit_source(app)
        harness.wait_until_idle()
        start_time = time.perf_counter()
        assert expected in app.run_cli("submit", job).ok.stdout
        return time.perf_counter() - start_time

    variants = {f"{job} in the job": partial(measure_after_edit, job) for job in ("one", "three")}
    yield "Environments, after an edit (s)", harness.measure_alternately(variants)


SCENARIOS = {
    "pulls": measure_pulls,
    "shell": measure_shell,
    "scripts": measure_scripts,
    "environments": measure_environments,
}
