"""The plan of a submission: every decision about a job, made before anything is sent."""

import os
import re
import shlex
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

from rayjob.bundle.model import Bundle
from rayjob.config.loader import Config
from rayjob.config.model import Settings
from rayjob.config.value_types import parse_size
from rayjob.job.patterns import compile_patterns
from rayjob.job.secrets import Secrets
from rayjob.job.selections import find_omitted_packages, list_selections
from rayjob.job.tags import create_spec_tags, create_tags, sanitize_text, truncate_text
from rayjob.job.uploads import (
    Upload,
    create_bundle_uploads,
    create_secrets_upload,
    get_upload_uri,
)
from rayjob.job.validation import validate_bundle_settings
from rayjob.node.ray_internals import HEAD_NODE_RESOURCE
from rayjob.protocol import codec
from rayjob.protocol.codec import Key
from rayjob.protocol.job_record import ENTRYPOINT
from rayjob.protocol.spec import (
    NODE_COUNT_KEY,
    SUBMIT_TIME_KEY,
    UV_RUN_VARIABLE,
    Image,
    Spec,
    StdinSpec,
    get_launcher_upload_name,
)

_MAX_DISPLAY_COMMAND_LENGTH = 2000
_CONTROLLER_STOP_TIMEOUT_SECONDS = 50
_SUPERVISOR_VARIABLES = {
    "RAY_JOB_STOP_SIGNAL": str.isalpha,
    "RAY_JOB_STOP_WAIT_TIME_S": str.isdigit,
}
"""The only variables of a job that Ray's job supervisor receives, each with its validator."""


@dataclass(frozen=True)
class Reservation:
    """The resources of the driver. The stored keys are the Jobs API's, after `entrypoint_`."""

    num_cpus: Annotated[float, Key("num_cpus")] = 0
    num_gpus: Annotated[float, Key("num_gpus")] = 0
    memory: Annotated[int, Key("memory")] = 0
    resources: Annotated[Mapping[str, float], Key("resources")] = field(default_factory=dict)
    label_selector: Annotated[Mapping[str, str], Key("label_selector")] = field(
        default_factory=dict
    )


@dataclass(frozen=True)
class PlannedUpload:
    """An `Upload` without its content."""

    kind: Annotated[str, Key("kind")]
    name: Annotated[str, Key("name")]
    size: Annotated[int, Key("size")]


