"""Following a job and reporting its state, for `submit`, `shell`, `rerun`, `wait` and `logs -f`."""

import json
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import IO, TYPE_CHECKING

import click

from rayjob.cli import console
from rayjob.cli.options import RequestOptions
from rayjob.cli.sweep import display_points, print_sweep_result
from rayjob.errors import RayjobError, remove_credentials
from rayjob.progress import format_names

if TYPE_CHECKING:
    from rayjob.client import EventHandler
    from rayjob.cluster.dashboard import Dashboard
    from rayjob.job.result import Result

INTERRUPTED_EXIT_CODE = 130
_MAX_LISTED_FILES = 2
_MAX_LISTED_UNCOLLECTED_FILES = 10
_MAX_LISTED_CHECKPOINTS = 3
_CHECKPOINT_COPY_NAME = "ray-checkpoints"
_LOCAL_LOG_LINES = 30


@dataclass(frozen=True)
class JobReporter:
    """Prints a job's output and state, and suggests the commands to run next."""

    options: RequestOptions
    """Selects the project and the cluster in suggested commands."""
    as_json: bool = False
    is_interactive: bool = False
    is_local: bool = False
    """Whether the cluster ends with this command."""

    @property
    def output_stream(self) -> IO[bytes]:
        """The stream for the job's output. With --json, stdout is reserved for the JSON value."""
        return (sys.stderr if self.as_json else sys.stdout).buffer

    def follow_job(
        self,
        dashboard: "Dashboard",
        job_id: str,
        *,
        show_output: bool = True,
        tail: int | None = None,
        on_event: "EventHandler" = lambda _: None,
    ) -> "Result":
        """Wait for the job or sweep to finish, and return its result."""
        from rayjob.client import create_job

        job = create_job(dashboard, job_id, on_event)
        output = self.output_stream if show_output else None
        try:
            with self.report_interruption(dashboard, job_id):
                record = dashboard.find_submission(job_id)
                if record and record.is_sweep:
                    return self._follow_sweep(dashboard, job_id, on_event)
                return job.wait(output, tail=tail)
        except RayjobError as error:
            command = self._format_command("logs -f", job_id)
            error.fix += f"; the job may still be running: {command}"
            raise

    def _follow_sweep(
        self, dashboard: "Dashboard", sweep_id: str, on_event: "EventHandler"
    ) -> "Result":
        from rayjob.client import create_job
        from rayjob.job.sweeps import wait_for_sweep

        with display_points(dashboard) as show_points:
            result = wait_for_sweep(dashboard, sweep_id, on_points=show_points, on_event=on_event)
        if result.failures and dashboard.is_local:  # Its logs end with this command.
            point = create_job(dashboard, result.failures[0].id)
            console.print_row("output", f"of {point.id}, up to its last {_LOCAL_LOG_LINES} lines:")
            point.write_logs(self.output_stream, tail=_LOCAL_LOG_LINES)
        return result

    @contextmanager
    def report_interruption(self, dashboard: "Dashboard", job_id: str) -> Iterator[None]:
        """On Ctrl-C, print how to follow or stop the job, and exit.

        With --json, any later error includes `job_id` too.
        """
        if self.as_json:
            console.enable_json_errors(job_id)
        job_outlives_client = not dashboard.is_local and not self.is_interactive
        try:
            yield
        except KeyboardInterrupt:
            console.print_line("")
            if job_outlives_client:
                message = f"from {job_id}; once accepted, a job keeps running"
                console.print_row("detached", message, "yellow")
                console.print_row("follow", self._format_command("logs -f", job_id))
                console.print_row("stop", self._format_command("stop", job_id))
            if self.as_json:
                console.print_json(
                    {"id": job_id, "status": None, "exit_code": INTERRUPTED_EXIT_CODE}
                )
            raise click.exceptions.Exit(INTERRUPTED_EXIT_CODE) from None

    def print_accepted(self, dashboard: "Dashboard", job_id: str) -> None:
        """Report a job that was submitted with --no-wait."""
        from rayjob.client import create_job
        from rayjob.job.result import get_pending_reason

        record = dashboard.get_job(job_id)
        if record.required_resources:
            reason = get_pending_reason(dashboard, replace(record, waiting_for=""))
            if reason.is_unsatisfiable:
                start_timeout = float(record.get_tag("start-timeout") or 0)
                limit = f" (for up to {start_timeout:g} s)" if start_timeout > 0 else ""
                console.print_row("note", f"waiting for {reason.description}{limit}", "yellow")
        console.print_row("follow", self._format_command("logs -f", job_id))
        if self.as_json:
            url = create_job(dashboard, job_id).url
            console.print_json(
                {"id": job_id, "status": record.status, "exit_code": None, "url": url}
            )
        else:
            click.echo(job_id)

    def print_result(
        self, result: "Result", *, show_id: bool = False, suggest_pull: bool = True
    ) -> None:
        """Report how the job finished, and which files it wrote."""
        from rayjob.job.control import get_short_id
        from rayjob.job.sweeps import SweepResult
        from rayjob.protocol.events import CANCELLED_MESSAGE

        if isinstance(result, SweepResult):
            print_sweep_result(result, self._format_command, self.is_local)
            return
        pull_command = self._format_command("pull", get_short_id(result.id))
        if result.file_count and suggest_pull:
            names = format_names(result.files, _MAX_LISTED_FILES, result.file_count)
            console.print_row("wrote", f"{names}; fetch with: {pull_command}")
        if result.uncollected_count:
            names = format_names(
                result.uncollected_files, _MAX_LISTED_UNCOLLECTED_FILES, result.uncollected_count
            )
            message = (
                f"only on a worker, and lost when that node is removed: {names}\n"
                f"fetch now with: {pull_command}\n"
                "to always keep such files, list them in `outputs`"
            )
            console.print_row("warning", message, "yellow")
        self._print_checkpoints(result)

        summary = f"after {console.format_duration(result.seconds)}"
        if result.attempt_count > 1:
            summary += f" and {result.attempt_count} attempts"
        if show_id:
            summary += f": {result.id}"
        if result.failed_in:
            console.print_row("failed", f"in {result.failed_in}, {summary}", "red")
            console.print_error(result.message, result.fix)
        else:
            status = "cancelled" if result.message else result.status.lower()
            if result.message not in ("", CANCELLED_MESSAGE):
                summary += f", because {result.message}"
            console.print_row(status, summary, "yellow" if result.exit_code else "green")

    def _print_checkpoints(self, result: "Result") -> None:
        for event in result.checkpoints[:_MAX_LISTED_CHECKPOINTS]:
            message = f"Ray Train or Tune wrote checkpoints to {event.location}"
            if event.node_address:
                command = self._format_copy_command(result.id, event.node_address, event.location)
                message += f" on {event.node_address}, outside the job's directory"
                message += f"\nfetch with: {command}"
            console.print_row("note", message, "yellow")
        omitted_count = len(result.checkpoints) - _MAX_LISTED_CHECKPOINTS
        if omitted_count > 0:
            console.print_row("", f"and to {omitted_count} more directories, which --json lists")

    def _format_copy_command(self, job_id: str, node_address: str, path: str) -> str:
        """Return the command for a job that copies `path` on that node into its `outputs`."""
        from rayjob.history.index import is_recorded
        from rayjob.job.control import get_short_id

        # A rerun needs no project, and has the job's `image` and volumes.
        argv = ["rerun", get_short_id(job_id)] if is_recorded(job_id) else ["submit"]
        argv += ["--resources", json.dumps({f"node:{node_address}": 0.001})]
        argv += ["--output", f"/{_CHECKPOINT_COPY_NAME}/"]
        copy_argv = ["cp", "-a", path, _CHECKPOINT_COPY_NAME]
        return f"{self._format_command(*argv)} -- {shlex.join(copy_argv)}"

    def _format_command(self, subcommand: str, *arguments: str) -> str:
        flags = {
            "--project": self.options.project,
            "--package": self.options.package,
            "--cluster": self.options.cluster,
            "--address": self.options.address,
        }
        argv = list(arguments)
        for flag, value in flags.items():
            if value:
                argv += [flag, str(value)]
        return remove_credentials(f"rayjob {subcommand} {shlex.join(argv)}")
