"""Asks a build backend for its dynamic requirements, such as setuptools' `setup_requires`."""

import json
from pathlib import Path

from rayjob.bundle.wheels import build_system
from rayjob.bundle.wheels.context import BuildContext
from rayjob.config.project import Pyproject
from rayjob.process import CommandError, find_uv, run_command
from rayjob.protocol.environment import VERSION_ENV_VARS

_LEGACY_BACKEND = "setuptools.build_meta:__legacy__"
_GET_REQUIRES_SCRIPT = """
import json, pkgutil, sys
backend_name, backend_paths, hook_name, config_settings, output_path = json.loads(sys.argv.pop())
sys.path[:0] = backend_paths
hook = getattr(pkgutil.resolve_name(backend_name), hook_name, lambda _: [])
with open(output_path, "w") as file:
    json.dump(list(hook(config_settings)), file)
"""


def get_dynamic_requirements(
    name: str,
    source_directory: Path,
    project_directory: Path,
    context: BuildContext,
    is_editable: bool,
) -> list[str]:
    """Call the `get_requires_for_build_*` hook of package `name`, which no uv command reports.

    The hook runs in the environment of `project_directory`. Return an empty list if the backend
    cannot run here, which may be why the nodes build the package.
    """
    pyproject = Pyproject.read(source_directory)
    python = context.select_python([pyproject])
    table = build_system.remove_rayjob_hook(pyproject).get_table("build-system")
    output_path = project_directory / "requirements.json"
    arguments = [
        table.get("build-backend", _LEGACY_BACKEND),
        [str(source_directory / path) for path in table.get("backend-path", [])],
        "get_requires_for_build_editable" if is_editable else "get_requires_for_build_wheel",
        context.settings.get("config-settings", {}) | context.get_config_settings(name),
        str(output_path),
    ]
    # An editable package's `source_directory` is the user's own, where setuptools must not write.
    setuptools_config = project_directory / "setuptools.cfg"
    setuptools_config.write_text(f"[egg_info]\negg_base={project_directory}\n", "utf-8")
    env = {
        **dict.fromkeys(VERSION_ENV_VARS, context.versions.get(name) or "0"),
        "DIST_EXTRA_CONFIG": str(setuptools_config),
        **context.get_env_vars(name),
        "UV_PROJECT_ENVIRONMENT": str(project_directory / ".venv"),
    }
    command = [find_uv(), "run", "--project", str(project_directory), "--python", python.request]
    command += ["python", "-I", "-B", "-c", _GET_REQUIRES_SCRIPT, json.dumps(arguments)]
    try:
        run_command(*command, cwd=source_directory, env=env)
    except CommandError:
        return []
    return build_system.exclude_rayjob(json.loads(output_path.read_bytes()))