@dataclass(frozen=True)
class Plan:
    """A job that is ready to submit. It is stored in the history, so it has no secret values."""

    id: Annotated[str, Key("id")]
    """The job ID."""
    spec: Annotated[Spec, Key("spec")]
    uploads: Annotated[tuple[PlannedUpload, ...], Key("uploads")] = ()
    secret_names: Annotated[tuple[str, ...], Key("secrets")] = ()
    reservation: Annotated[Reservation, Key("reservation")] = Reservation()
    metadata: Annotated[Mapping[str, str], Key("metadata")] = field(default_factory=dict)
    extra_runtime_env: Annotated[Mapping[str, Any], Key("other_fields")] = field(
        default_factory=dict
    )
    """The fields of the `runtime-env` setting that Ray receives unchanged."""

    @property
    def display_command(self) -> str:
        """The command as Ray's job record shows it. The launcher runs `spec.command`."""
        text = shlex.join(sanitize_text(arg) for arg in self.spec.command)
        if len(text) <= _MAX_DISPLAY_COMMAND_LENGTH:
            return text
        return shlex.quote(truncate_text(text, _MAX_DISPLAY_COMMAND_LENGTH))

    def create_runtime_env(self) -> dict[str, Any]:
        """Create the runtime_env that makes Ray download the job's uploads to its nodes."""
        spec = self.spec
        runtime_env = dict(self.extra_runtime_env)
        launcher_upload_name = get_launcher_upload_name(spec.nonce)
        runtime_env["working_dir"] = get_upload_uri(launcher_upload_name, spec.store_url)

        py_modules = list(spec.uploads)
        if spec.secrets_upload:
            py_modules.append(spec.secrets_upload)
        if py_modules:
            runtime_env["py_modules"] = py_modules

        runtime_env["env_vars"] = _select_supervisor_variables(spec)
        # An eager install would unpack secrets on nodes where no launcher runs to delete them.
        eager_install = spec.eager and not spec.secrets_upload
        runtime_env["config"] = {**runtime_env.get("config", {}), "eager_install": eager_install}
        return runtime_env

    @property
    def launcher_spec(self) -> Spec:
        """The spec to upload. A controller's includes the request for its attempts."""
        if not self.spec.queue:
            return self.spec
        return replace(self.spec, queue=replace(self.spec.queue, request=self._job_fields))

    def create_request(self, cluster_time: float, node_count: int) -> dict[str, Any]:
        """Create the request body for Ray's Jobs API."""
        return {
            "submission_id": self.id,
            "entrypoint": f"{ENTRYPOINT} {self.display_command}",
            "metadata": {
                **self.metadata,
                SUBMIT_TIME_KEY: f"{cluster_time:.3f}",
                NODE_COUNT_KEY: str(node_count),
            },
            **(self._controller_fields if self.spec.queue else self._job_fields),
        }

    @property
    def _job_fields(self) -> dict[str, Any]:
        reservation = codec.to_plain(self.reservation)
        fields = {f"entrypoint_{key}": value for key, value in reservation.items()}
        return {"runtime_env": self.create_runtime_env(), **fields}

    @property
    def _controller_fields(self) -> dict[str, Any]:
        """Run on the head, and refer to the uploads that Ray would otherwise delete."""
        job_env = self.create_runtime_env()
        runtime_env = {
            "working_dir": job_env["working_dir"],
            "env_vars": {"RAY_JOB_STOP_WAIT_TIME_S": str(_CONTROLLER_STOP_TIMEOUT_SECONDS)},
            "config": {"eager_install": False},
        }
        uris = [uri for uri in job_env.get("py_modules", []) if uri.startswith("gcs://")]
        if uris:
            runtime_env["py_modules"] = uris
        return {"runtime_env": runtime_env, "entrypoint_resources": {HEAD_NODE_RESOURCE: 0.0001}}

    def to_json(self) -> dict[str, Any]:
        """Return the representation that `--dry-run` prints."""
        request = self.create_request(cluster_time=0, node_count=1)
        request["metadata"] = self.metadata  # Omit the two placeholder values.
        return {
            "id": self.id,
            "command": self.spec.command,
            "secrets": self.secret_names,
            "uploads": codec.to_plain(self.uploads),
            "request": request,
            "spec": codec.to_plain(self.spec),
        }


def create_plan(
    config: Config,
    bundle: Bundle,
    secrets: Secrets,
    job_id: str | None = None,
    stdin: StdinSpec | None = None,
    text_log: bool = False,
) -> tuple[Plan, list[Upload]]:
    """Create the plan and the uploads of a job. Without `job_id`, an ID is generated."""
    validate_bundle_settings(config, bundle, secrets)
    settings = config.settings
    nonce = generate_nonce()
    if job_id:
        # A job ID that the user chose can be reused, so the directory name needs the nonce.
        job_directory_name = f"{job_id}.{nonce[:6]}"
    else:
        job_id = generate_job_id(bundle.manifest.name, config.job, nonce)
        job_directory_name = job_id

    spec = _create_job_spec(config, bundle, nonce)
    uploads, environments = create_bundle_uploads(bundle, spec.uv_run)
    spec = replace(
        spec,
        job_directory_name=job_directory_name,
        uploads=tuple(get_upload_uri(upload.name, spec.store_url) for upload in uploads),
        environments=environments,
        stdin=stdin,
        text_log=text_log,
    )
    if secrets.names:
        files = {bundle.manifest.workdir + name: blob for name, blob in secrets.files.items()}
        secrets_upload = create_secrets_upload(secrets.values, files)
        uploads.append(secrets_upload)
        spec = replace(spec, secrets_upload=get_upload_uri(secrets_upload.name, store_url=None))

    plan = Plan(
        id=job_id,
        spec=spec,
        uploads=tuple(PlannedUpload(upload.kind, upload.name, upload.size) for upload in uploads),
        secret_names=tuple(secrets.names),
        reservation=_create_reservation(settings),
        extra_runtime_env={
            key: value for key, value in settings.runtime_env.items() if key != "env_vars"
        },
    )
    metadata = {**settings.metadata, **create_tags(plan, bundle, config)}
    return replace(plan, metadata=metadata), uploads


