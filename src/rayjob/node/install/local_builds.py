"""Builds the git and path packages that the bundle leaves to the node, and caches their wheels."""

from __future__ import annotations

import os
import shutil
import sys
import zipfile
from collections.abc import Mapping
from pathlib import Path

from ...protocol.environment import VERSION_ENV_VARS, Environment, LocalPackage, SourceArchive
from .. import cache
from ..context import JobContext
from ..errors import SetupError, log_message
from . import build_inputs
from .editable import GENERATED_DIRECTORY
from .editable_build import build_editable
from .uv import UvRunner


class LocalPackageBuilder:
    """Builds packages for the virtual environment `venv`."""

    def __init__(self, job: JobContext, environment: Environment, uv: UvRunner, venv: Path) -> None:
        self._job = job
        self._environment = environment
        self._uv = uv
        self._venv = venv
        self._python = venv / "bin/python"

    def get_wheel(self, package: LocalPackage) -> Path:
        """Return the wheel to install for `package`, from the cache if possible."""
        if package.directory is None:
            return self._get_or_build_wheel(package)
        return self._get_or_build_editable(package, package.directory)

    def _is_isolated(self, package: LocalPackage) -> bool:
        return not self._environment.is_uv_setting_enabled("no-build-isolation", package.name)

    def _get_or_build_wheel(self, package: LocalPackage) -> Path:
        source = package.source
        if source is None:
            raise SetupError(
                f"{package.wheel} is not compatible with this node",
                f"remove {package.name} from `build-locally`",
            )
        source_hash = self._job.uploads.files[source.path].sha256
        key = self._compute_build_key(package, source_hash, source.subdirectory)
        entry = cache.get_or_create_entry(
            self._job, cache.WHEELS, key, lambda path: self._build_wheel(package, source, path)
        )
        return next(entry.glob("*.whl"))

    def _get_or_build_editable(self, package: LocalPackage, prefix: str) -> Path:
        """Return an editable wheel of `package`, and store the files that its build generated."""

        def build(output_directory: Path) -> None:
            build_editable(self._job, self._uv, package, self._python, output_directory)

        entry = build_inputs.get_current_entry(
            self._job,
            self._compute_build_key(package, prefix),
            lambda key: cache.get_or_create_entry(self._job, cache.WHEELS, key, build),
        )
        build_inputs.record_inputs(self._job, self._venv, build_inputs.read_inputs(entry))
        generated = entry / GENERATED_DIRECTORY
        shutil.copytree(generated, self._venv / GENERATED_DIRECTORY, dirs_exist_ok=True)
        return next(entry.glob("*.whl"))

    def _compute_build_key(self, package: LocalPackage, *source_ids: str) -> str:
        # A build without isolation depends on the environment, whose name is KEY-RANDOM.
        environment_key = self._venv.name.partition("-")[0]
        return cache.compute_key(
            (package.name, package.version, package.build_key, *source_ids),
            sys.version if self._is_isolated(package) else environment_key,
            self._uv.build_key,
        )

    def _build_wheel(
        self, package: LocalPackage, source: SourceArchive, output_directory: Path
    ) -> None:
        log_message(f"building {package.name} on {self._job.node_name}")
        archive_path = self._uv.temporary_directory / "source.zip"
        source_tree = self._uv.temporary_directory / "source"
        self._job.uploads.extract_file(source.path, archive_path)
        _unzip_with_modes(archive_path, source_tree)

        # `uv build` 0.14 ignores `config-settings-package` and `extra-build-variables`, which
        # `uv sync` applies. They are passed as options and environment variables instead.
        settings = self._environment.uv_settings
        config_settings = settings.get("config-settings-package", {}).get(package.name, {})
        build_variables = settings.get("extra-build-variables", {}).get(package.name, {})
        # The source has no git history, from which many backends take the version.
        version_variables = dict.fromkeys(VERSION_ENV_VARS, package.version or "0")

        arguments: list[str | Path] = ["build", "--wheel", "--no-sources", "--no-create-gitignore"]
        arguments += _format_config_settings(config_settings)
        if not self._is_isolated(package):
            arguments.append("--no-build-isolation")
        arguments += ["--python", self._python, "--out-dir", output_directory]
        arguments.append(source_tree / source.subdirectory)
        self._uv.run(
            arguments,
            f"building {package.name}",
            "install the compiler and libraries that the message above names on the nodes",
            extra_env={**version_variables, **build_variables, "RAYJOB_NESTED": "1"},
        )
        shutil.rmtree(source_tree)


def _format_config_settings(config_settings: Mapping[str, object]) -> list[str]:
    options = []
    for key, value in config_settings.items():
        values = value if isinstance(value, list) else [value]
        options += [f"--config-setting={key}={item}" for item in values]
    return options


def _unzip_with_modes(archive_path: Path, output_directory: Path) -> None:
    """Extract a zip archive, and restore the executable bits, which `zipfile` ignores."""
    with zipfile.ZipFile(archive_path) as archive:
        for member in archive.infolist():
            path = archive.extract(member, output_directory)
            mode = member.external_attr >> 16
            if mode & 0o100:
                os.chmod(path, 0o755)
