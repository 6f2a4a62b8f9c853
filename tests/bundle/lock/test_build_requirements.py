"""With a bundle's settings, uv builds source packages as it does for the project."""

import copy
import io
import json
import zipfile

import pytest
from support.oracle import create_source_files, install_from_bundle, install_with_uv_sync
from support.projects import EXCLUDE_NEWER, UV, create_job_source, create_wheel, run_command
from support.servers import IndexServer

from rayjob import ConfigError

GET_REQUIRES_HOOK = """
def get_requires_for_build_wheel(config_settings=None):
    print("unrelated output")
    open("side-effect", "w")
    return ["helper"]
"""
NODE_ONLY_HOOK = """
def get_requires_for_build_wheel(config_settings=None):
    assert "HAS_GPU" in os.environ
    return ["helper"]
"""
NODE_ENV = {"HAS_GPU": "1"}
DEP_FROM_PATH = {"dep": {"path": "../dep"}}


def read_build_report(installed_files):
    """Return what the test backend recorded about the build of `dep`."""
    return json.loads(installed_files["dep.json"])


def run_build(node, app, bundle, name="dep", **options):
    """Install `bundle` on `node`, in a job that reports what the build of `name` recorded."""
    body = f"import site; report(json.load(open(site.getsitepackages()[0] + '/{name}.json')))"
    return node.run_job(app, "python", "-c", create_job_source(body), bundle=bundle, **options)


def list_requested_paths(index, name):
    return [path for _, path, _ in index.requests if f"/{name}" in path]


def list_vendored_requirements(bundle):
    files = (file for pin in bundle.environment.build_pins for file in pin.files)
    return [file.filename for file in files if file.path]


def get_login_settings(index, **index_options):
    return {"index": [{"url": f"http://{index.login}@{index.host}/simple", **index_options}]}


def create_node_only_files():
    """Return a package whose backend requires `helper`, and fails without $HAS_GPU."""
    files = create_source_files("dep")
    files["backend.py"] += NODE_ONLY_HOOK
    return files


@pytest.fixture
def private_index(public_index, tmp_path):
    """Serve `helper` 1.0 behind a password. The public index has a `helper` 9.0."""
    public_index.add_wheel("helper", "9.0")
    with IndexServer(tmp_path / "corp", login="me:corp-password") as server:
        server.add_wheel("helper", "1.0")
        yield server


@pytest.mark.slow
@pytest.mark.parametrize(
    "index_kind",
    [
        "public",
        "password",
        *(
            pytest.param(kind, marks=pytest.mark.slow)
            for kind in ("directory", "explicit", "default")
        ),
    ],
)
def test_build_requirement_comes_from_the_project_index(
    node, create_app, public_index, tmp_path, index_kind
):
    public_index.add_wheel("helper", "9.0")
    requirements = [] if index_kind == "explicit" else ["helper"]
    public_index.add_sdist("dep", create_source_files("dep", requirements))
    login = "me:build-password" if index_kind in ("password", "default") else None
    with IndexServer(tmp_path / "corp", login=login) as corp_index:
        corp_index.add_wheel("helper", "1.0")
        url = f"http://{login}@{corp_index.host}/simple" if login else corp_index.simple_url
        index_table = {"name": "corp", "url": url}
        uv = {"index": [index_table]}
        if index_kind == "directory":
            index_table |= {"url": "../corp", "format": "flat"}
        elif index_kind == "explicit":
            index_table["explicit"] = True
            uv["sources"] = {"helper": {"index": "corp"}}
            uv["extra-build-dependencies"] = {"dep": ["helper"]}
        elif index_kind == "default":
            index_table["default"] = True
            corp_index.add_sdist("dep", create_source_files("dep", ["helper"]))
        app = create_app(deps=["dep"], uv=uv).lock()
        bundle = app.build_bundle()
        report = run_build(node, app, bundle).report
        assert report == read_build_report(install_with_uv_sync(app, "--no-cache"))
    assert report["helper"] == "1.0"
    assert bool(list_vendored_requirements(bundle)) == (index_kind not in ("public", "explicit"))
    assert "build-password" not in repr(bundle.environment)
    assert str(tmp_path) not in repr(bundle.environment)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["index", "directory"])
