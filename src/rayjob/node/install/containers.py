"""Container images, with podman or Docker: pulls a job's image, and runs its processes in it."""

from __future__ import annotations

import os
import platform
import pwd
import re
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Annotated

from ...protocol import codec
from ...protocol.codec import Key
from ...protocol.filesystem import write_atomically
from ...protocol.spec import LAUNCHER_DIRECTORY, Image
from .. import ray_internals, secrets
from ..boot import gpu_guard
from ..context import ENV_PLACEHOLDER, JobContext
from ..errors import SetupError, TransientSetupError, decode_setup_error, log_message
from ..locks import hold_lock
from .environment import get_ray_version
from .runner import NO_TIMEOUT, SetupCommandError, run_setup_command

IMAGE_ENV_VAR = "RAYJOB_IMAGE"
"""Gives other nodes the ID and the digests of the driver's image, separated by spaces."""

_ENGINES = ("podman", "docker")
_GPU_DEVICE = "/dev/nvidiactl"
_INSPECT_TIMEOUT_SECONDS = 10
# With this margin, the launcher in the container times out first, and reports the cause.
_TIMEOUT_MARGIN_SECONDS = 30
_EXEC_PYTHON = 'exec "$(command -v python || command -v python3 || echo python)" "$@"'
_NEVER_FORWARDED = re.compile(r"PATH|HOME|(OLD)?PWD|SHLVL|_|HOSTNAME|LC_CTYPE|VIRTUAL_ENV")
_ALWAYS_FORWARDED = re.compile(r"RAY.*|.*_VISIBLE_DEVICES|(?i:\w+_proxy)|(UV|PIP)_\w*INDEX\w*")


@dataclass(frozen=True)
class LocalImage:
    """An image in the storage of a container engine on this node."""

    engine: Annotated[str, Key("engine")]
    id: Annotated[str, Key("id")]
    digests: Annotated[tuple[str, ...], Key("digests")] = ()
    gpu_options: Annotated[tuple[str, ...], Key("gpu_options")] = ()
    gpu_error: Annotated[str, Key("gpu_error")] = ""
    """Why the engine cannot pass this node's GPUs to a container, if it cannot."""


def get_job_image(job: JobContext) -> LocalImage:
    """Return the job's image. It is resolved once, so moving its tag does not affect the job."""
    assert job.spec.image
    with hold_lock(job.state.image_lock):
        if not job.state.image_file.exists():
            driver_references = os.environ.get(IMAGE_ENV_VAR, "").split()
            local_image = resolve_image(job.spec.image, driver_references, job.spec.setup_timeout)
            local_image = _probe_gpus(job, local_image)
            write_atomically(job.state.image_file, codec.dumps(local_image))
    return codec.loads(LocalImage, job.state.image_file.read_bytes())


def check_driver_gpu(job: JobContext, image: LocalImage) -> None:
    """Raise SetupError if the driver has reserved a GPU that its container would not get."""
    assert job.spec.image
    if job.spec.image.driver_has_gpu and image.gpu_error:
        raise SetupError(image.gpu_error, gpu_guard.FIX)


def resolve_image(image: Image, driver_references: Sequence[str], timeout: float) -> LocalImage:
    """Find `image` on this node, and pull it if it is missing or may be outdated.

    `driver_references` is the ID of the driver's image and then its digests, or is empty on the
    driver's node. If it is not empty, only that image is accepted.
    """
    installed_engines = list(filter(shutil.which, _ENGINES))
    engines = _select_engines(image.engine, installed_engines)
    references = driver_references or [image.name]
    local_image = _find_image(references, engines)
    if local_image and (driver_references or not _may_be_outdated(image.name, local_image)):
        return local_image

    engine = local_image.engine if local_image else engines[0]
    driver_digests = driver_references[1:]
    reference = next(filter(_is_registry_digest, driver_digests), image.name)
    try:
        _pull_image(engine, reference, timeout)
    except SetupCommandError:
        if not local_image:
            other_engines = [other for other in installed_engines if other not in engines]
            _check_other_engines(image.name, engine, other_engines)
        # If the node has another image with this name, the error below is more helpful.
        if not driver_references or not _find_image([image.name], engines):
            raise

    local_image = _find_image(references, engines)
    if local_image is None:
        raise SetupError(
            f"{image.name} is a different image on this node than on the driver's",
            "push it to a registry, or load the same one on every node",
        )
    return local_image


