"""Determines which paths of a generated checkout a job has, without any of rayjob's code.

git decides what each pattern matches, and the build backend what a wheel contains.
"""

import shutil
import subprocess
import zipfile
from pathlib import Path

from support.projects import UV, run_command


class ExpectedTree:
    """The paths of `checkout` before anything is built in it, each included or absent."""

    def __init__(self, checkout, temporary_directory):
        self._checkout = checkout
        self._temporary_directory = temporary_directory
        self._empty_repository = temporary_directory / "empty"
        run_command("git", "init", self._empty_repository)

        self._paths = _list_paths(checkout.directory)
        ignored_paths = self._find_ignored_paths(checkout.directory)
        self.absence_reasons = {
            **dict.fromkeys(ignored_paths - self._find_wheel_sources(ignored_paths), "ignored"),
            **dict.fromkeys(self._find_excluded_paths(), "excluded"),
        }
        self.absence_reasons |= dict.fromkeys(self._find_unused_paths(), "unused")

    def describe(self):
        lines = []
        for path in self._paths:
            line = str(path.relative_to(self._checkout.directory))
            if path.is_symlink():
                line += f" -> {path.readlink()}"
            elif path.is_dir():
                line += "/"
            if path in self.absence_reasons:
                line += f"  [{self.absence_reasons[path]}]"
            lines.append(line)
        return "\n".join(lines)

    def delete_absent_paths(self):
        """Reduce the checkout and its environment to what the job must have."""
        included_paths = set(self._paths) - self.absence_reasons.keys()
        for path in _list_paths(self._checkout.directory):
            if path not in included_paths:
                _delete_path(path)

        # `exclude` also applies inside the wheel of a package that is not editable.
        (site_packages,) = self._checkout.root.directory.glob(".venv/lib/*/site-packages")
        excluded_paths = [path for path, x in self.absence_reasons.items() if x == "excluded"]
        for package in self._checkout.packages:
            for name in _map_wheel_names(package, excluded_paths):
                if (site_packages / name).exists():
                    _delete_path(site_packages / name)

    def _find_owner(self, path):
        """Return the innermost project that contains `path`, if any."""
        owners = [x for x in self._checkout.packages if path.is_relative_to(x.directory)]
        return max(owners, key=lambda package: len(package.directory.parts), default=None)

    def _find_unused_paths(self):
        """Return the paths outside the job's projects, except those that its links point to."""
        unused_paths = {*filter(self._is_unused, self._paths)}
        included_paths = {*self._paths} - unused_paths - self.absence_reasons.keys()
        targets = {path.resolve() for path in included_paths if path.is_symlink()}
        linked_paths = {x for x in unused_paths if not targets.isdisjoint([x, *x.parents])}
        # uv rejects a member's directory that has no pyproject.toml.
        pyprojects = {self._find_owner(path).project / "pyproject.toml" for path in linked_paths}
        return unused_paths - linked_paths - pyprojects

    def _is_unused(self, path):
        owner = self._find_owner(path)
        return not owner or not (owner.is_installed or owner is self._checkout.root)

    def _find_ignored_paths(self, directory):
        """Return the ignored paths under `directory`. A nested repository has only its own rules."""
        paths = _list_paths(directory, enter_repositories=False)
        # Outside a repository, the .gitignore files still apply.
        repository = directory if _is_repository(directory) else self._empty_repository
        matches = _check_ignore(repository, directory, [x.relative_to(directory) for x in paths])
        ignored_paths = {directory / name for name in matches}
        for path in filter(_is_repository, paths):
            if path in ignored_paths:
                ignored_paths.remove(path)
                ignored_paths.update(_list_paths(path))
            else:
                ignored_paths.update(self._find_ignored_paths(path))
        return ignored_paths

    def _find_excluded_paths(self):
        """A project's `exclude` applies to its own files.

        Projects under the workspace root inherit its patterns, unless it is the submitted project.
        """
        owners = {path: self._find_owner(path) for path in self._paths}
        excluded_paths = set()
        for package in self._checkout.packages:
            patterns = package.project.data["tool"]["rayjob"].get("exclude", [])
            (self._empty_repository / ".gitignore").write_text("\n".join(patterns))
            is_inherited = package is self._checkout.root and package is not self._checkout.app
            names = [
                path.relative_to(package.directory)
                for path, owner in owners.items()
                if owner is package or (is_inherited and package.directory in path.parents)
            ]
            matches = _check_ignore(self._empty_repository, self._empty_repository, names)
            excluded_paths.update(package.directory / name for name in matches)
        return excluded_paths

    def _find_wheel_sources(self, paths):
        """Return those `paths` that are in the regular wheel of an editable package."""
        sources = set()
        for package in self._checkout.packages:
            candidates = _map_wheel_names(package, paths)
            if candidates and package.is_installed and package.is_editable:
                names = self._list_wheel_names(package)
                sources.update(path for name, path in candidates.items() if name in names)
        return sources

    def _list_wheel_names(self, package):
        # setuptools writes to the directory that it builds, so this builds a copy.
        copy = self._temporary_directory / "copy"
        if not copy.exists():
            shutil.copytree(self._checkout.directory, copy, symlinks=True)
        source = copy / package.directory.relative_to(self._checkout.directory)
        # setuptools would also put a decoy in build/lib into the wheel.
        shutil.rmtree(source / "build", ignore_errors=True)
        output_directory = self._temporary_directory / "wheels" / package.name
        run_command(UV, "build", "--wheel", "--out-dir", output_directory, cwd=source)
        (wheel,) = output_directory.glob("*.whl")
        with zipfile.ZipFile(wheel) as archive:
            return set(archive.namelist())


def _map_wheel_names(package, paths):
    """Return those `paths` that are in the import package, by the names they have in a wheel."""
    directory = package.directory / package.module_directory
    return {
        str(package.import_path / path.relative_to(directory)): path
        for path in paths
        if path.is_relative_to(directory)
    }


def _list_paths(directory, enter_repositories=True):
    """Return the files, symbolic links and empty directories under `directory`."""
    paths = []
    for path in sorted(directory.iterdir()):
        if path.name in (".git", ".venv"):
            continue
        if _is_directory(path) and (enter_repositories or not _is_repository(path)):
            paths += _list_paths(path, enter_repositories) or [path]
        else:
            paths.append(path)
    return paths


def _is_directory(path):
    return path.is_dir() and not path.is_symlink()


def _is_repository(path):
    return _is_directory(path) and (path / ".git").exists()


def _check_ignore(repository, work_tree, names):
    """Return those `names`, relative to `work_tree`, that git ignores."""
    completed = subprocess.run(
        ["git", f"--git-dir={repository}/.git", "--work-tree=.", "check-ignore", "--stdin", "-z"],
        cwd=work_tree,
        input="".join(f"{name}\0" for name in names),
        capture_output=True,
        encoding="utf-8",
    )
    # The exit status is 1 if no name is ignored.
    assert completed.returncode in (0, 1), completed.stderr
    return [*map(Path, completed.stdout.split("\0")[:-1])]


def _delete_path(path):
    """Delete `path`, and each ancestor that is then left with nothing but git's metadata."""
    if _is_directory(path):
        shutil.rmtree(path)
    else:
        path.unlink()
    if all(sibling.name == ".git" for sibling in path.parent.iterdir()):
        _delete_path(path.parent)
