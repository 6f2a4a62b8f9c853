"""What the collector keeps when a worker fails. Task functions run in this process, without Ray."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from rayjob.node.context import JobContext
from rayjob.node.remote_tasks import RayNode
from rayjob.node.results import record_storage, transfer
from rayjob.node.results.collector import ResultCollector
from rayjob.node.results.job_directory import DirectoryRecord, JobDirectory
from rayjob.protocol import codec
from rayjob.protocol.run_record import RECORD_FORMAT, RunRecord
from rayjob.protocol.spec import SPEC_FILE, OutputPattern, Spec

WORKER = RayNode("worker-id", "10.0.0.2", is_alive=True, is_head=False)


def create_job(directory, has_outputs):
    working_dir = directory / "session/runtime_resources/working_dir_files/job"
    working_dir.mkdir(parents=True)
    outputs = (OutputPattern(r"\.ckpt$", include=True),) * has_outputs
    spec = Spec("a" * 16, job_directory_name="job", outputs=outputs)
    (working_dir / SPEC_FILE).write_bytes(codec.dumps(spec))
    job = JobContext(working_dir, "job", gcs_address="")
    job_directory = JobDirectory(job.private_directory)
    job_directory.register(job)
    job_directory.path.mkdir()
    job_directory.write_record(DirectoryRecord(node_name=directory.name))
    return job


@pytest.fixture
def cluster(tmp_path, request):
    """A head whose collector has copied the worker's `model.pt`."""
    has_outputs = getattr(request, "param", False)
    head, worker = (create_job(tmp_path / name, has_outputs) for name in ("head", "worker"))
    collector = ResultCollector(head, RunRecord(RECORD_FORMAT), size_setting=100)
    collector.key_value_store = SimpleNamespace(list_keys=lambda _: [])
    collector.task_runner = SimpleNamespace(
        submit_task=lambda _, function, *arguments: function(worker, *arguments),
        ray=SimpleNamespace(get=lambda value: value, wait=lambda values, **_: (values, [])),
    )

    def collect(files):
        """Write `files` on the worker, and return the contents that the head then has."""
        for name, content in files.items():
            (worker.private_directory / name).write_text(content)
        collector.collect_final_results([collector.this_node, WORKER])
        collector.publish_record()
        copies = record_storage.list_collected_files(JobDirectory(head.private_directory))
        return {local.file.path: Path(local.absolute_path).read_text() for local in copies}

    collector.publish_record()
    assert collect({"model.pt": "weights"}) == {"model.pt": "weights"}
    return SimpleNamespace(collect=collect, collector=collector, worker=worker)


def test_smallest_files_are_copied_up_to_the_limit_and_the_rest_are_named(cluster):
    copies = cluster.collect({"large": "x" * 90, "small": "x" * 10})
    assert copies == {"model.pt": "weights", "small": "x" * 10}
    assert cluster.collector.list_uncollected_paths() == ["large"]


def test_copy_of_a_file_that_has_outgrown_the_limit_is_not_passed_off_as_current(cluster):
    assert cluster.collect({"model.pt": "x" * 101}) == {}
    assert cluster.collector.list_uncollected_paths() == ["model.pt"]


def test_failed_transfer_keeps_earlier_copies(cluster, monkeypatch):
    def lose_connection(*_):
        raise ConnectionError

    monkeypatch.setattr(transfer, "read_ranges", lose_connection)
    assert cluster.collect({"next.pt": "new"}) == {"model.pt": "weights"}
    assert cluster.collector.record.unlisted_nodes == (WORKER.address,)


def test_worker_that_leaves_after_the_final_collection_has_lost_nothing(cluster):
    cluster.collector.task_runner.ray.wait = lambda values, **_: ([], values)
    cluster.collector.collect_late_results([WORKER])
    assert cluster.collector.record.unlisted_nodes == ()
    assert [file.location for file in cluster.collector.record.files] == ["head"]


@pytest.mark.parametrize("cluster", [True], indirect=True)
def test_deleted_checkpoint_is_retained_until_its_successor_is_copied(cluster):
    collector = cluster.collector
    cluster.collect({"1.ckpt": "1"})
    (cluster.worker.private_directory / "2.ckpt").write_text("2")
    (cluster.worker.private_directory / "1.ckpt").unlink()
    collector._collect_from_node(collector._get_results(WORKER), is_final=False)
    assert "1.ckpt" in [file.path for file in collector.record.files if file.location]
    assert cluster.collect({}) == {"model.pt": "weights", "2.ckpt": "2"}


def test_too_many_files_keep_earlier_copies(cluster, monkeypatch):
    monkeypatch.setattr(transfer, "MAX_LISTED_FILES", 2)
    assert cluster.collect({"a": "a", "b": "b"}) == {"model.pt": "weights"}
    assert cluster.collector.record.unlisted_nodes == (WORKER.address,)
