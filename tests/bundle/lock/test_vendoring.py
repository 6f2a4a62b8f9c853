"""Which distributions are vendored, and what the cache stores about them."""

import json
import os
import sys
import zipfile
from pathlib import Path

import pytest
from support.clusters import find_python
from support.oracle import create_source_files, install_from_bundle, install_with_uv_sync
from support.projects import EXCLUDE_NEWER, create_job_source, create_wheel
from support.servers import IndexServer

from rayjob import BuildError, ConfigError
from rayjob.bundle.lock import resolution_cache
from rayjob.config.loader import Request, load_config

PLATFORMS = ["x86_64-manylinux_2_28", "aarch64-manylinux_2_28"]
X86_TAG = "py3-none-manylinux_2_17_x86_64"
ARM_TAG = "py3-none-manylinux_2_17_aarch64"


def list_vendored_filenames(pin):
    return [file.filename for file in pin.files if file.path]


def get_vendored_names(bundle):
    return {pin.name for pin in bundle.environment.pins if pin.files[0].path}


def list_cache_files(pattern):
    return [path for path in Path(os.environ["RAYJOB_CACHE_DIR"]).glob(pattern) if path.is_file()]


def search_cache(text):
    return [path for path in list_cache_files("v*/**/*") if text.encode() in path.read_bytes()]


def test_installer_comes_from_a_default_index_with_no_upload_times(create_app, index):
    index.add_wheel("dep")
    index.add_wheel("uv", "0.14.0")
    app = create_app(deps=["dep"], uv=index.get_uv_settings(default=True))
    app.data["tool"]["uv"]["exclude-newer"] = EXCLUDE_NEWER
    environment = app.save().lock().build_bundle().environment
    assert environment.installer.wheels[0].url.startswith(index.url)
    assert environment.installer.index == environment.pins[0].index
    assert app.build_bundle(vendor=True).environment.installer.wheels[0].path


def test_default_index_is_recorded_even_if_it_lacks_uv(create_app, public_index):
    public_index.add_wheel("dep")
    next(public_index.directory.glob("uv-*")).unlink()
    installer = create_app(deps=["dep"]).lock().build_bundle().environment.installer
    assert installer.files == ()
    assert installer.index == public_index.simple_url


def test_named_default_index_in_a_variable_gets_its_credentials(create_app, tmp_path, monkeypatch):
    with IndexServer(tmp_path / "corp", login="me:named-password") as corp_index:
        corp_index.add_wheel("dep")
        corp_index.add_wheel("uv", "0.14.0")
        monkeypatch.setenv("UV_DEFAULT_INDEX", f"corp={corp_index.simple_url}")
        monkeypatch.setenv("UV_INDEX_CORP_USERNAME", "me")
        monkeypatch.setenv("UV_INDEX_CORP_PASSWORD", "named-password")
        app = create_app(deps=["dep"]).lock()
        bundle = app.build_bundle()
        expected = install_with_uv_sync(app)
    assert install_from_bundle(bundle) == expected
    assert not search_cache("named-password")


def test_index_is_probed_again_after_the_cache_is_invalidated(create_app, index, monkeypatch):
    index.add_wheel("dep")
    app = create_app(deps=["dep"], uv=index.get_uv_settings()).lock()
    monkeypatch.setenv("UV_INDEX_TEST_USERNAME", "me")
    monkeypatch.setenv("UV_INDEX_TEST_PASSWORD", "new-password")
    assert get_vendored_names(app.build_bundle()) == set()
    index.login = "me:new-password"
    resolution_cache.invalidate_cache(load_config(Request(project=app.directory)))
    assert get_vendored_names(app.build_bundle()) == {"dep"}


def test_token_in_an_index_path_is_never_stored(create_app, index):
    index.prefix = "/k3Xq9TzLw2Rb7VnA"
    index.add_wheel("dep")
    uv = {"index": [{"url": f"{index.url}{index.prefix}/simple"}]}
    app = create_app(deps=["dep"], uv=uv).lock()
    bundle = app.build_bundle()
    assert get_vendored_names(bundle) == {"dep"}
    assert index.prefix not in repr(bundle.environment)
    assert not search_cache(index.prefix)


