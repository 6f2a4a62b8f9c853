"""The declarations of the flags and arguments that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from rayjob.cli import console
from rayjob.errors import RayjobError

CommandCallback = Callable[..., Any]
Decorator = Callable[[CommandCallback], CommandCallback]


def combine_decorators(*decorators: Decorator) -> Decorator:
    """Return one decorator that is equivalent to stacking `decorators`, first on top."""

    def decorate(callback: CommandCallback) -> CommandCallback:
        for decorator in reversed(decorators):
            callback = decorator(callback)
        return callback

    return decorate


class ArgvCommand(click.Command):
    """A command that receives the arguments after `--` unparsed, as `argv`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        separator_index = args.index("--") if "--" in args else len(args)
        remaining = super().parse_args(ctx, args[:separator_index])
        ctx.params["argv"] = tuple(args[separator_index + 1 :])
        return remaining

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "[-- ARGS]"]


def _parse_job_id(text: str) -> str:
    if not text.strip():
        raise click.BadParameter("a job ID cannot be empty; is a shell variable unset?")
    return text


def _complete_name(ctx: click.Context, parameter: click.Parameter, prefix: str) -> list[str]:
    """Return the shell completions of JOB or --cluster."""
    from rayjob.config.loader import Request, load_config

    try:
        config = load_config(Request(project=ctx.params.get("project")))
    except RayjobError:
        return []
    names = [*config.sources.jobs] if parameter.name == "job" else config.cluster_names
    return [name for name in names if name.startswith(prefix)]


def _apply_json_flag(_ctx: click.Context, _parameter: click.Parameter, as_json: bool) -> bool:
    if as_json:
        console.enable_json_errors()
    return as_json


def _apply_verbose_flag(_ctx: click.Context, _parameter: click.Parameter, count: int) -> None:
    console.verbose = count > 0


PATH = click.Path(path_type=Path)
JOB_ID = click.types.FuncParamType(_parse_job_id)

job_argument = click.argument("job", required=False, shell_complete=_complete_name)
json_flag = click.option(
    "--json", "as_json", is_flag=True, callback=_apply_json_flag, help="Print one JSON value."
)
prebuilt_bundle_flag = click.option(
    "--bundle", "bundle_path", type=PATH, metavar="FILE", help="Use this bundle; build nothing."
)
project_flags = combine_decorators(
    click.option(
        "--project", type=PATH, metavar="DIR", help="The project; default: the enclosing one."
    ),
    click.option("--package", metavar="NAME", help="A member of the workspace."),
)
cluster_flags = combine_decorators(
    click.option(
        "--cluster",
        metavar="NAME",
        shell_complete=_complete_name,
        help="A configured cluster, or `local`.",
    ),
    click.option("--address", metavar="URL", help="A Ray dashboard, instead of --cluster."),
)
connection_flags = combine_decorators(
    cluster_flags,
    click.option("--headers", metavar="JSON", help="HTTP headers to send."),
    click.option("--verify", metavar="BOOL|CA", help="Verify TLS certificates, or a CA's path."),
    # Accepted and ignored, for compatibility with `ray job`.
    click.option("--log-style", hidden=True, expose_value=False),
    click.option("--log-color", hidden=True, expose_value=False),
    click.option(
        "-v",
        "--verbose",
        count=True,
        expose_value=False,
        callback=_apply_verbose_flag,
        help="Print more detail.",
    ),
)
bundle_flags = combine_decorators(
    click.option(
        "--extra", "extras", multiple=True, metavar="NAME", help="An extra; replaces `extras`."
    ),
    click.option(
        "--group", "groups", multiple=True, metavar="NAME", help="A group; replaces `groups`."
    ),
    click.option(
        "--with",
        "packages",
        multiple=True,
        metavar="REQ",
        help="A requirement; replaces `packages`.",
    ),
    click.option(
        "--file",
        "files",
        multiple=True,
        metavar="SRC[:TARGET]",
        help="Include this file or directory.",
    ),
    click.option("--ray-version", metavar="X.Y.Z", help="The cluster's Ray version."),
)
run_flags = combine_decorators(
    click.option("--env", multiple=True, metavar="K=V", help="Set an environment variable."),
    click.option(
        "--secret",
        "secrets",
        multiple=True,
        metavar="NAME",
        help="Send this environment variable as a secret.",
    ),
    click.option(
        "--num-cpus", "--entrypoint-num-cpus", type=float, metavar="N", help="CPUs for the driver."
    ),
    click.option(
        "--num-gpus", "--entrypoint-num-gpus", type=float, metavar="N", help="GPUs for the driver."
    ),
    click.option("--memory", "--entrypoint-memory", metavar="SIZE", help="Memory for the driver."),
    click.option(
        "--resources",
        "--entrypoint-resources",
        metavar="JSON",
        help="Custom resources for the driver.",
    ),
    click.option(
        "--labels",
        "--entrypoint-label-selector",
        metavar="JSON",
        help="Labels that the driver's node must have.",
    ),
    click.option(
        "--metadata",
        "--metadata-json",
        multiple=True,
        metavar="K=V|JSON",
        help="Add metadata to the job's record.",
    ),
    click.option("--timeout", metavar="TIME", help="How long the command may run: 600, 90m, 4h."),
    click.option(
        "--output",
        "outputs",
        multiple=True,
        metavar="PATTERN",
        help="Collect and download these files.",
    ),
    click.option(
        "--input",
        "inputs",
        multiple=True,
        metavar="JOB:PATH[:TARGET]",
        help="Start with this result of another job.",
    ),
)
start_flags = combine_decorators(
    click.option(
        "-i",
        "--interactive",
        is_flag=True,
        help="Forward stdin, with a pseudo-terminal if it is a terminal.",
    ),
    click.option("--wait/--no-wait", default=None, help="Follow the job, or return once accepted."),
    click.option(
        "--submission-id", "--job-id", metavar="ID", help="The job's ID; attach if it exists."
    ),
    click.option("--start-timeout", type=float, metavar="S", help="Seconds to wait for resources."),
    click.option("--retries", type=int, metavar="N", help="More attempts if the job fails."),
    click.option(
        "--after",
        type=JOB_ID,
        multiple=True,
        metavar="ID",
        help="Wait for this job to succeed.",
    ),
    click.option("--dry-run", is_flag=True, help="Print the plan; send nothing."),
)
filter_flags = combine_decorators(
    click.option("--mine", is_flag=True, help="Only jobs that you submitted."),
    click.option(
        "--status", "statuses", multiple=True, metavar="S", help="Only jobs with this status."
    ),
    click.option(
        "--metadata",
        "required_metadata",
        multiple=True,
        metavar="K=V",
        help="Only jobs with this metadata.",
    ),
)
