"""Finds jobs in an object store, which outlives their cluster."""

from concurrent.futures import ThreadPoolExecutor

from rayjob.cluster.object_store import ObjectStore
from rayjob.job.control import match_partial_id
from rayjob.job.records import DamagedRecordError, StoredRun
from rayjob.progress import log
from rayjob.protocol.job_record import JobRecord
from rayjob.protocol.run_record import STORE_PREFIX

_READ_THREADS = 8


def find_stored_run(store_url: str, partial_id: str) -> StoredRun | None:
    """Return the latest run of a job, or the run `ID@TOKEN`, by its ID or the ID's last component.

    The store need not have every job of the cluster, so `run-1` must not select `run-10`.
    """
    store = ObjectStore(store_url)
    query, _, token = partial_id.partition("@")
    run = StoredRun(store_url, query, token, store)
    if not run.record:
        job_ids = store.list_directories(STORE_PREFIX)
        matches = [job_id for job_id in job_ids if job_id.rpartition("-")[2] == query]
        job_id = match_partial_id(query, matches)
        run = StoredRun(store_url, job_id, token, store) if job_id else run
    return run if run.record else None


def list_stored_jobs(store_url: str) -> list[JobRecord]:
    """Return the latest run of each job ID, oldest first."""
    store = ObjectStore(store_url)

    def read_job(job_id: str) -> JobRecord | None:
        run = StoredRun(store_url, job_id, "", store)
        try:
            return run.job if run.record else None
        except DamagedRecordError as error:
            log.warning("%s", error.message)
            return None

    with ThreadPoolExecutor(_READ_THREADS) as pool:
        jobs = filter(None, pool.map(read_job, store.list_directories(STORE_PREFIX)))
        return sorted(jobs, key=lambda job: job.started)
