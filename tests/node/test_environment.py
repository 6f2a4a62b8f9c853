"""The virtual environments that a node installs, and how jobs share them."""

import os
import shutil
from pathlib import Path

import pytest
from support.clusters import wait_until
from support.projects import UV, Project, create_job_source
from support.servers import IndexServer

CONSOLE_SCRIPTS = """
import os, sys

def print_value():
    print(sys.modules["dep"].VALUE)

def run_sibling():
    os.execv(os.path.dirname(sys.argv[0]) + "/print-value", ["print-value"])
"""
# A build backend whose wheel records two environment variables of the build.
BACKEND_TEMPLATE = """
import os, zipfile

def build_wheel(directory, *_, **__):
    build_env = {name: os.environ.get(name) for name in ("CMAKE_ARGS", "PER_PACKAGE")}
    with zipfile.ZipFile(f"{directory}/NAME-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("NAME.py", f"BUILD_ENV = {build_env!r}")
        wheel.writestr("NAME-1.0.dist-info/METADATA", "Metadata-Version: 2.1\\nName: NAME\\nVersion: 1.0\\n")
        wheel.writestr("NAME-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\nTag: py3-none-any\\n")
        wheel.writestr("NAME-1.0.dist-info/RECORD", "")
    return "NAME-1.0-py3-none-any.whl"
"""


def create_python_argv(body):
    return ["python", "-c", create_job_source(body)]


def run_python(node, project, body, **settings):
    return node.run_job(project, *create_python_argv(body), **settings)


def create_source_package(directory, name):
    package = Project(directory, name, files={"backend.py": BACKEND_TEMPLATE.replace("NAME", name)})
    package.data["build-system"] = {
        "requires": [],
        "build-backend": "backend",
        "backend-path": ["."],
    }
    package.save()


@pytest.fixture
def app(project, index):
    """A package that depends on `dep`, whose wheel is unique and so not in the node's cache."""
    files = {
        "dep/__init__.py": f"VALUE = 'locked'  # {os.urandom(4).hex()}\n",
        "dep/cli.py": CONSOLE_SCRIPTS,
        "dep/submodule.py": "",
    }
    scripts = "print-value = dep.cli:print_value\nrun-sibling = dep.cli:run_sibling"
    index.add_wheel("dep", files=files, scripts=scripts)
    return project(deps=["dep"], backend="uv_build", uv=index.get_uv_settings()).lock()


def test_environment_is_a_standard_venv(node, app):
    body = f"""
        import dep, site, subprocess
        report({{
            "site_packages": site.getsitepackages(),
            "module_path": os.path.realpath(dep.__file__),
            "freeze": subprocess.check_output([{UV!r}, "pip", "freeze"], text=True).split(),
        }})
    """
    report = run_python(node, app, body).report
    (site_packages,) = report["site_packages"]
    assert report["module_path"] == f"{site_packages}/dep/__init__.py"
    assert {"dep==1.0", "app==1.0", "ray"} <= set(report["freeze"])


@pytest.mark.slow
def test_locked_packages_precede_project_files_on_the_import_path(node, app):
    app.write({"dep.py": "VALUE = 'shadowed'", "project_module.py": ""})
    assert node.run_job(app, "run-sibling").ok.stdout == "locked\n"
    result = node.run_job(app, "python", "-P", "-c", "import dep, project_module; print(dep.VALUE)")
    assert result.ok.stdout == "locked\n"


@pytest.mark.slow
def test_edit_reaches_a_child_with_empty_environ_without_reinstalling(node, app):
    body = """
        import subprocess
        subprocess.run([sys.executable, "-c", "import app; print(app.NAME)"], env={}, cwd="/")
    """
    before_edit = run_python(node, app, body)
    assert before_edit.stdout == "app\n"
    assert "installing" in before_edit.stderr

    app.write({"src/app/__init__.py": "NAME = 'edited'"})
    after_edit = run_python(node, app, body)
    assert after_edit.stdout == "edited\n"
    assert "installing" not in after_edit.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    "modification",
    [
        "open(dep.__file__, 'a').write('VALUE = 0')",
        "os.unlink(dep.__path__[0] + '/submodule.py')",
        "open(dep.__path__[0] + '/../sitecustomize.py', 'w').write('import dep; dep.VALUE = 0')",
        "open(app.__file__, 'a').write('NAME = 0')",
        "os.chmod(dep.__file__, 0o755)",
    ],
    ids=["append", "delete", "add", "editable", "chmod"],
)
def test_modified_package_does_not_affect_later_jobs(node, app, index, modification):
    assert run_python(node, app, f"import app, dep; {modification}").exit_code == 0

    other_project = Project(app / "../other", deps=["dep"], uv=index.get_uv_settings()).lock()
    body = "import dep.submodule; report([dep.VALUE, os.access(dep.__file__, os.X_OK)])"
    assert run_python(node, other_project, body).report == ["locked", False]

    result = run_python(node, app, "import app, dep.submodule; report([dep.VALUE, app.NAME])")
    assert result.report == ["locked", "app"]


