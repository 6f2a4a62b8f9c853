"""HTTP connection pools that honour the proxy environment variables as `requests` does."""

import os
import ssl
from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

import urllib3
from urllib3.util import Url, parse_url

from rayjob.errors import ConfigError
from rayjob.protocol.connections import matches_ip_range


def create_pool_manager(
    url: str,
    tls_context: ssl.SSLContext | None = None,
    bypass_proxy: bool = False,
    proxy_settings: Mapping[str, Any] | None = None,
) -> urllib3.PoolManager:
    """Create a pool manager for requests to `url`.

    uv's `http-proxy`, `https-proxy` and `no-proxy` in `proxy_settings` replace the variables.
    """
    options: dict[str, Any] = {"maxsize": 8}
    if tls_context:
        options |= {"ssl_context": tls_context, "cert_reqs": tls_context.verify_mode}
        if tls_context.verify_mode == ssl.CERT_NONE:
            urllib3.disable_warnings(urllib3.exceptions.InsecureRequestWarning)

    proxy = None if bypass_proxy else _find_proxy(parse_url(url), proxy_settings or {})
    if proxy is None:
        return urllib3.PoolManager(**options)
    if proxy.auth:
        options["proxy_headers"] = urllib3.make_headers(proxy_basic_auth=unquote(proxy.auth))
    return urllib3.ProxyManager(proxy._replace(auth=None).url, **options)


def _find_proxy(url: Url, settings: Mapping[str, Any]) -> Url | None:
    """Return the proxy that `settings`, or else the environment variables, select for `url`."""
    proxies = {key: settings.get(f"{key}-proxy", "") for key in ("http", "https")}
    has_settings = any(proxies.values())
    if not has_settings and not any(name.lower().endswith("_proxy") for name in os.environ):
        return None
    import urllib.request

    if has_settings:
        proxies["no"] = ",".join(settings.get("no-proxy", []))
    else:
        proxies = urllib.request.getproxies()
    scheme = url.scheme or "http"
    key = scheme if proxies.get(scheme) else "all"
    if not proxies.get(key):
        return None
    host = (url.host or "").strip("[]")
    is_bypassed = urllib.request.proxy_bypass_environment(url.netloc, proxies)  # type: ignore[attr-defined]
    if is_bypassed or matches_ip_range(host, proxies.get("no", "")):
        return None
    origin = f"`{key}-proxy`" if has_settings else f"{key.upper()}_PROXY"
    return _parse_proxy(proxies[key], origin, host)


def _parse_proxy(value: str, variable: str, host: str) -> Url:
    """Parse the `value` of a proxy variable. Errors omit it, as it may contain a password."""
    problem = "is not a URL"
    with suppress(urllib3.exceptions.LocationParseError):
        proxy = parse_url(value if "://" in value else f"http://{value}")
        if proxy.host and proxy.scheme in ("http", "https"):
            return proxy
        if proxy.host:
            problem = f"names a {proxy.scheme} proxy, and rayjob can use only HTTP proxies"
    raise ConfigError(
        f"{variable} {problem}",
        f"set it to an http:// URL, or bypass the proxy with NO_PROXY={host}",
    )
