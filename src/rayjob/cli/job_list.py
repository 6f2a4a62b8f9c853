"""The `list` command, and its table of jobs."""

import shutil
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from typing import TYPE_CHECKING

import click

from rayjob.cli import console
from rayjob.cli.abbreviation import abbreviate_texts
from rayjob.cli.flags import JOB_ID, filter_flags
from rayjob.cli.job_selection import common_flags, connect_to_cluster
from rayjob.cli.options import FilterOptions, RequestOptions, pass_options
from rayjob.errors import ConfigError, remove_credentials
from rayjob.progress import escape_unprintable, format_names

if TYPE_CHECKING:
    from rayjob.cluster.dashboard import Dashboard
    from rayjob.job.control import JobFilter
    from rayjob.job.metrics import Measurement, Metric
    from rayjob.protocol.job_record import JobRecord

_STATUS_COLORS = {"SUCCEEDED": "green", "FAILED": "red", "RUNNING": "cyan"}
_EMPTY_TABLE_COLUMNS = ("ID", "STATUS", "AGE", "COMMAND")
_OPTIONAL_COLUMNS = ("CLUSTER", "USER", "COMMIT", "METADATA")
"""The columns that are omitted from a narrow terminal if they have a single value."""
_FIXED_COLUMNS = ("ID", "STATUS", "AGE", "POINTS", "TIME", "ATTEMPTS", "METRIC", "USER", "COMMIT")
"""The columns that are never abbreviated to fit a terminal."""
_PREFERRED_TEXT_WIDTH = 24
_MIN_TEXT_WIDTH = 10
_SEPARATOR = "  "

_Table = dict[str, list[str]]
"""The cells of each column, by its heading."""


@click.command("list")
@filter_flags
@click.option(
    "--sweep", "sweep_ids", type=JOB_ID, multiple=True, metavar="ID", help="List its points."
)
@click.option(
    "--metric", metavar="FILE:KEY", help="Rank by this number in a JSON result, lowest first."
)
@click.option("--highest", is_flag=True, help="Rank the highest --metric first.")
@click.option("--best", is_flag=True, help="Print only the ID of the job that ranks first.")
@click.option(
    "-n", "--limit", type=click.IntRange(1), metavar="N", help="Only the newest or the best N."
)
@click.option("--history", is_flag=True, help="List this machine's history; needs no cluster.")
@click.option("--store", metavar="URL", help="List the jobs in this store; needs no cluster.")
@common_flags
@pass_options(options=RequestOptions, filters=FilterOptions)
def list_jobs(
    options: RequestOptions,
    filters: FilterOptions,
    sweep_ids: Sequence[str],
    metric: str | None,
    highest: bool,
    best: bool,
    limit: int | None,
    history: bool,
    as_json: bool,
) -> None:
    """List the cluster's jobs, newest last, or rank them by a result.

    \b
    Examples:
      rayjob list --mine --status RUNNING
      rayjob list --sweep 3fa2 --metric metrics.json:test.loss
      rayjob list --sweep 3fa2 --metric metrics.json:accuracy --highest --best
    """
    job_filter = filters.to_job_filter(mine_by_default=False)
    if metric is None and (highest or best):
        raise click.UsageError("--highest and --best need --metric FILE:KEY")
    if (history or options.store) and (sweep_ids or metric is not None):
        flag = "--history" if history else "--store"
        raise click.UsageError(f"--sweep and --metric read the cluster, so drop {flag}")
    if history:
        _list_history(options, job_filter, limit, as_json)
        return
    if options.store:
        _list_store(options, job_filter, limit, as_json)
        return

    parsed_metric = None
    if metric is not None:
        from rayjob.job.metrics import Metric, rank_jobs

        parsed_metric = Metric.parse(metric)
    with _open_dashboard(options, reads_sweeps=bool(sweep_ids)) as dashboard:
        jobs = _select_jobs(dashboard, job_filter, sweep_ids, expands_sweeps=bool(parsed_metric))
        now = dashboard.get_cluster_time()
        if best:
            _require_finished(jobs)
        ranking = rank_jobs(dashboard, jobs, parsed_metric, highest) if parsed_metric else []

    if parsed_metric and best:
        _print_best(ranking, parsed_metric, highest, as_json)
        return
    ranking = ranking[:limit]
    jobs = [item.job for item in ranking] if parsed_metric else jobs[-(limit or 0) :]
    if as_json:
        values = map(_describe_measurement, ranking) if ranking else (job.to_json() for job in jobs)
        console.print_json(list(values))
    else:
        format_jobs = format_points if sweep_ids else format_table
        click.echo(format_jobs(jobs, now, ranking))


