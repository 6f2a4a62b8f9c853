"""The RayJob and RayCronJob resources, as KubeRay 1.2 and later accept them."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from rayjob.bundle.model import JsonObject
from rayjob.cache import compute_digest
from rayjob.cluster.dashboard import MIN_RAY_RELEASE
from rayjob.config.model import Settings
from rayjob.config.readers import read_yaml
from rayjob.config.validation import reject_reserved_fields, validate_settings
from rayjob.errors import ConfigError
from rayjob.job.plan import Plan
from rayjob.kuberay.schedule import validate_schedule, validate_time_zone
from rayjob.protocol.job_record import ENTRYPOINT, TAG_PREFIX

_MAX_NAME_LENGTH = 47
_MAX_CRON_NAME_LENGTH = 36
"""KubeRay's `MaxRayCronJobNameLength`: each RayJob's name adds a dash and up to 10 digits."""
_GENERATED_NAME_SUFFIX = "xxxxx"
"""Stands for the random characters that Kubernetes appends to `generateName`."""
_RESERVATION_KEYS = {
    "entrypointNumCpus": "num-cpus",
    "entrypointNumGpus": "num-gpus",
    "entrypointResources": "resources",
}


@dataclass(frozen=True)
class ManifestOptions:
    """The flags of `rayjob manifest` that are not settings."""

    template: Path | None = None
    ray_cluster: str | None = None
    name: str | None = None
    namespace: str | None = None
    schedule: str | None = None
    time_zone: str | None = None


@dataclass(frozen=True)
class Template:
    """The validated parts of a resource that do not depend on the job."""

    metadata: JsonObject
    spec: JsonObject
    """A RayJob's `spec`. Its `metadata` and `runtimeEnvYAML` are also in the next two fields."""
    job_metadata: dict[str, str]
    runtime_env: JsonObject
    reservation: JsonObject
    """The settings for the `entrypoint*` fields, which `spec` lacks."""
    ray_version: str | None
    cron_spec: JsonObject
    """A RayCronJob's `spec` without its `jobTemplate`. Empty for a RayJob."""

    @classmethod
    def create(cls, options: ManifestOptions, default_namespace: str | None) -> "Template":
        """Apply the flags of `options` to its template file, if it has one."""
        metadata, spec = _read_template(options.template) if options.template else ({}, {})
        if options.name is not None:
            metadata["name"] = options.name
        namespace = options.namespace or metadata.get("namespace") or default_namespace
        if namespace:
            metadata["namespace"] = namespace
        if options.ray_cluster:
            spec["clusterSelector"] = {"ray.io/cluster": options.ray_cluster}
        cron_spec = _create_cron_spec(options)
        if cron_spec and spec.get("rayClusterSpec") and "deletionStrategy" not in spec:
            spec.setdefault("shutdownAfterJobFinishes", True)  # Each run creates a cluster.

        _validate_name(metadata, _MAX_CRON_NAME_LENGTH if cron_spec else _MAX_NAME_LENGTH)
        _validate_spec(spec)
        job_metadata = _get_strings(spec, "metadata")
        runtime_env = _parse_runtime_env(spec)
        reservation = _pop_reservation(spec)
        ray_version = _get_ray_version(spec)
        return cls(metadata, spec, job_metadata, runtime_env, reservation, ray_version, cron_spec)


def create_resource(template: Template, plan: Plan) -> JsonObject:
    """Return the RayJob that runs `plan`, or the RayCronJob if `template` has a schedule."""
    metadata = template.metadata
    if not {"name", "generateName"} & metadata.keys():
        metadata = {
            "name": _create_name(plan, is_scheduled=bool(template.cron_spec)),
            **metadata,
        }
    kind = "RayJob"
    spec = _create_job_spec(template, plan)
    if template.cron_spec:
        kind = "RayCronJob"
        spec = {**template.cron_spec, "jobTemplate": spec}
    return {"apiVersion": "ray.io/v1", "kind": kind, "metadata": metadata, "spec": spec}


def dump_yaml(document: JsonObject) -> str:
    """Serialize `document` so that Kubernetes reads every string as a string."""
    return yaml.dump(document, Dumper=_KubernetesDumper, sort_keys=False)


class _KubernetesDumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_str(self, data: str) -> yaml.ScalarNode:
        if "\n" in data:
            style = "|"
        elif re.fullmatch(r"[A-Za-z_].+", data):
            style = None
        else:
            # Unlike PyYAML, Kubernetes reads a plain `1e3` as a number and `y` as a boolean.
            style = '"'
        return self.represent_scalar("tag:yaml.org,2002:str", data, style)


