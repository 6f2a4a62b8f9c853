"""Decides which local files are secrets: by the settings, then by name and content."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from rayjob.bundle.blob import Blob
from rayjob.bundle.gitignore import list_tracked_files
from rayjob.config.command import split_command
from rayjob.config.layers import Layer, read_sources
from rayjob.config.loader import Config
from rayjob.config.model import get_source_and_target
from rayjob.config.project import Project, Pyproject, get_script
from rayjob.config.uv_run import parse_uv_run
from rayjob.errors import ConfigError

_CERTAIN_NAMES = r"\.env|id_(rsa|dsa|ecdsa|ed25519)([_-][\w-]*)?|[^/]*\.(p12|pfx|jks|keystore|ppk)"
_PROBABLE_NAMES = "|".join(
    [
        r"\.envrc|\.env[._-](?!(.*[._-])?(example|sample|template|dist)$)[^/]*",
        r"[^/]*\.(env|pem|key|keytab|kubeconfig|tfstate|tfstate\.backup|tfvars)",
        r"[._]netrc|\.(npmrc|yarnrc\.yml|pypirc|git-credentials|pgpass|my\.cnf|htpasswd|dockercfg)",
        r"\.(boto|s3cfg|databrickscfg|vault-token|modal\.toml|comet\.config|secrets?|token)",
        r"kubeconfig|rclone\.conf|credentials|(kaggle|token|auth)\.json",
        r"([^/]*[._-])?(credentials?|secrets?)\.(json|toml|ya?ml|ini|cfg|txt)",
        r"([^/]*[._-])?(passw(or)?d|api[_-]?key|(access|api|auth|hf)[_-]token)\.txt",
        r"(client[_-]secret|service[_-]?account)[^/]*\.json",
        r"\.docker/config\.json|\.dvc/config\.local|\.?huggingface/(token|stored_tokens)",
        r"(\.(ssh|aws|azure|gnupg|kube|oci|ray|secrets)|\.config/(gcloud|gh))/.*",
    ]
)
_CERTAIN_SECRET = re.compile(f"(?:^|/)(?:{_CERTAIN_NAMES})$", re.IGNORECASE)
_POSSIBLE_SECRET = re.compile(f"(?:^|/)(?:{_CERTAIN_NAMES}|{_PROBABLE_NAMES})$", re.IGNORECASE)

# What editors, `patch` and file managers add to the name of a file for its backup.
_BACKUP_NAME = re.compile(
    r"(?i)\.(?P<vim>.+)\.(sw[a-p]|un~)|#(?P<emacs>.+)#"
    r"|(?P<other>.+?)(~|\.~\d+~|[._-](bak|backup|old|orig|save)(\.?\d+)?| copy( \d+)?| \(\d+\))"
)
_SECRETS_DIRECTORY = re.compile(r"(?i)(?:^|/)secrets(?=/)")
_PACKAGE_MARKERS = ("__init__.py", "pyproject.toml", "setup.py")
_SOURCE_SUFFIXES = (".py", ".pyi", ".sh", ".md", ".rst", ".example", ".sample", ".template")

# Matches a key in a PEM file, or in the JSON file of a Google service account.
_PRIVATE_KEY = re.compile(rb'(?m)(^(\xef\xbb\xbf)?|"private_key":\s*")-----BEGIN [\w ]*PRIVATE KEY')
_MAX_KEY_BYTES = 2**16
# These files may quote a key as an example.
_DOCUMENTATION_SUFFIXES = (".pyi", ".md", ".rst")


class SecretDetector:
    """Classifies local files by the settings that declare secrets, then by name and content."""

    def __init__(
        self, config: Config, package_directories: Iterable[Path], exempt_paths: set[str]
    ) -> None:
        """A file in `exempt_paths` is a secret only if it is declared one."""
        self.declared_files = {
            os.path.realpath(path): path.stat()
            for layer in iter_all_layers(config, package_directories)
            for path in iter_declared_secrets(layer)
        }
        self._declared_inodes = {
            (status.st_dev, status.st_ino) for status in self.declared_files.values()
        }
        self._exempt_paths = exempt_paths
        self._root_prefix = f"{config.project.root.directory}/"
        self._list_tracked_files = cache(list_tracked_files)
        self._results: dict[str, bool] = {}

    def is_declared(self, status: os.stat_result) -> bool:
        return (status.st_dev, status.st_ino) in self._declared_inodes

    def is_secret(self, path: str, status: os.stat_result, blob: Blob | None = None) -> bool:
        """Classify the file at `path`. Pass its `blob`, if available, to avoid another read."""
        if path not in self._results:
            self._results[path] = self._classify_file(path, status, blob)
        return self._results[path]

    def _classify_file(self, path: str, status: os.stat_result, blob: Blob | None) -> bool:
        if self.is_declared(status):
            return True
        if path in self._exempt_paths:
            return False
        name = path.removeprefix(self._root_prefix)
        is_probable = self._is_declared_backup(path) or self._is_in_secrets_directory(name)
        if is_probable and not self._is_tracked(path):
            return True
        return looks_like_secret(
            name,
            status.st_size,
            read_content=lambda: (blob or Blob.from_file(path, in_memory=True)).read(),
            is_tracked=lambda: self._is_tracked(path),
        )

    def _is_declared_backup(self, path: str) -> bool:
        if not self.declared_files:
            return False
        original_path = _get_original_path(path)
        return original_path != path and os.path.realpath(original_path) in self.declared_files

    def _is_in_secrets_directory(self, name: str) -> bool:
        """Return whether `name` is a data file below a `secrets` directory that is no package."""
        if "secrets/" not in name.lower() or name.endswith(_SOURCE_SUFFIXES):
            return False
        # A directory that contains the whole workspace does not count.
        name = os.path.relpath(os.path.join(self._root_prefix, name), self._root_prefix)
        for match in _SECRETS_DIRECTORY.finditer(name):
            directory = Path(self._root_prefix, name[: match.end()])
            if not any((directory / marker).exists() for marker in _PACKAGE_MARKERS):
                return True
        return False

    def _is_tracked(self, path: str) -> bool:
        directory, name = os.path.split(path)
        return name in self._list_tracked_files(directory)


def looks_like_secret(
    name: str, size: int, read_content: Callable[[], bytes], is_tracked: Callable[[], bool]
) -> bool:
    """Classify a file by name and content. A merely probable name counts only if untracked."""
    if name.endswith(".py"):
        return False
    if size <= _MAX_KEY_BYTES and not name.endswith(_DOCUMENTATION_SUFFIXES):
        content = read_content()
        if b"PRIVATE KEY" in content and _PRIVATE_KEY.search(content):
            return True
    if not _POSSIBLE_SECRET.search(name):
        original_name = _get_original_path(name)
        is_backup = original_name != name and _POSSIBLE_SECRET.search(original_name) is not None
        return is_backup and not is_tracked()
    if _CERTAIN_SECRET.search(name):
        return True
    if name.endswith(".pem"):
        content = read_content()
        if _PRIVATE_KEY.search(content):
            return True
        if b"BEGIN CERTIFICATE" in content or b"PUBLIC KEY" in content:  # Such as a CA bundle.
            return False
    return not is_tracked()


def _get_original_path(path: str) -> str:
    """Return the path of the file that `path` is a backup of, or else `path`."""
    directory, separator, name = path.rpartition("/")
    match = _BACKUP_NAME.fullmatch(name)
    if not match:
        return path
    original_name = match["vim"] or match["emacs"] or match["other"]
    return _get_original_path(directory + separator + original_name)


def iter_all_layers(config: Config, package_directories: Iterable[Path] = ()) -> Iterator[Layer]:
    """Yield the settings of every job, cluster and local package, any of which may name secrets."""
    yield from config.overrides
    all_sources = [config.sources, config.shared_sources]
    directories = set(package_directories)
    script = get_script(config.optional_project) if config.optional_project else None
    if not script:
        directories.discard(config.directory)
    elif script.enclosing_project:
        all_sources.append(read_sources(script.enclosing_project))
    for directory in directories:
        pyproject = Pyproject.read(directory)
        with suppress(ConfigError):
            all_sources.append(read_sources(Project(pyproject, pyproject)))
    for sources in all_sources:
        stored_layers = (sources.stored_cluster, sources.stored_flags)
        named_layers = (*sources.clusters.values(), *sources.jobs.values())
        for layers in (sources.base, *stored_layers, *named_layers):
            yield from layers


def iter_declared_secrets(layer: Layer) -> Iterator[Path]:
    """Yield the existing files that `layer` declares to be secrets."""
    values = layer.values
    names = [values.get("env-file"), values.get("token-file")]
    names += [get_source_and_target(item)[0] for item in values.get("secret-files", [])]
    entrypoint = values.get("entrypoint", [])
    with suppress(ConfigError):
        argv = split_command(entrypoint) if isinstance(entrypoint, str) else entrypoint
        names += parse_uv_run(argv).env_files
    for name in filter(None, names):
        path = layer.resolve_path(name)
        candidates = path.rglob("*") if os.path.isdir(path) else [path]
        yield from filter(os.path.isfile, candidates)
