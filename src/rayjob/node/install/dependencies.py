"""Installs a new virtual environment with uv: pinned, local and provided packages."""

from __future__ import annotations

import os
import shutil
import sysconfig
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from venv import EnvBuilder

from ...protocol import codec
from ...protocol.environment import (
    DistributionFile,
    Environment,
    Pin,
)
from ...protocol.spec import EnvironmentRef
from .. import cache
from ..context import JobContext
from ..daemon import run_detached
from ..errors import log_message
from ..locks import EXCLUSIVE
from . import bytecode, integrity, provided
from .download import get_host
from .editable import list_import_directories
from .editable_build import give_precedence
from .image.index import NOTICE_FILE, find_image
from .image.packages import match_image
from .local_builds import LocalPackageBuilder
from .mirror import is_on_default_index
from .node_config import apply_node_config
from .plan import InstallPlan, SelectedDistribution, create_plan
from .startup_hooks import write_startup_hooks
from .uv import UvRunner, write_toml

_DOWNLOAD_FIX = (
    "see uv's message above; for nodes that cannot reach the index, set `vendor = true`, "
    "or UV_DEFAULT_INDEX to a mirror"
)
_BUILD_FIX = (
    "see uv's message above; if a download failed, set `vendor = true`, or UV_DEFAULT_INDEX to a "
    "mirror; otherwise lock a release with a wheel for the nodes, or install its compiler there"
)


def install_environment(
    job: JobContext, reference: EnvironmentRef, env_vars: Mapping[str, str], venv: Path
) -> bool:
    """Create the virtual environment `venv`; return whether any package was built from source."""
    environment = read_environment(job, reference)
    site_packages = get_site_packages(venv)
    plan = create_plan(job, environment)
    has_source_builds = plan.has_source_builds
    image = find_image(job)
    match = match_image(job, image, plan.package_ids) if image else None
    if match:
        plan = plan.apply_image(match)

    creation_time = create_venv(venv)
    install_packages(job, environment, plan, env_vars, venv)
    # A wheel's own RECORD may be wrong, so files that uv has just unpacked are trusted.
    if not integrity.verify_installed_files(site_packages, trusted_since=creation_time):
        log_message("files in this node's download cache failed verification; fetching them again")
        shutil.rmtree(venv)
        cache.clear_uv_cache(job.cache_directory, EXCLUSIVE)
        create_venv(venv)
        install_packages(job, environment, plan, env_vars, venv)
        # All the files are new, so this only marks them as verified.
        integrity.verify_installed_files(site_packages, trusted_since=0)

    write_startup_hooks(venv, site_packages, in_container=job.spec.image is not None)
    if match and match.notice:
        (venv / NOTICE_FILE).write_text(match.notice)
    if not (match and match.is_exact):
        _prepare_bytecode(job, environment, venv)
    return has_source_builds


def read_environment(job: JobContext, reference: EnvironmentRef) -> Environment:
    return codec.loads(Environment, job.uploads.read_file(reference.path))


def get_site_packages(venv: Path) -> Path:
    return Path(sysconfig.get_path("purelib", "posix_prefix", {"base": str(venv)}))


def create_venv(venv: Path) -> float:
    """Create an empty virtual environment, and return the file system's current time."""
    EnvBuilder(symlinks=True).create(venv)
    # File systems use a coarser clock than time.time(), so mtimes are compared with an mtime.
    return (venv / "pyvenv.cfg").stat().st_mtime


def install_packages(
    job: JobContext,
    environment: Environment,
    plan: InstallPlan,
    env_vars: Mapping[str, str],
    venv: Path,
) -> None:
    """Execute `plan` in the empty virtual environment `venv`."""
    provided.check_versions(plan.provided_packages, strict=not environment.everything_provided)
    _log_plan(job, plan)
    # That configuration may take a request to the index, which a complete image must not need.
    needs_index = not plan.image_match or not plan.image_match.is_exact or plan.has_source_builds
    with (
        apply_node_config(environment) if needs_index else nullcontext(),
        tempfile.TemporaryDirectory(dir=venv) as temporary_directory,
    ):
        uv = UvRunner(job, environment, env_vars, Path(temporary_directory))
        _Installer(job, environment, uv, venv).install(plan)


