"""Finds or downloads uv, and runs it with none of the node's settings but those for connections."""

from __future__ import annotations

import hashlib
import io
import json
import os
import re
import shutil
import subprocess
import zipfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, lru_cache
from pathlib import Path

from ...protocol.connections import list_custom_ca_paths, list_system_ca_paths
from ...protocol.environment import DistributionFile, Environment, Pin
from ...protocol.markers import MarkerEnvironment
from .. import cache
from ..context import JobContext
from ..errors import SetupError, TransientSetupError, log_message
from ..locks import SHARED, hold_lock
from .build_index import get_build_index
from .download import fetch_url, get_host, remove_login
from .image.index import find_image
from .mirror import Mirror
from .runner import run_setup_command

_MINIMUM_VERSION = (0, 10)
_CA_STORE_VERSION = (0, 14)
_BLOCKED_ENV_VARS = re.compile(r"UV_.*|VIRTUAL_ENV|CONDA_PREFIX|PYTHON(PATH|DONTWRITEBYTECODE)")
# The exceptions: uv's variables for its cache, its network access and the mirror's credentials.
_ALLOWED_ENV_VARS = re.compile(
    r"UV_(CACHE_DIR|.*TLS.*|SYSTEM_CERTS|INSECURE_HOST|HTTP_.*|CONCURRENT_.*|OFFLINE"
    r"|KEYRING_PROVIDER|CREDENTIALS_DIR|INDEX_.*_(USERNAME|PASSWORD))"
)
_SEARCH_SETTING_PREFIXES = ("index", "extra-index", "no-index", "find-links", "exclude-newer")
_BUILD_INDEX_FIX = (
    "; if uv found no version of a build requirement, list it in `extra-build-dependencies` in "
    "[tool.uv], as nodes cannot search private indexes and sources"
)


