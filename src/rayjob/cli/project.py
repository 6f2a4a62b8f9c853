"""The commands on a project: `init`, `build`, `doctor`, `config` and `manifest`."""

import json
import shlex
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from rayjob.cli import console
from rayjob.cli.flags import (
    PATH,
    ArgvCommand,
    bundle_flags,
    cluster_flags,
    connection_flags,
    job_argument,
    json_flag,
    prebuilt_bundle_flag,
    project_flags,
    run_flags,
)
from rayjob.cli.options import RequestOptions, pass_options
from rayjob.errors import remove_credentials
from rayjob.progress import log

if TYPE_CHECKING:
    from rayjob.config.layers import Layers
    from rayjob.config.loader import Config
    from rayjob.doctor import Finding

_LEVEL_COLORS = {"ok": "green", "warning": "yellow", "error": "red"}
_LEVEL_WIDTH = len("warning")
_HOOK_NOTE = """\
where rayjob is installed, `uv build` now also writes a .rayjob file to dist/
`twine upload dist/*` rejects that file: use `dist/*.whl dist/*.tar.gz`, or `uv publish`
commit .rayjob-tools/, and copy it into any image that installs the project"""

_SettingRow = tuple[str, Any, str]
"""A setting's key, its value, and the source of that value."""


@click.command("init", short_help="Set a uv project up for rayjob.")
@click.option("--address", metavar="URL", help="Your cluster; default: a temporary local one.")
@click.option("--entrypoint", metavar="COMMAND", help="Default: inferred from the project.")
@click.option("--from-ado", type=PATH, metavar="FILE", help="Convert ado's context file.")
@click.option("--hook/--no-hook", default=None, help="Make `uv build` write the bundle too.")
@click.option("--dependency", is_flag=True, help="Add this rayjob to the project's lock.")
@click.option("--remove", is_flag=True, help="Undo --hook, --dependency, or by default both.")
@project_flags
@json_flag
def init_project(
    address: str | None,
    entrypoint: str | None,
    from_ado: Path | None,
    hook: bool | None,
    dependency: bool,
    remove: bool,
    project: Path | None,
    package: str | None,
    as_json: bool,
) -> None:
    """Add [tool.rayjob] to a project.

    Existing settings are preserved, with their comments and layout. If the project has the build
    hook or the dependency, they are updated to this rayjob. No locked version changes.

    \b
    Examples:
      rayjob init
      rayjob init --address http://head:8265
      rayjob init --hook
      rayjob init --from-ado context.yaml
    """
    from rayjob.cluster.python_support import find_missing_ray
    from rayjob.config.loader import Request, load_config
    from rayjob.init.setup import InitOptions, apply_setup, plan_setup

    if remove and (address or entrypoint or from_ado or hook is False):
        raise click.UsageError("--remove takes only --hook, --dependency, --project and --package")
    options = InitOptions(address, entrypoint, from_ado, hook, dependency, remove)
    setup = plan_setup(project or Path(), package, options)
    changes = apply_setup(setup)
    missing_ray = None if remove else find_missing_ray(setup.config)
    if missing_ray:
        log.warning("%s", missing_ray)
    if as_json:
        console.print_json({"changes": changes})
        return
    for change in changes:
        console.print_row("changed", change, "green")
    if not changes:
        text = "there is nothing to remove" if remove else "the project is set up already"
        console.print_row("unchanged", text)
    if remove:
        console.print_row("kept", "your settings in [tool.rayjob]")
        return

    if hook:
        console.print_row("hook", _HOOK_NOTE)
    config = load_config(Request(project=project or Path(), package=package))
    project_args = ["--project", str(project)] if project else []
    if not config.project.lock_path.exists():
        console.print_row("next", shlex.join(["uv", "lock", *project_args]))
    argv = ["uv", "run", *project_args] if setup.updates_lock else []
    argv += ["rayjob", "submit", *project_args]
    if package:
        argv += ["--package", package]
    if setup.cluster_name not in (None, config.cluster_name):
        argv += ["--cluster", str(setup.cluster_name)]
    if not config.settings.command:
        argv += ["JOB"] if config.sources.jobs else ["--", "COMMAND"]
    console.print_row("next", shlex.join(argv))


@click.command("build", short_help="Write the bundle that `uv build` writes.")
@job_argument
@click.option(
    "-o", "--out-dir", "output_directory", type=PATH, metavar="DIR", help="Default: dist/."
)
@project_flags
@cluster_flags
@bundle_flags
@json_flag
@pass_options(options=RequestOptions)
def write_bundle(options: RequestOptions, output_directory: Path | None, as_json: bool) -> None:
    """Write the bundle that `uv build` writes, for any build backend, and print its path.

    \b
    Examples:
      rayjob build
      rayjob build job.py
      rayjob build evaluate --cluster prod -o out
    """
    from rayjob.bundle.builder import build_bundle
    from rayjob.config.loader import load_build_config

    config = load_build_config(options.to_request())
    bundle = build_bundle(config, include_regular_wheels=True)
    base_directory = config.project.start_directory or config.project.root.directory
    path = bundle.write(output_directory or base_directory / "dist")
    if as_json:
        console.print_json({"path": str(path), "digest": bundle.digest, "size": bundle.size})
    else:
        click.echo(path)


