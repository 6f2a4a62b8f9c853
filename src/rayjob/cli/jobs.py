"""The commands on a cluster's jobs: `status`, `logs`, `wait`, `stop` and `delete`."""

import sys
from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING

import click

from rayjob.cli import console
from rayjob.cli.follow import JobReporter
from rayjob.cli.job_list import format_table
from rayjob.cli.job_selection import (
    DEFAULT_ID_HELP,
    EXACT_ID_HELP,
    PARTIAL_ID_HELP,
    find_in_store,
    multiple_job_parameters,
    open_job,
    print_json_per_job,
    resolve_local_job_ids,
    select_jobs,
    selects_multiple_jobs,
    single_job_parameters,
)
from rayjob.cli.job_status import describe_stored_run, fetch_status, print_status
from rayjob.cli.options import FilterOptions, RequestOptions, pass_options
from rayjob.errors import ClusterError, ConfigError

if TYPE_CHECKING:
    from rayjob.cluster.dashboard import Dashboard
    from rayjob.config.loader import Config
    from rayjob.job.records import StoredRun
    from rayjob.protocol.job_record import JobRecord

_yes_flag = click.option(
    "-y", "--yes", "is_confirmed", is_flag=True, help="Do not prompt for jobs that filters match."
)


@click.command("status", epilog=PARTIAL_ID_HELP)
@single_job_parameters
@pass_options(options=RequestOptions)
def show_status(options: RequestOptions, partial_id: str | None, as_json: bool) -> None:
    """Show a job's status, and what it was submitted with."""
    with open_job(options, partial_id, with_restored=True) as source:
        if isinstance(source, tuple):
            dashboard, job = source
            status = fetch_status(dashboard, job)
            elapsed_seconds = (job.ended or dashboard.get_cluster_time()) - job.started
        else:
            job = source.job
            status = describe_stored_run(source)
            elapsed_seconds = (job.ended or 0) - job.started
    if as_json:
        console.print_json(status)
    else:
        print_status(job, status, elapsed_seconds)


@click.command("logs", epilog=PARTIAL_ID_HELP)
@single_job_parameters
@click.option("-f", "--follow", is_flag=True, help="Follow the job, and exit with its status.")
@click.option("--tail", type=click.IntRange(0), metavar="N", help="Only the last N lines so far.")
@click.option("--workers", is_flag=True, help="Print the workers' logs instead.")
@pass_options(options=RequestOptions)
def show_logs(
    options: RequestOptions,
    partial_id: str | None,
    follow: bool,
    tail: int | None,
    workers: bool,
    as_json: bool,
) -> int:
    """Print a job's output."""
    from rayjob.client import create_job

    if follow and workers:
        raise click.UsageError("--workers cannot be combined with --follow")
    reporter = JobReporter(options, as_json)
    with open_job(options, partial_id) as source:
        if not isinstance(source, tuple):
            return _print_stored_log(source, reporter, follow, tail, workers, as_json)
        dashboard, job = source
        job_id = job.id
        if job.is_manifest_run and job.node and not dashboard.is_node_alive(job.node):
            stored_run = None if workers else find_in_store(options, job.run_label)
            if stored_run:
                return _print_stored_log(stored_run, reporter, follow, tail, workers, as_json)
        if follow:
            result = reporter.follow_job(dashboard, job_id, tail=tail)
            reporter.print_result(result)
            if as_json:
                console.print_json(asdict(result))
            return result.exit_code

        console.enable_all_node_logs()
        create_job(dashboard, job_id).write_logs(reporter.output_stream, tail=tail, workers=workers)
        if as_json:
            console.print_json(dashboard.get_job(job_id).to_json())
        return 0


def _print_stored_log(
    run: "StoredRun",
    reporter: JobReporter,
    follow: bool,
    tail: int | None,
    workers: bool,
    as_json: bool,
) -> int:
    """Print a log from the store. With `follow`, return the job's exit code."""
    from rayjob.job.output import write_stored_log

    job = run.job
    if workers:
        raise ClusterError(f"only its cluster has the workers' logs of {job.id}", "drop --workers")
    console.enable_all_node_logs()
    write_stored_log(run, reporter.output_stream, tail)
    if follow and job.exit_code is None:
        raise ClusterError(f"cannot follow {job.id} without its cluster", "drop --follow")
    if as_json:
        console.print_json(job.to_json())
    return (job.exit_code or 0) if follow else 0


