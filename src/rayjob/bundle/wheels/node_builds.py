"""Describes a package that the nodes build: its version, and when they must build it again."""

import os
import re
from contextlib import suppress
from pathlib import Path

from rayjob import cache, progress
from rayjob.bundle.tree import Tree
from rayjob.bundle.wheels import backend, build_system
from rayjob.bundle.wheels.cache_keys import evaluate_cache_keys
from rayjob.bundle.wheels.context import BuildContext
from rayjob.config.project import Pyproject
from rayjob.process import CommandError, find_uv, run_command

_GIT_VERSION_PLUGIN = re.compile("scm|vcs|git|dynamic.versioning|versioneer|pdm")
# Adding such a file is part of ordinary editing, and should not cause a build.
_RUNTIME_FILE = re.compile(r"(?!.*__init__\.py$).*\.(pyi?|ipynb|md|rst|ya?ml|json|sh)")


def can_build_editable(
    name: str, pyproject: Pyproject, context: BuildContext, has_environments: bool
) -> bool:
    """Return whether a node's editable build of a package also works in other jobs' directories."""
    # meson-python's import hook rebuilds in the original directory.
    if build_system.get_build_backend(pyproject) == "mesonpy":
        return False
    # Only in a source archive is the requirement on rayjob removed.
    if build_system.requires_rayjob(pyproject):
        return False
    # Each environment would write its own build to the one job directory.
    return not (has_environments and context.is_isolation_disabled(name))


def compute_build_key(name: str, tree: Tree, context: BuildContext) -> str:
    """Return a digest of the inputs of a build, except for the files that it reads.

    The node observes those. The digest has the names that the build may find by listing.
    """
    names = [
        path for path in tree.files if not (_RUNTIME_FILE.fullmatch(path) or tree.is_excluded(path))
    ]
    link_targets = [
        os.path.relpath(tree.real_paths[name], tree.directory)
        for name in tree.files
        if name in tree.real_paths
    ]
    cache_keys = evaluate_cache_keys(Pyproject.read(tree.directory))
    return cache.compute_digest(names, link_targets, cache_keys, context.get_rebuild_nonce(name))


def find_version(pyproject: Pyproject, build_key: str, context: BuildContext) -> str | None:
    """Return the package's version, unless a node can compute it or it is unknown.

    Nodes have no git history, so a version that comes from there is taken from a local sdist.
    """
    version: str | None = pyproject.get_table("project").get("version")
    requirements = build_system.get_build_requirements(pyproject)
    if version or not any(map(_GIT_VERSION_PLUGIN.search, requirements)):
        return version
    # Like uv, ignore new commits: each would make the nodes build again.
    key = (pyproject.directory, pyproject.data, build_key, _find_latest_tag(pyproject.directory))
    version = cache.get_value("versions", key)
    if version is None:
        with suppress(CommandError), cache.create_temporary_directory() as directory:
            version = _build_sdist(pyproject, directory, context).stem.split("-")[-1]
            version = version.removesuffix(".tar")
            cache.set_value("versions", key, version)
    return version


def _build_sdist(pyproject: Pyproject, output_directory: Path, context: BuildContext) -> Path:
    command: list[str | Path] = [find_uv(), "build", "--sdist", pyproject.directory]
    command += ["--out-dir", output_directory]
    command += ["--python", context.select_python([pyproject]).request]
    constraints_path = output_directory / "constraints.txt"
    constraints = backend.create_rayjob_constraints([pyproject], output_directory)
    constraints_path.write_text("\n".join(constraints), "utf-8")
    command += ["--build-constraints", constraints_path.as_uri(), "--no-sources-package=rayjob"]
    env = backend.create_build_variables(output_directory)
    with progress.report_step(f"reading the version of {pyproject.name}"):
        run_command(*command, cwd=context.uv_config.project.root.directory, env=env)
    return next(output_directory.glob("*.tar.gz"))


def _find_latest_tag(directory: Path) -> str | None:
    try:
        return run_command("git", "describe", "--tags", "--abbrev=0", cwd=directory)
    except CommandError:
        return None
