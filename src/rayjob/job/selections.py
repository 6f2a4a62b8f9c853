"""The extras and groups that a job has and lacks, for the messages of its nodes."""

import re

from rayjob.config.loader import Config
from rayjob.config.model import Settings
from rayjob.config.project import canonicalize_name
from rayjob.protocol.spec import MAIN_ENVIRONMENT


def list_selections(settings: Settings, project_name: str) -> dict[str, tuple[str, ...]]:
    """Return `Spec.selections`."""
    selections = {MAIN_ENVIRONMENT: _format_flags(project_name, settings.extras, settings.groups)}
    for name, environment in settings.environments.items():
        package = environment.package or project_name
        selections[name] = _format_flags(package, environment.extras, environment.groups)
    return selections


def find_omitted_packages(config: Config) -> dict[str, str]:
    """Return `Spec.omitted_packages`, which is empty for a bundle that has no project here."""
    if config.optional_project is None:
        return {}
    pyproject = config.project.member
    legacy_dev_group = {"dev": pyproject.get_table("tool", "uv").get("dev-dependencies", [])}
    tables = [
        (
            "--extra",
            pyproject.get_table("project", "optional-dependencies"),
            config.settings.extras,
        ),
        ("--group", legacy_dev_group, config.settings.groups),
        ("--group", pyproject.get_table("dependency-groups"), config.settings.groups),
    ]
    flags = {}
    for flag, table, selected_names in tables:
        for name in sorted(table.keys() - set(selected_names)):
            # An item that is not a string includes another group.
            for requirement in (item for item in table[name] if isinstance(item, str)):
                package = re.split(r"[^\w.-]", requirement.strip())[0]
                flags[canonicalize_name(package)] = f"{flag} {name}"
    return flags


def _format_flags(package: str, extras: list[str], groups: list[str]) -> tuple[str, ...]:
    names_by_flag = {"--package": [package], "--extra": extras, "--group": groups}
    return tuple(
        f"{flag}={canonicalize_name(name)}"
        for flag, names in names_by_flag.items()
        for name in names
    )
