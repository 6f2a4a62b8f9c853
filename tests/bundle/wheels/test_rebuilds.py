"""Where each local package is built, with which Python, and when it is built again."""

import json
import os
import sys

import pytest
from support.clusters import find_python
from support.projects import Project, read_wheel_files

from rayjob import ConfigError, cache
from rayjob.bundle.builder import build_bundle
from rayjob.bundle.wheels.cache_keys import evaluate_cache_keys
from rayjob.config.loader import Request, load_config
from rayjob.config.project import Pyproject

# A backend with no requirements. Each build generates a module that describes it.
BACKEND = """
import json, os, sys, zipfile

def write_wheel(directory, files):
    files["lib-1.0.dist-info/METADATA"] = "Metadata-Version: 2.1\\nName: lib\\nVersion: 1.0\\n"
    files["lib-1.0.dist-info/WHEEL"] = "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\nTag: py3-none-any\\n"
    files["lib-1.0.dist-info/RECORD"] = ""
    with zipfile.ZipFile(os.path.join(directory, "lib-1.0-py3-none-any.whl"), "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return "lib-1.0-py3-none-any.whl"

def describe_build():
    return json.dumps({"id": os.urandom(8).hex(), "cuda": os.getenv("CUDA_HOME", ""), "python": sys.version_info[1]})

def build_wheel(wheel_directory, config_settings=None, metadata_directory=None):
    return write_wheel(wheel_directory, {"lib/build.json": describe_build(), "lib/__init__.py": open("src/lib/__init__.py").read()})

def build_editable(wheel_directory, config_settings=None, metadata_directory=None):
    open("src/lib/build.json", "w").write(describe_build())
    return write_wheel(wheel_directory, {"lib.pth": os.path.abspath("src")})
"""
PRINT_BUILD = "import lib; print(open(lib.__path__[0] + '/build.json').read())"


@pytest.fixture(autouse=True)
def _treat_files_as_stable(monkeypatch):
    monkeypatch.setattr(cache, "is_stable", lambda _: True)


@pytest.fixture
def lib(project):
    lib = project("lib", files={"backend.py": BACKEND, "src/lib/__init__.py": ""})
    lib.data["build-system"] = {"requires": [], "build-backend": "backend", "backend-path": ["."]}
    return lib.save()


def create_app(lib, kind="path", uv=None, **settings):
    if kind == "git":
        source = {"git": lib.directory.as_uri(), "rev": lib.commit()}
    else:
        source = {"path": "../lib", "editable": kind == "editable"}
    uv = {"sources": {"lib": source}, **(uv or {})}
    return Project(lib.directory.parent / "app", deps=["lib"], uv=uv, **settings).lock()


def get_local_build(app, *uv_run_flags, **flags):
    """Return the description of the build that a submit would send."""
    argv = ["uv", "run", *uv_run_flags, "true"]
    bundle = build_bundle(load_config(Request(argv=argv, project=app.directory, flags=flags)))
    if bundle.environment.packages[0].editable:
        return json.loads(bundle.entries["files/lib/src/lib/build.json"].read())
    return json.loads(read_wheel_files(bundle, "lib")["lib/build.json"])


def get_node_build(node, app, *uv_run_flags, **settings):
    result = node.run_job(app, "uv", "run", *uv_run_flags, "python", "-c", PRINT_BUILD, **settings)
    return json.loads(result.ok.stdout)


@pytest.mark.parametrize(("kind", "is_rebuilt"), [("editable", False), ("path", True)])
def test_edit_rebuilds_only_a_package_that_is_not_editable(lib, kind, is_rebuilt):
    app = create_app(lib, kind)
    first = get_local_build(app)
    assert get_local_build(app) == first
    lib.write({"src/lib/__init__.py": "EDITED = True"})
    assert (get_local_build(app) != first) == is_rebuilt


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["editable", "path", "git"])
def test_reinstall_flag_rebuilds_for_this_and_later_jobs(lib, kind):
    app = create_app(lib, kind)
    first = get_local_build(app)
    second = get_local_build(app, "--reinstall-package", "lib")
    assert second != first
    assert get_local_build(app) == second


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["editable", "path", "git"])
def test_reinstall_setting_rebuilds_each_time(lib, kind):
    app = create_app(lib, kind, {"reinstall-package": ["lib"]})
    assert get_local_build(app) != get_local_build(app)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "command"),
    [
        ("path", "cache clean lib"),
        ("path", "sync --reinstall-package lib"),
        ("editable", "cache clean"),  # uv keeps an editable wheel if it is given a name.
        ("editable", "sync --reinstall-package lib"),
    ],
)
def test_uv_command_that_discards_the_build_rebuilds(lib, kind, command, tmp_path, monkeypatch):
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "uv-cache"))
    app = create_app(lib, kind)
    first = get_local_build(app)
    app.run_uv(*command.split())
    assert get_local_build(app) != first


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["editable", "path"])
def test_cache_key_in_a_hidden_directory_rebuilds(lib, kind):
    lib.data["tool"]["uv"]["cache-keys"] = [{"file": "../schema/**/*.txt"}]
    app = create_app(lib.save().write({"../schema/.hidden/a.txt": "old"}), kind)
    first = get_local_build(app)
    first_state = evaluate_cache_keys(Pyproject.read(lib.directory))
    lib.write({"../schema/.hidden/a.txt": "new"})
    assert get_local_build(app) != first
    assert evaluate_cache_keys(Pyproject.read(lib.directory)) != first_state


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["editable", "path", "git"])
def test_build_uses_the_python_of_the_nodes(lib, kind, monkeypatch):
    minor = 12 if sys.version_info[1] != 12 else 10
    monkeypatch.setenv("PATH", f"{os.path.dirname(find_python(f'3.{minor}'))}:{os.environ['PATH']}")
    app = create_app(lib, kind)
    assert get_local_build(app)["python"] == sys.version_info[1]
    assert get_local_build(app, **{"python-version": f"3.{minor}"})["python"] == minor


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings", [{"python_version": "3.99"}, {"python_platform": "aarch64-apple-darwin"}]
)
@pytest.mark.skipif(sys.platform != "linux", reason="The nodes must differ from this machine.")
def test_build_that_cannot_be_reproduced_here_is_left_to_the_nodes(lib, settings):
    (package,) = create_app(lib).build_bundle(**settings).environment.packages
    assert package.source
    assert not package.wheel


