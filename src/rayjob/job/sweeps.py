"""Selects, follows and pulls the points of a sweep."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from rayjob.cluster.dashboard import Dashboard
from rayjob.errors import ConfigError
from rayjob.job.follower import JobFollower, WaitTimeoutError, enforce_controller_timeout
from rayjob.job.result import Result, build_controlled_result
from rayjob.progress import log
from rayjob.protocol.events import Event
from rayjob.protocol.job_record import JobRecord
from rayjob.protocol.spec import OutputPattern

if TYPE_CHECKING:
    from rayjob.job.pull.download import Pulled
    from rayjob.job.pull.files import JobResults

PointsHandler = Callable[[JobRecord, Sequence[JobRecord]], object]
"""Gets a sweep's record and its points."""

_MIN_POLL_SECONDS = 0.2
_MAX_POLL_SECONDS = 5
_MIN_REFRESH_SECONDS = 1
_MAX_REFRESH_SECONDS = 30
_LATENCY_FACTOR = 10
"""A follower waits this many times as long as a request took, before it repeats the request."""
_MAX_DIAGNOSED_POINTS = 5


@dataclass(frozen=True)
class PointResult:
    """How one point of a sweep ended."""

    id: str
    parameters: dict[str, str]
    status: str
    exit_code: int | None
    attempt_count: int
    """0 if the point never ran."""
    seconds: float


@dataclass(frozen=True)
class SweepResult(Result):
    """How a sweep ended. Its `exit_code` is 0 only if every point succeeded."""

    points: list[PointResult] = field(default_factory=list)
    failures: list[Result] = field(default_factory=list)
    """The results, with the causes, of the first points that ran and failed."""


def require_sweep(job: JobRecord) -> JobRecord:
    if not job.is_sweep:
        raise ConfigError(f"{job.id} is not a sweep", "`rayjob list` shows each sweep's POINTS")
    return job


def expand_sweeps(cluster: Dashboard, jobs: Sequence[JobRecord]) -> list[JobRecord]:
    """Return `jobs`, with each sweep replaced by its points."""
    return [item for job in jobs for item in (cluster.list_points(job) if job.is_sweep else [job])]


def list_started_jobs(cluster: Dashboard, jobs: Sequence[JobRecord]) -> list[JobRecord]:
    """Like `expand_sweeps`, but without the points that can have no results. Never empty."""
    expanded = expand_sweeps(cluster, jobs)
    started = [job for job in expanded if not job.parameters or _has_started(job)]
    if not started:
        raise ConfigError(
            f"no point of {jobs[0].id} has started, so it has no results",
            f"see why with: rayjob status {jobs[0].id}",
        )
    if len(started) < len(expanded):
        log.warning("skipped %d points that have not started", len(expanded) - len(started))
    return started


def pull_points(
    points: "Sequence[JobResults]", patterns: Sequence[OutputPattern], parent: Path | None
) -> "Pulled":
    """Pull each point into a directory in `parent`, and return the outcome relative to `parent`."""
    from rayjob.job.pull.download import Pulled
    from rayjob.job.pull.files import RUNS_DIRECTORY

    total = Pulled(parent or Path(RUNS_DIRECTORY))
    for results in points:
        pulled = results.pull(patterns, results.get_subdirectory(parent) if parent else None)
        prefix = f"{pulled.folder.name}/"
        for name in ("fetched", "present", "yours", "changing"):
            getattr(total, name).extend(prefix + path for path in getattr(pulled, name))
        total.missing.update({prefix + path: reason for path, reason in pulled.missing.items()})
        total = replace(total, size=total.size + pulled.size)
    return total


def wait_for_sweep(
    cluster: Dashboard,
    sweep_id: str,
    timeout: float | None = None,
    on_points: PointsHandler = lambda *_: None,
    on_event: Callable[[Event], object] = lambda _: None,
) -> SweepResult:
    """Wait for the controller and all points to finish. `on_points` is called after each poll."""
    snapshot = None
    try:
        for snapshot in _poll_until_finished(cluster, sweep_id, timeout):
            on_points(*snapshot)
    finally:
        if snapshot and cluster.is_local:
            from rayjob.job.local_sweeps import save_sweep

            save_sweep(*snapshot)
    assert snapshot
    sweep, points = snapshot
    failed_points = [each for each in points if each.status == "FAILED" and each.counted_attempts]
    failures = [
        JobFollower(cluster, point.id, lambda: None, on_event=on_event).wait_for_result(None)
        for point in failed_points[:_MAX_DIAGNOSED_POINTS]
    ]
    end_time = max(job.ended or 0 for job in (sweep, *points))
    result = build_controlled_result(replace(sweep, ended=end_time), None)
    return SweepResult(
        **vars(result), points=[_build_point_result(point) for point in points], failures=failures
    )


def _poll_until_finished(
    cluster: Dashboard, sweep_id: str, timeout: float | None
) -> Iterator[tuple[JobRecord, list[JobRecord]]]:
    """Yield the records of the sweep and its points after each poll. The last ones are final.

    Listing the points transfers every job record of the cluster. So this polls one unfinished
    record, and lists the points when that changes, and otherwise less often as time passes.
    """
    start_time = time.monotonic()
    deadline = math.inf if timeout is None else start_time + timeout
    while True:
        request_time = time.monotonic()
        sweep = require_sweep(cluster.get_job(sweep_id))
        enforce_controller_timeout(cluster, sweep)
        points = cluster.list_points(sweep)
        list_time = time.monotonic()
        yield sweep, points
        watched = _find_unfinished_submission(sweep, points)
        if watched is None:
            return

        earliest_time = list_time + _LATENCY_FACTOR * (list_time - request_time)
        interval = max(_MIN_REFRESH_SECONDS, (list_time - start_time) / 10)
        latest_time = max(earliest_time, list_time + min(interval, _MAX_REFRESH_SECONDS))
        latency = 0.0
        while True:
            now = time.monotonic()
            if now >= deadline:
                raise WaitTimeoutError(
                    f"the sweep {sweep_id} has not finished yet", "wait again, or stop it"
                )
            delay = max(_MIN_POLL_SECONDS, _LATENCY_FACTOR * latency, (now - start_time) / 100)
            time.sleep(min(delay, _MAX_POLL_SECONDS, deadline - now))
            request_time = time.monotonic()
            record = cluster.find_submission(watched.log_id)
            latency = time.monotonic() - request_time
            if not record or record.is_finished:
                break
            has_changed = (record.status, record.metadata) != (watched.status, watched.metadata)
            if request_time >= (earliest_time if has_changed else latest_time):
                break
            yield sweep, points


def _find_unfinished_submission(sweep: JobRecord, points: Sequence[JobRecord]) -> JobRecord | None:
    """Return the controller, or if that has ended, the last point that has outlived it."""
    if sweep.controller and not sweep.is_finished:
        return sweep.controller
    return next((point for point in reversed(points) if not point.is_finished), None)


def _has_started(point: JobRecord) -> bool:
    return point.is_restored or any(attempt.node for attempt in point.attempts)


def _build_point_result(point: JobRecord) -> PointResult:
    seconds = max(0, (point.ended or 0) - point.started) if point.counted_attempts else 0
    return PointResult(
        point.id,
        point.parameters,
        point.status,
        point.exit_code,
        len(point.counted_attempts),
        seconds,
    )