def run_launcher_in_image(
    job: JobContext, environment_name: str, mode: str = "--install-in-image"
) -> None:
    """Run the launcher in the job's image, and raise any failure that it reports."""
    assert job.spec.image
    local_image = get_job_image(job)
    # Only the host can fetch uploads from Ray.
    secrets.load_secrets(job)
    job.uploads.directories  # noqa: B018

    node_versions = [get_ray_version() or "", platform.python_version()]
    arguments = get_launcher_argv(job, mode, environment_name, local_image.id, *node_versions)
    failure_file = job.state.get_image_failure_file(environment_name)
    failure_file.unlink(missing_ok=True)
    timeout = job.spec.setup_timeout
    try:
        run_setup_command(
            build_run_argv(job, local_image, arguments),
            f"preparing {job.spec.image.name}",
            timeout + _TIMEOUT_MARGIN_SECONDS if timeout > 0 else NO_TIMEOUT,
            "the image needs `sh` and `python` on its PATH; check `container-options` too",
        )
    except SetupCommandError:
        if failure_file.exists():
            raise decode_setup_error(failure_file.read_bytes()) from None
        raise


def get_launcher_argv(job: JobContext, mode: str, *arguments: str) -> list[str]:
    """Return the arguments with which the image's `sh` runs the launcher in `mode`."""
    launcher = str(job.ray_working_dir / LAUNCHER_DIRECTORY)
    python_arguments = ["-E", launcher, mode, job.state_name, job.gcs_address, *arguments]
    return ["-c", _EXEC_PYTHON, "sh", *python_arguments]


def check_image_versions(job: JobContext, node_ray: str, node_python: str) -> None:
    """Check, from inside the image, that its Ray and Python versions are those of the node."""
    assert job.spec.image
    image_ray = get_ray_version()
    image_python = platform.python_version()
    # From 2.52, Ray can be configured to compare only Python's major and minor versions.
    match_level = job.get_setting("RAY_DEFAULT_PYTHON_VERSION_MATCH_LEVEL")
    part_count = 2 if match_level == "minor" else 3
    is_same_python = image_python.split(".")[:part_count] == node_python.split(".")[:part_count]
    if image_ray != node_ray or not is_same_python:
        raise SetupError(
            f"the image {job.spec.image.name} has Ray {image_ray or '(none)'} on Python "
            f"{image_python}, and the node has Ray {node_ray} on Python {node_python}",
            "build the image with the node's Ray and Python",
        )


def build_run_argv(
    job: JobContext,
    local_image: LocalImage,
    arguments: Sequence[str],
    env: Mapping[str, str] | None = None,
    deferred_env_names: Sequence[str] = (),
    flags: Sequence[str] = (),
) -> list[str]:
    """Return the command that runs `sh ARGUMENTS` in `local_image`, with extra engine `flags`.

    The caller must run it with `env`, which defaults to `os.environ`. The variables in
    `deferred_env_names` get a placeholder, which the start script replaces.
    """
    assert job.spec.image
    home_directory = job.container_home_directory
    for directory in (job.work_directory, home_directory):
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    default_token_path = os.path.expanduser(ray_internals.DEFAULT_TOKEN_PATH)
    token_path = os.environ.get("RAY_AUTH_TOKEN_PATH") or default_token_path
    cwd = os.getcwd()
    container_cwd = cwd if ray_internals.is_unpacked_by_ray(cwd) else job.ray_working_dir

    argv = [local_image.engine, "run", "--rm", "--network=host", "--pid=host", "--ipc=host", *flags]
    argv += [f"--user={os.getuid()}:{os.getgid()}", f"--label=rayjob={job.spec.nonce}"]
    argv += [*_get_engine_options(local_image.engine), *local_image.gpu_options]
    if local_image.gpu_error:
        argv += ["--env", f"{gpu_guard.ERROR_VARIABLE}={local_image.gpu_error}"]
    argv += _get_volume_options(job, token_path)
    for variable in [
        *_get_user_variables(str(home_directory), token_path),
        *_get_job_variables(job, env or os.environ, deferred_env_names),
    ]:
        argv += ["--env", variable]
    argv += [f"--workdir={container_cwd}", *job.spec.image.options]
    return [*argv, "--entrypoint=sh", local_image.id, *arguments]


