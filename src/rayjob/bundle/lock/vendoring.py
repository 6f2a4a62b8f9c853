"""Puts third-party distributions in the bundle, if `vendor` lists them or they are private."""

import shutil
import sys
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

from rayjob import cache, progress
from rayjob.bundle.blob import Blob
from rayjob.bundle.credentials import is_private_url
from rayjob.bundle.lock.export import parse_pylock
from rayjob.bundle.target import Target, check_wheel_compatibility
from rayjob.bundle.uv_config import UvConfig
from rayjob.bundle.wheels.backend import build_wheel, unpack_sdist
from rayjob.bundle.wheels.context import BuildContext
from rayjob.bundle.wheels.packages import is_pure
from rayjob.bundle.wheels.portability import requires_node_build
from rayjob.config.project import Pyproject
from rayjob.errors import BuildError, ConfigError
from rayjob.process import CommandError, find_uv, run_command
from rayjob.protocol.environment import DistributionFile, Pin
from rayjob.protocol.filesystem import hash_file

INSTALLER_REQUIREMENT = "uv==0.14.0"
"""The uv for nodes that have none. A fixed release keeps bundles reproducible."""


class VendoredFiles:
    """Collects the third-party files of a bundle."""

    def __init__(self, context: BuildContext) -> None:
        self._context = context
        self.uv_config = context.uv_config
        self.target = context.target
        self.files: dict[str, str] = {}
        """The local path of each file, by its path in the bundle."""
        self.input_hashes: dict[str, str] = {}
        """The SHA-256 of each of the user's files that was used, by its local path."""
        self.is_cacheable = True
        """False once a file with no locked hash is downloaded, as its content may change."""

    def add_pins(self, pins: Sequence[Pin], as_wheels: bool) -> list[Pin]:
        """Vendor each pin's file for every platform, and return pins with only those files.

        If `as_wheels` is true, an sdist is built into a wheel if the nodes can use that build.
        """
        with ThreadPoolExecutor(6) as pool:
            paths = list(pool.map(lambda pin: self._obtain_files(pin, as_wheels), pins))
        return [self._add_pin(pin, pin_paths) for pin, pin_paths in zip(pins, paths, strict=True)]

    def is_built_locally(self, pin: Pin) -> bool:
        """Return whether `build-locally` lists `pin`, and it has a source archive."""
        has_source = any(not file.is_wheel for file in pin.files)
        return has_source and pin.name in self._context.locally_built_names

    def _obtain_files(self, pin: Pin, as_wheels: bool) -> list[Path]:
        paths = []
        for file in self._select_files(pin):
            path = fetch_file(pin.name, file, self.uv_config)
            if file.path:
                self.input_hashes[file.path] = Blob.from_file(path).sha256
            elif not file.hashes:
                self.is_cacheable = False
            if not file.is_wheel and (as_wheels or self.is_built_locally(pin)):
                path = self._build_sdist(pin, path, file.subdirectory or "") or path
            paths.append(path)
        return paths

    def _select_files(self, pin: Pin) -> list[DistributionFile]:
        target = self.target
        nodes = [node for node in target.nodes if node.requires_package(pin)]
        files = []
        for node in nodes or [target.find_node(pin.marker) or target.default_node]:
            file = self._context.select_file(pin, node)
            if file is None:
                raise ConfigError(
                    f"{pin.name} must be included in the bundle, and has no file for "
                    f"Python {target.assumed_python} on {target.get_platform(node)}",
                    "set `python-version` and `python-platform` to match the nodes",
                )
            if file not in files:
                files.append(file)
        return files

    def _build_sdist(self, pin: Pin, sdist: Path, subdirectory: str) -> Path | None:
        """Return a wheel of `sdist`, or None if the nodes must build it."""
        name, context = pin.name, self._context
        if context.is_isolation_disabled(name) or not context.uv_config.is_build_allowed(name):
            return None
        is_forced = self.is_built_locally(pin)
        if not is_forced and _sdist_requires_node_build(sdist, subdirectory, context):
            return None

        def build(directory: Path) -> None:
            build_wheel(name, sdist, directory, context, subdirectory=subdirectory)

        if context.must_rebuild(name):
            self.is_cacheable = False
        source_key = (name, Blob.from_file(sdist).sha256, subdirectory)
        key = (source_key, context.cache_key, context.get_rebuild_nonce(name))
        wheel = next(cache.get_or_create_directory("built", key, build).glob("*.whl"))
        if is_pure(wheel):
            return wheel
        if not is_forced:
            return None
        check_wheel_compatibility(wheel, self.target, pin.marker)
        return wheel

    def _add_pin(self, pin: Pin, paths: Sequence[Path]) -> Pin:
        files = [self._add_file(path) for path in paths]
        wheels = tuple(file for file in files if file.is_wheel)
        vendored = Pin(pin.name, pin.version, pin.marker, wheels=wheels)
        source = next((file for file in files if not file.is_wheel), None)
        if source is None:
            return vendored
        source = replace(source, subdirectory=pin.files[-1].subdirectory)
        return replace(vendored, archive=source) if pin.archive else replace(vendored, sdist=source)

    def _add_file(self, path: Path) -> DistributionFile:
        sha256 = Blob.from_file(path).sha256
        directory = "wheels" if path.suffix == ".whl" else "sources"
        bundle_path = f"{directory}/{path.name}"
        if self.files.get(bundle_path) not in (None, str(path)):
            # A file from another source has the same name.
            bundle_path = f"{directory}/{sha256[:12]}/{path.name}"
        self.files[bundle_path] = str(path)
        return DistributionFile(path=bundle_path, hashes={"sha256": sha256})


