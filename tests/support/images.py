"""Container images that are created from this machine's files, so that tests need no registry."""

import os
import re
import subprocess
import tarfile
from pathlib import Path

from support.projects import run_command

_EXCLUDED_STDLIB_PATHS = re.compile(
    r"/python3[.\d]*/(test|site-packages|config-.*|idlelib)$|\.opt-\d\.pyc$"
)
_PRINT_PYTHON_PATHS = (
    "import sys, sysconfig; print(sys._base_executable, sysconfig.get_path('stdlib'))"
)
_SYSTEM_PROGRAMS = ("/bin/sh", "/bin/bash", "/usr/bin/env", "/bin/uname")
_CERTIFICATES = "/etc/ssl/certs/ca-certificates.crt"
_DOCKERFILE_INSTRUCTIONS = (
    "USER 4321",
    "ENV PATH=/opt/venv/bin:/usr/bin:/bin",
    f"ENV SSL_CERT_FILE={_CERTIFICATES}",
)


def import_image(engine_argv, name, python, site_packages=None):
    """Create the image `name`, with `python`, `site_packages` and a marker file `/in-image`.

    Its default user and the path of its Ray both differ from the host's.
    """
    executable, stdlib = map(Path, run_command(python, "-c", _PRINT_PYTHON_PATHS).split())
    executable = executable.resolve()
    programs = [executable, *_SYSTEM_PROGRAMS]
    extension_modules = list(stdlib.glob("lib-dynload/*.so"))
    if site_packages:
        extension_modules += Path(site_packages).glob("ray/*.so")
    libraries = _find_shared_libraries([*programs, *extension_modules])
    files = {os.path.normpath(path) for path in [*programs, *libraries, _CERTIFICATES]}

    changes = [f"--change={instruction}" for instruction in _DOCKERFILE_INSTRUCTIONS]
    argv = [*engine_argv, "import", *changes, "-", name]
    with (
        subprocess.Popen(argv, stdin=subprocess.PIPE, cwd="/") as process,
        tarfile.open(fileobj=process.stdin, mode="w|", bufsize=2**20, dereference=True) as archive,
    ):
        for path in sorted(files):
            archive.add(path)
        archive.add(stdlib, filter=_filter_stdlib_member)
        if site_packages:
            archive.add(site_packages, f"opt/venv/lib/{stdlib.name}/site-packages")
        _add_member(archive, "opt/venv/bin/python", type=tarfile.SYMTYPE, linkname=str(executable))
        _add_member(archive, "opt/venv/pyvenv.cfg")
        _add_member(archive, "tmp", type=tarfile.DIRTYPE, mode=0o1777)
        _add_member(archive, "in-image")
    assert process.returncode == 0


def _find_shared_libraries(binaries):
    """Return the libraries that `binaries` need, and the parts of glibc that wheels may need."""
    libraries = set(re.findall(r"\s(/\S+) \(0x", run_command("ldd", *binaries)))
    libc = next(path for path in libraries if "/libc.so" in path)
    for name in ("dl", "rt", "util", "pthread"):
        libraries.update(Path(libc).parent.glob(f"lib{name}.so.*"))
    return libraries


def _filter_stdlib_member(member):
    return None if _EXCLUDED_STDLIB_PATHS.search(member.name) else member


def _add_member(archive, name, **attributes):
    member = tarfile.TarInfo(name)
    for attribute, value in attributes.items():
        setattr(member, attribute, value)
    archive.addfile(member)
