"""Decides whether a local build of a package gives what a build on a node would."""

import re
import sys
from collections.abc import Iterable

from rayjob.bundle.target import evaluate_marker
from rayjob.bundle.wheels.build_system import is_declarative
from rayjob.bundle.wheels.context import BuildContext
from rayjob.config.project import Pyproject

_NATIVE_SOURCE = re.compile(r".*\.(c|cc|cpp|cxx|c\+\+|cu|hip|pyx|rs|f|f90|mm?)", re.IGNORECASE)


def requires_node_build(
    pyproject: Pyproject, filenames: Iterable[str], context: BuildContext
) -> bool:
    """Return whether only the nodes can build a package that has `filenames`.

    Even a pure wheel proves nothing, as a build may compile only where it finds a GPU's compiler.
    """
    if is_declarative(pyproject):
        return False
    if any(map(_NATIVE_SOURCE.fullmatch, filenames)) or context.node_python is None:
        return True
    return not evaluate_marker(f"sys_platform == '{sys.platform}'", context.target.default_node)
