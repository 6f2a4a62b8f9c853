"""Relocks with the cluster's Ray, moving only the versions that it rules out.

uv treats locked versions as preferences, and drops one without saying why. So each version that it
moves is then required by a constraint. Either uv keeps that version, or it reports a conflict. As
the locked versions are first shown to resolve together, such a conflict is with the new Ray.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet

from rayjob.bundle.lock import conflict_report
from rayjob.bundle.lock.export import ExportedPin
from rayjob.bundle.lock.lock_file import Lock, format_constraint, get_versions, reconcile_pins
from rayjob.bundle.lock.temporary_workspace import TemporaryWorkspace
from rayjob.bundle.lock.unlisted_releases import UnlistedReleases, list_registry_pins
from rayjob.bundle.target import (
    PYTHON_VERSIONS,
    Target,
    evaluate_marker,
    is_python_allowed,
    select_required,
)
from rayjob.bundle.uv_config import ensure_list
from rayjob.config.model import BundleSettings
from rayjob.config.project import Pyproject, get_requirement_name
from rayjob.errors import BuildError, ConfigError, RayjobError
from rayjob.process import CommandError
from rayjob.protocol.environment import Pin
from rayjob.protocol.markers import MarkerEnvironment


@dataclass(frozen=True)
class _Move:
    """A locked release that a relock replaced with another version."""

    old_pin: Pin
    new_version: str | None
    node_marker: str
    """The Python version and the operating system on which it is replaced."""

    @property
    def constraint(self) -> str:
        return format_constraint(self.old_pin, self.node_marker)

    def __str__(self) -> str:
        return f"{self.old_pin.name} {self.old_pin.version} → {self.new_version}"


def pin_ray(
    workspace: TemporaryWorkspace, lock: Lock, settings: BundleSettings, target: Target
) -> tuple[list[ExportedPin], list[str]]:
    """Relock with the cluster's Ray, ignoring the bounds of local projects but not of others.

    Return the pins, and notes that give the reason for each version that moved.
    """
    project = lock.uv_config.project
    used_paths = [project.member.directory, project.root.directory, project.root.path]
    used_paths += lock.local_projects
    for path, data in workspace.documents.items():
        pyproject = Pyproject(path, data)
        if path in used_paths and not settings.ray_version:
            _check_exact_ray_pins(pyproject, target)
        _remove_ray_bounds(pyproject)
    unlisted = UnlistedReleases(lock, settings)
    _lock_with_ray_constraint(workspace, unlisted, target)

    pins = workspace.export_pins()
    locked_version = get_versions(pins, target).get("ray")
    if locked_version != target.ray:
        raise ConfigError(
            f"the cluster runs Ray {target.ray}, and uv's settings force Ray {locked_version}",
            "remove the override of `ray` from uv's settings",
        )

    pins, move_notes = _revert_unnecessary_moves(workspace, unlisted, pins, target)
    old_version = get_versions(lock.pins, target)["ray"]
    note = f"pinned to the cluster's Ray, which moves ray {old_version} → {target.ray}"
    return reconcile_pins(lock.pins, pins, target, may_change_source=["ray"]), [note, *move_notes]


def _check_exact_ray_pins(pyproject: Pyproject, target: Target) -> None:
    for requirements, index, requirement in _iter_ray_requirements(pyproject):
        exact = (item for item in requirement.specifier if item.operator in ("==", "==="))
        if not all(item.contains(target.ray or "", prereleases=True) for item in exact):
            # For a script, `directory` is the path of the file.
            path = pyproject.path if pyproject.directory.is_dir() else pyproject.directory
            raise ConfigError(
                f"{path} pins `{requirements[index]}`, and the cluster runs Ray {target.ray}",
                f'set `ray-version = "{target.ray}"` to override that pin in the bundle',
            )


def _remove_ray_bounds(pyproject: Pyproject) -> None:
    """Remove Ray's version specifiers and URLs, and its source unless that is an index."""
    sources = pyproject.get_table("tool", "uv", "sources")
    if not all("index" in source for source in ensure_list(sources.get("ray", []))):
        del sources["ray"]
    for requirements, index, requirement in _iter_ray_requirements(pyproject):
        requirement.specifier = SpecifierSet()
        requirement.url = None
        requirements[index] = str(requirement)


