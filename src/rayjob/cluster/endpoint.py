"""The URL at which a cluster's dashboard is reached."""

import socket
from contextlib import suppress


class Endpoint:
    """A fixed URL. Subclasses start a process that listens on a local port."""

    bypasses_proxy = False
    is_local = False
    """Whether this is the `local` cluster."""
    python_version: str | None = None
    """The nodes' Python version, if it is known without a request."""

    def __init__(self, url: str) -> None:
        self._url = url

    def get_url(self) -> str:
        """Return the URL for the next request. It may change between requests."""
        return self._url

    def get_persistent_url(self) -> str | None:
        """Return a URL that still works after this process exits, if there is one."""
        return self._url

    def close(self) -> None:
        """Stop any process that this endpoint started."""


def is_port_free(port: int) -> bool:
    """Return whether a server can listen on `port` of the loopback interface."""
    with suppress(OSError), socket.create_server(("127.0.0.1", port)):
        return True
    return False
