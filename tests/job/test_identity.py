"""Identifying the submitter."""

import os
import pwd

from rayjob.job.identity import get_submitter_id, get_user_name


def test_submitter_id_is_stable():
    assert get_submitter_id() == get_submitter_id()


def test_submitter_id_differs_between_data_directories(monkeypatch, tmp_path):
    original_id = get_submitter_id()
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    assert get_submitter_id() != original_id


def test_user_without_a_name_is_identified_by_uid(monkeypatch):
    for name in ("LOGNAME", "USER", "LNAME", "USERNAME", "SUDO_USER"):
        monkeypatch.delenv(name, raising=False)
    empty_user_database = {}
    monkeypatch.setattr(pwd, "getpwuid", empty_user_database.__getitem__)
    assert get_user_name() == f"uid {os.getuid()}"
