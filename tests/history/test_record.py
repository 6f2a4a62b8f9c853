"""Compatibility of the stored format. tests/test_stored_data.py checks each field."""

import shutil
from dataclasses import replace

import pytest
from support.projects import REPOSITORY

from rayjob import ConfigError
from rayjob.config.loader import Request
from rayjob.history import index, lookup, rerun
from rayjob.history.record import RecordedLayer


@pytest.fixture
def format_1_history(history_directory):
    shutil.unpack_archive(REPOSITORY / "tests/data/history-1.zip", history_directory)


@pytest.fixture
def newer_format_history(format_1_history):
    (index_entry,) = index.list_entries()
    record = index_entry.path.read_bytes()
    index_entry.path.write_bytes(record.replace(b'"format": 1', b'"format": 99'))


def test_format_1_bundle_is_restored(format_1_history):
    entry = lookup.find_entry("format-1")
    assert entry.bundle.digest == entry.record.plan.metadata["rayjob.bundle"]
    assert entry.bundle.entries["files/src/app/m7.py"].read().startswith(b"NUMBER = 7\n")


def test_format_1_settings_are_restored(format_1_history, tmp_path):
    entry = lookup.find_entry("format-1")
    config = rerun.create_rerun_request(entry, Request(project=tmp_path)).config
    assert config.settings.command == ["python", "-m", "app", "--fast"]
    assert config.settings.env == {"A": "project", "B": "cluster", "C": "job", "D": "flags"}
    assert config.cluster.name == "prod"
    assert config.job == "train"


def test_newer_format_is_rejected(newer_format_history):
    with pytest.raises(ConfigError, match="newer history format 99"):
        lookup.find_entry("format-1")


def test_newer_format_prevents_eviction(
    newer_format_history, record_job, history_directory, monkeypatch
):
    original_paths = set(history_directory.rglob("*"))
    monkeypatch.setenv("RAYJOB_HISTORY_SIZE", "1kB")
    record_job("later", {})
    assert original_paths < set(history_directory.rglob("*"))


def test_ambiguous_password_in_a_variable_is_not_recorded(format_1_history):
    layer = RecordedLayer("project", {"env": {"API": "https://me:1234/hunter2@host/x"}})
    record = replace(lookup.find_entry("format-1").record, layers=(layer,))
    assert b"hunter2" not in record.dumps()
