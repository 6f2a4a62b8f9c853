"""Gets the wheels of local directories from uv, whose cache decides when they are rebuilt."""

import os
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from rayjob import cache, progress
from rayjob.bundle.tree import Tree
from rayjob.bundle.uv_config import BUILD_CONSTRAINTS, TomlTable
from rayjob.bundle.wheels import backend, build_system
from rayjob.bundle.wheels.backend import BUILD_FIX
from rayjob.bundle.wheels.context import BuildContext, LocalPython
from rayjob.bundle.wheels.sources import LocalSource
from rayjob.config.project import Pyproject, canonicalize_name, get_requirement_name
from rayjob.process import find_uv, run_command
from rayjob.protocol.filesystem import hash_file
from rayjob.protocol.wheels import WheelMember, read_installed_members, write_wheel

_BUILD_VARIABLES = "extra-build-variables"


@dataclass(frozen=True)
class InstalledWheel:
    """The content of the wheel, editable or not, that uv installs for a directory."""

    dist_info_name: str
    members: Mapping[str, WheelMember]

    @property
    def metadata(self) -> bytes:
        return self.members[f"{self.dist_info_name}/METADATA"].read()

    def get_or_write_archive(self, directory: Path) -> Path:
        """Return the wheel file, which is written to `directory` unless it is in the cache.

        A large wheel is cached only later, once the secret filter has left it unchanged.
        """
        key = {
            name: (member.recorded_hash or member.read(), member.is_executable)
            for name, member in self.members.items()
        }
        identity = cache.get_value("installed", key)
        path = identity and cache.find_file("wheels", *identity)
        if not path:
            path = write_wheel(self.dist_info_name, self.members, directory)
            cache.set_value("installed", key, (hash_file(path).hexdigest(), path.name))
        return path


def install_wheels(
    sources: Sequence[LocalSource],
    context: BuildContext,
    output_directory: Path,
    rebuilt_names: Collection[str],
) -> dict[LocalSource, InstalledWheel]:
    """Install `sources` under `output_directory`, as `uv run` would, and return their wheels."""
    wheels: dict[LocalSource, InstalledWheel] = {}
    for batch in _split_into_batches(sources, context):
        wheels |= _install_batch(batch, context, output_directory, rebuilt_names)
    return wheels


@contextmanager
def find_modified_sources(
    trees: Mapping[LocalSource, Tree], context: BuildContext
) -> Iterator[set[str]]:
    """Yield the names of the sources whose files may have changed since the block last succeeded.

    uv would reuse their wheels as long as their `cache-keys` are unchanged.
    """
    settings_key = (context.uv_config.cache_key, os.environ.get("UV_CACHE_DIR"))
    signatures = {source: _compute_tree_signature(tree) for source, tree in trees.items()}
    modified = [
        source
        for source, signature in signatures.items()
        if not signature or signature != cache.get_value("trees", (source.directory, settings_key))
    ]
    yield {source.name for source in modified}
    for source in modified:
        cache.set_value("trees", (source.directory, settings_key), signatures[source])


def _compute_tree_signature(tree: Tree) -> str | None:
    """Return a digest of the files' stat signatures, or None if one of them is not yet stable."""
    statuses = {**tree.files, **tree.ignored}
    # Backends also read the ignore files of parent directories.
    for parent in tree.directory.parents:
        for path in filter(os.path.isfile, (parent / ".gitignore", parent / ".hgignore")):
            statuses[str(path)] = path.stat()
    if not all(map(cache.is_stable, statuses.values())):
        return None
    return cache.compute_digest({name: cache.get_file_signature(s) for name, s in statuses.items()})


def _split_into_batches(
    sources: Sequence[LocalSource], context: BuildContext
) -> list[list[LocalSource]]:
    """Group `sources` so that uv can install each group at once."""
    names = [source.name for source in sources]
    shared_batch = []
    single_batches = []
    for source in sources:
        requirements = build_system.get_build_requirements(Pyproject.read(source.real_directory))
        requirements += context.get_extra_requirements(source.name)
        # The members of a batch lose their dependencies, even as each other's build requirements.
        needs_sibling = not set(names).isdisjoint(map(get_requirement_name, requirements))
        # Markers may select between sources of one name.
        if needs_sibling or names.count(source.name) > 1:
            single_batches.append([source])
        else:
            shared_batch.append(source)
    return [batch for batch in (shared_batch, *single_batches) if batch]


