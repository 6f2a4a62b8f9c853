"""Scans Python source for imports, to find a script's files and modules that a bundle lacks."""

import ast
import glob
import os
import re
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from rayjob.bundle.blob import Blob
from rayjob.bundle.exclude import ExcludeRules
from rayjob.bundle.files.selection import FileSelection
from rayjob.bundle.tree import Tree, follow_links, scan_tree
from rayjob.bundle.wheels.build_system import get_build_backend
from rayjob.bundle.wheels.packages import BuiltPackage
from rayjob.config.loader import Config
from rayjob.config.project import Pyproject, Script, canonicalize_name
from rayjob.errors import ConfigError

_IMPORT_STATEMENT = re.compile(rb"(?m)^[ \t]*((?:from \S+ )?import (?:\([^)]*\)|.*))")
_IMPORT_ERROR = re.compile("Import|ModuleNot")
_NEVER_IMPORTED = re.compile(r"(.*/)?(tests?/.*|test_[^/]*|conftest\.py|setup\.py)")


@dataclass(frozen=True, slots=True)
class Import:
    module: str
    """The dotted name, with leading dots if it is relative. It may name a module's attribute."""
    is_required: bool
    """Whether the importing code is known to fail without the module."""
    is_dynamic: bool = False
    """Whether a function call imports it, rather than a statement."""


def scan_imports(source: bytes) -> Iterator[Import]:
    """Yield everything that `source` may import, on any branch, in source order."""
    try:
        syntax_tree = ast.parse(source)
    except SyntaxError:
        # The source may be for a newer Python. Parse only its import statements, which then lack
        # the context that shows whether they are required.
        for statement in _IMPORT_STATEMENT.findall(source):
            with suppress(SyntaxError, ValueError, RecursionError):
                yield from _walk_imports(ast.parse(statement), is_required=False)
    except (ValueError, RecursionError):
        return
    else:
        yield from _walk_imports(syntax_tree, is_required=True)


def list_script_tree(script: Script, config: Config) -> Tree:
    """List `script`, its lock and the local modules that it imports.

    The rest of the project's directory is not scanned, because it may be a home directory.
    """
    directory = config.project.directory
    tree = Tree(directory, ExcludeRules(config, directory))

    def add_file(path: Path, relative_path: Path | str) -> None:
        name = os.path.relpath(script.directory / relative_path, directory)
        tree.files[name] = path.stat()
        tree.real_paths[name] = os.path.realpath(path)

    # For a symbolic link, Python puts the directory of the target on sys.path.
    script_path = script.path.resolve()
    add_file(script_path, script.filename)
    if script.lock_path.exists():
        add_file(script.lock_path, script.lock_path.name)
    for path in _find_imported_files(script_path):
        add_file(path, path.relative_to(script_path.parent))
    return tree


def check_imports(
    config: Config,
    selection: FileSelection,
    packages: Sequence[BuiltPackage],
    installed_paths: Collection[str],
    external_packages: Collection[str],
) -> None:
    """Raise ConfigError if bundled code imports a local module that the bundle lacks.

    `installed_paths` are the local files that are members of wheels that are not editable.
    `external_packages` are the names of the locked and provided packages.
    """
    bundled_paths = {*installed_paths, *(file.path for file in selection.files.values())}
    missing = _find_missing_modules(selection, packages, bundled_paths)
    if not missing:
        return
    import_roots = _list_import_roots(config, packages)
    missing_names = sorted({_get_module_basename(path) for path in missing})
    importers = _list_importers(config, packages, bundled_paths)
    command = config.settings.command
    for importer, module in _iter_required_imports(importers, command, missing_names):
        search_path = _get_search_path(importer, module, import_roots, external_packages)
        path = _find_module_file(module.lstrip("."), search_path)
        if path in missing:
            raise _create_missing_module_error(config, packages, importer, path, missing[path])


