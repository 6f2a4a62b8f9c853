"""Finds a finished run wherever it is: on the cluster, in a store, or on this machine."""

from collections.abc import Callable, Collection

from rayjob.cluster.dashboard import Dashboard, JobNotFoundError
from rayjob.job.control import resolve_jobs
from rayjob.job.pull.files import JobResults, get_cluster_results, get_stored_results
from rayjob.job.records import StoredRun, read_head_record
from rayjob.protocol.inputs import RunReference
from rayjob.protocol.job_record import JobRecord
from rayjob.protocol.results import NONCE_PREFIX_LENGTH
from rayjob.protocol.run_record import RunRecord


def find_submitted_job(cluster: Dashboard, job_id: str, nonce: str) -> JobRecord | None:
    """Return the job of the submission `nonce`, even if Ray has forgotten it."""
    return _find_job(cluster, job_id, nonce, lambda job: job.nonce == nonce)


def list_started_runs(job: JobRecord) -> list[RunReference]:
    """Return the runs of `job`, oldest first, without any that never got a node."""
    return [
        RunReference(job.id, run.run_id, job.get_tag("store"))
        for run in job.attempts or [job]
        if run.run_id and (run.node or run.is_restored)
    ]


def find_results(cluster: Dashboard, run: RunReference) -> JobResults | None:
    """Return the results of `run`, or None if they are neither on `cluster` nor in its store."""
    if cluster.is_local:
        from rayjob.job.pull.local_jobs import get_directory_results, list_local_runs

        directory = list_local_runs().get(run.run_id)
        if directory:
            return get_directory_results(run.job_id, directory.path)
    else:
        job = _find_job(cluster, run.job_id, run.run_id, lambda job: job.run_id == run.run_id)
        if job:
            return get_cluster_results(cluster, job, run.store_url)
    stored_run = StoredRun(run.store_url, run.job_id, run.run_id) if run.store_url else None
    return get_stored_results(stored_run) if stored_run and stored_run.record else None


def read_run_record(cluster: Dashboard, run: RunReference) -> RunRecord | None:
    """Return the record of `run` on the head, or else in its store."""
    record = None
    if cluster.serves_log_files:
        record = read_head_record(cluster, cluster.get_head_id(), run.run_id)
    if record or not run.store_url:
        return record
    return StoredRun(run.store_url, run.job_id, run.run_id).record


def _find_job(
    cluster: Dashboard, job_id: str, token: str, is_match: Callable[[JobRecord], bool]
) -> JobRecord | None:
    """Return the job `job_id`, or one of its attempts. If the ID was reused, `token` selects."""
    for query in (job_id, f"{job_id}@{token[:NONCE_PREFIX_LENGTH]}"):
        try:
            (job,) = resolve_jobs(cluster, [query], _match_full_id, with_restored=True)
        except JobNotFoundError:
            break
        match = next(filter(is_match, [job, *job.attempts]), None)
        if match:
            return match
    return None


def _match_full_id(query: str, job_ids: Collection[str]) -> str | None:
    return query if query in job_ids else None
