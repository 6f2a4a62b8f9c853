"""The functions of the Python API."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from rayjob.arguments import create_request, get_dashboard
from rayjob.bundle.builder import build_bundle
from rayjob.bundle.model import Bundle
from rayjob.client import Cluster, Job, Sweep, create_submitted_job
from rayjob.config.loader import Request, load_build_config, load_config
from rayjob.config.sweep import create_sweep
from rayjob.submission import SubmitOptions, adapt_to_cluster, open_dashboard, submit_request


def connect(
    cluster: str | None = None,
    *,
    address: str | None = None,
    project: str | Path | None = None,
    package: str | None = None,
    **settings: Any,
) -> Cluster:
    """Open a connection for several jobs to share.

    `cluster="local"` starts a Ray cluster on this machine, which `Cluster.close` shuts down.
    """
    request = create_request(
        project=project, package=package, cluster=cluster, address=address, settings=settings
    )
    return Cluster(open_dashboard(load_config(request)))


def build(
    job: str | None = None,
    *,
    project: str | Path | None = None,
    package: str | None = None,
    cluster: str | Cluster | None = None,
    address: str | None = None,
    **settings: Any,
) -> Bundle:
    """Build the bundle that `uv build` would write; `Bundle.write` saves it.

    `settings` are those of `[tool.rayjob]`, with underscores: `extras=["gpu"]`. Paths in them
    are relative to `project`. No connection is opened. If `cluster` comes from `connect`, the
    bundle is built for that cluster's Ray and Python versions.
    """
    request = create_request(
        job=job,
        project=project,
        package=package,
        cluster=cluster,
        address=address,
        settings=settings,
    )
    config = load_build_config(request)
    dashboard = get_dashboard(cluster)
    if dashboard is None:
        return build_bundle(config, include_regular_wheels=True)
    config, target = adapt_to_cluster(config, dashboard)
    return build_bundle(config, target, include_regular_wheels=True)


def submit(
    job: str | None = None,
    *,
    args: Sequence[str] = (),
    bundle: Bundle | str | Path | None = None,
    project: str | Path | None = None,
    package: str | None = None,
    cluster: str | Cluster | None = None,
    address: str | None = None,
    submission_id: str | None = None,
    after: Job | str | Sequence[Job | str] = (),
    **settings: Any,
) -> Job:
    """Start a job, and return once the cluster has accepted it.

    `args` are appended to the entrypoint, which `entrypoint=` replaces like any other setting.
    The job waits on the cluster for the jobs in `after`, and for those in `inputs`, whose items
    may be `(job, "PATH")` or `(job, "PATH", "TARGET")`.
    """
    request = create_request(
        job=job,
        args=args,
        project=project,
        package=package,
        cluster=cluster,
        address=address,
        after=after,
        settings=settings,
    )
    return _submit_request(request, bundle, cluster, submission_id)


def submit_sweep(
    job: str | None = None,
    *,
    parameters: Mapping[str, Iterable[object]],
    max_concurrent: int | None = None,
    args: Sequence[str] = (),
    bundle: Bundle | str | Path | None = None,
    project: str | Path | None = None,
    package: str | None = None,
    cluster: str | Cluster | None = None,
    address: str | None = None,
    submission_id: str | None = None,
    after: Job | str | Sequence[Job | str] = (),
    **settings: Any,
) -> Sweep:
    """Start a job for each combination of the values in `parameters`, as `submit` would.

    Each `{NAME}` in the command's arguments is replaced by the `str` of a value.
    """
    request = create_request(
        job=job,
        args=args,
        project=project,
        package=package,
        cluster=cluster,
        address=address,
        after=after,
        settings=settings,
    )
    request = replace(request, sweep=create_sweep(parameters, max_concurrent))
    return cast(Sweep, _submit_request(request, bundle, cluster, submission_id))


def _submit_request(
    request: Request,
    bundle: Bundle | str | Path | None,
    cluster: str | Cluster | None,
    submission_id: str | None,
) -> Job:
    if isinstance(bundle, str | Path):
        bundle = Bundle.open(bundle)
    dashboard = get_dashboard(cluster)
    submission = submit_request(request, bundle, SubmitOptions(dashboard, submission_id))
    return create_submitted_job(submission, owns_connection=dashboard is None)
