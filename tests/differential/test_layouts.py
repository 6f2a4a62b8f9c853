"""For every project layout, the job sees what `uv run` sees."""

from pprint import pformat

import pytest
from differential.comparison import find_differences
from differential.layouts import LAYOUTS, QUICK_LAYOUTS


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[] if x in QUICK_LAYOUTS else pytest.mark.slow) for x in LAYOUTS]
)
def test_a_job_is_what_uv_run_would_run(name, tmp_path, index, node):
    directory = tmp_path / "checkout"
    directory.mkdir()
    differences = find_differences(LAYOUTS[name](directory, index), node)
    assert not differences, pformat(differences)
