"""Compares the Python version that `.python-version` requests with the cluster's."""

import os
import posixpath
import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from rayjob.bundle.target import Target, is_python_allowed
from rayjob.config.project import Project, get_script
from rayjob.config.shared_files import get_user_config_directory
from rayjob.progress import log
from rayjob.protocol.uploads import FILES_PREFIX

if TYPE_CHECKING:
    from rayjob.bundle.model import Bundle

_FILENAMES = (".python-version", ".python-versions")
# uv's request formats include 3.12, 312, 3.13t, python3.12, cpython@3.12 and cpython-3.12.1-linux-…
_VERSION_REQUEST = re.compile(r"(?:[a-z]+[@-]?)?3\.?(?P<version>\d+(?:\.\d+)?)(?:[a-z+-].*)?")
_RANGE_REQUEST = re.compile(r"(?:[a-z]+@?)?(?P<specifiers>[<>=!~].*)")


@dataclass(frozen=True)
class PythonRequest:
    """The Python versions that a version file allows."""

    display_path: str
    text: str
    specifiers: str

    def __str__(self) -> str:
        return f"{self.display_path} requests {self.text}"

    def allows(self, python: str) -> bool:
        """Return whether `python` is allowed, at any patch number if it has none."""
        return is_python_allowed(self.specifiers, Target(python=python))


def find_project_python_request(project: Project) -> PythonRequest | None:
    """Read the version file that `uv run` reads for `project`.

    Unlike `uv python pin`, it ignores those of workspace members and of a project's ancestors.
    """
    root = project.root.directory
    ancestors = root.parents if get_script(project) else ()
    for directory in (root, *ancestors, Path(get_user_config_directory(), "uv")):
        for path in (directory / filename for filename in _FILENAMES):
            if os.path.isfile(path) and os.access(path, os.R_OK):
                return _parse_request(os.path.relpath(path, project.directory), path.read_bytes())
    return None


def find_bundle_python_request(bundle: "Bundle") -> PythonRequest | None:
    """Read the version file in `bundle` that `uv run` reads."""
    workdir = PurePosixPath(bundle.manifest.workdir)
    if bundle.settings.script:
        directories = [*(workdir / bundle.settings.script).parents]
    else:
        roots = (path for path in (workdir, *workdir.parents) if _is_workspace_root(bundle, path))
        directories = [next(roots, workdir)]
    for directory in directories:
        for path in (directory / filename for filename in _FILENAMES):
            blob = bundle.entries.get(f"{FILES_PREFIX}{path}")
            if blob:
                return _parse_request(posixpath.relpath(path, workdir), blob.read())
    return None


def report_python_change(request: PythonRequest | None, target: Target) -> None:
    """Log a note if `target` has a Python that `request` does not allow."""
    if request and target.python and not request.allows(target.python):
        log.info("the job runs on the cluster's Python %s, but %s", target.python, request)


def _is_workspace_root(bundle: "Bundle", directory: PurePosixPath) -> bool:
    if f"{FILES_PREFIX}{directory / 'uv.lock'}" in bundle.entries:
        return True
    # git may ignore the lock, which is then not in the bundle.
    pyproject = bundle.entries.get(f"{FILES_PREFIX}{directory / 'pyproject.toml'}")
    return pyproject is not None and b"[tool.uv.workspace]" in pyproject.read()


def _parse_request(display_path: str, content: bytes) -> PythonRequest | None:
    lines = map(str.strip, content.decode("utf-8-sig", errors="replace").splitlines())
    text = next((line for line in lines if line and not line.startswith("#")), "")
    specifiers = _convert_to_specifiers(text)
    return PythonRequest(display_path, text, specifiers) if specifiers else None


def _convert_to_specifiers(request: str) -> str | None:
    """Return the versions that `request` allows, or None if it names none, as with a path."""
    version_match = _VERSION_REQUEST.fullmatch(request.lower())
    if version_match:
        return f"==3.{version_match['version']}.*"
    range_match = _RANGE_REQUEST.fullmatch(request.lower())
    try:
        return str(SpecifierSet(range_match["specifiers"])) if range_match else None
    except InvalidSpecifier:
        return None
