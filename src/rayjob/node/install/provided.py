"""Packages that a job takes from the node's own environment: Ray, and those in `provided`.

`provided` packages are linked, since they can be several gigabytes. Every job gets Ray, so its
small files are copied: a job that patches one must not modify the node's.
"""

from __future__ import annotations

import csv
import os
import shlex
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from ...protocol.environment import ProvidedPackage
from ..errors import SetupError, log_message

_NO_EXTRA = ""
_MAX_COPIED_FILE_SIZE = 2**20
_MAX_SHEBANG_LENGTH = 127
_CONSOLE_SCRIPT = """\
{shebang}
import sys
from {module} import {imported_name}
if __name__ == '__main__':
    sys.exit({function}())
"""


def check_versions(packages: Sequence[ProvidedPackage], strict: bool) -> None:
    """Report each package that the node lacks or has in another version; raise if `strict`."""
    for package in packages:
        mismatch = _describe_mismatch(package)
        if mismatch is None:
            continue
        if strict:
            raise SetupError(
                f"`provided` names {mismatch}",
                "lock the version that the nodes have, or remove the package from `provided`",
            )
        log_message(f"`provided = true` covers {mismatch}")


def link_packages(
    packages: Sequence[ProvidedPackage],
    locked_versions: Mapping[str, str | None],
    venv: Path,
    site_packages: Path,
) -> None:
    """Link Ray and `packages` into `venv`, with their dependencies that are not locked."""
    queue = [
        (package.name, extra) for package in packages for extra in (_NO_EXTRA, *package.extras)
    ]
    queue.append(("ray", _NO_EXTRA))
    queued = set(queue)
    for name, extra in queue:
        distribution = metadata.distribution(name)
        if extra == _NO_EXTRA:
            link_distribution(distribution, site_packages)
            _write_console_scripts(distribution, venv)
        for requirement in _get_requirements(distribution, extra):
            dependency = canonicalize_name(requirement.name)
            if dependency in locked_versions:
                _warn_about_conflict(name, requirement, locked_versions[dependency])
            elif _get_node_version(dependency):
                items = {(dependency, each) for each in (_NO_EXTRA, *requirement.extras)}
                queue.extend(sorted(items - queued))
                queued |= items
    ray_directory = site_packages / "ray"
    if ray_directory.is_symlink():
        node_directory = ray_directory.readlink()
        ray_directory.unlink()
        _copy_tree(str(node_directory), str(ray_directory))


def expose_all_packages(venv: Path, site_packages: Path) -> None:
    """Implement `provided = true`: append the node's package directories to `sys.path`."""
    for distribution in metadata.distributions():
        _write_console_scripts(distribution, venv)
    directories = [path for path in sys.path[1:] if any(Path(path).glob("*-info"))]
    lines = (f"import site; site.addsitedir({path!a})\n" for path in directories)
    # Python processes .pth files in sorted order, so this one is last.
    (site_packages / "~node.pth").write_text("".join(lines))


def format_shebang(venv: Path) -> str:
    """Return the start of a script that runs with the Python of `venv`."""
    python = str(venv / "bin/python")
    if shlex.quote(python) == python and len(f"#!{python}") <= _MAX_SHEBANG_LENGTH:
        return f"#!{python}"
    # The second line is both a shell command and the start of a Python string.
    return f"#!/bin/sh\n'''exec' {shlex.quote(python)} \"$0\" \"$@\"\n' '''"


def _get_node_version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def _describe_mismatch(package: ProvidedPackage) -> str | None:
    node_version = _get_node_version(package.name)
    if node_version is None:
        return f"{package.name}, which the node lacks"
    if package.version and not _is_same_release(node_version, package.version):
        return f"{package.name}: the node has {node_version}, the lock {package.version}"
    return None


def _is_same_release(first: str, second: str) -> bool:
    """Compare two versions without their local labels, so that 2.8.0+cu128 equals 2.8.0."""
    return Version(first.partition("+")[0]) == Version(second.partition("+")[0])


def _get_requirements(distribution: metadata.Distribution, extra: str) -> Iterator[Requirement]:
    for requirement in map(Requirement, distribution.requires or []):
        if not requirement.marker or requirement.marker.evaluate({"extra": extra}):
            yield requirement