class UvRunner:
    """Runs uv for one installation. The job's environment variables must be in `os.environ`."""

    def __init__(
        self,
        job: JobContext,
        environment: Environment,
        env_vars: Mapping[str, str],
        temporary_directory: Path,
    ) -> None:
        self._job = job
        self._environment = environment
        self._settings = dict(environment.uv_settings)
        self._build_env: dict[str, str] = {}
        self.temporary_directory = temporary_directory
        self.mirror = Mirror.from_env()
        self._is_building = False
        self._has_build_index = False
        self._is_search_allowed = True
        self.build_key = compute_build_key(job, environment, env_vars)

    def prepare_builds(self, package_names: Sequence[str], import_paths: Sequence[str]) -> None:
        """Configure later commands for source builds. uv itself will build `package_names`.

        `import_paths` are the absolute directories of the job's editable packages.
        """
        self._is_building = True
        self._add_build_wheels()
        self._add_build_index(package_names)
        # uv reuses a cached build whatever the environment, unless its extra variables differ.
        build_variables = dict(self._settings.get("extra-build-variables", {}))
        for name in package_names:
            package_variables = build_variables.get(name, {})
            build_variables[name] = {**package_variables, "RAYJOB_BUILD": self.build_key}
        self._settings["extra-build-variables"] = build_variables
        # A build without isolation may import the job's editable packages.
        settings = self._settings
        if settings.get("no-build-isolation") or settings.get("no-build-isolation-package"):
            self._build_env["PYTHONPATH"] = os.pathsep.join(import_paths)

    def run(
        self,
        arguments: Sequence[str | Path],
        description: str,
        fix: str,
        extra_env: Mapping[str, str] | None = None,
    ) -> None:
        """Run `uv ARGUMENTS`. The project's index settings apply only after `prepare_builds`."""
        config_file = self._write_config()
        if self._has_build_index:
            fix += _BUILD_INDEX_FIX
        env = self._create_env(config_file, extra_env or {})
        argv = [self._executable, *arguments]
        timeout = self._job.spec.setup_timeout
        with hold_lock(self._job.cache_directory / cache.UV_CACHE_LOCK, SHARED):
            run_setup_command(argv, description, timeout, fix, env, self.temporary_directory)

    @cached_property
    def _executable(self) -> str:
        return find_installed_uv() or get_pinned_uv(self._job, self._environment.installer)

    def _add_build_wheels(self) -> None:
        """Offer the build requirements of a format 1 or 2 bundle to uv, through `find-links`."""
        if not self._environment.build_wheels:
            return
        directory = self.temporary_directory / "links"
        for path in self._environment.build_wheels:
            self._job.uploads.extract_file(path, directory / path.rpartition("/")[2])
        self._settings["find-links"] = [*self._settings.get("find-links", []), str(directory)]

    def _add_build_index(self, package_names: Sequence[str]) -> None:
        """Put the bundle's build pins before the project's indexes, or in place of `no-index`."""
        self._is_search_allowed = not self._settings.pop("no-index", False)
        pins = list(self._environment.build_pins)
        if self._is_search_allowed and not pins:
            return
        if not self._is_search_allowed and self.mirror:
            # uv requests these sdists by name.
            sdists = (pin for pin in self._environment.pins if pin.name in package_names)
            pins += [pin for pin in sdists if pin.index]

        markers = MarkerEnvironment.from_current_interpreter()
        files: dict[str, list[DistributionFile]] = {pin.name: [] for pin in pins}
        for pin in filter(markers.requires_package, pins):
            files[pin.name] += self._locate_files(pin)
        url = get_build_index(self._job, files).as_uri()
        index = {"url": url, "default": not self._is_search_allowed}
        self._settings["index"] = [index, *self._settings.get("index", [])]
        self._has_build_index = True

    def _locate_files(self, pin: Pin) -> list[DistributionFile]:
        """Return the files of `pin`, with the mirror's URLs if it is from the default index."""
        if not (self.mirror and pin.index):
            return list(pin.files)
        try:
            urls = self.mirror.list_file_urls(pin.name, self._job.spec.setup_timeout)
        except OSError as error:
            raise TransientSetupError(
                f"cannot list the files of {pin.name} on {get_host(self.mirror.url)}: {error}",
                "check the mirror's URL and credentials, or set `vendor = true`",
            ) from None
        files = (file for file in pin.files if file.filename in urls)
        return [replace(file, url=remove_login(urls[file.filename])) for file in files]

    def _write_config(self) -> Path:
        ignored_prefixes: tuple[str, ...] = () if self._is_building else _SEARCH_SETTING_PREFIXES
        # A mirror may not provide upload times, and then uv would exclude all of its files.
        if self.mirror:
            ignored_prefixes += ("exclude-newer",)
        settings = {
            key: value
            for key, value in self._settings.items()
            if not key.startswith(ignored_prefixes)
        }
        if self.mirror and not self._is_search_allowed:
            # uv does not search an explicit index, but does send its credentials to its host.
            url = remove_login(self.mirror.url)
            mirror_index = {"name": self.mirror.name, "url": url, "explicit": True}
            settings["index"] = [mirror_index, *settings["index"]]
        return write_toml(self.temporary_directory / "uv.toml", settings)

    def _create_env(self, config_file: Path, extra_env: Mapping[str, str]) -> dict[str, str]:
        default_cache = str(self._job.cache_directory / cache.UV_CACHE_DIRECTORY)
        env = {"UV_CACHE_DIR": default_cache}
        for name, value in os.environ.items():
            if _ALLOWED_ENV_VARS.fullmatch(name) or not _BLOCKED_ENV_VARS.match(name):
                env[name] = value
        env = {**get_ca_variables(self._executable), **env}
        if self.mirror and self._is_search_allowed:
            env["UV_DEFAULT_INDEX"] = f"{self.mirror.name}={self.mirror.url}"
        elif self.mirror:
            env |= self.mirror.get_login_env()
        env |= {
            "UV_CONFIG_FILE": str(config_file),
            "UV_PYTHON_DOWNLOADS": "never",
            "UV_PREVIEW_FEATURES": "pylock,extra-build-dependencies",
            "NO_COLOR": "1",
            **self._build_env,
            **extra_env,
        }
        # A job can modify uv's cache through a hard link, and rayjob may clear only its own cache.
        env["UV_LINK_MODE"] = "hardlink" if env["UV_CACHE_DIR"] == default_cache else "copy"
        return env


