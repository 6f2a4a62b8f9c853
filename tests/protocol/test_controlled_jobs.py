"""The status of a controlled job, for each state of its controller and its attempts."""

import pytest

from rayjob.protocol import codec
from rayjob.protocol.controlled_jobs import JobQueue, find_job, list_jobs
from rayjob.protocol.job_record import ENTRYPOINT, JobRecord
from rayjob.protocol.queue import QueueSpec, QueueState, Sweep

EXPIRED = {"message": "Job supervisor actor failed to start within 900.0 seconds."}
FINAL = {"tags": {"rayjob.final": "true"}}
SWEEP = Sweep({"x": ("a b", "c", "d", "e")}, max_concurrent=1)


def create_controller(status, retries=0, sweep=None, **state):
    metadata = {
        "rayjob.run": "nonce",
        "rayjob.queue": codec.dumps(QueueSpec(retries=retries, sweep=sweep)).decode(),
        "rayjob.queue-state": codec.dumps(QueueState(**state)).decode(),
    }
    return JobRecord("job", status, f"{ENTRYPOINT} train '{{x}}'", metadata=metadata)


def create_attempt(job_id, number, status, message="", tags=None):
    metadata = {"rayjob.run": "nonce", "rayjob.id": job_id, "rayjob.run-id": f"run{number}"}
    metadata |= tags or {}
    return JobRecord(f"{job_id}.attempt{number}", status, ENTRYPOINT, message, metadata=metadata)


def create_finder(*records):
    return {record.id: record for record in records}.get


@pytest.mark.parametrize(
    ("controller_status", "attempts", "expected_status"),
    [
        ("PENDING", [], "PENDING"),
        ("RUNNING", [], "PENDING"),
        ("STOPPED", [], "CANCELLED"),
        ("FAILED", [], "FAILED"),
        ("SUCCEEDED", [], "FAILED"),  # Ray's subreaper flag reports a killed controller so.
        ("RUNNING", [("RUNNING", {})], "RUNNING"),
        ("RUNNING", [("FAILED", {})], "PENDING"),
        ("RUNNING", [("FAILED", FINAL)], "FAILED"),
        ("RUNNING", [("STOPPED", {})], "STOPPED"),
        ("STOPPED", [("FAILED", {})], "STOPPED"),
        ("FAILED", [("FAILED", {})], "FAILED"),
        ("FAILED", [("RUNNING", {})], "RUNNING"),
        ("FAILED", [("SUCCEEDED", {})], "SUCCEEDED"),
        ("RUNNING", [("FAILED", {}), ("SUCCEEDED", {})], "SUCCEEDED"),
        ("RUNNING", [("FAILED", {}), ("FAILED", {})], "FAILED"),
        ("RUNNING", [("FAILED", EXPIRED), ("FAILED", {})], "PENDING"),
        ("RUNNING", [("FAILED", {}), ("FAILED", EXPIRED)], "PENDING"),
    ],
)
def test_status_of_job_with_one_retry(controller_status, attempts, expected_status):
    records = [create_controller(controller_status, retries=1)]
    for number, (status, fields) in enumerate(attempts, start=1):
        records.append(create_attempt("job", number, status, **fields))

    job = find_job(create_finder(*records), "job")
    assert (job.id, job.display_status) == ("job", expected_status)
    assert job.run_id == (f"run{len(attempts)}" if attempts else None)
    assert list_jobs(records) == [job]


def test_attempt_of_an_earlier_job_with_the_same_id_is_ignored():
    old_attempt = create_attempt("job", 1, "SUCCEEDED", tags={"rayjob.run": "older"})
    job = find_job(create_finder(create_controller("RUNNING"), old_attempt), "job")
    assert (job.status, job.attempts) == ("PENDING", ())


def test_sweep_lists_queued_and_stopped_points_but_not_deleted_ones():
    controller = create_controller("RUNNING", sweep=SWEEP, next_index=2, stopped_indexes=(3,))
    find_submission = create_finder(controller, create_attempt("job.1", 1, "RUNNING"))

    points = JobQueue(controller, find_submission).list_points()
    statuses = {point.id: point.display_status for point in points}
    assert statuses == {"job.1": "RUNNING", "job.2": "PENDING", "job.3": "CANCELLED"}
    assert (points[1].command, points[1].parameters) == ("train d", {"x": "d"})
    assert [find_job(find_submission, f"job.{index}") for index in range(5)] == [
        None,
        *points,
        None,
    ]


@pytest.mark.parametrize(
    ("status", "unsuccessful_count", "exit_code"),
    [("SUCCEEDED", 0, 0), ("FAILED", 2, 1), ("SUCCEEDED", 2, 1), ("SUCCEEDED", None, 125)],
)
def test_sweep_succeeds_only_if_its_controller_saw_every_point_succeed(
    status, unsuccessful_count, exit_code
):
    controller = create_controller(status, sweep=SWEEP, unsuccessful_count=unsuccessful_count)
    assert find_job(create_finder(controller), "job").exit_code == exit_code


def test_success_that_the_launcher_did_not_confirm_is_a_failure():
    row = {"submission_id": "job", "status": "SUCCEEDED"}
    records = [
        JobRecord.from_json({**row, "metadata": {"rayjob.exit-status": exit_status}})
        for exit_status in ("unknown", "0")
    ]
    assert [record.exit_code for record in records] == [137, 0]
