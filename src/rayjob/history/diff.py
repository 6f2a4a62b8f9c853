"""Compares two recorded jobs or bundles."""

import difflib
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from rayjob import cache
from rayjob.bundle.blob import Blob
from rayjob.bundle.model import Bundle
from rayjob.config.layers import merge_values
from rayjob.config.model import RunSettings
from rayjob.history.record import HistoryEntry, SubmissionRecord
from rayjob.job.inputs import describe_input, get_target_key
from rayjob.protocol import codec
from rayjob.protocol.environment import Environment
from rayjob.protocol.uploads import FILES_PREFIX

_MAX_PATCHED_FILE_BYTES = 2**20


@dataclass(frozen=True)
class Change:
    """A value that differs between `a` and `b`. It is None for the side that does not have it."""

    name: str
    a: Any
    b: Any


@dataclass(frozen=True)
class Difference:
    """The changes by category. Field names, also those of `Change`, are the CLI's JSON keys."""

    command: tuple[Change, ...]
    origin: tuple[Change, ...]
    settings: tuple[Change, ...]
    pins: tuple[Change, ...]
    wheels: tuple[Change, ...]
    files: tuple[Change, ...]
    """Here and in `wheels`, a value is a SHA-256, followed by ` executable` if the file is."""


@dataclass(frozen=True)
class _PackageRelease:
    version: str
    files_digest: str
    """Distinguishes packages that have the same version but come from different indexes."""


def compute_difference(a: HistoryEntry | Bundle, b: HistoryEntry | Bundle) -> Difference:
    summary_a = _summarize(a)
    summary_b = _summarize(b)
    changes = {
        category: _compare_values(summary_a[category], summary_b[category])
        for category in summary_a
    }
    return Difference(**changes)


def create_patch(a: HistoryEntry | Bundle, b: HistoryEntry | Bundle, name: str) -> str:
    """Return a unified diff of the project file `name`."""
    old_blob = _get_bundle(a).entries.get(FILES_PREFIX + name)
    new_blob = _get_bundle(b).entries.get(FILES_PREFIX + name)
    old_lines = _read_text_lines(old_blob)
    new_lines = _read_text_lines(new_blob)
    if old_lines is None or new_lines is None:
        return f"Binary or large files a/{name} and b/{name} differ\n"
    lines = difflib.unified_diff(
        old_lines,
        new_lines,
        fromfile=f"a/{name}" if old_blob else "/dev/null",
        tofile=f"b/{name}" if new_blob else "/dev/null",
    )
    return "".join(
        line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n" for line in lines
    )


