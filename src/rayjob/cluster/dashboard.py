"""The REST API of Ray's dashboard, including the undocumented behaviour that rayjob relies on."""

import json
import time
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar
from urllib.parse import quote, urlencode

import urllib3

from rayjob.cluster.http import BodyFactory, Response, Session
from rayjob.errors import ClusterError, UnreachableError, mask_credentials
from rayjob.progress import report_step
from rayjob.protocol import controlled_jobs
from rayjob.protocol.filesystem import CHUNK_SIZE
from rayjob.protocol.job_record import JobRecord

MIN_RAY_RELEASE = (2, 47)
ALL_LINES = -1
"""The line count that selects all of a log file."""

_DashboardT = TypeVar("_DashboardT", bound="Dashboard")
_NODE_POLL_INTERVAL_SECONDS = 0.2


class LogFileNotFoundError(ClusterError):
    """A log file does not exist on a node, or is still empty."""


class JobNotFoundError(ClusterError):
    """Ray has no record of a job."""


@dataclass(frozen=True)
class ClusterNode:
    id: str
    is_head: bool
    resources: Mapping[str, float]
    address: str


class Dashboard:
    """An open connection to one cluster. Close it, or use it in a `with` block."""

    def __init__(self, session: Session, name: str | None) -> None:
        self.session = session
        self.name = name

    def __enter__(self: _DashboardT) -> _DashboardT:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.session.close()

    # The cluster

    @property
    def address(self) -> str:
        """The dashboard's URL, with `${NAME}` in place of a credential from that variable."""
        return mask_credentials(self.session.endpoint.get_url())

    @property
    def is_local(self) -> bool:
        return self.session.endpoint.is_local

    @property
    def ray_version(self) -> str:
        return self.session.ray_version

    @property
    def is_supported(self) -> bool:
        return self._ray_release >= MIN_RAY_RELEASE

    @property
    def _ray_release(self) -> tuple[int, ...]:
        return tuple(map(int, self.ray_version.split(".")[:2]))

    @cached_property
    def python_version(self) -> str:
        session = self.session
        if session.endpoint.python_version:
            return session.endpoint.python_version
        metadata = session.require_field(session.get_json("/api/v0/cluster_metadata"), "data")
        return str(session.require_field(metadata, "pythonVersion"))

    def get_cluster_time(self) -> float:
        """Return the current Unix time on the cluster's clock."""
        return time.time() + (self.session.clock_offset or 0)

    def list_live_nodes(self) -> list[ClusterNode]:
        query = "filter_keys=state&filter_predicates=%3D&filter_values=ALIVE"
        data = self.session.get_json(f"/api/v0/nodes?detail=1&limit=10000&{query}")
        return [
            ClusterNode(row["node_id"], row["is_head_node"], row["resources_total"], row["node_ip"])
            for row in data["data"]["result"]["result"]
        ]

    def get_head_id(self) -> str:
        nodes = self.list_live_nodes() or [self._wait_for_node()]
        return max(nodes, key=lambda node: node.is_head).id

    def is_node_alive(self, node_id: str) -> bool:
        return any(node.id == node_id for node in self.list_live_nodes())

    def _wait_for_node(self) -> ClusterNode:
        """Return a live node. The dashboard responds before the head's raylet has registered."""
        timeout = self.session.retry_timeout
        deadline = time.monotonic() + timeout
        with report_step("waiting for the cluster's first node"):
            while time.monotonic() < deadline:
                time.sleep(_NODE_POLL_INTERVAL_SECONDS)
                nodes = self.list_live_nodes()
                if nodes:
                    return nodes[0]
        raise UnreachableError(
            f"no node has registered with {self.address} after {timeout:.0f} s",
            "check the head's raylet with `ray status`, and try again",
        )

    # Objects in Ray's package store

    def retain_object(self, name: str) -> bool:
        """Return whether the object exists.

        The request also makes Ray retain it for ten minutes, and then delete it unless it is used.
        """
        response = self.session.request("GET", _get_object_path(name), is_final=_is_not_found)
        if response.status not in (200, 404):
            raise self.session.create_http_error(response)
        return response.status == 200

    def put_object(self, name: str, body: BodyFactory, size: int) -> None:
        headers = {"Content-Length": str(size)}
        response = self.session.request("PUT", _get_object_path(name), body, headers)
        if response.status != 200:
            raise self.session.create_http_error(response)

    def send_message(self, name: str, message: bytes) -> None:
        """Store `message` in Ray's key-value store, where a node reads and deletes it."""
        self.put_object(name, lambda: [message], len(message))

    # Jobs

    def submit_job(self, request: Mapping[str, Any]) -> bool:
        """Submit a job, and return False if its ID is in use.

        That is also the outcome when the response to an earlier attempt was lost.
        """
        body = json.dumps(request).encode()
        headers = {"Content-Type": "application/json", "Content-Length": str(len(body))}
        response = self.session.request(
            "POST", "/api/jobs/", lambda: [body], headers, is_final=_is_duplicate
        )
        if response.status == 400 and b"entrypoint_label_selector" in response.data:
            raise ClusterError(
                f"Ray {self.ray_version} cannot schedule a driver by `labels`", "use `resources`"
            )
        return not _is_duplicate(response) and bool(self.session.parse_json(response))

    def find_job(self, job_id: str) -> JobRecord | None:
        """Return a job as the user sees it, with its attempts if it has a controller."""
        return controlled_jobs.find_job(self.find_submission, job_id)

    def find_submission(self, job_id: str) -> JobRecord | None:
        """Return Ray's own record of a job, controller or attempt."""
        if job_id in ("", ".", ".."):  # As a path segment, each of these selects another route.
            return None
        response = self.session.request("GET", _get_job_path(job_id), is_final=_is_not_found)
        if response.status == 404:
            return None
        return JobRecord.from_json(self.session.parse_json(response))

    def get_job(self, job_id: str) -> JobRecord:
        job = self.find_job(job_id)
        if job is None:
            raise JobNotFoundError(
                f"{self.address} knows no job {job_id}",
                "`rayjob list` shows its jobs; Ray forgets them when it restarts",
            )
        return job

    def list_jobs(self) -> list[JobRecord]:
        """Return the jobs and sweeps, oldest first, except rayjob's system jobs."""
        jobs = controlled_jobs.list_jobs(self._list_submissions())
        return sorted(jobs, key=lambda job: job.started)

    def list_points(self, sweep: JobRecord) -> list[JobRecord]:
        """Return the points of `sweep` in order, including those that have not started."""
        if sweep.is_restored:
            return list(sweep.points)
        # The list is not atomic, so a newer controller could count a point that it lacks.
        controller = self.find_submission(sweep.id) if not sweep.is_finished else sweep.controller
        records = {record.id: record for record in self._list_submissions()}
        return controlled_jobs.JobQueue(controller, records.get).list_points() if controller else []

    def _list_submissions(self) -> list[JobRecord]:
        rows = self.session.get_json("/api/jobs/")
        jobs = [JobRecord.from_json(row) for row in rows if row.get("submission_id")]
        return [job for job in jobs if not job.is_system_job]

    def stop_job(self, job_id: str) -> None:
        path = f"{_get_job_path(job_id)}/stop"
        response = self.session.request("POST", path, is_final=_is_not_found)
        self.session.parse_json(response)

    def delete_job(self, job_id: str) -> None:
        """Delete the record of a finished job, if it exists."""
        response = self.session.request("DELETE", _get_job_path(job_id), is_final=_is_not_found)
        if response.status != 404:
            self.session.parse_json(response)

    # Logs

    def get_job_log(self, job_id: str) -> str:
        """Return a job's log as text. This route fails on invalid UTF-8, and rewrites `\\r`."""
        response = self.session.request_once("GET", f"{_get_job_path(job_id)}/logs")
        return str(self.session.parse_json(response)["logs"])

    @cached_property
    def serves_log_files(self) -> bool:
        """Whether `read_log_file` works.

        Ray 2.52's dashboard does not forward the authentication token to its own agents.
        """
        if not self.session.sends_token or not (2, 52) <= self._ray_release < (2, 61):
            return True
        nodes = self.list_live_nodes()
        node_id = (nodes[0] if nodes else self._wait_for_node()).id
        query = urlencode({"node_id": node_id, "filename": "raylet.out", "lines": 1})
        path = f"/api/v0/logs/file?{query}"
        response = self.session.request("GET", path, is_final=_is_unauthenticated)
        return not _is_unauthenticated(response)

    def require_log_files(self, purpose: str) -> None:
        """Raise ClusterError, naming `purpose`, unless the dashboard serves log files."""
        if not self.serves_log_files:
            raise ClusterError(
                f"{purpose} needs the dashboard's route for log files, which is broken in Ray "
                f"{self.ray_version} with token authentication",
                "use a later Ray, or get results through `links`, or `outputs` and a `store`",
            )

    def list_log_files(self, node_id: str, glob: str) -> list[str]:
        query = urlencode({"node_id": node_id, "glob": glob})
        names_by_component = self.session.get_json(f"/api/v0/logs?{query}")["data"]["result"]
        return sorted(name for names in names_by_component.values() for name in names)

    def read_log_file(self, node_id: str, name: str, lines: int = ALL_LINES) -> Iterator[bytes]:
        """Yield a file in a node's log directory, or its last `lines` lines, without retries.

        `/logs/stream` is not an option: a stream outlives its client while the file is idle, and
        with 100 of them the dashboard rejects all state queries until it restarts (Ray 2.47 to
        2.61).
        """
        query = urlencode({"node_id": node_id, "filename": name, "lines": lines, "timeout": 3600})
        response = self.session.request_once("GET", f"/api/v0/logs/file?{query}", stream=True)
        try:
            with closing(response):
                if response.status != 200:
                    raise self._create_log_file_error(response, name)
                chunk = response.read1(CHUNK_SIZE)
                # On a busy node, Ray sometimes returns an empty body for a missing file.
                if not chunk:
                    raise LogFileNotFoundError(f"the node's log file {name} is empty")
                while chunk:
                    yield chunk
                    chunk = response.read1(CHUNK_SIZE)
                response.release_conn()
        except urllib3.exceptions.HTTPError as error:
            raise UnreachableError(f"the connection was lost: {error}", "try again") from None

    def _create_log_file_error(self, response: Response, name: str) -> ClusterError:
        if b"Could not find" in response.data or b"not found at" in response.data:
            return LogFileNotFoundError(f"the node has no log file {name}")
        # Ray 2.47 and 2.52 respond with this generic server error for an empty file.
        if self._ray_release < (2, 61) and b"got itself in trouble" in response.data:
            return LogFileNotFoundError(f"the node's log file {name} is empty")
        return self.session.create_http_error(response)


def _get_job_path(job_id: str) -> str:
    return f"/api/jobs/{quote(job_id, safe='')}"


def _get_object_path(name: str) -> str:
    return f"/api/packages/gcs/{name}"


# The body distinguishes Ray's own 404 or 500, which is final, from a gateway's, which is retried.


def _is_not_found(response: Response) -> bool:
    return b"does not exist" in response.data


def _is_duplicate(response: Response) -> bool:
    return b"already exists" in response.data


def _is_unauthenticated(response: Response) -> bool:
    return b"UNAUTHENTICATED" in response.data
