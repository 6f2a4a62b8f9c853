"""Jobs on a node that has the packages of `rayjob image`, which are installed without an engine."""

import re
import shutil
import subprocess
from types import SimpleNamespace
from unittest import mock

import pytest
from support.nodes import FakeNode
from support.projects import Project, create_job_source, run_command
from support.servers import IndexServer

from rayjob.node.install.image.index import find_image
from rayjob.node.install.probes import probe_hosts
from rayjob.protocol.environment import DistributionFile, Environment, Pin

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("image_packages")]

DESCRIBE_PACKAGES = create_job_source("""
    import importlib, importlib.metadata, subprocess
    import alpha, app, beta, ray.cpp, shared
    report({
        "versions": {name: importlib.metadata.version(name) for name in ("alpha", "beta")},
        "values": [alpha.VERSION, beta.VERSION, shared.OWNER, app.NAME],
        "is_linked": "/image/" in os.path.realpath(alpha.__file__),
        "script_prefix": subprocess.check_output(["alpha-prefix"], text=True).strip() == sys.prefix,
        "data": open(f"{sys.prefix}/share/alpha.txt").read(),
    })
""")
# This backend has no requirements, so that no index but the test's is involved.
BUILD_BACKEND = """
import os, zipfile
def build_wheel(directory, *arguments, **options):
    name = "NAME-1.0-py3-none-any.whl"
    with zipfile.ZipFile(os.path.join(directory, name), "w") as wheel:
        wheel.writestr("NAME.py", f"FLAVOR = {os.environ.get('FLAVOR')!r}")
        wheel.writestr("NAME-1.0.dist-info/METADATA", "Metadata-Version: 2.1\\nName: NAME\\nVersion: 1.0\\n")
        wheel.writestr("NAME-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\nTag: py3-none-any\\n")
        wheel.writestr("NAME-1.0.dist-info/RECORD", "")
    return name
"""


def create_source_files(name):
    pyproject = f"""
        project = {{ name = "{name}", version = "1.0" }}
        build-system = {{ requires = [], build-backend = "backend", backend-path = ["."] }}
    """
    return {"pyproject.toml": pyproject, "backend.py": BUILD_BACKEND.replace("NAME", name)}


def build_image(app, node, directory, *flags):
    """Run the Dockerfile's build step, and move its output as the final stage does."""
    app.run_cli("image", "--base=base", "-o", directory / "build", *flags).ok  # noqa: B018
    context = directory / "build/rayjob-context"
    argv = [node.venv / "bin/python", context / "build.py", context, directory / "stage"]
    result = subprocess.run(argv, env=node.env, capture_output=True, text=True)
    if result.returncode == 0:
        (directory / "stage").rename(directory / "image")
    return result


def list_downloads(index):
    """Return and forget the names of the packages whose files were downloaded."""
    paths = [path for method, path, _ in index.requests if method == "GET" and "/files/" in path]
    index.requests.clear()
    return sorted({path.rpartition("/")[2].partition("-")[0] for path in paths})


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A project, its index, a node, and the directory of the project's image."""
    directory = tmp_path_factory.mktemp("original")
    with IndexServer(directory / "index") as index:
        alpha_files = {
            "alpha/__init__.py": "import sys\nVERSION = '1.0'\ndef main(): print(sys.prefix)",
            "ray/cpp/__init__.py": "",
            "alpha-1.0.data/data/share/alpha.txt": "data",
        }
        index.add_wheel("alpha", files=alpha_files, scripts="alpha-prefix = alpha:main")
        for version in ("1.0", "2.0"):
            index.add_wheel("beta", version)
        for name in ("left", "right"):
            index.add_wheel(name, files={"shared/__init__.py": f"OWNER = {name!r}"})
        options = {"backend": "uv_build", "uv": index.get_uv_settings()}
        app = Project(directory / "app", deps=["alpha", "beta==1.0", "left", "right"], **options)
        app.write({"main.py": DESCRIBE_PACKAGES}).lock()
        node = FakeNode(directory / "node")
        result = build_image(app, node, directory)
        assert result.returncode == 0, result.stderr
        yield app, index, node, directory / "image"


