"""uv and pip in a job can read its environment, and can modify neither that nor the node's."""

import shlex
from pathlib import Path

import pytest
from support.nodes import FakeNode
from support.projects import UV, create_wheel, run_command

from rayjob.node.boot.installer_guard import find_modifying_command

pytestmark = pytest.mark.xdist_group("installer-guard")


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    """A node with pip, whose variables point uv at its own packages, as many images' do."""
    node = FakeNode(tmp_path_factory.mktemp("node"))
    run_command(UV, "pip", "install", "--python", node.venv, "pip", cwd="/")
    names = ("UV_PYTHON", "UV_PROJECT_ENVIRONMENT", "CONDA_PREFIX")
    node.env |= dict.fromkeys(names, str(node.venv))
    return node


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Another release of a package that the environment links from the node."""
    return create_wheel(tmp_path_factory.mktemp("wheels"), "ray", "1.0")


@pytest.fixture(scope="module")
def app(shared_project):
    return shared_project(provided=["pip"], files={".python-version": "3.11"})


def get_mtimes(*directories):
    paths = (path for directory in directories for path in directory.rglob("*"))
    return {
        path: path.stat().st_mtime_ns
        for path in paths
        if path.is_file() and path.suffix != ".pyc" and path.name != ".lock"
    }


def assert_rejected(node, app, command):
    """Assert that `command` fails, and modifies neither the job's environment nor the node's."""
    job_venv = Path(node.run_job(app, "sh", "-c", 'printf %s "$VIRTUAL_ENV"').ok.stdout)
    original_mtimes = get_mtimes(node.venv, job_venv)
    result = node.run_job(app, "sh", "-c", command)
    assert result.exit_code != 0
    assert "--with PACKAGE" in result.stdout
    assert get_mtimes(node.venv, job_venv) == original_mtimes


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        f"uv pip freeze && {shlex.quote(UV)} -q pip install WHEEL",
        "uv pip install --system WHEEL",
        'uv pip install --python "$(which python)" WHEEL',
        "uv pip uninstall ray",
        "UV_NO_SYNC=0 uv run --active python -V",
        f"{shlex.quote(UV)} sync",
        "python -m pip install WHEEL",
        "pip uninstall --yes ray",
    ],
)
def test_modifying_command_is_rejected(node, app, wheel, command):
    assert_rejected(node, app, command.replace("WHEEL", str(wheel)))


def test_uv_pip_install_is_rejected(node, app, wheel):
    assert_rejected(node, app, f"uv pip install {wheel}")


@pytest.mark.slow
def test_pip_of_the_node_does_not_install_into_the_node(node, project, wheel):
    assert_rejected(node, project().lock(), f"pip install {wheel}")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("uv pip freeze", "pip"),
        ("pip list", "2.61.0"),
        ("uv run --active --no-sync python -c 'import ray; print(ray.VERSION)'", "2.61.0"),
        ("uv pip install --target vendor WHEEL && cat vendor/ray/*.py", "'1.0'"),
        ("pip install --target=vendor WHEEL && cat vendor/ray/*.py", "'1.0'"),
        ('uv venv -p "$(which python)" other && uv pip install -p other WHEEL', "+ ray==1.0"),
    ],
)
def test_non_modifying_command_is_allowed(node, app, wheel, command, expected):
    assert expected in node.run_job(app, "sh", "-c", command.replace("WHEEL", str(wheel))).ok.stdout


@pytest.mark.parametrize(
    ("command_line", "environ", "expected"),
    [
        ("uv --offline pip sync requirements.txt", {}, "uv pip sync"),
        ("uv pip install --dry-run six", {}, None),
        ("uv pip compile requirements.in", {}, None),
        ("uv add --active six", {}, "uv add --active"),
        ("uv run --active main.py", {"UV_NO_SYNC": "1"}, None),
        ("uv sync --active", {"UV_NO_SYNC": "1"}, "uv sync --active"),
        ("uv run main.py pip install", {}, None),
        ("uv sync", {"UV_PROJECT_ENVIRONMENT": "/elsewhere"}, None),
    ],
)
def test_find_modifying_command(command_line, environ, expected):
    assert find_modifying_command(command_line.split(), environ) == expected
