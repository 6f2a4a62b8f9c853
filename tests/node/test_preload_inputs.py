"""Whatever an import reads, a job with `preload` sees what one without it sees."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
from support.projects import Project, create_job_source, create_wheel

from rayjob.protocol.events import Notice

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("preload-inputs")]

NATIVE_SOURCE = """
#include <stdio.h>
#include <stdlib.h>
#include <pthread.h>
int has_variable, has_file;
static void *run(void *argument) { return getenv("HOME"); }
__attribute__((constructor)) static void initialize(void) {
    has_variable = getenv("NATIVE_SETTING") != NULL;
    has_file = fopen("native.conf", "r") != NULL;
}
void wait_for_thread(void) { pthread_t id; pthread_create(&id, 0, run, 0); pthread_join(id, 0); }
"""
HEADER = "import ctypes, os, pathlib, sys, uuid\nIMPORT_PID = os.getpid()\n"
SETTINGS_SOURCE = """\
import importlib.metadata
library = ctypes.PyDLL(os.environ["NATIVE_LIBRARY"])
library.wait_for_thread()  # This holds the GIL.
try: import plugin
except ImportError: plugin = None
cwd = pathlib.Path.cwd()
home_file = pathlib.Path.home() / "settings.conf"
os.environ.setdefault("DEFAULTED", "default")
VALUE = {
    "by name": os.getenv("SETTING"),
    "by prefix": {k: v for k, v in os.environ.items() if k.startswith("PREFIX_")},
    "native variable": ctypes.c_int.in_dll(library, "has_variable").value,
    "native file": ctypes.c_int.in_dll(library, "has_file").value,
    "relative file": os.path.exists("relative.conf"),
    "file under cwd": (cwd / "conf/absolute.conf").is_file(),
    "file above cwd": any((parent / "parent.conf").exists() for parent in cwd.parents),
    "file on path": any(os.path.exists(f"{path}/path.conf") for path in sys.path if path),
    "home file": home_file.read_text() if home_file.exists() else None,
    "module": bool(plugin),
    "distribution": bool(list(importlib.metadata.distributions(name="extra"))),
    "cpus": len(os.sched_getaffinity(0)),
    "defaulted": os.environ["DEFAULTED"],
}
"""
STORED_SOURCE = """\
class Settings:
    class_value = os.getcwd()
    def __init__(self): self.value = os.path.abspath("instance")
