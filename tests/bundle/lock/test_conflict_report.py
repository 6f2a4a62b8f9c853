"""Reading uv's explanation of a conflict. The samples are the output of uv 0.14."""

import textwrap

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rayjob.bundle.lock import conflict_report

RANGES_CONFLICT = """
error: No solution found when resolving dependencies for split (markers: sys_platform == 'linux')
  cause: Because ray==2.52.1 depends on one of:
             click>=7.0,<8.3.dev0
             click>=8.4.dev0
         and click{python_full_version >= '3.12' and sys_platform == 'linux'}==8.3.0, we can
         conclude that ray==2.52.1 cannot be used.
         And because your project depends on ray==2.52.1, we can conclude that your project's
         requirements are unsatisfiable.

hint: While the active Python version is 3.14, the resolution failed for only some versions.
"""
NAMES = st.from_regex(r"[a-z][a-z0-9]{0,5}-[a-z]{1,3}", fullmatch=True)
MARKERS = st.sampled_from(["", "{os_name == 'posix' and sys_platform != 'win32'}"])


def test_list_of_ranges_is_one_requirement():
    expected = [("ray==2.52.1", "click>=7.0,<8.3.dev0 or click>=8.4.dev0")]
    assert conflict_report.list_dependencies(RANGES_CONFLICT) == expected


def test_marker_of_an_exact_constraint_is_not_a_conditional_bound():
    assert not conflict_report.has_conditional_bound(RANGES_CONFLICT)


def test_conflict_of_requirements_has_no_unavailable_packages():
    assert conflict_report.find_unavailable_packages(RANGES_CONFLICT) == set()


@pytest.mark.parametrize(
    "premise",
    [
        "there is no version of my-lib==1.0",
        "there are no versions of my-lib",
        "only my-lib==2.0 is available",
        "only the following versions of my-lib are available: my-lib==2.0 my-lib==3.0",
        "my-lib[fast] was not found in the package registry",
    ],
)
def test_unavailable_package_is_found(premise):
    output = f"Because {premise} and your project depends on other, we can conclude that"
    assert conflict_report.find_unavailable_packages(output) == {"my-lib"}


@pytest.mark.slow
@given(st.lists(st.tuples(NAMES, NAMES, MARKERS), min_size=1, max_size=3), st.integers(20, 200))
def test_dependencies_are_independent_of_line_wrapping_and_markers(edges, width):
    premises = [f"{dependent}==1 depends on {name}{marker}<2" for dependent, name, marker in edges]
    text = f"Because {' and '.join(premises)}, we can conclude that a depends on b."
    output = textwrap.fill(text, width, break_long_words=False, break_on_hyphens=False)
    expected = dict.fromkeys((f"{dependent}==1", f"{name}<2") for dependent, name, _ in edges)
    assert conflict_report.list_dependencies(output) == list(expected)
    assert conflict_report.find_mentioned_names(output) >= {name for _, name, _ in edges}
