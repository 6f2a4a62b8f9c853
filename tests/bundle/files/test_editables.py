"""Editable packages have the same layout among the job's files as in the checkout."""

import io
import platform
import zipfile
from dataclasses import replace

import pytest
from support.projects import UV, Project, create_job_source, read_wheel_files

from rayjob.protocol.editable import SETUP_DIRECTORY


def create_member(directory):
    """Create a workspace member that depends on an editable sibling and a non-editable path."""
    root = Project(directory / "root", uv={"workspace": {"members": ["m/*"]}}, files={"conf/a": ""})
    Project(root / "m/unused")
    files = dict.fromkeys(["VERSION", "assets/a", "notebooks/b", "src/lib/c.yaml"], "")
    files["src/lib/__init__.py"] = ""
    Project(root / "m/lib", backend="uv_build", files=files)
    Project(root / "fixed", backend="uv_build")
    sources = {"lib": {"workspace": True}, "fixed": {"path": "../../fixed"}}
    return Project(root / "m/app", backend="uv_build", deps=sources, uv={"sources": sources}).lock()


def get_package(bundle, name):
    return next(package for package in bundle.environment.packages if package.name == name)


def read_setup_lines(bundle, package):
    with zipfile.ZipFile(io.BytesIO(bundle.entries[package.editable].read())) as wheel:
        (name,) = (name for name in wheel.namelist() if SETUP_DIRECTORY in name)
        return wheel.read(name).decode().splitlines()


@pytest.fixture(scope="module")
def member(tmp_path_factory):
    return create_member(tmp_path_factory.mktemp("workspace"))


@pytest.fixture(scope="module")
def bundle(member):
    return member.build_bundle()


def test_import_paths_are_relative_to_workspace_root(bundle):
    assert bundle.manifest.workdir == "m/app/"
    assert read_setup_lines(bundle, get_package(bundle, "lib")) == ["./m/lib/src"]


def test_job_has_installed_packages_and_workspace_root_but_no_other_member(member):
    assert member.list_bundled_files() == {
        *("pyproject.toml", "uv.lock", "conf/a"),
        *("fixed/pyproject.toml", "fixed/src/fixed/__init__.py"),
        *("m/app/pyproject.toml", "m/app/src/app/__init__.py"),
        *("m/lib/pyproject.toml", "m/lib/VERSION", "m/lib/assets/a", "m/lib/notebooks/b"),
        *("m/lib/src/lib/__init__.py", "m/lib/src/lib/c.yaml"),
    }


def test_non_editable_path_dependency_has_no_editable_wheel(bundle):
    assert get_package(bundle, "fixed").editable is None


def test_editable_package_also_has_complete_wheel(bundle):
    assert "lib/c.yaml" in read_wheel_files(bundle, "lib")


def test_editable_wheel_contains_only_metadata(bundle):
    path = get_package(bundle, "app").editable
    assert path == "editable/app-1.0-py3-none-any.whl"
    with zipfile.ZipFile(io.BytesIO(bundle.entries[path].read())) as wheel:
        assert {name.partition("/")[0] for name in wheel.namelist()} == {"app-1.0.dist-info"}


def test_writing_the_default_of_editable_gives_the_same_bundle(member, bundle):
    assert member.build_bundle(editable=True).digest == bundle.digest


def test_editable_false_installs_regular_wheels_and_has_the_same_files(member):
    bundle = member.build_bundle(editable=False)
    assert not any(package.is_editable for package in bundle.environment.packages)
    assert member.list_bundled_files(editable=False) == member.list_bundled_files()


@pytest.mark.parametrize("module_root", ["src", ""])
def test_project_files_false_includes_only_the_importable_package(project, module_root):
    module = f"{module_root}/app/__init__.py".lstrip("/")
    uv = {"build-backend": {"module-root": module_root}}
    app = project(backend="uv_build", files={module: "", "notes/a.py": ""}, uv=uv).lock()
    assert app.list_bundled_files(project_files=False) == {module}


def test_source_edit_does_not_change_editable_wheel(tmp_path):
    member = create_member(tmp_path)
    before = member.build_bundle()
    after = member.write({"src/app/__init__.py": "EDIT = 1", "src/app/new.py": ""}).build_bundle()
    package = get_package(after, "app")
    assert before.entries[package.editable].sha256 == after.entries[package.editable].sha256
    assert before.entries[package.wheel].sha256 != after.entries[package.wheel].sha256


