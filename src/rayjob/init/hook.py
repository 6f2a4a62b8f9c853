"""Adds, updates and removes a project's copy of the hook for `uv build`."""

import re

from rayjob.bundle.wheels.wheel_file import PACKAGE_DIRECTORY
from rayjob.config.project import (
    HATCH_HOOK_TABLE,
    HOOK_DIRECTORY,
    HOOK_MODULE,
    INSTALLED_HOOK_MODULE,
    Pyproject,
)
from rayjob.config.readers import read_text, read_toml
from rayjob.errors import ConfigError
from rayjob.init.dependency import (
    BUILD_SYSTEM,
    TOOL_RAYJOB,
    FileChanges,
    is_rayjob_requirement,
    requires_rayjob_by_name_to_build,
)
from rayjob.init.editor import PyprojectEditor

_HOOK_PATH = HATCH_HOOK_TABLE["path"]
_HATCH_HOOKS = ("tool", "hatch", "build", "hooks")
_ALL_HATCH_HOOKS = (
    _HATCH_HOOKS,
    ("tool", "hatch", "build", "targets", "wheel", "hooks"),
    ("tool", "hatch", "build", "targets", "sdist", "hooks"),
)
_BUILD_FIX = "omit --hook; `rayjob build` writes the same bundle"


def configure_hook(editor: PyprojectEditor, enable: bool | None) -> FileChanges:
    """Update the project's build hook, or add one if `enable` is true.

    A hook that requires rayjob by its bare name is replaced, or removed if `enable` is false.
    """
    if requires_rayjob_by_name_to_build(Pyproject.read(editor.path.parent)):
        remove_hook(editor)
        if enable is None:
            enable = True
    if enable and not _has_hook(editor):
        _add_hook(editor)
    if not _has_hook(editor):
        return {}

    path = editor.path.parent / _HOOK_PATH
    source = read_text(PACKAGE_DIRECTORY / "plugin/backend.py")
    existing_source = read_text(path) if path.exists() else ""
    if _parse_revision(existing_source) > _parse_revision(source):
        raise ConfigError(
            f"{path} is from a newer rayjob than this one, and `init` would downgrade it",
            "upgrade rayjob, and run `rayjob init` again",
        )
    return {} if source == existing_source else {path: source.encode()}


def remove_hook(editor: PyprojectEditor) -> FileChanges:
    """Restore the project's own backend, whether the hook is a copy or a build requirement."""
    editor.remove_items(BUILD_SYSTEM, "requires", is_rayjob_requirement)
    for hooks in _ALL_HATCH_HOOKS:
        editor.remove_key(hooks, "rayjob")
    if editor.get_value(_HATCH_HOOKS, "custom") == HATCH_HOOK_TABLE:
        editor.remove_key(_HATCH_HOOKS, "custom")

    backend = editor.get_value(BUILD_SYSTEM, "build-backend")
    if backend in (HOOK_MODULE, INSTALLED_HOOK_MODULE):
        wrapped_backend = editor.get_value(TOOL_RAYJOB, "build-backend")
        if not wrapped_backend:
            raise ConfigError(
                f"{editor.path} does not name the backend that rayjob's hook wraps",
                'name it in [tool.rayjob], as in build-backend = "uv_build"',
            )
        editor.set_value(BUILD_SYSTEM, "build-backend", wrapped_backend)
        editor.remove_key(TOOL_RAYJOB, "build-backend")
    if backend == HOOK_MODULE:
        editor.remove_key(BUILD_SYSTEM, "backend-path")
    return {editor.path.parent / _HOOK_PATH: None}


def _parse_revision(source: str) -> int:
    match = re.search(r"build hook, revision (\d+)", source)
    return int(match[1]) if match else 0


def _has_hook(editor: PyprojectEditor) -> bool:
    """Return whether the project's build uses the copy of the hook in `HOOK_DIRECTORY`."""
    if editor.get_value(BUILD_SYSTEM, "build-backend") == HOOK_MODULE:
        return True
    return bool(editor.get_value(_HATCH_HOOKS, "custom") == HATCH_HOOK_TABLE)


def _add_hook(editor: PyprojectEditor) -> None:
    """Configure the hook as a Hatchling hook or as a wrapper."""
    # A build that requires rayjob by URL uses the installed hook.
    if any(map(is_rayjob_requirement, editor.get_value(BUILD_SYSTEM, "requires") or [])):
        return
    backend = editor.get_value(BUILD_SYSTEM, "build-backend")
    if not backend:
        raise ConfigError(f"{editor.path} has no `build-backend` to add the hook to", _BUILD_FIX)
    if backend == "hatchling.build" and _can_add_custom_hook(editor):
        editor.set_value((*_HATCH_HOOKS, "custom"), "path", _HOOK_PATH)
    elif editor.get_value(BUILD_SYSTEM, "backend-path"):
        raise ConfigError(f"the hook cannot wrap the `backend-path` of {editor.path}", _BUILD_FIX)
    else:
        editor.set_value(TOOL_RAYJOB, "build-backend", backend)
        editor.set_value(BUILD_SYSTEM, "build-backend", HOOK_MODULE)
        editor.set_value(BUILD_SYSTEM, "backend-path", [HOOK_DIRECTORY])


def _can_add_custom_hook(editor: PyprojectEditor) -> bool:
    # The [build] table of hatch.toml overrides that of pyproject.toml.
    hatch_toml = editor.path.with_name("hatch.toml")
    if hatch_toml.exists() and "build" in read_toml(hatch_toml):
        return False
    # Hatchling supports only one custom hook.
    return all(editor.get_value(hooks, "custom") is None for hooks in _ALL_HATCH_HOOKS)