def remove_container_on_exit(local_image: LocalImage, container_name: str) -> None:
    """Start a shell that removes the container when this process exits, for any reason.

    Ray stops a job by sending SIGKILL to all its descendants, which leaves a container running.
    """
    # The writer is never closed, so the shell reads end-of-file when this process exits.
    exit_reader, _exit_writer = os.pipe()
    script = 'exec 3<&0; (read -r _ <&3; "$0" kill "$1"; "$0" rm --force "$1") >/dev/null 2>&1 &'
    argv = ["sh", "-c", script, local_image.engine, container_name]
    subprocess.run(argv, stdin=exit_reader, start_new_session=True)


def _select_engines(requested_engine: str | None, installed_engines: list[str]) -> list[str]:
    """Return the engines that the job may use, in order of preference."""
    if not installed_engines:
        fix = "install it"
    elif requested_engine and requested_engine not in installed_engines:
        fix = f"remove `container-engine`: the node has {installed_engines[0]}"
    else:
        return [requested_engine] if requested_engine else installed_engines
    required = requested_engine or "podman or docker"
    raise SetupError(f"`image` needs {required}, which is not on the node's PATH", fix)


def _find_image(references: Sequence[str], engines: Sequence[str]) -> LocalImage | None:
    for reference in references:
        for engine in engines:
            local_image = _inspect_image(engine, reference)
            if local_image:
                return local_image
    return None


def _inspect_image(engine: str, reference: str) -> LocalImage | None:
    format_option = "--format={{.Id}}{{range .RepoDigests}} {{.}}{{end}}"
    argv = [engine, "image", "inspect", format_option, reference]
    try:
        result = subprocess.run(
            argv, capture_output=True, text=True, timeout=_INSPECT_TIMEOUT_SECONDS
        )
    except subprocess.TimeoutExpired:
        log_message(f"`{engine} image inspect` timed out after {_INSPECT_TIMEOUT_SECONDS} s")
        return None
    fields = result.stdout.split()
    if not fields:
        return None
    image_id, *digests = fields
    return LocalImage(engine, image_id.removeprefix("sha256:"), tuple(digests))


def _may_be_outdated(name: str, local_image: LocalImage) -> bool:
    """Return whether to pull again: as in Kubernetes, for `latest`, unless it was built locally."""
    tag = name.rpartition("/")[2].partition(":")[2]
    return tag in ("", "latest") and any(map(_is_registry_digest, local_image.digests))


def _is_registry_digest(digest: str) -> bool:
    return not digest.startswith("localhost/")


def _pull_image(engine: str, reference: str, timeout: float) -> None:
    log_message(f"pulling {reference} with {engine}")
    run_setup_command(
        [engine, "pull", reference],
        f"pulling the image {reference}",
        # Docker downloads in its daemon, whose progress is not visible. It has its own timeouts.
        timeout if engine == "podman" else NO_TIMEOUT,
        f"check the name, and that `{engine} pull` works on the node as Ray's user",
    )


def _check_other_engines(name: str, engine: str, other_engines: Sequence[str]) -> None:
    """Raise SetupError if the image that `engine` lacks is available in one of `other_engines`."""
    local_image = _find_image([name], other_engines)
    if local_image:
        raise SetupError(
            f"{engine} does not have the image {name}, but {local_image.engine} does",
            f'set `container-engine = "{local_image.engine}"`',
        ) from None


