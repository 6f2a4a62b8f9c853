"""Discovery of the uv project, its workspace, and PEP 723 scripts, which act as projects."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Any

from rayjob.config.readers import parse_toml, read_toml
from rayjob.config.validation import suggest_choice
from rayjob.errors import ConfigError

HOOK_MODULE = "rayjob_hook"
"""The build backend that `rayjob init` copies into a project."""
HOOK_DIRECTORY = ".rayjob-tools"
HATCH_HOOK_TABLE = {"path": f"{HOOK_DIRECTORY}/{HOOK_MODULE}.py"}
"""The `[tool.hatch.build.hooks.custom]` table that loads that copy."""
INSTALLED_HOOK_MODULE = "rayjob.plugin.backend"
"""The build backend of a project that has rayjob among its build requirements."""

_HEADER_START = re.compile(rb"(?m)^(\xef\xbb\xbf)?# /// script\r?$")
_HEADER = re.compile(_HEADER_START.pattern + rb"(?P<body>(?:\n#(?: .*|\r)?$)*)\n# ///\r?$")


@dataclass(frozen=True)
class Pyproject:
    """A parsed pyproject.toml."""

    directory: Path
    data: dict[str, Any]

    @classmethod
    def read(cls, directory: Path) -> "Pyproject":
        """Read the file in `directory`; `data` is empty if there is only a setup.py."""
        path = directory / "pyproject.toml"
        return cls(directory, read_toml(path) if path.exists() else {})

    @property
    def path(self) -> Path:
        return self.directory / "pyproject.toml"

    @property
    def lock_path(self) -> Path:
        return self.directory / "uv.lock"

    @property
    def name(self) -> str:
        return canonicalize_name(str(self.get_table("project").get("name", self.directory.name)))

    @property
    def has_wrapped_backend(self) -> bool:
        """Whether rayjob's hook wraps the backend in `tool.rayjob.build-backend`."""
        backend = self.get_table("build-system").get("build-backend")
        return backend in (HOOK_MODULE, INSTALLED_HOOK_MODULE)

    @cached_property
    def member_directories(self) -> list[Path]:
        """The directories of the workspace's members, including this one."""
        exclusions = self._get_workspace_patterns("exclude")
        # In uv's `exclude`, unlike in `members`, a `*` also matches slashes.
        exclusions |= {pattern.replace("**/", "") for pattern in exclusions}
        candidates = set()
        for pattern in self._get_workspace_patterns("members"):
            for path in self.directory.glob(pattern):
                relative_path = os.path.relpath(path, self.directory)
                if not any(fnmatchcase(relative_path, exclusion) for exclusion in exclusions):
                    candidates.add(path.resolve())
        return sorted({self.directory, *filter(_is_managed_by_uv, candidates)})

    def get_table(self, *keys: str) -> dict[str, Any]:
        """Return the table at the key path `keys`, or an empty one if it is missing."""
        table = self.data
        for key in keys:
            table = table.get(key, {})
            if not isinstance(table, dict):
                raise ConfigError(
                    f"{self.path}: `{key}` is not a table", f"write [{'.'.join(keys)}]"
                )
        return table

    def _get_workspace_patterns(self, key: str) -> set[str]:
        patterns = self.get_table("tool", "uv", "workspace").get(key, [])
        return {os.path.normpath(pattern) for pattern in patterns} - {"."}


@dataclass(frozen=True)
class Project:
    """The package to run and its workspace root, which are the same outside a workspace."""

    member: Pyproject
    root: Pyproject
    start_directory: Path | None = None
    """The directory from which a script is run, if the script is inside it."""

    @classmethod
    def find(cls, path: Path, package: str | None = None) -> "Project | None":
        """Find the project that contains `path`, or the member `package` of its workspace."""
        if not path.exists():
            raise ConfigError(f"{path} does not exist", "pass the project's directory")
        pyprojects = _iter_enclosing_pyprojects(path.resolve())
        member = next(pyprojects, None)
        if member is None:
            return None
        root = member
        if not member.get_table("tool", "uv", "workspace"):
            parent = next(pyprojects, None)
            if parent and member.directory in parent.member_directories:
                root = parent
        project = cls(member, root)
        return cls(project.get_member(package), root) if package else project

    @property
    def directory(self) -> Path:
        return self.start_directory or self.member.directory

    @property
    def lock_path(self) -> Path:
        return self.root.lock_path

    @property
    def pyprojects(self) -> list[Pyproject]:
        """The files that configure the project, lowest precedence first."""
        if self.member.directory == self.root.directory:
            return [self.root]
        return [self.root, self.member]

    @property
    def selected_members(self) -> list[Pyproject]:
        """`member`; or every member, if it is a workspace root that is not a package."""
        if self.member.get_table("project"):
            return [self.member]
        return list(map(Pyproject.read, self.root.member_directories))

    def get_member(self, name: str) -> Pyproject:
        """Return the workspace member `name`. Raise ConfigError if there is none."""
        pyprojects = map(Pyproject.read, self.root.member_directories)
        members = {pyproject.name: pyproject for pyproject in pyprojects}
        member = members.get(canonicalize_name(name))
        if member is None:
            raise ConfigError(
                f"the workspace has no member `{name}`", suggest_choice(name, sorted(members))
            )
        return member


