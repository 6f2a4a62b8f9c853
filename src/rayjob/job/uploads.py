"""Splits a job into content-addressed uploads, and sends those that the destination lacks.

An edit changes only the upload that contains the edited file, so the next submit sends little.
"""

import hashlib
import io
import os
import tempfile
import threading
import time
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import IO, Protocol

from rayjob import progress
from rayjob.bundle.blob import Blob, write_member
from rayjob.bundle.model import Bundle
from rayjob.cache import compute_digest
from rayjob.cluster.http import BodyFactory
from rayjob.errors import ClusterError
from rayjob.protocol import codec
from rayjob.protocol.environment import Environment
from rayjob.protocol.filesystem import CHUNK_SIZE
from rayjob.protocol.spec import (
    LAUNCHER_DIRECTORY,
    MAIN_ENVIRONMENT,
    SPEC_FILE,
    EnvironmentRef,
    Spec,
    get_launcher_upload_name,
)
from rayjob.protocol.uploads import (
    FILE_ATTRIBUTES_PATH,
    FILES_PREFIX,
    INDEX_FILENAME,
    FileAttributes,
    UploadIndex,
)

MAX_UPLOAD_BYTES = 64 * 2**20
"""Ray accepts at most 100 MiB in one request."""

# The files of one kind are split in two until each group has at most the target size, or until
# there are `_MAX_GROUP_COUNT` groups that each fit in an upload.
_TARGET_BYTES_BY_KIND = {"source": 64_000, "code": 32_000}
_DEFAULT_TARGET_BYTES = 8 * 2**20
_MAX_GROUP_COUNT = 8
_SOURCE_SUFFIXES = (".py", ".pyi", ".sh", ".toml", ".yaml", ".yml", ".cfg", ".ini", ".md")
_MAX_SOURCE_BYTES = 2**20

_MAX_SEND_PASSES = 3
_RECHECK_AFTER_SECONDS = 1
_RETAIN_INTERVAL_SECONDS = 60
_MAX_IN_MEMORY_BYTES = 4 * 2**20
_PACKAGE_DIRECTORY = Path(__file__).parents[1]


@dataclass(frozen=True, slots=True)
class BlobRange:
    """The part of the file `path` that starts at `offset` and fits in one upload."""

    path: str
    blob: Blob = field(repr=False)
    offset: int = 0

    @property
    def size(self) -> int:
        return min(self.blob.size - self.offset, MAX_UPLOAD_BYTES)


@dataclass(frozen=True)
class Upload:
    """A zip archive that Ray downloads to each node that runs the job."""

    kind: str
    name: str
    members: Mapping[str, BlobRange] = field(repr=False)

    @property
    def size(self) -> int:
        """The uncompressed size in bytes."""
        return sum(member.size for member in self.members.values())

    @property
    def is_secret(self) -> bool:
        return self.kind == "secrets"

    def write_archive(self, file: IO[bytes]) -> None:
        with zipfile.ZipFile(file, "w") as archive:
            for name, member in self.members.items():
                chunks = member.blob.iter_chunks(member.offset, member.size)
                write_member(archive, name, chunks, member.size, compress=_is_compressible(member))


class UploadDestination(Protocol):
    """A `Dashboard` or an `ObjectStore`."""

    def retain_object(self, name: str) -> bool: ...
    def put_object(self, name: str, body: BodyFactory, size: int) -> None: ...


