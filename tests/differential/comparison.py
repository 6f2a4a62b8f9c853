"""Runs the probe under `uv run` and under rayjob, and lists where the two reports differ."""

import json
import os
import re
from dataclasses import replace
from itertools import chain

from differential.layouts import PROBE
from support.projects import UV, run_command

# The intended differences, as in docs/explanation/same-as-uv-run.md. Each pattern matches the key path of a
# value in a report. The probe itself omits Ray and the hashes of compiled code.
INTENDED_DIFFERENCES = {
    "metadata that a build backend leaves in the checkout": [
        r"(cwd|modules \S+ package_files) (.*/)?([^/]*\.egg-info|\.pdm-build)/.*",
    ],
    "variables that uv, Ray, its shell and rayjob add": [
        r"env (UV|UV_RUN_\w+|UV_NO_SYNC|UV_PROJECT_ENVIRONMENT|RAY(JOB)?_\w+|PYTHONUNBUFFERED|(OLD)?PWD|SHLVL|_)",
        r"env (PATH|VIRTUAL_ENV)",  # The report's `python` has what these two resolve to.
    ],
    "installer metadata": [
        r"distributions \S+ files <site-packages>/(\S+\.dist-info/\S+|\.gitignore|__editable__\S+)",
        r"distributions (?P<name>\S+) files <site-packages>/(_editable_impl_|_|\w+\.)?(?P=name)\.pth",
        r"distributions \S+ files <site-packages>/_editable_impl_\w+\.py",
    ],
}
_MISSING = "<missing>"


def find_differences(layout, node):
    """Map the key path of each differing value to its value under `uv run` and in the job."""
    layout.project.write({"probe.py": PROBE}).lock()
    # The jobs run first, so that they cannot use what uv builds in the checkout.
    job_reports = run_jobs(layout, node)
    return compare_reports(run_with_uv(layout), job_reports, layout.excluded_patterns)


def run_jobs(layout, node):
    """Return the reports of a plain job and of a preloaded job, by label."""
    command = ["uv", "run", *layout.flags, *layout.command, *layout.modules]
    start = layout.start_directory or "."
    plan, uploads = node.create_plan(layout.project, *command, start=start)
    job_reports = {"": _run_job(node, plan, uploads)}
    if plan.secret_names:  # The node has deleted the secrets upload, which is for one job only.
        plan, uploads = node.create_plan(layout.project, *command, start=start)
    job_reports["with preload: "] = _run_job(node, _enable_preload(plan), uploads)
    return job_reports


def run_with_uv(layout):
    """Return the report of `uv run`."""
    flags = ["--no-default-groups", *layout.uv_only_flags, *layout.flags]
    directory = layout.project / layout.start_directory
    output = run_command(UV, "run", *flags, *layout.command, *layout.modules, cwd=directory)
    report = _parse_report(output, os.environ)
    assert "python" in report
    return report


def compare_reports(expected, job_reports, excluded_patterns=()):
    """Return the differences between `expected` and `job_reports` that are not intended."""
    intended = re.compile("|".join(chain(*INTENDED_DIFFERENCES.values(), excluded_patterns)))
    differences = {}
    for label, actual in job_reports.items():
        for key in sorted({*expected, *actual}):
            expected_value = expected.get(key, _MISSING)
            actual_value = actual.get(key, _MISSING)
            if expected_value != actual_value and not intended.fullmatch(key):
                differences[label + key] = (expected_value, actual_value)
    return differences


def _run_job(node, plan, uploads):
    result = node.wait_for_launcher(plan, node.start_launcher(plan, uploads))
    assert result.exit_code == 0, f"{result.stderr}\n{result.stdout}\n{result.events}"
    return _parse_report(result.stdout, node.env)


def _enable_preload(plan):
    """Return the plan of a second job, whose Python processes are forked where possible."""
    nonce = os.urandom(8).hex()
    spec = replace(plan.spec, nonce=nonce, job_directory_name=nonce, preload=("json",))
    return replace(plan, id=nonce, spec=spec)


def _parse_report(output, inherited_env):
    """Return the probe's values by key path, without the variables of `inherited_env`."""
    (line,) = (line for line in output.splitlines() if line.startswith("REPORT "))
    report = json.loads(line.removeprefix("REPORT "))
    report["env"] = {
        name: value for name, value in report["env"].items() if inherited_env.get(name) != value
    }
    return dict(_flatten_value(report, []))


def _flatten_value(value, key_path):
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _flatten_value(item, [*key_path, key])
    else:
        yield " ".join(key_path), value