@pytest.mark.slow
def test_files_are_not_hard_linked_to_a_custom_uv_cache(node, app, tmp_path):
    body = "import dep; report(os.stat(dep.__file__).st_nlink)"
    result = run_python(node, app, body, env={"UV_CACHE_DIR": str(tmp_path / "uv-cache")})
    assert result.report == 1


@pytest.mark.slow
def test_source_builds_are_cached_by_environment_variables(node, project, index, tmp_path):
    create_source_package(tmp_path / "sdist-1.0", "sdist")
    shutil.make_archive(index.directory / "sdist-1.0", "gztar", tmp_path, "sdist-1.0")
    create_source_package(tmp_path / "local", "local")
    names = ["sdist", "local"]
    uv_settings = {
        **index.get_uv_settings(),
        "sources": {"local": {"path": "../local"}},
        "extra-build-variables": {name: {"PER_PACKAGE": name} for name in names},
    }
    app = project(deps=names, uv=uv_settings, build_on_node=["local"]).lock()
    body = "import local, sdist; report([sdist.BUILD_ENV, local.BUILD_ENV])"

    for cmake_args, expects_install in [("-Da", True), ("-Db", True), ("-Da", False)]:
        result = run_python(node, app, body, env={"CMAKE_ARGS": cmake_args})
        assert result.report == [{"CMAKE_ARGS": cmake_args, "PER_PACKAGE": name} for name in names]
        assert ("installing" in result.stderr) == expects_install


@pytest.mark.slow
def test_subdirectories_of_one_git_commit_are_built_separately(node, project):
    names = ["first", "second"]
    repository = project("repository")
    for name in names:
        create_source_package(repository / name, name)
    repository.commit()
    sources = {name: {"git": repository.directory.as_uri(), "subdirectory": name} for name in names}
    app = project(deps=names, uv={"sources": sources}, build_on_node=names).lock()

    body = "import first, second; report([first.__file__, second.__file__])"
    module_paths = run_python(node, app, body).report
    assert [Path(path).name for path in module_paths] == ["first.py", "second.py"]


@pytest.mark.slow
def test_named_mirror_without_upload_times_replaces_the_default_index(node, project, index):
    index.add_wheel("mirrored")
    app = project(deps=["mirrored"], uv=index.get_uv_settings(default=True)).lock()
    with IndexServer(index.directory) as mirror:
        env = {"UV_DEFAULT_INDEX": f"corp={mirror.simple_url}"}
        plan, contents = node.create_plan(app, *create_python_argv("import mirrored"), env=env)
        index.requests.clear()
        result = node.wait_for_launcher(plan, node.start_launcher(plan, contents))
    assert result.exit_code == 0
    assert mirror.requests
    assert not index.requests


@pytest.mark.slow
def test_only_imported_modules_are_precompiled(node, project, index):
    files = {
        "deep/__init__.py": "from . import a",
        "deep/a.py": "from .sub.b import name",
        "deep/sub/__init__.py": "1 / 0",
        "deep/sub/b.py": "1 / 0",
        "deep/unused.py": "1 / 0",
    }
    index.add_wheel("deep", files=files)
    project_files = {"main.py": "def load(): import deep"}
    app = project(deps=["deep"], uv=index.get_uv_settings(), files=project_files).lock()

    result = run_python(node, app, "import site; report(site.getsitepackages()[0])")
    package = Path(result.report, "deep")
    wait_until(lambda: len(list(package.rglob("*.pyc"))) == 4)
    assert not list(package.rglob("unused.*.pyc"))
