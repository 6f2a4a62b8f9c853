"""Imports the preloaded modules, and finds what could make a fork behave differently."""

from __future__ import annotations

import functools
import gc
import importlib
import os
import random
import re
import sys
import sysconfig
import tempfile
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from .client import read_initial_env
from .inputs import (
    FileAccess,
    ModuleRecord,
    ServerState,
    find_changed_modules,
    find_late_variables,
    get_file_signature,
)
from .learning import LearnedModules, write_entry
from .recorder import Recorder, patch_attribute
from .stored_values import StoredValues

UUID_MARKER_LENGTH = 8
"""The number of leading digits by which a UUID is found in a string."""
_FORK_SAFE_THREADS = {"jemalloc_bg_thd"}
"""Arrow's allocator has fork handlers, and works without this thread afterwards."""
_ACCELERATOR_DEVICES = ("/dev/nvidia", "/dev/kfd", "/dev/accel")


class ImportRecord:
    """What the imports have read and changed."""

    server: ServerState
    stored_values: StoredValues

    def __init__(self) -> None:
        self.modules: dict[str, ModuleRecord] = {}
        """The record named "" is of Python's own start."""
        self.argv = sys.argv
        """The list that `from sys import argv` has stored."""
        self.unsafe_modules: dict[str, str] = {}
        """The reason for each module that no fork could use. "" is an unidentified module."""
        self.late_variables: dict[str, str] = {}
        self.profile_directory = ""
        """With `preload = true`, where a fork records what it imports besides `learned`."""
        self.learned = LearnedModules({}, {}, {})
        self.uuids: list[tuple[uuid.UUID, str]] = []
        """The random UUIDs that the imports have created, each with its module."""
        self.unseeded_generators: list[random.Random] = []
        """The generators that the operating system seeded."""
        self.unseeded_bit_generators: list[Any] = []
        """The same for NumPy."""
        self.random_state: Any = None
        """The state of the `random` module's global generator, if an import seeded it."""

    def learn_changed_modules(
        self, records: Mapping[str, ModuleRecord], *import_paths: Sequence[str]
    ) -> None:
        """With `preload = true`, make later jobs exclude the modules whose inputs differ now."""
        if self.profile_directory:
            changed_modules = find_changed_modules(records, self.server, *import_paths)
            write_entry(self.profile_directory, unsafe_modules=changed_modules)


def record_imports(modules: Sequence[str], parent_directory: str) -> ImportRecord:
    """Import `modules`. This process must not be forked if the result has `unsafe_modules`."""
    record = ImportRecord()
    initial_env = read_initial_env("self")  # A .pth file may have changed `os.environ`.
    recorder = Recorder(parent_directory)
    recorder.records[""].read_variables.update(_list_startup_file_variables())
    if "sitecustomize" not in sys.modules:  # A new process would search the job's paths for it.
        recorder.records[""].missing_modules.add("sitecustomize")
    # A .pth file may have set these. A fork's Python does not run those files again.
    startup_variables = (name for name in os.environ if os.environ[name] != initial_env.get(name))
    recorder.records[""].written_variables.update(startup_variables)
    with _record_seeds(record), _record_uuids(record, recorder), recorder.record_modules():
        failed_packages: tuple[str, ...] = ()
        for name in modules:
            if name in sys.modules or name.startswith(failed_packages):
                continue
            error = _import_module(name, recorder.records[name], parent_directory)
            if error:
                reason = f"`import {name}` fails without the job's files: {error}"
                record.unsafe_modules[name] = reason
                failed_packages += (f"{name}.",)
    record.argv, sys.argv = sys.argv, list(sys.argv)
    record.unsafe_modules |= recorder.unsafe_modules
    for resource, reason in (*_check_descriptors(), *_check_threads()):
        record.unsafe_modules.setdefault(recorder.resource_owners.get(resource, ""), reason)

    record.modules = dict(recorder.records)
    record.modules[""].imported_modules.clear()
    record.late_variables = find_late_variables(record.modules)
    file_signatures = {
        access: get_file_signature(access.path, access.kind)
        for module in record.modules.values()
        for access in module.file_accesses
        if access.base == "root"
    }
    # This changes if the environment is repaired or built again.
    site_packages = FileAccess("root", sysconfig.get_path("purelib"), "list")
    file_signatures[site_packages] = get_file_signature(site_packages.path, site_packages.kind)
    record.server = ServerState(
        initial_env, dict(os.environ), file_signatures, os.sched_getaffinity(0)
    )
    record.unseeded_bit_generators = _find_unseeded_bit_generators()
    record.stored_values = _find_stored_values(record, recorder.directory_marker)
    return record


def _import_module(name: str, record: ModuleRecord, directory: str) -> str | None:
    """Import the module `name`, and return its error if that fails."""
    try:
        with _capture_output(record, 1, directory), _capture_output(record, 2, directory):
            importlib.import_module(name)
    except (Exception, SystemExit) as error:
        return repr(error)
    return None


@contextmanager
def _capture_output(record: ModuleRecord, descriptor: int, directory: str) -> Iterator[None]:
    original_fd = os.dup(descriptor)
    with tempfile.TemporaryFile(dir=directory) as file:
        os.dup2(file.fileno(), descriptor)
        try:
            yield
        finally:
            os.dup2(original_fd, descriptor)
            os.close(original_fd)
        file.seek(0)
        record.output[descriptor] = record.output.get(descriptor, b"") + file.read()


