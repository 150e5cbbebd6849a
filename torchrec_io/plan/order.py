"""Random orders as pure functions of a seed. tests/golden pins them."""

import numpy as np

from .. import codec
from ..codec.interface import Array
from ..features.seeds import hash64 as hash64
from ..features.seeds import hashed

key = hash64  # The name that tests/golden, which never changes, calls it by.

_ROUNDS = 8
_MIN_BITS = 6  # A Feistel network on fewer bits favours some orders.


def shuffled(count: int, seed: int) -> Array:
    """Return `range(count)` in a random order."""
    return hashed(np.arange(count), seed).argsort()


def permute(positions: Array, size: int, seed: int) -> Array:
    """Return what stands at `positions` in one random order of `range(size)`, never building it."""
    bits = max((size - 1).bit_length(), _MIN_BITS)
    values = positions.astype(np.uint64)
    codec.active().permute(values, size, bits, hashed(np.arange(_ROUNDS), seed))
    return values.view(np.int64)
