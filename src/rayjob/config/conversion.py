"""The uv command that makes a directory a locked uv project."""

from pathlib import Path

from rayjob.config.project import Pyproject

_FOREIGN_LOCKS = ("poetry.lock", "Pipfile.lock")


def suggest_conversion(directory: Path) -> str | None:
    """Return a fix if `directory` has no uv.lock, and another tool's file has its dependencies."""
    pyproject = Pyproject.read(directory)
    if pyproject.lock_path.exists():
        return None
    for name in _FOREIGN_LOCKS:
        if (directory / name).exists():
            return f"convert {name}, with its versions, by running `uvx migrate-to-uv`"

    metadata = pyproject.get_table("project")
    has_dependencies = metadata.get("dependencies") or "dependencies" in metadata.get("dynamic", [])
    if has_dependencies or not (directory / "requirements.txt").exists():
        return None
    command = "uv add -r requirements.txt"
    if not pyproject.path.exists():
        command = f"uv init --bare && {command}"
    elif not metadata:  # `uv init` rejects an existing pyproject.toml.
        return f"give {pyproject.path} a [project] table with `name` and `version`; run `{command}`"
    return f"convert requirements.txt by running `{command}`"
