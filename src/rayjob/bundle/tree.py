"""Lists the files of a directory as git sees them."""

import os
import re
import stat
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from pathlib import Path

from rayjob import cache
from rayjob.bundle.exclude import ExcludeRules
from rayjob.bundle.gitignore import (
    IGNORE_NOTHING,
    IgnoreRules,
    load_parent_rules,
    load_workspace_rules,
)
from rayjob.bundle.limits import MAX_FILE_COUNT
from rayjob.config.loader import Config
from rayjob.errors import ConfigError

TOOL_OUTPUT = re.compile(
    r"\.(git|hg|svn|venv|tox|nox|ipynb_checkpoints|DS_Store|rayjob\.json)|__pycache__|\.#.*"
    r"|rayjob-runs|\.(mypy|pytest|ruff)_cache|.*\.(egg-info|pyc|rayjob)"
)
"""The names of files that tools write. Unless git tracks one, it is omitted."""

# A subdirectory that contains one of these is a virtual environment or a cache.
_MARKER_NAMES = frozenset({"pyvenv.cfg", "CACHEDIR.TAG", "conda-meta"})
_MAX_SAMPLED_ENTRIES = 200


@dataclass
class Tree:
    """A directory's listing. Names are relative to `directory`; a subdirectory's ends in "/"."""

    directory: Path
    is_excluded: Callable[[str], bool] = lambda _: False
    """The `exclude` setting. Excluded files may be listed, since build backends do not apply it."""
    files: dict[str, os.stat_result] = field(default_factory=dict)
    links: list[str] = field(default_factory=list)
    empty_directories: list[str] = field(default_factory=list)
    ignored: dict[str, os.stat_result] = field(default_factory=dict)
    """The files that git ignores. An ignored directory is listed only if it may contain code."""
    real_paths: dict[str, str] = field(default_factory=dict)
    """The resolved path of each file that is reached through a symbolic link."""

    @cached_property
    def prefix(self) -> str:
        return f"{self.directory}/"

    def get_path(self, name: str) -> str:
        """Return the absolute path of the file `name`, with symbolic links resolved."""
        if name in self.real_paths:
            return self.real_paths[name]
        return name if name[0] == "/" else self.prefix + name

    def iter_included_links(self) -> Iterator[str]:
        """Yield the links that `exclude` matches neither as a file nor as a directory."""
        for name in self.links:
            if not (self.is_excluded(name) or self.is_excluded(f"{name}/")):
                yield name


def scan_project_trees(
    config: Config, directories: Collection[Path], package_directories: Collection[Path]
) -> dict[Path, Tree]:
    """List each of `directories`, without the workspace members and the packages nested in it."""
    root = config.project.root
    nested_projects = {*root.member_directories, *package_directories}
    ignore_rules = load_workspace_rules(directories, root.directory)
    trees = {}
    # Scanning is sequential, as threads would contend for the GIL at every file.
    for directory in directories:
        is_excluded = ExcludeRules(config, directory, directory != config.project.directory)
        trees[directory] = scan_tree(
            directory,
            ignore_rules.get(directory),
            root=root.directory,
            skip=nested_projects,
            is_excluded=is_excluded,
        )
    return trees


def scan_tree(
    directory: Path,
    ignore_rules: IgnoreRules | None = None,
    *,
    root: Path | None = None,
    skip: Collection[Path] = (),
    is_excluded: Callable[[str], bool] = lambda _: False,
) -> Tree:
    """List `directory`, without the paths in `skip`. Symbolic links are not followed.

    Without `ignore_rules`, git is queried. Outside a repository, the .gitignore files from `root`
    down apply.
    """
    tree = Tree(directory, is_excluded)
    rules = ignore_rules or load_parent_rules(directory, root or directory)
    try:
        _TreeScanner(tree, skip).scan_directory("", rules, query_git=not ignore_rules)
    except OSError as error:
        raise ConfigError(
            f"cannot read {error.filename}: {error.strerror}", "make it readable, or `exclude` it"
        ) from None
    return tree


def follow_links(tree: Tree, root: Path, parents: Collection[Path] = ()) -> Tree:
    """Return `tree` with each link replaced by its target's files, for an archive without links.

    A link is omitted if it dangles, forms a loop, or leaves both `tree` and `root`. `parents` are
    the directories whose links are already being followed.
    """
    directory = tree.directory.resolve()
    result = replace(
        tree,
        files={**tree.files},
        ignored={**tree.ignored},
        real_paths={**tree.real_paths},
        links=[],
    )
    for name in tree.iter_included_links():
        target = Path(os.path.realpath(directory / name))
        visited = [*parents, (directory / name).parent]
        if not any(target.is_relative_to(path) for path in (root, directory, *parents)):
            continue
        if target.is_file():
            result.files[name] = target.stat()
            result.real_paths[name] = str(target)
        elif target.is_dir() and not any(path.is_relative_to(target) for path in visited):
            subtree = follow_links(scan_tree(target, root=root), root, [directory, *visited])
            for source, files in ((subtree.files, result.files), (subtree.ignored, result.ignored)):
                for child, status in source.items():
                    files[f"{name}/{child}"] = status
                    result.real_paths[f"{name}/{child}"] = subtree.get_path(child)
    return result


