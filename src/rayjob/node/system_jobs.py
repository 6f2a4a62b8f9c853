"""The node side of system jobs, which rayjob submits for what Ray's HTTP API cannot do.

The driver cancels pending jobs itself, and on the head also publishes the index of job records.
Otherwise it runs the launcher on every live node, and forwards the events that each one prints.
"""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterable, Sequence
from contextlib import suppress

from ..protocol import channel, codec, events
from ..protocol.spec import MAIN_ENVIRONMENT, UNSUPPORTED_RAY_VARIABLES, SystemJobSpec
from . import ray_internals, remote_tasks
from .context import JobContext, get_secrets_directory
from .errors import create_failure
from .ray_internals import JobConfig, KeyValueStore
from .remote_tasks import NodeResult
from .results.file_server import serve_files
from .results.job_directory import JobDirectory, list_run_links
from .results.record_storage import write_index

_LAUNCHER_MODE = "--system-job"
_ONLY_NODE_ID = ""
"""Replaces the node ID on a cluster that has one node."""


def run_system_driver(job: JobContext, spec: SystemJobSpec, config: JobConfig) -> None:
    """Run the system job `spec`, and report its progress as events."""
    if spec.kind == "cancel":
        _cancel_jobs(job, spec.run_ids)
    elif spec.kind == "index" and ray_internals.is_head_node():
        write_index(job)
    elif config.is_single_node:
        # Connecting to Ray would take longer than most system jobs do.
        _launch_on_this_node(job)
    else:
        _launch_on_all_nodes(job)
    _emit_event(job, events.JobFinished(0))


def run_on_node(job: JobContext, node_id: str) -> None:
    """Do this node's part of a system job."""
    spec = job.spec.system_job
    assert spec
    if spec.kind == "doctor":
        os.write(1, events.encode_event(_examine_node(job, spec.environments)))
    elif spec.kind == "delete":
        for job_id, run_id in spec.run_ids.items():
            _delete_job_files(job, job_id, run_id)
        write_index(job)
    elif spec.kind == "index":
        write_index(job)
    else:
        serve_files(job, spec, node_id)
        os._exit(0)  # The client waits for this exit, and Python is slow to unload Ray.


# The driver


def _cancel_jobs(job: JobContext, job_ids: Iterable[str]) -> None:
    ray = ray_internals.connect_hidden_driver(job.gcs_address)
    key_value_store = KeyValueStore(job.gcs_address)
    for job_id in job_ids:
        ray_internals.cancel_pending_job(ray, key_value_store, job_id)


def _launch_on_this_node(job: JobContext) -> None:
    _emit_event(job, events.SystemJobStarted((_ONLY_NODE_ID,)))
    exit_status, stdout, stderr = remote_tasks.run_launcher(job, _LAUNCHER_MODE, _ONLY_NODE_ID, {})
    result = remote_tasks.parse_launcher_result(job.node_name, exit_status, stdout, stderr)
    _forward_result(job, result)


def _launch_on_all_nodes(job: JobContext) -> None:
    task_runner = remote_tasks.RemoteTaskRunner(job)
    live_nodes = [node for node in task_runner.list_nodes() if node.is_alive]
    _emit_event(job, events.SystemJobStarted(tuple(node.id for node in live_nodes)))
    for result in task_runner.run_launchers(_LAUNCHER_MODE, live_nodes, {}):
        if isinstance(result, NodeResult):
            _forward_result(job, result)


def _forward_result(job: JobContext, result: NodeResult) -> None:
    if result.failure:
        _emit_event(job, events.NodeFailed(result.node, result.failure))
    for line in result.output.splitlines():
        if event := events.decode_event(line):
            _emit_event(job, event)


def _emit_event(job: JobContext, event: events.Event) -> None:
    """Emit `event`, also to the job's log if the dashboard cannot serve the events file."""
    if job.spec.text_log:
        os.write(1, channel.TextEncoder().encode_events(events.encode_event(event)))
    job.emit_event(event)


# `rayjob doctor`


def _examine_node(job: JobContext, serialized_environments: Sequence[str]) -> events.NodeReport:
    import platform

    from ..protocol.environment import Environment
    from . import cache
    from .install import env_vars, environment, probes, uv
    from .install.image.index import find_image

    cache.register_job(job)
    unsupported_variables = tuple(name for name in UNSUPPORTED_RAY_VARIABLES if name in os.environ)
    environments = [codec.loads(Environment, text.encode()) for text in serialized_environments]
    with env_vars.apply_env_vars(job.public_env):
        installed_uv = uv.find_installed_uv()
        host_errors = probes.probe_hosts(environments, not installed_uv, find_image(job))
    engine, image_failure = _check_image(job)
    return events.NodeReport(
        node=job.node_name,
        python_version=platform.python_version(),
        ray_version=environment.get_ray_version(),
        platform=" ".join([platform.system(), platform.machine(), *platform.libc_ver()]),
        uv=installed_uv,
        cache_directory=str(job.cache_directory),
        free_bytes=shutil.disk_usage(job.cache_directory).free,
        work_directory=str(job.work_directory),
        work_bytes=cache.get_directory_size(job.work_directory),
        unsupported_variables=unsupported_variables,
        host_errors=host_errors,
        engine=engine,
        image_failure=image_failure,
    )


def _check_image(job: JobContext) -> tuple[str | None, events.Failure | None]:
    """Start the job's image, if it has one. Return the container engine, or else the failure."""
    from .install import containers

    if not job.spec.image:
        return None, None
    try:
        containers.run_launcher_in_image(job, MAIN_ENVIRONMENT, "--check-image")
        return containers.get_job_image(job).engine, None
    except Exception as error:
        return None, create_failure(error, job.cache_directory)


# `rayjob delete`


def _delete_job_files(system_job: JobContext, job_id: str, run_id: str) -> None:
    """Delete what a finished job left on this node. Without `run_id`, that is only its log."""
    if not run_id:
        (system_job.log_directory / channel.get_log_file(job_id)).unlink(missing_ok=True)
        return
    job_directory = JobDirectory.find_by_run_id(system_job, run_id)
    if job_directory:
        job_directory.delete(job_id)
    for session_directory in ray_internals.list_session_directories(system_job.session_directory):
        log_directory = session_directory / "logs"
        with suppress(PermissionError):  # The session may be another user's.
            # In another session, the log of that name is another run's.
            if (log_directory / channel.get_events_file(run_id)).exists():
                (log_directory / channel.get_log_file(job_id)).unlink(missing_ok=True)
            shutil.rmtree(log_directory / channel.get_channel_directory(run_id), ignore_errors=True)
            shutil.rmtree(get_secrets_directory(session_directory, run_id), ignore_errors=True)
    for link in list_run_links(system_job, run_id):
        link.unlink(missing_ok=True)
