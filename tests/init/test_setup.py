"""`rayjob init`."""

import re
import shlex
import shutil
import stat
import subprocess

import pytest
import tomli
from hypothesis import given, settings
from hypothesis import strategies as st
from support.projects import EXCLUDE_NEWER, REPOSITORY, UV, Project, create_wheel, run_command

from rayjob import Bundle, ConfigError
from rayjob.config.loader import Request, load_config
from rayjob.init import dependency
from rayjob.init.setup import InitOptions, apply_setup, plan_setup

COMMENTED_PYPROJECT = """\
# A leading comment.
[project]
name = "app"   # a trailing comment
version = "1.0"
requires-python = ">=3.10"

[dependency-groups]
dev = [
    "six",  # a comment in an array
]

[build-system]
requires = ["hatchling"]
build-backend = "hatchling.build"
"""

HATCH_TABLE = {"build": {"hooks": {"custom": {"path": ".rayjob-tools/rayjob_hook.py"}}}}
WRAPPER_KEYS = {"build-backend": "rayjob_hook", "backend-path": [".rayjob-tools"]}
LOCAL_RAYJOB_SOURCE = {"sources": {"rayjob": {"path": "/home/someone/rayjob"}}}
WORKSPACE = {"workspace": {"members": ["m/*"]}}


def read_pyproject(app):
    return tomli.loads((app / "pyproject.toml").read_text("utf-8-sig"))


def run_init_without_lock(app, package=None, **options):
    """Write the files that `init` would, and return its list of changes."""
    plan = plan_setup(app.directory, package, InitOptions(**options))
    for path, content in plan.files.items():
        if content is None:
            path.unlink()
        else:
            app.write({path: content})
    return plan.changes


def add_version_0_1_setup(app):
    """Configure `app` as `init` of rayjob 0.1 did, with requirements on the bare name."""
    build_system = app.data["build-system"]
    build_system["requires"] = [*build_system["requires"], "rayjob"]
    app.data["dependency-groups"] = {"dev": ["six", "rayjob"]}
    if build_system["build-backend"] == "hatchling.build":
        app.data["tool"]["hatch"] = {"build": {"hooks": {"rayjob": {}}}}
    else:
        app.data["tool"]["rayjob"]["build-backend"] = build_system["build-backend"]
        build_system["build-backend"] = "rayjob.plugin.backend"
    return app.save()


def list_rayjob_requirements(app):
    data = read_pyproject(app)
    requirements = [item for group in data["dependency-groups"].values() for item in group]
    requirements += data.get("build-system", {}).get("requires", [])
    return [item for item in requirements if str(item).startswith("rayjob")]


@pytest.fixture(params=["", "\ufeff"], ids=["LF", "BOM and CRLF"])
def commented_app(request, project):
    bom = request.param
    text = bom + COMMENTED_PYPROJECT.replace("\n", "\r\n" if bom else "\n")
    return project(files={"pyproject.toml": text, "app/__init__.py": "", "train.py": "import ray"})


def test_existing_lines_and_line_endings_are_preserved(commented_app):
    original = (commented_app / "pyproject.toml").read_bytes()
    newline = b"\r\n" if b"\r\n" in original else b"\n"
    run_init_without_lock(commented_app, hook=True, dependency=True)
    edited = (commented_app / "pyproject.toml").read_bytes()
    remaining_lines = iter(edited.split(newline))
    for line in original.split(newline):
        assert line in remaining_lines
    assert edited.count(b"\n") == edited.count(newline)


def test_default_writes_only_tool_rayjob(commented_app):
    snapshot = commented_app.take_snapshot()
    expected = read_pyproject(commented_app)
    expected["tool"] = {"rayjob": {"entrypoint": "python train.py", "default-cluster": "local"}}
    apply_setup(plan_setup(commented_app.directory, None, InitOptions()))
    assert read_pyproject(commented_app) == expected
    assert commented_app.take_snapshot().keys() == snapshot.keys()


def test_settings_hook_and_dependency_group_are_added(commented_app):
    run_init_without_lock(commented_app, hook=True, dependency=True)
    data = read_pyproject(commented_app)
    assert data["tool"]["rayjob"] == {"entrypoint": "python train.py", "default-cluster": "local"}
    assert data["tool"]["hatch"] == HATCH_TABLE
    assert data["dependency-groups"]["dev"] == ["six", {"include-group": "rayjob"}]


def test_second_run_changes_nothing(commented_app):
    run_init_without_lock(commented_app, hook=True, dependency=True)
    assert run_init_without_lock(commented_app) == []


