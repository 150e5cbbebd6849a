"""The `collate_fn` that delivers tensors on a device."""

import os
import pickle
import warnings
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from ...features.fields import flatten
from ...features.spec import Features
from ..transfer import device as devices
from ..transfer import handoff
from ..transfer import torch_compat as pinning
from ..transfer.device import Device
from . import batcher as batching
from .rows import Transform


class Collate:
    """A `collate_fn` that returns a dict of tensors, on the CPU or on a device.

    A batch crosses the bus in one asynchronous copy from pinned memory. Workers never touch CUDA:
    the copy starts when the batch arrives in the main process.

    Args:
        device: Where the tensors go. "cuda" is whichever GPU is current when a batch arrives.
        transform: Maps a whole batch, after the copy. So uint8 can cross the bus, and be
            normalised on the device. Without a device, it runs in the worker.
        features: The specs to batch plain dicts by, such as a `ConcatDataset` gives. Samples that
            come straight from a dataset know their own.

    Example:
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
        features: Features | None = None,
    ) -> None:
        self._fields = [] if features is None else flatten(features)
        self._destination = Destination(devices.check(device), transform)

    def __call__(self, samples: Any) -> Any:
        # With batch_size=None, a DataLoader passes on a batch that the dataset has made.
        is_batch = isinstance(samples, handoff.Collated | bytes) or hasattr(samples, "_fields")
        if isinstance(samples, Sequence) and not is_batch:
            samples = batching.collate(samples, self._fields)
        if self._destination.device is not None:
            return handoff.for_main_process(samples, self._destination.arrival())
        return handoff.for_main_process(self._destination.finish(samples))


class Destination:
    """What is done to a batch once it is made. A worker's batches name it by its token."""

    def __init__(
        self, device: torch.device | None, transform: Any, token: bytes | None = None
    ) -> None:
        self.device, self._transform = device, transform
        self._token = token or os.urandom(16)
        _destinations[self._token] = self

    def finish(self, batch: Any) -> Any:
        """Apply the transform."""
        if isinstance(self._transform, bytes):
            self._transform = pickle.loads(self._transform)
        return batch if self._transform is None else self._transform(batch)

    def __reduce__(self) -> tuple[Any, ...]:
        # The transform may hold CUDA tensors. It stays pickled until used, so in a worker for good.
        transform = self._transform
        if self.device is not None and not isinstance(transform, bytes):
            transform = pickle.dumps(transform)
        return _restore, (self.device, transform, self._token)

    def __deepcopy__(self, memo: object) -> "Destination":
        return self

    def arrival(self) -> "_Arrival":
        return _Arrival(self._token)

    def deliver(self, batch: Any) -> Any:
        assert self.device is not None
        staged = devices.stage(batch, devices.current(self.device))
        return pinning.exempt(self.finish(staged.unpack(staged.send())))


_destinations: weakref.WeakValueDictionary[bytes, Destination] = weakref.WeakValueDictionary()


def _restore(device: torch.device | None, transform: Any, token: bytes) -> Destination:
    return _destinations.get(token) or Destination(device, transform, token)


class _Arrival:
    def __init__(self, token: bytes, is_used: bool = False) -> None:
        self._token, self._is_used = token, is_used

    def __reduce__(self) -> tuple[Any, ...]:
        self._is_used = True
        return _Arrival, (self._token, True)

    def __del__(self) -> None:
        if not self._is_used:
            warnings.warn(
                "A batch from Collate(device=...) was taken apart in a worker, so it stays on the "
                "CPU and misses its transform. Edit the batch in place, and return it.",
                stacklevel=1,
            )

    def __call__(self, batch: Any) -> Any:
        self._is_used = True
        if (destination := _destinations.get(self._token)) is None:
            raise RuntimeError("Create Collate(device=...) in the main process, not in a worker.")
        return destination.deliver(batch)
