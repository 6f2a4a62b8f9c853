"""The `shell` command."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import click

from rayjob import progress
from rayjob.cli import console
from rayjob.cli.flags import (
    JOB_ID,
    ArgvCommand,
    bundle_flags,
    connection_flags,
    job_argument,
    prebuilt_bundle_flag,
    project_flags,
    run_flags,
)
from rayjob.cli.follow import JobReporter
from rayjob.cli.job_runner import follow_job, run_job
from rayjob.cli.job_selection import connect_to_cluster
from rayjob.cli.options import RequestOptions, StartOptions, pass_options
from rayjob.errors import ConfigError

if TYPE_CHECKING:
    from rayjob.bundle.target import Target
    from rayjob.client import EventHandler
    from rayjob.cluster.dashboard import Dashboard
    from rayjob.config.loader import Config, Request
    from rayjob.history.record import HistoryEntry
    from rayjob.job.plan import Plan
    from rayjob.job.result import Result
    from rayjob.job.sync import ConfigLoader, FileSync
    from rayjob.job.tunnel import ForwardedPort
    from rayjob.protocol.events import Event
    from rayjob.protocol.job_record import JobRecord
    from rayjob.submission import Submission, SubmitOptions

# A node's startup files may put another Python first on PATH.
_DEFAULT_SHELL = ("bash", "--norc")


@click.command("shell", cls=ArgvCommand, short_help="Open a terminal in the job's environment.")
@job_argument
@click.option(
    "--in",
    "running_job_id",
    metavar="ID",
    type=JOB_ID,
    help="Run in the environment of this running job's driver.",
)
@click.option(
    "--port",
    "port_mappings",
    metavar="[LOCAL:]REMOTE",
    multiple=True,
    help="Forward a loopback port of this machine to one of the shell's node.",
)
@click.option("--sync", is_flag=True, help="Copy each saved edit into the shell's directory.")
@project_flags
@connection_flags
@bundle_flags
@prebuilt_bundle_flag
@run_flags
@pass_options(options=RequestOptions)
def open_shell(
    options: RequestOptions,
    running_job_id: str | None,
    port_mappings: Sequence[str],
    sync: bool,
    bundle_path: Path | None,
) -> int:
    """Open a terminal on the cluster, with the job's packages, files, secrets and image.

    ARGS are run instead of bash.

    \b
    Examples:
      rayjob shell --num-gpus 1
      rayjob shell --sync -- ipython
      rayjob shell --port 8888 -- jupyter lab
      rayjob shell --in 3fa2 -- nvidia-smi
    """
    from rayjob.job.tunnel import listen_on_port

    command = options.argv or _DEFAULT_SHELL
    options = replace(options, argv=())
    request = options.to_request()
    has_job_flags = bundle_path or request.job or request.flags.keys() - {"headers", "verify"}
    if running_job_id and has_job_flags:
        raise click.UsageError(
            "--in uses the running job's packages, variables and resources, "
            "so it takes no JOB, bundle flags or run flags"
        )
    if sync and bundle_path:
        raise click.UsageError("--sync copies the project's files, so it takes no --bundle")

    ports = [listen_on_port(text) for text in port_mappings]
    for port in ports:
        click.get_current_context().call_on_close(port.listener.close)
    if sync:
        progress.log.addFilter(_RepeatedNoteFilter())
    # The configured `timeout` is for the job's own command; only --timeout applies to a shell.
    flags = {"timeout": None, "retries": 0, **request.flags, "entrypoint": list(command)}
    request = replace(request, flags=flags)
    if running_job_id:
        return _exec_in_job(running_job_id, request, options, ports, sync)
    return _run_as_job(request, bundle_path, options, ports, sync)


class _RepeatedNoteFilter(logging.Filter):
    """Passes each of a build's notes once. With --sync, every edit causes a build."""

    def __init__(self) -> None:
        self._notes: set[str] = set()

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno != logging.INFO or hasattr(record, "from_node"):
            return True
        is_new = record.getMessage() not in self._notes
        self._notes.add(record.getMessage())
        return is_new


def _run_as_job(
    request: "Request",
    bundle_path: Path | None,
    options: RequestOptions,
    ports: Sequence["ForwardedPort"],
    sync: bool,
) -> int:
    from rayjob.bundle.model import Bundle
    from rayjob.submission import submit_request

    bundle = Bundle.open(bundle_path) if bundle_path else None

    def submit(submit_options: "SubmitOptions") -> "Submission":
        def confirm(submission: "Submission") -> bool:
            if sync:
                from rayjob.job.sync import validate_sync

                validate_sync(submission.config)
            return submit_options.confirm(submission)

        assert submit_options.stdin
        stdin = replace(submit_options.stdin, has_tunnel=bool(ports or sync))
        return submit_request(
            request, bundle, replace(submit_options, stdin=stdin, confirm=confirm)
        )

    def follow(submission: "Submission", reporter: JobReporter) -> "Result":
        dashboard = submission.dashboard
        file_sync = None
        if sync:
            from rayjob.job.sync import FileSync

            file_sync = FileSync(dashboard, _create_loader(request, dashboard), submission.bundle)
        plan = submission.plan
        return _follow_shell(dashboard, plan, reporter, ports, file_sync, submission.handle_event)

    return run_job(submit, StartOptions(interactive=True), options, as_json=False, follow=follow)


