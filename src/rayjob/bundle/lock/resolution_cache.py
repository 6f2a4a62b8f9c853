"""Resolves each environment of a job, and caches the results by their inputs."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple, dataclass, fields, replace
from pathlib import Path
from typing import Annotated

from rayjob import cache, progress
from rayjob.bundle.blob import Blob
from rayjob.bundle.lock import vendoring
from rayjob.bundle.lock.build_requirements import prepare_node_builds
from rayjob.bundle.lock.export import check_lock, compute_lock_digest
from rayjob.bundle.lock.model import ExtraRequirements, LockedEnvironment, RequirementsFile
from rayjob.bundle.target import Target
from rayjob.bundle.uv_config import UvConfig, normalize_index_url
from rayjob.bundle.wheels.backend import build_wheel
from rayjob.bundle.wheels.cache_keys import evaluate_cache_keys
from rayjob.bundle.wheels.context import BuildContext
from rayjob.bundle.wheels.sources import LocalSource
from rayjob.config.loader import Config
from rayjob.config.model import BundleSettings
from rayjob.config.project import Pyproject, canonicalize_name
from rayjob.config.requirements import expand_includes, expand_variables, is_specifier, split_lines
from rayjob.config.validation import suggest_choice
from rayjob.errors import BuildError, ConfigError, RayjobError
from rayjob.protocol import codec
from rayjob.protocol.codec import Key
from rayjob.protocol.environment import Environment, LocalPackage, Pin
from rayjob.protocol.spec import MAIN_ENVIRONMENT

_CACHE_KEY_SETTINGS = ("extras", "groups", "provided", "vendor", "cluster-wheels", "ray-version")
_PROJECT_FILES = ("pyproject.toml", "setup.py")
_METADATA_FILES = (*_PROJECT_FILES, "setup.cfg", "requirements.txt")


@dataclass(frozen=True)
class _CachedResolution:
    """The stored form of a `LockedEnvironment`. It contains no credentials."""

    environment: Annotated[Environment, Key("environment")]
    ray_version: Annotated[str | None, Key("ray_version")]
    sources: Annotated[tuple[LocalSource, ...], Key("sources")]
    versions: Annotated[Mapping[str, str], Key("versions")]
    files: Annotated[Mapping[str, str], Key("files")]
    """The local path of each vendored file, by its path in the bundle."""
    input_hashes: Annotated[Mapping[str, str], Key("watched")]
    """The SHA-256 of each of the user's files that was used, by its local path."""
    notes: Annotated[tuple[str, ...], Key("notes")]
    lock_changes: Annotated[tuple[str, ...], Key("lock_changes")]
    built_on_nodes: Annotated[tuple[str, ...], Key("built_on_nodes")]
    package_names: Annotated[tuple[str, ...], Key("names")]
    searches_extra_indexes: Annotated[bool, Key("searches_extra_indexes")] = False
    """Whether builds search the indexes that `packages` names."""

    def touch_files(self) -> None:
        """Keep the downloaded and built files from expiring."""
        for path in set(self.files.values()) - self.input_hashes.keys():
            cache.touch_entry(Path(path).parent)

    def is_valid(self) -> bool:
        """Return whether every file still exists, and the user's files are unchanged."""
        if not all(map(os.path.isfile, [*self.files.values(), *self.input_hashes])):
            return False
        hashes = self.input_hashes.items()
        return all(Blob.from_file(path).sha256 == sha256 for path, sha256 in hashes)


def resolve_environments(
    config: Config, target: Target, ensure_lock_is_current: Callable[[], object]
) -> dict[str, LockedEnvironment]:
    """Return each environment by its name, starting with the main one.

    The first environment that has a Ray version sets it for those that follow.
    """
    environments = {}
    for name, environment_config in {MAIN_ENVIRONMENT: config, **config.environments}.items():
        try:
            locked = _resolve_environment(environment_config, target, ensure_lock_is_current)
        except RayjobError as error:
            if name == MAIN_ENVIRONMENT:
                raise
            error_type = ConfigError if isinstance(error, ConfigError) else BuildError
            raise error_type(f"in the environment `{name}`: {error.message}", error.fix) from None
        environments[name] = locked
        target = replace(target, ray=locked.ray_version)
    _check_vendor_names(config.settings, environments)
    return environments


def add_local_packages(
    locked: LockedEnvironment, packages: Sequence[LocalPackage], entries: Mapping[str, Blob]
) -> LockedEnvironment:
    """Add the `packages` built from `locked.sources`, their files, and what node builds need."""
    environment = replace(locked.environment, packages=tuple(packages))
    entries = {**locked.entries, **entries}
    return prepare_node_builds(replace(locked, environment=environment, entries=entries))


def get_ray_version(environments: Mapping[str, LockedEnvironment]) -> str | None:
    versions = (locked.ray_version for locked in environments.values())
    return next(filter(None, versions), None)


def resolve_ray_version(config: Config, target: Target) -> str | None:
    environments = resolve_environments(config, target, lambda: check_lock(config.project))
    return get_ray_version(environments)


