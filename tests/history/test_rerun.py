import shutil
from dataclasses import replace

import pytest
from support.jobs import get_dashboard, get_job_record
from support.projects import Project, create_job_source, run_cli

import rayjob
from rayjob import ConfigError
from rayjob.config.loader import Request
from rayjob.history.lookup import find_entry
from rayjob.history.rerun import create_rerun_request
from rayjob.job.secrets import collect_secrets

URL_WITH_PASSWORD = "postgres://me:pw@db/x"


def read_stable_spec(dashboard, job):
    """Return the job's spec without the fields that differ for each submission."""
    return replace(dashboard.read_spec(job), nonce="", job_directory_name="", secrets_upload=None)


def create_rerun_config(job, **request_fields):
    return create_rerun_request(find_entry(job.id), Request(**request_fields)).config


@pytest.fixture(scope="module")
def _submit_and_delete_project(dashboard, tmp_path_factory):
    directory = tmp_path_factory.mktemp("deleted")
    files = {"main.py": "", "other.py": "# /// script\n# ///\n"}
    app = Project(directory / "app", files=files, entrypoint="python main.py").lock()
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("RAYJOB_HISTORY_DIR", str(directory / "history"))
        job = dashboard.submit(app, env={"A": "1", "B": "1"}, outputs=["a"], num_cpus=2, wait=False)
    shutil.rmtree(app.directory)
    return job, directory / "history"


@pytest.fixture
def recorded_job(_submit_and_delete_project, history_directory):
    """A job in this test's history whose project no longer exists."""
    job, shared_history_directory = _submit_and_delete_project
    shutil.copytree(shared_history_directory, history_directory)
    return job


def test_rerun_is_unaffected_by_later_changes_to_code_and_lock(ray, job):
    body = """
        import iniconfig, six
        report(["EDIT", six.__version__, iniconfig.__name__, os.environ["A"], sys.argv[1:]])
    """
    app = job(body, deps=["six==1.16.0"])
    app.commit()
    app.write({"main.py": create_job_source(body.replace("EDIT", "uncommitted"))})
    original_report = app.submit(ray, "--env", "A=1", "--with", "iniconfig", "--", "--fast").report
    assert original_report == ["uncommitted", "1.16.0", "iniconfig", "1", ["--fast"]]
    app.data["project"]["dependencies"] = ["six==1.17.0"]
    app.update_settings(env={"A": "later"}, entrypoint="false")
    app.write({"main.py": "raise SystemExit(3)"})
    app.lock().commit()
    assert app.run_cli("rerun", env=ray.env).report == original_report


def test_rerun_needs_no_project(recorded_job, dashboard):
    expected = read_stable_spec(dashboard, recorded_job)
    assert read_stable_spec(dashboard, recorded_job.rerun()) == expected


@pytest.mark.slow
def test_flags_are_merged_into_the_recorded_settings(recorded_job, dashboard, tmp_path):
    flags = ["--no-wait", "--env", "B=2", "--output", "b", "--num-cpus", "0"]
    result = run_cli("rerun", recorded_job.id[-6:], *flags, "--", "--lr", "1", cwd=tmp_path).ok
    spec = dashboard.read_spec(result.stdout.strip())
    assert spec.env == {"A": "1", "B": "2"}
    assert len(spec.outputs) == 2
    assert spec.command == ("python", "main.py", "--lr", "1")
    assert f"--address {dashboard.url}" in result.stderr


def test_no_wait_is_not_repeated(recorded_job):
    assert create_rerun_config(recorded_job).settings.wait


def test_uv_run_is_removed_from_a_replacement_command(recorded_job):
    assert create_rerun_config(recorded_job, argv=["uv", "run", "ls"]).settings.command == ["ls"]


@pytest.mark.parametrize(
    "request_fields",
    [{"flags": {"extras": ["x"]}}, {"argv": ["uv", "run", "--with", "x", "ls"]}],
    ids=["rayjob flag", "uv run flag"],
)
def test_change_to_the_bundle_is_rejected(recorded_job, request_fields):
    with pytest.raises(ConfigError, match="rayjob checkout"):
        create_rerun_config(recorded_job, **request_fields)


def test_script_with_its_own_dependencies_is_rejected(recorded_job):
    with pytest.raises(ConfigError, match="rayjob submit other"):
        create_rerun_config(recorded_job, argv=["uv", "run", "other.py"])


def test_rerun_of_a_closed_job_opens_a_new_connection(app, dashboard):
    original = dashboard.submit(app)
    original.close()
    with original.rerun() as rerun:
        assert get_dashboard(rerun) is not get_dashboard(original)


def test_rerun_of_a_job_named_by_id_shares_its_connection(recorded_job, dashboard):
    with rayjob.connect(address=dashboard.url) as cluster:
        rerun = rayjob.Job(cluster, recorded_job.id).rerun()
        assert get_dashboard(rerun) is get_dashboard(cluster)


def test_changes_accumulate_over_reruns(recorded_job, dashboard):
    rerun = recorded_job.rerun(args=["x=1"], env={"A": "2"}).rerun(args=["y=2"])
    spec = dashboard.read_spec(rerun)
    assert spec.command == ("python", "main.py", "x=1", "y=2")
    assert spec.env == {"A": "2", "B": "1"}


@pytest.fixture
def job_on_cluster_one(app, dashboard, other_dashboard):
    """A closed job of the cluster `one`, whose settings in the project have since changed."""
    one = {"address": dashboard.url, "env": {"ONE": "1", "JOB": "one"}, "headers": {"X-One": "1"}}
    two = {"address": other_dashboard.url, "env": {"TWO": "2", "JOB": "two"}}
    app.update_settings(clusters={"one": one, "two": two}, jobs={"train": {"env": {"JOB": "job"}}})
    job = dashboard.submit(app, "train", cluster="one")
    job.close()
    one |= {"env": {"ONE": "changed"}, "headers": {"X-One": "current"}}
    app.update_settings(clusters={"one": one, "two": two}, default_cluster="two")
    return job


