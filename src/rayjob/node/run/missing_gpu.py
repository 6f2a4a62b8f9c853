"""Fails a task that Ray has assigned a GPU which its container lacks; see `boot/gpu_guard.py`."""

from .. import ray_internals
from ..context import JobContext


def fail_next_task(job: JobContext, message: str) -> None:
    """Make the task that this worker is about to load raise `message`.

    An exception at the assignment itself would kill the worker, and Ray would report no reason.
    """

    def raise_error() -> None:
        raise RuntimeError(message)

    ray_internals.patch_function_loader(raise_error)
