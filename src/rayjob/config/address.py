"""Parsing of a cluster's dashboard address: a URL, `host:port` or `host`."""

import os
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import SplitResult, quote, urlsplit

from rayjob.errors import ConfigError, remove_credentials
from rayjob.urls import VARIABLE_REFERENCE, looks_like_token

_DASHBOARD_PORT = 8265
_GCS_PORT = 6379
_RAY_CLIENT_PORT = 10001
_LOGIN = re.compile(r"^(\w+://)?[^/]*@")
_CREDENTIAL_NAME = re.compile(r"(?i)token|secret|pass|pwd|credential|key|auth")
_MIN_CREDENTIAL_LENGTH = 6
"""A shorter value would match unrelated text."""


def expand_address(address: str) -> str:
    """Replace each `${NAME}` that is set. In the login, the value is percent-encoded."""
    login = _LOGIN.match(address)
    login_end = login.end() if login else 0

    def expand_reference(reference: re.Match[str]) -> str:
        if reference[1] not in os.environ:
            return reference[0]
        value = os.environ[reference[1]].strip()
        return quote(os.fsencode(value), safe=":") if reference.start() < login_end else value

    return VARIABLE_REFERENCE.sub(expand_reference, address)


def find_credential_variables(address: str) -> dict[str, str]:
    """Return the variables in `address` whose names or values are those of credentials."""
    variables = {}
    for name in VARIABLE_REFERENCE.findall(address):
        value = os.environ.get(name, "").strip()
        is_token = "." not in value and not name.endswith("_ID") and looks_like_token(value)
        if len(value) >= _MIN_CREDENTIAL_LENGTH and (is_token or _CREDENTIAL_NAME.search(name)):
            variables[name] = value
    return variables


def identify_endpoint(settings: Mapping[str, Any]) -> str | None:
    """Return a text that is equal for unparsed cluster `settings` with the same dashboard."""
    if settings.get("port-forward"):
        service = {"port": _DASHBOARD_PORT, **settings["port-forward"]}
        return str([service.get(key) for key in ("context", "namespace", "service", "port")])
    if not settings.get("address"):
        return None
    address = _LOGIN.sub(r"\1", expand_address(settings["address"].strip()), count=1)
    scheme, _, location = normalize_address(address).partition("://")
    host, slash, path = location.partition("/")
    host = host.lower().removesuffix(":443" if scheme == "https" else ":80")
    return f"{scheme}://{host}{slash}{path}"


def parse_dashboard_url(address: str, origin: str) -> str:
    """Return `address` as a URL with its variables expanded, and no trailing slash or query.

    Raise ConfigError, naming `origin`, if it cannot be the address of a dashboard.
    """
    display_address = address.strip().rpartition("@")[2]
    for name in VARIABLE_REFERENCE.findall(address):
        if not os.environ.get(name):
            raise ConfigError(
                f"the address ({origin}) uses ${{{name}}}, which is not set", f"export {name}"
            )
    address = expand_address(address.strip())
    try:
        url = _split_address(address)
    except ValueError:
        url = urlsplit("")

    host = url.hostname or ""
    if address == "auto":
        host = "127.0.0.1"
        problem = "asks a local Ray to find its own cluster"
    elif url.scheme == "ray" or url.port == _RAY_CLIENT_PORT:
        problem = "is a Ray Client address"
    elif url.port == _GCS_PORT:
        problem = "is the address of Ray's GCS, which nodes join"
    elif url.scheme not in ("http", "https") or not host or re.search(r"\s", address):
        host = "HOST"
        problem = "is not an http:// or https:// URL"
    else:
        return url.geturl()
    raise ConfigError(
        f"`{display_address}` ({origin}) {problem}, but jobs go to the dashboard",
        f"give the dashboard's URL, such as http://{host}:{_DASHBOARD_PORT}",
    )


def normalize_address(address: str) -> str:
    """Return the form of `address` to store or compare: its URL, without credentials.

    An invalid address is no error here, so that a bundle can be built without a connection.
    """
    address = address.strip()
    if "://" in address:
        address = remove_credentials(address)
    else:
        address = remove_credentials(f"http://{address}").removeprefix("http://")
    try:
        return _split_address(address).geturl()
    except ValueError:
        return address


def _split_address(address: str) -> SplitResult:
    """Split `address`, adding the defaults. Raise ValueError if its host or port is malformed."""
    has_scheme = "://" in address
    url = urlsplit(address if has_scheme else f"http://{address}")
    # A URL with a scheme has that scheme's default port, as behind a gateway.
    if url.port is None and not has_scheme:
        url = url._replace(netloc=f"{url.netloc}:{_DASHBOARD_PORT}")
    return url._replace(path=url.path.rstrip("/"), query="", fragment="")
