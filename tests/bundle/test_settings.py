"""The settings that a bundle stores, and how they apply when it is submitted."""

from dataclasses import replace

import pytest
from support.projects import REPOSITORY, Project
from support.settings import load_project_config

from rayjob import Bundle, ConfigError
from rayjob.bundle.settings import create_stored_settings, list_commands
from rayjob.bundle.submit_config import load_submit_config
from rayjob.config.loader import Request
from rayjob.protocol import codec

FORMAT_1_BUNDLE = Bundle.open(REPOSITORY / "tests/data/format-1.rayjob")
EMPTY_SCRIPT = "# /// script\n# ///\n"
CLUSTERS = {
    "staging": {"address": "staging", "env": {"DB": "staging"}},
    "prod": {"address": "https://prod/ray"},
    "gpu": {"address": "gpu:8265", "extras": ["gpu"]},
    "image": {"address": "image:8265", "provided": True, "ray-version": "2.52.1"},
}


@pytest.fixture(autouse=True)
def _run_outside_any_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def app_with_clusters(project):
    return project(clusters=CLUSTERS, entrypoint="x", jobs={"cpu": {"extras": []}})


@pytest.fixture
def app_with_jobs(project):
    jobs = {
        "same": {"entrypoint": "uv run a.py", "num-gpus": 1},
        "extra": {"entrypoint": "b", "extras": ["gpu"]},
        "flag": {"entrypoint": "uv run --extra gpu c"},
        "header": {"entrypoint": "uv run s.py"},
    }
    return project(entrypoint="main", jobs=jobs, files={"s.py": EMPTY_SCRIPT})


@pytest.fixture(scope="module")
def built_bundle(shared_project):
    """A real bundle that was built with run settings as arguments, and contains a script."""
    app = shared_project(
        entrypoint="old",
        env={"A": "0", "B": "0"},
        jobs={"j": {"entrypoint": "job-command"}},
        files={"s.py": EMPTY_SCRIPT},
    )
    return app.build_bundle(entrypoint="new", env={"A": "1"})


def create_bundle_with(stored):
    """Return a bundle that has the settings `stored`, after a round trip through JSON."""
    stored = codec.loads(type(stored), codec.dumps(stored))
    return replace(FORMAT_1_BUNDLE, manifest=replace(FORMAT_1_BUNDLE.manifest, settings=stored))


def create_stub_bundle(app, **request_fields):
    """Return a bundle with the settings of `app`, without the cost of a build."""
    return create_bundle_with(create_stored_settings(load_project_config(app, **request_fields)))


def load_submit_settings(bundle, app=None, **request_fields):
    request = Request(project=app.directory if app else None, **request_fields)
    return load_submit_config(request, bundle).settings


@pytest.mark.parametrize(
    "request_fields",
    [{"address": "http://staging:8265/"}, {"cluster": "staging", "address": "localhost:8265"}],
)
def test_cluster_settings_apply_to_the_build_cluster(app_with_clusters, caplog, request_fields):
    bundle = create_stub_bundle(app_with_clusters, cluster="staging")
    assert load_submit_settings(bundle, **request_fields).env == {"DB": "staging"}
    assert "not applied" not in caplog.text


@pytest.mark.parametrize(
    "request_fields",
    [{"address": "elsewhere:8265"}, {"address": "staging:8266"}, {"cluster": "local"}],
)
def test_cluster_settings_do_not_apply_to_another_cluster(project, caplog, request_fields):
    bundle = create_stub_bundle(project(clusters=CLUSTERS, default_cluster="staging"))
    assert load_submit_settings(bundle, **request_fields).env == {}
    assert "not applied" in caplog.text


@pytest.mark.parametrize(
    ("stored_address", "address"),
    [("http://head/ray:8265", "head/ray"), ("https://head/ray?a=1", "https://head/ray?a=1")],
)
def test_address_stored_by_version_0_2_0_still_matches(app_with_clusters, stored_address, address):
    stored = create_stub_bundle(app_with_clusters, cluster="staging").settings
    bundle = create_bundle_with(replace(stored, address=stored_address))
    assert load_submit_settings(bundle, address=address).env == {"DB": "staging"}


def test_local_table_of_another_cluster_replaces_the_stored_one(app_with_clusters):
    bundle = create_stub_bundle(app_with_clusters, cluster="staging")
    assert load_submit_settings(bundle, app_with_clusters, cluster="prod").env == {}


def test_edited_table_of_the_build_cluster_replaces_the_stored_one(project):
    app = project(clusters=CLUSTERS, default_cluster="staging")
    bundle = create_stub_bundle(app)
    app.update_settings(clusters={"staging": {"address": "staging", "env": {"NEW": "1"}}})
    assert load_submit_settings(bundle, app).env == {"NEW": "1"}


@pytest.mark.parametrize(
    ("build_fields", "submit_fields", "expected"),
    [
        ({"cluster": "prod"}, {"cluster": "gpu"}, "not built with the `extras`"),
        ({}, {"cluster": "image"}, "not built with the `provided`"),
        ({"cluster": "image"}, {"cluster": "prod"}, "`provided` of the cluster image"),
        ({"cluster": "gpu"}, {"address": "a:8265"}, "`extras` of the cluster gpu"),
    ],
)
def test_bundle_that_differs_from_the_cluster_settings_is_rejected(
    app_with_clusters, build_fields, submit_fields, expected
):
    bundle = create_stub_bundle(app_with_clusters, **build_fields)
    with pytest.raises(ConfigError, match=expected):
        load_submit_settings(bundle, app_with_clusters, **submit_fields)


