"""Plans and applies the changes of `rayjob init`, and reverts them if the lock is then rejected."""

import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rayjob.cluster.python_support import find_missing_ray
from rayjob.config.address import identify_endpoint, parse_dashboard_url
from rayjob.config.conversion import suggest_conversion
from rayjob.config.layers import LOCAL_CLUSTER, Layers
from rayjob.config.loader import Config, Request, load_config
from rayjob.config.model import ToolSettings
from rayjob.config.project import HOOK_DIRECTORY, Project, Pyproject
from rayjob.config.validation import validate_settings
from rayjob.errors import ConfigError, remove_credentials
from rayjob.init import ado, dependency, hook
from rayjob.init.dependency import TOOL_RAYJOB, FileChanges
from rayjob.init.editor import PyprojectEditor
from rayjob.init.entrypoint import infer_entrypoint
from rayjob.init.lock import update_lock
from rayjob.process import CommandError, run_command
from rayjob.protocol.filesystem import DEFAULT_MODE, open_atomically
from rayjob.urls import VARIABLE_REFERENCE

_GITIGNORE_CONTENT = b"!*.whl\n.venv\n__pycache__\n"

_Editors = dict[Path, PyprojectEditor]
"""An editor for the pyproject.toml of each workspace member, by its directory."""


@dataclass(frozen=True)
class InitOptions:
    address: str | None = None
    entrypoint: str | None = None
    from_ado: Path | None = None
    hook: bool | None = None
    """Whether to add the build hook. An existing one is updated in any case."""
    dependency: bool = False
    """Whether to add rayjob to the lock. An existing dependency is updated in any case."""
    remove: bool = False
    """Remove `hook` or `dependency` instead; both, if neither is set."""


@dataclass(frozen=True)
class SetupPlan:
    config: Config
    files: FileChanges
    changes: list[str]
    """A description of each change, for the user."""
    updates_lock: bool
    cluster_name: str | None = None
    """The cluster that the options describe."""


def plan_setup(directory: Path, package: str | None, options: InitOptions) -> SetupPlan:
    """Compute the changes that set up the project in `directory`, without writing any.

    Clusters and rayjob's wheel are added to the workspace root, where all members share them.
    """
    config = load_config(Request(project=directory, package=package))
    _check_is_uv_project(config.optional_project, directory)
    project = config.project
    editors = _create_editors(project)
    if options.remove:
        files, updates_lock = _remove_rayjob(project, options, editors)
        return _create_plan(config, editors, files, updates_lock)

    root = editors[project.root.directory]
    member = editors[project.directory]
    cluster_name = _add_settings(config, options, member, root)
    files = {}
    # Members share one lock, so all that require rayjob must require the same one.
    dependents = _list_dependents(editors)
    if options.dependency:
        dependents.append(member)
    if dependents:
        files |= dependency.add_dependency(root, list(dict.fromkeys([root, *dependents])))
    for editor in editors.values():
        files |= hook.configure_hook(editor, options.hook if editor is member else None)
    for editor in (root, member):
        settings = editor.get_value(("tool",), "rayjob") or {}
        validate_settings(ToolSettings, settings, str(editor.path), TOOL_RAYJOB)
    return _create_plan(config, editors, files, bool(dependents), cluster_name)


def apply_setup(plan: SetupPlan) -> list[str]:
    """Write the files of `plan` and update the lock. Return a description of each change."""
    project = plan.config.project
    original_lock = _read_file(project.lock_path)
    with _restore_on_error([*plan.files, project.lock_path]):
        for path, content in plan.files.items():
            _update_file(path, content)
        hook_paths = [path for path in plan.files if HOOK_DIRECTORY in path.parts]
        _check_not_ignored(hook_paths, project.root.directory)
        if plan.updates_lock:
            _update_lock(plan.config)
    for path in plan.files:
        if path.parent.name == HOOK_DIRECTORY and not path.with_name(".gitignore").exists():
            _delete_ignored_files(path.parent)
    if _read_file(project.lock_path) == original_lock:
        return list(plan.changes)
    return [*plan.changes, "updated uv.lock"]


