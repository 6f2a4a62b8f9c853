"""Reads pins from a lock with `uv export`."""

import os
import re
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote, urlsplit

import tomli

from rayjob import cache
from rayjob.bundle.blob import Blob
from rayjob.bundle.uv_config import TomlTable
from rayjob.bundle.wheels.sources import GitSource, LocalSource
from rayjob.config.conversion import suggest_conversion
from rayjob.config.model import BundleSettings
from rayjob.config.project import Project, canonicalize_name, get_script
from rayjob.errors import BuildError, ConfigError
from rayjob.process import CommandError, find_uv, run_command
from rayjob.protocol import codec
from rayjob.protocol.environment import Pin
from rayjob.urls import remove_logins

ExportedPin = Pin | LocalSource

# No node runs on these platforms.
_UNSUPPORTED_WHEEL = re.compile(r"-(win|ios_|android_|pyodide_)\w*\.whl$")
_MEMBER_EXTRAS = re.compile(r"\s*(?P<package>.+?)\s*\[(?P<extras>.*)\]\s*")


def check_lock(project: Project) -> None:
    """Raise an error if the lock is missing or out of date. A script does not need one."""
    script = get_script(project)
    lock_command = "uv lock"
    if script:
        lock_command += f" --script {shlex.quote(os.path.relpath(script.path))}"
    if not project.lock_path.exists():
        if script:
            return
        fix = suggest_conversion(project.root.directory) or f"run `{lock_command}`"
        raise ConfigError(f"{project.lock_path} does not exist", fix)
    command = (find_uv(), "lock", "--check", *get_script_flags(project))
    try:
        run_command(*command, cwd=project.root.directory)
    except CommandError as error:
        if "needs to be updated" in error.output:
            raise ConfigError(
                f"{project.lock_path} is out of date with {project.root.path.name}",
                f"run `{lock_command}`",
            ) from None
        raise BuildError(
            f"cannot check {project.lock_path.name}:\n{error.output}", f"make `{lock_command}` pass"
        ) from None


def compute_lock_digest(project: Project) -> str:
    """Return a digest of the lock.

    A script with no lock is resolved on every call, so its pins are never older than uv's.
    """
    if get_script(project) and not project.lock_path.exists():
        return cache.compute_digest(_export_script(project, project.root.directory))
    return Blob.from_file(project.lock_path).sha256


def export_pins(
    project: Project,
    settings: BundleSettings,
    root: Path,
    extra_groups: Sequence[str] = (),
    prune: Sequence[str] = (),
) -> list[ExportedPin]:
    """Return the pins that `settings` select from the lock in `root`, with absolute local paths.

    The packages in `prune` are omitted, with the dependencies that only they need.
    """
    if get_script(project):
        if settings.extras or settings.groups:
            raise ConfigError("a script has no `extras` or `groups`", "add packages to its header")
        return parse_pylock(_export_script(project, root, prune), root)

    pins = []
    groups = [*settings.groups, *extra_groups]
    for package, extras in group_extras_by_package(project, settings).items():
        pins += parse_pylock(_export_package(root, package, extras, groups, prune), root)
        groups = []  # They belong to the first package, which is the project itself.
    return deduplicate_pins(pins)


def deduplicate_pins(pins: Iterable[ExportedPin]) -> list[ExportedPin]:
    """Return one pin for each identity, with the union of their markers, sorted by name."""
    merged: dict[object, ExportedPin] = {}
    for pin in pins:
        identity = get_identity(pin)
        previous = merged.get(identity, pin)
        merged[identity] = replace(pin, marker=_union_markers(previous.marker, pin.marker))
    return sorted(merged.values(), key=lambda pin: pin.name)


def parse_pylock(text: str, root: Path) -> list[ExportedPin]:
    """Parse a pylock.toml whose relative paths start at `root`."""
    return [_parse_package(package, root) for package in tomli.loads(text).get("packages", [])]


def get_script_flags(project: Project) -> list[str]:
    """Return the flags that select the script, if any, for uv running in the root directory."""
    script = get_script(project)
    return [f"--script={script.filename}"] if script else []


