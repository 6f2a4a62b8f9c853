"""HTTP requests to a dashboard, with retries for transient failures and a fix for the others."""

import json
import ssl
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

import urllib3

from rayjob.cluster.endpoint import Endpoint
from rayjob.errors import ClusterError, ConfigError, UnreachableError, remove_credentials
from rayjob.network import create_pool_manager
from rayjob.progress import log

HANDSHAKE_TIMEOUT_SECONDS = 3
"""The retry timeout until Ray has responded, which is short because the address may be wrong."""
OUTAGE_TIMEOUT_SECONDS = 120
"""The retry timeout after that."""

_CONNECT_TIMEOUT_SECONDS = 5
_READ_TIMEOUT_SECONDS = 30
_MIN_UPLOAD_BYTES_PER_SECOND = 32 * 2**10
_MAX_BUFFERED_BYTES = 16 * 2**20
"""How much of a request body the kernel, a tunnel and a proxy may hold between them."""
_INITIAL_RETRY_DELAY_SECONDS = 0.05
_MAX_RETRY_DELAY_SECONDS = 2
_FIXES_BY_STATUS = {
    401: "set RAY_AUTH_TOKEN, `token-env` or `token-file`; for a gateway, `headers`",
    403: "set this cluster's token (RAY_AUTH_TOKEN, `token-env`, `token-file`)",
    404: "check the address and its path prefix",
    407: "put the proxy's credentials in HTTP_PROXY",
    413: "raise the proxy's request size limit to 100 MB (nginx: client_max_body_size), "
    "or set `store`",
}

BodyFactory = Callable[[], Iterable[bytes]]
"""Returns the chunks of a request body. It is called again for each retry."""
Response = urllib3.BaseHTTPResponse