def _log_plan(job: JobContext, plan: InstallPlan) -> None:
    match = plan.image_match
    image_count = len(match.packages) if match else 0
    install_count = len(plan.locked_versions) - image_count
    if image_count:
        log_message(f"using {image_count} packages of the image on {job.node_name}")
    # With an exact match, only the packages that came with the job remain.
    if install_count and not (match and match.is_exact):
        log_message(f"installing {install_count} packages on {job.node_name}")


class _Installer:
    """Executes an `InstallPlan` in a virtual environment."""

    def __init__(self, job: JobContext, environment: Environment, uv: UvRunner, venv: Path) -> None:
        self._job = job
        self._environment = environment
        self._uv = uv
        self._venv = venv
        self._python = venv / "bin/python"

    def install(self, plan: InstallPlan) -> None:
        # Wheels are installed first, as by `uv sync`: a source package may import them to build.
        self._install_files(plan.wheels)
        self._install_cluster_wheels()
        # uv would write through links, so they are created last, unless a build needs the packages.
        names = [pin.name for pin, _ in plan.sdists] + [
            each.name for each in plan.packages_to_build
        ]
        if all(map(self._is_isolated, names)):
            self._build_packages(plan)
            self._add_preinstalled_packages(plan, allow_image_links=True)
        else:
            self._add_preinstalled_packages(plan, allow_image_links=False)
            self._build_packages(plan)

    def _build_packages(self, plan: InstallPlan) -> None:
        if plan.has_source_builds:
            import_paths = self._environment.import_paths
            directories = list_import_directories(self._job, import_paths, self._venv)
            self._uv.prepare_builds([pin.name for pin, _ in plan.sdists], directories)
        self._install_sdists(plan.sdists)
        builder = LocalPackageBuilder(self._job, self._environment, self._uv, self._venv)
        for package in plan.packages_to_build:
            wheel = builder.get_wheel(package)
            self._pip_install([wheel], f"installing {package.name}", "check that package's build")
            if package.overrides_source:
                give_precedence(wheel, get_site_packages(self._venv))

    def _pip_install(self, arguments: Sequence[str | Path], description: str, fix: str) -> None:
        command = ["pip", "install", "--python", str(self._python), "--no-deps"]
        self._uv.run([*command, *arguments], description, fix)

    def _install_cluster_wheels(self) -> None:
        wheels = self._environment.cluster_wheels
        if wheels:
            self._pip_install(wheels, "installing `cluster-wheels`", "check those wheel files")

    def _add_preinstalled_packages(self, plan: InstallPlan, allow_image_links: bool) -> None:
        site_packages = get_site_packages(self._venv)
        if plan.image_match:
            plan.image_match.add_packages(self._venv, site_packages, allow_image_links)
        if self._environment.everything_provided:
            provided.expose_all_packages(self._venv, site_packages)
        else:
            provided.link_packages(
                plan.provided_packages, plan.locked_versions, self._venv, site_packages
            )

    def _install_sdists(self, sdists: Sequence[SelectedDistribution]) -> None:
        # A build without isolation may import any other package, so those builds run last.
        self._install_files([sdist for sdist in sdists if self._is_isolated(sdist.pin.name)])
        self._install_files([sdist for sdist in sdists if not self._is_isolated(sdist.pin.name)])

    def _is_isolated(self, package_name: str) -> bool:
        return not self._environment.is_uv_setting_enabled("no-build-isolation", package_name)

    def _install_files(self, selected_files: Sequence[SelectedDistribution]) -> None:
        direct_files = []
        mirrored_files = []
        for selected in selected_files:
            if self._is_mirrored(selected):
                mirrored_files.append(selected)
            else:
                direct_files.append(selected)
        if direct_files:
            self._install_from_pylock(direct_files)
        if mirrored_files:
            self._install_from_mirror(mirrored_files)

    def _is_mirrored(self, selected: SelectedDistribution) -> bool:
        """Return whether the file is on the default index, and the node has a mirror of that."""
        pin, file = selected
        return bool(file.url and self._uv.mirror and is_on_default_index(self._environment, pin))

    def _install_from_pylock(self, selected_files: Sequence[SelectedDistribution]) -> None:
        packages = []
        hosts = set()
        for pin, file in selected_files:
            hosts.add(get_host(file.url) if file.url else "the bundle")
            packages.append(codec.to_plain(_restrict_pin(pin, self._extract_if_bundled(file))))
        pylock = {"lock-version": "1.0", "created-by": "rayjob", "packages": packages}
        pylock_path = write_toml(self._uv.temporary_directory / "pylock.toml", pylock)
        description, fix = _describe_install(selected_files, ", ".join(sorted(hosts)))
        self._pip_install(["-r", pylock_path], description, fix)

    def _extract_if_bundled(self, file: DistributionFile) -> DistributionFile:
        """Extract `file` relative to the pylock.toml if it is in the bundle, and add its hash."""
        if not file.path:
            return file
        # uv caches a local file by its path and mtime. The temporary directory is new each time.
        self._job.uploads.extract_file(file.path, self._uv.temporary_directory / file.path)
        hashes = file.hashes or {"sha256": self._job.uploads.files[file.path].sha256}
        return replace(file, hashes=hashes)

    def _install_from_mirror(self, selected_files: Sequence[SelectedDistribution]) -> None:
        # uv fetches the URLs in a pylock.toml verbatim, so request these by name and hash.
        assert self._uv.mirror
        requirements_path = self._uv.temporary_directory / "mirrored.txt"
        requirements_path.write_text("".join(_format_requirement(pin) for pin, _ in selected_files))
        description, fix = _describe_install(selected_files, get_host(self._uv.mirror.url))
        self._pip_install(["--require-hashes", "-r", requirements_path], description, fix)


