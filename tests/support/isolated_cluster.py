"""A cluster of several nodes, in a network namespace that reaches nothing but a loopback index."""

from contextlib import ExitStack, contextmanager

import pytest

from rayjob.bundle.lock.vendoring import INSTALLER_REQUIREMENT
from support.clusters import CURRENT_RAY, RayCluster, enter_network_namespace, get_ray_venv
from support.projects import Project
from support.servers import IndexServer


@contextmanager
def start_isolated_cluster(version, directory, workers, env=None):
    """Yield the cluster and its package index, which initially has only uv."""
    venv = get_ray_venv(version)
    installer_bundle = Project(directory / "tools").lock().build_bundle(vendor=True)
    (directory / "index").mkdir()
    (wheel,) = (
        name
        for name in installer_bundle.entries
        if INSTALLER_REQUIREMENT.replace("==", "-") in name
    )
    (directory / "index" / wheel.rpartition("/")[2]).write_bytes(
        installer_bundle.entries[wheel].read()
    )
    with ExitStack() as stack:
        try:
            stack.enter_context(enter_network_namespace())
        except (PermissionError, FileNotFoundError) as error:
            pytest.skip(f"no network namespace: {error}")
        auth = "token" if version == CURRENT_RAY else "disabled"
        ray = stack.enter_context(RayCluster(venv, auth=auth, env=env))
        for number in workers:
            ray.add_worker(number)
        yield ray, stack.enter_context(IndexServer(directory / "index"))
