"""The index that replaces the default index on a node, and HTTP requests to it."""

from __future__ import annotations

import os
import re
import urllib.error
from contextlib import suppress
from dataclasses import dataclass, field
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import unquote, urljoin, urlsplit

from ...protocol.environment import Environment, Pin
from ...protocol.logins import find_netrc_login, get_login_variables
from ..errors import SetupError
from .download import Response, fetch_url, get_origin, parse_login, remove_login

_MIRROR_ENV_VARS = ("UV_DEFAULT_INDEX", "UV_INDEX_URL", "PIP_INDEX_URL")
_DEFAULT_NAME = "rayjob-mirror"


@dataclass(frozen=True)
class Mirror:
    name: str
    url: str = field(repr=False)
    """It may contain credentials."""

    @classmethod
    def from_env(cls) -> Mirror | None:
        variable = find_mirror_variable()
        if variable is None:
            return None
        # uv accepts a name before the URL, as in corp=https://example.com/simple.
        match = re.fullmatch(r"(?s)(?:([\w.-]+)=)?(.*)", os.environ[variable].strip())
        assert match
        url = Path(match[2]).as_uri() if match[2].startswith("/") else match[2]
        if not _is_valid_url(url):
            raise SetupError(
                f"the node's mirror ({variable}, uv.toml or pip.conf) is not a valid URL",
                "write it as https://HOST/PATH, and percent-encode `/`, `?` and `#` in its login",
            )
        return cls(match[1] or _DEFAULT_NAME, url)

    def get_page_url(self, package_name: str) -> str:
        """Return the URL that lists the package's files, without credentials."""
        parts = urlsplit(remove_login(self.url))
        return parts._replace(path=f"{parts.path.rstrip('/')}/{package_name}/").geturl()

    def get_login_env(self) -> dict[str, str]:
        """Return the variables that give uv this mirror's credentials, if it has any."""
        login = self._find_login()
        return dict(zip(get_login_variables(self.name), login)) if login else {}

    def list_file_urls(self, package_name: str, timeout: float) -> dict[str, str]:
        """Return the URL of each file of the package by file name. A URL may have credentials."""
        try:
            response = self.fetch_url(self.get_page_url(package_name), timeout)
        except FileNotFoundError:
            return {}
        except urllib.error.HTTPError as error:
            if error.code == 404:
                return {}
            raise
        parser = _LinkParser(response.url)
        parser.feed(response.body.decode(errors="replace"))
        return parser.urls

    def fetch_url(self, url: str, timeout: float, method: str = "GET") -> Response:
        """Return the response for `url`, with this mirror's credentials if it is the server."""
        login = self._find_login() if get_origin(url) == get_origin(self.url) else None
        return fetch_url(url, timeout, method, login)

    def _find_login(self) -> tuple[str, str] | None:
        """Return the user name and password from the variables, the URL or netrc, as uv would."""
        username, password = (os.environ.get(name, "") for name in get_login_variables(self.name))
        if username or password:
            return username, password
        return parse_login(self.url) or find_netrc_login(urlsplit(self.url).hostname or "")


def find_mirror_variable() -> str | None:
    """Return the name of the environment variable that names the mirror, if any."""
    return next(filter(os.environ.get, _MIRROR_ENV_VARS), None)


def is_on_default_index(environment: Environment, pin: Pin) -> bool:
    """Return whether `pin` is from the index that a mirror replaces."""
    if pin.index and pin in environment.build_pins:
        return True
    return bool(pin.index and environment.installer and pin.index == environment.installer.index)


class _LinkParser(HTMLParser):
    """Collects the absolute URLs of a page's links, by file name."""

    def __init__(self, page_url: str) -> None:
        super().__init__()
        self._base_url = page_url
        self.urls: dict[str, str] = {}

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        with suppress(ValueError):
            url = urljoin(self._base_url, dict(attrs).get("href") or "").partition("#")[0]
            if tag == "base":
                self._base_url = url
            elif tag == "a" and _is_valid_url(url):
                self.urls[unquote(urlsplit(url).path).rpartition("/")[2]] = url


def _is_valid_url(url: str) -> bool:
    with suppress(ValueError):
        scheme, hostname, _port = get_origin(url)
        return scheme == "file" or (scheme in ("http", "https") and bool(hostname))
    return False
