"""The `pull` command, which lists or downloads a job's results."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import click

from rayjob.cli import console
from rayjob.cli.flags import PATH
from rayjob.cli.job_selection import (
    PARTIAL_ID_HELP,
    LocalJobNotFoundError,
    common_flags,
    find_in_store,
    open_job,
    report_store_fallback,
    resolve_local_job_ids,
    select_jobs,
    selection_flags,
    store_flag,
)
from rayjob.cli.options import FilterOptions, RequestOptions, pass_options
from rayjob.errors import ConfigError, RayjobError, UnreachableError
from rayjob.progress import escape_unprintable, format_names, format_size

if TYPE_CHECKING:
    from rayjob.cluster.dashboard import Dashboard
    from rayjob.config.loader import Config
    from rayjob.job.pull.download import Pulled
    from rayjob.job.pull.files import JobResults
    from rayjob.protocol.job_record import JobRecord
    from rayjob.protocol.results import ResultFile
    from rayjob.protocol.spec import OutputPattern

_RECREATED_ENTRYPOINT = "Entrypoint not found."
_JOB_ID_PATTERN = r"[\w.-]+(@[0-9a-f]+)?"
_MAX_LISTED_FILES = 3

_ResultsOpeners = list[tuple[str, Callable[[], "JobResults"]]]
"""The IDs of several jobs, each with a function that returns its results."""


@click.command(
    "pull", short_help="Download the files that a job created or modified.", epilog=PARTIAL_ID_HELP
)
@click.argument("arguments", nargs=-1, metavar="[ID] [PATTERN]...")
@click.option(
    "-o",
    "--out-dir",
    "output_directory",
    type=PATH,
    metavar="DIR",
    help="Default: rayjob-runs/ID/.",
)
@click.option("--list", "list_only", is_flag=True, help="List the files; download nothing.")
@store_flag
@selection_flags
@common_flags
@pass_options(options=RequestOptions, filters=FilterOptions)
def pull_results(
    options: RequestOptions,
    filters: FilterOptions,
    arguments: Sequence[str],
    output_directory: Path | None,
    list_only: bool,
    as_json: bool,
) -> int:
    """Download the files that a job created or modified, on any node.

    PATTERNs use the syntax of .gitignore. With a sweep's ID, or with filters instead of an ID,
    each job gets its own subdirectory of DIR.

    \b
    Examples:
      rayjob pull
      rayjob pull 3fa2 'checkpoints/' '*.json' -o results
      rayjob pull '*.png'
      rayjob pull --metadata team=ml metrics.json
    """
    from rayjob.job.patterns import compile_patterns

    partial_id, pattern_texts = _split_arguments(arguments, allows_id=not filters.is_active)
    request = _PullRequest(compile_patterns(pattern_texts, "PATTERN"), list_only, as_json)
    if filters.is_active:
        return _pull_matching_jobs(request, options, filters, output_directory)
    with _suggest_file_pattern(partial_id), _open_results(partial_id, options) as results:
        if isinstance(results, list):
            return _pull_each_job(request, results, output_directory)
        json_value, exit_code = request.execute(results, output_directory)
    if as_json:
        console.print_json(json_value)
    return exit_code


@dataclass(frozen=True)
class _PullRequest:
    """What to do with each job's results."""

    patterns: Sequence["OutputPattern"]
    list_only: bool
    as_json: bool

    def execute(self, results: "JobResults", output_directory: Path | None) -> tuple[object, int]:
        """List or download the files. Return the value for `--json`, and the exit code."""
        from rayjob.protocol import codec

        if not self.list_only:
            pulled = results.pull(self.patterns, output_directory)
            json_value = {"id": results.job_id, **vars(pulled), "folder": str(pulled.folder)}
            return json_value, report_pull(pulled, "pulled", results.job_id)
        files = results.list_files(self.patterns)
        if not self.as_json:
            _print_files(files)
        # The codec omits a field that has its default value.
        return [{"size": 0, **codec.to_plain(file)} for file in files], 0


def _pull_matching_jobs(
    request: _PullRequest, options: RequestOptions, filters: FilterOptions, parent: Path | None
) -> int:
    selection = select_jobs(options, (), filters, exact_ids=False, with_restored=True)
    with selection as (dashboard, jobs):
        if not jobs:
            raise ConfigError(
                "no job matches these filters, so there is none to pull",
                "check them with `rayjob list`; add --all-users for jobs from other machines",
            )
        return _pull_each_job(request, _list_openers(dashboard, jobs), parent)


def _list_openers(dashboard: "Dashboard", jobs: Sequence["JobRecord"]) -> _ResultsOpeners:
    from rayjob.client import get_results
    from rayjob.job.sweeps import list_started_jobs

    return [
        (job.id, partial(get_results, dashboard, job)) for job in list_started_jobs(dashboard, jobs)
    ]


def _pull_each_job(request: _PullRequest, openers: _ResultsOpeners, parent: Path | None) -> int:
    """Execute `request` for each job, even if an earlier one fails."""
    json_values = []
    exit_codes = []
    for job_id, open_results in openers:
        if request.list_only and not request.as_json:
            click.echo(f"{escape_unprintable(job_id)}:")
        try:
            results = open_results()
            directory = results.get_subdirectory(parent) if parent else None
            json_value, exit_code = request.execute(results, directory)
        except UnreachableError:
            raise
        except RayjobError as error:
            console.print_error(f"{job_id}: {error.message}", error.fix)
            json_value = {"id": job_id, "error": error.message, "fix": error.fix}
            exit_code = RayjobError.exit_code
        is_file_list = isinstance(json_value, list)
        json_values.append({"id": job_id, "files": json_value} if is_file_list else json_value)
        exit_codes.append(exit_code)
    if request.as_json:
        console.print_json(json_values)
    return max(exit_codes)


