"""How `submit --watch` stops a run when the cluster does not respond."""

import threading
from types import SimpleNamespace

from rayjob.cli import watch
from rayjob.errors import ClusterError


def test_failed_stop_request_is_retried_and_reported_once(monkeypatch, capsys):
    requested_ids = []

    def stop_job_by_id(dashboard, job_id, wait):
        requested_ids.append(job_id)
        if len(requested_ids) < 3:
            raise ClusterError("no response", "check the cluster")

    monkeypatch.setattr(watch, "stop_job_by_id", stop_job_by_id)
    monkeypatch.setattr(watch, "_STOP_RETRY_SECONDS", 0)
    watch._request_stop(SimpleNamespace(), "job-1", threading.Event())
    assert requested_ids == ["job-1"] * 3
    assert capsys.readouterr().err.count("cannot stop job-1") == 1
