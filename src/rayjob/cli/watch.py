"""`submit --watch`, which runs the job again after each change to its files."""

import os
import threading
import time
from collections.abc import Collection
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

import click

from rayjob.bundle.blob import Blob
from rayjob.bundle.changes import ChangeWatcher
from rayjob.bundle.submit_config import load_submit_config
from rayjob.cli import console
from rayjob.cli.follow import JobReporter
from rayjob.cli.job_runner import download_outputs, follow_job
from rayjob.cli.options import RequestOptions, StartOptions
from rayjob.cli.summary import print_summary
from rayjob.cluster.dashboard import Dashboard
from rayjob.config.loader import Config, Request
from rayjob.config.model import ConnectionSettings
from rayjob.errors import BuildError, ClusterError, RayjobError
from rayjob.history.recorder import Recorder
from rayjob.job.control import stop_job_by_id
from rayjob.job.plan import Plan
from rayjob.job.standby import Standby, StandbyLostError
from rayjob.progress import format_names, format_size
from rayjob.submission import (
    Submission,
    SubmitOptions,
    get_local_versions,
    open_dashboard,
    submit,
)

_STANDBY_DELAY_SECONDS = 5
"""The next standby job starts this long after a run, or at its end, so as not to slow its start."""
_POLL_SECONDS = 0.02
_EXIT_RETRY_TIMEOUT_SECONDS = 1
_STOP_RETRY_SECONDS = 1
_MAX_LISTED_CHANGES = 3


def watch_job(
    request: Request,
    bundle_path: Path | None,
    start: StartOptions,
    options: RequestOptions,
    as_json: bool,
) -> NoReturn:
    """Run the job of `request` after each change, until Ctrl-C."""
    incompatible_flags = {
        "--no-wait": options.wait is False,
        "--submission-id": start.submission_id is not None,
        "--bundle": bundle_path,
        "-i": start.interactive,
        "--sweep": options.sweep,
        "--after": options.after,
        "--retries": options.retries,
        "--dry-run": start.dry_run,
        "--json": as_json,
    }
    flag = next((flag for flag, value in incompatible_flags.items() if value), None)
    if flag:
        raise click.UsageError(f"--watch cannot be combined with {flag}; remove one of the two")
    request = replace(request, flags={**request.flags, "wait": True, "retries": 0})
    with closing(_WatchSession(request, JobReporter(options))) as session:
        while True:
            session.run_next_job()


