"""The jobs of the `local` cluster, whose directories remain after it has stopped."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path

from rayjob.cluster.local import get_local_jobs_directory
from rayjob.errors import ConfigError
from rayjob.job.pull.files import JobResults
from rayjob.job.pull.listings import Listing, get_snapshot_age
from rayjob.job.pull.sources import DirectorySource
from rayjob.node.context import JobState
from rayjob.node.errors import SetupError
from rayjob.node.results.job_directory import (
    JobDirectory,
    get_run_links_directory,
    list_job_directories,
)
from rayjob.node.results.snapshot import prepare_results
from rayjob.protocol.results import NONCE_PREFIX_LENGTH
from rayjob.protocol.spec import OutputPattern


def get_local_results(job_id: str) -> JobResults:
    """Return the results of a job of the local cluster, which need not be running."""
    directory = list_local_jobs().get(job_id)
    if directory is None:
        return JobResults(job_id, "", lambda *_: nullcontext(Listing()))
    return get_directory_results(job_id, directory)


def get_directory_results(job_id: str, directory: Path) -> JobResults:
    """Return the results in a job's private directory on this machine."""

    @contextmanager
    def open_listing(patterns: Sequence[OutputPattern], is_retry: bool) -> Iterator[Listing]:
        snapshot_age = get_snapshot_age(_may_be_running(directory), is_retry)
        with prepare_results(JobDirectory(directory), patterns, snapshot_age) as results:
            yield Listing([DirectorySource(results.files)], results.directories)

    return JobResults(job_id, directory.name[-NONCE_PREFIX_LENGTH:], open_listing)


def list_local_jobs(projects: Collection[str] | None = None) -> dict[str, Path]:
    """Return the directories of the local cluster's jobs by job ID, oldest first.

    If `projects` is set, return only the newest job that belongs to one of them.
    """
    job_directories = list_job_directories(get_local_jobs_directory())
    if projects is not None:
        newest = _find_newest_job(job_directories, projects)
        job_directories = [newest] if newest else []
    return {job_directory.job_id: job_directory.path for job_directory in job_directories}


def list_local_runs() -> dict[str, JobDirectory]:
    """Return the directories of the local cluster's jobs by run ID, oldest first."""
    work_directory = get_local_jobs_directory()
    links = get_run_links_directory(work_directory).glob("*")
    run_ids = {link.readlink().name: link.name for link in links}
    job_directories = list_job_directories(work_directory)
    return {run_ids[each.path.name]: each for each in job_directories if each.path.name in run_ids}


def delete_local_job(job_id: str) -> None:
    """Delete the files of a job of the local cluster. Fail if one of its processes still runs."""
    last_attempt = JobDirectory(list_local_jobs()[job_id])
    nonce = last_attempt.read_submission_nonce()
    try:
        for directory in list_job_directories(get_local_jobs_directory()):
            is_attempt = nonce and directory.read_submission_nonce() == nonce
            if directory.path == last_attempt.path or (is_attempt and directory.job_id == job_id):
                directory.delete(job_id)
    except SetupError as error:
        raise ConfigError(error.failure.message, error.failure.fix) from None


def _may_be_running(directory: Path) -> bool:
    record = JobDirectory(directory).read_record()
    return bool(record and not JobState(Path(record.state_directory)).has_driver_finished)


def _find_newest_job(
    job_directories: Sequence[JobDirectory], projects: Collection[str]
) -> JobDirectory | None:
    for job_directory in reversed(job_directories):
        record = job_directory.read_record()
        if record and record.project_name in projects:
            return job_directory
    return None
