"""Runs a project's build backend, by the fastest method that gives the same wheel as uv."""

import os
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from rayjob import cache
from rayjob.bundle.credentials import redact_metadata
from rayjob.bundle.uv_config import TomlTable, ensure_list
from rayjob.bundle.wheels import wheel_file
from rayjob.bundle.wheels.build_system import (
    FORBID_RAYJOB,
    exclude_rayjob,
    get_build_backend,
    get_build_requirements,
    list_hatch_build_hooks,
    remove_rayjob_hook,
    requires_rayjob,
)
from rayjob.bundle.wheels.context import EXTRA_BUILD_DEPENDENCIES, BuildContext, LocalPython
from rayjob.config.project import Pyproject, get_requirement_name
from rayjob.errors import BuildError
from rayjob.process import find_uv, run_command
from rayjob.protocol.filesystem import DEFAULT_MODE, open_atomically

_HATCHLING_DEFAULT_EPOCH = "1580601600"
BUILD_FIX = "fix the build; if it works only on the nodes, add the package to `build-on-node`"


def build_wheel(
    name: str,
    source: Path,
    output_directory: Path,
    context: BuildContext,
    env: Mapping[str, str] | None = None,
    subdirectory: str = "",
) -> Path:
    """Build package `name` from `source`, a directory or an sdist, and return the wheel's path."""
    is_sdist = not source.is_dir()
    with ExitStack() as stack:
        directory = stack.enter_context(unpack_sdist(source)) if is_sdist else source
        pyproject = Pyproject.read(directory / subdirectory)
        if _can_build_in_process(name, pyproject, context):
            _build_with_hatchling(pyproject, output_directory)
        elif pyproject.has_wrapped_backend and get_build_backend(pyproject) == "uv_build":
            # Through rayjob's wrapper, uv would create an environment only to run itself.
            command = (find_uv(), "build-backend", "build-wheel", output_directory)
            failure = f"cannot build {source}"
            run_command(*command, cwd=pyproject.directory, failure=failure, fix=BUILD_FIX)
        else:
            # uv 0.14 applies `extra-build-variables` in `uv sync`, but not in `uv build`.
            env = {**context.get_env_vars(name), **(env or {})}
            _build_with_uv(name, pyproject, output_directory, context, env, is_sdist)
    wheel = next(output_directory.glob("*.whl"))
    _remove_metadata_credentials(wheel)
    return wheel


def create_rayjob_constraints(pyprojects: Sequence[Pyproject], directory: Path) -> list[str]:
    """Return build constraints under which `rayjob` is the running one, never one from an index.

    A wheel that they refer to is written to `directory`.
    """
    if any(map(_requires_rayjob_by_url, pyprojects)):
        return []
    if not any(map(requires_rayjob, pyprojects)):
        return [FORBID_RAYJOB]
    return [f"rayjob @ {wheel_file.write_rayjob_wheel(directory).as_uri()}"]


def create_build_variables(directory: Path) -> dict[str, str]:
    """Return variables for a reproducible build, with its temporary files in `directory`."""
    # By default setuptools builds in the source tree, and packages deleted files that remain there.
    config_path = directory / "setuptools.cfg"
    config_path.write_text(f"[build]\nbuild_base={directory}\n[egg_info]\negg_base={directory}\n")
    return {
        "DIST_EXTRA_CONFIG": str(config_path),
        "SOURCE_DATE_EPOCH": os.environ.get("SOURCE_DATE_EPOCH", _HATCHLING_DEFAULT_EPOCH),
    }


@contextmanager
def unpack_sdist(sdist: Path) -> Iterator[Path]:
    """Unpack `sdist` into a temporary directory, and yield its top-level directory."""
    import shutil
    import tarfile

    with cache.create_temporary_directory() as directory:
        try:
            if zipfile.is_zipfile(sdist):
                shutil.unpack_archive(sdist, directory, "zip")
            else:
                shutil.unpack_archive(sdist, directory, "tar", filter="data")
        except (shutil.ReadError, tarfile.TarError, zipfile.BadZipFile) as error:
            raise BuildError(f"cannot unpack {sdist.name}: {error}", "lock a wheel of it") from None
        children = list(directory.iterdir())
        yield children[0] if len(children) == 1 else directory


def _remove_metadata_credentials(wheel: Path) -> None:
    """Remove credentials from the requirement URLs of `wheel`, before it is cached."""
    with zipfile.ZipFile(wheel) as archive:
        name = next(name for name in archive.namelist() if name.endswith(".dist-info/METADATA"))
        metadata = archive.read(name).decode(errors="surrogateescape")
        redacted = redact_metadata(metadata)
        if redacted == metadata:
            return
        changes = {name: redacted.encode(errors="surrogateescape")}
        with open_atomically(wheel, DEFAULT_MODE) as file:
            wheel_file.replace_members(archive, changes, file)


