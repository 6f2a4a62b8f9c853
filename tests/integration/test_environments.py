"""Tasks and actors select one of a job's environments, on real Ray."""

from contextlib import ExitStack
from itertools import takewhile

import pytest
from support.clusters import (
    CURRENT_RAY,
    RayCluster,
    enter_network_namespace,
    find_python,
    get_ray_venv,
)
from support.projects import CommandResult, Project, create_job_source

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("environments")]

JOB_SOURCE = """
    import ray
    ray.init()

    @ray.remote
    class ArrayActor:
        def create_array(self):
            import numpy
            return numpy.arange(1000), numpy.__version__[0]

        def sum_array(self, array):
            import numpy
            address = ray.util.get_node_ip_address()
            return {"address": address, "receiver_numpy": numpy.__version__[0], "sum": int(array.sum())}

    @ray.remote
    def describe_member():
        import server
        return {"name": server.NAME, "ray_version": ray.__version__}

    def get_options(environment, node):
        return {"runtime_env": {"env_vars": {"RAYJOB_ENVIRONMENT": environment}}, "resources": {node: 1}}

    sender = ArrayActor.remote()
    transfers = {}
    for node in ("n2", "n3"):
        receiver = ArrayActor.options(**get_options("new", node)).remote()
        array, sender_numpy = sender.create_array.options(num_returns=2).remote()
        transfers[node] = {"sender_numpy": ray.get(sender_numpy), **ray.get(receiver.sum_array.remote(array))}
        print("finished on", node, flush=True)

    error_message = ""
    try:
        ray.get(describe_member.options(**get_options("nwe", "n2")).remote())
    except Exception as error:
        error_message = str(error)
    member = ray.get(describe_member.options(**get_options("serve", "n2")).remote())
    report({"transfers": transfers, "member": member, "error_message": error_message})
"""


def create_project(directory):
    """Create a project with numpy 1, an environment with numpy 2, and one for a member."""
    app = Project(
        directory,
        files={"main.py": create_job_source(JOB_SOURCE)},
        uv={"workspace": {"members": ["server"]}},
        python=">=3.10,<3.13",
        entrypoint="python main.py",
        extras=["old"],
        vendor=True,
        python_version="3.12",
        environments={"new": {"extras": ["new"]}, "serve": {"package": "server"}},
    )
    Project(app / "server", backend="uv_build")
    return app.with_conflicting_extras("numpy<2", "numpy>=2").lock()


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """The job's report from an offline cluster, whose node n3 joins while the job runs."""
    directory = tmp_path_factory.mktemp("environments")
    python = find_python("3.12")  # The last version for which numpy 1 has wheels.
    with ExitStack() as stack:
        monkeypatch = stack.enter_context(pytest.MonkeyPatch.context())
        monkeypatch.setenv("UV_PYTHON", str(python))
        app = create_project(directory / "app")
        bundle_path = app.build_bundle().write(directory)
        venv = get_ray_venv(CURRENT_RAY, python=python)
        try:
            stack.enter_context(enter_network_namespace())
        except (PermissionError, FileNotFoundError) as error:
            pytest.skip(f"no network namespace: {error}")
        ray = stack.enter_context(RayCluster(venv))
        ray.add_worker(2)
        with app.start_submit(ray, "--bundle", bundle_path) as client:
            early_lines = takewhile(lambda line: "finished on n2" not in line, client.stdout)
            early_stdout = "".join(early_lines)
            ray.add_worker(3)
            stdout, stderr = client.communicate()
    return CommandResult(client.returncode, (early_stdout + stdout).encode(), stderr).report


@pytest.mark.parametrize("node_index", [2, 3], ids=["initial node", "late node"])
def test_array_is_passed_from_numpy_1_to_numpy_2(report, node_index):
    assert report["transfers"][f"n{node_index}"] == {
        "address": f"127.0.0.{node_index}",
        "sender_numpy": "1",
        "receiver_numpy": "2",
        "sum": 499500,
    }


def test_task_runs_in_the_environment_of_a_workspace_member(report):
    assert report["member"] == {"name": "server", "ray_version": CURRENT_RAY}


def test_unknown_environment_error_lists_the_valid_names(report):
    assert "there are: new, serve" in report["error_message"]
