"""Bundles of single-file scripts with a PEP 723 header."""

import pytest
import tomli_w
from hypothesis import given
from hypothesis import strategies as st
from support.projects import (
    UV,
    Project,
    create_job_source,
    get_pinned_versions,
    run_cli,
    run_command,
)

import rayjob
from rayjob import Bundle, ConfigError
from rayjob.bundle.files.redaction import redact_script
from rayjob.config.loader import Request, load_config
from rayjob.config.project import Script

REPORT_VERSION_AND_ARGV = create_job_source("import dep; report([dep.VERSION, sys.argv[1:]])")


def format_header(requirements=(), **tool_tables):
    toml = tomli_w.dumps({"dependencies": list(requirements), "tool": tool_tables})
    return "".join(f"# {line}\n" for line in ["/// script", *toml.split("\n"), "///"])


def list_files(bundle):
    return {name.removeprefix("files/") for name in bundle.entries if name.startswith("files/")}


def lock_script():
    run_command(UV, "lock", "--script", "job.py")


@pytest.fixture
def directory(tmp_path, monkeypatch):
    """An empty current directory."""
    path = tmp_path / "here"
    path.mkdir()
    monkeypatch.chdir(path)
    return path


@pytest.fixture
def write_script(directory, index):
    """Return a function that writes job.py, whose header names an index with dep 1.0."""
    index.add_wheel("dep")
    index.add_wheel("uv", "0.14.0")

    def write(requirements=("dep",), body=REPORT_VERSION_AND_ARGV, files=None, uv=None, **settings):
        uv_settings = index.get_uv_settings(default=True) | (uv or {})
        source = format_header(requirements, uv=uv_settings, rayjob=settings) + body
        for name, content in {"job.py": source, **(files or {})}.items():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).write_text(content)

    return write


@pytest.fixture
def enclosing_project(write_script, directory):
    """A project with the script tools/job.py, and tools/plain.py, which has no header."""
    write_script(files={"tools/plain.py": ""}, env={"FROM": "header"})
    (directory / "job.py").rename(directory / "tools/job.py")
    return Project(
        directory,
        extras=["a"],
        env={"PROJECT": "1"},
        clusters={"gpu": {"address": "gpu:8265", "extras": ["a"]}},
        jobs={"tool": {"entrypoint": "uv run tools/job.py 1"}},
    )


def test_script_runs_without_project_and_creates_no_files(write_script, directory, node):
    write_script()
    assert node.run_job(directory, "-x", "a b", job="job.py").report == ["1.0", ["-x", "a b"]]
    assert [path.name for path in directory.iterdir()] == ["job.py"]


def test_unlocked_script_is_resolved_on_each_build(write_script, index):
    write_script()
    assert get_pinned_versions(rayjob.build("job.py")) == {"dep": "1.0"}
    index.add_wheel("dep", "2.0")
    assert get_pinned_versions(rayjob.build("job.py")) == {"dep": "2.0"}


def test_locked_script_ignores_newer_release(write_script, index):
    write_script()
    lock_script()
    index.add_wheel("dep", "2.0")
    assert get_pinned_versions(rayjob.build("job.py")) == {"dep": "1.0"}


def test_outdated_script_lock_is_rejected(write_script, index):
    write_script()
    lock_script()
    index.add_wheel("dep", "2.0")
    write_script(["dep>1"])
    with pytest.raises(ConfigError, match=r"(?s)out of date with job\.py.*--script job\.py"):
        rayjob.build("job.py")


@pytest.mark.parametrize("is_locked", [False, True])
def test_pinning_ray_and_adding_packages_changes_no_other_pin(write_script, index, is_locked):
    for name, version in (("ray", "2.50.0"), ("ray", "2.60.0"), ("more", "1.0")):
        index.add_wheel(name, version)
    write_script(["dep", "ray>=2.55"])
    if is_locked:
        lock_script()
        index.add_wheel("dep", "2.0")
    bundle = rayjob.build("job.py", ray_version="2.50.0", packages=["more"])
    assert get_pinned_versions(bundle) == {"dep": "1.0", "more": "1.0", "ray": "2.50.0"}


def test_header_without_requires_python_supports_older_cluster(write_script, index):
    index.add_wheel("more")
    write_script(["dep", "more"], provided=["more"])
    bundle = rayjob.build("job.py", python_version="3.9")
    assert bundle.environment.requires_python == ">=3.9"
    assert get_pinned_versions(bundle) == {"dep": "1.0"}


@pytest.mark.slow
def test_script_may_depend_on_enclosing_project(write_script, directory, node):
    Project(directory, "lib", backend="uv_build", files={"notes/a.txt": ""})
    body = create_job_source("import lib; report(os.path.relpath(lib.__file__))")
    write_script(["lib"], body, uv={"sources": {"lib": {"path": ".", "editable": True}}})
    bundle = rayjob.build("job.py", packages=["dep"])
    assert "notes/a.txt" in list_files(bundle)
    assert node.run_job(directory, bundle=bundle).report == "src/lib/__init__.py"


