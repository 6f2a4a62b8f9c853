"""Imports point one way. Imports prefixes functions count too."""

import ast
import graphlib
import sys
from collections import defaultdict

import pytest
from support.projects import REPOSITORY

SOURCE = REPOSITORY / "src/rayjob"
SHARED_MODULES = {"cache", "errors", "network", "process", "progress", "protocol", "urls"}
ALLOWED_IMPORTS = {
    "config": set(),
    "bundle": {"config"},
    "cluster": {"config"},
    "history": {"bundle", "cluster", "config", "job"},
    "init": {"bundle", "cluster", "config"},
    "job": {"bundle", "cluster", "config", "node"},
    "plugin": {"bundle", "config"},
}
MODULES = {
    ".".join(path.relative_to(SOURCE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in SOURCE.rglob("*.py")
}


def find_imports(module):
    """Yield the full names of the imported modules, except under TYPE_CHECKING."""
    path = MODULES[module]
    package = module.split(".")[: None if path.name == "__init__.py" else -1]
    queue = [ast.parse(path.read_bytes())]
    for node in queue:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parents = package[: len(package) - node.level + 1] if node.level else []
            base = ".".join([*parents, *filter(None, [node.module])])
            names = (f"{base}.{alias.name}" for alias in node.names)
            yield from (name if name in MODULES else base for name in names)
        elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
            queue += ast.iter_child_nodes(node)


IMPORTS = {module: set(find_imports(module)) for module in MODULES}


def get_package_imports(*parts):
    prefixes = tuple(f"rayjob.{part}." for part in parts)
    return {
        name for module in MODULES if f"{module}.".startswith(prefixes) for name in IMPORTS[module]
    }


def get_rayjob_packages(names):
    return {name.split(".")[1] for name in names if name.startswith("rayjob.")}


def test_no_import_cycle_between_modules():
    graph = {module: names & MODULES.keys() for module, names in IMPORTS.items()}
    assert len([*graphlib.TopologicalSorter(graph).static_order()]) == len(MODULES)


@pytest.mark.parametrize("depth", [2, 3])
def test_no_import_cycle_between_packages(depth):
    graph = defaultdict(set)
    for module, names in IMPORTS.items():
        for name in names & MODULES.keys():
            importer, imported = (
                tuple(dotted_name.split(".")[:depth]) for dotted_name in (module, name)
            )
            if importer != imported and len(importer) == len(imported) == depth:
                graph[importer].add(imported)
    assert len([*graphlib.TopologicalSorter(graph).static_order()]) >= len(graph) > 0


@pytest.mark.parametrize("package", ALLOWED_IMPORTS)
def test_package_imports_only_lower_layers(package):
    assert get_rayjob_packages(get_package_imports(package)) <= {
        package,
        *ALLOWED_IMPORTS[package],
        *SHARED_MODULES,
    }


def test_node_code_imports_only_dependencies_of_ray():
    assert get_rayjob_packages(get_package_imports("protocol")) == {"protocol"}
    assert get_rayjob_packages(get_package_imports("node")) == {"node", "protocol"}
    top_level_names = {name.partition(".")[0] for name in get_package_imports("node", "protocol")}
    # The last two are what Ray itself needs for a store.
    assert top_level_names - sys.stdlib_module_names == {
        "rayjob",
        "packaging",
        "ray",
        "smart_open",
        "boto3",
    }


def find_importers(prefix):
    return {
        module
        for module, names in IMPORTS.items()
        if any(f"{name}.".startswith(prefix) for name in names)
    }


def test_only_node_code_imports_ray():
    assert get_rayjob_packages(find_importers("ray.")) == {"node"}


def test_private_ray_imports_are_confined_to_two_modules():
    assert find_importers("ray._") == {"rayjob.node.ray_internals", "rayjob.node.boot.fetch"}
