"""Loads the config of a submission, and checks that a prebuilt bundle is right for it."""

import json
import posixpath
import re
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path

from rayjob.bundle.files.redaction import REDACTION_MARKER
from rayjob.bundle.model import Bundle
from rayjob.bundle.settings import (
    SettingDigests,
    SettingValues,
    StoredSettings,
    compute_digests,
    get_built_items,
    get_script_path,
    merge_run_settings,
)
from rayjob.config.address import normalize_address
from rayjob.config.cluster_selection import ClusterSelection
from rayjob.config.command import is_command_suffix
from rayjob.config.layers import LOCK_SPECIFIC_KEYS, ConfigSources, Layer
from rayjob.config.loader import Config, Request, load_config
from rayjob.config.project import Pyproject, canonicalize_name, has_script_header
from rayjob.config.readers import parse_toml
from rayjob.errors import ConfigError
from rayjob.progress import log
from rayjob.protocol.uploads import FILES_PREFIX

# A submission compares these with the versions that the cluster reports, not with its settings.
_VERSION_KEYS = {"ray-version", "python-version"}
# On another cluster, these settings either install the same packages or fail.
_PORTABLE_KEYS = {"vendor", "build-on-node", "python-platform"}
_MISPLACED_PORT = re.compile(r"^(http://[^/]+)(/.*)(:8265)$")


def load_submit_config(request: Request, bundle: Bundle | None) -> Config:
    """Load the config of one submission, from `bundle` if there is one, else from the project.

    Raise ConfigError if a setting that the job would use was stored without its credentials.
    """
    if bundle is None:
        return replace(load_config(request), has_transient_flags=True)
    config = load_bundle_config(request, bundle)
    for key, value in config.layers.values.items():
        if REDACTION_MARKER in repr(value):
            fix = "give the whole command after `--`" if key == "entrypoint" else "give it again"
            raise ConfigError(
                f"`{key}` contained a URL's credentials, which the bundle does not store",
                f"{fix}, or move the credentials to `secrets` and build the bundle again",
            )
    return config


def load_bundle_config(request: Request, bundle: Bundle) -> Config:
    """Apply `request` to the settings that `bundle` stores.

    Raise ConfigError if `request` or the selected cluster needs a differently built bundle.
    """
    stored = bundle.settings
    if not request.argv or is_command_suffix(request.argv):
        request = replace(request, job=request.job or stored.job)
    config = load_config(request, partial(_create_bundle_sources, bundle, request))

    # The current directory has a counterpart in the bundle only inside the bundle's own project.
    project = config.optional_project
    is_unrelated = project and (project.member.name != stored.project_name or stored.script)
    if is_unrelated and not request.working_dir:
        config = replace(config, start_directory="")

    _validate_overrides(config, stored)
    if config.optional_cluster:
        _validate_cluster(config, bundle)
    if config.uv_run.is_script and config.uv_run.target:
        _validate_script(get_script_path(config), bundle)
    return config


def _create_bundle_sources(
    bundle: Bundle, request: Request, directory: Path, cluster: ClusterSelection | None
) -> ConfigSources:
    stored = bundle.settings

    def create_layers(values: SettingValues) -> list[Layer]:
        return [Layer(values, "the bundle", directory)]

    # An entrypoint that was passed to the build does not override that of another named job.
    flags = dict(stored.flags)
    if request.job != stored.job and "entrypoint" in stored.jobs.get(request.job or "", {}):
        flags.pop("entrypoint", None)
    cluster_layers = []
    if cluster and _is_build_cluster(bundle, request, cluster):
        cluster_layers = create_layers(stored.cluster_run_settings)
    return ConfigSources(
        base=create_layers(stored.run_settings),
        jobs={name: create_layers(values) for name, values in stored.jobs.items()},
        stored_cluster=cluster_layers,
        stored_flags=create_layers(flags),
    )


