"""The monitor: one detached process for each job and node, which cleans up once the job is idle.

While the job runs, it also publishes changes to the results and terminates orphaned processes.
"""

from __future__ import annotations

import os
import time
from contextlib import suppress

from ...protocol import terminal
from .. import cache, process_tag, ray_internals, secrets, workdir
from ..context import JobContext
from ..daemon import run_detached
from ..locks import EXCLUSIVE_NONBLOCKING, acquire_lock, hold_lock
from .process_tree import ProcessTree, find_worker_tags, has_raylet_exited, is_running

_IDLE_TIMEOUT_SECONDS = 10
_FINISHED_IDLE_TIMEOUT_SECONDS = 1
_FAST_POLL_SECONDS = 0.25
_FAST_POLL_DURATION_SECONDS = 60
_SLOW_POLL_SECONDS = 1
_EVICTION_DELAY_SECONDS = 10
_ORPHAN_CHECK_INTERVAL_SECONDS = 5
_MIN_PUBLISH_INTERVAL_SECONDS = 3
_MAX_PUBLISH_INTERVAL_SECONDS = 20


def register_job(job: JobContext) -> None:
    """Create the job's state directory, and start its monitor unless one is running."""
    cache.register_job(job)
    lock_fd = acquire_lock(job.state.monitor_lock, EXCLUSIVE_NONBLOCKING)
    if lock_fd is not None:
        run_detached(
            lambda: _JobMonitor(job, lock_fd).run(), job.state.log_file, pass_fds=[lock_fd]
        )
        os.close(lock_fd)


class _JobMonitor:
    """The monitor process. `lock_fd` holds the job's monitor lock."""

    def __init__(self, job: JobContext, lock_fd: int) -> None:
        self._job = job
        self._lock_fd = lock_fd
        self._orphan_reaper = _OrphanReaper(job)
        self._signature_publisher = None
        # Results are collected on the head, so its own are copied only to a store.
        if (job.spec.outputs and job.spec.store_url) or not ray_internals.is_head_node():
            self._signature_publisher = _SignaturePublisher(job)

    def run(self) -> None:
        os.chdir("/")
        os.nice(19)
        try:
            self._poll_until_released()
        except OSError:
            secrets.delete_secrets(self._job)
            raise
        if self._signature_publisher:
            self._signature_publisher.publish(is_final=True)
        with suppress(OSError):
            workdir.cache_workdir(self._job)
        cache.evict_entries(self._job)

    def _poll_until_released(self) -> None:
        start_time = time.monotonic()
        has_evicted = False
        while self._job.state.directory.exists() and not self._release_if_idle():
            is_new_job = time.monotonic() - start_time < _FAST_POLL_DURATION_SECONDS
            time.sleep(_FAST_POLL_SECONDS if is_new_job else _SLOW_POLL_SECONDS)
            self._orphan_reaper.terminate_if_job_finished()
            if self._signature_publisher:
                self._signature_publisher.publish_if_due()
            # A job that runs for days must not keep the cache over its size limit until it ends.
            if not has_evicted and time.monotonic() - start_time > _EVICTION_DELAY_SECONDS:
                has_evicted = True
                cache.evict_entries(self._job)

    def _release_if_idle(self) -> bool:
        """Release the job's node state if no process uses it, and return whether it did."""
        state = self._job.state
        has_finished = state.has_driver_finished or not self._job.session_directory.exists()
        timeout = _FINISHED_IDLE_TIMEOUT_SECONDS if has_finished else _IDLE_TIMEOUT_SECONDS
        if cache.get_age(state.usage_lock) < timeout:
            return False
        with hold_lock(state.usage_lock, EXCLUSIVE_NONBLOCKING) as is_unused:
            # Only Python processes hold that lock, and an orphan may be any program.
            if not is_unused or self._orphan_reaper.find_tags():
                return False
            self._release()
            return True

    def _release(self) -> None:
        """Delete the start scripts and secrets, so that a later worker sets up the node again."""
        job = self._job
        for start_script in job.state.list_start_scripts():
            start_script.unlink()
        secrets.delete_secrets(job)
        (job.log_directory / terminal.get_output_file(job.run_id)).unlink(missing_ok=True)
        os.close(self._lock_fd)


class _OrphanReaper:
    """Terminates, once a job has finished, the subprocesses that its dead workers left behind.

    Ray kills a worker's direct children, and from 2.61 its process group. Other descendants, such
    as torchrun's workers, would keep their GPUs. Those of a live worker, such as a detached actor,
    are not terminated.
    """

    def __init__(self, job: JobContext) -> None:
        self._job = job
        self._next_check_time = time.monotonic() + _ORPHAN_CHECK_INTERVAL_SECONDS
        self._status_reader: ray_internals.JobStatusReader | None = None

    def find_tags(self) -> frozenset[int]:
        """Return the tags of the dead workers that have a running descendant."""
        worker_tags = process_tag.get_worker_tags(self._job.state_name)
        tags = find_worker_tags(self._job.state_name)
        return frozenset(tag for tag in tags if not is_running(worker_tags.index(tag)))

    def terminate_if_job_finished(self) -> None:
        if time.monotonic() < self._next_check_time:
            return
        self._next_check_time = time.monotonic() + _ORPHAN_CHECK_INTERVAL_SECONDS
        tags = self.find_tags()
        if tags and self._has_job_finished():
            ProcessTree(group=None, tags=tags).terminate()

    def _has_job_finished(self) -> bool:
        # The local checks come first, because querying the GCS requires importing Ray.
        if self._job.state.has_driver_finished or has_raylet_exited():
            return True
        try:
            if self._status_reader is None:
                self._status_reader = ray_internals.JobStatusReader(
                    self._job.gcs_address, self._job.spec.nonce
                )
            return not self._status_reader.is_running()
        except Exception as error:  # The GCS may be restarting; the next check retries.
            os.write(2, f"cannot get the job's status: {error!r}\n".encode(errors="replace"))
            return False


class _SignaturePublisher:
    """Publishes a signature of this node's results, from which the collector detects changes."""

    def __init__(self, job: JobContext) -> None:
        self._job = job
        self._next_publish_time = 0.0
        self._published_signature: str | None = None
        self._store: ray_internals.KeyValueStore | None = None

    def publish_if_due(self) -> None:
        start_time = time.monotonic()
        if start_time < self._next_publish_time:
            return
        self.publish(is_final=False)
        # The interval grows with the time that a scan takes, to limit the load on the node.
        end_time = time.monotonic()
        interval = max(_MIN_PUBLISH_INTERVAL_SECONDS, 5 * (end_time - start_time))
        self._next_publish_time = end_time + min(interval, _MAX_PUBLISH_INTERVAL_SECONDS)

    def publish(self, is_final: bool) -> None:
        """Write the signature to the GCS if it has changed. Without results, Ray is not loaded."""
        from ..results import transfer

        try:
            signature = transfer.compute_signature(self._job, is_final)
            if signature == (self._published_signature or transfer.NO_RESULTS_SIGNATURE):
                return
            if self._store is None:
                self._store = ray_internals.KeyValueStore(self._job.gcs_address)
            key = transfer.get_signature_key_prefix(self._job.run_id) + ray_internals.get_node_id()
            self._store.put(key, signature.encode())
            self._published_signature = signature
        except Exception as error:  # The GCS may be restarting; the next call retries.
            os.write(2, f"cannot publish the results: {error!r}\n".encode(errors="replace"))
