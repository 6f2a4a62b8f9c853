"""Reuses the default index's responses for the builds that run in pytest's own process.

Each new project resolves uv there and probes one of its files, which is most of a small build.
"""

import os

from rayjob.bundle.lock import downloads, vendoring


def memoize_default_index(monkeypatch):
    """Memoize those two calls, for projects that configure no index, by all of their inputs."""
    resolve_installer, is_url_public = vendoring.resolve_installer, downloads.is_url_public
    results = {}

    def get_result(uv_config, arguments, compute_result):
        if uv_config.named_indexes or uv_config.indexes or uv_config.settings.get("find-links"):
            return compute_result()
        variables = frozenset(item for item in os.environ.items() if "PYTEST" not in item[0])
        key = (uv_config.cache_key, variables, arguments)
        if not results.get(key):
            results[key] = compute_result()
        return results[key]

    def get_installer(uv_config, required):
        return get_result(uv_config, required, lambda: resolve_installer(uv_config, required))

    def probe_url(url, uv_config, is_default, is_file):
        def send_probe():
            return is_url_public(url, uv_config, is_default, is_file)

        if "//127.0.0.1" in url or "//localhost" in url:
            return send_probe()
        return get_result(uv_config, (url, is_default, is_file), send_probe)

    monkeypatch.setattr(vendoring, "resolve_installer", get_installer)
    monkeypatch.setattr(downloads, "is_url_public", probe_url)