def test_dynamic_build_requirement_comes_from_the_project_index(
    node, create_app, project, public_index, tmp_path, source
):
    public_index.add_wheel("helper", "9.0")
    files = create_source_files("dep")
    files["backend.py"] += GET_REQUIRES_HOOK
    with IndexServer(tmp_path / "corp", login="me:password") as corp_index:
        corp_index.add_wheel("helper", "1.0")
        uv = {"index": [{"url": f"http://me:password@{corp_index.host}/simple"}]}
        settings = {}
        if source == "index":
            public_index.add_sdist("dep", files)
        else:
            project("dep").write(files)
            uv["sources"] = DEP_FROM_PATH
            settings["build_on_node"] = ["dep"]
        app = create_app(deps=["dep"], uv=uv).lock()
        bundle = app.build_bundle(**settings)
        assert not (tmp_path / "dep/side-effect").exists()
        assert read_build_report(install_with_uv_sync(app, "--no-cache"))["helper"] == "1.0"
    assert run_build(node, app, bundle).report["helper"] == "1.0"


@pytest.mark.slow
def test_extra_build_dependency_is_vendored_without_its_password(
    node, create_app, public_index, tmp_path
):
    public_index.add_wheel("helper", "9.0")
    public_index.add_sdist("dep", create_source_files("dep"))
    with IndexServer(tmp_path / "corp", login="me:url-password") as corp_index:
        wheel = corp_index.add_wheel("helper")
        url = f"http://me:url-password@{corp_index.host}/files/{wheel.name}"
        uv = {
            "extra-build-dependencies": {"dep": [f"helper @ {url}"]},
            "extra-build-variables": {"dep": {"FLAVOUR": "mint"}},
            "config-settings-package": {"dep": {"mode": "fast"}},
        }
        app = create_app(deps=["dep"], uv=uv).lock()
        bundle = app.build_bundle()
        expected = read_build_report(install_with_uv_sync(app))
    assert expected == {"FLAVOUR": "mint", "helper": "1.0", "settings": {"mode": "fast"}}
    assert run_build(node, app, bundle).report == expected
    assert b"url-password" not in bundle.write(tmp_path / "out").read_bytes()


@pytest.mark.slow
def test_nodes_that_build_get_exclude_newer(project):
    bundle = project(deps=["six"], uv={"no-binary-package": ["six"]}).lock().build_bundle()
    assert bundle.environment.uv_settings["exclude-newer"] == EXCLUDE_NEWER


@pytest.mark.slow
def test_nodes_that_build_nothing_do_not_get_exclude_newer(project):
    bundle = project(deps=["six"]).lock().build_bundle()
    assert "exclude-newer" not in bundle.environment.uv_settings


@pytest.mark.slow
@pytest.mark.parametrize(("python", "python_tag"), [("3.10", "cp310"), ("3.14", "cp314")])
def test_build_requirements_are_resolved_for_the_node_python(
    create_app, public_index, tmp_path, python, python_tag
):
    for tag in ("cp310-none-any", "cp314-none-any"):
        create_wheel(tmp_path / "links", "helper", tag=tag)
    public_index.add_sdist("dep", create_source_files("dep", ["helper"]))
    app = create_app(deps=["dep"], uv={"find-links": ["../links"]}).lock()
    bundle = app.build_bundle(python_version=python)
    assert list_vendored_requirements(bundle) == [f"helper-1.0-{python_tag}-none-any.whl"]
    assert bundle.environment.installer.marker is None


