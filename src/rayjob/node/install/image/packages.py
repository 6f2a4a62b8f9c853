"""Takes a job's locked packages from the image, in place of installing them."""

from __future__ import annotations

import os
import shutil
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib.metadata import PathDistribution
from importlib.util import cache_from_source
from pathlib import Path

from ....protocol.environment import DistributionFile, Environment, LocalPackage, Pin
from ....protocol.wheels import PLACEHOLDER_SHEBANG
from ... import cache
from ...context import JobContext
from .. import provided
from ..uv import compute_build_key
from .index import (
    LINK_NAME,
    ImageEnvironment,
    ImagePackage,
    PackageId,
    PreparedImage,
    get_file_id,
    read_record,
)

_MAX_LISTED_NAMES = 5


def identify_packages(
    job: JobContext,
    environment: Environment,
    pinned_files: Sequence[tuple[Pin, DistributionFile]],
    packages_to_build: Sequence[LocalPackage],
) -> set[PackageId]:
    """Return the packages that belong in an image: the pins, and the git packages to build."""
    file_ids = {pin.name: get_file_id(file) for pin, file in pinned_files}
    wheel_names = {pin.name for pin, file in pinned_files if file.is_wheel}
    subdirectories = {pin.name: file.subdirectory for pin, file in pinned_files}
    for package in packages_to_build:
        if package.git_source:
            file_ids[package.name] = job.uploads.files[package.git_source.path].sha256
            subdirectories[package.name] = package.git_source.subdirectory

    def compute_package_key(name: str) -> str:
        # An image is built without the job's secrets.
        inputs: list[object] = [compute_build_key(job, environment, job.public_env)]
        if environment.is_uv_setting_enabled("no-build-isolation", name):
            inputs += [file_ids, environment.provided]
        return cache.compute_key(subdirectories[name], *inputs)

    return {
        PackageId(name, file_id, "" if name in wheel_names else compute_package_key(name))
        for name, file_id in file_ids.items()
        if name in wheel_names or environment.can_build_in_image(name, job.spec.project_name)
    }


@dataclass(frozen=True)
class ImageMatch:
    """The packages of a job that one environment of the image has."""

    path: Path
    packages: Sequence[ImagePackage]
    is_exact: bool
    """Whether the environment has exactly the job's packages, and is unmodified."""
    notice: str
    """Describes how the image differs from the job's lock, if it is this project's image."""

    @property
    def names(self) -> set[str]:
        return {package.id.name for package in self.packages}

    def add_packages(self, venv: Path, site_packages: Path, allow_links: bool) -> None:
        """Add the packages to `venv`. A file that it already has remains.

        A linked library finds other packages in the image's environment, through `$ORIGIN` or its
        real path. So unless those are the job's own, the packages are copied.
        """
        # `site_packages` has the same relative path in both environments.
        package_prefix = f"{self.path / site_packages.relative_to(venv)}/"
        paths: set[str] = set()
        for package in self.packages:
            paths.update(read_record(self.path / package.dist_info))
        if self.is_exact and allow_links:
            (venv / LINK_NAME).symlink_to(self.path)
            for package in self.packages:
                distribution = PathDistribution(self.path / package.dist_info)
                provided.link_distribution(distribution, site_packages)
            paths = {path for path in paths if not path.startswith(package_prefix)}
        else:
            paths.update([cache_from_source(path) for path in paths if path.endswith(".py")])
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda path: self._copy_file(path, venv), paths))

    def _copy_file(self, source: str, venv: Path) -> None:
        relative_path = source.removeprefix(f"{self.path}/")
        destination = f"{venv}/{relative_path}"
        if os.path.lexists(destination) or not os.path.exists(source):
            return
        os.makedirs(os.path.dirname(destination), exist_ok=True)
        shutil.copy(source, destination)
        if relative_path.startswith("bin/"):
            _set_interpreter(Path(destination), venv)


def match_image(job: JobContext, image: PreparedImage, ids: set[PackageId]) -> ImageMatch | None:
    """Return the packages among `ids` of the image's environment that is closest to them."""

    def get_ids(environment: ImageEnvironment) -> set[PackageId]:
        return {package.id for package in environment.packages}

    def rank_environment(environment: ImageEnvironment) -> tuple[int, int]:
        return len(get_ids(environment) & ids), -len(environment.packages)

    environment = max(image.index.environments, key=rank_environment, default=None)
    if environment is None:
        return None
    path = image.get_path(environment)
    if get_ids(environment) == ids and image.verify_environment(environment):
        return ImageMatch(path, environment.packages, is_exact=True, notice="")

    usable_packages = {
        package.id.name: package
        for package in environment.packages
        if package.id in ids and image.verify_package(environment, package)
    }
    # If two packages have a file at the same path, the image may have the other one's.
    packages = [
        package
        for package in usable_packages.values()
        if usable_packages.keys() >= set(package.overlapping_names)
    ]
    is_own_image = image.index.project_name == job.spec.project_name
    notice = _describe_difference(ids, get_ids(environment)) if is_own_image else ""
    return ImageMatch(path, packages, is_exact=False, notice=notice)


def _describe_difference(job_ids: set[PackageId], image_ids: set[PackageId]) -> str:
    job_names = {each.name for each in job_ids}
    image_names = {each.name for each in image_ids}
    image_files = {(each.name, each.file_id) for each in image_ids}
    missing_ids = job_ids - image_ids
    rebuilt_names = {each.name for each in missing_ids if (each.name, each.file_id) in image_files}
    differences = {
        "changed": {each.name for each in missing_ids} & image_names - rebuilt_names,
        "built with another `env` or other settings": rebuilt_names,
        "added": job_names - image_names,
        "removed": image_names - job_names,
    }
    summary = "; ".join(
        f"{label}: {_format_names(names)}" for label, names in differences.items() if names
    )
    if not summary:
        return ""
    return f"the image is behind this job's packages ({summary}); `rayjob image` updates it"


def _format_names(names: Collection[str]) -> str:
    text = ", ".join(sorted(names)[:_MAX_LISTED_NAMES])
    omitted_count = len(names) - _MAX_LISTED_NAMES
    return f"{text} and {omitted_count} more" if omitted_count > 0 else text


def _set_interpreter(script: Path, venv: Path) -> None:
    with script.open("rb") as file:
        if file.read(len(PLACEHOLDER_SHEBANG)) != PLACEHOLDER_SHEBANG:
            return
        body = file.read()
    script.write_bytes(os.fsencode(provided.format_shebang(venv)) + body)
