"""The fork server's client, which runs in place of a job's Python.

It requests a fork and acts as its proxy: it forwards signals, and exits with the fork's status. If
a fork would differ from a new Python process, it reports that once and executes Python instead.

Every worker starts through this module, so it must import only fast modules.
"""

from __future__ import annotations

import fcntl
import hashlib
import json
import os
import re
import resource
import signal
import socket
import sys
import time
from contextlib import suppress
from typing import NamedTuple, NoReturn

from .. import process_tag

STALE_SERVER_REPLY = "a file that an import reads has changed"
"""The server has exited, and a new one would read the new file."""
RESERVED_SPACE_VARIABLE = "RAYJOB_RESERVED_SPACE"
"""The last variable of a server. Each fork overwrites its value in memory."""
RESERVED_SPACE_SIZE = 16384
DEVICE_VARIABLE_PATTERN = re.compile(
    r"(?!NVIDIA_)\w+_VISIBLE_\w+|(RBLN|FURIOSA)_DEVICES|ONEAPI_DEVICE_SELECTOR|ZE_AFFINITY_MASK"
    r"|TPU_(CHIPS_PER_)?HOST_BOUNDS"
)
"""The environment variables through which Ray assigns accelerators."""
ENTRY_SUFFIX = ".json"
_PER_PROCESS_VARIABLE_PATTERN = re.compile(
    r"_|(OLD)?PWD|SHLVL|RAYJOB_\w+|PYTHON(UNBUFFERED|BREAKPOINT)|OMP_NUM_THREADS|SPT_NOENV"
    r"|RAY_(ADDRESS|JOB_\w+|RAYLET_PID|OVERRIDE_JOB_RUNTIME_ENV|worker_niceness)"
    r"|RAY_EXPERIMENTAL_NOSET_\w+|RAY_WARN_BLOCKING_GET_INSIDE_ASYNC"
)
"""These differ between jobs or between their processes. A fork checks that no import reads one."""
_STARTUP_VARIABLE_PATTERN = re.compile(
    r"(PYTHON|LD_|LC_|MALLOC_|GLIBC_)\w+|LANG|LANGUAGE|LOCPATH|TZ|TZDIR|OPENSSL_CONF"
)
"""Python and the C library read these before the server can observe that."""
_MANAGED_VARIABLE_PATTERN = re.compile(
    r"PATH|VIRTUAL_ENV|RAY_(?!.*(TOKEN$|SECRET|PASSWORD|KEY))\w+"
)
"""Ray or rayjob sets these, so the server needs them even if they are not the job's own."""

_CONNECT_TIMEOUT_SECONDS = {"driver": 600, "worker": 30}
"""The time allowed for the server's imports, by role. Ray allows a worker 60 s to start."""
_FORWARDED_SIGNALS = (
    signal.SIGTERM,
    signal.SIGINT,
    signal.SIGHUP,
    signal.SIGQUIT,
    signal.SIGUSR1,
    signal.SIGUSR2,
)


class Profile(NamedTuple):
    """What `preload = true` had learned when a job started. See `learning.py`."""

    directory: str
    entries: list[str]
    assigned_variables: list[str]
    """The variables that the job's source assigns."""


class PreloadConfig(NamedTuple):
    """The settings that the launcher writes for one job and environment."""

    socket_directory: str
    modules: list[str]
    profile: Profile | None
    """With `preload = true`, this replaces `modules`."""
    can_preload_ray: bool
    """Whether workers can be forked after Ray's import."""
    secret_names: list[str]
    job_env: dict[str, str]
    """The job's variables that the server gets, in addition to the node's."""
    events_path: str
    notice_template: str
    """An encoded `Notice` whose text is "@"."""


class ForkUnavailableError(Exception):
    """This process cannot be forked from a server. The message is the reason."""


