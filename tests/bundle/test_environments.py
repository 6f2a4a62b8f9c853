"""Bundles with several environments."""

import pytest
from support.projects import Project, create_job_source, create_wheel

from rayjob import Bundle, ConfigError
from rayjob.bundle.target import Target, check_bundle_compatibility
from rayjob.config.loader import Request, load_config

REPORT_MODULES = create_job_source("""
    import importlib
    def describe_module(name):
        try:
            module = importlib.import_module(name)
        except ImportError:
            return None
        return getattr(module, "VERSION", None) or os.path.relpath(module.__file__)
    report({name: describe_module(name) for name in ("dep", "shared", "server", "ray")})
""")


def get_versions(environment):
    return {pin.name: pin.version for pin in environment.pins}


def run_in_environment(node, app, bundle, name):
    return node.run_job(app, bundle=bundle, env={"RAYJOB_ENVIRONMENT": name}).report


@pytest.fixture
def app(project, index):
    """A project with two conflicting extras, one for each environment."""
    for name, version in (("dep", "1.0"), ("dep", "2.0"), ("uv", "0.14.0"), ("common", "1.0")):
        index.add_wheel(name, version)
    app = project(
        deps=["common"],
        uv=index.get_uv_settings(default=True),
        files={"main.py": REPORT_MODULES},
        entrypoint="python main.py",
        extras=["old"],
        environments={"new": {"extras": ["new"]}},
    )
    return app.with_conflicting_extras("dep<2", "dep>=2")


@pytest.fixture
def app_with_ray(app, index):
    """The same project, in which only the second environment requires Ray."""
    for version in ("2.50.0", "2.60.0"):
        index.add_wheel("ray", version)
    app.data["project"]["optional-dependencies"]["new"].append("ray")
    return app.save().lock()


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    """A project and a member `server` that it does not depend on. Both depend on `shared`."""
    root = Project(
        tmp_path_factory.mktemp("workspace") / "app",
        deps=["shared"],
        uv={"workspace": {"members": ["m/*"]}, "sources": {"shared": {"workspace": True}}},
        files={"main.py": REPORT_MODULES},
        entrypoint="python main.py",
        environments={"serve": {"package": "server"}},
    )
    Project(root / "m/shared", backend="uv_build")
    files = {"src/server/__init__.py": "", "src/server/.env": "TOKEN=hunter2"}
    Project(root / "m/server", deps=["shared"], backend="uv_build", files=files)
    return root.lock()


@pytest.fixture(scope="module")
def workspace_bundle(workspace):
    return workspace.build_bundle()


@pytest.fixture
def configured_app(project):
    return project(
        extras=["a"],
        provided=["torch"],
        environments={"x": {"groups": ["g"]}, "y": {"groups": ["g"]}},
        clusters={"gpu": {"environments": {"y": {"provided": ["vllm"]}}}},
    )


def test_conflicting_extras_run_from_one_saved_bundle(app, node, tmp_path):
    bundle = Bundle.open(app.lock().build_bundle(vendor=["dep", "common"]).write(tmp_path))
    assert get_versions(bundle.environment) == {"common": "1.0", "dep": "1.0"}
    assert get_versions(bundle.environments["new"]) == {"common": "1.0", "dep": "2.0"}
    assert sum(path.startswith("wheels/") for path in bundle.entries) == 3
    assert node.run_job(app, bundle=bundle).report["dep"] == "1.0"
    assert run_in_environment(node, app, bundle, "new")["dep"] == "2.0"


def test_shared_member_is_stored_once(workspace_bundle):
    wheels = [path for path in workspace_bundle.entries if path.startswith("wheels/")]
    assert sum("shared" in path for path in wheels) == 1


def test_secret_of_another_environments_member_is_excluded(workspace_bundle):
    assert workspace_bundle.excluded_secrets == ("m/server/src/server/.env",)
    assert not any(b"hunter2" in blob.read() for blob in workspace_bundle.entries.values())


