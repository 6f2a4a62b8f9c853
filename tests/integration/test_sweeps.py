"""Following, ranking and pulling a sweep, through the CLI and the API."""

import os
import signal

import pytest
from support.clusters import find_processes
from support.terminals import open_terminal

import rayjob

pytestmark = pytest.mark.slow

WRITE_METRIC = """
    if sys.argv[1] == "crash": raise ValueError("diverged")
    open("metrics.json", "w").write('{"test": {"loss": %s}}' % sys.argv[1])
    open("model", "w").write(sys.argv[1])
"""


@pytest.fixture
def connection_flags(ray, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", ray.env["RAY_AUTH_TOKEN"])
    return ["--address", ray.url]


def test_followed_sweep_reports_its_failure_and_is_ranked_and_pulled(job, ray, connection_flags):
    app = job(WRITE_METRIC, outputs=["model"])
    command = ["python", "main.py", "{x}"]
    result = app.submit(ray, "--sweep", "x=10,crash,NaN,9", "--json", "--", *command)
    result.assert_failed(1, ".1 (x=crash)\n", "ValueError: diverged", "3 succeeded, 1 failed, of 4")
    sweep_id = result.json["id"]
    assert f"rayjob rerun {sweep_id[-6:]} --resume --address" in result.stderr
    assert [(point["parameters"]["x"], point["exit_code"]) for point in result.json["points"]] == [
        ("10", 0),
        ("crash", 1),
        ("NaN", 0),
        ("9", 0),
    ]

    def list_jobs(*arguments):
        return app.run_cli("list", *connection_flags, *arguments)

    flags = ["--sweep", sweep_id[-6:], "--metric", "metrics.json:test.loss"]
    assert [(point["value"], point["reason"]) for point in list_jobs(*flags, "--json").json] == [
        (9, ""),
        (10, ""),
        (None, "it wrote no metrics.json"),
        (None, "test.loss is NaN"),
    ]
    assert list_jobs(*flags, "--highest", "--best").ok.stdout == f"{sweep_id}.0\n"
    list_jobs(*flags[:-1], "metrics.json:loss", "--best").assert_failed(2, "no loss, only test")
    assert list_jobs().ok.stdout.count(sweep_id) == 1
    assert not (app / "rayjob-runs").exists()

    assert app.run_cli("pull", sweep_id, "model", "-o", "all", *connection_flags).ok
    models = {path.parent.name: path.read_text() for path in app.directory.glob("all/*/model")}
    assert models == {f"{sweep_id}.0": "10", f"{sweep_id}.2": "NaN", f"{sweep_id}.3": "9"}

    with rayjob.connect(address=ray.url) as cluster:
        (sweep,) = [each for each in cluster.jobs() if each.id == sweep_id]
        assert sweep.best("metrics.json:test.loss").parameters == {"x": "9"}
        paths = [f"{sweep_id}.{index}/metrics.json" for index in (0, 2, 3)]
        assert [file.path for file in sweep.files("*.json")] == paths
        assert sweep.pull("*.json", to=app / "all").fetched == paths

        resumed = sweep.rerun(resume=True, after=sweep.points()[0], project=app.directory)
        assert [point.parameters for point in resumed.points()] == [{"x": "crash"}]
        assert resumed.stop() == "STOPPED"
        assert resumed.wait().exit_code == 143


def test_wait_detaches_on_ctrl_c_and_outlasts_a_killed_controller(
    job, ray, connection_flags, tmp_path
):
    app = job("while not os.path.exists(sys.argv[1]): time.sleep(0.1)")
    arguments = [str(tmp_path / "release"), "{x}"]
    options = {"project": app.directory, "address": ray.url, "max_concurrent": 1}
    with rayjob.submit_sweep(parameters={"x": range(5000)}, args=arguments, **options) as sweep:
        with open_terminal(app, ray, "wait", sweep.id) as terminal:
            terminal.expect("1 running, 4,999 queued, of 5,000")
            terminal.send_keys("\x03", "detached")
            assert terminal.wait_for_exit() == 130
        with pytest.raises(TimeoutError):
            sweep.wait(timeout=0.1)
        with pytest.raises(rayjob.ConfigError, match="has not finished"):
            sweep.best("metrics.json:loss")

        with open_terminal(app, ray, "logs", "-f", sweep.id) as terminal:
            terminal.expect("1 running")
            (controller_pid,) = find_processes(f"{tmp_path}/release {{x}}")
            os.kill(controller_pid, signal.SIGKILL)
            terminal.expect("the controller has died")
            (tmp_path / "release").touch()
            terminal.expect("1 succeeded, 4,999 never ran")
            terminal.expect("--resume")
            assert terminal.wait_for_exit() == 125
