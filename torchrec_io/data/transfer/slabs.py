"""Shared memory that a worker fills, the main process reads, and the worker then reuses.

A slab is one memfd, which needs no room in /dev/shm and which the kernel frees when its last
mapping goes, however the processes end. It holds one array, so keeping a batch's labels does not
keep its images. Its first byte says who may touch it:

    FREE --worker sends--> OUT --last view in the main process dies--> FREE, or RETIRED

The worker writes only to a slab that is FREE and that it has no view of itself. Neither side keeps
a descriptor open for a slab that has been sent.
"""

import ctypes
import functools
import itertools
import multiprocessing
import os
import sys
import weakref
from collections import deque
from contextlib import suppress
from multiprocessing.reduction import DupFd
from typing import Any, TypeAlias

import numpy as np
import torch

from ...codec import memory
from ...codec.interface import Array
from .buffers import address_of

# Not `os.memfd_create`, which conda's Python is built without.
_LIBC = ctypes.CDLL(None, use_errno=True) if sys.platform == "linux" else None
_CLOSE_ON_EXEC = 1
AVAILABLE = hasattr(_LIBC, "memfd_create") and os.path.isdir("/proc/self/fd")

_FREE, _OUT, _RETIRED = 0, 1, 2
_HEADER = 64
_MAX_UNSENT = 32  # Each has a descriptor. Past this, arrays are copied into slabs when sent.
_INLINE = 1 << 14  # A buffer of up to this many bytes simply goes through the pipe.

Identity: TypeAlias = tuple[int, bytes]
"""A worker's pid, and random bytes that tell it from earlier workers with that pid."""
Ticket: TypeAlias = tuple[int, int, Any] | bytes
"""A slab's number, its capacity, and its descriptor the first time; or a small buffer itself."""
Parcel: TypeAlias = tuple[Identity, list[Ticket], list[int]]
"""A batch's buffers, and the numbers of the slabs that the main process should now forget."""


def _create_memfd() -> int:
    assert _LIBC is not None
    if (fd := int(_LIBC.memfd_create(b"torchrec_io", _CLOSE_ON_EXEC))) < 0:
        code = ctypes.get_errno()
        raise OSError(code, f"Cannot create shared memory: {os.strerror(code)}")
    return fd


class _Slab(memory.Block):
    """One process's mapping of a slab."""

    def __init__(self, number: int, fd: int, capacity: int) -> None:
        try:
            # Python's mmap would keep a duplicate of the descriptor open. This also sets the size.
            path, size = f"/proc/self/fd/{fd}", _HEADER + capacity
            mapped = torch.from_file(path, True, size, dtype=torch.uint8, device="cpu").numpy()
        except RuntimeError as error:
            raise MemoryError(f"Cannot map {capacity:,} bytes of shared memory: {error}") from None
        super().__init__(mapped[_HEADER:])
        self.number, self.state = number, mapped[:1].data
        self.is_sent = False
        """Whether its present array has been sent. If the worker sends that again, it is copied."""
        self.handle: Any = None
        """Its descriptor, on the way to the main process."""

    def lease(self, label: Any, receipts: deque[memory.Receipt]) -> Array:
        self.is_sent = False
        return super().lease(label, receipts)

    def is_busy(self) -> bool:
        return self.state[0] == _OUT


