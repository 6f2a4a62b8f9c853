"""The data that the history stores for one job."""

import json
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal

from rayjob.bundle import archive
from rayjob.bundle.blob import Blob
from rayjob.bundle.files.redaction import find_url_secrets
from rayjob.bundle.format_1 import redact_bundle
from rayjob.bundle.model import Bundle, Manifest
from rayjob.config.layers import Layer, merge_values
from rayjob.config.loader import Config
from rayjob.config.model import ConnectionSettings
from rayjob.errors import ConfigError, remove_credentials
from rayjob.job.plan import Plan
from rayjob.protocol import codec
from rayjob.protocol.codec import Key
from rayjob.protocol.environment import Environment

FORMAT_VERSION = 2
PASSWORD_MARKER = " (password not kept)"
"""The suffix of a stored string from which a URL's credentials were removed."""
EXTRA_FILES_PREFIX = "beside/"
"""The path prefix of project files that a checkout needs, but that are not in the bundle."""

_PATH_SETTINGS = ("token-file", "verify")
_EXCLUDING_KEYS = ("exclude", "project-files", "secrets", "secret-files", "env-file")
"""The settings that keep a file or a value out of a bundle."""

LayerRole = Literal["project", "cluster", "job", "flags"]


@dataclass(frozen=True)
class RecordedLayer:
    """One layer of a job's settings, without the command and the connection settings."""

    role: Annotated[LayerRole, Key("role")]
    values: Annotated[Mapping[str, Any], Key("values")]
    base_directory: Annotated[str, Key("folder")] = "."
    """The base of the relative paths in `values`, itself relative to the project directory."""

    def to_layer(self, origin: str, project_directory: Path) -> Layer:
        base_directory = Path(os.path.normpath(project_directory / self.base_directory))
        return Layer(self.values, origin, base_directory)


@dataclass(frozen=True)
class SubmissionRecord:
    """The plan and settings of a submitted job, and the hashes of its bundle's contents."""

    plan: Annotated[Plan, Key("plan")]
    project_directory: Annotated[str, Key("folder")]
    """An absolute path on the submitter's machine."""
    layers: Annotated[tuple[RecordedLayer, ...], Key("layers")] = ()
    """Not merged, so that a rerun on another cluster can replace only the cluster's layers."""
    job: Annotated[str | None, Key("job")] = None
    cluster: Annotated[str | None, Key("cluster")] = None
    connection: Annotated[Mapping[str, Any], Key("connection")] = field(default_factory=dict)
    description_hash: Annotated[str, Key("description")] = ""
    """The SHA-256 of the serialized `BundleDescription`."""
    listing_hashes: Annotated[tuple[str, ...], Key("listings")] = ()

    @property
    def settings(self) -> dict[str, Any]:
        """The values of all layers, merged."""
        merged: dict[str, Any] = {}
        for layer in self.layers:
            merged = merge_values(merged, layer.values)
        return merged

    def dumps(self) -> bytes:
        """Serialize the record as JSON, without the credentials in any URL."""
        fields = codec.to_plain(self)
        fields = _redact_passwords(fields, find_url_secrets(fields))
        return json.dumps({"format": FORMAT_VERSION, **fields}).encode()

    @classmethod
    def loads(cls, data: bytes) -> "SubmissionRecord":
        """Parse a record. Raise ValueError if it is damaged, ConfigError if its format is newer."""
        fields = json.loads(data)
        if not isinstance(fields, dict) or not isinstance(fields.get("format"), int):
            raise ValueError("its record has no format version")
        if fields["format"] > FORMAT_VERSION:
            raise ConfigError(
                f"the job was recorded in the newer history format {fields['format']}; "
                f"this rayjob reads format {FORMAT_VERSION}",
                "use the rayjob release that submitted it, or a later one",
            )
        return codec.from_plain(cls, fields)


@dataclass(frozen=True)
class BundleDescription:
    """A bundle without its entries."""

    manifest: Annotated[Manifest, Key("manifest")]
    environment: Annotated[Environment, Key("environment")]
    environments: Annotated[Mapping[str, Environment], Key("environments")] = field(
        default_factory=dict
    )