def test_only_imported_files_are_bundled(write_script):
    imported_files = {
        "direct.py": "def load():\n    import indirect",
        "indirect.py": "type Newer[T] = 1 ?\nfrom namespace import (\n  one,\n)",
        "namespace/one.py": "from . import two",
        "namespace/two.py": "",
        "package/__init__.py": "",
        "package/data.json": "{}",
        "dynamic.py": "",
    }
    other_names = [
        "unused.py",
        "notes.txt",
        "namespace/three.py",
        "namespace/x.bin",
        "package/.env",
    ]
    body = "import direct, package, json, importlib\nimportlib.import_module('dynamic')"
    write_script([], body, imported_files | dict.fromkeys(other_names, ""))
    assert list_files(rayjob.build("job.py")) == {"job.py", *imported_files}


@pytest.mark.slow
def test_built_script_runs_from_another_directory(
    write_script, directory, node, tmp_path, monkeypatch
):
    write_script(env={"A": "b"})
    path = run_cli("build", "job.py", cwd=directory).ok.stdout.strip()
    assert path == str(directory / "dist/job.rayjob")
    monkeypatch.chdir(tmp_path)
    result = node.run_job(tmp_path, "-x", bundle=Bundle.open(path))
    assert result.report == ["1.0", ["-x"]]
    assert result.plan.spec.env == {"A": "b"}


def test_script_command_uses_projects_clusters_but_not_its_settings(enclosing_project):
    config = load_config(Request(argv=["uv", "run", "tools/job.py"]))
    assert config.settings.address == "gpu:8265"
    assert config.settings.env == {"FROM": "header"}
    assert config.directory == enclosing_project.directory
    assert config.settings.command == ["python", "tools/job.py"]


@pytest.mark.slow
def test_named_job_runs_script_with_its_own_pins(enclosing_project, node):
    bundle = enclosing_project.build_bundle("tool")
    assert bundle.manifest.name == "here"
    assert list_files(bundle) == {"tools/job.py"}
    result = node.run_job(enclosing_project, bundle=bundle)
    assert result.report == ["1.0", ["1"]]
    assert result.plan.spec.env == {"PROJECT": "1", "FROM": "header"}


def test_script_without_header_uses_projects_environment(enclosing_project):
    settings = load_config(Request("tools/plain.py")).settings
    assert settings.extras == ["a"]
    assert settings.command == ["python", "tools/plain.py"]


def test_command_without_script_uses_cluster_of_script_in_directory(write_script):
    write_script(clusters={"lab": {"address": "lab:8265"}})
    assert load_config(Request()).settings.address == "lab:8265"


def test_cluster_that_scripts_define_differently_requires_script_name(write_script):
    other_script = format_header(rayjob={"clusters": {"lab": {"address": "b:1"}}})
    write_script(files={"other.py": other_script}, clusters={"lab": {"address": "lab:8265"}})
    assert load_config(Request()).optional_cluster is None
    assert load_config(Request("other.py")).settings.address == "b:1"


def test_credentials_are_removed_from_header_but_not_from_code():
    uv_settings = {"index": [{"url": "https://me:hunter2@host/a1B2c3D4e5F6g7H8i9/simple"}]}
    clusters = {"lab": {"headers": {"X-Key": "hunter2"}}}
    code = "URL = 'https://code:unchanged@host'\n"
    source = format_header(uv=uv_settings, rayjob={"clusters": clusters}) + code
    redacted = redact_script(source.encode()).decode()
    assert "hunter2" not in redacted
    assert "a1B2" not in redacted
    assert redacted.endswith(f"\n# ///\n{code}")


def test_header_of_script_among_project_files_is_redacted(project):
    source = format_header(rayjob={"clusters": {"lab": {"headers": {"X-Key": "hunter2"}}}})
    bundle = project(files={"job.py": source}).lock().build_bundle()
    assert b"hunter2" not in bundle.entries["files/job.py"].read()


@given(st.lists(st.text()), st.sampled_from(["\n", "\r\n"]), st.sampled_from(["", "\ufeff"]))
def test_header_supports_any_newline_and_bom(tmp_path_factory, requirements, newline, bom):
    text = bom + format_header(requirements) + "# comment\n"
    source = text.replace("\n", newline).encode()
    path = tmp_path_factory.getbasetemp() / "saved.py"
    path.write_bytes(source)
    assert Script.from_path(path).get_table("project")["dependencies"] == requirements
    assert redact_script(source) == source


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "there is no script"),
        ("print()", "uv add --script job.py"),
        ("# /// script\n# dependencies = []\nprint()", "not closed"),
        ("\n# /// script\n# a = = 1\n# ///", "not valid TOML.*line 3"),
        (format_header(rayjob={"num-gpu": 1}), "job.py: unknown key"),
        (format_header(rayjob={"entrypoint": "x"}), "its own entrypoint"),
        (format_header(rayjob={"extras": ["x"]}), "no `extras`"),
    ],
)
def test_invalid_script_is_rejected(directory, source, message):
    if source:
        (directory / "job.py").write_text(source)
    with pytest.raises(ConfigError, match=message):
        rayjob.build("job.py")