def _is_build_cluster(bundle: Bundle, request: Request, cluster: ClusterSelection) -> bool:
    """Return whether `cluster` is the one that the bundle was built for."""
    stored = bundle.settings
    if stored.is_format_1:
        return bool(request.address) and request.cluster in _list_format_1_clusters(bundle)
    name = cluster.name or request.cluster
    if name:
        return name == stored.cluster
    if not stored.address or not cluster.address:
        return False
    # rayjob 0.2.0 stored the address `head/ray` as `http://head/ray:8265`, and kept a query.
    stored_address = normalize_address(_MISPLACED_PORT.sub(r"\1\3\2", stored.address))
    return normalize_address(cluster.address) == stored_address


def _list_format_1_clusters(bundle: Bundle) -> list[str]:
    """Return the clusters whose tables in the bundle's files give its stored cluster settings.

    A format 1 bundle does not record the name of its cluster.
    """
    workdir = Path("/", bundle.manifest.workdir)
    layers_by_cluster: dict[str, list[Layer]] = {}
    for directory in (*reversed(workdir.parents), workdir):
        entry_path = posixpath.normpath(f"{FILES_PREFIX}{directory}/pyproject.toml")
        if entry_path in bundle.entries:
            text = bundle.entries[entry_path].read().decode("utf-8-sig", errors="replace")
            pyproject = Pyproject(directory, parse_toml(text, Path(entry_path)))
            for name, values in pyproject.get_table("tool", "rayjob", "clusters").items():
                layers_by_cluster.setdefault(name, []).append(Layer(values, entry_path, directory))
    return [
        name
        for name, layers in layers_by_cluster.items()
        if _is_redacted_from(bundle.settings, merge_run_settings(layers, workdir))
    ]


def _is_redacted_from(stored: StoredSettings, values: SettingValues) -> bool:
    """Return whether a cluster table's `values` are the stored ones, apart from credentials.

    Redaction moves an `env` variable with credentials to `secrets`, but leaves it in the table.
    """
    stored_secrets = stored.cluster_run_settings.get("secrets", [])
    moved_names = [name for name in values.get("env", {}) if name in stored_secrets]
    if moved_names:
        env = {name: value for name, value in values["env"].items() if name not in moved_names}
        values = {**values, "env": env, "secrets": [*values.get("secrets", []), *moved_names]}
    stored_json = json.dumps(stored.cluster_run_settings, sort_keys=True, default=str)
    stored_json = stored_json.replace(REDACTION_MARKER, "")
    return json.dumps(values, sort_keys=True, default=str) == stored_json


def _validate_overrides(config: Config, stored: StoredSettings) -> None:
    """Reject flags that request a different package or different bundle settings."""
    package = config.uv_run.package
    if package and canonicalize_name(package) != stored.project_name:
        raise ConfigError(
            f"the bundle was built for the package {stored.project_name}, "
            f"but the command requests {package}",
            f"build one with: rayjob build --package {package}",
        )
    build_digests = stored.build_digests
    for key, requested_items in compute_digests(config.overrides).items():
        if build_digests is None or set(requested_items) != get_built_items(build_digests, key):
            raise ConfigError(
                f"`{key}` cannot change a bundle that is built already",
                "build it with that setting",
            )


def _validate_cluster(config: Config, bundle: Bundle) -> None:
    """Compare the selected cluster's settings with those that the bundle was built with."""
    stored = bundle.settings
    name = config.cluster.name
    local_layers = config.sources.clusters.get(name or "", [])
    is_build_cluster = _is_build_cluster(bundle, config.request, config.cluster)

    ignored_keys = set(_VERSION_KEYS)
    if stored.script:
        # A script does not inherit these from the project's cluster table.
        ignored_keys |= LOCK_SPECIFIC_KEYS - stored.cluster_build_digests.keys()
    cluster_digests = compute_digests([*config.shared_cluster_layers, *local_layers])
    if is_build_cluster and not local_layers:
        # The project's table is absent, so only a change in a configuration file counts.
        cluster_digests = dict(cluster_digests) | {
            key: items
            for key, items in stored.cluster_build_digests.items()
            if cluster_digests.get(key) == stored.shared_build_digests.get(key)
        }
    required = {key: items for key, items in cluster_digests.items() if key not in ignored_keys}

    if stored.build_digests is None:
        _validate_format_1_cluster(config, bundle, required)
    else:
        _validate_build_settings(stored, stored.build_digests, required, name)

    if stored.cluster_run_settings and not local_layers and not is_build_cluster:
        _warn_about_cluster_settings(bundle)


