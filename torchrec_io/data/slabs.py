"""Shared memory that a worker fills, the main process reads, and the worker then reuses.

A slab is one memfd, which needs no room in /dev/shm and which the kernel frees when its last
mapping goes, however the processes end. It holds one array, so keeping a batch's labels does not
keep its images. Its first byte says who may touch it:

    FREE --worker sends--> OUT --last view in the main process dies--> FREE, or RETIRED

The worker writes only to a slab that is FREE and that it has no view of itself. Neither side keeps
a descriptor open for a slab that has been sent.
"""

import itertools
import math
import multiprocessing
import os
import threading
import weakref
from multiprocessing.reduction import DupFd
from typing import Any, NamedTuple

import numpy as np
import torch

from ..codec.interface import Array
from ..records import memory

AVAILABLE = hasattr(os, "memfd_create") and os.path.isdir("/proc/self/fd")

_FREE, _OUT, _RETIRED = 0, 1, 2
_HEADER = 64
_MAX_TRACKED = 256  # Past this, a worker forgets slabs that the main process goes on holding.
_MAX_UNSENT = 32  # Each has a descriptor. Past this, arrays are copied into slabs when sent.
_STALE = 128  # A free slab that this many allocations have passed over is given back.


def _map(fd: int, size: int) -> Array:
    # Python's mmap would keep a duplicate of the descriptor open.
    return torch.from_file(
        f"/proc/self/fd/{fd}", True, size, dtype=torch.uint8, device="cpu"
    ).numpy()


class Ticket(NamedTuple):
    """What the main process needs to find an array's bytes."""

    slab: int
    size: int
    capacity: int
    fd: Any
    """Only the first time that this slab is sent."""


class _Slab:
    def __init__(self, number: int, size: int) -> None:
        self.number, self.capacity = number, memory.capacity_for(size)
        self.fd: int | None = os.memfd_create("torchrec_io")
        self.close = weakref.finalize(self, os.close, self.fd)
        try:
            os.ftruncate(self.fd, _HEADER + self.capacity)
            self.memory = _map(self.fd, _HEADER + self.capacity)
        except (OSError, RuntimeError) as error:
            self.close()
            raise MemoryError(f"Cannot map {size:,} bytes of shared memory: {error}") from None
        self.address = self.memory.ctypes.data + _HEADER
        self.lease: weakref.ref[Array] | None = None
        self.unsent_size = 0  # The size of the array in it, until that is sent.
        self.last_used = 0

    def is_held(self) -> bool:
        return self.lease is not None and self.lease() is not None


class Pool:
    """A worker's slabs. The worker's main thread allocates, and its queue's thread sends."""

    def __init__(self) -> None:
        self.identity = os.getpid(), os.urandom(8)
        self._slabs: list[_Slab] = []  # The most recently used comes last.
        self._dropped: list[int] = []
        self._clock = itertools.count()
        self._lock = threading.Lock()

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        """Like `np.empty`, but a large array can then be sent without a copy."""
        size = math.prod(shape) * dtype.itemsize
        if size >= memory.SMALL:
            with self._lock:
                if (
                    sum(slab.fd is not None and slab.is_held() for slab in self._slabs)
                    < _MAX_UNSENT
                ):
                    return self._lease(size)[1].view(dtype).reshape(shape)
        return memory.empty(shape, dtype)

    def reserve(self, size: int) -> tuple[Ticket, Array]:
        """Return a slab to fill before its ticket is sent."""
        with self._lock:
            slab, view = self._lease(size)
            return self._check_out(slab), view

    def send(self, array: Array) -> Ticket:
        """Give an array to the main process, copying it only if it does not fill most of a slab."""
        address = array.ctypes.data if array.flags.c_contiguous else None
        with self._lock:
            for slab in self._slabs:
                if (
                    slab.address == address
                    and 0 < array.nbytes <= slab.unsent_size <= 2 * array.nbytes
                ):
                    return self._check_out(slab)._replace(size=array.nbytes)
        ticket, view = self.reserve(array.nbytes)
        view.view(array.dtype).reshape(array.shape)[...] = array
        return ticket

    def take_dropped(self) -> list[int]:
        """Return the slabs that the main process should now forget too."""
        with self._lock:
            dropped, self._dropped = self._dropped, []
        return dropped

    def _lease(self, size: int) -> tuple[_Slab, Array]:
        now, chosen = next(self._clock), None
        for slab in self._slabs[::-1]:
            if slab.is_held():
                continue
            state = slab.memory[0]
            if state == _FREE and chosen is None and memory.suits(slab.capacity, size):
                chosen = slab
                self._slabs.remove(slab)
            elif state == _RETIRED or (state == _FREE and now - slab.last_used > _STALE):
                self._drop(slab)
        if len(self._slabs) >= _MAX_TRACKED:
            self._drop(self._slabs[0])
        slab = chosen or _Slab(now, size)
        self._slabs.append(slab)
        view = memory.view_of(slab.memory[_HEADER:], size)
        slab.lease, slab.unsent_size, slab.last_used = weakref.ref(view), size, now
        return slab, view

    def _drop(self, slab: _Slab) -> None:
        self._slabs.remove(slab)
        if slab.fd is None:
            self._dropped.append(slab.number)

    def _check_out(self, slab: _Slab) -> Ticket:
        size, slab.unsent_size = slab.unsent_size, 0
        slab.memory[0] = _OUT
        fd = None
        if slab.fd is not None:
            fd, slab.fd = DupFd(slab.fd), None
            slab.close()
        return Ticket(slab.number, size, slab.capacity, fd)


_pool: Pool | None = None


def pool() -> Pool:
    global _pool
    if _pool is None:
        _pool = Pool()
    return _pool


# ---- The main process ----

_attached: dict[tuple[int, bytes], dict[int, Array]] = {}
_leases: dict[int, tuple[weakref.ref[Array], Array, int | None]] = {}
_forks = 0


def receive(identity: tuple[int, bytes], tickets: list[Ticket], dropped: list[int]) -> list[Array]:
    """Return the bytes that each ticket stands for. Its slab is reused once they are let go."""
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
                slabs[number] = _map(fd, _HEADER + capacity)
            except RuntimeError as error:
                raise MemoryError(f"Cannot map {size:,} bytes of shared memory: {error}") from None
            finally:
                os.close(fd)
        views.append(memory.view_of(slabs[number][_HEADER:], size))
        ref = weakref.ref(views[-1], _release)
        _leases[id(ref)] = ref, slabs[number], _forks if identity in _attached else None
    for number in dropped:
        slabs.pop(number, None)
    return views


def _release(ref: weakref.ref[Array]) -> None:
    if lease := _leases.pop(id(ref), None):
        _, slab, forks = lease
        # A process forked while the view lived may still be reading it, and cannot say so.
        slab[0] = _FREE if forks == _forks else _RETIRED


def _count_fork() -> None:
    global _forks
    _forks += 1


def _forget_parent() -> None:
    global _pool
    _pool = None
    _attached.clear()
    _leases.clear()


if AVAILABLE:
    # Counting on both sides of the fork covers a view that another thread receives in between.
    os.register_at_fork(
        before=_count_fork, after_in_parent=_count_fork, after_in_child=_forget_parent
    )
