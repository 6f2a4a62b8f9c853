"""Real libraries that are configured at import have the same settings as under `uv run`."""

import json
import os
from typing import NamedTuple

import pytest
from support.nodes import FakeNode
from support.projects import UV, Project, create_job_source, run_command

from rayjob.protocol.events import Notice

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("preloaded-libraries")]


class Case(NamedTuple):
    """A module, an expression for one of its settings, and the inputs that change that setting."""

    module: str
    expression: str
    files: dict = {}  # noqa: RUF012
    home_files: dict = {}  # noqa: RUF012
    variables: dict = {}  # noqa: RUF012
    """The script sets these before its import."""
    stays_forked: bool = False


POOL_SIZES = "sorted(pool['num_threads'] for pool in __import__('threadpoolctl').threadpool_info() if {!r} in pool['filepath'])"
TWO_THREADS = {"OMP_NUM_THREADS": "2"}
CASES = {
    "matplotlibrc": Case(
        "matplotlib",
        "matplotlib.rcParams['lines.linewidth']",
        files={"matplotlibrc": "lines.linewidth: 7"},
    ),
    "matplotlib backend": Case(
        "matplotlib",
        "matplotlib.get_backend(auto_select=False)",
        variables={"MPLBACKEND": "svg"},
    ),
    "numba file": Case(
        "numba", "numba.config.DISABLE_JIT", files={".numba_config.yaml": "disable_jit: 1"}
    ),
    "numba prefix": Case("numba", "numba.config.DISABLE_JIT", variables={"NUMBA_DISABLE_JIT": "1"}),
    "numexpr threads": Case(
        "numexpr", "numexpr.nthreads", variables=TWO_THREADS, stays_forked=True
    ),
    "numpy threads": Case(
        "numpy", POOL_SIZES.format("numpy.libs"), variables=TWO_THREADS, stays_forked=True
    ),
    "numpy getenv": Case(
        "numpy", POOL_SIZES.format("numpy.libs"), variables={"OPENBLAS_NUM_THREADS": "2"}
    ),
    "scipy threads": Case(
        "scipy.linalg", POOL_SIZES.format("scipy.libs"), variables=TWO_THREADS, stays_forked=True
    ),
    "scikit-learn": Case(
        "sklearn",
        "sklearn.get_config()['working_memory']",
        variables={"SKLEARN_WORKING_MEMORY": "7"},
    ),
    "pandas": Case(
        "pandas",
        "pandas.options.future.infer_string",
        variables={"PANDAS_FUTURE_INFER_STRING": "0"},
    ),
    "pyarrow getenv": Case(
        "pyarrow",
        "pyarrow.default_memory_pool().backend_name",
        variables={"ARROW_DEFAULT_MEMORY_POOL": "system"},
    ),
    "pillow": Case(
        "PIL.Image", "PIL.Image.core.get_alignment()", variables={"PILLOW_ALIGNMENT": "8"}
    ),
    "huggingface_hub": Case(
        "huggingface_hub.constants",
        "huggingface_hub.constants.HF_HUB_OFFLINE",
        variables={"HF_HUB_OFFLINE": "1"},
    ),
    "tqdm prefix": Case(
        "tqdm", "tqdm.tqdm([], file=None).disable", variables={"TQDM_DISABLE": "1"}
    ),
    "loguru": Case("loguru", "loguru._defaults.LOGURU_LEVEL", variables={"LOGURU_LEVEL": "ERROR"}),
    "fsspec copy": Case("fsspec", "fsspec.config.conf", variables={"FSSPEC_S3_ANON": "yes"}),
    "dask home": Case(
        "dask",
        "dask.config.get('answer', None)",
        home_files={".config/dask/test.yaml": "answer: 42"},
        stays_forked=True,
    ),
}
DEPENDENCIES = """
    dask fsspec huggingface-hub loguru matplotlib numba numexpr numpy pandas pillow pyarrow pyyaml
    rich scikit-learn scipy threadpoolctl tqdm
""".split()  # noqa: SIM905
MODULES = sorted({case.module for case in CASES.values()} | {"rich"})
# Ray gives a process this thread count, which `uv run` must get too.
JOB_ENV = {"OMP_NUM_THREADS": "1"}


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    node = FakeNode(tmp_path_factory.mktemp("node"))
    yield node
    node.close()


@pytest.fixture(scope="module")
def app(tmp_path_factory):
    directory = tmp_path_factory.mktemp("libraries") / "app"
    return Project(
        directory, deps=DEPENDENCIES, python=">=3.12", env=JOB_ENV, preload=MODULES
    ).lock()


@pytest.fixture(scope="module")
def default_values(node, app):
    """Each case's setting without its inputs, in a process that must be a fork."""
    values = ", ".join(f"{name!r}: {case.expression}" for name, case in CASES.items())
    source = create_script(MODULES, f"{{{values}, 'cwd': rich._IMPORT_CWD == os.getcwd()}}")
    result = node.run_job(app, "python", "-c", source)
    assert [event.text for event in result.events if isinstance(event, Notice)] == []
    is_forked, values = result.report
    assert is_forked
    assert values == run_with_uv(node, app, source)
    return values


def create_script(modules, expression, variables=None):
    return create_job_source(f"""
        os.environ.update({variables or {}!r})
        import {", ".join(modules)}
        report(["rayjob_node" in sys.modules, {expression}])
    """)


def run_with_uv(node, app, source):
    home = f"HOME={node.env['HOME']}"
    variables = [f"{name}={value}" for name, value in JOB_ENV.items()]
    output = run_command(
        UV, "run", "env", home, *variables, "python", "-c", source, cwd=app.directory
    )
    return json.loads(output.partition("REPORT ")[2].splitlines()[0])[1]


@pytest.mark.skipif(os.cpu_count() == 1, reason="needs two CPUs")
@pytest.mark.parametrize("name", CASES)
def test_library_has_the_setting_that_uv_run_gives_it(node, app, default_values, name):
    case = CASES[name]
    files = {app / path: content for path, content in case.files.items()}
    files |= {node.directory / path: content for path, content in case.home_files.items()}
    source = create_script([case.module], case.expression, case.variables)
    try:
        for path, content in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(content)
        is_forked, value = node.run_job(app, "python", "-c", source).report
        expected_value = run_with_uv(node, app, source)
    finally:
        for path in files:
            path.unlink()
    assert value == expected_value
    assert value != default_values[name]
    assert is_forked == case.stays_forked