def _validate_format_1_cluster(config: Config, bundle: Bundle, required: SettingDigests) -> None:
    """Reject a cluster that a format 1 bundle cannot be shown to be right for."""
    request = config.request
    name = config.cluster.name or request.cluster
    fix = f"build it again: rayjob build --cluster {name}"
    unverified_keys = sorted(required.keys() - _PORTABLE_KEYS)
    if unverified_keys:
        raise ConfigError(
            f"the cluster {name} requires {_format_keys(unverified_keys)}, and a format 1 bundle "
            "does not record the settings that it was built with",
            fix,
        )
    if required:
        message = "the bundle does not record whether it was built with %s's %s"
        log.warning(message, name, _format_keys(required))

    cluster_settings = bundle.settings.cluster_run_settings
    if cluster_settings and request.cluster and request.address:
        build_clusters = _list_format_1_clusters(bundle)
        if name not in build_clusters:
            raise ConfigError(
                f"the format 1 bundle stores {_format_keys(cluster_settings)} of "
                f"{_describe_clusters(build_clusters)}, but --cluster names {name}",
                f"{fix}; or pass only --address, to run it without those settings",
            )


def _validate_build_settings(
    stored: StoredSettings,
    build_digests: SettingDigests,
    required: SettingDigests,
    cluster_name: str | None,
) -> None:
    """Require the bundle to have the `required` settings, and none specific to another cluster."""
    cluster_flag = f"--cluster {cluster_name}" if cluster_name else "--address URL"
    fix = f"build one for it: rayjob build {cluster_flag}"
    for key in sorted({*required, *stored.cluster_build_digests} - _VERSION_KEYS):
        if required.get(key) == stored.cluster_build_digests.get(key):
            continue
        built_items = get_built_items(build_digests, key)
        required_items = set(required.get(key, ()))

        requires_empty = key in required and not required_items
        if required_items - built_items or (requires_empty and built_items):
            raise ConfigError(
                f"the bundle was not built with the `{key}` that the cluster {cluster_name} "
                "requires",
                fix,
            )

        build_cluster_items = built_items.intersection(stored.cluster_build_digests.get(key, ()))
        if key not in _PORTABLE_KEYS and build_cluster_items - required_items:
            if not cluster_name:
                fix += f"; if it is {stored.cluster}, add --cluster {stored.cluster}"
            raise ConfigError(
                f"the bundle was built with the `{key}` of the cluster {stored.cluster}, "
                "which is not the selected cluster",
                fix,
            )


def _warn_about_cluster_settings(bundle: Bundle) -> None:
    stored = bundle.settings
    names = [stored.cluster] if stored.cluster else _list_format_1_clusters(bundle)
    keys = _format_keys(stored.cluster_run_settings)
    message = f"the bundle stores {keys} of {_describe_clusters(names)}; not applied"
    if names:
        message += f". If this is that cluster, pass --cluster {names[0]} --address URL"
    log.warning("%s", message)


def _describe_clusters(names: list[str]) -> str:
    return f"the cluster {' or '.join(names)}" if names else "an unknown cluster"


def _format_keys(keys: Iterable[str]) -> str:
    return ", ".join(f"`{key}`" for key in keys)


def _validate_script(script_path: str, bundle: Bundle) -> None:
    """Reject a PEP 723 script other than the one that the bundle was built from."""
    entry_path = posixpath.normpath(f"{FILES_PREFIX}{bundle.manifest.workdir}/{script_path}")
    blob = bundle.entries.get(entry_path)
    if blob and script_path != bundle.settings.script and has_script_header(blob.read()):
        raise ConfigError(
            f"{script_path} has a `# /// script` header, "
            "but the bundle was not built with its dependencies",
            f"build one for it: rayjob build {script_path}",
        )
