"""The history's content-addressed storage.

There are three kinds of object:

`SHA256`
    The content of a file, or of a part of one.
`SHA256.parts`
    A JSON list of the objects whose concatenation has that hash.
`SHA256.listing`
    JSON rows that map a subset of a bundle's paths to their contents.

An object is written after all those that it refers to, so if it exists, they do too.
"""

import hashlib
import json
import os
import re
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from rayjob import progress
from rayjob.bundle.blob import Blob
from rayjob.errors import BuildError
from rayjob.protocol.filesystem import open_atomically

LISTING_SUFFIX = ".listing"
PARTS_SUFFIX = ".parts"

_FILES_PER_LISTING = 100
_SPLITTABLE_SIZES = range(2**17, 2**26)
_PART_BOUNDARY_PATTERN = re.compile(rb"PK\x03\x04.{10}[\x00-\x07]", re.DOTALL)
"""Matches the header of about one zip member in 32, selected by the first byte of its CRC."""
_DISK_BLOCK_BYTES = 4096


class ListingRow(NamedTuple):
    """One file of a listing. It is stored as a JSON array, so the field order must not change."""

    path: str
    sha256: str
    size: int
    executable: bool


def create_listing_rows(blobs: Mapping[str, Blob]) -> list[ListingRow]:
    return [
        ListingRow(path, blob.sha256, blob.size, blob.executable) for path, blob in blobs.items()
    ]


def estimate_disk_usage(size: int) -> int:
    """Round `size` up to a multiple of the usual block size."""
    block_count = (size + _DISK_BLOCK_BYTES - 1) // _DISK_BLOCK_BYTES
    return block_count * _DISK_BLOCK_BYTES