def test_password_in_a_requirement_is_removed_from_cached_wheels(create_app, tmp_path):
    with IndexServer(tmp_path / "corp", login="me:wheel-password") as corp_index:
        wheel = corp_index.add_wheel("dep")
        url = f"http://me:wheel-password@{corp_index.host}/files/{wheel.name}"
        app = create_app(deps=[f"dep @ {url}"], backend="uv_build", editable=False).lock()
        assert install_from_bundle(app.build_bundle()) == install_with_uv_sync(app)
    cached_wheels = list_cache_files("v*/*/*/app-1.0*.whl")
    assert cached_wheels
    for path in cached_wheels:
        with zipfile.ZipFile(path) as archive:
            assert b"wheel-password" not in archive.read("app-1.0.dist-info/METADATA")
    assert not search_cache("wheel-password")


@pytest.mark.slow
def test_replaced_wheel_in_a_flat_index_invalidates_the_cache(create_app, tmp_path):
    create_wheel(tmp_path / "links", "dep", files={"dep.py": "first"})
    app = create_app(deps=["dep"], uv={"find-links": ["../links"]}).lock()
    assert install_from_bundle(app.build_bundle()) == {"dep.py": "first"}
    create_wheel(tmp_path / "links", "dep", files={"dep.py": "second"})
    app.run_uv("lock", "--upgrade-package", "dep")
    assert install_from_bundle(app.build_bundle()) == {"dep.py": "second"}
    assert install_with_uv_sync(app) == {"dep.py": "second"}


def test_private_package_for_another_python_is_vendored_only_if_the_node_python_is_unknown(
    create_app, tmp_path
):
    wheel = create_wheel(tmp_path, "dep")
    uv = {"sources": {"dep": {"path": f"../{wheel.name}"}}}
    app = create_app(deps=["dep; python_version >= '3.15'"], uv=uv).lock()
    assert get_vendored_names(app.build_bundle()) == {"dep"}
    assert app.build_bundle(python_version="3.12").environment.pins == ()


@pytest.mark.parametrize(
    ("platform", "expected_tags"),
    [(PLATFORMS, [X86_TAG, ARM_TAG]), (PLATFORMS[1], [ARM_TAG])],
)
def test_wheel_is_vendored_for_each_platform(create_app, tmp_path, platform, expected_tags):
    for tag in (X86_TAG, ARM_TAG, "py3-none-macosx_11_0_arm64"):
        create_wheel(tmp_path / "links", "dep", tag=tag, files={"dep.py": tag})
    create_wheel(tmp_path / "links", "pure")
    app = create_app(deps=["dep", "pure"], uv={"find-links": ["../links"]}).lock()
    bundle = app.build_bundle(python_platform=platform)
    dep, pure = bundle.environment.pins
    assert list_vendored_filenames(dep) == [f"dep-1.0-{tag}.whl" for tag in expected_tags]
    assert list_vendored_filenames(pure) == ["pure-1.0-py3-none-any.whl"]
    assert {file.path for file in dep.files} <= bundle.entries.keys()


@pytest.mark.parametrize("settings", [{"vendor": True}, {"provided": True}])
def test_installer_is_vendored_for_each_platform(create_app, public_index, settings):
    for tag in (X86_TAG, ARM_TAG):
        public_index.add_wheel("uv", "0.14.0", tag=tag)
    app = create_app(backend="uv_build").lock()
    installer = app.build_bundle(python_platform=PLATFORMS, **settings).environment.installer
    expected_names = [f"uv-0.14.0-{tag}.whl" for tag in (X86_TAG, ARM_TAG)]
    assert list_vendored_filenames(installer) == expected_names


def test_sdist_is_vendored_for_a_platform_with_no_wheel(create_app, public_index):
    public_index.add_wheel("dep", tag=ARM_TAG)
    public_index.add_sdist("dep", create_source_files("dep"))
    app = create_app(deps=["dep"]).lock()
    (pin,) = app.build_bundle(vendor=["dep"], python_platform=PLATFORMS).environment.pins
    assert list_vendored_filenames(pin) == [f"dep-1.0-{ARM_TAG}.whl", "dep-1.0.tar.gz"]


