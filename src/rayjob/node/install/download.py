"""HTTP requests with uv's logins, certificates and proxies, for what uv cannot fetch: itself."""

from __future__ import annotations

import base64
import http.client
import os
import ssl
import time
import urllib.request
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from urllib.error import HTTPError
from urllib.parse import unquote, urljoin, urlsplit

from ...protocol.connections import (
    list_custom_ca_paths,
    list_system_ca_paths,
    matches_insecure_host,
    matches_ip_range,
)
from ...protocol.logins import find_netrc_login

_MAX_REDIRECTS = 10
_RETRY_DELAYS_SECONDS = (0.2, 1, 3)
_REDIRECT_STATUSES = (301, 302, 303, 307, 308)
_LOGIN_STATUSES = (401, 403, 404)
"""After these, uv repeats a request that had no login with the one from netrc."""
_DEFAULT_PORTS = {"http": 80, "https": 443}


@dataclass(frozen=True)
class Response:
    url: str
    """The URL after any redirects, without credentials."""
    body: bytes


def fetch_url(
    url: str, timeout: float, method: str = "GET", login: tuple[str, str] | None = None
) -> Response:
    """Return the response for `url`, or raise an OSError that contains no credentials.

    `login` is sent only to the scheme, host and port of `url`. A GET is retried as by uv.
    """
    try:
        if urlsplit(url).scheme == "file":
            path = Path(unquote(urlsplit(url).path))
            return Response(url, (path / "index.html" if path.is_dir() else path).read_bytes())
        for delay in _RETRY_DELAYS_SECONDS if method == "GET" else ():
            try:
                return _follow_redirects(url, timeout, method, login)
            except (OSError, http.client.IncompleteRead) as error:
                if not _is_transient(error):
                    raise
            time.sleep(delay)
        return _follow_redirects(url, timeout, method, login)
    except (ValueError, http.client.InvalidURL):
        # The exception's text may quote a part of a password.
        raise OSError("the URL, or that of the proxy or of a redirect, is not valid") from None
    except http.client.HTTPException as error:
        raise OSError(f"the response is incomplete or invalid ({type(error).__name__})") from None


def get_host(url: str) -> str:
    """Return the host and port of `url`, without credentials."""
    return urlsplit(url).netloc.rpartition("@")[2]


def get_origin(url: str) -> tuple[str, str | None, int | None]:
    parts = urlsplit(url)
    return parts.scheme, parts.hostname, parts.port or _DEFAULT_PORTS.get(parts.scheme)


def parse_login(url: str) -> tuple[str, str] | None:
    parts = urlsplit(url)
    login = (unquote(parts.username or ""), unquote(parts.password or ""))
    return login if any(login) else None


def remove_login(url: str) -> str:
    parts = urlsplit(url)
    return parts._replace(netloc=get_host(url)).geturl() if "@" in parts.netloc else url


def _is_transient(error: Exception) -> bool:
    if isinstance(error, HTTPError):
        return error.code in (408, 429) or error.code >= 500
    cause = getattr(error, "reason", error)
    return isinstance(cause, (ConnectionResetError, http.client.IncompleteRead))


def _follow_redirects(
    url: str, timeout: float, method: str, login: tuple[str, str] | None
) -> Response:
    logins = {get_origin(url): login}
    for _ in range(_MAX_REDIRECTS):
        origin = get_origin(url)
        login = logins[origin] = parse_login(url) or logins.get(origin)
        url = remove_login(url)
        with _send_request(url, timeout, method, login) as response:
            if response.status == 200:
                return Response(url, response.read())
        if response.status in _LOGIN_STATUSES and not login:
            logins[origin] = find_netrc_login(urlsplit(url).hostname or "")
            if logins[origin]:
                continue
        location = response.headers.get("Location")
        if response.status not in _REDIRECT_STATUSES or not location:
            raise HTTPError(url, response.status, response.reason, response.headers, None)
        url = urljoin(url, location)
    raise OSError(f"there were more than {_MAX_REDIRECTS} redirects")


def _send_request(
    url: str, timeout: float, method: str, login: tuple[str, str] | None
) -> http.client.HTTPResponse:
    # `build_opener` would add handlers that follow redirects and raise for any error status.
    opener = urllib.request.OpenerDirector()
    opener.add_handler(urllib.request.ProxyHandler(_select_proxies(url)))
    opener.add_handler(urllib.request.HTTPHandler())
    opener.add_handler(urllib.request.UnknownHandler())
    if urlsplit(url).scheme == "https":
        opener.add_handler(urllib.request.HTTPSHandler(context=_create_tls_context(url)))
    request = urllib.request.Request(url, method=method)
    if login:
        encoded_login = base64.b64encode(":".join(login).encode()).decode()
        request.add_header("Authorization", f"Basic {encoded_login}")
    response: http.client.HTTPResponse = opener.open(
        request, timeout=timeout if timeout > 0 else None
    )
    return response


def _select_proxies(url: str) -> dict[str, str]:
    """Return the proxy for `url` by scheme. urllib ignores ALL_PROXY, and ranges in NO_PROXY."""
    parts = urlsplit(url)
    proxies = urllib.request.getproxies()
    proxy = proxies.get(parts.scheme) or proxies.get("all")
    if not proxy or urllib.request.proxy_bypass(parts.netloc):
        return {}
    if matches_ip_range(parts.hostname or "", proxies.get("no", "")):
        return {}
    if proxy.startswith("socks"):
        raise OSError("only uv can use a SOCKS proxy, so install uv on the node")
    return {parts.scheme: proxy if "://" in proxy else f"http://{proxy}"}


def _create_tls_context(url: str) -> ssl.SSLContext:
    # From Python 3.13, `create_default_context` rejects many private CAs that uv accepts.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    ca_paths = list_custom_ca_paths()
    if not ca_paths:
        context.load_default_certs()
        ca_paths = list_system_ca_paths()
        # uv has Mozilla's roots built in, for images with no CA store. Ray depends on certifi.
        certifi = find_spec("certifi")
        if certifi and certifi.origin:
            ca_paths.append(str(Path(certifi.origin).with_name("cacert.pem")))
    for path in ca_paths:
        with suppress(OSError):
            context.load_verify_locations(path)
    if client_certificate := os.environ.get("SSL_CLIENT_CERT"):
        try:
            context.load_cert_chain(client_certificate, password="")
        except OSError as error:
            raise OSError(f"cannot load SSL_CLIENT_CERT={client_certificate}: {error}") from None
    if any(matches_insecure_host(url, each) for each in os.getenv("UV_INSECURE_HOST", "").split()):
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    return context
