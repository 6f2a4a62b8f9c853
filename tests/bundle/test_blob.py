"""A blob returns the bytes that were hashed, or raises an error."""

import pytest

from rayjob import BuildError
from rayjob.bundle.blob import Blob


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "a.log"
    path.write_text("first")
    return path


def replace_file(path, text):
    path.unlink()
    path.write_text(text)


def test_read_returns_original_bytes_after_append(path):
    blob = Blob.from_file(path)
    with path.open("a") as file:
        file.write(" and more")
    assert blob.read() == b"first"


@pytest.mark.parametrize("text", ["other", "longer text", "cut"])
def test_read_rejects_replaced_file(path, text):
    blob = Blob.from_file(path)
    replace_file(path, text)
    with pytest.raises(BuildError, match=r"a\.log changed"):
        blob.read()


def test_in_memory_blob_is_unaffected_by_replaced_file(path):
    blob = Blob.from_file(path, in_memory=True)
    replace_file(path, "other")
    assert blob.read() == b"first"


def test_read_reports_deleted_file(path):
    blob = Blob.from_file(path)
    path.unlink()
    with pytest.raises(BuildError, match=r"a\.log was deleted"):
        blob.read()


def test_from_file_reports_deleted_file(path):
    path.unlink()
    with pytest.raises(BuildError, match=r"a\.log was deleted"):
        Blob.from_file(path)


def test_bundle_with_changed_file_is_not_written(project, tmp_path):
    app = project(files={"a.txt": "old"}, additional_files=["a.txt"]).lock()
    bundle = app.build_bundle()
    app.write({"a.txt": "newer"})
    with pytest.raises(BuildError, match=r"a\.txt changed"):
        bundle.write(tmp_path / "out")
    assert list((tmp_path / "out").iterdir()) == []
