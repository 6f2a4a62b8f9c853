"""Every source that uv can lock, and the settings that change where packages come from."""

import os
import shutil
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import tomli
from packaging.pylock import Pylock
from support.projects import (
    Project,
    create_wheel,
    get_pinned_versions,
    read_wheel_files,
    run_command,
)
from support.servers import IndexServer

from rayjob import BuildError, ConfigError

OLDER_RAY = "2.52.1"
C_MODULE = """
#include <Python.h>
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "native", "compiled", -1, NULL};
PyMODINIT_FUNC PyInit_native(void) { return PyModule_Create(&module); }
"""
C_MODULE_SETUP_PY = """
from setuptools import Extension, setup
setup(ext_modules=[Extension("native", ["native.c"])], packages=[])
"""
REPORT_IMAGE_PACKAGES = """
    import imagedep, imagelib, importlib.util
    report({
        "imagelib": imagelib.VERSION,
        "imagedep": imagedep.VERSION,
        "script_status": os.system("imagetool"),
        "has_aiohttp": bool(importlib.util.find_spec("aiohttp")),
    })
"""
IMAGE_PACKAGES = {"imagelib": "2.8.0+vendor", "imagedep": "1.0", "script_status": 0}


def create_git_source_settings(remote, **options):
    return {"sources": {remote.name: {"git": remote.directory.as_uri(), **options}}}


@pytest.fixture
def create_image_job(job, index):
    """Return a factory of jobs that depend on imagelib, of which the node has 2.8.0+vendor."""
    index.add_wheel("imagedep", "9.0")
    index.add_wheel("imagelib", "2.8.0", ["imagedep"])
    index.add_wheel("imagelib", "2.9.0")

    def create(provided, version="2.8.0"):
        deps = [f"imagelib=={version}"]
        return job(REPORT_IMAGE_PACKAGES, deps=deps, uv=index.get_uv_settings(), provided=provided)

    return create


@pytest.mark.slow
def test_git_dependency_has_the_locked_commit_version_and_submodule(project):
    submodule = project("inner", files={"part.txt": "from the submodule"})
    submodule.commit()
    repository = project("repository")
    dep = Project(repository / "libs/dep", backend="hatchling", files={"dep/__init__.py": "locked"})
    del dep.data["project"]["version"]
    dep.data["project"]["dynamic"] = ["version"]
    dep.data["build-system"]["requires"] = ["hatchling", "hatch-vcs"]
    dep.data["tool"]["hatch"] = {"version": {"source": "vcs", "raw-options": {"root": "../.."}}}
    dep.save()
    repository.commit()
    repository.run_git("tag", "v1.2.0")
    repository.run_git("submodule", "add", submodule.directory.as_uri(), "libs/dep/dep/inner")
    commit = repository.commit()
    source = {"git": repository.directory.as_uri(), "branch": "main", "subdirectory": "libs/dep"}
    app = project(deps=["dep"], uv={"sources": {"dep": source}}).lock()
    repository.run_git("tag", "v2.0.0")
    dep.write({"dep/__init__.py": "modified"})
    repository.commit()

    def build_digest(index):
        return app.run_cli("build", "--json", "-o", f"../out{index}").ok.json["digest"]

    # Concurrent builds share one cache entry, which later builds use without the repository.
    with ThreadPoolExecutor(3) as pool:
        assert len(set(pool.map(build_digest, range(3)))) == 1
    shutil.rmtree(repository.directory)
    bundle = app.build_bundle()

    assert bundle.environment.packages[0].version.startswith(f"1.2.1.dev1+g{commit[:7]}")
    files = read_wheel_files(bundle, "dep")
    assert files["dep/__init__.py"] == b"locked"
    assert files["dep/inner/part.txt"] == b"from the submodule"


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("git-lfs"), reason="git-lfs is not installed")
def test_git_lfs_files_are_fetched_if_the_lock_enables_lfs(project):
    dep = project("dep", backend="hatchling", files={"dep/__init__.py": "", "dep/w.bin": "weights"})
    dep.run_git("init", "-q", "-b", "main")
    dep.run_git("lfs", "install")
    dep.run_git("lfs", "track", "*.bin")
    dep.commit()
    assert dep.run_git("show", "HEAD:dep/w.bin").startswith("version ")
    app = project(deps=["dep"], uv=create_git_source_settings(dep, lfs=True)).lock()
    assert read_wheel_files(app.build_bundle(), "dep")["dep/w.bin"] == b"weights"


