"""Relocking with the cluster's Ray, and with extra requirements."""

import re

import pytest
import tomli_w
from support.oracle import create_source_files, install_from_bundle, install_with_uv_sync
from support.projects import get_pinned_versions, read_wheel_files
from support.servers import IndexServer

from rayjob import BuildError, ConfigError
from rayjob.bundle.lock.lock_file import format_constraint
from rayjob.protocol.environment import DistributionFile, Pin

OLD_RAY = "2.52.1"
NEW_RAY = "2.61.0"
OLD_RAY_PINS = {"ray": OLD_RAY, "click": "8.2"}


@pytest.fixture(autouse=True)
def _publish_ray_releases(public_index):
    public_index.add_wheel("ray", OLD_RAY, ["click<8.3"])
    public_index.add_wheel("ray", NEW_RAY, ["click"])
    public_index.add_wheel("click", "8.2")
    public_index.add_wheel("click", "8.3")


def exclude_ray_files(files):
    return {name: text for name, text in files.items() if not name.startswith(("ray", "click"))}


@pytest.mark.slow
@pytest.mark.parametrize(
    "location",
    ["project uv.toml", "parent uv.toml", "parent pyproject", "user", "UV_CONFIG_FILE", "UV_INDEX"],
)
def test_relock_uses_uv_settings_from_every_location(
    create_app, public_index, index, tmp_path, monkeypatch, location
):
    index.add_wheel("inhouse", files={"inhouse.py": "private"})
    public_index.add_wheel("inhouse", files={"inhouse.py": "public"})
    settings = {"index": [{"url": index.simple_url}]}
    app = create_app("parent/app", deps=["ray", "inhouse"])
    del app.data["tool"]["uv"]
    if location == "project uv.toml":
        app.write({"uv.toml": tomli_w.dumps(settings)})
    elif location == "parent uv.toml":
        app.write({"../uv.toml": tomli_w.dumps(settings)})
    elif location == "parent pyproject":
        app.write({"../pyproject.toml": tomli_w.dumps({"tool": {"uv": settings}})})
    elif location == "user":
        app.write({"../config/uv/uv.toml": tomli_w.dumps(settings)})
        monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "parent/config"))
    elif location == "UV_CONFIG_FILE":
        settings["index"].append({"url": public_index.simple_url, "default": True})
        app.write({"../custom.toml": tomli_w.dumps(settings)})
        monkeypatch.setenv("UV_CONFIG_FILE", str(tmp_path / "parent/custom.toml"))
    else:
        monkeypatch.setenv("UV_INDEX", f"corp={index.simple_url}")
    bundle = app.save().lock().build_bundle(ray_version=OLD_RAY)
    assert get_pinned_versions(bundle) == {**OLD_RAY_PINS, "inhouse": "1.0"}
    assert exclude_ray_files(install_from_bundle(bundle)) == {"inhouse.py": "private"}
    assert exclude_ray_files(install_with_uv_sync(app)) == {"inhouse.py": "private"}


def test_relock_that_changes_a_package_source_is_rejected(
    create_app, public_index, index, monkeypatch
):
    index.add_wheel("inhouse")
    public_index.add_wheel("inhouse")
    app = create_app(deps=["ray", "inhouse"]).lock({"UV_INDEX": index.simple_url})
    monkeypatch.setattr("rayjob.bundle.builder.check_lock", lambda _: None)
    with pytest.raises(ConfigError, match=f"takes inhouse from {index.simple_url}"):
        app.build_bundle(ray_version=OLD_RAY)


