"""Recycled memory for large arrays.

The allocator returns large blocks to the system, and faulting their pages back in costs more than
parsing a batch. So blocks are kept, and one is reused once the last view of it has died.
"""

import math
import weakref
from collections import deque
from typing import Any

import numpy as np

from .interface import Array

SMALL = 1 << 16
"""Below this many bytes, an array is left to the ordinary allocator."""

_MAX_IDLE_BYTES = 1 << 28
# A block comes back in a finalizer, which can run anywhere, even inside `empty`. A deque's ends
# are atomic, so there is no lock to deadlock on or to carry across a fork.
_idle: deque[Array] = deque(maxlen=64)
_leases: dict[int, tuple[weakref.ref[Array], Array]] = {}


def capacity_for(size: int) -> int:
    """Return the size of a new block, with room for the next batch to be a little larger."""
    return size + size // 8


def suits(capacity: int, size: int) -> bool:
    return size <= capacity <= size + size // 2


def view_of(block: Array, size: int) -> Array:
    """Return the first bytes of a block, as an array that every later view keeps alive."""
    # NumPy points a view's `base` past other arrays to the owner, but stops at a memoryview.
    return np.frombuffer(block.data, np.uint8, size)


def empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """Like `np.empty`."""
    size = math.prod(shape) * dtype.itemsize
    if not SMALL <= size <= _MAX_IDLE_BYTES // 2:
        return np.empty(shape, dtype)
    block = _take(size)
    lease = view_of(block, size)
    ref = weakref.ref(lease, _give_back)
    _leases[id(ref)] = ref, block
    return lease.view(dtype).reshape(shape)


def empty_bytes(size: int) -> Array:
    return empty((size,), np.dtype(np.uint8))


def _take(size: int) -> Array:
    # The block that came back last is the likeliest to be in the CPU's cache.
    passed = []
    try:
        while not suits(len(block := _idle.pop()), size):
            passed.append(block)
    except IndexError:
        block = np.empty(capacity_for(size) + 64, np.uint8)
        block = block[-block.ctypes.data % 64 :]  # As torch aligns its own tensors.
    _idle.extend(reversed(passed))
    return block


def _give_back(ref: weakref.ref[Array]) -> None:
    _idle.append(_leases.pop(id(ref))[1])
    try:
        while sum(map(len, _idle.copy())) > _MAX_IDLE_BYTES:
            _idle.popleft()
    except IndexError:  # Another thread got there first.
        pass
