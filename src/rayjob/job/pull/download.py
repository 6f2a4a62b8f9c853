"""Downloads a job's results into a directory.

Each file is verified and appears atomically, and an interrupted download resumes. A file is
overwritten only if an earlier pull of the same run wrote it, and the user has not modified it.
"""

import hashlib
import os
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from io import BufferedWriter
from pathlib import Path

from rayjob import progress
from rayjob.errors import ClusterError, ConfigError, RayjobError
from rayjob.job.pull.sources import ResultSource
from rayjob.job.pull.state import PENDING_STATE_NAME, PulledFile, read_state, write_state
from rayjob.node.locks import hold_lock
from rayjob.protocol.filesystem import DEFAULT_MODE, get_stat_signature, hash_file
from rayjob.protocol.naming import METADATA_DIRECTORY, DownloadItem
from rayjob.protocol.results import ResultFile

_MIN_RESUMABLE_BYTES = 2**20
_DOWNLOAD_THREADS = 4
_EXECUTABLE_MODE = 0o777
_NO_SIGNATURE = (0, 0, 0)
_NOT_A_FILE = "not a file"
"""The content ID of a path that is occupied by something other than a file or symbolic link."""


@dataclass(frozen=True)
class Pulled:
    """The outcome of a pull. Each list has paths relative to `folder`."""

    folder: Path
    fetched: list[str] = field(default_factory=list)
    present: list[str] = field(default_factory=list)
    """Skipped, since they were already up to date."""
    yours: list[str] = field(default_factory=list)
    """Skipped, since a different local file has that path."""
    changing: list[str] = field(default_factory=list)
    """Discarded, since the job modified them during the download."""
    size: int = 0
    """The total size in bytes of the fetched files."""
    missing: dict[str, str] = field(default_factory=dict)
    """The reason why each of these listed files cannot be read."""


def create_missing_error(pulled: Pulled) -> ClusterError:
    """Return the error that names the files in `pulled.missing`, grouped by their reasons."""
    names_by_reason = defaultdict(list)
    for name, reason in pulled.missing.items():
        names_by_reason[reason].append(name)
    lines = [
        progress.escape_unprintable(f"cannot pull {progress.format_names(names, 5)}: {reason}")
        for reason, names in names_by_reason.items()
    ]
    return ClusterError(
        "\n".join(lines),
        "the other files were pulled; add a file to `outputs` to always copy it off its node",
    )


