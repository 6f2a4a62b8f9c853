"""Requests to package servers, with uv's TLS, proxy, timeout and retry settings.

No uv command saves a distribution's original file, or reports whether a server needs credentials.
"""

import os
import socket
import ssl
import time
from contextlib import closing, suppress
from dataclasses import dataclass
from ipaddress import ip_address
from itertools import chain
from pathlib import Path
from urllib.parse import urljoin, urlsplit

import certifi
import truststore
import urllib3
from urllib3.exceptions import HTTPError, SSLError

from rayjob.bundle.credentials import iter_authorizations
from rayjob.bundle.uv_config import UvConfig
from rayjob.errors import BuildError
from rayjob.network import create_pool_manager
from rayjob.protocol.connections import (
    list_custom_ca_paths,
    list_system_ca_paths,
    matches_insecure_host,
)
from rayjob.protocol.environment import DistributionFile
from rayjob.protocol.filesystem import CHUNK_SIZE
from rayjob.urls import remove_logins

Response = urllib3.BaseHTTPResponse

_MAX_REDIRECTS = 10
_INITIAL_RETRY_DELAY_SECONDS = 0.25
_MAX_RETRY_DELAY_SECONDS = 30
_DEFAULT_PROBE_TIMEOUT_SECONDS = 10
_DEFAULT_DOWNLOAD_TIMEOUT_SECONDS = 60


@dataclass(frozen=True)
class _TlsOptions:
    """The defaults are those of a uv with no settings."""

    is_verified: bool = True
    uses_local_cas: bool = False
    client_certificate: str = ""


def download_file(url: str, path: Path, uv_config: UvConfig) -> None:
    """Write the body of `url` to `path`, and retry transient failures."""
    plain_url = remove_logins(url)
    host = urlsplit(plain_url).netloc
    retry_count = _read_integer("UV_HTTP_RETRIES", 3)
    for attempt in range(retry_count + 1):
        if attempt:
            time.sleep(min(_INITIAL_RETRY_DELAY_SECONDS * 2**attempt, _MAX_RETRY_DELAY_SECONDS))
        try:
            status = _download_once(url, path, uv_config)
        except (HTTPError, ValueError) as error:
            failure = f"cannot fetch from {host}: {error}"
            if isinstance(error, SSLError) and "CERTIFICATE" in str(error):
                fix = "set SSL_CERT_FILE, SSL_CLIENT_CERT or `allow-insecure-host`, as for uv"
                raise BuildError(failure, fix) from None
            fix = "check the network, or raise UV_HTTP_TIMEOUT"
            continue
        if status == 200:
            return
        failure = f"{host} returned HTTP {status} for {DistributionFile(plain_url).filename}"
        if not _is_transient(status):
            raise BuildError(
                failure,
                "configure its credentials as you do for uv: UV_INDEX_<NAME>_USERNAME and "
                "_PASSWORD, ~/.netrc, `uv auth login` or SSL_CLIENT_CERT",
            )
        fix = "try again later, or raise UV_HTTP_RETRIES"
    raise BuildError(failure, fix)


def is_url_public(url: str, uv_config: UvConfig, is_default: bool, is_file: bool) -> bool | None:
    """Return whether a node, which has no credentials, can read `url`; None if that is unknown.

    A private CA for the default index (`is_default`), or for a host on the internet, belongs to a
    mirror or an intercepting proxy, which the nodes' network also has. Any other may be unknown
    to the nodes.
    """
    local_tls = _get_local_tls_options(url, uv_config)
    node_tls = local_tls
    if url.startswith("https:"):
        node_tls = _TlsOptions(uses_local_cas=is_default or not _has_private_address(url))
    response = _probe_url(url, uv_config, node_tls)
    if response is None:
        needs_local_tls = local_tls != node_tls and _probe_url(url, uv_config, local_tls)
        return False if needs_local_tls else None
    if _is_transient(response.status):
        return None
    # nginx responds with 400 if a client certificate is missing.
    if response.status in (400, 401, 403):
        return False
    is_login_page = "text/html" in response.headers.get("Content-Type", "")
    return not (is_file and (response.status == 404 or is_login_page))


