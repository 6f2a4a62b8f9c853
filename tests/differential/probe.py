"""Reports what a program sees.

The arguments are the modules to import. `--levels-up=N` makes the file listing start N directories
above the current one.
"""

import argparse
import hashlib
import importlib
import json
import os
import shutil
import subprocess
import sys
import sysconfig
from importlib import metadata
from pathlib import Path

SITE = Path(sysconfig.get_path("purelib"))
SKIPPED_NAMES = ("__pycache__", ".venv", ".git")


def normalize_path(path):
    """Return `path` in a form that is the same on any machine."""
    path = Path(os.path.abspath(path))
    for name, directory in (("site-packages", SITE), ("environment", Path(sys.prefix))):
        if path.is_relative_to(directory):
            return f"<{name}>/{path.relative_to(directory)}"
    return os.path.relpath(path)


def hash_file(path):
    # A compiler writes the directory of the build into its output.
    if path.suffix == ".so":
        return "compiled"
    return hashlib.sha256(path.read_bytes()).hexdigest()[:12] + (
        "x" if os.access(path, os.X_OK) else ""
    )


def describe_link(path):
    # The target is made relative, as an absolute one must be relocated to the job's directory.
    target = os.path.relpath(path.parent / os.readlink(path), path.parent)
    content = hash_file(path) if path.is_file() else "directory" if path.is_dir() else "dangling"
    return f"link to {target} ({content})"


def describe_tree(directory):
    """Describe each file, symbolic link and empty directory under `directory`, by path."""
    paths = [path for path in directory.iterdir() if path.name not in SKIPPED_NAMES]
    if not paths:
        return {f"{normalize_path(directory)}/": "empty directory"}
    descriptions = {}
    for path in paths:
        if path.is_symlink():
            descriptions[normalize_path(path)] = describe_link(path)
        elif path.is_dir():
            descriptions |= describe_tree(path)
        else:
            descriptions[normalize_path(path)] = hash_file(path)
    return descriptions


def describe_script(name):
    path = shutil.which(name)
    output = subprocess.getoutput(name) if name.endswith("-tool") else None
    return {"path": path and normalize_path(path), "output": output}


def describe_distribution(distribution):
    paths = [Path(os.path.abspath(file.locate())) for file in distribution.files or ()]
    scripts = [
        entry.name for entry in distribution.entry_points if entry.group == "console_scripts"
    ]
    return {
        "version": distribution.version,
        "requires": sorted(distribution.requires or ()),
        "entry points": sorted(f"{x.group}:{x.name}={x.value}" for x in distribution.entry_points),
        "scripts": {name: describe_script(name) for name in scripts},
        "files": {
            # An installer writes the path of its own Python into a script.
            normalize_path(path): "script" if path.parent.name == "bin" else hash_file(path)
            for path in paths
            if path.suffix != ".pyc"
        },
    }


def describe_module(name):
    try:
        module = importlib.import_module(name)
    except ModuleNotFoundError:
        return "absent"
    file = getattr(module, "__file__", None)
    directories = [*map(Path, getattr(module, "__path__", ()))]
    package_files = {}
    # For a namespace package, setuptools adds an entry that is not a directory.
    for directory in filter(Path.is_dir, directories):
        package_files |= describe_tree(directory)
    return {
        "file": file and [normalize_path(file), hash_file(Path(file))],
        "path": [*map(normalize_path, directories)],
        "package_files": package_files,
        "value": getattr(module, "VALUE", None),
    }


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--levels-up", type=int, default=0)
    parser.add_argument("modules", nargs="*")
    arguments = parser.parse_args()
    installed = {x.name.lower(): x for x in metadata.distributions(path=[str(SITE)])}
    report = {
        "distributions": {
            name: describe_distribution(x) for name, x in installed.items() if name != "ray"
        },
        "modules": {name: describe_module(name) for name in arguments.modules},
        "cwd": describe_tree(Path(*[".."] * arguments.levels_up)),
        "python": [
            normalize_path(shutil.which("python")),
            normalize_path(os.environ["VIRTUAL_ENV"]),
        ],
        "env": dict(os.environ),
    }
    sys.stdout.write(f"REPORT {json.dumps(report)}\n")


if __name__ == "__main__":
    main()
