"""An installed package converts back to the wheel that it came from."""

import sys
import zipfile

import pytest
from support.projects import UV, create_wheel, run_command

from rayjob.protocol.wheels import read_installed_members, write_wheel


def read_members(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {name: archive.read(name) for name in archive.namelist() if "RECORD" not in name}


@pytest.mark.parametrize("venv_name", ["venv", "a venv", "v" * 150])
def test_installed_package_gives_the_original_members(tmp_path, venv_name):
    files = {
        "lib/__init__.py": "",
        "lib/caf\u00e9 menu.txt": "soup",
        "lib-1.0.data/scripts/tool": "#!python\nprint(1)\n",
        "lib-1.0.data/scripts/tool.sh": "#!/bin/sh\necho 1\n",
        "lib-1.0.data/data/etc/lib/a.cfg": "a",
    }
    wheel = create_wheel(tmp_path, "lib", files=files, scripts="generated = lib:main")
    venv = tmp_path / venv_name
    run_command(UV, "venv", "--python", sys.executable, venv)
    run_command(UV, "pip", "install", "--python", venv, wheel)

    (dist_info,) = venv.glob("lib/*/site-packages/*.dist-info")
    members = read_installed_members(dist_info, venv, venv / "bin/python")
    copy = write_wheel(dist_info.name, members, venv)
    assert copy.name == wheel.name
    assert read_members(copy) == read_members(wheel)
