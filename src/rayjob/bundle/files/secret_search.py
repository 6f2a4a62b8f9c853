"""Searches a finished bundle for the credentials that rayjob knows.

A match is an error. The job may need the file, so excluding or editing it could run the wrong code.
"""

import hashlib
import io
import os
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from rayjob import cache, progress
from rayjob.bundle.blob import Blob
from rayjob.bundle.files.known_secrets import KnownSecrets, collect_known_secrets
from rayjob.bundle.files.redaction import find_index_tokens, split_pyproject
from rayjob.bundle.uv_config import UvConfig
from rayjob.config.loader import Config
from rayjob.errors import ConfigError, RayjobError
from rayjob.protocol.filesystem import CHUNK_SIZE
from rayjob.protocol.uploads import FILES_PREFIX
from rayjob.urls import TOKEN_PLACEHOLDER

if TYPE_CHECKING:
    from rayjob.bundle.model import Bundle

_MAX_LISTED_FILES = 10
# The limits for an archive among the job's files, which may be a dataset.
_MAX_ARCHIVE_BYTES = 10 * 10**6
_MAX_EXPANDED_BYTES = 100 * 10**6
# Searching less than this is faster than updating the cache.
_MIN_CACHED_BYTES = 2**20
_MAX_CACHED_IDS = 200_000
_ID_LENGTH = 20
_ZIP_MAGIC = b"PK\x03\x04"
_GZIP_MAGIC = b"\x1f\x8b"
_GZIP_WINDOW_BITS = 31
_ARCHIVE_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError)
_TEMPLATE_NAME = re.compile(r"(?i)example|sample|template|default|dev|local|test|\.dist$")


def reject_known_secrets(config: Config, bundle: "Bundle", is_prebuilt: bool = False) -> None:
    """Raise ConfigError if the manifest, a file or a local package of `bundle` holds a secret.

    The project's current URLs need not be those of a bundle that `is_prebuilt`.
    """
    secrets = collect_known_secrets(config, include_urls=not is_prebuilt)
    if not secrets.values and not secrets.file_contents:
        return
    search = _Search(secrets, bundle.manifest.name)
    # This has the same strings as the serialized manifest, and is much faster to produce.
    search.add_manifest(repr([bundle.manifest, bundle.environment, bundle.environments]))
    search.add_entries(_select_project_entries(bundle))
    search.update_cache()
    if search.findings:
        raise _create_error(search.findings, bundle.manifest.workdir, is_prebuilt)


@contextmanager
def redact_errors(config: Config) -> Iterator[None]:
    """Remove the tokens of the project's indexes from an error, which may quote uv.

    Without the settings, a token can be recognized only in a URL that has a `simple` segment.
    """
    try:
        yield
    except RayjobError as error:
        with suppress(RayjobError):
            settings = [split_pyproject(each.data)[0] for each in config.project.pyprojects]
            for token in find_index_tokens([*settings, UvConfig(config.project).settings]):
                error.replace_text(f"/{token}", f"/{TOKEN_PLACEHOLDER}")
        raise


class _Search:
    """Searches each distinct content once, and caches the IDs of those that hold no secret."""

    def __init__(self, secrets: KnownSecrets, project_name: str) -> None:
        self._values = secrets.values
        self._overlap = max(map(len, secrets.values), default=1) - 1
        self._files_by_hash = {
            hashlib.sha256(content).hexdigest(): description
            for content, description in secrets.file_contents.items()
        }
        self._files_by_crc = {
            (zlib.crc32(content), len(content)): description
            for content, description in secrets.file_contents.items()
        }
        # The cache stores only a digest of its key.
        self._cache_key = (project_name, sorted(value.hex() for value in secrets.values))
        self._cached_ids: list[str] = cache.get_value("searched", self._cache_key) or []
        self._clean_ids = set(self._cached_ids)
        self._searched_bytes = 0
        self.findings: dict[tuple[str, str], str] = {}
        """The description of a secret, by the path of the entry and the member that hold it."""

    def add_manifest(self, text: str) -> None:
        description = self._search_chunks([text.encode(errors="surrogateescape")])
        if description:
            self.findings["manifest.json", ""] = description

    def add_entries(self, entries: Mapping[str, Blob]) -> None:
        pending = {}
        for path, blob in entries.items():
            if blob.sha256 in self._files_by_hash and not _is_template(path):
                self.findings[path, ""] = self._files_by_hash[blob.sha256]
            elif not path.startswith(FILES_PREFIX):
                self._add_package_archive(path, blob)
            elif blob.sha256[:_ID_LENGTH] not in self._clean_ids:
                pending[path] = blob
        total_size = sum(blob.size for blob in pending.values())
        with progress.report_step("searching for secrets", total_size) as advance:
            for path, blob in pending.items():
                description = self._search_chunks(_iter_file_content(blob, advance))
                self._record_result((path, ""), blob.sha256[:_ID_LENGTH], description)

    def update_cache(self) -> None:
        if self._searched_bytes >= _MIN_CACHED_BYTES:
            new_ids = self._clean_ids.difference(self._cached_ids)
            ids = [*new_ids, *self._cached_ids][:_MAX_CACHED_IDS]
            cache.set_value("searched", self._cache_key, ids)

    def _add_package_archive(self, path: str, blob: Blob) -> None:
        """Search a wheel or source archive. After an edit, most of its members are unchanged."""
        archive_id = cache.compute_digest(blob.sha256, sorted(self._files_by_hash))[:_ID_LENGTH]
        if archive_id in self._clean_ids:
            return
        finding_count = len(self.findings)
        with zipfile.ZipFile(io.BufferedReader(_BlobReader(blob), CHUNK_SIZE)) as archive:
            for info in archive.infolist():
                location = (path, info.filename)
                checksum = (info.CRC, info.file_size)
                member_id = f"{info.CRC:08x}+{info.file_size:x}"
                if checksum in self._files_by_crc and not _is_template(info.filename):
                    self.findings[location] = self._files_by_crc[checksum]
                elif member_id not in self._clean_ids:
                    description = self._search_chunks(_iter_member_chunks(archive, info))
                    self._record_result(location, member_id, description)
        if len(self.findings) == finding_count:
            self._clean_ids.add(archive_id)

    def _record_result(
        self, location: tuple[str, str], content_id: str, description: str | None
    ) -> None:
        if description:
            self.findings[location] = description
        else:
            self._clean_ids.add(content_id)

    def _search_chunks(self, chunks: Iterable[bytes]) -> str | None:
        """Return the description of the first secret in `chunks`, or None."""
        if not self._values:
            return None
        tail = b""
        for chunk in chunks:
            self._searched_bytes += len(chunk)
            window = tail + chunk
            for value, description in self._values.items():
                if value in window:
                    return description
            tail = window[-self._overlap :]
        return None


