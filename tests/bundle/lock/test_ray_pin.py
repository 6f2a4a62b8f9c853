"""Which versions move when Ray is pinned, and the reason that is reported for each."""

import logging
import platform
import sys

import pytest
from support.oracle import install_from_bundle, install_with_uv_sync
from support.projects import get_pinned_versions
from support.servers import IndexServer
from support.settings import load_project_config

from rayjob import BuildError, ConfigError
from rayjob.bundle.lock.model import ExtraRequirements
from rayjob.bundle.lock.resolver import resolve_pins
from rayjob.bundle.target import Target
from rayjob.bundle.uv_config import UvConfig

OLD_RAY = "2.52.1"
NEW_RAY = "2.61.0"
RAY_NOTE = f"pinned to the cluster's Ray, which moves ray {NEW_RAY} → {OLD_RAY}"


@pytest.fixture
def publish_ray(public_index):
    """Return a function that publishes both Rays, given the requirements of the older one."""

    def publish(*old_requirements):
        public_index.add_wheel("ray", OLD_RAY, old_requirements)
        public_index.add_wheel("ray", NEW_RAY, ["click"])
        for version in ("8.2", "8.3"):
            public_index.add_wheel("click", version)

    return publish


@pytest.fixture(autouse=True)
def _capture_notes(caplog):
    caplog.set_level(logging.INFO, "rayjob")


def edit_listing(index, wheel, old_text, new_text):
    """Replace `old_text` in the link to `wheel`. Its file is still served."""
    handle_request = index.handle_request

    def handle_edited_request(request):
        def reply(status, body=b"", **headers):
            links = body.split(b"</a>")
            links = [
                link.replace(old_text, new_text) if wheel.name.encode() in link else link
                for link in links
            ]
            send_reply(status, b"</a>".join(links), **headers)

        send_reply = request.reply
        if request.path.startswith("/simple"):
            request.reply = reply
        try:
            handle_request(request)
        finally:
            request.reply = send_reply

    index.handle_request = handle_edited_request


def yank_release(index, wheel):
    edit_listing(index, wheel, b"<a ", b'<a data-yanked="broken" ')


def unlist_release(index, wheel):
    edit_listing(index, wheel, b"<a ", b"<span ")


def delete_release(_index, wheel):
    wheel.unlink()


def build_for_old_ray(app, **options):
    return app.build_bundle(ray_version=OLD_RAY, python_version="3.12", **options)


def get_pin(bundle, name):
    (pin,) = (pin for pin in bundle.environment.pins if pin.name == name)
    return pin


def test_move_is_reported_with_the_requirement_of_ray(create_app, publish_ray, caplog):
    publish_ray("click<8.3")
    build_for_old_ray(create_app(deps=["ray"]).lock())
    reason = f"click 8.3 → 8.2, because Ray {OLD_RAY} requires click<8.3"
    assert caplog.messages == [RAY_NOTE, reason]


@pytest.mark.slow
def test_move_is_reported_if_the_project_allows_one_patch_release(create_app, publish_ray):
    publish_ray("click<8.3")
    app = create_app(deps=["ray"], python=f"=={platform.python_version()}").lock()
    bundle = app.build_bundle(ray_version=OLD_RAY)
    assert get_pin(bundle, "click").version == "8.2"
    assert bundle.manifest.lock_changes == (
        f"click 8.3 → 8.2, because Ray {OLD_RAY} requires click<8.3",
    )


def test_reason_is_reported_again_from_the_cache(create_app, publish_ray, public_index, caplog):
    publish_ray("click!=8.3")
    app = create_app(deps=["ray"]).lock()
    build_for_old_ray(app)
    expected = list(caplog.messages)
    caplog.clear()
    public_index.requests.clear()
    build_for_old_ray(app)
    assert "requires click!=8.3" in expected[1]
    assert caplog.messages == expected
    assert not public_index.requests


def test_move_through_a_new_dependency_names_the_chain(
    create_app, publish_ray, public_index, caplog
):
    publish_ray("helper")
    public_index.add_wheel("helper", requires=["click<8.3"])
    build_for_old_ray(create_app(deps=["ray", "click"]).lock())
    _, note = caplog.messages
    assert "requires click<8.3" in note
    assert f"Ray {OLD_RAY} requires helper" in note


def test_move_of_a_dependent_names_the_chain(create_app, publish_ray, public_index, caplog):
    publish_ray("click<8.3")
    public_index.add_wheel("typer", "1", ["click"])
    public_index.add_wheel("typer", "2", ["click>=8.3"])
    build_for_old_ray(create_app(deps=["ray", "typer"]).lock())
    (note,) = (message for message in caplog.messages if message.startswith("typer 2 → 1"))
    assert "typer 2 requires click>=8.3" in note
    assert f"Ray {OLD_RAY} requires click<8.3" in note


