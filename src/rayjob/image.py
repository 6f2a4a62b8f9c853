"""Writes a build context for an image that has a job's locked packages, and none of its code."""

import json
import re
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from rayjob.bundle.blob import Blob
from rayjob.bundle.builder import build_bundle
from rayjob.bundle.files.known_secrets import is_distinctive
from rayjob.bundle.files.redaction import redact_settings
from rayjob.bundle.model import Bundle
from rayjob.bundle.target import Target
from rayjob.cache import compute_digest
from rayjob.cluster.python_support import find_project_python
from rayjob.config.loader import Config, Request, load_config
from rayjob.errors import ConfigError
from rayjob.job.plan import create_base_spec, create_id_prefix
from rayjob.job.uploads import get_launcher_files
from rayjob.protocol import codec
from rayjob.protocol.environment import Environment
from rayjob.protocol.filesystem import write_atomically
from rayjob.protocol.spec import (
    IMAGE_PACKAGES_DIRECTORY,
    MAIN_ENVIRONMENT,
    SPEC_FILE,
    EnvironmentRef,
    Spec,
)

_DOCKERFILE = "Dockerfile"
_CONTEXT_DIRECTORY = "rayjob-context"
_LAUNCHER_FILE = "launcher.zip"
# A Dockerfile has no quoting for FROM, so only the characters of an image reference may occur.
_IMAGE_REFERENCE = re.compile(r"[A-Za-z0-9][\w.:/@-]*", re.ASCII)
_BUILD_SCRIPT_TEMPLATE = """\
# Run by the Dockerfile, with this directory and the output directory as arguments.
if __name__ == "__main__":
    import sys

    sys.path[0] += "/{launcher}"
    from rayjob_node.node.install.image.build import main

    main(python_version="{python_version}")
"""
_DOCKERFILE_HEADER = (
    "# Written by `rayjob image`, checksum {}. Change the base, and not this file.\n"
)
_DOCKERFILE_TEMPLATE = """
# Only the installed packages leave this stage: no argument, download or build input does.
FROM {base} AS packages
ARG UV_DEFAULT_INDEX
COPY {context}/ /var/rayjob/context/
RUN {command}

FROM {base}
COPY --from=packages /tmp/rayjob-packages/ {destination}/
"""
_BUILD_COMMAND = (
    'exec "$(command -v python || command -v python3 || echo python)" '
    "/var/rayjob/context/build.py /var/rayjob/context /tmp/rayjob-packages"
)


def write_build_context(request: Request, base: str, output_directory: Path) -> str:
    """Write the Dockerfile and its files to `output_directory`, and return the image's tag."""
    if not _IMAGE_REFERENCE.fullmatch(base):
        raise ConfigError(
            f"--base is {base!r}, which is not the name of an image",
            "write it as for `docker pull`, such as rayproject/ray:2.61.0-py312",
        )
    _check_replaceable(output_directory)
    config = load_config(request)
    config.check_required_version()
    python_version = config.settings.python_version or find_project_python(config).version
    minor_version = Target(python=python_version).python_minor_version
    target = Target(python=minor_version).merge_settings(config.settings)
    bundle = build_bundle(config, target)
    files = _create_context_files(config, bundle, target)
    dockerfile = _render_dockerfile(base)
    _write_files(output_directory, dockerfile, files)

    digest = compute_digest(dockerfile, {path: blob.sha256 for path, blob in files.items()})
    prefix = create_id_prefix(bundle.manifest.name, None).lower().rstrip("-")
    return f"{prefix}-{digest[:12]}"


def _render_dockerfile(base: str) -> str:
    body = _DOCKERFILE_TEMPLATE.format(
        base=base,
        context=_CONTEXT_DIRECTORY,
        command=json.dumps(["sh", "-c", _BUILD_COMMAND]),
        destination=IMAGE_PACKAGES_DIRECTORY,
    )
    return _add_header(body)


def _add_header(body: str) -> str:
    return _DOCKERFILE_HEADER.format(compute_digest(body)[:8]) + body