_KubernetesDumper.add_representer(str, _KubernetesDumper.represent_str)


def _create_name(plan: Plan, is_scheduled: bool) -> str:
    """Convert `plan.id`, which ends with a digest of the job, to a valid name.

    KubeRay does not run a RayJob again when it is edited, so its name changes with the job. A
    RayCronJob's must not, or applying it would add a second schedule.
    """
    prefix, _, digest = re.sub(r"^(?=[^a-z])", "job-", plan.id.lower()).rpartition("-")
    max_length = _MAX_NAME_LENGTH
    if is_scheduled:
        if len(prefix) <= _MAX_CRON_NAME_LENGTH:
            return prefix.rstrip("-")
        max_length = _MAX_CRON_NAME_LENGTH
        job_name = plan.metadata.get(f"{TAG_PREFIX}job")
        digest = compute_digest(plan.spec.project_name, job_name)[: len(digest)]
    return f"{prefix[: max_length - len(digest) - 1].rstrip('-')}-{digest}"


def _create_job_spec(template: Template, plan: Plan) -> JsonObject:
    """Return the template's `spec` with the fields that describe the job.

    The command and the metadata are in the launcher's upload. The operator would pass them through
    a shell, and before 1.7 it crashes on `metadata`, or drops it, unless there is a `rayVersion`.
    """
    job_env = plan.create_runtime_env()
    runtime_env = template.runtime_env | job_env
    for key in ("env_vars", "config"):
        runtime_env[key] = {**(template.runtime_env.get(key) or {}), **job_env[key]}
    spec = {key: value for key, value in template.spec.items() if key != "metadata"}
    spec |= {"entrypoint": ENTRYPOINT, "runtimeEnvYAML": dump_yaml(runtime_env)}

    reservation = plan.reservation
    if reservation.num_cpus:
        spec["entrypointNumCpus"] = _simplify_number(reservation.num_cpus)
    if reservation.num_gpus:
        spec["entrypointNumGpus"] = _simplify_number(reservation.num_gpus)
    if reservation.resources:
        spec["entrypointResources"] = json.dumps(reservation.resources)

    if spec.get("submissionMode") != "HTTPMode":
        _reject_shell_expansion(json.dumps([job_env, reservation.resources]))
    return spec


def _simplify_number(number: float) -> float:
    return int(number) if number == int(number) else number


def _reject_shell_expansion(text: str) -> None:
    """Reject what a shell expands in double quotes, in which the operator passes it JSON."""
    match = re.search(r"[$`]", text)
    if match:
        raise ConfigError(
            f"KubeRay's shell would expand the `{match[0]}` in `runtime-env` or `resources`",
            "remove it, or set `submissionMode: HTTPMode` in a template",
        )


def _create_cron_spec(options: ManifestOptions) -> JsonObject:
    if options.schedule is None:
        if options.time_zone is not None:
            raise ConfigError("--time-zone applies only to a schedule", "add --schedule CRON")
        return {}
    validate_schedule(options.schedule)
    if options.time_zone is None:
        return {"schedule": options.schedule}
    validate_time_zone(options.time_zone)
    return {"schedule": options.schedule, "timeZone": options.time_zone}


# The template


def _read_template(path: Path) -> tuple[JsonObject, JsonObject]:
    """Return the `metadata` and the `spec` of a RayJob."""
    try:
        document = _convert_to_json(read_yaml(path))
    except (ValueError, TypeError) as error:
        raise ConfigError(
            f"{path} cannot be converted to JSON: {error}", "fix it, and put any date in quotes"
        ) from None
    if document.get("kind", "RayJob") != "RayJob":
        raise ConfigError(
            f"{path} is not a RayJob", "give a template with `kind: RayJob`, also with --schedule"
        )
    return _get_mapping(document, "metadata"), _get_mapping(document, "spec")


def _convert_to_json(value: object) -> Any:
    """As in Kubernetes, a plain date and a numeric key become strings."""
    return json.loads(json.dumps(value, default=str))


def _pop_reservation(spec: JsonObject) -> JsonObject:
    """Remove the driver's resources from `spec`, and return them as settings."""
    fields = {key: spec.pop(field, None) for field, key in _RESERVATION_KEYS.items()}
    values = {key: value for key, value in fields.items() if value}
    if "resources" in values:
        try:
            values["resources"] = json.loads(values["resources"])
        except (ValueError, TypeError):
            raise ConfigError(
                "the template's `entrypointResources` is not a JSON string",
                """write it as '{"NAME": 1}'""",
            ) from None
    validate_settings(Settings, values, "the template's `entrypoint*` fields")
    return values


