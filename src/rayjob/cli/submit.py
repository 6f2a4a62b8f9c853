"""The `submit` and `rerun` commands."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import click

from rayjob.cli import console
from rayjob.cli.flags import (
    JOB_ID,
    PATH,
    ArgvCommand,
    bundle_flags,
    connection_flags,
    job_argument,
    json_flag,
    prebuilt_bundle_flag,
    project_flags,
    run_flags,
    start_flags,
)
from rayjob.cli.history import find_history_entry
from rayjob.cli.job_runner import run_job
from rayjob.cli.job_selection import PARTIAL_ID_HELP, store_flag
from rayjob.cli.options import RequestOptions, StartOptions, parse_json_object, pass_options

if TYPE_CHECKING:
    from rayjob.config.loader import Request


@click.command("submit", cls=ArgvCommand, short_help="Build, upload, run and follow a job.")
@job_argument
@click.argument("extra_args", nargs=-1, metavar="")
@project_flags
@connection_flags
@bundle_flags
@prebuilt_bundle_flag
@run_flags
@start_flags
@click.option("--watch", is_flag=True, help="Run the job again at each save.")
@click.option(
    "--sweep",
    multiple=True,
    metavar="NAME=V1,V2",
    help="Run once for each value of {NAME} in ARGS.",
)
@click.option(
    "--max-concurrent", type=int, metavar="N", help="How many points run at once; default: 4."
)
@click.option("--working-dir", type=PATH, metavar="DIR", help="As in `ray job submit`.")
@click.option(
    "--runtime-env", "runtime_env_path", type=PATH, metavar="YAML", help="As in `ray job submit`."
)
@click.option("--runtime-env-json", metavar="JSON", help="As in `ray job submit`.")
@json_flag
@pass_options(options=RequestOptions, start=StartOptions)
def submit_job(
    options: RequestOptions,
    start: StartOptions,
    extra_args: Sequence[str],
    bundle_path: Path | None,
    runtime_env_path: Path | None,
    runtime_env_json: str | None,
    watch: bool,
    as_json: bool,
) -> int:
    """Build, check, upload, run and follow a job.

    ARGS are the command. After a JOB, or if they start with an option, key=value or ~key, they
    are appended to the entrypoint. JOB may be a script, which runs as with `uv run`.

    \b
    Examples:
      rayjob submit
      rayjob submit evaluate --cluster prod -- --split test
      rayjob submit job.py -- --epochs 3
      rayjob submit --address http://head:8265 -- python main.py
      rayjob submit train --sweep lr=0.1,0.01 --retries 2 -- --lr '{lr}'
      rayjob submit --bundle dist/app-1.0.rayjob --no-wait
    """
    options = _apply_extra_args(options, extra_args)
    request = _create_request(options, runtime_env_path, runtime_env_json)
    options = replace(options, working_dir=request.working_dir)
    if watch:
        from rayjob.cli.watch import watch_job

        watch_job(request, bundle_path, start, options, as_json)
    from rayjob.bundle.model import Bundle
    from rayjob.submission import submit_request

    bundle = Bundle.open(bundle_path) if bundle_path else None
    return run_job(partial(submit_request, request, bundle), start, options, as_json)


@click.command("rerun", cls=ArgvCommand, short_help="Run a past job again.", epilog=PARTIAL_ID_HELP)
@click.argument("partial_id", metavar="[ID]", type=JOB_ID, required=False)
@project_flags
@connection_flags
@store_flag
@run_flags
@start_flags
@click.option("--resume", is_flag=True, help="Start with the results of the original.")
@json_flag
@pass_options(options=RequestOptions, start=StartOptions)
def rerun_job(
    options: RequestOptions,
    start: StartOptions,
    partial_id: str | None,
    resume: bool,
    as_json: bool,
) -> int:
    """Submit a past job's bundle, command and settings as a new job, on the same cluster.

    Flags override or extend the settings. ARGS replace the command; if they start with an option
    or key=value, they are appended to it.

    \b
    Examples:
      rayjob rerun
      rayjob rerun 3fa2 --env SEED=2 -- --epochs 20
      rayjob rerun 3fa2 --cluster prod
      rayjob rerun 3fa2 --resume
    """
    from rayjob.history.rerun import create_rerun_request
    from rayjob.submission import submit_rerun

    entry = find_history_entry(partial_id, options)
    rerun = create_rerun_request(entry, options.to_request(), resume=resume)
    console.print_row("rerun", f"of {entry.id}")
    if not options.cluster and not options.address:
        # Suggested commands must select the job's cluster, which may not be the default.
        cluster_name = entry.record.cluster
        address = None if cluster_name else rerun.config.settings.address
        options = replace(options, cluster=cluster_name, address=address)
    return run_job(partial(submit_rerun, rerun), start, options, as_json)


def _apply_extra_args(options: RequestOptions, extra_args: Sequence[str]) -> RequestOptions:
    """Interpret positional arguments after the first: a script's arguments, or a command."""
    if not extra_args or options.job is None:
        return options
    if options.job.endswith(".py"):
        return replace(options, argv=(*extra_args, *options.argv))
    if options.argv:
        raise click.UsageError("pass at most one JOB, and put the command after `--`")
    return replace(options, job=None, argv=(options.job, *extra_args))


def _create_request(
    options: RequestOptions, yaml_path: Path | None, json_text: str | None
) -> "Request":
    """Create the request of `options`, on top of --runtime-env or --runtime-env-json."""
    if not yaml_path and not json_text:
        return options.to_request()
    from rayjob.config.readers import read_yaml
    from rayjob.config.runtime_env import convert_runtime_env

    if yaml_path and json_text:
        raise click.UsageError("pass --runtime-env or --runtime-env-json, not both")
    origin = str(yaml_path or "--runtime-env-json")
    fields = read_yaml(yaml_path) if yaml_path else parse_json_object(str(json_text), origin)
    base = convert_runtime_env(fields, origin, options.working_dir)
    request = options.to_request(base.flags)
    return replace(
        request, working_dir=base.working_dir, excludes=base.excludes, modules=base.modules
    )
