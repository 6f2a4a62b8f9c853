"""The `[tool.rayjob]` settings as pydantic models.

Class docstrings and field descriptions are published by `rayjob config --schema`.
"""

from collections.abc import Callable
from pathlib import PurePosixPath
from typing import Any, Literal, cast

from pydantic import BaseModel, ConfigDict, Field, model_validator
from pydantic.json_schema import GenerateJsonSchema

from rayjob.config.command import split_command
from rayjob.config.value_types import (
    CommandLine,
    Duration,
    EnvironmentName,
    ModuleName,
    Name,
    NodePath,
    Port,
    PythonPlatform,
    PythonVersion,
    RayVersion,
    RelativePath,
    RequiredVersion,
    ResourceAmount,
    SecretName,
    Size,
    StoreUrl,
    Text,
    TimeoutSeconds,
    VariableName,
    parse_duration,
)


def get_source_and_target(item: str | dict[str, str]) -> tuple[str, str]:
    """Return the paths of an unparsed item of `additional-files` or `secret-files`."""
    if isinstance(item, dict):
        return item["source"], item["target"]
    is_external = item.startswith(("/", "~")) or ".." in item.split("/")
    target = PurePosixPath(item).name if is_external else item
    return item, target


def create_json_schema(model: type[BaseModel]) -> dict[str, Any]:
    return model.model_json_schema(schema_generator=_SchemaGenerator)


class _SchemaGenerator(GenerateJsonSchema):
    """Omits field titles, which only repeat the keys."""

    def field_title_should_be_set(self, schema: object) -> bool:
        return False


class UnknownKeyError(ValueError):
    """A table has a key that its model does not define."""

    def __init__(self, key: object, valid_keys: list[str]) -> None:
        super().__init__("unknown key")
        self.key = key
        self.valid_keys = valid_keys


class StrictModel(BaseModel):
    """An immutable table that coerces no types. The field `num_gpus` has the key `num-gpus`."""

    model_config = ConfigDict(
        alias_generator=lambda name: name.replace("_", "-"),
        # A command then builds validators only for the models that it uses.
        defer_build=True,
        extra="forbid",
        frozen=True,
        # An invalid value may be a secret.
        hide_input_in_errors=True,
        strict=True,
    )

    @classmethod
    def get_keys(cls) -> list[str]:
        # Older pydantic releases set `FieldInfo.alias` only when they build the validator.
        format_key = cast(Callable[[str], str], cls.model_config["alias_generator"])
        return [format_key(name) for name in cls.model_fields]

    def to_dict(self) -> dict[str, Any]:
        """Return every setting by its key, including defaults."""
        return self.model_dump(by_alias=True)

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, table: object) -> object:
        """Report the valid keys too, which `extra="forbid"` omits and a suggestion needs."""
        if isinstance(table, dict):
            valid_keys = cls.get_keys()
            for key in table:
                if key not in valid_keys:
                    raise UnknownKeyError(key, valid_keys)
        return table


class FileMapping(StrictModel):
    """A local file, directory or glob, and its path in the job's working directory."""

    source: Text
    target: RelativePath


class PortForward(StrictModel):
    """A Kubernetes service to reach through `port-forward`."""

    namespace: Name | None = None
    service: Name | None = None
    port: Port = 8265
    local_port: Port | None = None
    context: Text | None = None
    tool: Literal["kubectl", "oc"] | None = None


class EnvironmentSettings(StrictModel):
    """Another environment from the same lock, for the tasks that name it in RAYJOB_ENVIRONMENT."""

    package: Name | None = Field(
        default=None, description="The workspace member; by default the job's."
    )
    extras: list[str] = Field(default=[], description="Extras to take from the lock.")
    groups: list[Name] = Field(default=[], description="Dependency groups to take from the lock.")
    packages: list[Text] = Field(
        default=[], description="More requirements, as lines of a requirements file."
    )
    provided: list[Name] | bool | None = Field(
        default=None, description="Taken from the nodes; by default the job's."
    )


class BundleSettings(StrictModel):
    """The settings that determine a bundle's contents."""

    extras: list[str] = Field(
        default=[], description='Extras to take from the lock; "member[extra]" for a sibling.'
    )
    groups: list[Name] = Field(default=[], description="Dependency groups to take from the lock.")
    environments: dict[EnvironmentName, EnvironmentSettings] = Field(
        default={}, description="More environments, by name."
    )
    additional_files: list[Text | FileMapping] = Field(
        default=[], description="More files, directories and globs."
    )
    project_files: bool = Field(
        default=True, description="Include the package's files that git does not ignore."
    )
    exclude: list[str] = Field(
        default=[], description="Gitignore-style patterns of files to exclude."
    )
    editable: bool = Field(
        default=True, description="Import what uv installs as editable from its source."
    )
    from_source: list[Text] = Field(
        default=[], description="Project directories outside the lock to build and include."
    )
    packages: list[Text] = Field(
        default=[], description="More requirements, as lines of a requirements file."
    )
    cluster_wheels: list[NodePath] = Field(
        default=[], description="Wheels that are stored on the nodes."
    )
    provided: list[Name] | bool = Field(
        default=[], description="Packages taken from the nodes; true for all."
    )
    build_on_node: list[Name] = Field(
        default=[], description="Git or path dependencies to build on the nodes."
    )
    build_locally: list[Name] = Field(
        default=[], description="Packages with native sources whose local build the nodes may use."
    )
    vendor: list[Name] | bool = Field(
        default=False, description="Packages whose wheels to include; true for all."
    )
    ray_version: RayVersion | None = Field(default=None, description="The cluster's Ray version.")
    python_version: PythonVersion | None = Field(
        default=None, description="The nodes' Python version."
    )
    python_platform: PythonPlatform | list[PythonPlatform] | None = Field(
        default=None, description="The nodes' platform, spelled as in uv; or a list of them."
    )

    @property
    def python_platforms(self) -> tuple[str, ...]:
        """`python-platform` as a tuple with no duplicates."""
        if isinstance(self.python_platform, str):
            return (self.python_platform,)
        return tuple(dict.fromkeys(self.python_platform or ()))