def _iter_ray_requirements(pyproject: Pyproject) -> Iterator[tuple[list[str], int, Requirement]]:
    """Yield each requirement on Ray, after the list that contains it and its index there."""
    metadata = pyproject.get_table("project")
    uv_settings = pyproject.get_table("tool", "uv")
    requirement_lists = [
        metadata.get("dependencies", []),
        *metadata.get("optional-dependencies", {}).values(),
        *pyproject.get_table("dependency-groups").values(),
        uv_settings.get("dev-dependencies", []),
        uv_settings.get("constraint-dependencies", []),
        uv_settings.get("override-dependencies", []),
    ]
    for requirements in requirement_lists:
        for index, text in enumerate(requirements):
            if isinstance(text, str) and get_requirement_name(text) == "ray":
                with suppress(InvalidRequirement):
                    yield requirements, index, Requirement(text)


def _lock_with_ray_constraint(
    workspace: TemporaryWorkspace, unlisted: UnlistedReleases, target: Target
) -> None:
    workspace.constraints.append(f"ray=={target.ray}")
    try:
        workspace.update_lock()
        return
    except CommandError as error:
        if not conflict_report.is_conflict(error.output):
            raise _create_ray_lock_error(error.output, target) from None

    # That Ray may not support every Python that the project allows, but the nodes have only one.
    marker = f"python_version == '{target.python_minor_version}' and sys_platform != 'win32'"
    workspace.constraints[-1] += f"; {marker}"
    try:
        workspace.update_lock()
    except CommandError as error:
        if not unlisted.try_adding_stubs(workspace, _exclude_ray(unlisted.lock.pins), error):
            raise _create_ray_lock_error(error.output, target) from None
        workspace.constraints.pop()
        _lock_with_ray_constraint(workspace, unlisted, target)


def _create_ray_lock_error(output: str, target: Target) -> RayjobError:
    message = f"the job's packages cannot be locked with the cluster's Ray {target.ray}:\n{output}"
    unwrapped = " ".join(output.split())
    if not conflict_report.is_conflict(output):
        return BuildError(message, "fix what uv reports above; locking again needs the indexes")
    if re.search(r"no version of ray\b|was not found in the|network was disabled", unwrapped):
        fix = "check that uv's indexes are reachable and have that release"
        return ConfigError(message, fix)
    return ConfigError(
        message,
        "use a release of that package which allows this Ray, or override its bound with "
        "`override-dependencies` in [tool.uv]",
    )


def _exclude_ray(pins: list[ExportedPin]) -> list[ExportedPin]:
    return [pin for pin in pins if pin.name != "ray"]


def _revert_unnecessary_moves(
    workspace: TemporaryWorkspace,
    unlisted: UnlistedReleases,
    pins: list[ExportedPin],
    target: Target,
) -> tuple[list[ExportedPin], list[str]]:
    """Relock until Ray requires every move. Return the pins, and a note for each move."""
    lock = unlisted.lock
    nodes = _list_nodes(lock, target)
    moves = _find_moves(lock.pins, pins, nodes)
    if moves and _restore_unlisted_releases(workspace, unlisted, moves[0], target):
        pins = workspace.export_pins()

    reasons: dict[str, str | None] = {}  # By constraint; None if uv accepted the constraint.
    while True:
        moves = _find_moves(lock.pins, pins, nodes)
        unchecked = [move for move in moves if move.constraint not in reasons]
        if not unchecked:
            break
        same_pin_moves = [move for move in unchecked if move.old_pin == unchecked[0].old_pin]
        new_reasons = _try_reverting_moves(workspace, same_pin_moves, target)
        reasons.update(new_reasons)
        if None in new_reasons.values():
            pins = workspace.export_pins()

    for move in moves:
        if reasons[move.constraint] is None:
            raise _create_unexplained_move_error(move, target, "  uv ignored a constraint for it")
    notes = {str(move): f"{move}, because {reasons[move.constraint]}" for move in moves}
    return pins, list(notes.values())


