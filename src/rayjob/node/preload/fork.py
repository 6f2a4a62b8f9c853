"""Making a fork of the server equivalent to a new Python process with the client's arguments."""

from __future__ import annotations

import ctypes
import linecache
import os
import pkgutil
import random
import runpy
import shutil
import signal
import sys
import textwrap
import uuid
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from importlib.machinery import SourceFileLoader
from types import CodeType
from typing import NamedTuple

from .client import RESERVED_SPACE_SIZE, RESERVED_SPACE_VARIABLE, report_fallback
from .first_import import FirstImportChecker
from .imports import UUID_MARKER_LENGTH, ImportRecord
from .inputs import ModuleRecord, find_changed_input
from .learning import ImportLearner
from .recorder import SCRIPT_DIRECTORY_PLACEHOLDER
from .side_effects import SideEffectMonitor


class ForkRequest(NamedTuple):
    """The client's command line and process attributes."""

    role: str
    argv: list[str]
    env: dict[str, str]
    cwd: str
    umask: int
    niceness: int
    oom_score_adj: str
    ignores_interrupt: bool
    allows_preloaded_ray: bool
    tag: int | None
    """Makes the fork a member of the job's process tree."""
    config_path: str

    @property
    def python_arguments(self) -> list[str]:
        """The arguments for Python, without `-u`. A console script is the first of them."""
        program, *arguments = self.argv
        if not program.startswith("python"):
            script = shutil.which(program, path=self.env["PATH"]) or program
            return [script, *arguments]
        return arguments[1:] if arguments[:1] == ["-u"] else arguments

    @property
    def script_directory(self) -> str:
        """The entry that Python would put first in `sys.path`."""
        target = self.python_arguments[0]
        if target == "-c":
            return ""
        if target == "-m":
            return self.cwd
        return os.path.dirname(os.path.realpath(os.path.join(self.cwd, target)))


def adopt_environment(request: ForkRequest) -> None:
    """Take the client's current directory and environment variables."""
    os.chdir(request.cwd)
    os.environ.clear()
    os.environ.update(request.env)


def publish_job_variables(request: ForkRequest) -> None:
    """Put the RAYJOB_* variables in /proc/self/environ, in the space that the server has reserved.

    The site hook reads them there in a subprocess that was started without any variables.
    """
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_void_p
    address = getenv(RESERVED_SPACE_VARIABLE.encode())
    names = [name for name in request.env if name.startswith("RAYJOB_")]
    content = b"".join(os.fsencode(f"\0{name}={request.env[name]}") for name in names) + b"\0"
    if address and len(content) <= RESERVED_SPACE_SIZE:
        ctypes.memmove(address, content, len(content))


def find_fallback_reason(request: ForkRequest, imports: ImportRecord) -> str | None:
    """Return why a fork would differ from a new Python process, after `adopt_environment`."""
    target, *arguments = request.python_arguments or ["-"]
    if target in ("-c", "-m"):
        is_runnable = bool(arguments)
    else:
        path = os.path.join(request.cwd, target)
        is_source = not path.endswith(".pyc") and not pkgutil.get_importer(path)  # A zip has one.
        is_runnable = os.path.isfile(path) and is_source
    if not is_runnable:
        return f"a fork cannot run `python {target}`"
    if request.niceness < os.nice(0):
        return "it has a higher priority than the fork server"
    if "ray" in sys.modules and not request.allows_preloaded_ray:
        return "Ray is among the imports, and that needs Ray 2.61 or later"
    if imports.late_variables and request.role == "worker":
        name = min(imports.late_variables.values())
        return f"an import reads {name}, which Ray sets only once a worker has its task"
    loaded_modules = {name.partition(".")[0] for name in sys.modules}
    records = {**dict.fromkeys(loaded_modules, ModuleRecord()), **imports.modules}
    import_paths = _list_import_paths(request)
    changed_input = find_changed_input(records, imports.server, *import_paths)
    if changed_input:
        imports.learn_changed_modules(imports.modules, *import_paths)
    changed_input = changed_input or _check_learned_locations(request, imports)
    return changed_input and f"{changed_input}, which differs for this process"


def run_request(request: ForkRequest, stdio_fds: Sequence[int], imports: ImportRecord) -> None:
    """Adopt the client's process attributes, and run its program as `__main__`."""
    for target_fd, source_fd in enumerate(stdio_fds):
        os.dup2(source_fd, target_fd)
        os.close(source_fd)
    os.umask(request.umask)
    os.nice(request.niceness - os.nice(0))
    with suppress(OSError), open("/proc/self/oom_score_adj", "w") as file:
        file.write(request.oom_score_adj)
    if request.ignores_interrupt:
        signal.signal(signal.SIGINT, signal.SIG_IGN)

    _activate_job(request)
    _reset_standard_library()
    _replace_uuids(imports)
    _reseed_generators(imports)
    restart = partial(_restart, request, SideEffectMonitor()) if request.role == "driver" else None
    FirstImportChecker(imports, restart).install()
    if imports.profile_directory:
        known_modules = imports.learned.changed_variables
        server_env = imports.server.initial_env
        ImportLearner(imports.profile_directory, known_modules, server_env).install()
    _run_main(request.python_arguments, imports.argv)


def _activate_job(request: ForkRequest) -> None:
    """Run `boot/site_hook.py` on `sys.path` as it was before the imports prepended to it."""
    index = sys.path.index(SCRIPT_DIRECTORY_PLACEHOLDER)
    prepended_paths = sys.path[:index]
    del sys.path[: index + 1]
    sys.modules["_rayjob"].activate_job()
    sys.path[:0] = [*prepended_paths, request.script_directory]


