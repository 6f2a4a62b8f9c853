"""A number that a process passes to all of its descendants, and that other processes can read.

The tag is the soft value of RLIMIT_LOCKS, which Linux inherits across fork and exec but has not
enforced since 2.4.25. Unlike a process group, a parent or an environment variable, it survives
`setsid`, daemonizing and `env -i`. Where the limit cannot be set, processes have no tag.
"""

from __future__ import annotations

import hashlib
import os
import resource
import sys
from contextlib import suppress

_RLIMIT_LOCKS = 10
_PID_LIMIT = 2**22


def create_tag() -> int:
    """Return a random tag that is outside the range of worker tags."""
    return 2**61 + int.from_bytes(os.urandom(7), "big")


def get_worker_tags(state_name: str) -> range:
    """Return the tags of a job's workers, indexed by the worker's process ID."""
    job_hash = int(hashlib.sha256(state_name.encode()).hexdigest()[:10], 16)
    first_tag = 2**62 + job_hash * _PID_LIMIT
    return range(first_tag, first_tag + _PID_LIMIT)


def get_worker_tag_command(state_name: str) -> str:
    """Return the shell command with which a worker tags itself: -x in bash, and -w in dash."""
    tag = f"$(({get_worker_tags(state_name).start} + $$))"
    return f"{{ ulimit -S -x {tag} || ulimit -S -w {tag}; }} 2>/dev/null"


def get_tag() -> int | None:
    """Return the tag of this process, if it has one."""
    if sys.platform != "linux":
        return None
    soft_limit, hard_limit = resource.getrlimit(_RLIMIT_LOCKS)
    return None if soft_limit == hard_limit else soft_limit


def set_tag(tag: int | None) -> None:
    """Tag this process, or remove its tag if `tag` is None."""
    if sys.platform == "linux":
        with suppress(OSError, ValueError):
            hard_limit = resource.getrlimit(_RLIMIT_LOCKS)[1]
            resource.setrlimit(_RLIMIT_LOCKS, (tag or hard_limit, hard_limit))


def read_tag(pid: int) -> int | None:
    """Return the tag of the process `pid`, if it exists and has one."""
    with suppress(OSError, ValueError, IndexError), open(f"/proc/{pid}/limits", "rb") as limits:
        return int(limits.read().partition(b"Max file locks")[2].split()[0])
    return None