class Session:
    """The connection pool, credentials and retry policy for one dashboard."""

    def __init__(
        self,
        endpoint: Endpoint,
        headers: Mapping[str, str],
        tls_context: ssl.SSLContext | None = None,
    ) -> None:
        self.endpoint = endpoint
        # Ray 2.47 fails a request that has no User-Agent.
        self.headers = urllib3.HTTPHeaderDict({"User-Agent": "rayjob"})
        self.headers.update(headers)
        self.retry_timeout: float = HANDSHAKE_TIMEOUT_SECONDS
        self.clock_offset: float | None = None
        self._token_header = (
            "X-Ray-Authorization" if "Authorization" in self.headers else "Authorization"
        )
        self._token = ""
        self._read_token: Callable[[], str] = lambda: ""
        self.ray_version = ""
        # `get_url` would start a tunnel or the local cluster, and neither uses a proxy.
        url = "" if endpoint.bypasses_proxy else endpoint.get_url()
        self._pool = create_pool_manager(url, tls_context, endpoint.bypasses_proxy)

    @property
    def sends_token(self) -> bool:
        return bool(self._token)

    def close(self) -> None:
        self._pool.clear()
        self.endpoint.close()

    def perform_handshake(self, read_token: Callable[[], str], has_token_setting: bool) -> None:
        """Authenticate if the cluster requires it, and read its Ray version.

        Ray 2.61 rejects a token if authentication is disabled, so the mode is queried first.
        Ray 2.47 does not have that route.
        """
        response = self.request("GET", "/api/authentication_mode")
        if response.status == 200:
            mode = self.require_field(self.parse_json(response), "authentication_mode")
            requires_token = mode != "disabled"
        else:
            requires_token = response.status in (401, 403) and has_token_setting
        token = read_token() if requires_token else ""
        if token:
            self.set_token(token)
            self._read_token = read_token
        self.ray_version = self.require_field(self.get_json("/api/version"), "ray_version")
        self.retry_timeout = OUTAGE_TIMEOUT_SECONDS

    def set_token(self, token: str) -> None:
        """Send `token` with every request, in Ray's own header if a gateway uses the usual one."""
        self.headers[self._token_header] = f"Bearer {token}"
        self._token = token

    def request(
        self,
        method: str,
        path: str,
        body: BodyFactory | None = None,
        headers: Mapping[str, str] | None = None,
        is_final: Callable[[Response], bool] = lambda _: False,
    ) -> Response:
        """Send an idempotent request, and retry transient failures for `retry_timeout` seconds.

        A response for which `is_final` is true is returned whatever its status.
        """
        timeout = self.retry_timeout
        # An upload may take longer than `timeout` to fail, so its clock starts with the failure.
        start_time = None if body else time.monotonic()
        delay = _INITIAL_RETRY_DELAY_SECONDS
        has_warned = False
        while True:
            try:
                response = self.request_once(method, path, body, headers)
                if not self._is_transient(response) or is_final(response):
                    return response
                raise self.create_http_error(response)
            except UnreachableError as error:
                start_time = start_time or time.monotonic()
                elapsed = time.monotonic() - start_time
                if elapsed + delay > timeout:
                    raise
                if elapsed > HANDSHAKE_TIMEOUT_SECONDS and not has_warned:
                    has_warned = True
                    log.warning("%s; trying again for up to %.0f s", error.message, timeout)
            time.sleep(delay)
            delay = min(delay * 1.5, _MAX_RETRY_DELAY_SECONDS)

    def request_once(
        self,
        method: str,
        path: str,
        body: BodyFactory | None = None,
        headers: Mapping[str, str] | None = None,
        stream: bool = False,
    ) -> Response:
        """Send a request, and repeat it only if the token has been rotated.

        With `stream`, the caller reads the response body.
        """
        token = self._token
        response = self._send_request(method, path, body, headers or {}, stream)
        if response.status in (401, 403):
            # The file may be missing or empty while it is being replaced.
            with suppress(ConfigError):
                new_token = self._read_token()
                if new_token:
                    self.set_token(new_token)
            if self._token != token:
                response.close()
                return self._send_request(method, path, body, headers or {}, stream)
        return response

    def _send_request(
        self,
        method: str,
        path: str,
        body: BodyFactory | None,
        headers: Mapping[str, str],
        stream: bool,
    ) -> Response:
        url = self.endpoint.get_url()
        try:
            response = self._pool.request(
                method,
                url + path,
                body=body() if body else None,
                headers={**self.headers, **headers},
                redirect=False,  # A redirect could send the credentials to another host.
                retries=False,
                timeout=_compute_timeout(int(headers.get("Content-Length", 0))),
                preload_content=not stream,
            )
        except urllib3.exceptions.HTTPError as error:
            raise self._create_connection_error(url, error) from None
        date = response.headers.get("Date")
        if date and self.clock_offset is None:
            self.clock_offset = _compute_clock_offset(date)
        return response

    def get_json(self, path: str) -> Any:
        return self.parse_json(self.request("GET", path))

    def parse_json(self, response: Response) -> Any:
        """Return the JSON body of a successful response, and raise for any other response."""
        if response.status != 200:
            raise self.create_http_error(response)
        try:
            return json.loads(response.data)
        except ValueError:
            raise ClusterError(
                f"{self.endpoint.get_url()} returned a web page, such as a login, not Ray's API",
                "check the address and its path; put a gateway's credentials in `headers`",
            ) from None

    def require_field(self, data: Any, key: str) -> Any:
        """Return `data[key]`, which every Ray dashboard includes in its response."""
        if not isinstance(data, dict) or key not in data:
            raise ClusterError(
                f"{self.endpoint.get_url()} is not a Ray dashboard", "check the address"
            )
        return data[key]

    def create_http_error(self, response: Response) -> ClusterError:
        """Create the error for a response with an unexpected status."""
        url = self.endpoint.get_url()
        status = response.status
        detail = self._get_error_detail(response)
        if 300 <= status < 400:
            location = remove_credentials(response.headers.get("Location", "")).partition("?")[0]
            return ClusterError(
                f"{url} redirects to {location}, which rayjob does not follow",
                "if that is the dashboard, use it as the address; if a login, set `headers`",
            )
        error_type = UnreachableError if self._is_transient(response) else ClusterError
        return error_type(f"{url} returned HTTP {status}: {detail}", self._get_fix(status))

    def _create_connection_error(self, url: str, error: Exception) -> ClusterError:
        if isinstance(error, urllib3.exceptions.SSLError):
            error_type = UnreachableError if "EOF" in str(error) else ClusterError
            return error_type(
                f"TLS with {url} failed: {error}",
                "for a private CA set `verify` to its file; for plain HTTP use http://",
            )
        cause = error.__cause__ or error.__context__ or error
        reason = getattr(cause, "strerror", None) or cause
        route = " through the proxy" if isinstance(self._pool, urllib3.ProxyManager) else ""
        return UnreachableError(
            f"cannot reach {url}{route}: {reason}",
            "check the address, that Ray's dashboard runs, and any VPN, tunnel or NO_PROXY",
        )

    def _get_error_detail(self, response: Response) -> str:
        """Return the last line of the body, with any credentials that it echoes redacted."""
        lines = response.data[-2000:].decode(errors="replace").strip().splitlines()
        detail = lines[-1] if lines else ""
        is_html = detail.endswith(">")
        if is_html:
            detail = response.reason or ""
        for name, value in self.headers.items():
            if name != "User-Agent" and value:
                detail = detail.replace(value.split()[-1], "…")
        return detail[:300]

    def _get_fix(self, status: int) -> str:
        default_fix = "check that Ray's dashboard, and any proxy in front of it, is healthy"
        fix = _FIXES_BY_STATUS.get(status, default_fix)
        if status != 403 or not self.sends_token:
            return fix
        if "X-Ray-Authorization" in self.headers:
            return (
                "Ray reads `Authorization` before its token in `X-Ray-Authorization`: have the "
                "gateway drop its own `Authorization` header; if it does, check the token"
            )
        return f"{fix}; if it is correct, check that no gateway replaces the `Authorization` header"

    def _is_transient(self, response: Response) -> bool:
        status = response.status
        if status >= 500 or status == 429:
            return True
        # Once Ray has responded, a 404 that `is_final` does not accept comes from a gateway that
        # has lost its route. A token that it has accepted may be rotated before the local copy is.
        is_token_rejected = status == 403 and b"Invalid authentication token" in response.data
        return bool(self.ray_version) and (status == 404 or is_token_rejected)


def _compute_timeout(body_size: int) -> urllib3.Timeout:
    """Return timeouts that allow a slow link to carry the buffered part of a request body.

    urllib3 applies the connect timeout to each write, and starts the read timeout after the last.
    """
    transfer_seconds = min(body_size, _MAX_BUFFERED_BYTES) / _MIN_UPLOAD_BYTES_PER_SECOND
    return urllib3.Timeout(
        connect=_CONNECT_TIMEOUT_SECONDS + transfer_seconds,
        read=_READ_TIMEOUT_SECONDS + transfer_seconds,
    )


def _compute_clock_offset(date: str) -> float:
    """Return the seconds by which the cluster's clock is ahead, from the Date header `date`.

    The header has a resolution of one second, so an offset of up to two seconds counts as zero.
    """
    from email.utils import mktime_tz, parsedate_tz

    parsed_date = parsedate_tz(date)
    if not parsed_date:
        return 0
    offset = mktime_tz(parsed_date) + 0.5 - time.time()
    return offset if abs(offset) > 2 else 0
