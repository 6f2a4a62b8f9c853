"""The inputs and the result of resolving one environment."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from rayjob.bundle.blob import Blob
from rayjob.bundle.wheels.context import BuildContext
from rayjob.bundle.wheels.sources import LocalSource
from rayjob.protocol.environment import Environment


@dataclass(frozen=True)
class RequirementsFile:
    """The items of `packages`, if they include more than specifiers."""

    lines: Sequence[str]
    expanded_lines: Sequence[str]
    """`lines` with those of the files that they include, and with variables expanded."""
    directory: Path
    """The directory against which relative paths in `lines` are resolved."""


@dataclass(frozen=True)
class ExtraRequirements:
    """The requirements that the `packages` and `from-source` settings add to the lock."""

    packages: Sequence[str]
    sources: Mapping[str, Path]
    """The directory of each `from-source` project, by package name."""
    input_digests: Sequence[str]
    """Digests of the local files that their resolution depends on."""
    file: RequirementsFile | None = None
    """If it is set, `packages` is empty."""

    @property
    def is_empty(self) -> bool:
        """Whether there is nothing to relock with."""
        return not self.packages and not self.sources


@dataclass(frozen=True)
class LockedEnvironment:
    """A resolved environment, with everything that is needed to put it in a bundle."""

    environment: Environment
    """It has no local packages until `resolution_cache.add_local_packages` adds them."""
    ray_version: str | None
    sources: tuple[LocalSource, ...]
    entries: Mapping[str, Blob]
    """The files that `environment` refers to, by their paths in the bundle."""
    notes: tuple[str, ...]
    """Messages for the user."""
    lock_changes: tuple[str, ...]
    """Describes each package but Ray that differs from the lock."""
    build_context: BuildContext
    vendored: bool
    """Whether the nodes must be able to install the environment with no index."""
    built_on_nodes: tuple[str, ...]
    """The names of the pins that have no wheel for the nodes."""
    package_names: tuple[str, ...]
    """The names of all packages that the environment installs on any node."""
