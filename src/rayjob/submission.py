"""The submit sequence: settings, bundle, plan, upload, start."""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

from rayjob.bundle.builder import build_bundle, ensure_installer, get_locked_ray_version
from rayjob.bundle.files.secret_search import reject_known_secrets
from rayjob.bundle.lock import resolution_cache
from rayjob.bundle.model import Bundle
from rayjob.bundle.python_pin import find_bundle_python_request, report_python_change
from rayjob.bundle.submit_config import load_submit_config
from rayjob.bundle.target import Target, check_bundle_compatibility, get_local_platform
from rayjob.cluster.connection import open_local_session, open_session
from rayjob.cluster.dashboard import Dashboard
from rayjob.config.loader import Config, Request
from rayjob.errors import ClusterError
from rayjob.history.recorder import Recorder
from rayjob.history.rerun import RerunRequest
from rayjob.history.statuses import RecordingDashboard
from rayjob.job.plan import Plan, create_plan
from rayjob.job.policy import enforce_policies
from rayjob.job.queue import add_queue, resolve_after
from rayjob.job.secrets import collect_secrets
from rayjob.job.start import start_job
from rayjob.job.uploads import Upload
from rayjob.job.validation import validate_submission
from rayjob.protocol.events import Event, SetupFailed
from rayjob.protocol.job_record import JobRecord
from rayjob.protocol.spec import Spec, StdinSpec

if TYPE_CHECKING:
    from rayjob.job.inputs import InputResolver
    from rayjob.job.standby import Standby


@dataclass(frozen=True)
class Submission:
    """A planned job, and the outcome of starting it."""

    config: Config
    dashboard: Dashboard
    bundle: Bundle
    plan: Plan
    uploaded_bytes: int | None = None
    """None if the job has not been started."""
    is_attached: bool = False
    """Whether a job with the requested ID already existed, so that none was started."""

    def handle_event(self, event: Event) -> None:
        """Invalidate the cached resolution when setup fails: an index may now need credentials."""
        if isinstance(event, SetupFailed):
            resolution_cache.invalidate_cache(self.config)


@dataclass(frozen=True)
class SubmitOptions:
    """The inputs of a submission that are not settings."""

    dashboard: Dashboard | None = None
    """An open connection to use. By default, `submit` opens one."""
    job_id: str | None = None
    """By default, an ID is generated."""
    stdin: StdinSpec | None = None
    confirm: Callable[[Submission], bool] = lambda _: True
    """Called before anything is uploaded. If it returns False, the job is not started."""
    standby: "Standby | None" = None
    """A job that was submitted ahead. It is used if it can run the plan."""


def submit(
    config: Config,
    bundle: Bundle | None,
    recorder: Recorder,
    options: SubmitOptions,
    rerun: RerunRequest | None = None,
) -> Submission:
    """Build the bundle unless one is passed, then plan, upload and start the job.

    The caller must close a connection that is opened here, unless this function raises.
    """
    validate_submission(config, options.job_id, has_input=options.stdin is not None)
    secrets = collect_secrets(config)

    with ExitStack() as on_failure:
        dashboard = options.dashboard or on_failure.enter_context(open_dashboard(config, bundle))
        config, target = adapt_to_cluster(config, dashboard)
        if options.stdin:
            dashboard.require_log_files("forwarding stdin")
        original = None
        if rerun:
            from rayjob.history.continuation import continue_rerun

            original, request = continue_rerun(dashboard, rerun)
            config = replace(config, request=request)
        after = resolve_after(dashboard, config.request.after)

        if bundle:
            report_python_change(find_bundle_python_request(bundle), target)
        bundle = prepare_bundle(config, bundle, target)

        text_log = not dashboard.serves_log_files
        plan, uploads = create_plan(
            config, bundle, secrets, options.job_id, options.stdin, text_log
        )
        if original or config.settings.inputs:
            resolver = _create_input_resolver(config, dashboard, bundle, after, original)
            plan = resolver.add_start_files(plan, secrets.files)
        plan = add_queue(plan, config, dashboard, after)
        standby = options.standby if options.standby and options.standby.can_run(plan) else None
        if standby:
            plan = standby.adopt_plan(plan)

        submission = Submission(config, dashboard, bundle, plan)
        if options.confirm(submission):
            id_is_new = options.job_id is None
            submission = _start_and_record(submission, uploads, recorder, standby, id_is_new)
        on_failure.pop_all()
    return submission