@pytest.mark.slow
def test_each_node_imports_the_source_that_its_markers_select(project, tmp_path, node):
    sources = []
    for directory, operator in (("arm", "=="), ("intel", "!=")):
        Project(tmp_path / directory, name="lib", backend="uv_build")
        marker = f"platform_machine {operator} 'aarch64'"
        sources.append({"path": f"../{directory}", "editable": True, "marker": marker})
    app = project(deps=["lib"], uv={"sources": {"lib": sources}}).lock()
    body = (
        "import lib; report([os.path.relpath(path) for path in sys.path if path.endswith('src')])"
    )
    expected = "arm" if platform.machine() == "aarch64" else "intel"
    assert node.run_job(app, "python", "-c", create_job_source(body)).report == [
        f"../{expected}/src"
    ]


def test_import_paths_of_a_format_2_bundle_apply_on_the_node(project, node):
    app = project(files={"src/lib/__init__.py": "NAME = 'lib'"}).lock()
    bundle = app.build_bundle()
    bundle = replace(bundle, environment=replace(bundle.environment, import_paths=("src/",)))
    result = node.run_job(app, "python", "-c", "import lib; print(lib.NAME)", bundle=bundle)
    assert result.ok.stdout == "lib\n"


def test_file_names_do_not_disclose_home_directory(tmp_path, monkeypatch):
    Project(tmp_path / "opt/lib", backend="uv_build")
    source = {"path": str(tmp_path / "opt/lib"), "editable": True}
    app = Project(tmp_path / "home/me/app", deps=["lib"], uv={"sources": {"lib": source}}).lock()
    monkeypatch.setenv("UV_CACHE_DIR", app.run_uv("cache", "dir").strip())
    monkeypatch.setenv("HOME", str(tmp_path / "home/me"))
    bundle = app.build_bundle()
    assert bundle.manifest.workdir == ""
    assert read_setup_lines(bundle, get_package(bundle, "lib")) == ["./.editable/lib/src"]


@pytest.mark.slow
def test_driver_and_workers_import_from_checkout_layout(project, ray):
    root = project("root", uv={"workspace": {"members": ["m/*"]}})
    lib_source = (
        "from pathlib import Path\nTEXT = (Path(__file__).parents[2] / 'assets/a.txt').read_text()"
    )
    lib_files = {"src/lib/__init__.py": lib_source, "assets/a.txt": "asset"}
    Project(root / "m/lib", backend="hatchling", files=lib_files)
    body = """
        import importlib.metadata, ray
        def describe_lib():
            import lib
            version = importlib.metadata.version("lib")
            return {"text": lib.TEXT, "version": version, "path": os.path.relpath(lib.__file__)}
        def main():
            worker = ray.get(ray.remote(lambda: describe_lib()).remote())
            report({"driver": describe_lib(), "worker": worker})
    """
    app = Project(
        root / "m/app",
        deps=["lib"],
        backend="hatchling",
        files={"src/app/__init__.py": create_job_source(body)},
        uv={"sources": {"lib": {"workspace": True}}},
        editable=True,
        entrypoint="go",
    )
    app.data["project"]["scripts"] = {"go": "app:main"}
    expected = {"text": "asset", "version": "1.0", "path": "../lib/src/lib/__init__.py"}
    assert app.save().lock().submit(ray).report == {"driver": expected, "worker": expected}


@pytest.mark.slow
def test_editable_member_runs_with_rays_uv_run_hook(ray, tmp_path):
    body = """
        import lib, ray
        report([lib.__name__, ray.get(ray.remote(lambda: __import__("app").NAME).remote())])
    """
    bin_directory = tmp_path / "bin"
    bin_directory.mkdir()
    (bin_directory / "uv").symlink_to(UV)
    env = {"PATH": f"{bin_directory}:{ray.venv}/bin:/usr/bin:/bin", "UV_SYSTEM_PYTHON": "0"}
    member = create_member(tmp_path).write({"main.py": create_job_source(body)})
    member.update_settings(uv_run_runtime_env=True, env=env)
    assert member.submit(ray, "--", "python", "main.py").report == ["lib", "app"]
