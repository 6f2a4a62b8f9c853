"""The data and the rows that `status` prints."""

from dataclasses import asdict, replace
from itertools import groupby
from typing import TYPE_CHECKING, Any

import click

from rayjob.cli import console
from rayjob.cli.job_list import format_commit, format_user_metadata, style_status
from rayjob.errors import remove_credentials
from rayjob.progress import format_names, format_size

if TYPE_CHECKING:
    from rayjob.cluster.dashboard import Dashboard
    from rayjob.job.records import StoredRun
    from rayjob.protocol.job_record import JobRecord

_MAX_LISTED_RANGES = 12


def fetch_status(dashboard: "Dashboard", job: "JobRecord") -> dict[str, Any]:
    """Return the value of `status --json`, which includes why a job is pending or has failed."""
    from rayjob.client import create_job
    from rayjob.job.records import read_recorded_usage
    from rayjob.job.result import fetch_usage_sample, get_pending_reason

    handle = create_job(dashboard, job.id)
    status = {**job.to_json(), "url": None if job.is_restored else handle.url}
    usage = None
    if job.status == "PENDING":
        status["waiting_for"] = get_pending_reason(dashboard, job).description
    elif job.status == "RUNNING":
        usage = fetch_usage_sample(dashboard, job)
    elif not job.is_restored:
        # Ray's status can be wrong, even if it is SUCCEEDED.
        result = handle.wait()
        usage = result.usage
        status |= {"status": result.status, "exit_code": result.exit_code}
        if result.failed_in:
            status |= {"message": result.message, "out_of_memory": result.out_of_memory}
        if job.note or (result.failed_in and job.controller and not job.attempts):
            status |= {"message": result.message, "fix": result.fix}
    if job.get_tag("inputs"):
        from rayjob.job.inputs import describe_job_inputs

        status["inputs"] = describe_job_inputs(dashboard, job)
    if job.attempts:
        status["attempts"] = [_describe_attempt(attempt) for attempt in job.counted_attempts]
    if job.is_sweep:
        point_ids: dict[str, list[str]] = {}
        for point in dashboard.list_points(job):
            never_ran = point.status == "FAILED" and not point.counted_attempts
            point_ids.setdefault("NEVER_RAN" if never_ran else point.display_status, []).append(
                point.id
            )
        status["points"] = point_ids
    if job.is_finished:
        usage = usage or read_recorded_usage(dashboard, job)
    return status | {"usage": asdict(usage) if usage else None}


def describe_stored_run(run: "StoredRun") -> dict[str, Any]:
    """Return the value of `status --json` for a job that only a store has."""
    from rayjob.job.records import NO_END_MESSAGE

    status = {**run.job.to_json(), "url": None}
    if run.job.status == "UNKNOWN":
        status |= {"ended": None, "message": NO_END_MESSAGE}
    usage = run.record.last_attempt.usage if run.record else None
    return status | {"usage": asdict(replace(usage, memory_bytes=0)) if usage else None}


def print_status(job: "JobRecord", status: dict[str, Any], elapsed_seconds: float) -> None:
    from rayjob.history.index import is_recorded

    usage = status["usage"]
    rows = {
        "job": job.id,
        "status": job.display_status if job.cancelled else status["status"],
        "exit code": status["exit_code"],
        "waits for": status.get("waiting_for"),
        "cause": status.get("message"),
        "fix": status.get("fix"),
        "attempts": _format_attempts(status.get("attempts", [])),
        "points": _format_points(status.get("points", {})),
        "inputs": status.get("inputs"),
        "command": remove_credentials(job.command),
        "commit": format_commit(job, length=40, dirty_suffix=" with changes"),
        "user": job.get_tag("user"),
        "env": _format_env(job),
        "secrets": job.get_tag("secrets"),
        "reserves": job.get_tag("needs"),
        "settings": job.get_tag("run-settings"),
        "metadata": format_user_metadata(job),
        "rerun": "in this machine's history" if is_recorded(job.id, job.nonce) else None,
        "time": None
        if job.status == "UNKNOWN"
        else console.format_duration(max(0, elapsed_seconds)),
        "CPU time": console.format_duration(usage["cpu_seconds"]) if usage else None,
        "memory": _format_memory(usage) if usage else None,
        "dashboard": status["url"],
    }
    for label, value in rows.items():
        if value in (None, ""):
            continue
        text = console.indent_continuation(console.escape_lines(str(value)))
        if label == "status":
            text = style_status(text)
        click.echo(f"{label:>{console.LABEL_WIDTH}}  {text}")


def _describe_attempt(attempt: "JobRecord") -> dict[str, Any]:
    values = attempt.to_json()
    description = {key: values[key] for key in ("status", "exit_code", "started", "ended")}
    # Without an exit code, Ray's message has the cause, such as a lost node.
    is_lost = attempt.status == "FAILED" and attempt.driver_exit_code is None
    message = attempt.message.strip().partition("\n")[0] if is_lost else ""
    return description | {"submission_id": attempt.submission_id, "message": message}


def _format_attempts(attempts: list[dict[str, Any]]) -> str:
    lines = []
    for number, attempt in enumerate(attempts if len(attempts) > 1 else [], start=1):
        line = f"{number}: {attempt['status']}"
        if attempt["ended"]:
            line += f" after {console.format_duration(attempt['ended'] - attempt['started'])}"
        if attempt["status"] == "FAILED":
            line += f", {attempt['message'] or 'exit code ' + str(attempt['exit_code'])}"
        lines.append(line)
    return "\n".join(lines)


def _format_points(point_ids: dict[str, list[str]]) -> str:
    """Format a line for each status, with its points as ranges of indexes, such as `0-3, 7`."""
    lines = []
    for status, ids in point_ids.items():
        indexes = sorted(int(point_id.rpartition(".")[2]) for point_id in ids)
        ranges = []
        for _, group in groupby(enumerate(indexes), key=lambda pair: pair[1] - pair[0]):
            first, *others = (index for _, index in group)
            ranges.append(f"{first}-{others[-1]}" if others else str(first))
        label = status.lower().replace("_", " ")
        lines.append(f"{len(ids)} {label}: {format_names(ranges, _MAX_LISTED_RANGES)}")
    return "\n".join(lines)


def _format_memory(usage: dict[str, Any]) -> str:
    sizes = {"now": usage["memory_bytes"], "at peak": usage["peak_memory_bytes"]}
    return ", ".join(f"{format_size(size)} {label}" for label, size in sizes.items() if size)


def _format_env(job: "JobRecord") -> str:
    from rayjob.protocol.job_record import TAG_PREFIX

    prefix = f"{TAG_PREFIX}env."
    return "\n".join(
        f"{key.removeprefix(prefix)}={value}"
        for key, value in job.metadata.items()
        if key.startswith(prefix)
    )
