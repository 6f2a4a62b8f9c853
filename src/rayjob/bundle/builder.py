"""Builds a bundle: resolves its environments, builds the local packages and collects the files."""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

from rayjob import cache
from rayjob.bundle.blob import Blob
from rayjob.bundle.files.entries import BundleEntries, create_entries, read_selected_files
from rayjob.bundle.files.imports import check_imports, list_script_tree
from rayjob.bundle.files.notes import create_file_notes
from rayjob.bundle.files.redaction import redact_settings
from rayjob.bundle.files.secret_search import redact_errors, reject_known_secrets
from rayjob.bundle.files.selection import FileSelection
from rayjob.bundle.layout import Layout
from rayjob.bundle.lock import resolution_cache
from rayjob.bundle.lock.export import check_lock
from rayjob.bundle.lock.model import LockedEnvironment
from rayjob.bundle.lock.vendoring import vendor_installer
from rayjob.bundle.model import Bundle, Manifest
from rayjob.bundle.python_pin import find_project_python_request, report_python_change
from rayjob.bundle.settings import create_stored_settings, list_commands
from rayjob.bundle.target import Target
from rayjob.bundle.tree import Tree, scan_project_trees
from rayjob.bundle.uv_config import UvConfig
from rayjob.bundle.wheels.git import get_repository_state, has_uncommitted_package
from rayjob.bundle.wheels.packages import BuiltPackage, PackageBuilder, check_build_settings
from rayjob.bundle.wheels.sources import LocalSource
from rayjob.config.loader import Config
from rayjob.config.project import Project, Pyproject, get_script
from rayjob.errors import ConfigError, RayjobError
from rayjob.process import find_uv
from rayjob.progress import log
from rayjob.protocol.environment import Environment
from rayjob.protocol.spec import MAIN_ENVIRONMENT
from rayjob.protocol.uploads import FILES_PREFIX

_LAUNCHER_SETTINGS = ("provided", "vendor", "cluster-wheels", "build-on-node")

_LockedEnvironments = Mapping[str, LockedEnvironment]
_PackagesByKey = dict[Hashable, BuiltPackage]


def build_bundle(
    config: Config, cluster: Target | None = None, *, include_regular_wheels: bool = False
) -> Bundle:
    """Build the bundle of `config`'s project, for the versions and platform of `cluster`.

    A job does not install the regular wheel of an editable package, unless Ray's uv hook starts
    it. Set `include_regular_wheels` for a bundle that is kept, and so may be used in any way.
    """
    include_regular_wheels |= config.settings.uv_run_runtime_env
    target = (cluster or Target()).merge_settings(config.settings)
    find_uv()  # This initializes sysconfig, which is not thread-safe before Python 3.12.
    with redact_errors(config), ThreadPoolExecutor() as pool:
        project = config.project
        lock_check = pool.submit(check_lock, project)
        workspace_state = pool.submit(
            get_repository_state, project.root.directory, project.member.path
        )
        try:
            locked = resolution_cache.resolve_environments(config, target, lock_check.result)
            git_state = pool.submit(_get_git_state, project, locked, workspace_state.result)
            with cache.create_temporary_directory() as build_directory:
                layout, packages = _build_local_packages(
                    config, locked, build_directory, include_regular_wheels
                )
                bundle, notes = _assemble_bundle(config, locked, layout, packages, git_state.result)
        except RayjobError:
            lock_check.result()  # An outdated lock causes most other errors, so report it first.
            raise
        lock_check.result()
    reject_known_secrets(config, bundle)
    pin_notes = [note for environment in locked.values() for note in environment.notes]
    for note in dict.fromkeys([*pin_notes, *notes]):
        log.info(note)
    report_python_change(find_project_python_request(project), target)
    return bundle


def ensure_installer(bundle: Bundle, config: Config, cluster: Target | None = None) -> Bundle:
    """Add uv to a bundle that has local packages to install but no installer."""
    if bundle.environment.installer or not bundle.environment.packages:
        return bundle

    target = (cluster or Target()).merge_settings(config.settings)
    pyproject = Pyproject.read(config.directory)
    uv_config = UvConfig(config.optional_project or Project(pyproject, pyproject))
    installer, installer_entries = vendor_installer(uv_config, target)
    completed_bundle = replace(
        bundle,
        environment=replace(bundle.environment, installer=installer),
        entries={**bundle.entries, **installer_entries},
    )
    # Preset the cached property, so that the job's metadata still identifies the bundle file.
    vars(completed_bundle)["digest"] = bundle.digest
    return completed_bundle


