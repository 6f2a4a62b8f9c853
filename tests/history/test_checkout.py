import os
import shutil

import pytest
from support.projects import UV, Project, create_wheel, run_command

import rayjob
from rayjob import ConfigError
from rayjob.history.checkout import VENDORED_DIRECTORY, create_checkout
from rayjob.history.lookup import find_entry


def run_checkout(checkout):
    """Run the suggested command, and return the first line of its output."""
    return run_command(UV, *checkout.command[1:], cwd=checkout.folder).splitlines()[0]


@pytest.mark.slow
def test_checkout_runs_with_the_jobs_extra_packages(app, dashboard, tmp_path):
    wheel = create_wheel(tmp_path, "extra", "3.0")
    app.write({"main.py": "import extra; print(extra.VERSION)", "run.sh": ""})
    (app / "run.sh").chmod(0o755)
    job = dashboard.submit(app, packages=[str(wheel)])
    shutil.rmtree(app.directory)
    wheel.unlink()
    checkout = create_checkout(find_entry(job.id), tmp_path / "out")
    assert checkout.missing == ()
    assert run_checkout(checkout) == "3.0"
    assert os.access(tmp_path / "out/run.sh", os.X_OK)


@pytest.mark.slow
def test_checkout_of_a_prebuilt_bundle_has_its_extras(project, dashboard, tmp_path):
    app = project(entrypoint="true")
    with (app / "pyproject.toml").open("a") as file:
        file.write('\n[project.optional-dependencies]\ngpu = ["six"]\ncpu = ["six"]\n')
    bundle = rayjob.build(project=app.lock().directory, extras=["gpu"])
    checkout = create_checkout(
        find_entry(dashboard.submit(app, bundle=bundle).id), tmp_path / "out"
    )
    assert checkout.command == ("uv", "run", "--extra=gpu", "true")
    assert checkout.missing == ()


@pytest.mark.slow
def test_checkout_of_a_workspace_member_has_the_workspace_lock(dashboard, tmp_path):
    uv = {"workspace": {"members": ["libs/*"]}, "sources": {"lib": {"workspace": True}}}
    root = Project(tmp_path / "root", uv=uv)
    for name in ("lib", "unused"):
        Project(root / f"libs/{name}", backend="hatchling")
    files = {"main.py": "import lib; print(lib.NAME)"}
    app = Project(root / "libs/app", deps=["lib"], files=files, entrypoint="python main.py")
    root.lock()
    job = dashboard.submit(app).rerun()
    shutil.rmtree(root.directory)
    checkout = create_checkout(find_entry(job.id), tmp_path / "out")
    assert checkout.missing == ()
    assert run_checkout(checkout) == "lib"


@pytest.mark.slow
def test_missing_source_is_reported_and_its_wheel_unpacked(dashboard, tmp_path):
    app = Project(tmp_path / "app", backend="uv_build", entrypoint="true").lock()
    app.update_settings(editable=False, project_files=False)
    result = app.run_cli("checkout", dashboard.submit(app).id, tmp_path / "out")
    assert "the source of app, which ran as a wheel" in result.ok.stderr
    assert len(list((tmp_path / "out" / VENDORED_DIRECTORY).rglob("app-1.0*.whl"))) == 1


@pytest.mark.slow
def test_checkout_has_path_dependencies_and_symbolic_links(dashboard, tmp_path):
    Project(tmp_path / "lib", backend="uv_build")
    uv = {"sources": {"lib": {"path": "../lib"}}}
    files = {"v2/main.py": "import lib; print(lib.NAME)"}
    app = Project(tmp_path / "app", deps=["lib"], uv=uv, files=files, entrypoint="python main.py")
    (app / "main.py").symlink_to("v2/main.py")
    checkout = create_checkout(find_entry(dashboard.submit(app.lock()).id), tmp_path / "out")
    assert (checkout.folder / "main.py").is_symlink()
    assert not checkout.missing
    assert run_checkout(checkout) == "lib"


@pytest.mark.slow
def test_checkout_of_a_script_uses_the_versions_that_ran(dashboard, tmp_path, index):
    index.add_wheel("tool", "1.0")
    header = f"dependencies = ['tool']\n# tool.uv.index = [{{url = '{index.simple_url}'}}]"
    source = f"# /// script\n# {header}\n# ///\nimport tool; print(tool.VERSION)\n"
    (tmp_path / "job.py").write_text(source)
    job = rayjob.submit("job.py", project=tmp_path, address=dashboard.url)
    index.add_wheel("tool", "2.0")
    assert run_checkout(create_checkout(find_entry(job.id), tmp_path / "out")) == "1.0"


@pytest.mark.parametrize("target", ["existing", "existing/main.py"], ids=["directory", "file"])
def test_checkout_overwrites_nothing(record_job, tmp_path, target):
    record_job("job", {"files/main.py": b"recorded"})
    project = Project(tmp_path / "existing", files={"main.py": "edited"})
    snapshot = project.take_snapshot()
    with pytest.raises(ConfigError, match="not an empty directory"):
        create_checkout(find_entry("job"), tmp_path / target)
    assert project.take_snapshot() == snapshot