def _walk_imports(syntax_tree: ast.AST, is_required: bool) -> Iterator[Import]:
    # Generated code can be nested beyond the recursion limit, so this uses a stack.
    stack = [(syntax_tree, is_required)]
    while stack:
        node, is_required = stack.pop()
        if isinstance(node, ast.Import | ast.ImportFrom):
            yield from (Import(module, is_required) for module in _get_statement_modules(node))
            continue
        if isinstance(node, ast.Call):
            yield from _get_call_imports(node, is_required)
        elif isinstance(node, ast.Try) and any(map(_catches_import_error, node.handlers)):
            is_required = False
        children = list(ast.iter_child_nodes(node))
        stack += [(child, is_required) for child in reversed(children)]


def _get_statement_modules(node: ast.Import | ast.ImportFrom) -> list[str]:
    names = [alias.name for alias in node.names]
    if isinstance(node, ast.Import):
        return names
    dots = "." * node.level
    if not node.module:
        return [dots + name for name in names]
    parent = dots + node.module
    return [*(f"{parent}.{name}" for name in names), parent]


def _get_call_imports(node: ast.Call, is_required: bool) -> list[Import]:
    """Return the import that `node` performs, if it calls an import function with a literal."""
    match node:
        case ast.Call(
            func=ast.Name(id=function) | ast.Attribute(attr=function),
            args=[ast.Constant(value=str(module)), *_],
        ):
            if function.endswith("import_module"):
                return [Import(module, is_required, is_dynamic=True)]
            if function == "__import__":  # It often only tests whether a module is available.
                return [Import(module, is_required=False, is_dynamic=True)]
    return []


def _catches_import_error(handler: ast.ExceptHandler) -> bool:
    return bool(handler.type and _IMPORT_ERROR.search(ast.unparse(handler.type)))


def _find_imported_files(script_path: Path) -> Iterator[Path]:
    """Yield the files in a script's directory that it imports, directly or transitively."""
    root = script_path.parent
    visited: set[Path] = set()
    queue = [script_path]
    for importer in queue:
        for module_parts in _iter_absolute_imports(importer, root):
            for path in _iter_module_files(module_parts, root, visited):
                if path not in visited:
                    visited.add(path)
                    yield path
                    if path.suffix == ".py":
                        queue.append(path)


def _iter_absolute_imports(path: Path, root: Path) -> Iterator[list[str]]:
    """Yield the components of each name that `path` imports, with `root` on sys.path."""
    package_parts = path.relative_to(root).parts[:-1]
    for imported in scan_imports(Blob.from_file(path, in_memory=True).read()):
        level = _get_import_level(imported.module)
        parts = imported.module[level:].split(".")
        if level:
            if imported.is_dynamic:  # Another argument of the call names the package.
                continue
            depth = max(len(package_parts) - level + 1, 0)
            parts = [*package_parts[:depth], *parts]
        if all(part.isidentifier() for part in parts):
            yield parts


def _iter_module_files(module_parts: list[str], root: Path, visited: set[Path]) -> Iterator[Path]:
    """Yield all files of a regular package, but only the named modules of a namespace package."""
    path = root
    for part in module_parts:
        path /= part
        init_path = path / "__init__.py"
        if os.path.isfile(init_path):
            if init_path not in visited:
                yield from _list_package_files(path, root)
            continue
        extension_modules = sorted(path.parent.glob(f"{glob.escape(part)}.*so"))
        yield from filter(os.path.isfile, [path.with_name(f"{part}.py"), *extension_modules])
        if not os.path.isdir(path):
            return


def _list_package_files(directory: Path, root: Path) -> list[Path]:
    """Return a package's files, including its data, and its code even if git ignores it."""
    tree = follow_links(scan_tree(directory, root=root), Path("/"))
    ignored_code = [name for name in tree.ignored if name.endswith((".py", ".so"))]
    return [directory / name for name in (*tree.files, *ignored_code)]


def _find_missing_modules(
    selection: FileSelection, packages: Sequence[BuiltPackage], bundled_paths: Collection[str]
) -> dict[str, Tree]:
    """Map the path of each module that the bundle lacks to the tree that lists it."""
    # A node's build may generate a file that git ignores.
    node_built = [package.tree for package in packages if package.is_built_on_node]
    missing = {}
    for tree in selection.trees.values():
        is_node_built = any(tree is other for other in node_built)
        for name in [*tree.files, *([] if is_node_built else tree.ignored)]:
            if name.endswith(".py") and tree.get_path(name) not in bundled_paths:
                missing[tree.get_path(name)] = tree
    return {
        path: tree
        for path, tree in missing.items()
        if not _NEVER_IMPORTED.fullmatch(path.removeprefix(tree.prefix))
    }


