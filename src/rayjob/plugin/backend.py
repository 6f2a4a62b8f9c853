"""rayjob's build hook, with which `uv build` also writes a bundle. Hatchling loads it as a custom
hook. For any other backend it is a wrapper around the one that `[tool.rayjob] build-backend` names.

`rayjob init` copies this file into a project, and replaces the copy when it runs again. It needs
only the standard library, so that installing the project never involves rayjob.
"""

from __future__ import annotations

import os
import re
import sys
from functools import reduce
from importlib import import_module
from pathlib import Path

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_IS_COPY = __name__ != "rayjob.plugin.backend"
# Python has no TOML reader before 3.11.
_BACKEND = re.compile(r"""(?m)^[^#\n]*\bbuild-backend["']?\s*=\s*["']([\w.:]+)["']""")
# These would aim uv at another project or environment.
_AMBIENT = ("UV_LOCKED", "UV_PROJECT", "UV_WORKING_DIR", "VIRTUAL_ENV")


def build_sdist(sdist_directory: str, *args: Any, **kwargs: Any) -> str:
    name: str = _wrapped().build_sdist(sdist_directory, *args, **kwargs)
    if _IS_COPY:
        _add_this_file(Path(sdist_directory, name))
    _bundle_if_wanted(Path.cwd(), Path(sdist_directory))
    return name


def build_wheel(wheel_directory: str, *args: Any, **kwargs: Any) -> str:
    name: str = _wrapped().build_wheel(wheel_directory, *args, **kwargs)
    _bundle_if_wanted(Path.cwd(), Path(wheel_directory))
    return name


def get_build_hook() -> type:
    from hatchling.builders.hooks.plugin.interface import BuildHookInterface

    class BundleHook(BuildHookInterface):  # type: ignore[type-arg]
        PLUGIN_NAME = "rayjob"

        def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
            if _IS_COPY and self.target_name == "sdist":
                _add_this_file(Path(artifact_path))
            if version == "standard":
                _bundle_if_wanted(Path(self.root), Path(self.directory))

    return BundleHook


def __getattr__(name: str) -> Any:
    """The optional hooks exist exactly when the wrapped backend has them."""
    if name.startswith("_"):
        raise AttributeError(name)
    return getattr(_wrapped(), name)


def _bundle_if_wanted(root: Path, out: Path) -> None:
    if not is_release_build(root, out):
        return
    import subprocess

    env = {name: value for name, value in os.environ.items() if name not in _AMBIENT}
    python = _python_with_rayjob(root, env) if _IS_COPY else sys.executable
    if python is None:
        sys.stderr.write("rayjob: no bundle was written, because uv is not installed\n")
        return
    command = [python, "-I", "-m", "rayjob", "build", "--out-dir", os.path.abspath(out)]
    done = subprocess.run(command, cwd=root, env=env, stdout=subprocess.PIPE)
    if done.returncode:
        sys.exit("rayjob: cannot build the bundle; to go without it, set RAYJOB_BUNDLE=0")
    sys.stderr.write(f"Built the bundle {os.fsdecode(done.stdout)}")


def is_release_build(root: Path, out: Path) -> bool:
    """Whether a user asked for this build, rather than an installer or rayjob itself."""
    switch = os.environ.get("RAYJOB_BUNDLE")
    # An unpacked sdist has no lock; its bundle was written along with the sdist.
    if os.environ.get("RAYJOB_NESTED") or switch == "0" or (root / "PKG-INFO").exists():
        return False
    # No frontend says why it builds. pip sets a variable, and uv installs from inside its cache.
    in_uv_cache = any(
        folder.name.startswith(("builds-v", "sdists-v"))
        and (folder.parent / "CACHEDIR.TAG").exists()
        for folder in out.absolute().parents
    )
    return switch == "1" or not (in_uv_cache or "PIP_BUILD_TRACKER" in os.environ)


def _python_with_rayjob(root: Path, env: dict[str, str]) -> str | None:
    """Installs the lock's `rayjob` group beside this file, where it stays for the next build."""
    import shutil
    import subprocess

    uv = env.get("UV") or shutil.which("uv")
    if uv is None:
        return None
    venv = Path(__file__).absolute().with_name(".venv")
    command = [uv, "sync", "--quiet", "--frozen", "--only-group", "rayjob"]
    nested = {**env, "RAYJOB_NESTED": "1", "UV_PROJECT_ENVIRONMENT": str(venv)}
    if subprocess.run(command, cwd=root, env=nested).returncode:
        sys.exit("rayjob: cannot install the `rayjob` group; run `uv lock`, or set RAYJOB_BUNDLE=0")
    return str(venv / "bin/python")


def _wrapped() -> Any:
    names = {*_BACKEND.findall(Path("pyproject.toml").read_text("utf-8"))} - {__name__}
    if len(names) != 1:
        sys.exit('rayjob: name the backend to wrap in [tool.rayjob]: build-backend = "uv_build"')
    module, _, attributes = names.pop().partition(":")
    return reduce(getattr, filter(None, attributes.split(".")), import_module(module))


def _add_this_file(sdist: Path) -> None:
    """An sdist cannot be built without its hook, and most backends would leave this one out."""
    import gzip
    import io
    import tarfile

    this = Path(__file__)
    draft = sdist.with_name(f".{sdist.name}")
    with tarfile.open(sdist) as old:
        members = old.getmembers()
        entry = tarfile.TarInfo(f"{members[0].name.split('/')[0]}/{this.parent.name}/{this.name}")
        if entry.name in old.getnames():
            return
        entry.size, entry.mtime = this.stat().st_size, members[0].mtime
        packed = gzip.GzipFile(draft, "wb", compresslevel=6, mtime=0)
        with packed, tarfile.open(fileobj=packed, mode="w") as new:
            for member in members:
                new.addfile(member, old.extractfile(member) if member.isfile() else None)
            new.addfile(entry, io.BytesIO(this.read_bytes()))
    draft.replace(sdist)
