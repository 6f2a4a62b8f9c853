"""What the import of one module has read, and whether a process would now read the same."""

from __future__ import annotations

import os
import stat
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from . import thread_count
from .client import DEVICE_VARIABLE_PATTERN

AccessKind = Literal["read", "list", "resolve"]
"""`read` opens a path or gets its status. `resolve` depends only on whether it is a link."""
DISTRIBUTIONS = "<distributions>"
"""Among `missing_modules`, stands for a search of `sys.path` for package metadata."""


class FileAccess(NamedTuple):
    base: Literal["root", "cwd", "cwd parents", "sys.path"]
    """What `path` is relative to. Except for `root`, the server found nothing there."""
    path: str
    kind: AccessKind


@dataclass
class ModuleRecord:
    """The inputs and effects of one module's own code, without those of the modules it imports."""

    imported_modules: set[str] = field(default_factory=set)
    missing_modules: set[str] = field(default_factory=set)
    """The top-level modules that were searched for and not found."""
    read_variables: set[str] = field(default_factory=set)
    read_prefixes: set[str] = field(default_factory=set)
    """It has iterated over the environment variables, and selected those with these prefixes."""
    written_variables: set[str] = field(default_factory=set)
    file_accesses: set[FileAccess] = field(default_factory=set)
    reads_affinity: bool = False
    cwd_marker: bytes = b""
    """The path that it got as the current directory, and that no other module got."""
    threaded_libraries: set[str] = field(default_factory=set)
    """The compiled libraries that have read OMP_NUM_THREADS, and have a function to change it."""
    output: dict[int, bytes] = field(default_factory=dict)
    """What it has printed, by descriptor."""

    def select_read_variables(self, names: Collection[str]) -> set[str]:
        """Return those of `names` that the module reads, by name or by prefix."""
        prefixes = tuple(self.read_prefixes)
        selected_names = {name for name in names if name.startswith(prefixes)}
        if self.threaded_libraries:
            selected_names.discard(thread_count.VARIABLE)
        return selected_names | self.read_variables.intersection(names)


class ServerState(NamedTuple):
    """The values of the inputs in the fork server."""

    initial_env: Mapping[str, str]
    final_env: Mapping[str, str]
    """The variables after the imports. A driver passes these on to its workers."""
    file_signatures: Mapping[FileAccess, object]
    cpus: Collection[int]


def collect_records(
    names: Iterable[str], records: Mapping[str, ModuleRecord]
) -> dict[str, ModuleRecord]:
    """Return the records of `names`, of their packages and of what those import, recursively."""
    collected: dict[str, ModuleRecord] = {}
    pending_names = list(names)
    while pending_names:
        name = pending_names.pop()
        record = records.get(name)
        if name in collected:
            continue
        if "." in name:
            pending_names.append(name.rpartition(".")[0])
        if record:
            collected[name] = record
            pending_names += record.imported_modules
    return collected


def find_late_variables(records: Mapping[str, ModuleRecord]) -> dict[str, str]:
    """Return, by module, a variable that it reads and that Ray sets between a worker's imports."""
    ray_records = collect_records(["ray"], records)  # A worker imports these first.
    return {
        module: name
        for module, record in records.items()
        if module not in ray_records
        for name in record.read_variables
        if name == thread_count.VARIABLE or DEVICE_VARIABLE_PATTERN.fullmatch(name)
    }


def find_changed_modules(
    records: Mapping[str, ModuleRecord],
    server: ServerState,
    prepended_paths: Sequence[str],
    appended_paths: Sequence[str],
) -> dict[str, str]:
    """Return the result of `find_changed_input` for each module that has one. This is slower."""
    reasons = {
        module: find_changed_input({module: record}, server, prepended_paths, appended_paths)
        for module, record in records.items()
        if "." not in module or record != ModuleRecord(record.imported_modules)
    }
    return {module: reason for module, reason in reasons.items() if module and reason}


