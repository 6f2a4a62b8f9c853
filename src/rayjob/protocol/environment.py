"""The locked packages of one virtual environment. Every path is relative to the bundle."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Optional
from urllib.parse import unquote, urlsplit

from .codec import Key

VERSION_ENV_VARS = ("SETUPTOOLS_SCM_PRETEND_VERSION", "PDM_BUILD_SCM_VERSION")
"""These set the version for build backends that would otherwise derive it from git tags."""


@dataclass(frozen=True)
class DistributionFile:
    """A wheel or a source archive, which nodes download from `url` or read from `path`."""

    url: Annotated[Optional[str], Key("url")] = None
    path: Annotated[Optional[str], Key("path")] = None
    name: Annotated[Optional[str], Key("name")] = None
    size: Annotated[Optional[int], Key("size")] = None
    hashes: Annotated[Mapping[str, str], Key("hashes")] = field(default_factory=dict)
    subdirectory: Annotated[Optional[str], Key("subdirectory")] = None

    @property
    def filename(self) -> str:
        path = self.name or self.path or unquote(urlsplit(self.url or "").path)
        return path.rpartition("/")[2]

    @property
    def is_wheel(self) -> bool:
        return self.filename.endswith(".whl")


@dataclass(frozen=True)
class Pin:
    """One version of a package from one source. Its stored keys are those of pylock.toml."""

    name: Annotated[str, Key("name")]
    version: Annotated[Optional[str], Key("version")] = None
    marker: Annotated[Optional[str], Key("marker")] = None
    index: Annotated[Optional[str], Key("index")] = None
    wheels: Annotated[tuple[DistributionFile, ...], Key("wheels")] = ()
    sdist: Annotated[Optional[DistributionFile], Key("sdist")] = None
    archive: Annotated[Optional[DistributionFile], Key("archive")] = None

    @property
    def files(self) -> tuple[DistributionFile, ...]:
        return (*self.wheels, *filter(None, (self.sdist, self.archive)))


@dataclass(frozen=True)
class SourceArchive:
    """A zip archive of source files, with the project in `subdirectory`."""

    path: Annotated[str, Key("path")]
    subdirectory: Annotated[str, Key("subdirectory")] = ""
    commit: Annotated[str, Key("commit")] = ""
    """The locked commit of a git package. Empty for a package from a directory."""


@dataclass(frozen=True)
class LocalPackage:
    """A package from a directory or from git.

    Nodes install `editable` or `wheel` if they can, and otherwise build `directory` or `source`.
    """

    name: Annotated[str, Key("name")]
    version: Annotated[Optional[str], Key("version")] = None
    marker: Annotated[Optional[str], Key("marker")] = None
    wheel: Annotated[Optional[str], Key("wheel")] = None
    glibc: Annotated[Optional[str], Key("glibc")] = None
    """The glibc version that a compiled `wheel` was linked against. Its tag does not show that."""
    source: Annotated[Optional[SourceArchive], Key("source")] = None
    editable: Annotated[Optional[str], Key("editable")] = None
    """The editable wheel, which imports the package from the job's files."""
    directory: Annotated[Optional[str], Key("directory")] = None
    """The prefix of the job's files from which each node builds an editable wheel."""
    build_key: Annotated[Optional[str], Key("build_key")] = None
    """A change of this digest makes the nodes build the package again."""
    overrides_source: Annotated[bool, Key("overrides_source")] = False
    """Whether `source` is built in place of an editable wheel, and must not be shadowed."""

    @property
    def is_editable(self) -> bool:
        return self.editable is not None or self.directory is not None

    @property
    def git_source(self) -> Optional[SourceArchive]:
        """The source, if it is from git, and so changes only with the lock."""
        return self.source if self.source and self.source.commit else None


@dataclass(frozen=True)
class ProvidedPackage:
    """A package that is linked from the node's own environment."""

    name: Annotated[str, Key("name")]
    version: Annotated[Optional[str], Key("version")] = None
    marker: Annotated[Optional[str], Key("marker")] = None
    extras: Annotated[tuple[str, ...], Key("extras")] = ()


@dataclass(frozen=True)
class Environment:
    """Everything that a node needs to install one virtual environment."""

    requires_python: Annotated[str, Key("requires_python")] = ""
    pins: Annotated[tuple[Pin, ...], Key("pins")] = ()
    packages: Annotated[tuple[LocalPackage, ...], Key("packages")] = ()
    import_paths: Annotated[tuple[str, ...], Key("import_paths")] = ()
    """In bundle format 2, the directories in the job's files that are appended to `sys.path`."""
    provided: Annotated[tuple[ProvidedPackage, ...], Key("provided")] = ()
    everything_provided: Annotated[bool, Key("everything_provided")] = False
    cluster_wheels: Annotated[tuple[str, ...], Key("cluster_wheels")] = ()
    installer: Annotated[Optional[Pin], Key("installer")] = None
    """The uv for nodes that have none. Its `index` is the default index, which mirrors replace."""
    uv_settings: Annotated[Mapping[str, Any], Key("uv_settings")] = field(default_factory=dict)
    """The content of the uv.toml with which nodes build source packages."""
    build_wheels: Annotated[tuple[str, ...], Key("build_wheels")] = ()
    """In bundle formats 1 and 2, wheels of build requirements, offered through `find-links`."""
    build_pins: Annotated[tuple[Pin, ...], Key("build_pins")] = ()
    """The only files that builds may use for these names, if any. Only pins from the default
    index, which mirrors replace, have an `index`."""

    def is_uv_setting_enabled(self, setting: str, package_name: str) -> bool:
        """Return whether uv's `SETTING` is true, or `SETTING-package` contains `package_name`."""
        settings = self.uv_settings
        return bool(settings.get(setting)) or package_name in settings.get(f"{setting}-package", [])

    def can_build_in_image(self, package_name: str, project_name: str) -> bool:
        """Return whether an image has every other package that this one's build could import."""
        if not self.is_uv_setting_enabled("no-build-isolation", package_name):
            return True
        local_names = {package.name for package in self.packages if not package.git_source}
        return not self.cluster_wheels and local_names <= {project_name}

    @property
    def cluster_wheel_names(self) -> set[str]:
        """The locked packages that a wheel in `cluster_wheels` replaces."""
        filenames = (path.rpartition("/")[2] for path in self.cluster_wheels)
        return {re.sub(r"[_.]+", "-", name.partition("-")[0]).lower() for name in filenames}

    @property
    def bundle_paths(self) -> list[str]:
        """The paths of all the files in the bundle that this environment refers to."""
        pins = [*self.pins, self.installer] if self.installer else self.pins
        paths: list[Optional[str]] = list(self.build_wheels)
        for pin in (*pins, *self.build_pins):
            paths += [file.path for file in pin.files]
        for package in self.packages:
            source_path = package.source.path if package.source else None
            paths += [package.wheel, package.editable, source_path]
        return [path for path in paths if path]
