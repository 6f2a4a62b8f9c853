"""Selects, stops and deletes jobs."""

import re
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from rayjob import progress
from rayjob.cluster.dashboard import Dashboard, JobNotFoundError
from rayjob.errors import ClusterError, ConfigError
from rayjob.job.identity import get_submitter_id
from rayjob.job.records import list_all_jobs
from rayjob.protocol import channel
from rayjob.protocol.job_record import JobRecord
from rayjob.protocol.queue import STOP_READER, get_point_id, parse_point_id
from rayjob.protocol.spec import SystemJobSpec

STATUSES = ("PENDING", "RUNNING", "SUCCEEDED", "FAILED", "STOPPED", "CANCELLED")
_STOP_TIMEOUT_SECONDS = 60
_GENERATED_ID_SUFFIX = re.compile(r"-\d{4}-\d{6}-([0-9a-f]{6}(\.\d+)?)$")
_MAX_LISTED_IDS = 4
_MIN_DELETION_AGE_SECONDS = 3
"""Ray recreates a job as FAILED if it is deleted before its monitor has seen its end."""

IdMatcher = Callable[[str, Collection[str]], str | None]
"""Returns the job ID, among the known ones, that a user's query selects, or None."""


@dataclass(frozen=True)
class JobFilter:
    """Criteria that a job must all meet. An empty criterion matches every job."""

    mine: bool = False
    statuses: Collection[str] = ()
    metadata: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        unknown_statuses = {status.upper() for status in self.statuses} - set(STATUSES)
        if unknown_statuses:
            raise ConfigError(
                f"no job has the status {min(unknown_statuses)}",
                f"use one of {', '.join(STATUSES)}",
            )

    def apply(self, jobs: Sequence[JobRecord]) -> list[JobRecord]:
        """Return the jobs that match."""
        submitter_id = get_submitter_id()
        statuses = {status.upper() for status in self.statuses}

        def is_match(job: JobRecord) -> bool:
            if self.mine and job.get_tag("submitter") != submitter_id:
                return False
            if statuses and statuses.isdisjoint({job.status, job.display_status}):
                return False
            return self.metadata.items() <= job.metadata.items()

        return [job for job in jobs if is_match(job)]


def find_latest_job(
    cluster: Dashboard, projects: Collection[str] | None, with_restored: bool = False
) -> JobRecord:
    """Return this submitter's latest job of one of `projects`, or of any project for None.

    `with_restored` includes the jobs that Ray no longer lists, here and in the functions below.
    """

    def select_jobs(jobs: Sequence[JobRecord]) -> list[JobRecord]:
        own_jobs = JobFilter(mine=True).apply(jobs)
        return [job for job in own_jobs if projects is None or job.get_tag("project") in projects]

    jobs = select_jobs(cluster.list_jobs())
    if not jobs and with_restored:
        jobs = select_jobs(list_all_jobs(cluster))
    if jobs:
        return jobs[-1]
    scope = f" of {', '.join(sorted(projects)[:3])}" if projects else ""
    raise ConfigError(
        f"you have submitted no job{scope} to {cluster.address} from this machine",
        "give a job's ID; `rayjob list` shows them",
    )


def get_short_id(job_id: str) -> str:
    """Return the random suffix of an ID that rayjob generated, or else the full ID."""
    match = _GENERATED_ID_SUFFIX.search(job_id)
    return match[1] if match else job_id


def match_partial_id(query: str, job_ids: Collection[str]) -> str | None:
    """Return the one ID that equals or contains `query`."""
    if query in job_ids:
        return query
    return _require_unique_match(query, [job_id for job_id in job_ids if query and query in job_id])


def match_exact_id(query: str, job_ids: Collection[str]) -> str | None:
    """Return the one ID that equals `query` or has it as its random suffix.

    Destructive commands use this, so that `run-1` never selects `run-10`.
    """
    if query in job_ids:
        return query
    matches = [job_id for job_id in job_ids if get_short_id(job_id) == query]
    if matches:
        return _require_unique_match(query, matches)
    partial_matches = [job_id for job_id in job_ids if query in job_id]
    if partial_matches:
        raise ConfigError(
            f"no job has the ID `{query}`; it is only a part of {_format_ids(partial_matches)}",
            "give the full ID, or the last six characters of one that rayjob generated",
        )
    return None


