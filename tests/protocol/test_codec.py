"""Conversion of typed values to and from JSON."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rayjob.protocol import codec, events
from rayjob.protocol.environment import DistributionFile, Pin
from rayjob.protocol.spec import EnvironmentRef, Image, Spec, StdinSpec, SystemJobSpec

text = st.text(st.characters(), max_size=5) | st.just("\udcff")
texts = st.lists(text, max_size=3).map(tuple)
specs = st.builds(
    Spec,
    nonce=text,
    command=texts,
    env=st.dictionaries(text, text, max_size=2),
    environments=st.dictionaries(text, st.builds(EnvironmentRef, text, texts), max_size=2),
    timeout=st.none() | st.floats(0, 10),
    image=st.none() | st.builds(Image, text, st.none() | text, texts),
    stdin=st.none() | st.builds(StdinSpec, st.integers(0, 99)),
    system_job=st.none() | st.just(SystemJobSpec("cancel", {"a": "b"})),
)


@given(specs)
def test_spec_round_trips(spec):
    assert codec.loads(Spec, codec.dumps(spec)) == spec


def test_defaults_are_omitted():
    assert codec.to_plain(Pin("a", wheels=(DistributionFile(url="u"),))) == {
        "name": "a",
        "wheels": [{"url": "u"}],
    }


def test_unknown_keys_are_ignored():
    assert codec.from_plain(Pin, {"name": "a", "later": 1}) == Pin("a")


@pytest.mark.parametrize(
    "data", [{}, [], {"name": 1}, {"name": "a", "wheels": "w"}, {"name": None}]
)
def test_data_of_another_structure_is_rejected(data):
    with pytest.raises(ValueError, match=r"expected|missing"):
        codec.from_plain(Pin, data)


@pytest.mark.parametrize(
    "event",
    [
        events.CommandStarted(),
        events.OutputsCollected(events.Failure("why\nfix: not a fix", "how")),
        events.JobFinished(-9, files=("a\nb",)),
    ],
)
def test_event_round_trips_as_one_line(event):
    line = events.encode_event(event)
    assert line.count(b"\n") == 1
    assert events.decode_event(line) == event


@pytest.mark.parametrize("line", [b'{"kind": "Later"}', b'{"kind": "Note", "te', b"[]", b""])
def test_unknown_or_truncated_event_is_skipped(line):
    assert events.decode_event(line) is None
