"""Collects the secrets that a job's settings name."""

import os
import posixpath
import re
from dataclasses import dataclass, field
from pathlib import Path

from rayjob.bundle.blob import Blob
from rayjob.bundle.limits import enforce_size_limit
from rayjob.config.command import validate_exec_size
from rayjob.config.loader import Config
from rayjob.config.model import get_source_and_target
from rayjob.config.readers import read_env_file
from rayjob.errors import ConfigError

_MAX_SECRET_FILES_BYTES = 10 * 10**6
# A job's processes start through `sh`, which drops a variable whose name has such a character.
_INVALID_NAME_CHARACTER = re.compile(r"\W", re.ASCII)


@dataclass(frozen=True)
class Secrets:
    values: dict[str, str] = field(default_factory=dict, repr=False)
    """Environment variables by name."""
    files: dict[str, Blob] = field(default_factory=dict, repr=False)
    """Files by their path in the job's project directory."""

    @property
    def names(self) -> list[str]:
        return [*self.values, *self.files]


def collect_secrets(config: Config) -> Secrets:
    """Read `secrets`, `env-file` and `secret-files`.

    Also validate the size of the command and its environment, to which the secrets contribute.
    """
    values = _collect_variables(config)
    validate_exec_size(config.settings.command, {**config.settings.env, **values})
    return Secrets(values, _collect_files(config))


def _collect_variables(config: Config) -> dict[str, str]:
    env_file_values = _read_env_files(config)
    values = {
        name: value for name, value in env_file_values.items() if name not in config.settings.env
    }

    for layer, entry in config.layers.iter_items("secrets"):
        name = entry.removesuffix("?")
        is_optional = entry.endswith("?")
        # An empty value counts as unset, because CI systems pass a missing secret that way.
        value = os.environ.get(name) or env_file_values.get(name)
        if value:
            values[name] = value
        elif not is_optional:
            raise ConfigError(
                f"the secret {name} ({layer.origin}) is not set here",
                f'export {name}, or write "{name}?" to make it optional',
            )
    return values


def _read_env_files(config: Config) -> dict[str, str]:
    settings = config.settings
    environment = {**os.environ, **settings.env}
    # The submitter's own value may be a personal credential, so it is sent only on request.
    requested_names = {*settings.env, *(entry.removesuffix("?") for entry in settings.secrets)}
    values: dict[str, str] = {}
    for path in reversed(config.env_files):
        protected_names = os.environ.keys() - requested_names - values.keys()
        values = read_env_file(path, environment, protected_names) | values
        for name in filter(_INVALID_NAME_CHARACTER.search, values):
            raise ConfigError(
                f"{path} sets `{name}`, but a job's variable names may have only letters, "
                "digits and underscores",
                f"rename it to {_INVALID_NAME_CHARACTER.sub('_', name)}, or pass it as an argument",
            )
    return values


def _collect_files(config: Config) -> dict[str, Blob]:
    paths_by_target = {}
    for layer, item in config.layers.iter_items("secret-files"):
        source, target = get_source_and_target(item)
        source_path = layer.base_directory / os.path.expanduser(source)
        if not source_path.exists():
            raise ConfigError(
                f"{layer.origin}: {source_path} in `secret-files` does not exist",
                "create it, or fix the path",
            )
        for path in filter(Path.is_file, [source_path, *source_path.rglob("*")]):
            relative_path = path.relative_to(source_path).as_posix()
            paths_by_target[posixpath.normpath(f"{target}/{relative_path}")] = path

    sizes = {target: path.stat().st_size for target, path in paths_by_target.items()}
    fix = "keep data in storage; send only its key"
    enforce_size_limit(_MAX_SECRET_FILES_BYTES, sizes, "`secret-files`", fix)
    return {target: Blob.from_bytes(path.read_bytes()) for target, path in paths_by_target.items()}
