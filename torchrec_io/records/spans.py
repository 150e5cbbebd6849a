"""Array helpers for many spans at once."""

import numpy as np

from .. import codec
from ..codec import memory
from ..codec.interface import Allocate, Array


def ramp(counts: Array) -> tuple[Array, Array]:
    """Number the items of groups: for [2, 1], their groups [0, 0, 1] and places [0, 1, 0]."""
    groups = np.arange(len(counts)).repeat(counts)
    return groups, np.arange(len(groups)) - (np.cumsum(counts) - counts)[groups]


def gathered(data: Array, starts: Array, ends: Array, allocate: Allocate = memory.empty) -> Array:
    """Return spans of bytes, end to end."""
    out = allocate((int((ends - starts).sum()),), np.dtype(np.uint8))
    codec.active().gather(data, starts, ends, out)
    return out
