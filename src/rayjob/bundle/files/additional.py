"""The `additional-files` setting."""

import glob
import os
import posixpath
from collections.abc import Callable, Collection
from pathlib import Path, PurePosixPath

from rayjob.bundle.exclude import create_additional_rules
from rayjob.bundle.files.job_files import JobFiles, SelectedFile, create_link_error
from rayjob.bundle.gitignore import IGNORE_NOTHING, list_tracked_files
from rayjob.bundle.tree import TOOL_OUTPUT, scan_tree
from rayjob.config.layers import Layer
from rayjob.config.loader import Config
from rayjob.config.model import get_source_and_target
from rayjob.errors import ConfigError
from rayjob.protocol.uploads import resolve_links


def add_additional_files(config: Config, job_files: JobFiles) -> tuple[str, ...]:
    """Add the files that the setting matches. Return the untracked ones, from oldest to newest.

    A checkout does not preserve the times of tracked files, so their order has no meaning.
    """
    collector = _AdditionalFiles(config, job_files)
    for layer, item in config.layers.iter_items("additional-files"):
        collector.add_item(layer, item)
    files = {name: job_files.files[name] for name in collector.names if name in job_files.files}
    if len(files) < 2:
        return ()
    root = config.project.root.directory
    tracked_paths = {f"{root}/{name}" for name in list_tracked_files(str(root))}
    names = [name for name, file in files.items() if file.path not in tracked_paths]
    return tuple(sorted(names, key=lambda name: (files[name].status.st_mtime_ns, name)))


