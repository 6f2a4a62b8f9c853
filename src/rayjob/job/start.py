"""Executes a plan: sends its uploads, and submits the job through Ray's Jobs API."""

import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from rayjob.cluster.dashboard import Dashboard
from rayjob.errors import ClusterError, ConfigError
from rayjob.job.plan import Plan
from rayjob.job.uploads import Upload, UploadDestination, create_launcher_upload, send_uploads
from rayjob.progress import log
from rayjob.protocol import channel
from rayjob.protocol.job_record import TAG_PREFIX, JobRecord
from rayjob.protocol.spec import HEARTBEAT_READER


def start_job(
    cluster: Dashboard, plan: Plan, uploads: Sequence[Upload], id_is_new: bool = True
) -> int:
    """Start the job of `plan`, and return the number of bytes uploaded.

    If an equivalent job already has the plan's ID, nothing is started. Unless `id_is_new`, that is
    checked before uploading.
    """
    existing_job = None if id_is_new else cluster.find_job(plan.id)
    if existing_job:
        _attach_to_job(plan, existing_job)
        return 0

    bytes_sent, request = upload_job(cluster, plan, uploads)
    if not cluster.submit_job(request):
        _attach_to_job(plan, cluster.get_job(plan.id))
    return bytes_sent


def upload_job(
    cluster: Dashboard, plan: Plan, uploads: Sequence[Upload]
) -> tuple[int, dict[str, Any]]:
    """Send the missing uploads. Return the number of bytes sent, and the Jobs API's request."""
    destination = select_destination(cluster, plan)
    public_uploads = [upload for upload in uploads if not upload.is_secret]
    public_uploads.append(create_launcher_upload(plan.launcher_spec))
    secret_uploads = [upload for upload in uploads if upload.is_secret]
    with ThreadPoolExecutor(max_workers=1) as pool:
        nodes_future = pool.submit(cluster.list_live_nodes)
        bytes_sent = send_uploads(public_uploads, destination)
        bytes_sent += send_uploads(secret_uploads, cluster)
    return bytes_sent, plan.create_request(cluster.get_cluster_time(), len(nodes_future.result()))


def start_heartbeats(
    cluster: Dashboard, nonce: str, interval_seconds: float, is_done: threading.Event
) -> None:
    """Tell the launcher of `nonce` that this process is alive, until `is_done` is set."""

    def send_heartbeats() -> None:
        while not is_done.wait(interval_seconds):
            with suppress(ClusterError):
                cluster.send_message(channel.get_message_name(nonce, HEARTBEAT_READER, 0), b".")

    threading.Thread(target=send_heartbeats, daemon=True).start()


def select_destination(cluster: Dashboard, plan: Plan) -> UploadDestination:
    """Return the destination of the uploads that contain no secrets."""
    if not plan.spec.store_url:
        return cluster
    from rayjob.cluster.object_store import ObjectStore

    return ObjectStore(plan.spec.store_url)


def _attach_to_job(plan: Plan, job: JobRecord) -> None:
    """Accept `job`, which has the plan's ID, unless it differs from the planned job."""
    if job.nonce == plan.spec.nonce:
        return  # This submission created it, and the response was lost.
    difference = _find_difference(plan, job)
    if difference:
        raise ConfigError(
            f"the job {plan.id} exists already, with {difference}", "choose another submission ID"
        )
    log.info("the job %s exists with the same bundle and settings; attaching to it", plan.id)


def _find_difference(plan: Plan, job: JobRecord) -> str | None:
    if job.get_tag("bundle") != plan.metadata.get(f"{TAG_PREFIX}bundle"):
        return "another bundle"
    if (job.controller or job).command != plan.display_command:
        return "another command"
    if job.get_tag("settings") != plan.metadata.get(f"{TAG_PREFIX}settings"):
        return "other settings"
    return None
