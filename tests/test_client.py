"""`Job`, `Sweep` and `Cluster` expose exactly what docs/reference/python-api.md documents."""

import re

import pytest
from support.manual import read_page

import rayjob


def list_documented_members(class_name):
    """Return the names in the first column of the class's table in the manual."""
    table = (
        read_page("reference/python-api.md")
        .partition(f"| `{class_name}` |")[2]
        .partition("\n\n")[0]
    )
    first_column = " ".join(re.findall(r"(?m)^\|(.*?)\|", table))
    return set(re.findall(r"`(\w+)", first_column)) - {class_name, "with"}


@pytest.mark.parametrize("class_name", ["Cluster", "Job", "Sweep"])
def test_public_members_match_manual(class_name):
    cluster = rayjob.Cluster(dashboard=None)
    instance = cluster if class_name == "Cluster" else getattr(rayjob, class_name)(cluster, "job-1")
    public_members = {name for name in dir(instance) if not name.startswith("_")}
    inherited_members = list_documented_members("Job") if class_name == "Sweep" else set()
    assert public_members == list_documented_members(class_name) | inherited_members
