"""Uploads a job to an object store, and creates the KubeRay manifest that runs it."""

import hashlib
from dataclasses import replace

from rayjob import cache
from rayjob.bundle.model import Bundle, JsonObject
from rayjob.bundle.submit_config import load_submit_config
from rayjob.bundle.target import Target
from rayjob.cluster.object_store import ObjectStore
from rayjob.config.layers import Layer
from rayjob.config.loader import Config, Request
from rayjob.errors import ConfigError
from rayjob.history import remote
from rayjob.history.record import HistoryEntry, create_record
from rayjob.history.recorder import collect_extra_files
from rayjob.job.plan import Plan, create_id_prefix, create_plan
from rayjob.job.secrets import Secrets
from rayjob.job.uploads import create_launcher_upload, get_launcher_files, send_uploads
from rayjob.job.validation import validate_submission
from rayjob.kuberay.resources import ManifestOptions, Template, create_resource
from rayjob.protocol import codec
from rayjob.protocol.job_record import COMMAND_TAG, NONCE_TAG, TAG_PREFIX
from rayjob.protocol.results import NONCE_PREFIX_LENGTH
from rayjob.submission import prepare_bundle

_NONCE_LENGTH = 16
_SUBMISSION_TAGS = {TAG_PREFIX + name for name in (NONCE_TAG, "user", "submitter")}
"""The user who applies a manifest need not be the one who created it."""


def create_manifest(
    request: Request, bundle: Bundle | None, options: ManifestOptions
) -> JsonObject:
    """Upload the job to the object store, and return the RayJob or RayCronJob that runs it."""
    config = load_submit_config(request, bundle)
    validate_submission(config, None)
    _reject_unsupported_settings(config)
    store_url = _get_store_url(config)
    port_forward = config.settings.port_forward
    template = Template.create(options, port_forward.namespace if port_forward else None)
    config = _add_template_settings(config, template.reservation)

    target = Target(template.ray_version).merge_settings(config.settings)
    is_prebuilt = bundle is not None
    bundle = prepare_bundle(config, bundle, target)

    plan, uploads = create_plan(config, bundle, Secrets())
    plan = _make_reproducible(plan, config, template)
    resource = create_resource(template, plan)

    send_uploads([*uploads, create_launcher_upload(plan.spec)], ObjectStore(store_url))
    rerun_settings = {"runtime-env": template.runtime_env, "metadata": template.job_metadata}
    record = create_record(_add_template_settings(config, rerun_settings), plan)
    entry = HistoryEntry(record, bundle, {} if is_prebuilt else collect_extra_files(config, bundle))
    with remote.upload_entry(remote.get_manifest_key(plan.spec.nonce), entry, uploads) as publish:
        publish()
    return resource


def _make_reproducible(plan: Plan, config: Config, template: Template) -> Plan:
    """Return `plan` with a digest in place of its random nonce, and with no time, user or host.

    KubeRay gives each run its own job ID, from which the launcher derives the run ID.
    """
    tags = {key: value for key, value in plan.metadata.items() if key not in _SUBMISSION_TAGS}
    metadata = {**template.job_metadata, **tags, TAG_PREFIX + COMMAND_TAG: plan.display_command}
    # A manifest contains no secret values: the job reads them from its pod's environment.
    node_secrets = tuple(config.settings.secrets)
    spec = replace(plan.spec, nonce="", job_directory_name="", node_secrets=node_secrets)
    plan = replace(plan, id="", spec=spec, metadata=metadata)

    # The nonce names the launcher's upload, so it must cover all of that.
    launcher_hashes = [hashlib.sha256(data).hexdigest() for data in get_launcher_files().values()]
    # It also names the record, from which a rerun gets its default cluster.
    digest = cache.compute_digest(
        codec.to_plain(plan), launcher_hashes, template.spec, config.cluster_name
    )
    nonce = digest[:_NONCE_LENGTH]
    plan_id = f"{create_id_prefix(spec.project_name, config.job)}-{nonce[:NONCE_PREFIX_LENGTH]}"
    metadata = {**metadata, TAG_PREFIX + NONCE_TAG: nonce}
    spec = replace(spec, nonce=nonce, job_directory_name=plan_id, manifest_metadata=metadata)
    return replace(plan, id=plan_id, spec=spec, metadata=metadata)


def _add_template_settings(config: Config, values: JsonObject) -> Config:
    """Add what the template gives the job, with the lowest precedence, so that a rerun has it."""
    values = {key: value for key, value in values.items() if value}
    layer = Layer(values, "the template", config.directory)
    return replace(config, sources=replace(config.sources, base=[layer, *config.sources.base]))


def _reject_unsupported_settings(config: Config) -> None:
    for key in ("env-file", "secret-files"):
        if config.layers.values.get(key):
            raise ConfigError(
                f"a manifest cannot use `{key}`: secrets are never put in the store",
                "give the Ray pods a Kubernetes Secret, and name its variables in `secrets`",
            )
    for key in ("inputs", "retries"):
        if config.layers.values.get(key):
            raise ConfigError(
                f"a manifest cannot use `{key}`, which only `rayjob submit` provides",
                "remove it for this job; a template's `backoffLimit` makes KubeRay retry",
            )
    for key in ("memory", "labels"):
        if config.layers.values.get(key):
            raise ConfigError(f"a RayJob has no field for `{key}`", "use `resources` instead")


def _get_store_url(config: Config) -> str:
    if not config.settings.store:
        raise ConfigError(
            "a manifest needs a store from which the nodes can fetch the bundle",
            'set `store = "s3://bucket/prefix"` for the cluster, or pass --store',
        )
    return config.settings.store
