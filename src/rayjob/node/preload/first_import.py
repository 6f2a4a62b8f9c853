"""Completes each preloaded import at the moment when a fork's program first imports the module.

By then the program may have changed an input, such as a variable or the current directory.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable

from . import thread_count
from .import_hooks import observe_imports
from .imports import ImportRecord
from .inputs import ModuleRecord, collect_records, find_changed_input


class FirstImportChecker:
    """Compares a module's inputs with those in the server, and then applies its effects."""

    def __init__(self, imports: ImportRecord, restart: Callable[[str], None] | None) -> None:
        """`restart` gets the reason, and returns only if the program cannot be restarted."""
        self._imports = imports
        self._restart = restart
        self._pending_records = dict(imports.modules)
        self._initial_paths = list(sys.path)

    def install(self) -> None:
        self._replace_cwd(self._pending_records.values())
        self._complete_imports([""])
        observe_imports(self._complete_imports)

    def _complete_imports(self, names: list[str]) -> None:
        records = collect_records(names, self._pending_records)
        if not records:
            return
        new_paths = self._list_new_paths()
        changed_input = find_changed_input(records, self._imports.server, *new_paths)
        if changed_input:
            self._imports.learn_changed_modules(records, *new_paths)
            self._handle_changed_input(names[0], changed_input)
        self._replace_cwd(records.values())
        for name, record in records.items():
            if self._pending_records.pop(name, None):
                self._apply_effects(record)

    def _list_new_paths(self) -> tuple[list[str], list[str]]:
        """Return the program's additions to `sys.path`, before and after the environment."""
        paths = [path for path in sys.path if isinstance(path, str)]
        indexes = (index for index, path in enumerate(paths) if path.endswith("site-packages"))
        index = max((each for each in indexes if paths[each] in self._initial_paths), default=0)
        # What "" refers to changes with the current directory.
        known_paths = set(self._initial_paths) - {""}
        return (
            [path for path in paths[:index] if path not in known_paths],
            [path for path in paths[index:] if path not in known_paths],
        )

    def _handle_changed_input(self, name: str, changed_input: str) -> None:
        reason = f"{changed_input}, which the program changes before it imports `{name}`"
        if self._restart:
            self._restart(reason)
        fix = "set the variable in `env` instead of the program, make the change after the import, "
        fix += "or remove `preload`"
        if self._imports.profile_directory:
            fix = "submit the job again; `preload` has learned to exclude that module"
        # Compiled modules cannot be loaded again. Programs often catch an ImportError.
        raise RuntimeError(
            f"rayjob: `preload` has already imported `{name}`, but {reason}\nfix: {fix}"
        )

    def _replace_cwd(self, records: Iterable[ModuleRecord]) -> None:
        markers = [os.fsdecode(record.cwd_marker) for record in records if record.cwd_marker]
        if markers:
            self._imports.stored_values.replace_markers(dict.fromkeys(markers, os.getcwd()))

    def _apply_effects(self, record: ModuleRecord) -> None:
        final_env = self._imports.server.final_env
        for name in record.written_variables:
            if name in final_env:
                os.environ[name] = final_env[name]
            else:
                os.environ.pop(name, None)
        for library_path in record.threaded_libraries:
            thread_count.set_thread_count(library_path)
        for descriptor, output in sorted(record.output.items()):
            if output:
                os.write(descriptor, output)
