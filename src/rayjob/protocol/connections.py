"""uv's rules for certificates and proxies, which both the submitter and the nodes follow."""

from __future__ import annotations

import os
from contextlib import suppress
from ipaddress import ip_address, ip_network
from pathlib import Path
from urllib.parse import urlsplit

_SYSTEM_CA_PATHS = (
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
)
"""The CA stores of Linux distributions. A Python from conda has its own, and ignores these."""


def list_system_ca_paths() -> list[str]:
    return list(filter(os.path.isfile, _SYSTEM_CA_PATHS))


def list_custom_ca_paths() -> list[str]:
    """Return the files that replace every CA store. Unlike OpenSSL, uv reads a whole directory."""
    paths = [Path(os.environ.get("SSL_CERT_FILE", ""))]
    for directory in filter(None, os.environ.get("SSL_CERT_DIR", "").split(os.pathsep)):
        paths += Path(directory).glob("*")
    return sorted({os.path.realpath(path) for path in paths if os.path.isfile(path)})


def matches_insecure_host(url: str, pattern: object) -> bool:
    """Return whether the HTTPS `url` matches an entry of `allow-insecure-host`.

    An entry is `*`, `[SCHEME://]HOST[:PORT]`, or a table with those three keys.
    """
    if isinstance(pattern, dict):
        scheme, host, port = (pattern.get(key) for key in ("scheme", "host", "port"))
    else:
        scheme, _, location = str(pattern).rpartition("://")
        host, _, port = location.partition("/")[0].partition(":")
    parts = urlsplit(url)
    return pattern == "*" or (
        host == parts.hostname
        and (not scheme or scheme == parts.scheme)
        and (not port or str(port) == str(parts.port or 443))
    )


def matches_ip_range(host: str, no_proxy: str) -> bool:
    """Return whether `host` is in a range such as `10.0.0.0/8`, which `proxy_bypass` ignores."""
    for entry in no_proxy.split(","):
        with suppress(ValueError):
            if ip_address(host) in ip_network(entry.strip(), strict=False):
                return True
    return False