def _build_with_uv(
    name: str,
    pyproject: Pyproject,
    output_directory: Path,
    context: BuildContext,
    env: Mapping[str, str],
    is_sdist: bool,
) -> None:
    root = context.uv_config.project.root.directory
    failure = f"cannot build {name if is_sdist else pyproject.directory}"
    constraints = context.get_constraints(name)
    config_settings = context.get_config_settings(name)
    extra_requirements = context.get_extra_requirements(name)
    python = context.select_python([pyproject])

    with ExitStack() as stack:
        temporary_directory = stack.enter_context(cache.create_temporary_directory())
        env = {**create_build_variables(temporary_directory), **env}
        constraints += create_rayjob_constraints([pyproject], temporary_directory)
        constraints_path = temporary_directory / "constraints.txt"
        constraints_path.write_text("\n".join(constraints), "utf-8")

        # uv 0.14's `uv build` ignores many per-package settings, and rejects `match-runtime`. So it
        # runs in a project without them, and they are passed as flags and environment variables.
        project_directory = root
        if config_settings or extra_requirements or context.uv_config.searches_extra_indexes:
            overrides: TomlTable = {EXTRA_BUILD_DEPENDENCIES: {}, "config-settings-package": {}}
            project = context.uv_config.create_temporary_project([], overrides=overrides)
            project_directory = stack.enter_context(project)
        if extra_requirements:
            installation = _install_requirements(
                extra_requirements, constraints, python, context, failure
            )
            env |= stack.enter_context(installation)

        command: list[str | Path] = [find_uv(), "build", "--wheel", "--python", python.request]
        command += ["--out-dir", output_directory, pyproject.directory]
        command.append("--no-sources" if is_sdist else "--no-sources-package=rayjob")
        command += ["--build-constraints", constraints_path.as_uri()]
        for key, values in config_settings.items():
            command += [f"--config-setting={key}={value}" for value in ensure_list(values)]
        command += ["--project", project_directory]
        run_command(*command, cwd=root, failure=failure, fix=BUILD_FIX, env=env)


def _requires_rayjob_by_url(pyproject: Pyproject) -> bool:
    return any(
        get_requirement_name(requirement) == "rayjob" and "@" in requirement
        for requirement in get_build_requirements(pyproject)
    )


@contextmanager
def _install_requirements(
    requirements: list[str],
    constraints: list[str],
    python: LocalPython,
    context: BuildContext,
    failure: str,
) -> Iterator[dict[str, str]]:
    """Install `requirements` temporarily; yield variables that expose them to an isolated build."""
    uv_config = context.uv_config
    sources = uv_config.get_sources(uv_config.project.root)
    sources.pop("rayjob", None)
    overrides = {"constraint-dependencies": constraints, "sources": sources}
    with uv_config.create_temporary_project(
        requirements, python.minor_version, overrides
    ) as directory:
        venv = directory / ".venv"
        command = (find_uv(), "sync", "--no-editable", "--python", python.request)
        env = {"UV_PROJECT_ENVIRONMENT": str(venv)}
        run_command(*command, cwd=directory, env=env, failure=failure, fix=BUILD_FIX)
        yield {
            "PYTHONPATH": str(next(venv.glob("lib/*/site-packages"))),
            "PATH": f"{venv}/bin{os.pathsep}{os.environ.get('PATH', os.defpath)}",
        }


def _can_build_in_process(name: str, pyproject: Pyproject, context: BuildContext) -> bool:
    """Return whether rayjob's own Hatchling can build the package, with no plugin or hook."""
    if get_build_backend(pyproject) != "hatchling.build":
        return False
    if (pyproject.directory / "hatch.toml").exists() or context.get_env_vars(name):
        return False
    if _uses_hatchling_plugins(pyproject):
        return False

    from hatchling.__about__ import __version__ as hatchling_version
    from packaging.requirements import Requirement

    requirements = exclude_rayjob(get_build_requirements(pyproject))
    for constraint in context.get_constraints(pyproject.name):
        if get_requirement_name(constraint) == "hatchling":
            requirements.append(constraint)
    return all(
        requirement.name == "hatchling"
        and not requirement.url
        and hatchling_version in requirement.specifier
        for requirement in map(Requirement, requirements)
    )


def _uses_hatchling_plugins(pyproject: Pyproject) -> bool:
    build_hooks = list_hatch_build_hooks(remove_rayjob_hook(pyproject))
    metadata_hooks = pyproject.get_table("tool", "hatch", "metadata", "hooks")
    version_source = pyproject.get_table("tool", "hatch", "version").get("source", "regex")
    return bool(build_hooks or metadata_hooks) or version_source != "regex"


def _build_with_hatchling(pyproject: Pyproject, output_directory: Path) -> None:
    from hatchling.builders.wheel import WheelBuilder

    failure = f"cannot build {pyproject.directory}"
    try:
        builder = WheelBuilder(str(pyproject.directory), config=remove_rayjob_hook(pyproject).data)
        list(builder.build(directory=str(output_directory), versions=["standard"]))
    except OSError as error:
        raise BuildError(f"{failure}: {error}", "check that file and the free disk space") from None
    except Exception as error:  # Hatchling reports configuration errors as built-in exceptions.
        raise BuildError(f"{failure}: {error}", "fix pyproject.toml") from None