class ObjectDatabase:
    """The `objects` directory of a history."""

    def __init__(self, history_directory: Path) -> None:
        self.directory = history_directory / "objects"
        self.added_bytes = 0
        """The disk usage of the files that this instance has written."""

    def add_files(self, blobs: Mapping[str, Blob], wheel_paths: Collection[str]) -> tuple[str, ...]:
        """Store `blobs`, and return the hashes of the listings that map their paths to them.

        `wheel_paths` are wheels that change slightly with each edit. They are stored in parts, most
        of which the next submit shares.
        """
        listings = _create_listings(blobs)
        new_listings = [
            (listing, rows)
            for listing, rows in listings
            if self._get_size(listing.sha256 + LISTING_SUFFIX) != listing.size
        ]
        total_bytes = sum(row.size for _, rows in new_listings for row in rows)
        with progress.report_step("recording", total_bytes) as advance:
            for listing, rows in new_listings:
                for row in rows:
                    if row.path in wheel_paths and row.size in _SPLITTABLE_SIZES:
                        self._add_wheel_in_parts(blobs[row.path])
                    else:
                        self.add_blob(blobs[row.path])
                    advance(row.size)
                self.add_blob(listing, LISTING_SUFFIX)
        return tuple(listing.sha256 for listing, _ in listings)

    def add_blob(self, blob: Blob, suffix: str = "") -> str:
        """Store `blob` unless it is already stored, and return the object's name."""
        name = blob.sha256 + suffix
        if self._get_size(name) != blob.size:
            self.write_file(self._get_path(name), _read_verified(blob))
        return name

    def write_file(self, path: str | Path, chunks: Iterable[bytes]) -> None:
        """Write any file of the history atomically, and count it in `added_bytes`."""
        with open_atomically(path) as file:
            file.writelines(chunks)
            size = file.tell()
        self.added_bytes += estimate_disk_usage(size)

    def read_files(self, listing_hashes: Iterable[str]) -> dict[str, Blob]:
        """Return the files of these listings by path. Raise ValueError if one is damaged."""
        blobs = {}
        for listing_hash in listing_hashes:
            try:
                rows = json.loads(self.read_blob(listing_hash, LISTING_SUFFIX).read())
                for path, sha256, _, executable in rows:
                    blobs[path] = replace(self.read_blob(sha256), executable=executable)
            except ValueError:
                # Without the listing, the next submit of these files stores them again.
                self.remove_object(listing_hash + LISTING_SUFFIX)
                raise
        return dict(sorted(blobs.items()))

    def read_blob(self, sha256: str, suffix: str = "") -> Blob:
        """Return an object's content, or raise ValueError. A damaged object is also removed."""
        if self._get_size(sha256 + suffix) is not None:
            name = sha256 + suffix
            blob = Blob.from_file(self._get_path(name))
        elif self._get_size(sha256 + PARTS_SUFFIX):
            name = sha256 + PARTS_SUFFIX
            blob = self._join_parts(name)
        else:
            raise ValueError(f"the object {sha256[:12]} is missing")
        if blob.sha256 != sha256:
            self.remove_object(name)
            raise ValueError(f"the object {sha256[:12]} does not match its hash")
        return blob

    def find_reachable(self, listing_hash: str, existing_names: Collection[str]) -> Iterator[str]:
        """Yield the names of a listing and of all the objects that it refers to."""
        yield listing_hash + LISTING_SUFFIX
        for _, sha256, _, _ in self._read_json(listing_hash + LISTING_SUFFIX):
            yield sha256
            parts_name = sha256 + PARTS_SUFFIX
            if parts_name in existing_names:
                yield parts_name
                yield from self._read_json(parts_name)

    def measure_objects(self) -> dict[str, int]:
        """Return the disk usage of each object by name."""
        return {
            file.name: estimate_disk_usage(file.stat().st_size)
            for file in os.scandir(self.directory)
        }

    def remove_object(self, name: str) -> None:
        with suppress(OSError):
            os.unlink(self._get_path(name))

    def _add_wheel_in_parts(self, wheel: Blob) -> None:
        name = wheel.sha256 + PARTS_SUFFIX
        if self._get_size(name):
            return
        data = b"".join(_read_verified(wheel))
        boundaries = [match.start() for match in _PART_BOUNDARY_PATTERN.finditer(data, 1)]
        part_names = [
            self.add_blob(Blob.from_bytes(data[start:end]))
            for start, end in pairwise([0, *boundaries, len(data)])
        ]
        self.write_file(self._get_path(name), [json.dumps(part_names).encode()])

    def _join_parts(self, name: str) -> Blob:
        try:
            parts = [self.read_blob(part_name).read() for part_name in self._read_json(name)]
        except ValueError:
            self.remove_object(name)
            raise
        return Blob.from_bytes(b"".join(parts))

    def _get_path(self, name: str) -> str:
        return f"{self.directory}/{name}"

    def _get_size(self, name: str) -> int | None:
        try:
            return os.stat(self._get_path(name)).st_size
        except FileNotFoundError:
            return None

    def _read_json(self, name: str) -> Any:
        return json.loads(Path(self._get_path(name)).read_bytes())


def _create_listings(blobs: Mapping[str, Blob]) -> list[tuple[Blob, list[ListingRow]]]:
    """Group files by the hash of their paths, so that editing one changes only one listing."""
    listing_count = 2 ** (len(blobs) // _FILES_PER_LISTING).bit_length()
    groups = defaultdict(list)
    for row in create_listing_rows(blobs):
        path_hash = zlib.crc32(row.path.encode(errors="surrogateescape"))
        groups[path_hash % listing_count].append(row)
    return [(Blob.from_bytes(json.dumps(sorted(rows)).encode()), rows) for rows in groups.values()]


def _read_verified(blob: Blob) -> Iterator[bytes]:
    """Yield the content of `blob`. Raise BuildError if its file has changed since it was hashed."""
    if isinstance(blob.content, bytes):
        yield blob.content
        return
    digest = hashlib.sha256()
    for chunk in blob.iter_chunks():
        digest.update(chunk)
        yield chunk
    if digest.hexdigest() != blob.sha256:
        raise BuildError(f"{blob.content} changed while it was being bundled")
