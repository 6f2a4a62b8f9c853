"""Compiles the patterns that select results, for `outputs` and `pull`."""

from collections.abc import Sequence

from rayjob.errors import ConfigError
from rayjob.protocol.results import OUTSIDE_PROJECT_PREFIX, PARENT_DIRECTORY_NAME
from rayjob.protocol.spec import OutputPattern


def compile_patterns(lines: Sequence[str], setting_name: str) -> tuple[OutputPattern, ...]:
    """Compile gitignore patterns to regular expressions, because nodes do not have pathspec."""
    if not lines:
        return ()
    for line in lines:
        if line.lstrip("!/").startswith("../"):
            raise ConfigError(
                f"`{setting_name}`: no result's path starts with `..`, so `{line}` matches nothing",
                f"write `{OUTSIDE_PROJECT_PREFIX}PATH` for a path from the workspace's root, or "
                f"`{PARENT_DIRECTORY_NAME}` for each `..` above that",
            )
    from pathspec import GitIgnoreSpec

    try:
        patterns = GitIgnoreSpec.from_lines(lines).patterns
    except ValueError as error:
        raise ConfigError(
            f"`{setting_name}`: {error}", "write it as in a .gitignore file"
        ) from None
    return tuple(
        OutputPattern(pattern.regex.pattern, pattern.include)
        for pattern in patterns
        if pattern.regex and pattern.include is not None
    )
