"""The fork server, which imports the preloaded modules and forks a process for each client.

It has no access to any job's files or secrets. For each connection it forks a handler, which forks
the requested process, and then waits for it as its parent.
"""

from __future__ import annotations

import gc
import json
import os
import select
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, NoReturn

from .. import process_tag
from . import fork, learning
from .client import STALE_SERVER_REPLY, ForkUnavailableError, Profile, build_bootstrap_code
from .imports import ImportRecord, record_imports
from .inputs import find_changed_file
from .recorder import SCRIPT_DIRECTORY_PLACEHOLDER

MAX_SERVERS = 3
"""The limit for one node."""
_MAX_MEMORY_FRACTION = 0.2
"""The part of the node's memory that all servers together may use."""
_LOW_MEMORY_FRACTION = 0.1
"""With less memory available, a server exits before Ray's memory monitor has to kill a worker."""
_IDLE_TIMEOUT_SECONDS = 1800
_FIRST_RETRY_DELAY_SECONDS = 60
"""A node's first import may be unsafe only because it fills a cache, as matplotlib's does."""
_RETRY_DELAY_SECONDS = 1800
_POLL_SECONDS = 2
_CGROUP_MEMORY_FILES = (
    # The file with the limit, and the key of the usage in `memory.stat`, for cgroup v2 and v1.
    ("/sys/fs/cgroup/memory.max", "anon"),
    ("/sys/fs/cgroup/memory/memory.limit_in_bytes", "total_rss"),
)


class _MemoryBytes(NamedTuple):
    total: int
    available: int


def main() -> None:
    """Run `PATH_PREFIX LOCK_FD RAYLET_PID PROFILE_JSON MODULES...`.

    This returns only in a fork, after its program has run, so that Python shuts down as usual.
    """
    path_prefix, lock_fd, raylet_pid, profile_json, *modules = sys.argv[1:]
    profile_fields = json.loads(profile_json)
    os.set_inheritable(int(lock_fd), False)
    sys.path[0] = SCRIPT_DIRECTORY_PLACEHOLDER
    try:
        if profile_fields:
            imports = _import_profile(Profile(*profile_fields), path_prefix, int(lock_fd))
        else:
            imports = record_imports(modules, os.path.dirname(path_prefix))
        if imports.unsafe_modules:
            raise ForkUnavailableError(next(iter(imports.unsafe_modules.values())))
        if str(os.getppid()) == raylet_pid:
            raise ForkUnavailableError("the raylet is a subreaper, and would kill the fork server")
        _reserve_memory(Path(path_prefix))
    except Exception as error:  # Otherwise every process would start a server again.
        _record_failure(path_prefix, str(error))
        os._exit(0)
    gc.freeze()  # Otherwise each fork's first collection would copy every page.

    server_pid = os.getpid()
    connection = _accept_connections(path_prefix, raylet_pid)

    # From here on, this is the handler of one connection.
    os.close(int(lock_fd))
    stdio_fds = socket.recv_fds(connection, bufsize=1, maxfds=3)[1]
    request = fork.ForkRequest(**json.loads(connection.makefile("rb").readline()))
    if find_changed_file(imports.server.file_signatures, imports.server, []):
        if os.getppid() == server_pid:
            Path(f"{path_prefix}.socket").unlink(missing_ok=True)
            os.kill(server_pid, signal.SIGKILL)
        _send_reply(connection, STALE_SERVER_REPLY)
        os._exit(0)
    fork.publish_job_variables(request)
    fork.adopt_environment(request)
    fallback_reason = fork.find_fallback_reason(request, imports)
    if fallback_reason:
        _send_reply(connection, fallback_reason)
        os._exit(0)
    _fork_supervised(connection, stdio_fds, request)

    # From here on, this is the requested process.
    fork.run_request(request, stdio_fds, imports)


