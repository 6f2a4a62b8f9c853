"""Merging of layers."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rayjob.config.layers import merge_values

LAYER_VALUES = st.fixed_dictionaries(
    {},
    optional={
        "env": st.dictionaries(st.sampled_from("ABC"), st.sampled_from("xy")),
        "secrets": st.lists(st.sampled_from("ABC"), unique=True),
        "extras": st.lists(st.sampled_from("ABC")),
        "wait": st.booleans(),
    },
)


@given(LAYER_VALUES, LAYER_VALUES, LAYER_VALUES)
def test_merging_is_associative(low, middle, high):
    expected = merge_values(low, merge_values(middle, high))
    assert merge_values(merge_values(low, middle), high) == expected


@given(LAYER_VALUES)
def test_empty_layer_changes_nothing(values):
    assert merge_values(values, {}) == values
    assert merge_values({}, values) == values


def test_repeated_pattern_is_retained_to_override_a_negation():
    merged = merge_values({"outputs": ["*.pt", "!a.pt"]}, {"outputs": ["*.pt"]})
    assert merged == {"outputs": ["*.pt", "!a.pt", "*.pt"]}


@pytest.mark.parametrize(
    ("lower", "higher"),
    [
        ({"port-forward": {"service": "head"}}, {"address": "head"}),
        ({"token-env": "TOKEN"}, {"token-file": "token"}),
    ],
)
def test_higher_layer_discards_a_mutually_exclusive_setting(lower, higher):
    assert merge_values(lower, higher) == higher
