"""Recycled memory for large arrays.

The allocator returns large blocks to the system, and faulting their pages back in costs more than
parsing a batch. So a pool keeps its blocks and leases them out. A lease ends when the last view of
the block dies. Pinned and shared memory are leased in the same way, by subclasses.
"""

import math
import weakref
from collections import deque
from contextlib import suppress
from typing import Any

import numpy as np

from .interface import Array

SMALL = 1 << 16
"""Below this many bytes, an array is left to the ordinary allocator."""

# Sizes vary from batch to batch, and each would keep idle blocks of its own. So a block also
# serves for arrays up to this many times smaller, and takes the place of their blocks.
_REACH = 4
_BYTE = np.dtype(np.uint8)


class Receipt(weakref.ref[Any]):
    """A notice that the last view of a lease has died."""

    __slots__ = ("label",)
    label: Any


class _Lease:
    __slots__ = ("__array_interface__", "__weakref__", "block", "receipt")


class Block:
    """Some bytes of memory, which can be leased out again and again."""

    def __init__(self, array: Array) -> None:
        # Describing the memory to NumPy takes longer than leasing it, so the description is kept.
        self.array, self._interface = array, array.__array_interface__

    def lease(self, label: Any, receipts: deque[Receipt]) -> Array:
        """Return a view of the block. Once all views of that have died, `receipts` gets `label`.

        No Python code runs then, since a Ctrl-C that lands in a finalizer is lost. A deque's ends
        are atomic, so there is no lock to carry across a fork either.
        """
        lease: Any = _Lease()
        lease.block, lease.__array_interface__ = self.array, self._interface
        lease.receipt = Receipt(lease, receipts.append)
        lease.receipt.label = label
        return np.asarray(lease)

    def is_busy(self) -> bool:
        """Whether a device or another process still reads the block, though no view is left."""
        return False


class BufferPool:
    """A pool of blocks of ordinary memory. Threads may share one."""

    max_idle_bytes: int | None = 1 << 28
    """Idle blocks beyond this are evicted. None never evicts one."""

    def __init__(self) -> None:
        self._idle: dict[int, deque[Receipt]] = {}  # By the blocks' capacity, oldest first.

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any], reach: int = _REACH) -> Array:
        """Like `np.empty`. It may take a block up to `reach` times as large as it needs."""
        size = math.prod(shape) * dtype.itemsize
        if size < SMALL:
            return np.empty(shape, dtype)
        return np.ndarray(shape, dtype, self.lease(size, reach))

    def lease(self, size: int, reach: int = _REACH) -> Array:
        """Return a block of at least `size` bytes, however few those are."""
        capacity = larger = self._capacity(size)
        while (block := self._take_idle(larger)) is None:
            if (larger := self._capacity(larger + 1)) > reach * capacity:
                return self._lease_new(capacity)
        return block.lease(block, self._idle[larger])

    def _capacity(self, size: int) -> int:
        step = 1 << size.bit_length() - 2  # So blocks hold 2, 3, 4, 6, 8, 12, ... times some unit.
        return -(-size // step) * step

    def _new_block(self, capacity: int) -> Block | None:
        """Return a new block, or None if ordinary memory has to serve instead."""
        array = np.empty(capacity + 64, np.uint8)
        return Block(array[-array.ctypes.data % 64 :][:capacity])  # As torch aligns its tensors.

    def _take_idle(self, capacity: int) -> Block | None:
        idle, busy, block = self._idle.get(capacity), [], None
        while idle and block is None:
            try:
                receipt = idle.pop()  # The newest is the likeliest to be in the CPU's cache.
            except IndexError:  # Another thread got there first.
                break
            if receipt.label.is_busy():
                busy.append(receipt)
            else:
                block = receipt.label
        if busy:
            self._idle[capacity].extend(reversed(busy))
        return block

    def _lease_new(self, capacity: int) -> Array:
        most = None
        if self.max_idle_bytes is not None:
            most = min(256, self.max_idle_bytes // capacity)
            self._evict(capacity, self.max_idle_bytes)
        if (block := self._new_block(capacity)) is None:
            return _ordinary.lease(capacity)
        return block.lease(block, self._idle.setdefault(capacity, deque(maxlen=most)))

    def _evict(self, new_capacity: int, room: int) -> None:
        """Drop the idle blocks that a new one replaces, and the largest of those over `room`."""
        for capacity, idle in sorted(self._idle.copy().items()):
            is_outgrown = capacity < new_capacity <= _REACH * capacity
            with suppress(IndexError):  # Another thread got there first.
                while capacity * len(idle) > (0 if is_outgrown else max(room, 0)):
                    idle.popleft()
            room -= capacity * len(idle)


_ordinary = BufferPool()
empty = _ordinary.empty


def empty_bytes(size: int, reach: int = _REACH) -> Array:
    return empty((size,), _BYTE, reach)
