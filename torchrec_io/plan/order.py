"""Random orders as pure functions of a seed. tests/golden pins them."""

import numpy as np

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
    seeds = hashed(np.arange(_ROUNDS), seed)
    values = _feistel(positions.astype(np.uint64), bits, seeds)
    # The network permutes a power of two. Walking its cycle until a value is back in range
    # permutes the range.
    outside = np.flatnonzero(values >= size)
    while len(outside):
        values[outside] = again = _feistel(values[outside], bits, seeds)
        outside = outside[again >= size]
    return values.view(np.int64)


def _feistel(values: Array, bits: int, seeds: Array) -> Array:
    low_bits, high_bits = np.uint64(bits // 2), np.uint64(bits - bits // 2)
    high, low = values >> low_bits, values & np.uint64((1 << bits // 2) - 1)
    for round_seed in seeds:
        noise = (low + round_seed) * np.uint64(0x9E3779B97F4A7C15)
        noise ^= noise >> np.uint64(32)
        noise *= np.uint64(0xBF58476D1CE4E5B9)
        high ^= noise >> (np.uint64(64) - high_bits)
        high, low, high_bits, low_bits = low, high, low_bits, high_bits
    return high << low_bits | low  # type: ignore[no-any-return]