def test_remove_restores_bytes_of_pyproject(commented_app):
    run_init_without_lock(commented_app)
    snapshot = commented_app.take_snapshot()
    run_init_without_lock(commented_app, hook=True, dependency=True)
    run_init_without_lock(commented_app, remove=True)
    assert commented_app.take_snapshot() == snapshot


OPTIONAL_TABLES = [
    ['[dependency-groups]\ndev = ["six"]', '[dependency-groups]\nci = [\n  "six",\n]', ""],
    ["[tool.uv]\ndefault-groups = []", '[tool.uv.sources]\nsix = { path = "six" }', ""],
    ['[tool.hatch.version]\npath = "v.py"', "[tool.hatch.build.hooks.vcs]\nx = 1", ""],
    ["# A comment.\n[tool.ruff]\nfix = true", ""],
    [
        f'[build-system]\nrequires = []\nbuild-backend = "{name}"  # A comment.'
        for name in ("hatchling.build", "uv_build")
    ],
]


@settings(max_examples=12)
@given(st.tuples(*map(st.sampled_from, OPTIONAL_TABLES)).flatmap(st.permutations))
def test_remove_restores_any_arrangement_of_tables(tmp_path_factory, tables):
    text = "\n\n".join(filter(None, ['[project]\nname = "app"', *tables])) + "\n"
    app = Project(tmp_path_factory.mktemp("app"), files={"pyproject.toml": text})
    run_init_without_lock(app)
    snapshot = app.take_snapshot()
    run_init_without_lock(app, hook=True, dependency=True)
    assert ("[tool.ruff]" in text) == (
        "comment.\n[tool.ruff]" in (app / "pyproject.toml").read_text()
    )
    run_init_without_lock(app, remove=True)
    assert (app / "pyproject.toml").read_bytes() == snapshot[app / "pyproject.toml"]


@pytest.mark.parametrize(("removed", "kept"), [("hook", "dependency"), ("dependency", "hook")])
def test_remove_with_flag_keeps_the_other_part(project, removed, kept):
    app = project(backend="flit")
    run_init_without_lock(app, **{kept: True})
    snapshot = app.take_snapshot()
    run_init_without_lock(app, **{removed: True})
    run_init_without_lock(app, remove=True, **{removed: True})
    assert app.take_snapshot() == snapshot


def test_remove_keeps_wheel_until_no_member_requires_it(project):
    root = project("root", uv=WORKSPACE)
    for name in "ab":
        Project(root / f"m/{name}", backend="flit")
    for name in "ab":
        run_init_without_lock(root, name, hook=True, dependency=True)
    run_init_without_lock(root, "a", remove=True)
    assert len(list(root.directory.rglob("*.whl"))) == 1
    assert (root / "m/b/.rayjob-tools/rayjob_hook.py").exists()
    run_init_without_lock(root, "b", remove=True)
    assert list(root.directory.rglob(".rayjob-tools/*")) == []
    assert "dependency-groups" not in read_pyproject(root)


def test_existing_hook_and_wheel_are_updated(project):
    app = project(backend="flit")
    run_init_without_lock(app, hook=True, dependency=True)
    snapshot = app.take_snapshot()
    (wheel,) = app.directory.glob(".rayjob-tools/*.whl")
    wheel.rename(wheel.with_name("rayjob-0.1.0-py3-none-any.whl"))
    app.write({".rayjob-tools/rayjob_hook.py": "# The hook of rayjob 0.2.0"})
    run_init_without_lock(app)
    assert app.take_snapshot() == snapshot


@pytest.mark.parametrize(
    "files",
    [
        {".rayjob-tools/rayjob_hook.py": "# rayjob's build hook, revision 100"},
        {"uv.lock": '[[package]]\nname = "rayjob"\nversion = "100"\nsource = { path = "r.whl" }'},
    ],
)
def test_downgrade_is_rejected(project, files):
    app = project(backend="flit")
    run_init_without_lock(app, hook=True, dependency=True)
    with pytest.raises(ConfigError, match="would downgrade"):
        run_init_without_lock(app.write(files))


@pytest.mark.parametrize(
    "build_system", [{}, {"build-backend": "mine", "backend-path": ["."], "requires": []}]
)
def test_hook_is_rejected_without_a_backend_to_wrap(project, build_system):
    app = project()
    app.data["build-system"] = build_system
    with pytest.raises(ConfigError, match="hook"):
        run_init_without_lock(app.save(), hook=True)