def main() -> NoReturn:
    """Run `CONFIG_PATH ROLE ARGV...`, where ROLE is `driver` or `worker`."""
    config_path, role, *argv = sys.argv[1:]
    config = _load_config(config_path)
    try:
        connection, fork_pid = _request_fork(config, config_path, role, argv)
    except (ForkUnavailableError, OSError) as error:
        report_fallback(config_path, role, str(error))
        os.execvp(argv[0], argv)
    if role == "driver" and process_tag.get_tag():
        # The launcher finds the fork by its tag. If it also signalled this process, the fork would
        # receive each signal twice.
        process_tag.set_tag(None)
        os.setpgrp()
    exit_status = _wait_for_fork(connection, fork_pid)
    if role == "driver":
        with suppress(ForkUnavailableError, OSError):
            _start_next_server(config)
    _exit_with_status(exit_status)


def build_bootstrap_code(module_name: str) -> str:
    """Return the code for `python -c` that calls `main` in a module of this package.

    The code defines no names in `__main__`, and replaces the first entry of `sys.path`.
    """
    root = __file__.rpartition("/rayjob_node/")[0]
    name = f"{__package__}.{module_name}"
    return f"__import__('sys').path[0] = {root!a}; __import__({name!a}, fromlist=['main']).main()"


def _load_config(path: str) -> PreloadConfig:
    with open(path, "rb") as file:
        config = PreloadConfig(**json.load(file))
    return config._replace(profile=config.profile and Profile(*config.profile))


def list_entries(profile_directory: str) -> list[str]:
    """Return the names of a profile's entries, oldest first."""
    entries = []
    for file in os.scandir(profile_directory):
        with suppress(FileNotFoundError):  # Another job may be discarding the profile.
            if file.name.endswith(ENTRY_SUFFIX):
                entries.append((file.stat().st_mtime_ns, file.name))
    return [name for _, name in sorted(entries)]


def _start_next_server(config: PreloadConfig) -> None:
    """If this job has learned modules, start importing them for the next one."""
    if config.profile:
        profile = config.profile._replace(entries=list_entries(config.profile.directory))
        if profile != config.profile:
            config = config._replace(profile=profile)
            server_env = _select_server_env(config, "driver")
            _start_server(_get_server_prefix(config, server_env), config, server_env)


def _request_fork(
    config: PreloadConfig, config_path: str, role: str, argv: list[str]
) -> tuple[socket.socket, int]:
    """Have a server fork a process that runs `argv`, and return the connection and its PID."""
    _check_fork_supported()
    server_env = _select_server_env(config, role)
    request = {**_build_request(config, role, argv), "config_path": config_path}
    for _ in range(2):
        connection = _connect_to_server(config, server_env, role)
        socket.send_fds(connection, [b"."], [0, 1, 2])
        connection.sendall(json.dumps(request).encode() + b"\n")
        reply = _read_line(connection)
        if reply != STALE_SERVER_REPLY:
            break
    if not reply.isdigit():
        raise ForkUnavailableError(reply or "the fork server has died")
    return connection, int(reply)


def _check_fork_supported() -> None:
    if sys.platform != "linux":
        raise ForkUnavailableError("it needs Linux")
    if os.environ.get("PYTHONPATH"):
        raise ForkUnavailableError("it has its own PYTHONPATH, `py_modules` or `working_dir`")
    if os.environ.get("PYTHONSAFEPATH"):
        raise ForkUnavailableError("it has PYTHONSAFEPATH")
    if os.environ.get("RAYJOB_PROFILER"):
        raise ForkUnavailableError("its profiler or `py_executable` would not apply to a fork")
    if os.isatty(1) or os.isatty(2):
        raise ForkUnavailableError("its output is a terminal")


def read_initial_env(pid: str) -> dict[str, str]:
    """Return the variables that a process started with, or nothing if they cannot be read."""
    with suppress(OSError), open(f"/proc/{pid}/environ", "rb") as file:
        entries = os.fsdecode(file.read()).split("\0")
        return dict(entry.split("=", 1) for entry in entries if "=" in entry)
    return {}


def _get_raylet_pid() -> str:
    return os.environ.get("RAYJOB_RAYLET") or os.environ.get("RAY_RAYLET_PID", "")


