"""`preload = true`: records what a project's processes import, and selects the safe modules.

A profile is a directory of JSON files, the entries. Each is named by its hash, so that identical
workers write it once. Only new modules add an entry, so an edit alone starts no new server.
"""

from __future__ import annotations

import hashlib
import json
import os
import sys
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from typing import NamedTuple

from .client import ENTRY_SUFFIX, Profile
from .import_hooks import BOOTSTRAP, wrap_import_function
from .inputs import ModuleRecord, find_late_variables


class Location(NamedTuple):
    """A current directory or an entry of `sys.path` that a program has set."""

    is_cwd: bool
    path: str
    """Relative to the job directory, if it is in there."""


class ImportContext(NamedTuple):
    """What differed from the fork server when a module was imported."""

    variables: tuple[str, ...]
    locations: tuple[Location, ...]


class LearnedModules(NamedTuple):
    """The content of a profile's entries."""

    changed_variables: dict[str, set[str]]
    """For each module, in import order: the variables that then differed from the server's."""
    modules_by_location: dict[Location, set[str]]
    """The modules that were imported after the program had changed each location."""
    unsafe_modules: dict[str, str]
    """For each module whose input has differed in a fork: the reason."""


def write_entry(
    directory: str,
    imports: Iterable[tuple[ImportContext, Collection[str]]] = (),
    unsafe_modules: Mapping[str, str] | None = None,
) -> None:
    """Add an entry. Each of `imports` has a context, and the modules that were loaded in it."""
    content = json.dumps([list(imports), unsafe_modules or {}]).encode()
    path = f"{directory}/{hashlib.sha256(content).hexdigest()[:16]}{ENTRY_SUFFIX}"
    temporary_path = f"{path}.{os.getpid()}"
    with suppress(OSError):
        if not os.path.exists(path):
            # `SideEffectMonitor` expects one write call and one rename.
            with open(temporary_path, "wb", buffering=0) as file:
                is_complete = file.write(content) == len(content)
            if is_complete:
                os.rename(temporary_path, path)


def read_entries(directory: str, entries: Iterable[str]) -> LearnedModules:
    learned = LearnedModules({}, {}, {})
    for entry in entries:
        with open(f"{directory}/{entry}", "rb") as file:
            imports, unsafe_modules = json.load(file)
        learned.unsafe_modules.update(unsafe_modules)
        for (variables, locations), modules in imports:
            for location in locations:
                learned.modules_by_location.setdefault(Location(*location), set()).update(modules)
            for module in modules:
                learned.changed_variables.setdefault(module, set()).update(variables)
    return learned


class ImportLearner:
    """Adds to a profile the environment's modules that this process loads."""

    def __init__(
        self, directory: str, known_modules: Collection[str], server_env: Mapping[str, str]
    ) -> None:
        self._directory = directory
        self._known_modules = known_modules
        self._server_env = server_env
        self._depth = 0
        self._loaded_modules: list[tuple[ImportContext, str]] = []
        self._initial_cwd = os.getcwd()
        self._initial_paths = list(sys.path)
        self._last_environ: object = None
        self._changed_variables: tuple[str, ...] = ()

    def install(self) -> None:
        load = wrap_import_function(BOOTSTRAP._find_and_load, self._begin_import, self._end_import)
        BOOTSTRAP._find_and_load = load

    def _begin_import(self, name: str, *_: object) -> None:
        self._depth += 1
        if name not in self._known_modules and name not in sys.modules:
            context = ImportContext(self._list_changed_variables(), self._list_locations())
            self._loaded_modules.append((context, name))

    def _end_import(self) -> None:
        """Write an entry after the outermost import, since Ray kills workers without notice."""
        self._depth -= 1
        if self._depth or not self._loaded_modules:
            return
        loaded_modules, self._loaded_modules = self._loaded_modules, []
        modules_by_context = defaultdict(list)
        for context, name in loaded_modules:
            if _is_installed(name):
                modules_by_context[context].append(name)
        if modules_by_context:
            write_entry(self._directory, modules_by_context.items())

    def _list_locations(self) -> tuple[Location, ...]:
        job_prefix = f"{sys.modules['_rayjob'].job_directory}/"
        locations = []
        with suppress(OSError):  # The current directory may have been deleted.
            if os.getcwd() != self._initial_cwd:
                locations.append(Location(True, f"{os.getcwd()}/".removeprefix(job_prefix)))
            for path in map(str, sys.path):
                # Packages such as Ray and setuptools add directories of their own.
                if path not in self._initial_paths and not _is_installed_path(path):
                    path = f"{os.path.abspath(path)}/".removeprefix(job_prefix)
                    locations.append(Location(False, path))
        return tuple(locations)

    def _list_changed_variables(self) -> tuple[str, ...]:
        # Decoding every variable for each module would take a tenth of the import's time.
        encoded_environ = dict(getattr(os.environ, "_data", os.environ))
        if encoded_environ != self._last_environ:
            self._last_environ = encoded_environ
            env = {os.fsdecode(name): os.fsdecode(value) for name, value in encoded_environ.items()}
            names = {name for name, _ in env.items() ^ self._server_env.items()}
            self._changed_variables = tuple(sorted(names))
        return self._changed_variables


def _is_installed(name: str) -> bool:
    """Return whether the module `name` has been loaded from a directory of installed packages."""
    with suppress(KeyError, AttributeError):
        # A lazy module would load itself in `__getattribute__`.
        spec = object.__getattribute__(sys.modules[name], "__dict__")["__spec__"]
        return _is_installed_path(str(spec.origin))
    return False


def _is_installed_path(path: str) -> bool:
    return "/site-packages/" in path or "/dist-packages/" in path


def find_unsafe_modules(
    records: Mapping[str, ModuleRecord], learned: LearnedModules, profile: Profile
) -> dict[str, str]:
    """Return the modules in `records` whose inputs are likely to differ in a fork, with reasons."""
    unsafe_modules = {
        module: f"the import of `{module}` reads {name}, which Ray sets late in a worker"
        for module, name in find_late_variables(records).items()
    }
    written_variables = {name for each in records.values() for name in each.written_variables}
    for module, record in records.items():
        changed_variables = learned.changed_variables.get(module, set()) - written_variables
        names = record.select_read_variables({*changed_variables, *profile.assigned_variables})
        if module in learned.unsafe_modules:
            unsafe_modules[module] = learned.unsafe_modules[module]
        elif names and module:
            reason = f"the import of `{module}` reads {min(names)}, which the job changes"
            unsafe_modules[module] = reason
    return unsafe_modules


def find_importers(modules: Iterable[str], records: Mapping[str, ModuleRecord]) -> set[str]:
    """Return `modules` and the modules that import them, directly or as their package."""
    importers = defaultdict(list)
    for name, record in records.items():
        for imported_module in (*record.imported_modules, name.rpartition(".")[0]):
            importers[imported_module].append(name)
    found_modules: set[str] = set()
    pending_modules = list(modules)
    while pending_modules:
        name = pending_modules.pop()
        if name and name not in found_modules:
            found_modules.add(name)
            pending_modules += importers[name]
    return found_modules
