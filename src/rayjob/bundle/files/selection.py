"""Selects the files of the job's directory. The secret filter runs afterwards, on the result."""

import os
import posixpath
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path, PurePosixPath

from rayjob.bundle.exclude import find_nearest
from rayjob.bundle.files.additional import add_additional_files
from rayjob.bundle.files.job_files import JobFiles, SelectedFile
from rayjob.bundle.files.package_data import list_packaged_ignored_files, list_top_level_names
from rayjob.bundle.layout import Layout
from rayjob.bundle.tree import Tree, scan_project_trees, scan_tree
from rayjob.bundle.wheels.packages import BuiltPackage, EditableWheel
from rayjob.config.loader import Config
from rayjob.config.project import get_script
from rayjob.config.sweep import expand_arguments
from rayjob.errors import ConfigError


class FileSelection(JobFiles):
    """The files of the checkout, of `additional-files` and of the jobs' commands."""

    def __init__(
        self,
        config: Config,
        layout: Layout,
        trees: Mapping[Path, Tree],
        packages: Sequence[BuiltPackage],
        commands: Iterable[Sequence[str]],
    ) -> None:
        """Select the files. `commands` are those of all the jobs that the bundle can run."""
        super().__init__(layout)
        self._config = config
        self.trees = trees
        """The listings of the project, the workspace root and the local packages."""
        self.packaged_ignored_paths: list[str] = []
        """The files that git ignores, and that are included as part of an editable package."""

        self._add_checkout(packages)
        self.modification_order = add_additional_files(config, self)
        """The files whose order by modification time the job preserves."""
        for command in commands:
            if command != config.settings.command:
                self._add_command_files(command, "", is_current_job=False)
        arguments = expand_arguments(config.request.sweep, config.settings.command)
        self._add_command_files(arguments, config.start_directory, is_current_job=True)
        self._add_start_directory()
        for name in config.settings.links:
            self._remove_links_under(posixpath.normpath(layout.workdir + name))
        self.validate(config.project.directory)

    def _add_checkout(self, packages: Sequence[BuiltPackage]) -> None:
        project = self._config.project
        omitted_directories = set()
        if not self._config.settings.project_files:
            omitted_directories = {project.directory, project.root.directory}
        for package in packages:
            is_read_by_nodes = package.is_built_on_node and package.locked_source.editable
            if package.tree and (is_read_by_nodes or package.tree.directory != project.directory):
                omitted_directories.discard(package.tree.directory)
        for directory, tree in self.trees.items():
            if directory not in omitted_directories:
                self.add_tree(tree, self.layout.get_prefix(directory))

        for package in packages:
            if package.tree and package.editable_wheel:
                if package.tree.directory in omitted_directories:
                    self._add_importable_files(package, package.tree, package.editable_wheel)
                self._add_packaged_ignored_files(package, package.tree)
        self._add_import_paths([each.editable_wheel for each in packages if each.editable_wheel])
        self._add_link_targets(self.trees.keys() - omitted_directories)

    def _add_importable_files(
        self, package: BuiltPackage, tree: Tree, wheel: EditableWheel
    ) -> None:
        """Add an editable package's modules and data, without the rest of its project."""
        paths = [path.removesuffix("/__init__.py") for path in wheel.hook_paths]
        paths += [f"{path}.py" for path in wheel.hook_paths]
        for path in wheel.import_paths:
            if path == str(tree.directory):
                paths += [tree.prefix + name for name in list_top_level_names(package)]
            else:
                paths.append(path)
        prefixes = tuple(f"{path.removeprefix(tree.prefix)}/" for path in paths)
        prefix = self.layout.get_prefix(tree.directory)
        self.add_tree(tree, prefix, lambda name: f"{name}/".startswith(prefixes))

    def _add_packaged_ignored_files(self, package: BuiltPackage, tree: Tree) -> None:
        prefix = self.layout.get_prefix(tree.directory)
        for name in list_packaged_ignored_files(package):
            self.files[prefix + name] = SelectedFile(tree.get_path(name), tree.ignored[name])
            self.packaged_ignored_paths.append(tree.get_path(name))

    def _add_import_paths(self, wheels: Iterable[EditableWheel]) -> None:
        """Add each directory that `wheels` import from, and that no listing has covered.

        It is outside its package or ignored, like the tree of links in setuptools' strict mode.
        """
        paths = [Path(path) for wheel in wheels for path in wheel.unresolved_paths]
        included_names = self.list_directories()
        for path in paths:
            directory = self.add_traversed_links(path) or path.resolve()
            prefix = self.layout.get_prefix(directory)
            if not directory.is_dir() or directory in self.trees or prefix[:-1] in included_names:
                continue
            owner = find_nearest(directory, self.trees)
            if not (owner and self.trees[owner].is_excluded(f"{directory.relative_to(owner)}/")):
                tree = scan_tree(directory, root=self._config.project.root.directory)
                self.add_tree(tree, prefix)

    def _add_link_targets(self, complete_directories: Collection[Path]) -> None:
        """Add what links point to in projects other than those of `complete_directories`."""
        root = self._config.project.root
        projects = {*root.member_directories, *self.trees}
        trees = dict(self.trees)
        visited: set[Path] = set()
        while pending := {*self.link_targets.values()} - visited:
            visited |= pending
            owners = {find_nearest(target, projects) for target in pending}
            containers = pending - {root.directory}
            owners |= {project for project in projects if find_nearest(project, containers)}
            for directory in sorted(filter(None, owners - {*complete_directories})):
                if directory not in trees:
                    trees |= scan_project_trees(self._config, [directory], self.trees)
                self._add_files_under(trees[directory], containers)

    def _add_files_under(self, tree: Tree, paths: Collection[Path]) -> None:
        def is_candidate(name: str) -> bool:
            # uv rejects a workspace in which a member's directory has no pyproject.toml.
            is_required = name == "pyproject.toml" and tree.directory not in self.trees
            return is_required or find_nearest(tree.directory / name, paths) is not None

        self.add_tree(tree, self.layout.get_prefix(tree.directory), is_candidate)

    def _add_command_files(
        self, command: Sequence[str], start_directory: str, is_current_job: bool
    ) -> None:
        """Add the regular files that `command` names."""
        for argument in list_path_arguments(command):
            project_name = posixpath.normpath(posixpath.join(start_directory, argument))
            path = Path(os.path.normpath(self._config.project.directory / project_name))
            if not os.path.isfile(path) or self._is_under_link(project_name):
                continue
            name = self.layout.find_name(path)
            if name is not None:
                self._add_command_file(path, name, is_current_job)
            elif is_current_job:
                raise ConfigError(
                    f"the command names {argument}, which is outside the project",
                    f'add {{ source = "{argument}", target = "{path.name}" }} to '
                    f"`additional-files`, and use {path.name} in the command",
                )

    def _add_command_file(self, path: Path, name: str, is_current_job: bool) -> None:
        file = SelectedFile.from_request(path, is_in_command=is_current_job)
        if name not in self.files and not get_script(self._config.project):
            name = self.layout.find_name(self.add_traversed_links(path) or path) or name
        # A different file that `additional-files` maps to this name takes precedence.
        if self.files.get(name, file).path == file.path:
            self.add_file(name, file)

    def _add_start_directory(self) -> None:
        start_directory = self._config.start_directory
        if start_directory and not self._is_under_link(start_directory):
            name = self.layout.workdir + start_directory
            if name not in self.list_directories() and name not in self.symlinks:
                self.directories.add(f"{name}/")

    def _remove_links_under(self, name: str) -> None:
        """Remove the symbolic links that the `links` setting replaces."""
        for links in (self.symlinks, self.external_links, self.link_targets):
            for link in [link for link in links if f"{link}/".startswith(f"{name}/")]:
                del links[link]

    def _is_under_link(self, name: str) -> bool:
        """Return whether the `links` setting replaces `name`, or an ancestor, on the nodes."""
        path = PurePosixPath(name)
        return any(str(each) in self._config.settings.links for each in (path, *path.parents))


def list_path_arguments(command: Sequence[str]) -> list[str]:
    """Return what may be a relative path in `command`: each argument, and what follows its `=`."""
    candidates = []
    for argument in command:
        candidates += [argument, argument.partition("=")[2]]
    return [text for text in dict.fromkeys(candidates) if text and not os.path.isabs(text)]
