"""Ranks jobs by a number in one of their JSON results, without a system job."""

import hashlib
import json
import math
import posixpath
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace

from rayjob import progress
from rayjob.cluster.dashboard import Dashboard
from rayjob.errors import ClusterError, ConfigError, UnreachableError
from rayjob.job.pull.listings import Listing, create_store_listing, select_attempt
from rayjob.job.pull.sources import ContentReader, RecordSource, create_head_reader
from rayjob.job.records import StoredRun, read_head_record
from rayjob.protocol.input_files import create_patterns
from rayjob.protocol.job_record import JobRecord
from rayjob.protocol.naming import DownloadItem, select_items
from rayjob.protocol.results import Location, get_link_target
from rayjob.protocol.run_record import RunRecord

_THREAD_COUNT = 8
"""The size of the connection pool."""
_MAX_FILE_BYTES = 16 * 10**6
_MAX_LINK_DEPTH = 8
_MAX_LISTED_KEYS = 5
_SEAL_TIMEOUT_SECONDS = 20
"""How long after a job's end to wait for its record to list its last results."""
_SEAL_POLL_SECONDS = 0.1


class MetricUnavailableError(Exception):
    """A job has no value for a metric. The message is the reason."""


@dataclass(frozen=True)
class Metric:
    """A number in a JSON result."""

    path: str
    key: str

    @classmethod
    def parse(cls, text: str) -> "Metric":
        path, _, key = text.partition(":")
        if not path or not key:
            raise ConfigError(
                f"the metric `{text}` is not FILE:KEY", "write it as in metrics.json:test.loss"
            )
        return cls(posixpath.normpath(path), key)

    def extract_value(self, content: bytes) -> float:
        """Return the number at `key` in the JSON document `content`."""
        try:
            document = json.loads(content)
        except (ValueError, RecursionError):
            raise MetricUnavailableError(f"{self.path} is not JSON") from None
        for value in _find_values(document, self.key):
            if isinstance(value, bool) or not isinstance(value, int | float):
                raise MetricUnavailableError(f"{self.key} is not a number")
            if isinstance(value, float) and not math.isfinite(value):
                raise MetricUnavailableError(f"{self.key} is {json.dumps(value)}")
            return value
        keys = list(document) if isinstance(document, dict) else []
        hint = f", only {progress.format_names(keys, _MAX_LISTED_KEYS)}" if keys else ""
        raise MetricUnavailableError(f"{self.path} has no {self.key}{hint}")


@dataclass(frozen=True)
class Measurement:
    """A job's value of a metric, or else the reason why it has none."""

    job: JobRecord
    value: float | None
    reason: str = ""


def rank_jobs(
    cluster: Dashboard, jobs: Sequence[JobRecord], metric: Metric, highest_first: bool
) -> list[Measurement]:
    """Return the jobs with a value, best first, and then the others in their original order."""
    reader = _MetricReader(cluster, metric)
    pool = ThreadPoolExecutor(_THREAD_COUNT)
    try:
        with progress.report_step(f"reading {metric.path} of {len(jobs)} jobs"):
            return sort_measurements(list(pool.map(reader.measure_job, jobs)), highest_first)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def sort_measurements(
    measurements: Sequence[Measurement], highest_first: bool
) -> list[Measurement]:
    """Sort by value. A job that did not succeed follows those that did, as it is incomplete."""

    def get_rank(measurement: Measurement) -> tuple[int, float]:
        if measurement.value is None:
            return 2, 0
        value = -measurement.value if highest_first else measurement.value
        return measurement.job.status != "SUCCEEDED", value

    return sorted(measurements, key=get_rank)


def select_best(ranking: Sequence[Measurement], metric: Metric) -> Measurement:
    """Return the first of `ranking`. Raise ConfigError unless it has succeeded with a value."""
    succeeded = [item for item in ranking if item.job.status == "SUCCEEDED"]
    if not succeeded:
        raise ConfigError(
            f"none of the {len(ranking)} selected jobs has succeeded", "`rayjob status ID` says why"
        )
    best = succeeded[0]
    if best.value is None:
        raise ConfigError(
            f"no job that succeeded has a value for {metric.key}; in {best.job.id}, {best.reason}",
            "check the metric's FILE:KEY",
        )
    for item in [item for item in succeeded if item.value is None][:_MAX_LISTED_KEYS]:
        progress.log.warning("%s is not ranked: %s", item.job.id, item.reason)
    return best


