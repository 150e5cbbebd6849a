"""Which steps of which episodes are the samples of `Steps`: `keep`, `trim` and `per_episode`."""

import hashlib
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from ...codec.interface import Array
from ...features.seeds import Seeds, hash64, hashed, uniform, zero_seeds
from ...features.values import offsets_of
from .prepared import Episode, WholeEpisodes
from .windows import StepWindows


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
        self.bounds = offsets_of(sizes)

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


class StepSelection:
    """Maps sample indices to episodes and steps. Steps are counted after trimming.

    `kept` has a bool for each stored step of each episode, end to end. None keeps them all.
    """

    def __init__(
        self,
        lengths: Array,
        windows: StepWindows,
        kept: Array | None,
        trim: bool,
        per_episode: int | None,
    ) -> None:
        remaining = Numbering(np.zeros_like(lengths), lengths, kept)
        self._trimmed = remaining if trim and kept is not None else None
        if self._trimmed is not None:
            lengths, kept = np.diff(remaining.bounds), None
        self.lengths, self.per_episode = lengths, per_episode
        if lengths.any():  # Call each function, so that all workers expect as many offsets of it.
            windows.offsets(np.array([0]), lengths.max(keepdims=True), zero_seeds(1))
        self._numbering = _numbering(lengths, windows, kept)
        self._with_samples = np.flatnonzero(np.diff(self._numbering.bounds))
        with_steps = np.count_nonzero(np.diff(remaining.bounds))
        if lost := with_steps - len(self._with_samples):
            warnings.warn(
                f'With edge="drop", {lost:,} of {with_steps:,} episodes give no sample, since no '
                'window fits inside them. Shorten the windows, or use edge="repeat".',
                stacklevel=3,
            )

    def __len__(self) -> int:
        if self.per_episode is None:
            return len(self._numbering)
        return self.per_episode * len(self._with_samples)

    def locate(self, indices: Array, seeds: Seeds) -> tuple[Array, Array]:
        """Return the episode and the step of these samples."""
        if self.per_episode is not None:
            episodes = self._with_samples[indices // self.per_episode]
            first, end = self._numbering.bounds[episodes], self._numbering.bounds[episodes + 1]
            draws = uniform(hashed(seeds(), hash64("step of an episode")))
            indices = first + (draws * (end - first)).astype(np.int64)
        return self._numbering.locate(indices)

    def stored(self, episodes: Array, steps: Array) -> Array:
        """Return the numbers that steps have in their records, which are not trimmed."""
        if self._trimmed is None:
            return steps
        return self._trimmed.locate(self._trimmed.bounds[episodes] + steps)[1]

    def digest(self) -> object:
        """Return what a saved state knows the selection by."""
        if self._trimmed is None and self.per_episode is None:
            return self._numbering.digest()
        trimmed = None if self._trimmed is None else self._trimmed.digest()
        return self._numbering.digest(), trimmed, self.per_episode


def kept_steps(
    keep: Callable[[Any], Any], whole: WholeEpisodes, seen: Iterable[dict[int, Episode]]
) -> Array:
    """Ask `keep` about the episodes in `seen`. Return a bool for every step of all episodes."""
    bounds = offsets_of(whole.episodes.lengths)
    kept = np.zeros(bounds[-1], bool)
    for episodes in seen:
        for number, episode in episodes.items():
            own = kept[bounds[number] : bounds[number + 1]]
            answer = whole.call(keep, "keep", number, episode)
            try:
                _mark(own, answer)
            except ValueError as error:
                raise ValueError(
                    f"{whole.place(number)}: keep must return a slice, one bool, or one for each "
                    f"of the episode's {len(own)} steps, but returned {error}."
                ) from None
    return kept


def _mark(kept: Array, answer: Any) -> None:
    """Set the steps that `keep` chose. An error's message describes what it returned instead."""
    if isinstance(answer, slice):
        try:
            start, stop, stride = answer.indices(len(kept))
        except (TypeError, ValueError):
            raise ValueError(f"{answer!r:.60}") from None
        if stride < 0:
            raise ValueError(f"{answer!r:.60}, which goes backwards")
        kept[start:stop:stride] = True
        return
    mask = np.asarray(answer.detach().cpu() if hasattr(answer, "detach") else answer)
    if mask.dtype != bool or mask.shape not in ((), kept.shape):
        raise ValueError(f"{mask.dtype} of shape {mask.shape}" if mask.ndim else f"{answer!r:.60}")
    kept[:] = mask


def _numbering(lengths: Array, windows: StepWindows, kept: Array | None) -> Numbering:
    """Number the steps that are kept, and whose windows are not dropped."""
    dropping = [offsets for name, offsets in windows.fixed.items() if windows.edges[name] == "drop"]
    reach = np.concatenate([[0], *dropping])
    firsts, counts = np.full_like(lengths, -reach.min()), np.maximum(lengths - np.ptp(reach), 0)
    if kept is None and not windows.dropping_functions:
        return Numbering(firsts, counts)
    starts, masks = offsets_of(lengths), [np.empty(0, bool)]
    for number in np.flatnonzero(counts).tolist():
        steps = firsts[number] + np.arange(counts[number])
        own = np.ones(len(steps), bool) if kept is None else kept[starts[number] + steps]
        masks.append(windows.stay_inside(steps, lengths[number], own))
    return Numbering(firsts, counts, np.concatenate(masks))
