"""What our map-style datasets share."""

import hashlib
import operator
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Dataset, Subset

from ..codec import memory
from ..codec.interface import Allocate, Array
from ..features.fields import Field
from ..features.keys import Keys
from . import randomness
from .batch import batcher
from .batch.rows import Lazy, Transform, made, plain, with_specs
from .transfer import handoff


class Indexed(Dataset[Any], ABC):
    """`dataset[i]` is a sample; `dataset[[i, j]]` and `dataset[i:j]` are batches."""

    transform: Transform | None

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def _samples(self, indices: Array, keys: Keys, allocate: Allocate) -> Sequence[Any]:
        """Do a `Job` for indices that are in range. Several threads call this at once."""

    @abstractmethod
    def _identity(self) -> object:
        """Return what tells this data from other data, wherever it is copied."""

    @abstractmethod
    def _fields(self) -> list[Field]:
        """Return what a sample is batched by."""

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            index = np.arange(*index.indices(len(self)))
        if isinstance(index, Sequence) or np.ndim(index):
            allocate = handoff.allocator()
            return handoff.for_main_process(batcher.collate(self._get(index, allocate), allocate))
        return plain(self._get([operator.index(index)], memory.empty)[0])

    def __getitems__(self, indices: Sequence[int]) -> Sequence[Any]:
        """Read, check and parse many records at once. A DataLoader calls this for each batch."""
        if type(self).__getitem__ is Indexed.__getitem__:
            return self._get(indices, handoff.allocator())
        return made(_one_by_one(self, indices, randomness.unplanned_keys(len(indices))))

    def _get(self, indices: Any, allocate: Allocate) -> Sequence[Any]:
        numbers = _in_range(indices, len(self))
        return made(self._samples(numbers, randomness.unplanned_keys(len(numbers)), allocate))


def _in_range(indices: Any, size: int) -> Array:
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


def fetch(dataset: Any, indices: Array, keys: Keys, allocate: Allocate) -> Sequence[Any]:
    """Do a `Job` on any map-style dataset, without bypassing a method that a subclass has."""
    if type(dataset) is Subset:
        inner = [dataset.indices[index] for index in indices.tolist()]
        if isinstance(dataset.dataset, Indexed):
            return fetch(dataset.dataset, _in_range(inner, len(dataset.dataset)), keys, allocate)
        if np.ndim(inner) == 1 and np.asarray(inner).dtype.kind in "iu":
            return fetch(dataset.dataset, np.asarray(inner), keys, allocate)
    batched = getattr(type(dataset), "__getitems__", None)
    if batched is Indexed.__getitems__ and type(dataset).__getitem__ is Indexed.__getitem__:
        return dataset._samples(indices, keys, allocate)  # type: ignore[no-any-return]
    if batched in (None, Indexed.__getitems__):
        return _one_by_one(dataset, indices.tolist(), keys)
    return randomness.call(dataset.__getitems__, keys, None, "dataset", indices.tolist())  # type: ignore[no-any-return]


def _one_by_one(dataset: Any, indices: Sequence[Any], keys: Keys) -> Sequence[Any]:
    fields = dataset._fields() if isinstance(dataset, Indexed) else None

    def sample(row: int) -> Any:
        found = randomness.call(dataset.__getitem__, keys, row, "dataset", indices[row])
        return found if fields is None else with_specs(found, fields)

    return Lazy(sample, len(indices))


def identity(dataset: Any) -> object:
    if isinstance(dataset, Indexed):
        return dataset._identity()
    if isinstance(dataset, Subset):
        indices: Any = dataset.indices
        if not isinstance(indices, range):
            indices = hashlib.sha256(np.asarray(indices, "<i8").tobytes()).hexdigest()
        return identity(dataset.dataset), indices
    if isinstance(dataset, ConcatDataset):
        return [identity(part) for part in dataset.datasets]
    return len(dataset)
