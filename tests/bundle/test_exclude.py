"""A pattern in `exclude` applies to the project that sets it."""

import pytest
from support.projects import Project, read_wheel_files


def create_workspace(directory, root_exclude=(), app_exclude=(), lib_exclude=()):
    """Create a root, a member `app` and its sibling `lib`, each with a `data/` directory."""
    uv = {"workspace": {"members": ["app", "lib"]}, "sources": {"lib": {"workspace": True}}}
    root = Project(directory, deps=["lib"], uv=uv, files={"data/a": ""}, exclude=[*root_exclude])
    lib_files = {"src/lib/data/a": ""}
    Project(root / "lib", backend="uv_build", files=lib_files, exclude=[*lib_exclude])
    Project(root / "app", deps=["lib"], files={"data/a": ""}, exclude=[*app_exclude])
    return root.lock()


def list_data_owners(root, **options):
    names = root.list_bundled_files(**options)
    return {name.partition("/")[0] for name in names if name.endswith("data/a")}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"app_exclude": ["data/"]}, {"data", "lib"}),
        ({"lib_exclude": ["data/"]}, {"data", "app"}),
        ({"root_exclude": ["/data/"]}, {"app", "lib"}),
        ({"root_exclude": ["data/"]}, set()),
        ({"root_exclude": ["data/"], "lib_exclude": ["!data/"]}, {"lib"}),
        ({"app_exclude": ["../lib/src/lib/data/"]}, {"data", "app"}),
        ({"app_exclude": ["../../root/*/src/lib/data"]}, {"data", "app"}),
        ({"app_exclude": ["../data"]}, {"app", "lib"}),
    ],
)
def test_pattern_applies_to_its_own_project(tmp_path, settings, expected):
    root = create_workspace(tmp_path / "root", **settings)
    assert list_data_owners(root, package="app") == expected


@pytest.mark.parametrize(("pattern", "expected"), [("data/", {"lib"}), ("lib/**/data", {"data"})])
def test_pattern_of_submitted_root_reaches_a_member_only_by_its_path(tmp_path, pattern, expected):
    assert list_data_owners(create_workspace(tmp_path / "root", root_exclude=[pattern])) == expected


def test_pattern_of_app_does_not_apply_to_wheel_of_sibling(tmp_path):
    root = create_workspace(tmp_path / "root", app_exclude=["data/"])
    assert "lib/data/a" in read_wheel_files(root.build_bundle(package="app", editable=False), "lib")


def test_pattern_for_checkpoints_does_not_remove_the_pth_file(project, node):
    app = project(backend="uv_build", exclude=["*.pth"]).lock()
    assert node.run_job(app, "python", "-c", "import app; print(app.NAME)").ok.stdout == "app\n"


def test_additional_directory_of_another_project_has_that_projects_patterns(tmp_path):
    root = create_workspace(tmp_path / "root", lib_exclude=["*.ckpt"])
    names = ["a.ckpt", "a.tmp", "private/a", "data/b"]
    root.write({"lib/.gitignore": "fixtures", **{f"lib/fixtures/{name}": "" for name in names}})
    bundled = Project(root / "app", deps=["lib"]).list_bundled_files(
        additional_files=["../lib/fixtures"], exclude=["/data", "*.tmp", "../lib/fixtures/private"]
    )
    assert {name for name in bundled if "fixtures" in name} == {"lib/fixtures/data/b"}
