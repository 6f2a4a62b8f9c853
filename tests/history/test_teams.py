"""Submissions, bundles and reruns on the clusters of a configuration file, and their policies."""

import platform
import shutil
from base64 import b64encode
from dataclasses import replace

import pytest
import tomli_w
from support.projects import REPOSITORY, Project, create_wheel, run_cli

import rayjob
from rayjob import Bundle, ConfigError, RayjobError
from rayjob.config.loader import Request
from rayjob.history.lookup import find_entry
from rayjob.history.rerun import create_rerun_request
from rayjob.kuberay.manifest import create_manifest
from rayjob.kuberay.resources import ManifestOptions

PASSWORD = "zq8Xv2Lk9PwT4mRb7Yc1"


@pytest.fixture(autouse=True)
def configure(tmp_path, monkeypatch, dashboard, closed_url):
    """A function that sets the settings of `prod`, the only cluster in the configuration file."""
    path = tmp_path / "config.toml"
    monkeypatch.setenv("RAYJOB_CONFIG", str(path))
    # If a policy fails to refuse a manifest, its upload must not reach a real store.
    monkeypatch.setenv("AWS_ENDPOINT_URL", closed_url)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.chdir(tmp_path)

    def write_cluster(**settings):
        table = {"address": dashboard.url} | {k.replace("_", "-"): v for k, v in settings.items()}
        path.write_text(tomli_w.dumps({"clusters": {"prod": table}}))

    write_cluster()
    return write_cluster


def create_store_manifest(app, bundle=None, **flags):
    request = Request(project=app.directory, flags={"store": "s3://bucket", **flags})
    return create_manifest(request, bundle, ManifestOptions(ray_cluster="shared"))


def resolve_rerun_address(job, **request_fields):
    return create_rerun_request(
        find_entry(job.id), Request(**request_fields)
    ).config.settings.address


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"require_clean": True}, "changes that are not in the commit"),
        ({"strict_pins": True, "python_version": platform.python_version()}, "requests 3.9"),
        ({"required_version": ">=99"}, "`required-version` is >=99"),
    ],
)
@pytest.mark.parametrize("source", ["file", "project"])
def test_policy_refuses_every_kind_of_submission(
    app, dashboard, configure, settings, expected, source
):
    app.commit()
    app.write({".python-version": "3.9\n"})
    bundle = app.build_bundle()
    job = rayjob.submit(project=app.directory)
    if source == "file":
        configure(**settings)
    else:
        app.update_settings(
            clusters={"prod": {k.replace("_", "-"): v for k, v in settings.items()}}
        )
    dashboard.requests.clear()
    for submit in (
        lambda: rayjob.submit(project=app.directory),
        lambda: rayjob.submit(project=app.directory, bundle=bundle),
        job.rerun,
        lambda: job.rerun(address=dashboard.url, cluster="prod"),
        lambda: create_store_manifest(app),
        lambda: create_store_manifest(app, bundle),
    ):
        with pytest.raises(ConfigError, match=expected):
            submit()
    assert {request[0] for request in dashboard.requests} <= {"GET"}


@pytest.mark.slow
def test_clean_bundle_runs_from_a_modified_checkout(app, dashboard, configure):
    configure(require_clean=True, strict_pins=True)
    with pytest.raises(ConfigError, match="not from a git commit"):
        rayjob.submit(project=app.directory)
    app.commit()
    bundle = app.build_bundle()
    job = rayjob.submit(project=app.directory)
    app.write({"main.py": "print('second')\n"})
    assert job.rerun().id in dashboard.jobs
    assert rayjob.submit(project=app.directory, bundle=bundle).id in dashboard.jobs


@pytest.mark.slow
def test_project_that_git_ignores_is_not_clean(app, tmp_path, configure):
    configure(require_clean=True)
    Project(tmp_path, name="repository", files={".gitignore": "app/\nhistory/\n"}).commit()
    with pytest.raises(ConfigError, match="not in the commit"):
        rayjob.submit(project=app.directory)


@pytest.mark.slow
def test_changes_in_a_path_dependency_are_not_clean(project):
    library = project("library", backend="uv_build")
    app = project(deps=["library"], uv={"sources": {"library": {"path": "../library"}}}).lock()
    app.commit()
    assert app.build_bundle().manifest.dirty
    library.commit()
    assert not app.build_bundle().manifest.dirty
    library.write({"src/library/__init__.py": "NAME = 'changed'\n"})
    assert app.build_bundle().manifest.dirty


