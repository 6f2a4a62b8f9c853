"""Observes what each module reads and changes while it is being imported."""

from __future__ import annotations

import ctypes
import os
import pkgutil
import re
import shutil
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, NoReturn

from . import thread_count
from .import_hooks import BOOTSTRAP, observe_imports, wrap_import_function
from .inputs import DISTRIBUTIONS, AccessKind, FileAccess, ModuleRecord
from .libc_hooks import LibcHooks, Observer

SCRIPT_DIRECTORY_PLACEHOLDER = "/nonexistent/rayjob"
"""Reserves the position in the server's `sys.path` that Python gives to the script's directory."""
_AT_FDCWD = -100
_PATH_FUNCTIONS: list[tuple[AccessKind, int, str]] = [
    # The kind of access, the index of the path among the arguments, and the functions.
    ("read", 0, "open open64 __open_2 __open64_2 fopen fopen64 access eaccess mkdir"),
    ("read", 0, "stat stat64 lstat lstat64"),
    ("read", 1, "__xstat __xstat64 __lxstat __lxstat64"),
    ("list", 0, "opendir scandir scandir64"),
    ("resolve", 0, "readlink realpath"),
]
_DIRECTORY_FD_FUNCTIONS = "openat openat64 fstatat fstatat64 statx faccessat"
_LISTING_ACTION = "lists a directory of the job"
_RAY_CONFIG_VARIABLES = ("RAY_JOB_ID", "RAY_RAYLET_PID", "RAY_worker_niceness")
"""Ray's C++ reads all its settings as it loads. A forked worker does not depend on these values."""
_ENVIRON_COPYING_MODULES = ("_rayjob", "wsgiref.handlers")
"""The site hook compares two copies of the variables, and each fork replaces wsgiref's."""
_SYSTEM_QUERY_MODULE_PATTERN = re.compile(r"ctypes\.util|platform|ray\._private\..*")
"""The programs that these start only describe the node, as in Ray 2.52's search for AMD GPUs."""


