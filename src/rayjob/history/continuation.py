"""Decides what a rerun takes over from the original's run: inputs, results, points, `--after`."""

from dataclasses import replace

from rayjob.cluster.dashboard import Dashboard
from rayjob.config.loader import Request
from rayjob.errors import ConfigError
from rayjob.history.rerun import RerunRequest
from rayjob.history.statuses import read_statuses
from rayjob.job.local_sweeps import SavedSweeps
from rayjob.job.plan import Plan
from rayjob.job.pull.local_jobs import list_local_runs
from rayjob.job.records import StoredRun
from rayjob.job.runs import find_results, find_submitted_job, list_started_runs, read_run_record
from rayjob.protocol.inputs import RunReference
from rayjob.protocol.job_record import JobRecord
from rayjob.protocol.queue import QueueSpec, get_attempt_id, get_attempt_nonce, get_point_id
from rayjob.protocol.spec import Spec, get_manifest_suffix

_MAX_ATTEMPT_NUMBER = 1000


def continue_rerun(cluster: Dashboard, rerun: RerunRequest) -> tuple[Spec, Request]:
    """Return the original's spec with the runs that `rerun` starts from, and the new request."""
    plan = rerun.original
    request = rerun.config.request
    queue = plan.spec.queue or QueueSpec()
    spec = replace(plan.spec, queue=queue)
    if not rerun.resumes and not queue.dependencies:
        return spec, replace(request, sweep=queue.sweep)

    job, points = _find_original(cluster, plan)
    runs = [run for point in points for run in list_started_runs(point)]
    if not job and not queue.sweep:
        runs = _find_unlisted_runs(cluster, plan)
    if not runs and not request.after and (job or not _was_seen_running(spec.nonce)):
        source_ids = {each.source.job_id for each in spec.inputs}
        ids = [each.job_id for each in queue.dependencies if each.job_id not in source_ids]
        request = replace(request, after=ids)
    spec = _pin_inputs(cluster, spec, runs)

    if rerun.resumes:
        _validate_resume(plan, job, runs)
    if rerun.resumes and queue.sweep:
        queue = _resume_sweep(cluster, plan.id, queue, points)
    elif rerun.resumes:
        # Without `job`, each run has been found by its results.
        runs = _mark_unrecorded_runs(cluster, job) if job else runs
        spec = replace(spec, resumed_runs=(*spec.resumed_runs, *runs))
    return replace(spec, queue=queue), replace(request, sweep=queue.sweep)


def _find_original(cluster: Dashboard, plan: Plan) -> tuple[JobRecord | None, list[JobRecord]]:
    """Return the record of `plan`, and the points of a sweep or else that record itself."""
    job = find_submitted_job(cluster, plan.id, plan.spec.nonce)
    if not job and plan.spec.queue and plan.spec.queue.sweep and cluster.is_local:
        cluster = SavedSweeps()
        job = cluster.find_job(plan.id)
        job = job if job and job.nonce == plan.spec.nonce else None
    if not job:
        return None, []
    return job, cluster.list_points(job) if job.is_sweep else [job]


def _was_seen_running(nonce: str) -> bool:
    """Return whether the history knows that a job ran, which its cluster may no longer show."""
    status = read_statuses().get(nonce)
    return status is not None and status.status in ("RUNNING", "SUCCEEDED")


def _validate_resume(plan: Plan, job: JobRecord | None, runs: list[RunReference]) -> None:
    is_sweep = bool(plan.spec.queue and plan.spec.queue.sweep)
    if not job and is_sweep:
        raise ConfigError(
            f"cannot resume the sweep {plan.id}: this cluster does not know which of its "
            "points have succeeded",
            f"resume single points, as in `rayjob rerun {plan.id}.0 --resume`",
        )
    if not job and not runs:
        raise ConfigError(
            f"cannot resume {plan.id}: its results were deleted, or are on another cluster",
            "drop --resume to run it from the start",
        )
    if job and not job.is_finished and not is_sweep:
        raise ConfigError(
            f"cannot resume {job.id}, which is {job.status}",
            f"first run `rayjob wait {job.id}` or `rayjob stop {job.id}`",
        )


def _find_unlisted_runs(cluster: Dashboard, plan: Plan) -> list[RunReference]:
    """Return the runs of a job that only a store, or an earlier `local` cluster, has."""
    spec = plan.spec
    run_ids = [spec.nonce + (get_manifest_suffix(plan.id) if spec.manifest_metadata else "")]
    if spec.queue:
        # An attempt that Ray expired has a number too, so `retries` does not bound the numbers.
        numbers = range(1, _MAX_ATTEMPT_NUMBER)
        run_ids = [get_attempt_nonce(spec.nonce, get_attempt_id(plan.id, n)) for n in numbers]
        known_ids = set(list_local_runs()) if cluster.is_local else set()
        last_record = StoredRun(spec.store_url, plan.id, "").record if spec.store_url else None
        known_ids.add(last_record.run_id if last_record else "")
        known_counts = [number for number in numbers if run_ids[number - 1] in known_ids]
        run_ids = run_ids[: max(spec.queue.retries + 1, *known_counts, 0)]
    runs = [RunReference(plan.id, run_id, spec.store_url) for run_id in run_ids]
    find_run = find_results if cluster.is_local else read_run_record
    return [run for run in runs if find_run(cluster, run)]


def _pin_inputs(cluster: Dashboard, spec: Spec, runs: list[RunReference]) -> Spec:
    """Complete the inputs that were unfinished at the submission, from a record of `runs`."""
    if all(each.digest for each in spec.inputs):
        return spec
    for run in runs:
        record = read_run_record(cluster, run)
        if record and record.inputs:
            return replace(spec, inputs=record.inputs)
    return spec


def _mark_unrecorded_runs(cluster: Dashboard, job: JobRecord) -> list[RunReference]:
    """Return the runs of `job`. One that failed may have died before it had a record."""
    runs = list_started_runs(job)
    if job.status == "SUCCEEDED" or job.is_restored:
        return runs
    return [replace(run, may_be_missing=not read_run_record(cluster, run)) for run in runs]


def _resume_sweep(
    cluster: Dashboard, sweep_id: str, queue: QueueSpec, points: list[JobRecord]
) -> QueueSpec:
    """Select the points that have neither succeeded nor yet to finish, each with its own runs."""
    assert queue.sweep
    points_by_id = {point.id: point for point in points}
    indexes = []
    resumed_runs = {}
    for index in queue.sweep.indexes:
        point = points_by_id.get(get_point_id(sweep_id, index))
        if point and (point.status == "SUCCEEDED" or not point.is_finished):
            continue
        indexes.append(index)
        runs = _mark_unrecorded_runs(cluster, point) if point else []
        runs = [*queue.resumed_runs.get(str(index), ()), *runs]
        if runs:
            resumed_runs[str(index)] = tuple(runs)
    if not indexes:
        raise ConfigError(
            f"every point of {sweep_id} has succeeded or is unfinished, so none can be resumed",
            "drop --resume to run them all again",
        )
    sweep = replace(queue.sweep, selected_indexes=tuple(indexes))
    return replace(queue, sweep=sweep, resumed_runs=resumed_runs)