@pytest.mark.slow
def test_package_with_only_setup_py_gets_its_extra_build_dependencies(project, tmp_path):
    setup = "import mdurl, setuptools\nsetuptools.setup(name='dep', version='1.0', py_modules=[])"
    dep = project("dep", files={"setup.py": setup})
    (dep / "pyproject.toml").unlink()
    uv = {"sources": DEP_FROM_PATH, "extra-build-dependencies": {"dep": ["mdurl"]}}
    bundle = project(deps=["dep"], uv=uv).lock().build_bundle(build_on_node=["dep"])
    source_zip = bundle.entries[bundle.environment.packages[0].source.path]
    zipfile.ZipFile(io.BytesIO(source_zip.read())).extractall(tmp_path / "node")
    run_command(UV, "build", "--no-config", "--wheel", cwd=tmp_path / "node")
    assert (tmp_path / "node/dist/dep-1.0-py3-none-any.whl").is_file()


def test_build_requirement_from_a_directory_is_rejected(create_app, project):
    project("helper", backend="uv_build")
    files = create_source_files("dep", ["helper"])
    files["pyproject.toml"] += '[tool.uv.sources]\nhelper = { path = "../helper" }\n'
    project("dep").write(files)
    app = create_app(deps=["dep"], uv={"sources": DEP_FROM_PATH}).lock()
    with pytest.raises(ConfigError, match="needs helper from git or from a directory"):
        app.build_bundle(build_on_node=["dep"])


def test_local_package_is_built_on_the_node_without_rayjob(create_app, project, public_index):
    public_index.add_wheel("rayjob", "99")
    project("dep").write(create_source_files("dep", ["rayjob"]))
    app = create_app(deps=["dep"], uv={"sources": DEP_FROM_PATH}).lock()
    bundle = app.build_bundle(build_on_node=["dep"])
    assert "rayjob" not in read_build_report(install_from_bundle(bundle))
    assert not [path for _, path, _ in public_index.requests if "rayjob-99" in path]


def test_sdist_build_cannot_install_rayjob_from_an_index(create_app, public_index):
    public_index.add_wheel("rayjob", "99")
    public_index.add_sdist("dep", create_source_files("dep", ["rayjob"]))
    bundle = create_app(deps=["dep"]).lock().build_bundle()
    with pytest.raises(AssertionError, match="when resolving: `rayjob`"):
        install_from_bundle(bundle)
    assert not [path for _, path, _ in public_index.requests if "rayjob-99" in path]


@pytest.mark.slow
def test_requirement_that_only_a_node_declares_is_not_taken_from_the_public_index(
    node, create_app, public_index, private_index
):
    private_index.add_sdist("dep", create_node_only_files())
    app = create_app(deps=["dep"], uv=get_login_settings(private_index)).lock()
    result = run_build(node, app, app.build_bundle(), env=NODE_ENV)
    result.assert_failed(125, "helper", "`extra-build-dependencies`")
    assert not list_requested_paths(public_index, "helper")

    app.data["tool"]["uv"]["extra-build-dependencies"] = {"dep": ["helper"]}
    bundle = app.save().lock().build_bundle()
    assert run_build(node, app, bundle, env=NODE_ENV).report["helper"] == "1.0"


@pytest.mark.slow
@pytest.mark.parametrize("variable", ["UV_DEFAULT_INDEX", "UV_INDEX", "UV_EXTRA_INDEX_URL"])
def test_index_in_a_node_variable_is_not_searched_in_place_of_a_private_one(
    node, create_app, public_index, private_index, variable
):
    public_index.add_sdist("dep", create_node_only_files())
    app = create_app(deps=["dep"], uv=get_login_settings(private_index)).lock()
    env = {**NODE_ENV, variable: public_index.simple_url}
    run_build(node, app, app.build_bundle(), env=env).assert_failed(125, "helper")
    assert not list_requested_paths(public_index, "helper")


