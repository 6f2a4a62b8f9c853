"""The settings and the interpreter with which packages are built."""

import os
import re
import sys
import sysconfig
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from rayjob import cache
from rayjob.bundle.target import Target
from rayjob.bundle.uv_config import BUILD_CONSTRAINTS, TomlTable, UvConfig
from rayjob.bundle.wheels.build_system import is_declarative
from rayjob.config.project import Pyproject, canonicalize_name, get_requirement_name
from rayjob.process import CommandError, find_uv, run_command
from rayjob.protocol.environment import DistributionFile, Pin

if TYPE_CHECKING:
    from rayjob.protocol.markers import MarkerEnvironment

EXTRA_BUILD_DEPENDENCIES = "extra-build-dependencies"
_BUILD_SETTING_KEYS = re.compile(
    r"no-build-isolation(-package)?|extra-build-(dependencies|variables)|no-binary(-package)?"
    r"|config-settings(-package)?|build-constraint-dependencies"
)


@dataclass(frozen=True)
class LocalPython:
    request: str
    """The value of uv's `--python`."""
    minor_version: str


_RUNNING_PYTHON = LocalPython(sys.executable, f"3.{sys.version_info.minor}")


@dataclass(frozen=True)
class BuildContext:
    """The project's settings that apply to every package build."""

    uv_config: UvConfig
    versions: Mapping[str, str] = field(default_factory=dict)
    """The version of each of the job's packages, for `match-runtime`."""
    target: Target = field(default_factory=Target)
    locally_built_names: Collection[str] = ()
    """The canonical names in `build-locally`."""
    reinstalled_names: Collection[str] = ()
    """The packages that flags of the command's `uv run` reinstall. "*" means all."""

    @cached_property
    def settings(self) -> TomlTable:
        """uv's build settings, with canonical package names and requirements as strings."""
        return {
            key: self._normalize_setting(key, value)
            for key, value in self.uv_config.settings.items()
            if _BUILD_SETTING_KEYS.fullmatch(key)
        }

    @cached_property
    def cache_key(self) -> str:
        """A digest of everything that a built wheel depends on, other than its source."""
        python = (sys.implementation.cache_tag, self.target.python)
        tools = (self.uv_config.cache_key, python, sysconfig.get_platform())
        return cache.compute_digest(tools, self.settings, os.getenv("SOURCE_DATE_EPOCH"))

    @cached_property
    def node_python(self) -> LocalPython | None:
        """A local Python of the nodes' version or, if that is unknown, the project's."""
        version = self.target.python and self.target.python_minor_version
        if version == _RUNNING_PYTHON.minor_version:
            return _RUNNING_PYTHON
        # `uv python find` does not read UV_PYTHON, as `uv run` does.
        request = version or os.environ.get("UV_PYTHON")
        command = [find_uv(), "python", "find", "--show-version", *filter(None, [request])]
        try:
            output = run_command(*command, cwd=self.uv_config.project.root.directory)
        except CommandError:
            return None if version else _RUNNING_PYTHON
        python = LocalPython(output.strip(), ".".join(output.split(".")[:2]))
        return _RUNNING_PYTHON if python.minor_version == _RUNNING_PYTHON.minor_version else python

    def select_python(self, pyprojects: Iterable[Pyproject]) -> LocalPython:
        """Return the interpreter with which to build `pyprojects`."""
        if all(map(is_declarative, pyprojects)):
            return _RUNNING_PYTHON
        return self.node_python or _RUNNING_PYTHON

    def must_rebuild(self, name: str) -> bool:
        """Return whether a flag or a setting makes uv ignore its cached build of `name`."""
        settings = self.uv_config.settings
        names = [*self.reinstalled_names, *settings.get("reinstall-package", [])]
        is_named = not {"*", name}.isdisjoint(map(canonicalize_name, names))
        return is_named or bool(settings.get("reinstall") or settings.get("no-cache"))

    def get_rebuild_nonce(self, name: str) -> str | None:
        """Return a key for builds outside uv's cache, which each requested rebuild changes."""
        key = (self.uv_config.project.lock_path, name)
        if self.must_rebuild(name):
            cache.set_value("rebuilds", key, os.urandom(8).hex())
        nonce: str | None = cache.get_value("rebuilds", key)
        return nonce

    def is_isolation_disabled(self, name: str) -> bool:
        """Return whether the build of package `name` imports the job's locked packages."""
        return name in self.settings.get("no-build-isolation-package", [])

    def select_file(self, pin: Pin, node: "MarkerEnvironment") -> DistributionFile | None:
        """Return the file of `pin` that `node` installs, given uv's `no-binary` settings."""
        source_names = self.settings.get("no-binary-package", [])
        prefer_binary = not (self.settings.get("no-binary") or pin.name in source_names)
        return node.select_file(pin, prefer_binary)

    def is_installed_from_source(self, pin: Pin, nodes: "Iterable[MarkerEnvironment]") -> bool:
        """Return whether one of `nodes` requires `pin`, and must build it."""
        files = (self.select_file(pin, node) for node in nodes if node.requires_package(pin))
        return any(file and not file.is_wheel for file in files)

    def get_extra_requirements(self, name: str) -> list[str]:
        return list(self._get_package_setting(EXTRA_BUILD_DEPENDENCIES, name) or [])

    def get_env_vars(self, name: str) -> dict[str, str]:
        return dict(self._get_package_setting("extra-build-variables", name) or {})

    def get_config_settings(self, name: str) -> TomlTable:
        """Return the config settings that are specific to package `name`."""
        return dict(self._get_package_setting("config-settings-package", name) or {})

    def get_constraints(self, name: str) -> list[str]:
        """Return the build constraints, and the exact versions among the extra requirements.

        `match-runtime` produces such versions.
        """
        constraints = list(self.settings.get(BUILD_CONSTRAINTS, []))
        for requirement in self.get_extra_requirements(name):
            if "==" in requirement.partition(";")[0] and "@" not in requirement:
                # A constraint cannot have extras.
                constraints.append(re.sub(r"\[.*?\]", "", requirement))
        return constraints

    def _get_package_setting(self, key: str, name: str) -> Any:
        return self.settings.get(key, {}).get(name)

    def _normalize_setting(self, key: str, value: Any) -> Any:
        if key == EXTRA_BUILD_DEPENDENCIES:
            return {
                canonicalize_name(name): [self._format_requirement(item) for item in items]
                for name, items in value.items()
            }
        if key in ("extra-build-variables", "config-settings-package"):
            return {canonicalize_name(name): table for name, table in value.items()}
        if not isinstance(value, list):
            return value
        if key.endswith("-package"):
            return [canonicalize_name(name) for name in value]
        return [self._format_requirement(item) for item in value]

    def _format_requirement(self, item: str | TomlTable) -> str:
        """Convert a `{requirement, match-runtime}` table to a requirement string."""
        if isinstance(item, str):
            return item
        requirement = str(item["requirement"])
        version = self.versions.get(get_requirement_name(requirement))
        if not (item.get("match-runtime") and version):
            return requirement
        name, separator, marker = requirement.partition(";")
        return f"{name}=={version}{separator}{marker}"
