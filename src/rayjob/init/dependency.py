"""Adds rayjob to a project as a dependency group, and removes it.

rayjob is on no index, so a requirement for it always has a URL: a bare name would install
whichever package an index offers under that name.
"""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import Version

from rayjob.bundle.uv_config import find_nearest_settings
from rayjob.bundle.wheels.wheel_file import pack_rayjob_wheel
from rayjob.config.project import (
    HOOK_DIRECTORY,
    Pyproject,
    get_requirement_extras,
    get_requirement_name,
)
from rayjob.errors import ConfigError, remove_credentials
from rayjob.init.editor import PyprojectEditor
from rayjob.init.lock import read_locked_versions

TOOL_RAYJOB = ("tool", "rayjob")
BUILD_SYSTEM = ("build-system",)
_DEPENDENCY_GROUPS = ("dependency-groups",)
_TOOL_UV = ("tool", "uv")
_UV_SOURCES = ("tool", "uv", "sources")
_INCLUDE_RAYJOB = {"include-group": "rayjob"}

FileChanges = Mapping[Path, bytes | None]
"""The new content of each file, or None for a file to delete."""


def get_remote_install_url() -> str | None:
    """Return the URL that the running rayjob was installed from (PEP 610), without credentials.

    Return None for a `file:` URL, which other machines cannot use.
    """
    direct_url = json.loads(metadata.distribution("rayjob").read_text("direct_url.json") or "{}")
    url = remove_credentials(direct_url.get("url", "file:"))
    if url.startswith("file:"):
        return None
    vcs_info = direct_url.get("vcs_info")
    if vcs_info:
        url = f"{vcs_info['vcs']}+{url}@{vcs_info['commit_id']}"
    if "subdirectory" in direct_url:
        url += f"#subdirectory={direct_url['subdirectory']}"
    return url


def is_rayjob_requirement(requirement: object) -> bool:
    return isinstance(requirement, str) and get_requirement_name(requirement) == "rayjob"


def depends_on_rayjob(pyproject: Pyproject) -> bool:
    """Return whether rayjob is in the project's lock, or must be, for a hook of rayjob 0.1."""
    requirements = [*_list_dev_requirements(pyproject), *_list_published_requirements(pyproject)]
    is_locked = any(map(is_rayjob_requirement, requirements))
    return is_locked or requires_rayjob_by_name_to_build(pyproject)


def requires_rayjob_by_name_to_build(pyproject: Pyproject) -> bool:
    requirements = pyproject.get_table(*BUILD_SYSTEM).get("requires", [])
    return any("@" not in text for text in filter(is_rayjob_requirement, requirements))


def add_dependency(root: PyprojectEditor, editors: Sequence[PyprojectEditor]) -> FileChanges:
    """Make each of `editors` require the running rayjob, by its URL or as a committed wheel."""
    root_pyproject = Pyproject.read(root.path.parent)
    _check_not_downgrade(root_pyproject)
    files: dict[Path, bytes | None] = dict.fromkeys(_list_wheels(root))
    url = get_remote_install_url()
    for editor in editors:
        if url or editor is not root:
            editor.remove_key(_UV_SOURCES, "rayjob")
    if url is None:
        _check_uv_settings_remain_in_effect(root_pyproject)
        wheel = pack_rayjob_wheel()
        wheel_path = root.path.with_name(HOOK_DIRECTORY) / wheel.filename
        # Another zlib may compress differently, and the lock has the hash of the existing wheel.
        files[wheel_path] = wheel_path.read_bytes() if wheel_path in files else wheel.content
        # uv expands PROJECT_ROOT to the current directory, so only the source works from any
        # directory. The URL is for tools that ignore sources, and would otherwise query an index.
        relative_path = f"{HOOK_DIRECTORY}/{wheel.filename}"
        url = f"file:///${{PROJECT_ROOT}}/{relative_path}"
        root.set_value(_UV_SOURCES, "rayjob", {"path": relative_path})
    for editor in editors:
        _add_rayjob_group(editor, url)
    return files


def remove_dependency(editor: PyprojectEditor) -> FileChanges:
    """Undo `add_dependency` in one pyproject.toml."""
    pyproject = Pyproject.read(editor.path.parent)
    _check_not_published(pyproject)
    editor.remove_key(_UV_SOURCES, "rayjob")
    editor.remove_items(_TOOL_UV, "dev-dependencies", is_rayjob_requirement)
    groups = pyproject.get_table(*_DEPENDENCY_GROUPS)
    for group in groups:
        editor.remove_items(_DEPENDENCY_GROUPS, group, is_rayjob_requirement)

    if editor.get_value(_DEPENDENCY_GROUPS, "rayjob") == []:
        for group in groups:
            editor.remove_items(_DEPENDENCY_GROUPS, group, lambda item: item == _INCLUDE_RAYJOB)
        editor.remove_key(_DEPENDENCY_GROUPS, "rayjob")
        default_groups = pyproject.get_table(*_TOOL_UV).get("default-groups", [])
        if isinstance(default_groups, list):
            editor.remove_items(_TOOL_UV, "default-groups", lambda name: name == "rayjob")
        is_dev_used = "dev" in default_groups or any(
            {"include-group": "dev"} in items for items in groups.values()
        )
        if editor.get_value(_DEPENDENCY_GROUPS, "dev") == [] and not is_dev_used:
            editor.remove_key(_DEPENDENCY_GROUPS, "dev")
    return dict.fromkeys(_list_wheels(editor))