@pytest.mark.slow
def test_index_that_hides_private_packages_with_404_is_not_searched(
    node, create_app, public_index, private_index, monkeypatch
):
    handle_request = private_index.handle_request

    def hide_packages(request):
        if "Authorization" in request.headers:
            handle_request(request)
        else:
            request.reply(404)

    private_index.handle_request = hide_packages
    monkeypatch.setenv("UV_INDEX_CORP_USERNAME", "me")
    monkeypatch.setenv("UV_INDEX_CORP_PASSWORD", "corp-password")
    public_index.add_sdist("dep", create_source_files("dep", ["helper"]))
    index_table = {"name": "corp", "url": private_index.simple_url, "authenticate": "always"}
    app = create_app(deps=["dep"], uv={"index": [index_table]}).lock()
    assert run_build(node, app, app.build_bundle()).report["helper"] == "1.0"


@pytest.mark.slow
def test_public_requirement_is_downloaded_by_a_node_that_searches_no_index(
    node, create_app, public_index, private_index
):
    public_index.add_wheel("tool", requires=["helper"])
    public_index.add_sdist("dep", create_source_files("dep", ["tool"]))
    app = create_app(deps=["dep"], uv=get_login_settings(private_index)).lock()
    bundle = app.build_bundle()
    assert list_vendored_requirements(bundle) == ["helper-1.0-py3-none-any.whl"]
    public_index.requests.clear()
    assert run_build(node, app, bundle).report["helper"] == "1.0"
    assert not list_requested_paths(public_index, "simple")


@pytest.mark.slow
def test_requirement_of_a_requirement_with_no_wheel_comes_from_the_private_index(
    node, create_app, public_index, private_index
):
    tool_files = create_source_files("tool", ["helper"])
    tool_files["backend.py"] += "import helper; assert helper.VERSION == '1.0'"
    public_index.add_sdist("tool", tool_files)
    public_index.add_sdist("dep", create_source_files("dep", ["tool"]))
    app = create_app(deps=["dep"], uv=get_login_settings(private_index)).lock()
    assert run_build(node, app, app.build_bundle()).exit_code == 0
    assert not list_requested_paths(public_index, "helper")


def test_sdist_that_only_an_older_node_builds_searches_no_index(
    create_app, public_index, private_index
):
    for architecture in ("x86_64", "aarch64"):
        public_index.add_wheel("dep", tag=f"py3-none-manylinux_2_59_{architecture}")
    public_index.add_sdist("dep", create_source_files("dep", ["helper"]))
    app = create_app(deps=["dep"], uv=get_login_settings(private_index)).lock()
    with pytest.raises(AssertionError, match="helper"):
        install_from_bundle(app.build_bundle())
    assert not list_requested_paths(public_index, "helper")


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["first-index", "unsafe-best-match"])
def test_requirement_with_a_source_is_not_taken_from_the_public_index(
    node, create_app, public_index, private_index, strategy
):
    # Of two wheels of one version, uv prefers this one.
    public_index.add_wheel(
        "helper", tag="1-py3-none-any", files={"helper.py": "VERSION = 'public'"}
    )
    public_index.add_sdist("dep", create_source_files("dep"))
    uv = {
        **get_login_settings(private_index, name="corp", explicit=True),
        "sources": {"helper": {"index": "corp"}},
        "extra-build-dependencies": {"dep": ["helper"]},
        "index-strategy": strategy,
    }
    app = create_app(deps=["dep"], uv=uv).lock()
    assert run_build(node, app, app.build_bundle()).report["helper"] == "1.0"
    assert not list_requested_paths(public_index, "helper")