def test_requirement_for_another_platform_moves_nothing(create_app, publish_ray, caplog):
    publish_ray("click<8.3; sys_platform == 'darwin'")
    bundle = build_for_old_ray(create_app(deps=["ray", "click"]).lock(), vendor=["click"])
    assert "wheels/click-8.3-py3-none-any.whl" in bundle.entries
    assert caplog.messages == [RAY_NOTE]


@pytest.mark.slow
def test_bundle_for_any_python_moves_a_version_only_where_ray_requires(create_app, publish_ray):
    publish_ray("click<8.3; python_version < '3.11'")
    app = create_app(deps=["ray", "click"]).lock()
    installed = install_from_bundle(app.build_bundle(ray_version=OLD_RAY))
    expected = "8.2" if sys.version_info < (3, 11) else "8.3"
    assert expected in installed["click/__init__.py"]


@pytest.mark.slow
@pytest.mark.parametrize("withdraw", [yank_release, unlist_release, delete_release])
@pytest.mark.parametrize("requirement", ["polars", "polars<2"])
def test_withdrawn_release_stays(
    create_app, publish_ray, public_index, caplog, withdraw, requirement
):
    publish_ray("click")
    wheel = public_index.add_wheel("polars", "1.0", ["click"])
    app = create_app(deps=["ray", requirement]).lock()
    public_index.add_wheel("polars", "2.0")
    withdraw(public_index, wheel)
    if withdraw is delete_release:
        bundle = build_for_old_ray(app, provided=["polars"])
        assert [package.version for package in bundle.environment.provided] == ["1.0"]
    else:
        pin = get_pin(build_for_old_ray(app), "polars")
        assert [file.url for file in pin.files] == [f"{public_index.url}/files/{wheel.name}"]
        assert pin.index == public_index.simple_url
    assert caplog.messages == [RAY_NOTE]


@pytest.mark.slow
def test_unlisted_release_keeps_its_dependencies_and_extras(create_app, publish_ray, public_index):
    publish_ray("click<8.3")
    requirements = ["runtime==1.0", "click", "speedup; extra == 'fast'"]
    wheels = [
        public_index.add_wheel("polars", "1.0", requirements),
        public_index.add_wheel("runtime", "1.0"),
        public_index.add_wheel("speedup", "1.0"),
    ]
    app = create_app(deps=["ray", "polars[fast]"]).lock()
    public_index.add_wheel("polars", "2.0", ["runtime==2.0"])
    public_index.add_wheel("runtime", "2.0")
    for wheel in wheels:
        unlist_release(public_index, wheel)

    actual, expected = (
        {name: text for name, text in files.items() if not name.startswith(("ray", "click"))}
        for files in (install_from_bundle(build_for_old_ray(app)), install_with_uv_sync(app))
    )
    assert "speedup/__init__.py" in expected
    assert actual == expected


def test_unlisted_sdist_keeps_its_locked_dependencies(create_app, publish_ray, public_index):
    publish_ray()
    metadata = (
        "Metadata-Version: 2.2\nName: torch\nVersion: 1.0.dev1+cu1\nProvides-Extra: fast\n"
        "Requires-Dist: a\nRequires-Dist: b; extra == 'fast'\n"
    )
    sdist = public_index.add_sdist("torch", {"PKG-INFO": metadata}, "1.0.dev1+cu1")
    public_index.add_wheel("a")
    public_index.add_wheel("b")
    app = create_app(deps=["ray", "torch[fast]"]).lock()
    unlist_release(public_index, sdist)
    config = load_project_config(app)
    resolution = resolve_pins(
        UvConfig(config.project),
        config.settings,
        Target(OLD_RAY, "3.12"),
        ExtraRequirements([], {}, []),
    )
    assert resolution.versions == {"ray": OLD_RAY, "torch": "1.0.dev1+cu1", "a": "1.0", "b": "1.0"}


def test_unlisted_ray_of_an_explicit_index_is_replaced(create_app, publish_ray, public_index):
    publish_ray("click<8.3")
    uv = {**public_index.get_uv_settings(explicit=True), "sources": {"ray": {"index": "test"}}}
    del uv["index"][0]["exclude-newer"]
    uv["index"].append({"url": public_index.simple_url, "default": True})
    app = create_app(deps=["ray"], uv=uv).lock()
    unlist_release(public_index, public_index.directory / f"ray-{NEW_RAY}-py3-none-any.whl")
    assert get_pinned_versions(build_for_old_ray(app)) == {"ray": OLD_RAY, "click": "8.2"}


