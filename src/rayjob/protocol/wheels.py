"""Converts a package that uv has installed back to the members of a wheel.

uv builds an editable wheel only in order to install it, and its cache has no public layout.
"""

from __future__ import annotations

import base64
import csv
import hashlib
import io
import os
import re
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

RecordRow = tuple[str, str, str]

PLACEHOLDER_SHEBANG = b"#!python"
"""Starts each Python script in a wheel, and in the environments of an image."""
_INSTALLER_FILE = re.compile(
    r"[^/]+\.dist-info/(RECORD|INSTALLER|REQUESTED|direct_url\.json|uv_(cache|build)\.json)"
)
# uv uses the second form if the interpreter's path is long or contains a space.
_INSTALLED_SHEBANG = re.compile(rb"#!(?:/bin/sh\n'''exec' )?(.*)(?:\n' ''')?")


class WheelMember(NamedTuple):
    content: bytes | str
    """The bytes, or the path of the installed file that has them."""
    is_executable: bool = False
    recorded_hash: str = ""
    """The hash of an installed file, as RECORD has it."""

    def read(self) -> bytes:
        return self.content if isinstance(self.content, bytes) else Path(self.content).read_bytes()


def read_installed_members(dist_info: Path, prefix: Path, python: Path) -> dict[str, WheelMember]:
    """Return the members, other than RECORD, of the wheel that was installed under `prefix`.

    `python` is the interpreter that it was installed for.
    """
    script_names = _list_generated_scripts(dist_info)
    data_directory = dist_info.with_suffix(".data").name
    members = {}
    with (dist_info / "RECORD").open(encoding="utf-8", newline="") as record:
        hashes = {row[0]: row[1] for row in csv.reader(record) if row}
    site_packages = str(dist_info.parent)
    for name in sorted(hashes):
        path = os.path.normpath(os.path.join(site_packages, name))
        prefix_path = os.path.relpath(path, prefix) if name.startswith(("../", "/")) else None
        if _INSTALLER_FILE.fullmatch(name) or prefix_path in script_names:
            continue
        member = WheelMember(path, os.access(path, os.X_OK), hashes[name])
        if prefix_path and os.path.dirname(prefix_path) == "bin":
            script = WheelMember(restore_shebang(member.read(), python), member.is_executable)
            members[f"{data_directory}/scripts/{os.path.basename(path)}"] = script
        else:
            members[f"{data_directory}/data/{prefix_path}" if prefix_path else name] = member
    return members


def write_wheel(dist_info_name: str, members: Mapping[str, WheelMember], directory: Path) -> Path:
    """Write a reproducible wheel with `members` and a new RECORD, and return its path."""
    metadata = members[f"{dist_info_name}/WHEEL"].read().decode()
    tags = [tag.split("-") for tag in re.findall(r"(?m)^Tag: *(\S+)", metadata)]
    compressed_tag = "-".join(".".join(dict.fromkeys(values)) for values in zip(*tags))
    name, _, version = dist_info_name.removesuffix(".dist-info").rpartition("-")
    path = directory / f"{name.replace('-', '_')}-{version}-{compressed_tag}.whl"

    record_name = f"{dist_info_name}/RECORD"
    rows = []
    with zipfile.ZipFile(path, "w") as archive:
        for name, member in members.items():
            content = member.read()
            rows.append(create_record_row(name, content))
            _write_member(archive, name, content, member.is_executable)
        record = format_record([*rows, (record_name, "", "")])
        _write_member(archive, record_name, record, is_executable=False)
    return path


def create_record_row(name: str, data: bytes) -> RecordRow:
    digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
    return name, f"sha256={digest}", str(len(data))


def format_record(rows: Iterable[RecordRow]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue().encode()


def _list_generated_scripts(dist_info: Path) -> set[str]:
    """Return the paths of the scripts that the installer generates for entry points."""
    if not (dist_info / "entry_points.txt").exists():
        return set()
    from importlib.metadata import PathDistribution

    return {
        f"bin/{entry_point.name}"
        for entry_point in PathDistribution(dist_info).entry_points
        if entry_point.group in ("console_scripts", "gui_scripts")
    }


def _write_member(archive: zipfile.ZipFile, name: str, content: bytes, is_executable: bool) -> None:
    info = zipfile.ZipInfo(name)
    info.external_attr = (0o100755 if is_executable else 0o100644) << 16
    archive.writestr(info, content)


def restore_shebang(script: bytes, python: Path) -> bytes:
    """Replace the path of the environment's Python with the placeholder that a wheel has."""
    match = _INSTALLED_SHEBANG.match(script)
    if match and os.fsencode(f"{python.parents[1].name}/bin/python") in match[1]:
        return PLACEHOLDER_SHEBANG + script[match.end() :]
    return script
