"""Carrying batches to a device. `Collate` and `Loader` both do it with these steps:

1. `allocate` lets a job parse large arrays straight into pinned memory.
2. `stage` copies whatever else the batch holds into pinned memory.
3. `send` starts the copies on the side stream, and makes the batch's tensors.
4. `receive` has the consumer's stream wait for the copies.

Any thread may take the first two steps. A Loader takes the others on the loop's thread.
"""

import functools
import os
import threading
from typing import Any, NamedTuple

import torch

from ...codec import memory
from ...codec.interface import Array
from . import gpu
from .buffers import Layout, address_of, pack
from .gpu import Link
from .tensors import FlatBatch, map_leaves, view_as_tensor

MAX_PINNED_BYTES = 1 << 32
_MIN_BLOCK = 1 << 12


class _PinnedBlock(memory.Block):
    event: Any = None
    """Follows the last copy from the block."""

    def is_busy(self) -> bool:
        return self.event is not None and not self.event.query()


class PinnedPool(memory.BufferPool):
    """A pool of pinned blocks. One is reused once nothing views it and its copy has finished.

    Past `MAX_PINNED_BYTES`, ordinary memory serves: its copies are slower, but nobody has to wait
    for another's block.
    """

    max_idle_bytes = None  # PyTorch would only cache a block that was evicted.

    def __init__(self, link: Link) -> None:
        super().__init__()
        self._link = link
        self._blocks: dict[int, _PinnedBlock] = {}  # By address.
        self._lock = threading.Lock()
        self.nbytes = 0

    def reserve(self, size: int) -> Array:
        return self.lease(size)[:size]

    def adopt(self, array: Array) -> bool:
        return address_of(array) in self._blocks

    def hold_until(self, event: Any, arrays: list[Array]) -> None:
        """Keep these arrays' blocks from being reused until an event has passed."""
        for block in map(self._blocks.get, map(address_of, arrays)):
            if block is not None:
                block.event = event

    def _capacity(self, size: int) -> int:
        return max(1 << (size - 1).bit_length(), _MIN_BLOCK)  # As PyTorch would round it.

    def _new_block(self, capacity: int) -> memory.Block | None:
        with self._lock:
            if self.nbytes + capacity > MAX_PINNED_BYTES:
                return None
            block = _PinnedBlock(self._link.pinned(capacity).numpy())
            self._blocks[address_of(block.array)] = block
            self.nbytes += capacity
        return block


class Sent(NamedTuple):
    """A batch whose copies to the device have begun."""

    batch: Any
    copies: list[torch.Tensor]
    event: Any
    has_other_tensors: bool


class Transfer:
    """The way to one device: its side stream, and the pinned memory that feeds it."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._link = gpu.link_to(device)
        self._pinned = PinnedPool(self._link)
        self.allocate = self._pinned.empty

    def stage(self, batch: Any) -> tuple[FlatBatch, Layout, list[Array]]:
        flat = batch if type(batch) is FlatBatch else FlatBatch.of(batch, torch.Tensor)
        layout, buffers = pack(flat.arrays, self._pinned.adopt, self._pinned.reserve)
        flat.arrays = []  # What was copied can be reused now.
        return flat, layout, buffers

    def send(self, staged: tuple[FlatBatch, Layout, list[Array]]) -> Sent:
        if torch.is_inference_mode_enabled():  # The loop's mode is not the batch's.
            with torch.inference_mode(False):
                return self.send(staged)
        flat, layout, buffers = staged
        copies, event = self._link.copy(list(map(view_as_tensor, buffers)))
        if event is not None:
            self._pinned.hold_until(event, buffers)
        batch = flat.filled(layout.tensors(*copies))
        return Sent(batch, copies, event, flat.has_other_tensors)

    def receive(self, sent: Sent) -> Any:
        """Return the batch, ready for the stream that is current."""
        self._link.wait(sent.event)
        for copy in sent.copies:  # Their memory belongs to the side stream.
            self._link.record_stream(copy)
        if not sent.has_other_tensors:
            return sent.batch
        self._link.wait_for_default()
        return map_leaves(self._move, sent.batch)

    def _move(self, leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        if leaf.device == self._link.device and leaf.layout is torch.strided and not leaf.is_nested:
            self._link.record_stream(leaf)
        return leaf.to(self._link.device)


def transfer_to(device: torch.device) -> Transfer:
    """Return this process's one transfer to a device. Plain "cuda" means this thread's GPU.

    It is never freed, so pinned memory outlives every copy from it. And the CUDA allocator caches
    blocks by stream, so a new side stream would strand them.
    """
    return _transfer(gpu.resolve(device), os.getpid())


@functools.cache
def _transfer(device: torch.device, pid: int) -> Transfer:
    return Transfer(device)
