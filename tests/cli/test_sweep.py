"""What is printed about a sweep's points."""

import json
from dataclasses import replace

from rayjob.cli.job_list import format_points
from rayjob.cli.sweep import display_points
from rayjob.job.local_sweeps import SavedSweeps
from rayjob.job.metrics import Measurement
from rayjob.protocol.job_record import JobRecord

SWEEP = JobRecord("sweep", "RUNNING")


def create_point(index, status, attempt_count=1, **parameters):
    metadata = {"rayjob.parameters": json.dumps(parameters or {"x": f"v{index}"})}
    point = JobRecord(f"sweep.{index}", status, driver_exit_code=3, metadata=metadata)
    point = replace(point, ended=index + 1 if point.is_finished else None)
    return replace(point, attempts=(point,) * attempt_count)


def test_pipe_gets_a_bounded_summary_and_then_only_changes(capsys):
    points = [create_point(index, "SUCCEEDED") for index in range(1000)]
    points[5] = create_point(5, "FAILED")
    points += [create_point(1000, "RUNNING"), create_point(1001, "PENDING", attempt_count=0)]
    with display_points(SavedSweeps()) as show_points:
        show_points(SWEEP, points)
        lines = [" ".join(line.split()) for line in capsys.readouterr().err.splitlines()]
        assert len(lines) == 13
        assert lines[0] == "failed sweep.5 x=v5 6.0s, exit code 3"
        assert lines[-2].startswith("running sweep.1000 ")
        assert lines[-1] == "points 999 succeeded, 1 failed, 1 running, 1 queued, of 1,002"

        show_points(SWEEP, points)
        assert capsys.readouterr().err == ""

        points[1000] = create_point(1000, "SUCCEEDED")
        show_points(SWEEP, points)
        labels = [line.split()[0] for line in capsys.readouterr().err.splitlines()]
        assert labels == ["succeeded", "points"]


def test_parameters_are_columns_of_text_that_replace_no_other_column():
    points = [
        create_point(0, "SUCCEEDED", ID="a", loss="\x1b[2J"),
        create_point(1, "FAILED", seed="7"),
    ]
    ranking = [Measurement(points[0], 0.25), Measurement(points[1], None, "no file")]
    assert format_points(points, 0, ranking).splitlines() == [
        "ID       STATUS     METRIC  TIME  {ID}  loss     seed  NOTE",
        "sweep.0  SUCCEEDED  0.25    1.0s  a     \\x1b[2J",
        "sweep.1  FAILED     -       2.0s                 7     no file",
    ]


def test_attempt_that_ray_expired_is_not_counted(capsys):
    message = "Job supervisor actor failed to start within 900.0 seconds."
    expired = JobRecord("sweep.0", "FAILED", message=message)
    succeeded = create_point(0, "SUCCEEDED")
    waiting = replace(create_point(1, "PENDING"), waiting_for="its next attempt")
    points = [
        replace(succeeded, attempts=(expired, *succeeded.attempts)),
        replace(waiting, attempts=(expired,)),
    ]
    assert format_points(points, 0).splitlines() == [
        "ID       STATUS     TIME  x",
        "sweep.0  SUCCEEDED  1.0s  v0",
        "sweep.1  PENDING          v1",
    ]
    with display_points(SavedSweeps()) as show_points:
        show_points(SWEEP, points)
    lines = [" ".join(line.split()) for line in capsys.readouterr().err.splitlines()]
    assert lines == ["succeeded sweep.0 x=v0 1.0s", "points 1 succeeded, 1 queued, of 2"]
