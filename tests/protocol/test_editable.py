"""Relocation of the `.pth` files and import hooks in an editable wheel."""

import sys
from types import SimpleNamespace
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rayjob.protocol.editable import SETUP_DIRECTORY, relocate_editable
from rayjob.protocol.wheels import WheelMember

SETUP_FILE = f"a.dist-info/{SETUP_DIRECTORY}/a.pth"


def relocate(files):
    def find_job_path(path):
        return path.removeprefix("/checkout/") if path.startswith("/checkout/") else None

    members = {name: WheelMember(text.encode()) for name, text in files.items()}
    relocated = relocate_editable("a.dist-info", members, find_job_path)
    return {name: member.read().decode() for name, member in relocated.members.items()}


def test_path_line_moves_and_other_lines_remain():
    files = relocate({"a.pth": "/checkout/src\nimport os\nvendor\n"})
    assert files == {"a.pth": "import os\nvendor\n", SETUP_FILE: "./src\n"}


def test_line_that_installs_a_relocated_hook_moves():
    files = relocate({"a.pth": "import hook", "hook.py": "PATH = '/checkout/a'"})
    assert files[SETUP_FILE] == "import hook\n#./a\n"
    assert "a.pth" not in files


def test_module_without_a_path_in_the_checkout_is_unchanged():
    files = {"a.py": "PATH = '/checkout2/a'  # A comment.", "b.py": "not Python ?"}
    assert relocate(files) == files


def test_path_line_outside_the_checkout_is_rejected():
    with pytest.raises(ValueError, match="/opt/a"):
        relocate({"a.pth": "/opt/a"})


@given(
    name=st.text(st.characters(exclude_characters="/.\0", exclude_categories=["Cs"]), min_size=1),
    quote=st.sampled_from([repr, ascii]),
)
def test_hook_gets_the_path_in_the_job_directory(name, quote):
    source = relocate({"hook.py": f"MAPPING = {{'a': {quote(f'/checkout/{name}')}}}"})["hook.py"]
    namespace = {}
    with patch.dict(sys.modules, _rayjob=SimpleNamespace(job_directory="/job")):
        exec(source, namespace)
    assert namespace["MAPPING"] == {"a": f"/job/{name}"}