class Downloader:
    """One pull of the run `run_label` into `output_directory`, which may take several downloads."""

    def __init__(self, output_directory: Path, run_label: str) -> None:
        self._output_directory = output_directory
        self._metadata_directory = output_directory / METADATA_DIRECTORY
        self._partial_directory = self._metadata_directory / "partial"
        self._run_label = run_label
        self._state: dict[str, PulledFile] = {}
        self._fetched_sizes: dict[str, int] = {}
        self._verified_directories = {""}
        self._created_directories: set[str] = set()
        self._reset_outcomes()

    def download(
        self,
        sources: Sequence[ResultSource],
        items: Sequence[DownloadItem],
        directories: Sequence[ResultFile] = (),
    ) -> Pulled:
        """Download `items`. The outcome includes the files that earlier calls fetched."""
        self._reset_outcomes()
        try:
            if items or directories:
                available_items = [item for item in items if not item.file.error]
                self._download_with_lock(sources, available_items, directories)
        except OSError as error:
            raise RayjobError(
                f"cannot write {error.filename or self._output_directory}: {error.strerror}",
                "free some space or choose another directory, and pull again",
            ) from None
        return Pulled(
            folder=self._output_directory,
            fetched=sorted(self._fetched_sizes),
            present=sorted(self._present_names - self._fetched_sizes.keys()),
            yours=sorted(self._conflicting_names),
            changing=sorted(self._changed_names),
            size=sum(self._fetched_sizes.values()),
            missing={item.name: item.file.error for item in items if item.file.error},
        )

    def _reset_outcomes(self) -> None:
        self._present_names: set[str] = set()
        self._conflicting_names: set[str] = set()
        self._changed_names: set[str] = set()
        self._cancelled = threading.Event()

    def _download_with_lock(
        self,
        sources: Sequence[ResultSource],
        items: Sequence[DownloadItem],
        directories: Sequence[ResultFile],
    ) -> None:
        self._partial_directory.mkdir(parents=True, exist_ok=True)
        with hold_lock(self._metadata_directory / "lock"):
            self._load_state()
            self._reject_other_runs_files(items)
            needed = [item for item in items if self._check_destination(item)]
            pending = {
                item.name: PulledFile(item.content_id, _NO_SIGNATURE, self._run_label)
                for item in needed
            }
            write_state(self._output_directory, pending, PENDING_STATE_NAME)
            try:
                self._download_files(sources, [item for item in needed if item.file.link is None])
                self._create_links(needed)
                self._create_directories(directories)
            finally:
                write_state(self._output_directory, self._state)
            (self._metadata_directory / PENDING_STATE_NAME).unlink()

    def _load_state(self) -> None:
        """Read the download state, and add the files that an interrupted pull wrote."""
        self._state = read_state(self._output_directory)
        pending = read_state(self._output_directory, PENDING_STATE_NAME)
        for name, file in pending.items():
            if self._read_content_id(name) == file.content:
                signature = get_stat_signature(os.lstat(f"{self._output_directory}/{name}"))
                self._state[name] = replace(file, stat_signature=signature)
        if pending:
            write_state(self._output_directory, self._state)

    def _reject_other_runs_files(self, items: Sequence[DownloadItem]) -> None:
        """Fail before any download: skipping these would pass one run's files off as another's."""
        conflicts = [item.name for item in items if self._conflicts_with_other_run(item)]
        if conflicts:
            owner = self._state[conflicts[0]].run_label or "an earlier run"
            others = f" and {len(conflicts) - 1} more" if len(conflicts) > 1 else ""
            raise ConfigError(
                f"{self._output_directory} has {conflicts[0]}{others} from {owner}, which pulling "
                f"{self._run_label} would overwrite; nothing was downloaded",
                "pull into another directory with -o, or move or delete those files",
            )

    def _conflicts_with_other_run(self, item: DownloadItem) -> bool:
        pulled = self._state.get(item.name)
        if pulled is None or pulled.run_label == self._run_label:
            return False
        return self._read_content_id(item.name) not in (None, item.content_id)

    def _download_files(
        self, sources: Sequence[ResultSource], items: Sequence[DownloadItem]
    ) -> None:
        total_bytes = sum(item.file.size for item in items)
        with (
            progress.report_step("downloading", total_bytes) as advance,
            ThreadPoolExecutor(_DOWNLOAD_THREADS) as pool,
        ):

            def download_from_source(source_index: int) -> None:
                source_items = [item for item in items if item.source_index == source_index]
                self._download_from_source(sources[source_index], source_items, advance)

            try:
                list(pool.map(download_from_source, range(len(sources))))
            finally:
                # After an error or Ctrl-C, stop the other threads, which the pool waits for.
                self._cancelled.set()

    def _download_from_source(
        self, source: ResultSource, items: Sequence[DownloadItem], advance: progress.Advance
    ) -> None:
        offsets = [(item.file_index, self._get_resume_offset(item)) for item in items]
        reader = _StreamReader(source.stream_files(offsets))
        for item, (_, offset) in zip(items, offsets, strict=True):
            partial_path = self._get_partial_path(item)
            digest = hash_file(partial_path) if offset else hashlib.sha256()
            advance(offset)
            with _open_partial_file(partial_path, item.file, append=offset > 0) as file:
                for chunk in reader.read_exactly(item.file.size - offset):
                    if self._cancelled.is_set():
                        return
                    file.write(chunk)
                    digest.update(chunk)
                    advance(len(chunk))
            if digest.hexdigest() == item.file.sha256:
                self._move_to_destination(item, partial_path)
            else:
                os.unlink(partial_path)
                self._changed_names.add(item.name)

    def _create_links(self, items: Sequence[DownloadItem]) -> None:
        temporary_link = self._partial_directory / "link"
        for item in items:
            if item.file.link is not None:
                temporary_link.unlink(missing_ok=True)
                temporary_link.symlink_to(item.file.link)
                self._move_to_destination(item, str(temporary_link))

    def _create_directories(self, directories: Sequence[ResultFile]) -> None:
        """Create the empty ones, and then set the times, which creating an entry changes."""
        for directory in directories:
            if not self._create_parent_directory(f"{directory.path}/"):
                self._conflicting_names.add(f"{directory.path}/")
        for directory in directories:
            if directory.path in self._verified_directories:
                # A later pull must be able to write there. The user's own directory keeps its mode.
                mode = directory.mode | 0o700 if directory.path in self._created_directories else 0
                path = f"{self._output_directory}/{directory.path}"
                _set_attributes(path, replace(directory, mode=mode))

    def _get_partial_path(self, item: DownloadItem) -> str:
        name = hashlib.sha256(os.fsencode(item.name + item.file.sha256)).hexdigest()[:32]
        return f"{self._partial_directory}/{name}"

    def _get_resume_offset(self, item: DownloadItem) -> int:
        """Return the number of bytes of `item` that an interrupted pull has downloaded."""
        if item.file.size <= _MIN_RESUMABLE_BYTES:
            return 0
        partial_path = self._get_partial_path(item)
        partial_size = os.path.getsize(partial_path) if os.path.exists(partial_path) else 0
        return partial_size if partial_size <= item.file.size else 0

    def _move_to_destination(self, item: DownloadItem, temporary_path: str) -> None:
        # The user may have created the destination during the download.
        if not self._check_destination(item):
            os.unlink(temporary_path)
            return
        path = f"{self._output_directory}/{item.name}"
        _set_attributes(temporary_path, item.file)
        os.replace(temporary_path, path)
        signature = get_stat_signature(os.lstat(path))
        self._state[item.name] = PulledFile(item.content_id, signature, self._run_label)
        self._fetched_sizes[item.name] = item.file.size

    def _check_destination(self, item: DownloadItem) -> bool:
        """Return whether to write `item`. If not, record it as present or as conflicting."""
        if not self._create_parent_directory(item.name):
            self._conflicting_names.add(item.name)
            return False
        content_id = self._read_content_id(item.name)
        if content_id == item.content_id:
            self._present_names.add(item.name)
            return False
        if content_id is None or self._is_unmodified_download(item.name, content_id):
            return True
        self._conflicting_names.add(item.name)
        return False

    def _is_unmodified_download(self, name: str, content_id: str) -> bool:
        pulled = self._state.get(name)
        return bool(pulled and pulled.run_label == self._run_label and pulled.content == content_id)

    def _read_content_id(self, name: str) -> str | None:
        """Return the content ID of the local file `name`, or None if it does not exist."""
        path = f"{self._output_directory}/{name}"
        try:
            status = os.lstat(path)
        except (FileNotFoundError, NotADirectoryError):
            return None
        pulled = self._state.get(name)
        if pulled and pulled.stat_signature == get_stat_signature(status):
            return pulled.content
        if os.path.islink(path):
            return f"-> {os.readlink(path)}"
        return hash_file(path).hexdigest() if os.path.isfile(path) else _NOT_A_FILE

    def _create_parent_directory(self, name: str) -> bool:
        """Create the parents of `name`. Return False if one is a file or a symbolic link.

        A write through a link could leave the output directory.
        """
        parent = name.rpartition("/")[0]
        if parent not in self._verified_directories and self._create_parent_directory(parent):
            path = f"{self._output_directory}/{parent}"
            with suppress(FileExistsError):
                os.mkdir(path)
                self._created_directories.add(parent)
            if os.path.isdir(path) and not os.path.islink(path):
                self._verified_directories.add(parent)
        return parent in self._verified_directories


class _StreamReader:
    """Splits a stream of chunks at file boundaries."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks
        self._chunk = b""
        self._offset = 0

    def read_exactly(self, length: int) -> Iterator[bytes]:
        while length:
            if self._offset == len(self._chunk):
                self._chunk = next(self._chunks)
                self._offset = 0
            data = self._chunk[self._offset : self._offset + length]
            self._offset += len(data)
            length -= len(data)
            yield data


def _set_attributes(path: str, file: ResultFile) -> None:
    """Give `path` the mode and time of `file`, as far as they are known and can be stored."""
    with suppress(OSError, OverflowError):
        if file.modified_ns:
            os.utime(path, ns=(file.modified_ns, file.modified_ns), follow_symlinks=False)
        if file.mode and file.link is None:
            os.chmod(path, file.mode & 0o777)


def _open_partial_file(path: str, file: ResultFile, append: bool) -> BufferedWriter:
    flags = os.O_WRONLY | os.O_CREAT | (os.O_APPEND if append else os.O_TRUNC)
    mode = _EXECUTABLE_MODE if file.executable else DEFAULT_MODE
    return open(os.open(path, flags, mode), "wb")