def _restart(request: ForkRequest, monitor: SideEffectMonitor, reason: str) -> None:
    """Run the command again in a new Python process, or return if it has had a side effect."""
    if monitor.roll_back():
        report_fallback(request.config_path, request.role, reason)
        adopt_environment(request)
        os.umask(request.umask)
        os.execvp(request.argv[0], request.argv)


def _check_learned_locations(request: ForkRequest, imports: ImportRecord) -> str | None:
    """Describe an input that will differ if the program changes the locations that it did before.

    Once it has, it may be too late to start a new process.
    """
    changed_input = None
    for location, modules in imports.learned.modules_by_location.items():
        records = {name: imports.modules[name] for name in modules if name in imports.modules}
        path = os.path.join(_read_import_paths_file(request)[0], location.path)
        prepended_paths = [] if location.is_cwd else [path]
        with suppress(OSError):
            os.chdir(path if location.is_cwd else request.cwd)
            reason = find_changed_input(records, imports.server, prepended_paths, [])
            if reason:
                imports.learn_changed_modules(records, prepended_paths, [])
                changed_input = reason
    os.chdir(request.cwd)
    return changed_input


def _read_import_paths_file(request: ForkRequest) -> list[str]:
    with open(f"{request.env['RAYJOB_JOB']}/paths.{os.path.basename(sys.prefix)}", "rb") as file:
        return os.fsdecode(file.read()).split("\0")


def _list_import_paths(request: ForkRequest) -> tuple[list[str], list[str]]:
    """Return the job's directories that come before the environment in `sys.path`, and after it."""
    job_directory, cwd, *lines = _read_import_paths_file(request)
    appended_paths = [line for line in (*lines, cwd) if line.startswith("/")]
    appended_paths += [os.path.dirname(line[1:]) for line in lines if line.startswith("#")]
    if request.role == "worker":
        # A worker's own script directory is inside Ray, and nothing is imported from there.
        encoded_paths = request.env.get("RAYJOB_IMPORT_PATH", "")
        driver_paths = sys.modules["_rayjob"].list_driver_paths(encoded_paths, job_directory)
        return driver_paths, appended_paths
    return [request.script_directory or request.cwd], appended_paths


def _reset_standard_library() -> None:
    """Replace the values that standard modules compute when they are imported."""
    if "multiprocessing.process" in sys.modules:
        sys.modules["multiprocessing.process"].current_process().authkey = os.urandom(32)
    if "wsgiref.handlers" in sys.modules:
        handlers = sys.modules["wsgiref.handlers"]
        handlers.BaseHandler.os_environ = handlers.read_environ()


def _replace_uuids(imports: ImportRecord) -> None:
    """Give a new value to each random UUID that an import has created, also in strings."""
    replacements = {}
    for old, _ in imports.uuids:
        new = uuid.uuid4()
        replacements[old.hex] = new.hex
        replacements[str(old)] = str(new)
        replacements[old.hex[:UUID_MARKER_LENGTH]] = new.hex[:UUID_MARKER_LENGTH]
        object.__setattr__(old, "int", new.int)
    imports.stored_values.replace_markers(replacements)


def _reseed_generators(imports: ImportRecord) -> None:
    """Reseed the generators that the operating system seeded. A seed that an import set is kept."""
    if imports.random_state:
        random.setstate(imports.random_state)  # Python reseeds the global generator in a fork.
    for generator in imports.unseeded_generators:
        generator.seed()
    for bit_generator in imports.unseeded_bit_generators:
        bit_generator.__init__()
    torch = sys.modules.get("torch")
    if torch and torch.initial_seed() >= 2**32:
        torch.default_generator.seed()


def _run_main(python_arguments: list[str], stored_argv: list[str]) -> None:
    """Run a script, `-m MODULE` or `-c CODE`, and handle an exception as Python does."""
    main_globals = vars(sys.modules["__main__"])
    target, *arguments = python_arguments
    sys.argv[:] = [target, *arguments[1:]] if target in ("-c", "-m") else python_arguments
    stored_argv[:] = sys.argv
    if hasattr(sys, "orig_argv"):
        sys.orig_argv[1:] = python_arguments
    # The program must be called directly from this frame, the only one that is hidden below.
    try:
        if target == "-m":
            runpy._run_module_as_main(arguments[0])  # type: ignore[attr-defined]  # As Python does.
        elif target == "-c":
            exec(_compile_command(arguments[0]), main_globals)
        else:
            path = os.path.join(os.getcwd(), target)
            loader = SourceFileLoader("__main__", path)
            main_globals.update(__file__=path, __cached__=None, __loader__=loader)
            with open(path, "rb") as file:
                source = file.read()
            exec(compile(source, path, "exec", dont_inherit=True), main_globals)
    except SystemExit:
        raise
    except BaseException as error:
        traceback = error.__traceback__.tb_next if error.__traceback__ else None
        sys.excepthook(type(error), error.with_traceback(traceback), traceback)
        if isinstance(error, KeyboardInterrupt):
            # Python dies by SIGINT only if this propagates. It must not be printed again.
            sys.excepthook = lambda *_: None
            raise
        sys.exit(1)


def _compile_command(source: str) -> CodeType:
    """Compile `source` as `python -c` does: dedented from 3.14, and in tracebacks from 3.13."""
    if sys.version_info >= (3, 14):
        source = textwrap.dedent(source)
    code = compile(source, "<string>", "exec", dont_inherit=True)
    register_code = getattr(linecache, "_register_code", None)
    if register_code:
        # The first releases of 3.13 store the source under its file name.
        key = code if hasattr(linecache, "_interactive_cache") else "<string>"
        register_code(key, source, "<string>")
    return code
