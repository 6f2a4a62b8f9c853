"""Reading and writing `.rayjob` files."""

import io
import json
import random
import zipfile

import pytest
from support.projects import REPOSITORY

from rayjob import Bundle, ConfigError
from rayjob.progress import format_size

FORMAT_1_PATH = REPOSITORY / "tests/data/format-1.rayjob"
FORMAT_2_PATH = REPOSITORY / "tests/data/format-2.rayjob"
LOCAL_HEADER_SIGNATURE = b"PK\x03\x04"
CENTRAL_DIRECTORY_SIGNATURE = b"PK\x01\x02"


@pytest.fixture(scope="module")
def app(shared_project):
    return shared_project(deps=["six==1.15.0"], backend="uv_build", files={"data.txt": "content"})


@pytest.fixture(scope="module")
def bundle_path(app):
    return app.build_bundle().write(app / "dist")


def rewrite_archive(data, edit):
    """Return the archive `data` after `edit(members, manifest)` has modified it."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    manifest = json.loads(members["manifest.json"])
    edit(members, manifest)
    members["manifest.json"] = json.dumps(manifest)
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def update_manifest(data, **values):
    return rewrite_archive(data, lambda _, manifest: manifest.update(values))


def remove_member(members, manifest):
    del members["files/data.txt"]


def move_member_outside(members, manifest):
    members["files/../../x"] = members.pop("files/data.txt")
    manifest["entries"]["files/../../x"] = manifest["entries"].pop("files/data.txt")


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda data: data[:-100], "truncated"),
        (lambda data: b"text", "not a bundle"),
        (lambda data: data.replace(b"content", b"CONTENT"), "data.txt does not have the hash"),
        (lambda data: update_manifest(data, format=99), "newer bundle format 99"),
        (lambda data: update_manifest(data, workdir="/etc"), "escapes"),
        (lambda data: rewrite_archive(data, remove_member), "data.txt"),
        (lambda data: rewrite_archive(data, move_member_outside), "escapes"),
    ],
    ids=["truncated", "text", "hash", "format", "workdir", "missing member", "member path"],
)
def test_open_rejects_invalid_bundle(bundle_path, tmp_path, corrupt, message):
    path = tmp_path / "invalid.rayjob"
    path.write_bytes(corrupt(bundle_path.read_bytes()))
    with pytest.raises(ConfigError, match=message):
        Bundle.open(path)


def test_corrupt_byte_raises_config_error_or_has_no_effect(tmp_path):
    original = FORMAT_2_PATH.read_bytes()
    digest = Bundle.open(FORMAT_2_PATH).digest
    last_member = original.rindex(LOCAL_HEADER_SIGNATURE)
    central_directory = original.index(CENTRAL_DIRECTORY_SIGNATURE, last_member)
    rng = random.Random(1)
    offsets = rng.sample(range(central_directory), 100)
    offsets += range(central_directory, len(original), 2)

    path = tmp_path / "corrupt.rayjob"
    rejected_count = 0
    for offset in offsets:
        data = bytearray(original)
        data[offset] = rng.randrange(256)
        path.write_bytes(data)
        try:
            assert Bundle.open(path).digest == digest
        except ConfigError:
            rejected_count += 1
    assert rejected_count > 100


def test_opened_bundle_has_digest_of_built_bundle(app, bundle_path):
    assert Bundle.open(bundle_path).digest == app.build_bundle().digest


def test_inspect_lists_pins_wheels_and_files(app, bundle_path):
    output = app.run_cli("inspect", bundle_path).stdout
    assert "six==1.15.0" in output
    assert "app-1.0-py3-none-any.whl" in output
    assert "7 B  data.txt" in output


def test_inspect_json_has_file_sizes(app, bundle_path):
    assert app.run_cli("inspect", bundle_path, "--json").json["files"]["data.txt"] == 7


@pytest.mark.slow
def test_inspect_prints_archive_size_and_escapes_control_characters(project):
    app = project(deps=["six"], files={"\x1b[2Jé\n.txt": ""}).lock()
    path = app.build_bundle().write(app / "dist")
    output = app.run_cli("inspect", path).stdout
    assert output.startswith(f"app 1.0, {format_size(path.stat().st_size)}\n")
    assert r"0 B  \x1b[2Jé\n.txt" in output


def test_format_1_has_regular_wheel_and_no_import_paths():
    environment = Bundle.open(FORMAT_1_PATH).environment
    assert environment.packages[0].wheel == "wheels/sample-1.0-py3-none-any.whl"
    assert environment.import_paths == ()


def test_format_2_has_editable_wheel_and_import_paths():
    environment = Bundle.open(FORMAT_2_PATH).environment
    assert environment.packages[0].editable == "editable/sample-1.0-py3-none-any.whl"
    assert environment.import_paths == ("src/",)


def test_format_1_has_same_run_settings_as_format_2():
    expected = Bundle.open(FORMAT_2_PATH).settings.run_settings
    assert Bundle.open(FORMAT_1_PATH).settings.run_settings == expected


@pytest.mark.parametrize("path", [FORMAT_1_PATH, FORMAT_2_PATH], ids=lambda path: path.stem)
def test_bundle_of_each_format_runs(tmp_path, node, path):
    assert node.run_job(tmp_path, bundle=Bundle.open(path)).ok.stdout == "sample shipped\n"


@pytest.mark.slow
def test_format_1_bundle_runs_on_node_without_uv(project, ray):
    assert project().submit(ray, "--bundle", FORMAT_1_PATH).ok.stdout == "sample shipped\n"
