"""Provides bytecode for a new environment, so that the job's first imports compile less.

Compiling every file, as `--compile-bytecode` does, takes several times as long as it saves.
"""

from __future__ import annotations

import dis
import os
import random
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from itertools import islice
from pathlib import Path
from types import CodeType

from ..daemon import set_idle_priority

_MAX_PROCESS_COUNT = 4
_MAX_SCANNED_PROJECT_FILES = 200


def link_bytecode(source_site_packages: Path, site_packages: Path) -> None:
    """Hard-link another environment's bytecode, for the modules that have the same inode in both.

    Modules are hard links into uv's cache, so this applies to all packages with the same version.
    """
    source_root = str(source_site_packages)
    for source_directory, _, names in os.walk(source_root):
        if not source_directory.endswith("__pycache__"):
            continue
        directory = f"{site_packages}{source_directory.removeprefix(source_root)}"
        for name in names:
            module_file = f"{name.partition('.')[0]}.py"
            source_module = f"{os.path.dirname(source_directory)}/{module_file}"
            module = f"{os.path.dirname(directory)}/{module_file}"
            with suppress(OSError):
                if os.path.samefile(source_module, module):
                    os.makedirs(directory, exist_ok=True)
                    os.link(f"{source_directory}/{name}", f"{directory}/{name}")


def precompile_imports(site_packages: Path, job_directory: Path, modules: Sequence[str]) -> None:
    """Compile `modules`, the modules that the job's files import, and their imports, recursively.

    No module is executed. This forks and lowers its priority, so it must run in a daemon.
    """
    set_idle_priority()
    _fork_for_idle_cores()
    pending_modules = [*modules, *_scan_project_imports(job_directory)]
    visited_modules = set()
    while pending_modules and site_packages.exists():
        # In random order, the processes rarely duplicate each other's work or the command's.
        module = pending_modules.pop(random.randrange(len(pending_modules)))
        # Ray, and a package that is linked from the node, already have bytecode.
        package = module.partition(".")[0]
        if module in visited_modules or package == "ray" or (site_packages / package).is_symlink():
            continue
        visited_modules.add(module)
        pending_modules += _compile_module(site_packages, module)


def _fork_for_idle_cores() -> None:
    """Fork so that there is a process for each core, except one core for the job."""
    process_count = min((os.cpu_count() or 1) - 1, _MAX_PROCESS_COUNT)
    for _ in range(process_count - 1):
        if os.fork() == 0:
            return


def _scan_project_imports(job_directory: Path) -> list[str]:
    modules: list[str] = []
    for path in islice(job_directory.rglob("*.py"), _MAX_SCANNED_PROJECT_FILES):
        with suppress(Exception):
            code = compile(path.read_bytes(), path, "exec")
            modules += _scan_imports(code, package="", include_functions=True)
    return modules


def _compile_module(site_packages: Path, module: str) -> list[str]:
    """Write the bytecode of `module`, if it exists, and return the modules that it depends on."""
    parent = module.rpartition(".")[0]
    dependencies = [parent] if parent else []
    stem = f"{site_packages}/{module.replace('.', '/')}"
    for source_path, package in ((f"{stem}/__init__.py", module), (f"{stem}.py", parent)):
        if os.path.isfile(source_path):
            with suppress(Exception):
                code = SourceFileLoader(module, source_path).get_code(module)
                assert code
                dependencies += _scan_imports(code, package)
            break
    return dependencies


def _scan_imports(code: CodeType, package: str, include_functions: bool = False) -> Iterator[str]:
    """Yield the modules that `code` may import. Relative imports are resolved against `package`.

    For `from a import b` this yields both `a` and `a.b`, since `b` may be a submodule.
    """
    previous: list[dis.Instruction] = []
    for instruction in dis.get_instructions(code):
        if instruction.opname == "IMPORT_NAME":
            # The two previous instructions load the level and the imported names.
            level = previous[-2].argval
            imported_names = previous[-1].argval or ()
            base_package = package.rsplit(".", level - 1)[0] if level else ""
            module = ".".join(filter(None, [base_package, instruction.argval]))
            yield module
            yield from (f"{module}.{name}" for name in imported_names)
        elif include_functions and isinstance(instruction.argval, CodeType):
            yield from _scan_imports(instruction.argval, package, include_functions)
        if instruction.opname != "EXTENDED_ARG":
            previous.append(instruction)
