"""Pinned memory, recycled and bounded."""

import threading
import weakref
from bisect import bisect
from collections.abc import Callable
from operator import attrgetter
from typing import Any, NamedTuple

import torch

from ...codec import memory
from ...codec.interface import Array
from .gpu import Link

MAX_BYTES = 1 << 32
_MIN_BLOCK = 1 << 12
_address = attrgetter("address")


class _Block:
    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor, self.array, self.address = tensor, tensor.numpy(), tensor.data_ptr()
        self.lease: Callable[[], Array | None] = lambda: None
        self.event: Any = None  # Follows the last copy from it.


class Buffer(NamedTuple):
    """Bytes to copy to a device."""

    source: torch.Tensor
    block: _Block | None
    lease: Any
    """Keeps the block from being reused."""


class Pinned:
    """A block is reused once nothing views it and its copy has finished.

    Blocks are never given back, since PyTorch would only cache them. Past `MAX_BYTES`, ordinary
    memory serves: its copies are slower, but nobody has to wait for another's block.
    """

    def __init__(self, link: Link) -> None:
        self._link = link
        self._by_size: dict[int, list[_Block]] = {}
        self._by_address: list[_Block] = []  # Replaced whole, so that `adopt` needs no lock.
        self._lock = threading.Lock()
        self.nbytes = 0

    def reserve(self, size: int) -> tuple[Buffer, Array]:
        """Return a buffer, and the array to fill it through."""
        capacity = max(1 << (size - 1).bit_length(), _MIN_BLOCK)  # As PyTorch would round it.
        with self._lock:
            block = next(filter(self._is_free, self._by_size.get(capacity, ())), None)
            if block is None and self.nbytes + capacity > MAX_BYTES:
                array = memory.empty_bytes(size)
                return Buffer(torch.from_numpy(array), None, None), array
            if block is None:
                block = _Block(self._link.pinned(capacity))
                self._by_size.setdefault(capacity, []).append(block)
                self._by_address = sorted([*self._by_address, block], key=_address)
                self.nbytes += capacity
            array = memory.view_of(block.array, size)
            block.lease, block.event = weakref.ref(array), None
        return Buffer(block.tensor[:size], block, array), array

    def adopt(self, tensor: torch.Tensor) -> Buffer | None:
        """Return the buffer that a tensor fills, if it lies in a block."""
        address, blocks = tensor.data_ptr(), self._by_address
        if at := bisect(blocks, address, key=_address):
            block = blocks[at - 1]
            if (start := address - block.address) < len(block.array):
                return Buffer(block.tensor[start : start + tensor.nbytes], block, tensor)
        return None

    def _is_free(self, block: _Block) -> bool:
        return block.lease() is None and (not block.event or self._link.has_passed(block.event))
