"""Splitting a bundle into uploads."""

import random

import pytest

from rayjob.bundle.blob import Blob
from rayjob.bundle.model import Bundle, Manifest
from rayjob.job.uploads import MAX_UPLOAD_BYTES, create_bundle_uploads
from rayjob.protocol.environment import Environment, LocalPackage

SOURCE_EDIT = {"files/m7.py": b"edited", "wheels/regular": b"rebuilt"}


@pytest.fixture
def create_uploads(create_bundle):
    """Return a function that splits a project of 500 modules, with `changes` to its entries."""
    rng = random.Random(1)
    entries = {f"files/m{number}.py": rng.randbytes(1000) for number in range(500)}
    entries |= {"wheels/regular": b"regular", "wheels/editable": b"editable"}
    package = LocalPackage("app", wheel="wheels/regular", editable="wheels/editable")
    environment = Environment(packages=(package,))
    return lambda changes: create_bundle_uploads(create_bundle(entries | changes, environment))


def test_source_edit_changes_one_small_upload(create_uploads):
    original_uploads, _ = create_uploads({})
    edited_uploads, _ = create_uploads(SOURCE_EDIT)
    original_names = {upload.name for upload in original_uploads}
    (new_upload,) = (upload for upload in edited_uploads if upload.name not in original_names)
    assert new_upload.size < 100_000


def test_source_edit_does_not_change_the_environment(create_uploads):
    _, original_environments = create_uploads({})
    _, edited_environments = create_uploads(SOURCE_EDIT)
    assert edited_environments == original_environments


def test_new_editable_wheel_changes_the_environment(create_uploads):
    _, original_environments = create_uploads({})
    _, edited_environments = create_uploads({"wheels/editable": b"rebuilt"})
    assert edited_environments != original_environments


def test_file_over_the_size_limit_is_split_across_uploads():
    blob = Blob("0" * 64, 2 * MAX_UPLOAD_BYTES + 1, False, "never-read")
    bundle = Bundle(Manifest("app", "1.0"), Environment(), {"files/large": blob})
    uploads, _ = create_bundle_uploads(bundle)
    sizes = [upload.members["0"].size for upload in uploads[1:]]
    assert sizes == [MAX_UPLOAD_BYTES, MAX_UPLOAD_BYTES, 1]
