"""The nodes that a bundle is built for, and checks that it can be installed on them."""

import platform
import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, TypeVar

from packaging.specifiers import SpecifierSet

from rayjob.config.model import BundleSettings
from rayjob.errors import BuildError, ConfigError
from rayjob.protocol.environment import Pin

if TYPE_CHECKING:
    from rayjob.bundle.model import Bundle
    from rayjob.protocol.markers import MarkerEnvironment

_LINUX_PLATFORMS = ("x86_64-linux", "aarch64-linux")
_PLATFORM_ALIASES = {"linux": "x86_64-linux", "macos": "aarch64-apple-darwin"}
PYTHON_VERSIONS = [f"3.{minor}" for minor in range(9, 16)]
_LEGACY_MANYLINUX_TAGS = {17: "manylinux2014", 12: "manylinux2010", 5: "manylinux1"}
# If the platform names no glibc, prefer wheels that run on uv's default, 2.28, and accept newer.
_DEFAULT_GLIBC_MINORS = [*range(28, 4, -1), *range(29, 60)]
_MAX_LISTED_TAGS = 4


class _HasMarker(Protocol):
    @property
    def marker(self) -> str | None: ...


_PackageT = TypeVar("_PackageT", bound=_HasMarker)


@dataclass(frozen=True)
class Target:
    """The Ray version, Python version and platforms of the nodes, as far as they are known."""

    ray: str | None = None
    python: str | None = None
    platforms: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"Python {self.assumed_python} on {' and '.join(self.platforms) or 'Linux'}"

    def merge_settings(self, settings: BundleSettings) -> "Target":
        """Fill in unknown values from `settings`, which must not contradict the known ones."""
        ray, python = settings.ray_version, settings.python_version
        if ray and self.ray and ray != self.ray:
            raise _create_mismatch_error("ray-version", ray, self.ray)
        if python and self.python and _get_minor_version(python) != self.python_minor_version:
            raise _create_mismatch_error("python-version", python, self.python)
        return Target(
            ray=self.ray or ray,
            python=self.python or python,
            platforms=self.platforms or settings.python_platforms,
        )

    @property
    def assumed_python(self) -> str:
        """The nodes' Python version or, if that is unknown, this interpreter's."""
        return self.python or platform.python_version()

    @property
    def assumed_platform(self) -> str:
        """The nodes' first platform or, if none is known, Linux: Arm only if this is Arm Linux."""
        if self.platforms:
            return self.platforms[0]
        if sys.platform == "linux" and platform.machine() == "aarch64":
            return "aarch64-unknown-linux-gnu"
        return "x86_64-unknown-linux-gnu"

    @property
    def python_minor_version(self) -> str:
        """`assumed_python` without its patch number, such as "3.12"."""
        return _get_minor_version(self.assumed_python)

    @cached_property
    def default_node(self) -> "MarkerEnvironment":
        """The most likely node."""
        return _create_marker_environment(self.assumed_python, self.assumed_platform)

    @cached_property
    def nodes(self) -> "list[MarkerEnvironment]":
        """The nodes that vendored wheels are selected for: one for each known platform."""
        others = (_create_marker_environment(self.assumed_python, p) for p in self.platforms[1:])
        return [self.default_node, *others]

    @cached_property
    def candidate_nodes(self) -> "list[MarkerEnvironment]":
        """A node for each possible platform, as Ray's API does not report the architecture."""
        if self.platforms:
            return self.nodes
        return [_create_marker_environment(self.assumed_python, name) for name in _LINUX_PLATFORMS]

    def get_platform(self, node: "MarkerEnvironment") -> str:
        """Return the listed platform of `node`, or else the assumed one."""
        platforms = dict(zip(self.nodes, self.platforms, strict=False))
        return platforms.get(node, self.assumed_platform)

    def find_node(self, marker: str | None) -> "MarkerEnvironment | None":
        """Return the most likely node that satisfies `marker`, of any Python if that is unknown."""
        for node in (self.default_node, *self.candidate_nodes):
            if evaluate_marker(marker, node):
                return node
        if self.python or "python" not in str(marker):
            return None
        for python in PYTHON_VERSIONS:
            for platform_name in self.platforms or _LINUX_PLATFORMS:
                node = _create_marker_environment(python, platform_name)
                if evaluate_marker(marker, node):
                    return node
        return None


def get_local_platform() -> str:
    """Return this machine's platform as a `python-platform` value."""
    architecture = platform.machine().replace("arm64", "aarch64")
    system = "apple-darwin" if sys.platform == "darwin" else "unknown-linux-gnu"
    return f"{architecture}-{system}"


def evaluate_marker(marker: str | None, node: "MarkerEnvironment") -> bool:
    """Return whether `marker` is true on `node`. None is always true."""
    return node.requires_package(Pin("", marker=marker))


def select_required(packages: Iterable[_PackageT], node: "MarkerEnvironment") -> list[_PackageT]:
    """Return the packages whose markers `node` satisfies."""
    return [package for package in packages if evaluate_marker(package.marker, node)]


def is_python_allowed(requires_python: str, target: Target) -> bool:
    """Return whether the nodes' Python may satisfy `requires_python`."""
    if not target.python:
        return True
    versions = [target.python]
    if not _has_patch_number(target.python):
        versions = [f"{target.python}.{patch}" for patch in range(100)]
    return any(SpecifierSet(requires_python).filter(versions, prereleases=True))


