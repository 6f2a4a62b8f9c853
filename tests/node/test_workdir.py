"""A job's own copy of the bundle's files on a node."""

import hashlib
import shutil

import pytest
from support.clusters import wait_until
from support.projects import Project, create_job_source

from rayjob.job.pull.local_jobs import get_directory_results
from rayjob.node.results.job_directory import JobDirectory
from rayjob.protocol.events import JobFinished, SetupFailed

pytestmark = pytest.mark.xdist_group("node-workdir")

WRITING_JOB = """
    report(open("data.csv").read())
    open("data.csv", "w").write("rewritten")
    os.mkdir("results")
    open("results/checkpoint", "w").write("weights")
    os.symlink("checkpoint", "results/last")
"""
LARGE_PROJECT_JOB = """
    bytecode = os.listdir("pkg/__pycache__") if os.path.isdir("pkg/__pycache__") else []
    import pkg.m1, pkg.m2, pkg.m3
    report({
        "values": [pkg.m1.N, pkg.m2.N, pkg.m3.N],
        "data": open("data.txt").read(),
        "has_old_directory": os.path.exists("old"),
        "precompiled_modules": sorted(name.partition(".")[0] for name in bytecode),
    })
    open("data.txt", "w").write("modified")
    open("pkg/m3.py", "w").write("N = 0")
    open("new", "w")
"""


@pytest.fixture(scope="module")
def writing_project(shared_project):
    files = {"main.py": create_job_source(WRITING_JOB), "data.csv": "original"}
    return shared_project(files=files, entrypoint="python main.py")


@pytest.fixture(scope="module")
def writing_job(node, writing_project):
    return node.run_job(writing_project).ok


def test_writes_of_a_job_do_not_affect_the_next_job(node, writing_project, writing_job):
    assert writing_job.report == "original"
    assert node.run_job(writing_project).report == "original"


def test_job_directory_is_outside_the_ray_session(node, writing_job):
    assert not writing_job.project_directory.is_relative_to(node.session_directory)


def test_modified_and_new_files_are_results(writing_job):
    results = get_directory_results("job", writing_job.private_directory)
    assert [(file.path, file.size, file.link) for file in results.list_files()] == [
        ("data.csv", 9, None),
        ("results/checkpoint", 7, None),
        ("results/last", 0, "checkpoint"),
    ]


def test_results_are_hashed_after_the_job(node, job):
    result = node.run_job(job("open('model', 'w').write('weights')"))
    hashes_file = JobDirectory(result.private_directory).metadata_directory / "hashes"
    wait_until(hashes_file.exists)
    assert hashlib.sha256(b"weights").hexdigest() in hashes_file.read_text()


def test_link_target_receives_only_what_the_job_writes(node, job, tmp_path):
    storage = tmp_path / "storage"
    storage.mkdir()
    app = job("open('results/a', 'w').write('result')", {"results/.gitkeep": ""})
    assert node.run_job(app, links={"results": str(storage)}).exit_code == 0
    assert [path.read_text() for path in storage.iterdir()] == ["result"]


def test_missing_link_target_fails_setup(node, writing_project):
    result = node.run_job(writing_project, links={"results": "/no/such/mount"})
    assert "/no/such/mount" in result.get_event(SetupFailed).failure.message


def has_cached_workdir(node):
    listings = node.cache_directory.glob("spares/*/list")
    # An entry is named KEY-RANDOM until it is complete.
    return any("-" not in listing.parent.name for listing in listings)


@pytest.fixture(scope="module")
def job_with_cached_workdir(node, tmp_path_factory):
    """The second job of a large project, after editing pkg/m1.py and deleting old/."""
    files = {f"pkg/m{index}.py": f"N = {index:<3}" for index in range(150)}
    files |= {"old/module.py": "", "data.txt": "original"}
    app = Project(tmp_path_factory.mktemp("workdir") / "large", files=files).lock()
    argv = ["python", "-c", create_job_source(LARGE_PROJECT_JOB)]
    assert node.run_job(app, *argv).report == {
        "values": [1, 2, 3],
        "data": "original",
        "has_old_directory": True,
        "precompiled_modules": [],
    }
    wait_until(lambda: has_cached_workdir(node))
    shutil.rmtree(app / "old")
    # The file's size does not change, so only its content shows that the bytecode is stale.
    app.write({"pkg/m1.py": "N = 999"})
    return node.run_job(app, *argv)


def test_cached_workdir_has_the_files_of_the_new_bundle(job_with_cached_workdir):
    assert job_with_cached_workdir.report["values"] == [999, 2, 3]
    assert job_with_cached_workdir.report["data"] == "original"


def test_cached_workdir_omits_deleted_directories(job_with_cached_workdir):
    assert not job_with_cached_workdir.report["has_old_directory"]


def test_cached_workdir_has_bytecode_only_for_unmodified_modules(job_with_cached_workdir):
    assert job_with_cached_workdir.report["precompiled_modules"] == ["m2"]


def test_files_from_the_cached_workdir_are_not_results(job_with_cached_workdir):
    assert job_with_cached_workdir.get_event(JobFinished).files == ("data.txt", "new", "pkg/m3.py")


@pytest.mark.slow
def test_files_above_the_job_directory_are_private_results(node, job):
    app = job("""
        paths = ["../cache.txt", "../../../data.txt"]
        report([path for path in paths if os.path.exists(path)])
        for path in paths:
            open(path, "w").close()
    """)
    assert node.run_job(app).report == []
    result = node.run_job(app)
    assert result.report == []
    expected = ("_parent/_parent/_parent/data.txt", "_parent/cache.txt")
    assert result.get_event(JobFinished).files == expected

    JobDirectory(result.private_directory).delete("job")
    assert not result.private_directory.exists()
