"""How a batch gets from a DataLoader's worker to the main process.

PyTorch would create, map and unmap a segment for every tensor, which costs several times more than
parsing it. Here, large tensors travel in the recycled slab that they were parsed into. Small ones
share one slab, and are copied out of it on arrival.
"""

import io
import pickle
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any, NoReturn

import numpy as np
from torch.utils.data import get_worker_info

from ..codec.interface import Allocate, Array
from ..features.dtypes import BFLOAT16
from ..records import memory
from . import slabs
from .tensors import is_plain, to_array, to_tensor

Arrival = Callable[[Any], Any] | None
"""Runs in the main process on a batch that has arrived there."""


def allocator() -> Allocate:
    """Return what a batch's arrays should be allocated with in this process."""
    return slabs.pool().empty if slabs.AVAILABLE and get_worker_info() else memory.empty


def for_main_process(batch: Any, arrival: Arrival = None) -> Any:
    """Mark a finished batch to be handed over; or, outside a worker, let it arrive at once."""
    if get_worker_info() is None:
        return arrival(batch) if arrival else batch
    if type(batch) in (dict, _Batch):
        batch = _Batch(batch)
        batch.arrival = arrival
        return batch
    return Parcel(batch, arrival) if arrival else batch


class _Batch(dict[Any, Any]):
    """An ordinary dict to a collate_fn that wraps ours. Only the worker's queue can tell."""

    arrival: Arrival = None

    def __copy__(self) -> "_Batch":
        clone = _Batch(self)
        clone.arrival = self.arrival
        return clone

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class Parcel:
    """Anything that should be handed over as a batch is. It arrives as its content."""

    def __init__(self, content: Any, arrival: Arrival = None) -> None:
        self.content, self.arrival = content, arrival


class _Packer(ForkingPickler):
    """Pickles everything but plain tensors, which it collects."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.arrays: list[Array] = []

    def persistent_id(self, value: Any) -> int | None:
        if not is_plain(value):
            return None
        self.arrays.append(to_array(value))
        return len(self.arrays) - 1


def _reduce(batch: _Batch | Parcel) -> tuple[Any, ...]:
    content = batch.content if isinstance(batch, Parcel) else dict(batch)
    if not slabs.AVAILABLE:
        return _arrive, (content, batch.arrival)
    try:
        return _unpack, _pack((content, batch.arrival))
    except Exception as error:
        # Raised here, in the queue's thread, it would be printed and the loop would wait for ever.
        kind = MemoryError if isinstance(error, MemoryError) else RuntimeError
        return _fail, (
            kind,
            f"A worker could not hand over a batch. {type(error).__name__}: {error}",
        )


def _pack(message: Any) -> tuple[Any, ...]:
    file, pool = io.BytesIO(), slabs.pool()
    packer = _Packer(file)
    packer.dump(message)
    skeleton = np.frombuffer(file.getbuffer(), np.uint8)

    # An array's place is an offset into the first ticket or, if negative, a ticket of its own.
    places, large, small, size = [], [], [], 0
    for array in [*packer.arrays, skeleton]:
        if array.nbytes >= memory.SMALL:
            large.append(array)
            place = -len(large)
        else:
            small.append((array, place := size))
            size += (array.nbytes + 15) & ~15
        places.append((place, array.shape, array.dtype.char))
    ticket, shared = pool.reserve(max(size, 4096))
    for array, offset in small:
        np.ndarray(array.shape, array.dtype, shared, offset)[...] = array
    tickets = [ticket, *map(pool.send, large)]
    return pool.identity, tickets, pool.take_dropped(), places


def _unpack(
    identity: tuple[int, bytes],
    tickets: list[slabs.Ticket],
    dropped: list[int],
    places: list[tuple[int, tuple[int, ...], str]],
) -> Any:
    views, arrays = slabs.receive(identity, tickets, dropped), []
    for place, shape, code in places:
        dtype = BFLOAT16 if code == "V" else code
        if place < 0:
            arrays.append(views[-place].view(dtype).reshape(shape))
        else:
            arrays.append(np.ndarray(shape, dtype, views[0], place).copy())
    unpickler = _Unpacker(io.BytesIO(arrays.pop().data))
    unpickler.arrays = arrays
    return _arrive(*unpickler.load())


class _Unpacker(pickle.Unpickler):
    arrays: list[Array]

    def persistent_load(self, number: int) -> Any:
        return to_tensor(self.arrays[number])


def _arrive(content: Any, arrival: Arrival) -> Any:
    return arrival(content) if arrival else content


def _fail(kind: type[Exception], message: str) -> NoReturn:
    raise kind(message)


ForkingPickler.register(_Batch, _reduce)
ForkingPickler.register(Parcel, _reduce)