def resolve_jobs(
    cluster: Dashboard,
    queries: Sequence[str],
    match_id: IdMatcher = match_partial_id,
    with_restored: bool = False,
) -> list[JobRecord]:
    """Return the job that each of `queries` selects, without duplicates."""
    if len(queries) == 1:
        job = cluster.find_job(queries[0])  # A full ID does not need the list of all jobs.
        if job:
            return [job]
    if not with_restored:
        return _match_jobs(cluster, cluster.list_jobs(), queries, match_id)
    with suppress(JobNotFoundError):
        return _match_jobs(cluster, list_all_jobs(cluster), queries, match_id)
    return _match_jobs(cluster, list_all_jobs(cluster, refresh=True), queries, match_id)


def _match_jobs(
    cluster: Dashboard, jobs: Sequence[JobRecord], queries: Sequence[str], match_id: IdMatcher
) -> list[JobRecord]:
    """Match `queries` against `jobs`. An ID selects its last run, and `ID@TOKEN` any one."""
    jobs_by_id = {job.id: job for job in jobs}
    jobs_by_label = {run.run_label: run for job in jobs for run in (*job.attempts, job)}
    matches = []
    sweeps_by_id = {job.id: job for job in jobs if job.is_sweep}
    for query in queries:
        job = jobs_by_label.get(query) or jobs_by_id.get(query)
        job = job or _find_point(cluster, sweeps_by_id, query, match_id)
        job = job or jobs_by_id.get(match_id(query, jobs_by_id) or query)
        matches.append(job or cluster.get_job(query))
    return list({(job.id, job.run_id): job for job in matches}.values())


def _find_point(
    cluster: Dashboard, sweeps_by_id: Mapping[str, JobRecord], query: str, match_id: IdMatcher
) -> JobRecord | None:
    """Return the point that `query` selects, if it has the form `SWEEP.N`."""
    point = parse_point_id(query)
    sweep_id = match_id(point[0], sweeps_by_id) if point else None
    if not point or not sweep_id:
        return None
    point_id = get_point_id(sweep_id, point[1])
    restored_points = {job.id: job for job in sweeps_by_id[sweep_id].points}
    return restored_points.get(point_id) or cluster.get_job(point_id)


def stop_job_by_id(cluster: Dashboard, job_id: str, wait: bool = True) -> JobRecord:
    return stop_jobs(cluster, [cluster.get_job(job_id)], wait)[0]


def stop_jobs(cluster: Dashboard, jobs: Sequence[JobRecord], wait: bool = True) -> list[JobRecord]:
    """Stop the jobs and return their new records: with `wait`, only once they have finished."""
    deadline = time.monotonic() + _STOP_TIMEOUT_SECONDS if wait else None
    jobs = _stop_submissions(cluster, jobs, deadline)
    if wait:
        # A controller stops its attempts, unless it is killed first.
        controlled_jobs = [job for job in jobs if job.controller]
        deadline = time.monotonic() + _STOP_TIMEOUT_SECONDS
        stopped_jobs = {
            job.id: job for job in _stop_submissions(cluster, controlled_jobs, deadline)
        }
        jobs = [stopped_jobs.get(job.id, job) for job in jobs]
    return jobs


def _stop_submissions(
    cluster: Dashboard, jobs: Sequence[JobRecord], deadline: float | None
) -> list[JobRecord]:
    """Request each job's stop, wait for that until `deadline`, and return the jobs' new records."""
    submission_ids = [each for job in jobs for each in _request_stop(cluster, job)]
    submissions = filter(None, map(cluster.find_submission, submission_ids))
    pending_ids = [record.id for record in submissions if record.status == "PENDING"]
    if pending_ids:
        _cancel_pending_jobs(cluster, pending_ids)
    if deadline:
        for submission_id in submission_ids:
            _wait_until_finished(cluster.find_submission, submission_id, deadline)
        for job in jobs:
            if job.parameters:
                _wait_until_finished(cluster.find_job, job.id, deadline)
    return [cluster.get_job(job.id) for job in jobs]


