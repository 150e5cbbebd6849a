"""How a batch gets from a DataLoader's worker to the main process.

PyTorch would create, map and unmap a segment for every tensor, which costs several times more than
parsing it. Here, large arrays travel in the recycled slab that they were parsed into. Small ones
share one slab, and are copied out of it on arrival.
"""

import copy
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
from ..compat.torch import StandIn, TensorStandIn, current_error
from . import slabs
from .buffers import Axes, Forms, layout_of, pack
from .tensors import FlatBatch, plain_arrays, to_torch, with_tensors

Arrival = Callable[[Any], Any]
"""Runs in the main process on a batch that has arrived there, which may be a `FlatBatch`."""

_PLACEHOLDER = pickle.PickleBuffer(bytearray())


def allocator() -> Allocate:
    """Return what a batch's arrays should be allocated with in this process."""
    return slabs.pool().allocate if slabs.AVAILABLE and get_worker_info() else memory.empty


def for_main_process(batch: Any, arrival: Arrival = with_tensors) -> Any:
    """Mark a finished batch to be handed over; or, outside a worker, let it arrive at once."""
    if get_worker_info() is None:
        return arrival(batch)
    if marked := _MARKED.get(type(batch := with_tensors(batch))):
        return marked.of(batch, arrival)
    return batch if arrival is with_tensors else Handover(batch, arrival)


class _Marked(StandIn):
    """A batch that the worker's queue hands over our way. To all other code, a plain container."""

    arrival: Arrival = staticmethod(with_tensors)

    @property
    def content(self) -> Any:
        return self.plain(self)

    @classmethod
    def of(cls, content: Any, arrival: Arrival) -> Any:
        batch: Any = cls(content)  # type: ignore[call-arg]
        batch.arrival = arrival
        return batch

    def copy(self) -> Any:
        return self.of(self, self.arrival)

    __copy__ = copy


class _Dict(_Marked, dict[Any, Any], plain=dict):
    def __or__(self, other: Any) -> Any:
        return self.of({**self, **other}, self.arrival)

    def __ror__(self, other: Any) -> Any:
        return self.of({**other, **self}, self.arrival)


class _Tuple(_Marked, tuple[Any, ...], plain=tuple):
    pass


class Collated(_Marked, list[Any], plain=list):
    """A batch that is a list, as tuples make. Its type tells it from a list of samples."""


_MARKED: dict[type, Any] = {dict: _Dict, tuple: _Tuple, list: Collated}
_MARKED |= {_Dict: _Dict, Collated: Collated}


class Handover:
    """A wrapper that has any value handed over as a batch is. Only its content arrives."""

    def __init__(self, content: Any, arrival: Arrival) -> None:
        self.content, self.arrival = content, arrival


def _reduce(batch: _Marked | Handover) -> tuple[Any, ...]:
    if not slabs.AVAILABLE:
        return _in_turn, (batch.arrival, with_tensors(batch.content))
    try:
        return _in_turn, (_unpack, batch.arrival, *_pack(batch.content))
    except Exception:
        # Raised here, in the queue's thread, it would be printed and the loop would wait for ever.
        return copy.copy, (current_error("as a worker handed over a batch"),)


def _in_turn(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function, and wrap any error so that the DataLoader raises it at its batch's turn."""
    try:
        return function(*arguments)
    except Exception:
        return current_error("as a batch arrived from a worker")


def _pack(content: Any) -> tuple[Any, ...]:
    """Return the arguments of `_unpack`."""
    names = None
    if type(content) is dict and (arrays := plain_arrays(list(content.values()))):
        names = list(content)
    elif type(content) is FlatBatch and content.names:
        names, arrays = content.names, content.arrays
    else:  # The rest of the batch may be large too, so its pickle travels as the last array.
        pickler = _Pickler(file := io.BytesIO())
        pickler.dump(content)
        arrays = [*pickler.arrays, np.frombuffer(file.getbuffer(), np.uint8)]
    pool = slabs.pool()
    layout, buffers = pack(arrays, pool.adopt, pool.reserve)
    return names, layout.forms, layout.axes, pool.send(buffers)


def _unpack(
    arrival: Arrival, names: list[Any] | None, forms: Forms, axes: Axes, parcel: slabs.Parcel
) -> Any:
    arrays = layout_of(forms, axes).arrays(*slabs.receive(parcel))
    content = FlatBatch(arrays, names) if names else pickle.loads(arrays.pop().data, buffers=arrays)
    return arrival(content)


class _Pickler(ForkingPickler):
    """Pickles a batch without its plain tensors, wherever those are, and collects their arrays.

    Each leaves an out-of-band buffer in its place, so `pickle.loads` takes the arrays as `buffers`.
    """

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, 5, True, lambda buffer: buffer is not _PLACEHOLDER)  # type: ignore[call-arg]
        self.arrays: list[Array] = []

    def reducer_override(self, value: Any) -> Any:
        value = value.plain() if isinstance(value, TensorStandIn) else value
        if type(value) is torch.Tensor and (arrays := plain_arrays([value])):
            self.arrays += arrays
            return to_torch, (_PLACEHOLDER,)
        if type(value) is FlatBatch:
            self.arrays += value.arrays
            return FlatBatch, ([_PLACEHOLDER] * len(value.arrays), value.names, value.template)
        is_plain_batch = isinstance(value, _Marked) and value.arrival is with_tensors
        return value.__reduce__() if is_plain_batch else NotImplemented


for _kind in (_Dict, _Tuple, Collated, Handover):
    ForkingPickler.register(_kind, _reduce)
