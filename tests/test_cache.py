"""The client's cache, when it cannot be written."""

import errno
import random

import pytest

from rayjob import BuildError, cache


@pytest.fixture
def unwritable_cache(tmp_path, monkeypatch):
    """Permissions do not stop root, so the cache's parent is a regular file."""
    (tmp_path / "file").touch()
    monkeypatch.setenv("RAYJOB_CACHE_DIR", str(tmp_path / "file/cache"))


def fill_disk(directory):
    (directory / "partial").touch()
    raise OSError(errno.ENOSPC, "No space left on device")


def test_unwritable_cache_stores_no_value(unwritable_cache):
    cache.set_value("kind", "key", 1)
    assert cache.get_value("kind", "key") is None


def test_build_with_unwritable_cache_names_the_variable_to_set(unwritable_cache, project):
    app = project(
        backend="uv_build", files={"src/app/weights.bin": random.Random(0).randbytes(2**21)}
    )
    app.lock().run_cli("build").assert_failed(125, "RAYJOB_CACHE_DIR")


def test_full_disk_leaves_no_partial_entry():
    with pytest.raises(BuildError, match=r"(?s)No space left.*RAYJOB_CACHE_DIR"):
        cache.get_or_create_directory("kind", "full", fill_disk)
    assert list(cache.get_or_create_directory("kind", "full", lambda _: None).iterdir()) == []


def test_full_disk_leaves_no_temporary_directory():
    with (
        pytest.raises(BuildError, match=r"(?s)No space left.*TMPDIR"),
        cache.create_temporary_directory() as directory,
    ):
        fill_disk(directory)
    assert not directory.exists()
