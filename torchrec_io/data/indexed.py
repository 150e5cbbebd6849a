"""Map-style datasets: the base class of ours, and reading any through `Subset` and `ConcatDataset`.

Our own are read a batch at a time. No method that a subclass overrides is bypassed.
"""

import hashlib
import operator
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Sequence, Sized
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Dataset, Subset

from ..codec import memory
from ..codec.interface import Allocate, Array
from ..features.columns import Columns
from ..features.fields import Schema
from ..features.seeds import Seeds, seeds_at
from . import bad_samples, randomness
from .batch.batcher import batch_for_main_process
from .batch.rows import with_spec, without_spec
from .batch.samples import Lazy, Samples, Transform, as_list, decoded, interleave
from .transfer import workers

# A bad sample's stand-in is near it if it can be, and so in the same split of the data.
_DISTANCES = [*range(9), *(n**3 for n in range(3, bad_samples.MAX_RUN))]
_this_thread = threading.local()
_locks: "weakref.WeakValueDictionary[int, threading.RLock]" = weakref.WeakValueDictionary()


class Indexed(Dataset[Any], ABC):
    """A dataset in which `dataset[i]` is a sample, and `dataset[[i, j]]` or `[i:j]` a batch."""

    transform: Transform | None
    _schema: Schema
    """The specs that a sample is batched by."""
    _replaces = False

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def _decode(self, indices: Array, seeds: Seeds, allocate: Allocate) -> Columns:
        """Read and decode the samples at indices in range. Several threads call this at once."""

    @abstractmethod
    def _identity(self) -> object:
        """Return what tells this data from other data, wherever it is copied."""

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            index = np.arange(*index.indices(len(self)))
        if isinstance(index, Sequence) or np.ndim(index):
            return batch_for_main_process(self._get(index, workers.allocator()))
        return without_spec(self._get([operator.index(index)], memory.empty)[0])

    def __getitems__(self, indices: Sequence[int]) -> Sequence[Any]:
        """Read, check and parse many records at once. A DataLoader calls this for each batch."""
        if type(self).__getitem__ is Indexed.__getitem__:
            return as_list(self._get(indices, workers.allocator()))
        return as_list(one_by_one(self, indices, randomness.unplanned_seeds(len(indices))))

    def _get(self, indices: Any, allocate: Allocate) -> Samples:
        numbers = in_range(indices, len(self))
        return self._samples(numbers, randomness.unplanned_seeds(len(numbers)), allocate)

    def _samples(self, indices: Array, seeds: Seeds, allocate: Allocate) -> Samples:
        """Return the samples, with the bad ones replaced if `on_error` says so."""
        if not self._replaces:
            return decoded(self._decode, indices, seeds, allocate, self.transform)

        def read(rows: Array, stand_in: int) -> Samples:
            chosen = (indices[rows] + _DISTANCES[stand_in]) % len(self)
            return decoded(self._decode, chosen, seeds_at(seeds, rows), allocate, self.transform)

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
    numbers = numbers.astype(np.int64)  # A copy: samples may be decoded again later.
    return numbers % size if low < 0 else numbers


def one_by_one(dataset: Any, indices: Sequence[Any], seeds: Seeds, lock: Any = None) -> Samples:
    """Return samples that are each read by the dataset's own `__getitem__`, under any lock."""

    def sample(row: int) -> Any:
        with lock or nullcontext():
            found = randomness.call(dataset.__getitem__, seeds, row, "dataset", indices[row])
        return with_spec(found, dataset._schema) if isinstance(dataset, Indexed) else found

    return Lazy(sample, len(indices))


def read(
    dataset: Any, given: Schema | None, indices: Any, seeds: Seeds, allocate: Allocate
) -> Samples:
    """Return the samples at some indices: an array of those in range, or a list of any.

    If a plain `Collate` will batch them, `given` is its `features`, which may be empty.
    """
    if type(dataset) is ConcatDataset or is_ours(dataset):
        if type(indices) is list:
            if indices and (isinstance(indices[0], slice) or np.ndim(indices[0])):
                return one_by_one(dataset, indices, seeds)  # Each is a batch.
            indices = in_range(indices, len(dataset))
        if type(dataset) is ConcatDataset:
            return _read_concatenated(dataset, given, indices, seeds, allocate)
        return dataset._samples(indices, seeds, allocate)  # type: ignore[no-any-return]
    indices = indices if isinstance(indices, list) else indices.tolist()
    if type(dataset) is Subset:
        return read(dataset.dataset, given, [dataset.indices[i] for i in indices], seeds, allocate)
    if getattr(type(dataset), "__getitems__", None) in (None, Indexed.__getitems__):
        return one_by_one(dataset, indices, seeds, _turn_at(dataset))
    with _turn_at(dataset):
        return randomness.call(dataset.__getitems__, seeds, None, "dataset", indices)  # type: ignore[no-any-return]


def _read_concatenated(
    dataset: ConcatDataset[Any],
    given: Schema | None,
    indices: Array,
    seeds: Seeds,
    allocate: Allocate,
) -> Samples:
    """Return the samples, with the random numbers, that `dataset[i]` would give one by one."""
    firsts = [0, *dataset.cumulative_sizes]

    def read_member(number: int, places: Array, allocate: Allocate) -> Samples:
        member, own = dataset.datasets[number], indices[places] - firsts[number]
        own_seeds = seeds_at(seeds, places)
        if type(member) is ConcatDataset:
            return _read_concatenated(member, given, own, own_seeds, allocate)
        if is_ours(base := under_subsets(member)):
            samples = read(member, given, own, randomness.wrapped_seeds(own_seeds), allocate)
            if _batches_alike(base._schema, given):
                return samples
        else:
            samples = one_by_one(member, own.tolist(), own_seeds, _turn_at(base))
        return Lazy(lambda row: without_spec(samples[row]), len(own))

    return interleave(np.searchsorted(firsts[1:], indices, "right"), read_member, allocate)


def take_turns() -> None:
    """Have this thread, and all others that call this, never be in one foreign dataset at once."""
    _this_thread.takes_turns = True


def _turn_at(dataset: Any) -> AbstractContextManager[Any]:
    if not hasattr(_this_thread, "takes_turns"):
        return nullcontext()
    return _locks.setdefault(id(dataset), threading.RLock())


def _batches_alike(own: Schema, given: Schema | None) -> bool:
    """Whether samples can keep their specs, though a `ConcatDataset`'s are plain dicts.

    They can if that changes no batch. Plain dicts are batched by `given`, or else stacked.
    """
    return given is not None and (own.matches(given) if given.fields else own.is_dense)


def under_subsets(dataset: Any) -> Any:
    return under_subsets(dataset.dataset) if type(dataset) is Subset else dataset


def is_ours(dataset: Any) -> bool:
    """Whether this is one of our datasets, and no subclass that reads in its own way."""
    kind = type(dataset)
    methods = getattr(kind, "__getitem__", None), getattr(kind, "__getitems__", None)
    return methods == (Indexed.__getitem__, Indexed.__getitems__)


def identity(dataset: Any) -> object:
    """Return what a saved state knows a dataset by. Another library's is known by its length."""
    if isinstance(dataset, Indexed):
        return dataset._identity()
    if isinstance(dataset, Subset):
        indices: Any = dataset.indices
        if not isinstance(indices, range):
            indices = hashlib.sha256(np.asarray(indices, "<i8").tobytes()).hexdigest()
        return identity(dataset.dataset), indices
    if isinstance(dataset, ConcatDataset):
        return [identity(part) for part in dataset.datasets]
    return len(dataset) if isinstance(dataset, Sized) else None