@pytest.mark.slow
def test_only_the_members_and_paths_that_a_job_needs_are_bundled(project):
    project("outside", backend="uv_build")
    root = project("root", uv={"workspace": {"members": ["m/*"]}})
    Project(root / "m/unused", backend="hatchling", deps=["idna"])
    Project(root / "m/virtual", deps=["six"], uv={"package": False})
    lib = Project(root / "m/lib", backend="flit")
    lib.data["project"]["optional-dependencies"] = {"more": ["tabulate"]}
    lib.save()
    sources = {name: {"workspace": True} for name in ("lib", "virtual")}
    sources["outside"] = {"path": "../../../outside", "editable": True}
    app = Project(root / "m/app", deps=list(sources), uv={"sources": sources})
    app.data["dependency-groups"] = {"dev": ["mdurl"]}

    bundle = app.save().lock().build_bundle()
    assert [package.name for package in bundle.environment.packages] == ["lib", "outside"]
    assert set(get_pinned_versions(bundle)) == {"six"}
    bundle = app.build_bundle(extras=["lib[more]"], groups=["dev"])
    assert set(get_pinned_versions(bundle)) == {"six", "tabulate", "mdurl"}


@pytest.mark.slow
def test_url_path_and_index_sources_install_the_locked_files(job, ray, index, tmp_path):
    six_files = {"six.py": "ORIGIN = 'explicit'"}
    index.add_wheel("six", "1.15.0", files=six_files, scripts="sixtool = six:ORIGIN.isdigit")
    url_wheel = index.add_wheel("byurl")
    path_wheel = create_wheel(tmp_path, "ondisk")
    create_wheel(tmp_path / "flat", "flatpkg")
    uv = index.get_uv_settings(explicit=True)
    flat_index = {"name": "flat", "url": "../flat", "format": "flat"}
    uv["index"].append({**flat_index, "explicit": True, "exclude-newer": False})
    uv["sources"] = {
        "six": {"index": "test"},
        "flatpkg": {"index": "flat"},
        "byurl": {"url": f"{index.url}/files/{url_wheel.name}"},
        "ondisk": {"path": f"../{path_wheel.name}"},
    }
    body = """
        import byurl, flatpkg, ondisk, six
        report({"origin": six.ORIGIN, "script_status": os.system("sixtool")})
    """
    app = job(body, deps=list(uv["sources"]), uv=uv, exclude=["uv.lock"])

    bundle_path = app.build_bundle().write(tmp_path / "out")
    assert str(tmp_path).encode() not in bundle_path.read_bytes()
    with zipfile.ZipFile(bundle_path) as archive:
        lock = Pylock.from_dict(tomli.loads(archive.read("pylock.toml").decode()))
    assert {package.name for package in lock.packages} == set(uv["sources"])

    shutil.rmtree(tmp_path / "flat")
    report = app.submit(ray, "--bundle", bundle_path).report
    assert report["origin"] == "explicit"
    assert report["script_status"] == 0


@pytest.mark.slow
def test_file_that_differs_from_its_locked_hash_is_rejected(job, ray, index):
    index.add_wheel("tampered")
    app = job("import tampered", deps=["tampered"], uv=index.get_uv_settings())
    index.add_wheel("tampered", files={"tampered.py": "print('modified')"})
    result = app.submit(ray).assert_failed(125, "set-up failed on", "127.0.0.1")
    assert "hash" in result.stderr.lower()
    with pytest.raises(BuildError, match="hash"):
        app.build_bundle(vendor=["tampered"])


