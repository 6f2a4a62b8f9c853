"""Run a uv project on a Ray cluster, from exactly what uv.lock says."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from rayjob.errors import BuildError, ClusterError, ConfigError, RayjobError, check_platform

if TYPE_CHECKING:
    from rayjob.api import build, connect, submit, submit_sweep
    from rayjob.bundle.model import Bundle
    from rayjob.client import Cluster, Job, Point, RankedPoint, Sweep
    from rayjob.job.pull.download import Pulled
    from rayjob.job.result import Result
    from rayjob.job.sweeps import PointResult, SweepResult
    from rayjob.protocol.results import ResultFile

__all__ = [
    "BuildError",
    "Bundle",
    "Cluster",
    "ClusterError",
    "ConfigError",
    "Job",
    "Point",
    "PointResult",
    "Pulled",
    "RankedPoint",
    "RayjobError",
    "Result",
    "ResultFile",
    "Sweep",
    "SweepResult",
    "build",
    "connect",
    "submit",
    "submit_sweep",
]

# The module that defines each name. It is imported on first use, because the build hook imports
# this package in every build of a user's project.
_LAZY_EXPORTS = {
    "Bundle": "bundle.model",
    "Cluster": "client",
    "Job": "client",
    "Point": "client",
    "PointResult": "job.sweeps",
    "Pulled": "job.pull.download",
    "RankedPoint": "client",
    "Result": "job.result",
    "ResultFile": "protocol.results",
    "Sweep": "client",
    "SweepResult": "job.sweeps",
    "build": "api",
    "connect": "api",
    "submit": "api",
    "submit_sweep": "api",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_EXPORTS:
        raise AttributeError(f"module 'rayjob' has no attribute {name!r}")
    check_platform()
    return getattr(import_module(f"rayjob.{_LAZY_EXPORTS[name]}"), name)