@contextmanager
def _open_dashboard(options: RequestOptions, reads_sweeps: bool) -> Iterator["Dashboard"]:
    from rayjob.config.loader import load_config

    if reads_sweeps and load_config(options.to_request()).is_local:
        from rayjob.job.local_sweeps import SavedSweeps

        yield SavedSweeps()
        return
    with connect_to_cluster(options) as (dashboard, _):
        yield dashboard


def _select_jobs(
    dashboard: "Dashboard", job_filter: "JobFilter", sweep_ids: Sequence[str], expands_sweeps: bool
) -> list["JobRecord"]:
    """Return the points of `sweep_ids`, or else the jobs, that `job_filter` matches."""
    if not sweep_ids and not expands_sweeps:
        return job_filter.apply(dashboard.list_jobs())
    from rayjob.job.control import resolve_jobs
    from rayjob.job.sweeps import expand_sweeps, require_sweep

    if sweep_ids:
        jobs = [*map(require_sweep, resolve_jobs(dashboard, sweep_ids, with_restored=True))]
    else:
        jobs = replace(job_filter, statuses=()).apply(dashboard.list_jobs())
    return job_filter.apply(expand_sweeps(dashboard, jobs))


def _require_finished(jobs: Sequence["JobRecord"]) -> None:
    unfinished_ids = [job.id for job in jobs if not job.is_finished]
    if unfinished_ids:
        raise ConfigError(
            f"the best job is not known before {format_names(unfinished_ids, 1)} can be ranked",
            "first run `rayjob wait`, or add --status SUCCEEDED for the best so far",
        )


def _print_best(
    ranking: Sequence["Measurement"], metric: "Metric", highest: bool, as_json: bool
) -> None:
    from rayjob.job.metrics import select_best

    best = select_best(ranking, metric)
    values = " ".join(f"{name}={value}" for name, value in best.job.parameters.items())
    description = f"{best.job.id} ({values})" if values else best.job.id
    extreme = "highest" if highest else "lowest"
    console.print_row("best", f"{description} has the {extreme} {metric.key}, {best.value}")
    if as_json:
        console.print_json(_describe_measurement(best))
    else:
        click.echo(best.job.id)


def _describe_measurement(item: "Measurement") -> dict[str, object]:
    return {**item.job.to_json(), "value": item.value, "reason": item.reason}


def _list_store(
    options: RequestOptions, job_filter: "JobFilter", limit: int | None, as_json: bool
) -> None:
    from rayjob.config.loader import validate_flags
    from rayjob.job.stored_jobs import list_stored_jobs

    store_url = validate_flags(options.to_request()).store or ""
    jobs = job_filter.apply(list_stored_jobs(store_url))[-(limit or 0) :]
    if as_json:
        console.print_json([job.to_json() for job in jobs])
    else:
        click.echo(format_table(jobs, time.time()))


def _list_history(
    options: RequestOptions, job_filter: "JobFilter", limit: int | None, as_json: bool
) -> None:
    from rayjob.history.jobs import iter_recorded_jobs

    if options != RequestOptions(cluster=options.cluster):
        raise click.UsageError(
            "--history reads no project and contacts no cluster; "
            "select its jobs with --cluster NAME, --mine, --status or --metadata"
        )
    matches = (
        recorded
        for recorded in iter_recorded_jobs()
        if options.cluster in (None, recorded.cluster) and job_filter.apply([recorded.job])
    )
    recorded_jobs = list(islice(matches, limit))[::-1]
    if as_json:
        console.print_json([recorded.to_json() for recorded in recorded_jobs])
        return

    now = time.time()
    rows = []
    for recorded in recorded_jobs:
        row = _create_row(recorded.job, now, recorded.cluster)
        row["STATUS"] += "" if recorded.is_final else "?"
        rows.append(row)
    click.echo(_format_rows(rows))
    if not all(recorded.is_final for recorded in recorded_jobs):
        console.print_row("note", "? marks the last status seen; `rayjob list` updates it")


def format_table(
    jobs: Sequence["JobRecord"], now: float, ranking: Sequence["Measurement"] = ()
) -> str:
    """Format one line for each job. If `ranking` is given, it has an item for each."""
    return _format_rows(_add_metric([_create_row(job, now) for job in jobs], ranking))


def format_points(
    points: Sequence["JobRecord"], now: float, ranking: Sequence["Measurement"] = ()
) -> str:
    """Format one line for each point of a sweep, with a column for each parameter."""
    rows = []
    has_retries = any(len(point.counted_attempts) > 1 for point in points)
    for point in points:
        duration = console.format_duration(max(0, (point.ended or now) - point.started))
        row = {"ID": point.id, "STATUS": point.display_status}
        row["TIME"] = duration if point.counted_attempts else ""
        row["ATTEMPTS"] = str(len(point.counted_attempts)) if has_retries else ""
        for name, value in point.parameters.items():
            # The other headings are in upper case.
            row[f"{{{name}}}" if name.isupper() else name] = value
        rows.append(row)
    return _format_rows(_add_metric(rows, ranking))


