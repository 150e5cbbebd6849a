"""Bytes for each episode that are costly to make, kept in a file that has no name."""

import mmap
import os
import sys
import tempfile
import weakref
from contextlib import suppress
from typing import Any

import numpy as np

from ... import codec
from ...codec import memory
from ...codec.interface import READ_OK, Array, Check, FileTable


class Memo:
    """Threads and forked workers all add to it and read from it, without a lock.

    The system removes the file however the process ends. Nothing is added once its disk is nine
    tenths full, nor outside Linux, where a file without a name cannot be opened again.

    Attributes:
        places: Where each episode's bytes begin, or 0 if they are not here.
    """

    def __init__(self, episodes: int) -> None:
        self.places = np.frombuffer(mmap.mmap(-1, 8 * episodes + 8), np.int64, episodes)
        self._path: str | None = None
        if sys.platform == "linux":
            with suppress(OSError), tempfile.TemporaryFile(buffering=0) as file:
                file.write(b"\0")
                descriptor = os.dup(file.fileno())
                weakref.finalize(self, os.close, descriptor)
                self._path = f"/proc/self/fd/{descriptor}"

    def __reduce__(self) -> tuple[Any, ...]:
        return Memo, (len(self.places),)

    def add(self, episodes: Array, contents: list[bytes]) -> None:
        """Keep each episode's bytes, if there is room."""
        if self._path is None:
            return
        data, sizes = b"".join(contents), np.array(list(map(len, contents)), np.int64)
        # Each writer opens the file anew, so that its position tells where its bytes went.
        with suppress(OSError), open(self._path, "ab", buffering=0) as file:
            disk = os.fstatvfs(file.fileno())
            if 10 * disk.f_bavail >= disk.f_blocks and file.write(data) == len(data):
                self.places[episodes] = file.tell() - len(data) + np.cumsum(sizes) - sizes

    def read(self, offsets: Array, sizes: Array) -> Array:
        assert self._path is not None
        table, out = FileTable([(self._path, -1, -1)]), memory.empty_bytes(int(sizes.sum()))
        files = np.zeros_like(offsets)
        status, _ = codec.active().read(table, files, offsets, sizes, Check.NOTHING, out)
        if status != READ_OK:
            reason = os.strerror(status) if status > 0 else "it is cut short"
            raise OSError(f"Cannot read back the temporary file of what prepare made: {reason}.")
        return out