@click.command("wait", epilog=PARTIAL_ID_HELP)
@multiple_job_parameters
@pass_options(options=RequestOptions, filters=FilterOptions)
def wait_for_jobs(
    options: RequestOptions, filters: FilterOptions, ids: Sequence[str], as_json: bool
) -> int:
    """Wait for jobs to finish; exit with the first nonzero status."""
    reporter = JobReporter(options, as_json)
    is_multiple = selects_multiple_jobs(ids, filters)
    results = []
    with select_jobs(options, ids, filters, exact_ids=False) as (dashboard, jobs):
        if not jobs:
            raise ConfigError(
                "no job matches these filters, so there is none to wait for",
                "check them with `rayjob list`; add --all-users for jobs from other machines",
            )
        for job in jobs:
            result = reporter.follow_job(dashboard, job.id, show_output=False)
            reporter.print_result(result, show_id=is_multiple)
            results.append(result)
    if as_json:
        print_json_per_job([asdict(result) for result in results], ids, filters)
    return next((result.exit_code for result in results if result.exit_code), 0)


@click.command("stop", epilog=f"{EXACT_ID_HELP} {DEFAULT_ID_HELP}")
@multiple_job_parameters
@click.option("--no-wait", is_flag=True, help="Return without waiting for the jobs to finish.")
@_yes_flag
@pass_options(options=RequestOptions, filters=FilterOptions)
def stop_jobs(
    options: RequestOptions,
    filters: FilterOptions,
    ids: Sequence[str],
    no_wait: bool,
    is_confirmed: bool,
    as_json: bool,
) -> None:
    """Stop jobs. A PENDING job is cancelled."""
    from rayjob.job import control

    with select_jobs(options, ids, filters, exact_ids=True) as (dashboard, jobs):
        if filters.is_active:
            unfinished = [job for job in jobs if not job.is_finished]
            jobs = _confirm_jobs("stop", unfinished, dashboard, is_confirmed)
        jobs = control.stop_jobs(dashboard, jobs, wait=not no_wait)
    for job in jobs:
        console.print_row(job.display_status.lower() if job.is_finished else "stopping", job.id)
    if as_json:
        print_json_per_job([job.to_json() for job in jobs], ids, filters)


@click.command("delete", short_help="Remove finished jobs from the cluster.", epilog=EXACT_ID_HELP)
@multiple_job_parameters
@_yes_flag
@pass_options(options=RequestOptions, filters=FilterOptions)
def delete_jobs(
    options: RequestOptions,
    filters: FilterOptions,
    ids: Sequence[str],
    is_confirmed: bool,
    as_json: bool,
) -> None:
    """Permanently remove finished jobs' records, logs, files and secrets from the cluster."""
    from rayjob.config.loader import load_config
    from rayjob.job import control

    if not ids and not filters.is_active:
        raise click.UsageError("no jobs selected: pass IDs, or filters such as --status FAILED")
    if not filters.is_active and (config := load_config(options.to_request())).is_local:
        deleted_ids = _delete_local_jobs(ids, config)
    else:
        selection = select_jobs(options, ids, filters, exact_ids=True, with_restored=True)
        with selection as (dashboard, jobs):
            if filters.is_active:
                finished = [job for job in jobs if job.is_finished]
                jobs = _confirm_jobs("delete", finished, dashboard, is_confirmed)
            control.delete_jobs(dashboard, jobs)
        deleted_ids = [job.id for job in jobs]

    for job_id in deleted_ids:
        console.print_row("deleted", job_id)
    if as_json:
        deletions = [{"id": job_id, "deleted": True} for job_id in deleted_ids]
        print_json_per_job(deletions, ids, filters)


def _delete_local_jobs(ids: Sequence[str], config: "Config") -> list[str]:
    """Delete jobs and sweeps of the `local` cluster, and return their full IDs."""
    from rayjob.job.local_sweeps import delete_saved_sweep, find_saved_sweep
    from rayjob.job.pull.local_jobs import delete_local_job

    sweep_ids = list(dict.fromkeys(filter(None, map(find_saved_sweep, ids))))
    other_ids = [query for query in ids if not find_saved_sweep(query)]
    job_ids = resolve_local_job_ids(other_ids, config, exact_ids=True) if other_ids else []
    for job_id in job_ids:
        delete_local_job(job_id)
    for sweep_id in sweep_ids:
        delete_saved_sweep(sweep_id)
    return [*job_ids, *sweep_ids]


def _confirm_jobs(
    action: str, jobs: list["JobRecord"], dashboard: "Dashboard", is_confirmed: bool
) -> list["JobRecord"]:
    """List the jobs that filters matched. Return them if the user confirms, or else none."""
    if not jobs:
        console.print_row("note", f"the filters match no job to {action}", "yellow")
        return []
    console.print_line(format_table(jobs, dashboard.get_cluster_time()))
    if is_confirmed:
        return jobs
    if not sys.stdin.isatty():
        raise ConfigError(f"this would {action} the jobs above", "add --yes")
    prompt = f"{action.capitalize()} these {len(jobs)}?"
    return jobs if click.confirm(prompt, err=True) else []
