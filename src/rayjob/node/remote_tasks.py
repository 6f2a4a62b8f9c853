"""Running the launcher's code on other nodes, as zero-CPU tasks of a hidden Ray driver."""

from __future__ import annotations

import importlib
import os
import subprocess
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar, cast

from ..protocol import codec
from ..protocol.events import Failure
from ..protocol.spec import LAUNCHER_DIRECTORY
from . import ray_internals
from .context import JobContext

T = TypeVar("T")

_NODE_TIMEOUT_SECONDS = 120
_PROGRESS_INTERVAL_SECONDS = 10
_READY_TIMEOUT_SECONDS = 3
_MAX_STDERR_BYTES = 2000


@dataclass(frozen=True)
class RayNode:
    id: str
    address: str
    is_alive: bool
    is_head: bool


@dataclass(frozen=True)
class NodeResult:
    """The standard output of the launcher on one node, or its failure."""

    node: str
    output: bytes = b""
    failure: Failure | None = None


@dataclass(frozen=True)
class PendingNodes:
    """A progress report: the nodes on which the launcher is still running."""

    addresses: list[str]


class RemoteTaskRunner:
    """A connection to Ray that runs task functions on specific nodes.

    A task function is a module-level function whose first parameter is that node's `JobContext`.
    Its other arguments must be of built-in types, as they are unpickled before the launcher is
    loaded.
    """

    def __init__(self, job: JobContext) -> None:
        self._job = job
        self.ray: Any = ray_internals.connect_hidden_driver(job.gcs_address)
        self._actors: dict[str, Any] = {}
        module_name = __name__

        # These are nested so that they are pickled by value: a worker can import the launcher's
        # modules only after it has run its `__main__.py`.
        def run_task(*arguments: object) -> object:
            import importlib
            import runpy

            runpy.run_path(".rayjob/__main__.py", run_name="rayjob_task")
            return importlib.import_module(module_name).call_task_function(*arguments)

        class TaskActor:
            def run(self, *arguments: object) -> object:
                return run_task(*arguments)

        self._task = self.ray.remote(num_cpus=0, max_retries=2)(run_task)
        self._actor_class = self.ray.remote(
            num_cpus=0, max_concurrency=2, max_restarts=2, max_task_retries=2
        )(TaskActor)

    def list_nodes(self) -> list[RayNode]:
        """Return all nodes that Ray knows, including dead ones."""
        return [
            RayNode(
                id=node["NodeID"],
                address=node["NodeManagerAddress"],
                is_alive=node["Alive"],
                is_head=ray_internals.HEAD_NODE_RESOURCE in node["Resources"],
            )
            for node in self.ray.nodes()
        ]

    def reserve_workers(self, node_ids: Iterable[str], with_uploads: bool = False) -> None:
        """Keep a process on each node, so that a task there starts at once.

        Ray would end an idle worker within seconds. A node with an actor is never scaled away.
        With `with_uploads`, Ray first unpacks the job's uploads on each node.
        """
        spec = self._job.spec
        uploads = [*spec.uploads, *filter(None, [spec.secrets_upload])]
        runtime_env = {"py_modules": uploads} if with_uploads and uploads else {}
        for node_id in set(node_ids) - self._actors.keys():
            options = {"runtime_env": runtime_env, **get_scheduling_options(node_id)}
            self._actors[node_id] = self._actor_class.options(**options).remote()

    def release_unready_workers(self) -> None:
        """Release the processes that do not start soon, as on a node that is still downloading."""
        node_ids = {actor.__ray_ready__.remote(): key for key, actor in self._actors.items()}
        if not node_ids:
            return
        ready, unready = self.ray.wait(
            list(node_ids), num_returns=len(node_ids), timeout=_READY_TIMEOUT_SECONDS
        )
        for reference in ready:
            try:
                self.ray.get(reference)
            except self.ray.exceptions.RayError:
                unready.append(reference)
        for reference in unready:
            del self._actors[node_ids[reference]]

    def release_workers(self) -> None:
        """End the processes of `reserve_workers`, once they have finished their tasks."""
        self._actors = {}

    def submit_task(self, node_id: str, function: Callable[..., object], *arguments: object) -> Any:
        """Call the task function `function` on a node, and return Ray's `ObjectRef`."""
        actor = self._actors.get(node_id)
        task = actor.run if actor else self._task.options(**get_scheduling_options(node_id))
        job = self._job
        return task.remote(
            job.state_name, job.gcs_address, function.__module__, function.__name__, *arguments
        )

    def run_launchers(
        self, mode: str, nodes: Sequence[RayNode], env: Mapping[str, str]
    ) -> Iterator[NodeResult | PendingNodes]:
        """Run the launcher in `mode` on all `nodes`, and yield results and progress reports."""
        addresses_by_task = {}
        for node in nodes:
            task = self.submit_task(node.id, run_launcher, mode, node.id, env)
            addresses_by_task[task] = node.address

        while addresses_by_task:
            finished, _ = self.ray.wait(list(addresses_by_task), timeout=_PROGRESS_INTERVAL_SECONDS)
            if not finished:
                yield PendingNodes(sorted(addresses_by_task.values()))
            for task in finished:
                yield self._get_launcher_result(task, addresses_by_task.pop(task))

    def _get_launcher_result(self, task: Any, address: str) -> NodeResult:
        try:
            exit_status, stdout, stderr = self.ray.get(task)
        except self.ray.exceptions.RayError as error:
            failure = Failure(f"could not run a task on the node: {error}", "try again")
            return NodeResult(address, failure=failure)
        return parse_launcher_result(address, exit_status, stdout, stderr)


