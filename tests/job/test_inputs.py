"""Parsing and merging `inputs`."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rayjob.config.loader import Request, load_config
from rayjob.errors import ConfigError
from rayjob.job.inputs import list_requested_inputs, parse_input


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("train", "is not JOB:PATH"),
        (":model.pt", "is not JOB:PATH"),
        ("train:model.pt:", "is not JOB:PATH"),
        ("train:a:b:c", "is not JOB:PATH"),
        ("train:/tmp/model.pt:model.pt", "PATH of the input"),
        ("train:../model.pt:model.pt", "PATH of the input"),
        ("train:model.pt:a/../../b", "outside the project"),
        ("train:model.pt:/b", "outside the project"),
    ],
)
def test_invalid_input_is_rejected(text, expected):
    with pytest.raises(ConfigError, match=expected):
        parse_input(text)


@given(st.lists(st.sampled_from(["a", ".", "..", "/", ":", "\0"]), max_size=8).map("".join))
def test_accepted_input_stays_inside_both_projects(text):
    try:
        spec = parse_input(f"job:{text}")
    except ConfigError:
        return
    for path in (spec.path, spec.target):
        assert not path.startswith("/")
        assert ".." not in path.split("/")


@pytest.mark.parametrize(
    ("job_name", "flags", "expected"),
    [
        (None, ["other:labels"], ["prepare:data", "prepare:x:in/", "other:labels"]),
        (None, ["other:new:data"], ["prepare:x:in/", "other:new:data"]),
        (None, ["other:y:in/"], ["prepare:data", "prepare:x:in/", "other:y:in/"]),
        ("prepare", ["other:labels"], ["other:labels"]),
    ],
)
def test_flag_extends_the_setting_and_replaces_the_same_target(project, job_name, flags, expected):
    jobs = {"prepare": {"entrypoint": "true", "inputs": []}}
    app = project(inputs=["prepare:data", "prepare:x:in/"], jobs=jobs)
    config = load_config(Request(job_name, project=app.directory, flags={"inputs": flags}))
    assert [spec.label for spec in list_requested_inputs(config)] == expected
