"""Updates uv.lock after rayjob was added or removed, without moving any other version."""

from contextlib import suppress
from pathlib import Path

from rayjob.config.readers import read_toml
from rayjob.errors import ConfigError
from rayjob.process import CommandError, find_uv, run_command

LockedVersions = dict[str, set[str]]
"""The versions of each package; a lock that forks may have several."""


def read_locked_versions(lock_path: Path) -> LockedVersions:
    versions: LockedVersions = {}
    for package in read_toml(lock_path).get("package", []) if lock_path.exists() else []:
        # A local package's version is not a choice of the resolver.
        is_local = package["source"].keys() & {"editable", "virtual", "directory"}
        if "version" in package and not is_local:
            versions.setdefault(package["name"], set()).add(package["version"])
    return versions


def update_lock(lock_path: Path) -> None:
    """Run `uv lock`. Raise ConfigError, and leave the lock to the caller, if a version moved."""
    old_versions = read_locked_versions(lock_path)
    old_content = lock_path.read_bytes() if lock_path.exists() else b""
    _run_uv_lock(lock_path)
    moves = _describe_moves(old_versions, lock_path)
    if not moves:
        return

    # uv moves a locked package rather than choose an older release of a new one. With a version,
    # `--upgrade-package` is a constraint that the lock does not record.
    flags = [
        f"--upgrade-package={name}=={version}"
        for name, (version, *other_versions) in old_versions.items()
        if not other_versions and name != "rayjob"
    ]
    lock_path.write_bytes(old_content)
    with suppress(CommandError):
        _run_uv_lock(lock_path, *flags)
        if not _describe_moves(old_versions, lock_path):
            return
    raise ConfigError(
        f"locking with this rayjob would move {', '.join(moves)}, so the project was not changed",
        "move those yourself, with `uv lock --upgrade-package NAME==VERSION`; or keep rayjob out "
        "of the lock: omit --dependency, or run `rayjob init --remove --dependency`",
    )


def _describe_moves(old_versions: LockedVersions, lock_path: Path) -> list[str]:
    new_versions = read_locked_versions(lock_path)
    # A version that only a removed rayjob required may leave a lock that forks.
    is_removal = "rayjob" in old_versions and "rayjob" not in new_versions
    return [
        f"{name} from {' and '.join(sorted(old_versions[name]))} to {' and '.join(sorted(new))}"
        for name, new in new_versions.items()
        if name != "rayjob" and new != old_versions.get(name, new)
        if not (is_removal and new < old_versions[name])
    ]


def _run_uv_lock(lock_path: Path, *flags: str) -> None:
    run_command(
        find_uv(),
        "lock",
        *flags,
        cwd=lock_path.parent,
        failure="the project cannot be locked with these changes, so it was not changed",
        fix="fix the problem that uv reports, or keep rayjob out of the lock: omit --dependency",
    )
