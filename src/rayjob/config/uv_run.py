"""Parsing of a command's leading `uv run`. Every flag is converted, ignored or rejected."""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from rayjob.config.project import Project, canonicalize_name
from rayjob.config.readers import read_toml
from rayjob.errors import ConfigError

# These control only a local installation, or request what a bundle does anyway.
_IGNORED_SWITCHES = {
    *("--isolated", "--locked", "--frozen", "--exact", "--active", "--no-sync", "--offline"),
    *("--compile-bytecode", "--no-default-groups"),
    *("--quiet", "--verbose", "--no-progress", "--no-python-downloads"),
}
_IGNORED_VALUE_FLAGS = {"--link-mode", "--cache-dir", "--color"}
_REBUILD_SWITCHES = {"--refresh", "--reinstall", "--no-cache"}
_REBUILD_VALUE_FLAGS = ("--refresh-package", "--reinstall-package")
SWITCHES = _IGNORED_SWITCHES | {
    *_REBUILD_SWITCHES,
    *("--all-extras", "--all-groups", "--dev", "--no-dev", "--no-editable", "--no-env-file"),
    *("--module", "--script"),
}
VALUE_FLAGS = _IGNORED_VALUE_FLAGS | {
    *_REBUILD_VALUE_FLAGS,
    *("--extra", "--no-extra", "--group", "--no-group", "--with", "--with-editable"),
    *("--env-file", "--package", "--project", "--python", "--python-platform"),
}
SHORT_FLAGS = {
    "-m": "--module",
    "-s": "--script",
    "-w": "--with",
    "-p": "--python",
    "-q": "--quiet",
    "-v": "--verbose",
    "-n": "--no-cache",
}
_UNSUPPORTED_FLAG_FIXES = {
    "--directory": "use `rayjob submit --working-dir DIR`",
    "--with-requirements": "use `rayjob submit --with '-r FILE'`, or run `uv add -r FILE`",
    "--only-group": "use --group, which keeps the project's own dependencies",
    "--only-dev": "use --group dev, which keeps the project's own dependencies",
    "--all-packages": "run a member that depends on the others",
    "--no-editable-package": "use --no-editable, which covers every package",
}
_DEFAULT_FIX = "drop the flag, or set it in [tool.uv] and run `uv lock`"
# A comma separates requirements, unless it is within [extras] or before another version bound.
_REQUIREMENT_SEPARATOR = re.compile(r",(?![^\[]*\]|\s*[!=<>~])")

_Flags = dict[str, list[str]]
"""The values of each flag that is present, by its long name. A switch has no values."""


@dataclass(frozen=True)
class UvRun:
    """A command without its leading `uv run`, and the options of that prefix."""

    command: tuple[str, ...] = ()
    settings: Mapping[str, Any] = field(default_factory=dict)
    env_files: tuple[str | None, ...] = ()
    """`(None,)` for `--no-env-file`."""
    package: str | None = None
    project: str | None = None
    select_all: Mapping[str, Collection[str]] = field(default_factory=dict)
    """The excluded names under `extras` for `--all-extras`, and `groups` for `--all-groups`."""
    target: str | None = None
    """The argument that may be the path of a file to run."""
    is_script: bool = False
    """Whether uv would look for a PEP 723 header in `target`."""
    reinstalled_names: tuple[str, ...] = ()
    """The packages whose cached builds uv would not use. "*" means all."""

    def without_build_flags(self, keys: Collection[str]) -> "UvRun":
        """Return a copy without the settings `keys`, and without a package or target."""
        settings = {key: value for key, value in self.settings.items() if key not in keys}
        return replace(self, settings=settings, select_all={}, package=None, target=None)

    def expand_select_all(self, project: Project) -> "UvRun":
        """Convert `--all-extras` and `--all-groups` to the names that uv would select."""
        settings = dict(self.settings)
        for key, excluded_names in self.select_all.items():
            names = _list_extras(project) if key == "extras" else _list_groups(project)
            settings[key] = _exclude_names(list(dict.fromkeys(names)), excluded_names)
        return replace(self, settings=settings)

    def resolve_target(self, local_directory: Path, start_directory: Path) -> "UvRun":
        """Make the job, in `start_directory`, run the file that uv would in `local_directory`.

        Raise ConfigError if `target` is a relative path to a different file in the two.
        """
        if self.target is None:
            return self
        local_path = local_directory / self.target
        job_path = start_directory / self.target
        runs_python = self.command[0] == "python"
        is_path = runs_python or "/" in self.target
        if is_path and local_path != job_path and os.path.exists(local_path):
            raise ConfigError(
                f"`uv run` would run {local_path}, and the job starts in {start_directory}",
                f"name a module or a console script, or a file by its path from {start_directory}",
            )
        if not runs_python and _is_python_application(job_path):
            return replace(self, command=("python", *self.command))
        return self

    def find_script(self, *directories: Path) -> Path | None:
        """Return the script's path in the first of `directories` that has it."""
        if not self.is_script or not self.target:
            return None
        paths = (directory / self.target for directory in directories)
        return next(filter(os.path.isfile, paths), None)

    def with_script_path(self, path: str) -> "UvRun":
        return replace(self, command=("python", path, *self.command[2:]), target=path)


