"""Writing protobuf's wire format. Building messages instead would touch each float in Python."""

from collections.abc import Iterable, Mapping
from functools import lru_cache

import numpy as np

from ..codec.interface import Array, Kind
from .spec import Stored


def varint(number: int) -> bytes:
    out = bytearray()
    while number > 127:
        out.append(number & 127 | 128)
        number >>= 7
    out.append(number)
    return bytes(out)


def field(number: int, body: bytes) -> bytes:
    """Encode a string, a message or a packed list."""
    return heading(number, len(body)) + body


@lru_cache(maxsize=4096)
def heading(number: int, size: int) -> bytes:
    """Return what comes before the body of a field."""
    return varint(number << 3 | 2) + varint(size)


def _varints(values: Array) -> bytes:
    unsigned = values.view(np.uint64)
    if len(values) < 32:
        return b"".join(map(varint, unsigned.tolist()))
    width = len(varint(int(unsigned.max())))
    groups = unsigned[:, None] >> np.arange(0, 7 * width, 7, dtype=np.uint64)  # [n, width]
    used = groups != 0
    used[:, 0] = True
    out = groups.astype(np.uint8) & 127
    out[:, :-1] |= used[:, 1:].view(np.uint8) << 7
    return bytes(out[used].tobytes())


def feature(values: Stored | None) -> bytes:
    if values is None:
        return b""
    if isinstance(values, list):
        return field(Kind.BYTES, b"".join(field(1, value) for value in values))
    floats = values.dtype == np.float32
    packed = values.astype("<f4").tobytes() if floats else _varints(values)
    return field(Kind.FLOAT if floats else Kind.INT64, field(1, packed) if packed else b"")


def example(features: Mapping[str, Stored | None], lists: Mapping[str, list[Stored]]) -> bytes:
    """Encode an Example or, if there are feature lists, a SequenceExample."""
    context = field(1, _entries((name, feature(values)) for name, values in features.items()))
    if not lists:
        return context
    steps = (b"".join(field(1, feature(step)) for step in steps) for steps in lists.values())
    return context + field(2, _entries(zip(lists, steps, strict=True)))


def _entries(pairs: Iterable[tuple[str, bytes]]) -> bytes:
    return b"".join(field(1, field(1, name.encode()) + field(2, value)) for name, value in pairs)