@dataclass(frozen=True)
class HistoryEntry:
    """A recorded job whose contents have been read and verified."""

    record: SubmissionRecord
    bundle: Bundle
    extra_files: Mapping[str, Blob]
    """Each path starts with `EXTRA_FILES_PREFIX`."""
    is_from_current_user: bool = False

    @property
    def id(self) -> str:
        return self.record.plan.id


def create_record(config: Config, plan: Plan) -> SubmissionRecord:
    """Return the record of a submission. Its content hashes are set once those are stored."""
    sources = config.sources
    layers_by_role: dict[LayerRole, list[Layer]] = {
        "project": sources.base,
        "cluster": config.cluster_layers,
        "job": [*sources.jobs.get(config.job or "", []), *sources.stored_flags],
        "flags": [*config.overrides, *config.forced_layers],
    }
    recorded_layers = [
        _record_layer(layer, role, config.directory)
        for role, layers in layers_by_role.items()
        for layer in layers
    ]
    return SubmissionRecord(
        plan=plan,
        project_directory=str(config.directory),
        layers=tuple(layer for layer in recorded_layers if layer.values),
        job=config.job,
        cluster=config.cluster_name,
        connection=_record_connection(config),
    )


def apply_recorded_exclusions(config: Config, record: SubmissionRecord) -> Config:
    """Add to `config` what the flags, job table and cluster of `record` kept out of its bundle."""
    origin = f"the settings of {record.plan.id}"
    layers = [
        layer.to_layer(origin, config.directory).select_keys(_EXCLUDING_KEYS)
        for layer in record.layers
        if layer.role != "project"
    ]
    return replace(config, overrides=[*config.overrides, *layers])


def serialize_description(bundle: Bundle) -> Blob:
    description = BundleDescription(bundle.manifest, bundle.environment, bundle.environments)
    return Blob.from_bytes(codec.dumps(description))


def assemble_entry(
    record: SubmissionRecord, description_blob: Blob, blobs: Mapping[str, Blob]
) -> HistoryEntry:
    """Rebuild a job from its stored parts. Raise ValueError if a path is unsafe or missing."""
    description = codec.loads(BundleDescription, description_blob.read())
    manifest = description.manifest
    archive.validate_relative_paths(blobs)
    manifest.validate_paths(blobs)
    extra_files = {
        path: blob for path, blob in blobs.items() if path.startswith(EXTRA_FILES_PREFIX)
    }
    bundle_entries = {path: blob for path, blob in blobs.items() if path not in extra_files}
    for environment in (description.environment, *description.environments.values()):
        archive.validate_environment_paths(environment, bundle_entries)
    bundle = Bundle(manifest, description.environment, bundle_entries, description.environments)
    return HistoryEntry(record, redact_bundle(bundle), extra_files)


def _record_layer(layer: Layer, role: LayerRole, project_directory: Path) -> RecordedLayer:
    excluded_keys = {*ConnectionSettings.get_keys(), "entrypoint"}
    if role == "flags":
        # `--no-wait` applies to one command line, and not to its reruns.
        excluded_keys.add("wait")
    values = {key: value for key, value in layer.values.items() if key not in excluded_keys}
    json_values = json.loads(json.dumps(values, default=str))
    base_directory = os.path.relpath(layer.base_directory, project_directory)
    return RecordedLayer(role, json_values, base_directory)


def _record_connection(config: Config) -> dict[str, Any]:
    """Return the connection settings with absolute paths, and without those that may be secret."""
    recorded_keys = set(ConnectionSettings.get_keys()) - {"headers"}
    connection = {key: value for key, value in config.layers.values.items() if key in recorded_keys}
    for key in _PATH_SETTINGS:
        if isinstance(connection.get(key), str):
            connection[key] = str(config.layers.get_path(key))
    if config.settings.address:
        # rayjob never uses the query string, which may contain a token.
        connection["address"] = config.settings.address.partition("?")[0]
    return connection


def _redact_passwords(value: Any, tokens: Collection[str]) -> Any:
    """Remove URL credentials from every string in the JSON `value`, and mark those that change."""
    if isinstance(value, dict):
        return {
            _redact_passwords(key, tokens): _redact_passwords(item, tokens)
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [_redact_passwords(item, tokens) for item in value]
    if isinstance(value, str) and "://" in value:
        redacted = remove_credentials(value, tokens)
        if redacted != value:
            return redacted + PASSWORD_MARKER
    return value
