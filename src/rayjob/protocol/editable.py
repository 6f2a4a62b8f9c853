"""Relocates an editable wheel from the checkout that it was built in to a job's directory.

Jobs share an environment, so no installed file can contain the path of one job's directory.
Instead, the lines of `.pth` files that refer to the checkout move to `SETUP_DIRECTORY`, from where
the site hook applies them to each job. In an import hook, a path becomes an expression.
"""

from __future__ import annotations

import ast
import os
from collections.abc import Callable, Mapping
from typing import NamedTuple

from .wheels import WheelMember

SETUP_DIRECTORY = "rayjob_editable"
"""In `.dist-info`. Each file is named after a `.pth` file, and has lines of three kinds:

`./PATH`
    A directory to append to `sys.path`, relative to the job's directory.
`import ...`
    Code to run.
`#./PATH`
    A package or module that an import hook provides.
"""

_HOOK_LINE_PREFIXES = ("import ", "import\t")
_PATH_EXPRESSION = '__import__("_rayjob").job_directory + {!r}'


class RelocatedWheel(NamedTuple):
    members: dict[str, WheelMember]
    import_paths: list[str]
    """The local directories that its `.pth` files add to `sys.path`."""
    hook_paths: list[str]
    """The local packages and modules that its import hooks refer to."""


def relocate_editable(
    dist_info_name: str,
    members: Mapping[str, WheelMember],
    find_job_path: Callable[[str], str | None],
) -> RelocatedWheel:
    """`find_job_path` maps a local path to one in the job's directory, or to None.

    Raise ValueError with the path if a `.pth` file adds a directory that maps to None.
    """
    relocator = _PathRelocator(find_job_path)
    relocated = dict(members)
    top_level_names = [name for name in members if "/" not in name]
    for name in top_level_names:
        if name.endswith(".py"):
            content = relocator.relocate_module(members[name].read())
            relocated[name] = WheelMember(content, members[name].is_executable)
    has_relocated_hook = bool(relocator.paths)

    import_paths = []
    for name in top_level_names:
        if not name.endswith(".pth"):
            continue
        remaining_lines: list[str] = []
        setup_lines: list[str] = []
        for line in os.fsdecode(members[name].read()).splitlines():
            if line.startswith(_HOOK_LINE_PREFIXES):
                code = relocator.relocate_line(line)
                is_deferred = has_relocated_hook or code != line
                (setup_lines if is_deferred else remaining_lines).append(code)
            elif os.path.isabs(line):
                path = os.path.normpath(line.rstrip())
                job_path = find_job_path(path)
                if job_path is None:
                    raise ValueError(path)
                import_paths.append(path)
                setup_lines.append(f"./{job_path}")
            else:
                remaining_lines.append(line)
        if setup_lines:
            setup_lines += [f"#./{path}" for path in relocator.paths.values()]
            relocated[f"{dist_info_name}/{SETUP_DIRECTORY}/{name}"] = _join_lines(setup_lines)
            del relocated[name]
            if any(remaining_lines):
                relocated[name] = _join_lines(remaining_lines)
    return RelocatedWheel(relocated, import_paths, list(relocator.paths))


class _PathRelocator(ast.NodeTransformer):
    """Replaces each string literal that is a path in the checkout."""

    def __init__(self, find_job_path: Callable[[str], str | None]) -> None:
        self._find_job_path = find_job_path
        self._replacement_count = 0
        self.paths: dict[str, str] = {}
        """The path in the job's directory of each local path that was replaced."""

    def relocate_module(self, source: bytes) -> bytes:
        module = self._transform_source(source)
        return ast.unparse(module).encode() if module else source

    def relocate_line(self, line: str) -> str:
        module = self._transform_source(line)
        return "; ".join(map(ast.unparse, module.body)) if module else line

    def visit_Constant(self, node: ast.Constant) -> ast.expr:
        if not isinstance(node.value, str) or not os.path.isabs(node.value):
            return node
        path = os.path.normpath(node.value)
        job_path = self._find_job_path(path)
        if job_path is None:
            return node
        self.paths[path] = job_path
        self._replacement_count += 1
        suffix = f"/{job_path}".rstrip("/")
        return ast.parse(_PATH_EXPRESSION.format(suffix), mode="eval").body

    def _transform_source(self, source: bytes | str) -> ast.Module | None:
        """Return the transformed syntax tree, or None if `source` contains no such path."""
        try:
            module = ast.parse(source)
        except (SyntaxError, ValueError):  # A module of the project, which the backend copied.
            return None
        initial_count = self._replacement_count
        self.visit(module)
        return module if self._replacement_count > initial_count else None


def _join_lines(lines: list[str]) -> WheelMember:
    return WheelMember(os.fsencode("".join(f"{line}\n" for line in lines)))