class _WatchSession:
    """The state that lasts from one run to the next."""

    def __init__(self, request: Request, reporter: JobReporter) -> None:
        self._request = request
        self._reporter = reporter
        config = load_submit_config(request, None)
        # No edit would be noticed without a project, and hardly any can select a cluster.
        _ = config.project, config.cluster
        self._watcher = ChangeWatcher(config)
        self._dashboard: Dashboard | None = None
        self._connection_key: object = None
        self._standby: Standby | None = None
        self._unfinished_job: tuple[str, object] | None = None
        """The ID and connection key of a job that was not followed to its end."""
        self._hashes_before_build: dict[Path, str | None] = {}
        self._is_outdated = False
        """Whether a file has changed since the start of the last build."""

    def run_next_job(self) -> None:
        """Submit the job and follow it. Return once a file has changed and the job has ended."""
        self._is_outdated = False
        try:
            self._run_job()
        except StandbyLostError:
            return
        except RayjobError as error:
            console.print_exception(error)
            if isinstance(error, ClusterError):
                self._connection_key = None
            else:
                self._watcher.add_declared_packages()
            self._check_changes_during_build()
        except FileNotFoundError:  # An editor may have moved a file away, to replace it.
            self._check_changes_during_build()
            if not self._is_outdated:
                raise
        if not self._is_outdated:
            console.print_row("watching", "for changes; Ctrl-C exits")
            self._report_changes(self._watcher.wait_for_changes())

    def close(self) -> None:
        """End the standby job, and close the connection."""
        dashboard, self._dashboard = self._dashboard, None
        if dashboard:
            dashboard.session.retry_timeout = _EXIT_RETRY_TIMEOUT_SECONDS
            self._close_standby()
            dashboard.close()

    def _run_job(self) -> None:
        config = load_submit_config(self._request, None)
        self._watcher.update(config)
        dashboard = self._connect(config)
        self._stop_unfinished_job(dashboard)
        with ExitStack() as stack:

            def confirm(submission: Submission) -> bool:
                self._watcher.update(config, submission.bundle)
                self._check_changes_during_build()
                if not self._is_outdated:
                    print_summary(submission, console.verbose)
                    job_id = submission.plan.id
                    self._unfinished_job = job_id, self._connection_key
                    stack.enter_context(self._reporter.report_interruption(dashboard, job_id))
                return not self._is_outdated

            options = SubmitOptions(dashboard, confirm=confirm, standby=self._standby)
            submission = submit(config, None, Recorder(config), options)
        if submission.uploaded_bytes is not None:
            size = format_size(submission.uploaded_bytes)
            console.print_row("job", f"{submission.plan.id} ({size} uploaded)")
            self._close_standby()
            self._follow_job(submission)

    def _follow_job(self, submission: Submission) -> None:
        dashboard, plan = submission.dashboard, submission.plan
        has_ended = threading.Event()
        arguments = (dashboard, plan, has_ended)
        thread = threading.Thread(target=self._stop_on_change, args=arguments, daemon=True)
        thread.start()
        try:
            result = follow_job(dashboard, plan, self._reporter, submission.handle_event)
        except RayjobError:
            has_ended.set()
            thread.join()
            raise
        has_ended.set()
        thread.join()
        self._unfinished_job = None

        is_superseded = self._is_outdated and result.status == "STOPPED"
        has_outputs = bool(plan.spec.outputs) and result.node is not None and not is_superseded
        if has_outputs:
            download_outputs(dashboard, plan)
        self._reporter.print_result(result, suggest_pull=not has_outputs)
        if result.failed_in == "set-up" and not dashboard.is_local:
            self._connection_key = None  # The cluster may have restarted with another Ray.

    def _stop_on_change(self, dashboard: Dashboard, plan: Plan, has_ended: threading.Event) -> None:
        """Stop the job of `plan` when a file changes, and submit the standby job for the next."""
        standby_time = time.monotonic() + _STANDBY_DELAY_SECONDS
        is_standby_requested = False
        while not (self._is_outdated or has_ended.is_set()):
            self._report_changes(self._watcher.wait_for_changes(_POLL_SECONDS))
            if not is_standby_requested and time.monotonic() > standby_time:
                is_standby_requested = True
                self._submit_standby(dashboard, plan)
        _request_stop(dashboard, plan.id, has_ended)
        if not is_standby_requested:
            self._submit_standby(dashboard, plan)

    def _stop_unfinished_job(self, dashboard: Dashboard) -> None:
        """Stop the job that an error left running. A ClusterError prevents the next submission."""
        if not self._unfinished_job:
            return
        job_id, connection_key = self._unfinished_job
        self._close_standby()  # After a failed submission, it may have that ID.
        job = dashboard.find_job(job_id)
        if job and not job.is_finished:
            stop_job_by_id(dashboard, job_id)
            console.print_row("stopped", job_id)
        elif not job and connection_key != self._connection_key:
            message = f"{job_id} may still be running on the previous cluster"
            console.print_error(message, f"run `rayjob stop {job_id}` with that cluster's flags")
        self._unfinished_job = None

    def _submit_standby(self, dashboard: Dashboard, plan: Plan) -> None:
        with suppress(RayjobError):  # The next job is then submitted in the usual way.
            self._standby = Standby.submit(dashboard, plan)

    def _close_standby(self) -> None:
        standby, self._standby = self._standby, None
        if standby:
            standby.close()

    def _connect(self, config: Config) -> Dashboard:
        """Return the open connection, unless `config` would give another."""
        key: object
        if config.is_local:
            key = get_local_versions(config)
        else:
            values = config.settings.model_dump(include={*ConnectionSettings.model_fields})
            key = (config.cluster.name, values)
        if self._dashboard is None or key != self._connection_key:
            self.close()
            self._dashboard = open_dashboard(config)
            self._connection_key = key
        return self._dashboard

    def _check_changes_during_build(self) -> None:
        """Report changes since the build's start, except for files that each build writes again."""
        hashes = {path: _hash_file(path) for path in self._watcher.wait_for_changes(0)}
        if not hashes.items() <= self._hashes_before_build.items():
            self._report_changes(hashes)
            self._hashes_before_build = hashes

    def _report_changes(self, paths: Collection[Path]) -> None:
        if paths:
            self._is_outdated = True
            self._hashes_before_build = {}
            names = sorted(map(os.path.relpath, paths))
            console.print_row("changed", format_names(names, _MAX_LISTED_CHANGES))


def _request_stop(dashboard: Dashboard, job_id: str, has_ended: threading.Event) -> None:
    """Ask the cluster to stop `job_id`, and retry until it accepts or `has_ended` is set."""
    is_reported = False
    while not has_ended.is_set():
        try:
            stop_job_by_id(dashboard, job_id, wait=False)
            return
        except ClusterError as error:
            if not is_reported:
                console.print_error(f"cannot stop {job_id} yet: {error.message}", error.fix)
            is_reported = True
            has_ended.wait(_STOP_RETRY_SECONDS)


def _hash_file(path: Path) -> str | None:
    with suppress(BuildError):
        return Blob.from_file(path).sha256
    return None
