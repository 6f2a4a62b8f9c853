"""Which files of a job's directory are results, and the tree that a pull makes of them."""

import multiprocessing
import os
import shutil
import tempfile
import threading
import warnings
from pathlib import Path

import pytest
from support.clusters import wait_until
from support.projects import create_job_source

from rayjob.job.patterns import compile_patterns
from rayjob.job.pull.local_jobs import get_directory_results
from rayjob.node.results.job_directory import DirectoryRecord, JobDirectory
from rayjob.node.results.scan import scan_results
from rayjob.protocol.run_record import RECORD_FORMAT, load_record

pytestmark = pytest.mark.xdist_group("node-workdir")

NOBODY_USER_ID = 65534
TREE_JOB = """
    os.makedirs("run/empty"); os.makedirs("../above"); os.mkdir(".rayjob")
    for age, path in enumerate(["run/b.ckpt", "run/c.ckpt", "run/a.ckpt", "../above/x", ".rayjob/y"]):
        open(path, "w").write(path); os.utime(path, (10**9 - age, 10**9 - age))
    os.chmod("run/a.ckpt", 0o640)
    os.symlink(os.path.abspath("run/b.ckpt"), "absolute")
    os.symlink("run", "latest")
    os.symlink("latest/c.ckpt", "last.ckpt")
    os.symlink("../above/x", "up")
    os.symlink("../config.yaml", "run/config")
    os.symlink("/etc/hostname", "outside")
    os.utime("run", (10**9, 10**9))
"""


@pytest.fixture(scope="module")
def tree_job(node, shared_project):
    files = {"main.py": create_job_source(TREE_JOB), "config.yaml": "lr: 1", "saved/best.pt": "old"}
    project = shared_project(files=files, entrypoint="python main.py", outputs=["saved/"])
    return node.run_job(project).ok


def pull_tree(job, output_directory, *patterns):
    results = get_directory_results("job", job.private_directory)
    return results.pull(compile_patterns(patterns, "patterns"), output_directory)


def test_every_pulled_link_resolves(tree_job, tmp_path):
    pull_tree(tree_job, tmp_path)
    links = [path for path in tmp_path.rglob("*") if path.is_symlink() and not path.is_dir()]
    assert {str(link.relative_to(tmp_path)): link.read_text() for link in links} == {
        "absolute": "run/b.ckpt",
        "last.ckpt": "run/c.ckpt",
        "up": "../above/x",
        "run/config": "lr: 1",
    }
    assert all(link.resolve().is_relative_to(tmp_path) for link in links)


def test_pull_preserves_times_modes_and_empty_directories(tree_job, tmp_path):
    pull_tree(tree_job, tmp_path)
    checkpoints = sorted(tmp_path.glob("run/*.ckpt"), key=os.path.getmtime)
    assert [path.stem for path in checkpoints] == ["a", "c", "b"]
    assert (tmp_path / "run/a.ckpt").stat().st_mode & 0o777 == 0o640
    assert (tmp_path / "run").stat().st_mtime == 10**9
    assert (tmp_path / "run/empty").is_dir()
    assert (tmp_path / ".rayjob/y").read_text() == ".rayjob/y"


def test_pattern_that_matches_a_link_pulls_its_target_and_nothing_else(tree_job, tmp_path):
    assert pull_tree(tree_job, tmp_path, "last.ckpt").fetched == ["last.ckpt", "run/c.ckpt"]
    assert not (tmp_path / "run/empty").exists()


def test_unmodified_output_is_a_result_and_survives_reclaiming(tree_job, tmp_path):
    job_directory = JobDirectory(tree_job.private_directory)
    results = scan_results(job_directory)
    job_directory.remove_unmodified_files({local.absolute_path for local in results.files})
    assert not (tree_job.project_directory / "main.py").exists()
    assert pull_tree(tree_job, tmp_path, "saved/").fetched == ["saved/best.pt"]


def test_record_has_the_identity_status_and_hashed_results(node, shared_project):
    job = node.run_job(shared_project(), "sh", "-c", "printf x >model; exit 3")
    path = JobDirectory(job.private_directory).collected_directory / "listing"
    wait_until(lambda: path.exists() and load_record(path.read_bytes(), "head").state == "sealed")
    record = load_record(path.read_bytes(), "head")
    assert (record.format, record.job_id) == (RECORD_FORMAT, job.plan.id)
    assert record.command == job.plan.display_command
    assert record.last_attempt.exit_status == 3
    (file,) = record.files
    assert (path.parent / file.sha256).read_text() == "x"
    assert not path.is_relative_to(node.session_directory)


def test_invalid_collection_limit_fails_the_job_before_its_command(node, shared_project):
    job = node.run_job(shared_project(), "true", env={"RAYJOB_COLLECT_GB": "10GB"})
    job.assert_failed(125, "RAYJOB_COLLECT_GB is '10GB'")


def test_running_job_of_the_local_cluster_gives_a_complete_checkpoint(tmp_path):
    job_directory = JobDirectory(tmp_path / "job")
    job_directory.metadata_directory.mkdir(parents=True)
    job_directory.path.mkdir()
    job_directory.write_record(DirectoryRecord(state_directory=str(tmp_path / "state")))
    with (job_directory.path / "model").open("wb", buffering=0) as file:
        file.write(b"first")
        threading.Timer(0.1, lambda: (file.write(b"last"), file.close())).start()
        get_directory_results("job", job_directory.path).pull((), tmp_path / "out")
    assert (tmp_path / "out/model").read_bytes() == b"firstlast"


def check_unreadable_files_block_nothing(directory):
    job_directory = JobDirectory(directory / "job")
    job_directory.metadata_directory.mkdir(parents=True)
    job_directory.write_record(DirectoryRecord())
    (job_directory.path / "private/nested").mkdir(parents=True)
    for name in ("model", "locked", "private/nested/file"):
        (job_directory.path / name).write_text(name)
    for name in ("locked", "private"):
        (job_directory.path / name).chmod(0)

    results = get_directory_results("job", job_directory.path)
    pulled = results.pull(compile_patterns(["model"], "patterns"), directory / "out")
    assert (pulled.fetched, pulled.missing) == (["model"], {})
    missing = results.pull((), directory / "out").missing
    assert missing == dict.fromkeys(["locked", "private"], "Permission denied")
    job_directory.delete("job")
    assert not job_directory.path.exists()


def test_unreadable_file_blocks_neither_other_files_nor_deletion():
    directory = Path(tempfile.mkdtemp())

    def run_without_privileges():
        if os.getuid() == 0:
            os.chown(directory, NOBODY_USER_ID, NOBODY_USER_ID)
            os.setuid(NOBODY_USER_ID)
        check_unreadable_files_block_nothing(directory)

    process = multiprocessing.get_context("fork").Process(target=run_without_privileges)
    with warnings.catch_warnings(action="ignore"):  # About a fork in a process with threads.
        process.start()
    process.join()
    shutil.rmtree(directory)
    assert process.exitcode == 0