class _TreeScanner:
    """Adds the entries of a directory to its `Tree`."""

    def __init__(self, tree: Tree, skip: Collection[Path]) -> None:
        self._tree = tree
        self._skipped_paths = {*map(str, skip), os.path.realpath(cache.get_root())}
        self._output_inodes = _get_output_inodes()
        self._included_count = 0
        self._uncounted_names: list[str] = []

    def scan_directory(
        self,
        prefix: str,
        rules: IgnoreRules | None,
        *,
        query_git: bool = False,
        is_in_package: bool = False,
    ) -> None:
        """Add the directory named `prefix`. `rules` is None if all of it is ignored."""
        directory = self._tree.prefix + prefix
        entries = sorted(os.scandir(directory), key=lambda entry: entry.name)
        entry_names = {entry.name for entry in entries}
        if prefix:
            if _is_tool_directory(prefix, entry_names) and not (rules and rules.is_tracked(prefix)):
                return
            if rules and not entries:
                self._tree.empty_directories.append(prefix)
            if prefix == "src/" or "__init__.py" in entry_names:
                is_in_package = True
        if rules and rules is not IGNORE_NOTHING:
            rules = rules.enter_directory(directory, prefix, entry_names, query_git)
        for entry in entries:
            if entry.path not in self._skipped_paths:
                self._scan_entry(entry, prefix + entry.name, rules, is_in_package)
        if self._exceeds_file_limit():
            raise ConfigError(
                f"{self._tree.directory} contains over {MAX_FILE_COUNT:,} files, the limit of a "
                f"bundle; the limit was reached in {prefix or './'}",
                "add data directories to `exclude` or .gitignore, and read them from storage",
            )

    def _scan_entry(
        self, entry: os.DirEntry[str], name: str, rules: IgnoreRules | None, is_in_package: bool
    ) -> None:
        is_directory = entry.is_dir(follow_symlinks=False)
        if is_directory:
            name += "/"
        if TOOL_OUTPUT.fullmatch(entry.name) and not (rules and rules.is_tracked(name)):
            return
        if is_directory and self._is_pruned(name):
            return
        is_ignored = not rules or rules.is_ignored(name)
        if not is_directory:
            self._add_file(entry, name, is_ignored)
        elif not is_ignored:
            self.scan_directory(name, rules, is_in_package=is_in_package)
        elif os.access(entry, os.R_OK | os.X_OK) and (is_in_package or _contains_python(entry)):
            self.scan_directory(name, None, is_in_package=is_in_package)

    def _add_file(self, entry: os.DirEntry[str], name: str, is_ignored: bool) -> None:
        try:
            status = entry.stat(follow_symlinks=False)
        except FileNotFoundError:  # A temporary file of an editor or a test run.
            return
        inode = (status.st_dev, status.st_ino)
        if stat.S_ISLNK(status.st_mode):
            if not is_ignored:
                self._tree.links.append(name)
            elif os.path.isfile(entry):  # A wheel may have a copy of its target.
                self._tree.ignored[name] = entry.stat()
                self._tree.real_paths[name] = os.path.realpath(entry)
        elif stat.S_ISREG(status.st_mode) and inode not in self._output_inodes:
            if is_ignored:
                self._tree.ignored[name] = status
            else:
                self._tree.files[name] = status
                self._uncounted_names.append(name)

    def _exceeds_file_limit(self) -> bool:
        # Matching patterns is slow, so it is postponed until the limit is in reach.
        if self._included_count + len(self._uncounted_names) > MAX_FILE_COUNT:
            self._included_count += sum(
                not self._tree.is_excluded(name) for name in self._uncounted_names
            )
            self._uncounted_names.clear()
        return self._included_count > MAX_FILE_COUNT

    def _is_pruned(self, name: str) -> bool:
        """Return whether a directory is excluded, and a build backend is unlikely to read it."""
        top_level = name.partition("/")[0]
        if not self._tree.is_excluded(name) or top_level == "src":
            return False
        return not os.path.exists(f"{self._tree.prefix}{top_level}/__init__.py")


def _is_tool_directory(name: str, entry_names: Collection[str]) -> bool:
    """Recognize a virtual environment, a cache, or setuptools' copy of a package's files."""
    if not _MARKER_NAMES.isdisjoint(entry_names):
        return True
    is_build = f"/{name}".endswith("/build/")
    return is_build and any(entry_name.startswith("bdist.") for entry_name in entry_names)


def _get_output_inodes() -> set[tuple[int, int]]:
    """Identify stdout and stderr: in `rayjob submit >train.log`, the log is not a project file."""
    inodes = set()
    for descriptor in (1, 2):
        with suppress(OSError):
            status = os.fstat(descriptor)
            inodes.add((status.st_dev, status.st_ino))
    return inodes


def _contains_python(directory: os.DirEntry[str]) -> bool:
    """Return whether there is a Python module among the first entries of `directory`."""
    with os.scandir(directory) as entries:
        return any(entry.name.endswith(".py") for entry in islice(entries, _MAX_SAMPLED_ENTRIES))