def publish_git_repository(repository, index):
    """Serve `repository` under the index's /files/, and return its directory name."""
    repository.commit()
    bare_directory = index.directory / f"{repository.name}.git"
    run_command("git", "clone", "-q", "--bare", repository.directory, bare_directory)
    run_command("git", "update-server-info", cwd=bare_directory)
    return bare_directory.name


@pytest.mark.parametrize("method", ["url", "variables", "netrc"])
@pytest.mark.slow
def test_private_packages_reach_the_nodes_without_their_password(project, ray, tmp_path, method):
    password = f"hunter2-{method}"
    name = f"private{method}"
    with IndexServer(tmp_path / "index", login=f"me:{password}") as index:
        index.add_wheel(name)
        uv = index.get_uv_settings(explicit=True) | {"sources": {name: {"index": "test"}}}
        deps = [name]
        env = {}
        if method == "url":
            base_url = f"http://me:{password}@{index.host}"
            uv["index"][0]["url"] = f"{base_url}/simple"
            wheel = index.add_wheel("privatewheel")
            deps.append(f"privatewheel @ {base_url}/files/{wheel.name}")
            repository_name = publish_git_repository(project("remote", backend="hatchling"), index)
            deps.append(f"remote @ git+{base_url}/files/{repository_name}")
        elif method == "variables":
            env = {"UV_INDEX_TEST_USERNAME": "me", "UV_INDEX_TEST_PASSWORD": password}
        else:
            (tmp_path / "netrc").write_text(f"machine 127.0.0.1 login me password {password}")
            env = {"NETRC": str(tmp_path / "netrc")}
        modules = ", ".join(requirement.split()[0] for requirement in deps)
        entrypoint = ["python", "-c", f"import {modules}"]
        app = project(deps=deps, backend="hatchling", uv=uv, entrypoint=entrypoint)
        app.data["tool"]["hatch"] = {"metadata": {"allow-direct-references": True}}
        result = app.save().lock(env).submit(ray, env=env).ok
        bundle_path = Path(app.run_cli("build", env=env).ok.stdout.strip())

    assert password not in result.stderr + result.stdout
    assert password not in str(ray.list_jobs())
    assert password.encode() not in bundle_path.read_bytes()
    unpacked = tmp_path / "unpacked"
    shutil.unpack_archive(bundle_path, unpacked, "zip")
    shutil.unpack_archive(unpacked / "wheels/app-1.0-py3-none-any.whl", unpacked, "zip")
    directories = [unpacked, ray.directory, os.environ["RAYJOB_CACHE_DIR"]]
    assert run_command("sh", "-c", 'grep -rlsF "$0" "$@"; true', password, *directories) == ""


@pytest.mark.slow
def test_conflicting_extras_can_be_used_only_by_separate_jobs(job, node):
    body = "from importlib.metadata import version; report(version('six'))"
    app = job(body, jobs={"old": {"extras": ["old"]}, "new": {"extras": ["new"]}})
    app.with_conflicting_extras("six==1.14.0", "six==1.15.0").lock()
    assert node.run_job(app, job="old").report == "1.14.0"
    assert node.run_job(app, job="new").report == "1.15.0"
    with pytest.raises(ConfigError, match="conflict"):
        app.build_bundle(extras=["old", "new"])


@pytest.mark.slow
def test_pinning_ray_keeps_its_extras_and_reports_changed_versions(project):
    app = project(deps=["ray[default]>=2.61", "attrs", "click"], python=">=3.11")
    app.run_uv("lock", "-P", "attrs==23.1.0", "-P", "click==8.3.0")
    snapshot = app.take_snapshot()
    result = app.run_cli("build", "--ray-version", OLDER_RAY, "-o", "../out").ok
    assert "click 8.3.0 → " in result.stderr
    versions = get_pinned_versions(app.build_bundle(ray_version=OLDER_RAY))
    assert versions["ray"] == OLDER_RAY
    assert versions["attrs"] == "23.1.0"
    assert "aiohttp" in versions
    assert app.take_snapshot() == snapshot


