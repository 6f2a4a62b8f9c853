"""The commands that read a bundle or the history: `inspect`, `diff` and `checkout`."""

import json
import os
import shlex
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from rayjob.cli import console
from rayjob.cli.flags import JOB_ID, PATH, cluster_flags, json_flag, project_flags
from rayjob.cli.job_selection import list_project_names
from rayjob.cli.options import RequestOptions, pass_options
from rayjob.progress import escape_unprintable, format_size

if TYPE_CHECKING:
    from rayjob.bundle.model import Bundle
    from rayjob.history.diff import Change, Difference
    from rayjob.history.record import HistoryEntry, SubmissionRecord
    from rayjob.protocol.environment import Environment, Pin


@click.command("inspect", short_help="Show the contents of a bundle or a past job.")
@click.argument("path_or_id", metavar="[FILE|ID]", required=False)
@project_flags
@cluster_flags
@json_flag
@pass_options(options=RequestOptions)
def inspect_bundle(options: RequestOptions, path_or_id: str | None, as_json: bool) -> None:
    """Verify a bundle, and show its origin, packages and files.

    For a job, show its command and settings too. The default is your newest job of this project.
    """
    from rayjob.bundle.model import Bundle

    source = _open_bundle_or_entry(path_or_id, options)
    if isinstance(source, Bundle):
        bundle = source
        record = None
        size = Path(path_or_id or "").stat().st_size
    else:
        bundle = source.bundle
        record = source.record
        size = bundle.size

    if as_json:
        submitted = _convert_record_to_json(record) if record else None
        console.print_json({**_convert_bundle_to_json(bundle, size), "submitted": submitted})
        return
    lines = list(_format_record(record)) if record else []
    lines += _format_bundle(bundle, size)
    click.echo("\n".join(escape_unprintable(line) for line in lines))


@click.command("diff", short_help="Show what differs between two jobs or bundles.")
@click.argument("old_name", metavar="A")
@click.argument("new_name", metavar="B")
@click.option("-p", "--patch", is_flag=True, help="Show the changed lines of text files too.")
@project_flags
@cluster_flags
@json_flag
@pass_options(options=RequestOptions)
def show_diff(
    options: RequestOptions, old_name: str, new_name: str, patch: bool, as_json: bool
) -> None:
    """Compare command, settings, packages and files. A and B are job IDs or .rayjob files."""
    from rayjob.history.diff import compute_difference, create_patch

    old = _open_bundle_or_entry(old_name, options)
    new = _open_bundle_or_entry(new_name, options)
    difference = compute_difference(old, new)
    patches = {}
    if patch:
        patches = {change.name: create_patch(old, new, change.name) for change in difference.files}

    if as_json:
        console.print_json(asdict(difference) | ({"patches": patches} if patch else {}))
        return
    click.echo("\n".join(_format_difference(difference)) or "no differences")
    for text in patches.values():
        click.echo(f"\n{_escape_patch(text)}", nl=False)


@click.command("checkout", short_help="Unpack a past job as a project.")
@click.argument("partial_id", metavar="ID", type=JOB_ID)
@click.argument("output_directory", metavar="DIR", type=PATH)
@project_flags
@cluster_flags
@json_flag
@pass_options(options=RequestOptions)
def checkout_job(
    options: RequestOptions, partial_id: str, output_directory: Path, as_json: bool
) -> None:
    """Write the files that a job ran with into DIR, which must be new or empty."""
    from rayjob.history.checkout import create_checkout

    entry = find_history_entry(partial_id, options)
    checkout = create_checkout(entry, output_directory)
    directory = str(checkout.folder)
    console.print_row("unpacked", f"{entry.id} into {output_directory}")
    for description in checkout.missing:
        console.print_row("missing", description, "yellow")
    console.print_row("run", f"cd {shlex.quote(directory)} && {shlex.join(checkout.command)}")
    if as_json:
        console.print_json({"id": entry.id, **vars(checkout), "folder": directory})


def find_history_entry(partial_id: str | None, options: RequestOptions) -> "HistoryEntry":
    """Return the entry that `partial_id` selects, or else the user's newest of this project."""
    from rayjob.config.layers import LOCAL_CLUSTER, ConfigSources
    from rayjob.config.loader import Request, load_config
    from rayjob.history import lookup
    from rayjob.history.rerun import list_store_urls

    get_store_urls = partial(list_store_urls, options.to_request())
    if partial_id is not None:
        return lookup.find_entry(partial_id, get_store_urls)
    # Only the project matters here, so select a cluster that always exists.
    request = Request(project=options.project, package=options.package, cluster=LOCAL_CLUSTER)
    config = load_config(request, lambda *_: ConfigSources())
    return lookup.find_latest_entry(list_project_names(config), get_store_urls)


def _open_bundle_or_entry(name: str | None, options: RequestOptions) -> "Bundle | HistoryEntry":
    """Open `name` as a bundle if it looks like a path, or else look it up as a job ID."""
    from rayjob.bundle.model import BUNDLE_SUFFIX, Bundle

    if name and (os.path.isfile(name) or "/" in name or name.endswith(BUNDLE_SUFFIX)):
        return Bundle.open(name)
    return find_history_entry(name, options)


