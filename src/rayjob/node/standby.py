"""The entrypoint of a standby job, which waits until the client turns it into a user's job.

A detached process makes all requests to Ray, because the launcher forks, which gRPC does not allow.
"""

from __future__ import annotations

import json
import os
import shlex
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ..protocol import channel
from ..protocol.filesystem import write_atomically
from ..protocol.spec import HEARTBEAT_READER, SPEC_FILE
from ..protocol.standby import CLIENT_TIMEOUT_SECONDS, get_activation_name
from . import ray_internals
from .context import JobContext
from .daemon import run_detached
from .ray_internals import JobConfig, KeyValueStore
from .run import driver  # noqa: F401  # It is imported while the job is idle.
from .run.process_tree import has_raylet_exited
from .system_job_cleanup import delete_record
from .uploads import find_unpacked_upload

_MESSAGE_POLL_SECONDS = 0.015
_STATUS_POLL_SECONDS = 1
_PIN_INTERVAL_SECONDS = 30
_PIN_DURATION_SECONDS = 120


def wait_for_activation(job: JobContext, config: JobConfig) -> JobConfig:
    """Make this process the entrypoint of the user's job, and return its config; or else exit."""
    reader, writer = os.pipe()
    log_path = job.prepare_channel_file(f"{channel.get_channel_directory(job.run_id)}/standby")
    run_detached(
        lambda: _serve_standby(job, config.submission_id, writer), log_path, pass_fds=[writer]
    )
    os.close(writer)
    with open(reader, "rb") as pipe:
        message = json.loads(pipe.read() or "{}")
    if not message:
        sys.exit(0)

    # The client has replaced the upload, from which other nodes get the spec.
    write_atomically(job.ray_working_dir / SPEC_FILE, json.dumps(message["spec"]).encode())
    request = message["request"]
    runtime_env = request["runtime_env"]
    ray_metadata = {"job_submission_id": config.submission_id, "job_name": config.submission_id}
    config = replace(config, metadata={**ray_metadata, **request["metadata"]})
    config = config.replace_runtime_env(
        py_modules=runtime_env["py_modules"],
        config={**config.runtime_env["config"], **runtime_env["config"]},
    )
    variable = ray_internals.JOB_CONFIG_VARIABLE
    os.environ[variable] = config.to_environment()[variable]
    sys.argv[2:] = shlex.split(request["entrypoint"].partition(" -- ")[2])
    return config


def _serve_standby(job: JobContext, job_id: str, writer: int) -> None:
    """Pass the client's message to the launcher through `writer`, and then maintain the job."""
    threading.Thread(target=_exit_after_ray, args=[job], daemon=True).start()
    store = KeyValueStore(job.gcs_address)
    message = _wait_for_message(job, job_id, store)
    if not message or not ray_internals.replace_job_request(store, job_id, message["request"]):
        os.close(writer)
        delete_record(job, job_id, store)
        return

    uris = message["request"]["runtime_env"]["py_modules"]
    _pin_uploads(uris, store)
    for uri in uris:
        if not find_unpacked_upload(uri, job.session_directory):
            with suppress(Exception):  # The launcher tries again, and reports the failure.
                store.unpack_py_module(uri, job.session_directory)
    with open(writer, "wb") as pipe:
        pipe.write(json.dumps(message).encode())

    pin_time = time.monotonic()
    while _is_running(job_id, store):
        time.sleep(_STATUS_POLL_SECONDS)
        if time.monotonic() - pin_time > _PIN_INTERVAL_SECONDS:
            pin_time = time.monotonic()
            _pin_uploads(uris, store)
    store.delete_messages(job.run_id)


def _wait_for_message(job: JobContext, job_id: str, store: KeyValueStore) -> dict[str, Any]:
    """Return the client's message, or an empty one if the client or the launcher is gone."""
    heartbeat_name = channel.get_message_name(job.run_id, HEARTBEAT_READER, 0)
    heartbeat_time = status_time = time.monotonic()
    while (data := store.pop_upload(get_activation_name(job.run_id))) is None:
        time.sleep(_MESSAGE_POLL_SECONDS)
        now = time.monotonic()
        if now - status_time > _STATUS_POLL_SECONDS:
            status_time = now
            if store.pop_upload(heartbeat_name) is not None:
                heartbeat_time = now
            if now - heartbeat_time > CLIENT_TIMEOUT_SECONDS or not _is_running(job_id, store):
                return {}
    message: dict[str, Any] = json.loads(data)
    return message


def _pin_uploads(uris: Sequence[str], store: KeyValueStore) -> None:
    """Keep uploads for later nodes. Ray references only those that it was submitted with."""
    with suppress(Exception):  # The GCS may be restarting; the pin outlasts several attempts.
        for uri in uris:
            store.pin_upload(uri, _PIN_DURATION_SECONDS)


def _is_running(job_id: str, store: KeyValueStore) -> bool:
    try:
        return ray_internals.read_job_status(store, job_id) == "RUNNING"
    except Exception:  # The GCS may be restarting.
        return True


def _exit_after_ray(job: JobContext) -> None:
    """End this process when Ray has stopped: a request would retry for minutes."""
    while job.session_directory.exists() and not has_raylet_exited():
        time.sleep(_STATUS_POLL_SECONDS)
    os._exit(0)
