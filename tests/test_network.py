"""Proxy environment variables, with `requests` as the oracle. No test opens a connection."""

import pytest
import requests.utils
import urllib3

from rayjob import ConfigError
from rayjob.network import create_pool_manager

HOSTS = ["127.0.0.1", "10.1.2.3", "localhost", "head.ml.example", "ml.example", "example"]
NO_PROXY_VALUES = [
    "",
    "*",
    "127.0.0.0/8",
    "localhost, 10.0.0.0/8",
    "10.1.2.3",
    "10.1.2.9/24",
    "10.0.0.0/33",
    "ml.example",
    ".ml.example",
    "ML.example,",
    "head.ml.example:8265",
    "localhost:1",
]
PROBLEMS_BY_INVALID_PROXY = {
    "socks5://me:hunter2@127.0.0.1:9": "socks5 proxy",
    "http://me:hunter2@127.0.0.1:port": "not a URL",
    "http://": "not a URL",
}


def uses_proxy(url):
    return isinstance(create_pool_manager(url), urllib3.ProxyManager)


@pytest.mark.parametrize("variable", ["NO_PROXY", "no_proxy"])
@pytest.mark.parametrize("no_proxy", NO_PROXY_VALUES)
def test_no_proxy_matches_the_same_hosts_as_in_requests(monkeypatch, variable, no_proxy):
    monkeypatch.setenv("HTTP_PROXY", "http://127.0.0.1:9")
    monkeypatch.setenv(variable, no_proxy)
    for host in HOSTS:
        url = f"http://{host}:8265"
        expected = not requests.utils.should_bypass_proxies(url, no_proxy=None)
        assert uses_proxy(url) is expected, url


@pytest.mark.parametrize("no_proxy", ["::1", "::/64"])
def test_no_proxy_matches_ipv6_addresses(monkeypatch, no_proxy):
    monkeypatch.setenv("ALL_PROXY", "127.0.0.1:9")
    assert uses_proxy("http://[::1]:8265")
    monkeypatch.setenv("NO_PROXY", no_proxy)
    assert not uses_proxy("http://[::1]:8265")


@pytest.mark.parametrize(("proxy", "problem"), PROBLEMS_BY_INVALID_PROXY.items())
def test_invalid_proxy_is_reported_without_its_password(monkeypatch, proxy, problem):
    monkeypatch.setenv("ALL_PROXY", proxy)
    with pytest.raises(ConfigError, match=f"ALL_PROXY .*{problem}") as error:
        create_pool_manager("http://127.0.0.1:8265")
    assert "hunter2" not in str(error.value)


@pytest.mark.parametrize("proxy", PROBLEMS_BY_INVALID_PROXY)
def test_invalid_proxy_is_ignored_for_a_host_that_bypasses_it(monkeypatch, proxy):
    monkeypatch.setenv("ALL_PROXY", proxy)
    monkeypatch.setenv("NO_PROXY", "127.0.0.0/8")
    assert not uses_proxy("http://127.0.0.1:8265")
