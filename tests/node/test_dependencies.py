"""How a node describes the steps of an installation."""

import pytest

PYPROJECT = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'


@pytest.mark.slow
@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        ("raise SystemExit('no compiler')", "failed while building native"),
        ("import time; time.sleep(60)", "no progress for 2 s while building native"),
    ],
    ids=["failure", "stall"],
)
def test_sdist_build_is_described_by_its_package(node, project, index, statement, expected):
    backend = f"def build_wheel(*_, **__): {statement}"
    index.add_sdist("native", {"pyproject.toml": PYPROJECT, "backend.py": backend})
    app = project(deps=["native"], uv=index.get_uv_settings()).lock()
    result = node.run_job(app, "true", setup_timeout=2).assert_failed(125, expected)
    assert "installing from" not in result.stderr
