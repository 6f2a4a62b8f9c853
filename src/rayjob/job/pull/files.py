"""Lists or downloads the results of a job that patterns select."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from rayjob.cluster.dashboard import Dashboard
from rayjob.errors import ConfigError
from rayjob.job.pull.download import Downloader, Pulled
from rayjob.job.pull.listings import ClusterListings, Listing, create_store_listing, select_attempt
from rayjob.job.pull.sources import FileServerRequiredError
from rayjob.job.pull.state import has_other_run
from rayjob.job.records import StoredRun
from rayjob.progress import log
from rayjob.protocol.job_record import JobRecord
from rayjob.protocol.naming import (
    DownloadItem,
    has_hashes,
    is_safe_item,
    select_directories,
    select_items,
)
from rayjob.protocol.results import NONCE_PREFIX_LENGTH, ResultFile
from rayjob.protocol.run_record import MAX_PACKED_FILE_BYTES
from rayjob.protocol.spec import OutputPattern

RUNS_DIRECTORY = "rayjob-runs"

ListingOpener = Callable[[Sequence[OutputPattern], bool], AbstractContextManager[Listing]]
"""Lists the results, with hashes for those that the patterns select. True is for a retry."""

_RETRY_COUNT = 2
_MAX_SMALL_FILE_REQUESTS = 500
"""More requests than this take longer than the system job that concatenates the files."""


@dataclass(frozen=True)
class JobResults:
    """The results of one run, from all the sources that have some."""

    job_id: str
    nonce_prefix: str
    """Distinguishes this run from others with the same `job_id`."""
    open_listing: ListingOpener
    read_sealed_listing: Callable[[], Listing | None] = lambda: None
    """Returns the results in the job's record, if that is final. It needs no system job."""

    def list_files(self, patterns: Sequence[OutputPattern] = ()) -> list[ResultFile]:
        """Return the results that match `patterns`, with the paths that a pull would give them."""
        return [
            replace(item.file, path=item.name, location="", pack="", pack_offset=0)
            for item in self.list_items(patterns)
        ]

    def list_items(self, patterns: Sequence[OutputPattern]) -> list[DownloadItem]:
        with self._select_items(patterns, is_retry=False) as (_, items):
            return items

    def pull(
        self, patterns: Sequence[OutputPattern] = (), output_directory: Path | None = None
    ) -> Pulled:
        """Download the results that match `patterns`, by default into `rayjob-runs/ID`."""
        directory = output_directory or self.get_subdirectory(Path(RUNS_DIRECTORY))
        downloader = Downloader(directory, self._run_label)

        def download(is_retry: bool) -> Pulled:
            with self._select_items(patterns, is_retry) as (listing, items):
                directories = select_directories(listing.directories, items, patterns)
                if output_directory is None and (items or directories):
                    _create_runs_directory()
                pulled = downloader.download(listing.sources, items, directories)
            return _report_lost_nodes(pulled, listing.lost_nodes, is_error=not patterns)

        for attempt_index in range(_RETRY_COUNT):
            with suppress(FileServerRequiredError):
                pulled = download(is_retry=attempt_index > 0)
                if not pulled.changing:
                    return pulled
        return download(is_retry=True)

    @property
    def _run_label(self) -> str:
        return f"{self.job_id}@{self.nonce_prefix}"

    def get_subdirectory(self, parent: Path) -> Path:
        """Return `parent/ID`, or `parent/ID@TOKEN` if another run has taken that."""
        directory = parent / re.sub(r"[^\w.-]|^\.", "_", self.job_id)
        alternative = directory.with_name(f"{directory.name}@{self.nonce_prefix}")
        if alternative.exists() or has_other_run(directory, self._run_label):
            return alternative
        return directory

    @contextmanager
    def _select_items(
        self, patterns: Sequence[OutputPattern], is_retry: bool
    ) -> Iterator[tuple[Listing, list[DownloadItem]]]:
        """Yield the cheapest listing that has a hash for each selected file, and those files."""
        sealed_listing = None if is_retry else self.read_sealed_listing()
        if sealed_listing:
            items = _select_from_listing(sealed_listing, patterns)
            if has_hashes(items) and _count_small_requests(items) <= _MAX_SMALL_FILE_REQUESTS:
                yield sealed_listing, _remove_unsafe_items(items)
                return
        with self.open_listing(patterns, is_retry) as listing:
            items = _select_from_listing(listing, patterns)
            if has_hashes(items):
                yield listing, _remove_unsafe_items(items)
                return
        # A node cannot apply a pattern to a suffixed name, or follow a link of another node.
        with self.open_listing((), is_retry) as listing:
            yield listing, _remove_unsafe_items(_select_from_listing(listing, patterns))


def get_cluster_results(
    cluster: Dashboard, job: JobRecord, store_url: str | None = None
) -> JobResults:
    """Return the results of a job that ran on `cluster`, which is not the local one."""
    if job.is_sweep:
        raise ConfigError(
            f"{job.id} is a sweep, and so has no results of its own",
            f"name one of its points, such as {job.id}.0",
        )
    if job.controller and not job.attempts:
        raise ConfigError(
            f"{job.id} has not run, and so has no results", f"see `rayjob status {job.id}`"
        )
    job = select_attempt(cluster, job)
    if not job.run_id:
        raise ConfigError(
            f"{job.id} was not submitted by this release of rayjob, so its files are not known",
            "copy them from its nodes",
        )
    listings = ClusterListings(cluster, job, job.run_id, store_url)
    nonce_prefix = job.run_id[:NONCE_PREFIX_LENGTH]
    return JobResults(job.id, nonce_prefix, listings.open_listing, listings.read_sealed_listing)


def get_stored_results(run: StoredRun) -> JobResults:
    """Return the results of a run whose record is in a store. They need no cluster."""
    listing = create_store_listing(run)
    nonce_prefix = (run.job.run_id or "")[:NONCE_PREFIX_LENGTH]
    return JobResults(run.job_id, nonce_prefix, lambda *_: nullcontext(listing))


def _report_lost_nodes(pulled: Pulled, nodes: Sequence[str], is_error: bool) -> Pulled:
    """Report the unlisted files of `nodes`. With patterns, they may not have been selected."""
    if not nodes:
        return pulled
    name = f"the newest files of {', '.join(nodes)}"
    if is_error:
        return replace(pulled, missing={**pulled.missing, name: "they were never copied"})
    log.warning("%s were never copied, and may be missing", name)
    return pulled


def _select_from_listing(listing: Listing, patterns: Sequence[OutputPattern]) -> list[DownloadItem]:
    return select_items([source.files for source in listing.sources], listing.driver_node, patterns)


def _remove_unsafe_items(items: Sequence[DownloadItem]) -> list[DownloadItem]:
    """Return the items that stay inside the output directory, and warn about each other one."""
    safe_items = []
    for item in items:
        if is_safe_item(item):
            safe_items.append(item)
        else:
            log.warning("skipped %a, which points outside the job's directory", item.file.path)
    return safe_items


def _count_small_requests(items: Sequence[DownloadItem]) -> int:
    files = [item.file for item in items if item.file.location == "head" and not item.file.pack]
    return sum(0 < file.size <= MAX_PACKED_FILE_BYTES for file in files)


def _create_runs_directory() -> None:
    """Create `rayjob-runs`, with a .gitignore that excludes it from the user's repository."""
    with suppress(OSError):
        Path(RUNS_DIRECTORY).mkdir(exist_ok=True)
        with Path(RUNS_DIRECTORY, ".gitignore").open("x") as file:
            file.write("*\n")
