"""Selects the cluster, from flags, environment variables and `default-cluster`."""

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rayjob.config.layers import LOCAL_CLUSTER, ConfigSources, Layers
from rayjob.config.shared_files import find_shared_files
from rayjob.config.validation import suggest_choice
from rayjob.errors import ConfigError

if TYPE_CHECKING:
    from rayjob.config.loader import Request

_ENDPOINT_KEYS = {"address", "port-forward"}


@dataclass(frozen=True)
class ClusterSelection:
    """A cluster, by name or else by address, and the flag or setting that selected it."""

    name: str | None
    reason: str
    address: str | None = None


def select_cluster(
    request: "Request", sources: ConfigSources, shared_sources: ConfigSources
) -> ClusterSelection | None:
    """Select a cluster of the project's `sources`, or of the configuration files."""
    if request.address:
        return ClusterSelection(None, "--address", request.address)
    selection = _select_for_project(request.cluster, sources, shared_sources)
    if not request.reads_shared_files:
        return selection  # A file that was not read may define the name.

    defined_names = {*sources.clusters, *shared_sources.clusters, LOCAL_CLUSTER}
    remote_names = defined_names - {LOCAL_CLUSTER}
    if not selection and shared_sources.default_cluster:
        selection = ClusterSelection(shared_sources.default_cluster, shared_sources.default_reason)
    elif not selection and len(remote_names) == 1:
        selection = ClusterSelection(remote_names.pop(), "the only one")
    if selection and selection.name and selection.name not in defined_names:
        paths = ", ".join(map(str, find_shared_files())) or "~/.config/rayjob/config.toml"
        raise ConfigError(
            f"{selection.reason} names the cluster `{selection.name}`, which is not defined "
            f"in the project or in {paths}",
            suggest_choice(selection.name, sorted(defined_names)),
        )
    return selection


def _select_for_project(
    name_flag: str | None, sources: ConfigSources, shared_sources: ConfigSources
) -> ClusterSelection | None:
    """Apply everything that takes precedence over the default of the configuration files."""
    ray_address = _read_ray_address()
    default_name = sources.default_cluster
    if ray_address and default_name == LOCAL_CLUSTER:
        default_name = None
    candidates = [
        (name_flag, "--cluster"),
        (os.environ.get("RAYJOB_CLUSTER"), "$RAYJOB_CLUSTER"),
        (default_name, sources.default_reason),
    ]
    # A table that only adds settings to a shared cluster does not make that one the default.
    remote_names = [
        name
        for name, layers in sources.clusters.items()
        if name != LOCAL_CLUSTER
        and (name not in shared_sources.clusters or _ENDPOINT_KEYS & Layers(layers).values.keys())
    ]
    if len(remote_names) == 1 and not sources.default_cluster:
        candidates.append((remote_names[0], "the only one"))
    selections = (ClusterSelection(name, reason) for name, reason in candidates if name)
    return next(selections, ray_address)


def _read_ray_address() -> ClusterSelection | None:
    """Select the cluster that Ray's own environment variables refer to."""
    for variable in ("RAY_API_SERVER_ADDRESS", "RAY_ADDRESS"):
        if os.environ.get(variable):
            return ClusterSelection(None, f"${variable}", os.environ[variable])
    return None
