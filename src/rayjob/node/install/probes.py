"""For `rayjob doctor`: requests one file from each host that an installation would use."""

from __future__ import annotations

from collections.abc import Iterable
from urllib.error import HTTPError

from ...protocol.environment import Environment
from ...protocol.markers import MarkerEnvironment
from .download import fetch_url, get_host
from .image.index import PreparedImage
from .mirror import Mirror, is_on_default_index
from .node_config import apply_node_config

_TIMEOUT_SECONDS = 5


def probe_hosts(
    environments: Iterable[Environment], needs_uv: bool, image: PreparedImage | None = None
) -> dict[str, str]:
    """Return the error of each host that this node would download from, empty if it has none."""
    errors = {}
    for environment in environments:
        with apply_node_config(environment):
            mirror = Mirror.from_env()
            for url in _list_urls(environment, mirror, needs_uv, image):
                host = get_host(url) or url
                if host not in errors:
                    errors[host] = _probe_url(url, mirror)
    return errors


def _list_urls(
    environment: Environment, mirror: Mirror | None, needs_uv: bool, image: PreparedImage | None
) -> list[str]:
    """Return the URL, or the mirror's page, of each file that this node needs and must download."""
    markers = MarkerEnvironment.from_current_interpreter()
    pins = [*environment.pins, *environment.build_pins]
    if needs_uv and environment.installer:
        pins.append(environment.installer)
    urls = []
    for pin in filter(markers.requires_package, pins):
        file = markers.select_installed_file(pin, environment)
        if file and file.url and not (image and image.has_file(file)):
            is_mirrored = pin is environment.installer or is_on_default_index(environment, pin)
            urls.append(mirror.get_page_url(pin.name) if mirror and is_mirrored else file.url)
    return urls


def _probe_url(url: str, mirror: Mirror | None) -> str:
    try:
        (mirror.fetch_url if mirror else fetch_url)(url, _TIMEOUT_SECONDS, "HEAD")
    except OSError as error:
        is_head_unsupported = isinstance(error, HTTPError) and error.code in (405, 501)
        return "" if is_head_unsupported else str(error)
    return ""