@pytest.mark.slow
def test_unlisted_release_of_an_explicit_private_index_stays(
    create_app, publish_ray, public_index, tmp_path
):
    publish_ray("click<8.3")
    with IndexServer(tmp_path / "private", login="user:password") as private_index:
        wheel = private_index.add_wheel("torch", "1.0", ["click"])
        url = private_index.simple_url.replace("//", "//user:password@")
        uv = {
            "index": [{"name": "nightly", "url": url, "explicit": True}],
            "sources": {"torch": {"index": "nightly"}},
        }
        app = create_app(deps=["ray", "torch"], uv=uv).lock()
        private_index.add_wheel("torch", "2.0")
        unlist_release(private_index, wheel)
        bundle = build_for_old_ray(app)
    assert bundle.entries[f"wheels/{wheel.name}"].read() == wheel.read_bytes()
    assert not [path for _, path, _ in public_index.requests if "torch" in path]


@pytest.mark.slow
def test_unlisted_release_stays_under_exclude_newer(create_app, publish_ray, public_index):
    publish_ray("click")
    wheel = public_index.add_wheel("polars", "1.0")
    uv = {**public_index.get_uv_settings(default=True), "exclude-newer": "2025-01-01T00:00:00Z"}
    app = create_app(deps=["ray", "polars"], uv=uv)
    app.data["tool"]["uv"] = uv
    app.save().lock()
    unlist_release(public_index, wheel)
    assert get_pin(build_for_old_ray(app), "polars").version == "1.0"


def test_unlisted_release_of_a_locked_script_stays(create_app, publish_ray, public_index):
    publish_ray("click")
    wheel = public_index.add_wheel("polars", "1.0")
    header = (
        '# /// script\n# requires-python = ">=3.10"\n# dependencies = ["ray", "polars"]\n# ///\n'
    )
    app = create_app(files={"job.py": header})
    app.run_uv("lock", "--script", "job.py")
    public_index.add_wheel("polars", "2.0")
    unlist_release(public_index, wheel)
    assert get_pin(build_for_old_ray(app, job=str(app / "job.py")), "polars").version == "1.0"


@pytest.mark.slow
def test_unlisted_release_that_ray_rules_out_moves(create_app, publish_ray, public_index, caplog):
    publish_ray("click<8.3")
    app = create_app(deps=["ray"]).lock()
    unlist_release(public_index, public_index.directory / "click-8.3-py3-none-any.whl")
    assert get_pinned_versions(build_for_old_ray(app))["click"] == "8.2"
    assert caplog.messages[1] == f"click 8.3 → 8.2, because Ray {OLD_RAY} requires click<8.3"


@pytest.mark.slow
@pytest.mark.parametrize("requirements", [["ray", "polars"], ["ray"]])
def test_move_that_uv_cannot_revert_is_rejected(
    create_app, publish_ray, public_index, requirements
):
    publish_ray("polars")
    public_index.add_wheel("ray", NEW_RAY, ["polars"])
    sdist = public_index.add_sdist("polars", {}, "1.0")
    # With this setting, uv rejects the stub wheel.
    app = create_app(deps=requirements, uv={"no-binary-package": ["polars"]}).lock()
    public_index.add_sdist("polars", {}, "2.0")
    unlist_release(public_index, sdist)
    with pytest.raises(ConfigError, match=r"moves polars 1\.0 → 2\.0, and uv cannot show"):
        build_for_old_ray(app)


@pytest.mark.slow
@pytest.mark.parametrize("withdraw", [yank_release, unlist_release])
@pytest.mark.parametrize("setting", ["packages", "from_source"])
def test_withdrawn_release_stays_with_extra_requirements(
    create_app, project, public_index, withdraw, setting
):
    wheel = public_index.add_wheel("polars", "1.0")
    public_index.add_wheel("tool", requires=["polars"])
    tool = project("tool", deps=["polars"], backend="uv_build")
    app = create_app(deps=["polars"]).lock()
    public_index.add_wheel("polars", "2.0")
    withdraw(public_index, wheel)
    bundle = app.build_bundle(
        **{setting: ["tool" if setting == "packages" else str(tool.directory)]}
    )
    pin = get_pin(bundle, "polars")
    assert [file.url for file in pin.files] == [f"{public_index.url}/files/{wheel.name}"]


def test_extra_requirement_that_rules_out_an_unlisted_release_is_rejected(create_app, public_index):
    wheel = public_index.add_wheel("polars", "1.0")
    public_index.add_wheel("tool", requires=["polars>=2"])
    app = create_app(deps=["polars"]).lock()
    public_index.add_wheel("polars", "2.0")
    unlist_release(public_index, wheel)
    with pytest.raises(BuildError, match="conflict with the locked versions"):
        app.build_bundle(packages=["tool"])
