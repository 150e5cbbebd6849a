"""Which steps are samples, and which steps their windows hold. Pure functions of arrays."""

import hashlib
from typing import NamedTuple

import numpy as np

from ..codec.interface import Array


class Window(NamedTuple):
    """The steps that one feature needs for B samples, with W offsets each."""

    owners: Array
    """`[N]`: the sample that each step is for."""
    steps: Array
    """`[N]`: each step's number in its episode."""
    slots: Array | None
    """`[B * W]`: which of the N steps fills each place. None if no step repeats."""
    inside: Array
    """`[B, W]`: whether the offset stays in the episode. If not, the nearest step stands in."""

    def valid(self, is_stored: Array | None) -> Array:
        """Return the `[B, W]` mask, given which of the `[N]` steps have a value, if not all do."""
        if is_stored is None:
            return self.inside
        places = is_stored if self.slots is None else is_stored[self.slots]
        return self.inside & places.reshape(self.inside.shape)  # type: ignore[no-any-return]


def window(steps: Array, lengths: Array, offsets: Array) -> Window:
    """Return the steps at `offsets`, `[W]` or `[B, W]`, listing each once for each sample."""
    wanted = steps[:, None] + offsets  # [B, W]
    nearest = np.minimum(np.maximum(wanted, 0), lengths[:, None] - 1)
    inside = nearest == wanted
    owners = np.arange(len(steps)).repeat(wanted.shape[1])
    flat, in_order = nearest.reshape(-1), np.sort(nearest, axis=1)
    if not (in_order[:, 1:] == in_order[:, :-1]).any():
        return Window(owners, flat, None, inside)
    _, first_places, which = np.unique(
        owners * lengths.max() + flat, return_index=True, return_inverse=True
    )
    # A step is listed at its first place, so that few have to be moved once they are decoded.
    # Those whose place is past the end of the list take the places that repeats leave free.
    positions = first_places.copy()
    positions[first_places >= len(first_places)] = np.setdiff1d(
        np.arange(len(first_places)), first_places
    )
    listed = first_places[positions.argsort()]
    return Window(owners[listed], flat[listed], positions[which], inside)


class Numbering:
    """Maps sample indices to steps. Episode e has `counts[e]` candidates, from `firsts[e]` on.

    A `mask` over all candidates keeps only some, and is stored in two bits for each.
    """

    def __init__(self, firsts: Array, counts: Array, mask: Array | None = None) -> None:
        self._ends = np.cumsum(counts)
        self._shifts = self._ends - counts - firsts
        self._size = int(counts.sum())
        self._words: Array | None = None
        if mask is not None and not mask.all():
            words = np.concatenate([mask, np.zeros(-len(mask) % 64, bool)]).reshape(-1, 64)
            self._words, self._kept = np.packbits(words, axis=1), np.cumsum(words.sum(axis=1))
            self._size = int(self._kept[-1])

    def __len__(self) -> int:
        return self._size

    def locate(self, indices: Array) -> tuple[Array, Array]:
        """Return the episode and the step of these samples."""
        if self._words is not None:
            words = self._kept.searchsorted(indices, "right")
            so_far = np.unpackbits(self._words[words], axis=1).cumsum(axis=1, dtype=np.int8)
            rank = indices - self._kept[words] + so_far[:, -1]  # Among the kept ones of its word.
            indices = 64 * words + (so_far > rank[:, None]).argmax(axis=1)
        episodes = self._ends.searchsorted(indices, "right")
        return episodes, indices - self._shifts[episodes]

    def digest(self) -> str:
        digest = hashlib.sha256(np.array([self._ends, self._shifts], "<i8").tobytes())
        digest.update(b"" if self._words is None else self._words.tobytes())
        return digest.hexdigest()
