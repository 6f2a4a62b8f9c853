"""The files of rayjob's own in a job's virtual environment."""

from __future__ import annotations

import shlex
import shutil
from pathlib import Path

from ..boot.gpu_guard import ERROR_VARIABLE
from ..boot.installer_guard import UNCACHED_PYTHON
from ..uploads import read_boot_script

_NESTED_UV_SOURCE = (
    "import _rayjob, sys; _rayjob.call_launcher('nested_uv', 'exec_uv', sys.argv[1:])"
)
"""The `uv` of a job's shell scripts, unless the lock has one."""


def write_startup_hooks(venv: Path, site_packages: Path, in_container: bool) -> None:
    """Add the site hook and the installer guard, which run when the environment's Python starts."""
    (site_packages / "_rayjob.py").write_text(read_boot_script("site_hook.py"))
    (site_packages / "_rayjob_guard.py").write_text(read_boot_script("installer_guard.py"))
    _write_guard_scripts(venv)
    # This name sorts first: another package's .pth file may import an editable package.
    (site_packages / "!rayjob.pth").write_text("import _rayjob, _rayjob_guard\n")
    if in_container:
        (site_packages / "_rayjob_gpu_guard.py").write_text(read_boot_script("gpu_guard.py"))
        line = f"import os; {ERROR_VARIABLE!r} in os.environ and __import__('_rayjob_gpu_guard')\n"
        (site_packages / "rayjob-gpu.pth").write_text(line)


def _write_guard_scripts(venv: Path) -> None:
    python = str(venv / "bin/python")
    scripts = {UNCACHED_PYTHON: [python], "bin/uv": [python, "-I", "-c", _NESTED_UV_SOURCE]}
    # If the environment has no pip, the one on PATH would install into the node's Python.
    for name in ("pip", "pip3"):
        node_pip = shutil.which(name)
        if node_pip:
            scripts[f"bin/{name}"] = [node_pip, "--python", python]
    for relative_path, argv in scripts.items():
        script = venv / relative_path
        if not script.exists():
            script.write_text(f'#!/bin/sh\nexec {shlex.join(argv)} "$@"\n')
            script.chmod(0o755)
