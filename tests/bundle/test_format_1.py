"""Bundles in format 1, which record no cluster and were built without redaction."""

import hashlib
import io
import json
import zipfile

import pytest
import tomli_w
from support.projects import REPOSITORY, create_wheel

from rayjob import Bundle, ConfigError
from rayjob.bundle.submit_config import load_submit_config
from rayjob.config.loader import Request

PASSWORD = "correct-horse"
PRIVATE_URL = f"https://user:{PASSWORD}@host.example"
CLUSTERS = {
    "staging": {"address": "staging:8265", "env": {"DB": "staging"}},
    "prod": {"address": "prod:8265", "env": {"DB": "prod"}},
    "gpu": {"address": "gpu:8265", "extras": ["gpu"]},
    "arm": {"address": "arm:8265", "python-platform": "aarch64-manylinux_2_28"},
    "private": {"address": "private:8265", "env": {"DB": PRIVATE_URL, "A": "1"}, "secrets": ["B"]},
}


@pytest.fixture
def open_bundle(tmp_path, monkeypatch):
    """Return a function that opens a format 1 bundle that was built for one of `CLUSTERS`."""
    monkeypatch.chdir(tmp_path)

    def open_for_cluster(name, clusters=CLUSTERS, files=None, **manifest_values):
        with zipfile.ZipFile(REPOSITORY / "tests/data/format-1.rayjob") as archive:
            members = {member: archive.read(member) for member in archive.namelist()}
        manifest = json.loads(members.pop("manifest.json"))
        table = CLUSTERS[name]
        cluster_run = {key: table[key] for key in ("env", "secrets") if key in table}
        pyproject = tomli_w.dumps({"tool": {"rayjob": {"clusters": clusters}}})
        members |= {"files/pyproject.toml": pyproject.encode(), **(files or {})}
        entries = {
            member: {"sha256": hashlib.sha256(data).hexdigest(), "executable": False}
            for member, data in members.items()
        }
        manifest |= {"cluster_run": cluster_run, "entries": entries, **manifest_values}
        with zipfile.ZipFile(tmp_path / "old.rayjob", "w") as archive:
            for member, data in {"manifest.json": json.dumps(manifest), **members}.items():
                archive.writestr(member, data)
        return Bundle.open(tmp_path / "old.rayjob")

    return open_for_cluster


def load_settings(bundle, **request_fields):
    return load_submit_config(Request(**request_fields), bundle).settings


def test_cluster_settings_apply_to_the_cluster_that_has_them(open_bundle, caplog):
    settings = load_settings(open_bundle("staging"), cluster="staging", address="localhost:8265")
    assert settings.env == {"DB": "staging"}
    assert caplog.messages == []


def test_cluster_settings_do_not_apply_to_an_address(open_bundle, caplog):
    assert load_settings(open_bundle("staging"), address="localhost:8265").env == {}
    assert "not applied. If this is that cluster, pass --cluster staging" in caplog.text


@pytest.mark.parametrize("cluster", ["prod", "undefined"])
def test_another_cluster_name_is_rejected(open_bundle, cluster):
    with pytest.raises(ConfigError, match=f"cluster staging, but --cluster names {cluster}"):
        load_settings(open_bundle("staging"), cluster=cluster, address="localhost:8265")


def test_cluster_name_that_cannot_be_verified_is_rejected(open_bundle):
    with pytest.raises(ConfigError, match="an unknown cluster"):
        load_settings(open_bundle("staging", {}), cluster="staging", address="localhost:8265")


def test_cluster_of_the_workspace_root_is_verified(open_bundle):
    member = tomli_w.dumps({"tool": {"rayjob": {"clusters": {"staging": {"num-gpus": 1}}}}})
    bundle = open_bundle(
        "staging",
        files={"files/member/pyproject.toml": member.encode()},
        workdir="member/",
        cluster_run={"env": {"DB": "staging"}, "num-gpus": 1},
    )
    assert load_settings(bundle, cluster="staging", address="localhost:8265").num_gpus == 1


def test_local_table_replaces_the_stored_cluster_settings(open_bundle, project):
    app = project(clusters=CLUSTERS)
    settings = load_settings(open_bundle("staging"), project=app.directory, cluster="prod")
    assert settings.env == {"DB": "prod"}


def test_cluster_that_requires_an_extra_is_rejected(open_bundle, project):
    app = project(clusters=CLUSTERS)
    with pytest.raises(ConfigError, match="the cluster gpu requires `extras`"):
        load_settings(open_bundle("staging"), project=app.directory, cluster="gpu")


def test_cluster_with_a_portable_setting_is_accepted_with_a_warning(open_bundle, project, caplog):
    app = project(clusters=CLUSTERS)
    load_settings(open_bundle("arm"), project=app.directory, cluster="arm")
    assert "arm's `python-platform`" in caplog.text


def test_variable_with_a_password_becomes_a_secret(open_bundle):
    settings = load_settings(open_bundle("private"), cluster="private", address="localhost:8265")
    assert settings.env == {"A": "1"}
    assert settings.secrets == ["B", "DB"]


def test_password_is_in_no_part_of_the_opened_bundle(open_bundle, tmp_path):
    wheel = create_wheel(tmp_path, "sample", requires=[f"lib @ {PRIVATE_URL}/lib.zip"])
    wheel_path = f"wheels/{wheel.name}"
    bundle = open_bundle(
        "private",
        files={wheel_path: wheel.read_bytes()},
        run={"env": {"A": PRIVATE_URL}},
        jobs={"train": {"entrypoint": f"fetch {PRIVATE_URL}"}},
        build_settings={"index-url": PRIVATE_URL},
    )
    assert PASSWORD.encode() not in bundle.write(tmp_path / "copy").read_bytes()
    with zipfile.ZipFile(io.BytesIO(bundle.entries[wheel_path].read())) as archive:
        metadata = archive.read("sample-1.0.dist-info/METADATA").decode()
    assert "lib @ https://host.example/lib.zip" in metadata
