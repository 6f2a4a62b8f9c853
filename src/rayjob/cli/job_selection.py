"""Connects to a cluster, and selects its jobs by the IDs and filters on the command line."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import click

from rayjob.cli import console
from rayjob.cli.flags import (
    JOB_ID,
    combine_decorators,
    connection_flags,
    filter_flags,
    json_flag,
    project_flags,
)
from rayjob.cli.options import FilterOptions, RequestOptions
from rayjob.errors import ClusterError, ConfigError
from rayjob.progress import log

if TYPE_CHECKING:
    from rayjob.cluster.dashboard import Dashboard
    from rayjob.config.loader import Config
    from rayjob.job.records import StoredRun
    from rayjob.protocol.job_record import JobRecord

DEFAULT_ID_HELP = "The default is your newest job of this project."
PARTIAL_ID_HELP = f"ID is any unique part of a job's ID. {DEFAULT_ID_HELP}"
EXACT_ID_HELP = "ID is a full ID, or the last six characters of one that rayjob generated."

common_flags = combine_decorators(project_flags, connection_flags, json_flag)
store_flag = click.option(
    "--store", metavar="URL", help="The store to read, if the cluster no longer has the job."
)
single_job_parameters = combine_decorators(
    click.argument("partial_id", metavar="[ID]", type=JOB_ID, required=False),
    store_flag,
    common_flags,
)
selection_flags = combine_decorators(
    filter_flags,
    click.option("--all-users", is_flag=True, help="Let filters match other users' jobs too."),
)
multiple_job_parameters = combine_decorators(
    click.argument("ids", metavar="[ID]...", type=JOB_ID, nargs=-1),
    selection_flags,
    common_flags,
)


class LocalJobNotFoundError(ConfigError):
    """No job of the `local` cluster has the requested ID."""


@contextmanager
def connect_to_cluster(options: RequestOptions) -> Iterator[tuple["Dashboard", "Config"]]:
    """Load the settings, and connect to the running cluster that they select."""
    from rayjob.cluster.connection import open_session
    from rayjob.config.loader import load_config
    from rayjob.history.statuses import RecordingDashboard

    config = load_config(options.to_request())
    with RecordingDashboard(open_session(config), config.cluster.name) as dashboard:
        yield dashboard, config


def find_job(
    dashboard: "Dashboard", config: "Config", partial_id: str | None, with_restored: bool = False
) -> "JobRecord":
    """Return the job that `partial_id` selects, or else the user's newest job of this project."""
    from rayjob.job import control

    if not partial_id:
        return control.find_latest_job(dashboard, list_project_names(config), with_restored)
    (job,) = control.resolve_jobs(dashboard, [partial_id], with_restored=with_restored)
    return job


@contextmanager
def open_job(
    options: RequestOptions, partial_id: str | None, with_restored: bool = False
) -> Iterator["tuple[Dashboard, JobRecord] | StoredRun"]:
    """Find a job on its cluster. If that is gone or has forgotten it, find it in the store."""
    with ExitStack() as stack:
        dashboard = None
        try:
            dashboard, config = stack.enter_context(connect_to_cluster(options))
            job = find_job(dashboard, config, partial_id, with_restored)
        except (ClusterError, ConfigError) as error:
            is_ambiguous = dashboard and isinstance(error, ConfigError)
            stored_run = None if is_ambiguous else find_in_store(options, partial_id)
            if not stored_run:
                raise
            report_store_fallback(error.message, stored_run)
            yield stored_run
        else:
            yield dashboard, job


def report_store_fallback(reason: str, run: "StoredRun") -> None:
    console.print_row("note", f"{reason}; reading {run.job_id} from {run.store_url}", "yellow")


def find_in_store(options: RequestOptions, partial_id: str | None) -> "StoredRun | None":
    """Return the run that `partial_id` selects in the store of `options`, if there are both."""
    from rayjob.config.loader import load_config

    store_url = load_config(options.to_request()).settings.store
    if not store_url or not partial_id:
        return None
    from rayjob.job.stored_jobs import find_stored_run

    try:
        run = find_stored_run(store_url, partial_id)
    except ClusterError as error:  # The caller reports its own error too.
        log.warning("%s", error.message)
        return None
    if not run:
        log.warning("%s has no job whose ID or last ID component is `%s`", store_url, partial_id)
    return run


def list_project_names(config: "Config") -> list[str] | None:
    """Return the projects whose jobs a command selects by default, or None for any project.

    In a workspace's root, that is every member.
    """
    from rayjob.config.project import Pyproject

    project = config.optional_project
    if not project:
        return None
    if project.directory != project.root.directory or config.request.package:
        return [project.member.name]
    return [Pyproject.read(directory).name for directory in project.root.member_directories]


def resolve_local_job_ids(
    ids: Sequence[str], config: "Config", *, exact_ids: bool = False
) -> list[str]:
    """Return the full IDs of jobs of the `local` cluster; without `ids`, the newest job's.

    That cluster is no longer running, but its jobs' directories remain.
    """
    from rayjob.job import control
    from rayjob.job.pull.local_jobs import list_local_jobs

    if ids:
        match_id = control.match_exact_id if exact_ids else control.match_partial_id
        known_ids = list_local_jobs(None)
        matches = [match_id(text, known_ids) for text in ids]
    else:
        known_ids = list_local_jobs(list_project_names(config))
        matches = [next(reversed(known_ids), None)]
    if None in matches:
        query = f": {ids[matches.index(None)]}" if ids else ""
        raise LocalJobNotFoundError(
            f"no such job has run on the `local` cluster{query}", "check the ID and --cluster"
        )
    return [job_id for job_id in dict.fromkeys(matches) if job_id]


@contextmanager
def select_jobs(
    options: RequestOptions,
    ids: Sequence[str],
    filters: FilterOptions,
    *,
    exact_ids: bool,
    with_restored: bool = False,
) -> Iterator[tuple["Dashboard", list["JobRecord"]]]:
    """Connect to the cluster, and find the jobs that `ids` or `filters` select.

    `with_restored` includes the jobs that Ray has forgotten, but that have files on the head.
    """
    from rayjob.job import control
    from rayjob.job.records import list_all_jobs

    if ids and filters.is_active:
        raise click.UsageError("pass IDs or filters, not both")
    with connect_to_cluster(options) as (dashboard, config):
        if filters.is_active:
            job_filter = filters.to_job_filter(mine_by_default=True)
            jobs = job_filter.apply(
                list_all_jobs(dashboard) if with_restored else dashboard.list_jobs()
            )
        elif ids:
            match_id = control.match_exact_id if exact_ids else control.match_partial_id
            jobs = control.resolve_jobs(dashboard, ids, match_id, with_restored)
        else:
            jobs = [find_job(dashboard, config, None, with_restored)]
        yield dashboard, jobs


def selects_multiple_jobs(ids: Sequence[str], filters: FilterOptions) -> bool:
    return len(ids) > 1 or filters.is_active


def print_json_per_job(
    values: list[dict[str, Any]], ids: Sequence[str], filters: FilterOptions
) -> None:
    """Print an array if the arguments can select several jobs, or else the only object."""
    console.print_json(values if selects_multiple_jobs(ids, filters) else values[0])