def create_closure(value): return lambda: value
CWD, PATH, ITEMS = os.getcwd(), pathlib.Path("path").resolve(), {"item": [os.getcwd()]}
settings, closure = Settings(), create_closure(os.getcwd())
def list_paths(default=os.getcwd()): return [default, CWD, PATH, *ITEMS["item"], Settings.class_value, settings.value, closure()]
ID = uuid.uuid4()
IDS = [ID.hex, f"run-{ID}", ID.hex[:8]]
"""
UNFORKABLE_SOURCES = {
    # The module's source, and a part of the reason.
    "copies_env": ("VALUE = dict(os.environ).get('SETTING')", "reads all environment variables"),
    "reads_argv": ("VALUE = sys.argv[1:]", "reads the command line"),
    "reads_main": ("import __main__; VALUE = hasattr(__main__, '__file__')", "reads the path"),
    "lists_cwd": ("VALUE = 'main.py' in os.listdir()", "lists a directory"),
    "lists_path": (
        "import pkgutil; VALUE = 'main' in [each.name for each in pkgutil.iter_modules()]",
        "lists a directory",
    ),
    "writes_cwd": ("open('log', 'w').close(); VALUE = os.path.exists('log')", "creates log"),
    "runs_program": ("VALUE = 'main.py' in os.popen('ls').read()", "runs a program"),
    "stores_tuple": (
        "PATHS = (os.getcwd(),); VALUE = os.path.isdir(PATHS[0])",
        "stores the current directory",
    ),
    "reads_threads": ("VALUE = os.getenv('OMP_NUM_THREADS')", "reads OMP_NUM_THREADS"),
}
MODULES = {
    "settings": SETTINGS_SOURCE,
    "stored": STORED_SOURCE,
    "package/__init__": "",
    "package/child": "import settings; VALUE = settings.VALUE",
    "caching": "cache = pathlib.Path.home() / 'cache'; cache.exists() or os.system(f'touch {cache}')",
    "openmp": "library = ctypes.CDLL('libgomp.so.1')",
    "noisy": "print('to stdout'); os.write(2, b'to stderr\\n'); os.environ['SETTING'] = 'noisy'",
    **{name: source for name, (source, _) in UNFORKABLE_SOURCES.items()},
}
PRELOAD = ["settings", "stored", "package.child", "noisy"]
REPORT_SETTINGS = "import settings; report([settings.IMPORT_PID != os.getpid(), settings.VALUE])"


@pytest.fixture(scope="module")
def shared_app(tmp_path_factory):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    directory = tmp_path_factory.mktemp("preload-inputs")
    library = directory / "libnative.so"
    argv = ["cc", "-shared", "-fPIC", "-pthread", "-xc", "-", "-o", library]
    subprocess.run(argv, input=NATIVE_SOURCE, text=True, check=True)
    files = {f"{name}.py": HEADER + source for name, source in MODULES.items()}
    wheel = create_wheel(directory, "readers", files=files)
    return Project(
        directory / "app",
        deps=["readers"],
        uv={"sources": {"readers": {"path": f"../{wheel.name}"}}},
        env={"NATIVE_LIBRARY": str(library)},
        preload=PRELOAD,
    ).lock()


@pytest.fixture
def run_script(node, shared_app):
    """Return a function that runs `body` as a job, in a project that also has `files`."""

    def run(body, files=None, **settings):
        files = {"main.py": create_job_source(body), **(files or {})}
        shared_app.write(files)
        try:
            return node.run_job(shared_app, "python", "main.py", "argument", **settings)
        finally:
            for name in {name.partition("/")[0] for name in files}:
                path = shared_app / name
                shutil.rmtree(path) if path.is_dir() else path.unlink()

    return run


def get_notices(result):
    return [event.text for event in result.events if isinstance(event, Notice)]


def assert_falls_back(result, key, expected_value, expected_reason):
    is_forked, values = result.report
    assert values[key] == expected_value
    assert not is_forked
    (notice,) = get_notices(result)
    assert expected_reason in notice


def test_job_that_changes_no_input_is_forked(run_script, monkeypatch):
    monkeypatch.setenv("NCCL_SECRET", "hunter2")
    body = f"os.environ['UNREAD'] = '1'; os.chdir('data'); {REPORT_SETTINGS}"
    result = run_script(
        body, {"data/file": "", "readers.egg-info/PKG-INFO": ""}, secrets=["NCCL_SECRET"]
    )
    assert get_notices(result) == []
    assert result.report == [True, run_script(body, {"data/file": ""}, preload=[]).report[1]]


@pytest.mark.parametrize(
    ("path", "key"),
    [
        ("relative.conf", "relative file"),
        ("conf/absolute.conf", "file under cwd"),
        ("native.conf", "native file"),
        ("path.conf", "file on path"),
    ],
)
def test_import_finds_a_file_of_the_job(run_script, path, key):
    assert_falls_back(run_script(REPORT_SETTINGS, {path: ""}), key, True, path)


def test_import_finds_a_distribution_of_the_job(run_script):
    result = run_script(REPORT_SETTINGS, {"extra-1.dist-info/METADATA": "Name: extra\n"})
    assert_falls_back(result, "distribution", True, "extra-1.dist-info")


@pytest.mark.parametrize(
    ("name", "key", "expected_value"),
    [("NATIVE_SETTING", "native variable", 1), ("PREFIX_A", "by prefix", {"PREFIX_A": "hunter2"})],
)
def test_import_finds_a_secret(run_script, monkeypatch, name, key, expected_value):
    monkeypatch.setenv(name, "hunter2")
    assert_falls_back(run_script(REPORT_SETTINGS, secrets=[name]), key, expected_value, name)


def test_server_is_replaced_when_a_file_in_the_home_directory_changes(run_script, node):
    home_file = Path(node.env["HOME"], "settings.conf")
    for content in (None, "first", "second", None):
        home_file.write_text(content) if content else home_file.unlink(missing_ok=True)
        is_forked, values = run_script(REPORT_SETTINGS).report
        assert values["home file"] == content
        assert is_forked


@pytest.mark.parametrize(
    ("statement", "key", "expected_value"),
    [
        ("os.environ['SETTING'] = 'a'", "by name", "a"),
        ("import helper", "by name", "helper"),
        ("os.mkdir('new'); os.environ['PREFIX_A'] = 'a'", "by prefix", {"PREFIX_A": "a"}),
        ("os.environ['NATIVE_SETTING'] = 'a'", "native variable", 1),
        ("os.environ.setdefault('DEFAULTED', 'a')", "defaulted", "a"),
        ("os.chdir('sub')", "relative file", True),
        ("os.chdir('sub/sub')", "file above cwd", True),
        ("sys.path.append('sub')", "module", True),
        pytest.param(
            "os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])",
            "cpus",
            1,
            marks=pytest.mark.skipif(os.cpu_count() == 1, reason="needs two CPUs"),
        ),
    ],
)
def test_script_that_changes_an_input_is_restarted(run_script, statement, key, expected_value):
    files = dict.fromkeys(
        ["sub/relative.conf", "sub/parent.conf", "sub/plugin.py", "sub/sub/a"], ""
    )
    files["helper.py"] = "import os; os.environ['SETTING'] = 'helper'"
    result = run_script(f"{statement}; {REPORT_SETTINGS}", files)
    assert_falls_back(result, key, expected_value, "the program changes")


@pytest.mark.parametrize(
    "statement",
    [
        "from package import child",
        "child = __import__('importlib').import_module('.child', 'package')",
    ],
)
def test_inputs_of_indirect_imports_are_compared(run_script, statement):
    body = f"""
        import package
        os.environ["SETTING"] = "a"
        {statement}
        report([child.IMPORT_PID != os.getpid(), child.VALUE])
    """
    assert_falls_back(run_script(body), "by name", "a", "`settings` reads SETTING")


def test_script_may_import_a_module_that_the_server_did_not_find(run_script):
    body = "print(); sys.path.insert(0, 'sub'); import plugin; report(plugin.NAME)"
    assert run_script(body, {"sub/plugin.py": "NAME = 'plugin'"}).report == "plugin"


def test_input_may_change_after_the_import(run_script):
    body = f"import settings; os.environ['SETTING'] = 'a'; import package.child; {REPORT_SETTINGS}"
    is_forked, values = run_script(body).report
    assert is_forked
    assert values["by name"] is None


@pytest.mark.parametrize(
    "side_effect", ["print('once')", "open('file', 'w').close()", "os.system('true')"]
)
def test_script_with_a_side_effect_fails_rather_than_repeat_it(run_script, side_effect):
    result = run_script(f"{side_effect}; os.environ['SETTING'] = 'a'; {REPORT_SETTINGS}")
    assert result.exit_code == 1
    assert "reads SETTING" in result.stdout
    assert "fix: " in result.stdout
    assert result.stdout.splitlines().count("once") == side_effect.count("once")


def test_fork_gets_its_own_directory_and_uuids(run_script):
    body = """
        os.chdir("data")
        import stored
        assert stored.IDS == [stored.ID.hex, f"run-{stored.ID}", stored.ID.hex[:8]]
        report([stored.IMPORT_PID, stored.ID.hex, list(map(os.path.relpath, stored.list_paths()))])
    """
    first, second = (run_script(body, {"data/file": ""}).report for _ in range(2))
    assert first[0] == second[0]
    assert first[1] != second[1]
    assert first[2] == second[2] == [".", ".", "path", ".", ".", "instance", "."]


def test_openmp_gets_the_thread_count_that_the_script_sets(run_script):
    body = """
        os.environ["OMP_NUM_THREADS"] = "5"
        import openmp
        report([openmp.IMPORT_PID != os.getpid(), openmp.library.omp_get_max_threads()])
    """
    assert run_script(body, preload=["openmp"]).report == [True, 5]


def test_import_that_was_unsafe_only_while_it_filled_a_cache_is_tried_again(run_script, node):
    body = "import caching; report(caching.IMPORT_PID != os.getpid())"
    assert run_script(body, preload=["caching"]).report is False
    for path in node.cache_directory.glob("preload/*.unsafe"):
        os.utime(path, (0, path.stat().st_mtime - 60))
    assert run_script(body, preload=["caching"]).report is True


def test_output_and_variables_of_an_import_appear_when_it_is_reached(run_script):
    body = """
        print(os.getenv("SETTING"))
        import noisy
        print(os.getenv("SETTING"), noisy.IMPORT_PID != os.getpid())
    """
    assert run_script(body).ok.stdout == "None\nto stdout\nto stderr\nnoisy True\n"


def test_subprocess_without_variables_finds_the_job_of_a_fork(run_script):
    body = """
        import subprocess, stored
        assert stored.IMPORT_PID != os.getpid()
        source = "import _rayjob; print(_rayjob.job_directory, end='')"
        directory = subprocess.check_output([sys.executable, "-c", source], env={}, text=True)
        report(directory == sys.modules["_rayjob"].job_directory != "")
    """
    assert run_script(body).report is True


def test_import_hook_is_absent_from_tracebacks_and_warnings(run_script):
    files = {"failing.py": "import warnings; warnings.warn('old', stacklevel=2); import absent"}
    outputs = []
    for preload in ([], PRELOAD):
        result = run_script("import failing", files, preload=preload)
        outputs.append(result.stdout.replace(str(result.project_directory), ""))
    assert "main.py:3: UserWarning: old" in outputs[0]
    assert outputs[0] == outputs[1]


@pytest.mark.parametrize("module", UNFORKABLE_SOURCES)
def test_import_with_an_input_of_each_process_is_not_preloaded(run_script, module):
    body = f"import {module} as module; report(module.IMPORT_PID != os.getpid())"
    result = run_script(body, preload=[module])
    assert result.report is False
    (notice,) = get_notices(result)
    assert UNFORKABLE_SOURCES[module][1] in notice