def _select_server_env(config: PreloadConfig, role: str) -> dict[str, str]:
    """Return the server's variables: this process's, without secrets or a task's own values."""
    node_env = read_initial_env(_get_raylet_pid())
    if role == "worker" and not node_env:  # Its driver may have passed it a secret.
        raise ForkUnavailableError("the node's own environment variables cannot be read")
    base_env = {**node_env, **config.job_env}
    server_env = {}
    for name, value in os.environ.items():
        if _PER_PROCESS_VARIABLE_PATTERN.fullmatch(name):
            continue
        is_startup_variable = _STARTUP_VARIABLE_PATTERN.fullmatch(name)
        # Ray assigns a driver's devices before it starts, so such a driver gets its own server.
        is_device_variable = DEVICE_VARIABLE_PATTERN.fullmatch(name)
        if name in config.secret_names:
            if is_startup_variable:
                raise ForkUnavailableError(
                    f"{name} is a secret, and Python reads it as it starts; move it to `env`"
                )
        elif (
            not node_env
            or base_env.get(name) == value
            or is_startup_variable
            or is_device_variable
            or _MANAGED_VARIABLE_PATTERN.fullmatch(name)
        ):
            server_env[name] = value
        elif name in base_env:
            server_env[name] = base_env[name]
    return server_env


def _build_request(config: PreloadConfig, role: str, argv: list[str]) -> dict[str, object]:
    """Return the fields of a `fork.ForkRequest`, whose module is too slow to import here."""
    with open("/proc/self/oom_score_adj") as file:
        oom_score_adj = file.read()
    umask = os.umask(0)
    os.umask(umask)
    return {
        "role": role,
        "argv": argv,
        "env": dict(os.environ),
        "cwd": os.getcwd(),
        "umask": umask,
        "niceness": os.nice(0),
        "oom_score_adj": oom_score_adj,
        "ignores_interrupt": signal.getsignal(signal.SIGINT) == signal.SIG_IGN,
        "allows_preloaded_ray": role == "driver" or config.can_preload_ray,
        "tag": process_tag.get_tag(),
    }


def _get_server_prefix(config: PreloadConfig, server_env: dict[str, str]) -> str:
    """Return the path of a server's files, by a hash of all that a fork inherits and keeps."""
    with open("/proc/self/cgroup") as file:
        cgroups = file.read()
    cpus = sorted(os.sched_getaffinity(0))
    limits = (cgroups, cpus, resource.getrlimit(resource.RLIMIT_STACK))
    imports = (config.modules, config.profile)
    identity = (sys.executable, __file__, imports, sorted(server_env.items()), limits)
    return f"{config.socket_directory}/{hashlib.sha256(ascii(identity).encode()).hexdigest()[:24]}"


def _connect_to_server(
    config: PreloadConfig, server_env: dict[str, str], role: str
) -> socket.socket:
    """Connect to the server for `server_env`, and start it first if it is not running."""
    path_prefix = _get_server_prefix(config, server_env)
    os.makedirs(config.socket_directory, 0o700, exist_ok=True)
    # A socket's path is limited to about 100 bytes.
    directory_fd = os.open(config.socket_directory, os.O_RDONLY)
    short_prefix = f"/proc/self/fd/{directory_fd}/{os.path.basename(path_prefix)}"

    deadline = time.monotonic() + _CONNECT_TIMEOUT_SECONDS[role]
    has_started_server = False
    while time.monotonic() < deadline:
        with suppress(FileNotFoundError, ConnectionRefusedError):
            connection = socket.socket(socket.AF_UNIX)
            connection.connect(f"{short_prefix}.socket")
            return connection
        _raise_recent_failure(f"{path_prefix}.unsafe")
        if _start_server(path_prefix, config, server_env, is_restart=has_started_server):
            has_started_server = True
        time.sleep(0.01)
    raise ForkUnavailableError("the fork server is still importing the modules")


