"""The history in an object store, tested with an S3 server."""

import subprocess
import sys
from random import Random

import boto3
import pytest
from support.clusters import is_listening, wait_until
from support.jobs import get_job_record
from support.projects import Project

from rayjob import ConfigError
from rayjob.cluster import watchdog
from rayjob.cluster.local import iter_free_ports
from rayjob.history import lookup
from rayjob.job import uploads

pytestmark = pytest.mark.slow
STORE_URL = "s3://bucket/team"


@pytest.fixture
def bucket(monkeypatch):
    port = next(iter_free_ports())
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    server = watchdog.start_process(command, subprocess.DEVNULL)
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{port}")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "test")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "test")
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    wait_until(lambda: is_listening(port))
    bucket = boto3.resource("s3").Bucket("bucket")
    bucket.create()
    yield bucket
    watchdog.stop_process(server)


def test_teammate_reruns_a_job_from_its_uploads_in_the_store(
    bucket, dashboard, tmp_path, monkeypatch
):
    monkeypatch.setattr(uploads, "MAX_UPLOAD_BYTES", 300_000)
    monkeypatch.setenv("KEY", "hunter2")
    clusters = {"prod": {"address": dashboard.url, "store": STORE_URL}}
    app = Project(tmp_path / "app", backend="uv_build", entrypoint="true", clusters=clusters)
    app.write({"data.bin": Random(0).randbytes(10**6)}).lock()
    job = dashboard.submit(app, cluster="prod", secrets=["KEY"], env={"A": "1"})
    history_objects = bucket.objects.filter(Prefix="team/history/")
    assert 0 < sum(item.size for item in history_objects) < 50_000

    teammate_app = Project(tmp_path / "teammate", name="app", clusters=clusters)
    teammate_env = {
        "RAYJOB_HISTORY_DIR": str(tmp_path / "teammate-history"),
        "XDG_DATA_HOME": str(tmp_path / "teammate-data"),
    }
    teammate_app.run_cli("rerun", env=teammate_env).assert_failed(2, "no job of app")
    result = teammate_app.run_cli("rerun", job.id[-6:], "--no-wait", env=teammate_env).ok
    metadata = dashboard.jobs[result.stdout.strip()]["metadata"]
    assert metadata["rayjob.bundle"] == get_job_record(job).get_tag("bundle")
    assert metadata["rayjob.env.A"] == "1"

    bucket.objects.filter(Prefix="team/rayjob_data_").delete()
    monkeypatch.setenv("RAYJOB_HISTORY_DIR", str(tmp_path / "empty-history"))
    with pytest.raises(ConfigError, match="incomplete or damaged in s3://bucket/team"):
        lookup.find_entry(job.id, lambda: [STORE_URL])