@pytest.mark.slow
def test_member_is_imported_from_source_only_in_its_environment(workspace, workspace_bundle, node):
    expected = {
        "dep": None,
        "shared": "m/shared/src/shared/__init__.py",
        "server": None,
        "ray": "2.61.0",
    }
    assert node.run_job(workspace, bundle=workspace_bundle).report == expected
    expected["server"] = "m/server/src/server/__init__.py"
    assert run_in_environment(node, workspace, workspace_bundle, "serve") == expected


def test_ray_version_may_come_from_any_environment(app_with_ray):
    assert app_with_ray.build_bundle().manifest.ray_version == "2.60.0"


def test_ray_version_setting_pins_every_environment(app_with_ray):
    bundle = app_with_ray.build_bundle(ray_version="2.50.0")
    expected = {"common": "1.0", "dep": "2.0", "ray": "2.50.0"}
    assert get_versions(bundle.environments["new"]) == expected
    with pytest.raises(ConfigError, match=r"pinned to Ray 2\.50"):
        check_bundle_compatibility(bundle, Target(ray="2.60.0"))


def test_setting_may_name_package_of_one_environment(workspace, tmp_path):
    wheel = create_wheel(tmp_path, "more")
    bundle = workspace.build_bundle(
        environments={"serve": {"packages": [str(wheel)]}},
        vendor=["more"],
        build_on_node=["server"],
    )
    serve = bundle.environments["serve"]
    assert get_versions(bundle.environment) == {}
    assert get_versions(serve) == {"more": "1.0"}
    assert [package.name for package in serve.packages if package.build_key] == ["server"]


@pytest.mark.slow
def test_environments_may_have_different_packages_with_same_name(project, node):
    sources = {"dep": [{"path": name, "extra": name} for name in "ab"]}
    app = project(
        uv={"sources": sources, "conflicts": [[{"extra": "a"}, {"extra": "b"}]]},
        files={"main.py": REPORT_MODULES},
        extras=["a"],
        environments={"b": {"extras": ["b"]}},
    )
    app.data["project"]["optional-dependencies"] = {"a": ["dep"], "b": ["dep"]}
    for name in "ab":
        files = {"src/dep/__init__.py": f"VERSION = {name!r}"}
        Project(app / name, "dep", backend="uv_build", files=files)
    bundle = app.save().lock().build_bundle(entrypoint="python main.py")
    assert run_in_environment(node, app, bundle, "")["dep"] == "a"
    assert run_in_environment(node, app, bundle, "b")["dep"] == "b"


@pytest.mark.parametrize(
    ("environments", "message"),
    [
        ({"x": {"extras": ["absent"]}}, "in the environment `x`"),
        ({"x": {"package": "absent"}}, "no member `absent`"),
        ({"x": {"vendor": True}}, "unknown key `environments.x.vendor`"),
        ({"../x": {}}, "letters, digits"),
        ({"": {}}, "letters, digits"),
    ],
)
def test_invalid_environment_is_rejected(project, environments, message):
    with pytest.raises(ConfigError, match=message):
        project().lock().build_bundle(environments=environments)


def test_environment_inherits_only_provided(configured_app):
    settings = load_config(Request(project=configured_app.directory)).environments["x"].settings
    assert settings.extras == []
    assert settings.groups == ["g"]
    assert settings.provided == ["torch"]


def test_cluster_overrides_one_key_of_environment(configured_app):
    settings = load_config(Request(project=configured_app.directory)).environments["y"].settings
    assert settings.groups == ["g"]
    assert settings.provided == ["vllm"]


def test_added_layer_overrides_provided_of_environment(configured_app):
    config = load_config(Request(project=configured_app.directory))
    config = config.with_layer({"provided": []}, "here")
    assert config.environments["y"].settings.provided == []


def test_config_command_shows_merged_environment(configured_app):
    settings = configured_app.run_cli("config", "--json").json["settings"]
    assert settings["environments.y"]["value"] == {"groups": ["g"], "provided": ["vllm"]}
