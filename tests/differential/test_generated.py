"""For generated checkouts, the job sees what `uv run` sees, and none of the excluded files.

`RAYJOB_TEST_SEEDS=START:STOP` selects the seeds of the slow test.
"""

import os
import re
import sys
from dataclasses import replace

import pytest
from differential.comparison import compare_reports, run_jobs, run_with_uv
from differential.expected_tree import ExpectedTree
from differential.generator import GeneratedCheckout

SEEDS = range(*map(int, os.environ.get("RAYJOB_TEST_SEEDS", "0:6").split(":")))


def assert_job_matches_uv_run(checkout, temporary_directory, node):
    expected_tree = ExpectedTree(checkout, temporary_directory)
    # pytest shows this if the test fails, also if rayjob refuses the project.
    sys.stdout.write(f"{expected_tree.describe()}\n\n{checkout.describe()}\n")
    job_reports = run_jobs(checkout.layout, node)

    # uv builds from the whole checkout, and then runs without the paths that the job must lack.
    # Such a path in the job is therefore a difference, as is a module that it makes importable.
    checkout.app.project.run_uv("sync", "--no-default-groups")
    expected_tree.delete_absent_paths()
    # Without its unused members, the workspace no longer matches its lock file.
    flags = ["--no-project", f"--python={checkout.root.project / '.venv'}"]
    expected = run_with_uv(replace(checkout.layout, uv_only_flags=flags))
    for package in checkout.packages:
        if package.configuration and package.is_installed:
            assert f"modules {package.import_name} path" in expected

    patterns = list_working_directory_imports(checkout.layout.modules, expected, job_reports[""])
    differences = compare_reports(expected, job_reports, patterns)
    lines = [f"{key}\n  uv run: {x}\n  job:    {y}" for key, (x, y) in differences.items()]
    assert not lines, "\n".join(lines)


def list_working_directory_imports(modules, expected, actual):
    """Return key patterns for the modules that only the job finds, in its working directory.

    This difference is intended: that directory is last on the job's `sys.path`.
    """
    patterns = []
    for name in modules:
        locations = actual.get(f"modules {name} path") or actual.get(f"modules {name} file")
        is_in_directory = locations and locations[0].removesuffix(".py") == name.replace(".", "/")
        if is_in_directory and expected.get(f"modules {name}") == "absent":
            patterns.append(rf"modules {re.escape(name)}( .*)?")
    return patterns


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_a_job_matches_uv_run_in_a_generated_checkout(seed, tmp_path, node):
    assert_job_matches_uv_run(GeneratedCheckout(seed, tmp_path / "checkout"), tmp_path, node)


def test_a_job_matches_uv_run_in_a_generated_uv_build_workspace(tmp_path, node):
    checkout = GeneratedCheckout(0, tmp_path / "checkout", configurations=["uv_build"])
    assert_job_matches_uv_run(checkout, tmp_path, node)
