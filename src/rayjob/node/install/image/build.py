"""Runs in the image's build: installs the environments of a context from `rayjob image`."""

from __future__ import annotations

import compileall
import math
import os
import shutil
import stat
import sys
import sysconfig
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Collection, Mapping
from functools import cached_property
from importlib.metadata import PathDistribution
from pathlib import Path
from py_compile import PycInvalidationMode

from packaging.utils import canonicalize_name

from ....protocol import codec
from ....protocol.environment import Environment
from ....protocol.filesystem import hash_file
from ....protocol.markers import MarkerEnvironment
from ....protocol.spec import EnvironmentRef
from ....protocol.wheels import restore_shebang
from ... import cache
from ...context import JobContext
from ...errors import SetupError
from ...uploads import UploadedFile, Uploads
from .. import dependencies
from ..env_vars import apply_env_vars
from ..environment import get_ray_version
from ..node_config import apply_node_config
from ..plan import create_plan
from ..uv import get_pinned_uv
from . import index
from .index import ImageEnvironment, ImageIndex, ImagePackage, PackageId


def main(python_version: str) -> None:
    """Install the context in the first argument into the directory in the second."""
    context_directory, output_directory = map(Path, sys.argv[1:])
    with tempfile.TemporaryDirectory() as cache_directory:
        os.environ.update(RAYJOB_NODE_CACHE=cache_directory, RAYJOB_WORK_DIR=cache_directory)
        # The base may have been prepared too. Nothing is taken from it.
        os.environ["RAYJOB_IMAGE_DIR"] = cache_directory
        job = JobContext(context_directory, context_directory.name, gcs_address="")
        job.uploads = _ContextFiles(context_directory)
        job.node_name = "the image"
        try:
            _check_base(job.spec.ray_version, python_version)
            cache.register_job(job)
            with apply_env_vars(job.public_env):
                _fill_directory(job, output_directory)
        except SetupError as error:
            sys.exit(f"rayjob: {error}")


class _ContextFiles(Uploads):
    """The files of a build context, which have their paths in the bundle."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory

    @cached_property
    def files(self) -> dict[str, UploadedFile]:
        return {
            os.path.relpath(path, self._directory): UploadedFile(
                hash_file(path).hexdigest(), 0o644, (path,)
            )
            for path in index.iter_files(str(self._directory))
        }


def _check_base(ray_version: str | None, python_version: str) -> None:
    """Raise SetupError unless this image has the versions that the packages were selected for."""
    base_ray = get_ray_version()
    if base_ray is None:
        raise SetupError(f"the base image's {sys.executable} has no Ray", "use a base that has Ray")
    base_python = sysconfig.get_python_version()
    if (ray_version or base_ray, python_version) != (base_ray, base_python):
        raise SetupError(
            f"the packages were selected for Ray {ray_version or base_ray} on Python "
            f"{python_version}, and the base has Ray {base_ray} on Python {base_python}",
            f"run `rayjob image` with `--ray-version {base_ray} --python-version {base_python}`",
        )


def _fill_directory(job: JobContext, directory: Path) -> None:
    references = {reference.digest: reference for reference in job.spec.environments.values()}
    environments = tuple(
        _install_environment(job, reference, directory / index.ENVIRONMENTS_DIRECTORY)
        for reference in references.values()
    )
    image_index = ImageIndex(job.spec.project_name, index.get_python_abi(), environments)
    image = index.PreparedImage(directory, image_index, math.inf)
    for reference in references.values():
        _add_uv(job, dependencies.read_environment(job, reference), image)
    (directory / index.INDEX_FILE).write_bytes(codec.dumps(image_index))
    _make_public(directory)


def _install_environment(
    job: JobContext, reference: EnvironmentRef, parent: Path
) -> ImageEnvironment:
    venv = parent / reference.digest[:16]
    environment = dependencies.read_environment(job, reference)
    plan = create_plan(job, environment)
    dependencies.create_venv(venv)
    dependencies.install_packages(job, environment, plan, job.public_env, venv)

    site_packages = dependencies.get_site_packages(venv)
    # Each job takes the node's Ray. It is linked, not copied, if a package has added to `ray/`.
    if not (site_packages / "ray/__init__.py").is_symlink():
        shutil.rmtree(site_packages / "ray", ignore_errors=True)
    for script in map(Path, index.iter_files(f"{venv}/bin")):
        _remove_interpreter_path(script, venv)
    # Builders may change the times of files, so the bytecode is validated by its source's hash.
    mode = PycInvalidationMode.CHECKED_HASH
    with apply_env_vars({"PYTHONWARNINGS": "ignore"}), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # As pip and uv do. The workers inherit one or the other.
        compileall.compile_dir(site_packages, quiet=2, workers=0, invalidation_mode=mode)

    checksum = index.compute_checksum(index.iter_files(str(venv)), math.inf)
    return ImageEnvironment(venv.name, checksum, _index_packages(venv, plan.package_ids))


def _remove_interpreter_path(script: Path, venv: Path) -> None:
    original = script.read_bytes()
    content = restore_shebang(original, venv / "bin/python")
    if content != original:
        script.unlink()  # It may be a hard link into uv's cache.
        script.write_bytes(content)
        script.chmod(0o755)


def _index_packages(venv: Path, ids: Collection[PackageId]) -> tuple[ImagePackage, ...]:
    dist_infos: dict[str, Path] = {
        canonicalize_name(PathDistribution(path).metadata["Name"]): path
        for path in dependencies.get_site_packages(venv).glob("*.dist-info")
    }
    records = {each.name: index.read_record(dist_infos[each.name]) for each in ids}
    overlapping_names = _find_overlaps(records)
    return tuple(
        ImagePackage(
            id=each,
            dist_info=str(dist_infos[each.name].relative_to(venv)),
            checksum=index.compute_checksum(records[each.name], math.inf),
            overlapping_names=tuple(sorted(overlapping_names[each.name] - {each.name})),
        )
        for each in sorted(ids, key=lambda each: each.name)
    )


def _find_overlaps(records: Mapping[str, Mapping[str, str]]) -> Mapping[str, set[str]]:
    """Return, by package, all the packages that list one of its paths, if their hashes differ."""
    hashes_by_path: dict[str, dict[str, str]] = defaultdict(dict)
    for name, record in records.items():
        for path, recorded_hash in record.items():
            hashes_by_path[path][name] = recorded_hash
    overlapping_names: dict[str, set[str]] = defaultdict(set)
    for hashes in hashes_by_path.values():
        if len(set(hashes.values())) > 1:
            for name in hashes:
                overlapping_names[name].update(hashes)
    return overlapping_names


def _add_uv(job: JobContext, environment: Environment, image: index.PreparedImage) -> None:
    """Add the pinned uv, with which jobs install the project's own packages."""
    pin = environment.installer
    wheel = pin and MarkerEnvironment.from_current_interpreter().select_file(pin)
    if wheel:
        with apply_node_config(environment):
            shutil.copy(get_pinned_uv(job, pin), image.get_uv_path(wheel))


def _make_public(directory: Path) -> None:
    """Let every user read the files, whatever the umask and the modes in the wheels."""
    for parent, _, names in os.walk(directory):
        os.chmod(parent, 0o755)
        for name in names:
            mode = os.lstat(f"{parent}/{name}").st_mode
            public_mode = mode & stat.S_IRWXU | (0o055 if mode & stat.S_IXUSR else 0o044)
            if stat.S_ISREG(mode) and stat.S_IMODE(mode) != public_mode:
                os.chmod(f"{parent}/{name}", public_mode)