@pytest.fixture
def run_on_image(original, tmp_path):
    """Return a function that runs a copy of the project on a cold node with a copy of the image."""
    app, index, node, image = original
    shutil.copytree(image, tmp_path / "image", symlinks=True)
    env = {
        "RAYJOB_IMAGE_DIR": str(tmp_path / "image"),
        "RAYJOB_NODE_CACHE": str(tmp_path / "cache"),
    }

    def run_job(*argv, deps=app.data["project"]["dependencies"], name="app"):
        options = {"backend": "uv_build", "uv": index.get_uv_settings(), "env": env}
        copy = Project(tmp_path / name, deps=deps, **options).write({"main.py": DESCRIBE_PACKAGES})
        plan, uploads = node.create_plan(copy.lock(), *(argv or ["python", "main.py"]))
        index.requests.clear()
        result = node.wait_for_launcher(plan, node.start_launcher(plan, uploads))
        return result, list_downloads(index)

    return run_job


def test_job_with_the_same_lock_links_every_package(run_on_image):
    result, downloads = run_on_image()
    report = result.report
    assert report["versions"] == {"alpha": "1.0", "beta": "1.0"}
    assert (report["is_linked"], report["script_prefix"], report["data"]) == (True, True, "data")
    assert downloads == []
    assert "using 4 packages of the image" in result.stderr
    assert "installing" not in result.stderr
    assert "behind" not in result.stderr


def test_job_with_a_newer_lock_fetches_only_the_difference(run_on_image):
    deps = ["alpha", "beta==2.0", "left", "right"]
    for expected_downloads in (["beta"], []):
        result, downloads = run_on_image(deps=deps)
        report = result.report
        assert (report["versions"]["beta"], report["values"][1]) == ("2.0", "2.0")
        assert (report["is_linked"], report["script_prefix"]) == (False, True)
        assert downloads == expected_downloads
        assert "the image is behind this job's packages (changed: beta)" in result.stderr


@pytest.mark.parametrize("name", ["left", "right"])
def test_removed_package_leaves_no_file_at_a_shared_path(run_on_image, name):
    result, downloads = run_on_image(deps=["alpha", "beta==1.0", name])
    assert result.report["values"][2] == name
    assert downloads == [name]


def test_another_project_gets_only_its_own_packages_and_no_notice(run_on_image):
    code = "import beta, importlib.util; assert not importlib.util.find_spec('alpha')"
    result, downloads = run_on_image("python", "-c", code, deps=["beta==1.0"], name="other")
    assert "behind" not in result.ok.stderr
    assert downloads == []


@pytest.mark.parametrize(
    ("statement", "expected_downloads"),
    [
        ("path.write_text(path.read_text().replace('1.0', '6.6'))", ["beta"]),
        ("path.unlink()", ["beta"]),
        ("path.chmod(0o755)", ["beta"]),
        ("path.with_name('added.py').touch()", []),
    ],
)
def test_modification_of_the_image_does_not_reach_later_jobs(
    run_on_image, statement, expected_downloads
):
    prelude = "import beta, os, pathlib; path = pathlib.Path(beta.__file__)"
    assert run_on_image("python", "-c", f"{prelude}; {statement}")[0].ok
    check = "assert beta.VERSION == '1.0' and not os.access(path, os.X_OK)"
    check += "; assert list(path.parent.glob('*.py')) == [path]"
    result, downloads = run_on_image("python", "-c", f"{prelude}; {check}")
    assert result.ok
    assert downloads == expected_downloads


def test_bytecode_is_valid_after_a_builder_has_replaced_all_times(run_on_image, tmp_path):
    run_command("find", tmp_path / "image", "-exec", "touch", "-h", "-d", "@0", "{}", "+")
    result, downloads = run_on_image("python", "-v", "-c", "import beta")
    assert re.search(r"code object from .*/beta/__pycache__/", result.ok.stdout)
    assert downloads == []


