"""The mirror and the connection settings in a node's uv.toml and pip.conf, as uv's variables."""

from __future__ import annotations

import configparser
import importlib
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.error import HTTPError

from ...protocol.environment import Environment
from ..errors import log_message
from .download import fetch_url, get_host
from .env_vars import apply_env_vars
from .mirror import Mirror, find_mirror_variable, is_on_default_index

_UV_VARIABLES = (
    ("allow-insecure-host", "UV_INSECURE_HOST"),
    ("native-tls", "UV_NATIVE_TLS"),
    ("native-tls", "UV_SYSTEM_CERTS"),  # Later releases of uv know only this name.
    ("system-certs", "UV_SYSTEM_CERTS"),
    ("tls-ca-store", "UV_TLS_CA_STORE"),
    ("keyring-provider", "UV_KEYRING_PROVIDER"),
    ("http-proxy", "HTTP_PROXY"),
    ("https-proxy", "HTTPS_PROXY"),
    ("no-proxy", "NO_PROXY"),
)
_PIP_VARIABLES = (
    ("index-url", "PIP_INDEX_URL"),
    ("trusted-host", "UV_INSECURE_HOST"),
    ("cert", "SSL_CERT_FILE"),
    ("client-cert", "SSL_CLIENT_CERT"),
    ("proxy", "HTTP_PROXY"),
    ("proxy", "HTTPS_PROXY"),
)
_TOML_MODULES = ("tomllib", "tomli", "pip._vendor.tomli")
_PROBE_TIMEOUT_SECONDS = 3


@contextmanager
def apply_node_config(environment: Environment) -> Iterator[None]:
    """Set the variables with which this node downloads the packages of `environment`.

    uv fetches a lock's URLs whatever its index is. So a mirror that only a file names is used
    only if the node cannot fetch from the lock's default index.
    """
    uv_settings = _read_uv_settings()
    with _apply_defaults(_convert_uv_settings(uv_settings)):
        mirror_variable = find_mirror_variable()
        defaults = {}
        if mirror_variable == "PIP_INDEX_URL":
            defaults = _read_pip_variables()
        elif mirror_variable is None and (probe_url := _get_probe_url(environment)):
            fallback = _get_uv_mirror_variables(uv_settings) or _read_pip_variables()
            if _is_fallback_needed(fallback, probe_url):
                log_message(
                    f"cannot fetch from {get_host(probe_url)}; using the node's uv.toml or pip.conf"
                )
                defaults = fallback
        with _apply_defaults(defaults):
            yield


@contextmanager
def _apply_defaults(defaults: Mapping[str, str]) -> Iterator[None]:
    """Set those of `defaults` that are unset. Insecure hosts are combined."""
    variables = {name: value for name, value in defaults.items() if not _is_set(name)}
    if hosts := defaults.get("UV_INSECURE_HOST"):
        hosts += " " + os.environ.get("UV_INSECURE_HOST", "")
        variables["UV_INSECURE_HOST"] = " ".join(hosts.split())
    with apply_env_vars(variables):
        yield


def _is_set(name: str) -> bool:
    return bool(os.environ.get(name) or os.environ.get(name.lower()))


def _get_probe_url(environment: Environment) -> str | None:
    """Return the URL of a file on the default index, if the node's files may replace that index."""
    # A node's mirror could serve a public build requirement that has a private one's name.
    has_own_index = any(index.get("default") for index in environment.uv_settings.get("index", []))
    if has_own_index or not environment.installer or os.environ.get("UV_OFFLINE"):
        return None
    pins = [pin for pin in environment.pins if is_on_default_index(environment, pin)]
    files = (file for pin in (*pins, environment.installer) if not pin.marker for file in pin.files)
    return next((file.url for file in files if file.url), None)


def _is_fallback_needed(fallback: Mapping[str, str], probe_url: str) -> bool:
    """Return whether `probe_url` cannot be fetched, but a server responds with `fallback` set."""
    if all(map(_is_set, fallback)):
        return False
    with suppress(OSError):
        fetch_url(probe_url, _PROBE_TIMEOUT_SECONDS, "HEAD")
        return False
    # If nothing responds, uv may still have every file in its cache.
    with _apply_defaults(fallback):
        mirror = Mirror.from_env()
        try:
            url = mirror.get_page_url("uv") if mirror else probe_url
            fetch_url(url, _PROBE_TIMEOUT_SECONDS, "HEAD")
        except OSError as error:
            return isinstance(error, HTTPError)
    return True