def invalidate_cache(config: Config) -> None:
    """Make the project's next build check again which indexes are public."""
    if config.optional_project:
        # This nonce is part of the project's cache keys.
        cache.set_value("invalidations", config.optional_project.lock_path, os.urandom(8).hex())


def _check_vendor_names(
    settings: BundleSettings, environments: Mapping[str, LockedEnvironment]
) -> None:
    vendor = _get_vendor_selection(settings)
    if isinstance(vendor, bool):
        return
    locked_names = {"uv"}
    for locked in environments.values():
        locked_names.update(locked.package_names)
    if unknown_names := vendor - locked_names:
        name = min(unknown_names)
        fix = suggest_choice(name, sorted(locked_names))
        raise ConfigError(f"`vendor` names {name}, which is not locked", fix)


def _get_vendor_selection(settings: BundleSettings) -> set[str] | bool:
    if isinstance(settings.vendor, bool):
        return settings.vendor
    return {canonicalize_name(name) for name in settings.vendor}


def _resolve_environment(
    config: Config, target: Target, ensure_lock_is_current: Callable[[], object]
) -> LockedEnvironment:
    settings = config.settings
    file, wheel_digests = _read_packages(config)
    uv_config = UvConfig(config.project, tuple(file.expanded_lines))
    context = BuildContext(
        uv_config,
        target=target,
        locally_built_names={canonicalize_name(name) for name in settings.build_locally},
        reinstalled_names=config.uv_run.reinstalled_names,
    )
    if not config.project.lock_path.exists():
        ensure_lock_is_current()
    extra = _create_extra_requirements(config, uv_config, file, wheel_digests)
    resolution = _get_resolution(config, context, extra, ensure_lock_is_current)
    if resolution.searches_extra_indexes:
        uv_config = replace(uv_config, searches_extra_indexes=True)
    return LockedEnvironment(
        environment=replace(resolution.environment, cluster_wheels=tuple(settings.cluster_wheels)),
        ray_version=resolution.ray_version,
        sources=resolution.sources,
        entries={name: Blob.from_file(path) for name, path in resolution.files.items()},
        notes=resolution.notes,
        lock_changes=resolution.lock_changes,
        build_context=replace(context, uv_config=uv_config, versions=resolution.versions),
        vendored=settings.vendor is True,
        built_on_nodes=resolution.built_on_nodes,
        package_names=resolution.package_names,
    )


def _get_resolution(
    config: Config,
    context: BuildContext,
    extra: ExtraRequirements,
    ensure_lock_is_current: Callable[[], object],
) -> _CachedResolution:
    """Return the cached resolution, or compute and cache it."""
    key = _create_cache_key(config, context, extra)
    if data := cache.get_value("pins", key):
        resolution = codec.from_plain(_CachedResolution, data)
        resolution.touch_files()
        if resolution.is_valid():
            return resolution

    ensure_lock_is_current()
    with progress.report_step("reading the lock"):
        resolution, is_cacheable = _compute_resolution(config.settings, context, extra)
    if is_cacheable:
        cache.set_value("pins", key, codec.to_plain(resolution))
    return resolution


def _create_cache_key(config: Config, context: BuildContext, extra: ExtraRequirements) -> object:
    project = config.project
    target = context.target
    return (
        [field.name for field in fields(_CachedResolution)],  # Other releases share the cache.
        project.member.path,
        compute_lock_digest(project),
        [value for key, value in config.settings.to_dict().items() if key in _CACHE_KEY_SETTINGS],
        astuple(target),
        (target.assumed_python, target.assumed_platform),
        astuple(extra),
        (context.cache_key, sorted(context.locally_built_names)),
        cache.get_value("invalidations", project.lock_path),
    )


def _compute_resolution(
    settings: BundleSettings, context: BuildContext, extra: ExtraRequirements
) -> tuple[_CachedResolution, bool]:
    """Resolve and vendor the pins. Return the result, and whether it may be cached."""
    from rayjob.bundle.lock import resolver

    uv_config = context.uv_config
    target = context.target
    resolution = resolver.resolve_pins(uv_config, settings, target, extra)
    # Otherwise a public package could replace a private build requirement of the same name.
    searches_extra_indexes = resolution.has_added_builds and bool(uv_config.extra_indexes)
    build_config = replace(uv_config, searches_extra_indexes=searches_extra_indexes)
    context = replace(context, uv_config=build_config, versions=resolution.versions)
    vendored_files = vendoring.VendoredFiles(context)
    vendor = _get_vendor_selection(settings)
    is_everything_provided = settings.provided is True

    pins = list(resolution.pins)
    installer = None
    if pins or resolution.sources or settings.cluster_wheels or not is_everything_provided:
        installer = vendoring.resolve_installer(uv_config, required=vendor is True)
        pins.append(installer)
    pins, unreachable_hosts = vendoring.vendor_pins(pins, vendor, vendored_files)
    warnings = [
        f"{host} did not respond; its packages are left for the nodes to fetch"
        for host in unreachable_hosts
    ]

    if installer:
        installer_index = installer.index  # Vendoring clears it.
        installer = pins.pop()
        is_available = bool(installer.files)
        if is_everything_provided:  # Such nodes often have no access to an index.
            installer = vendoring.vendor_default_wheel(installer, vendored_files)
            is_available = any(file.path for file in installer.files)
        if not is_available:
            requirement = vendoring.INSTALLER_REQUIREMENT
            warnings.append(f"no index has {requirement}, so the nodes need their own uv")
        installer = replace(installer, index=_find_default_index(uv_config, installer_index, pins))

    built_pins = [
        pin for pin in pins if context.is_installed_from_source(pin, target.candidate_nodes)
    ]
    result = _CachedResolution(
        environment=Environment(
            requires_python=resolution.requires_python,
            pins=tuple(pins),
            provided=tuple(resolution.provided),
            everything_provided=is_everything_provided,
            installer=installer,
        ),
        ray_version=resolution.ray_version,
        sources=tuple(resolution.sources),
        versions=resolution.versions,
        files=vendored_files.files,
        input_hashes=vendored_files.input_hashes,
        notes=(*resolution.notes, *warnings),
        lock_changes=tuple(resolution.lock_changes),
        built_on_nodes=tuple(sorted({pin.name for pin in built_pins})),
        package_names=(
            *(pin.name for pin in resolution.pins),
            *(source.name for source in resolution.sources),
        ),
        searches_extra_indexes=searches_extra_indexes,
    )
    return result, resolution.is_cacheable and vendored_files.is_cacheable and not warnings