def _create_loader(
    request: "Request", dashboard: "Dashboard", entry: "HistoryEntry | None" = None
) -> "ConfigLoader":
    """Return the loader for --sync. `entry` is that of the running job, with --in."""
    from rayjob.bundle.submit_config import load_submit_config
    from rayjob.history.record import apply_recorded_exclusions
    from rayjob.job.sync import validate_exclusions
    from rayjob.submission import adapt_to_cluster

    def load_config() -> "tuple[Config, Target]":
        config = load_submit_config(request, None)
        if entry:
            layers = [layer.to_layer(entry.id, config.directory) for layer in entry.record.layers]
            validate_exclusions(entry.id, entry.bundle, [*config.layers.stack, *layers])
            config = apply_recorded_exclusions(config, entry.record)
        return adapt_to_cluster(config, dashboard)

    return load_config


def _find_entry(job: "JobRecord") -> "HistoryEntry":
    from rayjob.history.lookup import find_job_entry

    try:
        return find_job_entry(job)
    except ConfigError as error:
        raise ConfigError(
            f"--sync cannot tell which files {job.id} excludes: {error.message}",
            "run this on the machine that submitted the job, or remove --sync",
        ) from None


def _follow_shell(
    dashboard: "Dashboard",
    plan: "Plan",
    reporter: JobReporter,
    ports: Sequence["ForwardedPort"],
    file_sync: "FileSync | None",
    on_event: "EventHandler" = lambda _: None,
) -> "Result":
    """Follow the job. While its command runs, forward `ports` and run `file_sync`."""
    from rayjob.job.tunnel import TunnelClient, reject_forwarding_loop
    from rayjob.protocol.events import CommandStarted
    from rayjob.protocol.tunnel import SYNC_PORT

    for port in ports:
        target = f"the node's port {port.remote_port}"
        console.print_row("port", f"http://127.0.0.1:{port.local_port} is forwarded to {target}")
    tunnel = TunnelClient(dashboard, ports)

    def handle_event(event: "Event") -> None:
        on_event(event)
        if isinstance(event, CommandStarted) and (ports or file_sync):
            reject_forwarding_loop(ports, event.network_id)
            job = dashboard.get_job(plan.id)
            tunnel.start(job.run_id or "", job.node or "")
            if file_sync:
                file_sync.start(tunnel.connect(SYNC_PORT))

    with ExitStack() as stack:
        stack.callback(tunnel.close)
        if file_sync:
            stack.callback(file_sync.close)
            stack.enter_context(progress.hide_steps())
        return follow_job(dashboard, plan, reporter, handle_event)


def _exec_in_job(
    partial_id: str,
    request: "Request",
    options: RequestOptions,
    ports: Sequence["ForwardedPort"],
    sync: bool,
) -> int:
    """Run the request's command in a running job's environment, on its driver's node."""
    from rayjob.job.start import start_job
    from rayjob.job.system_jobs import abort_system_job

    reporter = JobReporter(options, is_interactive=True)
    with connect_to_cluster(options) as (dashboard, _):
        dashboard.require_log_files("a shell")
        command = request.flags["entrypoint"]
        job, plan = _plan_exec(dashboard, partial_id, command, has_tunnel=bool(ports or sync))
        file_sync = None
        if sync:
            from rayjob.job.sync import FileSync

            job_request = replace(request, job=job.get_tag("job") or None)
            loader = _create_loader(job_request, dashboard, _find_entry(job))
            file_sync = FileSync.for_running_job(dashboard, loader, job)
        start_job(dashboard, plan, [])
        console.print_row("running", f"{plan.display_command} in {job.id}")
        try:
            result = _follow_shell(dashboard, plan, reporter, ports, file_sync)
        finally:
            abort_system_job(dashboard, plan.id)
    if result.failed_in not in (None, "command"):
        reporter.print_result(result)
    return result.exit_code


def _plan_exec(
    dashboard: "Dashboard", partial_id: str, command: Sequence[str], has_tunnel: bool
) -> tuple["JobRecord", "Plan"]:
    """Return the running job, and the plan of a system job that runs `command` in it."""
    from rayjob.job.control import resolve_jobs
    from rayjob.job.interactive import create_input_spec
    from rayjob.job.system_jobs import create_system_job_plan
    from rayjob.protocol.spec import Spec, SystemJobSpec

    (job,) = resolve_jobs(dashboard, [partial_id])
    driver_node = next((node for node in dashboard.list_live_nodes() if node.id == job.node), None)
    if job.status != "RUNNING" or not job.run_id or not driver_node:
        raise ConfigError(
            f"{job.id} is not a running job that rayjob submitted",
            "remove --in to open a shell as a new job",
        )
    system_job = SystemJobSpec("beside", {job.id: job.run_id})
    stdin = replace(create_input_spec(), has_tunnel=has_tunnel)
    spec = Spec("", command=tuple(command), stdin=stdin)
    # Ray runs a driver that reserves no resources on the head node.
    resources = {} if driver_node.is_head else {f"node:{driver_node.address}": 0.001}
    return job, create_system_job_plan(system_job, spec, resources)
