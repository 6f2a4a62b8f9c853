"""Reads uv's settings from every source that uv uses, as no uv command prints them."""

import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from rayjob import cache
from rayjob.config.project import Project, Pyproject, canonicalize_name, get_script
from rayjob.config.readers import read_toml
from rayjob.config.requirements import list_option_values
from rayjob.config.shared_files import get_user_config_directory, list_system_config_directories
from rayjob.errors import remove_credentials
from rayjob.process import find_uv, get_child_environment

TomlTable = dict[str, Any]

BUILD_CONSTRAINTS = "build-constraint-dependencies"

_PROJECT_SPECIFIC_KEYS = re.compile(
    r"workspace|sources|package|managed|conflicts|(default|dependency)-groups|build-backend|pip"
    r"|(required-)?environments|(dev|constraint|override|exclude)-dependencies|cache-keys"
)
_PATH_KEYS = ("index", "index-url", "extra-index-url", "find-links", "cache-dir")
_VARIABLES_OUTSIDE_CACHE_KEY = re.compile(r"UV_(RUN_.*|INTERNAL__.*|CACHE_DIR|.*_(PASSWORD|TOKEN))")


@dataclass(frozen=True)
class UvConfig:
    """The settings that uv applies to a project."""

    project: Project
    extra_requirements: tuple[str, ...] = ()
    """The lines of `packages`, whose URLs may contain credentials."""
    searches_extra_indexes: bool = False
    """Whether the indexes in `extra_requirements` come before the project's."""

    @cached_property
    def extra_indexes(self) -> list[TomlTable]:
        """The indexes that `extra_requirements` name, in uv's order."""
        lines = self.extra_requirements
        flat_urls = list_option_values(lines, "find-links")
        urls = list_option_values(lines, "extra-index-url") + list_option_values(lines, "index-url")
        return [{"url": url, "format": "flat"} for url in flat_urls] + [{"url": u} for u in urls]

    @cached_property
    def project_settings(self) -> TomlTable:
        """The project's settings, below the connection options in `extra_requirements`."""
        options: TomlTable = {
            "allow-insecure-host": list_option_values(
                self.extra_requirements, "allow-insecure-host"
            ),
            "index": self.extra_indexes if self.searches_extra_indexes else [],
        }
        for provider in list_option_values(self.extra_requirements, "keyring-provider"):
            options["keyring-provider"] = provider
        options = {key: value for key, value in options.items() if value}
        return _merge_tables(options, self._read_project_settings())

    def _read_project_settings(self) -> TomlTable:
        """Return the settings nearest to the workspace root. A script's header takes precedence."""
        script = get_script(self.project)
        if not script:
            return _read_nearest_settings(self.project.root)
        enclosing = Project.find(script.directory)
        root = enclosing.root if enclosing else Pyproject.read(script.directory)
        header_settings = _make_portable(script.get_table("tool", "uv"), script.directory)
        return _merge_tables(header_settings, _read_nearest_settings(root))

    @cached_property
    def explicit_settings(self) -> TomlTable | None:
        """The settings that replace those of every file, if a variable makes uv ignore them."""
        if config_file := os.environ.get("UV_CONFIG_FILE"):
            return _read_first_existing([config_file])
        return {} if _is_variable_true("UV_NO_CONFIG") else None

    @cached_property
    def settings(self) -> TomlTable:
        """All settings, merged as uv merges them, with legacy index keys converted to `index`."""
        merged: TomlTable = {}
        for table in (_read_environment_settings(), *self._read_settings_files()):
            merged = _merge_tables(merged, _convert_legacy_indexes(table))
        # Build constraints are project metadata, so a uv.toml next to the project cannot hide them.
        if constraints := self.project.root.get_table("tool", "uv").get(BUILD_CONSTRAINTS):
            merged[BUILD_CONSTRAINTS] = constraints
        return merged

    @property
    def indexes(self) -> list[TomlTable]:
        """The indexes that uv searches, in order. The default index, if one is set, is last."""
        indexes = self.settings.get("index", [])
        defaults = [index for index in indexes if index.get("default")]
        extras = [index for index in indexes if not (index.get("default") or index.get("explicit"))]
        return extras + defaults[:1]

    @cached_property
    def named_indexes(self) -> list[TomlTable]:
        """The indexes that `tool.uv.sources` can refer to."""
        tables = [self.settings]
        for member in map(Pyproject.read, self.project.root.member_directories):
            tables.append(_make_portable(member.get_table("tool", "uv"), member.directory))
        return [index for table in tables for index in table.get("index", []) if "name" in index]

    def is_default_index(self, url: str | None) -> bool:
        """Return whether `url` is the index that uv searches last, configured or built in."""
        links = [{"url": link} for link in self.settings.get("find-links", [])]
        matches = [
            index
            for index in (*links, *self.indexes, *self.named_indexes, *self.extra_indexes)
            if normalize_index_url(index["url"]) == normalize_index_url(url or "")
        ]
        is_built_in = url is not None and not matches
        return is_built_in or any(
            index.get("default") and index in self.indexes for index in matches
        )

    @cached_property
    def cache_key(self) -> str:
        """A digest of everything that can change uv's output."""
        variables = {
            name: os.environ[name]
            for name in get_child_environment()
            if name.startswith("UV_") and not _VARIABLES_OUTSIDE_CACHE_KEY.fullmatch(name)
        }
        # A build frontend runs another copy of the same uv, so the path does not identify it.
        executable_size = os.stat(find_uv()).st_size
        sources = self.project.root.get_table("tool", "uv", "sources")
        return cache.compute_digest(self.settings, sources, variables, executable_size)

    def is_build_allowed(self, name: str) -> bool:
        """Return whether uv may build an sdist of package `name`."""

        def is_enabled(key: str) -> bool:
            names = map(canonicalize_name, self.settings.get(f"{key}-package", []))
            return bool(self.settings.get(key)) or name in names

        return is_enabled("no-binary") or not is_enabled("no-build")

    def get_sources(self, pyproject: Pyproject, with_conditional: bool = True) -> TomlTable:
        """Return the `tool.uv.sources` of `pyproject` in a form that is valid in any project.

        A conditional source is one for an extra or a group.
        """
        portable_sources = {}
        for key, sources in pyproject.get_table("tool", "uv", "sources").items():
            name = canonicalize_name(key)
            portable_sources[name] = [
                self._make_source_portable(name, source, pyproject.directory)
                for source in ensure_list(sources)
                if with_conditional or not source.keys() & {"extra", "group"}
            ]
        return portable_sources

    @contextmanager
    def create_temporary_project(
        self,
        requirements: list[str],
        python_version: str = "",
        overrides: Mapping[str, Any] | None = None,
    ) -> Iterator[Path]:
        """Yield a project that depends on `requirements`, with these settings and `overrides`.

        It resolves for `python_version`, such as "3.12", or by default for this interpreter.
        """
        import tomli_w

        local_minor = sys.version_info.minor
        target_minor = int(python_version.partition(".")[2] or local_minor)
        settings = {**self.project_settings, **(overrides or {})}
        settings["index"] = self.add_named_indexes(settings.get("index", []))
        settings["environments"] = [f"python_version == '3.{target_minor}'"]
        settings["workspace"] = {"members": []}
        metadata = {
            "name": "build-requirements",
            "version": "0",
            # uv needs an interpreter that the project allows, and only this one is sure to exist.
            "requires-python": f">=3.{min(local_minor, target_minor)}",
            "dependencies": requirements,
        }
        text = tomli_w.dumps({"project": metadata, "tool": {"uv": settings}})
        with cache.create_temporary_directory() as directory:
            (directory / "pyproject.toml").write_text(text, "utf-8")
            yield directory

    def add_named_indexes(self, indexes: list[TomlTable]) -> list[TomlTable]:
        """Return `indexes` and, as explicit indexes, the named ones that it lacks."""
        names = {index.get("name") for index in indexes}
        # Of several indexes with one name, the first takes precedence.
        missing = {
            index["name"]: {**index, "explicit": True, "default": False}
            for index in reversed(self.named_indexes)
            if index["name"] not in names
        }
        return [*indexes, *missing.values()]

    @cached_property
    def _member_paths(self) -> dict[str, str]:
        members = map(Pyproject.read, self.project.root.member_directories)
        return {member.name: str(member.directory) for member in members}

    def _make_source_portable(
        self, name: str, source: TomlTable, base_directory: Path
    ) -> TomlTable:
        source = {
            key: value for key, value in source.items() if key not in ("extra", "group", "editable")
        }
        if source.pop("workspace", False):
            source["path"] = self._member_paths.get(name, name)
        if "path" in source:
            source["path"] = os.path.normpath(base_directory / source["path"])
        return source

    def _read_settings_files(self) -> list[TomlTable]:
        """Return the project, user and system settings, in order of decreasing precedence."""
        if self.explicit_settings is not None:
            return [self.explicit_settings]
        user_path = f"{get_user_config_directory()}/uv/uv.toml"
        tables = [self.project_settings, _read_first_existing([user_path])]
        if not _is_variable_true("UV_NO_SYSTEM_CONFIG"):
            paths = [f"{directory}/uv/uv.toml" for directory in list_system_config_directories()]
            tables.append(_read_first_existing(paths))
        return tables