def _raise_recent_failure(failure_path: str) -> None:
    """Raise ForkUnavailableError if a server has recently found its imports unsafe to fork."""
    with suppress(FileNotFoundError), open(failure_path) as file:
        if time.time() < os.fstat(file.fileno()).st_mtime:
            raise ForkUnavailableError(file.read())


def _start_server(
    path_prefix: str, config: PreloadConfig, server_env: dict[str, str], is_restart: bool = False
) -> bool:
    """Start a server, unless one holds the lock at `path_prefix`. Return whether it did."""
    with open(f"{path_prefix}.lock", "ab") as lock_file:
        try:
            fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        if is_restart:
            raise ForkUnavailableError(f"the fork server has died; see {path_prefix}.log")
        _spawn_server(path_prefix, config, server_env, lock_file.fileno())
    return True


def _spawn_server(
    path_prefix: str, config: PreloadConfig, server_env: dict[str, str], lock_fd: int
) -> None:
    """Start a detached server, which inherits `lock_fd` and holds the lock until it exits."""
    from pathlib import Path

    from ..daemon import run_detached

    def exec_server() -> None:
        os.chdir("/")
        process_tag.set_tag(None)  # The server outlives the job that starts it.
        os.set_inheritable(lock_fd, True)
        argv = [sys.executable, "-u", "-c", build_bootstrap_code("server")]
        argv += [path_prefix, str(lock_fd), _get_raylet_pid(), json.dumps(config.profile)]
        argv += config.modules
        # With one thread, no library starts a thread pool. Each fork sets its own thread count.
        env = {**server_env, "RAYJOB_JOB": "", "OMP_NUM_THREADS": "1"}
        env[RESERVED_SPACE_VARIABLE] = " " * RESERVED_SPACE_SIZE
        os.execve(sys.executable, argv, env)

    log_path = Path(f"{path_prefix}.log")
    log_path.unlink(missing_ok=True)
    log_path.with_suffix(".excluded").unlink(missing_ok=True)
    run_detached(exec_server, log_path, pass_fds=[lock_fd])


def _wait_for_fork(connection: socket.socket, fork_pid: int) -> int:
    """Forward signals to the fork, and return its exit status, which is negative for a signal.

    If this process is killed, the fork's parent sees `connection` close, and kills the fork.
    """

    def forward_signal(signal_number: int, _frame: object = None) -> None:
        with suppress(ProcessLookupError):
            os.killpg(fork_pid, signal_number)

    for signal_number in _FORWARDED_SIGNALS:
        signal.signal(signal_number, forward_signal)
    reply = _read_line(connection)
    if reply:
        return int(reply)
    forward_signal(signal.SIGKILL)  # The fork's parent has died.
    return -signal.SIGKILL


def _exit_with_status(exit_status: int) -> NoReturn:
    if exit_status < 0:
        with suppress(OSError):  # SIGKILL has no handler to reset.
            signal.signal(-exit_status, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os.kill(os.getpid(), -exit_status)
    os._exit(exit_status)


def _read_line(connection: socket.socket) -> str:
    """Read one line without buffering. Return "" if the connection has closed."""
    line = b""
    with suppress(ConnectionError):
        while not line.endswith(b"\n"):
            byte = connection.recv(1)
            if not byte:
                break
            line += byte
    return line.decode().strip()


def report_fallback(config_path: str, role: str, reason: str) -> None:
    """Show `reason` to the user, unless another process with `config_path` has shown one."""
    message = f"`preload` is not used for the {role}: {reason}"
    with suppress(OSError):
        config = _load_config(config_path)
        os.close(os.open(f"{config_path}.said", os.O_CREAT | os.O_EXCL, 0o600))
        # Only the driver's node has an events file. From other nodes, Ray forwards standard error.
        if os.path.exists(config.events_path):
            with open(config.events_path, "a") as events_file:
                events_file.write(config.notice_template.replace('"@"', json.dumps(message)))
        else:
            os.write(2, f"rayjob: {message}\n".encode(errors="replace"))