@pytest.mark.parametrize(
    ("files", "command"),
    [
        ({"requirements.txt": ""}, "`uv init --bare && uv add -r requirements.txt`"),
        ({"requirements.txt": "", "pyproject.toml": "[project]\nname = 'a'"}, "`uv add -r"),
        ({"requirements.txt": "", "pyproject.toml": "[tool.ruff]"}, "a [project] table"),
        ({"poetry.lock": "", "pyproject.toml": "[tool.poetry]"}, "`uvx migrate-to-uv`"),
        ({"poetry.lock": "", "pyproject.toml": "[project]\nname = 'a'"}, "`uvx migrate-to-uv`"),
    ],
)
def test_project_of_another_tool_is_told_the_conversion_command(tmp_path, files, command):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(ConfigError) as raised:
        plan_setup(tmp_path, None, InitOptions())
    assert command in raised.value.fix


def test_cluster_of_configuration_file_is_not_overridden(project, tmp_path, monkeypatch):
    (tmp_path / "config.toml").write_text('clusters.remote.address = "http://shared:8265"')
    monkeypatch.setenv("RAYJOB_CONFIG", str(tmp_path / "config.toml"))
    app = project()
    assert run_init_without_lock(app) == []
    run_init_without_lock(app, address="https://me:${PASSWORD}@head")
    assert list(read_pyproject(app)["tool"]["rayjob"]["clusters"]) == ["remote-2"]


def test_uv_lock_takes_precedence_over_poetry_lock(project):
    assert run_init_without_lock(project(files={"poetry.lock": "", "uv.lock": ""}))


def test_entrypoint_flag_replaces_existing_entrypoint(project):
    app = project(entrypoint="python old.py")
    run_init_without_lock(app, entrypoint="python new.py")
    assert read_pyproject(app)["tool"]["rayjob"]["entrypoint"] == "python new.py"


def test_one_blank_line_precedes_each_table(project):
    text = '[project]\nname = "app"\n\n[tool.ruff]\nfix = true\n\n[dependency-groups]\nci = []'
    app = project(files={"pyproject.toml": text})
    run_init_without_lock(app, address="head:8265", dependency=True)
    assert set(re.findall(r"\n+\[", (app / "pyproject.toml").read_text())) == {"\n\n["}


@pytest.mark.slow
def test_fresh_clone_needs_neither_rayjob_source_nor_index_entry(tmp_path, index):
    env = {"UV_EXCLUDE_NEWER": EXCLUDE_NEWER}
    run_command(UV, "init", "--package", tmp_path / "app")
    text = (tmp_path / "app/pyproject.toml").read_text()
    app = Project(tmp_path / "app", files={"pyproject.toml": text, ".gitignore": "*.whl\n.venv"})
    result = app.run_cli("init", "--hook", "--dependency", "--address", "head:8265", env=env).ok
    assert "uv run rayjob submit -- COMMAND\n" in result.stderr
    assert app.run_cli("init", "--json", env=env).json == {"changes": []}
    assert load_config(Request(project=app.directory)).settings.address == "head:8265"
    app.commit()
    for name in app.run_git("ls-files").splitlines():
        assert not re.search(f"{REPOSITORY}|{tmp_path}", (app / name).read_text("latin-1")), name

    clone = tmp_path / "clone"
    run_command("git", "clone", "-q", app.directory, clone)
    shutil.rmtree(app.directory)
    run_command(UV, "sync", "--frozen", "--no-dev", cwd=clone, env=env)
    assert not (clone / ".venv/bin/rayjob").exists()
    run_command(UV, "sync", "--locked", cwd=clone / "src", env=env)
    assert "unchanged" in run_command(clone / ".venv/bin/rayjob", "init", cwd=clone, env=env)
    run_command(UV, "build", "--no-sources", cwd=clone, env=env)
    bundle = Bundle.open(clone / "dist/app-0.1.0.rayjob")
    assert bundle.environment.pins == ()
    assert not bundle.manifest.dirty

    flags = ["--no-sources", "--dry-run", "--default-index", index.simple_url]
    subprocess.run([UV, "lock", *flags], cwd=clone, capture_output=True)
    assert index.requests
    assert "rayjob" not in str(index.requests)


@pytest.mark.parametrize(
    ("backend", "hook", "expected_hatch_table", "expected_build_keys"),
    [
        ("hatchling", None, HATCH_TABLE, {}),
        ("hatchling", False, None, {}),
        ("flit", None, None, WRAPPER_KEYS),
        ("flit", False, None, {}),
    ],
)
def test_version_0_1_setup_is_migrated(
    project, backend, hook, expected_hatch_table, expected_build_keys
):
    app = project(backend=backend, uv=LOCAL_RAYJOB_SOURCE)
    original_build_system = dict(app.data["build-system"])
    run_init_without_lock(add_version_0_1_setup(app), hook=hook)
    (wheel,) = app.directory.glob(".rayjob-tools/*.whl")
    requirement = f"rayjob @ file:///${{PROJECT_ROOT}}/.rayjob-tools/{wheel.name}"
    assert list_rayjob_requirements(app) == [requirement]
    assert "someone" not in (app / "pyproject.toml").read_text()
    assert read_pyproject(app)["tool"].get("hatch") == expected_hatch_table
    assert read_pyproject(app)["build-system"] == original_build_system | expected_build_keys


