"""The base class of our map-style datasets."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from ..codec import memory
from ..codec.interface import Allocate, Array
from ..features.fields import Schema
from ..features.seeds import Seeds, seeds_at
from . import bad_samples, randomness
from .batch.batcher import batch_for_main_process
from .batch.rows import as_dict, with_spec
from .batch.samples import Lazy, Samples, Transform, as_list
from .transfer import workers

# A bad sample's stand-in is near it if it can be, and so in the same split of the data.
_DISTANCES = [*range(9), *(n**3 for n in range(3, bad_samples.MAX_RUN))]


class Indexed(Dataset[Any], ABC):
    """A dataset in which `dataset[i]` is a sample, and `dataset[[i, j]]` or `[i:j]` a batch."""

    transform: Transform | None
    _schema: Schema
    """The specs that a sample is batched by."""
    _replaces = False

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def _samples(self, indices: Array, seeds: Seeds, allocate: Allocate) -> Samples:
        """Read and decode the samples at indices in range. Several threads call this at once."""

    @abstractmethod
    def _identity(self) -> object:
        """Return what tells this data from other data, wherever it is copied."""

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            index = np.arange(*index.indices(len(self)))
        if isinstance(index, Sequence) or np.ndim(index):
            return batch_for_main_process(self._get(index, workers.allocator()))
        return as_dict(self._get([operator.index(index)], memory.empty)[0])

    def __getitems__(self, indices: Sequence[int]) -> Sequence[Any]:
        """Read, check and parse many records at once. A DataLoader calls this for each batch."""
        if type(self).__getitem__ is Indexed.__getitem__:
            return as_list(self._get(indices, workers.allocator()))
        return as_list(one_by_one(self, indices, randomness.unplanned_seeds(len(indices))))

    def _get(self, indices: Any, allocate: Allocate) -> Samples:
        numbers = in_range(indices, len(self))
        return self._read_sound(numbers, randomness.unplanned_seeds(len(numbers)), allocate)

    def _read_sound(self, indices: Array, seeds: Seeds, allocate: Allocate) -> Samples:
        """Like `_samples`, with the bad ones replaced if `on_error` says so."""
        if not self._replaces:
            return self._samples(indices, seeds, allocate)

        def read(rows: Array, stand_in: int) -> Samples:
            chosen = (indices[rows] + _DISTANCES[stand_in]) % len(self)
            return self._samples(chosen, seeds_at(seeds, rows), allocate)

        return bad_samples.replacing(read, len(indices), "Replaced", allocate)


def in_range(indices: Any, size: int) -> Array:
    """Return indices as int64s from 0 to `size`, or raise."""
    numbers = np.asarray(indices)
    if not numbers.size:
        return np.empty(0, np.int64)
    if numbers.dtype.kind not in "iuO" or numbers.ndim != 1:
        raise TypeError(f"Indices must be a flat list of integers, not {indices!r:.60}.")
    low, high = int(numbers.min()), int(numbers.max())
    if low < -size or high >= size:
        bad = high if high >= size else low
        raise IndexError(f"Index {bad} is out of range for {size:,} records.")
    numbers = numbers.astype(np.int64, copy=False)
    return numbers % size if low < 0 else numbers


def one_by_one(dataset: Any, indices: Sequence[Any], seeds: Seeds, lock: Any = None) -> Samples:
    """Return samples that are each read by the dataset's own `__getitem__`, under any lock."""

    def sample(row: int) -> Any:
        with lock or nullcontext():
            found = randomness.call(dataset.__getitem__, seeds, row, "dataset", indices[row])
        return with_spec(found, dataset._schema) if isinstance(dataset, Indexed) else found

    return Lazy(sample, len(indices))