def _check_is_uv_project(project: Project | None, directory: Path) -> None:
    root_directory = project.root.directory if project else directory.absolute()
    fix = suggest_conversion(root_directory)
    if fix:
        raise ConfigError(f"{root_directory} has no uv.lock", f"{fix}; then run `rayjob init`")


def _create_editors(project: Project) -> _Editors:
    """Return editors for the project, its workspace root, and the members that mention rayjob."""
    members = map(Pyproject.read, project.root.member_directories)
    pyprojects = [*project.pyprojects, *(m for m in members if b"rayjob" in m.path.read_bytes())]
    return {pyproject.directory: PyprojectEditor(pyproject.path) for pyproject in pyprojects}


def _list_dependents(editors: _Editors) -> list[PyprojectEditor]:
    return [editors[path] for path in editors if dependency.depends_on_rayjob(Pyproject.read(path))]


def _remove_rayjob(
    project: Project, options: InitOptions, editors: _Editors
) -> tuple[dict[Path, bytes | None], bool]:
    """Return the files that change, and whether the lock does. A root stands for all members."""
    root = editors[project.root.directory]
    member = editors[project.directory]
    selected = list(editors.values()) if member is root else [member]
    files: dict[Path, bytes | None] = {}
    if options.hook or not options.dependency:
        for editor in selected:
            files |= hook.remove_hook(editor)
    if options.hook and not options.dependency:
        return files, False

    dependents = _list_dependents(editors)
    # The root has the wheel and its source, which other members may still need.
    removed = [editor for editor in dependents if editor in selected]
    if removed and {*dependents} <= {root, *selected}:
        removed = list(dict.fromkeys([*removed, root]))
    for editor in removed:
        files |= dependency.remove_dependency(editor)
        if options.dependency and not options.hook:
            files |= hook.configure_hook(editor, None)  # An older hook needs the dependency.
    return files, bool(removed) and project.lock_path.exists()


def _create_plan(
    config: Config,
    editors: _Editors,
    files: dict[Path, bytes | None],
    updates_lock: bool,
    cluster_name: str | None = None,
) -> SetupPlan:
    for directory in {path.parent for path in files}:
        paths = {*directory.glob("*.whl"), *directory.glob("*.py"), *files}
        is_used = any(files.get(path, True) for path in paths if path.parent == directory)
        files[directory / ".gitignore"] = _GITIGNORE_CONTENT if is_used else None
    files = {path: content for path, content in files.items() if content != _read_file(path)}
    changes = [change for editor in editors.values() for change in editor.changes]
    for path, content in files.items():
        changes.append(f"{'wrote' if content else 'removed'} {os.path.relpath(path)}")
    files |= {editor.path: editor.render_content() for editor in editors.values() if editor.changes}
    return SetupPlan(config, files, changes, updates_lock, cluster_name)


def _add_settings(
    config: Config, options: InitOptions, member: PyprojectEditor, root: PyprojectEditor
) -> str | None:
    """Add the entrypoint, settings and cluster of `options`. Return the name of that cluster."""
    settings: dict[str, Any] = {}
    cluster: dict[str, Any] = {}
    if options.from_ado:
        settings, cluster = ado.convert_context(options.from_ado, config.project.directory)
    if options.address:
        cluster.pop("port-forward", None)
        cluster["address"] = options.address
    if "address" in cluster:
        _validate_address(cluster["address"])
    command = options.entrypoint
    if not command and not config.settings.command and not config.sources.jobs:
        if options.from_ado:
            command = ado.suggest_operation_command(config.project.directory)
        command = command or infer_entrypoint(config.project)
    if command:
        member.set_value(TOOL_RAYJOB, "entrypoint", command)
    for key, value in settings.items():
        member.set_default(TOOL_RAYJOB, key, value)
    return _add_cluster(cluster, config, member, root)


def _validate_address(address: str) -> None:
    if VARIABLE_REFERENCE.search(address) and remove_credentials(address) == address:
        return
    url = parse_dashboard_url(address, "the address")
    if remove_credentials(url) != url:
        raise ConfigError("the address contains a password", 'use `headers` with "${NAME}" instead')


