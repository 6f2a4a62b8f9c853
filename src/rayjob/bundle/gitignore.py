"""Determines which files are ignored: by git's listing in a repository, else by .gitignore files.

Every name is relative to the scanned directory, and a directory's name ends in a slash.
"""

import os
import sys
import unicodedata
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

from rayjob.errors import ConfigError
from rayjob.process import CommandError, run_command

_UNTRACKED_TAG = "?"


@dataclass(frozen=True)
class IgnoreRules:
    is_ignored: Callable[[str], bool]
    is_tracked: Callable[[str], bool] = lambda _: False
    """For a directory, whether it contains a tracked file."""
    covers_subdirectories: bool = False
    """Whether `is_ignored` already accounts for the .gitignore files of subdirectories."""

    def enter_directory(
        self, directory: str, prefix: str, entry_names: Collection[str], query_git: bool
    ) -> "IgnoreRules":
        """Return the rules for the content of `directory`, whose name is `prefix`.

        git is queried if `query_git` is set, or if `directory` is a nested repository.
        """
        if query_git or (prefix and ".git" in entry_names):
            listing = _GitListing.query(Path(directory))
            if listing:
                return listing.create_rules(lambda name: name[len(prefix) :])
        elif self.covers_subdirectories:
            return self
        if ".gitignore" not in entry_names:
            return IgnoreRules(self.is_ignored)
        return self.add_gitignore(Path(directory, ".gitignore"), lambda name: name[len(prefix) :])

    def add_gitignore(self, file: Path, make_relative: Callable[[str], str]) -> "IgnoreRules":
        """Return rules in which the patterns of `file` take precedence over these.

        `make_relative` converts a name to one that is relative to the directory of `file`.
        """
        from pathspec import GitIgnoreSpec

        patterns = []
        for line in file.read_text("utf-8-sig", "surrogateescape").splitlines():
            with suppress(ValueError):  # git skips a line that is not a valid pattern.
                GitIgnoreSpec.from_lines([line])
                patterns.append(line)
        spec = GitIgnoreSpec.from_lines(patterns)

        def is_ignored(name: str) -> bool:
            result = spec.check_file(make_relative(name)).include
            return self.is_ignored(name) if result is None else result

        return IgnoreRules(is_ignored)


IGNORE_NOTHING = IgnoreRules(lambda _: False, covers_subdirectories=True)


def load_parent_rules(directory: Path, root: Path) -> IgnoreRules:
    """Return the rules of the .gitignore files from `root` down to the parent of `directory`.

    They apply only where git lists nothing, so the files are read on first use. Rules that ignore
    all of `directory` do not apply: they mean that it is not part of the enclosing project.
    """

    @cache
    def read_rules() -> IgnoreRules:
        rules = IGNORE_NOTHING
        for parent in reversed(directory.parents):
            gitignore = parent / ".gitignore"
            if parent.is_relative_to(root) and gitignore.is_file():
                prefix = f"{directory.relative_to(parent).as_posix()}/"
                rules = rules.add_gitignore(gitignore, prefix.__add__)
        return IGNORE_NOTHING if rules.is_ignored("") else rules

    return IgnoreRules(lambda name: read_rules().is_ignored(name))


def load_workspace_rules(directories: Collection[Path], root: Path) -> dict[Path, IgnoreRules]:
    """Run git once in `root`, and return the rules of each directory that its output covers."""
    members = [path for path in directories if path.is_relative_to(root)]
    listing = _GitListing.query(root) if len(members) > 1 else None
    if not listing:
        return {}
    rules = {}
    for directory in members:
        prefix = "".join(f"{part}/" for part in directory.relative_to(root).parts)
        if listing.has_files_under(prefix):
            rules[directory] = listing.create_rules(prefix.__add__)
    return rules


