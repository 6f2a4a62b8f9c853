# Ray's `nsight` and `rocprof-sys` fields replace a worker's py_executable with one that starts the
# node's own Python. Ray puts this file on that Python's path, and it restarts the worker with
# rayjob's py_executable.
if __name__ == "sitecustomize":
    import contextlib
    import os
    import sys
    from importlib.util import find_spec

    py_executable = bytes.fromhex(os.getenv("RAYJOB_START", "")).decode()
    is_worker = py_executable and sys.argv[0].endswith("default_worker.py")
    ray_spec = find_spec("ray") if is_worker else None
    # The script is the node's own, so a Python with another Ray is one that the task has chosen.
    if ray_spec and sys.argv[0].startswith(os.path.dirname(ray_spec.origin or "")):
        os.environ["RAYJOB_PROFILER"] = "1"  # For `preload/client.py`.
        os.execvp("bash", ["bash", "-c", f'exec {py_executable} "$@"', "bash", *sys.argv])

    # Any other Python, such as the job's supervisor, imports the module that this one shadows.
    this_module = sys.modules.pop(__name__)
    original_path = sys.path[:]
    sys.path[:] = [path for path in original_path if path != os.path.dirname(__file__)]
    with contextlib.suppress(ImportError):
        __import__(__name__)
    sys.path[:] = original_path
    sys.modules.setdefault(__name__, this_module)
