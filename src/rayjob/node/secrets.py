"""A job's secrets on a node. They are stored in one private directory, while the job runs there."""

from __future__ import annotations

import os
import shutil
from pathlib import Path

from ..protocol.uploads import INDEX_FILENAME, UploadIndex
from . import uploads
from .context import JobContext
from .locks import hold_lock


def load_secrets(job: JobContext) -> UploadIndex:
    """Return the index of the job's secrets upload.

    The first call moves the upload out of Ray's cache, which would store it until the cache fills.
    """
    uri = job.spec.secrets_upload
    if uri is None:
        return UploadIndex()
    upload_directory = _get_upload_directory(job)
    job.create_secrets_directory()
    with hold_lock(job.secrets_directory.parent / "lock"):
        if not (upload_directory / INDEX_FILENAME).exists():
            _move_upload(job, uri, upload_directory)
        _clear_ray_copy(job)
    return uploads.read_index(upload_directory)


def get_secret_files(job: JobContext) -> dict[str, Path]:
    """Map each secret file's path in the job directory to its path in the secrets directory."""
    upload_directory = _get_upload_directory(job)
    return {path: upload_directory / str(row) for row, path in enumerate(load_secrets(job).paths)}


def delete_secrets(job: JobContext) -> None:
    """Delete the secrets from this node. A later process, such as an actor, fetches them again."""
    shutil.rmtree(job.secrets_directory, ignore_errors=True)
    _clear_ray_copy(job)


def _get_upload_directory(job: JobContext) -> Path:
    return job.secrets_directory / "upload"


def _move_upload(job: JobContext, uri: str, destination: Path) -> None:
    destination.mkdir(parents=True, exist_ok=True)
    source = uploads.find_unpacked_upload(uri, job.session_directory)
    if source is None:
        source = uploads.fetch_upload(uri, job.secrets_directory, job.gcs_address)
    # Ray expects its directory to remain, so move the files one by one. The index is moved last,
    # since it marks the upload as complete.
    for name in sorted(os.listdir(source), key=lambda name: name == INDEX_FILENAME):
        (source / name).chmod(0o600)
        (source / name).rename(destination / name)


def _clear_ray_copy(job: JobContext) -> None:
    """Delete the files of the secrets upload from Ray's cache, if Ray has unpacked them."""
    if not job.spec.secrets_upload:
        return
    directory = uploads.find_unpacked_upload(job.spec.secrets_upload, job.session_directory)
    if directory is not None:
        for path in directory.iterdir():
            path.unlink(missing_ok=True)
