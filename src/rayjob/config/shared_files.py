"""The user's and the system's configuration files, whose clusters every project can use."""

import os
from pathlib import Path

from rayjob.config.address import identify_endpoint
from rayjob.config.layers import ConfigSources, Layer, Layers, create_layer
from rayjob.config.model import SharedSettings
from rayjob.config.readers import read_toml
from rayjob.config.validation import validate_settings
from rayjob.errors import ConfigError

_RELATIVE_PATH = "rayjob/config.toml"
_AUTHENTICATION_KEYS = {"token-env", "token-file", "headers", "verify"}


def read_shared_sources() -> ConfigSources:
    """Read the configuration files. The user's takes precedence over the system's."""
    base = []
    clusters: dict[str, list[Layer]] = {}
    default_cluster = None
    default_reason = ""
    for path in find_shared_files():
        table = read_toml(path)
        if "tool" in table:
            raise ConfigError(
                f"{path}: unknown table [tool]", "omit `tool.rayjob`, as in [clusters.NAME]"
            )
        settings = validate_settings(SharedSettings, table, str(path))
        if settings.required_version:
            values = {"required-version": settings.required_version}
            base.append(Layer(values, str(path), path.parent))
        for name, values in table.get("clusters", {}).items():
            layer = create_layer(values, f"{path} [clusters.{name}]", path.parent)
            clusters[name] = stack_cluster_layers(clusters.get(name, []), [layer])
        if settings.default_cluster:
            default_cluster = settings.default_cluster
            default_reason = f"default-cluster in {path}"
    return ConfigSources(base, {}, clusters, default_cluster, default_reason=default_reason)


def find_shared_files() -> list[Path]:
    """Return the files, lowest precedence first, from the directories in which uv has its own."""
    explicit_path = os.environ.get("RAYJOB_CONFIG")
    if explicit_path:
        path = Path(os.path.abspath(os.path.expanduser(explicit_path)))
        if not os.path.exists(path):
            raise ConfigError(
                f"RAYJOB_CONFIG names {path}, which does not exist", "fix or unset it"
            )
        return [path]
    system_files = _find_first_file(list_system_config_directories())
    return [*system_files, *_find_first_file([get_user_config_directory()])]


def get_user_config_directory() -> str:
    return os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")


def list_system_config_directories() -> list[str]:
    return [*(os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(":"), "/etc"]


def stack_cluster_layers(lower: list[Layer], higher: list[Layer]) -> list[Layer]:
    """Stack two definitions of a cluster. The credentials of one endpoint never go to another."""
    lower_endpoint = identify_endpoint(Layers(lower).values)
    if lower_endpoint and lower_endpoint != identify_endpoint(Layers([*lower, *higher]).values):
        lower = [layer.omit_keys(_AUTHENTICATION_KEYS) for layer in lower]
    return [*lower, *higher]


def _find_first_file(directories: list[str]) -> list[Path]:
    # The XDG specification ignores relative directories.
    paths = (Path(directory, _RELATIVE_PATH) for directory in filter(os.path.isabs, directories))
    first_path = next(filter(os.path.lexists, paths), None)
    return [first_path] if first_path else []