def test_install_url_replaces_wheel_in_every_member_that_requires_rayjob(project, monkeypatch):
    url = "git+https://git.example.com/rayjob@1234abcd"
    root = project("root", uv=WORKSPACE | LOCAL_RAYJOB_SOURCE, python=">=3.9")
    old_member = add_version_0_1_setup(Project(root / "m/old", backend="hatchling"))
    new_member = Project(root / "m/new")
    unrelated_member = Project(root / "m/other")
    snapshot = unrelated_member.take_snapshot()
    run_init_without_lock(root, "new", dependency=True)

    monkeypatch.setattr(dependency, "get_remote_install_url", lambda: url)
    run_init_without_lock(root, "new")
    assert list_rayjob_requirements(old_member) == [f"rayjob @ {url}"]
    assert list_rayjob_requirements(new_member) == [f"rayjob @ {url}"]
    assert list_rayjob_requirements(root) == [f"rayjob @ {url} ; python_version >= '3.10'"]
    assert "sources" not in read_pyproject(root)["tool"]["uv"]
    assert list(root.directory.rglob("*.whl")) == []
    assert unrelated_member.take_snapshot() == snapshot


def test_hook_is_added_only_on_request(project):
    app = project(backend="flit")
    run_init_without_lock(app, hook=False)
    run_init_without_lock(app, address="head:8265")
    assert read_pyproject(app)["build-system"] == app.data["build-system"]
    run_init_without_lock(app, hook=True)
    assert read_pyproject(app)["build-system"]["build-backend"] == "rayjob_hook"


def test_backend_is_wrapped_if_project_has_custom_hatch_hook(project):
    app = project(backend="hatchling")
    app.data["tool"]["hatch"] = {"build": {"targets": {"wheel": {"hooks": {"custom": {}}}}}}
    run_init_without_lock(app.save(), hook=True)
    assert read_pyproject(app)["tool"]["hatch"] == app.data["tool"]["hatch"]
    assert read_pyproject(app)["build-system"]["build-backend"] == "rayjob_hook"


def test_group_that_required_rayjob_retains_it_with_extras(project):
    app = project()
    app.data["dependency-groups"] = {"ci": ["rayjob[s3]>=0.1"]}
    run_init_without_lock(app.save())
    (requirement,) = list_rayjob_requirements(app)
    assert requirement.startswith("rayjob[s3] @ ")
    assert read_pyproject(app)["dependency-groups"]["ci"] == [{"include-group": "rayjob"}]


def test_rayjob_is_added_to_default_groups_without_dev(project):
    app = project(uv={"default-groups": ["lint"]})
    app.data["dependency-groups"] = {"lint": []}
    run_init_without_lock(app.save(), dependency=True)
    assert read_pyproject(app)["tool"]["uv"]["default-groups"] == ["lint", "rayjob"]


def test_rayjob_in_published_dependencies_is_rejected(project):
    with pytest.raises(ConfigError, match="would query an index"):
        run_init_without_lock(project(deps=["rayjob"], uv=LOCAL_RAYJOB_SOURCE))


@pytest.mark.slow
def test_cluster_and_wheel_are_added_to_workspace_root(project):
    address = "https://ray.example.com"
    root = project("root", uv=WORKSPACE)
    member = Project(root / "m/app", backend="flit", files={"main.py": ""})
    result = root.run_cli(
        "init", "--hook", "--dependency", "--package", "app", "--address", address
    ).ok
    assert read_pyproject(root)["tool"]["rayjob"]["clusters"]["remote"] == {"address": address}
    assert "rayjob" in read_pyproject(root)["tool"]["uv"]["sources"]
    assert read_pyproject(member)["tool"]["rayjob"] == {
        "entrypoint": "python main.py",
        "build-backend": "flit_core.buildapi",
    }
    assert run_init_without_lock(root, "app", address=address) == []
    # The last line is `next  uv run rayjob submit ...`.
    next_step = result.stderr.splitlines()[-1].replace("submit", "config")
    assert "entrypoint = " in root.run_uv(*shlex.split(next_step)[2:])


