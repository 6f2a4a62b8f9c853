"""Enforces `require-clean` and `strict-pins` on the bundle that is about to be uploaded."""

from collections.abc import Iterator
from pathlib import PurePosixPath

from rayjob.bundle.model import Bundle
from rayjob.bundle.python_pin import (
    PythonRequest,
    find_bundle_python_request,
    find_project_python_request,
)
from rayjob.bundle.target import Target
from rayjob.config.loader import Config
from rayjob.config.project import canonicalize_name
from rayjob.errors import ConfigError
from rayjob.protocol.environment import Environment


def enforce_policies(config: Config, bundle: Bundle, target: Target, is_prebuilt: bool) -> None:
    """Raise ConfigError if `bundle` may not run on `target`.

    Unless `is_prebuilt`, the bundle was just built from the project of `config`.
    """
    if config.settings.require_clean:
        _require_clean_commit(bundle, _describe_policy(config, "require-clean"))
    if config.settings.strict_pins:
        policy = _describe_policy(config, "strict-pins")
        _require_locked_versions(bundle, policy)
        if is_prebuilt:
            python_request = find_bundle_python_request(bundle)
        else:
            python_request = find_project_python_request(config.project)
        if python_request:
            _require_python(python_request, target, policy)


def _describe_policy(config: Config, key: str) -> str:
    return f"`{key}` is set in {config.layers.find_layers(key)[0].origin}"


def _require_clean_commit(bundle: Bundle, policy: str) -> None:
    manifest = bundle.manifest
    if not manifest.commit:
        raise ConfigError(
            f"{policy}, and the job's files are not from a git commit",
            "commit them to a git repository, and submit from there",
        )
    if manifest.dirty:
        raise ConfigError(
            f"{policy}, and the job has changes that are not in the commit {manifest.commit[:8]}",
            "commit the project and its local packages (see `git status`), and submit from there",
        )


def _require_locked_versions(bundle: Bundle, policy: str) -> None:
    if bundle.manifest.lock_changes is None:
        raise ConfigError(
            f"{policy}, and an earlier rayjob built the bundle without recording whether its "
            "versions are those of the lock",
            "build or submit it again from its source",
        )
    changes = list(bundle.manifest.lock_changes)
    for environment in (bundle.environment, *bundle.environments.values()):
        changes += _iter_node_changes(environment)
    if changes:
        lines = "".join(f"\n  {change}" for change in dict.fromkeys(changes))
        fix = "lock the versions that the job uses, or remove the setting that replaces them"
        if bundle.manifest.ray_version:
            fix += f"; for Ray, `uv lock --upgrade-package ray=={bundle.manifest.ray_version}`"
        raise ConfigError(f"{policy}, and the job would differ from the lock:{lines}", fix)


def _iter_node_changes(environment: Environment) -> Iterator[str]:
    """Describe each setting with which a node may install another version than the locked one."""
    if environment.everything_provided and environment.provided:
        yield "`provided = true` accepts any version on the nodes, unlike a list of names"
    locked_versions = {(pin.name, pin.version) for pin in environment.pins}
    locked_names = {name for name, _ in locked_versions}
    for path in environment.cluster_wheels:
        name, _, suffix = PurePosixPath(path).name.partition("-")
        name = canonicalize_name(name)
        version = suffix.partition("-")[0]
        if name in locked_names and (name, version) not in locked_versions:
            yield f"`cluster-wheels` replaces the locked {name} with {version}"


def _require_python(request: PythonRequest, target: Target, policy: str) -> None:
    if not target.python:
        raise ConfigError(
            f"{policy}, and {request}, but the cluster's Python is unknown",
            "set `python-version` for the cluster",
        )
    if not request.allows(target.python):
        raise ConfigError(
            f"{policy}, and {request}, but the cluster runs Python {target.python}",
            f"run `uv python pin {target.python_minor_version}`, or use another cluster",
        )
