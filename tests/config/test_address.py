"""Parsing of dashboard addresses."""

import pytest

from rayjob import ConfigError
from rayjob.config.address import normalize_address, parse_dashboard_url


@pytest.mark.parametrize(
    ("address", "expected"),
    [
        ("head", "http://head:8265"),
        (" head ", "http://head:8265"),
        ("head:8266", "http://head:8266"),
        ("head/ray/", "http://head:8265/ray"),
        ("[::1]", "http://[::1]:8265"),
        ("http://head", "http://head"),
        ("HTTP://head:8265/", "http://head:8265"),
        ("https://gateway/ray/#/jobs", "https://gateway/ray"),
        ("https://gateway/ray?tab=jobs", "https://gateway/ray"),
    ],
)
def test_parsing_and_normalizing_give_the_same_url(address, expected):
    assert parse_dashboard_url(address, "test") == expected
    assert normalize_address(address) == expected


@pytest.mark.parametrize(
    ("address", "problem"),
    [
        ("auto", "local Ray"),
        ("head:6379", "GCS"),
        ("head:10001", "Ray Client"),
        ("ray://head:10001", "Ray Client"),
        ("ftp://head", "not an http"),
        ("head:x", "not an http"),
        ("", "not an http"),
    ],
)
def test_other_addresses_are_rejected_with_an_explanation(address, problem):
    with pytest.raises(ConfigError, match=rf"{problem}.*dashboard.*\n.*:8265"):
        parse_dashboard_url(address, "test")


@pytest.mark.parametrize("address", ["me:secret@head", "http://me:secret@head:8265"])
def test_normalizing_removes_credentials(address):
    assert normalize_address(address) == "http://head:8265"


def test_normalizing_accepts_an_invalid_address():
    assert normalize_address("me:secret@head:x") == "head:x"
