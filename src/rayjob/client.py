"""`Cluster`, `Job` and `Sweep`, the objects of the Python API.

Their public members are exactly those in docs/reference/python-api.md. What the rest of rayjob
needs beyond that is in the functions at the end of this module.
"""

import io
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, NamedTuple, TypeVar, cast
from urllib.parse import quote

from rayjob.arguments import create_request, get_dashboard
from rayjob.cluster.dashboard import Dashboard
from rayjob.config.loader import Request
from rayjob.errors import ConfigError
from rayjob.job import control
from rayjob.job.patterns import compile_patterns
from rayjob.protocol.job_record import JobRecord
from rayjob.protocol.spec import OutputPattern

if TYPE_CHECKING:
    from rayjob.history.record import HistoryEntry
    from rayjob.job.metrics import Measurement
    from rayjob.job.pull.download import Pulled
    from rayjob.job.pull.files import JobResults
    from rayjob.job.result import Result
    from rayjob.job.sweeps import SweepResult
    from rayjob.protocol.events import Event
    from rayjob.protocol.results import ResultFile
    from rayjob.submission import Submission

EventHandler = Callable[["Event"], object]
_JobT = TypeVar("_JobT", bound="Job")


class Cluster:
    """An open connection to one cluster, from `connect`. Close it, or use it in a `with` block."""

    def __init__(self, dashboard: Dashboard) -> None:
        self._dashboard = dashboard

    def __enter__(self) -> "Cluster":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the connection. This shuts a `local` cluster down."""
        self._dashboard.close()

    def jobs(
        self,
        *,
        mine: bool = False,
        status: str | Sequence[str] = (),
        metadata: Mapping[str, str] | None = None,
    ) -> "list[Job]":
        """Return the cluster's jobs that match every filter, oldest first. A sweep is one item."""
        statuses = [status] if isinstance(status, str) else status
        job_filter = control.JobFilter(mine, statuses, metadata or {})
        records = job_filter.apply(self._dashboard.list_jobs())
        return [(Sweep if record.is_sweep else Job)(self, record.id) for record in records]


