"""Reports the checkpoints that Ray Train and Tune write outside the job's private directory.

`boot/site_hook.py` calls this module in the job's own process, for each checkpoint.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

from ...protocol.events import CheckpointsWritten
from .. import ray_internals
from ..context import JobContext

_URL_SCHEMES = {"s3": "s3", "gcs": "gs", "abfs": "abfs"}
"""By the name of pyarrow's file system."""
_reported_events: set[CheckpointsWritten] = set()


def report_checkpoints(job: JobContext, storage: Any) -> None:
    """Emit the location of an experiment, once. `storage` is Ray's `StorageContext`."""
    event = _locate_experiment(
        job, storage.storage_filesystem.type_name, storage.experiment_fs_path
    )
    # Only the driver's node has an events file.
    if event and event not in _reported_events and job.events_path.exists():
        _reported_events.add(event)
        job.emit_event(event)


def _locate_experiment(job: JobContext, filesystem: str, path: str) -> CheckpointsWritten | None:
    if filesystem in _URL_SCHEMES:
        return CheckpointsWritten(f"{_URL_SCHEMES[filesystem]}://{path}")
    if filesystem != "local":
        return CheckpointsWritten(f"{path} in the file system {filesystem}")
    directory = Path(path).resolve()
    if directory.is_relative_to(job.private_directory.resolve()):
        return None
    if any(directory.is_relative_to(Path(target).resolve()) for target in job.spec.links.values()):
        return CheckpointsWritten(str(directory))
    return CheckpointsWritten(str(directory), ray_internals.get_node_address())