def _warn_about_conflict(name: str, requirement: Requirement, locked_version: str | None) -> None:
    if locked_version and not requirement.specifier.contains(locked_version, prereleases=True):
        log_message(
            f"the node's {name} requires {canonicalize_name(requirement.name)}"
            f"{requirement.specifier}; the lock has {locked_version}"
        )


def _write_console_scripts(distribution: metadata.Distribution, venv: Path) -> None:
    """Write the missing scripts of `distribution`. The node's own would start the node's Python."""
    for entry_point in distribution.entry_points:
        script = venv / "bin" / entry_point.name
        if entry_point.group != "console_scripts" or os.path.lexists(script):
            continue
        object_reference = entry_point.value.partition("[")[0].replace(" ", "")
        module, _, function = object_reference.partition(":")
        source = _CONSOLE_SCRIPT.format(
            shebang=format_shebang(venv),
            module=module,
            imported_name=function.partition(".")[0],
            function=function,
        )
        script.write_text(source)
        script.chmod(0o755)


def _copy_tree(source: str, destination: str) -> None:
    """Copy the small files in `source`, and link the large ones and the bytecode."""
    os.mkdir(destination)
    # Python validates bytecode by its source's mtime, so the node and the copy can share it.
    if os.path.exists(f"{source}/__init__.py"):
        with suppress(OSError):
            os.mkdir(f"{source}/__pycache__")
    for entry in os.scandir(source):
        target = f"{destination}/{entry.name}"
        if entry.is_symlink() or entry.name == "__pycache__":
            os.symlink(entry.path, target)
        elif entry.is_dir():
            _copy_tree(entry.path, target)
        elif entry.stat().st_size > _MAX_COPIED_FILE_SIZE:
            os.symlink(entry.path, target)
        else:
            _copy_file(entry.path, target, entry.stat())


def _copy_file(source: str, destination: str, status: os.stat_result) -> None:
    """Copy the content, mode and mtime, in half the time of `shutil.copy2`."""
    with open(source, "rb", buffering=0) as reader, open(destination, "wb") as writer:
        writer.write(reader.read())
    os.chmod(destination, status.st_mode)
    os.utime(destination, ns=(status.st_atime_ns, status.st_mtime_ns))


def link_distribution(distribution: metadata.Distribution, site_packages: Path) -> None:
    """Link the files that `distribution` has in its own site-packages into `site_packages`."""
    base_directory = Path(str(distribution.locate_file("")))
    for parts in _find_link_roots(distribution):
        _link_tree(base_directory.joinpath(*parts), site_packages.joinpath(*parts))


def _find_link_roots(distribution: metadata.Distribution) -> set[tuple[str, ...]]:
    """Return the components of the paths to link: outermost packages, and files outside packages.

    A namespace package is not linked as one directory, since it may contain other distributions.
    """
    files = _list_files(distribution)
    if not files:
        return {(name,) for name in (distribution.read_text("top_level.txt") or "").split()}
    packages = {parts[:-1] for parts in files if parts[-1] == "__init__.py"}
    roots = set()
    for parts in files:
        if parts[0] == ".." or "__pycache__" in parts:
            continue
        ancestors = (parts[:length] for length in range(1, len(parts)))
        roots.add(next((ancestor for ancestor in ancestors if ancestor in packages), parts))
    return roots


def _list_files(distribution: metadata.Distribution) -> list[tuple[str, ...]]:
    # `Distribution.files` checks that each file exists, which is slow for Ray's thousands.
    record = distribution.read_text("RECORD")
    if record:
        paths = [row[0] for row in csv.reader(record.splitlines()) if row]
    else:
        paths = [str(path) for path in distribution.files or []]
    return [tuple(path.split("/")) for path in paths if path]


def _link_tree(source: Path, destination: Path) -> None:
    """Link `destination` to `source`. An existing directory is merged; an existing file remains."""
    if not os.path.lexists(destination):
        destination.parent.mkdir(parents=True, exist_ok=True)
        destination.symlink_to(source)
        return
    if not source.is_dir() or not destination.is_dir() or source.samefile(destination):
        return
    directories = [source]
    # Merging into a linked directory would modify the node's own, so link its children instead.
    if destination.is_symlink():
        directories.insert(0, destination.resolve())
        destination.unlink()
        destination.mkdir()
    for directory in directories:
        for child in directory.iterdir():
            if child.name != "__pycache__":
                _link_tree(child, destination / child.name)
