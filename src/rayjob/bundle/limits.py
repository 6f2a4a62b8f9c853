"""The limits on the size of a bundle, and the messages that say how to meet them."""

import os
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path

from rayjob.bundle.exclude import format_exclude_fix
from rayjob.errors import ConfigError
from rayjob.progress import format_size

MAX_BUNDLE_BYTES = 4 * 2**30
MAX_FILE_COUNT = 100_000
MAX_IMPLICIT_BYTES = 100 * 10**6
"""The limit on files that are bundled without being listed in `additional-files`."""

_MAX_LISTED_PATHS = 5


def enforce_implicit_limit(
    sizes: Mapping[str, int], project_directory: Path, tree_directories: Collection[Path]
) -> None:
    """Limit the files, in wheels too, that are bundled without being in `additional-files`.

    A key of `sizes` is the absolute path of a file under one of `tree_directories`, or a label.
    """
    total = sum(sizes.values())
    if total <= MAX_IMPLICIT_BYTES:
        return
    grouped_sizes: Counter[tuple[Path | None, str]] = Counter()
    prefixes = sorted(((f"{path}/", path) for path in tree_directories), reverse=True)
    for key, size in sizes.items():
        prefix, owner = next((item for item in prefixes if key.startswith(item[0])), ("", None))
        grouped_sizes[owner, _get_group(key.removeprefix(prefix), size, total)] += size

    largest = grouped_sizes.most_common(_MAX_LISTED_PATHS)
    rows = {}
    for (owner, name), size in largest:
        directory = os.path.relpath(owner or project_directory, project_directory)
        rows[f"{directory}/{name}".removeprefix("./")] = size
    (owner, name), _ = largest[0]
    fix = format_exclude_fix(name, owner, project_directory) if owner else "add them to `exclude`"
    raise _create_size_error(
        "the project's files",
        total,
        MAX_IMPLICIT_BYTES,
        rows,
        f"{fix}; list what the job does need in `additional-files`",
    )


def enforce_bundle_limits(sizes: Mapping[str, int]) -> None:
    """Limit the total size and the number of a bundle's entries."""
    fix = "keep large data in storage that the nodes can read, and use `links`"
    enforce_size_limit(MAX_BUNDLE_BYTES, sizes, "the bundle's files", fix)
    if len(sizes) > MAX_FILE_COUNT:
        raise ConfigError(f"the bundle would contain over {MAX_FILE_COUNT:,} files", fix)


def enforce_size_limit(limit: int, sizes: Mapping[str, int], description: str, fix: str) -> None:
    """Raise ConfigError, listing the largest paths, if the sum of `sizes` exceeds `limit`."""
    total = sum(sizes.values())
    if total <= limit:
        return
    grouped_sizes: Counter[str] = Counter()
    for name, size in sizes.items():
        grouped_sizes[_get_group(name, size, total)] += size
    rows = dict(grouped_sizes.most_common(_MAX_LISTED_PATHS))
    raise _create_size_error(description, total, limit, rows, fix)


def _get_group(name: str, size: int, total: int) -> str:
    """Return a file's directory, at most two levels deep, or its name if it is 5% of `total`."""
    directory = "/".join(name.split("/")[:-1][:2])
    return name if size > total / 20 or not directory else f"{directory}/"


def _create_size_error(
    description: str, total: int, limit: int, largest: Mapping[str, int], fix: str
) -> ConfigError:
    rows = "".join(f"\n  {format_size(size):>8}  {name}" for name, size in largest.items())
    return ConfigError(
        f"{description} total {format_size(total)}, over the limit of {format_size(limit)}; "
        f"the largest:{rows}",
        fix,
    )