@pytest.mark.slow
@pytest.mark.parametrize("hook_runs_locally", [True, False])
def test_dynamic_requirement_with_a_source_is_not_taken_from_the_public_index(
    node, create_app, project, public_index, tmp_path, monkeypatch, hook_runs_locally
):
    public_index.add_wheel("helper", "9.0")
    wheel = create_wheel(tmp_path, "helper")
    files = create_node_only_files()
    files["pyproject.toml"] += f'[tool.uv.sources]\nhelper = {{ path = "../{wheel.name}" }}\n'
    project("dep").write(files)
    app = create_app(deps=["dep"], uv={"sources": DEP_FROM_PATH}, build_on_node=["dep"]).lock()
    if hook_runs_locally:
        monkeypatch.setenv("HAS_GPU", "1")
    result = run_build(node, app, app.build_bundle(), env=NODE_ENV)
    if hook_runs_locally:
        assert result.report["helper"] == "1.0"
    else:
        result.assert_failed(125, "helper", "`extra-build-dependencies`")
    assert not list_requested_paths(public_index, "helper")


@pytest.mark.slow
def test_builds_that_take_one_name_from_two_sources_are_rejected(
    create_app, public_index, private_index
):
    for name in ("dep", "other"):
        public_index.add_sdist(name, create_source_files(name, ["helper"]))
    uv = {
        **get_login_settings(private_index, name="corp", explicit=True),
        "sources": {"helper": {"index": "corp"}},
        "extra-build-dependencies": {"dep": ["helper"]},
    }
    app = create_app(deps=["dep", "other"], uv=uv).lock()
    with pytest.raises(ConfigError, match=r"take helper from two sources: dep from .*other from"):
        app.build_bundle()


@pytest.mark.slow
def test_builds_may_need_two_versions_of_a_private_requirement(
    node, create_app, public_index, private_index
):
    private_index.add_wheel("helper", "2.0")
    public_index.add_sdist("dep", create_source_files("dep", ["helper<2"]))
    public_index.add_sdist("other", create_source_files("other", ["helper"]))
    app = create_app(deps=["dep", "other"], uv=get_login_settings(private_index)).lock()
    bundle = app.build_bundle()
    assert run_build(node, app, bundle).report["helper"] == "1.0"
    assert run_build(node, app, bundle, "other").report["helper"] == "2.0"


@pytest.mark.slow
def test_sdist_from_a_mirror_is_built_with_the_project_indexes(
    node, create_app, public_index, private_index
):
    private_index.login = None
    public_index.add_sdist("dep", create_source_files("dep", ["helper"]))
    app = create_app(deps=["dep"], uv=private_index.get_uv_settings()).lock()
    with IndexServer(public_index.directory) as mirror:
        env = {"UV_DEFAULT_INDEX": mirror.simple_url}
        assert run_build(node, app, app.build_bundle(), env=env).report["helper"] == "1.0"
    assert list_requested_paths(mirror, "dep")


@pytest.mark.slow
@pytest.mark.parametrize("login_source", ["url", "variables", "netrc"])
def test_pinned_public_requirement_comes_from_the_mirror(
    node, create_app, public_index, private_index, tmp_path, login_source
):
    public_index.add_wheel("tool", requires=["helper"])
    public_index.add_sdist("dep", create_source_files("dep", ["tool"]))
    app = create_app(deps=["dep"], uv=get_login_settings(private_index)).lock()
    bundle = app.build_bundle()
    public_index.requests.clear()
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login node password mirror-password")
    with IndexServer(public_index.directory, login="node:mirror-password") as mirror:
        env = {"UV_DEFAULT_INDEX": f"office={mirror.simple_url}"}
        env |= {
            "url": {"UV_DEFAULT_INDEX": f"http://{mirror.login}@{mirror.host}/simple"},
            "variables": {
                "UV_INDEX_OFFICE_USERNAME": "node",
                "UV_INDEX_OFFICE_PASSWORD": "mirror-password",
            },
            "netrc": {"NETRC": str(tmp_path / "netrc")},
        }[login_source]
        node_with_mirror = copy.copy(node)
        node_with_mirror.env = {**node.env, **env}
        assert run_build(node_with_mirror, app, bundle).report["helper"] == "1.0"
    assert list_requested_paths(mirror, "tool-1.0")
    assert not list_requested_paths(mirror, "helper")
    assert not public_index.requests


