"""Locating an experiment of Ray Train or Tune. tests/integration/test_libraries.py runs those."""

from types import SimpleNamespace

import pytest

from rayjob.node.run.checkpoints import _locate_experiment
from rayjob.protocol.events import CheckpointsWritten


@pytest.mark.parametrize(
    ("filesystem", "expected"),
    [
        ("s3", "s3://bucket/run"),
        ("gcs", "gs://bucket/run"),
        ("hdfs", "bucket/run in the file system hdfs"),
    ],
)
def test_remote_experiment_has_no_node(filesystem, expected):
    assert _locate_experiment(None, filesystem, "bucket/run") == CheckpointsWritten(expected)


def test_private_directory_is_recognized_through_a_symbolic_link(tmp_path):
    (tmp_path / "work").symlink_to("disk")
    job = SimpleNamespace(private_directory=tmp_path / "work/job", spec=SimpleNamespace(links={}))
    assert _locate_experiment(job, "local", f"{tmp_path}/disk/job/_/run") is None
    assert _locate_experiment(job, "local", f"{tmp_path}/disk/job2").location.endswith("job2")
