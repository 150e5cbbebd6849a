"""Reading any map-style dataset, through torch's `Subset` and `ConcatDataset`.

Our own datasets are read a batch at a time. No method that a subclass overrides is bypassed.
"""

import hashlib
import threading
import weakref
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from ..codec.interface import Allocate, Array
from ..features.fields import Schema
from ..features.seeds import Seeds, seeds_at
from . import randomness
from .batch.rows import as_dict
from .batch.samples import Lazy, Samples, interleave
from .indexed import Indexed, in_range, one_by_one

_this_thread = threading.local()
_locks: "weakref.WeakValueDictionary[int, threading.RLock]" = weakref.WeakValueDictionary()


def read(
    dataset: Any, given: Schema | None, indices: Any, seeds: Seeds, allocate: Allocate
) -> Samples:
    """Return the samples at some indices.

    If a plain `Collate` will batch them, `given` is its `features`, which may be empty.
    """
    if type(dataset) is Subset:
        indices = [dataset.indices[index] for index in _as_list(indices)]
        if type(whole := dataset.dataset) is ConcatDataset or is_ours(whole):
            indices = in_range(indices, len(whole))  # type: ignore[arg-type]
        return read(whole, given, indices, seeds, allocate)
    if type(dataset) is ConcatDataset:
        return _read_concatenated(dataset, given, indices, seeds, allocate)
    if is_ours(dataset):
        return dataset._read_sound(indices, seeds, allocate)  # type: ignore[no-any-return]
    if getattr(type(dataset), "__getitems__", None) in (None, Indexed.__getitems__):
        return one_by_one(dataset, _as_list(indices), seeds, _turn_at(dataset))
    with _turn_at(dataset):
        return randomness.call(dataset.__getitems__, seeds, None, "dataset", _as_list(indices))  # type: ignore[no-any-return]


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
        return Lazy(lambda row: as_dict(samples[row]), len(own))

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


def _as_list(indices: Any) -> list[Any]:
    return indices if isinstance(indices, list) else indices.tolist()  # type: ignore[no-any-return]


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
    return len(dataset)