class _BlobReader(io.RawIOBase):
    """A seekable stream of a blob, which may be a byte range of a bundle file."""

    def __init__(self, blob: Blob) -> None:
        self._blob = blob
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._blob.size}
        self._position = max(0, origins[whence] + offset)
        return self._position

    def readinto(self, buffer: Any) -> int:
        length = max(0, min(len(buffer), self._blob.size - self._position))
        buffer[:length] = b"".join(self._blob.iter_chunks(self._position, length))
        self._position += length
        return length


def _select_project_entries(bundle: "Bundle") -> dict[str, Blob]:
    """Omit the vendored distributions, which are large and which the user cannot edit."""
    vendored_paths: set[str | None] = set()
    for environment in (bundle.environment, *bundle.environments.values()):
        pins = [*environment.pins, *environment.build_pins, *filter(None, [environment.installer])]
        vendored_paths.update(file.path for pin in pins for file in pin.files)
        vendored_paths.update(environment.build_wheels)
    return {path: blob for path, blob in bundle.entries.items() if path not in vendored_paths}


def _iter_file_content(blob: Blob, advance: progress.Advance) -> Iterator[bytes]:
    """Yield the bytes of a file, and then what they expand to if it is a small archive."""
    if blob.size > _MAX_ARCHIVE_BYTES:
        for chunk in blob.iter_chunks():
            yield chunk
            advance(len(chunk))
        return
    data = blob.read()
    yield data
    if data.startswith((_ZIP_MAGIC, _GZIP_MAGIC)):
        with suppress(*_ARCHIVE_ERRORS):
            yield from _expand_archive(data)
    advance(blob.size)


def _iter_member_chunks(archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> Iterator[bytes]:
    with archive.open(info) as member:
        while chunk := member.read(CHUNK_SIZE):
            yield chunk


def _expand_archive(data: bytes) -> Iterator[bytes]:
    if data.startswith(_GZIP_MAGIC):
        yield zlib.decompressobj(_GZIP_WINDOW_BITS).decompress(data, _MAX_EXPANDED_BYTES)
        return
    remaining_bytes = _MAX_EXPANDED_BYTES
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        for info in archive.infolist():
            if info.file_size <= remaining_bytes:
                remaining_bytes -= info.file_size
                yield from _iter_member_chunks(archive, info)


def _is_template(path: str) -> bool:
    """Return whether a secret file may be an unedited copy of the file at `path`."""
    return _TEMPLATE_NAME.search(path.rpartition("/")[2]) is not None


def _create_error(
    findings: Mapping[tuple[str, str], str], workdir: str, is_prebuilt: bool
) -> ConfigError:
    lines = []
    for (path, member), description in sorted(findings.items()):
        if path.startswith(FILES_PREFIX):
            name = os.path.relpath(f"/{path}", f"/{FILES_PREFIX}{workdir}")
        elif member:
            name = f"{member} in {path.rpartition('/')[2]}"
        else:
            name = "the manifest, which stores `env` and the other settings,"
        lines.append(f"  {name} contains {description}")
    if len(lines) > _MAX_LISTED_FILES:
        lines[_MAX_LISTED_FILES:] = [f"  and {len(lines) - _MAX_LISTED_FILES} more files"]

    fix = "remove the value, or list the file in `exclude` or, if the job needs it, `secret-files`"
    if is_prebuilt:
        fix += ", and build the bundle again"
    fix += "; a variable that is not a secret belongs in `env`"
    return ConfigError("the bundle must not contain a secret, but\n" + "\n".join(lines), fix)