def create_bundle_uploads(
    bundle: Bundle, uv_run: bool = False
) -> tuple[list[Upload], dict[str, EnvironmentRef]]:
    """Return the uploads of `bundle`, and a reference to each environment among them."""
    uploads = []
    refs = {}
    required_paths: set[str] = set()
    local_wheels: set[str | None] = set()
    for name, original in {MAIN_ENVIRONMENT: bundle.environment, **bundle.environments}.items():
        environment = _prepare_environment(original, uv_run)
        blob = Blob.from_bytes(codec.dumps(environment))
        file_hashes = [bundle.entries[path].sha256 for path in environment.bundle_paths]
        digest = compute_digest(blob.sha256, file_hashes)
        ref = EnvironmentRef(digest, original.import_paths, original.cluster_wheels)
        refs[name] = ref
        if ref.path not in required_paths:
            uploads.append(_create_data_upload("pins", [BlobRange(ref.path, blob)]))
        required_paths.update([ref.path, *environment.bundle_paths])
        local_wheels.update(package.wheel for package in environment.packages)

    uploads[0] = _add_site_hook(uploads[0])
    uploads += _create_file_uploads(_select_entries(bundle, required_paths), local_wheels)
    attributes = FileAttributes(bundle.manifest.symlinks, bundle.manifest.modification_order)
    if attributes != FileAttributes():
        blob = Blob.from_bytes(codec.dumps(attributes))
        uploads.append(_create_data_upload("files", [BlobRange(FILE_ATTRIBUTES_PATH, blob)]))
    return uploads, refs


def create_secrets_upload(values: Mapping[str, str], files: Mapping[str, Blob]) -> Upload:
    """Create an upload with a random name: a content hash could confirm a guess of a secret."""
    ranges = [BlobRange(path, blob) for path, blob in files.items()]
    name = _get_data_upload_name(os.urandom(12).hex())
    return Upload("secrets", name, _create_members(ranges, values))


def create_launcher_upload(spec: Spec) -> Upload:
    """Create the job's `working_dir`. The spec comes last, and so marks a complete extraction."""
    files = {**get_launcher_files(), SPEC_FILE: codec.dumps(spec)}
    members = {name: BlobRange(name, Blob.from_bytes(data)) for name, data in files.items()}
    return Upload("job", get_launcher_upload_name(spec.nonce), members)


def get_upload_uri(name: str, store_url: str | None) -> str:
    """Return the URI of an upload in the object store `store_url`, or else in Ray's own store."""
    return f"{store_url}/{name}" if store_url else f"gcs://{name}"


@cache
def get_launcher_files() -> dict[str, bytes]:
    """Return the launcher's files by their paths in a job's `working_dir`."""
    archive = _create_launcher_archive()
    # The name includes a content hash, so a node unpacks and compiles each release only once.
    digest = hashlib.sha256(archive).hexdigest()[:16]
    return {
        f"{LAUNCHER_DIRECTORY}/launcher-{digest}.zip": archive,
        f"{LAUNCHER_DIRECTORY}/__main__.py": read_boot_file("start.py"),
        f"{LAUNCHER_DIRECTORY}/stub.sh": read_boot_file("stub.sh"),
    }


def read_boot_file(name: str) -> bytes:
    return (_PACKAGE_DIRECTORY / "node/boot" / name).read_bytes()


def send_uploads(uploads: Sequence[Upload], destination: UploadDestination) -> int:
    """Send the uploads that `destination` lacks, and return the number of bytes sent."""
    bytes_sent = 0
    with ThreadPoolExecutor(max_workers=4) as pool:
        # Ray retains an upload only for a limited time, so after a slow pass check them all again.
        for _ in range(_MAX_SEND_PASSES):
            start_time = time.monotonic()
            retained = pool.map(destination.retain_object, [upload.name for upload in uploads])
            missing = [
                upload for upload, exists in zip(uploads, retained, strict=True) if not exists
            ]
            total_bytes = sum(upload.size for upload in missing)
            with progress.report_step("uploading", total_bytes) as advance:
                results = pool.map(partial(send_upload, destination, advance=advance), missing)
                with _retain_periodically(uploads, destination):
                    bytes_sent += sum(results)
            if not missing or time.monotonic() - start_time < _RECHECK_AFTER_SECONDS:
                break
    return bytes_sent


