"""Converts the arguments of the Python API's calls.

`Job.rerun` uses this module, so it identifies a `Job` by its `id` and not by its class.
"""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rayjob.cluster.dashboard import Dashboard
from rayjob.config.loader import Request
from rayjob.errors import ConfigError

if TYPE_CHECKING:
    from rayjob.client import Cluster, Job


def get_dashboard(cluster: "str | Cluster | None") -> Dashboard | None:
    """Return the open connection in an API call's `cluster` argument, if it has one."""
    return getattr(cluster, "_dashboard", None)


def create_request(
    *,
    job: str | None = None,
    args: Sequence[str] = (),
    project: str | Path | None,
    package: str | None = None,
    cluster: "str | Cluster | None",
    address: str | None,
    after: "Job | str | Sequence[Job | str]" = (),
    settings: Mapping[str, Any],
) -> Request:
    """Convert the arguments of an API call to a `Request`."""
    if cluster is not None and not isinstance(cluster, str):
        dashboard = cluster._dashboard
        cluster = dashboard.name
        address = None if dashboard.name else dashboard.address
    if isinstance(after, str) or not isinstance(after, Iterable):
        after = [after]
    project_directory = Path(project).absolute() if project else None
    if isinstance(settings.get("inputs"), list | tuple):
        settings = {**settings, "inputs": [_format_input(item) for item in settings["inputs"]]}
    return Request(
        job=job,
        args=args,
        project=project_directory,
        package=package,
        cluster=cluster,
        address=address,
        flags={name.replace("_", "-"): value for name, value in settings.items()},
        flags_directory=project_directory or Path.cwd(),
        after=[_get_job_id(item) for item in after],
    )


def _get_job_id(job: "Job | str") -> str:
    job_id = getattr(job, "id", job)
    if not isinstance(job_id, str) or not job_id.strip():
        raise ConfigError(f"{job!r} is neither a Job nor a job's ID", "pass one of those")
    return job_id


def _format_input(item: object) -> object:
    """Convert `(JOB, PATH)` or `(JOB, PATH, TARGET)` to the text that `inputs` takes."""
    if hasattr(item, "id"):
        raise ConfigError(f"the input {item!r} has no path", 'write inputs=[(job, "PATH")]')
    if isinstance(item, tuple | list) and item:
        return ":".join([_get_job_id(item[0]), *map(str, item[1:])])
    return item