class _AdditionalFiles:
    def __init__(self, config: Config, job_files: JobFiles) -> None:
        self._config = config
        self._job_files = job_files
        self._layout = job_files.layout
        self.names: set[str] = set()
        """The files that have been added."""

    def add_item(self, layer: Layer, item: str | dict[str, str]) -> None:
        source, _ = get_source_and_target(item)
        expanded_source = os.path.expanduser(source)
        path = layer.base_directory / expanded_source
        is_glob = not path.exists() and glob.has_magic(source)
        fixed_part, pattern = _split_glob(expanded_source) if is_glob else (expanded_source, "")
        source_root = layer.base_directory / fixed_part

        # Each match has the suffix that it adds to a target.
        if is_glob:
            names = self._expand_glob(source_root, pattern)
            matches = {source_root / name: f"/{name}" for name in names}
        else:
            matches = {path: ""} if path.exists() else {}
        if not matches:
            raise ConfigError(
                f"{layer.origin}: `{source}` in `additional-files` matches nothing at {path}",
                "create it, fix the path, or remove the entry",
            )

        for match, suffix in matches.items():
            if is_glob:
                self._check_link(match)
            if isinstance(item, str):
                self._add_at_default_names(layer, source, match, is_listed_by_name=not is_glob)
            else:
                name = self._get_target_name(item["target"], match, suffix, len(matches))
                self._add_match(match, name, is_listed_by_name=not is_glob)

    def _get_target_name(self, target: str, match: Path, suffix: str, match_count: int) -> str:
        is_directory_target = posixpath.basename(target) in ("", ".")
        if not suffix and match.is_file() and is_directory_target:
            suffix = f"/{match.name}"
        elif match_count == 1 and match.is_dir() and not is_directory_target:
            suffix = ""
        name = posixpath.normpath(self._layout.workdir + target + suffix)
        return resolve_links(name, self._job_files.symlinks, follow_last=match.is_dir())

    def _add_at_default_names(
        self, layer: Layer, source: str, match: Path, is_listed_by_name: bool
    ) -> None:
        project_directory = self._config.project.directory
        path = Path(os.path.abspath(match))
        name = self._layout.find_name(path)
        if name is not None:
            self._add_at_checkout_path(path, is_listed_by_name)

        # A file that the workspace root lists is also added to each member's working directory.
        is_inherited = not (
            layer.base_directory.is_relative_to(project_directory)
            or path.is_relative_to(project_directory)
        )
        relative_path = os.path.relpath(path, layer.base_directory)
        if (name is None or is_inherited) and relative_path.split(os.sep)[0] != "..":
            copy_name = posixpath.normpath(self._layout.workdir + relative_path)
            self._add_match(path, copy_name, is_listed_by_name, may_replace=name is None)
        elif name is None:
            raise ConfigError(
                f"{layer.origin}: `{source}` in `additional-files` is outside the project",
                f'give it a target: {{ source = "{source}", target = "{path.name}" }}',
            )

    def _add_at_checkout_path(
        self, path: Path, is_listed_by_name: bool, parents: Collection[Path] = ()
    ) -> None:
        real_path = self._job_files.add_traversed_links(path) or path
        name = self._layout.find_name(real_path) or "."
        self._add_match(real_path, name, is_listed_by_name, parents=parents)

    def _add_match(
        self,
        path: Path,
        name: str,
        is_listed_by_name: bool,
        may_replace: bool = True,
        parents: Collection[Path] = (),
    ) -> None:
        """Add the file or directory `path` as `name`. `parents` have links that lead to it."""
        if not may_replace and name in self._job_files.symlinks:
            return
        if path.is_file():
            file = SelectedFile.from_request(path, is_listed_by_name=is_listed_by_name)
            self._add_file(name, file, may_replace)
        elif path.is_dir() and not any(each.is_relative_to(path.resolve()) for each in parents):
            self._add_directory(path, "" if name == "." else f"{name}/", may_replace, parents)

    def _add_directory(
        self, path: Path, prefix: str, may_replace: bool, parents: Collection[Path]
    ) -> None:
        directory = path.resolve()
        is_excluded = self._create_exclude_rules(path)
        tree = scan_tree(directory, IGNORE_NOTHING, is_excluded=is_excluded)
        for name, status in tree.files.items():
            if not is_excluded(name):
                file = SelectedFile(tree.get_path(name), status, is_explicit=True)
                self._add_file(prefix + name, file, may_replace)
        empty_directories = tree.empty_directories if tree.files else [*tree.empty_directories, ""]
        for name in empty_directories:
            if prefix + name and not is_excluded(name):
                self._job_files.directories.add(prefix + name)

        for name in tree.iter_included_links():
            link = directory / name
            target = Path(os.path.realpath(link))
            if target.is_relative_to(directory):
                if may_replace or not self._job_files.has_file_or_link(prefix + name):
                    self._job_files.files.pop(prefix + name, None)
                    self._job_files.symlinks[prefix + name] = os.path.relpath(target, link.parent)
            elif not self._layout.is_in_checkout(target):
                raise create_link_error(link, "add it to `exclude`")
            elif self._layout.find_name(link) == prefix + name:
                self._add_at_checkout_path(link, False, [*parents, directory])
            else:
                self._add_match(target, prefix + name, False, may_replace, [*parents, directory])

    def _add_file(self, name: str, file: SelectedFile, may_replace: bool) -> None:
        if may_replace or not self._job_files.has_file_or_link(name):
            self._job_files.add_file(name, file)
            self.names.add(name)

    def _create_exclude_rules(self, directory: Path) -> Callable[[str], bool]:
        absolute_directory = Path(os.path.abspath(directory))
        return create_additional_rules(
            self._config, absolute_directory, self._layout.package_directories
        )

    def _check_link(self, match: Path) -> None:
        """Raise ConfigError if a wildcard has matched a link that leaves the checkout."""
        is_in_checkout = self._layout.is_in_checkout
        if is_in_checkout(Path(os.path.abspath(match))) and not is_in_checkout(match.resolve()):
            raise create_link_error(match, "add it to `exclude`")

    def _expand_glob(self, directory: Path, pattern: str) -> list[str]:
        """Return the matches of `pattern` that are neither excluded nor inside another match."""
        matches = glob.glob(pattern, root_dir=directory, recursive=True)
        names = {match.rstrip("/") for match in matches}
        is_excluded = self._create_exclude_rules(directory)

        def is_included(name: str) -> bool:
            if any(str(parent) in names for parent in PurePosixPath(name).parents):
                return False
            return not (is_excluded(name) or any(map(TOOL_OUTPUT.fullmatch, name.split("/"))))

        return sorted(filter(is_included, names))


def _split_glob(source: str) -> tuple[str, str]:
    """Split `source` before its first component that contains a wildcard."""
    parts = Path(source).parts
    index = next(index for index, part in enumerate(parts) if glob.has_magic(part))
    return os.path.join("", *parts[:index]), os.path.join(*parts[index:])
