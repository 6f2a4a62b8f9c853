"""Finds the submitter's credentials for an index, URL or git remote, in the sources uv uses."""

import base64
import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import product
from urllib.parse import unquote, urlsplit

from rayjob.bundle.uv_config import UvConfig
from rayjob.errors import remove_credentials
from rayjob.process import CommandError, find_uv, run_command
from rayjob.protocol.logins import find_netrc_login, get_login_variables
from rayjob.urls import apply_edits, find_redactions, iter_urls

_BLANK_LINE = re.compile(r"\n\r?\n")


def is_private_url(url: str, is_index: bool = False) -> bool:
    """Return whether `url` is a path on the submitter's machine or contains a credential."""
    parts = urlsplit(url)
    if parts.scheme in ("", "file") or "@" in parts.netloc or parts.query:
        return True
    return is_index and any(parsed.find_path_tokens() for _offset, parsed in iter_urls(url))


def redact_metadata(metadata: str) -> str:
    """Redact the fields of a METADATA or PKG-INFO file. The description after them is unchanged."""
    separator = _BLANK_LINE.search(metadata)
    fields = metadata[: separator.start()] if separator else metadata
    return apply_edits(metadata, find_redactions(fields, is_package=True))


def iter_authorizations(url: str, uv_config: UvConfig) -> Iterator[str]:
    """Yield the Authorization header values for the host of `url`, in order of precedence."""
    yield from iter_url_authorizations(url, uv_config)
    yield from _iter_variable_authorizations(url, uv_config)
    yield from _iter_netrc_authorizations(url)
    yield from _iter_uv_auth_authorizations(url, uv_config)
    yield from _iter_keyring_authorizations(url, uv_config)


def iter_url_authorizations(url: str, uv_config: UvConfig) -> Iterator[str]:
    """Yield the credentials that are embedded in configured URLs, which uv omits from the lock."""
    for configured_url in _find_configured_urls(url, uv_config):
        parts = urlsplit(configured_url)
        if parts.username:
            yield _format_basic_auth(unquote(parts.username), unquote(parts.password or ""))


def _iter_variable_authorizations(url: str, uv_config: UvConfig) -> Iterator[str]:
    for index in uv_config.named_indexes:
        variables = get_login_variables(index["name"])
        username, password = (os.environ.get(name, "") for name in variables)
        if (username or password) and _get_origin(index["url"]) == _get_origin(url):
            yield _format_basic_auth(username or urlsplit(index["url"]).username or "", password)


def _iter_netrc_authorizations(url: str) -> Iterator[str]:
    login = find_netrc_login(urlsplit(url).hostname or "")
    if login:
        yield _format_basic_auth(*login)


def _iter_uv_auth_authorizations(url: str, uv_config: UvConfig) -> Iterator[str]:
    command = (find_uv(), "auth", "helper", "--protocol=bazel", "get")
    request = json.dumps({"uri": url})
    with suppress(CommandError, ValueError, LookupError):
        response = run_command(*command, cwd=uv_config.project.directory, stdin=request)
        yield json.loads(response)["headers"]["Authorization"][0]


def _iter_keyring_authorizations(url: str, uv_config: UvConfig) -> Iterator[str]:
    if uv_config.settings.get("keyring-provider") != "subprocess":
        return
    usernames = {urlsplit(other).username for other in _find_configured_urls(url, uv_config)}
    for name, value in os.environ.items():
        if re.fullmatch(r"UV_INDEX_\w+_USERNAME", name):
            usernames.add(value)
    indexes = [
        index
        for index in (*uv_config.indexes, *uv_config.named_indexes)
        if _get_origin(index["url"]) == _get_origin(url)
    ]
    scheme, host = _get_origin(url)
    urls = [*(index["url"] for index in indexes), url]
    services = dict.fromkeys([*map(remove_credentials, urls), host, f"{scheme}://{host}"])
    # Without a user name, uv asks the keyring only for an index that always authenticates.
    queries = [[username] for username in sorted(filter(None, usernames))]
    if any(index.get("authenticate") == "always" for index in indexes):
        queries.append(["--mode", "creds"])
    for query, service in product(queries, services):
        with suppress(CommandError):
            output = run_command("keyring", "get", service, *query, cwd=uv_config.project.directory)
            # `--mode creds` prints the user name on a line before the password.
            username, _, password = output.rstrip("\r\n").rpartition("\n")
            yield _format_basic_auth(username or query[0], password)


def _find_configured_urls(url: str, uv_config: UvConfig) -> list[str]:
    """Return the configured URLs with the origin of `url`, starting with those that contain it."""
    project = uv_config.project
    texts = [url, *uv_config.extra_requirements]
    texts += [value for name, value in os.environ.items() if name.startswith("UV_")]
    texts.append(json.dumps(uv_config.settings, default=str))
    for directory in project.root.member_directories:
        texts.append((directory / "pyproject.toml").read_text("utf-8"))
    texts.append(json.dumps(project.root.data, default=str))  # It may be a script's header.
    with suppress(FileNotFoundError):
        texts += [line for line in project.lock_path.read_text("utf-8").split("\n") if "@" in line]

    origin = _get_origin(url)
    all_urls = {
        f"{parsed.scheme.removeprefix('git+')}://{parsed.format_after_scheme()}"
        for text in texts
        for _offset, parsed in iter_urls(text)
    }
    urls = [other for other in all_urls if _get_origin(other) == origin]
    path = urlsplit(url).path
    return sorted(urls, key=lambda other: not path.startswith(_get_repository_path(other)))


def _get_repository_path(url: str) -> str:
    """Return the path of an index or git URL, without `/simple` or a revision."""
    return urlsplit(url).path.partition("@")[0].rstrip("/").removesuffix("/simple")


def _get_origin(url: str) -> tuple[str, str]:
    """Return the scheme and the host with its port."""
    try:
        parts = urlsplit(url)
    except ValueError:
        return "", ""
    return parts.scheme, parts.netloc.rpartition("@")[2]


def _format_basic_auth(username: str, password: str) -> str:
    return "Basic " + base64.b64encode(f"{username}:{password}".encode()).decode()