@pytest.mark.slow
def test_relock_ignores_unused_requirements_and_changes_only_incompatible_pins(
    create_app, public_index, tmp_path
):
    for name in ("stable", "grouped", "extra"):
        public_index.add_wheel(name, "1.0")
    public_index.add_wheel("strict", requires=[f"ray>={NEW_RAY}"])
    # This index is stopped before the relock, which therefore must not need it.
    with IndexServer(tmp_path / "docs-index") as docs_index:
        docs_index.add_wheel("theme")
        uv = {
            "workspace": {"members": ["unused", "virtual"]},
            "index": [{"name": "docs", "url": docs_index.simple_url, "explicit": True}],
            "sources": {
                "theme": [{"index": "docs", "group": "docs"}],
                "virtual": {"workspace": True},
            },
        }
        app = create_app(deps=["ray", "virtual[used]"], uv=uv, extras=["all"], groups=["outer"])
        app.data["dependency-groups"] = {
            "docs": ["theme"],
            "dev": [f"ray=={NEW_RAY}"],
            "inner": ["grouped"],
            "outer": [{"include-group": "inner"}],
        }
        extras = {"unused": ["strict"], "used": ["extra"], "all": ["app[used]"]}
        app.data["project"]["optional-dependencies"] = extras
        create_app("app/unused", deps=["strict"])
        virtual = create_app("app/virtual", uv={"package": False})
        virtual_extras = {"used": ["stable"], "unused": ["strict"]}
        virtual.data["project"]["optional-dependencies"] = virtual_extras
        virtual.save()
        app.save().lock()
    public_index.add_wheel("stable", "2.0")
    snapshot = app.take_snapshot()

    locked_versions = get_pinned_versions(app.build_bundle())
    relocked_versions = get_pinned_versions(app.build_bundle(ray_version=OLD_RAY))

    assert locked_versions.keys() == {"ray", "click", "stable", "grouped", "extra"}
    assert relocked_versions == {**locked_versions, **OLD_RAY_PINS}
    assert app.take_snapshot() == snapshot


@pytest.mark.slow
def test_relock_keeps_the_locked_conflicting_extras_and_git_commits(
    create_app, project, public_index
):
    public_index.add_wheel("dep", "1.0")
    public_index.add_wheel("dep", "2.0")
    public_index.add_wheel("unbounded", requires=["dep"])
    public_index.add_wheel("bounded", requires=["dep<2"])
    remote = project("remote", backend="uv_build", files={"src/remote/__init__.py": "locked"})
    remote.commit()
    uv = {
        "conflicts": [[{"extra": "old"}, {"extra": "new"}]],
        "sources": {"remote": {"git": remote.directory.as_uri(), "branch": "main"}},
    }
    app = create_app(deps=["ray", "remote", "unbounded"], uv=uv)
    app.data["project"]["optional-dependencies"] = {"old": ["bounded"], "new": ["dep>=2"]}
    app.save().lock()
    remote.write({"src/remote/__init__.py": "modified"}).commit()
    public_index.add_wheel("dep", "3.0")
    for extra in ("old", "new"):
        bundle = app.build_bundle(ray_version=OLD_RAY, extras=[extra])
        expected = exclude_ray_files(install_with_uv_sync(app, "--extra", extra))
        assert exclude_ray_files(install_from_bundle(bundle)) == expected


@pytest.mark.slow
def test_relock_never_requests_rayjob_from_an_index(create_app, project, public_index):
    app = create_app(deps=["ray"]).lock()
    public_index.add_wheel("rayjob", "99")
    other = project("other").write(create_source_files("other", ["rayjob"], named=False))
    # The build gets the running rayjob, and fails because this index lacks its dependencies.
    with pytest.raises(BuildError, match="rayjob"):
        app.build_bundle(ray_version=OLD_RAY, packages=[f"other @ {other.directory.as_uri()}"])
    assert not [path for _, path, _ in public_index.requests if "rayjob" in path]


def test_incompatible_ray_bound_is_reported_with_its_package(create_app, public_index):
    public_index.add_wheel("strict", requires=[f"ray>={NEW_RAY}"])
    app = create_app(deps=["strict"]).lock()
    with pytest.raises(ConfigError, match=r"(?s)strict.*override-dependencies"):
        app.build_bundle(ray_version=OLD_RAY)


def test_ray_release_that_no_index_has_is_reported(create_app):
    app = create_app(deps=["ray"]).lock()
    with pytest.raises(ConfigError, match="have that release"):
        app.build_bundle(ray_version="2.50.0")


def test_index_failure_is_not_reported_as_a_conflict(create_app, public_index, monkeypatch):
    app = create_app(deps=["ray"]).lock()
    monkeypatch.setenv("UV_HTTP_RETRIES", "0")
    public_index.handle_request = lambda request: request.reply(500)
    with pytest.raises(BuildError, match=r"(?s)500.*needs the indexes"):
        app.build_bundle(ray_version=OLD_RAY)


@pytest.mark.slow
def test_extra_requirement_on_a_branch_gets_the_latest_commit(create_app, project):
    remote = project("lib", backend="uv_build")
    app = create_app().lock()
    for content in ("1", "2"):
        remote.write({"src/lib/__init__.py": content}).commit()
        bundle = app.build_bundle(packages=[f"lib @ git+{remote.directory.as_uri()}@main"])
        assert read_wheel_files(bundle, "lib")["lib/__init__.py"] == content.encode()