def _add_metric(
    rows: list[dict[str, str]], ranking: Sequence["Measurement"]
) -> list[dict[str, str]]:
    for index, item in enumerate(ranking):
        value = f"{item.value:.6g}" if isinstance(item.value, float) else item.value
        metric_cell = "-" if value is None else str(value)
        row = rows[index]
        rows[index] = {"ID": "", "STATUS": "", "METRIC": metric_cell, **row, "NOTE": item.reason}
    return rows


def _create_row(job: "JobRecord", now: float, cluster: str | None = None) -> dict[str, str]:
    return {
        "ID": job.id,
        "STATUS": job.display_status,
        "AGE": console.format_duration(max(0, now - job.started)),
        "POINTS": str(_count_points(job)) if job.is_sweep else "",
        "CLUSTER": cluster or "",
        "USER": job.get_tag("user") or "",
        "COMMIT": format_commit(job, length=7, dirty_suffix="+"),
        "METADATA": format_user_metadata(job),
        "COMMAND": remove_credentials(job.command),
    }


def _count_points(sweep: "JobRecord") -> int:
    from rayjob.protocol.controlled_jobs import JobQueue

    return len(sweep.points or JobQueue(sweep, lambda _: None).indexes)


def _format_rows(rows: Sequence[dict[str, str]]) -> str:
    """Align the rows under their headings. Empty columns are omitted."""
    columns = dict.fromkeys(column for row in rows for column in row)
    if "NOTE" in columns:  # It follows the parameters of every sweep.
        columns["NOTE"] = columns.pop("NOTE")
    table = {
        escape_unprintable(column): [escape_unprintable(row.get(column, "")) for row in rows]
        for column in columns
        if any(row.get(column) for row in rows)
    } or {column: [] for column in _EMPTY_TABLE_COLUMNS}
    if sys.stdout.isatty():
        table = _fit_table(table, shutil.get_terminal_size().columns)

    widths = _measure_columns(table)
    lines = []
    for cells in [tuple(table), *zip(*table.values(), strict=True)]:
        padded = [cell.ljust(width) for cell, width in zip(cells, widths.values(), strict=True)]
        # Add color last, because escape codes would count towards the widths.
        padded[1] = padded[1].replace(cells[1], style_status(cells[1]))
        lines.append(_SEPARATOR.join(padded).rstrip())
    return "\n".join(lines)


def _fit_table(table: _Table, terminal_width: int) -> _Table:
    """Omit what the rows have in common until the table fits. It may exceed a narrow terminal."""
    from rayjob.job.control import get_short_id

    if _allocate_widths(table, terminal_width) == _measure_columns(table):
        return table
    table = {
        column: cells
        for column, cells in table.items()
        if column not in _OPTIONAL_COLUMNS or len(set(cells)) != 1
    }

    full_widths = _measure_columns(table)
    widths = _allocate_widths(table, terminal_width)
    if any(widths[column] < min(full_widths[column], _PREFERRED_TEXT_WIDTH) for column in table):
        table["ID"] = [get_short_id(job_id) for job_id in table["ID"]]
        widths = _allocate_widths(table, terminal_width)
    return {column: abbreviate_texts(cells, widths[column]) for column, cells in table.items()}


def _allocate_widths(table: _Table, terminal_width: int) -> dict[str, int]:
    """Return each column's width, after narrowing the widest text columns to fit."""
    widths = _measure_columns(table)
    text_columns = [column for column in table if column not in _FIXED_COLUMNS]
    total_width = sum(widths.values()) + len(_SEPARATOR) * (len(widths) - 1)
    for _ in range(total_width - terminal_width if text_columns else 0):
        widest_column = max(text_columns, key=widths.__getitem__)
        if widths[widest_column] > _MIN_TEXT_WIDTH:
            widths[widest_column] -= 1
    return widths


def _measure_columns(table: _Table) -> dict[str, int]:
    return {column: max(map(len, [column, *cells])) for column, cells in table.items()}


def style_status(status: str) -> str:
    color = _STATUS_COLORS.get(status)
    return console.style_text(status, color, for_stdout=True) if color else status


def format_commit(job: "JobRecord", length: int, dirty_suffix: str) -> str:
    commit = job.get_tag("commit")
    if not commit:
        return ""
    is_dirty = job.get_tag("dirty") == "true"
    return commit[:length] + (dirty_suffix if is_dirty else "")


def format_user_metadata(job: "JobRecord") -> str:
    from rayjob.protocol.job_record import TAG_PREFIX

    return " ".join(
        f"{key}={value}" for key, value in job.metadata.items() if not key.startswith(TAG_PREFIX)
    )