def test_same_cluster_uses_recorded_settings_and_current_connection(job_on_cluster_one, dashboard):
    assert dashboard.read_spec(job_on_cluster_one.rerun()).env == {"ONE": "1", "JOB": "job"}
    _, _, headers = dashboard.requests[-1]
    assert headers["X-One"] == "current"
    config = create_rerun_config(job_on_cluster_one, address=f"{dashboard.url}/")
    assert config.settings.env["ONE"] == "1"


def test_other_cluster_gets_no_settings_of_the_original(job_on_cluster_one, other_dashboard):
    rerun_by_name = job_on_cluster_one.rerun(cluster="two")
    rerun_by_address = job_on_cluster_one.rerun(address=other_dashboard.url)
    assert other_dashboard.read_spec(rerun_by_name).env == {"TWO": "2", "JOB": "job"}
    assert other_dashboard.read_spec(rerun_by_address).env == {"JOB": "job"}
    assert not any("X-One" in headers for _, _, headers in other_dashboard.requests)


def test_cluster_of_the_same_name_in_another_project_is_ignored(
    app, dashboard, tmp_path, monkeypatch
):
    app.update_settings(clusters={"prod": {"address": dashboard.url}})
    job = dashboard.submit(app, cluster="prod")
    other_project = Project(
        tmp_path / "other", clusters={"prod": {"address": "http://127.0.0.1:9"}}
    )
    monkeypatch.chdir(other_project.directory)
    assert create_rerun_config(job).settings.address == dashboard.url
    shutil.rmtree(app.directory)
    assert create_rerun_config(job).settings.address == dashboard.url


def test_bundle_built_for_one_cluster_is_rejected_on_another(app, dashboard, other_dashboard):
    app.update_settings(clusters={"one": {"address": dashboard.url, "exclude": ["*.txt"]}})
    job = dashboard.submit(app, cluster="one")
    with pytest.raises(ConfigError, match=r"`exclude`.* cluster \W?one"):
        job.rerun(address=other_dashboard.url)


@pytest.fixture
def job_with_changed_secrets(app, dashboard, monkeypatch):
    monkeypatch.setenv("KEY", "old")
    app.write({".env": "REMOVED=1\n"})
    job = dashboard.submit(app, secrets=["KEY"], env_file=".env")
    app.write({".env": "ADDED=1\n"})
    monkeypatch.setenv("KEY", "new")
    return job


def test_secrets_are_collected_again_by_name(job_with_changed_secrets, monkeypatch):
    config = create_rerun_config(job_with_changed_secrets)
    assert collect_secrets(config).values == {"ADDED": "1", "KEY": "new"}
    monkeypatch.delenv("KEY")
    with pytest.raises(ConfigError, match="the secret KEY"):
        job_with_changed_secrets.rerun()


def test_added_and_removed_secrets_are_reported(job_with_changed_secrets, caplog):
    job_with_changed_secrets.rerun()
    assert "secrets that only the original run had: REMOVED" in caplog.text
    assert "secrets that the original run did not have: ADDED" in caplog.text


def test_variable_with_a_password_must_be_given_again(app, dashboard):
    env = {"DB": URL_WITH_PASSWORD}
    job = dashboard.submit(app, env=env)
    with pytest.raises(ConfigError, match=r"the secret DB \(it contained a password"):
        job.rerun()
    assert dashboard.read_spec(job.rerun(env=env)).env == env


def test_variable_with_a_password_is_rerun_as_a_secret(app, dashboard, monkeypatch):
    job = dashboard.submit(app, env={"DB": URL_WITH_PASSWORD})
    monkeypatch.setenv("DB", URL_WITH_PASSWORD)
    rerun = job.rerun()
    assert dashboard.read_spec(rerun).env == {}
    assert get_job_record(rerun).get_tag("secrets") == "DB"
    assert get_job_record(rerun.rerun()).get_tag("secrets") == "DB"


def test_command_and_address_with_a_password_must_be_given_again(app, dashboard):
    address = dashboard.url.replace("//", "//me:pw@")
    job = dashboard.submit(app, args=[URL_WITH_PASSWORD], address=address)
    with pytest.raises(ConfigError, match="give the whole command"):
        job.rerun()
    with pytest.raises(ConfigError, match="give it again with --address"):
        create_rerun_config(job, argv=["true"])
    rerun = job.rerun(entrypoint=["psql", URL_WITH_PASSWORD])
    assert dashboard.read_spec(rerun).command == ("psql", URL_WITH_PASSWORD)


def test_script_is_rerun_with_or_without_its_file(dashboard, history_directory, tmp_path):
    cluster = f"address = '{dashboard.url}', headers = {{X-Key = 'hunter2'}}, env = {{A = '1'}}"
    script_path = tmp_path / "job.py"
    script_path.write_text(f"# /// script\n# tool.rayjob.clusters.prod = {{{cluster}}}\n# ///\n")
    with rayjob.submit("job.py", project=tmp_path, args=["x"]) as job:
        expected = read_stable_spec(dashboard, job)

    assert read_stable_spec(dashboard, job.rerun()) == expected
    _, _, headers = dashboard.requests[-1]
    assert headers["X-Key"] == "hunter2"

    script_path.unlink()
    assert read_stable_spec(dashboard, job.rerun()) == expected
    files = [path for path in history_directory.rglob("*") if path.is_file()]
    assert [path for path in files if b"hunter2" in path.read_bytes()] == []
