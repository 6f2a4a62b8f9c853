"""Decides which of the project's indexes the nodes can use for build requirements."""

from collections.abc import Collection
from dataclasses import dataclass

from rayjob.bundle.credentials import is_private_url, iter_authorizations
from rayjob.bundle.lock.model import LockedEnvironment
from rayjob.bundle.uv_config import TomlTable, UvConfig, normalize_index_url
from rayjob.config.readers import read_toml

_RESOLVER_KEYS = ("exclude-newer", "exclude-newer-package", "index-strategy", "prerelease")
_INDEX_KEYS = ("name", "url", "default", "format", "exclude-newer", "ignore-error-codes")


@dataclass(frozen=True)
class NodeIndexes:
    """The project's indexes, as far as the nodes can use them."""

    settings: TomlTable
    """uv's index and resolver settings for the nodes."""
    vendored_urls: Collection[str]
    """The non-default indexes that a vendored pin came from. The nodes may not reach them."""

    @property
    def is_search_allowed(self) -> bool:
        """Whether a search on a node finds what a search by the project would."""
        return not self.settings.get("no-index")

    def is_vendored(self, url: str) -> bool:
        return normalize_index_url(url) in self.vendored_urls


def select_node_indexes(locked: LockedEnvironment, has_reserved_names: bool) -> NodeIndexes:
    """Give the nodes all of the project's indexes, or none if they cannot search one of them.

    With only some, a node would take a public package that has the name of a private one.
    `has_reserved_names` is true if some build requirements have a source other than those indexes.
    """
    uv_config = locked.build_context.uv_config
    links = uv_config.settings.get("find-links", [])
    flat_indexes = [{"url": url, "format": "flat"} for url in links]
    searched_indexes = [*flat_indexes, *uv_config.indexes]
    registries = _read_vendored_registries(locked)
    vendored_urls = {url for url in registries if not uv_config.is_default_index(url)}

    # The bundle's build index comes first, and only this strategy then ignores the later ones.
    strategy = uv_config.settings.get("index-strategy", "first-index")
    can_reserve_names = strategy == "first-index" and not links
    is_search_allowed = (
        not (locked.vendored or uv_config.settings.get("no-index"))
        and (can_reserve_names or not has_reserved_names)
        and not any(
            normalize_index_url(index["url"]) in vendored_urls for index in searched_indexes
        )
        and not any(_is_private(index, uv_config) for index in searched_indexes)
    )
    settings = _get_search_settings(uv_config) if is_search_allowed else {"no-index": True}
    return NodeIndexes(settings, vendored_urls)


def _is_private(index: TomlTable, uv_config: UvConfig) -> bool:
    from rayjob.bundle.lock.downloads import is_url_public

    url = index["url"]
    # Some servers hide a private package with a 404, after which uv tries the next index.
    if is_private_url(url, is_index=True) or any(iter_authorizations(url, uv_config)):
        return True
    is_default = uv_config.is_default_index(url)
    if index.get("format") != "flat":
        # Any project name works, because a 404 also shows that no login is required.
        url = f"{url.rstrip('/')}/setuptools/"
    return not is_url_public(url, uv_config, is_default, is_file=False)


def _read_vendored_registries(locked: LockedEnvironment) -> set[str]:
    """Return the indexes of the vendored pins, which only the lock still records."""
    lock_path = locked.build_context.uv_config.project.lock_path
    names = {pin.name for pin in locked.environment.pins if any(file.path for file in pin.files)}
    if not names or not lock_path.exists():
        return set()
    return {
        normalize_index_url(package["source"].get("registry", ""))
        for package in read_toml(lock_path).get("package", [])
        if package["name"] in names
    }


def _get_search_settings(uv_config: UvConfig) -> TomlTable:
    settings = _select_keys(uv_config.settings, (*_RESOLVER_KEYS, "find-links"))
    if uv_config.indexes:
        settings["index"] = [_select_keys(index, _INDEX_KEYS) for index in uv_config.indexes]
    return settings


def _select_keys(table: TomlTable, keys: tuple[str, ...]) -> TomlTable:
    return {key: table[key] for key in keys if key in table}
