"""Resolves a `Request` to a `Config`: the project, job, cluster, command and settings."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from rayjob.config.address import identify_endpoint
from rayjob.config.cluster_selection import ClusterSelection, select_cluster
from rayjob.config.conversion import suggest_conversion
from rayjob.config.invocation import (
    create_invocation,
    resolve_bundle_command,
    resolve_project_command,
)
from rayjob.config.layers import (
    LOCAL_CLUSTER,
    POLICY_KEYS,
    ConfigSources,
    Layer,
    Layers,
    inherit_layers,
    read_script_clusters,
    read_script_sources,
    read_sources,
)
from rayjob.config.model import Settings
from rayjob.config.overrides import create_override_layers
from rayjob.config.project import Project, Script, canonicalize_name, get_script
from rayjob.config.shared_files import read_shared_sources, stack_cluster_layers
from rayjob.config.uv_run import UvRun, parse_uv_run
from rayjob.config.validation import (
    check_required_version,
    reject_reserved_fields,
    suggest_choice,
    validate_settings,
)
from rayjob.errors import ConfigError
from rayjob.protocol.queue import Sweep


@dataclass(frozen=True)
class Request:
    """The arguments of a command line or an API call, before any file is read."""

    job: str | None = None
    """The name of a job, or the path of a script."""
    argv: Sequence[str] = ()
    """The arguments after `--`, which replace or extend the entrypoint."""
    args: Sequence[str] = ()
    """Arguments that are always appended to the command."""
    project: Path | None = None
    package: str | None = None
    cluster: str | None = None
    address: str | None = None
    flags: Mapping[str, Any] = field(default_factory=dict)
    flags_directory: Path = field(default_factory=Path.cwd)
    """The directory against which relative paths in `flags` are resolved."""
    working_dir: Path | None = None
    """The command's start directory, and the default for `project`."""
    excludes: Sequence[str] = ()
    """More `exclude` patterns, which are anchored at the start directory."""
    modules: Sequence[str] = ()
    """The paths of modules and packages to include in the start directory."""
    reads_shared_files: bool = True
    """Whether the user's and the system's configuration files apply."""
    after: Sequence[str] = ()
    """The IDs, possibly partial, of the jobs that must succeed first."""
    sweep: Sweep | None = None

    @property
    def is_script(self) -> bool:
        """Whether `job` has the form of a script's path."""
        return bool(self.job and self.job.endswith(".py"))


