import zipfile
from dataclasses import replace
from random import Random

import pytest

from rayjob import ConfigError
from rayjob.bundle.blob import Blob
from rayjob.history import index, lookup
from rayjob.protocol.environment import Environment, LocalPackage


def test_edit_stores_only_the_changed_part_of_a_wheel(record_job, measure_history, tmp_path):
    environment = Environment(packages=(LocalPackage("app", wheel="wheels/app.whl"),))

    def record_with_wheel(job_id, files):
        wheel_path = tmp_path / f"{job_id}.whl"
        with zipfile.ZipFile(wheel_path, "w") as archive:
            for name, content in files.items():
                archive.writestr(zipfile.ZipInfo(name), content)
        entries = {**files, "wheels/app.whl": Blob.from_file(wheel_path)}
        return record_job(job_id, entries, environment=environment)

    files = {f"files/m{n}.py": Random(n).randbytes(4000) for n in range(500)}
    record_with_wheel("first", files)
    initial_size = measure_history()
    edited_bundle = record_with_wheel("second", {**files, "files/m7.py": b"edited"})
    # Storing the entire wheel again would add half of the initial size.
    assert measure_history() - initial_size < initial_size / 5
    assert lookup.find_entry("second").bundle.digest == edited_bundle.digest


def test_recorded_file_is_independent_of_its_source(record_job, tmp_path):
    path = tmp_path / "data"
    path.write_bytes(b"original")
    record_job("job", {"files/data": Blob.from_file(path)})
    path.write_bytes(b"modified")
    assert lookup.find_entry("job").bundle.entries["files/data"].read() == b"original"


def test_file_that_changed_since_it_was_hashed_is_not_recorded(record_job, tmp_path, caplog):
    path = tmp_path / "data"
    path.write_bytes(b"modified")
    stale_blob = replace(Blob.from_file(path), sha256=Blob.from_bytes(b"original").sha256)
    record_job("job", {"files/data": stale_blob})
    assert "changed while" in caplog.text
    assert not index.is_recorded("job")


def test_damaged_object_is_rejected_and_then_stored_again(record_job, history_directory):
    bundle = record_job("first", {"files/a": b"right"})
    (history_directory / "objects" / bundle.entries["files/a"].sha256).write_bytes(b"wrong")
    with pytest.raises(ConfigError, match="damaged"):
        lookup.find_entry("first")
    record_job("second", {"files/a": b"right"})
    assert lookup.find_entry("second").bundle.digest == bundle.digest
