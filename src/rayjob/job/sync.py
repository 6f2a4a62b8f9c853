"""The client's end of `shell --sync`: it makes the job directory equal to the current bundle's.

A saved file is selected, filtered and sent at once. A complete build follows in the background,
for the symbolic links and directories, and to find the changes that sync cannot apply.
"""

import select
import socket
import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import IO, cast

from rayjob.bundle.blob import Blob
from rayjob.bundle.builder import build_bundle
from rayjob.bundle.changes import ChangeWatcher
from rayjob.bundle.files.secret_search import reject_known_secrets
from rayjob.bundle.model import Bundle
from rayjob.bundle.settings import compute_digests
from rayjob.bundle.target import Target
from rayjob.cluster.dashboard import Dashboard
from rayjob.config.layers import Layer
from rayjob.config.loader import Config
from rayjob.errors import BuildError, ClusterError, ConfigError, RayjobError
from rayjob.job.plan import create_base_spec
from rayjob.job.secrets import collect_secrets
from rayjob.job.uploads import create_bundle_uploads
from rayjob.progress import format_names, log
from rayjob.protocol import codec, sync
from rayjob.protocol.job_record import JobRecord
from rayjob.protocol.sync import SyncBatch, SyncListing, SyncReply
from rayjob.protocol.uploads import FILES_PREFIX

ConfigLoader = Callable[[], tuple[Config, Target]]
"""Reads the current settings."""
_Entries = Mapping[str, Blob | str | None]
"""By path in the job directory: a file's content, another kind of version, or None to delete it."""

_POLL_SECONDS = 0.1
_BUILD_DELAY_SECONDS = 0.3
"""A build slows the sending of other edits, so it waits for a pause in them."""
_BUILD_RETRY_SECONDS = 2
_NODE_CHECK_SECONDS = 10
_MAX_LISTED_PATHS = 5
_NEW_SHELL_FIX = "to use your changes, start a new shell"


def validate_sync(config: Config) -> None:
    if config.settings.require_clean:
        origin = config.layers.find_layers("require-clean")[0].origin
        raise ConfigError(
            f"`require-clean` is set in {origin}, and --sync would send uncommitted changes",
            "remove --sync, or use another cluster",
        )


def validate_exclusions(job_id: str, bundle: Bundle, layers: Sequence[Layer]) -> None:
    """Raise ConfigError unless `layers` have each exclusion that `bundle` was built with.

    A bundle stores only their digests, so the history lacks those of a prebuilt one.
    """
    known_digests = compute_digests(layers)
    build_digests = bundle.settings.build_digests or {}
    for key in ("exclude", "project-files"):
        if not set(build_digests.get(key, ())) <= set(known_digests.get(key, ())):
            raise ConfigError(
                f"--sync cannot tell which files {job_id} excludes: "
                f"its bundle was built with another `{key}` than the project has",
                f"add the bundle's `{key}` to [tool.rayjob], or remove --sync",
            )