def _download_once(url: str, path: Path, uv_config: UvConfig) -> int:
    """Try no credentials first and then each that is configured. Return the last HTTP status."""
    plain_url = remove_logins(url)
    for authorization in chain([None], iter_authorizations(url, uv_config)):
        headers = {"Authorization": authorization} if authorization else {}
        response = _send_request(plain_url, headers, uv_config, _DEFAULT_DOWNLOAD_TIMEOUT_SECONDS)
        with closing(response):
            if response.status == 200:
                with path.open("wb") as output:
                    output.writelines(response.stream(CHUNK_SIZE, decode_content=False))
        if response.status == 200 or _is_transient(response.status):
            break
    return response.status


def _probe_url(url: str, uv_config: UvConfig, tls: _TlsOptions) -> Response | None:
    """Request the first byte of `url` with no credentials. Return None if there is no response."""
    headers = {"Range": "bytes=0-0"}
    for _attempt in range(2):
        with suppress(HTTPError, ValueError):
            response = _send_request(url, headers, uv_config, _DEFAULT_PROBE_TIMEOUT_SECONDS, tls)
            response.close()
            return response
    return None


def _send_request(
    url: str,
    headers: dict[str, str],
    uv_config: UvConfig,
    default_timeout: int,
    tls: _TlsOptions | None = None,
) -> Response:
    """Send a GET request, and select the proxy and the TLS options again for each redirect."""
    timeout = urllib3.Timeout(
        connect=_read_integer("UV_HTTP_CONNECT_TIMEOUT", default_timeout),
        read=_read_integer("UV_HTTP_TIMEOUT", default_timeout),
    )
    first_origin = urlsplit(url)[:2]
    for _ in range(_MAX_REDIRECTS):
        context = None
        if url.startswith("https:"):
            context = _create_tls_context(tls or _get_local_tls_options(url, uv_config))
        response = create_pool_manager(url, context, proxy_settings=uv_config.settings).request(
            "GET", url, headers=headers, timeout=timeout, retries=False, preload_content=False
        )
        location = response.get_redirect_location()
        if not location:
            break
        response.close()
        url = urljoin(url, location)
        if urlsplit(url)[:2] != first_origin:
            headers = {name: value for name, value in headers.items() if name != "Authorization"}
    return response


def _get_local_tls_options(url: str, uv_config: UvConfig) -> _TlsOptions:
    patterns = uv_config.settings.get("allow-insecure-host", [])
    is_insecure = any(matches_insecure_host(url, pattern) for pattern in patterns)
    return _TlsOptions(not is_insecure, True, os.environ.get("SSL_CLIENT_CERT", ""))


def _create_tls_context(options: _TlsOptions) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if not options.is_verified:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    else:
        ca_paths = list_custom_ca_paths() if options.uses_local_cas else []
        if options.uses_local_cas and not ca_paths:
            context = truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # For macOS's keychain.
            ca_paths = [certifi.where(), *list_system_ca_paths()]
        for path in ca_paths or [certifi.where()]:
            with suppress(OSError):  # uv skips a file that is missing or has no certificate.
                context.load_verify_locations(path)
    if options.client_certificate:
        # uv warns about an invalid file and ignores it. `password` prevents OpenSSL's prompt.
        with suppress(OSError):
            context.load_cert_chain(options.client_certificate, password="")
    return context


def _has_private_address(url: str) -> bool:
    with suppress(OSError, ValueError):
        addresses = socket.getaddrinfo(urlsplit(url).hostname, None)
        return not any(ip_address(address[4][0]).is_global for address in addresses)
    return False


def _is_transient(status: int) -> bool:
    return status >= 500 or status in (408, 429)


def _read_integer(variable: str, default: int) -> int:
    value = os.environ.get(variable, "")
    return int(value) if value.isdecimal() else default
