"""The spec, which is everything that a node needs to know about one submission."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Literal, Optional

from .codec import Key
from .inputs import InputSpec, RunReference
from .queue import QueueSpec

SPEC_FILE = ".rayjob.json"
LAUNCHER_DIRECTORY = ".rayjob"
"""This and `SPEC_FILE` are the only contents of a job's `working_dir`."""
IMAGE_PACKAGES_DIRECTORY = "/opt/rayjob-packages"
"""Where the Dockerfile of `rayjob image` installs the locked packages."""
MAIN_ENVIRONMENT = ""
"""The name of the environment that a process gets unless ENVIRONMENT_VARIABLE names another."""
ENVIRONMENT_VARIABLE = "RAYJOB_ENVIRONMENT"
JOB_ID_VARIABLE = "RAYJOB_ID"
ATTEMPT_VARIABLE = "RAYJOB_ATTEMPT"
UV_RUN_VARIABLE = "RAY_ENABLE_UV_RUN_RUNTIME_ENV"
"""Enables Ray's own hook for a driver that runs under `uv run`."""

SUBMIT_TIME_KEY = "rayjob.submitted"
"""The metadata key for the submit time on the cluster's clock. A run of a manifest lacks it."""
LOCAL_CLUSTER_VARIABLE = "RAYJOB_LOCAL_CLUSTER"
"""Set on the node of the `local` cluster, whose client reads the job's directory itself."""
HEARTBEAT_READER = "heartbeat"
"""The reader of the messages by which a system job knows that its client is alive."""
NODE_COUNT_KEY = "rayjob.nodes"
"""The metadata key for the number of live nodes at the submit time."""

# Forums suggest these for switching Ray to Docker. No release of Ray reads them.
UNSUPPORTED_RAY_VARIABLES = (
    "RAY_CONTAINER_RUNTIME",
    "RAY_RUNTIME_ENV_DOCKER",
    "RAY_RUNTIME_ENV_PODMAN_EXE",
)


@dataclass(frozen=True)
class EnvironmentRef:
    """The part of an `Environment` that every start needs. The rest is read only to install it."""

    digest: Annotated[str, Key("digest")]
    """Covers the environment and every file of the bundle that is installed in it."""
    import_paths: Annotated[tuple[str, ...], Key("import_paths")] = ()
    cluster_wheels: Annotated[tuple[str, ...], Key("cluster_wheels")] = ()

    @property
    def path(self) -> str:
        """The path of the complete `Environment` in the job's uploads."""
        return f"environments/{self.digest}"


@dataclass(frozen=True)
class Image:
    """The container image that the job runs in, and the engine's options."""

    name: Annotated[str, Key("name")]
    engine: Annotated[Optional[str], Key("engine")] = None
    options: Annotated[tuple[str, ...], Key("options")] = ()
    driver_has_gpu: Annotated[bool, Key("driver_has_gpu")] = False


@dataclass(frozen=True)
class OutputPattern:
    """A line of the gitignore-style `outputs` list. The last one that matches a path applies."""

    regex: Annotated[str, Key("regex")]
    include: Annotated[bool, Key("include")]


@dataclass(frozen=True)
class StdinSpec:
    """How the client forwards its standard input: to a terminal of this size, or else to a pipe."""

    rows: Annotated[int, Key("rows")] = 0
    columns: Annotated[int, Key("columns")] = 0
    term: Annotated[str, Key("term")] = ""
    client_timeout: Annotated[float, Key("patience")] = 120
    """The command is ended after this many seconds without a message from the client."""
    has_tunnel: Annotated[bool, Key("tunnel")] = False
    """Whether the client also forwards connections, for `shell --port` and `shell --sync`."""

    @property
    def is_terminal(self) -> bool:
        return self.rows != 0


@dataclass(frozen=True)
class SystemJobSpec:
    """A task that rayjob itself runs on the nodes, as a short job."""

    kind: Annotated[
        Literal["doctor", "cancel", "serve-files", "index", "delete", "beside"], Key("kind")
    ]
    run_ids: Annotated[Mapping[str, str], Key("jobs")] = field(default_factory=dict)
    """The runs to act on, by job ID."""
    environments: Annotated[tuple[str, ...], Key("environments")] = ()
    """The serialized `Environment`s whose downloads `doctor` probes from each node."""
    patterns: Annotated[tuple[OutputPattern, ...], Key("patterns")] = ()
    """Select the files to serve. If empty, all are served."""
    snapshot_age: Annotated[float, Key("snapshot_age")] = 0
    """A file that was modified within this many seconds is served from a snapshot."""
    client_timeout: Annotated[float, Key("client_timeout")] = 0
    """If positive, the job ends after this many seconds without a heartbeat from the client."""

    @property
    def is_exec(self) -> bool:
        """Whether it runs a command in another job's environment, for `rayjob shell --in`."""
        return self.kind == "beside"


