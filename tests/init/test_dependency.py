"""The URL by which a project requires rayjob."""

import json

import pytest

from rayjob.init.dependency import get_remote_install_url

GIT = {"vcs_info": {"vcs": "git", "commit_id": "abc", "requested_revision": "main"}}


@pytest.mark.parametrize(
    ("direct_url", "expected"),
    [
        ({"url": "https://me:hunter2@host/r.whl"}, "https://host/r.whl"),
        ({"url": "ssh://git@host/r", **GIT}, "git+ssh://git@host/r@abc"),
        ({"url": "https://h/r", "subdirectory": "s", **GIT}, "git+https://h/r@abc#subdirectory=s"),
        ({"url": "file:///home/me/rayjob", **GIT}, None),
        ({"url": "file:///home/me/rayjob", "dir_info": {}}, None),
        ({}, None),
    ],
)
def test_remote_install_url_is_read_from_direct_url(tmp_path, monkeypatch, direct_url, expected):
    dist_info = tmp_path / "rayjob-1.dist-info"
    dist_info.mkdir()
    (dist_info / "METADATA").write_text("Name: rayjob\nVersion: 1\n")
    (dist_info / "direct_url.json").write_text(json.dumps(direct_url))
    monkeypatch.syspath_prepend(tmp_path)
    assert get_remote_install_url() == expected
