"""Creates a job's `StartManifest` from its inputs, resumed runs and earlier attempts."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from ...protocol import input_files
from ...protocol.inputs import InputSpec, RunReference
from ...protocol.naming import is_safe_item
from ...protocol.results import matches_patterns
from ...protocol.spec import Spec
from ..errors import SetupError, log_message
from .listing import RunReader, RunResults
from .manifest import StartFile, StartManifest


def create_manifest(spec: Spec, reader: RunReader, job_paths: Collection[str]) -> StartManifest:
    """`job_paths` are the files and links in the job directory, which no input may replace."""
    existing_paths = set(job_paths)
    parts = []
    for input_spec in spec.inputs:
        part = _resolve_input(input_spec, reader)
        paths = [spec.project_prefix + start_file.file.path for start_file in part.files]
        failure = input_files.check_collisions(input_spec, paths, existing_paths)
        if failure:
            raise SetupError(failure.message, failure.fix)
        existing_paths.update(paths)
        parts.append(part)

    runs = _list_resumed_runs(spec.resumed_runs, reader)
    for reference in spec.earlier_attempts if spec.outputs else ():
        attempt = reader.list_results(reference, spec.outputs, queries_workers=False)
        if attempt:
            paths = [path for path in attempt.deleted_paths if matches_patterns(spec.outputs, path)]
            runs.append(replace(attempt, deleted_paths=frozenset(paths)))
    parts.append(_merge_runs(runs))
    return StartManifest(
        files=tuple(file for part in parts for file in part.files),
        directories=tuple(directory for part in parts for directory in part.directories),
        inputs=tuple(input_spec for part in parts for input_spec in part.inputs),
    )


def _resolve_input(spec: InputSpec, reader: RunReader) -> StartManifest:
    patterns = input_files.create_patterns(spec.path)
    results = reader.list_results(spec.source, patterns, is_input=True)
    if results is None:
        missing = input_files.describe_missing_run(spec)
        raise SetupError(missing.message, missing.fix)
    items = {item.name: item for item in results.items if is_safe_item(item)}
    for name in sorted({item.name for item in results.items} - items.keys()):
        log_message(f"the input {spec.label} lacks {name}, a link out of its job's directory")
    safe_items = list(items.values())
    failure = input_files.check_items(spec, safe_items)
    if failure:
        raise SetupError(failure.message, failure.fix)

    is_covered = spec.path in items or matches_patterns(results.outputs, f"{spec.path}/")
    if results.lost_nodes and not is_covered:
        raise SetupError(
            f"the input {spec.label} may be incomplete: {', '.join(results.lost_nodes)} left the "
            "cluster before its files were listed",
            f"run {spec.source.job_id} again, with that path among its `outputs`",
        )

    directories = {directory.path: directory for directory in results.directories}
    paths = input_files.map_paths(spec, safe_items, directories).items()
    return StartManifest(
        files=tuple(
            results.create_start_file(items[name], path, is_input=True)
            for path, name in paths
            if name in items
        ),
        directories=tuple(
            StartFile(replace(directories[name], path=path), spec.source, is_input=True)
            for path, name in paths
            if name not in items
        ),
        inputs=(replace(spec, digest=input_files.compute_digest(safe_items)),),
    )


def _list_resumed_runs(references: Sequence[RunReference], reader: RunReader) -> list[RunResults]:
    """Return the runs, oldest first, from the last one that has all files of those before it."""
    runs: list[RunResults] = []
    for reference in reversed(references):
        results = reader.list_results(reference, patterns=())
        if results:
            runs.insert(0, results)
            if results.has_restored_files and not any(item.file.error for item in results.items):
                break
        elif not reference.may_be_missing and not any(run.has_restored_files for run in runs):
            raise SetupError(
                f"cannot resume from {reference.job_id}: its results have been deleted, or are on "
                "another cluster",
                "resume another job, or submit this one from its source",
            )
    return runs


def _merge_runs(runs: Iterable[RunResults]) -> StartManifest:
    """Apply the changes of each run to the files of those before it."""
    files: dict[str, StartFile] = {}
    directories: dict[str, StartFile] = {}
    for run in runs:
        for path in run.deleted_paths:
            files.pop(path, None)
        for item in run.items:
            file = item.file
            # A task may delete a restored file on its node, while the driver's node retains it.
            is_deleted = file.is_unmodified and item.name in run.deleted_paths
            if is_deleted or (file.error and file.is_unmodified and item.name in files):
                continue
            if file.error:
                log_message(f"cannot restore {item.name} from {run.reference.job_id}: {file.error}")
            elif ".." not in item.name.split("/") and not item.name.startswith("/"):
                files.pop(item.name, None)
                files[item.name] = run.create_start_file(item, item.name)
        directories.update({each.path: StartFile(each, run.reference) for each in run.directories})
    return StartManifest(tuple(files.values()), tuple(directories.values()))