class Job:
    """A job on a cluster. A job from `submit` owns the connection if `submit` opened it."""

    def __init__(self, cluster: Cluster, id: str) -> None:
        self.id = id
        self._dashboard = cluster._dashboard
        self._owns_connection = False
        self._is_closed = False
        self._on_event: EventHandler = lambda _: None
        self._nonce: str | None = None
        """The submission nonce, if this process started the job."""

    def __enter__(self: _JobT) -> _JobT:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.id!r})"

    def close(self) -> None:
        """Close the connection, if this job owns it. A remote job keeps running."""
        if self._owns_connection:
            self._dashboard.close()
            self._is_closed = True

    @property
    def url(self) -> str:
        """The URL of the job's page in Ray's dashboard."""
        return f"{self._dashboard.address}/#/jobs/{quote(self.id)}"

    def status(self) -> str:
        """Return PENDING, RUNNING, SUCCEEDED, FAILED or STOPPED."""
        return self._get_record().status

    def wait(
        self,
        output: IO[bytes] | None = None,
        *,
        timeout: float | None = None,
        tail: int | None = None,
    ) -> "Result":
        """Wait for the job to finish, streaming the command's output to `output`.

        Raises `TimeoutError` after `timeout` seconds; the job keeps running.
        """
        from rayjob.job.follower import JobFollower

        follower = JobFollower(self._dashboard, self.id, self.stop, timeout, self._on_event)
        return follower.wait_for_result(output, tail)

    def logs(self, *, tail: int | None = None, workers: bool = False) -> bytes:
        """Return the command's output so far, or its last `tail` lines.

        With `workers`, return the workers' logs instead.
        """
        output = io.BytesIO()
        self.write_logs(output, tail=tail, workers=workers)
        return output.getvalue()

    def write_logs(
        self, output: IO[bytes], *, tail: int | None = None, workers: bool = False
    ) -> None:
        """Write what `logs` returns to `output`, without buffering it in memory."""
        from rayjob.job.output import write_driver_logs, write_worker_logs

        write = write_worker_logs if workers else write_driver_logs
        write(self._dashboard, self._get_record(), output, tail)

    def stop(self, wait: bool = True) -> str:
        """Stop the job and return its status. A PENDING job also ends as STOPPED."""
        return control.stop_job_by_id(self._dashboard, self.id, wait).status

    def files(self, *patterns: str) -> "list[ResultFile]":
        """List the files that the job created or modified on any node.

        `patterns` use the syntax of .gitignore.
        """
        return self._get_results().list_files(compile_patterns(patterns, "patterns"))

    def pull(self, *patterns: str, to: str | Path | None = None) -> "Pulled":
        """Download the files that `files` lists into `to`, by default `rayjob-runs/ID`.

        Each point of a sweep gets its own directory in `to`, by default in `rayjob-runs`.
        If a listed file cannot be read, raise `ClusterError` after downloading the others.
        """
        from rayjob.job.pull.download import create_missing_error

        output_directory = Path(to) if to else None
        pulled = self._pull_results(compile_patterns(patterns, "patterns"), output_directory)
        if pulled.missing:
            raise create_missing_error(pulled)
        return pulled

    def rerun(
        self,
        *,
        resume: bool = False,
        args: Sequence[str] = (),
        cluster: str | Cluster | None = None,
        address: str | None = None,
        project: str | Path | None = None,
        submission_id: str | None = None,
        after: "Job | str | Sequence[Job | str]" = (),
        **settings: Any,
    ) -> "Job":
        """Submit this job's bundle, command and settings as a new job.

        `args` are appended to the command, and `settings` override or extend the job's. Without
        `cluster` or `address`, the new job shares this job's connection, if it is still open.
        With `resume`, it starts with this job's results.
        """
        from rayjob.history.rerun import create_rerun_request
        from rayjob.submission import SubmitOptions, submit_rerun

        request = create_request(
            args=args,
            project=project,
            cluster=cluster,
            address=address,
            after=after,
            settings=settings,
        )
        entry = self._find_history_entry(request)
        dashboard = get_dashboard(cluster)
        if not cluster and not address and not self._is_closed:
            dashboard = self._dashboard
        rerun = create_rerun_request(
            entry, request, is_connected=dashboard is not None, resume=resume
        )
        submission = submit_rerun(rerun, SubmitOptions(dashboard, submission_id))
        return create_submitted_job(submission, owns_connection=dashboard is None)

    def delete(self) -> None:
        """Remove the finished job's record, files and secrets from the cluster."""
        control.delete_jobs(self._dashboard, [self._get_record_or_restore()])

    def _get_record(self) -> JobRecord:
        return self._dashboard.get_job(self.id)

    def _get_record_or_restore(self) -> JobRecord:
        """Return Ray's record, or after a restart of Ray, its equivalent from the head's disk."""
        (record,) = control.resolve_jobs(
            self._dashboard, [self.id], lambda *_: None, with_restored=True
        )
        return record

    def _get_results(self) -> "JobResults":
        return get_results(self._dashboard, self._get_record_or_restore())

    def _pull_results(self, patterns: Sequence[OutputPattern], directory: Path | None) -> "Pulled":
        return self._get_results().pull(patterns, directory)

    def _find_history_entry(self, request: Request) -> "HistoryEntry":
        from rayjob.history.lookup import find_entry, find_job_entry
        from rayjob.history.rerun import list_store_urls

        if self._nonce:
            return find_entry(self.id, partial(list_store_urls, request), self._nonce)
        return find_job_entry(self._get_record())


class Point(Job):
    """The job of one combination of a sweep's values."""

    def __init__(self, cluster: Cluster, id: str, parameters: Mapping[str, str]) -> None:
        super().__init__(cluster, id)
        self.parameters = dict(parameters)


class RankedPoint(NamedTuple):
    point: Point
    value: float | None
    reason: str
    """Why `value` is None."""