@click.command("doctor", short_help="Check config, lock, connection and nodes.")
@job_argument
@project_flags
@connection_flags
@json_flag
@pass_options(options=RequestOptions)
def run_doctor(options: RequestOptions, as_json: bool) -> int:
    """Check the config, the lock, the connection and each node. Exits 1 on any error."""
    from rayjob.doctor import run_checks

    findings = []
    for finding in run_checks(options.to_request()):
        findings.append(finding)
        if not as_json:
            _print_finding(finding)
    if as_json:
        console.print_json([asdict(finding) for finding in findings])
    return 1 if any(finding.level == "error" for finding in findings) else 0


@click.command("config", short_help="Show the merged settings and their sources.")
@job_argument
@project_flags
@cluster_flags
@click.option("--all", "show_defaults", is_flag=True, help="Show defaults too.")
@click.option(
    "--schema", "show_schema", is_flag=True, help="Print the JSON Schema of [tool.rayjob]."
)
@json_flag
@pass_options(options=RequestOptions)
def show_config(
    options: RequestOptions, show_defaults: bool, show_schema: bool, as_json: bool
) -> None:
    """Show the merged settings, and the source of each."""
    from rayjob.config.loader import load_config
    from rayjob.config.model import ToolSettings, create_json_schema

    if show_schema:
        click.echo(json.dumps(create_json_schema(ToolSettings), indent=2))
        return

    config = load_config(options.to_request())
    rows = list(_list_configured_settings(config.layers))
    if show_defaults or as_json:
        rows += _list_default_settings(config)
    if as_json:
        console.print_json(_convert_config_to_json(config, rows))
        return

    cluster = config.optional_cluster
    if cluster:
        header = f"# cluster: {cluster.name or cluster.address} ({cluster.reason})"
        click.echo(remove_credentials(header))
    for key, value, source in rows:
        comment = console.style_text(f"# {source}", dim=True, for_stdout=True)
        click.echo(f"{key} = {json.dumps(value, ensure_ascii=False)}  {comment}")


@click.command(
    "manifest", cls=ArgvCommand, short_help="Upload to the store; print a KubeRay manifest."
)
@job_argument
@click.option("--ray-cluster", metavar="NAME", help="An existing RayCluster to run on.")
@click.option("--template", type=PATH, metavar="YAML", help="A RayJob to merge into.")
@click.option("--schedule", metavar="CRON", help="Print a RayCronJob with this schedule.")
@click.option("--time-zone", metavar="NAME", help="The schedule's; default: the operator's.")
@click.option("--name", help="The resource's name; default: one derived from the job.")
@click.option("-n", "--namespace", help="The resource's namespace.")
@click.option("--store", metavar="URL", help="An s3:// or gs:// prefix.")
@project_flags
@cluster_flags
@bundle_flags
@prebuilt_bundle_flag
@run_flags
@json_flag
@pass_options(options=RequestOptions)
def print_manifest(
    options: RequestOptions,
    bundle_path: Path | None,
    ray_cluster: str | None,
    template: Path | None,
    name: str | None,
    namespace: str | None,
    schedule: str | None,
    time_zone: str | None,
    as_json: bool,
) -> None:
    """Upload the bundle to the store, and print a KubeRay RayJob that runs it.

    \b
    Examples:
      rayjob manifest --ray-cluster shared | kubectl apply -f -
      rayjob manifest evaluate --template rayjob.yaml --schedule '0 3 * * *'
    """
    from rayjob.bundle.model import Bundle
    from rayjob.kuberay.manifest import create_manifest
    from rayjob.kuberay.resources import ManifestOptions, dump_yaml

    request = options.to_request()
    bundle = Bundle.open(bundle_path) if bundle_path else None
    manifest_options = ManifestOptions(template, ray_cluster, name, namespace, schedule, time_zone)
    manifest = create_manifest(request, bundle, manifest_options)
    if as_json:
        console.print_json(manifest)
    else:
        click.echo(dump_yaml(manifest), nl=False)


def _print_finding(finding: "Finding") -> None:
    color = _LEVEL_COLORS[finding.level]
    level = console.style_text(finding.level.rjust(_LEVEL_WIDTH), color, for_stdout=True)
    text = f"{finding.check}: {finding.detail}"
    if finding.fix:
        text += f"\nfix: {finding.fix}"
    click.echo(f"{level}  {console.indent_continuation(console.escape_lines(text), _LEVEL_WIDTH)}")


def _list_configured_settings(layers: "Layers") -> Iterator[_SettingRow]:
    """Yield a row for each setting, and for each key of a table, which has its own source."""
    for key, value in layers.values.items():
        sources = layers.find_layers(key)
        if not isinstance(value, dict):
            yield key, _redact_value(value), " + ".join(layer.origin for layer in sources)
            continue
        for name, item in value.items():
            source = next(layer for layer in reversed(sources) if name in layer.values[key])
            # A header that does not refer to an environment variable may be a credential.
            is_hidden = key == "headers" and "${" not in item
            yield f"{key}.{name}", "(hidden)" if is_hidden else _redact_value(item), source.origin


def _list_default_settings(config: "Config") -> Iterator[_SettingRow]:
    for key, value in config.settings.to_dict().items():
        if key not in config.layers.values:
            yield key, value, "default"


def _redact_value(value: Any) -> Any:
    """Return `value` as JSON data, without the credentials in its URLs."""
    return json.loads(remove_credentials(json.dumps(value, default=str)))


def _convert_config_to_json(config: "Config", rows: list[_SettingRow]) -> dict[str, Any]:
    project = config.optional_project
    cluster = config.optional_cluster
    return {
        "project": str(project.directory) if project else None,
        "cluster": {"name": cluster.name, "reason": cluster.reason} if cluster else None,
        "settings": {key: {"value": value, "source": source} for key, value, source in rows},
    }
