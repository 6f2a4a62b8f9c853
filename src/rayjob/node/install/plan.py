"""Decides how this node installs each package of an environment."""

from __future__ import annotations

import platform
from dataclasses import dataclass, replace
from typing import NamedTuple

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from ...protocol.environment import (
    DistributionFile,
    Environment,
    LocalPackage,
    Pin,
    ProvidedPackage,
)
from ...protocol.markers import MarkerEnvironment
from ..context import JobContext
from ..errors import SetupError
from .image.index import PackageId
from .image.packages import ImageMatch, identify_packages


class SelectedDistribution(NamedTuple):
    """A pin, and which of its files this node installs."""

    pin: Pin
    file: DistributionFile


@dataclass(frozen=True)
class InstallPlan:
    """The packages that an `Environment` requires on this node, by method of installation."""

    wheels: list[SelectedDistribution]
    sdists: list[SelectedDistribution]
    packages_to_build: list[LocalPackage]
    provided_packages: list[ProvidedPackage]
    locked_versions: dict[str, str | None]
    """Of all the job's packages that are not provided; None for local ones and `cluster-wheels`."""
    package_ids: set[PackageId]
    """Of the packages that belong in an image."""
    image_match: ImageMatch | None = None
    """The packages that the image has. They are not in the lists above."""

    @property
    def has_source_builds(self) -> bool:
        return bool(self.sdists or self.packages_to_build)

    def apply_image(self, match: ImageMatch) -> InstallPlan:
        names = match.names
        return replace(
            self,
            wheels=[wheel for wheel in self.wheels if wheel.pin.name not in names],
            sdists=[sdist for sdist in self.sdists if sdist.pin.name not in names],
            packages_to_build=[each for each in self.packages_to_build if each.name not in names],
            image_match=match,
        )


def create_plan(job: JobContext, environment: Environment) -> InstallPlan:
    markers = MarkerEnvironment.from_current_interpreter()
    replaced_names = environment.cluster_wheel_names
    pinned_files = [
        selected
        for selected in select_files(environment, markers)
        if selected.pin.name not in replaced_names
    ]
    local_packages = [
        package
        for package in environment.packages
        if markers.requires_package(package) and package.name not in replaced_names
    ]

    wheels = [selected for selected in pinned_files if selected.file.is_wheel]
    packages_to_build = []
    for package in local_packages:
        if _has_compatible_wheel(package, markers):
            wheel = DistributionFile(path=package.wheel)
            wheels.append(
                SelectedDistribution(Pin(package.name, package.version, wheels=(wheel,)), wheel)
            )
        else:
            packages_to_build.append(package)

    locked_versions = {pin.name: pin.version for pin, _ in pinned_files}
    locked_versions |= dict.fromkeys(replaced_names)
    locked_versions |= dict.fromkeys(package.name for package in local_packages)
    return InstallPlan(
        wheels=wheels,
        sdists=[selected for selected in pinned_files if not selected.file.is_wheel],
        packages_to_build=packages_to_build,
        provided_packages=list(filter(markers.requires_package, environment.provided)),
        locked_versions=locked_versions,
        package_ids=identify_packages(job, environment, pinned_files, packages_to_build),
    )


def _has_compatible_wheel(package: LocalPackage, markers: MarkerEnvironment) -> bool:
    if package.glibc:
        node_glibc = platform.libc_ver()[1] or "0"
        if Version(node_glibc) < Version(package.glibc):
            return False
    return package.wheel is not None and markers.rank_wheel(package.wheel) is not None


def select_files(
    environment: Environment, markers: MarkerEnvironment
) -> list[SelectedDistribution]:
    """Return the best file of each pin that this node requires."""
    python_version = platform.python_version().rstrip("+")
    if not SpecifierSet(environment.requires_python).contains(python_version, prereleases=True):
        raise SetupError(
            f"the project requires Python {environment.requires_python}, "
            f"and the node has {python_version}",
            "widen `requires-python`, or use a cluster with such a Python",
        )
    selected_files = []
    for pin in filter(markers.requires_package, environment.pins):
        file = markers.select_installed_file(pin, environment)
        if file is None:
            raise SetupError(
                f"the bundle has no file of {pin.name} {pin.version or ''} for Python "
                f"{python_version} on {platform.system()} {platform.machine()}",
                "set `python-version` and `python-platform` to the nodes', or lock a release "
                "with such a wheel",
            )
        selected_files.append(SelectedDistribution(pin, file))
    return selected_files