class NodeGroup:
    """Calls task functions on the cluster's nodes, and loads Ray only to reach another node."""

    def __init__(self, job: JobContext) -> None:
        self.this_node = RayNode(
            id=ray_internals.get_node_id(),
            address=ray_internals.get_node_address() or "",
            is_alive=True,
            is_head=ray_internals.is_head_node(),
        )
        self._job = job

    @cached_property
    def task_runner(self) -> RemoteTaskRunner:
        return RemoteTaskRunner(self._job)

    @cached_property
    def key_value_store(self) -> ray_internals.KeyValueStore:
        return ray_internals.KeyValueStore(self._job.gcs_address)

    @cached_property
    def head(self) -> RayNode:
        if self.this_node.is_head:
            return self.this_node
        return next(
            node for node in self.task_runner.list_nodes() if node.is_head and node.is_alive
        )

    def list_nodes(self) -> list[RayNode]:
        """Return all nodes that have ever joined. If that is one, Ray is not connected to."""
        if len(self.key_value_store.list_node_ids()) == 1:
            return [self.this_node]
        return self.task_runner.list_nodes()

    def run_task(self, node_id: str, function: Callable[..., T], *arguments: object) -> T:
        """Call a task function on a node, and return its result."""
        if node_id == self.this_node.id:
            return function(self._job, *arguments)
        reference = self.task_runner.submit_task(node_id, function, *arguments)
        return cast(T, self.task_runner.ray.get(reference))

    def query_nodes(
        self,
        nodes: Sequence[RayNode],
        function: Callable[..., T],
        *arguments: object,
        timeout: float | None = _NODE_TIMEOUT_SECONDS,
    ) -> dict[str, T]:
        """Call a task function on all `nodes` at once. Return the results by node ID."""
        node_ids: dict[Any, str] = {
            self.task_runner.submit_task(node.id, function, *arguments): node.id
            for node in nodes
            if node.id != self.this_node.id
        }
        results = {}
        if len(node_ids) < len(nodes):
            results[self.this_node.id] = function(self._job, *arguments)
        if node_ids:
            ray = self.task_runner.ray
            finished, _ = ray.wait(list(node_ids), num_returns=len(node_ids), timeout=timeout)
            for reference in finished:
                try:
                    results[node_ids[reference]] = ray.get(reference)
                except ray.exceptions.RayError as error:
                    log_error(error)
        return results


def log_error(error: Exception) -> None:
    os.write(2, f"cannot collect results: {error!r}\n".encode(errors="replace"))


def call_task_function(
    state_name: str, gcs_address: str, module_name: str, function_name: str, *arguments: object
) -> object:
    """Call a task function in this worker, whose current directory is the job's `working_dir`."""
    ray_internals.identify_raylet()
    job = JobContext(Path.cwd(), state_name, gcs_address)
    return getattr(importlib.import_module(module_name), function_name)(job, *arguments)


def run_launcher(
    job: JobContext, mode: str, node_id: str, env: Mapping[str, str]
) -> tuple[int, bytes, bytes]:
    """Run the launcher in `mode` with `env` added. Return its exit status, stdout and stderr."""
    argv = ["bash", f"{LAUNCHER_DIRECTORY}/stub.sh", mode, job.state_name, job.gcs_address, node_id]
    process = subprocess.run(argv, capture_output=True, env={**os.environ, **env})
    return process.returncode, process.stdout, process.stderr


def parse_launcher_result(node: str, exit_status: int, stdout: bytes, stderr: bytes) -> NodeResult:
    """Interpret a finished launcher. One that fails prints a `Failure` as its last line."""
    if exit_status == 0:
        return NodeResult(node, stdout)
    try:
        failure = codec.loads(Failure, stdout.rpartition(b"\n")[2])
    except ValueError:
        message = stderr[-_MAX_STDERR_BYTES:].decode(errors="replace").strip()
        failure = Failure(
            message or f"exit status {exit_status}", "look at that node in Ray's dashboard"
        )
    return NodeResult(node, failure=failure)


def get_scheduling_options(node_id: str) -> dict[str, object]:
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    return {"scheduling_strategy": NodeAffinitySchedulingStrategy(node_id, soft=False)}