def group_extras_by_package(
    project: Project, settings: BundleSettings
) -> dict[str | None, list[str]]:
    """Return the selected extras of the project, followed by those of other workspace members.

    The key None is a workspace root that is not a package, for which uv selects every member.
    """
    project_name = project.member.name if project.member.get_table("project") else None
    extras_by_package: dict[str | None, list[str]] = {project_name: []}
    for item in settings.extras:
        match = _MEMBER_EXTRAS.fullmatch(item)
        package = canonicalize_name(match["package"]) if match else project_name
        names = match["extras"] if match else item
        extras = extras_by_package.setdefault(package, [])
        extras += [canonicalize_name(name.strip()) for name in names.split(",")]
    return extras_by_package


def get_identity(pin: ExportedPin) -> tuple[str, str | None, str]:
    """Return a value that is equal for pins of one release from one source."""
    return pin.name, pin.version, format_origin(pin)


def format_origin(pin: ExportedPin) -> str:
    """Return the URL or path that `pin` comes from."""
    if isinstance(pin, LocalSource):
        if pin.git:
            return f"{pin.git.url}@{pin.git.commit}/{pin.git.subdirectory}".rstrip("/")
        return str(pin.directory)
    file = pin.files[0]
    if pin.archive:
        return f"{file.url or file.path}/{file.subdirectory or ''}".rstrip("/")
    return pin.index or os.path.dirname(file.path or file.url or "")


def _export_script(project: Project, root: Path, prune: Iterable[str] = ()) -> str:
    command = [find_uv(), "export", "--format=pylock.toml"]
    command += [*get_script_flags(project), *_get_prune_flags(prune)]
    if (root / project.lock_path.name).exists():
        command.append("--frozen")
    failure = f"cannot resolve the header of {project.root.path}"
    return run_command(*command, cwd=root, failure=failure, fix="fix what uv reports above")


def _export_package(
    root: Path, package: str | None, extras: list[str], groups: list[str], prune: Iterable[str]
) -> str:
    command = [find_uv(), "export", "--frozen", "--format=pylock.toml", "--no-default-groups"]
    command += [f"--extra={extra}" for extra in extras]
    command += [f"--group={group}" for group in groups]
    if package:
        command.append(f"--package={package}")
    try:
        return run_command(*command, *_get_prune_flags(prune), cwd=root)
    except CommandError as error:
        if not re.search(r"(?i)extra|group|member", error.output):
            raise
        raise ConfigError(
            f"uv cannot export these `extras` and `groups` from the lock:\n{error.output}",
            "select ones that pyproject.toml defines, and that do not conflict",
        ) from None


def _get_prune_flags(names: Iterable[str]) -> list[str]:
    return [f"--prune={name}" for name in ("rayjob", *names)]


def _parse_package(package: TomlTable, root: Path) -> ExportedPin:
    source = LocalSource(package["name"], package.get("version"), package.get("marker"))
    if vcs := package.get("vcs"):
        url = remove_logins(vcs["url"])
        return replace(source, git=GitSource(url, vcs["commit-id"], vcs.get("subdirectory", "")))
    if directory := package.get("directory"):
        path = os.path.normpath(root / directory["path"])
        return replace(source, directory=path, editable=directory.get("editable", False))

    wheels = package.get("wheels", [])
    supported = [wheel for wheel in wheels if not _UNSUPPORTED_WHEEL.search(wheel.get("url", ""))]
    package["wheels"] = supported or wheels
    archives = [package[key] for key in ("sdist", "archive") if key in package]
    for file in [*package["wheels"], *archives]:
        if file.get("url", "").startswith("file:"):
            file["path"] = unquote(urlsplit(file.pop("url")).path)
        if "path" in file:
            file["path"] = os.path.normpath(root / file["path"])
    return codec.from_plain(Pin, package)


def _union_markers(first: str | None, second: str | None) -> str | None:
    """Return a marker that is true if either is. None is always true."""
    if first == second:
        return first
    return f"({first}) or ({second})" if first and second else None
