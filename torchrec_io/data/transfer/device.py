"""Carrying batches to a device. `Collate` and `Loader` both do it with these steps:

1. `allocate` lets a job parse large arrays straight into pinned memory.
2. `stage` copies whatever else the batch holds into pinned memory.
3. `send` starts the copies on the side stream, and records an event after them.
4. `receive` has the consumer's stream wait for that event. Only this needs the loop's thread.
"""

import math
import os
from typing import Any, NamedTuple

import numpy as np
import torch

from ...codec import memory
from ...codec.interface import Array
from . import buffers as packing
from . import gpu
from .buffers import Slot
from .pinned import Buffer, Pinned
from .tensors import is_plain, map_leaves

_ALIGNMENT = 256


class Staged(NamedTuple):
    batch: Any
    slots: list[Slot]
    buffers: list[Buffer]
    has_others: bool
    """Whether some tensor is not plain: sparse, say, or already on a device."""


class Sent(NamedTuple):
    batch: Any
    copies: list[torch.Tensor]
    event: Any
    has_others: bool


class Transfer:
    """Any thread may take any step."""

    def __init__(self, device: torch.device) -> None:
        self._link = gpu.link_to(device)
        self._pinned = Pinned(self._link)

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        size = math.prod(shape) * dtype.itemsize
        if size < memory.SMALL:
            return np.empty(shape, dtype)
        return self._pinned.reserve(size)[1].view(dtype).reshape(shape)

    def stage(self, batch: Any) -> Staged:
        plain: list[torch.Tensor] = []
        others: list[torch.Tensor] = []

        def note(leaf: Any) -> Any:
            if isinstance(leaf, torch.Tensor):
                (plain if is_plain(leaf) else others).append(leaf)
            return leaf

        batch = map_leaves(note, batch)
        slots, buffers = packing.pack(plain, self._pinned.adopt, self._pinned.reserve, _ALIGNMENT)
        return Staged(batch, slots, buffers, bool(others))

    def send(self, staged: Staged) -> Sent:
        copies, event = self._link.copy([buffer.source for buffer in staged.buffers])
        for buffer in staged.buffers:
            if buffer.block is not None:
                buffer.block.event = event
        views = (packing.view_on_device(copies[slot[0]], slot) for slot in staged.slots)
        batch = map_leaves(lambda leaf: next(views) if is_plain(leaf) else leaf, staged.batch)
        return Sent(batch, copies, event, staged.has_others)

    def receive(self, sent: Sent) -> Any:
        """Return the batch, ready for the stream that is current."""
        self._link.wait(sent.event)
        for copy in sent.copies:  # Their memory belongs to the side stream.
            self._link.record_stream(copy)
        if not sent.has_others:
            return sent.batch
        self._link.wait_for_default()
        return map_leaves(self._move, sent.batch)

    def _move(self, leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        if leaf.device == self._link.device and leaf.layout is torch.strided and not leaf.is_nested:
            self._link.record_stream(leaf)
        return leaf.to(self._link.device)


class Transfers:
    """One transfer for each GPU that a device has meant, kept for its owner's life."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._known: dict[tuple[torch.device, int], Transfer] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Transfers, (self.device,)

    def current(self) -> Transfer:
        device = gpu.resolve(self.device)
        if (key := (device, os.getpid())) not in self._known:  # A fork makes its own.
            self._known[key] = Transfer(device)
        return self._known[key]