@pytest.mark.parametrize(
    ("build_fields", "submit_fields"),
    [
        ({"cluster": "gpu"}, {"cluster": "gpu"}),
        ({"cluster": "gpu"}, {"address": "gpu:8265"}),
        ({"flags": {"extras": ["gpu"]}}, {"cluster": "gpu"}),
        ({"flags": {"provided": True}}, {"cluster": "image"}),
        ({"cluster": "gpu", "job": "cpu"}, {"cluster": "gpu"}),
    ],
)
def test_bundle_that_satisfies_the_cluster_settings_is_accepted(
    app_with_clusters, build_fields, submit_fields
):
    bundle = create_stub_bundle(app_with_clusters, **build_fields)
    assert load_submit_settings(bundle, app_with_clusters, **submit_fields).command == ["x"]


def test_entrypoint_passed_to_build_is_stored(built_bundle):
    assert load_submit_settings(built_bundle, args=["x"]).command == ["new", "x"]


def test_submit_flags_are_merged_with_those_passed_to_build(built_bundle):
    settings = load_submit_settings(built_bundle, flags={"env": {"B": "2"}})
    assert settings.env == {"A": "1", "B": "2"}


def test_named_job_overrides_the_entrypoint_passed_to_build(built_bundle):
    assert load_submit_settings(built_bundle, job="j").command == ["job-command"]


def test_script_that_the_bundle_was_not_built_from_is_rejected(built_bundle):
    with pytest.raises(ConfigError, match="header"):
        load_submit_settings(built_bundle, argv=["uv", "run", "s.py"])


def test_submit_flags_are_not_stored(project):
    app = project(entrypoint="x")
    request = Request(project=app.directory, argv=["y"], flags={"wait": False, "env": {"A": "1"}})
    stored = create_stored_settings(load_submit_config(request, None))
    assert stored == create_stub_bundle(app).settings


@pytest.mark.parametrize("flag", ["--extra gpu", "--all-extras", "--package app"])
def test_stored_uv_run_may_have_build_flags(project, flag):
    app = project(jobs={"j": {"entrypoint": f"uv run {flag} fit", "num-gpus": 1}})
    settings = load_submit_settings(create_stub_bundle(app, job="j"), argv=["--fast"])
    assert settings.command == ["fit", "--fast"]
    assert settings.num_gpus == 1


def test_root_entrypoint_that_runs_a_member_is_stored_with_the_member_settings(project):
    root = project("root", uv={"workspace": {"members": ["m"]}}, entrypoint="uv run --package m a")
    Project(root / "m", entrypoint="member-command", env={"A": "1"})
    settings = load_submit_settings(create_stub_bundle(root), root)
    assert settings.command == ["a"]
    assert settings.env == {"A": "1"}


def test_typed_uv_run_may_repeat_the_build_flags(project):
    bundle = create_stub_bundle(project(extras=["gpu"]))
    assert load_submit_settings(bundle, argv=["uv", "run", "--extra", "gpu", "x"]).command == ["x"]


@pytest.mark.parametrize("flag", ["--extra cpu", "--all-extras", "--package other", "--with six"])
def test_typed_uv_run_cannot_change_the_bundle(project, flag):
    bundle = create_stub_bundle(project(extras=["gpu"]))
    with pytest.raises(ConfigError, match="build"):
        load_submit_settings(bundle, argv=["uv", "run", *flag.split(), "x"])


def test_commands_include_only_those_of_compatible_jobs(app_with_jobs):
    assert list_commands(load_project_config(app_with_jobs)) == [["main"], ["python", "a.py"]]


@pytest.mark.parametrize(("job", "expected"), [(None, ["same"]), ("flag", ["extra", "flag"])])
def test_bundle_stores_only_compatible_jobs(app_with_jobs, job, expected):
    assert list(create_stub_bundle(app_with_jobs, job=job).settings.jobs) == expected


@pytest.mark.parametrize(
    "command",
    [
        ["sh", "-c", 'echo "https://h/a?token=$TOKEN"'],
        ["train", "-i", "https://h/wikipedia20220301/simple/train.parquet"],
        ["fetch", "https://h/v1?page_token=abc&n=2"],
    ],
)
def test_command_without_credentials_is_stored_unchanged(project, command):
    bundle = create_stub_bundle(project(entrypoint=command))
    assert list(load_submit_settings(bundle).command) == command


@pytest.mark.parametrize(
    "command",
    [
        "fetch 'https://h/a?token=hunter2'",
        ["fetch", "https://me:hunter2@h/a"],
        ["pip", "download", "--index-url", "https://h/k3Xq9Tzhunter2Rb7VnA/org"],
    ],
)
def test_redacted_command_is_rejected_unless_it_is_replaced(project, command):
    app = project(entrypoint=command, jobs={"other": {"entrypoint": "other"}})
    bundle = create_stub_bundle(app)
    assert "hunter2" not in repr(bundle.settings)
    with pytest.raises(ConfigError, match="`entrypoint` contained a URL's credentials"):
        load_submit_settings(bundle)
    assert list(load_submit_settings(bundle, argv=["new"]).command) == ["new"]
    assert list(load_submit_settings(bundle, job="other").command) == ["other"]
    assert "hunter2" in repr(load_submit_settings(None, app).command)


def test_redacted_setting_is_rejected_by_name(project):
    app = project(entrypoint="x", runtime_env={"plugin": {"url": "redis://:hunter2@h"}})
    with pytest.raises(ConfigError, match="`runtime-env` contained a URL's credentials"):
        load_submit_settings(create_stub_bundle(app))
