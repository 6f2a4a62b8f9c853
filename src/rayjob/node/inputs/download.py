"""Copies the files of a job's `StartManifest` to this node, and verifies them."""

from __future__ import annotations

import os
import signal
import time
import warnings
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from ...protocol import codec
from ...protocol.filesystem import open_atomically, read_chunks, write_atomically, write_chunks
from ..context import JobContext
from ..daemon import close_descriptors
from ..errors import TransientSetupError, create_failure, decode_setup_error, log_message
from ..ray_internals import JobConfig
from ..remote_tasks import NodeGroup, get_scheduling_options
from ..results.job_directory import JobDirectory
from ..results.transfer import StoreClient, split_into_batches
from .listing import RunReader
from .manifest import ManifestLocation, StartFile, StartManifest, get_location_key
from .placement import get_download_directory
from .resolution import create_manifest

_Range = tuple[str, int, int]
"""An absolute path, an offset, and a length, which is -1 for the rest of the file."""
_Downloads = dict[Path, StartFile]
"""Files by the path to which they are downloaded."""

_CONNECTION_TIMEOUTS_SECONDS = (3, 10, 30, 120)
"""A raylet answers its first driver only once a worker has started for each CPU, and the job's
workers, which wait for this setup, may prevent that. It answers later drivers at once."""
_PENDING_BATCH_COUNT = 3
_THREAD_COUNT = 8
_MAX_READER_RESTARTS = 10
_POLL_SECONDS = 0.1
_REPORTED_BYTES = 10**8


def download_start_files(job: JobContext, job_paths: Collection[str]) -> StartManifest:
    """Fill the download directory, and return the manifest. See `create_manifest` for `job_paths`.

    A child process does the work, since connecting to Ray changes variables and signal handlers.
    """
    directory = JobDirectory(job.private_directory)
    for timeout in _CONNECTION_TIMEOUTS_SECONDS:
        if _run_in_child(job, partial(_download_all, job, directory, job_paths, timeout)):
            return codec.loads(StartManifest, directory.start_manifest_path.read_bytes())
    raise TransientSetupError(
        "the process that copies the inputs was killed, or could not connect to Ray",
        "check the node's memory, and that `ray.init` works on it",
    )


def _run_in_child(job: JobContext, action: Callable[[], None]) -> bool:
    """Call `action` in a forked process, and raise its failure. Return False if it was killed."""
    outcome_reader, outcome_writer = os.pipe()
    child_pid = os.fork()
    if not child_pid:
        try:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            warnings.simplefilter("ignore")
            # The recorder waits for one of the launcher's pipes to be closed.
            close_descriptors(pass_fds=[outcome_writer])
            action()
            os.write(outcome_writer, b"\n")
        except Exception as error:
            os.write(outcome_writer, codec.dumps(create_failure(error, job.cache_directory)))
        finally:
            os._exit(0)
    os.close(outcome_writer)
    try:
        with open(outcome_reader, "rb") as pipe:
            outcome = pipe.readline()
    finally:
        os.kill(child_pid, signal.SIGKILL)
        with suppress(ChildProcessError):  # A worker may ignore SIGCHLD.
            os.waitpid(child_pid, 0)
    if outcome.strip():
        raise decode_setup_error(outcome)
    return bool(outcome)


def _download_all(
    job: JobContext, directory: JobDirectory, job_paths: Collection[str], connection_timeout: int
) -> None:
    nodes = NodeGroup(job)
    manifest_path = directory.start_manifest_path
    if directory.driver_marker.exists() and not manifest_path.exists():
        manifest = create_manifest(job.spec, RunReader(job, nodes), job_paths)
        write_atomically(manifest_path, codec.dumps(manifest))
    else:
        # A worker has no job configuration, and the reader needs no `working_dir`.
        os.environ.update(JobConfig({"working_dir": None}, {}).to_environment())
        if not manifest_path.exists():
            location = _wait_for_location(job, nodes)
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(connection_timeout)
            nodes.task_runner  # noqa: B018
            signal.alarm(0)
            reader = _RemoteReader(job, nodes, location.node_id)
            (data,) = reader.read([[(location.absolute_path, 0, -1)]])
            write_atomically(manifest_path, data)
        manifest = codec.loads(StartManifest, manifest_path.read_bytes())

    total_bytes = sum(start_file.file.size for start_file in manifest.files)
    if total_bytes >= _REPORTED_BYTES:
        log_message(f"copying {total_bytes / 1e9:.1f} GB of earlier results to {job.node_name}")
    download_directory = get_download_directory(directory)
    download_directory.mkdir(exist_ok=True)
    direct_downloads: _Downloads = {}
    remote_downloads: dict[str, _Downloads] = defaultdict(dict)
    for index, start_file in enumerate(manifest.files):
        path = download_directory / str(index)
        if start_file.file.link is None and not path.exists():
            is_remote = start_file.absolute_path and start_file.node_id != nodes.this_node.id
            downloads = remote_downloads[start_file.node_id] if is_remote else direct_downloads
            downloads[path] = start_file
    _download_directly(direct_downloads)
    for node_id, downloads in remote_downloads.items():
        _download_from_node(_RemoteReader(job, nodes, node_id), downloads)