def _create_context_files(config: Config, bundle: Bundle, target: Target) -> dict[str, Blob]:
    (launcher,) = (data for path, data in get_launcher_files().items() if path.endswith(".zip"))
    script = _BUILD_SCRIPT_TEMPLATE.format(launcher=_LAUNCHER_FILE, python_version=target.python)
    contents = {_LAUNCHER_FILE: launcher, "build.py": script.encode()}
    files: dict[str, Blob] = {}
    references = {}
    has_source_builds = False
    for name, original in {MAIN_ENVIRONMENT: bundle.environment, **bundle.environments}.items():
        environment = _select_image_packages(original, bundle.manifest.name, target)
        if _list_source_builds(environment, target):
            has_source_builds = True
        else:
            environment = replace(environment, build_pins=(), build_wheels=())
        files |= {path: bundle.entries[path] for path in environment.bundle_paths}
        data = codec.dumps(environment)
        references[name] = EnvironmentRef(Blob.from_bytes(data).sha256)
        contents[references[name].path] = data

    spec = replace(
        _create_build_spec(config) if has_source_builds else Spec(nonce=""),
        project_name=bundle.manifest.name,
        ray_version=bundle.manifest.ray_version,
        environments=references,
    )
    contents[SPEC_FILE] = codec.dumps(spec)
    return files | {path: Blob.from_bytes(data) for path, data in contents.items()}


def _select_image_packages(
    environment: Environment, project_name: str, target: Target
) -> Environment:
    """Return `environment` without the packages that jobs bring, or that nodes have or build."""
    excluded_names = {"ray", *environment.cluster_wheel_names}
    excluded_names.update(
        name
        for name in _list_source_builds(environment, target)
        if not environment.can_build_in_image(name, project_name)
    )
    return replace(
        environment,
        pins=tuple(pin for pin in environment.pins if pin.name not in excluded_names),
        packages=tuple(
            package
            for package in environment.packages
            if package.git_source and package.name not in excluded_names
        ),
        cluster_wheels=(),
    )


def _list_source_builds(environment: Environment, target: Target) -> set[str]:
    """Return the names of the pins and git packages that `target` builds from source."""
    names = {package.name for package in environment.packages if package.git_source}
    for node in target.nodes:
        for pin in filter(node.requires_package, environment.pins):
            file = node.select_installed_file(pin, environment)
            if file and not file.is_wheel:
                names.add(pin.name)
    return names


def _create_build_spec(config: Config) -> Spec:
    """Return a spec with the job's environment variables, which a source build may depend on."""
    spec = create_base_spec(config.settings, nonce="")
    for name, value in {**spec.expanding_env, **spec.env}.items():
        setting = {"env": {name: value}}
        if redact_settings(setting) != setting or is_distinctive(name, value):
            raise ConfigError(
                f"{name} in `env` looks like a credential, and `env` is in the build context, "
                "as source builds may depend on it",
                f"move {name} to `secrets`",
            )
    return Spec(nonce="", env=spec.env, expanding_env=spec.expanding_env)


def _check_replaceable(directory: Path) -> None:
    """Raise ConfigError if writing to `directory` would replace what rayjob did not write."""
    dockerfile, context = directory / _DOCKERFILE, directory / _CONTEXT_DIRECTORY
    text = dockerfile.read_text("utf-8", "replace") if dockerfile.is_file() else ""
    is_original = {
        directory: directory.is_dir(),
        dockerfile: text == _add_header(text.partition("\n")[2]),
        context: (context / _LAUNCHER_FILE).exists(),
    }
    for path in is_original:
        if path.exists() and not is_original[path]:
            raise ConfigError(
                f"{path} exists, and was edited or not written by `rayjob image`",
                "move it, or give another directory to --out-dir",
            )


def _write_files(directory: Path, dockerfile: str, files: Mapping[str, Blob]) -> None:
    """Replace the Dockerfile and the context in `directory`. Its other files remain."""
    # Without this file, every job would include the context.
    files = {**files, ".gitignore": Blob.from_bytes(b"*\n")}
    directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=directory) as name:
        context = Path(name, "new")
        for relative_path, blob in files.items():
            path = context / relative_path
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("wb") as file:
                file.writelines(blob.iter_chunks())
        # The build runs as the base image's user, and the copied files belong to root.
        for path in [context, *context.rglob("*")]:
            path.chmod(0o755 if path.is_dir() else 0o644)
        if (directory / _CONTEXT_DIRECTORY).exists():
            (directory / _CONTEXT_DIRECTORY).rename(Path(name, "old"))
        context.rename(directory / _CONTEXT_DIRECTORY)
    write_atomically(directory / _DOCKERFILE, dockerfile.encode(), mode=0o644)