def get_locked_ray_version(config: Config, cluster: Target) -> str | None:
    """Return the Ray version that a bundle for `cluster` would pin, without building it."""
    target = cluster.merge_settings(config.settings)
    return resolution_cache.resolve_ray_version(config, target)


def _get_git_state(
    project: Project,
    locked: _LockedEnvironments,
    get_workspace_state: Callable[[], tuple[str | None, bool]],
) -> tuple[str | None, bool]:
    """Return the commit, and whether the workspace or a local package outside it has changes."""
    commit, dirty = get_workspace_state()
    if dirty or not commit:
        return commit, dirty
    sources = (source for environment in locked.values() for source in environment.sources)
    directories = {source.real_directory for source in sources if source.directory}
    root = project.root.directory
    return commit, has_uncommitted_package(d for d in directories if not d.is_relative_to(root))


def _assemble_bundle(
    config: Config,
    locked: _LockedEnvironments,
    layout: Layout,
    packages_by_key: _PackagesByKey,
    get_git_state: Callable[[], tuple[str | None, bool]],
) -> tuple[Bundle, list[str]]:
    """Return the bundle, and notes for the user about its files."""
    # A build may have generated files, so they are listed only now.
    selection, packages_by_key = _select_files(config, layout, packages_by_key)
    packages = list(packages_by_key.values())
    entries = create_entries(config, selection, packages, _get_vendored_size(locked))

    main_environment = locked[MAIN_ENVIRONMENT].environment
    external_names = {each.name for each in main_environment.pins}
    external_names |= {each.name for each in main_environment.provided}
    check_imports(config, selection, packages, entries.installed_paths, external_names)

    environments = {}
    archives: dict[str, Blob] = {}
    for name, locked_environment in locked.items():
        environments[name], environment_archives = _complete_environment(
            locked_environment, packages_by_key, entries
        )
        _merge_archives(archives, environment_archives, name)

    commit, dirty = get_git_state()
    manifest = Manifest(
        name=config.project.member.name,
        version=_get_project_version(config.project, packages),
        commit=commit,
        dirty=dirty,
        ray_version=resolution_cache.get_ray_version(locked),
        lock_changes=tuple(change for each in locked.values() for change in each.lock_changes),
        launcher_settings=tuple(key for key in _LAUNCHER_SETTINGS if config.layers.values.get(key)),
        workdir=layout.workdir,
        directories=tuple(sorted(selection.directories)),
        symlinks=dict(sorted(selection.symlinks.items())),
        modification_order=tuple(
            name for name in selection.modification_order if FILES_PREFIX + name in entries.files
        ),
        settings=create_stored_settings(config),
    )
    main_environment = environments.pop(MAIN_ENVIRONMENT)
    bundle = Bundle(
        manifest=manifest,
        environment=main_environment,
        entries={**archives, **entries.files},
        environments=environments,
        excluded_secrets=entries.excluded_secrets,
        package_directories=tuple(layout.package_directories),
        read_files=partial(_read_files, layout, packages_by_key),
    )
    return bundle, list(create_file_notes(config, selection, entries))


def _select_files(
    config: Config, layout: Layout, packages_by_key: _PackagesByKey
) -> tuple[FileSelection, _PackagesByKey]:
    """List the checkout. Return the job's files, and the packages with their listings."""
    trees = scan_checkout(config, layout)
    packages_by_key = {
        key: replace(package, tree=trees[package.locked_source.real_directory])
        if package.locked_source.directory
        else package
        for key, package in packages_by_key.items()
    }
    packages = list(packages_by_key.values())
    return FileSelection(config, layout, trees, packages, list_commands(config)), packages_by_key


def _read_files(
    layout: Layout, packages_by_key: _PackagesByKey, config: Config, paths: Collection[str]
) -> dict[str, Blob | None]:
    selection, packages_by_key = _select_files(config, layout, packages_by_key)
    return read_selected_files(config, selection, list(packages_by_key.values()), paths)


