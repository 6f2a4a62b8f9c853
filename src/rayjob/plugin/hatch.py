"""The `[tool.hatch.build.hooks.rayjob]` hook, for a project whose build requires rayjob's URL."""

from hatchling.plugin import hookimpl

from rayjob.plugin.backend import get_build_hook


@hookimpl
def hatch_register_build_hook() -> type:
    return get_build_hook()
