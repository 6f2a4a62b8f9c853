"""Prints the summary of a submission before its job starts."""

from typing import TYPE_CHECKING

from rayjob.cli import console
from rayjob.errors import remove_credentials
from rayjob.progress import format_names, format_size

if TYPE_CHECKING:
    from rayjob.submission import Submission

_MAX_LISTED_SECRETS = 8
_MAX_COMMAND_WIDTH = 200


def print_summary(submission: "Submission", verbose: bool) -> None:
    """Print what is about to run, and where."""
    config = submission.config
    dashboard = submission.dashboard
    cluster_name = config.cluster.name or remove_credentials(dashboard.address)
    cluster = f"{cluster_name} ({config.cluster.reason})"

    if verbose:
        _print_bundle_summary(submission)
        versions = f"Ray {dashboard.ray_version}, Python {dashboard.python_version}"
        console.print_row("cluster", f"{cluster}: {versions}")
        if config.settings.image:
            console.print_row("image", config.settings.image)

    uses_uv_hook = config.settings.uv_run_runtime_env
    if verbose or uses_uv_hook:
        layers = config.layers.find_layers("uv-run-runtime-env")
        origin = layers[0].origin if layers else "default"
        variable = f"RAY_ENABLE_UV_RUN_RUNTIME_ENV={int(uses_uv_hook)}"
        console.print_row("workers", f"{variable} ({origin})")

    command = submission.plan.display_command
    if not verbose and len(command) > _MAX_COMMAND_WIDTH:
        command = f"{command[:_MAX_COMMAND_WIDTH]}…"
    console.print_row("running", f"{command} on {cluster}")
    _print_queue_summary(submission)
    _print_secrets_summary(submission, verbose)


def _print_queue_summary(submission: "Submission") -> None:
    """Print what the job waits for and starts with, and a sweep's point count."""
    from rayjob.protocol.job_record import TAG_PREFIX

    plan = submission.plan
    queue = plan.spec.queue
    if queue and queue.sweep:
        point_count = len(queue.sweep.indexes)
        points = "1 point" if point_count == 1 else f"{point_count:,} points"
        console.print_row("sweep", f"{points}, {queue.sweep.max_concurrent} at a time")
    if queue and queue.dependencies:
        console.print_row("after", ", ".join(each.job_id for each in queue.dependencies))
    for line in plan.metadata.get(f"{TAG_PREFIX}inputs", "").splitlines():
        console.print_row("input", line)


def _print_bundle_summary(submission: "Submission") -> None:
    from rayjob.protocol.uploads import FILES_PREFIX

    bundle = submission.bundle
    manifest = bundle.manifest
    project = f"{manifest.name} {manifest.version}"
    if manifest.commit:
        project += f" at {manifest.commit[:8]}"
        if manifest.dirty:
            project += " with changes"
    console.print_row("project", project)

    environment = bundle.environment
    packages = f"{len(environment.pins)} locked and {len(environment.packages)} local packages"
    file_count = sum(path.startswith(FILES_PREFIX) for path in bundle.entries)
    console.print_row("bundle", f"{packages}, {file_count} files, {format_size(bundle.size)}")


def _print_secrets_summary(submission: "Submission", verbose: bool) -> None:
    """Print the secrets that the job gets, and the files that were excluded as secrets."""
    secret_names = submission.plan.secret_names
    excluded = [name for name in submission.bundle.excluded_secrets if name not in secret_names]
    if verbose or len(excluded) <= _MAX_LISTED_SECRETS:
        excluded_text = ", ".join(excluded)
    else:
        excluded_text = f"{format_names(excluded, _MAX_LISTED_SECRETS)} (-v lists them)"

    excluded_text += "; to send one, use `env-file`, `secret-files` or `additional-files`"
    if secret_names:
        suffix = f"; excluded: {excluded_text}" if excluded else ""
        console.print_row("secrets", ", ".join(secret_names) + suffix)
    elif excluded:
        console.print_row("excluded", f"possible secrets: {excluded_text}")
