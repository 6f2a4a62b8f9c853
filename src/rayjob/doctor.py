"""Diagnostics for a project, its connection and the cluster's nodes, with a fix for each fault."""

import os
import re
from collections.abc import Generator, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Literal

from rayjob.bundle.builder import build_bundle
from rayjob.bundle.model import Bundle
from rayjob.bundle.target import Target
from rayjob.cluster.dashboard import Dashboard
from rayjob.cluster.python_support import MissingRayError, find_missing_ray
from rayjob.config.loader import Config, Request, load_config
from rayjob.errors import RayjobError
from rayjob.job.plan import create_base_spec
from rayjob.job.policy import enforce_policies
from rayjob.job.secrets import collect_secrets
from rayjob.job.system_jobs import run_system_job
from rayjob.progress import format_size, report_step
from rayjob.protocol import codec
from rayjob.protocol.events import NodeFailed, NodeReport
from rayjob.protocol.spec import UNSUPPORTED_RAY_VARIABLES, SystemJobSpec
from rayjob.submission import adapt_to_cluster, open_dashboard

_LOW_DISK_BYTES = 2 * 10**9
_CONNECTION_VARIABLE = re.compile(r"(UV|PIP)_\w*INDEX\w*|NETRC|SSL_\w+|(?i:\w+_proxy)")


@dataclass(frozen=True)
class Finding:
    """One result of a check. The field names are the keys of `rayjob doctor --json`."""

    check: str
    level: Literal["ok", "warning", "error"]
    detail: str
    fix: str = ""


def run_checks(request: Request) -> Iterator[Finding]:
    """Yield the findings of each check. A failure skips only the checks that depend on it."""
    try:
        config = load_config(request)
        config.check_required_version()
    except RayjobError as error:
        yield _describe_error("config", error)
        return
    yield from _check_config(config)
    yield from _check_secrets(config)

    with ExitStack() as stack:
        dashboard = None
        try:
            dashboard = stack.enter_context(open_dashboard(config))
            yield _describe_connection(dashboard)
        except MissingRayError as error:
            yield _describe_error("python", error)
            return
        except RayjobError as error:
            yield _describe_error("connection", error)

        bundle = None
        if config.optional_project:
            config, bundle = yield from _check_build(config, dashboard)
        if dashboard:
            try:
                yield from _check_nodes(config, bundle, dashboard)
            except RayjobError as error:
                yield _describe_error("nodes", error)


def _check_config(config: Config) -> Iterator[Finding]:
    origins = [layer.origin for layer in config.layers.stack if layer.values]
    yield Finding("config", "ok", ", ".join(origins) or "defaults")

    pyprojects = config.optional_project.pyprojects if config.optional_project else ()
    for pyproject in pyprojects:
        if "rayjob" in pyproject.get_table("build-system").get("requires", []):
            detail = (
                f"{pyproject.path} requires `rayjob` by name, which a build may look up in an index"
            )
            yield Finding("config", "error", detail, "run `rayjob init`")

    for name in UNSUPPORTED_RAY_VARIABLES:
        if name in os.environ or name in config.settings.env:
            yield _describe_unsupported_variable("config", name)


def _check_secrets(config: Config) -> Iterator[Finding]:
    try:
        secret_names = collect_secrets(config).names
    except RayjobError as error:
        yield _describe_error("secrets", error)
        return
    if secret_names:
        yield Finding("secrets", "ok", ", ".join(secret_names))


def _check_build(
    config: Config, dashboard: Dashboard | None
) -> Generator[Finding, None, tuple[Config, Bundle | None]]:
    """Check the Python version and the lock; return the cluster's settings and the bundle."""
    missing_ray = None
    if not config.is_local:
        cluster_python = dashboard.python_version if dashboard else None
        missing_ray = find_missing_ray(config, preferred_python=cluster_python)
    if missing_ray:
        yield Finding("python", "warning", missing_ray.message, missing_ray.fix)

    try:
        target = Target()
        if dashboard:
            config, target = adapt_to_cluster(config, dashboard)
        bundle = build_bundle(config, target)
        yield _describe_bundle(bundle)
    except RayjobError as error:
        cause = missing_ray if missing_ray and missing_ray.explains(error) else error
        yield _describe_error("lock", cause)
        return config, None
    try:
        enforce_policies(config, bundle, target.merge_settings(config.settings), is_prebuilt=False)
    except RayjobError as error:
        yield _describe_error("policy", error)
    return config, bundle