@pytest.fixture
def app_with_old_ray(project, tmp_path):
    """A project that locks Ray 2.52.1 and `helper` 1.0, which Ray 2.61.0 rules out."""
    wheels = tmp_path / "wheels"
    create_wheel(wheels, "ray", "2.52.1", ["helper"])
    create_wheel(wheels, "helper", "1.0")
    uv_settings = {"no-index": True, "find-links": [str(wheels)]}
    app = project(deps=["ray"], uv=uv_settings, entrypoint="true").lock()
    create_wheel(wheels, "ray", "2.60.0", ["helper"])
    create_wheel(wheels, "ray", "2.61.0", ["helper>=2"])
    create_wheel(wheels, "helper", "2.0")
    return app


@pytest.mark.slow
def test_strict_pins_lets_only_ray_move(app_with_old_ray, dashboard, configure):
    app = app_with_old_ray
    assert app.build_bundle(ray_version="2.60.0").manifest.lock_changes == ()
    path = app.build_bundle(ray_version="2.61.0").write(app.directory.parent)
    job = rayjob.submit(project=app.directory)
    configure(strict_pins=True)
    for submit in (
        lambda: rayjob.submit(project=app.directory),
        lambda: rayjob.submit(bundle=path),
        job.rerun,
    ):
        with pytest.raises(ConfigError, match=r"helper 1\.0 → 2\.0, because Ray 2\.61\.0"):
            submit()
    app.run_uv("lock", "--upgrade-package", "ray==2.61.0")
    assert rayjob.submit(project=app.directory).id in dashboard.jobs


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"provided": True}, "`provided = true` accepts any version"),
        ({"cluster_wheels": ["/opt/Helper-3.0-py3-none-any.whl"]}, "the locked helper with 3.0"),
        ({"from_source": ["../helper"]}, "`from-source` replaces the locked helper"),
    ],
)
def test_strict_pins_refuses_a_replaced_package(project, index, settings, expected):
    index.add_wheel("helper", "1.0")
    project("helper", backend="uv_build")
    app = project(deps=["helper"], uv=index.get_uv_settings(), entrypoint="true").lock()
    with pytest.raises(ConfigError, match=expected):
        rayjob.submit(project=app.directory, strict_pins=True, **settings)


@pytest.mark.slow
def test_strict_pins_refuses_what_it_cannot_verify(app, configure):
    configure(strict_pins=True)
    old_bundle = Bundle.open(REPOSITORY / "tests/data/format-2.rayjob")
    assert old_bundle.manifest.lock_changes is None
    bundle = app.build_bundle()
    with pytest.raises(ConfigError, match="an earlier rayjob built the bundle"):
        rayjob.submit(bundle=replace(bundle, manifest=replace(bundle.manifest, lock_changes=None)))
    with pytest.raises(ConfigError, match="set `python-version`"):
        create_store_manifest(app.write({".python-version": "3.14\n"}))


@pytest.mark.slow
def test_recorded_required_version_does_not_outlive_an_upgrade(app, monkeypatch, dashboard):
    app.update_settings(required_version="<50")
    job = rayjob.submit(project=app.directory)
    app.update_settings(required_version=">=50")
    monkeypatch.setattr("importlib.metadata.version", lambda _: "50.0")
    assert job.rerun().id in dashboard.jobs


@pytest.mark.slow
def test_build_reads_the_file_only_for_a_named_cluster(app, configure, tmp_path):
    app.update_settings(default_cluster="prod")
    app.write({"data.txt": ""})
    configure(exclude=["data.txt"], env={"TEAM": "ml"})
    assert "files/data.txt" not in app.build_bundle(cluster="prod").entries
    digest = app.build_bundle().digest
    (tmp_path / "config.toml").write_text("not TOML")
    assert app.run_cli("build", "--json").ok.json["digest"] == digest


def test_bundle_gets_the_current_settings_of_the_file(app, dashboard, configure):
    app.update_settings(clusters={"prod": {"env": {"A": "project"}, "exclude": ["a"]}})
    configure(env={"A": "file", "B": "old", "C": "old"})
    bundle = app.build_bundle(cluster="prod")
    configure(env={"A": "file", "B": "new"})
    assert dashboard.read_spec(rayjob.submit(bundle=bundle)).env == {"A": "project", "B": "new"}
    configure(provided=True)
    with pytest.raises(ConfigError, match="rayjob build --cluster prod"):
        rayjob.submit(bundle=bundle)