def _import_profile(profile: Profile, path_prefix: str, lock_fd: int) -> ImportRecord:
    """Import the learned modules. If some are unsafe, restart without them and their importers."""
    argv = [sys.executable, "-u", "-c", build_bootstrap_code("server"), *sys.argv[1:]]
    excluded_path = Path(f"{path_prefix}.excluded")
    excluded_modules = set(excluded_path.read_text().split() if excluded_path.exists() else ())
    learned = learning.read_entries(profile.directory, profile.entries)
    modules = [name for name in learned.changed_variables if name not in excluded_modules]
    imports = record_imports(modules, os.path.dirname(path_prefix))
    imports.profile_directory = profile.directory
    imports.learned = learned
    imports.unsafe_modules |= learning.find_unsafe_modules(imports.modules, learned, profile)

    newly_excluded = learning.find_importers(imports.unsafe_modules, imports.modules)
    if not newly_excluded.isdisjoint(modules):
        for module, reason in imports.unsafe_modules.items():
            sys.stderr.write(f"excluding `{module}` and its importers: {reason}\n")
        excluded_path.write_text("\n".join(sorted(excluded_modules | newly_excluded)))
        os.set_inheritable(lock_fd, True)
        os.execve(sys.executable, argv, imports.server.initial_env)
    return imports


def _record_failure(path_prefix: str, reason: str) -> None:
    """Write the `.unsafe` file, whose modification time is when clients may try again."""
    failure_path = Path(f"{path_prefix}.unsafe")
    delay = _RETRY_DELAY_SECONDS if failure_path.exists() else _FIRST_RETRY_DELAY_SECONDS
    temporary_path = Path(f"{path_prefix}.new")
    temporary_path.write_text(reason, errors="replace")
    os.utime(temporary_path, (time.time(), time.time() + delay))
    temporary_path.rename(failure_path)


def _accept_connections(path_prefix: str, raylet_pid: str) -> socket.socket:
    """Fork a handler for each client, and return its connection in that handler.

    The server itself never returns. It exits when its socket is deleted, the raylet has exited,
    memory is low, or it has been idle for too long.
    """
    socket_path = Path(f"{path_prefix}.socket")
    listener = _create_listener(socket_path)
    # The kernel reaps the handlers.
    original_sigchld_handler = signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    last_use_time = time.monotonic()
    while socket_path.exists() and os.path.exists(f"/proc/{raylet_pid}") and not _is_memory_low():
        if select.select([listener], [], [], _POLL_SECONDS)[0]:
            connection, _ = listener.accept()
            last_use_time = time.monotonic()
            if os.fork() == 0:
                listener.close()
                signal.signal(signal.SIGCHLD, original_sigchld_handler)
                return connection
            connection.close()
            with suppress(OSError):
                os.utime(socket_path)  # `_reserve_memory` reads this as the last use.
        elif time.monotonic() - last_use_time > _IDLE_TIMEOUT_SECONDS:
            break
    for suffix in ("socket", "size", "log", "excluded"):
        Path(f"{path_prefix}.{suffix}").unlink(missing_ok=True)
    os._exit(0)


def _create_listener(socket_path: Path) -> socket.socket:
    # A socket's path is limited to about 100 bytes.
    directory_fd = os.open(socket_path.parent, os.O_RDONLY)
    listener = socket.socket(socket.AF_UNIX)
    socket_path.unlink(missing_ok=True)
    listener.bind(f"/proc/self/fd/{directory_fd}/{socket_path.name}")
    listener.listen(1024)
    os.close(directory_fd)
    return listener


def _fork_supervised(
    connection: socket.socket, stdio_fds: list[int], request: fork.ForkRequest
) -> None:
    """Fork, and return in the child, in a new process group. The parent supervises it and exits."""
    ready_reader, ready_writer = os.pipe()
    pid = os.fork()
    if pid:
        for descriptor in (*stdio_fds, ready_writer):
            os.close(descriptor)
        os.read(ready_reader, 1)  # Wait until it has a process group that signals can be sent to.
        _supervise_fork(connection, pid, request)
    os.setpgrp()  # As a session's leader, the program could not call this itself.
    process_tag.set_tag(request.tag)
    for descriptor in (connection.detach(), ready_reader, ready_writer):
        os.close(descriptor)