def report_pull(pulled: "Pulled", label: str, job_name: str = "the job") -> int:
    """Print what was downloaded and what was skipped. Return the exit code."""
    from rayjob.job.pull.download import create_missing_error

    is_complete = not (pulled.yours or pulled.changing or pulled.missing)
    if pulled.fetched or pulled.present:
        noun = "file" if len(pulled.fetched) == 1 else "files"
        summary = f"{len(pulled.fetched)} {noun} ({format_size(pulled.size)})"
        if pulled.present:
            summary += f", {len(pulled.present)} already present"
        console.print_row(label, f"{summary} in {pulled.folder}", "green")
    elif is_complete:
        console.print_row(label, f"nothing: {job_name} has no matching file on any node", "yellow")

    if pulled.yours:
        names = format_names(pulled.yours, _MAX_LISTED_FILES)
        console.print_error(
            f"skipped {names}: a different local file has that name",
            "move that file and pull again, or choose another directory with -o",
        )
    if pulled.changing:
        names = format_names(pulled.changing, _MAX_LISTED_FILES)
        console.print_error(f"the job modified {names} during the download", "pull again")
    if pulled.missing:
        error = create_missing_error(pulled)
        console.print_error(error.message, error.fix)
    return 0 if is_complete else RayjobError.exit_code


def _split_arguments(arguments: Sequence[str], allows_id: bool) -> tuple[str | None, Sequence[str]]:
    """Return the job ID, if the first argument can be one, and the patterns."""
    if "" in arguments:
        raise click.UsageError("an ID or PATTERN cannot be empty; is a shell variable unset?")
    if allows_id and arguments and re.fullmatch(_JOB_ID_PATTERN, arguments[0]):
        return arguments[0], arguments[1:]
    return None, arguments


@contextmanager
def _suggest_file_pattern(partial_id: str | None) -> Iterator[None]:
    """Extend the fix of an error about a job ID that looks like a file name."""
    try:
        yield
    except RayjobError as error:
        if partial_id and "." in partial_id and partial_id in error.message:
            error.fix += f"; if {partial_id} is a file, write '**/{partial_id}'"
        raise


@contextmanager
def _open_results(
    partial_id: str | None, options: RequestOptions
) -> Iterator["JobResults | _ResultsOpeners"]:
    """Open the results of a job or sweep: on this disk, on the nodes or in the store."""
    from rayjob.config.loader import load_config
    from rayjob.job.pull.files import get_cluster_results, get_stored_results
    from rayjob.protocol.job_record import ENTRYPOINT

    config = load_config(options.to_request())
    if config.is_local:
        try:
            results = _open_local_results(partial_id, config)
        except LocalJobNotFoundError as error:
            stored_run = find_in_store(options, partial_id)
            if not stored_run:
                raise
            report_store_fallback(error.message, stored_run)
            results = get_stored_results(stored_run)
        yield results
        return

    with open_job(options, partial_id, with_restored=True) as source:
        if not isinstance(source, tuple):
            yield get_stored_results(source)
            return
        dashboard, job = source
        # Ray recreates a record that is deleted too early, without what identifies the run.
        is_foreign = not job.entrypoint.startswith((ENTRYPOINT, _RECREATED_ENTRYPOINT))
        stored_run = None if job.nonce or is_foreign else find_in_store(options, job.id)
        if stored_run and stored_run.job_id == job.id:
            report_store_fallback("Ray's record has no metadata", stored_run)
            yield get_stored_results(stored_run)
        elif job.is_sweep:
            yield _list_openers(dashboard, [job])
        else:
            yield get_cluster_results(dashboard, job, config.settings.store)


def _open_local_results(partial_id: str | None, config: "Config") -> "JobResults | _ResultsOpeners":
    from rayjob.job.control import get_short_id, match_partial_id
    from rayjob.job.local_sweeps import SavedSweeps
    from rayjob.job.pull.local_jobs import get_local_results, list_local_jobs

    dashboard = SavedSweeps()
    sweeps = {sweep.id: sweep for sweep in dashboard.list_jobs()}
    job_ids = list_local_jobs()
    if not partial_id:
        (job_id,) = resolve_local_job_ids([], config)
        point = dashboard.find_job(job_id)
        job_id = point.controller.id if point and point.controller else job_id
    else:
        other_ids = [job_id for job_id in job_ids if job_id.rpartition(".")[0] not in sweeps]
        short_ids = {get_short_id(job_id): job_id for job_id in job_ids}
        job_id = partial_id if partial_id in job_ids else short_ids.get(partial_id, "")
        job_id = job_id or match_partial_id(partial_id, [*sweeps, *other_ids]) or partial_id
    if job_id in sweeps:
        return _list_openers(dashboard, [sweeps[job_id]])
    return get_local_results(*resolve_local_job_ids([job_id], config))


def _print_files(files: Sequence["ResultFile"]) -> None:
    for file in files:
        name = file.path if file.link is None else f"{file.path} -> {file.link}"
        if file.error:
            name += f" ({file.error})"
        click.echo(f"{format_size(file.size):>7}  {escape_unprintable(name)}")
