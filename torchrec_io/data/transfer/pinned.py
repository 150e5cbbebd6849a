"""Pinned memory, recycled and bounded."""

import threading
from typing import Any

from ...codec import memory
from ...codec.interface import Array
from .buffers import address_of
from .gpu import Link

MAX_BYTES = 1 << 32
_MIN_BLOCK = 1 << 12


class _PinnedBlock(memory.Block):
    def __init__(self, link: Link, capacity: int) -> None:
        super().__init__(link.pinned(capacity).numpy())
        self._link = link
        self.event: Any = None
        """Follows the last copy from the block."""

    def is_busy(self) -> bool:
        return self.event is not None and not self._link.has_passed(self.event)


class PinnedPool(memory.BufferPool):
    """A pool of pinned blocks. One is reused once nothing views it and its copy has finished.

    Past `MAX_BYTES`, ordinary memory serves: its copies are slower, but nobody has to wait for
    another's block.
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
            if self.nbytes + capacity > MAX_BYTES:
                return None
            block = _PinnedBlock(self._link, capacity)
            self._blocks[address_of(block.array)] = block
            self.nbytes += capacity
        return block
