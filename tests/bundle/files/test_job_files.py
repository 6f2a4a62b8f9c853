"""Symbolic links keep their meaning in the bundle, on a node and in a checkout."""

import os
import random
from dataclasses import replace

import pytest
from support.projects import Project

from rayjob import Bundle, ConfigError
from rayjob.bundle.files.job_files import JobFiles
from rayjob.bundle.layout import Layout
from rayjob.bundle.tree import scan_tree
from rayjob.config.project import Project as UvProject
from rayjob.protocol import events


@pytest.fixture(scope="module")
def app_with_linked_script(shared_project):
    files = {"config.py": "NAME = 'root'", "exp/v2/config.py": "NAME = 'v2'"}
    app = shared_project(files={**files, "exp/v2/train.py": "import config; print(config.NAME)"})
    (app / "train.py").symlink_to("exp/v2/train.py")
    return app


def test_linked_script_imports_from_the_directory_of_its_target(
    app_with_linked_script, node, tmp_path
):
    bundle = Bundle.open(app_with_linked_script.build_bundle().write(tmp_path))
    result = node.run_job(app_with_linked_script, "python", "train.py", bundle=bundle)
    assert result.ok.stdout == "v2\n"
    assert not result.get_event(events.JobFinished).files


def test_bundle_with_an_entry_under_a_link_is_rejected(app_with_linked_script, tmp_path):
    bundle = app_with_linked_script.build_bundle()
    path = replace(bundle, manifest=replace(bundle.manifest, symlinks={"exp": "/"})).write(tmp_path)
    with pytest.raises(ConfigError, match="under a symbolic link"):
        Bundle.open(path)


def test_link_into_unused_member_includes_only_its_target(project):
    root = project("root", uv={"workspace": {"members": ["*"]}}, files={".gitignore": "*.log"})
    Project(root / "other", files={"conf/a.yaml": "", "conf/a.log": "", "b.txt": ""})
    app = Project(root / "app")
    (app / "conf").symlink_to("../other/conf")
    root.lock().commit()
    names = {name for name in app.list_bundled_files() if "other" in name}
    assert names == {"other/conf/a.yaml", "other/pyproject.toml"}


def test_additional_directory_keeps_its_internal_links(project, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/9.ckpt").touch()
    (tmp_path / "run/last.ckpt").symlink_to(tmp_path / "run/9.ckpt")
    bundle = project().lock().build_bundle(additional_files=[{"source": "../run", "target": "in"}])
    assert bundle.manifest.symlinks == {"in/last.ckpt": "9.ckpt"}


def test_additional_file_that_is_a_link_includes_its_ignored_target(project):
    app = project(files={"store/data/a": "", ".gitignore": "store"}).lock()
    (app / "data").symlink_to("store/data")
    bundle = app.build_bundle(additional_files=["data"])
    assert bundle.manifest.symlinks == {"data": "store/data"}
    assert "files/store/data/a" in bundle.entries


def test_target_and_link_under_a_linked_directory_are_created_in_its_target(
    project, node, tmp_path
):
    app = project(files={"store/raw/.gitkeep": "", "local.yaml": "", "../mount/a.csv": ""}).lock()
    (app / "data").symlink_to("store")
    result = node.run_job(
        app,
        *("ls", "data/a.yaml", "data/raw/a.csv"),
        links={"data/raw": str(tmp_path / "mount")},
        additional_files=[{"source": "local.yaml", "target": "data/a.yaml"}],
    )
    assert result.ok.stdout.split() == ["data/a.yaml", "data/raw/a.csv"]


def test_link_through_an_alias_outside_the_checkout_points_to_the_real_path(project, tmp_path):
    project("lib", backend="uv_build", files={"conf/a": ""})
    app = project(deps=["lib"], uv={"sources": {"lib": {"path": "../lib"}}}).lock()
    (tmp_path / "alias").symlink_to("lib")
    (app / "conf").symlink_to("../alias/conf")
    assert app.build_bundle().manifest.symlinks == {"app/conf": "../lib/conf"}


def test_ignored_link_that_the_wheel_has_is_included(project):
    app = project(backend="uv_build", files={"shared/gen.py": "", ".gitignore": "src/app/gen.py"})
    (app / "src/app/gen.py").symlink_to("../../shared/gen.py")
    assert "src/app/gen.py" in app.lock().list_bundled_files()


@pytest.mark.parametrize("seed", range(20))
def test_each_link_resolves_to_the_same_name_in_a_copy(seed, project, tmp_path):
    rng = random.Random(seed)
    app = project(files={"a/b/file": "", "c/file": ""})
    targets = ["", "a", "a/b", "c", "a/b/file", "absent"]
    for number in range(6):
        link = app / rng.choice(targets[:4]) / f"link{number}"
        target = app / rng.choice(targets)
        relative_target = os.path.relpath(target, link.parent)
        via_parent = f"{os.path.relpath(tmp_path, link.parent)}/{target.relative_to(tmp_path)}"
        link.symlink_to(rng.choice([target, relative_target, via_parent]))
        targets.append(str(link.relative_to(app.directory)))

    job_files = JobFiles(Layout(UvProject.find(app.directory), {}))
    job_files.add_tree(scan_tree(app.directory), "")
    copy = Project(tmp_path / "elsewhere/copy", files=dict.fromkeys(job_files.files, ""))
    for name, target in job_files.symlinks.items():
        (copy / name).symlink_to(target)
    for name in targets[6:]:
        expected = (app / name).resolve().relative_to(app.directory)
        assert (copy / name).resolve() == copy / expected
