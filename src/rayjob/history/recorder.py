"""Records a submission in the history. A failure to record is a warning, and the job still runs."""

import os
import posixpath
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial

from rayjob.bundle.blob import Blob
from rayjob.bundle.files import redaction
from rayjob.bundle.model import Bundle
from rayjob.config.loader import Config
from rayjob.errors import RayjobError
from rayjob.history import eviction, index
from rayjob.history.index import IndexEntry
from rayjob.history.objects import ObjectDatabase
from rayjob.history.record import (
    EXTRA_FILES_PREFIX,
    HistoryEntry,
    SubmissionRecord,
    create_record,
    serialize_description,
)
from rayjob.job import identity
from rayjob.job.plan import Plan
from rayjob.job.uploads import Upload
from rayjob.progress import format_size, log
from rayjob.protocol.uploads import FILES_PREFIX

Commit = Callable[[], None]


@dataclass(frozen=True)
class Recorder:
    """Records a submission in the local history, and in the cluster's store if it has one."""

    config: Config
    extra_files: Mapping[str, Blob] | None = None
    """Project files to record with the bundle. If None, they are read from the project."""

    @contextmanager
    def prepare(self, bundle: Bundle, plan: Plan, uploads: Sequence[Upload]) -> Iterator[Commit]:
        """Store the bundle's files now, before they can change, and yield a commit function.

        Call that once the cluster has accepted the job. Until then, the job is not in the history.
        """
        extra_files = self.extra_files
        if extra_files is None:
            extra_files = collect_extra_files(self.config, bundle)
        entry = HistoryEntry(create_record(self.config, plan), bundle, extra_files)
        index_entry = IndexEntry(
            timestamp_ns=time.time_ns(),
            submitter=identity.get_submitter_id(),
            project_key=index.get_project_key(bundle.manifest.name),
            nonce=plan.spec.nonce,
            id=plan.id,
        )
        with ExitStack() as stack:
            commit_steps = [_prepare_local_entry(index_entry, entry, stack)]
            if plan.spec.store_url:
                from rayjob.history.remote import get_job_key, upload_entry

                upload = upload_entry(get_job_key(index_entry), entry, uploads)
                commit_steps.append(stack.enter_context(upload))

            def commit() -> None:
                for step in commit_steps:
                    step()

            yield commit


def store_contents(entry: HistoryEntry, database: ObjectDatabase) -> SubmissionRecord:
    """Add the files of `entry` to `database`, and return its record with their hashes set."""
    bundle = entry.bundle
    wheel_paths = {
        package.wheel
        for environment in (bundle.environment, *bundle.environments.values())
        for package in environment.packages
        if package.wheel
    }
    listing_hashes = database.add_files({**bundle.entries, **entry.extra_files}, wheel_paths)
    description_hash = database.add_blob(serialize_description(bundle))
    return replace(entry.record, description_hash=description_hash, listing_hashes=listing_hashes)


def collect_extra_files(config: Config, bundle: Bundle) -> dict[str, Blob]:
    """Read the files that a checkout needs but the bundle lacks, such as a workspace's lock."""
    project = config.optional_project
    if project is None:
        return {}
    extra_files = {}
    for path in (project.lock_path, *(pyproject.path for pyproject in project.pyprojects)):
        relative_path = os.path.relpath(path, project.directory)
        name = posixpath.normpath(bundle.manifest.workdir + relative_path)
        if FILES_PREFIX + name in bundle.entries or name.startswith("../"):
            continue
        with suppress(OSError, RayjobError):
            content = redaction.redact_file(name, path.read_bytes(), str(path))
            extra_files[EXTRA_FILES_PREFIX + name] = Blob.from_bytes(content)
    return extra_files


def _prepare_local_entry(index_entry: IndexEntry, entry: HistoryEntry, stack: ExitStack) -> Commit:
    """Store the contents of `entry`, and protect them from eviction until `stack` is closed.

    A failure is reported only on commit, since a job that does not start needs no record.
    """
    try:
        _check_size_limit(entry.bundle)
        database = stack.enter_context(eviction.open_for_writing(index_entry))
        record = store_contents(entry, database)
    except (OSError, RayjobError) as error:
        return partial(_report_failure, index_entry, error)
    return partial(_write_record, index_entry, record, database)


def _check_size_limit(bundle: Bundle) -> None:
    size_limit = eviction.get_size_limit()
    if bundle.size > size_limit:
        raise RayjobError(
            f"its bundle has {format_size(bundle.size)}, "
            f"and RAYJOB_HISTORY_SIZE is {format_size(size_limit)}"
        )


def _write_record(
    index_entry: IndexEntry, record: SubmissionRecord, database: ObjectDatabase
) -> None:
    try:
        database.write_file(index_entry.path, [record.dumps()])
    except OSError as error:
        _report_failure(index_entry, error)


def _report_failure(index_entry: IndexEntry, error: OSError | RayjobError) -> None:
    reason = error.message if isinstance(error, RayjobError) else error.strerror or str(error)
    # Without an entry, `rayjob rerun` would take the previous job for the latest.
    with suppress(OSError):
        index.create_records_directory()
        index_entry.mark_failed(reason)
    log.warning(
        "cannot record this job for `rerun` in %s: %s (RAYJOB_HISTORY_DIR sets the directory)",
        index.get_history_directory(),
        reason,
    )
