"""The `collate_fn` that delivers tensors on a device."""

import os
import pickle
import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any, TypeGuard

import torch
from torch.utils.data import get_worker_info

from ...codec.interface import Allocate
from ...errors import warn
from ...features.fields import Schema, flatten
from ...features.seeds import Seeds
from ...features.spec import Features, Spec
from .. import randomness
from ..compat.torch import unpinnable
from ..transfer import gpu, workers
from ..transfer.device import transfer_to
from ..transfer.gpu import Device
from ..transfer.tensors import map_leaves, with_tensors
from . import batcher
from .samples import Transform


class Collate:
    """A `collate_fn` that returns a dict of tensors, on the CPU or on a device.

    A batch crosses the bus from pinned memory, on a side stream. Workers never touch CUDA: the
    copy starts when the batch arrives in the main process.

    Args:
        device: Where the tensors go. "cuda" is whichever GPU is current when a batch arrives.
        transform: Maps a whole batch, after the copy. So uint8 can cross the bus, and be
            normalised on the device. Without a device, it runs in the worker.
        features: The specs to batch plain dicts by, such as a `ConcatDataset` gives, or values that
            a transform or `prepare` has made. Stored features know their own.

    Examples:
        >>> dataset = tio.TFRecordDataset("train.tfrecord", {"label": tio.Fixed(torch.int64)})
        >>> collate = tio.Collate(transform=lambda batch: batch["label"] * 10)
        >>> next(iter(DataLoader(dataset, batch_size=3, collate_fn=collate)))
        tensor([ 0, 10, 20])
    """

    def __init__(
        self,
        device: Device | None = None,
        *,
        transform: Transform | None = None,
        features: Features | Spec | None = None,
    ) -> None:
        self._schema = Schema([] if features is None else flatten(features))
        self._destination = Destination(gpu.check(device), transform)

    def __call__(self, samples: Any) -> Any:
        seeds, destination = randomness.batch_seeds(), self._destination
        # With batch_size=None, a DataLoader passes on a batch that the dataset has made.
        is_batch = isinstance(samples, workers.Collated | bytes) or hasattr(samples, "_fields")
        if isinstance(samples, Sequence) and not is_batch:
            samples = batcher.collate(samples, destination.allocator(), self._schema)
        if destination.device is not None:
            return workers.for_main_process(samples, destination.arrival(seeds))
        return workers.for_main_process(destination.finish(samples, seeds))


def is_plain(collate_fn: object) -> TypeGuard[Collate]:
    """Whether this is a `Collate` whose work a Loader may do in steps: no subclass overrides it."""
    return isinstance(collate_fn, Collate) and type(collate_fn).__call__ is Collate.__call__


class Destination:
    """A `Collate`'s device and transform. A worker's batches find the main process's by token."""

    def __init__(self, device: torch.device | None, transform: Any, token: bytes = b"") -> None:
        self.device, self._transform = device, transform
        self._token = token or os.urandom(16)
        _destinations[self._token] = self

    def __reduce__(self) -> tuple[Any, ...]:
        # The transform may hold CUDA tensors. It stays pickled until used, so in a worker for good.
        transform = self._transform
        if self.device is not None and not isinstance(transform, bytes | None):
            transform = pickle.dumps(transform)
        return _restore, (self.device, transform, self._token)

    def __deepcopy__(self, memo: object) -> "Destination":
        return self

    def allocator(self) -> Allocate:
        if self.device is None or get_worker_info():
            return workers.allocator()
        return transfer_to(self.device).allocate

    def finish(self, batch: Any, seeds: Seeds | None) -> Any:
        """Apply the transform, if there is one. Otherwise a `FlatBatch` stays one."""
        if self._transform is None:
            return batch
        if isinstance(self._transform, bytes):
            self._transform = pickle.loads(self._transform)
        seeds = seeds or randomness.unplanned_seeds(1)
        batch = with_tensors(batch)
        return randomness.call(self._transform, seeds, None, "batch's transform", batch)

    def arrival(self, seeds: Seeds | None) -> workers.Arrival:
        seeds = randomness.portable(seeds) if seeds and self._transform is not None else None
        return (_Departure if get_worker_info() else partial)(_deliver, self._token, seeds)


_destinations: weakref.WeakValueDictionary[bytes, Destination] = weakref.WeakValueDictionary()


def _restore(device: torch.device | None, transform: Any, token: bytes) -> Destination:
    return _destinations.get(token) or Destination(device, transform, token)


def _deliver(token: bytes, seeds: Seeds | None, batch: Any) -> Any:
    """Carry a batch that is in the main process to its destination's device, and transform it."""
    if (destination := _destinations.get(token)) is None or destination.device is None:
        raise RuntimeError("Create Collate(device=...) in the main process, not in a worker.")
    transfer = transfer_to(destination.device)
    batch = transfer.receive(transfer.send(transfer.stage(batch)))
    return unpinnable(destination.finish(batch, seeds), map_leaves)


class _Departure(partial[Any]):
    """A delivery that is still in a worker. It warns if its batch is dropped and never sent."""

    _has_left = False

    def __reduce__(self) -> tuple[Any, ...]:
        self._has_left = True
        return partial, (self.func, *self.args)

    def __del__(self) -> None:
        if not self._has_left:
            warn(
                "A batch from Collate(device=...) was taken apart in a worker, so it stays on the "
                "CPU and misses its transform. Edit the batch in place, and return it."
            )
