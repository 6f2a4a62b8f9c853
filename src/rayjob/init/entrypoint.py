"""Infers a project's entrypoint, if only one command can be meant."""

import os
import re
import shlex
import warnings
from pathlib import Path

from rayjob.bundle.files.imports import scan_imports
from rayjob.config.project import Project
from rayjob.progress import log

_USUAL_SCRIPTS = ("main", "train", "run")
_TOOL_SCRIPTS = ("setup", "conftest", "noxfile", "manage", "hatch_build", "pdm_build")
_UV_STUB = re.compile(rb'def main\(\).*\s*print\("Hello from .*\s*(if __name__.*\s*main\(\)\s*)?')


def infer_entrypoint(project: Project) -> str | None:
    """Return the only console script or script that imports Ray; else the only runnable file."""
    directory = project.directory
    scripts = [path for path in sorted(directory.glob("*.py")) if path.stem not in _TOOL_SCRIPTS]
    sources = {path: path.read_bytes() for path in scripts if _is_user_code(path)}
    imports = {path: _list_imported_packages(source) for path, source in sources.items()}
    imported_names = set().union(*imports.values())

    preferred = _list_console_scripts(project)
    others = []
    for path, source in sources.items():
        is_runnable = path.stem in _USUAL_SCRIPTS or b"__main__" in source
        if "ray" in imports[path] and (is_runnable or path.stem not in imported_names):
            preferred.append(["python", path.name])
        elif is_runnable:
            others.append(["python", path.name])
    main_modules = [*directory.glob("src/*/__main__.py"), *directory.glob("*/__main__.py")]
    others += [["python", "-m", path.parent.name] for path in main_modules]

    # A script that imports a local module may use Ray through it.
    local_names = {path.stem for path in sources if "ray" in imports[path]}
    if preferred:
        preferred += [c for c in others if imports.get(directory / c[-1], set()) & local_names]
    commands = list(map(shlex.join, preferred or others))
    if len(commands) == 1:
        return commands[0]
    problem = f"any of `{'`, `'.join(commands)}` may be the job" if commands else "found no script"
    log.warning("%s; set one with --entrypoint, or give `submit` a command after `--`", problem)
    return None


def _list_console_scripts(project: Project) -> list[list[str]]:
    commands = []
    for name, reference in project.member.get_table("project", "scripts").items():
        path = project.directory / "src" / str(reference).partition(":")[0] / "__init__.py"
        if not path.exists() or _is_user_code(path):
            commands.append([name])
    return commands


def _is_user_code(path: Path) -> bool:
    """Return whether `path` is a readable file, and not the placeholder that `uv init` writes."""
    is_readable = path.is_file() and os.access(path, os.R_OK)
    return is_readable and not _UV_STUB.fullmatch(path.read_bytes())


def _list_imported_packages(source: bytes) -> set[str]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The parser warns about invalid escapes in the script.
        return {imported.module.partition(".")[0] for imported in scan_imports(source)}
