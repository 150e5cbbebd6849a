"""`BucketSampler`, which batches samples of similar length."""

import operator
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch.utils.data import Sampler

from ..codec.interface import Array
from ..errors import positive
from ..plan import order

_SPREAD = 0.9  # A bucket's shortest sample is about this share of its longest, or more.


class BucketSampler(Sampler[list[int]]):
    """A batch sampler whose batches have samples of similar length, and so need little padding.

    Every index comes once an epoch. Each epoch has other batches in another order, and as many.
    `Loader` tells it the epoch. Elsewhere it counts its passes, unless you call `set_epoch`.

    Args:
        lengths: Each sample's length, as `dataset.lengths(name)` gives them.
        max_tokens: The most that a batch's count of samples times its longest may be.
        batch_size: The most samples in a batch. Give this, `max_tokens` or both.
        seed: With the epoch, decides the batches. It must be the same on all ranks.

    Examples:
        >>> dataset = tio.TFRecordDataset("train.tfrecord", {"tokens": tio.VarLen("int64", pad=0)})
        >>> buckets = tio.BucketSampler(dataset.lengths("tokens"), max_tokens=18)
        >>> sorted(len(batch["tokens"]) for batch in tio.Loader(dataset, batch_sampler=buckets))
        [2, 2, 3, 3]
    """

    def __init__(
        self,
        lengths: Any,
        *,
        max_tokens: int | None = None,
        batch_size: int | None = None,
        seed: int = 0,
    ) -> None:
        max_tokens = positive("max_tokens", max_tokens)
        batch_size = positive("batch_size", batch_size)
        if max_tokens is None and batch_size is None:
            raise ValueError("Give max_tokens, batch_size or both.")
        lengths = np.asarray(lengths)
        if lengths.ndim != 1 or (
            lengths.size and (lengths.dtype.kind not in "iu" or lengths.min() < 0)
        ):
            raise ValueError("lengths must be one whole number for each sample, and none negative.")
        if max_tokens and lengths.max(initial=0) > max_tokens:
            raise ValueError(
                f"Sample {lengths.argmax():,} has the length {lengths.max():,}, over max_tokens="
                f"{max_tokens:,}. Raise that, or leave the long samples out with a Subset."
            )
        self._seed, self._epoch, self._counts_passes = operator.index(seed), 0, True
        self._longest_first = lengths.argsort(kind="stable")[::-1]
        self._buckets, self._batches = _bounds(lengths[self._longest_first], max_tokens, batch_size)

    def set_epoch(self, epoch: int) -> None:
        """Fix the batches of the passes that follow."""
        self._epoch, self._counts_passes = operator.index(epoch), False

    def __len__(self) -> int:
        return len(self._batches) - 1

    def __iter__(self) -> Iterator[list[int]]:
        seed = order.hash64("buckets", self._seed, self._epoch)
        self._epoch += self._counts_passes
        buckets = enumerate(np.split(self._longest_first, self._buckets[1:-1]))
        shuffled = [own[order.shuffled(len(own), order.hash64(seed, n))] for n, own in buckets]
        indices = np.concatenate(shuffled)
        for batch in order.shuffled(len(self), seed):
            yield indices[self._batches[batch] : self._batches[batch + 1]].tolist()


def _bounds(lengths: Array, max_tokens: int | None, batch_size: int | None) -> tuple[Array, Array]:
    """Cut descending lengths into buckets, and those into batches. Return the bounds of both.

    A bucket is a whole number of batches that would fit its longest sample, so its samples may be
    dealt to them in any way. It has at least two, or its batch would be the same each epoch.
    """
    rising, total = -lengths.astype(np.int64), len(lengths)
    buckets, batches = [0], []
    while (start := buckets[-1]) < total:
        longest = int(lengths[start])
        size = min(batch_size or total, max_tokens // max(longest, 1) if max_tokens else total)
        similar = int(rising.searchsorted(-int(longest * _SPREAD), "right")) - start
        buckets.append(min(start + size * max(2, similar // size), total))
        batches.append(np.arange(start, buckets[-1], size))
    return np.array(buckets), np.concatenate([*batches, [total]])