def test_native_source_that_no_build_step_compiles_is_data(project):
    app = project(backend="uv_build", files={"src/app/kernel.cu": ""}).lock()
    (package,) = app.build_bundle().environment.packages
    assert package.editable


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["editable", "path", "git"])
def test_package_with_native_source_is_built_on_the_node_with_the_jobs_env(lib, kind, node):
    app = create_app(lib.write({"csrc/kernel.cu": kind}), kind, env={"CUDA_HOME": "/cuda"})
    assert get_node_build(node, app)["cuda"] == "/cuda"
    assert get_node_build(node, app, build_locally=["lib"])["cuda"] == ""


@pytest.mark.slow
def test_node_rebuilds_an_editable_package_only_when_an_input_changes(lib, node):
    backend = BACKEND + "\nopen('csrc/kernel.cu').read(), open('../app/ops.yaml').read()"
    app = create_app(
        lib.write({"csrc/kernel.cu": "1", "backend.py": backend, "../app/ops.yaml": "1"}),
        "editable",
    )
    first = get_node_build(node, app)
    lib.write({"src/lib/__init__.py": "EDITED = True", "conf/a.yaml": ""})
    assert get_node_build(node, app) == first
    lib.write({"csrc/kernel.cu": "2"})
    second = get_node_build(node, app)
    assert second != first
    app.write({"ops.yaml": "2"})
    third = get_node_build(node, app)
    assert third not in (first, second)
    fourth = get_node_build(node, app, "--reinstall-package=lib")
    assert fourth != third
    assert get_node_build(node, app) == fourth


@pytest.mark.slow
def test_node_build_that_cannot_be_editable_is_not_shadowed_by_its_source(lib, node):
    files = {"mesonpy.py": BACKEND, "kernel.c": "", "lib/__init__.py": ""}
    lib.data["build-system"]["build-backend"] = "mesonpy"
    assert "id" in get_node_build(node, lib.save().write(files).lock())


def test_bundle_is_built_although_only_the_nodes_can_build_the_project(lib):
    lib.write({"kernel.cu": "", "backend.py": "raise SystemExit('no nvcc')"}).lock()
    (package,) = lib.build_bundle().environment.packages
    assert package.directory == ""


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"no-build": True}, {"no-build-package": ["lib"]}])
def test_no_build_does_not_apply_to_the_project(lib, settings):
    lib.data["tool"]["uv"] |= settings
    (package,) = lib.save().lock().build_bundle().environment.packages
    assert package.editable


@pytest.mark.slow
def test_sibling_that_is_a_build_requirement_has_its_dependencies(lib, project, index):
    index.add_wheel("helper")
    project("tool", backend="uv_build", deps=["helper"])
    lib.data["build-system"]["requires"] = ["tool"]
    lib.data["tool"]["uv"]["sources"] = {"tool": {"path": "../tool"}}
    lib.save().write({"backend.py": f"import helper\n{BACKEND}"})
    sources = {name: {"path": f"../{name}"} for name in ("lib", "tool")}
    app = project(deps=sources, uv={"sources": sources, **index.get_uv_settings()}).lock()
    assert "lib/build.json" in read_wheel_files(app.build_bundle(), "lib")


@pytest.mark.slow
def test_package_built_on_the_node_has_the_version_from_git(project, node):
    files = {"setup.py": "import setuptools; setuptools.setup()", "fast.c": ""}
    app = project(backend="setuptools", files=files)
    del app.data["project"]["version"]
    app.data["project"]["dynamic"] = ["version"]
    app.data["build-system"]["requires"].append("setuptools-scm")
    app.data["tool"]["setuptools_scm"] = {"version_file": "src/app/_version.py"}
    app.save().write({".gitignore": "_version.py\n*.egg-info\nuv.lock"}).commit()
    app.run_git("tag", "v2.5")
    code = "import app._version; print(app._version.version)"
    assert node.run_job(app.lock(), "python", "-c", code).ok.stdout == "2.5\n"


@pytest.mark.parametrize("variable", ["UV_CONFIG_FILE", "UV_NO_CONFIG"])
def test_dependencies_are_not_installed_here_if_uv_ignores_project_settings(
    project, index, tmp_path, monkeypatch, variable
):
    index.add_wheel("dep")
    index.add_wheel("uv", "0.14.0")
    (tmp_path / "uv.toml").touch()
    monkeypatch.setenv(variable, "1" if variable == "UV_NO_CONFIG" else str(tmp_path / "uv.toml"))
    monkeypatch.setenv("UV_DEFAULT_INDEX", index.simple_url)
    app = project(backend="uv_build", deps=["dep"]).lock()
    app.build_bundle()
    index.requests.clear()
    assert app.build_bundle().environment.packages[0].editable
    assert not index.requests


def test_package_cannot_be_built_both_locally_and_on_nodes(lib):
    with pytest.raises(ConfigError, match="both"):
        create_app(lib).build_bundle(build_locally=["lib"], build_on_node=["lib"])