def _find_default_index(
    uv_config: UvConfig, installer_index: str | None, pins: Sequence[Pin]
) -> str | None:
    """Return the URL that `pins` use for the default index, which a node's mirror replaces.

    A lock does not mark that index. If none is configured, it is the one that uv came from.
    """
    configured_urls = (index["url"] for index in uv_config.indexes if index.get("default"))
    url = normalize_index_url(next(configured_urls, installer_index or ""))
    return next((pin.index for pin in pins if pin.index and pin.index.rstrip("/") == url), None)


def _read_packages(config: Config) -> tuple[RequirementsFile, list[str]]:
    """Return the lines of the `packages` setting, and the hashes of the wheels that it lists."""
    if not config.settings.packages:
        return RequirementsFile([], [], config.directory), []
    (layer,) = config.layers.find_layers("packages")
    lines = split_lines("\n".join(config.settings.packages))
    digests = []
    for index, line in enumerate(lines):
        if _is_wheel_path(line):
            wheel = layer.resolve_path(line)
            if not wheel.is_file():
                raise ConfigError(
                    f"{layer.origin}: the wheel {wheel} in `packages` does not exist",
                    "fix the path; if the wheel is on the nodes, list it in `cluster-wheels`",
                )
            digests.append(Blob.from_file(wheel).sha256)
            lines[index] = f"{wheel.name.partition('-')[0]} @ {wheel.resolve().as_uri()}"
    included = expand_includes(lines, layer.base_directory, f"`packages` ({layer.origin})")
    expanded_lines = list(map(expand_variables, included))
    return RequirementsFile(lines, expanded_lines, layer.base_directory), digests


def _create_extra_requirements(
    config: Config, uv_config: UvConfig, file: RequirementsFile, wheel_digests: list[str]
) -> ExtraRequirements:
    """Combine the `packages` in `file` with `from-source`, whose metadata files are hashed."""
    digests = list(wheel_digests)
    sources = {}
    for layer, path in config.layers.iter_items("from-source"):
        directory = layer.resolve_path(path).resolve()
        if not any((directory / name).is_file() for name in _PROJECT_FILES):
            raise ConfigError(
                f"{layer.origin}: {directory} in `from-source` is not a Python project",
                "name a directory with a pyproject.toml or setup.py",
            )
        pyproject = Pyproject.read(directory)
        digests += _hash_project_metadata(pyproject)
        sources[_get_project_name(pyproject, uv_config)] = directory
    if all(map(is_specifier, file.expanded_lines)):
        return ExtraRequirements(file.expanded_lines, sources, digests)
    return ExtraRequirements([], sources, digests, file)


def _is_wheel_path(requirement: str) -> bool:
    return requirement.endswith(".whl") and not re.search(r"^-|://| @ |\$\{", requirement)


def _hash_project_metadata(pyproject: Pyproject) -> list[str]:
    paths = (pyproject.directory / name for name in _METADATA_FILES)
    digests = [Blob.from_file(path).sha256 for path in paths if path.is_file()]
    return [*digests, cache.compute_digest(evaluate_cache_keys(pyproject))]


def _get_project_name(pyproject: Pyproject, uv_config: UvConfig) -> str:
    """Return the package name. A project with no [project] table must be built to find it."""
    if pyproject.get_table("project"):
        return pyproject.name
    key = (pyproject.directory, _hash_project_metadata(pyproject))
    name: str | None = cache.get_value("names", key)
    if name is None:
        with cache.create_temporary_directory() as directory:
            context = BuildContext(uv_config)
            wheel = build_wheel(pyproject.name, pyproject.directory, directory, context)
        name = canonicalize_name(wheel.name.partition("-")[0])
        cache.set_value("names", key, name)
    return name