def _check_nodes(config: Config, bundle: Bundle | None, dashboard: Dashboard) -> Iterator[Finding]:
    environments = (bundle.environment, *bundle.environments.values()) if bundle else ()
    serialized = tuple(codec.dumps(environment).decode() for environment in environments)
    system_job = SystemJobSpec("doctor", environments=serialized)
    with report_step("checking each node"):
        events = run_system_job(dashboard, system_job, create_base_spec(config.settings, "")).events
    for event in events:
        if isinstance(event, NodeReport):
            yield from _check_node(event, config, dashboard)
        elif isinstance(event, NodeFailed):
            yield Finding(f"node {event.node}", "error", event.failure.message, event.failure.fix)
    if not dashboard.serves_log_files:
        detail = f"Ray {dashboard.ray_version} with a token serves no files for `pull` and `shell`"
        yield Finding("connection", "warning", detail, "use a later Ray")


def _check_node(report: NodeReport, config: Config, dashboard: Dashboard) -> Iterator[Finding]:
    check = f"node {report.node}"
    versions = f"Python {report.python_version}, Ray {report.ray_version}"
    uv_location = f"uv at {report.uv}" if report.uv else "no uv (rayjob installs its own)"
    free_size = format_size(report.free_bytes)
    work_size = format_size(report.work_bytes)
    yield Finding(check, "ok", f"{versions}, {report.platform}, {uv_location}, {free_size} free")
    yield Finding(check, "ok", f"jobs' files take {work_size} in {report.work_directory}")

    head_ray = dashboard.ray_version
    head_python = dashboard.python_version
    if report.ray_version != head_ray or report.python_version != head_python:
        detail = f"differs from the head's Ray {head_ray} on Python {head_python}"
        yield Finding(check, "error", detail, "install the same versions on every node")
    if report.free_bytes < _LOW_DISK_BYTES:
        fix = "`rayjob delete` old jobs, or set RAYJOB_NODE_CACHE on the node to a larger disk"
        yield Finding(check, "warning", f"only {free_size} free for {report.cache_directory}", fix)
    if config.settings.uv_run_runtime_env and not report.uv:
        detail = "`uv-run-runtime-env = true` needs uv"
        yield Finding(check, "error", detail, "install uv on the node")

    for host, error in report.host_errors.items():
        if error:
            yield _describe_host_error(check, f"cannot fetch from {host}: {error}", config)
        else:
            yield Finding(check, "ok", f"reaches {host}")
    for name in report.unsupported_variables:
        yield _describe_unsupported_variable(check, name)
    if report.image_failure:
        yield Finding(check, "error", report.image_failure.message, report.image_failure.fix)
    elif report.engine:
        yield Finding(check, "ok", f"{report.engine} runs {config.settings.image}")


def _describe_host_error(check: str, detail: str, config: Config) -> Finding:
    secret_names: list[str] = []
    with suppress(RayjobError):
        secret_names += filter(_CONNECTION_VARIABLE.fullmatch, collect_secrets(config).names)
    if secret_names:
        fix = f"submit a job to check it with {', '.join(secret_names)}: `doctor` sends no secrets"
        return Finding(check, "warning", detail, fix)
    if config.settings.vendor is True:
        fix = "set `python-version` and `python-platform` to this node's, to vendor its files"
    else:
        fix = "set `vendor = true`, or UV_DEFAULT_INDEX on the nodes to a mirror"
    return Finding(check, "error", detail, fix)


def _describe_error(check: str, error: RayjobError) -> Finding:
    return Finding(check, "error", error.message, error.fix)


def _describe_unsupported_variable(check: str, name: str) -> Finding:
    fix = "unset it, and set `image` and `container-engine` instead"
    return Finding(check, "warning", f"{name} is set, but Ray has no such variable", fix)


def _describe_connection(dashboard: Dashboard) -> Finding:
    sends_credentials = any("authorization" in name.lower() for name in dashboard.session.headers)
    authentication = "credentials accepted" if sends_credentials else "no authentication"
    versions = f"Ray {dashboard.ray_version}, Python {dashboard.python_version}"
    return Finding("connection", "ok", f"{dashboard.address}: {versions}, {authentication}")


def _describe_bundle(bundle: Bundle) -> Finding:
    counts = [f"{len(bundle.environment.pins)} packages"]
    for name, environment in bundle.environments.items():
        counts.append(f"{len(environment.pins)} in `{name}`")
    detail = f"up to date; {', '.join(counts)}; {format_size(bundle.size)} to upload"
    return Finding("lock", "ok", detail)