def replace_spec(plan: Plan, spec: Spec) -> Plan:
    """Return `plan` with `spec`, and with the tags that depend on its inputs and its queue."""
    plan = replace(plan, spec=spec)
    return replace(plan, metadata={**plan.metadata, **create_spec_tags(plan)})


def create_base_spec(settings: Settings, nonce: str) -> Spec:
    """Create the part of a spec that configures a node, whichever command runs on it."""
    image = None
    if settings.image:
        options = tuple(settings.container_options)
        image = Image(settings.image, settings.container_engine, options, settings.num_gpus > 0)
    return Spec(
        nonce=nonce,
        env=settings.env,
        expanding_env=settings.runtime_env.get("env_vars", {}),
        setup_timeout=settings.setup_timeout,
        image=image,
    )


def generate_nonce() -> str:
    """Generate the random value that distinguishes a submission from all others."""
    return os.urandom(8).hex()


def generate_job_id(project_name: str, job_name: str | None, nonce: str) -> str:
    """Generate an ID such as `app-train-0106-120000-3fa2c1`."""
    prefix = create_id_prefix(project_name, job_name)
    return f"{prefix}-{time.strftime('%m%d-%H%M%S')}-{nonce[:6]}"


def create_id_prefix(project_name: str, job_name: str | None) -> str:
    slug = re.sub(r"[^A-Za-z0-9]+", "-", f"{project_name}-{job_name or ''}").strip("-")
    return slug[:60] or "job"


def _create_job_spec(config: Config, bundle: Bundle, nonce: str) -> Spec:
    """Create the part of a spec that follows from the settings and the bundle's manifest."""
    settings = config.settings
    return replace(
        create_base_spec(settings, nonce),
        project_name=bundle.manifest.name,
        command=tuple(settings.command),
        selections=list_selections(settings, bundle.manifest.name),
        omitted_packages=find_omitted_packages(config),
        commit=bundle.manifest.commit or "",
        ray_version=bundle.manifest.ray_version,
        project_prefix=bundle.manifest.workdir,
        start_directory=config.start_directory,
        links=settings.links,
        start_timeout=settings.start_timeout,
        timeout=settings.timeout_seconds,
        eager=settings.eager_install and not settings.uv_run_runtime_env,
        uv_run=settings.uv_run_runtime_env,
        outputs=compile_patterns(settings.outputs, "outputs"),
        store_url=settings.store.rstrip("/") if settings.store else None,
        preload=() if isinstance(settings.preload, bool) else tuple(settings.preload),
        auto_preload=settings.preload if isinstance(settings.preload, bool) else None,
    )


def _create_reservation(settings: Settings) -> Reservation:
    return Reservation(
        num_cpus=settings.num_cpus,
        num_gpus=settings.num_gpus,
        memory=parse_size(settings.memory),
        resources=settings.resources,
        label_selector=settings.labels,
    )


def _select_supervisor_variables(spec: Spec) -> dict[str, str]:
    job_variables = {**spec.expanding_env, **spec.env}
    variables = {
        name: job_variables[name]
        for name, is_valid in _SUPERVISOR_VARIABLES.items()
        if is_valid(job_variables.get(name, ""))
    }
    variables[UV_RUN_VARIABLE] = "1" if spec.uv_run else "0"
    return variables
