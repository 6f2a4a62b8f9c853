"""Validates a submission before anything is sent to the cluster."""

import json
import os
import re
from collections.abc import Sequence

from rayjob.bundle.model import Bundle
from rayjob.config.loader import Config
from rayjob.config.sweep import validate_sweep_command
from rayjob.errors import ConfigError
from rayjob.job.secrets import Secrets
from rayjob.progress import log
from rayjob.protocol.uploads import FILES_PREFIX, resolve_links

_JOB_ID = re.compile(r"[A-Za-z0-9][\w.-]{0,127}", re.ASCII)
_INTERPRETER = re.compile(r"(ba|z|da)?sh|i?python[\d.]*")
_INTERPRETER_FLAG = re.compile(r"-[uiIEsSBOqelx]+|--(norc|login|noprofile)")
"""A flag that does not supply a program, as `-c` and `-m` do."""
_MAX_METADATA_BYTES = 50_000
_PLACEHOLDER_FILES = (".gitkeep", ".gitignore", ".keep")
_SYSTEM_DIRECTORIES = ("/dev/", "/proc/", "/sys/", "/etc/", "/usr/", "/bin/")
_LAUNCHER_SETTINGS = ("secrets", "env-file", "secret-files", "links", "image", "preload")
"""Settings that reach a worker only if rayjob's launcher starts it."""


def validate_submission(config: Config, job_id: str | None, has_input: bool = False) -> None:
    """Validate the settings that do not depend on the bundle, so before it is built."""
    config.check_required_version()
    command = config.settings.command
    if not command:
        fix = "give one after `--`, or set `entrypoint` in [tool.rayjob]"
        if config.sources.jobs:
            fix += f", or name a job: {', '.join(config.sources.jobs)}"
        raise ConfigError("there is no command to run", fix)
    if job_id is not None and not _JOB_ID.fullmatch(job_id):
        raise ConfigError(
            f"{job_id!r} cannot be a submission ID, because Ray uses the ID as a file name",
            "use up to 128 letters, digits, dots, dashes and underscores",
        )
    if not has_input and _reads_program_from_stdin(command):
        raise ConfigError(
            f"`{command[0]}` would read its program from standard input, and a job has none",
            "forward yours with `rayjob submit -i`, or open a terminal with `rayjob shell`",
        )
    if config.request.sweep:
        validate_sweep_command(config.request.sweep, command)
    _validate_metadata_size(config)


def validate_bundle_settings(config: Config, bundle: Bundle, secrets: Secrets) -> None:
    """Validate the settings against the bundle that the job runs."""
    _validate_secret_files(bundle, secrets)
    _validate_links(config, bundle)
    if config.settings.uv_run_runtime_env:
        _validate_uv_hook_support(config, bundle)
    if not config.is_local:
        _warn_about_local_file(config)


def _reads_program_from_stdin(command: Sequence[str]) -> bool:
    executable, *args = command
    if not _INTERPRETER.fullmatch(os.path.basename(executable)):
        return False
    for arg in args:
        if not _INTERPRETER_FLAG.fullmatch(arg):
            return arg == "-"
    return True


def _validate_metadata_size(config: Config) -> None:
    runtime_env = dict(config.settings.runtime_env)
    runtime_env.pop("env_vars", None)  # They are sent in the spec.
    if len(json.dumps([config.settings.metadata, runtime_env], default=str)) > _MAX_METADATA_BYTES:
        raise ConfigError(
            "`metadata` and `runtime-env` exceed 50 kB, more than Ray can pass to a driver",
            "put large values in a file",
        )


def _validate_secret_files(bundle: Bundle, secrets: Secrets) -> None:
    for name in secrets.files:
        if f"{FILES_PREFIX}{bundle.manifest.workdir}{name}" in bundle.entries:
            raise ConfigError(
                f"the secret file {name} is in the bundle too", "choose another `target`"
            )


def _validate_links(config: Config, bundle: Bundle) -> None:
    for name in config.settings.links:
        link_name = os.path.normpath(bundle.manifest.workdir + name)
        link_path = FILES_PREFIX + resolve_links(link_name, bundle.manifest.symlinks)
        for path in bundle.entries:
            if f"{path}/".startswith(f"{link_path}/") and not path.endswith(_PLACEHOLDER_FILES):
                raise ConfigError(
                    f"`links` would hide the bundled file {path.removeprefix('files/')}",
                    f'add "/{name}" to `exclude`, or give the link another name',
                )


def _validate_uv_hook_support(config: Config, bundle: Bundle) -> None:
    features = _list_launcher_features(config, bundle)
    if features:
        origin = config.layers.find_layers("uv-run-runtime-env")[0].origin
        raise ConfigError(
            f"`uv-run-runtime-env` is true ({origin}), so Ray's uv hook starts the workers, "
            f"and it does not support {' and '.join(features)}",
            "leave `uv-run-runtime-env` at false",
        )


def _list_launcher_features(config: Config, bundle: Bundle) -> list[str]:
    """Describe each feature in use that needs rayjob's launcher to start the workers."""
    keys = [key for key in _LAUNCHER_SETTINGS if config.layers.values.get(key)]
    keys += bundle.manifest.launcher_settings
    if bundle.environments:
        keys.append("environments")
    if config.settings.outputs:
        keys.append("outputs")

    features = [f"`{key}`" for key in keys]
    for name, value in config.settings.env.items():
        if "$" in value:
            features.append(f"the `$` in the value of {name}")
    for package in bundle.environment.packages:
        if package.editable and not package.wheel:
            features.append(
                f"{package.name} as an editable package, in a job that was submitted without it"
            )
        elif not package.wheel or package.directory is not None:
            features.append(f"building {package.name}")
    return features


def _warn_about_local_file(config: Config) -> None:
    """Warn about the first argument that is the absolute path of a file on this machine.

    A project file that the command names is bundled, but an absolute path refers to the node.
    """
    link_targets = [f"{target.rstrip('/')}/" for target in config.settings.links.values()]
    node_directories = (*_SYSTEM_DIRECTORIES, *link_targets)
    for arg in config.settings.command[1:]:
        option_value = arg.partition("=")[2]
        for path in (arg, option_value):
            is_local_path = path.startswith("/") and not path.startswith(node_directories)
            if is_local_path and os.path.isfile(path):
                log.warning(
                    "%s is a file on this machine, and is not in the bundle; unless the nodes "
                    "have it too, add --file %s and refer to it as %s",
                    path,
                    path,
                    os.path.basename(path),
                )
                return