@contextmanager
def _retain_periodically(
    uploads: Sequence[Upload], destination: UploadDestination
) -> Iterator[None]:
    """Keep Ray from deleting the first uploads while a slow link carries the others."""
    is_finished = threading.Event()

    def retain_uploads() -> None:
        while not is_finished.wait(_RETAIN_INTERVAL_SECONDS):
            with suppress(ClusterError):  # The uploads themselves report an outage.
                for upload in uploads:
                    destination.retain_object(upload.name)

    threading.Thread(target=retain_uploads, daemon=True).start()
    try:
        yield
    finally:
        is_finished.set()


def _prepare_environment(environment: Environment, uv_run: bool) -> Environment:
    """Return `environment` as nodes install it.

    Ray is removed, because the node has it. Unless `uv_run`, an editable wheel replaces the
    package's regular wheel, which changes with every edit.
    """
    packages = []
    for package in environment.packages:
        wheel = package.editable if package.is_editable and not uv_run else package.wheel
        packages.append(replace(package, wheel=wheel, editable=None))
    pins = tuple(pin for pin in environment.pins if pin.name != "ray")
    return replace(environment, pins=pins, packages=tuple(packages))


def _add_site_hook(upload: Upload) -> Upload:
    """Add `sitecustomize.py`, which a worker imports because Ray puts uploads on its path."""
    hook = BlobRange("", Blob.from_bytes(read_boot_file("sitecustomize.py")))
    members = {"sitecustomize.py": hook, **upload.members}
    return Upload(upload.kind, _compute_upload_name(members, hook.blob.sha256), members)


def _select_entries(bundle: Bundle, required_paths: Collection[str]) -> dict[str, Blob]:
    """Return the bundle's project files and directories, and its entries at `required_paths`."""
    entries = {
        path: blob
        for path, blob in bundle.entries.items()
        if path in required_paths or path.startswith(FILES_PREFIX)
    }
    for directory in bundle.manifest.directories:
        entries[FILES_PREFIX + directory] = Blob.from_bytes(b"")
    return entries


def _create_file_uploads(
    entries: Mapping[str, Blob], local_wheels: Collection[str | None]
) -> list[Upload]:
    """Create one upload for each part of a large file, and for each group of small files."""
    uploads = []
    small_files_by_kind = defaultdict(list)
    for path, blob in sorted(entries.items()):
        kind = _classify_entry(path, blob, local_wheels)
        if blob.size > MAX_UPLOAD_BYTES // 2:
            for offset in range(0, blob.size, MAX_UPLOAD_BYTES):
                uploads.append(_create_data_upload(kind, [BlobRange(path, blob, offset)]))
        else:
            small_files_by_kind[kind].append(BlobRange(path, blob))

    for kind, files in small_files_by_kind.items():
        hashed_files = [(_hash_path(file.path), file) for file in files]
        target_bytes = _TARGET_BYTES_BY_KIND.get(kind, _DEFAULT_TARGET_BYTES)
        for group in _split_into_groups(hashed_files, target_bytes):
            uploads.append(_create_data_upload(kind, group))
    return uploads


def _classify_entry(path: str, blob: Blob, local_wheels: Collection[str | None]) -> str:
    """Return the kind of upload for an entry. Each kind changes at a different rate."""
    if not path.startswith(FILES_PREFIX):
        return "code" if path in local_wheels else "dependencies"
    if path.endswith(_SOURCE_SUFFIXES) and blob.size < _MAX_SOURCE_BYTES:
        return "source"
    return "files"


def _hash_path(path: str) -> int:
    return int.from_bytes(hashlib.sha256(path.encode()).digest(), "big")


