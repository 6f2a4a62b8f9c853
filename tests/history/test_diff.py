from rayjob.bundle.model import Bundle, Manifest
from rayjob.history.diff import Change, compute_difference
from rayjob.protocol.environment import DistributionFile, Environment, Pin


def create_environment(name, version, sha256="a"):
    wheel = DistributionFile("https://host/x.whl", hashes={"sha256": sha256})
    return Environment(pins=(Pin(name, version, wheels=(wheel,)),))


def create_bundle(environment, **named_environments):
    return Bundle(Manifest("app", "1"), environment, {}, named_environments)


def test_diff_of_two_jobs_shows_command_settings_and_files(app, dashboard):
    app.write({"old.txt": "", "data.bin": b"\0a"})
    first = dashboard.submit(app, env={"A": "1", "SAME": "1"})
    (app / "old.txt").unlink()
    app.write({"main.py": "print('\x1b[2J')", "data.bin": b"\0b"})
    second = dashboard.submit(app, env={"A": "2", "SAME": "1"}, args=["--fast"], num_gpus=1)
    assert app.run_cli("diff", first.id, second.id, "--patch").stdout == (
        "command\n  ~ command  python main.py -> python main.py --fast\n"
        "settings\n  ~ env.A  1 -> 2\n  + num-gpus  1\n"
        "files\n  ~ data.bin\n  ~ main.py\n  - old.txt\n"
        "\nBinary or large files a/data.bin and b/data.bin differ\n"
        "\n--- a/main.py\n+++ b/main.py\n@@ -1 +1 @@\n-print('first')\n+print('\\x1b[2J')\n"
        "\\ No newline at end of file\n\n"
    )


def test_bundle_file_is_compared_with_a_job(app, dashboard):
    job = dashboard.submit(app, env={"A": "2"})
    bundle_path = app.build_bundle().write(app / "dist")
    difference = app.run_cli("diff", bundle_path, job.id, "--json").json
    assert difference["files"] == []
    assert difference["pins"] == []
    assert {"name": "env.A", "a": None, "b": "2"} in difference["settings"]


def test_pin_with_another_version_differs():
    a = create_bundle(create_environment("six", "1"))
    b = create_bundle(create_environment("six", "2"))
    assert compute_difference(a, b).pins == (Change("six", "1", "2"),)


def test_pin_with_the_same_version_and_other_files_differs():
    a = create_bundle(create_environment("torch", "2", sha256="a"))
    b = create_bundle(create_environment("torch", "2", sha256="b"))
    (change,) = compute_difference(a, b).pins
    assert change.a != change.b
    assert change.a.startswith("2 (files ")


def test_pin_of_a_named_environment_is_labelled():
    a = create_bundle(Environment())
    b = create_bundle(Environment(), gpu=create_environment("x", "3"))
    assert compute_difference(a, b).pins == (Change("x (in gpu)", None, "3"),)


def test_bundle_does_not_differ_from_itself():
    bundle = create_bundle(create_environment("six", "1"))
    assert set(vars(compute_difference(bundle, bundle)).values()) == {()}