def _restore_unlisted_releases(
    workspace: TemporaryWorkspace, unlisted: UnlistedReleases, move: _Move, target: Target
) -> bool:
    """Make Ray the only possible cause of a conflict. Return whether that changed the lock."""
    lock = unlisted.lock
    try:
        if not unlisted.add_stubs(workspace, _exclude_ray(lock.pins)):
            return False
        workspace.prefer_pins(lock.pins, lock.data)
        workspace.update_lock()
    except CommandError as error:
        if not conflict_report.is_conflict(error.output):
            raise _create_ray_lock_error(error.output, target) from None
        raise _create_unexplained_move_error(move, target, error.output) from None
    return True


def _list_nodes(lock: Lock, target: Target) -> list[tuple[str, MarkerEnvironment]]:
    """Return the nodes that the bundle may run on, each after a marker that selects it."""
    # A bundle that is built with no cluster may run on any Python that the project allows.
    pythons = [target.python] if target.python else PYTHON_VERSIONS
    targets = [replace(target, python=python) for python in pythons]
    return [
        (_format_node_marker(python_target, node), node)
        for python_target in targets
        if is_python_allowed(lock.data["requires-python"], python_target)
        for node in python_target.candidate_nodes
    ]


def _find_moves(
    old_pins: list[ExportedPin],
    new_pins: list[ExportedPin],
    nodes: list[tuple[str, MarkerEnvironment]],
) -> list[_Move]:
    """Return the moves of the packages other than Ray on each of `nodes`."""
    moves = []
    for marker, node in nodes:
        new_versions = {pin.name: pin.version for pin in select_required(new_pins, node)}
        for pin in list_registry_pins(select_required(_exclude_ray(old_pins), node)):
            new_version = new_versions.get(pin.name, pin.version)
            if new_version != pin.version:
                moves.append(_Move(pin, new_version, marker))
    return list({move.constraint: move for move in moves}.values())


def _format_node_marker(target: Target, node: MarkerEnvironment) -> str:
    system = "darwin" if evaluate_marker("sys_platform == 'darwin'", node) else "linux"
    return f"python_version == '{target.python_minor_version}' and sys_platform == '{system}'"


def _try_reverting_moves(
    workspace: TemporaryWorkspace, moves: list[_Move], target: Target
) -> dict[str, str | None]:
    """Require the locked release of `moves`, which are those of one pin, wherever Ray allows it.

    Return why Ray requires each move, or None if it does not, by the move's constraint.
    """
    marker = " or ".join(move.node_marker for move in moves)
    workspace.constraints.append(format_constraint(moves[0].old_pin, marker))
    reason = None
    try:
        workspace.update_lock()
    except CommandError as error:
        workspace.constraints.pop()
        if not conflict_report.is_conflict(error.output):
            raise _create_ray_lock_error(error.output, target) from None
        if len(moves) > 1 and conflict_report.has_conditional_bound(error.output):
            reasons = {}
            for move in moves:
                reasons.update(_try_reverting_moves(workspace, [move], target))
            return reasons
        reason = _describe_conflict(error.output, moves[0].old_pin, target)
    return {move.constraint: reason for move in moves}


def _describe_conflict(output: str, pin: Pin, target: Target) -> str:
    """Return the requirements by which Ray rules out `pin`, from uv's `output`."""
    releases = {"ray": f"Ray {target.ray}", pin.name: f"{pin.name} {pin.version}"}
    clauses = []
    for dependent, requirement in conflict_report.list_dependencies(output):
        # uv reports each constraint as a requirement of the packages that depend on its package.
        if requirement not in (f"{pin.name}=={pin.version}", f"ray=={target.ray}"):
            release = releases.get(get_requirement_name(dependent), dependent)
            clauses.append(f"{release} requires {requirement}")
    fallback = f"Ray {target.ray} cannot be installed with {releases[pin.name]}"
    return ", and ".join(dict.fromkeys(clauses)) or fallback


def _create_unexplained_move_error(move: _Move, target: Target, output: str) -> ConfigError:
    return ConfigError(
        f"locking with the cluster's Ray {target.ray} moves {move}, and uv cannot show that this "
        f"Ray requires it:\n{output}",
        f"run `uv lock --upgrade-package {move.old_pin.name}`, or lock the cluster's Ray with "
        f"`uv lock --upgrade-package ray=={target.ray}`",
    )