@pytest.mark.slow
def test_bundle_is_refused_once_the_file_needs_other_contents(app, dashboard, configure):
    app.update_settings(clusters={"prod": {"exclude": ["a"]}})
    configure(exclude=["b"])
    bundle = app.build_bundle(cluster="prod")
    assert rayjob.submit(bundle=bundle).id in dashboard.jobs
    configure(exclude=["c"])
    with pytest.raises(ConfigError, match="not built with the `exclude`"):
        rayjob.submit(bundle=bundle)


def test_rerun_follows_a_cluster_to_its_new_address(app, dashboard, other_dashboard, configure):
    job = rayjob.submit(project=app.directory)
    configure(address=other_dashboard.url)
    assert resolve_rerun_address(job) == other_dashboard.url
    shutil.rmtree(app.directory)
    assert resolve_rerun_address(job) == dashboard.url
    assert resolve_rerun_address(job, cluster="prod") == other_dashboard.url


@pytest.mark.slow
def test_rerun_moves_to_a_cluster_of_the_file(app, dashboard, other_dashboard, configure):
    configure(env={"TEAM": "ml"})
    job = other_dashboard.submit(app)
    assert dashboard.read_spec(job.rerun(cluster="prod")).env == {"TEAM": "ml"}


@pytest.mark.slow
def test_script_and_job_commands_work_outside_a_project(dashboard, tmp_path):
    (tmp_path / "job.py").write_text("# /// script\n# ///\n")
    job_id = run_cli("submit", "job.py", "--no-wait", "--json", cwd=tmp_path).ok.json["id"]
    assert run_cli("status", job_id, "--json", cwd=tmp_path).ok.json["status"] == "PENDING"
    assert run_cli("rerun", "--no-wait", "--json", cwd="/").ok.json["id"] in dashboard.jobs


@pytest.mark.slow
def test_expanded_password_is_sent_and_never_stored(app, dashboard, monkeypatch, history_directory):
    monkeypatch.setenv("GATEWAY_PASSWORD", PASSWORD)
    address = dashboard.url.replace("//", "//me:${GATEWAY_PASSWORD}@")
    app.update_settings(clusters={"prod": {"address": address, "env": {"A": "1"}}})
    job = rayjob.submit(project=app.directory)
    login = b64encode(f"me:{PASSWORD}".encode()).decode()
    assert dashboard.requests[-1][2]["authorization"] == f"Basic {login}"
    paths = [app.build_bundle().write(app.directory.parent), *history_directory.rglob("*")]
    assert not any(PASSWORD.encode() in path.read_bytes() for path in paths if path.is_file())
    assert find_entry(job.id).record.connection["address"] == address


def test_file_with_the_expanded_password_is_refused(app, dashboard, configure, monkeypatch):
    monkeypatch.setenv("LOGIN", PASSWORD)
    configure(address=dashboard.url.replace("//", "//me:${LOGIN}@"))
    app.write({"notes.txt": f"log in with {PASSWORD}\n"})
    with pytest.raises(RayjobError, match=r"notes\.txt"):
        rayjob.submit(project=app.directory)


@pytest.mark.slow
def test_rerun_sends_no_credentials_to_another_address(app, dashboard, other_dashboard, configure):
    configure(headers={"X-Gateway-Key": PASSWORD})
    job = rayjob.submit(project=app.directory)
    job.rerun(address=dashboard.url)
    assert dashboard.requests[-1][2]["X-Gateway-Key"] == PASSWORD
    job.rerun(cluster="prod", address=other_dashboard.url)
    assert PASSWORD not in str(other_dashboard.requests)


@pytest.mark.slow
def test_rerun_without_project_reads_password_from_the_file(app, dashboard, configure):
    address = dashboard.url.replace("//", f"//me:{PASSWORD}@")
    configure(address=address)
    job = rayjob.submit(project=app.directory)
    shutil.rmtree(app.directory)
    assert resolve_rerun_address(job) == address


@pytest.mark.slow
def test_changes_in_a_submodule_that_git_status_omits_are_not_clean(app):
    library = Project(app / "library", name="library", files={"a.py": ""})
    library.commit()
    app.write({".gitmodules": '[submodule "l"]\npath = library\nurl = ./l\nignore = dirty\n'})
    app.commit()
    assert not app.build_bundle().manifest.dirty
    library.write({"a.py": "changed = True\n"})
    assert app.build_bundle().manifest.dirty


@pytest.mark.slow
def test_workspace_member_outside_the_repository_is_not_clean(project):
    project("member", backend="uv_build")
    root = project(uv={"workspace": {"members": ["../member"]}}).lock()
    root.commit()
    assert root.build_bundle(package="member").manifest.dirty
