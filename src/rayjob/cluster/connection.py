"""Opens an authenticated session to the cluster that the configuration selects."""

import json
import os
import re
import ssl
from pathlib import Path
from urllib.parse import unquote, urlsplit

import urllib3

from rayjob.cluster.endpoint import Endpoint
from rayjob.cluster.http import OUTAGE_TIMEOUT_SECONDS, Session
from rayjob.config.address import find_credential_variables, parse_dashboard_url
from rayjob.config.loader import Config
from rayjob.config.readers import read_text
from rayjob.errors import ConfigError, register_credential, remove_credentials
from rayjob.urls import VARIABLE_REFERENCE

_HEADER_VALUE = re.compile(r"[\t\x20-\x7e]*")
_DEFAULT_TOKEN_PATH = "~/.ray/auth_token"


def open_session(config: Config) -> Session:
    """Open a session to a remote cluster and perform the handshake."""
    if config.is_local:
        raise ConfigError(
            "the `local` cluster exists only while a `submit` runs, so it has no jobs to query",
            "select another cluster with --cluster or --address",
        )
    headers = _get_headers(config)
    ca_path = _get_ca_path(config)
    endpoint, basic_auth_headers = _create_endpoint(config)
    # `get_url` would start a tunnel.
    uses_tls = not endpoint.bypasses_proxy and endpoint.get_url().startswith("https:")
    tls_context = _create_tls_context(ca_path, bool(config.settings.verify)) if uses_tls else None
    session = Session(endpoint, {**basic_auth_headers, **headers}, tls_context)

    has_token_setting = bool(config.settings.token_env or config.settings.token_file)
    try:
        session.perform_handshake(lambda: _read_token(config), has_token_setting)
    except BaseException:
        session.close()
        raise
    return session


def open_local_session(config: Config, ray_version: str | None) -> Session:
    """Open a session to a new `local` cluster.

    Ray starts on the first request, so planning a job does not wait for it.
    """
    from rayjob.cluster.local import LocalRay

    local_ray = LocalRay(config, ray_version)
    session = Session(local_ray, headers={})
    session.set_token(local_ray.token)
    session.ray_version = local_ray.ray_version
    session.retry_timeout = OUTAGE_TIMEOUT_SECONDS
    return session


def _create_endpoint(config: Config) -> tuple[Endpoint, dict[str, str]]:
    """Return the cluster's endpoint, and the headers for any credentials in its address."""
    settings = config.settings
    if settings.port_forward:
        from rayjob.cluster.tunnel import Tunnel

        return Tunnel(settings.port_forward), {}
    if not settings.address:
        name = config.cluster.name
        raise ConfigError(
            f"the cluster `{name}` has no address",
            f"set `address` or `port-forward` in [tool.rayjob.clusters.{name}], "
            f"or in [clusters.{name}] of a configuration file",
        )
    for variable, value in find_credential_variables(settings.address).items():
        register_credential(value, f"${{{variable}}}")
    origin = config.layers.find_layers("address")[0].origin
    url = parse_dashboard_url(settings.address, origin)
    return Endpoint(remove_credentials(url)), _get_basic_auth_headers(url)


def _get_basic_auth_headers(url: str) -> dict[str, str]:
    parts = urlsplit(url)
    if not parts.username:
        return {}
    credentials = f"{unquote(parts.username)}:{unquote(parts.password or '')}"
    return urllib3.make_headers(basic_auth=credentials)


def _create_tls_context(ca_path: Path | None, verify: bool) -> ssl.SSLContext:
    """Trust only `ca_path`, or else the system's CAs and those that Ray's own client trusts."""
    import certifi

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if not verify:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
        return context
    if not ca_path:
        context.load_default_certs()
    custom_path = (
        ca_path or os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("CURL_CA_BUNDLE")
    )
    path = custom_path or certifi.where()
    try:
        context.load_verify_locations(*((None, path) if os.path.isdir(path) else (path,)))
    except OSError as error:
        raise ConfigError(
            f"cannot load CA certificates from {path}: {error}",
            "set `verify` to the path of a PEM file",
        ) from None
    return context


def _get_ca_path(config: Config) -> Path | None:
    path = config.layers.get_path("verify")
    if path and not path.exists():
        raise ConfigError(
            f"`verify` names {path}, which does not exist",
            "set it to the path of the CA certificate",
        )
    return path


def _get_headers(config: Config) -> dict[str, str]:
    """Return the `headers` setting with its variables expanded, or else RAY_JOB_HEADERS."""
    headers = {
        name: VARIABLE_REFERENCE.sub(_expand_variable, value)
        for name, value in config.settings.headers.items()
    }
    # Ray's variable accompanies a plain address, so it does not apply to a named cluster.
    if not headers and config.cluster.name is None:
        headers = _read_ray_job_headers()
    return {
        name: _parse_header_value(value, f"the header {name}") for name, value in headers.items()
    }


def _expand_variable(reference: re.Match[str]) -> str:
    name = reference[1]
    if name not in os.environ:
        raise ConfigError(f"`headers` uses {reference[0]}, which is not set", f"export {name}")
    return os.environ[name]


def _read_ray_job_headers() -> dict[str, str]:
    text = os.environ.get("RAY_JOB_HEADERS")
    if not text:
        return {}
    try:
        return {str(name): str(value) for name, value in json.loads(text).items()}
    except (ValueError, AttributeError):
        raise ConfigError("RAY_JOB_HEADERS is not a JSON object", "fix or unset it") from None


def _read_token(config: Config) -> str:
    """Return the cluster's authentication token, or an empty string if none is configured."""
    variable = config.settings.token_env
    if variable and not os.environ.get(variable):
        raise ConfigError(f"`token-env` names {variable}, which is not set", f"export {variable}")

    path = config.layers.get_path("token-file")
    token = os.environ.get(variable or "RAY_AUTH_TOKEN")
    if token and not path:
        return _parse_header_value(token, "the token")

    default_path = Path(os.path.expanduser(_DEFAULT_TOKEN_PATH))
    path = path or Path(os.environ.get("RAY_AUTH_TOKEN_PATH") or default_path)
    if path == default_path and not os.path.exists(path):
        return ""
    return _parse_header_value(read_text(path), f"the token in {path}")


def _parse_header_value(text: str, description: str) -> str:
    """Return `text` without surrounding whitespace, if it is valid in an HTTP header."""
    value = text.strip()
    if not _HEADER_VALUE.fullmatch(value):
        raise ConfigError(
            f"{description} contains a line break or a non-ASCII character", "remove that character"
        )
    return value