def check_python_version(requires_python: str, target: Target) -> None:
    if not is_python_allowed(requires_python, target):
        raise ConfigError(
            f"the project requires Python {requires_python}, and the cluster runs {target.python}",
            f'widen it, as in `requires-python = ">={target.python_minor_version}"`, and run '
            "`uv lock`; or use a cluster with such a Python",
        )


def check_pins_are_installable(pins: Iterable[Pin], target: Target) -> None:
    """Raise ConfigError if a required pin has neither a compatible wheel nor a source archive."""
    for pin in pins:
        nodes = [node for node in target.candidate_nodes if node.requires_package(pin)]
        unsupported_nodes = [node for node in nodes if node.select_file(pin) is None]
        if pin.name == "ray" or not unsupported_nodes:
            continue
        # Every listed platform is in use, whereas only one of the assumed platforms may be.
        if not target.platforms and unsupported_nodes != nodes:
            continue
        tags = sorted({file.filename.removesuffix(".whl").split("-", 2)[2] for file in pin.files})
        # If the nodes' Python is unknown, a Linux wheel for another Python may be compatible.
        if target.python is None and any("linux" in tag for tag in tags):
            continue
        if len(tags) > _MAX_LISTED_TAGS:
            tags = [*tags[:_MAX_LISTED_TAGS], "…"]
        platform_name = target.get_platform(unsupported_nodes[0]) if target.platforms else "Linux"
        raise ConfigError(
            f"{pin.name} {pin.version or ''} has no wheel for Python {target.assumed_python} on "
            f"{platform_name} and no source; it has {', '.join(tags)}",
            "give the dependency a marker, or lock a release with such a wheel; for a vendored "
            "wheel set `python-version` and `python-platform`",
        )


def check_bundle_compatibility(bundle: "Bundle", target: Target) -> None:
    """Raise ConfigError if `bundle`, which was built earlier, cannot run on `target`."""
    pinned_ray = bundle.manifest.ray_version
    if pinned_ray and target.ray and pinned_ray != target.ray:
        raise ConfigError(
            f"the bundle is pinned to Ray {pinned_ray}, and the cluster runs {target.ray}",
            f'set `ray-version = "{target.ray}"` for this cluster and build again',
        )
    for environment in (bundle.environment, *bundle.environments.values()):
        check_python_version(environment.requires_python, target)
        check_pins_are_installable(environment.pins, target)


def check_wheel_compatibility(wheel: Path, target: Target, marker: str | None) -> None:
    """Raise BuildError if `wheel`, of a package in `build-locally`, cannot run on `target`."""
    nodes = [node for node in target.nodes if evaluate_marker(marker, node)]
    if any(node.rank_wheel(wheel.name) is None for node in nodes):
        raise BuildError(
            f"{wheel.name}, built here, cannot run with {target}",
            "remove its package from `build-locally`, or build on a machine like the nodes",
        )


def _create_mismatch_error(setting: str, value: str, cluster_value: str) -> ConfigError:
    return ConfigError(
        f"`{setting}` is {value}, and the cluster runs {cluster_value}",
        f'set `{setting} = "{cluster_value}"` for this cluster, or remove the setting',
    )


def _get_minor_version(version: str) -> str:
    return ".".join(version.split(".")[:2])


def _has_patch_number(version: str) -> bool:
    return version.count(".") > 1


def _create_marker_environment(python: str, platform_name: str) -> "MarkerEnvironment":
    from packaging import tags

    from rayjob.protocol.markers import MarkerEnvironment

    architecture, _, system = _PLATFORM_ALIASES.get(platform_name, platform_name).partition("-")
    is_macos = system == "apple-darwin"
    if is_macos:
        architecture = architecture.replace("aarch64", "arm64")
        platform_tags = list(tags.mac_platforms((26, 0), architecture))
    else:
        platform_tags = [f"{prefix}_{architecture}" for prefix in _list_linux_tag_prefixes(system)]

    major, minor = map(int, python.split(".")[:2])
    interpreter = f"cp{major}{minor}"
    supported_tags = [
        *tags.cpython_tags((major, minor), [interpreter], platform_tags),
        *tags.compatible_tags((major, minor), interpreter, platform_tags),
    ]

    # A version with no patch number means its latest release.
    full_version = python if _has_patch_number(python) else f"{python}.99"
    marker_values = {
        "implementation_name": "cpython",
        "implementation_version": full_version,
        "os_name": "posix",
        "platform_machine": architecture,
        "platform_python_implementation": "CPython",
        "platform_system": "Darwin" if is_macos else "Linux",
        "python_full_version": full_version,
        "python_version": _get_minor_version(python),
        "sys_platform": "darwin" if is_macos else "linux",
    }
    return MarkerEnvironment(marker_values, supported_tags)


def _list_linux_tag_prefixes(system: str) -> list[str]:
    """Return the platform tags of `system` without an architecture, in order of preference."""
    if system.endswith("musl"):
        return ["musllinux_1_2", "musllinux_1_1", "linux"]
    match = re.fullmatch(r"manylinux_2_(\d+)", system.replace("2014", "_2_17"))
    glibc_minors = range(int(match[1]), 4, -1) if match else _DEFAULT_GLIBC_MINORS
    prefixes = []
    for minor in glibc_minors:
        prefixes.append(f"manylinux_2_{minor}")
        if minor in _LEGACY_MANYLINUX_TAGS:
            prefixes.append(_LEGACY_MANYLINUX_TAGS[minor])
    return [*prefixes, "linux"]
