# Stored in each environment as _rayjob_guard.py, and run when its Python starts. Concurrent jobs
# share the environment, and it links to the node's own packages, so uv and pip must not modify it.
# File permissions do not stop root, and installers ignore EXTERNALLY-MANAGED in a virtual
# environment. Both installers run this Python first, however they were started.
import os
import sys

UNCACHED_PYTHON = "uncached-python"
"""A script in the environment's root directory that executes its Python."""
MESSAGE = (
    "rayjob: `{}` would modify the job's environment, which other jobs on this node share\n"
    "fix: remove that command, and add packages with `rayjob submit --with PACKAGE` or `uv add`; "
    "the job's commands already run in its environment"
)
_PIP_COMMANDS = ("pip._internal.commands.install", "pip._internal.commands.uninstall")
# With one of these options, an installer writes to another directory or to none.
_NON_MODIFYING_OPTIONS = {"--target", "-t", "--prefix", "--dry-run", "--help", "-h"}


class PipGuard:
    """An import finder that finds nothing, and exits when pip loads a modifying command."""

    @staticmethod
    def find_spec(name: str, *_: object) -> None:
        if name in _PIP_COMMANDS and not _get_option_names(sys.argv) & _NON_MODIFYING_OPTIONS:
            sys.exit(MESSAGE.format(f"pip {name.rpartition('.')[2]}"))


def find_modifying_command(uv_argv: "list[str]", environ: "dict[str, str]") -> "str | None":
    """Return the name of the uv command in `uv_argv` if it would modify this environment."""
    options = _get_option_names(uv_argv)
    subcommand = _find_first(uv_argv, ("pip", "run", "sync", "add", "remove", "tool"))
    if subcommand == "pip":
        action = _find_first(uv_argv, ("install", "uninstall", "sync"))
        return f"uv pip {action}" if action and not options & _NON_MODIFYING_OPTIONS else None
    no_sync = is_enabled(environ.get("UV_NO_SYNC", ""))
    if subcommand == "tool" or (subcommand == "run" and no_sync) or "--no-sync" in options:
        return None
    if "--active" in options:
        return f"uv {subcommand or '...'} --active"
    project_environment = os.path.realpath(environ.get("UV_PROJECT_ENVIRONMENT") or "/")
    is_destination = project_environment == os.path.realpath(sys.prefix)
    return f"uv {subcommand}" if subcommand and is_destination else None


def is_enabled(value: str) -> bool:
    """Return whether uv reads `value`, of an environment variable, as true."""
    return value.lower() in ("1", "true", "yes", "on")


def _get_option_names(argv: "list[str]") -> "set[str]":
    """Return the arguments without their `=VALUE` suffixes."""
    return {argument.partition("=")[0] for argument in argv}


def _find_first(argv: "list[str]", candidates: "tuple[str, ...]") -> "str | None":
    return next((argument for argument in argv if argument in candidates), None)


def _read_argv(pid: int) -> "list[str]":
    if sys.platform == "linux":
        with open(f"/proc/{pid}/cmdline", "rb") as file:
            return os.fsdecode(file.read()).split("\0")[:-1]
    import subprocess

    return subprocess.getoutput(f"/bin/ps -ww -o args= -p {pid}").split()


def _check_uv_command() -> None:
    """Handle uv's query of this interpreter, which precedes any use of the environment."""
    # uv does not cache the result if it names another executable, so every command repeats this.
    sys.executable = os.path.join(sys.prefix, UNCACHED_PYTHON)
    uv_pid = os.getppid()
    uv_argv = _read_argv(uv_pid)
    command = find_modifying_command(uv_argv, dict(os.environ))
    if command:
        message = f"{MESSAGE.format(command)}\n".encode()
    elif sys.modules["_rayjob"].job_directory:
        failure = sys.modules["_rayjob"].call_launcher("nested_uv", "check_uv_command", uv_argv)
        if not failure:
            return
        message = os.fsencode(f"rayjob: {failure}\n")
    else:
        return
    try:
        # uv captures this process's stderr, so write to uv's own.
        os.write(os.open(f"/proc/{uv_pid}/fd/2", os.O_WRONLY | os.O_APPEND), message)
    except OSError:
        os.write(2, message)
    else:
        # After a failed query uv tries the next Python, which may be the node's own.
        os.kill(uv_pid, 15)  # SIGTERM; importing `signal` would slow down every start.
    os._exit(1)


if __name__ == "_rayjob_guard":
    sys.meta_path.insert(0, PipGuard)
    if sys.flags.isolated and "python.get_interpreter_info" in " ".join(_read_argv(os.getpid())):
        _check_uv_command()
