"""Finds the files that git ignores, but that the build backend makes part of an editable package.

Such files are usually generated, like `_version.py`. Only the regular wheel shows which they are.
"""

import os
import zipfile
from pathlib import Path

from rayjob import cache, progress
from rayjob.bundle.blob import Blob
from rayjob.bundle.tree import Tree
from rayjob.bundle.wheels.backend import build_wheel
from rayjob.bundle.wheels.packages import BuiltPackage, EditableWheel

_BUILD_SETTINGS_FILES = ("pyproject.toml", "setup.py", "setup.cfg", "MANIFEST.in", "hatch.toml")
_MODULE_SUFFIXES = (".py", ".so")


def list_packaged_ignored_files(package: BuiltPackage) -> list[str]:
    """Return the names in `package.tree.ignored` of the files that the regular wheel has."""
    assert package.tree and package.editable_wheel
    candidates = _list_candidates(package.tree, package.editable_wheel)
    if not candidates:
        return []
    members = set(_list_wheel_members(package, sorted(candidates)))
    # An import hook may give a package another name than its directory has.
    members |= {"/" + member.partition("/")[2] for member in members}
    return [name for name, paths in candidates.items() if not members.isdisjoint(paths)]


def list_top_level_names(package: BuiltPackage) -> set[str]:
    """Return the names of the top-level files and directories of the regular wheel."""
    assert package.tree
    inputs = sorted({name.partition("/")[0] for name in package.tree.files})
    return {member.partition("/")[0] for member in _list_wheel_members(package, inputs)}


def _list_candidates(tree: Tree, wheel: EditableWheel) -> dict[str, list[str]]:
    """Return the ignored files that are importable, each with its possible paths in the wheel."""
    candidates: dict[str, list[str]] = {}
    if not tree.ignored:
        return candidates
    # A flat layout makes the whole project importable, but logs and data are in no package.
    modules = [name for name in (*tree.files, *tree.ignored) if name.endswith(_MODULE_SUFFIXES)]
    code_names = {name.partition("/")[0] for name in modules if not name.startswith(".")}
    for name in tree.ignored:
        if name.partition("/")[0] not in code_names or tree.is_excluded(name):
            continue
        path = tree.prefix + name
        for directory in wheel.import_paths:
            if path.startswith(f"{directory}/"):
                candidates.setdefault(name, []).append(path.removeprefix(f"{directory}/"))
        for hook_path in wheel.hook_paths:
            hook_path = hook_path.removesuffix("/__init__.py")
            if path.startswith((f"{hook_path}/", f"{hook_path}.")) or path == hook_path:
                relative_path = os.path.relpath(path, os.path.dirname(hook_path))
                paths = [relative_path, path.removeprefix(hook_path)]
                candidates.setdefault(name, []).extend(paths)
    return candidates


def _list_wheel_members(package: BuiltPackage, inputs: list[str]) -> list[str]:
    """List the regular wheel. It is built again only if `inputs` or the build settings change."""
    if package.wheel:
        return _list_archive(package.wheel)
    source = package.locked_source
    directory = source.real_directory
    settings_paths = [directory / name for name in _BUILD_SETTINGS_FILES]
    settings_paths += [parent / ".gitignore" for parent in (directory, *directory.parents)]
    hashes = [Blob.from_file(path).sha256 for path in settings_paths if os.access(path, os.R_OK)]
    key = (directory, inputs, hashes, package.context.cache_key)
    members: list[str] | None = cache.get_value("members", key)
    if members is None:
        with (
            cache.create_temporary_directory() as output_directory,
            progress.report_step(f"listing the files of {source.name}"),
        ):
            wheel = build_wheel(source.name, directory, output_directory, package.context)
            members = _list_archive(wheel)
        cache.set_value("members", key, members)
    return members


def _list_archive(path: Path) -> list[str]:
    with zipfile.ZipFile(path) as archive:
        return archive.namelist()