def _describe_install(
    selected_files: Sequence[SelectedDistribution], hosts: str
) -> tuple[str, str]:
    """Return the description of installing `selected_files` from `hosts`, and a failure's fix."""
    sdist_names = [pin.name for pin, file in selected_files if not file.is_wheel]
    if sdist_names:
        return f"building {', '.join(sdist_names)}", _BUILD_FIX
    return f"installing from {hosts or 'the mirror'}", _DOWNLOAD_FIX


def _restrict_pin(pin: Pin, file: DistributionFile) -> Pin:
    """Return a copy of `pin` with no marker, and with `file` as its only file."""
    empty_pin = Pin(pin.name, pin.version, index=pin.index)
    if pin.archive:
        return replace(empty_pin, archive=file)
    if file.is_wheel:
        return replace(empty_pin, wheels=(file,))
    return replace(empty_pin, sdist=file)


def _format_requirement(pin: Pin) -> str:
    hash_options = "".join(
        f" --hash={algorithm}:{digest}"
        for file in pin.files
        for algorithm, digest in file.hashes.items()
    )
    return f"{pin.name}=={pin.version}{hash_options}\n"


def _prepare_bytecode(job: JobContext, environment: Environment, venv: Path) -> None:
    """Reuse the bytecode of the most recently used environment, and compile more in a daemon."""
    site_packages = get_site_packages(venv)
    other_venvs = list(filter(cache.is_complete, venv.parent.iterdir()))
    if other_venvs:
        latest_venv = max(other_venvs, key=os.path.getmtime)
        bytecode.link_bytecode(get_site_packages(latest_venv), site_packages)
    if environment.pins:
        run_detached(
            lambda: bytecode.precompile_imports(site_packages, job.job_directory, job.spec.preload),
            job.state.log_file,
        )