@dataclass(frozen=True)
class IndexProbe:
    """How the servers of some pins responded to a request with no credentials."""

    private_servers: Collection[str]
    unreachable_hosts: Sequence[str]

    @classmethod
    def from_pins(cls, pins: Sequence[Pin], uv_config: UvConfig) -> "IndexProbe":
        """Request one file from each server."""
        from rayjob.bundle.lock.downloads import is_url_public

        def is_pin_public(pin: Pin) -> bool | None:
            is_default = uv_config.is_default_index(pin.index)
            return is_url_public(_get_first_url(pin), uv_config, is_default, is_file=True)

        pins_by_server = {
            _get_server_key(pin): pin for pin in pins if pin.files and not _has_private_url(pin)
        }
        with ThreadPoolExecutor(8) as pool:
            results = list(pool.map(is_pin_public, pins_by_server.values()))
        private_servers = set()
        unreachable_hosts = set()
        for (server, pin), is_public in zip(pins_by_server.items(), results, strict=True):
            if is_public is None:
                unreachable_hosts.add(urlsplit(_get_first_url(pin)).netloc)
            elif not is_public:
                private_servers.add(server)
        return cls(private_servers, sorted(unreachable_hosts))

    def is_private(self, pin: Pin) -> bool:
        """Return whether the nodes are unable to download `pin`."""
        return _get_server_key(pin) in self.private_servers or _has_private_url(pin)


def vendor_pins(
    pins: Sequence[Pin], vendor: Collection[str] | bool, vendored_files: VendoredFiles
) -> tuple[list[Pin], Sequence[str]]:
    """Vendor the pins that the `vendor` setting selects, and the private ones.

    Return the updated pins, in the same order, and the hosts that were unreachable.
    """
    target = vendored_files.target
    probe = IndexProbe.from_pins([] if vendor is True else pins, vendored_files.uv_config)

    def should_vendor(pin: Pin) -> bool:
        if pin.name == "ray" or not pin.files:
            return False
        if probe.is_private(pin):
            return target.find_node(pin.marker) is not None
        is_selected = vendor if isinstance(vendor, bool) else pin.name in vendor
        is_selected |= vendored_files.is_built_locally(pin)
        return is_selected and any(node.requires_package(pin) for node in target.candidate_nodes)

    # Nodes with no index often have no compiler either, so they get wheels where possible.
    selected = list(filter(should_vendor, pins))
    vendored_pins = iter(vendored_files.add_pins(selected, as_wheels=vendor is True))
    updated_pins = []
    for pin in pins:
        if should_vendor(pin):
            updated_pins.append(next(vendored_pins))
        elif not _has_private_url(pin):
            updated_pins.append(pin)
    return updated_pins, probe.unreachable_hosts


def resolve_installer(uv_config: UvConfig, required: bool) -> Pin:
    """Return the pin of uv. If no index has it, the pin has no files, unless it is `required`."""
    command = [find_uv(), "export", "--format=pylock.toml", f"--python={sys.executable}"]
    command.append("--exclude-newer-package=uv=false")
    allow_wheels = {"no-binary": False, "no-binary-package": []}
    default_index_only = {"index": [], "extra-index-url": [], "no-index": False}
    # Try the project's indexes first, as no other may be reachable.
    for overrides in (allow_wheels, allow_wheels | default_index_only):
        project = uv_config.create_temporary_project([INSTALLER_REQUIREMENT], overrides=overrides)
        try:
            with project as directory:
                text = run_command(*command, cwd=directory, env={"UV_NO_BINARY": "0"})
        except CommandError as error:
            last_output = error.output
        else:
            (pin,) = (pin for pin in parse_pylock(text, directory) if isinstance(pin, Pin))
            return replace(pin, marker=None, sdist=None)
    if required:
        message = f"cannot find {INSTALLER_REQUIREMENT} to vendor:\n{last_output}"
        raise BuildError(message, "check the index")
    return Pin("uv", INSTALLER_REQUIREMENT.removeprefix("uv=="))


