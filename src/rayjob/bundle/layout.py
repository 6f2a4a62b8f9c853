"""Maps the directories of the checkout to those of the job."""

import os
from collections.abc import Mapping
from pathlib import Path

from rayjob.config.project import Project


class Layout:
    """The locations of the workspace and of the local packages among the job's files."""

    def __init__(self, project: Project, package_names: Mapping[Path, str]) -> None:
        """`package_names` has a unique name for the resolved directory of each local package."""
        self._base_directory = Path(os.path.commonpath([project.root.directory, project.directory]))
        self._external_prefixes: dict[Path, str] = {}
        self._workspace_directory = self._base_directory
        self.package_directories = list(package_names)
        for directory, name in package_names.items():
            self._add_package(directory, name)
        self.workdir = self.get_prefix(project.directory)

    def find_name(self, path: str | Path) -> str | None:
        """Return the name among the job's files of the absolute `path`, if it can have one."""
        path = Path(path)
        for directory, prefix in {**self._external_prefixes, self._base_directory: ""}.items():
            if path.is_relative_to(directory):
                return "/".join((*Path(prefix).parts, *path.relative_to(directory).parts))
        return None

    def find_import_name(self, path: str) -> str | None:
        """Like `find_name`, but resolve links if `path` passes through one that the job lacks."""
        real_path = Path(os.path.realpath(path))
        is_reproduced = self.is_in_checkout(Path(path)) and self.is_in_checkout(real_path)
        return self.find_name(path if is_reproduced else real_path)

    def get_prefix(self, directory: Path) -> str:
        """Return the prefix of the names of the files under `directory`."""
        name = self.find_name(directory)
        assert name is not None
        return f"{name}/" if name else ""

    def is_in_checkout(self, path: Path) -> bool:
        """Return whether `path` is in the workspace or in a local package."""
        directories = (self._workspace_directory, *self.package_directories)
        return any(path.is_relative_to(directory) for directory in directories)

    def _add_package(self, directory: Path, name: str) -> None:
        ancestor = Path(os.path.commonpath([self._base_directory, directory]))
        # With a base above the home directory, every file name would disclose that directory.
        is_above_home = ancestor in Path(os.path.expanduser("~")).parents
        if ancestor == self._base_directory or not is_above_home:
            self._base_directory = ancestor
        else:
            self._external_prefixes[directory] = f".editable/{name}"
