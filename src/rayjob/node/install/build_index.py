"""A package index in a directory, which lists the only files that builds may use for some names.

uv stops at the first index that has a page for a name, even an empty page.
"""

from __future__ import annotations

import html
from collections.abc import Mapping, Sequence
from pathlib import Path
from urllib.parse import quote

from ...protocol.environment import DistributionFile
from .. import cache
from ..context import JobContext

# The client has applied `exclude-newer` already, and uv would exclude a file with no upload time.
_LINK_TEMPLATE = '<a href="{}" data-upload-time="1980-01-01T00:00:00Z">{}</a>\n'


def get_build_index(job: JobContext, files: Mapping[str, Sequence[DistributionFile]]) -> Path:
    """Return the directory of an index with `files`, by package name.

    uv caches downloads by index, so equal `files` give the same directory.
    """

    def write_pages(directory: Path) -> None:
        for name, package_files in files.items():
            _write_page(job, directory / "simple" / name, package_files)

    key = cache.compute_key("build-index", dict(files))
    return cache.get_or_create_entry(job, cache.TOOLS, key, write_pages) / "simple"


def _write_page(job: JobContext, directory: Path, files: Sequence[DistributionFile]) -> None:
    directory.mkdir(parents=True)
    links = []
    for file in files:
        if file.path:
            job.uploads.extract_file(file.path, directory / file.filename)
        url = file.url or quote(file.filename)
        if "sha256" in file.hashes:
            url += f"#sha256={file.hashes['sha256']}"
        links.append(_LINK_TEMPLATE.format(html.escape(url), html.escape(file.filename)))
    (directory / "index.html").write_text(f"<!DOCTYPE html>\n{''.join(links)}", "utf-8")