def _request_stop(cluster: Dashboard, job: JobRecord) -> list[str]:
    """Ask Ray or the job's controller to stop it. Return the submissions that Ray is stopping."""
    controller = job.controller
    point = parse_point_id(job.id) if job.parameters else None
    if controller and controller.is_finished:
        jobs = cluster.list_points(job) if job.is_sweep else [job]
        submission_ids = [each.submission_id for each in jobs if not each.is_finished]
    elif controller and point:
        if not job.is_finished:
            name = channel.get_message_name(controller.nonce or "", STOP_READER, point[1])
            cluster.send_message(name, b".")
        submission_ids = []
    else:
        submission_ids = [job.id]
    for submission_id in submission_ids:
        cluster.stop_job(submission_id)
    return submission_ids


def delete_jobs(cluster: Dashboard, jobs: Sequence[JobRecord]) -> None:
    """Delete the files and records of finished jobs, with their attempts and their points."""
    from rayjob.job.system_jobs import run_system_job

    runs = [run for job in jobs for run in _list_runs(cluster, job)]
    if not runs:
        return
    with progress.report_step("deleting"):
        # The files are deleted first, because only the record has the run ID that locates them.
        run_ids = {_get_log_name(cluster, run, runs): run.run_id or "" for run in runs}
        run_system_job(cluster, SystemJobSpec("delete", run_ids)).raise_failures()
        for run in runs:
            if not run.is_restored:
                age_seconds = max(0, cluster.get_cluster_time() - (run.ended or 0))
                time.sleep(max(0, _MIN_DELETION_AGE_SECONDS - age_seconds))
                cluster.delete_job(run.log_id)


def _list_runs(cluster: Dashboard, job: JobRecord) -> list[JobRecord]:
    """Return the Ray jobs that a finished `job` consists of.

    They are in an order in which an interrupted deletion leaves the rest reachable.
    """
    if not job.is_finished:
        raise ConfigError(f"{job.id} is {job.status}", f"stop it first: rayjob stop {job.id}")
    runs = list(reversed(job.attempts))
    if job.is_sweep:
        runs = [run for point in cluster.list_points(job) for run in _list_runs(cluster, point)]
    if job.controller and job.controller.id == job.id:
        deadline = time.monotonic() + _STOP_TIMEOUT_SECONDS
        runs += filter(None, [_wait_until_finished(cluster.find_submission, job.id, deadline)])
    return runs if runs or job.controller else [job]


def _get_log_name(cluster: Dashboard, job: JobRecord, jobs: Sequence[JobRecord]) -> str:
    """Return the job's ID, which names its log, or `ID@TOKEN` if that may be another run's."""
    if not job.is_restored:
        return job.log_id
    is_reused = cluster.find_job(job.id) or sum(other.id == job.id for other in jobs) > 1
    return job.run_label if is_reused else job.id


def _cancel_pending_jobs(cluster: Dashboard, job_ids: Sequence[str]) -> None:
    """Cancel PENDING jobs through a system job, because Ray's API does not stop them."""
    from rayjob.job.system_jobs import run_system_job

    with progress.report_step("cancelling"):
        run_system_job(cluster, SystemJobSpec("cancel", dict.fromkeys(job_ids, "")))


def _wait_until_finished(
    find_job: Callable[[str], JobRecord | None], job_id: str, deadline: float
) -> JobRecord | None:
    job = find_job(job_id)
    while job and not job.is_finished:
        if time.monotonic() > deadline:
            raise ClusterError(
                f"{job_id} is still running {_STOP_TIMEOUT_SECONDS} s after the stop request",
                "check the driver's node in Ray's dashboard",
            )
        time.sleep(0.1)
        job = find_job(job_id)
    return job


def _require_unique_match(query: str, matches: Sequence[str]) -> str | None:
    if len(matches) > 1:
        raise ConfigError(
            f"{len(matches)} jobs match `{query}`: {_format_ids(matches)}", "give more of the ID"
        )
    return matches[0] if matches else None


def _format_ids(job_ids: Sequence[str]) -> str:
    text = ", ".join(job_ids[-_MAX_LISTED_IDS:])
    return f"{text}, …" if len(job_ids) > _MAX_LISTED_IDS else text
