"""Writes protobuf's wire format. Building messages would touch each float in Python."""

from collections.abc import Iterable, Mapping
from functools import lru_cache

import numpy as np

from ..codec.interface import Kind
from ..codec.messages import Int64List
from .spec import Stored


def varint(number: int) -> bytes:
    """Encode a number: as a packed list of one, without the list's own tag and size."""
    return Int64List(value=[number]).SerializeToString()[2:]  # type: ignore[no-any-return]


def field(number: int, body: bytes) -> bytes:
    """Encode a string, a message or a packed list."""
    return heading(number, len(body)) + body


@lru_cache(maxsize=4096)
def heading(number: int, size: int) -> bytes:
    """Return what comes before the body of a field."""
    return varint(number << 3 | 2) + varint(size)


def feature(values: Stored | None) -> bytes:
    """Encode a Feature message. None gives one without a kind."""
    if values is None:
        return b""
    if isinstance(values, list):
        return field(Kind.BYTES, b"".join(field(1, value) for value in values))
    if values.dtype == np.float32:
        return field(Kind.FLOAT, field(1, values.astype("<f4").tobytes()) if len(values) else b"")
    return field(Kind.INT64, Int64List(value=values.tolist()).SerializeToString())


def example(features: Mapping[str, Stored | None], lists: Mapping[str, list[Stored]]) -> bytes:
    """Encode an Example or, if there are feature lists, a SequenceExample."""
    context = field(1, _entries((name, feature(values)) for name, values in features.items()))
    if not lists:
        return context
    steps = (b"".join(field(1, feature(step)) for step in steps) for steps in lists.values())
    return context + field(2, _entries(zip(lists, steps, strict=True)))


def _entries(pairs: Iterable[tuple[str, bytes]]) -> bytes:
    return b"".join(field(1, field(1, name.encode()) + field(2, value)) for name, value in pairs)
