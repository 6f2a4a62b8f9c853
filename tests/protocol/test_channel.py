"""Everything that is sent through the channel decodes to what was encoded."""

from hypothesis import given
from hypothesis import strategies as st

from rayjob.protocol.channel import TailBufferLine, TextEncoder, decode_text
from rayjob.protocol.terminal import InputMessage, OutputMessage

SPECIAL_CHUNKS = [
    b"\r\n",
    b"\xff",
    "é".encode()[:1],
    "é".encode()[1:],
    "\U000f0041\U000f0100".encode(),  # The encoder's own escape characters.
]
EVENT_LINE = b'{"kind": "Started"}\n'
chunk_lists = st.lists(st.binary(max_size=8) | st.sampled_from(SPECIAL_CHUNKS), max_size=8)


@given(chunk_lists)
def test_text_log_round_trips_any_output_interleaved_with_events(chunks):
    encoder = TextEncoder()
    encoded = b""
    for chunk in chunks:
        encoded += encoder.encode_output(chunk) + encoder.encode_events(EVENT_LINE)
    encoded += encoder.encode_output(b"", final=True)

    assert b"\r" not in encoded
    output, event_lines = decode_text(encoded.decode())
    assert output == b"".join(chunks)
    assert event_lines == EVENT_LINE * len(chunks)


def test_text_log_leaves_ordinary_text_unchanged():
    assert TextEncoder().encode_output("café\n".encode()) == "café\n".encode()


@given(st.integers(0, 2**50), st.binary())
def test_tail_buffer_line_round_trips_as_one_line(offset, data):
    line = TailBufferLine(offset, events_size=3, data=data)
    (encoded,) = line.encode().splitlines()
    assert TailBufferLine.decode(encoded) == line


@given(st.binary(), st.booleans())
def test_input_message_round_trips(data, eof):
    message = InputMessage(data, output_offset=5, rows=24, columns=80, eof=eof)
    assert InputMessage.decode(message.encode()) == message


@given(st.binary(), st.booleans())
def test_output_message_round_trips(data, finished):
    message = OutputMessage(offset=7, input_count=2, data=data, finished=finished)
    assert OutputMessage.decode(message.encode()) == message


def test_truncated_output_message_decodes_to_none():
    encoded = OutputMessage(offset=7, input_count=2, data=b"output").encode()
    for length in range(len(encoded)):
        assert OutputMessage.decode(encoded[:length]) is None
