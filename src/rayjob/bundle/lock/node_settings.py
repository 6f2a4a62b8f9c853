"""Removes from uv's build settings what the nodes cannot use or must not receive."""

import json

from rayjob.bundle.credentials import is_private_url
from rayjob.bundle.uv_config import BUILD_CONSTRAINTS, TomlTable
from rayjob.bundle.wheels import build_system
from rayjob.bundle.wheels.context import EXTRA_BUILD_DEPENDENCIES
from rayjob.config.project import get_requirement_name
from rayjob.errors import remove_credentials


def sanitize_settings(settings: TomlTable) -> TomlTable:
    """Remove passwords, tokens and local paths, and forbid installing `rayjob` from an index."""
    constraints = [*settings.get(BUILD_CONSTRAINTS, []), build_system.FORBID_RAYJOB]
    sanitized = dict(settings)
    sanitized[BUILD_CONSTRAINTS] = [text for text in constraints if not _has_private_url(text)]
    if settings.get(EXTRA_BUILD_DEPENDENCIES):
        sanitized[EXTRA_BUILD_DEPENDENCIES] = {
            name: [_remove_private_url(text) for text in requirements]
            for name, requirements in settings[EXTRA_BUILD_DEPENDENCIES].items()
        }
    return dict(json.loads(remove_credentials(json.dumps(sanitized), tokens=())))


def get_private_requirement_names(settings: TomlTable) -> set[str]:
    """Return the names of the requirements in `settings` whose URLs the nodes cannot use."""
    requirements = list(settings.get(BUILD_CONSTRAINTS, []))
    for extra_requirements in settings.get(EXTRA_BUILD_DEPENDENCIES, {}).values():
        requirements += extra_requirements
    return {get_requirement_name(text) for text in requirements if _has_private_url(text)}


def _has_private_url(requirement: str) -> bool:
    if "@" not in requirement:
        return False
    url = requirement.partition("@")[2].split()[0]
    return url.startswith("git+") or is_private_url(url)


def _remove_private_url(requirement: str) -> str:
    return requirement.partition("@")[0].strip() if _has_private_url(requirement) else requirement