def test_source_builds_and_named_environments_are_in_the_image(original, project, index, tmp_path):
    node = original[2]
    index.add_sdist("native", create_source_files("native"))
    index.add_wheel("gamma")
    remote = project("gitdep").write(create_source_files("gitdep"))
    remote.commit()
    app = project(
        deps=["native", "gitdep"],
        uv={**index.get_uv_settings(), "sources": {"gitdep": {"git": remote.directory.as_uri()}}},
        build_on_node=["gitdep"],
        env={"FLAVOR": "cuda"},
        environments={"other": {"packages": ["gamma"]}},
    ).lock()
    assert build_image(app, node, tmp_path).returncode == 0
    with mock.patch.dict(node.env, RAYJOB_IMAGE_DIR=str(tmp_path / "image")):
        argv = ["python", "-c", "import gitdep, native; print(gitdep.FLAVOR, native.FLAVOR)"]
        result = node.run_job(app, *argv).ok
        assert (result.stdout, "building" in result.stderr.lower()) == ("cuda cuda\n", False)
        assert len(list((tmp_path / "image").glob("**/gamma/__init__.py"))) == 1

        result = node.run_job(app, *argv, env={"FLAVOR": "cpu"}).ok
        assert result.stdout == "cpu cpu\n"
        assert "another `env` or other settings: gitdep, native)" in result.stderr


def test_node_builds_what_may_import_a_path_package(original, project, index, tmp_path):
    node = original[2]
    files = create_source_files("native")
    find_lib = "bool(__import__('importlib.util').util.find_spec('lib'))"
    files["backend.py"] = files["backend.py"].replace("os.environ.get('FLAVOR')", find_lib)
    index.add_sdist("native", files)
    project("lib", backend="uv_build")
    uv_settings = {"sources": {"lib": {"path": "../lib"}}, "no-build-isolation-package": ["native"]}
    app = project(deps=["native", "lib"], uv={**index.get_uv_settings(), **uv_settings}).lock()
    assert build_image(app, node, tmp_path).returncode == 0
    with mock.patch.dict(node.env, RAYJOB_IMAGE_DIR=str(tmp_path / "image")):
        result = node.run_job(app, "python", "-c", "import native; print(native.FLAVOR)").ok
    assert (result.stdout, "behind" in result.stderr) == ("True\n", False)


def test_node_build_adds_to_a_package_without_writing_to_the_image(original, project, tmp_path):
    app, index, node, image = original
    files = create_source_files("plugin")
    files["backend.py"] = files["backend.py"].replace('"plugin.py"', '"alpha/plugin.py"')
    project("plugin").write(files)
    app = project(
        deps=[*app.data["project"]["dependencies"], "plugin"],
        uv={**index.get_uv_settings(), "sources": {"plugin": {"path": "../plugin"}}},
        build_on_node=["plugin"],
    ).lock()
    with mock.patch.dict(node.env, RAYJOB_IMAGE_DIR=str(image)):
        result = node.run_job(app, "python", "-c", "import alpha.plugin; print(alpha.VERSION)").ok
    assert (result.stdout, "using 4 packages" in result.stderr) == ("1.0\n", True)
    assert not list(image.rglob("plugin.py"))


def test_build_fails_if_a_file_does_not_have_its_locked_hash(original, project, index, tmp_path):
    index.add_wheel("alpha")
    app = project(deps=["alpha"], uv=index.get_uv_settings()).lock()
    index.add_wheel("alpha", files={"alpha/__init__.py": "VERSION = '6.6'\n"})
    result = build_image(app, original[2], tmp_path)
    assert result.returncode == 1
    assert "hash mismatch" in result.stderr.lower()


@pytest.mark.parametrize(("ray", "flags"), [("2.52.1", []), ("2.61.0", ["--python-version=3.10"])])
def test_build_fails_on_a_base_with_other_versions(original, project, index, tmp_path, ray, flags):
    index.add_wheel("ray", ray)
    app = project(deps=["ray"], uv=index.get_uv_settings()).lock()
    result = build_image(app, original[2], tmp_path, *flags)
    assert result.returncode == 1
    assert "--ray-version 2.61.0 --python-version 3." in result.stderr


def test_doctor_does_not_probe_for_files_that_the_image_has(original, closed_url):
    app, _, _, directory = original
    image = find_image(SimpleNamespace(get_setting=lambda name: str(directory)))
    pin = next(pin for pin in app.build_bundle().environment.pins if pin.name == "alpha")
    for hashes, expected_error_count in [(pin.wheels[0].hashes, 0), ({"sha256": "0"}, 1)]:
        wheel = DistributionFile(f"{closed_url}/{pin.wheels[0].filename}", hashes=hashes)
        environment = Environment(pins=(Pin("alpha", "1.0", wheels=(wheel,)),))
        assert len(probe_hosts([environment], False, image)) == expected_error_count