@pytest.mark.slow
@pytest.mark.xdist_group(OLDER_RAY)
class TestRayVersionMismatch:
    @pytest.fixture
    def cluster(self, clusters):
        return clusters(OLDER_RAY)

    @pytest.fixture(scope="class")
    @classmethod
    def app(cls, shared_project):
        return shared_project(deps=["ray==2.47.1"], entrypoint="true")

    def test_exact_ray_pin_is_rejected(self, app, cluster):
        app.submit(cluster).assert_failed(2, "ray==2.47.1", f'ray-version = "{OLDER_RAY}"')

    def test_ray_version_overrides_an_exact_pin(self, app, cluster):
        plan = app.submit(cluster, "--ray-version", OLDER_RAY, "--dry-run").ok.json
        assert plan["spec"]["ray_version"] == OLDER_RAY

    def test_ray_version_must_match_the_cluster(self, app, cluster):
        result = app.submit(cluster, "--ray-version", "2.50.0")
        result.assert_failed(2, f"the cluster runs {OLDER_RAY}")

    def test_bundle_for_another_ray_is_rejected(self, app, cluster, tmp_path):
        bundle_path = app.build_bundle().write(tmp_path)
        app.submit(cluster, "--bundle", bundle_path).assert_failed(2, "pinned to Ray 2.47.1")

    def test_ray_bound_of_a_dependency_is_enforced(self, project, index, cluster):
        index.add_wheel("strict", requires=["ray>=2.60"])
        app = project(deps=["strict"], uv=index.get_uv_settings(), entrypoint="true").lock()
        app.submit(cluster).assert_failed(2, "strict")


@pytest.mark.slow
def test_package_with_no_wheel_for_the_nodes_is_rejected_before_submission(project, ray, index):
    index.add_wheel("maconly", tag="py3-none-macosx_11_0_arm64")
    initial_ids = ray.list_job_ids()
    app = project(deps=["maconly"], uv=index.get_uv_settings(), entrypoint="true").lock()
    app.submit(ray).assert_failed(2, "maconly", "Linux", "macosx_11_0_arm64")
    assert ray.list_job_ids() <= initial_ids


@pytest.mark.slow
def test_node_python_outside_requires_python_is_rejected(project):
    app = project(python=">=3.10").lock()
    with pytest.raises(ConfigError, match=r"requires Python >=3.10, and the cluster runs 3.9"):
        app.build_bundle(python_version="3.9")


@pytest.mark.slow
def test_vendoring_can_target_another_python_and_platform(project):
    app = project(deps=["msgpack==1.1.0", "mdurl==0.1.2"]).lock()
    platform = "aarch64-manylinux_2_28"
    bundle = app.build_bundle(vendor=True, python_version="3.13", python_platform=platform)
    mdurl, msgpack, uv = sorted(name for name in bundle.entries if name.startswith("wheels/"))
    assert mdurl.endswith("none-any.whl")
    assert "cp313" in msgpack
    assert "aarch64" in msgpack
    assert "aarch64" in uv


@pytest.mark.slow
def test_only_listed_provided_packages_come_from_the_node(create_image_job, ray):
    app = create_image_job(provided=["imagelib"])
    assert app.submit(ray).report == {**IMAGE_PACKAGES, "has_aiohttp": False}


@pytest.mark.slow
def test_provided_true_takes_every_package_from_the_node(create_image_job, ray):
    app = create_image_job(provided=True)
    assert get_pinned_versions(app.build_bundle()) == {}
    assert app.submit(ray).report == {**IMAGE_PACKAGES, "has_aiohttp": True}


@pytest.mark.slow
def test_provided_package_must_be_on_the_node(create_image_job, ray):
    app = create_image_job(provided=["imagelib", "absent"])
    app.submit(ray).assert_failed(125, "absent, which the node lacks")


@pytest.mark.slow
def test_provided_package_must_have_the_locked_version(create_image_job, ray):
    app = create_image_job(provided=["imagelib"], version="2.9.0")
    app.submit(ray).assert_failed(125, "has 2.8.0+vendor, the lock 2.9.0")


