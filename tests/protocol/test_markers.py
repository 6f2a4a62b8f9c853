"""A node selects the same file of a pin as uv."""

import platform
import random
import sys

import pytest
from packaging.tags import Tag
from support.oracle import install_with_uv_sync
from support.projects import create_wheel

from rayjob.bundle.lock.export import parse_pylock
from rayjob.protocol.environment import DistributionFile, Pin
from rayjob.protocol.markers import MarkerEnvironment


def select_filename(markers, filenames):
    pin = Pin("dep", wheels=tuple(DistributionFile(path=name) for name in filenames))
    return markers.select_file(pin).filename


@pytest.mark.parametrize(
    ("lower", "higher"), [("1-", "2-"), ("2-", "10-"), ("", "0-"), ("2-", "2a-"), ("2a-", "2b-")]
)
def test_higher_build_tag_is_preferred(lower, higher):
    markers = MarkerEnvironment.from_current_interpreter()
    filenames = [f"dep-1.0-{build_tag}py3-none-any.whl" for build_tag in (lower, higher)]
    assert select_filename(markers, filenames) == filenames[1]
    assert select_filename(markers, reversed(filenames)) == filenames[1]


def test_manylinux_is_preferred_to_linux():
    platforms = ["linux_x86_64", "manylinux_2_17_x86_64"]
    markers = MarkerEnvironment({}, [Tag("py3", "none", name) for name in platforms])
    filenames = [f"dep-1.0-py3-none-{name}.whl" for name in platforms]
    assert select_filename(markers, filenames) == filenames[1]


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 9))]
)
def test_selected_wheel_is_the_one_that_uv_installs(project, tmp_path, seed):
    generator = random.Random(seed)
    interpreter = f"cp3{sys.version_info.minor}"
    python_tags = [f"{interpreter}-{interpreter}", "cp39-abi3", "py3-none", "py2.py3-none"]
    systems = ["linux", "manylinux2014", "manylinux_2_17", "manylinux_2_24", "musllinux_1_2"]
    platforms = ["any", *(f"{system}_{platform.machine()}" for system in systems)]
    tags = {"py3-none-any"}
    for python_tag in generator.sample(python_tags, 2):
        for platform_tag in generator.sample(platforms, 3):
            for build_tag in generator.sample(["", "1-", "2-", "2a-", "10-"], 2):
                tags.add(f"{build_tag}{python_tag}-{platform_tag}")
    for tag in tags:
        create_wheel(tmp_path / "links", "dep", tag=tag, files={"tag": tag})
    app = project(deps=["dep"], uv={"no-index": True, "find-links": ["../links"]}).lock()

    (pin,) = parse_pylock(app.run_uv("export", "--frozen", "--format=pylock.toml"), app.directory)
    selected = MarkerEnvironment.from_current_interpreter().select_file(pin)
    assert selected.filename == f"dep-1.0-{install_with_uv_sync(app)['tag']}.whl"