@dataclass(frozen=True)
class Config:
    """A resolved request. `layers` stacks its sources in order of precedence."""

    optional_project: Project | None
    sources: ConfigSources
    job: str | None
    optional_cluster: ClusterSelection | None
    overrides: list[Layer]
    """The layers from environment variables and flags."""
    start_directory: str = ""
    """The command's start directory, relative to the project."""
    request: Request = field(default_factory=Request)
    uv_run: UvRun = field(default_factory=UvRun)
    """The command's leading `uv run`, whose flags are among `overrides`."""
    has_transient_flags: bool = False
    """Whether the request's flags apply to one submission, and so are not stored in the bundle."""
    forced_layers: list[Layer] = field(default_factory=list)
    shared_sources: ConfigSources = field(default_factory=ConfigSources)
    """From the user's and the system's configuration files."""
    policy_sources: Sequence[ConfigSources] = ()
    """The current files, if `sources` is from a bundle or the history. Their policies apply too."""
    layers: Layers = field(init=False)

    def __post_init__(self) -> None:
        if self.job is not None and self.job not in self.sources.jobs:
            raise ConfigError(
                f"there is no job `{self.job}` (a command goes after `--`)",
                suggest_choice(self.job, sorted(self.sources.jobs)),
            )
        stack = [
            *self.sources.base,
            *self.cluster_layers,
            *self.sources.jobs.get(self.job or "", []),
            *self.sources.stored_flags,
            *self.overrides,
            *self.forced_layers,
        ]
        object.__setattr__(self, "layers", Layers([*self._find_policy_layers(stack), *stack]))

    @property
    def settings(self) -> Settings:
        return self.layers.settings

    @property
    def project(self) -> Project:
        """The project. Raises ConfigError if there is none."""
        if self.optional_project is not None:
            return self.optional_project
        if self.uv_run.is_script:
            fix = f"give the script a header with `uv add --script {self.uv_run.target} ray`"
        else:
            fix = suggest_conversion(self.request.project or Path.cwd()) or (
                "run rayjob inside a project, pass --project DIR, or make one with `uv init`"
            )
        raise ConfigError("no uv project in this directory or above it", fix)

    @property
    def directory(self) -> Path:
        """The project's directory, or the current directory if there is no project."""
        return _get_base_directory(self.optional_project)

    @property
    def cluster(self) -> ClusterSelection:
        """The selected cluster. Raises ConfigError if there is none."""
        if self.optional_cluster is not None:
            return self.optional_cluster
        names = ", ".join(self.cluster_names)
        raise ConfigError(
            "no cluster is selected",
            f"pass --address URL or --cluster NAME ({names}), or set `default-cluster`",
        )

    @property
    def cluster_name(self) -> str | None:
        return self.optional_cluster.name if self.optional_cluster else None

    @property
    def cluster_names(self) -> list[str]:
        return sorted({*self.sources.clusters, *self.shared_sources.clusters, LOCAL_CLUSTER})

    @property
    def cluster_layers(self) -> list[Layer]:
        return stack_cluster_layers(self.shared_cluster_layers, self.project_cluster_layers)

    @property
    def project_cluster_layers(self) -> list[Layer]:
        return self.sources.clusters.get(self.cluster_name or "", self.sources.stored_cluster)

    @property
    def shared_cluster_layers(self) -> list[Layer]:
        layers = self.shared_sources.clusters.get(self.cluster_name or "", [])
        is_script = self.optional_project and get_script(self.optional_project)
        return inherit_layers(layers) if is_script else layers

    @property
    def is_local(self) -> bool:
        """Whether rayjob starts a temporary cluster; a user's cluster may also be named `local`."""
        has_endpoint = self.settings.address or self.settings.port_forward
        return self.cluster_name == LOCAL_CLUSTER and not has_endpoint

    @property
    def env_files(self) -> list[Path]:
        """The env files, lowest precedence first. Those from flags replace the setting."""
        flag_layers = [*self.overrides, *self.forced_layers]
        layers = [layer for layer in flag_layers if "env-file" in layer.values]
        if not layers:
            layers = self.layers.find_layers("env-file")
        paths = [Layers([layer]).get_path("env-file") for layer in layers]
        return [path for path in paths if path]

    @property
    def environments(self) -> "dict[str, Config]":
        """The config that selects the packages of each entry of `environments`."""
        names = sorted(self.settings.environments)
        return {name: self._create_environment_config(name) for name in names}

    def with_layer(self, values: Mapping[str, Any], origin: str) -> "Config":
        """Return a copy in which `values` have the highest precedence, in every environment."""
        return replace(self, forced_layers=[*self.forced_layers, Layer(values, origin, Path.cwd())])

    def check_required_version(self) -> None:
        for layer in self.layers.find_layers("required-version"):
            if layer.values["required-version"]:
                check_required_version(layer.values["required-version"], layer.origin)

    def _find_policy_layers(self, stack: list[Layer]) -> list[Layer]:
        """Return the policies that apply in addition to those in `stack`.

        A cluster's policies also apply if its endpoint is selected by address or by another name.
        """
        endpoint = identify_endpoint(Layers(stack).values)
        selected_name = self.cluster_name or self.request.cluster
        layers = []
        for sources in (self.shared_sources, self.sources, *self.policy_sources):
            layers += [*sources.base, *sources.jobs.get(self.job or "", [])]
            for name, cluster_layers in sources.clusters.items():
                tables = [Layers(cluster_layers).values, *(each.values for each in cluster_layers)]
                endpoints = map(identify_endpoint, tables)
                if name == selected_name or (endpoint and endpoint in endpoints):
                    layers += cluster_layers
        origins = {layer.origin for layer in stack if layer.values.keys() & POLICY_KEYS}
        policies = (layer.select_keys(POLICY_KEYS) for layer in layers)
        return [layer for layer in policies if layer.values and layer.origin not in origins]

    def _create_environment_config(self, name: str) -> "Config":
        # An environment does not inherit the job's requirements.
        layers = [Layer({"extras": [], "groups": [], "packages": []}, "", self.directory)]
        for layer in self.layers.find_layers("environments"):
            table = layer.values["environments"].get(name, {})
            values = {key: value for key, value in table.items() if value is not None}
            values.pop("package", None)
            origin = f"{layer.origin} environments.{name}"
            layers.append(Layer(values, origin, layer.base_directory))
        project = self.project
        package = self.settings.environments[name].package
        if package:
            project = Project(project.get_member(package), project.root)
        return replace(self, optional_project=project, overrides=[*self.overrides, *layers])


BundleSourcesGetter = Callable[[Path, ClusterSelection | None], ConfigSources]
"""Returns a bundle's layers, given their base directory and the selected cluster."""


