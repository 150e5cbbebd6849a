"""Seeds: 64 bits from which everything random about a sample or an order follows.

Saved states depend on these exact values, so they use no library's generator, whose output may
change between releases. tests/golden pins them.
"""

import hashlib
from collections.abc import Callable
from functools import partial
from typing import TypeAlias

import numpy as np

from ..codec.interface import Array

Seeds: TypeAlias = Callable[[], Array]
"""Returns a uint64 for each sample, the same at each call. Most batches never need them."""


def hash64(*parts: object) -> int:
    """Hash plain Python values into 64 bits."""
    return int.from_bytes(hashlib.sha256(ascii(parts).encode()).digest()[:8], "little")


def hashed(numbers: Array, seed: int) -> Array:
    """Map each number to 64 random-looking bits, one to one. This is SplitMix64."""
    bits: Array = numbers.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(seed)
    bits ^= bits >> np.uint64(30)
    bits *= np.uint64(0xBF58476D1CE4E5B9)
    bits ^= bits >> np.uint64(27)
    bits *= np.uint64(0x94D049BB133111EB)
    bits ^= bits >> np.uint64(31)
    return bits


def uniform(bits: Array) -> Array:
    """Turn what `hashed` gives into floats in [0, 1)."""
    return (bits >> np.uint64(11)).view(np.int64) * 2.0**-53


def zero_seeds(count: int) -> Seeds:
    """Return seeds for work whose result must not vary from run to run."""
    return lambda: np.zeros(count, np.uint64)


def known_seeds(values: Array) -> Seeds:
    """Return seeds that have been worked out already. They can be pickled."""
    return partial(np.asarray, values)


def lazy_seeds(compute: Callable[..., Array], *arguments: object) -> Seeds:
    """Return seeds that are computed on first use. `functools.cache` is too slow to set up."""
    computed: list[Array] = []

    def seeds() -> Array:
        if not computed:
            computed.append(compute(*arguments))
        return computed[0]

    return seeds


def seeds_at(seeds: Seeds, rows: Array | slice) -> Seeds:
    """Return the seeds of some of the samples."""
    return lambda: seeds()[rows]
