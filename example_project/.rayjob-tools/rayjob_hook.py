"""rayjob's build hook, revision 3: `uv build` also runs `rayjob build`, if rayjob is installed.

It is a custom hook for Hatchling, and a PEP 517 wrapper around any other backend.
`rayjob init` updates a project's copy of this file, and `rayjob init --remove` removes it.
"""

from __future__ import annotations

import gzip
import io
import os
import re
import shutil
import subprocess
import sys
import tarfile
from functools import reduce
from importlib import import_module
from pathlib import Path
from typing import Any

# Python has no TOML parser before 3.11.
_BUILD_BACKEND = r"""(?m)^[^#\n]*\bbuild-backend["']?\s*=\s*["']([\w.:]+)["']"""
_HOOK_SETTING = r"""(?x) (,[ ]*)? (
    [\w.-]*backend-path [\s=\[]+ ["']\.rayjob-tools["'] [\s,]* \]
    | (\[[\w.]*custom\] (\s|\#.*\n)* | [\w.]*custom\.) path [\s=]+ ["']\.rayjob-tools/[\w.]+["']
    | [\w.]*custom [\s={]+ path [\s=]+ ["']\.rayjob-tools/[\w.]+["'] [\s,]* }
)"""


def build_sdist(sdist_directory: str, *args: Any, **kwargs: Any) -> str:
    filename: str = __getattr__("build_sdist")(sdist_directory, *args, **kwargs)
    _finish_build(Path.cwd(), Path(sdist_directory, filename))
    return filename


def build_wheel(wheel_directory: str, *args: Any, **kwargs: Any) -> str:
    filename: str = __getattr__("build_wheel")(wheel_directory, *args, **kwargs)
    _finish_build(Path.cwd(), Path(wheel_directory, filename))
    return filename


def __getattr__(name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(name)
    module, *attributes = _find_backend(Path("pyproject.toml").read_text("utf-8")).split(":")
    return reduce(getattr, ".".join([*attributes, name]).split("."), import_module(module))


def get_build_hook() -> type:
    from hatchling.builders.hooks.plugin.interface import BuildHookInterface

    class BundleHook(BuildHookInterface):  # type: ignore[type-arg]
        PLUGIN_NAME = "rayjob"

        def initialize(self, version: str, build_data: dict[str, Any]) -> None:
            # Hatchling skips these paths, which `include = ["*.py"]` would add to the wheel.
            paths: set[str] = getattr(self.build_config, "build_reserved_paths", set())
            paths.add(".rayjob-tools/rayjob_hook.py")

        def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
            if version == "standard":
                _finish_build(Path(self.root), Path(artifact_path))

    return BundleHook


def is_release_build(project_directory: Path, output_directory: Path) -> bool:
    """Return whether a user builds a checkout, rather than an installer or rayjob itself."""
    override = os.environ.get("RAYJOB_BUNDLE")
    is_sdist = (project_directory / "PKG-INFO").exists()
    if os.environ.get("RAYJOB_NESTED") or override == "0" or is_sdist:
        return False
    # No frontend reports why it builds. To install, pip sets a variable and uv uses its cache.
    is_installing = "PIP_BUILD_TRACKER" in os.environ or any(
        path.name.startswith(("builds-v", "sdists-v")) and path.with_name("CACHEDIR.TAG").exists()
        for path in output_directory.absolute().parents
    )
    return override == "1" or not is_installing


def _finish_build(project_directory: Path, artifact: Path) -> None:
    text = (project_directory / "pyproject.toml").read_bytes().decode()
    if artifact.name.endswith(".tar.gz") and ".rayjob-tools" in text:
        _remove_hook_from_sdist(artifact)
    if not is_release_build(project_directory, artifact.parent):
        return
    removed = ("PYTHONPATH", "UV_LOCKED", "UV_PROJECT", "UV_WORKING_DIR", "VIRTUAL_ENV")
    env = {name: value for name, value in os.environ.items() if name not in removed}
    argv = ["rayjob", "build", "--out-dir", os.path.abspath(artifact.parent)]
    if __name__ == "rayjob.plugin.backend":  # rayjob is a build requirement.
        argv[:0] = [sys.executable, "-I", "-m"]
    elif re.search(r"(?m)^rayjob *= *\[", text):  # rayjob is in the lock.
        uv = os.environ.get("UV", "uv")
        argv[:0] = [uv, "run", "--quiet", "--frozen", "--only-group", "rayjob"]
        # An isolated environment compiles its bytecode at each build, which takes 0.5 s.
        if os.access(project_directory / ".rayjob-tools", os.W_OK):
            env["UV_PROJECT_ENVIRONMENT"] = str(project_directory / ".rayjob-tools/.venv")
        else:
            argv.insert(2, "--isolated")
    if sys.platform == "win32" or not shutil.which(argv[0]):
        sys.stderr.write(f"rayjob: no bundle was written, because `{argv[0]}` is not available\n")
        return
    result = subprocess.run(argv, cwd=project_directory, env=env, stdout=subprocess.PIPE)
    if result.returncode:
        sys.exit("rayjob: cannot build the bundle; to build without it, set RAYJOB_BUNDLE=0")
    sys.stderr.write(f"Built the bundle {os.fsdecode(result.stdout)}")


def _find_backend(pyproject_text: str) -> str:
    names: set[str] = set(re.findall(_BUILD_BACKEND, pyproject_text)) - {__name__, "rayjob_hook"}
    if len(names) != 1:
        sys.exit('rayjob: name the backend to wrap in [tool.rayjob]: build-backend = "uv_build"')
    return names.pop()


def remove_hook_settings(pyproject_text: str) -> str:
    text = re.sub(_HOOK_SETTING, "", pyproject_text)
    return re.sub(r"""(?<=["'])rayjob_hook(?=["'])""", lambda _: _find_backend(text), text)


def _remove_hook_from_sdist(sdist: Path) -> None:
    """Rewrite `sdist` without .rayjob-tools/, so that it builds with the project's own backend."""
    with tarfile.open(fileobj=io.BytesIO(sdist.read_bytes())) as original:
        members = [(m, original.extractfile(m) if m.isfile() else None) for m in original]
        with gzip.GzipFile(sdist, "wb", mtime=0) as file, tarfile.open(None, "w", file) as copy:
            for member, content in members:
                path = member.name.partition("/")[2]
                if content and path in ("pyproject.toml", "pyproject.toml.orig"):
                    data = remove_hook_settings(content.read().decode()).encode()
                    content, member.size = io.BytesIO(data), len(data)
                    member.pax_headers = {**member.pax_headers, "size": str(len(data))}
                if not path.startswith(".rayjob-tools"):
                    copy.addfile(member, content)
