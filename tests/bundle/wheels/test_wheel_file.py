"""The RECORD of a written wheel describes its members."""

import base64
import csv
import hashlib
import io
import zipfile

from support.projects import create_wheel

from rayjob.bundle.wheels import wheel_file


def assert_record_is_valid(content):
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    (record_name,) = (name for name in members if name.endswith(".dist-info/RECORD"))
    rows = csv.reader(members.pop(record_name).decode().splitlines())
    expected = [[record_name, "", ""]]
    for name, data in members.items():
        digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
        expected.append([name, f"sha256={digest}", str(len(data))])
    assert sorted(rows) == sorted(expected)


def test_replacing_members_regenerates_the_record(tmp_path):
    output = io.BytesIO()
    with zipfile.ZipFile(create_wheel(tmp_path, "dep")) as archive:
        wheel_file.replace_members(archive, {"dep/__init__.py": b"", "dep/a,b.py": b"A"}, output)
    assert_record_is_valid(output.getvalue())


def test_rayjob_wheel_has_a_valid_record():
    assert_record_is_valid(wheel_file.pack_rayjob_wheel().content)
