"""Tells the user where the job's files differ from the checkout in a way that is easy to miss."""

import glob
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from rayjob.bundle.files.entries import BundleEntries
from rayjob.bundle.files.selection import FileSelection, list_path_arguments
from rayjob.bundle.tree import TOOL_OUTPUT
from rayjob.config.loader import Config
from rayjob.config.model import get_source_and_target
from rayjob.config.project import get_script
from rayjob.config.sweep import expand_arguments
from rayjob.progress import format_names

_MAX_LISTED_NAMES = 4


def create_file_notes(
    config: Config, selection: FileSelection, entries: BundleEntries
) -> Iterator[str]:
    """Yield a message about each kind of difference."""
    directory = config.project.directory
    excluded_secrets = entries.excluded_secrets
    ignored_paths = list(selection.packaged_ignored_paths)
    for tree in selection.trees.values():
        ignored_paths += entries.installed_paths.intersection(map(tree.get_path, tree.ignored))
    included = {os.path.relpath(path, directory) for path in ignored_paths}
    included.difference_update(excluded_secrets)
    if included:
        yield (
            "git ignores these files, but they are sent because a package's wheel has them: "
            f"{format_names(sorted(included), _MAX_LISTED_NAMES)}; to omit one, add it to `exclude`"
        )

    env_file = None if config.env_files else _find_absent_env_file(config, selection)
    if env_file and env_file not in excluded_secrets:
        yield f'{env_file} is not sent; to send its variables, set `env-file = "{env_file}"`'

    for description, paths in (
        ("which the command names", _list_command_paths(config)),
        ("which a symbolic link points to", selection.link_targets.values()),
        ("next to the script", _list_script_siblings(config)),
    ):
        names = [
            os.path.relpath(path, directory) for path in _filter_absent(config, selection, paths)
        ]
        if names:
            setting = json.dumps(names[:1], ensure_ascii=False)
            yield (
                f"the job lacks {format_names(names, _MAX_LISTED_NAMES)}, {description}; "
                f"to send a path, set `additional-files = {setting}`"
            )


def _find_absent_env_file(config: Config, selection: FileSelection) -> str | None:
    """Return the `.env` that `load_dotenv()` would find, relative to the project."""
    start_directory = config.project.directory / config.start_directory
    for directory in (start_directory, *start_directory.parents):
        path = directory / ".env"
        if selection.layout.is_in_checkout(path) and os.path.isfile(path):
            is_absent = _filter_absent(config, selection, [path])
            return os.path.relpath(path, config.project.directory) if is_absent else None
    return None


def _list_command_paths(config: Config) -> Iterator[Path]:
    """Yield the existing paths that the command's arguments name, and a match of each pattern."""
    start_directory = config.project.directory / config.start_directory
    arguments = expand_arguments(config.request.sweep, config.settings.command[1:])
    for argument in list_path_arguments(arguments):
        if "\0" in argument:
            continue
        if os.path.exists(start_directory / argument):
            yield start_directory / argument
        elif "/" in argument and not any(map(str.isspace, argument)):
            match = next(glob.iglob(argument, root_dir=start_directory), None)
            if match:
                yield start_directory / match


def _list_script_siblings(config: Config) -> list[Path]:
    script = get_script(config.project)
    if not script:
        return []
    return [
        path
        for path in sorted(script.directory.iterdir())
        if not path.name.startswith(".")
        and not TOOL_OUTPUT.fullmatch(path.name)
        and path.suffix not in (".py", ".lock")
        and path.name != "pyproject.toml"
    ]


def _filter_absent(config: Config, selection: FileSelection, paths: Iterable[Path]) -> list[Path]:
    """Return those `paths` that exist here, and that no setting gives the job."""
    directory = config.project.directory
    provided = [directory / name for name in config.settings.links]
    for layer, item in config.layers.iter_items("secret-files"):
        provided.append(layer.resolve_path(get_source_and_target(item)[0]))
    normalized_paths = dict.fromkeys(Path(os.path.normpath(path)) for path in paths)
    directories = selection.list_directories() if normalized_paths else set()
    absent = []
    for path in normalized_paths:
        if not os.path.exists(path) or any(path.is_relative_to(other) for other in provided):
            continue
        names = map(selection.layout.find_name, (path, path.resolve()))
        if not any(name in directories or selection.has_file_or_link(name or "") for name in names):
            absent.append(path)
    return absent
