"""The real launcher starts a job with inputs, resumed runs and earlier attempts."""

import os
import signal
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.clusters import wait_until

from rayjob.job.inputs import parse_input
from rayjob.job.patterns import compile_patterns
from rayjob.node.context import TREE_PREFIX
from rayjob.node.errors import SetupError
from rayjob.node.inputs.listing import RunResults, convert_record
from rayjob.node.inputs.resolution import create_manifest
from rayjob.node.locks import hold_lock
from rayjob.node.results.job_directory import DirectoryRecord, JobDirectory
from rayjob.node.results.scan import scan_results
from rayjob.protocol import events
from rayjob.protocol.inputs import RunReference
from rayjob.protocol.naming import select_items
from rayjob.protocol.results import ResultFile
from rayjob.protocol.run_record import RunRecord
from rayjob.protocol.spec import Spec

LIST_FILES = "grep -r '' out ../above 2>/dev/null | sort"


@pytest.fixture(scope="module")
def run_shell(node, shared_project):
    """Return a function that runs a shell script as a job, with `spec` added to its spec."""
    app = shared_project(files={"data/README": "bundled", "state": "bundled"})
    bundle = app.build_bundle()

    def run_script(script, outputs=(), wait=True, **spec):
        argv = ("sh", "-c", script)
        plan, uploads = node.create_plan(app, *argv, bundle=bundle, outputs=list(outputs))
        plan = replace(plan, spec=replace(plan.spec, **spec))
        launcher = node.start_launcher(plan, uploads)
        return node.wait_for_launcher(plan, launcher) if wait else (plan, launcher)

    return run_script


@pytest.fixture(scope="module")
def source(run_shell):
    return run_shell(
        "mkdir -p out/empty; echo 1 >out/a; echo 2 >out/b; echo 3 >README; ln -s a out/last;"
        "chmod 750 out/a out; touch -d @1000 out/a out/empty out"
    ).ok


def refer_to(*runs):
    return tuple(RunReference(run.plan.id, run.plan.spec.nonce) for run in runs)


def create_inputs(run, *texts):
    return tuple(replace(parse_input(f"job:{text}"), source=refer_to(run)[0]) for text in texts)


def list_results(run):
    return sorted(
        local.file.path for local in scan_results(JobDirectory(run.private_directory)).files
    )


def delete_run(run):
    directory = JobDirectory(run.private_directory)
    with hold_lock(directory.driver_marker):
        directory.delete(run.plan.id)


@pytest.mark.slow
def test_input_is_a_private_copy_with_times_and_modes_and_no_result(run_shell, source):
    script = "stat -c '%n %a %Y' data/a data/empty data; readlink data/last; echo 9 >>data/b"
    run = run_shell(script, outputs=["data/[ab]"], inputs=create_inputs(source, "out:data")).ok
    assert run.stdout == "data/a 750 1000\ndata/empty 755 1000\ndata 750 1000\na\n"
    assert (source.project_directory / "out/b").read_text() == "2\n"
    assert list_results(run) == ["data/b"]
    assert not scan_results(JobDirectory(run.private_directory)).directories


@pytest.mark.slow
@pytest.mark.parametrize(
    ("texts", "digest", "expected"),
    [
        (["missing"], "", "has no result at `missing`"),
        (["README:data/"], "", "collides at `data/README`"),
        (["out/a:x", "out:x"], "", "collides at `x/a`"),
        (["out/a"], "0" * 64, "has changed"),
    ],
)
def test_unusable_input_is_a_final_setup_error(run_shell, source, texts, digest, expected):
    inputs = tuple(replace(spec, digest=digest) for spec in create_inputs(source, *texts))
    run = run_shell("echo started", inputs=inputs).assert_failed(125, expected)
    assert not run.stdout
    assert not run.get_event(events.SetupFailed).failure.is_transient


def test_directory_of_a_run_that_lost_a_node_is_an_input_only_among_its_outputs():
    files = [ResultFile(path, 1, "0" * 64, "head") for path in ("out/a", "other/b")]
    outputs = compile_patterns(["out/"], "outputs")

    def list_results(reference, patterns, is_input):
        items = select_items([files], None, patterns)
        return RunResults(reference, items, [], [], frozenset(), False, ["10.0.0.2"], outputs)

    def resolve(*texts):
        spec = Spec("", inputs=tuple(map(parse_input, texts)))
        return create_manifest(spec, SimpleNamespace(list_results=list_results), ())

    assert len(resolve("job:out", "job:other/b").files) == 2
    with pytest.raises(SetupError, match="may be incomplete"):
        resolve("job:other")


