"""The order of a mixture of map-style datasets, as a pure function of position.

Member m's sample k falls at the time `(k + u) / weights[m]`, where u is random in [0, 1). The
mixture is all samples in order of time. So any stretch of it has the members in nearly exact
proportions, and can be worked out without what came before.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from ..codec.interface import Array
from ..features.seeds import hashed, uniform
from ..records.spans import ramp
from . import order

ENDLESS = 2**62
_SMALL = 1 << 12

Phases = Sequence[tuple[int, list[float]]]
"""The position at which each set of weights begins, from 0 on."""


class Blend:
    """One pass over members of these sizes. `total` is its count of samples."""

    def __init__(
        self, sizes: Sequence[int], weights: Sequence[float], stop: str, seed: int
    ) -> None:
        sizes = [size if weight else 0 for size, weight in zip(sizes, weights, strict=True)]
        self._seed, self._weights = seed, np.array([w / max(weights) or 1 for w in weights])
        self._limits = np.array([ENDLESS if size and stop == "never" else size for size in sizes])
        # When each member runs out, and about how many samples there are by then.
        self._ends = np.unique(np.append(self._limits / self._weights, 0))
        self._totals = np.minimum(self._ends[:, None] * self._weights, self._limits).sum(axis=1)
        self.total = min(sum(self._limits.tolist()), ENDLESS)
        if stop == "shortest":
            self.total = self._until_one_ends() if min(sizes) else 0

    def stretch(self, start: int, stop: int) -> tuple[Array, Array]:
        """Return the member at each of these positions, and how many it has given before."""
        firsts, members, counts = self._around(start, stop)
        chosen = slice(start - firsts.sum(), stop - firsts.sum())
        return members[chosen], counts[chosen]

    def given_before(self, position: int) -> Array:
        """Return how many samples each member has given before a position."""
        firsts, members, _ = self._around(position, position)
        return firsts + np.bincount(members[: position - firsts.sum()], minlength=len(firsts))  # type: ignore[no-any-return]

    def _around(self, start: int, stop: int) -> tuple[Array, Array, Array]:
        """Return each member's count a little before `start`, and the order until after `stop`."""
        margin = 2 * len(self._limits) + 2  # Each member's count is within one of its share.
        early, late = np.interp([start - margin, stop + margin], self._totals, self._ends)
        firsts = self._counts(early, 0)
        members, counts = ramp(self._counts(late, 2) - firsts, firsts)
        chosen = self._times(members, counts).argsort(kind="stable")
        return firsts, members[chosen], counts[chosen]

    def _counts(self, time: float, more: int) -> Array:
        """Return about how many samples each member has given by a time, and `more` than that."""
        counts: Array = (time * self._weights).astype(np.int64) + more
        return counts.clip(0, self._limits)

    def _times(self, members: Array, counts: Array) -> Array:
        bits = hashed(counts * len(self._limits) + members, self._seed)
        return (counts + uniform(bits)) / self._weights[members]  # type: ignore[no-any-return]

    def _until_one_ends(self) -> int:
        end = self._times(np.arange(len(self._limits)), self._limits - 1).min()
        firsts = self._counts(end, -1)
        near = self._times(*ramp(self._counts(end, 2) - firsts, firsts))
        return int(firsts.sum() + np.count_nonzero(near <= end))


class Schedule:
    """Blends that take over from each other at some positions. A member goes on where it was."""

    def __init__(self, sizes: Sequence[int], phases: Phases, stop: str, seed: int) -> None:
        self._phases: list[tuple[int, int, Blend, Array]] = []
        given = np.zeros(len(sizes), np.int64)
        for (start, weights), (end, _) in pairwise([*phases, (ENDLESS, [])]):
            blend = Blend(sizes, weights, stop, order.hash64(seed, start) if start else seed)
            self._phases.append((start, end, blend, given))
            if end < ENDLESS:
                given = given + blend.given_before(end - start)
        self.total = blend.total

    def stretch(self, start: int, stop: int) -> tuple[Array, Array]:
        """Like `Blend.stretch`."""
        parts = []
        for first, end, blend, given in self._phases:
            if (low := max(start, first)) < (high := min(stop, end)):
                members, counts = blend.stretch(low - first, high - first)
                parts.append([members, counts + given[members]])
        members, counts = np.concatenate(parts, axis=1)
        return members, counts


def in_laps(counts: Array, size: int, seed: int) -> Array:
    """Return the index that a member gives after these counts. Each lap is a new permutation."""
    laps, indices = np.divmod(counts, size)
    for lap in np.unique(laps).tolist():
        own, lap_seed = laps == lap, order.hash64(seed, lap)
        if size <= _SMALL:  # Such a member has many laps, and this is far quicker for it.
            indices[own] = order.shuffled(size, lap_seed)[indices[own]]
        else:
            indices[own] = order.permute(indices[own], size, lap_seed)
    return indices  # type: ignore[no-any-return]
