"""Reads what a project declares about its build."""

import copy
import re

from rayjob.config.project import HATCH_HOOK_TABLE, HOOK_MODULE, Pyproject, get_requirement_name

FORBID_RAYJOB = "rayjob<0,>0"
"""A constraint that no version satisfies, so that uv never takes `rayjob` from an index."""

# These backends and plugins build a package from its settings, and cannot compile anything.
_DECLARATIVE_REQUIREMENTS = re.compile(
    r"uv-(build|dynamic-versioning)|flit-core|pdm-backend|poetry-(core|dynamic-versioning)"
    r"|hatchling|hatch-(vcs|fancy-pypi-readme|requirements-txt)|setuptools(-scm)?|wheel|editables"
)
_DECLARATIVE_HATCH_HOOKS = {"vcs", "version"}


def get_build_backend(pyproject: Pyproject) -> str | None:
    """Return the project's backend; if that is rayjob's wrapper, the backend that it wraps."""
    if pyproject.has_wrapped_backend:
        return pyproject.get_table("tool", "rayjob").get("build-backend")
    return pyproject.get_table("build-system").get("build-backend")


def get_build_requirements(pyproject: Pyproject) -> list[str]:
    return list(pyproject.get_table("build-system").get("requires", ["setuptools>=40.8.0"]))


def requires_rayjob(pyproject: Pyproject) -> bool:
    return "rayjob" in map(get_requirement_name, get_build_requirements(pyproject))


def exclude_rayjob(requirements: list[str]) -> list[str]:
    return [text for text in requirements if get_requirement_name(text) != "rayjob"]


def remove_rayjob_hook(pyproject: Pyproject) -> Pyproject:
    """Return a copy of `pyproject` whose build system does not use rayjob."""
    result = Pyproject(pyproject.directory, copy.deepcopy(pyproject.data))
    for keys in (("hooks",), ("targets", "wheel", "hooks"), ("targets", "sdist", "hooks")):
        result.get_table("tool", "hatch", "build", *keys).pop("rayjob", None)
    hooks = result.get_table("tool", "hatch", "build", "hooks")
    if hooks.get("custom") == HATCH_HOOK_TABLE:
        del hooks["custom"]

    build_system = result.data.setdefault("build-system", {})
    build_system["requires"] = exclude_rayjob(get_build_requirements(pyproject))
    if build_system.pop("build-backend", None) == HOOK_MODULE:
        build_system.pop("backend-path", None)
    if backend := get_build_backend(pyproject):
        build_system["build-backend"] = backend
    return result


def list_hatch_build_hooks(pyproject: Pyproject) -> set[str]:
    build = ("tool", "hatch", "build")
    return {
        *pyproject.get_table(*build, "hooks"),
        *pyproject.get_table(*build, "targets", "wheel", "hooks"),
    }


def is_declarative(pyproject: Pyproject) -> bool:
    """Return whether a build runs none of the package's code, and so is the same anywhere."""
    pyproject = remove_rayjob_hook(pyproject)
    build_system = pyproject.get_table("build-system")
    requirement_names = map(get_requirement_name, build_system["requires"])
    if not all(map(_DECLARATIVE_REQUIREMENTS.fullmatch, requirement_names)):
        return False
    if "backend-path" in build_system:
        return False

    def has_file(name: str) -> bool:
        return (pyproject.directory / name).exists()

    match build_system.get("build-backend", "setuptools").partition(".")[0]:
        case "setuptools":
            settings = pyproject.get_table("tool", "setuptools")
            has_build_step = {"ext-modules", "cmdclass"} & {*settings}
            return not (has_build_step or has_file("setup.py"))
        case "hatchling":
            has_hook = list_hatch_build_hooks(pyproject) - _DECLARATIVE_HATCH_HOOKS
            return not (has_hook or has_file("hatch.toml"))
        case "pdm":
            settings = pyproject.get_table("tool", "pdm", "build")
            has_build_step = {"custom-hook", "run-setuptools"} & {*settings}
            return not (has_build_step or has_file("pdm_build.py"))
        case "poetry" | "poetry_dynamic_versioning":
            return "build" not in pyproject.get_table("tool", "poetry")
    return True