@dataclass(frozen=True)
class Script(Pyproject):
    """A script with a PEP 723 header. `data` has the structure of a pyproject.toml."""

    filename: str
    enclosing_project: Project | None = None
    """The project under whose name the script's jobs are listed."""

    @classmethod
    def from_path(cls, path: Path, enclosing_project: Project | None = None) -> "Script | None":
        """Read the script at `path`, or return None if it has no header."""
        try:
            source = path.read_bytes()
        except OSError as error:
            raise ConfigError(f"cannot read {path}: {error.strerror}", "check the path") from None
        if not has_script_header(source):
            return None
        header = _parse_script_header(source, path)
        project_table = {key: value for key, value in header.items() if key != "tool"}
        if enclosing_project:
            project_table["name"] = enclosing_project.member.name
        else:
            name = canonicalize_name(re.sub(r"[^A-Za-z0-9]", "-", path.stem))
            project_table["name"] = name.strip("-") or "script"
        data = {**header, "project": project_table}
        return cls(path.parent.resolve(), data, path.name, enclosing_project)

    @property
    def path(self) -> Path:
        return self.directory / self.filename

    @property
    def lock_path(self) -> Path:
        return self.directory / f"{self.filename}.lock"

    @cached_property
    def member_directories(self) -> list[Path]:
        return []

    def as_project(self, directory: Path) -> Project:
        """Create a project in `directory` if that contains the script, else in the script's own."""
        is_inside = self.directory.is_relative_to(directory)
        return Project(self, self, directory if is_inside else None)


def canonicalize_name(name: str) -> str:
    """Normalize a package name as `packaging.utils` does, which is slow to import."""
    return re.sub(r"[-_.]+", "-", name).lower()


def get_requirement_name(requirement: str) -> str:
    """Return the canonical name, even of a requirement that uv accepts and `packaging` rejects."""
    return canonicalize_name(re.split(r"[^\w.-]", requirement.strip())[0])


def get_requirement_extras(requirement: str) -> list[str]:
    match = re.match(r"\s*[\w.-]+\s*\[(.*?)\]", requirement)
    if not match:
        return []
    return [canonicalize_name(extra) for extra in re.findall(r"[\w.-]+", match[1])]


def get_script(project: Project) -> Script | None:
    """Return the script that `project` consists of, or None for an ordinary project."""
    return project.member if isinstance(project.member, Script) else None


def find_scripts_with_settings(directory: Path) -> list[Script]:
    """Return the scripts in `directory` that have a readable `[tool.rayjob]` table."""
    scripts = []
    for path in filter(os.path.isfile, sorted(directory.glob("*.py"))):
        with suppress(ConfigError):
            script = Script.from_path(path)
            if script and script.get_table("tool", "rayjob"):
                scripts.append(script)
    return scripts


def has_script_header(source: bytes) -> bool:
    # The substring test is much faster than the regex on the many files that have no header.
    return b"# /// script" in source and _HEADER_START.search(source) is not None


def partition_script_header(source: bytes) -> tuple[bytes, bytes, bytes]:
    """Split `source` into what precedes the header's body, the body, and what follows it.

    Each comment line of the body starts with its newline. A header ends at the last `# ///` of
    its comment block. Without a complete header, return `(source, b"", b"")`.
    """
    match = _HEADER.search(source)
    if not match:
        return source, b"", b""
    return source[: match.start("body")], match["body"], source[match.end("body") :]


def _parse_script_header(source: bytes, path: Path) -> dict[str, Any]:
    prefix, body, suffix = partition_script_header(source)
    if not suffix:
        raise ConfigError(
            f"the `# /// script` header of {path} is not closed",
            "start each of its lines with `# `, and end it with the line `# ///`",
        )
    # With this padding, the line numbers in TOML errors are those of the script.
    lines = [b""] * prefix.count(b"\n")
    lines += [comment[2:] for comment in body.splitlines()]
    return parse_toml(b"\n".join(lines).decode(errors="replace"), path)


def _iter_enclosing_pyprojects(path: Path) -> Iterator[Pyproject]:
    """Yield the projects and workspace roots at or above `path`, innermost first."""
    for directory in (path, *path.parents):
        if not (directory / "pyproject.toml").is_file():
            continue
        pyproject = Pyproject.read(directory)
        # As in uv, a file that only configures tools does not define a project.
        if pyproject.get_table("project") or pyproject.get_table("tool", "uv", "workspace"):
            yield pyproject


def _is_managed_by_uv(directory: Path) -> bool:
    path = directory / "pyproject.toml"
    if not path.is_file():
        return False
    # Parsing every member of a large workspace would slow each command.
    if b"managed" not in path.read_bytes():
        return True
    return Pyproject.read(directory).get_table("tool", "uv").get("managed") is not False
