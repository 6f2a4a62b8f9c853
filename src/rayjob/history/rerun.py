"""Builds the configuration of a rerun from a recorded job and the user's changes."""

import posixpath
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rayjob.bundle.blob import Blob
from rayjob.bundle.model import Bundle
from rayjob.bundle.submit_config import load_bundle_config
from rayjob.config.address import identify_endpoint
from rayjob.config.cluster_selection import ClusterSelection
from rayjob.config.command import is_command_suffix
from rayjob.config.layers import (
    LOCAL_CLUSTER,
    ConfigSources,
    Layer,
    Layers,
    read_script_sources,
    read_sources,
)
from rayjob.config.loader import Config, Request, load_config, validate_flags
from rayjob.config.model import BundleSettings, ConnectionSettings, RunSettings, Settings
from rayjob.config.project import Project, Pyproject, Script, get_script, has_script_header
from rayjob.config.shared_files import read_shared_sources, stack_cluster_layers
from rayjob.config.uv_run import UvRun, parse_uv_run
from rayjob.errors import ConfigError
from rayjob.history.record import PASSWORD_MARKER, HistoryEntry, LayerRole
from rayjob.job.plan import Plan
from rayjob.progress import log
from rayjob.protocol.uploads import FILES_PREFIX


@dataclass(frozen=True)
class RerunRequest:
    """Everything needed to submit a recorded job again."""

    config: Config
    bundle: Bundle
    extra_files: Mapping[str, Blob]
    original: Plan
    resumes: bool = False
    """Whether the new job starts with the results of the original."""

    def warn_about_changed_secrets(self, secret_names: Sequence[str]) -> None:
        """Warn if an optional secret or a line of an `env-file` was added or removed since."""
        original_names = set(self.original.secret_names)
        secret_flags = self.config.request.flags.get("secrets", ())
        pod_secrets = self.original.spec.node_secrets
        requested_names = {name.removesuffix("?") for name in (*secret_flags, *pod_secrets)}
        removed_names = sorted(original_names - set(secret_names))
        added_names = sorted(set(secret_names) - original_names - requested_names)
        if removed_names:
            log.warning("secrets that only the original run had: %s", ", ".join(removed_names))
        if added_names:
            log.warning("secrets that the original run did not have: %s", ", ".join(added_names))


def create_rerun_request(
    entry: HistoryEntry, request: Request, is_connected: bool = False, resume: bool = False
) -> RerunRequest:
    """Apply the flags, command and cluster of `request` to the recorded job `entry`.

    With `is_connected`, the caller already has a connection, so the recorded address is not used.
    """
    config = _create_config(entry, request)
    if not is_connected and PASSWORD_MARKER in (config.layers.values.get("address") or ""):
        raise ConfigError(
            f"the address of {entry.id}'s cluster contained a password, which is not recorded",
            "give it again with --address",
        )
    is_cluster_given = is_connected or request.cluster or request.address
    has_endpoint = config.layers.values.keys() & {"address", "port-forward"}
    if entry.record.plan.spec.manifest_metadata and not (has_endpoint or is_cluster_given):
        raise ConfigError(
            f"KubeRay ran {entry.id}, and the address of its cluster is not known",
            "select a cluster with --cluster or --address, or create its RayJob again",
        )
    _reject_redacted_settings(config, entry)
    return RerunRequest(
        config=_convert_redacted_variables_to_secrets(config, entry),
        bundle=entry.bundle,
        extra_files=entry.extra_files,
        original=entry.record.plan,
        resumes=resume,
    )


def list_store_urls(request: Request) -> list[str]:
    """Return the store of the requested cluster, or else those of all clusters."""
    cluster_request = Request(
        project=request.project,
        package=request.package,
        cluster=request.cluster,
        address=request.address,
    )
    config = load_config(cluster_request, lambda *_: ConfigSources())
    if request.cluster:
        layers = config.cluster_layers
    else:
        clusters = (*config.sources.clusters.values(), *config.shared_sources.clusters.values())
        layers = [layer for cluster in clusters for layer in cluster]
    urls = [request.flags.get("store"), *(layer.values.get("store") for layer in layers)]
    return list(dict.fromkeys(url for url in urls if url))


