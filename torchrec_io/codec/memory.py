"""Recycled memory for large arrays.

The allocator returns large blocks to the system, and faulting their pages back in costs more than
parsing a batch. So blocks are kept, and one is reused once the last view of it has died.
"""

import math
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from .interface import Array

SMALL = 1 << 16
"""Below this many bytes, an array is left to the ordinary allocator."""

_MAX_IDLE_BYTES = 1 << 28

# Sizes vary from bundle to bundle, and each would keep idle blocks of its own. So a block also
# serves for arrays up to this many times smaller, and takes the place of their blocks.
_REACH = 4


class Receipt(weakref.ref[Any]):
    """Says that the last view of a loan has died."""

    __slots__ = ("label",)
    label: Any


class Lendable:
    """A block of memory. Describing it to NumPy takes longer than lending it, so that is kept."""

    __slots__ = ("block", "interface")

    def __init__(self, block: Array) -> None:
        self.block, self.interface = block, block.__array_interface__

    def lend(self, label: Any, receipts: deque[Receipt]) -> Array:
        """Return a view. Once all views of that have died, `receipts` gets `label`.

        No Python code runs then, since a Ctrl-C that lands in a finalizer is lost. A deque's ends
        are atomic, so there is no lock to carry across a fork either.
        """
        loan: Any = _Loan()
        loan.block, loan.__array_interface__ = self.block, self.interface
        loan.receipt = Receipt(loan, receipts.append)
        loan.receipt.label = label
        return np.asarray(loan)


class _Loan:
    __slots__ = ("__array_interface__", "__weakref__", "block", "receipt")


def view_of(block: Array, size: int) -> Array:
    """Return the first bytes of a block, as an array that every later view keeps alive."""
    # NumPy points a view's `base` past other arrays to the owner, but stops at a memoryview.
    return np.frombuffer(block.data, np.uint8, size)


_idle: dict[int, deque[Receipt]] = {}  # By the blocks' size.


def empty(shape: tuple[int, ...], dtype: np.dtype[Any], reach: int = _REACH) -> Array:
    """Like `np.empty`. It may take a block up to `reach` times as large as it needs."""
    size = math.prod(shape) * dtype.itemsize
    if not SMALL <= size <= _MAX_IDLE_BYTES // 2:
        return np.empty(shape, dtype)
    capacity = _capacity(size)
    for larger in _capacities(capacity, reach * capacity):
        if idle := _idle.get(larger):
            with suppress(IndexError):  # Another thread got there first.
                # The block that came back last is the likeliest to be in the CPU's cache.
                block = idle.pop().label
                return np.ndarray(shape, dtype, block.lend(block, idle))
    block = _new_block(capacity)
    return np.ndarray(shape, dtype, block.lend(block, _idle[capacity]))


def _capacity(size: int) -> int:
    step = 1 << size.bit_length() - 2  # So a block holds 2, 3, 4, 6, 8, 12, ... times some unit.
    return -(-size // step) * step


def _capacities(capacity: int, most: int) -> Iterator[int]:
    while capacity <= most:
        yield capacity
        capacity = _capacity(capacity + 1)


def empty_bytes(size: int, reach: int = _REACH) -> Array:
    return empty((size,), np.dtype(np.uint8), reach)


def _new_block(capacity: int) -> Lendable:
    _idle.setdefault(capacity, deque(maxlen=min(64, _MAX_IDLE_BYTES // capacity)))
    room = _MAX_IDLE_BYTES
    for size, blocks in sorted(_idle.copy().items()):
        is_outgrown = size < capacity <= _REACH * size
        with suppress(IndexError):  # Another thread got there first.
            while size * len(blocks) > (0 if is_outgrown else max(room, 0)):
                blocks.popleft()
        room -= size * len(blocks)
    block = np.empty(capacity + 64, np.uint8)
    return Lendable(block[-block.ctypes.data % 64 :])  # As torch aligns its own tensors.
