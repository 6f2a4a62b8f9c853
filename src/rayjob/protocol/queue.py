"""The jobs that a controller starts, and the state that it publishes.

A job that waits for others, has `retries` or is a sweep is submitted to Ray as a controller, under
the ID that the user sees. The controller submits each attempt as a Ray job of its own.
"""

import hashlib
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Optional

from .codec import Key
from .inputs import RunReference

STOP_READER = "stop"
"""The reader of the messages that stop one point of a sweep. Their number is the point's index."""
PLACEHOLDER = re.compile(r"\{([^{}]+)\}")


@dataclass(frozen=True)
class Sweep:
    """A grid of values. Each combination is a point, and the last parameter varies fastest."""

    parameters: Annotated[Mapping[str, tuple[str, ...]], Key("parameters")]
    max_concurrent: Annotated[int, Key("max_concurrent")]
    selected_indexes: Annotated[tuple[int, ...], Key("indexes")] = ()
    """The points to run, in ascending order. If empty, all are run."""

    @property
    def indexes(self) -> Sequence[int]:
        return self.selected_indexes or range(math.prod(map(len, self.parameters.values())))

    def get_values(self, index: int) -> dict[str, str]:
        """Return the value of each parameter at the point `index`."""
        values = {}
        for name, choices in reversed(list(self.parameters.items())):
            index, position = divmod(index, len(choices))
            values[name] = choices[position]
        return {name: values[name] for name in self.parameters}


@dataclass(frozen=True)
class Dependency:
    """A job that must succeed first."""

    job_id: Annotated[str, Key("id")]
    nonce: Annotated[Optional[str], Key("nonce")] = None
    """Distinguishes the job from a later one with its ID."""


@dataclass(frozen=True)
class QueueSpec:
    """The conditions under which a controller starts its job, or each point of its sweep."""

    dependencies: Annotated[tuple[Dependency, ...], Key("dependencies")] = ()
    retries: Annotated[int, Key("retries")] = 0
    sweep: Annotated[Optional[Sweep], Key("sweep")] = None
    resumed_runs: Annotated[Mapping[str, tuple[RunReference, ...]], Key("resumed_runs")] = field(
        default_factory=dict
    )
    """The `Spec.resumed_runs` of each point, by its index in decimal."""
    request: Annotated[Mapping[str, Any], Key("request")] = field(default_factory=dict)
    """The Jobs API request from which those of the attempts are derived."""


@dataclass(frozen=True)
class QueueState:
    """What a controller adds to its own record in Ray. The attempts' records have the rest."""

    waiting_for: Annotated[tuple[str, ...], Key("waiting_for")] = ()
    """The IDs of the dependencies that have not finished."""
    next_index: Annotated[int, Key("next_index")] = 0
    """Every point with a lower index has left the queue."""
    stopped_indexes: Annotated[tuple[int, ...], Key("stopped")] = ()
    cancellation: Annotated[str, Key("cancellation")] = ""
    """Why nothing was started, if a dependency did not succeed."""
    error: Annotated[str, Key("error")] = ""
    """Why the controller failed."""
    unsuccessful_count: Annotated[Optional[int], Key("unsuccessful")] = None
    """The number of points that did not succeed. None until all have finished."""


def substitute_values(arguments: Sequence[str], values: Mapping[str, str]) -> tuple[str, ...]:
    """Replace each `{NAME}` that `values` defines. Other text, and the values, stay as they are."""
    return tuple(
        PLACEHOLDER.sub(lambda match: values.get(match[1], match[0]), argument)
        for argument in arguments
    )


def get_point_id(sweep_id: str, index: int) -> str:
    return f"{sweep_id}.{index}"


def parse_point_id(job_id: str) -> Optional[tuple[str, int]]:
    """Return the sweep's ID and the index, if `job_id` has the form of a point's ID."""
    match = re.fullmatch(r"(.+)\.(0|[1-9][0-9]{0,8})", job_id)
    return (match[1], int(match[2])) if match else None


def get_attempt_id(job_id: str, number: int) -> str:
    """Return Ray's submission ID for an attempt. `number` counts from 1."""
    return f"{job_id}.attempt{number}"


def get_attempt_nonce(nonce: str, attempt_id: str) -> str:
    """Return the nonce, and so the run ID, of an attempt of the submission `nonce`."""
    return hashlib.sha256(f"{nonce} {attempt_id}".encode()).hexdigest()[: len(nonce)]