@pytest.mark.slow
def test_suggested_next_step_works_in_virtual_workspace(project):
    root = project("root", uv=WORKSPACE)
    del root.data["project"]
    Project(root.save() / "m/app", files={"main.py": ""})
    result = root.run_cli("init", "--dependency", "--package", "app").ok
    assert result.stderr.endswith("uv run rayjob submit --package app\n")
    assert "python main.py" in root.run_uv("run", "rayjob", "config", "--package", "app")


@pytest.mark.slow
def test_suggested_next_step_selects_the_given_address(project):
    clusters = {"prod": {"address": "http://prod:8265"}}
    root = project("root", uv=WORKSPACE, clusters=clusters, default_cluster="prod")
    Project(root / "m/b", files={"main.py": ""})
    result = root.run_cli("init", "--package", "b", "--address", "http://test:8265").ok
    arguments = shlex.split(result.stderr.splitlines()[-1].partition("rayjob submit")[2])
    assert 'address = "http://test:8265"' in root.run_cli("config", *arguments).stdout
    assert 'address = "http://prod:8265"' in root.run_cli("config").stdout


def test_index_from_uv_toml_in_parent_directory_remains_in_effect(project, tmp_path):
    create_wheel(tmp_path / "company", "six", "0.1")
    (tmp_path / "uv.toml").write_text('[[index]]\nurl = "./company"\nformat = "flat"\n')
    app = project(deps=["six"])
    del app.data["tool"]
    app.save().lock()
    apply_setup(plan_setup(app.directory, None, InitOptions()))
    with pytest.raises(ConfigError, match="uv would stop reading"):
        run_init_without_lock(app, dependency=True)
    assert "six-0.1" in (app / "uv.lock").read_text()
    assert "uv" not in read_pyproject(app)["tool"]
    assert "Resolved" in app.run_uv("lock", "--check")


def test_file_mode_of_pyproject_is_preserved(project):
    app = project()
    (app / "pyproject.toml").chmod(0o660)
    apply_setup(plan_setup(app.directory, None, InitOptions()))
    assert stat.S_IMODE((app / "pyproject.toml").stat().st_mode) == 0o660


@pytest.mark.parametrize(
    ("project_options", "arguments", "exit_code", "message"),
    [
        ({}, ["--address", "ray://head:10001"], 2, "fix:"),
        ({}, ["--address", "https://me:hunter2@head"], 2, "password"),
        ({}, ["--remove", "--address", "head"], 2, "--remove takes only"),
        ({"python": "three"}, ["--dependency"], 125, "three"),
        ({"deps": ["click<8"]}, ["--dependency"], 125, "click"),
        ({"files": {".gitignore": ".*"}}, ["--hook"], 2, "!.rayjob-tools/"),
    ],
)
def test_failure_leaves_project_unchanged(project, project_options, arguments, exit_code, message):
    app = project(backend="hatchling", **project_options)
    app.commit()
    snapshot = app.take_snapshot()
    result = app.run_cli("init", *arguments).assert_failed(exit_code, message)
    assert "hunter2" not in result.stderr
    assert app.take_snapshot() == snapshot
    assert not (app / ".rayjob-tools").exists()


@pytest.mark.parametrize("is_written_after_init", [False, True])
@pytest.mark.parametrize("suffix", ["\n# [old]\n# x = 1\n", "\n# Old.\n\n# Lint.\n[lint]\n"])
def test_remove_preserves_comments_around_its_tables(tmp_path, suffix, is_written_after_init):
    text = '[project]\nname = "app"\n\n[tool.rayjob]\ndefault-cluster = "local"\n'
    text += '\n[build-system]\nrequires = []\nbuild-backend = "hatchling.build"\n'
    app = Project(tmp_path, files={"pyproject.toml": text + suffix * (not is_written_after_init)})
    path = app / "pyproject.toml"
    run_init_without_lock(app, hook=True, dependency=True)
    path.write_text(path.read_text() + suffix * is_written_after_init)
    run_init_without_lock(app, remove=True)
    assert path.read_text() == text + suffix


def test_address_of_shared_cluster_retains_its_token(project, tmp_path, monkeypatch):
    (tmp_path / "config.toml").write_text('[clusters.prod]\naddress = "head"\ntoken-env = "T"')
    monkeypatch.setenv("RAYJOB_CONFIG", str(tmp_path / "config.toml"))
    app = project()
    run_init_without_lock(app, address="http://head:8265")
    config = load_config(Request(project=app.directory))
    assert (config.cluster_name, config.settings.token_env) == ("prod", "T")
