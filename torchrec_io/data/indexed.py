"""What our map-style datasets share."""

import hashlib
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from torch.utils.data import ConcatDataset, Dataset, Subset

from ..codec import memory
from ..codec.interface import Allocate, Array
from ..features.fields import Field
from ..features.seeds import Seeds
from . import bad_samples, randomness
from .batch import batcher
from .batch.rows import Lazy, Transform, made, plain, with_specs
from .transfer import workers as handoff

Fetch: TypeAlias = Callable[[slice, Seeds, Allocate], Sequence[Any]]
"""Does the `Job` for a part of some indices."""

# A bad sample's stand-in is near it if it can be, and so in the same split of the data.
_DISTANCES = [*range(9), *(n**3 for n in range(3, bad_samples.MAX_RUN))]


class Indexed(Dataset[Any], ABC):
    """`dataset[i]` is a sample; `dataset[[i, j]]` and `dataset[i:j]` are batches."""

    transform: Transform | None
    _replaces = False

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def _samples(self, indices: Array, seeds: Seeds, allocate: Allocate) -> Sequence[Any]:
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
        return made(_one_by_one(self, indices, randomness.unplanned_seeds(len(indices))))

    def _get(self, indices: Any, allocate: Allocate) -> Sequence[Any]:
        numbers = _in_range(indices, len(self))
        return made(
            self._sound_samples(numbers, randomness.unplanned_seeds(len(numbers)), allocate)
        )

    def _fetcher(self, indices: Array) -> Fetch:
        return lambda rows, seeds, allocate: self._sound_samples(indices[rows], seeds, allocate)

    def _reads_batches_together(self) -> bool:
        """Whether its jobs may have a `Part`."""
        return False

    def _sound_samples(self, indices: Array, seeds: Seeds, allocate: Allocate) -> Sequence[Any]:
        if not self._replaces:
            return self._samples(indices, seeds, allocate)

        def choices(row: int) -> Iterator[Callable[[], Sequence[Any]]]:
            for distance in _DISTANCES:
                other = (indices[[row]] + distance) % len(self)
                yield partial(self._samples, other, lambda: seeds()[[row]], memory.empty)

        whole = partial(self._samples, indices, seeds, allocate)
        return bad_samples.replacing(whole, choices, len(indices), "Replaced")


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


def fetcher(dataset: Any, indices: Array) -> Fetch:
    """Prepare jobs on any map-style dataset, without bypassing a method that a subclass has."""
    if type(dataset) is Subset and _is_ours(dataset.dataset):
        whole: Any = dataset.dataset
        inner = [dataset.indices[index] for index in indices.tolist()]
        return fetcher(whole, _in_range(inner, len(whole)))
    if _is_ours(dataset):
        return dataset._fetcher(indices)  # type: ignore[no-any-return]
    return lambda rows, seeds, allocate: _fetch_foreign(dataset, indices[rows].tolist(), seeds)


def reads_batches_together(dataset: Any) -> bool:
    if type(dataset) is Subset:
        return reads_batches_together(dataset.dataset)
    return _is_ours(dataset) and dataset._reads_batches_together()


def _is_ours(dataset: Any) -> bool:
    kind = type(dataset)
    if kind is Subset:
        return _is_ours(dataset.dataset)
    return issubclass(kind, Indexed) and all(
        getattr(kind, name) is getattr(Indexed, name) for name in ("__getitem__", "__getitems__")
    )


def _fetch_foreign(dataset: Any, indices: list[Any], seeds: Seeds) -> Sequence[Any]:
    if type(dataset) is Subset:
        return _fetch_foreign(dataset.dataset, [dataset.indices[i] for i in indices], seeds)
    if getattr(type(dataset), "__getitems__", None) in (None, Indexed.__getitems__):
        return _one_by_one(dataset, indices, seeds)
    return randomness.call(dataset.__getitems__, seeds, None, "dataset", indices)  # type: ignore[no-any-return]


def _one_by_one(dataset: Any, indices: Sequence[Any], seeds: Seeds) -> Sequence[Any]:
    fields = dataset._fields() if isinstance(dataset, Indexed) else None

    def sample(row: int) -> Any:
        found = randomness.call(dataset.__getitem__, seeds, row, "dataset", indices[row])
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