class FileSync:
    """Sends the differences between the checkout and a job directory, in a thread."""

    def __init__(
        self,
        cluster: Dashboard,
        load_config: ConfigLoader,
        bundle: Bundle,
        job: JobRecord | None = None,
    ) -> None:
        """`bundle` was just built. `job` is a running job that was started from another bundle."""
        self._cluster = cluster
        self._load_config = load_config
        self._bundle = bundle
        self._job = job
        self._versions: dict[str, str] = {}
        """The node's version of each path that sync manages."""
        self._skipped_versions: dict[str, str | None] = {}
        """The last version of each path that the node did not apply."""
        self._warnings: dict[str, object] = {}
        """The cause of the last warning on each topic."""
        self._next_node_check_time = float("inf")
        self._is_closed = False

    @classmethod
    def for_running_job(
        cls, cluster: Dashboard, load_config: ConfigLoader, job: JobRecord
    ) -> "FileSync":
        config, target = load_config()
        validate_sync(config)
        bundle = build_bundle(config, target)
        if bundle.manifest.name != job.get_tag("project"):
            raise ConfigError(
                f"{job.id} is a job of {job.get_tag('project')}, not of {bundle.manifest.name}",
                "run this in that project's directory, or remove --sync",
            )
        return cls(cluster, load_config, bundle, job)

    def start(self, connection: socket.socket) -> None:
        """Sync until the other end closes `connection`."""
        threading.Thread(target=self._run, args=[connection], daemon=True).start()

    def close(self) -> None:
        """Call this before ending the connection, which would otherwise be reported."""
        self._is_closed = True

    def _run(self, connection: socket.socket) -> None:
        reason = f"the node's end has closed\n{_NEW_SHELL_FIX}"
        try:
            with (
                suppress(EOFError, ConnectionError),
                connection,
                connection.makefile("rwb") as file,
            ):
                self._stream = cast(IO[bytes], file)
                self._sync_until_closed(connection)
        except RayjobError as error:
            reason = f"{error.message}\n{error.fix}"
        except OSError as error:
            reason = f"{error}\n{_NEW_SHELL_FIX}"
        if not self._is_closed:
            log.warning("--sync has stopped: %s", reason)

    def _sync_until_closed(self, connection: socket.socket) -> None:
        config, _ = self._load_config()
        self._initial_settings = _read_start_settings(config)
        watcher = ChangeWatcher(config, self._bundle)
        self._listing = codec.loads(SyncListing, sync.read_block(self._stream))
        self._versions = dict(self._listing.versions)
        if self._job:
            self._release_unknown_paths(self._job.id)
        self._apply_build(config, self._bundle, newer_names=())

        pool = ThreadPoolExecutor(max_workers=1)
        build: Future[tuple[Config, Bundle]] | None = None
        # A file may have changed between the first build and the creation of the watcher.
        build_time = time.monotonic()
        unsent_paths: set[str] = set()
        newer_names: set[str] = set()
        while not select.select([connection], [], [], 0)[0]:
            if changed_paths := watcher.wait_for_changes(_POLL_SECONDS):
                unsent_paths.update(map(str, changed_paths))
                if (files := self._read_files(unsent_paths)) is not None:
                    self._send_entries(files)
                    newer_names.update(files)
                    unsent_paths.clear()
                build_time = time.monotonic() + _BUILD_DELAY_SECONDS
            if build and build.done():
                if result := self._get_build_result(build):
                    watcher.update(*result)
                    self._apply_build(*result, newer_names)
                elif isinstance(build.exception(), OSError):
                    build_time = min(build_time, time.monotonic() + _BUILD_RETRY_SECONDS)
                build = None
            if not build and time.monotonic() >= build_time:
                build = pool.submit(self._build_bundle)
                build_time = float("inf")
                newer_names.clear()
            self._warn_about_other_nodes()

    def _release_unknown_paths(self, job_id: str) -> None:
        """Never delete the job's files that the checkout lacks: a flag may have added them."""
        self._check_layout(self._bundle)
        unknown_paths = sorted(self._versions.keys() - _list_entries(self._bundle).keys())
        for path in unknown_paths:
            del self._versions[path]
        if unknown_paths:
            names = format_names(unknown_paths, _MAX_LISTED_PATHS)
            log.warning("%s keeps these files, which your checkout lacks: %s", job_id, names)

    def _read_files(self, paths: Collection[str]) -> _Entries | None:
        """Return the entries for the changed `paths`, or None if a bundle could not have them."""
        assert self._bundle.read_files
        try:
            config, _ = self._load_config()
            validate_sync(config)
            files = self._bundle.read_files(config, paths)
            entries = {FILES_PREFIX + name: blob for name, blob in files.items() if blob}
            reject_known_secrets(config, replace(self._bundle, entries=entries))
        except RayjobError as error:
            log.warning("edits are not being synced: %s\n%s", error.message, error.fix)
            self._warnings["build"] = error.message
            return None
        except OSError:  # A file was removed during the scan. The build will read the others.
            return None
        return files

    def _build_bundle(self) -> tuple[Config, Bundle]:
        config, target = self._load_config()
        validate_sync(config)
        return config, build_bundle(config, target)

    def _get_build_result(
        self, build: Future[tuple[Config, Bundle]]
    ) -> tuple[Config, Bundle] | None:
        try:
            result = build.result()
        except RayjobError as error:
            message = f"a new job would not start from these files: {error.message}\n{error.fix}"
            self._warn_once("build", error.message, message)
            return None
        except FileNotFoundError:  # A file was removed during the build.
            return None
        except OSError as error:
            self._warn_once("build", error.errno, f"--sync will retry a failed build: {error}")
            return None
        self._warnings.pop("build", None)
        return result

    def _apply_build(self, config: Config, bundle: Bundle, newer_names: Collection[str]) -> None:
        """Send what differs in `bundle`, except the files that were sent during its build."""
        self._check_layout(bundle)
        self._bundle = bundle
        entries = {**dict.fromkeys(self._versions), **_list_entries(bundle)}
        self._send_entries(
            {
                path: entry
                for path, entry in entries.items()
                if path not in newer_names
                and self._skipped_versions.get(path, "") != _get_version(entry)
            }
        )
        _, references = create_bundle_uploads(bundle, config.settings.uv_run_runtime_env)
        digests = {name: reference.digest for name, reference in references.items()}
        if digests != self._listing.environment_digests:
            subject = "the locked packages, or to a local package that is not editable"
            message = f"--sync cannot apply a change to {subject}; {_NEW_SHELL_FIX}"
            self._warn_once("packages", digests, message)
        settings = _read_start_settings(config)
        if settings != self._initial_settings:
            message = "--sync cannot apply a change to variables, secrets, `links` or `image`"
            self._warn_once("settings", settings, f"{message}; {_NEW_SHELL_FIX}")

    def _check_layout(self, bundle: Bundle) -> None:
        if bundle.manifest.workdir != self._listing.project_prefix:
            raise ConfigError(
                f"the project is now at ./{bundle.manifest.workdir} among the job's files, and at "
                f"./{self._listing.project_prefix} on the node, as its path dependencies differ",
                _NEW_SHELL_FIX,
            )

    def _send_entries(self, entries: _Entries) -> None:
        """Send those of `entries` that the node does not have, and report what it skips."""
        versions = {path: _get_version(entry) for path, entry in entries.items()}
        paths = [path for path in versions if versions[path] != self._versions.get(path)]
        if not paths:
            return
        # Deletions come first, since a directory may replace a file.
        paths.sort(key=lambda path: (versions[path] is not None, path))
        submission_id = self._job.log_id if self._job else ""
        batch = SyncBatch({path: versions[path] for path in paths}, submission_id)
        sync.write_block(self._stream, codec.dumps(batch))
        for blob in map(entries.get, paths):
            if isinstance(blob, Blob):
                with suppress(BuildError):  # The file has changed, so the node rejects its hash.
                    for chunk in filter(None, blob.iter_chunks()):
                        sync.write_block(self._stream, chunk)
                sync.write_block(self._stream, b"")
        self._stream.flush()
        self._handle_reply(batch, codec.loads(SyncReply, sync.read_block(self._stream)))

    def _handle_reply(self, batch: SyncBatch, reply: SyncReply) -> None:
        for path, reason in reply.skipped_paths.items():
            if path not in self._skipped_versions:
                log.warning("%s is not synced: %s", self._format_path(path), reason)
            self._skipped_versions[path] = batch.versions[path]
        applied_paths = [path for path in batch.versions if path not in reply.skipped_paths]
        for path in applied_paths:
            self._skipped_versions.pop(path, None)
            self._versions.pop(path, None)
            if version := batch.versions[path]:
                self._versions[path] = version
        if applied_paths:
            self._next_node_check_time = min(self._next_node_check_time, time.monotonic())
            self._warn_about_applied_paths(applied_paths, reply.has_workers)

    def _warn_about_applied_paths(self, applied_paths: Sequence[str], has_workers: bool) -> None:
        if self._job:
            names = format_names([*map(self._format_path, applied_paths)], _MAX_LISTED_PATHS)
            message = f"{self._job.id} no longer has the files that it was submitted with: {names}"
            self._warn_once("job", True, message)
        if has_workers:
            message = "running Ray workers keep the modules that they have imported"
            fix = "for new workers, call ray.shutdown() and ray.init()"
            self._warn_once("workers", True, f"{message}; {fix}")
        sources = [path for path in applied_paths if not path.endswith(".py")]
        for package in self._bundle.environment.packages:
            prefix = package.directory
            if prefix is not None and any(path.startswith(prefix) for path in sources):
                message = f"--sync does not build {package.name} again; if that is needed"
                self._warn_once(f"package {package.name}", True, f"{message}, start a new shell")

    def _warn_about_other_nodes(self) -> None:
        """Once a file has been synced, watch for a second node, which may join at any time."""
        if "nodes" in self._warnings or time.monotonic() < self._next_node_check_time:
            return
        self._next_node_check_time = time.monotonic() + _NODE_CHECK_SECONDS
        with suppress(ClusterError):
            if len(self._cluster.list_live_nodes()) > 1:
                message = (
                    "--sync updates only this node: tasks and actors on other nodes import the "
                    "files from the job's start\nto run your edits there, use `rayjob submit`"
                )
                self._warn_once("nodes", True, message)

    def _warn_once(self, topic: str, cause: object, message: str) -> None:
        """Log `message`, unless the last warning on `topic` had the same `cause`."""
        if self._warnings.get(topic) != cause:
            self._warnings[topic] = cause
            log.warning("%s", message)

    def _format_path(self, path: str) -> str:
        return path.removeprefix(self._listing.project_prefix)


def _list_entries(bundle: Bundle) -> _Entries:
    manifest = bundle.manifest
    entries: dict[str, Blob | str] = dict.fromkeys(manifest.directories, sync.DIRECTORY_VERSION)
    entries |= {path: sync.LINK_PREFIX + target for path, target in manifest.symlinks.items()}
    for path, blob in bundle.entries.items():
        if path.startswith(FILES_PREFIX):
            entries[path.removeprefix(FILES_PREFIX)] = blob
    return entries


def _get_version(entry: Blob | str | None) -> str | None:
    return sync.get_file_version(entry.sha256, entry.mode) if isinstance(entry, Blob) else entry


def _read_start_settings(config: Config) -> object:
    """Return a value that changes with the settings that a node applies only at the start."""
    try:
        secrets = collect_secrets(config)
    except ConfigError as error:  # With --in, this machine need not have the job's secrets.
        return error.message
    secret_files = {path: blob.sha256 for path, blob in secrets.files.items()}
    settings = config.settings
    return create_base_spec(settings, ""), settings.links, secrets.values, secret_files
