"""`packages` with the options, paths and hashes of a requirements file."""

import hashlib

import pytest
from support.oracle import create_source_files, install_from_bundle
from support.projects import create_wheel, get_pinned_versions
from support.servers import IndexServer, PrivateCa

from rayjob import BuildError, ConfigError
from rayjob.config.runtime_env import convert_runtime_env

SECRET = "Zq81xKp0w7Rv53mTd9Lc"

pytestmark = pytest.mark.slow


@pytest.fixture
def app(create_app, public_index):
    """A project that locks `base` 1.0. Its index also has a newer `base`, and a public `x`."""
    public_index.add_wheel("base", files={"base.py": "locked"})
    app = create_app(deps=["base"]).lock()
    public_index.add_wheel("base", "2.0")
    public_index.add_wheel("x", "9.0", files={"x.py": "public"})
    return app


def install_packages(app, packages, **options):
    return install_from_bundle(app.build_bundle(packages=packages, **options))


def test_install_options_select_the_source_of_new_packages_only(app):
    create_wheel(
        app / "w", "x", requires=["base", "colorama; os_name == 'nt'"], files={"x.py": "w"}
    )
    create_wheel(app / "w", "base", files={"base.py": "w"})
    options = ["--no-index", f"--find-links={app / 'w'}"]
    request = convert_runtime_env(
        {"uv": {"packages": ["x"], "uv_pip_install_options": options}}, ""
    )
    assert install_packages(app, request.flags["packages"]) == {"base.py": "locked", "x.py": "w"}


def test_private_index_in_an_included_file_is_vendored_without_its_password(
    app, tmp_path, monkeypatch
):
    monkeypatch.setenv("INDEX_PASSWORD", "Zq81xKp0w7")
    with IndexServer(tmp_path / "private", login="user:Zq81xKp0w7") as private:
        private.add_wheel("x", requires=["base"], files={"x.py": "private"})
        private.add_wheel("base", "3.0")
        url = private.simple_url.replace("//", "//user:${INDEX_PASSWORD}@")
        app.write({"r/main.txt": "-r index.txt\nx", "r/index.txt": f"--extra-index-url {url}"})
        bundle = app.build_bundle(packages=["-r r/main.txt"])
    assert install_from_bundle(bundle) == {"base.py": "locked", "x.py": "private"}
    assert not any(b"Zq81xKp0w7" in blob.read() for blob in bundle.entries.values())


@pytest.mark.parametrize("credential", ["password", "token"])
def test_credential_in_an_included_file_of_any_name_is_not_bundled(app, index, credential):
    index.add_wheel("x")
    if credential == "token":
        index.prefix = f"/{SECRET}"
    login = "" if index.prefix else f"user:{SECRET}@"
    url = f"http://{login}{index.host}{index.prefix}/simple"
    app.write({"gpu.txt": f"--extra-index-url {url}\nx"})
    with pytest.raises(ConfigError, match=r"gpu\.txt contains the credential"):
        app.build_bundle(packages=["-r gpu.txt"])


def test_index_token_is_removed_from_packaging_files(app, index):
    index.add_wheel("x")
    index.prefix = f"/{SECRET}"
    app.data["tool"]["rayjob"] = {"packages": [f"-i {index.url}/{SECRET}/simple", "x"]}
    app.write({"dev-requirements.txt": f"-i {index.url}/{SECRET}/simple"})
    bundle = app.save().build_bundle()
    assert not any(SECRET.encode() in blob.read() for blob in bundle.entries.values())


def test_sources_apply_to_requirements_but_do_not_add_constraints(app, index):
    index.add_wheel("x", files={"x.py": "private"})
    index.add_wheel("y", files={"y.py": "private"})
    sources = {"x": {"index": "test"}, "y": {"index": "test"}}
    app.data["tool"]["uv"].update(index.get_uv_settings(explicit=True), sources=sources)
    app.save().lock().write({"c.txt": "y<2"})
    assert install_packages(app, ["-c c.txt", "x"]) == {"base.py": "locked", "x.py": "private"}


@pytest.mark.parametrize("options", [{}, {"vendor": True}], ids=["on nodes", "locally"])
def test_build_of_an_added_package_searches_the_listed_indexes(app, public_index, options):
    public_index.add_wheel("helper", "9.0", files={"helper.py": "VERSION = 'public'"})
    with IndexServer(app / "../private") as private:
        private.add_wheel("helper", files={"helper.py": "VERSION = 'private'"})
        private.add_sdist("lib", create_source_files("lib", requires=["helper"]))
        files = install_packages(app, [f"--extra-index-url {private.simple_url}", "lib"], **options)
    assert '"helper": "private"' in files["lib.json"]