def test_unpinned_extra_requirement_gets_the_latest_release(create_app, public_index):
    app = create_app().lock()
    for version in ("1", "2"):
        public_index.add_wheel("tool", version)
        assert get_pinned_versions(app.build_bundle(packages=["tool"])) == {"tool": version}


def test_pinned_extra_requirement_is_resolved_once(create_app, public_index):
    public_index.add_wheel("tool", "1")
    public_index.add_wheel("tool", "2")
    app = create_app().lock()
    app.build_bundle(packages=["tool==1"])
    public_index.requests.clear()
    assert get_pinned_versions(app.build_bundle(packages=["tool==1"])) == {"tool": "1"}
    assert not public_index.requests


@pytest.mark.slow
def test_relock_in_a_virtual_workspace_builds_only_the_members_in_use(create_app, public_index):
    public_index.add_wheel("tool")
    root = create_app("root", uv={"workspace": {"members": ["*"]}})
    del root.data["project"]
    root.data["dependency-groups"] = {"tools": ["tool"]}
    member = create_app("root/member", deps=["ray"])
    files = create_source_files("unused")
    pyproject = files["pyproject.toml"]
    files["pyproject.toml"] = pyproject.replace('version = "1.0"', 'dynamic = ["version"]')
    files["backend.py"] += "build_editable = build_wheel\n"
    unused = create_app("root/unused").write(files)
    root.save().lock()

    root_bundle = root.build_bundle(ray_version=OLD_RAY, groups=["tools"])
    assert get_pinned_versions(root_bundle) == {**OLD_RAY_PINS, "tool": "1.0"}
    unused.write({"backend.py": "raise SystemExit('this needs a GPU')"})
    assert get_pinned_versions(member.build_bundle(ray_version=OLD_RAY)) == OLD_RAY_PINS


def test_relock_keeps_the_locked_version_for_each_python(create_app, public_index):
    public_index.add_wheel("dep", "1.0")
    public_index.add_wheel("dep", "2.0")
    deps = ["ray", "dep<2; python_version < '3.12'", "dep>=2; python_version >= '3.12'"]
    app = create_app(deps=deps).lock()
    public_index.add_wheel("dep", "1.5")
    public_index.add_wheel("dep", "2.5")
    for options in ({"ray_version": OLD_RAY}, {"packages": ["uv==0.14.0"]}):
        pins = app.build_bundle(**options).environment.pins
        assert [pin.version for pin in pins if pin.name == "dep"] == ["1.0", "2.0"]


def test_constraint_starts_at_the_oldest_python_with_a_wheel():
    names = ["dep-1-cp312-cp312-linux_x86_64.whl", "dep-1-0-cp39-abi3-linux_x86_64.whl"]
    pin = Pin("dep", "1", wheels=tuple(DistributionFile(name=name) for name in names))
    assert format_constraint(pin) == "dep==1; python_version >= '3.9'"


def test_constraint_applies_to_every_python_if_there_is_an_sdist():
    wheel = DistributionFile(name="dep-1-cp312-cp312-linux_x86_64.whl")
    pin = Pin("dep", "1", wheels=(wheel,), sdist=DistributionFile(name="dep-1.tar.gz"))
    assert format_constraint(pin) == "dep==1"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--all-groups", {"for-root", "for-member"}),
        ("--all-groups --package member", {"for-root", "for-member"}),
        ("--all-extras", {"for-extra"}),
    ],
)
def test_all_flags_select_the_same_packages_as_uv_in_a_workspace(
    create_app, public_index, flags, expected
):
    for name in ("for_root", "for_member", "for_extra"):
        public_index.add_wheel(name)
    member = create_app("root/member", deps=["ray"])
    member.data["project"]["optional-dependencies"] = {"extra": ["for-extra"]}
    member.data["dependency-groups"] = {"own": ["for-member"]}
    member.save()
    root = create_app(
        "root", uv={"workspace": {"members": ["member"]}}, entrypoint=f"uv run {flags} x"
    )
    del root.data["project"]
    root.data["dependency-groups"] = {"shared": ["for-root"]}
    exported = root.save().lock().run_uv("export", "--no-annotate", *flags.split())
    assert set(re.findall(r"for-\w+(?===)", exported)) == expected
    assert get_pinned_versions(root.build_bundle(ray_version=OLD_RAY)).keys() == {
        *OLD_RAY_PINS,
        *expected,
    }
