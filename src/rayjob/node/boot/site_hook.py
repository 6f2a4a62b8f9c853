# Stored in each environment as _rayjob.py, and run when its Python starts. Jobs share the
# environment, so this hook gives each job its own copy of the editable packages. It also wraps
# `ray.init`, so that every driver's workers run in the job, and the methods with which Ray Train
# and Tune register a checkpoint.
# The file names under the job's state directory are defined by `context.JobState`.
import fcntl
import os
import sys
from time import monotonic  # A job's tests may replace `time.monotonic`.

TYPE_CHECKING = False  # Importing `typing` would slow down every Python of the job.
if TYPE_CHECKING:
    from typing import Any

ENV_PLACEHOLDER = "<set by rayjob on the node>"
"""Replaces, in a worker's `env_vars`, a value that must not pass through Ray."""
job_directory = ""
"""The import hooks of editable packages read this. See `protocol/editable.py`."""
_MIN_IMPORT_SECONDS = 0.1
_MAX_IMPORT_SECONDS = 1
_CHECKPOINT_METHODS = {
    "ray.tune.experiment.trial": ("Trial", "on_checkpoint", "storage"),  # Train v1 runs in Tune.
    "ray.train.v2._internal.execution.checkpoint.checkpoint_manager": (
        "CheckpointManager",
        "register_checkpoint",
        "_storage_context",
    ),
}
"""By module: a class, the method that gets each checkpoint, and its `StorageContext` attribute."""


class DirectoryFinder:
    """Finds the top-level modules in `directory`: all of them, or those in `names`."""

    def __init__(self, directory: str, names: "list[str] | None" = None) -> None:
        self._directory = directory
        self._names = names

    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        if path is not None or (self._names is not None and name not in self._names):
            return None
        from importlib.machinery import PathFinder

        return PathFinder.find_spec(name, [self._directory])


class ImportTimer:
    """Appends to a file the intervals in which this process imports anything but Ray."""

    def __init__(self) -> None:
        self.path = ""
        self._start_time = 0.0

    def record_search(self) -> None:
        """Call this whenever Python searches for a module."""
        # It has a lock for each import in progress.
        importing_modules = getattr(sys.modules["_frozen_importlib"], "_module_locks", ())
        now = monotonic()
        if len(importing_modules) <= 1 or "ray" in importing_modules:
            self._start_time = now
        elif now - self._start_time > _MIN_IMPORT_SECONDS:
            # A module that imports nothing for longer is more likely to be running the program.
            interval = f"{max(self._start_time, now - _MAX_IMPORT_SECONDS)} {now}\n"
            self._start_time = now
            try:
                with open(self.path, "a") as file:
                    file.write(interval)
            except OSError:
                self.path = ""


class RayFinder:
    """Finds Ray's modules as Python would, and wraps their functions after the import."""

    @staticmethod
    def find_spec(name: str, path: "Any" = None, target: object = None) -> object:
        if _import_timer.path:
            _import_timer.record_search()
        if name != "ray" and name not in _CHECKPOINT_METHODS:
            return None
        from importlib.machinery import PathFinder

        spec: Any = PathFinder.find_spec(name, path)
        if spec is None or spec.loader is None:
            return None
        exec_module = spec.loader.exec_module

        def exec_and_wrap(module: "Any") -> None:
            if name != "ray":
                exec_module(module)
                _wrap_checkpoint_method(module, *_CHECKPOINT_METHODS[name])
                return
            original_env = dict(os.environ)
            exec_module(module)
            if hasattr(module, "init"):
                _wrap_ray_init(module, set(os.environ.items()) - set(original_env.items()))

        spec.loader.exec_module = exec_and_wrap
        return spec


_import_timer = ImportTimer()