def _get_mapping(parent: JsonObject, key: str) -> JsonObject:
    value = parent.get(key) or {}
    if not isinstance(value, dict):
        raise ConfigError(f"the template's `{key}` is {value!r}", "make it a mapping")
    return value


def _get_strings(parent: JsonObject, key: str) -> dict[str, str]:
    """Return the mapping `key`, whose values must be strings."""
    values = _get_mapping(parent, key)
    for name, value in values.items():
        if not isinstance(value, str):
            raise ConfigError(f"the template's `{key}.{name}` is not a string", "put it in quotes")
        if name.startswith(TAG_PREFIX):
            raise ConfigError(f"the template's `{key}.{name}` is rayjob's own", "remove it")
    return values


def _parse_runtime_env(spec: JsonObject) -> JsonObject:
    try:
        runtime_env = _convert_to_json(yaml.safe_load(spec.get("runtimeEnvYAML") or "") or {})
    except (yaml.YAMLError, ValueError, TypeError, AttributeError):
        # PyYAML calls `read` on what is not a string.
        runtime_env = None
    if not isinstance(runtime_env, dict):
        raise ConfigError("the template's runtimeEnvYAML is not a YAML mapping", "fix it")
    reject_reserved_fields(runtime_env, "the template", allowed_field="env_vars")
    _get_strings(runtime_env, "env_vars")
    _get_mapping(runtime_env, "config")
    return {key: value for key, value in runtime_env.items() if value is not None}


def _get_ray_version(spec: JsonObject) -> str | None:
    version = _get_mapping(spec, "rayClusterSpec").get("rayVersion")
    if not version:
        return None
    match = re.fullmatch(r"(\d+)\.(\d+)\.\d+[\w.]*", str(version))
    if not match or (int(match[1]), int(match[2])) < MIN_RAY_RELEASE:
        raise ConfigError(
            f"the template's `rayVersion` is {version}",
            "set it to the full version of Ray in its image, which must be 2.47.0 or later",
        )
    return match[0]


def _validate_name(metadata: JsonObject, max_length: int) -> None:
    name = metadata.get("name", f"{metadata.get('generateName', '')}{_GENERATED_NAME_SUFFIX}")
    if len(str(name)) > max_length or not re.fullmatch(r"[a-z]([-a-z0-9]*[a-z0-9])?", str(name)):
        raise ConfigError(
            f"KubeRay would reject the name `{name}`",
            f"use lower-case letters, digits and dashes, {max_length} at most, a letter first",
        )


def _validate_spec(spec: JsonObject) -> None:
    """Apply the checks that the KubeRay operator makes in addition to the RayJob schema."""
    if spec.get("jobId"):
        raise ConfigError(
            "with the template's `jobId`, each run would overwrite the record of the one before",
            "remove it; KubeRay then derives a new ID from the name for each run",
        )
    requirement = _find_unmet_requirement(spec)
    if requirement:
        raise ConfigError("KubeRay would reject this RayJob", f"it needs {requirement}")


def _find_unmet_requirement(spec: JsonObject) -> str | None:
    uses_existing_cluster = bool(spec.get("clusterSelector"))
    shuts_down = spec.get("shutdownAfterJobFinishes")
    mode = spec.get("submissionMode")
    if uses_existing_cluster == bool(spec.get("rayClusterSpec")):
        return "either --ray-cluster NAME or a template with `rayClusterSpec`"
    if mode == "InteractiveMode":
        return "a `submissionMode` in which KubeRay submits the job"
    if mode == "SidecarMode" and uses_existing_cluster:
        return "`rayClusterSpec` for SidecarMode"
    if spec.get("backoffLimit") and uses_existing_cluster:
        return "`rayClusterSpec` for a `backoffLimit`"
    if spec.get("ttlSecondsAfterFinished") and not shuts_down:
        return "`shutdownAfterJobFinishes` for `ttlSecondsAfterFinished`"
    if spec.get("suspend") and (uses_existing_cluster or not shuts_down):
        return "`rayClusterSpec` and `shutdownAfterJobFinishes` for `suspend`"
    deadline = spec.get("activeDeadlineSeconds")
    if deadline is not None and (not isinstance(deadline, int) or deadline <= 0):
        return "a positive `activeDeadlineSeconds`"
    return None