def list_tracked_files(directory: str) -> set[str]:
    """Return the files under `directory` that git tracks; none if git fails."""
    try:
        return set(run_command("git", "ls-files", "-z", cwd=Path(directory)).split("\0"))
    except CommandError:
        return set()


class _GitListing:
    """The files under a directory that are tracked, or untracked and not ignored.

    A file that is absent from it is ignored. git's own list of ignored files is incomplete in
    version 2.30 and older, so only the names of empty directories are looked up in that.
    """

    def __init__(self, directory: Path, tagged_names: list[str]) -> None:
        self._directory = directory
        tracked = [line[2:] for line in tagged_names if line[0] != _UNTRACKED_TAG]
        untracked = [line[2:] for line in tagged_names if line[0] == _UNTRACKED_TAG]
        self._tracked = _add_ancestors(map(_normalize_name, tracked))
        # A nested repository is one entry. It has a trailing slash unless it is a submodule.
        self._untracked = _add_ancestors(_normalize_name(name.rstrip("/")) for name in untracked)

    @classmethod
    def query(cls, directory: Path) -> "_GitListing | None":
        """Return None if `directory` is in no repository, or if git ignores all of it."""
        if not any(map(_is_repository, (directory, *directory.parents))):
            return None
        tagged_names = _run_ls_files(directory, "-t", "--cached")
        return cls(directory, tagged_names) if tagged_names else None

    def has_files_under(self, prefix: str) -> bool:
        key = _normalize_name(prefix)
        return key in self._tracked or key in self._untracked

    def create_rules(self, make_relative: Callable[[str], str]) -> IgnoreRules:
        """`make_relative` converts a scanned name to one relative to the listing's directory."""
        return IgnoreRules(
            is_ignored=lambda name: self._is_ignored(make_relative(name)),
            is_tracked=lambda name: _contains_name(self._tracked, make_relative(name)),
            covers_subdirectories=True,
        )

    def _is_ignored(self, name: str) -> bool:
        if _contains_name(self._tracked, name) or _contains_name(self._untracked, name):
            return False
        if name.endswith("/") and _has_no_files(self._directory / name):
            return _normalize_name(name) in self._ignored_names
        return True

    @cached_property
    def _ignored_names(self) -> set[str]:
        return set(map(_normalize_name, _run_ls_files(self._directory, "--ignored", "--directory")))


def _run_ls_files(directory: Path, *flags: str) -> list[str]:
    command = ("git", "ls-files", "-z", "--others", "--exclude-standard", *flags)
    try:
        return run_command(*command, cwd=directory).split("\0")[:-1]
    except CommandError as error:
        raise ConfigError(
            f"git cannot list the files in {directory} that are not ignored:\n{error.output}",
            error.fix or f"make `git status` work in {directory}",
        ) from None


def _normalize_name(name: str) -> str:
    """Return a key that is equal for git's spelling of a name and the file system's."""
    if sys.platform == "darwin":
        name = name.casefold()
    return name if name.isascii() else unicodedata.normalize("NFC", name)


def _contains_name(keys: set[str], name: str) -> bool:
    key = _normalize_name(name)
    return key in keys or key.removesuffix("/") in keys


def _add_ancestors(names: Iterable[str]) -> set[str]:
    """Return `names`, and the name of each directory that contains one, including ""."""
    result = set(names)
    for name in list(result):
        while name:
            name = name[: name.rfind("/", 0, -1) + 1]
            if name in result:
                break
            result.add(name)
    return result


def _has_no_files(directory: str | Path) -> bool:
    try:
        with os.scandir(directory) as entries:
            return all(
                entry.is_dir(follow_symlinks=False) and _has_no_files(entry.path)
                for entry in entries
            )
    except OSError:
        return False


def _is_repository(directory: Path) -> bool:
    try:
        return bool(os.listdir(directory / ".git"))
    except OSError:  # It is a file in a submodule or worktree; another user's may be unreadable.
        return os.path.lexists(directory / ".git")
