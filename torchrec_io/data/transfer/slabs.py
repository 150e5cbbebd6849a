"""Shared memory that a worker fills, the main process reads, and the worker then reuses.

A slab is one memfd, which needs no room in /dev/shm and which the kernel frees when its last
mapping goes, however the processes end. It holds one array, so keeping a batch's labels does not
keep its images. Its first byte says who may touch it:

    FREE --worker sends--> OUT --last view in the main process dies--> FREE, or RETIRED

The worker writes only to a slab that is FREE and that it has no view of itself. Neither side keeps
a descriptor open for a slab that has been sent.
"""

import ctypes
import itertools
import math
import multiprocessing
import os
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.reduction import DupFd
from typing import Any, TypeAlias

import numpy as np
import torch

from ...codec import memory
from ...codec.interface import Array

# Not `os.memfd_create`, which conda's Python is built without.
_LIBC = ctypes.CDLL(None, use_errno=True) if sys.platform == "linux" else None
_CLOSE_ON_EXEC = 1
AVAILABLE = hasattr(_LIBC, "memfd_create") and os.path.isdir("/proc/self/fd")

_FREE, _OUT, _RETIRED = 0, 1, 2
_HEADER = 64
_MAX_TRACKED = 256  # Past this, a worker forgets slabs that the main process goes on holding.
_MAX_UNSENT = 32  # Each has a descriptor. Past this, arrays are copied into slabs when sent.
_STALE = 128  # A free slab that this many allocations have passed over is given back.


def _create_memfd() -> int:
    assert _LIBC is not None
    if (fd := int(_LIBC.memfd_create(b"torchrec_io", _CLOSE_ON_EXEC))) < 0:
        raise OSError(
            code := ctypes.get_errno(), f"Cannot create shared memory: {os.strerror(code)}"
        )
    return fd


def _map(fd: int, size: int) -> Array:
    # Python's mmap would keep a duplicate of the descriptor open.
    return torch.from_file(
        f"/proc/self/fd/{fd}", True, size, dtype=torch.uint8, device="cpu"
    ).numpy()


Identity: TypeAlias = tuple[int, bytes]
"""A worker's pid, and what tells it from others that had the same."""
Ticket: TypeAlias = tuple[int, int, int, Any]
"""A slab's number, the bytes used, its capacity, and its descriptor the first time it is sent."""


class _Slab:
    def __init__(self, number: int, size: int) -> None:
        self.number, self.capacity = number, size + size // 8  # The next may be a little larger.
        self.fd: int | None = _create_memfd()
        self.close = weakref.finalize(self, os.close, self.fd)
        try:
            os.ftruncate(self.fd, _HEADER + self.capacity)
            self.memory = _map(self.fd, _HEADER + self.capacity)
        except (OSError, RuntimeError) as error:
            self.close()
            raise MemoryError(f"Cannot map {size:,} bytes of shared memory: {error}") from None
        self.state, self.body = self.memory[:1].data, self.memory[_HEADER:]
        self.address = self.body.ctypes.data
        self.lease: Callable[[], Array | None] = lambda: None
        self.unsent_size = 0  # The size of the array in it, until that is sent.
        self.last_used = 0


