"""Finds a recorded job by its ID or project, in the local history or in a store."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from rayjob.errors import ConfigError
from rayjob.history import eviction, index
from rayjob.history.index import IndexEntry
from rayjob.history.objects import ObjectDatabase
from rayjob.history.record import HistoryEntry, SubmissionRecord, assemble_entry
from rayjob.history.recorder import store_contents
from rayjob.job import identity
from rayjob.job.control import match_partial_id
from rayjob.progress import format_size
from rayjob.protocol.job_record import JobRecord
from rayjob.protocol.queue import get_point_id, parse_point_id, substitute_values
from rayjob.protocol.results import NONCE_PREFIX_LENGTH

StoreUrlProvider = Callable[[], Collection[str]]
"""Returns the stores to search. It is called only if the local history does not have the job."""


_MANIFEST_SUBMITTER = "kuberay"


class _NoMatchError(ConfigError):
    """No recorded job has the requested ID."""


def find_latest_entry(
    projects: Collection[str] | None, get_store_urls: StoreUrlProvider = tuple
) -> HistoryEntry:
    """Return the current user's latest job of one of `projects`, or of any project if None."""
    submitter = identity.get_submitter_id()
    project_keys = {index.get_project_key(name) for name in projects or ()}
    for index_entry in reversed(index.list_entries()):
        matches_project = projects is None or index_entry.project_key in project_keys
        if index_entry.submitter == submitter and matches_project:
            return find_entry(index_entry.id, get_store_urls, index_entry.nonce)
    qualifier = f" of {', '.join(sorted(projects)[:3])}" if projects else ""
    raise ConfigError(
        f"the history on this machine has no job{qualifier} that you submitted",
        "give a job's ID, or start one with `rayjob submit`",
    )


def find_entry(
    partial_id: str, get_store_urls: StoreUrlProvider = tuple, nonce: str | None = None
) -> HistoryEntry:
    """Return the job whose ID contains `partial_id`, and whose nonce is `nonce` if that is set.

    A job that only a store has is copied into the local history first. A point of a sweep is
    derived from the sweep's entry.
    """
    try:
        return _find_own_entry(partial_id, get_store_urls, nonce)
    except _NoMatchError:
        job_id, at_sign, token = partial_id.partition("@")
        point = parse_point_id(job_id)
        if not point:
            raise
    sweep_entry = _find_own_entry(point[0] + at_sign + token, get_store_urls, nonce)
    return _create_point_entry(sweep_entry, point[1])


def find_job_entry(job: JobRecord) -> HistoryEntry:
    """Return the entry of a cluster's `job`, by nonce as well as by ID, which can be reused."""
    store_url = job.get_tag("store")
    # A job that rayjob did not submit has no nonce, and must match no entry.
    return find_entry(job.id, lambda: [store_url] if store_url else [], job.nonce or "none")


def _create_point_entry(entry: HistoryEntry, index: int) -> HistoryEntry:
    plan = entry.record.plan
    queue = plan.spec.queue
    if not queue or not queue.sweep or index not in queue.sweep.indexes:
        raise ConfigError(f"{plan.id} has no point {index}", f"see `rayjob list --sweep {plan.id}`")
    spec = replace(
        plan.spec,
        command=substitute_values(plan.spec.command, queue.sweep.get_values(index)),
        resumed_runs=queue.resumed_runs.get(str(index), ()),
        queue=replace(queue, sweep=None, resumed_runs={}),
    )
    plan = replace(plan, id=get_point_id(plan.id, index), spec=spec)
    return replace(entry, record=replace(entry.record, plan=plan))


def _find_own_entry(
    partial_id: str, get_store_urls: StoreUrlProvider, nonce: str | None
) -> HistoryEntry:
    local_match = _match_entry(partial_id, nonce, index.list_entries())
    if local_match and local_match.has_record:
        return _read_entry(local_match)
    for store_url in get_store_urls():
        if local_match:
            copied = _copy_from_store(store_url, local_match.id, local_match.nonce)
        else:
            copied = _copy_from_store(store_url, partial_id, nonce)
        if copied:
            return _read_entry(copied)
    if local_match:
        raise _create_missing_record_error(local_match)
    raise _NoMatchError(
        f"no job in the history matches `{partial_id}`",
        "check the ID; for another user's job or a manifest's, name a --cluster that has a `store`",
    )