def _install_batch(
    sources: Sequence[LocalSource],
    context: BuildContext,
    output_directory: Path,
    rebuilt_names: Collection[str],
) -> dict[LocalSource, InstalledWheel]:
    pyprojects = {source.name: Pyproject.read(source.real_directory) for source in sources}
    python = context.select_python(pyprojects.values())
    command = [find_uv(), "sync", "--python", python.request, "--no-compile-bytecode"]
    command.append("--no-sources-package=rayjob")
    for name in pyprojects:
        if name in rebuilt_names or context.must_rebuild(name):
            command.append(f"--reinstall-package={name}")

    description = sources[0].name if len(sources) == 1 else "the local packages"
    venv = Path(tempfile.mkdtemp(prefix="venv-", dir=output_directory))
    with cache.create_temporary_directory() as directory:
        env = {**backend.create_build_variables(directory), "UV_PROJECT_ENVIRONMENT": str(venv)}
        env["UV_NO_SOURCES"] = "0"
        settings = _create_settings(sources, pyprojects, python, context)
        settings[BUILD_CONSTRAINTS] = [
            *settings.get(BUILD_CONSTRAINTS, []),
            *backend.create_rayjob_constraints(list(pyprojects.values()), directory),
        ]
        env |= _override_config_file(settings, context, directory)
        project = context.uv_config.create_temporary_project(
            list(pyprojects), python.minor_version, settings
        )
        with project as project_directory, progress.report_step(f"building {description}"):
            failure = f"cannot build {description}"
            run_command(*command, cwd=project_directory, env=env, failure=failure, fix=BUILD_FIX)
        wheels = {
            canonicalize_name(path.name.partition("-")[0]): InstalledWheel(
                path.name, read_installed_members(path, venv, venv / "bin/python")
            )
            for path in venv.glob("lib/*/site-packages/*.dist-info")
        }
    return {source: wheels[source.name] for source in sources}


def _override_config_file(
    settings: TomlTable, context: BuildContext, directory: Path
) -> dict[str, str]:
    """Return variables that apply `settings` if uv would ignore a project's `[tool.uv]` table."""
    explicit_settings = context.uv_config.explicit_settings
    if explicit_settings is None:
        return {}
    import tomli_w

    # uv always reads these two from the project, and rejects them in a configuration file.
    table = {
        key: value for key, value in settings.items() if key not in ("sources", BUILD_CONSTRAINTS)
    }
    path = directory / "uv.toml"
    path.write_text(tomli_w.dumps({**explicit_settings, **table}), "utf-8")
    return {"UV_CONFIG_FILE": str(path), "UV_NO_CONFIG": "0"}


def _create_settings(
    sources: Sequence[LocalSource],
    pyprojects: Mapping[str, Pyproject],
    python: LocalPython,
    context: BuildContext,
) -> TomlTable:
    """Return the `[tool.uv]` settings of a project that installs `sources` and nothing else."""
    uv_config = context.uv_config
    # The workspace's sources apply to `extra-build-dependencies`.
    uv_sources = uv_config.get_sources(uv_config.project.root)
    for source in sources:
        uv_sources[source.name] = {
            "path": source.directory,
            "editable": source.editable,
            "package": True,
        }

    # uv reuses a pure wheel whichever Python built it, unless its extra variables differ.
    build_variables = dict(context.settings.get(_BUILD_VARIABLES, {}))
    for name, pyproject in pyprojects.items():
        if not build_system.is_declarative(pyproject):
            python_variable = {"RAYJOB_BUILD_PYTHON": python.minor_version}
            build_variables[name] = {**context.get_env_vars(name), **python_variable}
    # uv builds a workspace's own packages in spite of `no-build`, but here they are dependencies.
    unbuildable_names = uv_config.settings.get("no-build-package", [])
    return {
        **context.settings,
        "no-binary-package": [*context.settings.get("no-binary-package", []), *pyprojects],
        "no-build-package": [
            name for name in unbuildable_names if canonicalize_name(name) not in pyprojects
        ],
        _BUILD_VARIABLES: build_variables,
        "sources": uv_sources,
        "no-sources": False,
        # Without this, uv would resolve and install their dependencies too.
        "dependency-metadata": [{"name": name, "version": "0"} for name in pyprojects],
    }
