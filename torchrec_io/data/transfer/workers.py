"""How a batch gets from a DataLoader's worker to the main process.

PyTorch would create, map and unmap a segment for every tensor, which costs several times more than
parsing it. Here, large tensors travel in the recycled slab that they were parsed into. Small ones
share one slab, and are copied out of it on arrival.
"""

import io
import pickle
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

from ...codec import memory
from ...codec.interface import Allocate, Array
from ..compat.torch import current_error, register_like
from ..ragged import Ragged
from . import buffers as packing
from . import slabs
from .tensors import is_plain, to_tensor

_INLINE = 1 << 14  # Up to this many bytes of small tensors simply go through the pipe.

Arrival = Callable[[Any], Any] | None
"""Runs in the main process on a batch that has arrived there."""

_Names = dict[str, bool]
"""A flat batch's keys, and whether each holds a `Ragged` rather than a tensor."""


def allocator() -> Allocate:
    """Return what a batch's arrays should be allocated with in this process."""
    return slabs.pool().empty if slabs.AVAILABLE and get_worker_info() else memory.empty


def for_main_process(batch: Any, arrival: Arrival = None) -> Any:
    """Mark a finished batch to be handed over; or, outside a worker, let it arrive at once."""
    if get_worker_info() is None:
        return arrival(batch) if arrival else batch
    if marked := _MARKED.get(type(batch)):
        batch = marked(batch)
        batch.arrival = arrival
        return batch
    return Handover(batch, arrival) if arrival else batch


class _Marked:
    """An ordinary container to a collate_fn that wraps ours. Only the worker's queue can tell."""

    plain: type
    arrival: Arrival = None

    @property
    def content(self) -> Any:
        return self.plain(self)

    def like(self, content: Any) -> Any:
        clone: Any = type(self)(content)  # type: ignore[call-arg]
        clone.arrival = self.arrival
        return clone

    def copy(self) -> Any:
        return self.like(self)

    __copy__ = copy

    def __reduce__(self) -> tuple[Any, ...]:
        return self.plain, (self.content,)


class _Dict(_Marked, dict[Any, Any]):
    plain = dict

    def __or__(self, other: Any) -> Any:
        return self.like({**self, **other})

    def __ror__(self, other: Any) -> Any:
        return self.like({**other, **self})


class _Tuple(_Marked, tuple[Any, ...]):
    plain = tuple


class Collated(_Marked, list[Any]):
    """The batch that tuples make. Its type also tells it from a list of samples."""

    plain = list


_MARKED: dict[type, Any] = {
    dict: _Dict,
    _Dict: _Dict,
    tuple: _Tuple,
    list: Collated,
    Collated: Collated,
}


class Handover:
    """Anything else that should be handed over as a batch is. It arrives as its content."""

    def __init__(self, content: Any, arrival: Arrival = None) -> None:
        self.content, self.arrival = content, arrival


class _Packer(ForkingPickler):
    """Pickles everything but plain tensors, which it collects."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.tensors: list[torch.Tensor] = []

    def reducer_override(self, value: Any) -> Any:
        is_plain_batch = isinstance(value, _Marked) and value.arrival is None
        return value.__reduce__() if is_plain_batch else NotImplemented

    def persistent_id(self, value: Any) -> int | None:
        if not is_plain(value):
            return None
        self.tensors.append(value)
        return len(self.tensors) - 1


def _reduce(batch: _Marked | Handover) -> tuple[Any, ...]:
    if not slabs.AVAILABLE:
        return _in_turn, (_arrive, batch.content, batch.arrival)
    try:
        return _in_turn, (_unpack, batch.arrival, *_pack(batch.content))
    except Exception:
        # Raised here, in the queue's thread, it would be printed and the loop would wait for ever.
        return _identity, (current_error("as a worker handed over a batch"),)


def _in_turn(function: Callable[..., Any], *arguments: Any) -> Any:
    """A DataLoader raises a wrapped error at its batch's turn, and can then go on."""
    try:
        return function(*arguments)
    except Exception:
        return current_error("as a batch arrived from a worker")


def _flatten(content: Any) -> tuple[_Names | None, list[torch.Tensor]]:
    """Return a batch's structure and its tensors. Without names, the last tensor is a pickle."""
    # Most batches are a flat dict, which is much quicker to describe than to pickle.
    if type(content) is dict and set(map(type, content)) == {str}:
        tensors: list[torch.Tensor] = []
        for value in content.values():
            tensors += [value.values, value.offsets] if type(value) is Ragged else [value]
        if all(map(is_plain, tensors)):
            return {name: type(value) is Ragged for name, value in content.items()}, tensors
    packer = _Packer(file := io.BytesIO())
    packer.dump(content)
    return None, [*packer.tensors, torch.frombuffer(file.getbuffer(), dtype=torch.uint8)]


def _unflatten(names: _Names | None, tensors: list[torch.Tensor]) -> Any:
    if names is None:
        return _Unpacker(tensors).load()
    rest = iter(tensors)
    return {
        name: Ragged(next(rest), next(rest)) if is_ragged else next(rest)
        for name, is_ragged in names.items()
    }


def _pack(content: Any) -> tuple[Any, ...]:
    names, tensors = _flatten(content)
    pool = slabs.pool()

    def reserve(size: int) -> tuple[slabs.Ticket | bytearray, Array]:
        if size > _INLINE:
            return pool.reserve(size)
        return (inline := bytearray(size)), np.frombuffer(inline, np.uint8)

    slots, buffers = packing.pack(tensors, pool.adopt, reserve, 16)
    return names, slots, buffers, pool.identity, pool.take_dropped()


def _unpack(
    arrival: Arrival,
    names: _Names | None,
    slots: list[packing.Slot],
    buffers: list[Any],
    identity: slabs.Identity,
    dropped: list[int],
) -> Any:
    inline = buffers[:1] if isinstance(buffers[0], bytearray) else []
    buffers = inline + slabs.receive(identity, buffers[len(inline) :], dropped)
    tensors = []
    for slot in slots:
        array = packing.view(buffers[slot[0]], slot)
        tensors.append(to_tensor(array if slot[0] else array.copy("K")))
    return _arrive(_unflatten(names, tensors), arrival)


class _Unpacker(pickle.Unpickler):
    def __init__(self, tensors: list[torch.Tensor]) -> None:
        super().__init__(io.BytesIO(tensors[-1].numpy().data))
        self._tensors = tensors

    def persistent_load(self, number: int) -> torch.Tensor:
        return self._tensors[number]


def _arrive(content: Any, arrival: Arrival) -> Any:
    return arrival(content) if arrival else content


def _identity(value: Any) -> Any:
    return value


ForkingPickler.register(Handover, _reduce)
for _kind in (_Dict, _Tuple, Collated):
    ForkingPickler.register(_kind, _reduce)
    register_like(_kind, _kind.plain)
