"""Array helpers for many spans at once."""

import numpy as np

from .. import codec
from ..codec import memory
from ..codec.framing import Spans
from ..codec.interface import Allocate, Array, Column


def ramp(counts: Array, firsts: Array | int = 0) -> tuple[Array, Array]:
    """Number the items of groups: for [2, 1], their groups [0, 0, 1] and places [0, 1, 0].

    Each group's places begin at its entry in `firsts`.
    """
    groups = np.arange(len(counts)).repeat(counts)
    return groups, np.arange(len(groups)) - (np.cumsum(counts) - counts - firsts)[groups]


def gathered(data: Array, starts: Array, ends: Array, allocate: Allocate = memory.empty) -> Array:
    """Return spans of bytes, end to end."""
    out = allocate((int((ends - starts).sum()),), np.dtype(np.uint8))
    starts, ends = np.ascontiguousarray(starts), np.ascontiguousarray(ends)
    codec.active().collect([data], np.zeros_like(starts), starts, ends, out, 1)
    return out


def as_column(spans: Spans, counts: Array, allocate: Allocate | None) -> Column:
    """Return bytes values, `counts` to a row: copied end to end or, with None, where they lie."""
    data, starts, ends = spans
    if allocate is not None:
        data, bounds = gathered(*spans, allocate), np.cumsum(ends - starts)
        starts, ends = bounds - (ends - starts), bounds
    return Column.of(np.stack([starts, ends], axis=1), data, counts)
