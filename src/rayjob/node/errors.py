"""Setup errors on a node, and the launcher's own messages in the job's log."""

from __future__ import annotations

import errno
import os
from contextlib import suppress
from pathlib import Path

from ..protocol import codec
from ..protocol.channel import LAUNCHER_PREFIX
from ..protocol.events import Failure


class SetupError(Exception):
    """An expected failure on a node, which the client reports without a traceback."""

    is_transient = False

    def __init__(self, message: str, fix: str = "") -> None:
        self.failure = Failure(message, fix, self.is_transient)
        super().__init__(str(self.failure))


class TransientSetupError(SetupError):
    """A failure that may not recur, so that `retries` covers it."""

    is_transient = True


def decode_setup_error(data: bytes) -> SetupError:
    """Return the error for a `Failure` that another process has serialized."""
    failure = codec.loads(Failure, data)
    error_type = TransientSetupError if failure.is_transient else SetupError
    return error_type(failure.message, failure.fix)


def create_failure(error: Exception, cache_directory: Path) -> Failure:
    """Convert any exception to a message and a fix for the user."""
    if isinstance(error, SetupError):
        return error.failure
    if isinstance(error, OSError):
        is_disk_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        fix = "free disk space" if is_disk_full else "fix that path"
        fix += f", or set RAYJOB_NODE_CACHE on the node (now {cache_directory})"
        return Failure(str(error), fix, is_transient=True)
    import traceback

    return Failure(traceback.format_exc(), "this is a bug in rayjob; please report it", True)


def log_message(message: str) -> None:
    """Write `message` to stderr, with the prefix that distinguishes it from the job's output."""
    with suppress(OSError):
        os.write(2, f"{LAUNCHER_PREFIX}{message}\n".encode(errors="replace"))


def describe_setup_failure(node_name: str, cause: Failure) -> Failure:
    return Failure(f"set-up failed on {node_name}: {cause.message}", cause.fix, cause.is_transient)