def vendor_default_wheel(pin: Pin, vendored_files: VendoredFiles) -> Pin:
    """Vendor the wheels for `target.nodes`, if they can be downloaded. Other nodes fetch theirs."""
    if not any(wheel.url for wheel in pin.wheels):
        return pin
    try:
        (vendored_pin,) = vendored_files.add_pins([pin], as_wheels=True)
    except BuildError:
        return pin
    vendored_names = {wheel.filename for wheel in vendored_pin.wheels}
    other_wheels = [wheel for wheel in pin.wheels if wheel.filename not in vendored_names]
    return replace(pin, wheels=(*vendored_pin.wheels, *other_wheels))


def vendor_installer(uv_config: UvConfig, target: Target) -> tuple[Pin, dict[str, Blob]]:
    """Return the pin of uv with the nodes' wheels vendored, and the bundle entries."""
    vendored_files = VendoredFiles(BuildContext(uv_config, target=target))
    pin = resolve_installer(uv_config, required=False)
    (pin,), _unreachable_hosts = vendor_pins([pin], False, vendored_files)
    pin = vendor_default_wheel(pin, vendored_files)
    return pin, {name: Blob.from_file(path) for name, path in vendored_files.files.items()}


def fetch_file(package: str, file: DistributionFile, uv_config: UvConfig) -> Path:
    """Return a local path for `file`, downloading it if necessary, and verify its locked hashes."""
    if file.path:
        return _verify_local_file(package, file, Path(file.path))

    def download(directory: Path) -> None:
        from rayjob.bundle.lock.downloads import download_file

        path = directory / file.filename
        download_file(str(file.url), path, uv_config)
        for algorithm, expected_hash in file.hashes.items():
            if hash_file(path, algorithm).hexdigest() != expected_hash:
                raise _create_hash_error(package, file)

    with progress.report_step(f"fetching {file.filename}"):
        if file.hashes:
            key = (file.filename, file.hashes)
            return cache.get_or_create_directory("downloads", key, download) / file.filename
        # With no locked hash, the cache key is known only after the download.
        with cache.create_temporary_directory() as temporary_directory:
            download(temporary_directory)
            path = temporary_directory / file.filename
            key = (file.filename, {"sha256": Blob.from_file(path).sha256})
            copy_into = partial(shutil.copy, path)
            return cache.get_or_create_directory("downloads", key, copy_into) / file.filename


def _sdist_requires_node_build(sdist: Path, subdirectory: str, context: BuildContext) -> bool:
    with unpack_sdist(sdist) as root:
        # A project in a subdirectory may compile sources from outside it.
        filenames = [str(path.relative_to(root)) for path in root.rglob("*")]
        pyproject = Pyproject.read(root / subdirectory)
        return requires_node_build(pyproject, filenames, context)


def _verify_local_file(package: str, file: DistributionFile, path: Path) -> Path:
    if not path.is_file():
        raise BuildError(f"the lock refers to {path}, which does not exist", "run `uv lock`")
    expected_hash = file.hashes.get("sha256")
    if expected_hash and expected_hash != Blob.from_file(path).sha256:
        raise _create_hash_error(package, file)
    return path


def _create_hash_error(package: str, file: DistributionFile) -> BuildError:
    return BuildError(
        f"{file.filename} does not match its hash in the lock",
        f"if it was changed on purpose, run `uv lock --upgrade-package {package}`",
    )


def _has_private_url(pin: Pin) -> bool:
    if pin.index is not None and is_private_url(pin.index, is_index=True):
        return True
    return bool(pin.files) and is_private_url(pin.files[0].url or "")


def _get_first_url(pin: Pin) -> str:
    return next((file.url for file in pin.files if file.url), "")


def _get_server_key(pin: Pin) -> str:
    """Return a value that is equal for pins that are either all public or all private."""
    url = _get_first_url(pin)
    return f"{pin.index} {urlsplit(url).netloc}" if pin.index else url