@dataclass(frozen=True)
class Spec:
    """One submission, as stored in `SPEC_FILE`. `node/context.py` defines its identifiers."""

    nonce: Annotated[str, Key("token")]
    project_name: Annotated[str, Key("name")] = ""
    job_directory_name: Annotated[str, Key("folder")] = ""
    """The name of the directory that contains the job's files on each node."""
    command: Annotated[tuple[str, ...], Key("command")] = ()
    uploads: Annotated[tuple[str, ...], Key("uploads")] = ()
    """The URIs of the uploads that contain the bundle."""
    secrets_upload: Annotated[Optional[str], Key("secrets_upload")] = None
    environments: Annotated[Mapping[str, EnvironmentRef], Key("environments")] = field(
        default_factory=dict
    )
    selections: Annotated[Mapping[str, tuple[str, ...]], Key("selections")] = field(
        default_factory=dict
    )
    """For each environment, the flags of `uv run` that it satisfies, such as `--extra=gpu`."""
    omitted_packages: Annotated[Mapping[str, str], Key("omitted")] = field(default_factory=dict)
    """The flag that would install each requirement of the extras and groups that are not used."""
    commit: Annotated[str, Key("commit")] = ""
    ray_version: Annotated[Optional[str], Key("ray_version")] = None
    """The version that the bundle is pinned to, which the node's Ray must have."""
    project_prefix: Annotated[str, Key("project")] = ""
    """The project's path in the job directory, with a trailing slash, or empty."""
    start_directory: Annotated[str, Key("start_folder")] = ""
    """The command's working directory, relative to the project."""
    links: Annotated[Mapping[str, str], Key("links")] = field(default_factory=dict)
    """The targets of the symbolic links to create, by path in the project."""
    env: Annotated[Mapping[str, str], Key("env")] = field(default_factory=dict)
    expanding_env: Annotated[Mapping[str, str], Key("expanding_env")] = field(default_factory=dict)
    """The `env_vars` of a `runtime_env`, in which ${NAME} expands to the node's variable."""
    node_secrets: Annotated[tuple[str, ...], Key("node_secrets")] = ()
    """The names of the secrets that each node provides. A `?` suffix makes one optional."""
    setup_timeout: Annotated[float, Key("setup_timeout")] = 600
    start_timeout: Annotated[float, Key("start_timeout")] = 900
    timeout: Annotated[Optional[float], Key("timeout")] = None
    eager: Annotated[bool, Key("eager")] = False
    """Whether to set up every node when the job starts, rather than for its first task."""
    uv_run: Annotated[bool, Key("uv_run")] = False
    """Whether to start the driver under `uv run`, and let Ray's hook set up the workers."""
    image: Annotated[Optional[Image], Key("image")] = None
    outputs: Annotated[tuple[OutputPattern, ...], Key("outputs")] = ()
    store_url: Annotated[Optional[str], Key("store")] = None
    inputs: Annotated[tuple[InputSpec, ...], Key("inputs")] = ()
    resumed_runs: Annotated[tuple[RunReference, ...], Key("resumed_runs")] = ()
    """The runs whose results the job starts with, oldest first, for `rerun --resume`."""
    earlier_attempts: Annotated[tuple[RunReference, ...], Key("earlier_attempts")] = ()
    """The job's failed attempts, oldest first, whose `outputs` this one starts with."""
    preload: Annotated[tuple[str, ...], Key("preload")] = ()
    auto_preload: Annotated[Optional[bool], Key("auto_preload")] = None
    """The setting `preload`, if that is `true` or `false` rather than a list of modules."""
    stdin: Annotated[Optional[StdinSpec], Key("input")] = None
    text_log: Annotated[bool, Key("text_log")] = False
    """Whether events go into the job's log, because the dashboard serves no other log files."""
    system_job: Annotated[Optional[SystemJobSpec], Key("errand")] = None
    queue: Annotated[Optional[QueueSpec], Key("queue")] = None
    """If set, a controller runs, and derives the specs of its attempts from this one."""
    submission_id: Annotated[str, Key("submission_id")] = ""
    """Ray's ID for an attempt. Empty for a job whose own ID is Ray's."""
    manifest_metadata: Annotated[Mapping[str, str], Key("manifest_metadata")] = field(
        default_factory=dict
    )
    """Only in a KubeRay manifest: the metadata that the launcher adds to Ray's record."""

    @property
    def attempt_number(self) -> int:
        return len(self.earlier_attempts) + 1


def get_launcher_upload_name(nonce: str) -> str:
    return f"rayjob_job_{nonce}.zip"


def get_manifest_suffix(job_id: str) -> str:
    """Return the suffix that distinguishes the runs of a manifest, which share one nonce."""
    return f"+{hashlib.sha256(job_id.encode()).hexdigest()[:8]}"


def remove_manifest_suffix(name: str) -> str:
    return name.partition("+")[0]
