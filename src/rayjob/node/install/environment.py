"""Cached virtual environments, each shared by all jobs that would install the same packages."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from ...protocol.spec import EnvironmentRef
from .. import cache
from ..context import JobContext
from ..errors import SetupError, log_message
from . import build_inputs, integrity
from .image.index import NOTICE_FILE, PreparedImage, find_image


def get_or_create_venv(
    job: JobContext, reference: EnvironmentRef, env_vars: Mapping[str, str], image_id: str = ""
) -> Path:
    """Return and retain the virtual environment for `reference`, installing it if necessary."""
    image = find_image(job)
    venv = build_inputs.get_current_entry(
        job,
        _compute_environment_key(job, reference, image_id, image),
        lambda key: _get_or_create_entry(job, reference, env_vars, key, image),
    )
    if image and (venv / NOTICE_FILE).exists():
        log_message((venv / NOTICE_FILE).read_text())
    return venv


def _get_or_create_entry(
    job: JobContext,
    reference: EnvironmentRef,
    env_vars: Mapping[str, str],
    key: str,
    image: PreparedImage | None,
) -> Path:
    """Return and retain the virtual environment that has `key`.

    A virtual environment cannot be renamed, so `environments/KEY` is a symbolic link to it. A
    source build may depend on any of `env_vars`, so the key includes them if there was one.
    """
    key_with_env_vars = cache.compute_key(key, dict(env_vars))
    wheels_only_link = cache.get_entry_path(job, cache.ENVIRONMENTS, key)
    source_build_link = cache.get_entry_path(job, cache.ENVIRONMENTS, key_with_env_vars)
    links = (wheels_only_link, source_build_link)

    cached_venv = _find_intact_venv(job, links, image)
    if cached_venv:
        return cached_venv
    with cache.lock_entry(wheels_only_link):
        cached_venv = _find_intact_venv(job, links, image)
        if cached_venv:
            return cached_venv
        from .dependencies import install_environment

        if any(link.exists() for link in links):
            log_message(
                f"a file of the environment on {job.node_name} was modified or deleted; "
                "reinstalling the environment"
            )
        with cache.create_entry(job, wheels_only_link) as venv:
            has_source_builds = install_environment(job, reference, env_vars, venv)
            integrity.write_checksum(venv)
        temporary_link = venv.with_suffix(".link")
        temporary_link.symlink_to(venv.name)
        wheels_only_link.unlink(missing_ok=True)
        temporary_link.rename(source_build_link if has_source_builds else wheels_only_link)
    return venv


def get_ray_version() -> str | None:
    """Return the version of the node's Ray, without any local version label."""
    for metadata_directory in _scan_node_packages():
        if metadata_directory.name.startswith("ray-"):
            stem = metadata_directory.name.rpartition(".")[0]
            version = stem.split("-")[1]
            return version.partition("+")[0]
    return None


def _scan_node_packages() -> list[os.DirEntry[str]]:
    """Return the metadata directories of the node's packages, faster than importlib.metadata."""
    metadata_directories: list[os.DirEntry[str]] = []
    # The first item of sys.path is the launcher.
    for directory in sys.path[1:]:
        with suppress(OSError):
            metadata_directories += (
                entry for entry in os.scandir(directory) if entry.name.endswith("-info")
            )
    return metadata_directories


def _find_intact_venv(
    job: JobContext, links: Sequence[Path], image: PreparedImage | None
) -> Path | None:
    for link in links:
        if link.is_symlink():
            venv = link.parent / link.readlink()
            # Retain it first, so that it cannot be evicted after the verification.
            cache.retain_entry(job, venv)
            if integrity.verify_checksum(venv) and (not image or image.verify_link(venv)):
                return venv
    return None


def _compute_environment_key(
    job: JobContext, reference: EnvironmentRef, image_id: str, image: PreparedImage | None
) -> str:
    node_packages = sorted((entry.path, entry.stat().st_mtime) for entry in _scan_node_packages())
    cluster_wheels = [_identify_cluster_wheel(path) for path in reference.cluster_wheels]
    # The launcher adds files to an environment, so each release has its own.
    launcher_name = os.path.basename(sys.path[0])
    return cache.compute_key(
        reference.digest,
        launcher_name,
        sys.executable,
        sys.version,
        node_packages,
        cluster_wheels,
        image_id,
        image and (image, job.spec.project_name),
    )


def _identify_cluster_wheel(path: str) -> tuple[str, int, int]:
    if not os.path.isfile(path):
        raise SetupError(f"{path} does not exist", "put `cluster-wheels` on every node")
    status = os.stat(path)
    return (path, status.st_size, status.st_ctime_ns)