def _add_cluster(
    cluster: dict[str, Any], config: Config, member: PyprojectEditor, root: PyprojectEditor
) -> str | None:
    """Add `cluster`, which may be empty, and ensure a default cluster. Return the name."""
    sources = config.sources
    if not cluster and config.shared_sources.clusters:
        return None  # A project's default would override that of the configuration files.
    project_names = [*(sources.clusters.keys() - config.shared_sources.clusters.keys())]
    name = _select_cluster_name(cluster, config) if cluster else LOCAL_CLUSTER
    if cluster and sources.default_cluster == LOCAL_CLUSTER:
        editor = member if member.get_value(TOOL_RAYJOB, "default-cluster") else root
        editor.set_value(TOOL_RAYJOB, "default-cluster", name)
    elif not sources.default_cluster and not sources.clusters:
        root.set_default(TOOL_RAYJOB, "default-cluster", name)
    elif not sources.default_cluster and cluster and len(project_names) == 1:
        # The only cluster was the implicit default, and must remain the default.
        root.set_default(TOOL_RAYJOB, "default-cluster", project_names[0])
    for key, value in cluster.items():
        root.set_default((*TOOL_RAYJOB, "clusters", name), key, value)
    return name if cluster else None


def _select_cluster_name(cluster: dict[str, Any], config: Config) -> str:
    """Return the name of the existing cluster with the same endpoint, or else an unused name."""
    endpoint = identify_endpoint(cluster)
    for name in dict.fromkeys([*config.sources.clusters, *config.shared_sources.clusters]):
        shared_layers = config.shared_sources.clusters.get(name, [])
        layers = Layers([*shared_layers, *config.sources.clusters.get(name, [])])
        if endpoint == identify_endpoint(layers.values):
            return name
    name = "remote"
    number = 1
    while name in config.sources.clusters or name in config.shared_sources.clusters:
        number += 1
        name = f"remote-{number}"
    return name


def _check_not_ignored(paths: list[Path], root: Path) -> None:
    existing_paths = filter(Path.exists, paths)
    try:
        output = run_command("git", "check-ignore", "--", *existing_paths, cwd=root)
    except CommandError:  # git fails if it ignores none of the paths, and outside a repository.
        return
    raise ConfigError(
        f"git would ignore {output.splitlines()[0]}, which every clone of the project needs",
        f"add the line `!{HOOK_DIRECTORY}/` to .gitignore, and run `rayjob init` again",
    )


def _update_lock(config: Config) -> None:
    try:
        update_lock(config.project.lock_path)
    except CommandError as error:
        missing_ray = find_missing_ray(config)
        if missing_ray and missing_ray.explains(error):
            fix = f"{missing_ray.fix}, and run `rayjob init` again"
            raise ConfigError(missing_ray.message, fix) from None
        raise


def _delete_ignored_files(hook_directory: Path) -> None:
    """Delete what builds left in `hook_directory`, and then the directory, if it is empty."""
    for name in (".venv", "__pycache__"):
        shutil.rmtree(hook_directory / name, ignore_errors=True)
    with suppress(OSError):
        hook_directory.rmdir()


@contextmanager
def _restore_on_error(paths: list[Path]) -> Iterator[None]:
    originals = {path: _read_file(path) for path in paths}
    try:
        yield
    except BaseException:
        for path, content in originals.items():
            if _read_file(path) != content:
                _update_file(path, content)
        raise


def _read_file(path: Path) -> bytes | None:
    return path.read_bytes() if path.exists() else None


def _update_file(path: Path, content: bytes | None) -> None:
    """Replace the content of `path`, preserving its mode, or delete it if `content` is None."""
    path = path.resolve()
    try:
        if content is None:
            path.unlink()
            with suppress(OSError):  # The directory may contain other files.
                path.parent.rmdir()
            return
        path.parent.mkdir(exist_ok=True)
        with open_atomically(path, DEFAULT_MODE) as file:
            file.write(content)
            if path.exists():
                os.fchmod(file.fileno(), stat.S_IMODE(path.stat().st_mode))
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}", "make it writable") from None
