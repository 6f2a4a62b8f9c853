"""The part of Ray's Jobs API that the controller uses, with the standard library alone."""

from __future__ import annotations

import json
import time
from collections.abc import Mapping
from contextlib import closing
from http.client import HTTPConnection, HTTPException
from typing import Any

from .. import ray_internals
from ..errors import SetupError

_REQUEST_TIMEOUT_SECONDS = 120
_OUTAGE_TIMEOUT_SECONDS = 600
_RETRY_DELAY_SECONDS = 2


class JobsApi:
    """A client of this cluster's dashboard. Every request can be repeated safely."""

    def __init__(self, store: ray_internals.KeyValueStore) -> None:
        self._store = store
        # Ray 2.47 rejects a request that has no User-Agent.
        self._headers = {"User-Agent": "rayjob", **ray_internals.get_auth_headers()}

    def upload_package(self, name: str, content: bytes) -> None:
        path = f"/api/packages/gcs/{name}"
        # The lookup makes Ray retain the package until a job refers to it.
        self._send_request("GET", path, tolerated_error=b"does not exist")
        self._send_request("PUT", path, content)

    def submit_job(self, request: Mapping[str, Any]) -> None:
        """Submit a job, unless its ID is in use, as it is after a response has been lost."""
        body = json.dumps(request).encode()
        self._send_request("POST", "/api/jobs/", body, tolerated_error=b"already exists")

    def stop_job(self, submission_id: str) -> None:
        path = f"/api/jobs/{submission_id}/stop"
        self._send_request("POST", path, tolerated_error=b"does not exist")

    def _send_request(
        self, method: str, path: str, body: bytes | None = None, tolerated_error: bytes = b""
    ) -> None:
        deadline = time.monotonic() + _OUTAGE_TIMEOUT_SECONDS
        while True:
            try:
                status, text = self._send_once(method, path, body)
            except (OSError, HTTPException) as error:
                status, text = 503, repr(error).encode()
            if status == 200 or (tolerated_error and tolerated_error in text):
                return
            if status < 500 or time.monotonic() > deadline:
                reason = text.decode(errors="replace").strip().rpartition("\n")[2]
                raise SetupError(f"Ray's dashboard answered {method} {path} with {reason}")
            time.sleep(_RETRY_DELAY_SECONDS)

    def _send_once(self, method: str, path: str, body: bytes | None) -> tuple[int, bytes]:
        address = ray_internals.read_dashboard_address(self._store)
        with closing(HTTPConnection(address, timeout=_REQUEST_TIMEOUT_SECONDS)) as connection:
            connection.request(method, path, body, self._headers)
            response = connection.getresponse()
            return response.status, response.read()
