"""Detects changes to the local files from which a job is built.

It polls stat signatures. Unlike inotify, that has no limit on watches, and also works on network
file systems and on the directories that a container or WSL shares with its host.
"""

import os
import re
import time
from collections.abc import Iterable
from contextlib import suppress
from itertools import chain
from pathlib import Path

from rayjob import cache
from rayjob.bundle.builder import scan_checkout
from rayjob.bundle.files.selection import FileSelection
from rayjob.bundle.layout import Layout
from rayjob.bundle.model import Bundle
from rayjob.bundle.uv_config import ensure_list
from rayjob.config.loader import Config
from rayjob.config.model import get_source_and_target
from rayjob.config.project import Project, get_script
from rayjob.config.readers import parse_toml
from rayjob.config.shared_files import find_shared_files
from rayjob.errors import RayjobError

_POLL_SECONDS = 0.01
_DEBOUNCE_SECONDS = 0.015
_MAX_DEBOUNCE_COUNT = 30
_MIN_RESCAN_SECONDS = 1
# The interval of each kind of poll is this multiple of its CPU time.
_STAT_INTERVAL_FACTOR = 8
_RESCAN_INTERVAL_FACTOR = 50
_RECENT_FILE_COUNT = 20
# The swap, backup and temporary files of Vim, Emacs, Kate, gedit and JetBrains' editors.
_EDITOR_FILE = re.compile(
    r"\..*\.(sw[a-px]|kate-swp)|.*~|4913|#.*#|\.goutputstream-.*|.*___jb_(tmp|old)___"
)
# Parsing only these lines of a lock is much faster than parsing all of it.
_LOCAL_SOURCE = re.compile(r"\nsource = \{ (?:path|directory|editable|virtual) = .*\}")

_Signatures = dict[str, tuple[int, ...] | None]


class ChangeWatcher:
    """Reports each change since its creation once. Create it before the first build."""

    def __init__(self, config: Config, bundle: Bundle | None = None) -> None:
        self._config = config
        self._package_directories = bundle.package_directories if bundle else _list_packages(config)
        self._reported_at = time.time()
        self._files: _Signatures = {}
        self._directories: _Signatures = {}
        self._entry_names: dict[str, set[str]] = {}
        self._recent_paths: list[str] = []
        self._next_stat_time = self._next_rescan_time = 0.0
        self._files = _read_signatures(self._list_files())

    def update(self, config: Config, bundle: Bundle | None = None) -> None:
        """Watch the files of a later build, which started after the last reported change."""
        directories = bundle.package_directories if bundle else self._package_directories
        previous_selection = (self._config.layers.values, self._package_directories)
        self._config, self._package_directories = config, directories
        if (config.layers.values, directories) != previous_selection:
            self._replace_files()

    def add_declared_packages(self) -> None:
        """Watch every local package, because a failed build does not tell which ones it needs."""
        directories = {*self._package_directories, *_list_packages(self._config)}
        self._package_directories = tuple(sorted(filter(os.path.isdir, directories)))
        self._replace_files()

    def wait_for_changes(self, timeout: float = float("inf")) -> set[Path]:
        """Return the files that were written, added or removed; none after `timeout` seconds.

        With a `timeout` of 0, every file is checked once.
        """
        deadline = time.monotonic() + timeout
        if not timeout:
            self._next_stat_time = 0
        while True:
            changed_paths = self._collect_changes() if self._has_changes() else None
            if changed_paths:
                return set(map(Path, changed_paths))
            if time.monotonic() >= deadline:
                return set()
            time.sleep(_POLL_SECONDS)

    def _replace_files(self) -> None:
        """List the files again. Of the new ones, only those written since a build are changes."""
        paths = self._list_files()
        self._files = {path: self._files[path] for path in paths & self._files.keys()}
        for path in paths - self._files.keys():
            with suppress(OSError):
                status = os.lstat(path)
                # The build may have missed a later change. A file's time lags by up to one tick.
                is_built = status.st_ctime < self._reported_at - _DEBOUNCE_SECONDS
                self._files[path] = cache.get_file_signature(status) if is_built else None

    def _has_changes(self) -> bool:
        """Return whether any file may have changed. Recently changed files are polled first."""
        now = time.monotonic()
        if now < self._next_stat_time:
            paths = filter(self._files.__contains__, self._recent_paths)
            return any(_read_signature(path) != self._files[path] for path in paths)
        cpu_time = time.thread_time()
        signatures = chain(self._directories.items(), self._files.items())
        if any(_read_signature(path) != signature for path, signature in signatures):
            return True
        self._next_stat_time = now + _STAT_INTERVAL_FACTOR * (time.thread_time() - cpu_time)
        return now >= self._next_rescan_time

    def _collect_changes(self) -> set[str]:
        """Wait until a burst of writes has ended, and return the paths that it changed."""
        signatures = _read_signatures(self._files)
        for _ in range(_MAX_DEBOUNCE_COUNT):
            written_paths = [path for path in signatures if signatures[path] != self._files[path]]
            # This also outlasts a tick of the kernel's clock, in which writes have equal times.
            time.sleep(_DEBOUNCE_SECONDS)
            current_signatures = _read_signatures(written_paths)
            if current_signatures.items() <= signatures.items():
                break
            signatures = _read_signatures(self._files)
        is_rescan_due = time.monotonic() >= self._next_rescan_time
        # A script's imports select its files.
        project = self._config.optional_project
        selecting_suffix = ".py" if project and get_script(project) else "/.gitignore"
        has_new_rules = any(path.endswith((selecting_suffix, ".lock")) for path in written_paths)
        if self._update_directories() or has_new_rules or is_rescan_due:
            signatures = {
                path: signatures.get(path) or _read_signature(path) for path in self._list_files()
            }
        paths = signatures.keys() | self._files.keys()
        changed_paths = {path for path in paths if signatures.get(path) != self._files.get(path)}
        self._files = signatures
        if changed_paths:
            self._reported_at = time.time()
            self._recent_paths = [*changed_paths, *self._recent_paths][:_RECENT_FILE_COUNT]
        return changed_paths

    def _update_directories(self) -> bool:
        """Return whether a directory's names have changed, which an atomic save does not do."""
        has_other_names = False
        for path, signature in _read_signatures(self._directories).items():
            if signature != self._directories[path]:
                names = _list_names(path)
                has_other_names |= names != self._entry_names[path]
                self._directories[path], self._entry_names[path] = signature, names
        return has_other_names

    def _list_files(self) -> set[str]:
        """List the files to watch. Record the directories in which a new one is likely."""
        start_time = time.monotonic()
        paths: set[str] = set()
        try:
            paths.update(_iter_settings_files(self._config))
            paths.update(_iter_bundled_files(self._config, self._package_directories))
        except (RayjobError, OSError):  # The build reports it.
            paths.update(self._files)
        new_paths = paths - self._files.keys()
        paths -= {path for path in new_paths if _EDITOR_FILE.fullmatch(os.path.basename(path))}

        # Only the periodic rescan finds a file in a directory that had no watched file.
        directories = {os.path.dirname(path) for path in paths & new_paths}
        for path in directories - self._directories.keys():
            self._directories[path] = _read_signature(path)
            self._entry_names[path] = _list_names(path)
        now = time.monotonic()
        interval = max(_MIN_RESCAN_SECONDS, _RESCAN_INTERVAL_FACTOR * (now - start_time))
        self._next_rescan_time = now + interval
        return paths