class Sweep(Job):
    """A sweep. Each method of `Job` applies to all of its points, except those for logs."""

    def points(self) -> list[Point]:
        """Return the points in order, including those that have not started."""
        return [self._create_point(record) for record in self._list_points()]

    def wait(
        self,
        output: IO[bytes] | None = None,
        *,
        timeout: float | None = None,
        tail: int | None = None,
    ) -> "SweepResult":
        """Wait for every point to finish. A sweep has no output to write to `output`."""
        from rayjob.job.sweeps import wait_for_sweep

        return wait_for_sweep(self._dashboard, self.id, timeout, on_event=self._on_event)

    def rank(self, metric: str, *, highest: bool = False) -> list[RankedPoint]:
        """Return the points by the number that `metric`, "FILE:KEY", names; lowest first."""
        return [
            RankedPoint(self._create_point(item.job), item.value, item.reason)
            for item in self._rank_points(self._list_points(), metric, highest)
        ]

    def best(self, metric: str, *, highest: bool = False) -> Point:
        """Return the point that `rank` puts first. Raise ConfigError if one is unfinished."""
        from rayjob.job.metrics import Metric, select_best

        points = self._list_points()
        if not all(point.is_finished for point in points):
            raise ConfigError(f"{self.id} has not finished", "call `wait` first, or use `rank`")
        ranking = self._rank_points(points, metric, highest)
        return self._create_point(select_best(ranking, Metric.parse(metric)).job)

    def files(self, *patterns: str) -> "list[ResultFile]":
        """List the results of every point, with `POINT_ID/` before each path."""
        compiled_patterns = compile_patterns(patterns, "patterns")
        return [
            replace(file, path=f"{results.job_id}/{file.path}")
            for results in self._list_results()
            for file in results.list_files(compiled_patterns)
        ]

    def rerun(self, **options: Any) -> "Sweep":
        """Submit the sweep again. With `resume=True`, only the points that did not succeed run."""
        return cast(Sweep, super().rerun(**options))

    def _list_points(self) -> list[JobRecord]:
        from rayjob.job.sweeps import require_sweep

        return self._dashboard.list_points(require_sweep(self._get_record_or_restore()))

    def _list_results(self) -> "list[JobResults]":
        from rayjob.job.sweeps import list_started_jobs, require_sweep

        points = list_started_jobs(self._dashboard, [require_sweep(self._get_record_or_restore())])
        return [get_results(self._dashboard, point) for point in points]

    def _pull_results(self, patterns: Sequence[OutputPattern], directory: Path | None) -> "Pulled":
        from rayjob.job.sweeps import pull_points

        return pull_points(self._list_results(), patterns, directory)

    def _create_point(self, record: JobRecord) -> Point:
        return Point(Cluster(self._dashboard), record.id, record.parameters)

    def _rank_points(
        self, points: Sequence[JobRecord], metric: str, highest: bool
    ) -> "list[Measurement]":
        from rayjob.job.metrics import Metric, rank_jobs

        return rank_jobs(self._dashboard, points, Metric.parse(metric), highest)


def create_job(dashboard: Dashboard, job_id: str, on_event: EventHandler = lambda _: None) -> Job:
    """Create a `Job` whose `wait` passes each of the job's events to `on_event`."""
    job = Job(Cluster(dashboard), job_id)
    job._on_event = on_event
    return job


def create_submitted_job(submission: "Submission", owns_connection: bool) -> Job:
    """Create the `Job` or `Sweep` that `submission` started or attached to."""
    queue = submission.plan.spec.queue
    job_class = Sweep if queue and queue.sweep else Job
    job = job_class(Cluster(submission.dashboard), submission.plan.id)
    job._on_event = submission.handle_event
    job._owns_connection = owns_connection
    job._nonce = None if submission.is_attached else submission.plan.spec.nonce
    return job


def get_results(dashboard: Dashboard, job: JobRecord) -> "JobResults":
    """Return the results of a job on any cluster."""
    if dashboard.is_local and job.run_id:
        from rayjob.job.pull.local_jobs import get_local_results

        return get_local_results(job.id)
    from rayjob.job.pull.files import get_cluster_results

    return get_cluster_results(dashboard, job)