def compute_build_key(
    job: JobContext, environment: Environment, env_vars: Mapping[str, str]
) -> str:
    """Return a hash of all the inputs of a build, other than its source and the node."""
    settings = _format_toml(dict(environment.uv_settings))
    wheel_hashes = [job.uploads.files[path].sha256 for path in environment.build_wheels]
    return cache.compute_key(settings, wheel_hashes, environment.build_pins, dict(env_vars))


def find_installed_uv() -> str | None:
    """Return the path of the node's own uv, if it is recent enough."""
    path = shutil.which("uv")
    return path if path and _get_version(path) >= _MINIMUM_VERSION else None


def get_ca_variables(executable: str) -> dict[str, str]:
    """Return defaults with which uv trusts the system's CAs, as a project's `system-certs` does."""
    if "UV_SYSTEM_CERTS" in os.environ:
        return {}
    if _get_version(executable) >= _CA_STORE_VERSION:
        return {"UV_TLS_CA_STORE": "system,bundled"}
    # An earlier uv uses only one store, and some images have no system store.
    paths = list_system_ca_paths()
    return {"SSL_CERT_FILE": paths[0]} if paths and not list_custom_ca_paths() else {}


@lru_cache
def _get_version(executable: str) -> tuple[int, ...]:
    with suppress(OSError, subprocess.SubprocessError):
        output = subprocess.check_output([executable, "--version"], text=True, timeout=10)
        return tuple(map(int, re.findall(r"\d+", output)[:2]))
    return ()


def write_toml(path: Path, table: Mapping[str, object]) -> Path:
    """Write `table` to `path`, and return `path`. Nodes have no library that writes TOML."""
    lines = (f"{key} = {_format_toml(value)}\n" for key, value in table.items())
    path.write_text("".join(lines), "utf-8")
    return path


def _format_toml(value: object) -> str:
    if isinstance(value, dict):
        items = (f"{_format_toml(key)} = {_format_toml(item)}" for key, item in value.items())
        return "{" + ", ".join(items) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_format_toml, value)) + "]"
    return json.dumps(value, ensure_ascii=False)


def get_pinned_uv(job: JobContext, pin: Pin | None) -> str:
    """Return the path of the uv that the bundle pins, adding it to the cache if necessary."""
    wheel = MarkerEnvironment.from_current_interpreter().select_file(pin) if pin else None
    if wheel is None:
        raise SetupError(
            "the node has no recent uv, and the bundle pins none for its platform",
            "install uv on the node, or set `python-platform` and build with access to an index",
        )
    image = find_image(job)
    if image and image.get_uv_path(wheel).exists():
        return str(image.get_uv_path(wheel))

    def extract_executable(directory: Path) -> None:
        data = job.uploads.read_file(wheel.path) if wheel.path else _download_uv(job, wheel)
        if hashlib.sha256(data).hexdigest() != wheel.hashes["sha256"]:
            raise SetupError(f"{wheel.filename} does not have its pinned hash", "build again")
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            member = next(name for name in archive.namelist() if name.endswith("/scripts/uv"))
            (directory / "uv").write_bytes(archive.read(member))
        (directory / "uv").chmod(0o755)

    entry = cache.get_or_create_entry(job, cache.TOOLS, wheel.hashes["sha256"], extract_executable)
    return str(entry / "uv")


def _download_uv(job: JobContext, wheel: DistributionFile) -> bytes:
    timeout = job.spec.setup_timeout
    mirror = Mirror.from_env()
    url = mirror.url if mirror else wheel.url or ""
    log_message(f"fetching uv from {get_host(url)}")
    try:
        if not mirror:
            return fetch_url(url, timeout).body
        file_url = mirror.list_file_urls("uv", timeout).get(wheel.filename)
        if not file_url:
            raise FileNotFoundError(f"it does not list {wheel.filename}")
        return mirror.fetch_url(file_url, timeout).body
    except OSError as error:
        raise TransientSetupError(
            f"cannot fetch uv from {get_host(url)}: {error}",
            "check the mirror's URL, login and certificates, or set `vendor = true`"
            if mirror
            else "for nodes with no index set `vendor = true`; for a mirror set UV_DEFAULT_INDEX",
        ) from None