class Pool:
    """A worker's slabs. The worker's main thread allocates, and its queue's thread sends."""

    def __init__(self) -> None:
        self.identity = os.getpid(), os.urandom(8)
        self._slabs: dict[int, _Slab] = {}  # By address. The most recently used comes last.
        self._dropped: list[int] = []
        self._unsent = 0  # Slabs that still have their descriptors.
        self._clock = itertools.count()
        self._lock = threading.Lock()

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        """Like `np.empty`, but a large array can then be sent without a copy."""
        size = math.prod(shape) * dtype.itemsize
        if size >= memory.SMALL:
            with self._lock:
                if slab := self._find(size) or (self._unsent < _MAX_UNSENT and self._create(size)):
                    return self._lease(slab, size).view(dtype).reshape(shape)
        return memory.empty(shape, dtype)

    def reserve(self, size: int) -> tuple[Ticket, Array]:
        """Return a slab to fill before its ticket is sent."""
        with self._lock:
            slab = self._find(size) or self._create(size)
            view = self._lease(slab, size)
            return self._check_out(slab, size), view

    def adopt(self, tensor: torch.Tensor) -> Ticket | None:
        """Give a tensor's own slab to the main process, if it has one and fills most of it."""
        with self._lock:
            slab, size = self._slabs.get(tensor.data_ptr()), tensor.nbytes
            if slab and size <= slab.unsent_size <= 2 * size:
                return self._check_out(slab, size)
        return None

    def take_dropped(self) -> list[int]:
        """Return the slabs that the main process should now forget too."""
        with self._lock:
            dropped, self._dropped = self._dropped, []
        return dropped

    def _find(self, size: int) -> _Slab | None:
        for slab in reversed(self._slabs.values()):
            is_idle = slab.state[0] == _FREE and slab.lease() is None
            if is_idle and size <= slab.capacity <= size + size // 2:
                return slab
        return None

    def _create(self, size: int) -> _Slab:
        self._sweep(now := next(self._clock))
        slab = _Slab(now, size)
        self._unsent += 1
        return slab

    def _lease(self, slab: _Slab, size: int) -> Array:
        view = memory.view_of(slab.body, size)
        slab.lease, slab.unsent_size, slab.last_used = weakref.ref(view), size, next(self._clock)
        self._slabs.pop(slab.address, None)
        self._slabs[slab.address] = slab
        if slab.last_used % _STALE == 0:
            self._sweep(slab.last_used)
        return view

    def _sweep(self, now: int) -> None:
        for slab in list(self._slabs.values()):
            is_idle = slab.state[0] == _FREE and slab.lease() is None
            if (
                (is_idle and now - slab.last_used > _STALE)
                or slab.state[0] == _RETIRED
                or (slab.fd is None and len(self._slabs) >= _MAX_TRACKED)
            ):
                del self._slabs[slab.address]
                if slab.fd is None:
                    self._dropped.append(slab.number)
                else:
                    self._unsent -= 1

    def _check_out(self, slab: _Slab, size: int) -> Ticket:
        slab.unsent_size, slab.state[0], handle = 0, _OUT, None
        if slab.fd is not None:
            handle, slab.fd = DupFd(slab.fd), None
            slab.close()
            self._unsent -= 1
        return slab.number, size, slab.capacity, handle


_pool: Pool | None = None


def pool() -> Pool:
    global _pool
    if _pool is None:
        _pool = Pool()
    return _pool


# ---- The main process ----

_attached: dict[Identity, dict[int, memory.Lendable]] = {}
_released: deque[memory.Receipt] = deque()
_forks = 0


def receive(identity: Identity, tickets: list[Ticket], dropped: list[int]) -> list[Array]:
    """Return the bytes that each ticket stands for. Its slab is reused once they are let go."""
    _release()
    slabs = _attached.get(identity)
    if slabs is None:
        slabs = {}
        # Mappings are kept for as long as the DataLoader keeps the worker's Process object.
        for process in multiprocessing.active_children():
            if process.pid == identity[0]:
                _attached[identity] = slabs
                weakref.finalize(process, _attached.pop, identity, None)
    views = []
    for number, size, capacity, handle in tickets:
        if handle is not None:
            fd = handle.detach()
            try:
                slabs[number] = memory.Lendable(_map(fd, _HEADER + capacity))
            except RuntimeError as error:
                raise MemoryError(f"Cannot map {size:,} bytes of shared memory: {error}") from None
            finally:
                os.close(fd)
        whole = slabs[number].lend((identity, number, _forks), _released)
        views.append(whole[_HEADER : _HEADER + size])
    for number in dropped:
        slabs.pop(number, None)
    return views


def _release() -> None:
    """Tell the workers which slabs have been let go since the last batch arrived."""
    with suppress(IndexError):
        while True:
            identity, number, forks = _released.popleft().label
            if (slab := _attached.get(identity, {}).get(number)) is not None:
                # A process forked while the view lived may still be reading it, and cannot say so.
                slab.block[0] = _FREE if forks == _forks else _RETIRED


def _count_fork() -> None:
    global _forks
    _forks += 1


def _forget_parent() -> None:
    global _pool
    _pool = None
    _attached.clear()


if AVAILABLE:
    # Counting on both sides of the fork covers a view that another thread receives in between.
    os.register_at_fork(
        before=_count_fork, after_in_parent=_count_fork, after_in_child=_forget_parent
    )
