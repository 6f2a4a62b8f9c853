"""Removes a system job from Ray's list once it has ended, and ends one whose client is gone.

A client cannot do this: it may be killed, and if it deletes a job at once, Ray's monitor of that
job, which polls each second, recreates it as FAILED.
"""

from __future__ import annotations

import os
import signal
import time
from contextlib import suppress
from pathlib import Path

from ..protocol import channel
from ..protocol.spec import HEARTBEAT_READER, SystemJobSpec
from . import ray_internals
from .context import JobContext
from .daemon import run_detached

_START_DELAY_SECONDS = 2
"""Most system jobs have ended by then, so that importing Ray does not slow them."""
_POLL_SECONDS = 1
_DELETION_DELAYS_SECONDS = (4, 6)
"""The second deletion is for a monitor that was late."""


def start_cleanup(job: JobContext, spec: SystemJobSpec, job_id: str) -> None:
    """Start the detached process that cleans up after the calling launcher."""
    launcher_pid = os.getpid()
    run_detached(lambda: _clean_up(job, spec, job_id, launcher_pid), Path(os.devnull))


def _clean_up(job: JobContext, spec: SystemJobSpec, job_id: str, launcher_pid: int) -> None:
    time.sleep(_START_DELAY_SECONDS)
    if not job.session_directory.exists():
        return
    store = ray_internals.KeyValueStore(job.gcs_address)
    heartbeat_name = channel.get_message_name(job.run_id, HEARTBEAT_READER, 0)
    heartbeat_time = time.monotonic()
    while ray_internals.read_job_status(store, job_id) == "RUNNING":
        if store.pop_upload(heartbeat_name) is not None:
            heartbeat_time = time.monotonic()
        if 0 < spec.client_timeout < time.monotonic() - heartbeat_time:
            with suppress(ProcessLookupError):
                os.kill(launcher_pid, signal.SIGTERM)
        time.sleep(_POLL_SECONDS)
    delete_record(job, job_id, store)


def delete_record(job: JobContext, job_id: str, store: ray_internals.KeyValueStore) -> None:
    """Delete Ray's record of a job that has just ended, and the messages that it has not read."""
    for delay in _DELETION_DELAYS_SECONDS:
        time.sleep(delay)
        if not job.session_directory.exists():
            return
        ray_internals.delete_job_record(store, job_id)
        store.delete_messages(job.run_id)