def parse_uv_run(argv: Sequence[str]) -> UvRun:
    """Parse `argv`. A command that does not start with `uv run` is returned unchanged."""
    if not _resembles_uv_run(argv):
        return UvRun(tuple(argv))
    flags: _Flags = {}
    arguments = _consume_flags(argv[1:], flags)
    if arguments[:1] != ["run"]:
        return UvRun(tuple(argv))
    command = _consume_flags(arguments[1:], flags)
    _validate_command(command)

    has_script_suffix = command[0].lower().endswith((".py", ".pyc", ".pyw"))
    is_script = "--module" not in flags and ("--script" in flags or has_script_suffix)
    target: str | None = command[1] if command[0] == "python" and len(command) > 1 else command[0]
    if "--module" in flags:
        command = ["python", "-m", *command]
        target = None
    elif is_script:
        command = ["python", *command]

    exclusions = _get_exclusions(flags)
    return UvRun(
        command=tuple(command),
        settings=_convert_flags(flags, exclusions),
        env_files=_get_env_files(flags),
        package=_get_last_value(flags, "--package") or None,
        project=_get_last_value(flags, "--project") or None,
        select_all={key: names for key, names in exclusions.items() if f"--all-{key}" in flags},
        target=target,
        is_script=is_script,
        reinstalled_names=_list_reinstalled_names(flags),
    )


def _list_extras(project: Project) -> list[str]:
    names: list[str] = []
    for member in project.selected_members:
        names += member.get_table("project", "optional-dependencies")
        is_dynamic = "optional-dependencies" in member.get_table("project").get("dynamic", [])
        if is_dynamic and project.lock_path.exists():
            for package in read_toml(project.lock_path).get("package", []):
                if package["name"] == member.name:
                    names += package.get("optional-dependencies", {})
    return names


def _list_groups(project: Project) -> list[str]:
    names: list[str] = []
    for pyproject in (*project.selected_members, project.root):
        names += pyproject.get_table("dependency-groups")
        if pyproject.get_table("tool", "uv").get("dev-dependencies"):
            names.append("dev")
    return names


def _list_reinstalled_names(flags: _Flags) -> tuple[str, ...]:
    if not _REBUILD_SWITCHES.isdisjoint(flags):
        return ("*",)
    return tuple(name for flag in _REBUILD_VALUE_FLAGS for name in _split_values(flags, flag))


def _resembles_uv_run(argv: Sequence[str]) -> bool:
    if len(argv) < 2 or argv[0].rpartition("/")[2] != "uv":
        return False
    # uv's global flags may precede `run`.
    return argv[1] == "run" or (argv[1].startswith("-") and "run" in argv)