def normalize_index_url(url: str) -> str:
    return remove_credentials(url).rstrip("/")


def ensure_list(value: Any) -> list[Any]:
    """Normalize a setting that is either one value or a list of values."""
    return value if isinstance(value, list) else [value]


def find_nearest_settings(root: Pyproject) -> tuple[Path, TomlTable] | None:
    """Return the path and the settings of the first uv.toml or [tool.uv] from `root` upwards."""
    for directory in (root.directory, *root.directory.parents):
        path = directory / "uv.toml"
        if os.path.isfile(path):
            return path, read_toml(path)
        pyproject = root if directory == root.directory else Pyproject.read(directory)
        if "uv" in pyproject.get_table("tool"):
            return pyproject.path, pyproject.get_table("tool", "uv")
    return None


def _read_nearest_settings(root: Pyproject) -> TomlTable:
    nearest = find_nearest_settings(root)
    if not nearest:
        return {}
    path, settings = nearest
    return _make_portable(settings, path.parent)


def _read_first_existing(paths: list[str]) -> TomlTable:
    for name in paths:
        if os.path.isfile(name):
            path = Path(name).absolute()
            return _make_portable(read_toml(path), path.parent)
    return {}


def _read_environment_settings() -> TomlTable:
    def get_value(name: str) -> str:
        return os.environ.get(name, "")

    default_indexes = map(_parse_index, get_value("UV_DEFAULT_INDEX").split())
    settings: TomlTable = {
        "extra-index-url": get_value("UV_EXTRA_INDEX_URL").split(),
        "allow-insecure-host": get_value("UV_INSECURE_HOST").split(),
        "no-binary-package": get_value("UV_NO_BINARY_PACKAGE").split(),
        "no-build-package": get_value("UV_NO_BUILD_PACKAGE").split(),
        "index": [
            *({**index, "default": True} for index in default_indexes),
            *map(_parse_index, get_value("UV_INDEX").split()),
        ],
        "find-links": [link for link in get_value("UV_FIND_LINKS").split(",") if link],
        "index-url": get_value("UV_INDEX_URL"),
        "index-strategy": get_value("UV_INDEX_STRATEGY"),
        "exclude-newer": get_value("UV_EXCLUDE_NEWER"),
        "keyring-provider": get_value("UV_KEYRING_PROVIDER"),
        "no-binary": _is_variable_true("UV_NO_BINARY"),
        "no-build": _is_variable_true("UV_NO_BUILD"),
        "no-build-isolation": _is_variable_true("UV_NO_BUILD_ISOLATION"),
    }
    return _make_portable({key: value for key, value in settings.items() if value}, Path.cwd())