def activate_job() -> None:
    """Make the job's editable packages importable, and mark the job as in use by this process."""
    global job_directory
    state_directory = _find_job_variables().get("RAYJOB_JOB")
    if not state_directory:
        return
    job_directory, cwd, *lines = _read_fields(
        f"{state_directory}/paths.{os.path.basename(sys.prefix)}"
    )
    # Until this process exits, the lock protects the job's environment, files and secrets.
    fcntl.flock(os.open(f"{state_directory}/used", os.O_RDONLY), fcntl.LOCK_SH)
    if os.path.exists(f"{state_directory}/imports"):  # See `run/hints.py`.
        _import_timer.path = f"{state_directory}/imports"
    for line in lines:
        if line.startswith("import"):
            exec(line, {})
        elif line.startswith("/") and line not in sys.path:
            sys.path.append(line)
    # A worker may have to unpickle the driver's modules. As an entry of `sys.path`, `cwd` would
    # shadow import hooks and extend namespace packages.
    sys.meta_path.append(DirectoryFinder(cwd))  # type: ignore[arg-type]
    # Serve's controller passes the names of its own job's variables on to later jobs' replicas.
    for name in [name for name, value in os.environ.items() if value == ENV_PLACEHOLDER]:
        del os.environ[name]
    sys.path[:0] = list_driver_paths(os.environ.pop("RAYJOB_IMPORT_PATH", ""), job_directory)


def list_driver_paths(encoded_paths: str, directory: str) -> "list[str]":
    """Decode RAYJOB_IMPORT_PATH, the driver's script directories, for the job in `directory`."""
    paths = os.fsdecode(bytes.fromhex(encoded_paths)).split("\0")
    return [os.path.normpath(os.path.join(directory, path)) for path in paths if path]


def call_launcher(module_name: str, function_name: str, *arguments: object) -> object:
    """Call a function of the launcher's `run` package, with the `JobContext` and `arguments`."""
    from importlib import import_module
    from pathlib import Path

    os.environ.update(_find_job_variables())
    launcher_path, working_dir, *context = _read_fields(f"{os.environ['RAYJOB_JOB']}/launcher")
    sys.path.insert(0, launcher_path)
    import_module("rayjob_node")
    sys.path.remove(launcher_path)
    job = import_module("rayjob_node.node.context").JobContext(Path(working_dir), *context)
    module = import_module(f"rayjob_node.node.run.{module_name}")
    return getattr(module, function_name)(job, *arguments)


def _wrap_ray_init(ray: "Any", ray_variables: "set[tuple[str, str]]") -> None:
    """Replace `ray.init`. Each worker's own import of Ray sets `ray_variables` again."""
    from functools import wraps

    original_init = ray.init

    @wraps(original_init)
    def init(address: "str | None" = None, **options: object) -> object:
        options["address"] = address
        if ray.is_initialized() or not _find_job_variables().get("RAYJOB_JOB"):
            return original_init(**options)
        user_env = dict(set(os.environ.items()) - ray_variables)
        return call_launcher("ray_init", "call_ray_init", original_init, options, user_env)

    ray.init = init


def _wrap_checkpoint_method(module: object, class_name: str, name: str, attribute: str) -> None:
    """Report each checkpoint. A release of Ray that has other names must still run the job."""
    from contextlib import suppress
    from functools import wraps

    owner = getattr(module, class_name, None)
    original_method = getattr(owner, name, None)
    if original_method is None:
        return

    @wraps(original_method)
    def method(self: object, *arguments: object, **options: object) -> object:
        with suppress(Exception):
            call_launcher("checkpoints", "report_checkpoints", getattr(self, attribute))
        return original_method(self, *arguments, **options)

    setattr(owner, name, method)


def _read_fields(path: str) -> "list[str]":
    with open(path, "rb") as file:
        return os.fsdecode(file.read()).split("\0")


def _find_job_variables() -> "dict[str, str]":
    """Return RAYJOB_JOB or, if this process was started without it, an ancestor's RAYJOB_*."""
    if "RAYJOB_JOB" in os.environ:
        return {"RAYJOB_JOB": os.environ["RAYJOB_JOB"]}
    pid = os.getppid()
    try:
        while pid != 0:
            assignments = (field.partition("=") for field in _read_fields(f"/proc/{pid}/environ"))
            variables = {name: value for name, _, value in assignments if name[:7] == "RAYJOB_"}
            if variables.get("RAYJOB_JOB"):
                variables.pop("RAYJOB_IMPORT_PATH", None)
                return variables
            pid = _get_parent_pid(pid)
    except OSError:
        pass
    return {}


def _get_parent_pid(pid: int) -> int:
    with open(f"/proc/{pid}/stat", "rb") as file:
        fields_after_name = file.read().rpartition(b") ")[2].split()
    return int(fields_after_name[1])


if __name__ == "_rayjob":
    sys.meta_path.insert(0, RayFinder)  # type: ignore[arg-type]
    try:  # noqa: SIM105  # Importing contextlib would slow down every Python of the job.
        activate_job()
    except OSError:
        pass
