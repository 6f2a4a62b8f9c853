"""The `rayjob.*` entries of a job's metadata, which describe its plan in Ray's record."""

import re
import shlex
from dataclasses import replace
from typing import TYPE_CHECKING

from rayjob import cache
from rayjob.bundle.files.redaction import find_url_secrets
from rayjob.bundle.model import Bundle
from rayjob.config.loader import Config
from rayjob.errors import remove_credentials
from rayjob.job.identity import get_submitter_id, get_user_name
from rayjob.progress import escape_unprintable
from rayjob.protocol import codec
from rayjob.protocol.inputs import InputSpec, RunReference
from rayjob.protocol.job_record import NONCE_TAG, QUEUE_TAG, TAG_PREFIX
from rayjob.protocol.queue import QueueSpec
from rayjob.protocol.spec import (
    Spec,
)

if TYPE_CHECKING:
    from rayjob.job.plan import Plan, Reservation

_MAX_TAG_LENGTH = 500
_MAX_ENV_TAGS_BYTES = 20_000
"""Ray passes a job's metadata to its driver in one variable, which Linux limits to 128 kB."""
_ENV_TAG_OVERHEAD_BYTES = 20
_SUMMARIZED_SETTINGS = (
    "extras",
    "groups",
    "packages",
    "provided",
    "image",
    "timeout",
    "retries",
    "outputs",
    "preload",
)


def create_tags(plan: "Plan", bundle: Bundle, config: Config) -> dict[str, str]:
    """Create the `rayjob.*` entries of the job's metadata. Empty values are omitted."""
    spec = plan.spec
    manifest = bundle.manifest
    labels = plan.reservation.label_selector
    tags = {
        "project": manifest.name,
        "version": manifest.version,
        "commit": manifest.commit,
        "dirty": str(manifest.dirty).lower(),
        "bundle": bundle.digest,
        "settings": _compute_settings_digest(plan),
        "job": config.job,
        "user": get_user_name(),
        "submitter": get_submitter_id(),
        NONCE_TAG: spec.nonce,
        "start-timeout": f"{spec.start_timeout:g}",
        "needs": _format_resources(plan.reservation),
        "labels": ", ".join(f"{name}={value}" for name, value in labels.items()),
        "secrets": ", ".join(plan.secret_names)[:_MAX_TAG_LENGTH],
        "run-settings": _summarize_settings(config),
        "store": spec.store_url,
        "outputs": "true" if spec.outputs else None,
        **_create_env_tags(spec),
    }
    return {TAG_PREFIX + name: value for name, value in tags.items() if value}


def create_spec_tags(plan: "Plan") -> dict[str, str]:
    """Create the tags that depend on the inputs and the queue of `plan`."""
    tags = {"settings": _compute_settings_digest(plan)}
    if plan.spec.queue:
        tags[QUEUE_TAG] = codec.dumps(_describe_queue(plan.spec.queue)).decode()
    return {TAG_PREFIX + name: value for name, value in tags.items()}


def _compute_settings_digest(plan: "Plan") -> str:
    """Hash `plan` without its uploads, its metadata and the values that no setting determines."""
    spec = replace(plan.spec, nonce="", job_directory_name="", secrets_upload=None, uploads=())
    spec = replace(spec, commit="", omitted_packages={})
    # A dependency may finish between two requests for the same job.
    inputs = [
        InputSpec(RunReference(item.source.job_id), item.path, item.target) for item in spec.inputs
    ]
    spec = replace(spec, inputs=tuple(inputs))
    queue = replace(spec.queue or QueueSpec(), dependencies=())
    spec = replace(spec, queue=None if queue == QueueSpec() else queue)
    stable_plan = replace(plan, id="", spec=spec, uploads=(), metadata={})
    return cache.compute_digest(codec.to_plain(stable_plan))[:24]


def _format_resources(reservation: "Reservation") -> str:
    """Format `reservation` for `JobRecord.required_resources`."""
    amounts = {
        "CPU": reservation.num_cpus,
        "GPU": reservation.num_gpus,
        **reservation.resources,
        "memory": reservation.memory,
    }
    return shlex.join(f"{name}={amount:.15g}" for name, amount in amounts.items() if amount)


def _summarize_settings(config: Config) -> str:
    """Format the main settings as printable ASCII, without quotes or shell expansions."""
    values = config.layers.values
    summary = " ".join(f"{key}={values[key]}" for key in _SUMMARIZED_SETTINGS if values.get(key))
    return re.sub(r"[$`'\"\\]|[^ -~]", "", remove_credentials(summary))[:_MAX_TAG_LENGTH]


def _create_env_tags(spec: Spec) -> dict[str, str]:
    """Create an `env.NAME` tag for each environment variable, up to the size limit."""
    tags = {}
    total_bytes = 0
    variables = {**spec.expanding_env, **spec.env}
    url_secrets = find_url_secrets({"env": variables})
    for name, value in variables.items():
        redacted_value = escape_unprintable(remove_credentials(value, url_secrets))
        display_value = truncate_text(redacted_value, _MAX_TAG_LENGTH)
        total_bytes += len(ascii(name + display_value)) + _ENV_TAG_OVERHEAD_BYTES
        if total_bytes >= _MAX_ENV_TAGS_BYTES:
            break
        tags[f"env.{name}"] = display_value
    return tags


def sanitize_text(text: str) -> str:
    return escape_unprintable(remove_credentials(text))


def truncate_text(text: str, max_length: int) -> str:
    return text if len(text) <= max_length else f"{text[:max_length]}…"


def _describe_queue(queue: QueueSpec) -> QueueSpec:
    """Return the part of `queue` that Ray's record shows."""
    sweep = queue.sweep
    if sweep:
        parameters = {
            name: tuple(map(sanitize_text, values)) for name, values in sweep.parameters.items()
        }
        sweep = replace(sweep, parameters=parameters)
    return QueueSpec(retries=queue.retries, sweep=sweep)
