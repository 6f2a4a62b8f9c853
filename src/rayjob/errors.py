"""The exceptions that rayjob reports as messages. Any other exception is a bug."""

import sys
from collections.abc import Collection

_references_by_credential: dict[str, str] = {}


def register_credential(value: str, reference: str) -> None:
    """Make `mask_credentials`, and so every error, show `reference` in place of `value`."""
    _references_by_credential[value] = reference


def mask_credentials(text: str) -> str:
    for value in sorted(_references_by_credential, key=len, reverse=True):
        # A URL parser converts the host to lower case.
        for spelling in (value, value.lower()):
            text = text.replace(spelling, _references_by_credential[value])
    return text


def remove_credentials(text: str, tokens: Collection[str] | None = None) -> str:
    """Remove the credentials from every URL in `text`, as `Url.remove_credentials` does."""
    from rayjob.urls import apply_edits, find_redactions  # `--help` need not wait for it.

    return apply_edits(text, find_redactions(text, tokens))


class RayjobError(Exception):
    """The base class: `message` says what failed and why, and `fix` what to do next."""

    exit_code = 125

    def __init__(self, message: str, fix: str = "") -> None:
        self.message = mask_credentials(remove_credentials(message))
        self.fix = mask_credentials(remove_credentials(fix))
        super().__init__(self._format_text())

    def replace_text(self, old: str, new: str) -> None:
        self.message = self.message.replace(old, new)
        self.fix = self.fix.replace(old, new)
        self.args = (self._format_text(),)

    def _format_text(self) -> str:
        return f"{self.message}\nfix: {self.fix}" if self.fix else self.message


class ConfigError(RayjobError):
    """Invalid usage or configuration. Nothing was sent."""

    exit_code = 2


class BuildError(RayjobError):
    """The bundle could not be built."""


class ClusterError(RayjobError):
    """The cluster could not be reached, or rejected a request."""


class UnreachableError(ClusterError):
    """The cluster could not be reached, and a retry may succeed."""


def check_platform() -> None:
    """Raise ConfigError on Windows, before an import of a POSIX module fails."""
    if sys.platform == "win32":
        raise ConfigError(
            "rayjob runs on Linux and macOS, not on Windows", "run it in WSL: `wsl --install`"
        )