class Recorder:
    """Attributes each observed call to the module whose import is in progress."""

    def __init__(self, parent_directory: str) -> None:
        self.records: dict[str, ModuleRecord] = defaultdict(ModuleRecord)
        self.unsafe_modules: dict[str, str] = {}
        """The reason for each module that no fork could use. "" is an unidentified module."""
        self.resource_owners: dict[tuple[str, int], str] = {}
        """The module that created each ("thread", ID) and each ("descriptor", inode)."""
        # Paths that contain this marker are stored as bytes, where `StoredValues` ignores them.
        self.directory_marker = os.urandom(8).hex().encode()
        self._temporary_directory = os.path.join(
            os.fsencode(os.path.realpath(parent_directory)), self.directory_marker
        )
        self._module_stack = [""]
        self._is_observing = False
        self._libc_hooks = LibcHooks()
        self._iterations: list[tuple[str, list[str]]] = []
        """For each iteration over the variables: the module, and the prefixes that it tested."""
        self._ignored_prefixes = tuple(
            f"{directory}/"
            for path in (sys.prefix, sys.base_prefix, "/proc", "/sys", "/dev")
            for directory in {path, os.path.realpath(path)}
            # A system Python's prefix also has files that are not part of the installation.
            if directory not in ("/usr", "/usr/local")
        )

    @contextmanager
    def record_modules(self) -> Iterator[None]:
        """Record the imports in the block, which runs in an empty current directory."""
        os.makedirs(self._temporary_directory)
        try:
            self._enter_new_directory()
            with ExitStack() as stack:
                self._observe_imports(stack)
                self._observe_environ(stack)
                self._observe_command_line(stack)
                stack.enter_context(self._libc_hooks.observe_calls(self._create_libc_observers()))
                yield
            for module, prefixes in self._iterations:
                self.records[module].read_prefixes.update(prefixes)
                if not prefixes:
                    self._reject("reads all environment variables", module)
            for directory in os.scandir(self._temporary_directory):
                for name in map(os.fsdecode, os.listdir(directory)):
                    self._reject(f"creates {name} in the current directory", self._find_user(name))
        finally:
            os.chdir("/")
            shutil.rmtree(self._temporary_directory, ignore_errors=True)

    @property
    def current_module(self) -> str:
        return self._module_stack[-1]

    @property
    def _record(self) -> ModuleRecord:
        return self.records[self.current_module]

    def _reject(self, action: str, module: str = "") -> None:
        module = module or self.current_module
        subject = f"the import of `{module}`" if module else "an import"
        self.unsafe_modules.setdefault(module, f"{subject} {action}")

    def _find_user(self, name: str) -> str:
        """Return the first module that has accessed `name` in the current directory, or ""."""
        for module, record in self.records.items():
            if any(each.base == "cwd" and each.path == name for each in record.file_accesses):
                return module
        return ""

    def _record_resources(self) -> None:
        """Attribute the new threads and descriptors to the current module."""
        for thread_id in os.listdir("/proc/self/task"):
            self.resource_owners.setdefault(("thread", int(thread_id)), self.current_module)
        for descriptor in os.listdir("/proc/self/fd"):
            with suppress(OSError):
                inode = os.fstat(int(descriptor)).st_ino
                self.resource_owners.setdefault(("descriptor", inode), self.current_module)

    def _observe_imports(self, stack: ExitStack) -> None:
        def begin_import(name: str, *_: object) -> None:
            self._call_observer(self._record_resources)
            self._record.imported_modules.add(name)
            self._module_stack.append(name)
            self.records.setdefault(name, ModuleRecord())

        def end_import() -> None:
            self._call_observer(self._record_resources)
            self._module_stack.pop()

        def find_spec(name: str, path: object = None, target: object = None) -> None:
            # An import statement has put `name` on the stack, and `importlib.util` has not.
            importer = next(each for each in reversed(self._module_stack) if each != name)
            if path is None:
                self.records[importer].missing_modules.add(name.partition(".")[0])

        def check_listed_path(path: object) -> None:
            if path == SCRIPT_DIRECTORY_PLACEHOLDER:
                self._reject(_LISTING_ACTION)

        stack.enter_context(_observe_function(pkgutil, "get_importer", check_listed_path))
        load = wrap_import_function(BOOTSTRAP._find_and_load, begin_import, end_import)
        stack.enter_context(patch_attribute(BOOTSTRAP, "_find_and_load", load))
        stack.callback(observe_imports(lambda names: self._record.imported_modules.update(names)))
        # As the last entry of `sys.meta_path`, it sees only what no other finder has found.
        last_finder: Any = type("LastFinder", (), {"find_spec": staticmethod(find_spec)})()
        sys.meta_path.append(last_finder)
        stack.callback(lambda: sys.meta_path.remove(last_finder))

    def _observe_environ(self, stack: ExitStack) -> None:
        def record_read(_environ: object, name: str | bytes) -> None:
            if name == thread_count.VARIABLE and self._is_numexpr_initializing():
                self._record.threaded_libraries.add(thread_count.NUMEXPR)
            elif not isinstance(name, _IteratedName):
                self._record.read_variables.add(os.fsdecode(name))

        def record_write(_environ: object, name: str | bytes, _value: object = None) -> None:
            self._record.written_variables.add(os.fsdecode(name))

        def iterate(environ: Any) -> Iterator[str | bytes]:
            prefixes: list[str] = []
            if _find_caller("os", "collections.abc")[0] not in _ENVIRON_COPYING_MODULES:
                self._iterations.append((self.current_module, prefixes))
            for name in original_iterate(environ):
                if isinstance(name, str):
                    name = _IteratedName(name)
                    name.tested_prefixes = prefixes
                yield name

        environ_type: Any = type(os.environ)
        original_iterate = environ_type.__iter__
        stack.enter_context(patch_attribute(environ_type, "__iter__", iterate))
        stack.enter_context(_observe_function(environ_type, "__getitem__", record_read))
        stack.enter_context(_observe_function(environ_type, "__setitem__", record_write))
        stack.enter_context(_observe_function(environ_type, "__delitem__", record_write))

    def _is_numexpr_initializing(self) -> bool:
        caller = _find_caller("os", "collections.abc")
        is_importing = self.current_module == thread_count.NUMEXPR
        return is_importing and caller == ("numexpr.utils", "_init_num_threads")

    def _observe_command_line(self, stack: ExitStack) -> None:
        def reject_argv(*_: object) -> None:
            self._reject("reads the command line")

        def reject_program(*_arguments: object, **_keywords: object) -> None:
            if not _SYSTEM_QUERY_MODULE_PATTERN.fullmatch(_find_caller("subprocess")[0]):
                self._reject("runs a program, whose inputs are unknown")

        def get_main_attribute(name: str) -> NoReturn:
            caller_module, _ = _find_caller()
            # These read the attribute of every module, to find the one that a file belongs to.
            if name == "__file__" and caller_module not in ("inspect", "linecache"):
                self._reject("reads the path of the main script")
            raise AttributeError(f"module '__main__' has no attribute {name!r}")

        main_globals = vars(sys.modules["__main__"])
        main_globals["__getattr__"] = get_main_attribute
        stack.callback(main_globals.pop, "__getattr__")
        stack.enter_context(_observe_function(subprocess.Popen, "__init__", reject_program))
        argv_type = type("list", (list,), {})
        for name in ("__getitem__", "__iter__", "__len__", "__contains__", "__eq__", "__repr__"):
            stack.enter_context(_observe_function(argv_type, name, reject_argv))
        sys.argv = argv_type(sys.argv)

    def _create_libc_observers(self) -> dict[str, Observer]:
        def reject_program(*_: int) -> None:
            self._reject("runs a program, whose inputs are unknown")

        observers: dict[str, Observer] = {
            "getenv": self._record_getenv,
            "secure_getenv": self._record_getenv,
            "getcwd": self._record_getcwd,
            "sched_getaffinity": lambda *_: setattr(self._record, "reads_affinity", True),
            "system": reject_program,
            "popen": reject_program,
        }
        for kind, index, names in _PATH_FUNCTIONS:
            observers |= dict.fromkeys(names.split(), partial(self._record_path, kind, index))
        observers |= dict.fromkeys(_DIRECTORY_FD_FUNCTIONS.split(), self._record_path_at)
        return {name: partial(self._call_observer, each) for name, each in observers.items()}

    def _call_observer(self, observer: Observer, *arguments: int) -> None:
        """Call `observer`, except for the calls that an observer itself makes."""
        if self._is_observing:
            return
        self._is_observing = True
        try:
            observer(*arguments)
        except Exception as error:  # It cannot propagate through the C code.
            self._reject(f"cannot be observed: {error!r}")
        finally:
            self._is_observing = False

    def _record_getenv(self, name_address: int, *_: int) -> None:
        name = os.fsdecode(ctypes.string_at(name_address))
        library = self._libc_hooks.find_calling_library() if name.startswith("OMP_") else ""
        if thread_count.can_set_thread_count(library):
            self._record.threaded_libraries.add(library)
            # From GCC 13, libgomp reads most of its variables by walking `environ`.
            self._record.read_prefixes.add("OMP_")
        elif name not in _RAY_CONFIG_VARIABLES:
            self._record.read_variables.add(name)

    def _record_getcwd(self, *_: int) -> None:
        if os.getcwdb().startswith(self._temporary_directory):
            self._record.cwd_marker = self._record.cwd_marker or self._enter_new_directory()
            os.chdir(self._record.cwd_marker)

    def _enter_new_directory(self) -> bytes:
        name = self.directory_marker + os.urandom(4).hex().encode()
        path = os.path.join(self._temporary_directory, name)
        os.mkdir(path)
        os.chdir(path)
        return path

    def _record_path_at(self, directory_fd: int, path_address: int, *_: int) -> None:
        # Any other descriptor is of a directory that was recorded when it was opened.
        if ctypes.c_int(directory_fd).value == _AT_FDCWD:
            self._record_path("read", 0, path_address)

    def _record_path(self, kind: AccessKind, index: int, *arguments: int) -> None:
        path = os.fsdecode(ctypes.string_at(arguments[index])) if arguments[index] else ""
        if re.fullmatch(r"/proc/(self|\d+)/(environ|cmdline)", path):
            self._reject(f"reads {path}")
        if not path or path.startswith(self._ignored_prefixes):
            return
        caller_module, caller_function = _find_caller()
        if caller_module.endswith(("_bootstrap_external", "importlib_external", "zipimport")):
            return  # `missing_modules` covers the search for modules.
        if caller_function in ("realpath", "_joinrealpath"):
            kind = "resolve"
        access = self._classify_access(os.path.abspath(path), kind)
        if access.base == "sys.path" and re.match(
            r"importlib.metadata|pkg_resources", caller_module
        ):
            self._record.missing_modules.add(DISTRIBUTIONS)
        elif access.path:
            self._record.file_accesses.add(access)
        elif kind == "list":
            self._reject(_LISTING_ACTION)

    def _classify_access(self, path: str, kind: AccessKind) -> FileAccess:
        temporary_directory = os.fsdecode(self._temporary_directory)
        if f"{path}/".startswith(f"{SCRIPT_DIRECTORY_PLACEHOLDER}/"):
            return FileAccess("sys.path", path[len(SCRIPT_DIRECTORY_PLACEHOLDER) + 1 :], kind)
        if not f"{path}/".startswith(f"{temporary_directory}/"):
            return FileAccess("root", path, kind)
        relative_path = path[len(temporary_directory) + 1 :]
        if relative_path.startswith(self.directory_marker.decode()):
            return FileAccess("cwd", relative_path.partition("/")[2], kind)
        return FileAccess("cwd parents", relative_path, kind)


class _IteratedName(str):
    """The name of a variable, from an iteration. Libraries select their variables by a prefix."""

    tested_prefixes: list[str]

    def startswith(self, prefix: Any, *bounds: Any) -> bool:
        self.tested_prefixes += [prefix] if isinstance(prefix, str) else prefix
        return super().startswith(prefix, *bounds)

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


@contextmanager
def patch_attribute(owner: object, name: str, replacement: object) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        setattr(owner, name, original)


def _observe_function(owner: object, name: str, observer: Callable[..., None]) -> Any:
    """Return a context manager within which `observer` is called before the function `name`."""
    original = getattr(owner, name)

    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        observer(*arguments, **keywords)
        return original(*arguments, **keywords)

    return patch_attribute(owner, name, wrapper)


def _find_caller(*skipped_modules: str) -> tuple[str, str]:
    """In an observer, return the module and the function of the Python code that made the call."""
    frame: Any = sys._getframe()
    while True:
        module = str(frame.f_globals.get("__name__"))
        is_skipped = module.startswith(f"{__package__}.") or module in skipped_modules
        if not is_skipped or not frame.f_back:
            return module, frame.f_code.co_name
        frame = frame.f_back
