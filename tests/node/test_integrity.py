"""The checksum of an environment."""

import pytest

from rayjob.node.install import integrity


@pytest.fixture
def venv(tmp_path):
    """A complete cache entry with a checksum."""
    for index in range(3):
        module = tmp_path / f"package{index}/inner/module.py"
        module.parent.mkdir(parents=True)
        module.touch()
    integrity.write_checksum(tmp_path)
    (tmp_path / "size").touch()
    return tmp_path


def test_unmodified_environment_is_valid(venv):
    assert integrity.verify_checksum(venv)


@pytest.mark.parametrize(
    "path", ["package0/inner/module.py", "package2/inner/module.py", "new.py", "package1/size"]
)
def test_modified_or_new_file_invalidates_checksum(venv, path):
    (venv / path).write_text("modified")
    assert not integrity.verify_checksum(venv)


@pytest.mark.parametrize("path", ["package0/__pycache__/module.pyc", ".lock"])
def test_bytecode_and_uv_lock_file_do_not_affect_checksum(venv, path):
    (venv / path).parent.mkdir(exist_ok=True)
    (venv / path).touch()
    assert integrity.verify_checksum(venv)


def test_incomplete_environment_is_invalid(venv):
    (venv / "size").unlink()
    assert not integrity.verify_checksum(venv)
