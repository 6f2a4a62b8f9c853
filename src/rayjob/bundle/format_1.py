"""Removes the credentials from a format 1 bundle, which was built without redaction."""

import io
import zipfile
from dataclasses import replace
from typing import TYPE_CHECKING

from rayjob.bundle.blob import Blob
from rayjob.bundle.files.redaction import (
    is_packaging_file,
    redact_file,
    redact_member,
    redact_settings,
)
from rayjob.bundle.wheels.wheel_file import copy_archive

if TYPE_CHECKING:
    from rayjob.bundle.model import Bundle


def redact_bundle(bundle: "Bundle") -> "Bundle":
    """Redact the settings and the packaging files of a format 1 `bundle`. Others are unchanged."""
    if not bundle.settings.is_format_1:
        return bundle
    environment = bundle.environment
    entries = {path: _redact_entry(path, blob) for path, blob in bundle.entries.items()}
    for package in environment.packages:
        for path in (package.wheel, package.source and package.source.path):
            if path:
                entries[path] = _redact_archive(path, entries[path])
    return replace(
        bundle,
        manifest=replace(bundle.manifest, settings=bundle.settings.remove_credentials()),
        environment=replace(environment, uv_settings=redact_settings(environment.uv_settings)),
        entries=entries,
    )


def _redact_entry(path: str, blob: Blob) -> Blob:
    if not is_packaging_file(path):
        return blob
    return Blob.from_bytes(redact_file(path, blob.read()), blob.executable)


def _redact_archive(path: str, blob: Blob) -> Blob:
    """Redact the packaging files in a local package's wheel or source archive."""
    with zipfile.ZipFile(io.BytesIO(blob.read())) as archive:
        archive.filename = path
        names = [info.filename for info in archive.infolist() if not info.is_dir()]
        members = {name: redact_member(archive, name) for name in names}
        if not any(members.values()):
            return blob
        output = io.BytesIO()
        copy_archive(archive, members, output)
    return Blob.from_bytes(output.getvalue())