def _create_config(entry: HistoryEntry, request: Request) -> Config:
    record = entry.record
    flag_settings = _validate_rerun_flags(request)
    if entry.bundle.settings.script:
        project = _find_script(entry, request)
    else:
        project = _find_project(entry, request)
    directory = project.directory if project else _get_default_directory(entry, request)

    def restore_layers(role: LayerRole) -> list[Layer]:
        origin = _get_origin(entry)
        layers = (each.to_layer(origin, directory) for each in record.layers if each.role == role)
        # The rayjob version that was required then must not prevent a rerun after an upgrade.
        return [layer.omit_keys(["required-version"]) for layer in layers]

    shared_sources = read_shared_sources()
    current_project = project or _find_project(entry, request)
    project_sources = _read_current_sources(current_project) if current_project else None
    if _is_same_cluster(entry, request):
        cluster = ClusterSelection(record.cluster, "as before")
        connection_layers = _get_connection_layers(entry, request, project_sources, shared_sources)
        if request.address:
            address_layer = Layer({"address": request.address}, "--address", Path.cwd())
            connection_layers = stack_cluster_layers(connection_layers, [address_layer])
        cluster_layers = [*restore_layers("cluster"), *connection_layers]
    else:
        cluster, cluster_layers = _select_other_cluster(entry, request, project)
    sources = ConfigSources(
        base=restore_layers("project"),
        jobs={record.job: restore_layers("job")} if record.job else {},
        stored_cluster=cluster_layers,
        stored_flags=[] if record.job else restore_layers("job"),
    )

    flags = {**request.flags, "entrypoint": _build_command(entry, request, flag_settings)}
    if request.address:
        flags["address"] = request.address
    overrides = [*restore_layers("flags"), Layer(flags, "flags", request.flags_directory)]
    start_directory = record.plan.spec.start_directory
    queue = record.plan.spec.queue
    return Config(
        project,
        sources,
        record.job,
        cluster,
        overrides,
        start_directory,
        request=replace(request, sweep=queue.sweep if queue else None),
        policy_sources=[shared_sources, project_sources or ConfigSources()],
    )


def _get_origin(entry: HistoryEntry) -> str:
    """Return the name by which messages refer to the source of a recorded setting."""
    return f"the job {entry.id}"


def _validate_rerun_flags(request: Request) -> Settings:
    settings = validate_flags(request)
    bundle_keys = request.flags.keys() & set(BundleSettings.get_keys())
    if bundle_keys:
        raise ConfigError(
            f"`{min(bundle_keys)}` would change the bundle, but a rerun uses the recorded one",
            "get the job's project with `rayjob checkout`, and submit from there",
        )
    return settings


# The project


def _find_project(entry: HistoryEntry, request: Request) -> Project | None:
    """Find the job's project as it is now, for its secret files and its cluster settings.

    The current directory counts only if it is that project, since an unrelated one may define a
    different cluster with the same name.
    """
    name = entry.bundle.manifest.name
    if request.project:
        return _find_project_in(request.project, request.package, name)
    project = _find_project_in(Path(), request.package, name)
    if project and project.member.name == name:
        return project
    original_directory = Path(entry.record.project_directory)
    if entry.is_from_current_user and original_directory.is_dir():
        return _find_project_in(original_directory, request.package, name)
    return None


def _find_project_in(directory: Path, package: str | None, preferred_name: str) -> Project | None:
    """Return the project at `directory`, or the member `preferred_name` of its workspace."""
    project = Project.find(directory, package)
    if project is None or project.member.name == preferred_name:
        return project
    member_names = (Pyproject.read(member).name for member in project.root.member_directories)
    if preferred_name in member_names:
        return Project.find(directory, preferred_name)
    return project


