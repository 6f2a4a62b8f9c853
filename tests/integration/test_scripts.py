"""A standalone script in an otherwise empty directory, on a real cluster."""

import pytest
from support.projects import EXCLUDE_NEWER, run_cli

SCRIPT = """\
# /// script
# dependencies = ["ray", "six==1.15.0"]
# tool.uv.exclude-newer = "{date}"
# tool.rayjob.clusters.lab.address = "{address}"
# ///
import ray, six, sys
get_version = ray.remote(lambda: __import__("six").__version__)
report = f"{{six.__version__}} {{ray.get(get_version.remote())}} {{sys.argv[1]}}"
open("report.txt", "w").write(report)
print("report", report)
"""


@pytest.mark.slow
def test_script_header_sets_packages_and_cluster_for_every_command(ray, tmp_path):
    def run_rayjob(*argv):
        return run_cli(*argv, cwd=tmp_path, env=ray.env).ok.stdout

    (tmp_path / "job.py").write_text(SCRIPT.format(date=EXCLUDE_NEWER, address=ray.url))
    expected_report = "1.15.0 1.15.0 argument"

    assert f"report {expected_report}" in run_rayjob("submit", "job.py", "--", "argument")
    assert [path.name for path in tmp_path.iterdir()] == ["job.py"]
    assert "SUCCEEDED" in run_rayjob("status")
    assert f"report {expected_report}" in run_rayjob("logs")
    assert f"report {expected_report}" in run_rayjob("rerun")
    run_rayjob("pull", "-o", "out")
    assert (tmp_path / "out/report.txt").read_text() == expected_report