@pytest.mark.slow
def test_requirement_is_vendored_from_an_index_whose_packages_are_vendored(
    node, create_app, public_index, private_index
):
    private_index.login = None
    private_index.add_sdist("dep", create_source_files("dep", ["helper"]))
    app = create_app(deps=["dep"], uv=private_index.get_uv_settings(), vendor=["dep"]).lock()
    bundle = app.build_bundle()
    private_index.requests.clear()
    assert run_build(node, app, bundle).report["helper"] == "1.0"
    assert not private_index.requests


def test_private_requirement_is_vendored_for_each_platform(create_app, public_index, tmp_path):
    architectures = ["x86_64", "aarch64"]
    wheels = [
        create_wheel(tmp_path / "links", "helper", tag=f"py3-none-manylinux2014_{name}")
        for name in architectures
    ]
    public_index.add_sdist("dep", create_source_files("dep", ["helper"]))
    app = create_app(deps=["dep"], uv={"find-links": ["../links"]}).lock()
    bundle = app.build_bundle(python_platform=[f"{name}-manylinux2014" for name in architectures])
    assert list_vendored_requirements(bundle) == [wheel.name for wheel in wheels]


@pytest.mark.slow
@pytest.mark.parametrize("vendor", [True, False])
def test_sdist_is_not_built_if_uv_may_not_build_it(node, create_app, public_index, vendor):
    public_index.add_sdist("dep", create_source_files("dep"))
    public_index.add_wheel("dep", tag="py3-none-macosx_11_0_arm64")
    app = create_app(deps=["dep"], uv={"no-build-package": ["dep"]}).lock()
    run_build(node, app, app.build_bundle(vendor=vendor)).assert_failed(125, "no-build")


@pytest.mark.slow
def test_vendored_sdist_with_native_sources_is_built_on_a_node_with_no_index(
    node, create_app, public_index
):
    public_index.add_wheel("helper")
    public_index.add_sdist("dep", {**create_source_files("dep", ["helper"]), "kernel.cu": ""})
    app = create_app(deps=["dep"], vendor=True).lock()
    bundle = app.build_bundle()
    public_index.requests.clear()
    report = run_build(node, app, bundle, env={"FLAVOUR": "node"}).report
    assert (report["FLAVOUR"], report["helper"]) == ("node", "1.0")
    assert not public_index.requests


@pytest.mark.slow
def test_editable_build_gets_the_requirements_of_the_editable_hook(
    node, create_app, project, public_index, private_index
):
    files = {**create_source_files("dep"), "kernel.cu": ""}
    files["backend.py"] += "build_editable = build_wheel\n"
    files["backend.py"] += "def get_requires_for_build_editable(_=None): return ['helper']\n"
    dep = project("dep").write(files)
    uv = {
        **get_login_settings(private_index),
        "sources": {"dep": {"path": "../dep", "editable": True}},
    }
    app = create_app(deps=["dep"], uv=uv).lock()
    snapshot = dep.take_snapshot()
    assert run_build(node, app, bundle=None).report["helper"] == "1.0"
    assert dep.take_snapshot() == snapshot
    assert not list_requested_paths(public_index, "helper")


@pytest.mark.slow
def test_editable_package_with_only_setup_py_gets_its_extra_build_dependencies(node, project):
    setup = (
        "import mdurl, setuptools\nsetuptools.setup(name='dep', version='1.0', py_modules=['dep'])"
    )
    dep = project("dep", files={"setup.py": setup, "dep.py": "", "kernel.c": ""})
    (dep / "pyproject.toml").unlink()
    uv = {
        "sources": {"dep": {"path": "../dep", "editable": True}},
        "extra-build-dependencies": {"dep": ["mdurl"]},
    }
    result = node.run_job(project(deps=["dep"], uv=uv).lock(), "python", "-c", "import dep")
    assert "building dep" in result.ok.stderr
