"""Atomic writes and file hashes."""

import hashlib
import os
import stat

import pytest

from rayjob.protocol import filesystem


def test_failed_write_leaves_only_the_old_content(tmp_path):
    path = tmp_path / "file"
    path.write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), filesystem.open_atomically(path) as file:
        file.write(b"new")
        raise KeyboardInterrupt
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == b"old"


def test_written_file_is_private_by_default(tmp_path):
    filesystem.write_atomically(tmp_path / "file", b"secret")
    assert stat.S_IMODE((tmp_path / "file").stat().st_mode) == 0o600


def test_file_name_may_have_the_maximum_length(tmp_path):
    path = tmp_path / ("x" * 255)
    filesystem.write_atomically(path, b"data")
    assert path.read_bytes() == b"data"


def test_directory_does_not_replace_one_that_has_content(tmp_path):
    path = tmp_path / "directory"
    (path / "old").mkdir(parents=True)
    with pytest.raises(OSError), filesystem.create_directory_atomically(path) as directory:
        (directory / "new").touch()
    assert sorted(tmp_path.rglob("*")) == [path, path / "old"]


def test_hash_covers_every_chunk(tmp_path):
    data = os.urandom(2 * filesystem.CHUNK_SIZE + 1)
    (tmp_path / "file").write_bytes(data)
    assert filesystem.hash_file(tmp_path / "file").digest() == hashlib.sha256(data).digest()
