"""The history in an object store, which a team shares.

A job's uploads are already in the store, so the history adds only the files that they lack. A job's
object is two lines of gzipped JSON: its record, and the hashes of its contents.
"""

import gzip
import json
import re
import shutil
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from rayjob import cache, progress
from rayjob.bundle.blob import Blob
from rayjob.cluster.object_store import ObjectStore
from rayjob.errors import RayjobError
from rayjob.history.index import IndexEntry, parse_entries
from rayjob.history.objects import create_listing_rows
from rayjob.history.record import (
    HistoryEntry,
    SubmissionRecord,
    assemble_entry,
    serialize_description,
)
from rayjob.job.uploads import Upload
from rayjob.progress import log
from rayjob.protocol import codec
from rayjob.protocol.filesystem import CHUNK_SIZE
from rayjob.protocol.uploads import INDEX_FILENAME, UploadIndex

_RECORDS_PREFIX = "history/jobs/"
_MANIFESTS_PREFIX = "history/manifests/"
_OBJECTS_PREFIX = "history/objects/"
_UPLOAD_THREADS = 4


def get_job_key(index_entry: IndexEntry) -> str:
    return _RECORDS_PREFIX + index_entry.file_name


def get_manifest_key(nonce: str) -> str:
    """Return the key of the object that all runs of a manifest share."""
    return _MANIFESTS_PREFIX + nonce


@contextmanager
def upload_entry(
    key: str, entry: HistoryEntry, uploads: Sequence[Upload]
) -> Iterator[Callable[[], None]]:
    """Upload the files of `entry` in the background; yield a function that publishes its record."""
    store = ObjectStore(entry.record.plan.spec.store_url or "")
    blobs = {**entry.bundle.entries, **entry.extra_files}
    uploaded_paths = {
        member.path
        for upload in uploads
        if upload.kind != "secrets"
        for member in upload.members.values()
    }
    remaining = {blob.sha256: blob for path, blob in blobs.items() if path not in uploaded_paths}
    description = serialize_description(entry.bundle)
    contents = {"description": description.sha256, "entries": create_listing_rows(blobs)}

    def publish_record() -> None:
        try:
            for future in futures:
                future.result()
            lines = [entry.record.dumps(), json.dumps(contents).encode()]
            data = gzip.compress(b"\n".join(lines), compresslevel=1)
            store.put_object(key, lambda: iter([data]), len(data))
        except RayjobError as error:
            log.warning("cannot record this job in the store for other users: %s", error.message)

    pool = ThreadPoolExecutor(_UPLOAD_THREADS)
    try:
        futures = [
            pool.submit(_upload_blob, store, blob) for blob in (description, *remaining.values())
        ]
        yield publish_record
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def list_remote_entries(store: ObjectStore) -> list[IndexEntry]:
    """Return the entries of the history in `store`, oldest first."""
    return parse_entries(store.list_objects(_RECORDS_PREFIX))


@contextmanager
def download_entry(store: ObjectStore, key: str) -> Iterator[HistoryEntry]:
    """Download a job into temporary files. Raise ValueError if one is missing or damaged."""
    with cache.create_temporary_directory() as directory:
        try:
            yield _EntryDownloader(store, directory).download_entry(key)
        except (zipfile.BadZipFile, gzip.BadGzipFile, zlib.error, EOFError, LookupError) as error:
            raise ValueError(str(error)) from None


def _upload_blob(store: ObjectStore, blob: Blob) -> None:
    name = _OBJECTS_PREFIX + blob.sha256
    if not store.retain_object(name):
        store.put_object(name, blob.iter_chunks, blob.size)


class _EntryDownloader:
    """Downloads the contents of a job into `directory`, each to a file named by its hash."""

    def __init__(self, store: ObjectStore, directory: Path) -> None:
        self._store = store
        self._directory = directory

    def download_entry(self, key: str) -> HistoryEntry:
        self._download_object(key, self._directory / "record")
        compressed = (self._directory / "record").read_bytes()
        record_line, _, contents_line = gzip.decompress(compressed).partition(b"\n")
        record = SubmissionRecord.loads(record_line)
        contents = json.loads(contents_line)

        self._download_uploads(record)
        blobs = {
            path: replace(self._load_blob(sha256), executable=executable)
            for path, sha256, _, executable in contents["entries"]
        }
        return assemble_entry(record, self._load_blob(contents["description"]), blobs)

    def _download_uploads(self, record: SubmissionRecord) -> None:
        uploads = [
            upload for upload in record.plan.uploads if upload.kind not in ("secrets", "pins")
        ]
        archive_path = self._directory / "upload"
        with progress.report_step("downloading", sum(upload.size for upload in uploads)) as advance:
            for upload in uploads:
                self._download_object(upload.name, archive_path)
                self._extract_upload(archive_path)
                advance(upload.size)

    def _extract_upload(self, archive_path: Path) -> None:
        """Write each member at the upload's offset, since a large file spans several uploads."""
        with zipfile.ZipFile(archive_path) as archive:
            upload_index = codec.loads(UploadIndex, archive.read(INDEX_FILENAME))
            for member_index, sha256 in enumerate(upload_index.sha256s):
                path = self._get_blob_path(sha256)
                path.touch()
                with archive.open(str(member_index)) as member, path.open("r+b") as file:
                    file.seek(upload_index.offset)
                    shutil.copyfileobj(member, file, CHUNK_SIZE)

    def _load_blob(self, sha256: str) -> Blob:
        """Return the verified content for `sha256`, and download it first if no upload had it."""
        path = self._get_blob_path(sha256)
        if not path.exists():
            self._download_object(_OBJECTS_PREFIX + sha256, path)
        blob = Blob.from_file(path)
        if blob.sha256 != sha256:
            raise ValueError(f"the object {sha256[:12]} does not match its hash")
        return blob

    def _download_object(self, name: str, path: Path) -> None:
        if not self._store.has_object(name):
            raise ValueError(f"the store no longer has {name}")
        with path.open("wb") as file:
            file.writelines(self._store.read_object(name))

    def _get_blob_path(self, sha256: str) -> Path:
        # The value comes from the store, and must not name a path outside the directory.
        if not re.fullmatch(r"[0-9a-f]{64}", sha256):
            raise ValueError(f"{sha256!r} is not a SHA-256 hash")
        return self._directory / sha256