@pytest.mark.slow
def test_chain_of_resumes_loses_no_file_and_restores_no_deleted_one(run_shell):
    first = run_shell(
        "mkdir out ../above; for name in out/a out/old ../above/c state; do echo 1 >$name; done;"
        "ln -s ../../above/c out/link"
    ).ok
    second = run_shell("rm out/old; echo 2 >out/b", resumed_runs=refer_to(first)).ok
    dead = run_shell("true", resumed_runs=refer_to(first, second), inputs=create_inputs(first, "x"))
    dead.assert_failed(125)
    delete_run(first)

    chain = (*refer_to(first, second, dead), RunReference("lost", "f" * 16, may_be_missing=True))
    last = run_shell(f"{LIST_FILES}; cat state out/link", resumed_runs=chain).ok
    assert last.stdout.split() == ["../above/c:1", "out/a:1", "out/b:2", "1", "1"]
    assert list_results(last) == ["_parent/above/c", "out/a", "out/b", "out/link", "state"]

    run = run_shell("true", resumed_runs=refer_to(first, dead))
    run.assert_failed(125, f"cannot resume from {first.plan.id}")


@pytest.mark.slow
def test_attempt_gets_the_outputs_of_killed_attempts(node, run_shell, tmp_path):
    script = f"mkdir out; echo 1 | tee out/a out/old >other; touch {tmp_path}/ready; sleep 60"
    plan, launcher = run_shell(script, outputs=["out/"], wait=False)
    wait_until((tmp_path / "ready").exists)
    node.stop_launcher(launcher, signal.SIGKILL)
    first = node.wait_for_launcher(plan, launcher)
    script = "rm out/old; echo 2 >out/b; test -e other"
    second = run_shell(script, outputs=["out/"], earlier_attempts=refer_to(first))
    assert second.exit_code == 1

    attempts = (*refer_to(first, second), RunReference(plan.id, "f" * 16))
    third = run_shell(LIST_FILES, outputs=["out/"], earlier_attempts=attempts).ok
    assert third.stdout.split() == ["out/a:1", "out/b:2"]
    assert run_shell(LIST_FILES, earlier_attempts=attempts).ok.stdout == ""


@pytest.mark.slow
def test_job_waits_for_the_recorder_of_an_unsealed_run(node, run_shell):
    first = run_shell("mkdir out").ok
    directory = JobDirectory(first.private_directory)
    with hold_lock(directory.driver_marker):
        os.unlink(directory.collected_directory / "listing")
        plan, launcher = run_shell(LIST_FILES, wait=False, resumed_runs=refer_to(first))
        time.sleep(1)
        (first.project_directory / "out/late").write_text("1\n")
    assert node.wait_for_launcher(plan, launcher).ok.stdout == "out/late:1\n"


def test_uncopied_version_of_a_lost_node_does_not_hide_a_copied_one():
    copied = ResultFile("ckpt", 1, "0" * 64, "a (10.0.0.1)", modified_ns=1, location="store")
    lost = ResultFile("ckpt", 1, "", "b (10.0.0.2)", modified_ns=2)
    listing = convert_record(RunRecord(files=(copied, lost)), [], is_input=False)
    assert [(item.name, item.file) for item in select_items([listing.files])] == [("ckpt", copied)]


@given(
    project_prefix=st.sampled_from(["", "apps/a/"]),
    parent=st.sampled_from(["", "_/", "_/_/", TREE_PREFIX, f"{TREE_PREFIX}apps/a/"]),
    parts=st.lists(st.sampled_from(["x", "apps", "a"]), min_size=1, max_size=3),
)
def test_result_path_converts_back_to_its_name(project_prefix, parent, parts):
    record = DirectoryRecord(tree_prefix=TREE_PREFIX, project_prefix=project_prefix)
    name = parent + "/".join(parts)
    assert record.get_name(record.get_result_path(name)) == name