def _parse_index(text: str) -> TomlTable:
    """Parse `URL` or `NAME=URL`."""
    match = re.fullmatch(r"([\w.-]+)=(.+)", text)
    return {"name": match[1], "url": match[2]} if match else {"url": text}


def _is_variable_true(name: str) -> bool:
    return os.environ.get(name, "").lower() in ("1", "true", "yes", "on", "y", "t")


def _make_portable(settings: TomlTable, base_directory: Path) -> TomlTable:
    """Return the settings that can apply to another project, with absolute paths."""

    def make_absolute(value: Any) -> Any:
        if isinstance(value, list):
            return [make_absolute(item) for item in value]
        if isinstance(value, dict):
            return {**value, "url": make_absolute(value.get("url", ""))}
        return value if "://" in str(value) else os.path.normpath(base_directory / str(value))

    return {
        key: make_absolute(value) if key in _PATH_KEYS else value
        for key, value in settings.items()
        if not _PROJECT_SPECIFIC_KEYS.fullmatch(key)
    }


def _convert_legacy_indexes(settings: TomlTable) -> TomlTable:
    """Return `settings` with `extra-index-url` and `index-url` appended to `index`."""
    settings = dict(settings)
    indexes: list[TomlTable] = [{"url": url} for url in settings.pop("extra-index-url", [])]
    if default_url := settings.pop("index-url", None):
        indexes.append({"url": default_url, "default": True})
    return {**settings, "index": [*settings.get("index", []), *indexes]}


def _merge_tables(higher: TomlTable, lower: TomlTable) -> TomlTable:
    """Merge settings of `higher` and `lower` precedence. Lists are concatenated."""
    merged = {**lower, **higher}
    for key in higher.keys() & lower.keys():
        if isinstance(higher[key], list) and isinstance(lower[key], list):
            merged[key] = higher[key] + lower[key]
        elif isinstance(higher[key], dict) and isinstance(lower[key], dict):
            merged[key] = _merge_tables(higher[key], lower[key])
    return merged
