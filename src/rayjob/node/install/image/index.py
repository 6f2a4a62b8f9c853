"""The index of an image's packages, and checks that no job has modified them.

Images outlive releases of rayjob, so the file names, keys and checksums here must not change.
"""

from __future__ import annotations

import csv
import hashlib
import os
import stat
import sysconfig
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from ....protocol import codec
from ....protocol.codec import Key
from ....protocol.environment import DistributionFile
from ....protocol.spec import IMAGE_PACKAGES_DIRECTORY
from ...context import JobContext

# Some builders give files new times as they copy them, in this order. The index must be newer.
ENVIRONMENTS_DIRECTORY = "environments"
INDEX_FILE = "index.json"
LINK_NAME = "image"
"""In a job's virtual environment, a symbolic link to the image's environment that it links to."""
NOTICE_FILE = "image-notice"
"""In a job's virtual environment, says how the image differs from it."""


@dataclass(frozen=True)
class PackageId:
    """Everything that determines the installed files of a package, for one Python ABI."""

    name: Annotated[str, Key("name")]
    file_id: Annotated[str, Key("file")]
    build_key: Annotated[str, Key("build")] = ""
    """A hash of the build's inputs. Empty for a wheel."""


@dataclass(frozen=True)
class ImagePackage:
    id: Annotated[PackageId, Key("id")]
    dist_info: Annotated[str, Key("dist_info")]
    """The path of its metadata directory in the environment."""
    checksum: Annotated[int, Key("checksum")]
    overlapping_names: Annotated[tuple[str, ...], Key("overlapping")] = ()
    """The packages that have a different file at one of this package's paths."""


@dataclass(frozen=True)
class ImageEnvironment:
    name: Annotated[str, Key("name")]
    """The name of its directory."""
    checksum: Annotated[int, Key("checksum")]
    packages: Annotated[tuple[ImagePackage, ...], Key("packages")] = ()


@dataclass(frozen=True)
class ImageIndex:
    project_name: Annotated[str, Key("project")]
    python_abi: Annotated[str, Key("abi")]
    environments: Annotated[tuple[ImageEnvironment, ...], Key("environments")] = ()


@dataclass(frozen=True)
class PreparedImage:
    """The directory that `rayjob image` has filled, as this process sees it."""

    directory: Path
    index: ImageIndex
    build_time: float

    def get_path(self, environment: ImageEnvironment) -> Path:
        return self.directory / ENVIRONMENTS_DIRECTORY / environment.name

    def get_uv_path(self, wheel: DistributionFile) -> Path:
        return self.directory / f"uv-{get_file_id(wheel)[:16]}"

    def has_file(self, file: DistributionFile) -> bool:
        """Return whether the image has the package, or the uv, that was installed from `file`."""
        packages = (package for each in self.index.environments for package in each.packages)
        file_ids = {package.id.file_id for package in packages}
        return get_file_id(file) in file_ids or self.get_uv_path(file).exists()

    def verify_environment(self, environment: ImageEnvironment) -> bool:
        paths = iter_files(str(self.get_path(environment)))
        return compute_checksum(paths, self.build_time) == environment.checksum

    def verify_package(self, environment: ImageEnvironment, package: ImagePackage) -> bool:
        paths = read_record(self.get_path(environment) / package.dist_info)
        return compute_checksum(paths, self.build_time) == package.checksum

    def verify_link(self, venv: Path) -> bool:
        """Return whether the environment that `venv` links to, if any, is unmodified."""
        link = venv / LINK_NAME
        return not link.is_symlink() or any(
            self.get_path(environment) == link.readlink() and self.verify_environment(environment)
            for environment in self.index.environments
        )


def find_image(job: JobContext) -> PreparedImage | None:
    """Return the prepared packages of this node or container, if it has any for this Python."""
    directory = Path(job.get_setting("RAYJOB_IMAGE_DIR") or IMAGE_PACKAGES_DIRECTORY)
    try:
        index = codec.loads(ImageIndex, (directory / INDEX_FILE).read_bytes())
    except (OSError, ValueError):
        return None
    if index.python_abi != get_python_abi():
        return None
    return PreparedImage(directory, index, (directory / INDEX_FILE).stat().st_mtime)


def get_python_abi() -> str:
    return str(sysconfig.get_config_var("SOABI"))


def get_file_id(file: DistributionFile) -> str:
    """Return the SHA-256 of `file` or, if the lock has none, a hash of what the lock does have."""
    description = " ".join([file.url or file.path or "", *sorted(file.hashes.values())])
    return file.hashes.get("sha256") or hashlib.sha256(description.encode()).hexdigest()


def read_record(dist_info: Path) -> dict[str, str]:
    """Return the recorded hash of each file of an installed package, by absolute path."""
    try:
        rows = csv.reader((dist_info / "RECORD").read_text("utf-8").splitlines())
    except FileNotFoundError:
        return {}
    site_packages = str(dist_info.parent)
    return {os.path.normpath(f"{site_packages}/{row[0]}"): row[1] for row in rows if row}


def iter_files(directory: str) -> Iterator[str]:
    """Yield the regular files under `directory`, except bytecode, which Python validates itself."""
    try:
        entries = list(os.scandir(directory))
    except FileNotFoundError:
        return
    for entry in entries:
        if entry.is_file(follow_symlinks=False):
            yield entry.path
        elif entry.is_dir(follow_symlinks=False) and entry.name != "__pycache__":
            yield from iter_files(entry.path)


def compute_checksum(paths: Iterable[str], build_time: float) -> int:
    """Return a checksum of what building, pushing and pulling an image preserve about `paths`.

    They may round or replace times, and a derived image may change the mode for other users.
    """
    checksum = 0
    for path in paths:
        try:
            status = os.stat(path)
        except OSError:
            continue
        is_modified = status.st_mtime > build_time
        mode = status.st_mode & stat.S_IRWXU
        description = f"{path.rpartition('/')[2]} {status.st_size} {mode} {is_modified}"
        checksum += zlib.crc32(os.fsencode(description))
    return checksum