def _list_packages(config: Config) -> tuple[Path, ...]:
    """Return the directories of all local packages, including those that the job does not need."""
    paths = map(os.path.realpath, _list_local_sources(config.project))
    return tuple(sorted({Path(path) for path in paths if os.path.isdir(path)}))


def _list_local_sources(project: Project) -> list[Path]:
    """Return the directories and archives in the lock and in `tool.uv.sources`."""
    paths = []
    with suppress(RayjobError, OSError):  # The build reports an invalid or missing file.
        text = project.lock_path.read_text(encoding="utf-8", errors="replace")
        for line in _LOCAL_SOURCE.findall(text):
            source = parse_toml(line, project.lock_path)["source"]
            paths += [project.root.directory / str(path) for path in source.values()]
    for pyproject in project.pyprojects:
        with suppress(RayjobError):
            for sources in pyproject.get_table("tool", "uv", "sources").values():
                for source in ensure_list(sources):
                    if isinstance(source, dict) and "path" in source:
                        paths.append(pyproject.directory / str(source["path"]))
    return paths


def _iter_settings_files(config: Config) -> Iterable[str]:
    """Yield the files that affect a job even if git ignores them, or if they do not exist yet."""
    project = config.project
    paths = [project.lock_path, *config.env_files, *find_shared_files()]
    paths += [path for path in _list_local_sources(project) if not os.path.isdir(path)]
    for pyproject in project.pyprojects:
        paths += [pyproject.path, pyproject.directory / "uv.toml"]
    for layer, item in config.layers.iter_items("secret-files"):
        source = layer.resolve_path(get_source_and_target(item)[0])
        paths += source.rglob("*") if source.is_dir() else [source]
    return (*map(os.path.abspath, paths), *map(os.path.realpath, paths))


def _iter_bundled_files(config: Config, package_directories: Iterable[Path]) -> Iterable[str]:
    """Yield the checkout's files and links, and then those that the settings add.

    Ignored files in a package are omitted, because its build may write them.
    """
    layout = Layout(config.project, {path: str(path) for path in package_directories})
    trees = scan_checkout(config, layout)
    for tree in trees.values():
        yield from (tree.get_path(name) for name in tree.files if not tree.is_excluded(name))
        yield from (tree.get_path(name) for name in tree.iter_included_links())
    selection = FileSelection(config, layout, trees, [], [])
    yield from (file.path for file in selection.files.values())


def _list_names(directory: str) -> set[str]:
    try:
        return set(os.listdir(directory))
    except OSError:
        return set()


def _read_signatures(paths: Iterable[str]) -> _Signatures:
    return {path: _read_signature(path) for path in paths}


def _read_signature(path: str) -> tuple[int, ...] | None:
    try:
        return cache.get_file_signature(os.lstat(path))
    except OSError:
        return None