def _convert_record_to_json(record: "SubmissionRecord") -> dict[str, Any]:
    return {
        "id": record.plan.id,
        "command": record.plan.spec.command,
        "cluster": _get_cluster_label(record),
        "secrets": record.plan.secret_names,
        "settings": record.settings,
    }


def _convert_bundle_to_json(bundle: "Bundle", size: int) -> dict[str, Any]:
    from rayjob.bundle.archive import FORMAT_VERSION
    from rayjob.protocol import codec

    document = {
        "format": FORMAT_VERSION,
        "digest": bundle.digest,
        "size": size,
        **codec.to_plain(bundle.manifest, keep_defaults=True),
        **codec.to_plain(bundle.settings, keep_defaults=True),
        **_convert_environment_to_json(bundle.environment),
    }
    del document["settings"]  # Its keys are at the top level.
    document["environments"] = {
        name: _convert_environment_to_json(environment)
        for name, environment in bundle.environments.items()
    }
    return document | _group_entry_sizes(bundle)


def _convert_environment_to_json(environment: "Environment") -> dict[str, Any]:
    from rayjob.protocol import codec

    pins = [
        {
            "name": pin.name,
            "version": pin.version,
            "marker": pin.marker,
            "carried": _is_vendored(pin),
        }
        for pin in environment.pins
    ]
    return {**codec.to_plain(environment, keep_defaults=True), "pins": pins}


def _format_record(record: "SubmissionRecord") -> Iterator[str]:
    from rayjob.history.diff import flatten_settings

    yield f"job {record.plan.id}"
    yield f"  command  {record.plan.display_command}"
    yield f"  cluster  {_get_cluster_label(record)}"
    yield f"  secrets  {', '.join(record.plan.secret_names) or 'none'}"
    for key, value in flatten_settings(record.settings):
        yield f"  {key} = {json.dumps(value, ensure_ascii=False)}"
    yield ""


def _format_bundle(bundle: "Bundle", size: int) -> Iterator[str]:
    manifest = bundle.manifest
    dirty_suffix = " with changes" if manifest.dirty else ""
    yield f"{manifest.name} {manifest.version}, {format_size(size)}"
    yield f"  commit  {manifest.commit or 'none'}{dirty_suffix}"
    yield f"  digest  {bundle.digest}"
    yield f"  Python  {bundle.environment.requires_python}"
    yield f"  Ray     {manifest.ray_version or 'any'}"
    yield f"  jobs    {', '.join(manifest.settings.jobs) or 'none'}"

    yield from _format_environment(bundle.environment, "locked packages")
    for name, environment in bundle.environments.items():
        yield from _format_environment(environment, f"locked packages of the environment {name}")

    for group, sizes in _group_entry_sizes(bundle).items():
        if sizes:
            yield ""
            yield f"{group} ({len(sizes)})"
        for name, entry_size in sizes.items():
            yield f"  {format_size(entry_size):>7}  {name}"


def _format_environment(environment: "Environment", title: str) -> Iterator[str]:
    yield ""
    yield f"{title} ({len(environment.pins)})"
    for pin in environment.pins:
        marker = f"; {pin.marker}" if pin.marker else ""
        location = " (in the bundle)" if _is_vendored(pin) else ""
        yield f"  {pin.name}=={pin.version}{marker}{location}"
    if environment.provided:
        yield ""
        yield f"provided by the nodes: {', '.join(pin.name for pin in environment.provided)}"


def _get_cluster_label(record: "SubmissionRecord") -> str | None:
    """Return the name of the job's cluster, or else its address."""
    return record.cluster or record.connection.get("address")


def _is_vendored(pin: "Pin") -> bool:
    return any(file.path for file in pin.files)


def _group_entry_sizes(bundle: "Bundle") -> dict[str, dict[str, int]]:
    """Return the size of each entry, grouped by its top-level directory in the bundle."""
    groups: dict[str, dict[str, int]] = {"wheels": {}, "sources": {}, "files": {}}
    for path, blob in bundle.entries.items():
        group, _, name = path.partition("/")
        groups.setdefault(group, {})[name] = blob.size
    return groups


def _format_difference(difference: "Difference") -> Iterator[str]:
    for section, changes in vars(difference).items():
        if changes:
            yield section
        for change in changes:
            yield _format_change(change, show_values=section not in ("files", "wheels"))


def _format_change(change: "Change", show_values: bool) -> str:
    if change.a is None:
        sign = console.style_text("+", "green", for_stdout=True)
    elif change.b is None:
        sign = console.style_text("-", "red", for_stdout=True)
    else:
        sign = console.style_text("~", "yellow", for_stdout=True)

    text = change.name
    if show_values:
        values = [_format_value(value) for value in (change.a, change.b) if value is not None]
        text += f"  {' -> '.join(values)}"
    return f"  {sign} {console.escape_lines(text)}"


def _format_value(value: object) -> str:
    return value if value and isinstance(value, str) else json.dumps(value)


def _escape_patch(text: str) -> str:
    """Escape control characters, but preserve tabs so that the patch still applies."""
    return "\t".join(console.escape_lines(segment) for segment in text.split("\t"))
