"""`preload = true` preloads what earlier runs imported, and a job sees what a new process would."""

import os
from random import Random

import pytest
from support.projects import Project, create_job_source, create_wheel

from rayjob.node.install.preload_profile import summarize_sources
from rayjob.node.run.hints import measure_union
from rayjob.protocol.events import Notice

UNSAFE_SOURCES = {
    "threaded": "import threading, time; threading.Thread(target=time.sleep, args=[99], daemon=True).start(); import safe",
    "connected": "import socket; PAIR = socket.socketpair()",
    "copies_env": "dict(os.environ)",
    "writes_cwd": "open('log', 'w').close()",
    "stores_tuple": "PATHS = (os.getcwd(),)",
    "reads_gpus": "os.getenv('CUDA_VISIBLE_DEVICES')",
    "needs_project": "import helper",
    "importer": "import threaded",
}
MODULES = {
    "safe": "",
    "lazy/__init__": "import importlib\ndef __getattr__(name): return importlib.import_module(f'lazy.{name}')",
    "lazy/child": "",
    "reader": "VALUE = os.getenv('SETTING')",
    "file_reader": "import importlib.util\nVALUE = os.path.exists('settings.conf') or bool(importlib.util.find_spec('plugin'))",
    "slow/__init__": "import importlib\nfor index in range(16): importlib.import_module(f'slow.m{index}')",
    **{f"slow/m{index}": "import time; time.sleep(0.25)" for index in range(16)},
    **UNSAFE_SOURCES,
}
REPORT = """
    modules = {name: vars(module) for name, module in list(sys.modules.items())}
    pids = {name: each["IMPORT_PID"] for name, each in modules.items() if "IMPORT_PID" in each}
    report({
        "preloaded": sorted(name for name, pid in pids.items() if pid != os.getpid()),
        "server_pids": sorted(set(pids.values()) - {os.getpid()}),
        "values": {name: modules[name]["VALUE"] for name in pids if "VALUE" in modules[name]},
    })
"""


@pytest.fixture(scope="module")
def app(tmp_path_factory):
    directory = tmp_path_factory.mktemp("preload-learning")
    header = "import os\nIMPORT_PID = os.getpid()\n"
    files = {f"{name}.py": header + source for name, source in MODULES.items()}
    wheel = create_wheel(directory, "learned", files=files)
    sources = {"learned": {"path": f"../{wheel.name}"}}
    files = {"helper.py": ""}
    return Project(
        directory / "app", deps=["learned"], uv={"sources": sources}, files=files, preload=True
    ).lock()


@pytest.fixture
def run_script(node, app):
    """Return a function that runs a line of code, in a script that has a profile of its own."""
    script_name = f"script_{os.urandom(4).hex()}.py"

    def run(line, **settings):
        app.write({script_name: create_job_source(f"\n    {line}{REPORT}")})
        return node.run_job(app, "python", script_name, **settings)

    yield run
    (app / script_name).unlink()


def get_notices(result):
    return [event.text for event in result.events if isinstance(event, Notice)]


@pytest.mark.slow
@pytest.mark.xdist_group("preload-learning")
class TestLearning:
    def test_second_run_has_the_safe_modules_and_edits_keep_the_server(self, run_script):
        line = f"import helper, lazy, {', '.join(UNSAFE_SOURCES)}; lazy.child"
        assert run_script(line).report["preloaded"] == []
        second = run_script(line)
        assert second.report["preloaded"] == ["lazy", "lazy.child", "safe"]
        assert get_notices(second) == []
        assert run_script(f"{line}; import csv").report == second.report

    @pytest.mark.parametrize("line", ["import safe", "import safe  # import reader"])
    def test_removed_import_is_not_preloaded(self, run_script, line):
        run_script("import safe, reader")
        assert "reader" not in run_script(line).report["values"]

    @pytest.mark.parametrize(
        "assignment", ["os.environ['SETTING'] = 'a'", "os.environ.update(SETTING='a')"]
    )
    def test_edit_may_assign_a_variable_after_a_side_effect(self, run_script, assignment):
        run_script("import safe, reader")
        for _ in range(2):
            report = run_script(f"print(); {assignment}; import safe, reader").report
            assert report["values"] == {"reader": "a"}
        assert report["preloaded"] == ["safe"]

    def test_module_that_reads_a_secret_is_excluded(self, run_script, monkeypatch):
        monkeypatch.setenv("SETTING", "hunter2")
        for _ in range(2):
            report = run_script("import safe, reader", secrets=["SETTING"]).report
        assert report["values"] == {"reader": "hunter2"}
        assert report["preloaded"] == ["safe"]

    @pytest.mark.parametrize(
        ("statement", "path"),
        [
            ("pass", "settings.conf"),
            ("os.chdir('data')", "data/settings.conf"),
            ("sys.path.append('data')", "data/plugin.py"),
        ],
    )
    def test_module_that_finds_a_file_of_the_job_is_excluded(
        self, run_script, app, statement, path
    ):
        app.write({path: ""})
        line = f"print(); {statement}; import safe, file_reader"
        try:
            reports = [run_script(line).report for _ in range(3)]
        finally:
            (app / path).unlink()
        assert [report["values"] for report in reports] == [{"file_reader": True}] * 3
        assert reports[-1]["preloaded"] == ["safe"]

    def test_fork_can_set_its_process_group(self, run_script):
        assert run_script("os.setpgrp()").exit_code == 0

    def test_timing_of_imports_ignores_a_mock_of_the_clock(self, run_script):
        line = "import time; time.monotonic = None; import email.mime.text"
        assert run_script(line, preload=[]).exit_code == 0

    def test_slow_imports_are_reported_without_preload(self, run_script):
        (notice,) = get_notices(run_script("import slow", preload=[]))
        assert notice.startswith("imports took ")
        assert "`preload = true`" in notice
        assert get_notices(run_script("import safe", preload=[])) == []


def test_summary_has_the_imported_modules_and_assigned_variables():
    source = """
import a.b as c, d
from f.g import (h as i,  # j, k
    l)
os.environ["ONE"] = os.environ["READ"]
os.environ.setdefault('TWO', "")
if os.environ["COMPARED"] == "": pass
os.environ[name] = ""
"""
    summary = summarize_sources([("main.py", source)])
    assert sorted(summary.import_sites) == ["a.b", "d", "f.g", "f.g.h", "f.g.l"]
    assert summary.assigned_variables == ["ONE", "TWO"]
    assert len(summary.dynamic_assignments) == 1


def test_union_of_intervals_counts_each_point_once():
    generator = Random(0)
    for _ in range(200):
        intervals = [sorted(generator.choices(range(30), k=2)) for _ in range(5)]
        points = {point for start, end in intervals for point in range(start, end)}
        assert measure_union(map(tuple, intervals)) == len(points)
