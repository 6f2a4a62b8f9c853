"""A bundle pins the packages that `uv sync` installs."""

import pytest
from support.oracle import create_source_files, install_from_bundle, install_with_uv_sync
from support.projects import Project, get_pinned_versions, read_wheel_files

from rayjob import ConfigError

MACOS, NOT_MACOS = "sys_platform == 'darwin'", "sys_platform != 'darwin'"
ARM, NOT_ARM = "platform_machine == 'aarch64'", "platform_machine != 'aarch64'"


@pytest.fixture
def create_two_index_app(create_app, public_index, index):
    """Return a factory of projects that take one version of torch from an index for each marker."""

    def create(test_marker, public_marker):
        index.add_wheel("torch", files={"torch.py": "test"})
        public_index.add_wheel("torch", files={"torch.py": "public"})
        indexes = [
            {"name": "test", "url": index.simple_url, "explicit": True},
            {"name": "public", "url": public_index.simple_url, "explicit": True},
        ]
        sources = [
            {"index": "test", "marker": test_marker},
            {"index": "public", "marker": public_marker},
        ]
        uv = {"index": indexes, "sources": {"torch": sources}}
        return create_app(deps=["torch"], uv=uv).lock()

    return create


@pytest.mark.parametrize("markers", [(MACOS, NOT_MACOS), (NOT_MACOS, MACOS)])
def test_version_from_two_indexes_keeps_the_source_of_each_platform(create_two_index_app, markers):
    app = create_two_index_app(*markers)
    assert install_from_bundle(app.build_bundle()) == install_with_uv_sync(app)


def test_vendored_wheels_with_one_filename_are_stored_separately(create_two_index_app):
    app = create_two_index_app(ARM, NOT_ARM)
    bundle = app.build_bundle(vendor=["torch"])
    hashes = {bundle.entries[pin.wheels[0].path].sha256 for pin in bundle.environment.pins}
    assert len(hashes) == 2
    assert install_from_bundle(bundle) == install_with_uv_sync(app)


def test_local_packages_with_one_name_keep_their_markers(create_app, tmp_path):
    sources = []
    for name, marker in {"arm": ARM, "other": NOT_ARM}.items():
        Project(tmp_path / name, "dep", backend="uv_build", files={"src/dep/__init__.py": name})
        sources.append({"path": f"../{name}", "marker": marker})
    app = create_app(deps=["dep"], uv={"sources": {"dep": sources}}).lock()
    bundle = app.build_bundle()
    assert len({package.wheel for package in bundle.environment.packages}) == 2
    assert install_from_bundle(bundle) == install_with_uv_sync(app)


@pytest.mark.slow
def test_two_subdirectories_of_one_commit_are_two_packages(create_app, project):
    names = ["one", "two"]
    repository = project("repository")
    for name in names:
        files = create_source_files(name)
        repository.write({f"{name}/{path}": text for path, text in files.items()})
    repository.commit()
    url = repository.directory.as_uri()
    sources = {name: {"git": url, "subdirectory": name} for name in names}
    app = create_app(deps=names, uv={"sources": sources}).lock()
    assert "two.json" in read_wheel_files(app.build_bundle(), "two")
    assert install_from_bundle(app.build_bundle(build_on_node=names)) == install_with_uv_sync(app)


@pytest.mark.parametrize(
    ("variable", "value", "groups", "expected_names"),
    [
        ("UV_DEV", "1", [], []),
        ("UV_NO_DEV", "1", ["dev"], ["tool"]),
        ("UV_NO_GROUP", "dev", ["dev"], ["tool"]),
        ("UV_NO_INSTALL_LOCAL", "1", [], []),
        ("UV_NO_EDITABLE", "1", [], []),
    ],
)
def test_uv_selection_variables_do_not_change_the_pins(
    create_app, public_index, monkeypatch, tmp_path, variable, value, groups, expected_names
):
    public_index.add_wheel("tool")
    app = create_app(backend="uv_build", groups=groups)
    app.data["dependency-groups"] = {"dev": ["tool"]}
    app.save().lock()
    with monkeypatch.context() as patch:
        patch.setenv(variable, value)
        patch.setenv("RAYJOB_CACHE_DIR", str(tmp_path / "cache"))
        bundle = app.build_bundle()
    assert list(get_pinned_versions(bundle)) == expected_names
    assert bundle.digest == app.build_bundle().digest


def test_conflicting_extras_of_two_members_are_rejected(create_app, public_index):
    public_index.add_wheel("dep", "1.0")
    public_index.add_wheel("dep", "2.0")
    conflict = [{"package": "app", "extra": "old"}, {"package": "lib", "extra": "new"}]
    app = create_app(uv={"workspace": {"members": ["lib"]}, "conflicts": [conflict]})
    app.data["project"]["optional-dependencies"] = {"old": ["dep==1.0"]}
    lib = create_app("app/lib")
    lib.data["project"]["optional-dependencies"] = {"new": ["dep==2.0"]}
    lib.save()
    app.save().lock()
    with pytest.raises(ConfigError, match="dep in two versions"):
        app.build_bundle(extras=["old", "lib[new]"])