def _list_wheels(editor: PyprojectEditor) -> list[Path]:
    return list(editor.path.with_name(HOOK_DIRECTORY).glob("rayjob-*.whl"))


def _check_not_downgrade(root: Pyproject) -> None:
    running_version = metadata.version("rayjob")
    for locked_version in read_locked_versions(root.lock_path).get("rayjob", ()):
        if Version(locked_version) > Version(running_version):
            raise ConfigError(
                f"the project has rayjob {locked_version}, and `init` would downgrade it to "
                f"{running_version}",
                "use the project's own, with `uv run rayjob init`",
            )


def _check_uv_settings_remain_in_effect(root: Pyproject) -> None:
    """Reject a project that inherits uv's settings, which it does only without `[tool.uv]`."""
    nearest = find_nearest_settings(root)
    if nearest and nearest[0].parent != root.directory:
        raise ConfigError(
            "rayjob's wheel needs [tool.uv.sources], and with that table uv would stop reading "
            f"{nearest[0]}",
            "install rayjob from its git URL, or copy those settings into [tool.uv] first",
        )


def _check_not_published(pyproject: Pyproject) -> None:
    if any(map(is_rayjob_requirement, _list_published_requirements(pyproject))):
        raise ConfigError(
            f"{pyproject.path} lists rayjob among the project's own dependencies, "
            "so installing its wheel would query an index for that name",
            "remove it there; `rayjob init --dependency` adds it to the `dev` group",
        )


def _add_rayjob_group(editor: PyprojectEditor, url: str) -> None:
    """Move rayjob to a dependency group of its own, so that the hook can install only rayjob."""
    pyproject = Pyproject.read(editor.path.parent)
    _check_not_published(pyproject)
    editor.remove_items(_TOOL_UV, "dev-dependencies", is_rayjob_requirement)
    for group in dict.fromkeys([*pyproject.get_table(*_DEPENDENCY_GROUPS), "dev"]):
        if group == "rayjob":
            continue
        had_rayjob = editor.remove_items(_DEPENDENCY_GROUPS, group, is_rayjob_requirement)
        if had_rayjob or group == "dev":
            editor.append_item(_DEPENDENCY_GROUPS, group, _INCLUDE_RAYJOB)

    requirement = _format_requirement(pyproject, url)
    editor.remove_items(
        _DEPENDENCY_GROUPS,
        "rayjob",
        lambda item: is_rayjob_requirement(item) and item != requirement,
    )
    editor.append_item(_DEPENDENCY_GROUPS, "rayjob", requirement)
    default_groups = editor.get_value(_TOOL_UV, "default-groups")
    if isinstance(default_groups, list) and "dev" not in default_groups:
        editor.append_item(_TOOL_UV, "default-groups", "rayjob")


def _format_requirement(pyproject: Pyproject, url: str) -> str:
    """Return a requirement for rayjob at `url`, with the extras that `pyproject` already uses."""
    extras: set[str] = set()
    for existing in filter(is_rayjob_requirement, _list_dev_requirements(pyproject)):
        extras.update(get_requirement_extras(existing))
    name = f"rayjob[{','.join(sorted(extras))}]" if extras else "rayjob"
    requirement = f"{name} @ {url}"
    requires_python = pyproject.get_table("project").get("requires-python", ">=3.10")
    with suppress(InvalidSpecifier):  # `uv lock` reports it later.
        if SpecifierSet(str(requires_python)).contains("3.9.99"):
            requirement += " ; python_version >= '3.10'"
    return requirement


def _list_dev_requirements(pyproject: Pyproject) -> list[str]:
    groups = pyproject.get_table(*_DEPENDENCY_GROUPS).values()
    requirements = [requirement for group in groups for requirement in group]
    return [*requirements, *pyproject.get_table(*_TOOL_UV).get("dev-dependencies", [])]


def _list_published_requirements(pyproject: Pyproject) -> list[str]:
    extras = pyproject.get_table("project", "optional-dependencies").values()
    requirements = [requirement for extra in extras for requirement in extra]
    return [*pyproject.get_table("project").get("dependencies", []), *requirements]