def _consume_flags(argv: Sequence[str], flags: _Flags) -> list[str]:
    """Add the leading flags of `argv` to `flags`, and return the remaining arguments."""
    remaining = list(argv)
    while remaining and remaining[0].startswith("-") and remaining[0] != "-":
        argument = remaining.pop(0)
        if argument == "--":
            break
        if argument.startswith("--"):
            flag, separator, value = argument.partition("=")
            if separator and (flag in SWITCHES or (flag in VALUE_FLAGS and not value)):
                expected = "takes no value" if flag in SWITCHES else "needs a value"
                raise ConfigError(f"`uv run {flag}` {expected}", f"correct `{argument}`")
        else:
            flag = SHORT_FLAGS.get(argument[:2], argument[:2])
            value = argument[2:].removeprefix("=")
            if flag in SWITCHES and value:  # Combined short flags, as in `-qm`.
                remaining.insert(0, f"-{value}")

        if flag in SWITCHES:
            if flag in ("--dev", "--no-dev"):  # uv uses the later of the two.
                flags.pop("--dev", None)
                flags.pop("--no-dev", None)
            flags[flag] = []
        elif flag not in VALUE_FLAGS:
            raise ConfigError(
                f"`uv run {flag}` has no counterpart in a bundle",
                _UNSUPPORTED_FLAG_FIXES.get(flag, _DEFAULT_FIX),
            )
        elif value or remaining:
            flags.setdefault(flag, []).append(value or remaining.pop(0))
        else:
            raise ConfigError(f"`uv run {flag}` needs a value", "add one")
    return remaining


def _validate_command(command: list[str]) -> None:
    if not command:
        raise ConfigError("`uv run` is not followed by a command", "add one: uv run python main.py")
    if command[0] == "-" or re.match(r"https?://", command[0]):
        raise ConfigError(
            "a job cannot take its script from stdin or a URL", "save it in the project"
        )


def _get_last_value(flags: _Flags, flag: str) -> str:
    return flags[flag][-1] if flag in flags else ""


def _get_exclusions(flags: _Flags) -> dict[str, set[str]]:
    """Return the canonical names of the excluded `extras` and `groups`."""
    groups = {"dev"} if "--no-dev" in flags else set()
    for value in flags.get("--no-group", []):
        groups.update(map(canonicalize_name, value.split()))
    extras = set(map(canonicalize_name, _split_values(flags, "--no-extra")))
    return {"extras": extras, "groups": groups}


def _exclude_names(names: list[str], excluded_names: Collection[str]) -> list[str]:
    return [name for name in names if canonicalize_name(name) not in excluded_names]


def _convert_flags(flags: _Flags, exclusions: Mapping[str, set[str]]) -> dict[str, Any]:
    """Return the settings that are equivalent to `flags`."""
    groups = list(flags.get("--group", []))
    if "--dev" in flags:
        groups.append("dev")
    lists = {
        "extras": _exclude_names(_split_values(flags, "--extra"), exclusions["extras"]),
        "groups": _exclude_names(groups, exclusions["groups"]),
        "packages": _split_values(flags, "--with"),
        "from-source": _split_values(flags, "--with-editable"),
    }
    settings: dict[str, Any] = {key: items for key, items in lists.items() if items}
    if "--no-editable" in flags:
        settings["editable"] = False
    if "--python-platform" in flags:
        settings["python-platform"] = _get_last_value(flags, "--python-platform")
    if "--python" in flags:
        settings["python-version"] = _parse_python_version(_get_last_value(flags, "--python"))
    return settings


def _split_values(flags: _Flags, flag: str) -> list[str]:
    """Return the comma-separated items of every value of `flag`."""
    items = []
    for value in flags.get(flag, []):
        items += [item.strip() for item in _REQUIREMENT_SEPARATOR.split(value)]
    return [item for item in items if item]


def _parse_python_version(request: str) -> str:
    match = re.fullmatch(r"(?:c?python@?)?(3\.\d+(\.\d+)?)", request)
    if not match:
        raise ConfigError(
            "`uv run --python` must name a version, since a job runs on the cluster's Python",
            "write it like --python 3.12, or drop the flag",
        )
    return match[1]


def _get_env_files(flags: _Flags) -> tuple[str | None, ...]:
    if "--no-env-file" in flags:
        return (None,)
    paths = []
    for value in flags.get("--env-file", []):
        # uv splits the value at spaces that no backslash escapes.
        for escaped_path in re.findall(r"(?:\\.|\S)+", value):
            paths.append(re.sub(r"\\(.)", r"\1", escaped_path))
    return tuple(paths)


def _is_python_application(path: Path) -> bool:
    """Return whether `path` is a package or a zip application, which uv runs with Python."""
    if not os.path.isfile(path):
        return os.path.isfile(path / "__main__.py")
    import zipfile

    return zipfile.is_zipfile(path)
