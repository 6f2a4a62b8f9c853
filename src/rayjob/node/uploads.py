"""Read access to a job's uploads, which Ray unpacks on each node."""

from __future__ import annotations

import os
import pkgutil
import shutil
import subprocess
import sys
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from ..protocol import codec
from ..protocol.uploads import INDEX_FILENAME, UploadIndex
from . import ray_internals
from .errors import TransientSetupError


class UploadedFile(NamedTuple):
    """A file of the bundle. A large file is split into chunks, each in a separate upload."""

    sha256: str
    mode: int
    chunk_paths: tuple[str, ...]


class Uploads:
    """The files in all uploads of a job, addressed by their paths in the bundle."""

    def __init__(self, uris: Sequence[str], session_directory: Path, gcs_address: str) -> None:
        self._uris = uris
        self._session_directory = session_directory
        self._gcs_address = gcs_address

    @cached_property
    def directories(self) -> list[Path]:
        """The unpacked uploads. The first access fetches those that are not on this node."""
        fetch_directory = self._session_directory / "rayjob" / "fetched"
        return [
            find_unpacked_upload(uri, self._session_directory)
            or fetch_upload(uri, fetch_directory, self._gcs_address)
            for uri in self._uris
        ]

    @cached_property
    def files(self) -> dict[str, UploadedFile]:
        files: dict[str, UploadedFile] = {}
        for directory in self.directories:
            index = read_index(directory)
            for row, path in enumerate(index.paths):
                earlier_chunks = files[path].chunk_paths if index.offset else ()
                chunk_paths = (*earlier_chunks, f"{directory}/{row}")
                files[path] = UploadedFile(index.sha256s[row], index.modes[row], chunk_paths)
        return files

    def read_file(self, path: str) -> bytes:
        return b"".join(Path(chunk).read_bytes() for chunk in self.files[path].chunk_paths)

    def extract_file(self, path: str, destination: Path) -> Path:
        """Copy the file `path` to `destination`, creating its parents; return `destination`."""
        destination.parent.mkdir(parents=True, exist_ok=True)
        self.copy_file(path, str(destination))
        return destination

    def copy_file(self, path: str, destination: str) -> None:
        """Copy the file `path` to `destination`, whose parent must exist.

        With a hard link, a job that writes to its file would also modify the upload.
        """
        file = self.files[path]
        descriptor = os.open(destination, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, file.mode)
        with open(descriptor, "wb") as output:
            for chunk_path in file.chunk_paths:
                with open(chunk_path, "rb", buffering=0) as chunk:
                    shutil.copyfileobj(chunk, output)


def read_index(upload_directory: Path) -> UploadIndex:
    return codec.loads(UploadIndex, (upload_directory / INDEX_FILENAME).read_bytes())


def find_unpacked_upload(uri: str, session_directory: Path) -> Path | None:
    """Return the directory in which Ray has completely unpacked the upload `uri`, if any."""
    for directory in ray_internals.list_py_module_candidates(session_directory, uri):
        # The index is the archive's last member, so it exists only if all the others do.
        if (directory / INDEX_FILENAME).exists():
            return directory
    return None


def fetch_upload(uri: str, parent_directory: Path, gcs_address: str) -> Path:
    """Download the upload `uri`, unpack it under `parent_directory`, and return its directory.

    Ray does not do this on every node: a task may replace `py_modules` in its runtime_env.
    """
    script = read_boot_script("fetch.py")
    argv = [sys.executable, "-c", script, uri, str(parent_directory), gcs_address]
    # The node's HOME or PYTHONPATH may be where its Python finds Ray.
    env = ray_internals.read_raylet_file("environ") or {**os.environ, "PYTHONPATH": ""}
    process = subprocess.run(argv, stdout=subprocess.PIPE, text=True, cwd="/", env=env)
    lines = process.stdout.splitlines()
    if not lines or not Path(lines[-1], INDEX_FILENAME).exists():
        raise TransientSetupError(f"the upload {uri} is missing or damaged", "submit the job again")
    return Path(lines[-1])


def read_boot_script(name: str) -> str:
    """Return the source of `boot/NAME` without blank lines and comment lines.

    Some of these scripts become part of every worker's command line.
    """
    source = pkgutil.get_data(__package__, f"boot/{name}") or b""
    lines = source.decode().splitlines()
    return "\n".join(line for line in lines if line and not line.lstrip().startswith("#"))
