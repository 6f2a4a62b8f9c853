"""The sources of an index's login that both the submitter and the nodes read, as uv does."""

from __future__ import annotations

import netrc
import os
import re


def get_login_variables(index_name: str) -> tuple[str, str]:
    """Return the names of uv's variables for the user name and the password of an index."""
    prefix = "UV_INDEX_" + re.sub(r"[^A-Z0-9]", "_", index_name.upper())
    return f"{prefix}_USERNAME", f"{prefix}_PASSWORD"


def get_netrc_path() -> str:
    return os.environ.get("NETRC") or os.path.expanduser("~/.netrc")


def read_netrc() -> dict[str, tuple[str, str]]:
    """Return the user name and password by host. A file that cannot be parsed has none."""
    try:
        hosts = netrc.netrc(get_netrc_path()).hosts
    except (OSError, UnicodeError, netrc.NetrcParseError):
        return {}
    return {host: (entry[0], entry[2] or "") for host, entry in hosts.items()}


def find_netrc_login(hostname: str) -> tuple[str, str] | None:
    logins = read_netrc()
    return logins.get(hostname) or logins.get("default")