def _get_engine_options(engine: str) -> list[str]:
    options = []
    if engine == "podman":
        options.append("--cgroup-manager=cgroupfs")
        if os.getuid() != 0:
            options.append("--userns=keep-id")
    return options


def _probe_gpus(job: JobContext, image: LocalImage) -> LocalImage:
    """Return `image` with the options that pass in this node's GPUs, or with the engine's error.

    Ray assigns GPUs to a worker after it has started, so every container gets all of them.
    """
    assert job.spec.image
    if not os.path.exists(_GPU_DEVICE) and not shutil.which("nvidia-smi"):
        return image
    option = "--device=nvidia.com/gpu=all" if image.engine == "podman" else "--gpus=all"
    argv = [image.engine, "run", "--rm", "--network=host", *_get_engine_options(image.engine)]

    def run_script(options: Sequence[str], script: str) -> subprocess.CompletedProcess[str]:
        command = [*argv, *options, "--entrypoint=sh", image.id, "-c", script]
        timeout = job.spec.setup_timeout if job.spec.setup_timeout > 0 else None
        try:
            return subprocess.run(
                command, input="", capture_output=True, text=True, timeout=timeout
            )
        except subprocess.TimeoutExpired:
            raise TransientSetupError(
                f"`{image.engine} run` did not finish a test of the GPUs within {timeout:g} s",
                "check the engine on the node, or raise `setup-timeout`",
            ) from None

    result = run_script([option], ":")
    if result.returncode == 0:
        return replace(image, gpu_options=(option,))
    # `container-options`, or a hook of the engine, may pass them in by other means.
    if run_script(job.spec.image.options, f"[ -e {_GPU_DEVICE} ]").returncode == 0:
        return image
    return replace(
        image,
        gpu_error=f"`{image.engine} run {option}` cannot pass the GPUs of {job.node_name} to a "
        f"container: {' '.join(result.stderr.split())}",
    )


def _get_volume_options(job: JobContext, token_path: str) -> list[str]:
    """Return options that mount the host paths which the job needs, each at the same path."""
    directories = (job.session_directory.parent, job.cache_directory, job.work_directory)
    writable_paths = [*map(str, directories), *job.spec.links.values()]
    read_only_paths = [token_path]
    for reference in job.spec.environments.values():
        read_only_paths += reference.cluster_wheels
    options = []
    for paths, suffix in ((writable_paths, ""), (read_only_paths, ":ro")):
        for path in filter(os.path.exists, dict.fromkeys(paths)):
            options.append(f"--volume={path}:{path}{suffix}")
    return options


def _get_user_variables(home_directory: str, token_path: str) -> list[str]:
    """Return the `--env` values that describe Ray's user, who may not exist in the image."""
    variables = [f"HOME={home_directory}"]
    with suppress(KeyError):
        variables.append(f"USER={pwd.getpwuid(os.getuid()).pw_name}")
    if os.path.exists(token_path):
        variables.append(f"RAY_AUTH_TOKEN_PATH={token_path}")
    return variables


def _get_job_variables(
    job: JobContext, env: Mapping[str, str], deferred_names: Sequence[str]
) -> list[str]:
    """Return the `--env` values for `env`. They are bare names, so `ps` shows no values."""
    node_env = ray_internals.read_raylet_file("environ")
    node_secret_names = {name.rstrip("?") for name in job.spec.node_secrets}
    variables = []
    for name, value in sorted(env.items()):
        if _NEVER_FORWARDED.fullmatch(name) or name in deferred_names:
            continue
        # A value that the raylet also has describes the host, and not the job.
        is_from_job = node_env.get(name) != value
        if is_from_job or name in node_secret_names or _ALWAYS_FORWARDED.fullmatch(name):
            variables.append(name)
    for name in deferred_names:
        # The engine needs a PATH on which it finds `sh`.
        prefix = "/usr/bin:/bin:" if name == "PATH" else ""
        variables.append(f"{name}={prefix}{ENV_PLACEHOLDER}")
    return variables
