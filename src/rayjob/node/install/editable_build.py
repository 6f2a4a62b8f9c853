"""Builds an editable package on the node, in a temporary copy of the job's files."""

from __future__ import annotations

import os
import shutil
import tempfile
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from ...protocol.editable import SETUP_DIRECTORY, relocate_editable
from ...protocol.environment import VERSION_ENV_VARS, LocalPackage
from ...protocol.filesystem import get_stat_signature
from ...protocol.wheels import read_installed_members, write_wheel
from ..context import JobContext
from ..errors import SetupError, log_message
from ..workdir import copy_bundle_files
from . import build_inputs
from .editable import GENERATED_DIRECTORY
from .uv import UvRunner


def build_editable(
    job: JobContext, uv: UvRunner, package: LocalPackage, python: Path, output_directory: Path
) -> None:
    """Write the relocated wheel, the generated files and the inputs to `output_directory`."""
    log_message(f"building {package.name} on {job.node_name}")
    with tempfile.TemporaryDirectory(dir=uv.temporary_directory.resolve()) as name:
        checkout = Path(name, "checkout")
        prefix = Path(name, "prefix")
        copy_bundle_files(job, checkout)
        build_inputs.reset_access_times(_iter_files(checkout))
        signatures = {path: get_stat_signature(path.stat()) for path in _iter_files(checkout)}

        arguments: list[str | Path] = ["pip", "install", "--python", python, "--prefix", prefix]
        # uv applies per-package settings to a project with only a setup.py if it is given the name.
        requirement = f"{package.name} @ {(checkout / str(package.directory)).as_uri()}"
        arguments += ["--no-deps", "--no-sources", "--editable", requirement]
        # The files have no git history, from which many backends take the version.
        env = dict.fromkeys(VERSION_ENV_VARS, package.version or "0")
        # scikit-build-core can rebuild on import, in a directory that will no longer exist.
        env["SKBUILD_EDITABLE_REBUILD"] = "false"
        uv.run(
            arguments,
            f"building {package.name}",
            "install the compiler and libraries that the message above names on the nodes, or "
            f"add {package.name} to `build-locally`",
            extra_env={**env, "RAYJOB_NESTED": "1"},
        )

        input_paths = build_inputs.select_read_files(signatures, Path(name))
        # A copy that shares its blocks with the original involves no read.
        installed_names = {path.name for path in _iter_files(prefix)}
        input_paths += [path for path in signatures if path.name in installed_names]
        input_paths += _store_generated_files(checkout, signatures, output_directory)
        input_names = (str(path.relative_to(checkout)) for path in input_paths)
        build_inputs.record_inputs(job, output_directory, input_names)
        _write_relocated_wheel(package, checkout, prefix, python, output_directory)


def give_precedence(wheel: Path, site_packages: Path) -> None:
    """Make the installed modules of `wheel` take precedence over their source in a flat layout."""
    with zipfile.ZipFile(wheel) as archive:
        top_level_names = {name.partition("/")[0] for name in archive.namelist()}
    dist_info = next(name for name in top_level_names if name.endswith(".dist-info"))
    module_names = sorted({name.partition(".")[0] for name in top_level_names - {dist_info}})
    finder = f"_rayjob.DirectoryFinder({str(site_packages)!r}, {module_names!r})"
    path = site_packages / dist_info / SETUP_DIRECTORY / "precedence.pth"
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"import sys, _rayjob; sys.meta_path.insert(0, {finder})\n", "utf-8")


def _store_generated_files(
    checkout: Path, signatures: Mapping[Path, object], output_directory: Path
) -> list[Path]:
    """Copy the files that are new or no longer have their `signatures`, and return them."""
    paths = [
        path
        for path in _iter_files(checkout)
        if signatures.get(path) != get_stat_signature(path.stat())
    ]
    (output_directory / GENERATED_DIRECTORY).mkdir()
    for path in paths:
        destination = output_directory / GENERATED_DIRECTORY / path.relative_to(checkout)
        destination.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, destination)
    return paths


def _write_relocated_wheel(
    package: LocalPackage, checkout: Path, prefix: Path, python: Path, output_directory: Path
) -> None:
    def find_job_path(path: str) -> str | None:
        return path[len(f"{checkout}/") :] if Path(path).is_relative_to(checkout) else None

    dist_info = next(prefix.glob("lib*/*/site-packages/*.dist-info"))
    members = read_installed_members(dist_info, prefix, python)
    try:
        relocated = relocate_editable(dist_info.name, members, find_job_path)
    except ValueError as error:
        raise SetupError(
            f"{package.name} is imported from {error}, which is outside the job's directory",
            "set `editable = false`",
        ) from None
    write_wheel(dist_info.name, relocated.members, output_directory)


def _iter_files(directory: Path) -> Iterator[Path]:
    """Yield the files under `directory`, except for bytecode and caches such as Cargo's."""
    for parent, subdirectories, names in os.walk(directory):
        if "CACHEDIR.TAG" in names or os.path.basename(parent) == "__pycache__":
            subdirectories.clear()
        else:
            yield from filter(Path.is_file, (Path(parent, name) for name in names))
