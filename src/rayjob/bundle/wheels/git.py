"""Checks out and builds locked git commits, and reads the state of the project's repository."""

import os
from collections.abc import Iterable
from pathlib import Path

from rayjob import cache, progress
from rayjob.bundle.credentials import iter_url_authorizations
from rayjob.bundle.gitignore import list_tracked_files
from rayjob.bundle.tree import TOOL_OUTPUT
from rayjob.bundle.uv_config import UvConfig
from rayjob.bundle.wheels.backend import build_wheel
from rayjob.bundle.wheels.context import BuildContext
from rayjob.bundle.wheels.portability import requires_node_build
from rayjob.bundle.wheels.sources import GitSource
from rayjob.config.project import Pyproject
from rayjob.errors import BuildError
from rayjob.process import CommandError, run_command
from rayjob.protocol.environment import VERSION_ENV_VARS


def get_repository_state(directory: Path, tracked_path: Path) -> tuple[str | None, bool]:
    """Return the commit that is checked out, and whether `directory` has uncommitted changes.

    It has if git ignores `tracked_path`, as `git status` then reports nothing about it.
    """
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch"]
    command += ["--untracked-files=all", "--ignore-submodules=none", "--no-renames", "-z", "."]
    try:
        output = run_command(*command, cwd=directory)
    except CommandError:
        return None, False
    commit_header, *lines = filter(None, output.split("\0"))
    commit = commit_header.split()[2]
    is_dirty = any(not line.startswith("#") and not _is_tool_output(line) for line in lines)
    if not is_dirty:
        command = ["git", "--literal-pathspecs", "ls-files", "--", tracked_path.name]
        try:
            is_dirty = not run_command(*command, cwd=tracked_path.parent)
        except CommandError:  # A workspace member may be outside every repository.
            is_dirty = True
    return (None if commit == "(initial)" else commit), is_dirty


def has_uncommitted_package(directories: Iterable[Path]) -> bool:
    """Return whether any of the packages in `directories` differs from a commit, or has none."""
    for directory in directories:
        project_files = (directory / "pyproject.toml", directory / "setup.py")
        tracked_path = next(filter(os.path.exists, project_files), directory / "setup.cfg")
        commit, is_dirty = get_repository_state(directory, tracked_path)
        if is_dirty or not commit:
            return True
    return False


def get_wheel(
    name: str, version: str | None, source: GitSource, context: BuildContext
) -> Path | None:
    """Return the cached wheel of package `name` at the locked commit, building it if necessary.

    Return None if only the nodes can build it.
    """

    def build(output_directory: Path) -> None:
        directory = get_checkout(name, source, context.uv_config) / source.subdirectory
        filenames = list_tracked_files(str(directory))
        is_forced = name in context.locally_built_names
        if not is_forced and requires_node_build(Pyproject.read(directory), filenames, context):
            return
        # A tag that was added after locking must not change the version.
        env = dict.fromkeys(VERSION_ENV_VARS, version) if version else {}
        with progress.report_step(f"building {name}"):
            wheel = build_wheel(name, directory, output_directory, context, env)
        built_version = wheel.name.split("-")[1]
        if version not in (None, built_version):
            raise BuildError(
                f"{name} builds as version {built_version}, and the lock has {version}",
                f"run `uv lock --refresh-package {name}`",
            )

    settings = (
        context.cache_key,
        context.target.assumed_platform,
        name in context.locally_built_names,
    )
    key = (name, version, vars(source), settings, context.get_rebuild_nonce(name))
    return next(cache.get_or_create_directory("git", key, build).glob("*.whl"), None)


def get_checkout(name: str, source: GitSource, uv_config: UvConfig) -> Path:
    """Return a cached checkout of the locked commit, with its history, submodules and LFS files."""

    def clone(directory: Path) -> None:
        with progress.report_step(f"cloning {name}"):
            _clone_repository(name, source, directory, uv_config)

    key = (source.url, source.commit, source.lfs)
    return cache.get_or_create_directory("checkouts", key, clone)


def _is_tool_output(status_line: str) -> bool:
    """Return whether a line of `git status` is an untracked file that no bundle would include."""
    if not status_line.startswith("?"):
        return False
    parts = status_line[2:].split("/")
    return any(map(TOOL_OUTPUT.fullmatch, parts))


def _clone_repository(name: str, source: GitSource, directory: Path, uv_config: UvConfig) -> None:
    env = _create_git_environment(source.url, uv_config)
    failure = f"cannot fetch {name} from {source.url}"
    fix = f"check that `git ls-remote {source.url}` works here, and that the commit still exists"

    def run_git(*arguments: str) -> None:
        run_command("git", *arguments, cwd=directory, env=env, failure=failure, fix=fix)

    run_git("clone", "--quiet", "--no-checkout", "--filter=blob:none", "--", source.url, ".")
    try:
        run_git("checkout", "--quiet", "--detach", source.commit)
    except CommandError:  # The commit is no longer reachable from a branch.
        run_git("fetch", "--quiet", "origin", source.commit)
        run_git("checkout", "--quiet", "--detach", source.commit)
    run_git("submodule", "update", "--quiet", "--init", "--recursive")
    if source.lfs:
        del env["GIT_LFS_SKIP_SMUDGE"]
        run_git("lfs", "install", "--local")
        run_git("lfs", "pull")


def _create_git_environment(url: str, uv_config: UvConfig) -> dict[str, str]:
    """Return git's settings as variables, so that no password is on disk or on a command line."""
    settings = {}
    if url.startswith("file:"):
        settings["protocol.file.allow"] = "always"
    elif url.startswith("http"):
        authorization = next(iter_url_authorizations(url, uv_config), None)
        if authorization:
            origin = "/".join(url.split("/")[:3])
            settings[f"http.{origin}/.extraHeader"] = f"Authorization: {authorization}"

    env = {"GIT_TERMINAL_PROMPT": "0", "GIT_LFS_SKIP_SMUDGE": "1"}
    inherited_count = int(os.environ.get("GIT_CONFIG_COUNT", 0))
    for index, (key, value) in enumerate(settings.items(), inherited_count):
        env[f"GIT_CONFIG_KEY_{index}"] = key
        env[f"GIT_CONFIG_VALUE_{index}"] = value
    env["GIT_CONFIG_COUNT"] = str(inherited_count + len(settings))
    return env