@pytest.mark.slow
def test_packages_from_source_and_cluster_wheels_extend_the_lock(job, project, node, tmp_path):
    remote = project("dep", backend="hatchling", files={"dep/__init__.py": "ORIGIN = 'remote'"})
    remote.commit()
    clone_files = {"dep/__init__.py": "ORIGIN = 'clone'"}
    Project(tmp_path / "clone", "dep", backend="hatchling", files=clone_files, deps=["mdurl"])
    body = """
        import dateutil, dep, local, mdurl, onnode, six
        report({"origin": dep.ORIGIN, "six": six.__version__})
    """
    app = job(body, deps=["dep", "six==1.15.0"], uv=create_git_source_settings(remote))
    app.update_settings(
        from_source=["../clone"],
        packages=["python-dateutil", f"../{create_wheel(tmp_path, 'local').name}"],
        cluster_wheels=[str(create_wheel(tmp_path, "onnode"))],
    )
    report = node.run_job(app).report
    assert report["origin"] == "clone"
    assert report["six"] == "1.15.0"


@pytest.mark.slow
def test_packages_cannot_change_a_locked_version(project):
    app = project(deps=["six==1.15.0"]).lock()
    with pytest.raises(BuildError, match="six"):
        app.build_bundle(packages=["six>=1.16"])


@pytest.mark.slow
def test_c_extension_is_built_on_the_node_once(job, project, node):
    dep = project("native", files={"native.c": C_MODULE, "setup.py": C_MODULE_SETUP_PY})
    build_system = {"requires": ["setuptools"], "build-backend": "setuptools.build_meta"}
    dep.data["build-system"] = build_system
    dep.save().commit()
    body = "import native; report(native.__doc__)"
    app = job(body, deps=["native"], uv=create_git_source_settings(dep))
    result = node.run_job(app)
    assert result.report == "compiled"
    assert "building native on" in result.stderr

    # Another environment reuses that build.
    result = node.run_job(app, packages=["six"])
    assert result.report == "compiled"
    assert "building native on" not in result.stderr


def publish_sdist_with_undeclared_import(project, index, name, module):
    """Publish an sdist whose setup.py imports `module`, which it does not require."""
    files = {"setup.py": "import setuptools; setuptools.setup()"}
    package = project(name, backend="setuptools", files=files)
    package.run_uv("build", "--sdist", "-o", "out")
    stem = f"{name}-1.0"
    run_command("tar", "xf", f"out/{stem}.tar.gz", cwd=package.directory)
    package.write({f"{stem}/setup.py": f"import {module}, setuptools\nsetuptools.setup()"})
    run_command("tar", "czf", index.directory / f"{stem}.tar.gz", stem, cwd=package.directory)


@pytest.mark.slow
def test_nodes_build_sdists_with_uv_build_settings(job, project, node, index):
    publish_sdist_with_undeclared_import(project, index, "shared", module="six")
    publish_sdist_with_undeclared_import(project, index, "extra", module="mdurl")
    uv = index.get_uv_settings(explicit=True) | {
        "sources": {name: {"index": "test"} for name in ("shared", "extra")},
        "no-build-isolation-package": ["shared"],
        "extra-build-dependencies": {"extra": ["mdurl"]},
        "build-constraint-dependencies": ["setuptools>=70"],
    }
    body = "import extra, shared; report([extra.NAME, shared.NAME])"
    app = job(body, deps=["shared", "extra", "six", "setuptools"], uv=uv)
    assert node.run_job(app).report == ["extra", "shared"]


def test_second_build_sends_no_index_requests(project, index):
    index.add_wheel("dep")
    app = project(deps=["dep"], uv=index.get_uv_settings()).lock()
    first_bundle = app.build_bundle()
    index.requests.clear()
    assert app.build_bundle().digest == first_bundle.digest
    assert not index.requests


@pytest.mark.slow
def test_packages_can_be_added_if_ray_has_no_wheel_for_the_oldest_python(project):
    app = project(deps=["ray"], python=">=3.10,<3.15").lock()
    versions = get_pinned_versions(app.build_bundle(packages=["mdurl==0.1.1"]))
    assert versions["ray"] == get_pinned_versions(app.build_bundle())["ray"]
    assert versions["mdurl"] == "0.1.1"
