"""Submits a job, follows it and downloads its outputs, for `submit`, `shell` and `rerun`."""

import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, replace
from typing import TYPE_CHECKING

from rayjob.cli import console
from rayjob.cli.follow import JobReporter
from rayjob.cli.options import RequestOptions, StartOptions
from rayjob.cli.pull import report_pull
from rayjob.cli.summary import print_summary
from rayjob.errors import ConfigError, RayjobError
from rayjob.progress import format_size

if TYPE_CHECKING:
    from rayjob.client import EventHandler
    from rayjob.cluster.dashboard import Dashboard
    from rayjob.job.plan import Plan
    from rayjob.job.result import Result
    from rayjob.protocol.events import Event
    from rayjob.submission import Submission, SubmitOptions

_STOP_RETRY_TIMEOUT_SECONDS = 3


def _follow_submission(submission: "Submission", reporter: JobReporter) -> "Result":
    return follow_job(submission.dashboard, submission.plan, reporter, submission.handle_event)


def run_job(
    submit: "Callable[[SubmitOptions], Submission]",
    start: StartOptions,
    options: RequestOptions,
    as_json: bool,
    follow: "Callable[[Submission, JobReporter], Result]" = _follow_submission,
) -> int:
    """Submit a job, follow it, and download its outputs. Return the exit code."""
    from rayjob.client import create_job

    reporter = JobReporter(options, as_json, start.interactive)
    submission = _submit_with_summary(submit, start, reporter)
    reporter = replace(reporter, is_local=submission.dashboard.is_local)
    plan = submission.plan
    with submission.dashboard as dashboard:
        if submission.uploaded_bytes is None:
            console.print_json({"status": "PLANNED", "exit_code": 0, **plan.to_json()})
            return 0

        console.print_row("job", f"{plan.id} ({format_size(submission.uploaded_bytes)} uploaded)")
        should_follow = submission.config.settings.wait or start.interactive
        if console.verbose and (should_follow or dashboard.session.endpoint.get_persistent_url()):
            console.print_row("", create_job(dashboard, plan.id).url)
        if not should_follow:
            reporter.print_accepted(dashboard, plan.id)
            return 0

        result = follow(submission, reporter)
        has_outputs = bool(plan.spec.outputs) and result.node is not None
        try:
            download_exit_code = download_outputs(dashboard, plan) if has_outputs else 0
        finally:
            reporter.print_result(result, suggest_pull=not has_outputs)

    exit_code = result.exit_code or download_exit_code
    if as_json:
        console.print_json(asdict(result) | {"exit_code": exit_code})
    return exit_code


def _submit_with_summary(
    submit: "Callable[[SubmitOptions], Submission]", start: StartOptions, reporter: JobReporter
) -> "Submission":
    """Call `submit`, and print a summary once the job is planned."""
    from rayjob.submission import SubmitOptions

    stdin = None
    if start.interactive:
        from rayjob.job.interactive import create_input_spec

        stdin = create_input_spec()

    with ExitStack() as stack:

        def confirm(submission: "Submission") -> bool:
            if submission.dashboard.is_local and not submission.config.settings.wait:
                raise ConfigError(
                    "the `local` cluster ends with this command, so it cannot leave a job running",
                    "remove --no-wait, or select another cluster",
                )
            print_summary(submission, verbose=start.dry_run or console.verbose)
            # From here on, the job may exist when Ctrl-C arrives.
            stack.enter_context(
                reporter.report_interruption(submission.dashboard, submission.plan.id)
            )
            return not start.dry_run

        return submit(SubmitOptions(job_id=start.submission_id, stdin=stdin, confirm=confirm))


def follow_job(
    dashboard: "Dashboard",
    plan: "Plan",
    reporter: JobReporter,
    on_event: "EventHandler" = lambda _: None,
) -> "Result":
    """Follow the job, and forward stdin to it if it is interactive."""
    if not plan.spec.stdin:
        return reporter.follow_job(dashboard, plan.id, on_event=on_event)
    from rayjob.job.interactive import InteractiveSession

    session = InteractiveSession(dashboard, plan.id, plan.spec.stdin)

    def handle_event(event: "Event") -> None:
        on_event(event)
        session.handle_event(event)

    with _stop_job_on_error(dashboard, plan.id), session:
        return reporter.follow_job(dashboard, plan.id, on_event=handle_event)


@contextmanager
def _stop_job_on_error(dashboard: "Dashboard", job_id: str) -> Iterator[None]:
    """Stop an interactive job if this client fails, because no other can attach to its stdin."""
    from rayjob.job.control import stop_job_by_id

    # Raise KeyboardInterrupt for these signals too, so that the terminal's modes are restored.
    for signal_number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(signal_number, signal.default_int_handler)
    try:
        yield
    except BaseException:
        with suppress(RayjobError):
            dashboard.session.retry_timeout = _STOP_RETRY_TIMEOUT_SECONDS
            stop_job_by_id(dashboard, job_id, wait=False)
        raise


def download_outputs(dashboard: "Dashboard", plan: "Plan") -> int:
    """Download the files that match the job's `outputs`. Return the exit code."""
    from rayjob.client import get_results

    try:
        results = get_results(dashboard, dashboard.get_job(plan.id))
        return report_pull(results.pull(plan.spec.outputs), "outputs")
    except RayjobError as error:
        console.print_error(f"the outputs were not downloaded: {error.message}", error.fix)
        return RayjobError.exit_code
