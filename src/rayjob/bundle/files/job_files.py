"""The files, symbolic links and directories of a job, by their names under `files/`."""

import os
import posixpath
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from rayjob.bundle.blob import create_read_error
from rayjob.bundle.exclude import format_exclude_fix
from rayjob.bundle.layout import Layout
from rayjob.bundle.tree import Tree
from rayjob.errors import ConfigError
from rayjob.protocol.uploads import MAX_LINK_COUNT


@dataclass(frozen=True, slots=True)
class SelectedFile:
    path: str
    """The absolute path, with symbolic links resolved."""
    status: os.stat_result
    is_explicit: bool = False
    """Whether the user requested it, which exempts it from `MAX_IMPLICIT_BYTES`."""
    is_listed_by_name: bool = False
    """Whether `additional-files` has its exact path, which exempts it from secret heuristics."""
    is_in_command: bool = False
    """Whether it is an argument of the job's command."""

    @classmethod
    def from_request(
        cls, path: Path, *, is_listed_by_name: bool = False, is_in_command: bool = False
    ) -> "SelectedFile":
        """Describe a file that the user requested."""
        try:
            status = path.stat()
        except OSError as error:
            raise create_read_error(path, error) from None
        return cls(os.path.realpath(path), status, True, is_listed_by_name, is_in_command)


class JobFiles:
    """The entries that have been selected so far."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.files: dict[str, SelectedFile] = {}
        self.symlinks: dict[str, str] = {}
        """The relative target of each symbolic link."""
        self.directories: set[str] = set()
        """The directories that must exist even if they contain no file."""
        self.link_targets: dict[str, Path] = {}
        """The resolved local path of each link that was added at its path in the checkout."""
        self.external_links: dict[str, tuple[Path, str]] = {}
        """Each link that leaves the checkout, with its tree's directory and its name in that."""

    def add_tree(
        self, tree: Tree, prefix: str, is_candidate: Callable[[str], bool] = lambda _: True
    ) -> None:
        """Add what `exclude` does not match in `tree`, at its path in the checkout."""
        for name, status in tree.files.items():
            if is_candidate(name) and not tree.is_excluded(name):
                self.files.setdefault(prefix + name, SelectedFile(tree.get_path(name), status))
        for name in tree.empty_directories:
            if is_candidate(name) and not tree.is_excluded(name):
                self.directories.add(prefix + name)
        for name in filter(is_candidate, tree.iter_included_links()):
            target = self.add_traversed_links(tree.directory / name)
            if target:
                self.link_targets[prefix + name] = target
            else:
                self.external_links[prefix + name] = (tree.directory, name)

    def add_file(self, name: str, file: SelectedFile) -> None:
        """Add a file that the user requested. It replaces any other of that name."""
        previous = self.files.get(name)
        # A file remains listed by name if another rule selects it again.
        if not (previous and previous.is_listed_by_name and previous.path == file.path):
            self.files[name] = file
        self.symlinks.pop(name, None)

    def add_traversed_links(self, path: Path) -> Path | None:
        """Add the links that resolving `path` passes through, and return the resolved path.

        If that is outside the checkout, add nothing and return None.
        """
        real_path = Path(os.path.realpath(path))
        if not self.layout.is_in_checkout(real_path):
            return None
        for link in _iter_traversed_links(path):
            name = self.layout.find_name(link)
            if name and self.layout.is_in_checkout(link):
                self.symlinks[name] = self._get_link_target(link, name)
        return real_path

    def list_directories(self) -> set[str]:
        """Return the names, without a trailing slash, of all the directories that will exist."""
        directories = {name.rpartition("/")[0] for name in self._iter_names()}
        for directory in list(directories):
            while directory:
                directory = directory.rpartition("/")[0]
                directories.add(directory)
        return directories

    def has_file_or_link(self, name: str) -> bool:
        return name in self.files or name in self.symlinks

    def validate(self, project_directory: Path) -> None:
        """Raise ConfigError if the entries cannot be created on a node."""
        directories = self.list_directories()
        for name, (owner, owner_name) in self.external_links.items():
            # `additional-files` may have replaced the link with its target's content.
            if name not in directories and name not in self.files:
                fix = format_exclude_fix(owner_name, owner, project_directory)
                raise create_link_error(owner / owner_name, fix)
        conflicts = directories & {*self.files, *self.symlinks}
        if conflicts:
            raise ConfigError(
                f"`{min(conflicts)}` would be both a directory and a file or symbolic link",
                "change a `target` in `additional-files`",
            )
        for name in self._iter_names():
            if not name.isascii() and name != name.encode(errors="replace").decode():
                raise ConfigError(f"the name {name!a} is not UTF-8", "rename or `exclude` it")

    def _iter_names(self) -> Iterator[str]:
        for names in (self.files, self.symlinks, self.directories):
            yield from names

    def _get_link_target(self, link: Path, name: str) -> str:
        """Return the text of `link`, rewritten if it would not have the same meaning in the job."""
        text = os.readlink(link)
        parent_name = posixpath.dirname(name)
        first_hop = Path(os.path.normpath(link.parent / text))
        if not self.layout.is_in_checkout(first_hop):
            # The target is reached through a link that the job lacks, such as macOS's /tmp.
            first_hop = Path(os.path.realpath(link))
        target_name = self.layout.find_name(first_hop) or "."
        if posixpath.normpath(posixpath.join(parent_name, text)) == target_name:
            return text
        return posixpath.relpath(f"/{target_name}", f"/{parent_name}")


def create_link_error(path: Path, exclude_fix: str) -> ConfigError:
    return ConfigError(
        f"{path} is a symbolic link to {os.path.realpath(path)}, which is outside the project",
        f"{exclude_fix}, or include the link's target with "
        '`additional-files = [{ source = "…", target = "…" }]`',
    )


def _iter_traversed_links(path: Path) -> Iterator[Path]:
    """Yield each link that the kernel follows in order to resolve the absolute `path`."""
    current = Path("/")
    remaining_parts = list(path.parts)
    link_count = 0
    while remaining_parts and link_count < MAX_LINK_COUNT:
        current = Path(os.path.normpath(current / remaining_parts.pop(0)))
        if os.path.islink(current):
            yield current
            link_count += 1
            remaining_parts[:0] = current.readlink().parts
            current = current.parent
