"""The `exclude` setting, whose patterns apply to the project that sets them."""

import json
import os
import re
from collections.abc import Callable, Collection, Iterable
from fnmatch import fnmatchcase
from pathlib import Path

from rayjob.config.layers import Layer, read_sources
from rayjob.config.loader import Config
from rayjob.config.project import Project, Pyproject
from rayjob.errors import ConfigError


class ExcludeRules:
    """A predicate on the names of files under `directory`.

    By default, `directory` holds files of the job's own project. With `is_other_project`, it is a
    dependency or the workspace root. It then has its own patterns and those that it inherits, and
    any other pattern applies only if it starts with the path to `directory`.
    """

    def __init__(self, config: Config, directory: Path, is_other_project: bool = False) -> None:
        layers = config.layers.find_layers("exclude")
        if is_other_project and directory != config.project.root.directory:
            layers = [*_read_exclude_layers(directory), *layers]
            layers.sort(key=lambda layer: layer.base_directory not in directory.parents)

        self._specs = []
        for layer in reversed(layers):
            from pathspec import GitIgnoreSpec

            patterns = layer.values["exclude"]
            prefix = ""
            if is_other_project and not _is_inherited(layer, directory, config.project):
                patterns = _rebase_patterns(patterns, layer.base_directory, directory)
            elif layer.base_directory in directory.parents:
                prefix = f"{os.path.relpath(directory, layer.base_directory)}/"
            elif layer.base_directory != directory and directory != config.project.directory:
                prefix = "<outside>/"  # Only patterns that are not anchored can match.
            try:
                self._specs.append((prefix, GitIgnoreSpec.from_lines(patterns)))
            except ValueError as error:
                raise ConfigError(f"{layer.origin}: {error}", "fix it in `exclude`") from None

    def __call__(self, name: str) -> bool:
        """Return whether `name` is excluded. A directory's name ends in a slash."""
        for prefix, spec in self._specs:
            is_excluded = spec.check_file(prefix + name).include
            if is_excluded is not None:
                return is_excluded
        return False


def create_additional_rules(
    config: Config, directory: Path, package_directories: Collection[Path]
) -> Callable[[str], bool]:
    """Return the rules for a directory in `additional-files`: the job's, and its project's."""
    is_excluded_by_job = ExcludeRules(config, directory)
    projects = {*config.project.root.member_directories, *package_directories}
    owner = find_nearest(directory, projects)
    if owner is None or owner == config.project.directory:
        return is_excluded_by_job
    is_excluded_by_owner = ExcludeRules(config, owner, is_other_project=True)
    prefix = "".join(f"{part}/" for part in directory.relative_to(owner).parts)
    return lambda name: is_excluded_by_job(name) or is_excluded_by_owner(prefix + name)


def find_nearest(path: Path, candidates: Collection[Path]) -> Path | None:
    """Return `path` or its nearest ancestor that is among `candidates`, if any."""
    return next((each for each in (path, *path.parents) if each in candidates), None)


def format_exclude_fix(name: str, owner: Path, project_directory: Path) -> str:
    """Return the instruction that excludes `name` in the project at `owner`."""
    pattern = json.dumps("/" + re.sub(r"([\\*?\[])", r"\\\1", name), ensure_ascii=False)
    pyproject = os.path.relpath(owner / "pyproject.toml", project_directory)
    return f"add `exclude = [{pattern}]` to [tool.rayjob] in {pyproject}"


def _read_exclude_layers(directory: Path) -> list[Layer]:
    pyproject = Pyproject.read(directory)
    if "exclude" not in pyproject.get_table("tool", "rayjob"):
        return []
    return read_sources(Project(pyproject, pyproject)).base


def _is_inherited(layer: Layer, directory: Path, project: Project) -> bool:
    """Return whether `layer` belongs to `directory`, or holds the workspace's shared settings."""
    root = project.root.directory
    is_shared = layer.base_directory == root and root != project.directory
    return layer.base_directory == directory or (is_shared and directory.is_relative_to(root))


def _rebase_patterns(patterns: Iterable[str], base_directory: Path, directory: Path) -> list[str]:
    """Return those patterns that spell out a path into `directory`, made relative to it."""
    depth = len(directory.parts)
    rebased = []
    for pattern in patterns:
        negation = "!" if pattern.startswith("!") else ""
        relative_pattern = pattern.removeprefix(negation).removeprefix("/")
        parts = Path(os.path.normpath(base_directory / relative_pattern)).parts
        is_match = all(
            name == part or (part != "**" and fnmatchcase(name, part))
            for name, part in zip(directory.parts, parts, strict=False)
        )
        if is_match and len(parts) > depth:
            suffix = "/" if pattern.endswith("/") else ""
            rebased.append(f"{negation}/{'/'.join(parts[depth:])}{suffix}")
    return rebased