def find_changed_input(
    records: Mapping[str, ModuleRecord],
    server: ServerState,
    prepended_paths: Sequence[str],
    appended_paths: Sequence[str],
) -> str | None:
    """Describe an input of the modules in `records` that differs for this process, if one does.

    The paths are the entries of `sys.path` that the server lacks, before and after its own.
    """
    import_paths = [*prepended_paths, *appended_paths]
    missing_modules = set()
    for module, record in records.items():
        missing_modules |= record.missing_modules
        changed_input = (
            _find_changed_variable(record, server)
            or find_changed_file(record.file_accesses, server, import_paths)
            or (
                record.reads_affinity
                and os.sched_getaffinity(0) != server.cpus
                and "the CPU affinity"
            )
        )
        if changed_input:
            subject = f"the import of `{module}`" if module else "a .pth file"
            return f"{subject} reads {changed_input}"
    conflict = _find_conflicting_module(records, missing_modules, prepended_paths, appended_paths)
    return conflict and f"an import searches for the module `{conflict}`"


def _find_changed_variable(record: ModuleRecord, server: ServerState) -> str | None:
    names = record.read_variables
    if record.read_prefixes:
        names = names | record.select_read_variables([*os.environ, *server.initial_env])
    for name in sorted(names):
        if os.environ.get(name) not in (server.initial_env.get(name), server.final_env.get(name)):
            return name
    return None


def find_changed_file(
    accesses: Iterable[FileAccess], server: ServerState, import_paths: Sequence[str]
) -> str | None:
    """Return a file that differs for this process, which has added `import_paths` to `sys.path`."""
    for access in accesses:
        for directory in _list_base_directories(access.base, import_paths):
            path = os.path.join(directory, access.path)
            if get_file_signature(path, access.kind) != server.file_signatures.get(access):
                return path
    return None


def get_file_signature(path: str, kind: AccessKind) -> object:
    """Return a value that changes if the result of the access does, or None for a missing file."""
    with suppress(OSError):
        if kind == "resolve":
            return os.readlink(path)
        status = os.stat(path)
        if kind == "read" and stat.S_ISDIR(status.st_mode):
            return status.st_mode
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_mode
    return None


def _find_conflicting_module(
    loaded_modules: Collection[str],
    missing_modules: Collection[str],
    prepended_paths: Sequence[str],
    appended_paths: Sequence[str],
) -> str | None:
    """Return a module in the given paths that the imports would have loaded."""
    for directory in (*prepended_paths, *appended_paths):
        for name, is_namespace in _list_modules(directory):
            # A namespace package never shadows a module that is later in `sys.path`.
            can_shadow = directory in prepended_paths and not is_namespace
            if can_shadow and name in loaded_modules and _can_be_shadowed(name):
                return name
            if name in missing_modules:
                return name
            if DISTRIBUTIONS in missing_modules and _is_other_distribution(name):
                return name
    return None


def _can_be_shadowed(module: str) -> bool:
    """Return whether `module` was found in `sys.path`, and not built in or missing."""
    return module in sys.modules and module not in ("__main__", *sys.builtin_module_names)


def _is_other_distribution(name: str) -> bool:
    """Return whether `name` is metadata, other than what a build leaves of an installed package."""
    stem, extension = os.path.splitext(name)
    if extension != ".egg-info":
        return extension == ".dist-info"
    pattern = f"lib/*/site-packages/{stem.replace('.', '_').lower()}-*.dist-info"
    return not any(Path(sys.prefix).glob(pattern))


def _list_base_directories(base: str, import_paths: Sequence[str]) -> Sequence[str | Path]:
    if base == "cwd parents":
        return Path.cwd().parents
    return import_paths if base == "sys.path" else [""]


def _list_modules(directory: str) -> Iterator[tuple[str, bool]]:
    """Yield each name that can be imported from `directory`, and whether it is a namespace."""
    with suppress(OSError), os.scandir(directory or ".") as entries:
        for entry in entries:
            if entry.name.endswith((".py", ".so")):
                yield entry.name.partition(".")[0], False
            elif entry.is_dir():
                yield entry.name, not os.path.exists(f"{entry.path}/__init__.py")