def flatten_settings(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each value in the nested tables `values` with its dotted key."""
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from flatten_settings(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _get_bundle(side: HistoryEntry | Bundle) -> Bundle:
    return side.bundle if isinstance(side, HistoryEntry) else side


def _read_text_lines(blob: Blob | None) -> list[str] | None:
    """Return the lines of `blob` with their line feeds, or None if it is binary or too large."""
    if blob is None:
        return []
    if blob.size > _MAX_PATCHED_FILE_BYTES:
        return None
    data = blob.read()
    if b"\0" in data:
        return None
    # Unlike `splitlines`, this splits only at line feeds, as diff does.
    *terminated_lines, last_line = data.decode(errors="backslashreplace").split("\n")
    lines = [f"{line}\n" for line in terminated_lines]
    return [*lines, last_line] if last_line else lines


def _summarize(side: HistoryEntry | Bundle) -> dict[str, Mapping[str, Any]]:
    """Return the values to compare, by the name of their field in `Difference`."""
    bundle = _get_bundle(side)
    if isinstance(side, HistoryEntry):
        settings = _get_recorded_settings(side.record)
        command = list(side.record.plan.spec.command)
        start_directory = side.record.plan.spec.start_directory
    else:
        settings = _get_bundle_settings(bundle)
        command = RunSettings(entrypoint=settings.pop("entrypoint", [])).command
        start_directory = ""
    files, wheels = _summarize_entries(bundle)
    return {
        "command": {"command": shlex.join(command) or None, "folder": start_directory or None},
        "origin": _summarize_origin(bundle),
        "settings": dict(flatten_settings(settings)),
        "pins": _summarize_packages(bundle),
        "wheels": wheels,
        "files": files,
    }


def _get_recorded_settings(record: SubmissionRecord) -> dict[str, Any]:
    spec = record.plan.spec
    sweep = spec.queue.sweep if spec.queue else None
    return {
        **record.settings,
        "inputs": {"".join(get_target_key(each)): describe_input(each) for each in spec.inputs},
        "resumes": spec.resumed_runs[-1].job_id if spec.resumed_runs else None,
        "sweep": {name: list(values) for name, values in sweep.parameters.items()} if sweep else {},
        "secrets": sorted(record.plan.secret_names) or None,
        "job": record.job,
        "cluster": record.cluster or record.connection.get("address"),
    }


def _get_bundle_settings(bundle: Bundle) -> dict[str, Any]:
    stored = bundle.settings
    job_settings = stored.jobs.get(stored.job or "", {})
    settings: dict[str, Any] = {}
    for values in (stored.run_settings, stored.cluster_run_settings, job_settings, stored.flags):
        settings = merge_values(settings, values)
    return {**settings, "job": stored.job, "cluster": stored.cluster}


def _summarize_origin(bundle: Bundle) -> dict[str, str | None]:
    manifest = bundle.manifest
    commit = manifest.commit
    if commit and manifest.dirty:
        commit += " with changes"
    return {"project": f"{manifest.name} {manifest.version}", "commit": commit}


def _summarize_entries(bundle: Bundle) -> tuple[dict[str, str], dict[str, str]]:
    """Return the hashes of the project's files, and those of the other entries, by path."""
    # An editable package's regular wheel would only repeat the changes to its files.
    editable_wheels = {
        package.wheel
        for environment in (bundle.environment, *bundle.environments.values())
        for package in environment.packages
        if package.is_editable
    }
    files = {}
    wheels = {}
    for path, blob in bundle.entries.items():
        if path in editable_wheels:
            continue
        summary = f"{blob.sha256} executable" if blob.executable else blob.sha256
        if path.startswith(FILES_PREFIX):
            files[path.removeprefix(FILES_PREFIX)] = summary
        else:
            wheels[path] = summary
    files.update(dict.fromkeys(bundle.manifest.directories, "folder"))
    files.update({name: f"link to {target}" for name, target in bundle.manifest.symlinks.items()})
    return files, wheels


def _summarize_packages(bundle: Bundle) -> dict[str, _PackageRelease]:
    releases = {}
    for environment_name, environment in {"": bundle.environment, **bundle.environments}.items():
        for name, marker, release in _list_releases(environment):
            label = f"{name}; {marker}" if marker else name
            if environment_name:
                label += f" (in {environment_name})"
            releases[label] = release
    return releases


def _list_releases(environment: Environment) -> Iterator[tuple[str, str | None, _PackageRelease]]:
    """Yield the name, marker and release of each package in `environment`."""
    for pin in environment.pins:
        files = [file.hashes or file.url for file in pin.files]
        yield pin.name, pin.marker, _create_release(pin.version or "", files)
    for package in environment.packages:
        yield package.name, package.marker, _create_release(f"{package.version} (local)")
    for provided in environment.provided:
        yield provided.name, provided.marker, _create_release(f"{provided.version} (provided)")


def _create_release(version: str, files: object = None) -> _PackageRelease:
    return _PackageRelease(version, cache.compute_digest(codec.to_plain(files))[:8])


def _compare_values(a: Mapping[str, Any], b: Mapping[str, Any]) -> tuple[Change, ...]:
    changes = []
    for name in sorted({*a, *b}):
        old = a.get(name)
        new = b.get(name)
        if old != new:
            changes.append(Change(name, _format_value(old, new), _format_value(new, old)))
    return tuple(changes)


def _format_value(value: Any, other_value: Any) -> Any:
    """Show a release as its version, and add its digest only if nothing else differs."""
    if not isinstance(value, _PackageRelease):
        return value
    if other_value is not None and other_value.version == value.version:
        return f"{value.version} (files {value.files_digest})"
    return value.version