def _create_missing_record_error(entry: IndexEntry) -> ConfigError:
    failure = entry.read_failure()
    if failure:
        return ConfigError(
            f"{entry.id} could not be recorded in {index.get_history_directory()}: {failure}",
            "correct that, and submit it from its source",
        )
    size_limit = format_size(eviction.get_size_limit())
    return ConfigError(
        f"{entry.id} is no longer in the history, which is limited to {size_limit}",
        "submit it from its source; raise RAYJOB_HISTORY_SIZE to retain more jobs",
    )


def _match_entry(
    partial_id: str, nonce: str | None, entries: Sequence[IndexEntry]
) -> IndexEntry | None:
    """Select the entry for `partial_id`, which needs the form `ID@TOKEN` if the ID was reused."""
    partial_id, _, nonce_prefix = partial_id.partition("@")
    candidates = [entry for entry in entries if entry.nonce.startswith(nonce or nonce_prefix)]
    job_id = match_partial_id(partial_id, dict.fromkeys(entry.id for entry in candidates))
    matches = [entry for entry in candidates if entry.id == job_id]
    if len(matches) > 1:
        labels = ", ".join(
            f"{entry.id}@{entry.nonce[:NONCE_PREFIX_LENGTH]}" for entry in matches[-4:]
        )
        raise ConfigError(
            f"{len(matches)} jobs in the history have the ID {job_id}",
            f"name one, newest last: {labels}",
        )
    return matches[0] if matches else None


def _copy_from_store(store_url: str, partial_id: str, nonce: str | None) -> IndexEntry | None:
    """Copy the matching job, if the store has one, into the local history, and return its entry."""
    from rayjob.cluster.object_store import ObjectStore
    from rayjob.history import remote

    store = ObjectStore(store_url)
    index_entry = _match_entry(partial_id, nonce, remote.list_remote_entries(store))
    if index_entry:
        key = remote.get_job_key(index_entry)
    else:
        index_entry = _find_manifest_run(store_url, partial_id, nonce)
        if not index_entry:
            return None
        key = remote.get_manifest_key(index_entry.nonce)
    try:
        with (
            remote.download_entry(store, key) as entry,
            eviction.open_for_writing(index_entry) as database,
        ):
            record = store_contents(entry, database)
            # All runs of a manifest share one record, and each has its own ID.
            record = replace(record, plan=replace(record.plan, id=index_entry.id))
            database.write_file(index_entry.path, [record.dumps()])
    except ValueError as error:
        raise ConfigError(
            f"{index_entry.id} is incomplete or damaged in {store_url}: {error}",
            "ask its submitter to rerun it, which uploads it again",
        ) from None
    return index_entry


def _find_manifest_run(store_url: str, partial_id: str, nonce: str | None) -> IndexEntry | None:
    """Return an entry for the matching job in a store, if KubeRay has submitted it."""
    from rayjob.job.stored_jobs import find_stored_run

    # KubeRay's IDs have no dot, and the ID of a sweep's point may be a part of several others.
    run = None if "." in partial_id else find_stored_run(store_url, partial_id)
    job = run.job if run else None
    if not job or not job.nonce or not job.is_manifest_run or nonce not in (None, job.nonce):
        return None
    project_key = index.get_project_key(job.get_tag("project") or "")
    entry = IndexEntry(int(job.started * 1e9), _MANIFEST_SUBMITTER, project_key, job.nonce, job.id)
    # The values come from the store, and must not name a path outside the history.
    return next(iter(index.parse_entries([entry.file_name])), None)


def _read_entry(index_entry: IndexEntry) -> HistoryEntry:
    history_directory = index.get_history_directory()
    database = ObjectDatabase(history_directory)
    try:
        record = SubmissionRecord.loads(index_entry.path.read_bytes())
        blobs = database.read_files(record.listing_hashes)
        entry = assemble_entry(record, database.read_blob(record.description_hash), blobs)
    except ValueError as error:
        raise ConfigError(
            f"the history of {index_entry.id} in {history_directory} is damaged: {error}",
            "submit it from its source",
        ) from None
    is_from_current_user = index_entry.submitter == identity.get_submitter_id()
    return replace(entry, is_from_current_user=is_from_current_user)
