"""The tests' own uv cache, in which the packages that they install most often have bytecode.

uv links every file of a cached package into an environment, also bytecode. Without it, each
isolated build spends more than half of its time compiling the build backend.
"""

import hashlib
import sys
import tempfile
from pathlib import Path

import filelock

from support.clusters import TEST_CACHE_DIRECTORY
from support.projects import EXCLUDE_NEWER, REPOSITORY, UV, run_command

UV_CACHE_DIRECTORY = TEST_CACHE_DIRECTORY / "uv"
_BUILD_REQUIREMENTS = (
    "editables",
    "flit_core",
    "hatchling",
    "pdm-backend",
    "poetry-core",
    "setuptools",
)


def compile_cached_packages():
    """Compile the build backends and rayjob's dependencies in `UV_CACHE_DIRECTORY`, once."""
    pyproject = REPOSITORY / "pyproject.toml"
    inputs = (_BUILD_REQUIREMENTS, pyproject.read_text(), sys.version)
    marker = UV_CACHE_DIRECTORY / f"compiled-{hashlib.sha256(repr(inputs).encode()).hexdigest()}"
    UV_CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(f"{UV_CACHE_DIRECTORY}.lock"), tempfile.TemporaryDirectory() as target:
        if marker.exists():
            return
        install = [UV, "pip", "install", "--cache-dir", UV_CACHE_DIRECTORY, "--target", target]
        options = ["--link-mode=symlink", "--exclude-newer", EXCLUDE_NEWER, "-r", pyproject]
        run_command(*install, *options, *_BUILD_REQUIREMENTS, cwd="/")
        links = Path(target).glob("*.dist-info/METADATA")
        package_directories = [link.resolve().parents[1] for link in links]
        assert all(UV_CACHE_DIRECTORY.resolve() in path.parents for path in package_directories)
        run_command(sys.executable, "-m", "compileall", "-qq", "-j0", *package_directories)
        marker.touch()