def submit_request(request: Request, bundle: Bundle | None, options: SubmitOptions) -> Submission:
    """Load the settings for `request`, and submit the job that they describe."""
    config = load_submit_config(request, bundle)
    # The project's current files need not match a bundle that was built earlier.
    recorder = Recorder(config, extra_files={}) if bundle else Recorder(config)
    return submit(config, bundle, recorder, options)


def submit_rerun(rerun: RerunRequest, options: SubmitOptions) -> Submission:
    """Submit a recorded job's bundle and settings as a new job."""

    def confirm(submission: Submission) -> bool:
        rerun.warn_about_changed_secrets(submission.plan.secret_names)
        return options.confirm(submission)

    recorder = Recorder(rerun.config, rerun.extra_files)
    return submit(rerun.config, rerun.bundle, recorder, replace(options, confirm=confirm), rerun)


def open_dashboard(config: Config, bundle: Bundle | None = None) -> Dashboard:
    """Connect to the selected cluster. `local` starts with the Ray of `bundle`, or of the lock."""
    if config.is_local:
        ray_version = bundle.manifest.ray_version if bundle else get_local_versions(config)[1]
        session = open_local_session(config, ray_version)
    else:
        session = open_session(config)
    return RecordingDashboard(session, config.cluster.name)


def adapt_to_cluster(config: Config, dashboard: Dashboard) -> tuple[Config, Target]:
    """Return the settings and the build target for the connected cluster."""
    if not dashboard.is_supported:
        raise ClusterError(f"the cluster runs Ray {dashboard.ray_version}", "use Ray 2.47 or later")
    target = Target(dashboard.ray_version, dashboard.python_version)
    if dashboard.is_local:
        return _apply_local_overrides(config), replace(target, platforms=(get_local_platform(),))
    return config, target


def prepare_bundle(config: Config, prebuilt_bundle: Bundle | None, target: Target) -> Bundle:
    """Build a bundle for `target`, or validate `prebuilt_bundle`. Then enforce the policies."""
    if prebuilt_bundle:
        check_bundle_compatibility(prebuilt_bundle, target)
        reject_known_secrets(config, prebuilt_bundle, is_prebuilt=True)
        bundle = ensure_installer(prebuilt_bundle, config, target)
    else:
        bundle = build_bundle(config, target)
    enforce_policies(config, bundle, target, is_prebuilt=prebuilt_bundle is not None)
    return bundle


def _create_input_resolver(
    config: Config,
    dashboard: Dashboard,
    bundle: Bundle,
    after: Sequence[JobRecord],
    original: Spec | None,
) -> "InputResolver":
    from rayjob.history.jobs import iter_cluster_jobs
    from rayjob.job.inputs import InputResolver

    list_jobs = partial(iter_cluster_jobs, dashboard)
    return InputResolver(config, dashboard, bundle, after, list_jobs, original)


def _start_and_record(
    submission: Submission,
    uploads: Sequence[Upload],
    recorder: Recorder,
    standby: "Standby | None",
    id_is_new: bool,
) -> Submission:
    """Upload and start the job, and add it to the history unless it existed already."""
    dashboard, plan = submission.dashboard, submission.plan
    with recorder.prepare(submission.bundle, plan, uploads) as commit_record:
        if standby:
            uploaded_bytes = standby.start_job(plan, uploads)
        else:
            uploaded_bytes = start_job(dashboard, plan, uploads, id_is_new)
        is_attached = not id_is_new and dashboard.get_job(plan.id).nonce != plan.spec.nonce
        if not is_attached:
            commit_record()
    return replace(submission, uploaded_bytes=uploaded_bytes, is_attached=is_attached)


def get_local_versions(config: Config) -> tuple[str | None, str | None]:
    """Return the versions of Python and Ray that the project's `local` cluster runs."""
    from rayjob.cluster.python_support import explain_missing_ray, find_project_python

    target = Target(python=find_project_python(config).version, platforms=(get_local_platform(),))
    with explain_missing_ray(config):
        return target.python, get_locked_ray_version(_apply_local_overrides(config), target)


def _apply_local_overrides(config: Config) -> Config:
    """Override the settings that describe a remote cluster's nodes.

    The local cluster has only Ray installed, and a temporary HOME that the job must not inherit.
    """
    overrides: dict[str, object] = {
        "provided": [],
        "python-version": None,
        "python-platform": None,
        "env": {"HOME": os.path.expanduser("~"), **config.settings.env},
    }
    return config.with_layer(overrides, "the local cluster")