def _find_values(value: object, key: str) -> Iterator[object]:
    """Yield each value at the dotted `key`. A name may contain dots, and -1 is a list's end."""
    parts = key.split(".")
    for count in range(len(parts), 0, -1):
        name = ".".join(parts[:count])
        try:
            child = value[int(name) if isinstance(value, list) else name]  # type: ignore[index]
        except (LookupError, TypeError, ValueError):
            continue
        if count == len(parts):
            yield child
        else:
            yield from _find_values(child, ".".join(parts[count:]))


class _MetricReader:
    def __init__(self, cluster: Dashboard, metric: Metric) -> None:
        self._cluster = cluster
        self._metric = metric
        reads_head = not cluster.is_local and cluster.serves_log_files
        self._head_id = cluster.get_head_id() if reads_head else None

    def measure_job(self, job: JobRecord) -> Measurement:
        try:
            with self._open_listing(job) as listing:
                return Measurement(job, self._metric.extract_value(self._read_file(listing)))
        except MetricUnavailableError as error:
            return Measurement(job, None, str(error))
        except UnreachableError:
            raise
        except ClusterError as error:
            return Measurement(job, None, error.message)

    def _open_listing(self, job: JobRecord) -> AbstractContextManager[Listing]:
        if not job.is_finished:
            raise MetricUnavailableError("it has not finished")
        job = select_attempt(self._cluster, job)
        if not job.run_id:
            reason = "it never ran" if job.controller else "its results are not recorded"
            raise MetricUnavailableError(reason)
        if self._cluster.is_local:
            from rayjob.job.pull.local_jobs import get_local_results

            patterns = create_patterns(self._metric.path)
            return get_local_results(job.id).open_listing(patterns, False)
        return nullcontext(self._read_recorded_listing(job, job.run_id))

    def _read_recorded_listing(self, job: JobRecord, run_id: str) -> Listing:
        store_url = job.get_tag("store") if job.get_tag("outputs") else None
        stored_run = StoredRun(store_url, job.id, run_id) if store_url else None
        record = self._wait_for_record(job, run_id)
        if not record or not self._head_id:
            if stored_run and stored_run.record:
                return create_store_listing(stored_run)
            self._cluster.require_log_files("reading a result")
            raise MetricUnavailableError("its results are not recorded")

        readers: dict[Location, ContentReader] = {
            "head": create_head_reader(self._cluster, self._head_id, run_id)
        }
        if stored_run:
            readers["store"] = stored_run.read_content
        files = [
            replace(file, pack="", pack_offset=0)
            if file.location in readers
            else replace(file, error=f"only {file.node} has it; add it to `outputs`")
            for file in record.files
        ]
        is_complete = record.state == "sealed" and not record.unlisted_nodes
        return Listing(
            [RecordSource(files, readers)],
            driver_node=record.last_attempt.node,
            lost_nodes=() if is_complete else [record.last_attempt.node],
        )

    def _wait_for_record(self, job: JobRecord, run_id: str) -> RunRecord | None:
        while self._head_id:
            record = read_head_record(self._cluster, self._head_id, run_id)
            age_seconds = abs(self._cluster.get_cluster_time() - (job.ended or 0))
            is_final = record.state != "open" if record else job.status != "SUCCEEDED"
            if is_final or age_seconds > _SEAL_TIMEOUT_SECONDS:
                return record
            time.sleep(_SEAL_POLL_SECONDS)
        return None

    def _read_file(self, listing: Listing) -> bytes:
        path = self._metric.path
        item = _find_item(listing, path)
        if not item:
            reason = f"{path} is not in its record" if listing.lost_nodes else f"it wrote no {path}"
            raise MetricUnavailableError(reason)
        if item.file.error:
            raise MetricUnavailableError(f"cannot read {path}: {item.file.error}")
        if item.file.size > _MAX_FILE_BYTES:
            raise MetricUnavailableError(f"{path} exceeds {progress.format_size(_MAX_FILE_BYTES)}")
        source = listing.sources[item.source_index]
        content = b"".join(source.stream_files([(item.file_index, 0)]))
        if hashlib.sha256(content).hexdigest() != item.file.sha256:
            raise MetricUnavailableError(f"{path} has changed since the job ended")
        return content


def _find_item(listing: Listing, path: str) -> DownloadItem | None:
    """Return the file that a pull would write to `path`, following symbolic links."""
    listings = [source.files for source in listing.sources]
    items = {item.name: item for item in select_items(listings, listing.driver_node)}
    for _ in range(_MAX_LINK_DEPTH):
        links = (
            item
            for name, item in items.items()
            if item.file.link is not None and f"{path}/".startswith(f"{name}/")
        )
        link = next(links, None)
        if link is None:
            return items.get(path)
        path = f"{get_link_target(link.file)}{path.removeprefix(link.name)}"
    return None