@pytest.mark.parametrize("options", [["--trusted-host 127.0.0.1"], []])
def test_packages_of_an_index_with_a_private_ca_are_vendored(app, tmp_path, monkeypatch, options):
    authority = PrivateCa(tmp_path)
    if not options:
        monkeypatch.setenv("SSL_CERT_FILE", str(authority.path))
    with IndexServer(
        tmp_path / "private", tls_context=authority.create_server_context()
    ) as private:
        private.add_wheel("x", files={"x.py": "private"})
        bundle = app.build_bundle(packages=[*options, f"-i {private.simple_url}", "x"])
    assert install_from_bundle(bundle)["x.py"] == "private"


def test_user_defaults_for_uv_pip_do_not_change_the_resolution(app, public_index, tmp_path):
    public_index.add_wheel("y", requires=["x"])
    with (tmp_path / "system/uv/uv.toml").open("a") as file:
        file.write("[pip]\ngenerate-hashes = true\nno-deps = true\nno-strip-extras = true\n")
    assert "x" in get_pinned_versions(app.build_bundle(packages=["--pre", "y[extra]"]))


def test_directory_with_an_exact_version_is_resolved_again_after_an_edit(app):
    files = {f"../lib/{name}": text for name, text in create_source_files("lib").items()}
    app.write({**files, "c.txt": "lib==1.0\nx==9.0"})
    app.build_bundle(packages=["-c c.txt", "../lib"])
    text = files["../lib/pyproject.toml"].replace("[project]", '[project]\ndependencies = ["x"]')
    app.write({"../lib/pyproject.toml": text})
    assert "x" in get_pinned_versions(app.build_bundle(packages=["-c c.txt", "../lib"]))


def test_index_url_replaces_the_configured_default_index(app, index):
    index.add_wheel("x")
    pins = app.build_bundle(packages=[f"-i {index.simple_url}", "x"]).environment.pins
    assert [pin.index for pin in pins if pin.name == "x"] == [index.simple_url]


def test_constraints_and_prereleases_apply_after_each_edit(app, public_index):
    public_index.add_wheel("x", "10.0rc1")
    for text, expected in [("--pre", "10.0rc1"), ("--pre\n-c c.txt", "9.0")]:
        app.write({"r.txt": f"{text}\nx", "c.txt": "x<9.5"})
        assert get_pinned_versions(app.build_bundle(packages=["-r r.txt"]))["x"] == expected


def test_edit_of_a_file_of_specifiers_is_not_served_from_the_cache(app, public_index):
    public_index.add_wheel("x", "8.0")
    for version in ("8.0", "9.0"):
        app.write({"r.txt": f"x=={version}  # pinned"})
        assert get_pinned_versions(app.build_bundle(packages=["-r r.txt"]))["x"] == version


def test_extra_of_a_locked_package_adds_its_dependencies(create_app, public_index):
    public_index.add_wheel("base", requires=["x; extra == 'more'\nProvides-Extra: more"])
    public_index.add_wheel("x")
    bundle = create_app(deps=["base"]).lock().build_bundle(packages=["--pre", "base[more]"])
    assert get_pinned_versions(bundle) == {"base": "1.0", "x": "1.0"}


def test_requirement_that_conflicts_with_the_lock_is_rejected(app):
    with pytest.raises(BuildError, match=r"(?s)cannot resolve `packages`.*base"):
        app.build_bundle(packages=["--pre", "base>=2"])


def test_command_line_options_are_passed_to_uv(app, public_index):
    public_index.add_wheel("y", "1.0", requires=["absent"])
    public_index.add_wheel("y", "2.0")
    options = ["--no-deps", "--resolution lowest", "--prerelease=allow", "--no-cache-dir"]
    options += ["--index-strategy first-index", "--keyring-provider disabled"]
    options += ["--trusted-host 127.0.0.1", "--torch-backend cpu"]
    bundle = app.build_bundle(packages=[*options, "y"])
    assert get_pinned_versions(bundle) == {"base": "1.0", "y": "1.0"}


def test_hashes_are_enforced(app, public_index):
    (wheel,) = public_index.directory.glob("x-*")
    sha256 = hashlib.sha256(wheel.read_bytes()).hexdigest()
    packages = ["x==9.0 \\", f"  --hash=sha256:{sha256}"]
    assert install_packages(app, packages)["x.py"] == "public"
    with pytest.raises(ConfigError, match=r"no file of x 9\.0 matches"):
        app.build_bundle(packages=[f"x==9.0 --hash=sha256:{'0' * 64}"])


def test_directory_without_a_name_is_built(app):
    app.write({f"../lib/{name}": text for name, text in create_source_files("lib").items()})
    assert "lib.json" in install_packages(app, ["../lib"])


def test_editable_lines_are_imported_from_source(project, node):
    project("lib", backend="uv_build")
    app = project(backend="uv_build", packages=["-e .", "-e ../lib", "six"]).lock()
    code = "import app, lib, six; print('site-packages' in lib.__file__ + app.__file__)"
    assert node.run_job(app, "python", "-c", code).ok.stdout == "False\n"