class RunSettings(StrictModel):
    """The settings that can change between submissions of one bundle."""

    entrypoint: CommandLine = Field(default=[], description="The command.")
    env: dict[VariableName, Text] = Field(
        default={}, description="Environment variables; not secret."
    )
    secrets: list[SecretName] = Field(
        default=[], description='Local environment variables to send; "NAME?" if optional.'
    )
    env_file: Text | None = Field(
        default=None, description="A dotenv file whose values are all secrets."
    )
    secret_files: list[Text | FileMapping] = Field(
        default=[], description="Files that are sent as secrets."
    )
    links: dict[RelativePath, NodePath] = Field(
        default={}, description="Symbolic links to persistent storage on the nodes."
    )
    num_cpus: ResourceAmount = Field(default=0, description="CPUs reserved for the driver.")
    num_gpus: ResourceAmount = Field(default=0, description="GPUs reserved for the driver.")
    memory: Size = Field(default=0, description='Memory reserved for the driver: bytes, or "4GiB".')
    resources: dict[str, ResourceAmount] = Field(
        default={}, description="Custom resources reserved for the driver."
    )
    labels: dict[str, str] = Field(
        default={}, description="Labels that the driver's node must have."
    )
    metadata: dict[str, str] = Field(default={}, description="Added to Ray's job record.")
    wait: bool = Field(default=True, description="Follow the job until it finishes.")
    outputs: list[Text] = Field(
        default=[], description="Gitignore-style patterns of the job's results."
    )
    inputs: list[Text] = Field(
        default=[], description='Results of other jobs to start with, as "JOB:PATH[:TARGET]".'
    )
    retries: int = Field(
        default=0, ge=0, le=100, description="How many more attempts a failed job gets."
    )
    timeout: Duration | None = Field(
        default=None, description='How long the command may run: seconds, or "90m", "4h".'
    )
    preload: list[ModuleName] | bool = Field(
        default=[],
        description="Third-party modules to import once for each node; true learns them.",
    )
    setup_timeout: TimeoutSeconds = Field(
        default=600, description="Seconds that installation may run without progress."
    )
    start_timeout: TimeoutSeconds = Field(
        default=900, description="Seconds to wait for the driver's resources."
    )
    eager_install: bool = Field(
        default=True, description="Install on every live node when the job starts."
    )
    uv_run_runtime_env: bool = Field(
        default=False, description="Start workers through Ray's own `uv run` hook."
    )
    image: Name | None = Field(
        default=None, description="Run driver and workers in this container image."
    )
    container_engine: Literal["podman", "docker"] | None = Field(
        default=None, description="The engine for `image`."
    )
    container_options: list[Text] = Field(
        default=[], description="More flags for the engine's `run`."
    )
    runtime_env: dict[str, Any] = Field(
        default={}, description="Other Ray runtime_env fields, passed through."
    )
    strict_pins: bool = Field(
        default=False, description="Refuse versions that differ from the lock or .python-version."
    )

    @property
    def command(self) -> list[str]:
        """`entrypoint` as an argv list."""
        if isinstance(self.entrypoint, str):
            return split_command(self.entrypoint)
        return self.entrypoint

    @property
    def timeout_seconds(self) -> float | None:
        return None if self.timeout is None else parse_duration(self.timeout)


class ConnectionSettings(StrictModel):
    """The settings that locate a cluster and control access to it."""

    address: str | None = Field(
        default=None, description="The URL of Ray's dashboard; ${NAME} reads the environment."
    )
    port_forward: PortForward | None = Field(
        default=None, description="Reach the dashboard through Kubernetes."
    )
    token_env: VariableName | None = Field(
        default=None, description="The variable that contains the cluster's token."
    )
    token_file: Text | None = Field(
        default=None, description="The file that contains the cluster's token."
    )
    headers: dict[Name, str] = Field(
        default={}, description="HTTP headers; ${NAME} reads the environment."
    )
    verify: bool | Text = Field(
        default=True, description="Check the TLS certificate; or the path of a CA."
    )
    store: StoreUrl | None = Field(
        default=None, description="An s3:// or gs:// prefix for uploads."
    )
    require_clean: bool = Field(default=False, description="Refuse uncommitted changes.")


class JobSettings(BundleSettings, RunSettings):
    """The settings of a named job."""

    required_version: RequiredVersion = None


class Settings(JobSettings, ConnectionSettings):
    """The settings of a cluster, and the result of merging every layer."""


class SharedSettings(StrictModel):
    """A user's or system's configuration file."""

    required_version: RequiredVersion = None
    default_cluster: str | None = Field(
        default=None, description="The cluster to use when none is named."
    )
    clusters: dict[Name, Settings] = Field(default={}, description="Clusters by name.")


class ToolSettings(SharedSettings, JobSettings):
    """The [tool.rayjob] table of pyproject.toml."""

    jobs: dict[Name, JobSettings] = Field(default={}, description="Jobs by name.")
    build_backend: str | None = Field(
        default=None, description="The backend that rayjob's build hook wraps."
    )
