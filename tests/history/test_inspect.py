from dataclasses import replace

from support.jobs import get_job_record

from rayjob.protocol.environment import Environment, Pin


def test_inspect_shows_the_command_and_settings_of_a_job(app, dashboard):
    job = dashboard.submit(app, env={"A": "\x1b"}, args=["--fast"])
    output = app.run_cli("inspect").stdout
    for expected in (f"job {job.id}", "python main.py --fast", 'env.A = "\\u001b"', "B  main.py"):
        assert expected in output
    report = app.run_cli("inspect", job.id[-6:], "--json").json
    assert report["digest"] == get_job_record(job).get_tag("bundle")
    assert report["submitted"]["settings"] == {"env": {"A": "\x1b"}}


def test_inspect_shows_the_named_environments_of_a_bundle(app):
    environments = {"gpu": Environment(pins=(Pin("torch", "2.0"),))}
    bundle_path = replace(app.build_bundle(), environments=environments).write(app / "dist")
    output = app.run_cli("inspect", bundle_path).stdout
    assert "locked packages of the environment gpu (1)\n  torch==2.0\n" in output
    report = app.run_cli("inspect", bundle_path, "--json").json
    assert report["environments"]["gpu"]["pins"] == [
        {"name": "torch", "version": "2.0", "marker": None, "carried": False}
    ]