class SlabPool(memory.BufferPool):
    """A worker's slabs. The worker's main thread allocates, and its queue's thread sends."""

    max_idle_bytes = 1 << 30  # That includes the slabs that the main process holds.

    def __init__(self) -> None:
        super().__init__()
        self._identity = os.getpid(), os.urandom(8)
        self._numbers = itertools.count()
        self._slabs: weakref.WeakValueDictionary[int, _Slab] = weakref.WeakValueDictionary()
        """By address."""
        self._descriptors: dict[int, int] = {}  # Of the slabs that were never sent, by number.
        self._evicted: deque[int] = deque()

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        """Like `np.empty`, but a large array can then be sent without a copy."""
        has_descriptors_to_spare = len(self._descriptors) < _MAX_UNSENT
        return self.empty(shape, dtype) if has_descriptors_to_spare else memory.empty(shape, dtype)

    def reserve(self, size: int) -> Array:
        if size <= _INLINE:
            return np.empty(size, np.uint8)
        self.adopt(array := self.lease(size)[:size])
        return array

    def adopt(self, array: Array) -> bool:
        slab = self._slabs.get(address_of(array))
        # A small part of a slab is better copied, or keeping it would keep all the rest.
        if slab is None or slab.is_sent or 8 * array.nbytes < len(slab.array):
            return False
        slab.is_sent = True
        if (fd := self._descriptors.get(slab.number)) is not None:
            slab.handle = DupFd(fd)
            os.close(self._descriptors.pop(slab.number))
        return True

    def send(self, arrays: list[Array]) -> Parcel:
        """Give the main process some arrays that were reserved or adopted."""
        evicted = [self._evicted.popleft() for _ in range(len(self._evicted))]
        return self._identity, list(map(self._ticket, arrays)), evicted

    def _ticket(self, array: Array) -> Ticket:
        if array.nbytes <= _INLINE:
            return array.tobytes()
        slab = self._slabs[address_of(array)]
        slab.state[0], handle, slab.handle = _OUT, slab.handle, None
        return slab.number, len(slab.array), handle

    def _take_idle(self, capacity: int) -> memory.Block | None:
        while isinstance(slab := super()._take_idle(capacity), _Slab) and slab.state[0] == _RETIRED:
            pass
        return slab

    def _new_block(self, capacity: int) -> memory.Block:
        number, fd = next(self._numbers), _create_memfd()
        try:
            slab = _Slab(number, fd, capacity)
        except MemoryError:
            os.close(fd)
            raise
        self._slabs[address_of(slab.array)], self._descriptors[number] = slab, fd
        weakref.finalize(slab, self._forget, number)
        return slab

    def _forget(self, number: int) -> None:
        if number in self._descriptors:
            os.close(self._descriptors.pop(number))
        else:
            self._evicted.append(number)


pool = functools.cache(SlabPool)
"""Returns this process's pool."""


# ---- The main process ----

_attached: dict[Identity, dict[int, _Slab]] = {}
_released: deque[memory.Receipt] = deque()
_forks = 0


def receive(parcel: Parcel) -> list[Any]:
    """Return the buffer that each ticket stands for. A slab is reused once its views have died."""
    _release()
    identity, tickets, evicted = parcel
    slabs = _attached.get(identity)
    if slabs is None:
        slabs = {}
        # Mappings are kept for as long as the DataLoader keeps the worker's Process object.
        for process in multiprocessing.active_children():
            if process.pid == identity[0]:
                _attached[identity] = slabs
                weakref.finalize(process, _attached.pop, identity, None)
    buffers: list[Any] = []
    for ticket in tickets:
        if isinstance(ticket, bytes):
            buffers.append(ticket)
            continue
        number, capacity, handle = ticket
        if handle is not None:
            fd = handle.detach()
            try:
                slabs[number] = _Slab(number, fd, capacity)
            finally:
                os.close(fd)
        buffers.append(slabs[number].lease((identity, number, _forks), _released))
    for number in evicted:
        slabs.pop(number, None)
    return buffers


def _release() -> None:
    """Tell the workers which slabs have been let go since the last batch arrived."""
    with suppress(IndexError):
        while _released:
            identity, number, forks = _released.popleft().label
            if (slab := _attached.get(identity, {}).get(number)) is not None:
                # A process forked while the view lived may still be reading it, and cannot say so.
                slab.state[0] = _FREE if forks == _forks else _RETIRED


def _count_fork() -> None:
    global _forks
    _forks += 1


def _forget_parent() -> None:
    pool.cache_clear()
    _attached.clear()


if AVAILABLE:
    # Counting on both sides of the fork covers a view that another thread receives in between.
    os.register_at_fork(before=_count_fork, after_in_parent=_count_fork)
    os.register_at_fork(after_in_child=_forget_parent)
