"""Changes the thread count of a compiled library that has already read OMP_NUM_THREADS.

The fork server sets that variable to 1, so that no library starts a thread pool.
"""

from __future__ import annotations

import ctypes
import os
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

VARIABLE = "OMP_NUM_THREADS"
NUMEXPR = "numexpr"
"""This module reads the variable in Python. Its name stands for its library's path."""
_LIBRARY_PATTERN = re.compile(r"lib\w*?(omp|mkl|openblas|torch_cpu|arrow)[^/]*$")
_SETTER_NAMES = {
    "omp": ["omp_set_num_threads"],
    "mkl": ["MKL_Set_Num_Threads", "mkl_serv_set_num_threads"],
    "openblas": [
        "openblas_set_num_threads",
        "openblas_set_num_threads64_",
        "scipy_openblas_set_num_threads",
        "scipy_openblas_set_num_threads64_",
    ],
}
_OVERRIDING_VARIABLES = {
    "mkl": ["MKL_NUM_THREADS"],
    "torch_cpu": ["MKL_NUM_THREADS"],
    "openblas": ["OPENBLAS_NUM_THREADS", "OPENBLAS_DEFAULT_NUM_THREADS", "GOTO_NUM_THREADS"],
}
"""These take precedence over OMP_NUM_THREADS, and the library has read them as it loaded."""


def can_set_thread_count(library_path: str) -> bool:
    return bool(_LIBRARY_PATTERN.search(library_path))


def set_thread_count(library_path: str) -> None:
    """Give the library the thread count that it would choose if it were loaded now."""
    if library_path == NUMEXPR:
        numexpr: Any = sys.modules[NUMEXPR]
        numexpr.nthreads = numexpr._init_num_threads()
        return
    (kind,) = _LIBRARY_PATTERN.findall(library_path)
    if any(name in os.environ for name in _OVERRIDING_VARIABLES.get(kind, ())):
        return
    cpu_count = len(os.sched_getaffinity(0))
    value = os.environ.get(VARIABLE, "").partition(",")[0]  # Further items are for nested regions.
    thread_count = int(value) if value.isdigit() and int(value) > 0 else cpu_count
    if kind == "openblas":
        thread_count = min(thread_count, cpu_count)
    elif kind in ("mkl", "torch_cpu") and os.environ.get("MKL_DYNAMIC", "").upper() != "FALSE":
        thread_count = min(thread_count, _count_physical_cores())

    if kind == "torch_cpu" and "torch" in sys.modules:
        sys.modules["torch"].set_num_threads(thread_count)
    elif kind == "arrow" and "pyarrow" in sys.modules:
        sys.modules["pyarrow"].set_cpu_count(thread_count)
    for function_name in _SETTER_NAMES.get(kind, ()):
        with suppress(AttributeError, OSError):
            getattr(ctypes.CDLL(library_path), function_name)(thread_count)


def _count_physical_cores() -> int:
    cpus = os.sched_getaffinity(0)
    template = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    with suppress(OSError):
        return len({Path(template.format(cpu)).read_text() for cpu in cpus})
    return len(cpus)