def _list_import_roots(config: Config, packages: Sequence[BuiltPackage]) -> list[str]:
    roots = [str(config.project.directory)]
    for package in packages:
        if package.editable_wheel:
            roots += package.editable_wheel.import_paths
            roots += map(os.path.dirname, package.editable_wheel.hook_paths)
        elif package.tree:
            roots.append(f"{package.tree.prefix}src")
    return roots


def _list_importers(
    config: Config, packages: Sequence[BuiltPackage], bundled_paths: Collection[str]
) -> list[str]:
    """Return the modules that the job may run: the project's, and those that packages install."""
    prefixes = [f"{config.project.directory}/"]
    for package in packages:
        if package.editable_wheel:
            prefixes += [f"{path}/" for path in package.editable_wheel.import_paths]
            prefixes += package.editable_wheel.hook_paths
        elif package.tree:
            prefixes.append(package.tree.prefix)
    all_prefixes = tuple(prefixes)
    return [
        path for path in bundled_paths if path.endswith(".py") and path.startswith(all_prefixes)
    ]


def _get_module_basename(path: str) -> str:
    return os.path.basename(path.removesuffix(".py").removesuffix("/__init__"))


def _iter_required_imports(
    importers: Iterable[str], command: Sequence[str], names: Sequence[str]
) -> Iterator[tuple[str, str]]:
    """Yield each required module after its importer: `command`, or a file with one of `names`."""
    name_pattern = re.compile(b"|".join(re.escape(os.fsencode(name)) for name in names))
    for path in sorted(importers):
        source = Blob.from_file(path, in_memory=True).read()
        if name_pattern.search(source):
            yield from ((path, each.module) for each in scan_imports(source) if each.is_required)
    main_module = next((value for flag, value in pairwise(command) if flag == "-m"), "")
    if re.fullmatch(r"[\w.]+", main_module):
        yield "the command", main_module


def _get_search_path(
    importer: str, module: str, import_roots: list[str], external_packages: Collection[str]
) -> list[str]:
    """Return the local directories in which `uv run` would search for `module`."""
    importer_directory = os.path.dirname(importer)
    level = _get_import_level(module)
    if level:
        return [os.path.normpath(importer_directory + "/.." * (level - 1))]
    search_path = [importer_directory] if importer_directory else []
    top_level = module.partition(".")[0]
    if top_level in sys.stdlib_module_names or canonicalize_name(top_level) in external_packages:
        return search_path
    return search_path + import_roots


def _get_import_level(module: str) -> int:
    """Return the number of leading dots in `module`, which is 0 for an absolute import."""
    return len(module) - len(module.lstrip("."))


def _find_module_file(module: str, search_path: list[str]) -> str | None:
    relative_path = module.replace(".", "/")
    for directory in search_path:
        for suffix in ("/__init__.py", ".py"):
            path = f"{directory}/{relative_path}{suffix}"
            if os.path.isfile(path):
                return os.path.realpath(path)
    return None


def _create_missing_module_error(
    config: Config, packages: Sequence[BuiltPackage], importer: str, path: str, tree: Tree
) -> ConfigError:
    name = os.path.relpath(path, tree.directory)
    directory = tree.directory
    is_installed = any(each.tree is tree and not each.locked_source.editable for each in packages)
    if tree.is_excluded(name):
        fix = "remove it from `exclude`"
    elif not is_installed:
        project_path = os.path.relpath(path, config.project.directory)
        fix = f'add `additional-files = ["{project_path}"]` to [tool.rayjob]'
    elif get_build_backend(Pyproject.read(directory)) == "hatchling.build":
        fix = f'add `artifacts = ["{name}"]` under [tool.hatch.build] in {directory}/pyproject.toml'
    else:
        fix = f"configure the build backend in {directory}/pyproject.toml to put it in the wheel"
    return ConfigError(f"{importer} imports {path}, which the bundle would lack", fix)
