import os
import shutil
import stat
import subprocess

import pytest
from support.jobs import get_job_record
from support.projects import RAYJOB, run_cli

from rayjob import ConfigError
from rayjob.history import index, lookup


def test_submitted_job_is_restored_without_its_project(app, dashboard):
    app.write({"run.sh": "#!/bin/sh\n", "é \n.txt": "", "empty": ""})
    (app / "run.sh").chmod(0o755)
    job = dashboard.submit(app, args=["a b"])
    shutil.rmtree(app.directory)
    entry = lookup.find_entry(job.id[-6:])
    assert entry.bundle.digest == get_job_record(job).get_tag("bundle")
    assert entry.record.plan.spec == dashboard.read_spec(job)
    assert index.is_recorded(job.id, get_job_record(job).nonce)


def test_history_directory_is_private(record_job, history_directory):
    record_job("job", {})
    assert stat.S_IMODE(history_directory.stat().st_mode) == 0o700


@pytest.mark.slow
def test_dry_run_is_not_recorded(app, dashboard):
    assert app.run_cli("submit", "--dry-run", "--address", dashboard.url).exit_code == 0
    assert index.list_entries() == []


@pytest.mark.slow
def test_attaching_to_an_existing_job_is_not_recorded(app, dashboard):
    dashboard.submit(app, submission_id="once")
    attached_job = dashboard.submit(app, submission_id="once")
    assert [entry.id for entry in index.list_entries()] == ["once"]
    assert dashboard.read_spec(attached_job.rerun()).command == ("python", "main.py")


def test_no_secret_header_or_password_is_recorded(app, dashboard, history_directory, monkeypatch):
    monkeypatch.setenv("KEY", "hunter2-1")
    app.write({".env": "LINE=hunter2-2\n", "../key.pem": "hunter2-3"})
    dashboard.submit(
        app,
        address=dashboard.url.replace("//", "//me:hunter2-4@"),
        headers={"X-Key": "hunter2-5"},
        env={"DB": "postgres://me:hunter2-6@db/x"},
        args=["https://me:hunter2-7@host/x"],
        secrets=["KEY"],
        env_file=".env",
        secret_files=["../key.pem"],
    )
    secret_names = lookup.find_latest_entry(None).record.plan.secret_names
    assert set(secret_names) == {"KEY", "LINE", "key.pem"}
    files = [path for path in history_directory.rglob("*") if path.is_file()]
    assert [path for path in files if b"hunter2" in path.read_bytes()] == []


def test_unwritable_history_does_not_fail_the_submit(app, dashboard, history_directory, caplog):
    history_directory.write_text("not a directory")
    assert dashboard.submit(app).id in dashboard.jobs
    assert "cannot record this job for `rerun`" in caplog.text


def test_full_disk_leaves_no_temporary_file(record_job, history_directory, monkeypatch, caplog):
    def raise_disk_full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "replace", raise_disk_full)
    record_job("job", {"files/a": b"a"})
    assert "No space left" in caplog.text
    assert list((history_directory / "objects").iterdir()) == []
    with pytest.raises(ConfigError, match=r"job could not be recorded in .*: No space left"):
        lookup.find_latest_entry(None)


@pytest.mark.slow
def test_rerun_after_a_full_history_disk_names_the_cause(app, dashboard, history_directory):
    history_directory.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", history_directory]
    if not shutil.which("unshare") or subprocess.call(["unshare", "--mount", *mount]):
        pytest.skip("needs the permission to mount a tmpfs in a mount namespace")
    script = f"""
        {" ".join(map(str, mount))}
        "$@" submit --no-wait --address {dashboard.url} --submission-id recorded
        cat /dev/zero >{history_directory}/filler
        "$@" submit --no-wait --address {dashboard.url} --submission-id unrecorded
        "$@" rerun --no-wait
    """
    command = ["unshare", "--mount", "sh", "-c", script, "sh", *RAYJOB]
    result = run_cli(cwd=app.directory, command=command)
    result.assert_failed(2, f"unrecorded could not be recorded in {history_directory}: No space")
    assert "RAYJOB_HISTORY_SIZE" not in result.stderr