def _build_local_packages(
    config: Config,
    locked: _LockedEnvironments,
    output_directory: Path,
    include_regular_wheels: bool,
) -> tuple[Layout, _PackagesByKey]:
    """Build the path and git packages of all environments, each distinct one once."""
    sources_by_environment = _assign_sources(locked)
    all_sources = [each for sources in sources_by_environment.values() for each in sources.values()]
    locked_names = {name for environment in locked.values() for name in environment.package_names}
    check_build_settings(config, all_sources, locked_names)
    package_names = {s.real_directory: s.path_prefix + s.name for s in all_sources if s.directory}
    layout = Layout(config.project, package_names)
    packages: _PackagesByKey = {}
    for name, sources in sources_by_environment.items():
        context = locked[name].build_context
        builder = PackageBuilder(config, context, layout, output_directory, include_regular_wheels)
        packages.update(zip(sources, builder.build_packages([*sources.values()]), strict=True))
    return layout, packages


def _assign_sources(locked: _LockedEnvironments) -> dict[str, dict[Hashable, LocalSource]]:
    """Return, for each environment, the sources that no earlier environment builds."""
    assigned: dict[Hashable, LocalSource] = {}
    sources_by_environment = {}
    for name, environment in locked.items():
        used_names = {source.name for source in assigned.values()}
        new_sources = {}
        for source in environment.sources:
            key = _get_package_key(source, environment)
            if key in assigned:
                continue
            if source.name in used_names:  # Another environment has a different package so named.
                source = replace(source, path_prefix=f"{name}.{source.path_prefix or '/'}")
            new_sources[key] = source
        assigned |= new_sources
        sources_by_environment[name] = new_sources
    return sources_by_environment


def _get_package_key(source: LocalSource, environment: LockedEnvironment) -> Hashable:
    """Return a value that is equal for sources that build the same package."""
    return replace(source, marker=None), environment.build_context.cache_key


def scan_checkout(config: Config, layout: Layout) -> dict[Path, Tree]:
    """List the files of the project, of the workspace root and of each local package."""
    project = config.project
    directories = [*layout.package_directories]
    script = get_script(project)
    if not script:
        directories += [project.directory, project.root.directory]
    trees = scan_project_trees(config, sorted(set(directories)), layout.package_directories)
    if script:
        script_tree = list_script_tree(script, config)
        # The script may be run from the directory of a package that it depends on.
        tree = trees.setdefault(project.directory, script_tree)
        tree.files |= script_tree.files
        tree.real_paths |= script_tree.real_paths
    return trees


def _get_project_version(project: Project, packages: Sequence[BuiltPackage]) -> str:
    for package in packages:
        is_project = package.tree and package.tree.directory == project.directory
        if is_project and package.version and not get_script(project):
            return package.version
    return str(project.member.get_table("project").get("version", "0"))


def _get_vendored_size(locked: _LockedEnvironments) -> int:
    entries: dict[str, Blob] = {}
    for environment in locked.values():
        entries.update(environment.entries)
    return sum(blob.size for blob in entries.values())


def _complete_environment(
    locked: LockedEnvironment, packages_by_key: _PackagesByKey, entries: BundleEntries
) -> tuple[Environment, Mapping[str, Blob]]:
    """Add its local packages to an environment. Return it with all the entries that it needs."""
    markers = {
        packages_by_key[_get_package_key(source, locked)]: source.marker
        for source in locked.sources
    }
    records = [
        replace(entries.packages[package], marker=marker) for package, marker in markers.items()
    ]
    archive_paths = Environment(packages=tuple(records)).bundle_paths
    archives = {path: entries.archives[path] for path in archive_paths}
    locked = resolution_cache.add_local_packages(locked, records, archives)
    uv_settings = redact_settings(locked.environment.uv_settings)
    return replace(locked.environment, uv_settings=uv_settings), locked.entries


def _merge_archives(
    archives: dict[str, Blob], additions: Mapping[str, Blob], environment_name: str
) -> None:
    for path, blob in additions.items():
        if archives.setdefault(path, blob).sha256 != blob.sha256:
            raise ConfigError(
                f"the environment `{environment_name}` and another need two different files that "
                f"are both named {path.rpartition('/')[2]}",
                "take that package from one source, or give the two different versions",
            )