def _split_into_groups(
    hashed_files: list[tuple[int, BlobRange]], target_bytes: int, depth: int = 0
) -> Iterator[list[BlobRange]]:
    """Split files by successive bits of their path hashes, so that groups are stable."""
    size = sum(file.blob.size for _, file in hashed_files)
    is_at_max_depth = 2**depth >= _MAX_GROUP_COUNT and size <= MAX_UPLOAD_BYTES
    if len(hashed_files) == 1 or size <= target_bytes or is_at_max_depth:
        yield [file for _, file in hashed_files]
        return
    for bit in (0, 1):
        half = [
            (path_hash, file) for path_hash, file in hashed_files if (path_hash >> depth) & 1 == bit
        ]
        if half:
            yield from _split_into_groups(half, target_bytes, depth + 1)


def _create_data_upload(kind: str, ranges: Sequence[BlobRange]) -> Upload:
    members = _create_members(ranges, env_vars={})
    return Upload(kind, _compute_upload_name(members), members)


def _create_members(
    ranges: Sequence[BlobRange], env_vars: Mapping[str, str]
) -> dict[str, BlobRange]:
    """Return the archive members for `ranges`, followed by their index.

    Members are named by number, so none is importable although Ray puts the upload on `sys.path`.
    """
    index = UploadIndex(
        paths=tuple(blob_range.path for blob_range in ranges),
        sha256s=tuple(blob_range.blob.sha256 for blob_range in ranges),
        modes=tuple(blob_range.blob.mode for blob_range in ranges),
        offset=ranges[0].offset if ranges else 0,
        env_vars=env_vars,
    )
    members = {str(number): blob_range for number, blob_range in enumerate(ranges)}
    members[INDEX_FILENAME] = BlobRange(INDEX_FILENAME, Blob.from_bytes(codec.dumps(index)))
    return members


def _compute_upload_name(members: Mapping[str, BlobRange], unindexed_sha256: str = "") -> str:
    """Return a name that depends on the index, and on the hash of any member that it omits."""
    digest = compute_digest(members[INDEX_FILENAME].blob.sha256, unindexed_sha256)
    return _get_data_upload_name(digest[:24])


def _get_data_upload_name(upload_id: str) -> str:
    return f"rayjob_data_{upload_id}.zip"


def _is_compressible(member: BlobRange) -> bool:
    """Estimate whether deflating pays off. A large member may be compressed already."""
    if member.size < 2**16:
        return member.size > 200
    sample = b"".join(member.blob.iter_chunks(member.offset, 2**14))
    return len(zlib.compress(sample, level=1)) < 0.7 * len(sample)


def _create_launcher_archive() -> bytes:
    """Create a reproducible zip of the `.py` and `.sh` files that run on nodes."""
    paths: list[Path] = []
    for package in ("node", "protocol"):
        paths += (_PACKAGE_DIRECTORY / package).rglob("*.[ps][yh]")
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(zipfile.ZipInfo("rayjob_node/__init__.py"), b"")
        for path in sorted(paths):
            name = f"rayjob_node/{path.relative_to(_PACKAGE_DIRECTORY).as_posix()}"
            archive.writestr(zipfile.ZipInfo(name), path.read_bytes())
    return buffer.getvalue()


def send_upload(
    destination: UploadDestination, upload: Upload, advance: progress.Advance = lambda _: None
) -> int:
    """Send one upload, and return the size of its archive."""
    # With a `max_size` of 0 the file is never written to disk, which secrets must not be.
    max_size = 0 if upload.is_secret else _MAX_IN_MEMORY_BYTES
    with tempfile.SpooledTemporaryFile(max_size) as file:
        upload.write_archive(file)
        archive_size = file.tell()
        reported_bytes = 0

        def read_archive() -> Iterator[bytes]:
            nonlocal reported_bytes
            file.seek(0)
            while chunk := file.read(CHUNK_SIZE):
                yield chunk
                # Progress counts uncompressed bytes, and a retry must not count them twice.
                position = upload.size * file.tell() // archive_size
                advance(max(0, position - reported_bytes))
                reported_bytes = max(position, reported_bytes)

        destination.put_object(upload.name, read_archive, archive_size)
        return archive_size
