"""A caller's pings are taken out of its frames, however those are cut into pieces."""

from hypothesis import given
from hypothesis import strategies as st

from fleetspec.relay.websocket import CallerFrames

TEXT, PING, PONG = 0x81, 0x89, 0x8A
KEY = b"\x01\x02\x03\x04"


def frame(kind, size):
    length = bytes([0x80 | size]) if size < 126 else b"\xfe" + size.to_bytes(2)
    return bytes([kind]) + length + KEY + bytes(PING ^ KEY[i % 4] for i in range(size))


FRAMES = st.tuples(st.sampled_from([PING, PONG]), st.integers(0, 125)) | st.tuples(
    st.just(TEXT), st.integers(0, 300)
)


@given(st.lists(FRAMES, max_size=5), st.integers(1, 400))
def test_all_but_pings_passes_and_only_a_message_counts(frames, step):
    stream, own = b"".join(frame(*each) for each in frames), CallerFrames()
    results = [own.split(stream[at : at + step]) for at in range(0, len(stream), step)]
    assert b"".join(kept for kept, _, _ in results) == b"".join(
        frame(kind, size) for kind, size in frames if kind != PING
    )
    pings = [bytes([PONG, size, *[PING] * size]) for kind, size in frames if kind == PING]
    assert [pong for _, pong, _ in results if pong][-1:] == pings[-1:]
    assert any(counts for _, _, counts in results) == any(kind == TEXT for kind, _ in frames)
