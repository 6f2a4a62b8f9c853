"""Plans the jobs that a controller starts: those that wait, have `retries`, or are sweeps."""

from collections.abc import Sequence
from dataclasses import replace

from rayjob.cluster.dashboard import Dashboard
from rayjob.config.loader import Config
from rayjob.errors import ConfigError
from rayjob.job.control import resolve_jobs
from rayjob.job.plan import Plan, replace_spec
from rayjob.protocol.job_record import JobRecord
from rayjob.protocol.queue import Dependency, QueueSpec


def resolve_after(cluster: Dashboard, queries: Sequence[str]) -> list[JobRecord]:
    """Return the jobs that `--after` names. Raise ConfigError if one cannot succeed any more."""
    if not queries:
        return []
    jobs = resolve_jobs(cluster, queries, with_restored=True)
    for job in jobs:
        if job.is_finished and job.status != "SUCCEEDED":
            raise ConfigError(
                f"--after names {job.id}, which ended as {job.display_status}",
                f"run it again with `rayjob rerun {job.id}`, and name the new job",
            )
    return jobs


def add_queue(plan: Plan, config: Config, cluster: Dashboard, after: Sequence[JobRecord]) -> Plan:
    """Return `plan` for a controller to run, if it needs one.

    It waits for the unfinished jobs among `after` and the sources of its inputs.
    """
    jobs = {job.id: job for job in after if not job.is_finished}
    for item in plan.spec.inputs:
        if not item.source.run_id and item.source.job_id not in jobs:
            jobs[item.source.job_id] = cluster.get_job(item.source.job_id)
    queue = replace(
        plan.spec.queue or QueueSpec(),
        dependencies=tuple(Dependency(job.id, job.nonce) for job in jobs.values()),
        retries=config.settings.retries,
        sweep=config.request.sweep,
    )
    if queue == QueueSpec():
        return plan
    if plan.spec.stdin:
        raise ConfigError(
            "an interactive job cannot wait for another job, have `retries`, or be a sweep",
            f"first run: rayjob wait {' '.join(jobs)}" if jobs else "pass --retries 0, or drop -i",
        )
    return replace_spec(plan, replace(plan.spec, queue=queue))