def _find_script(entry: HistoryEntry, request: Request) -> Project | None:
    """Return the job's script as it is now, as a project, or None if it no longer exists."""
    directory = _get_default_directory(entry, request)
    enclosing_project = _find_project(entry, request)
    path = directory / (entry.bundle.settings.script or "")
    script = Script.from_path(path, enclosing_project) if path.is_file() else None
    return script.as_project(directory) if script else None


def _get_default_directory(entry: HistoryEntry, request: Request) -> Path:
    if request.project:
        return request.project.absolute()
    if entry.is_from_current_user:
        return Path(entry.record.project_directory).absolute()
    return Path.cwd()


# The cluster


def _is_same_cluster(entry: HistoryEntry, request: Request) -> bool:
    if request.cluster or not request.address:
        return request.cluster in (None, entry.record.cluster)
    recorded_endpoint = identify_endpoint(_remove_password_marker(entry.record.connection))
    return recorded_endpoint == identify_endpoint({"address": request.address})


def _remove_password_marker(connection: Mapping[str, Any]) -> Mapping[str, Any]:
    if not connection.get("address"):
        return connection
    return {**connection, "address": connection["address"].removesuffix(PASSWORD_MARKER)}


def _select_other_cluster(
    entry: HistoryEntry, request: Request, project: Project | None
) -> tuple[ClusterSelection, list[Layer]]:
    """Return the requested cluster and its layers. Fail if the bundle was built for another."""
    cluster_request = Request(
        project=project.directory if project else request.project,
        cluster=request.cluster,
        address=request.address,
    )
    config = load_bundle_config(cluster_request, entry.bundle)
    project_layers = config.sources.clusters.get(config.cluster.name or "", [])
    return config.cluster, stack_cluster_layers(config.shared_cluster_layers, project_layers)


def _get_connection_layers(
    entry: HistoryEntry,
    request: Request,
    project_sources: ConfigSources | None,
    shared_sources: ConfigSources,
) -> list[Layer]:
    """Return the cluster's current connection settings, or if it has none, the recorded ones."""
    record = entry.record
    connection = _remove_password_marker(record.connection)
    # Without a new address, the marker remains, and `create_rerun_request` reports it.
    recorded_values = connection if request.address else record.connection
    recorded_layer = Layer(recorded_values, _get_origin(entry), Path.cwd())
    name = record.cluster or ""
    project_layers = project_sources.clusters.get(name, []) if project_sources else []
    current_layers = stack_cluster_layers(shared_sources.clusters.get(name, []), project_layers)

    endpoint = identify_endpoint(Layers(current_layers).values)
    recorded_endpoint = identify_endpoint(connection)
    ran_on_temporary_cluster = name == LOCAL_CLUSTER and not recorded_endpoint
    # The missing project may have defined a different cluster with the name of a shared one.
    may_be_other_cluster = (
        not project_sources and not request.cluster and endpoint != recorded_endpoint
    )
    if not endpoint or ran_on_temporary_cluster or may_be_other_cluster:
        return [recorded_layer]
    connection_keys = ConnectionSettings.get_keys()
    return [
        recorded_layer.select_keys(["store"]),
        *(layer.select_keys(connection_keys) for layer in current_layers),
    ]


def _read_current_sources(project: Project) -> ConfigSources:
    script = get_script(project)
    if script is None:
        return read_sources(project)
    enclosing_project = script.enclosing_project
    enclosing_sources = read_sources(enclosing_project) if enclosing_project else ConfigSources()
    return read_script_sources(script, enclosing_sources, inherit_settings=False)


# The command


def _build_command(entry: HistoryEntry, request: Request, flag_settings: Settings) -> list[str]:
    """Return the recorded command or its replacement, with the request's arguments appended."""
    argv = list(request.argv)
    if argv and not is_command_suffix(argv):
        return [*_parse_replacement_command(argv, entry), *request.args]
    if flag_settings.command:
        command = _parse_replacement_command(flag_settings.command, entry)
    else:
        command = entry.record.plan.spec.command
    return [*command, *argv, *request.args]


