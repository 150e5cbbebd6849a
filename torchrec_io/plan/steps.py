"""Which steps are samples, and which steps their windows hold. Pure functions of arrays."""

import hashlib

import numpy as np

from ..codec.interface import Array


def window(steps: Array, lengths: Array, offsets: Array) -> tuple[Array, Array]:
    """Return the `[B, W]` steps at `offsets`, and which lie inside their episodes.

    `offsets` is `[W]` or `[B, W]`. Outside an episode, the nearest step stands in.
    """
    wanted = steps[:, None] + offsets
    nearest = np.minimum(np.maximum(wanted, 0), lengths[:, None] - 1)
    return nearest, nearest == wanted


class Numbering:
    """Maps sample indices to steps. Episode e has `counts[e]` candidates, from `firsts[e]` on.

    A `mask` over all candidates keeps only some, and is stored in two bits for each. Episode e's
    samples are those from `bounds[e]` to `bounds[e + 1]`.
    """

    def __init__(self, firsts: Array, counts: Array, mask: Array | None = None) -> None:
        self._ends = np.cumsum(counts)
        self._shifts = self._ends - counts - firsts
        sizes = counts
        self._words: Array | None = None
        if mask is not None and not mask.all():
            words = np.concatenate([mask, np.zeros(-len(mask) % 64, bool)]).reshape(-1, 64)
            self._words, self._kept = np.packbits(words, axis=1), np.cumsum(words.sum(axis=1))
            sizes = np.array([np.count_nonzero(own) for own in np.split(mask, self._ends[:-1])])
        self.bounds = np.concatenate([[0], np.cumsum(sizes)])

    def __len__(self) -> int:
        return int(self.bounds[-1])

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
