"""Data that release 0.2.0 stored opens whole. Every field of the fixture has a non-default value.

The codec omits defaults, so a field that is not read is missing when the value is encoded again.
"""

import hashlib
import json
import shutil
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
from support.projects import REPOSITORY

from rayjob import Bundle
from rayjob.history import index, lookup
from rayjob.history.record import FORMAT_VERSION
from rayjob.job.local_sweeps import SavedSweeps
from rayjob.job.pull.state import read_state
from rayjob.node.install.image import index as image_index
from rayjob.node.install.image.packages import identify_packages, match_image
from rayjob.node.results.job_directory import JobDirectory
from rayjob.node.results.record_storage import list_collected_files
from rayjob.node.results.snapshot import prepare_results
from rayjob.protocol import codec, events
from rayjob.protocol.environment import DistributionFile, Environment, Pin
from rayjob.protocol.results import ResultFile

WEIGHTS_SHA256 = hashlib.sha256(b"weights").hexdigest()


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """The directory that `data/write_release_0_2_0.py` wrote."""
    shutil.unpack_archive(REPOSITORY / "tests/data/release-0.2.0.zip", tmp_path)
    monkeypatch.setenv("RAYJOB_HISTORY_DIR", str(tmp_path / "history"))
    return tmp_path


def test_bundle_keeps_its_digest(stored):
    assert Bundle.open(stored / "bundle.rayjob").digest == (stored / "bundle.digest").read_text()


def test_bundle_is_written_again_with_the_same_content(stored):
    original = Bundle.open(stored / "bundle.rayjob")
    copy = Bundle.open(original.write(stored / "copy"))
    assert copy.manifest == original.manifest
    assert copy.digest == original.digest


def test_history_record_keeps_every_field(stored):
    (index_entry,) = index.list_entries()
    expected = {**json.loads(index_entry.path.read_bytes()), "format": FORMAT_VERSION}
    del expected["plan"]["spec"]["errand"]["urls"]  # Only `doctor` set it, and is not recorded.
    assert json.loads(lookup.find_entry("id").record.dumps()) == expected


def test_history_restores_the_bundle(stored):
    assert lookup.find_entry("id").bundle.digest == (stored / "bundle.digest").read_text()


def test_history_restores_extra_project_files(stored):
    assert lookup.find_entry("id").extra_files["beside/uv.lock"].read() == b"version = 1\n"


def test_job_directory_record_keeps_every_field(stored):
    record_path = stored / "node/.rayjob/job/record"
    expected = json.loads(record_path.read_bytes())
    job_directory = JobDirectory(stored / "node/job")
    job_directory.write_record(job_directory.read_record())
    new_fields = {"tree": "", "directories": [], "inputs": {}, "restored": {}}
    assert json.loads(record_path.read_bytes()) == {**expected, **new_fields}


def test_job_directory_lists_written_and_collected_files(stored):
    job_directory = JobDirectory(stored / "node/job")
    with prepare_results(job_directory, patterns=(), snapshot_age=0) as results:
        (written,) = (local.file for local in results.files)
    assert (written.path, written.sha256, written.node) == ("model.pt", WEIGHTS_SHA256, "node")
    assert [local.file for local in list_collected_files(job_directory)] == [
        ResultFile("path", 7, "sha256", "node", True, "link", True, location="head")
    ]


def test_events_keep_every_field(stored):
    lines = (stored / "node/events").read_bytes().splitlines(keepends=True)
    assert len(lines) == 10
    assert [events.encode_event(events.decode_event(line)) for line in lines] == lines


def test_pull_state_keeps_the_content_of_each_file(stored):
    contents = {name: file.content for name, file in read_state(stored / "pull").items()}
    assert contents == {"model.pt": WEIGHTS_SHA256, "latest": "-> model.pt"}


def test_field_without_a_stored_key_cannot_be_encoded():
    @dataclass
    class Unkeyed:
        name: str

    with pytest.raises(AssertionError, match=r"Unkeyed\.name declares no stored Key"):
        codec.dumps(Unkeyed("a"))


def test_saved_sweep_of_the_local_cluster_lists_its_points(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    directory = tmp_path / "rayjob/sweeps"
    directory.mkdir(parents=True)
    shutil.copy(REPOSITORY / "tests/data/local-sweep-1.json", directory / "sweep.json")

    cluster = SavedSweeps()
    points = cluster.list_points(cluster.get_job("sweep"))
    assert [(point.id, point.parameters, point.exit_code, point.run_id) for point in points] == [
        ("sweep.0", {"x": "0"}, 0, "21bc0ced2013fa2e"),
        ("sweep.1", {"x": "3"}, 3, "f655a28d0f17286f"),
    ]


def test_packages_of_an_image_are_still_recognized(tmp_path, monkeypatch):
    shutil.unpack_archive(REPOSITORY / "tests/data/image-1.zip", tmp_path)
    monkeypatch.setattr(image_index, "get_python_abi", lambda: "cpython-314-x86_64-linux-gnu")
    job = SimpleNamespace(get_setting=lambda name: str(tmp_path))
    wheel_hash = "b9e122a44422d5ace8b32caa6e0170e7bc4ce18152430cbaa4c8fb8c19e548c4"
    pinned_files = [(Pin("alpha"), DistributionFile("a.whl", hashes={"sha256": wheel_hash}))]
    package_ids = identify_packages(job, Environment(), pinned_files, [])

    image = image_index.find_image(job)
    match = match_image(job, image, package_ids)
    assert (match.is_exact, match.names) == (True, {"alpha"})
    assert image.verify_package(image.index.environments[0], match.packages[0])
