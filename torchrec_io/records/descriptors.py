"""Keeping many shards open.

A shuffled batch from thousands of shards has about one record in each, and opening a file takes
longer than reading a small record. With few shards, each call opens and closes its own.
"""

import os
import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np

from ..codec.interface import NOT_OPEN, Array, FileTable

try:
    import fcntl
except ImportError:  # Windows
    fcntl = None  # type: ignore[assignment]

_MANY = 32
_LOWEST = 1024  # Lower numbers are left to others, since `select` takes no higher ones.


class OpenFiles(FileTable):
    """Opens its files as shuffled batches come to them, and closes them when it dies.

    All such tables in a process use half, at most, of what `ulimit -n` allows above 1,024. A fork
    shares the descriptors, which is safe since every read names its offset.
    """

    def __init__(self, files: Iterable[tuple[str, int, int]]) -> None:
        self._files = list(files)
        super().__init__(self._files)
        self._wants_more = len(self._files) > _MANY and fcntl is not None
        self._opened: dict[int, int] = {}
        weakref.finalize(self, _close, self._opened).atexit = False

    def __reduce__(self) -> tuple[Any, ...]:
        return OpenFiles, (self._files,)

    def expect(self, files: Array) -> None:
        """Say which files a batch is about to read, in its order."""
        if not self._wants_more or np.count_nonzero(files[1:] != files[:-1]) <= _MANY:
            return
        highest = (_LOWEST + os.sysconf("SC_OPEN_MAX")) // 2
        for file in set(files[self.descriptors[files] == NOT_OPEN].tolist()):
            if self.descriptors[file] != NOT_OPEN:  # Another thread has been quicker.
                continue
            if (fd := _open(self.path(file), highest)) is None:
                self._wants_more = False
                return
            if self._opened.setdefault(file, fd) != fd:
                os.close(fd)
            self.descriptors[file] = self._opened[file]
        if NOT_OPEN not in self.descriptors:
            self._wants_more = False


def _open(path: str, highest: int) -> int | None:
    try:
        with open(path, "rb", buffering=0) as file:
            if not os.fstat(file.fileno()).st_nlink:  # That is how a replaced one is noticed.
                return None
            fd = fcntl.fcntl(file, fcntl.F_DUPFD_CLOEXEC, _LOWEST)
    except OSError:  # If the file is to blame, reading it will say so.
        return None
    if fd < highest:
        return fd
    os.close(fd)
    return None


def _close(descriptors: dict[int, int]) -> None:
    for fd in descriptors.values():
        os.close(fd)