def _parse_replacement_command(command: list[str], entry: HistoryEntry) -> Sequence[str]:
    """Return `command` without a leading `uv run`. Fail if it needs a different environment."""
    uv_run = parse_uv_run(command)
    if uv_run.settings or uv_run.select_all or uv_run.env_files or uv_run.package or uv_run.project:
        raise ConfigError(
            "the flags of `uv run` cannot be used in a rerun",
            "drop them, or get the job's project with `rayjob checkout` and submit from there",
        )
    if uv_run.is_script:
        _reject_script_with_own_dependencies(uv_run, entry)
    return uv_run.command


def _reject_script_with_own_dependencies(uv_run: UvRun, entry: HistoryEntry) -> None:
    bundle = entry.bundle
    start_directory = entry.record.plan.spec.start_directory
    script = posixpath.normpath(posixpath.join(start_directory, uv_run.target or ""))
    if script == bundle.settings.script:
        return
    entry_path = posixpath.normpath(f"{FILES_PREFIX}{bundle.manifest.workdir}{script}")
    blob = bundle.entries.get(entry_path)
    if blob and has_script_header(blob.read()):
        raise ConfigError(
            f"{script} declares its dependencies in a `# /// script` header, "
            f"but a rerun uses those of {entry.id}",
            f"submit it as a job of its own: rayjob submit {script}",
        )


# Passwords, which are never recorded


def _reject_redacted_settings(config: Config, entry: HistoryEntry) -> None:
    """Fail if a setting lost a password, unless it is an environment variable or metadata."""
    queue = entry.record.plan.spec.queue
    if queue and PASSWORD_MARKER in repr(queue.sweep):
        raise ConfigError(
            f"a value of the sweep {entry.id} contained a URL's password, which is not recorded",
            "submit the sweep from its source",
        )
    for key in RunSettings.get_keys():
        value: Any = config.layers.values.get(key)
        if key == "runtime-env":
            value = {name: item for name, item in (value or {}).items() if name != "env_vars"}
        if key in ("env", "metadata") or PASSWORD_MARKER not in repr(value):
            continue
        problem = f"of {_get_origin(entry)} contained a URL's password, which is not recorded"
        if key == "entrypoint":
            raise ConfigError(f"the command {problem}", "give the whole command after `--`")
        raise ConfigError(f"`{key}` {problem}", "give it again")


def _convert_redacted_variables_to_secrets(config: Config, entry: HistoryEntry) -> Config:
    """Declare each variable that lost a password as a secret, to be read from the environment."""
    values = config.layers.values
    variables = {**values.get("runtime-env", {}).get("env_vars", {}), **values.get("env", {})}
    names = [name for name, value in variables.items() if PASSWORD_MARKER in value]
    if not names:
        return config

    def clean_layers(layers: list[Layer]) -> list[Layer]:
        return [replace(layer, values=_remove_variables(layer.values, names)) for layer in layers]

    sources = replace(
        config.sources,
        base=clean_layers(config.sources.base),
        jobs={job: clean_layers(layers) for job, layers in config.sources.jobs.items()},
        stored_cluster=clean_layers(config.sources.stored_cluster),
        stored_flags=clean_layers(config.sources.stored_flags),
    )
    config = replace(config, sources=sources, overrides=clean_layers(config.overrides))
    return config.with_layer({"secrets": names}, f"it contained a password in {_get_origin(entry)}")


def _remove_variables(values: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    """Return `values` without the environment variables `names`, also within `runtime-env`."""
    result = dict(values)
    for key in result.keys() & {"env", "env_vars"}:
        result[key] = {name: value for name, value in result[key].items() if name not in names}
    if "runtime-env" in result:
        result["runtime-env"] = _remove_variables(result["runtime-env"], names)
    return result
