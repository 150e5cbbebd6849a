"""A cache of what `prepare` made of each episode, in an anonymous temporary file."""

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
from ...features.values import offsets_of


class Memo:
    """Holds some bytes for each episode. Threads and forked workers share it without a lock.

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

    def add(self, contents: dict[int, bytes]) -> None:
        """Append each episode's bytes, unless the disk is nearly full."""
        if self._path is None:
            return
        data = b"".join(contents.values())
        # Each writer opens the file anew, so that its position tells where its bytes went.
        with suppress(OSError), open(self._path, "ab", buffering=0) as file:
            disk = os.fstatvfs(file.fileno())
            if 10 * disk.f_bavail >= disk.f_blocks and file.write(data) == len(data):
                starts = offsets_of(list(map(len, contents.values())))[:-1]
                self.places[list(contents)] = file.tell() - len(data) + starts

    def read(self, episodes: Array, offsets: Array, sizes: Array, fresh: dict[int, bytes]) -> Array:
        """Return ranges of episodes' bytes, end to end. `fresh` has any that `add` did not keep."""
        places = self.places[episodes]
        if (is_kept := places != 0).all():
            return self._read(places + offsets, sizes)
        out, from_file = np.empty(sizes.sum(), np.uint8), is_kept.repeat(sizes)
        if is_kept.any():
            out[from_file] = self._read((places + offsets)[is_kept], sizes[is_kept])
        ranges = np.stack([episodes, offsets, offsets + sizes], axis=1)[~is_kept].tolist()
        parts = [fresh[episode][start:end] for episode, start, end in ranges]
        out[~from_file] = np.frombuffer(b"".join(parts), np.uint8)
        return out

    def _read(self, offsets: Array, sizes: Array) -> Array:
        assert self._path is not None
        table, out = FileTable([(self._path, -1, -1)]), memory.empty_bytes(int(sizes.sum()))
        files = np.zeros_like(offsets)
        status, _ = codec.active().read(table, files, offsets, sizes, Check.NOTHING, out)
        if status != READ_OK:
            reason = os.strerror(status) if status > 0 else "it is cut short"
            raise OSError(f"Cannot read back the temporary file of what prepare made: {reason}.")
        return out