def _find_stored_values(record: ImportRecord, directory_marker: bytes) -> StoredValues:
    """Search the heap, and add the modules with irreplaceable values to `unsafe_modules`."""
    uuid_owners = {each.hex[:UUID_MARKER_LENGTH].encode(): name for each, name in record.uuids}
    stored_values = StoredValues([directory_marker, *uuid_owners])
    cwd_owners = {each.cwd_marker: name for name, each in record.modules.items() if each.cwd_marker}
    owners = {os.fsdecode(marker): name for marker, name in (cwd_owners | uuid_owners).items()}
    for value in stored_values.find_unreplaced_values(owners):
        subject = "the current directory" if directory_marker.decode() in value else "a random UUID"
        reason = f"an import stores {subject} where a fork cannot replace it"
        # A parent of the current directory does not identify its module.
        modules = [name for marker, name in owners.items() if marker in value]
        for module in modules or cwd_owners.values() or [""]:
            record.unsafe_modules.setdefault(module, reason)
    return stored_values


def _list_startup_file_variables() -> Iterable[str]:
    """Yield the names of variables in the files whose code runs before it can be observed."""
    site_packages = Path(sysconfig.get_path("purelib"))
    for path in (*site_packages.glob("*.pth"), *site_packages.glob("sitecustomize.py")):
        yield from re.findall(r"""['"]([A-Z][A-Z0-9_]+)['"]""", path.read_text(errors="replace"))


@contextmanager
def _record_uuids(record: ImportRecord, recorder: Recorder) -> Iterator[None]:
    original_uuid4 = uuid.uuid4
    is_recording = True

    @functools.wraps(original_uuid4)
    def uuid4() -> uuid.UUID:
        value = original_uuid4()
        if is_recording:  # `from uuid import uuid4` keeps this function.
            record.uuids.append((value, recorder.current_module))
        return value

    # It stays in place, since pickle rejects a function that its module no longer has.
    uuid.uuid4 = uuid4
    yield
    is_recording = False


@contextmanager
def _record_seeds(record: ImportRecord) -> Iterator[None]:
    original_seed = random.Random.seed
    original_global_seed = random.seed
    has_fixed_global_seed = False

    # `a` is the parameter's name in `random`.
    def seed(generator: random.Random, a: Any = None, version: int = 2) -> None:
        record.unseeded_generators = [
            other for other in record.unseeded_generators if other is not generator
        ]
        if a is None:
            record.unseeded_generators.append(generator)
        original_seed(generator, a, version)

    def global_seed(a: Any = None, version: int = 2) -> None:
        nonlocal has_fixed_global_seed
        has_fixed_global_seed = a is not None
        original_global_seed(a, version)

    with patch_attribute(random.Random, "seed", seed), patch_attribute(random, "seed", global_seed):
        yield
    if has_fixed_global_seed:
        record.random_state = random.getstate()


def _find_unseeded_bit_generators() -> list[Any]:
    """Return NumPy's bit generators, including the global one, that the operating system seeded."""
    numpy_random = sys.modules.get("numpy.random")
    if not numpy_random:
        return []
    unseeded = []
    for candidate in gc.get_objects():
        # `isinstance` would read `__class__`, which can make a lazy proxy object load its target.
        if issubclass(type(candidate), numpy_random.BitGenerator):
            entropy = getattr(candidate._seed_seq, "entropy", 0)
            # The operating system provides 128 bits, more than a seed in source code has.
            if isinstance(entropy, int) and entropy >= 2**64:
                unseeded.append(candidate)
    return unseeded


def _check_descriptors() -> Iterator[tuple[tuple[str, int], str]]:
    """Yield each open descriptor that cannot be shared with forks, and the reason."""
    for descriptor in set(os.listdir("/proc/self/fd")) - {"0", "1", "2"}:
        with suppress(OSError):
            target = os.readlink(f"/proc/self/fd/{descriptor}")
            resource = ("descriptor", os.fstat(int(descriptor)).st_ino)
            if target.startswith(_ACCELERATOR_DEVICES):
                yield resource, "an import starts CUDA or another accelerator, which a fork lacks"
            elif target.startswith(("socket:", "pipe:")):
                yield resource, "an import opens a connection, which all forks would share"


def _check_threads() -> Iterator[tuple[tuple[str, int], str]]:
    """Yield each running thread that a fork would lack, and the reason."""
    for _ in range(20):  # A thread that has just been stopped may take a moment to exit.
        thread_names = _list_other_threads()
        if not thread_names:
            break
        time.sleep(0.01)
    for thread_id, name in thread_names.items():
        yield ("thread", thread_id), f"an import starts a thread ({name}), which a fork would lack"


def _list_other_threads() -> dict[int, str]:
    """Return the names of the threads by ID, except for the main one and fork-safe ones."""
    names = {}
    for task in Path("/proc/self/task").iterdir():
        with suppress(OSError):
            name = (task / "comm").read_text().strip()
            if name not in _FORK_SAFE_THREADS and int(task.name) != os.getpid():
                names[int(task.name)] = name
    return names