def _supervise_fork(connection: socket.socket, pid: int, request: fork.ForkRequest) -> NoReturn:
    """Send the fork's PID and then its exit status. Kill it if the client exits first."""
    fork_exited = threading.Event()

    def kill_fork_on_disconnect() -> None:
        with suppress(OSError):
            connection.recv(1)
        if not fork_exited.is_set():
            with suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)

    _send_reply(connection, pid)
    threading.Thread(target=kill_fork_on_disconnect, daemon=True).start()
    _, wait_status, rusage = os.wait4(pid, 0)
    fork_exited.set()
    if request.role == "driver":
        with suppress(OSError):  # `run/resource_usage.py` reads this.
            Path(request.env["RAYJOB_JOB"], f"usage.{request.tag}").write_text(json.dumps(rusage))
    _send_reply(connection, os.waitstatus_to_exitcode(wait_status))
    os._exit(0)


def _send_reply(connection: socket.socket, value: int | str) -> None:
    with suppress(OSError):
        connection.sendall(f"{value}\n".encode(errors="replace"))


def _reserve_memory(path_prefix: Path) -> None:
    """Evict the least recently used servers until this one fits, or raise ForkUnavailableError."""
    resident_pages = int(Path("/proc/self/statm").read_text().split()[1])
    size = resident_pages * os.sysconf("SC_PAGESIZE")
    remaining_bytes = _MAX_MEMORY_FRACTION * _read_memory().total - size
    if remaining_bytes < 0:
        raise ForkUnavailableError(
            f"the modules take {size // 10**6} MB, "
            f"over {_MAX_MEMORY_FRACTION:.0%} of the node's memory"
        )
    if _is_memory_low():
        raise ForkUnavailableError(f"under {_LOW_MEMORY_FRACTION:.0%} of the node's memory is free")
    path_prefix.with_suffix(".size").write_text(str(size))

    server_count = 1
    for other_size, socket_path in _list_servers(path_prefix.parent):
        server_count += 1
        remaining_bytes -= other_size
        if remaining_bytes < 0 or server_count > MAX_SERVERS:
            socket_path.unlink(missing_ok=True)


def _list_servers(socket_directory: Path) -> list[tuple[int, Path]]:
    """Return the size and socket of each listening server, most recently used first."""
    servers = []
    for socket_path in socket_directory.glob("*.socket"):
        with suppress(OSError, ValueError):
            last_use_time = socket_path.stat().st_mtime
            size = int(socket_path.with_suffix(".size").read_text())
            servers.append((last_use_time, size, socket_path))
    return [(size, socket_path) for _, size, socket_path in sorted(servers, reverse=True)]


def _is_memory_low() -> bool:
    memory = _read_memory()
    return memory.available < _LOW_MEMORY_FRACTION * memory.total


def _read_memory() -> _MemoryBytes:
    """Return the node's memory, reduced to the limit of its cgroup, such as a pod's."""
    kibibytes = _read_counters(Path("/proc/meminfo"))
    total = kibibytes["MemTotal:"] * 1024
    available = kibibytes["MemAvailable:"] * 1024
    for limit_file, usage_key in _CGROUP_MEMORY_FILES:
        with suppress(OSError, ValueError, KeyError):
            limit = int(Path(limit_file).read_text())
            usage = _read_counters(Path(limit_file).with_name("memory.stat"))[usage_key]
            total = min(total, limit)
            available = min(available, limit - usage)
    return _MemoryBytes(total, available)


def _read_counters(path: Path) -> dict[str, int]:
    """Parse a file whose lines start with a name and a number."""
    rows = [line.split() for line in path.read_text().splitlines()]
    return {row[0]: int(row[1]) for row in rows}