# uv.toml


def _read_uv_settings() -> dict[str, Any]:
    """Return the node's system and user settings. The user's arrays come first, as in uv."""
    if os.environ.get("UV_CONFIG_FILE"):
        paths = [Path(os.environ["UV_CONFIG_FILE"])]
    elif os.environ.get("UV_NO_CONFIG", "").lower() in ("1", "true"):
        paths = []
    else:
        system_paths = [path / "uv/uv.toml" for path in (*_list_system_directories(), Path("/etc"))]
        paths = [*filter(os.path.isfile, system_paths)][:1]
        paths.append(_get_user_directory() / "uv/uv.toml")
    settings: dict[str, Any] = {}
    for path in filter(os.path.isfile, paths):
        for key, value in _read_toml(path).items():
            is_combined = isinstance(value, list) and isinstance(settings.get(key), list)
            settings[key] = value + settings[key] if is_combined else value
    return settings


def _read_toml(path: Path) -> Mapping[str, Any]:
    problem = "Python has no TOML parser before 3.11"
    for module_name in _TOML_MODULES:
        try:
            return dict(importlib.import_module(module_name).loads(path.read_text("utf-8")))
        except ImportError:
            continue
        except (OSError, ValueError) as error:
            problem = f"it cannot be read ({type(error).__name__})"
    log_message(f"ignoring {path}: {problem}")
    return {}


def _convert_uv_settings(settings: Mapping[str, Any]) -> dict[str, str]:
    variables = {}
    for key, name in _UV_VARIABLES:
        value = settings.get(key)
        if isinstance(value, list):
            value = (" " if name == "UV_INSECURE_HOST" else ",").join(map(str, value))
        if value:
            variables[name] = "true" if value is True else str(value)
    return variables


def _get_uv_mirror_variables(settings: Mapping[str, Any]) -> dict[str, str]:
    with suppress(AttributeError, TypeError):  # uv would reject such a file.
        for index in settings.get("index", []):
            if index.get("default") and index.get("url"):
                prefix = f"{index['name']}=" if "name" in index else ""
                return {"UV_DEFAULT_INDEX": prefix + index["url"]}
        if url := settings.get("index-url") or settings.get("pip", {}).get("index-url"):
            return {"UV_DEFAULT_INDEX": str(url)}
    return {}


# pip.conf


def _read_pip_variables() -> dict[str, str]:
    """Return the settings of `pip install` from its variables and files, with its precedence."""
    parser = configparser.RawConfigParser()
    for path in _list_pip_files():
        try:
            parser.read(path, "utf-8")
        except (configparser.Error, ValueError) as error:
            # The exception's text quotes lines, which may contain a password.
            log_message(f"ignoring {path}: it cannot be read ({type(error).__name__})")
            return {}
    settings: dict[str, str] = {}
    for section in filter(parser.has_section, ("global", "install")):
        settings |= {key.replace("_", "-"): value for key, value in parser.items(section)}
    variables = {}
    for key, name in _PIP_VARIABLES:
        value = os.environ.get(f"PIP_{key.upper().replace('-', '_')}") or settings.get(key)
        if value:
            variables[name] = os.path.expanduser(value)
    return variables


def _list_pip_files() -> list[Path]:
    """Return the paths that pip reads, with the lowest precedence first."""
    explicit_path = os.environ.get("PIP_CONFIG_FILE", "")
    if explicit_path == os.devnull:
        return []
    paths = [directory / "pip/pip.conf" for directory in _list_system_directories()]
    paths.append(Path("/etc/pip.conf"))
    if not os.path.isfile(explicit_path):
        paths.append(Path(os.path.expanduser("~/.pip/pip.conf")))
        paths.append(_get_user_directory() / "pip/pip.conf")
    return [*paths, Path(sys.prefix, "pip.conf"), Path(explicit_path)]


def _list_system_directories() -> list[Path]:
    return [Path(path) for path in (os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(":")]


def _get_user_directory() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"))