@pytest.mark.parametrize("vendor", [True, False])
def test_listed_platform_with_no_file_is_rejected(create_app, public_index, vendor):
    public_index.add_wheel("dep", tag=X86_TAG)
    app = create_app(deps=["dep"]).lock()
    with pytest.raises(ConfigError, match=f"dep .*has no .* on {PLATFORMS[1]}"):
        app.build_bundle(vendor=vendor, python_platform=PLATFORMS, python_version="3.14")


def test_platform_that_a_marker_excludes_needs_no_file(create_app, public_index):
    public_index.add_wheel("dep", tag=ARM_TAG)
    app = create_app(deps=["dep; platform_machine == 'aarch64'"]).lock()
    (pin,) = app.build_bundle(vendor=True, python_platform=PLATFORMS).environment.pins
    assert list_vendored_filenames(pin) == [f"dep-1.0-{ARM_TAG}.whl"]


def test_wheel_with_the_highest_build_tag_is_vendored(create_app, tmp_path):
    for build_tag in ("1", "2"):
        tag = f"{build_tag}-py3-none-any"
        create_wheel(tmp_path / "links", "dep", tag=tag, files={"dep.py": build_tag})
    app = create_app(deps=["dep"], uv={"find-links": ["../links"]}).lock()
    assert install_from_bundle(app.build_bundle()) == install_with_uv_sync(app) == {"dep.py": "2"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("files", "settings", "expected_filename"),
    [
        ({}, {"vendor": True}, "dep-1.0-py3-none-any.whl"),
        ({"kernel.cu": ""}, {"vendor": True}, "dep-1.0.tar.gz"),
        ({"kernel.cu": ""}, {"build_locally": ["dep"]}, "dep-1.0-py3-none-any.whl"),
        ({}, {"vendor": True, "python_version": "3.99"}, "dep-1.0.tar.gz"),
    ],
    ids=["pure", "native source", "build-locally", "no such Python here"],
)
def test_sdist_is_built_locally_only_if_a_node_would_build_the_same(
    create_app, public_index, files, settings, expected_filename
):
    public_index.add_sdist("dep", {**create_source_files("dep"), **files})
    (pin,) = create_app(deps=["dep"]).lock().build_bundle(**settings).environment.pins
    assert list_vendored_filenames(pin) == [expected_filename]


def test_local_build_for_another_platform_is_not_vendored(create_app, public_index):
    files = create_source_files("dep")
    files["backend.py"] = files["backend.py"].replace("py3-none-any", X86_TAG)
    public_index.add_sdist("dep", files)
    app = create_app(deps=["dep"], vendor=True, python_platform=PLATFORMS).lock()
    (pin,) = app.build_bundle().environment.pins
    assert list_vendored_filenames(pin) == ["dep-1.0.tar.gz"]
    with pytest.raises(BuildError, match="built here, cannot run with"):
        app.build_bundle(build_locally=["dep"])


@pytest.mark.slow
def test_vendored_sdist_is_built_with_the_node_python(create_app, public_index, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(find_python("3.12")).parent), prepend=os.pathsep)
    files = create_source_files("dep")
    files["backend.py"] += "import sys; os.environ['FLAVOUR'] = str(sys.version_info.minor)"
    public_index.add_sdist("dep", files)
    bundle = create_app(deps=["dep"]).lock().build_bundle(vendor=True, python_version="3.12")
    assert json.loads(install_from_bundle(bundle)["dep.json"])["FLAVOUR"] == "12"


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the wheels are for Linux")
def test_node_installs_the_vendored_wheel_of_its_platform(node, create_app, tmp_path):
    for tag in (X86_TAG, ARM_TAG):
        create_wheel(tmp_path / "links", "dep", tag=tag, files={"dep.py": f"TAG = {tag!r}"})
    app = create_app(deps=["dep"], uv={"find-links": ["../links"]}).lock()
    source = create_job_source("import dep; report(dep.TAG)")
    for platforms in (PLATFORMS, PLATFORMS[::-1]):
        result = node.run_job(app, "python", "-c", source, python_platform=platforms)
        assert result.report.endswith(os.uname().machine)
