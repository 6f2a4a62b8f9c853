"""The test oracle: the files that uv installs for a project, and those from its bundle."""

import shutil
import tempfile
import zipfile
from pathlib import Path

import tomli
import tomli_w

from rayjob.protocol import codec
from support.projects import UV, run_command

# A build backend with no requirements. Its wheel records what the build could see.
BACKEND_SOURCE = """
import importlib, json, os, zipfile

def build_wheel(wheel_directory, config_settings=None, metadata_directory=None):
    name = open("NAME").read()
    seen = {"FLAVOUR": os.environ.get("FLAVOUR"), "settings": config_settings or {}}
    for module in ("helper", "rayjob"):
        try:
            seen[module] = getattr(importlib.import_module(module), "VERSION", True)
        except ImportError:
            pass
    info, wheel = f"{name}-1.0.dist-info", f"{name}-1.0-py3-none-any.whl"
    with zipfile.ZipFile(os.path.join(wheel_directory, wheel), "w") as archive:
        archive.writestr(f"{name}.json", json.dumps(seen, sort_keys=True))
        archive.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\\nName: {name}\\nVersion: 1.0\\n")
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\nTag: py3-none-any\\n")
        archive.writestr(f"{info}/RECORD", "")
    return wheel
"""


def create_source_files(name, requires=(), named=True):
    """Return the files of a source package that builds with `BACKEND_SOURCE`."""
    system = {"requires": list(requires), "build-backend": "backend", "backend-path": ["."]}
    project = {"project": {"name": name, "version": "1.0"}} if named else {}
    text = tomli_w.dumps({**project, "build-system": system})
    return {"pyproject.toml": text, "backend.py": BACKEND_SOURCE, "NAME": name}


def install_with_uv_sync(project, *flags, env=None):
    """Return the files that `uv sync` installs."""
    with tempfile.TemporaryDirectory() as venv:
        env = {**(env or {}), "UV_PROJECT_ENVIRONMENT": venv}
        project.run_uv("sync", "--no-default-groups", "--no-editable", *flags, env=env)
        return _read_installed_files(next(Path(venv).glob("lib/*/site-packages")))


def install_from_bundle(bundle):
    """Return the files that uv installs from `bundle`, with its uv settings and no credentials.

    Only a `FakeNode` applies the bundle's build pins.
    """
    environment = bundle.environment
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        with zipfile.ZipFile(bundle.write(directory)) as archive:
            archive.extractall(directory)
        (directory / "uv.toml").write_text(tomli_w.dumps(codec.to_plain(environment.uv_settings)))
        lock = tomli.loads((directory / "pylock.toml").read_text())
        for package in lock["packages"]:
            if package.get("archive", {}).get("path", "").endswith(".zip"):
                source = package.pop("archive")
                shutil.unpack_archive(directory / source["path"], directory / package["name"])
                package["directory"] = {
                    "path": f"{package['name']}/{source.get('subdirectory', '')}"
                }
        (directory / "pylock.toml").write_text(tomli_w.dumps(lock))
        command = ("pip", "install", "--no-cache", "--config-file=uv.toml", "--target=site")
        run_command(UV, *command, "-r", "pylock.toml", cwd=directory)
        return _read_installed_files(directory / "site")


def _read_installed_files(site):
    paths = {str(path.relative_to(site)): path for path in site.rglob("*") if path.is_file()}
    return {
        name: path.read_text()
        for name, path in paths.items()
        if not name.startswith(("_", "."))
        and ".dist-info" not in name
        and "__pycache__" not in name
    }