def load_config(request: Request, get_bundle_sources: BundleSourcesGetter | None = None) -> Config:
    """Resolve `request` against the project's files and the environment variables.

    With `get_bundle_sources`, a bundle defines the job, and a project supplies only its clusters.
    """
    flags = validate_flags(request)
    config, expanded_request = _discover_config(request, get_bundle_sources)
    entrypoint = flags.command or config.settings.command
    invocation = create_invocation(expanded_request, entrypoint, config.directory)
    if get_bundle_sources:
        config = resolve_bundle_command(config, invocation, bool(flags.command))
    else:
        config = resolve_project_command(config, invocation)
    return replace(config, overrides=create_override_layers(config, invocation.directory))


def load_build_config(request: Request) -> Config:
    """Resolve `request` for a bundle that is kept, and so must be the same on every machine.

    The configuration files apply only if the user names a cluster.
    """
    is_cluster_named = bool(request.cluster or os.environ.get("RAYJOB_CLUSTER"))
    config = load_config(replace(request, reads_shared_files=is_cluster_named))
    config.check_required_version()
    return config


def validate_flags(request: Request) -> Settings:
    """Validate `request.args` and `request.flags`, and return the flags as settings."""
    args = request.args
    if not isinstance(args, list | tuple) or not all(isinstance(arg, str) for arg in args):
        raise ConfigError("`args` is not a list of strings", 'write it like args=["lr=0.1"]')
    flags = validate_settings(Settings, dict(request.flags), "flags")
    reject_reserved_fields(flags.runtime_env, "flags", allowed_field="env_vars")
    return flags


def _discover_config(
    request: Request, get_bundle_sources: BundleSourcesGetter | None
) -> tuple[Config, Request]:
    """Find the project, its sources and the cluster.

    Also return `request` with a script in `job` expanded to a `uv run` command.
    """
    has_bundle = get_bundle_sources is not None
    project = _find_project(request, has_bundle)
    sources = read_sources(project) if project else ConfigSources()
    shared_sources = read_shared_sources() if request.reads_shared_files else ConfigSources()

    expanded_request = request
    if request.is_script and request.job not in sources.jobs:
        expanded_request = _expand_script_request(request, must_exist=not has_bundle)

    directory = (expanded_request.working_dir or Path()).resolve()
    script = None if has_bundle else _find_typed_script(expanded_request, directory, project)
    if script:
        project = script.as_project(directory)
        sources = read_script_sources(script, sources, inherit_settings=False)
    elif not project:
        sources = read_script_clusters(directory, shared_sources.clusters)
    elif request.cluster not in (None, LOCAL_CLUSTER, *sources.clusters, *shared_sources.clusters):
        script_clusters = read_script_clusters(directory).clusters
        sources = replace(sources, clusters=script_clusters | sources.clusters)

    cluster = select_cluster(request, sources, shared_sources)
    policy_sources = []
    if get_bundle_sources:
        policy_sources.append(replace(sources, clusters={}))
        sources = replace(
            get_bundle_sources(_get_base_directory(project), cluster),
            clusters=sources.clusters,
            default_cluster=sources.default_cluster,
        )
    config = Config(
        project,
        sources,
        expanded_request.job,
        cluster,
        [],
        request=request,
        shared_sources=shared_sources,
        policy_sources=policy_sources,
    )
    return config, expanded_request


def _find_project(request: Request, has_bundle: bool) -> Project | None:
    """Find the project that the flags, or a typed `uv run`, refer to."""
    uv_run = parse_uv_run(request.argv)
    packages = {canonicalize_name(name) for name in (request.package, uv_run.package) if name}
    if len(packages) > 1:
        raise ConfigError(
            f"--package names both {request.package} and {uv_run.package}", "drop one of the two"
        )
    if uv_run.project:
        path = (request.working_dir or Path()) / uv_run.project
    else:
        path = request.project or request.working_dir or Path(os.environ.get("UV_PROJECT") or ".")
    # With a bundle, `uv run --package` refers to the bundle's project instead.
    package = request.package if has_bundle else request.package or uv_run.package
    return Project.find(path, package)


def _get_base_directory(project: Project | None) -> Path:
    return project.directory if project else Path.cwd()


def _expand_script_request(request: Request, must_exist: bool) -> Request:
    """Rewrite `rayjob submit job.py` as `rayjob submit -- uv run job.py`."""
    directory = request.working_dir
    if directory is None and request.flags_directory != Path.cwd():
        directory = request.flags_directory
    path = (directory or Path()) / str(request.job)
    if must_exist and not os.path.isfile(path):
        raise ConfigError(f"there is no script {path}", "check the path")
    argv = ["uv", "run", "--", str(request.job), *request.argv]
    return replace(request, job=None, argv=argv, working_dir=directory)


def _find_typed_script(request: Request, directory: Path, project: Project | None) -> Script | None:
    """Return the PEP 723 script that `request.argv` runs, which replaces the project."""
    if request.job:
        return None
    path = parse_uv_run(request.argv).find_script(directory)
    return Script.from_path(path, project) if path else None
