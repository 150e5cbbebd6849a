"""Guessing how much room a batch's outputs need.

A batch is parsed as it is read, while its bytes are still in the CPU's cache, so the outputs must
exist before their sizes are known. A guess that is too small costs a second read and nothing else.
"""

from typing import NamedTuple

from .interface import Array

_MARGIN, _DECAY = 1.125, 0.99


class _Last(NamedTuple):
    records: int
    used: list[int]
    shares: dict[int, float]
    """For each output that has varied, its recent peak in bytes for each byte of input."""


class Forecast:
    """Threads may share one: its state is replaced whole, and any state is a usable guess."""

    def __init__(self, outputs: int) -> None:
        self._last = _Last(0, [0] * outputs, {})

    def room(self, sizes: Array) -> list[int]:
        """Return the bytes to allocate for each output, in whole items, for these records."""
        records, used, shares = self._last
        if records == len(sizes) and not shares:
            return used
        room = [-(-size * len(sizes) // (16 * max(records, 1))) * 16 for size in used]
        total = int(sizes.sum())
        for output, share in shares.items():
            room[output] = int(share * total * _MARGIN) // 16 * 16 + 256
        # No output takes more than eight times the input, however large the last batch was.
        return [min(size, 16 * (total // 2)) for size in room]

    def learn(self, sizes: Array, used: list[int]) -> None:
        last = self._last
        if not len(sizes) or (last.records == len(sizes) and last.used == used):
            return
        shares, total = {}, max(int(sizes.sum()), 1)
        for output, (now, before) in enumerate(zip(used, last.used, strict=True)):
            if output in last.shares or now * last.records != before * len(sizes):
                shares[output] = max(now / total, last.shares.get(output, 0) * _DECAY)
        self._last = _Last(len(sizes), used, shares)
