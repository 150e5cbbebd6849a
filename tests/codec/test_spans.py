import numpy as np
import pytest
from crc32c import crc32c
from hypothesis import given
from hypothesis import strategies as st

from tests.support import field
from torchrec_io import codec
from torchrec_io.codec.reference import Engine


def spans(parts):
    bounds = np.cumsum([0, *map(len, parts)])
    return np.frombuffer(b"".join(parts), np.uint8), bounds[:-1], bounds[1:]


def test_each_span_gets_its_own_checksum(engine):
    parts = [b"", b"123456789", bytes(range(256)) * 5000]
    assert codec.active().checksums(*spans(parts)).tolist() == [0, 0xE3069283, crc32c(parts[2])]


@pytest.mark.parametrize("repeats", [0, 1, 20_000])
def test_varints_are_decoded(engine, repeats):
    packed = b"\x00\x7f\xac\x02" + b"\xff" * 9 + b"\x01"
    out = np.empty(4 * repeats, np.int64)
    codec.active().decode_varints(np.frombuffer(packed * repeats, np.uint8), out)
    assert out.tolist() == [0, 127, 300, -1] * repeats


def test_messages_are_split_into_their_fields(engine):
    parts = [field(1, b"ab") + field(3, bytes(200)), b"", field(2, b"") * 9]
    assert codec.active().split_fields(*spans(parts)).tolist() == [
        [0, 1, 2, 4],
        [0, 3, 7, 207],
        *([2, 2, at, at] for at in range(209, 227, 2)),
    ]
    for other in (b"\x08\x01", b"\x0a", b"\x0a\x02a", b"\x02\x00", field(16, b"")):
        assert codec.active().split_fields(*spans([parts[0], other, parts[0]])) is None


@given(st.lists(st.lists(st.sampled_from(b"\0\1\2\x08\x0a\x12\x80\x81"), max_size=9).map(bytes)))
def test_the_engines_split_any_bytes_alike(parts):
    native = pytest.importorskip("torchrec_io.codec.native").NativeEngine()
    for message in [parts, *([part] for part in parts)]:
        found, expected = (each.split_fields(*spans(message)) for each in (native, Engine()))
        assert found is expected is None or found.tolist() == expected.tolist()