def _wait_for_location(job: JobContext, nodes: NodeGroup) -> ManifestLocation:
    start_time = time.monotonic()
    while not (data := nodes.key_value_store.get(get_location_key(job.run_id))):
        if 0 < job.spec.setup_timeout < time.monotonic() - start_time:
            raise TransientSetupError("the driver has not listed the job's inputs", "try again")
        time.sleep(_POLL_SECONDS)
    return codec.loads(ManifestLocation, data)


def _download_directly(downloads: _Downloads) -> None:
    """Copy files that are on this node or in a store."""
    # Creating a client is not thread-safe.
    sources = {each.source for each in downloads.values() if not each.absolute_path}
    stores = {source: StoreClient(source.store_url or "", source.job_id) for source in sources}

    def read_content(start_file: StartFile) -> Iterator[bytes]:
        try:
            with (
                open(start_file.absolute_path, "rb", buffering=0)
                if start_file.absolute_path
                else stores[start_file.source].open_object(start_file.file.sha256, "rb")
            ) as file:
                yield from read_chunks(file)
        except Exception as error:  # The cloud libraries have no common base exception.
            raise _create_read_error(start_file, str(error)) from None

    def download(path: Path) -> None:
        _write_verified(path, downloads[path], read_content(downloads[path]))

    with ThreadPoolExecutor(_THREAD_COUNT) as pool:
        list(pool.map(download, downloads))


def _download_from_node(reader: _RemoteReader, downloads: _Downloads) -> None:
    files = [(each.absolute_path, each.file.sha256, each.file.size) for each in downloads.values()]
    batches = list(split_into_batches(files))
    contents = reader.read(
        [(file[0], start, length) for file, start, length in batch] for batch in batches
    )
    ranges = zip((each for batch in batches for each in batch), contents)

    def read_next_file() -> Iterator[bytes]:
        for ((_, _, size), start, length), content in ranges:
            yield content
            if start + length == size:
                return

    for path, start_file in downloads.items():
        _write_verified(path, start_file, read_next_file())


def _write_verified(path: Path, start_file: StartFile, chunks: Iterable[bytes]) -> None:
    with open_atomically(path) as file:
        if write_chunks(file, chunks) != start_file.file.sha256:
            raise _create_read_error(start_file, "it has been changed or deleted")


def _create_read_error(start_file: StartFile, reason: str) -> TransientSetupError:
    job_id = start_file.source.job_id
    return TransientSetupError(
        f"cannot copy {start_file.file.path} from the results of {job_id}: {reason}",
        f"check them with `rayjob pull {job_id} --list`",
    )


class _RemoteReader:
    """Reads files of another node through Ray's object store, which needs no port of its own.

    The job's nodes share one actor there, so that many nodes do not start as many processes.
    """

    def __init__(self, job: JobContext, nodes: NodeGroup, node_id: str) -> None:
        # It is nested so that it is pickled by value.
        class FileReader:
            def read(self, ranges: Sequence[tuple[str, int, int]]) -> list[bytes]:
                contents = []
                for path, start, length in ranges:
                    try:
                        with open(path, "rb") as file:
                            file.seek(start)
                            contents.append(file.read(length))
                    except FileNotFoundError:
                        contents.append(b"")  # This fails the hash check.
                return contents

        self._ray = nodes.task_runner.ray
        self._timeout = job.spec.setup_timeout if job.spec.setup_timeout > 0 else None
        self._actor_class = self._ray.remote(FileReader).options(
            name=f"reader-{job.run_id}-{node_id}",
            get_if_exists=True,
            num_cpus=0,
            max_concurrency=_PENDING_BATCH_COUNT,
            **get_scheduling_options(node_id),
        )
        self._actor = self._actor_class.remote()

    def read(self, batches: Iterable[Sequence[_Range]]) -> Iterator[bytes]:
        """Yield the content of each range, while the next few batches are transferred."""
        pending: deque[tuple[Sequence[_Range], Any]] = deque()
        for batch in batches:
            pending.append((batch, self._actor.read.remote(batch)))
            if len(pending) > _PENDING_BATCH_COUNT:
                yield from self._get_contents(*pending.popleft(), pending)
        while pending:
            yield from self._get_contents(*pending.popleft(), pending)

    def _get_contents(
        self, batch: Sequence[_Range], reference: Any, pending: Iterable[tuple[object, Any]]
    ) -> list[bytes]:
        exceptions = self._ray.exceptions
        # Ray starts to transfer an object only when something waits for it.
        references = [reference, *(other for _, other in pending)]
        self._ray.wait(references, num_returns=len(references), timeout=0)
        for _ in range(_MAX_READER_RESTARTS):
            try:
                contents: list[bytes] = self._ray.get(reference, timeout=self._timeout)
                return contents
            except exceptions.RayError as error:
                reason = str(getattr(error, "cause", error)).strip()
                # The actor ends with the process that created it, which may be another node's.
                if not isinstance(error, exceptions.RayActorError):
                    break
            time.sleep(_POLL_SECONDS)
            self._actor = self._actor_class.remote()
            reference = self._actor.read.remote(batch)
        raise TransientSetupError(
            f"cannot copy {batch[0][0]} from its node: {reason}",
            "if that node has left, list the file in `outputs` of the job that writes it",
        )
