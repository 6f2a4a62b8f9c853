"""Reads and writes wheel files, including a wheel of the running rayjob."""

import hashlib
import io
import os
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import IO

from rayjob.bundle.blob import get_member_mode, write_member
from rayjob.protocol.wheels import create_record_row, format_record

PACKAGE_DIRECTORY = Path(__file__).parents[2]
"""The directory of the running `rayjob` package."""


@dataclass(frozen=True)
class PackedWheel:
    filename: str
    content: bytes


def read_wheel_metadata(path: Path) -> bytes | None:
    with zipfile.ZipFile(path) as archive:
        for name in archive.namelist():
            if name.endswith(".dist-info/METADATA") and name.count("/") == 1:
                return archive.read(name)
    return None


def copy_archive(
    archive: zipfile.ZipFile, members: Mapping[str, bytes | None], file: IO[bytes]
) -> None:
    """Write a zip of `members` to `file`, regenerating RECORD if `archive` is a wheel.

    A member whose value is None keeps the content that it has in `archive`.
    """
    is_wheel = str(archive.filename).endswith(".whl")
    record_names = [name for name in members if is_wheel and _is_record(name)]
    modes = {info.filename: get_member_mode(info) for info in archive.infolist()}
    rows = []
    with zipfile.ZipFile(file, "w") as output:
        for name, content in members.items():
            if name in record_names:
                continue
            data = archive.read(name) if content is None else content
            write_member(output, name, [data], len(data), modes.get(name, 0o644))
            if is_wheel:
                rows.append(create_record_row(name, data))
        for name in record_names:
            rows.append((name, "", ""))
            record = format_record(rows)
            write_member(output, name, [record], len(record))


def replace_members(
    archive: zipfile.ZipFile, changes: Mapping[str, bytes], file: IO[bytes]
) -> None:
    """Write a copy of `archive` to `file`, with the members in `changes` replaced or added."""
    unchanged = {info.filename: None for info in archive.infolist() if not info.is_dir()}
    copy_archive(archive, {**unchanged, **changes}, file)


@cache
def pack_rayjob_wheel() -> PackedWheel:
    """Pack the installed rayjob as a wheel, for projects and builds that require it.

    No index has rayjob, and the source that it was installed from may have changed or been deleted.
    """
    from importlib import metadata

    distribution = metadata.distribution("rayjob")
    dist_info = f"rayjob-{distribution.version}.dist-info"
    members = {
        path.relative_to(PACKAGE_DIRECTORY.parent).as_posix(): path.read_bytes()
        for path in _list_rayjob_files()
    }
    for name in ("METADATA", "entry_points.txt"):
        members[f"{dist_info}/{name}"] = (distribution.read_text(name) or "").encode()
    rows = [create_record_row(name, data) for name, data in members.items()]

    # uv does not reinstall a wheel whose content changed under the same filename, so the build tag
    # is a hash of the content. A build tag must start with a digit.
    build_tag = "0" + hashlib.sha256(format_record(rows)).hexdigest()[:8]
    wheel_metadata = (
        "Wheel-Version: 1.0\nGenerator: rayjob\nRoot-Is-Purelib: true\n"
        f"Build: {build_tag}\nTag: py3-none-any\n"
    ).encode()
    members[f"{dist_info}/WHEEL"] = wheel_metadata
    rows.append(create_record_row(f"{dist_info}/WHEEL", wheel_metadata))
    rows.append((f"{dist_info}/RECORD", "", ""))
    members[f"{dist_info}/RECORD"] = format_record(rows)

    filename = f"rayjob-{distribution.version}-{build_tag}-py3-none-any.whl"
    return PackedWheel(filename, _compress_members(members))


def write_rayjob_wheel(directory: Path) -> Path:
    """Write a wheel of the installed rayjob into `directory`, and return its path."""
    wheel = pack_rayjob_wheel()
    path = directory / wheel.filename
    path.write_bytes(wheel.content)
    return path


def create_rayjob_index(directory: Path) -> dict[str, str]:
    """Create an index of only the installed rayjob; return variables that make uv try it first."""
    package_directory = directory / "rayjob"
    package_directory.mkdir(parents=True, exist_ok=True)
    wheel = write_rayjob_wheel(package_directory)
    (package_directory / "index.html").write_text(f'<a href="{wheel.as_uri()}">{wheel.name}</a>')
    return {"UV_INDEX": f"{directory.as_uri()} {os.environ.get('UV_INDEX', '')}".strip()}


def _is_record(name: str) -> bool:
    directory, _, filename = name.partition("/")
    return directory.endswith(".dist-info") and filename == "RECORD"


def _compress_members(members: Mapping[str, bytes]) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, data in members.items():
            info = zipfile.ZipInfo(name)
            info.external_attr = 0o100644 << 16
            archive.writestr(info, data, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def _list_rayjob_files() -> list[Path]:
    return sorted(
        path
        for path in PACKAGE_DIRECTORY.rglob("*")
        if "__pycache__" not in path.parts and not path.name.startswith(".") and path.is_file()
    )
