"""The bytes of a remote file that have been read, in one sparse local file (docs/formats.md).

The file is a table with a checksum for each page, 0 where there is none, and then the remote file's
bytes in their own places. So the engines read records from it as from any shard, and a hole fails a
record's checksum as damage does. Nothing is trusted unchecked, so no write needs to be atomic.
"""

import io
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeAlias

import numpy as np
from crc32c import crc32c

from ... import codec
from ...codec.interface import Array
from .. import cache
from . import locks, quota
from .retry import with_retries

PAGE = 1 << 14
BLOCK = 1 << 18
"""The least that is worth a request, if it will be kept."""
_ENTRY = np.dtype("<u4")
_REST_SECONDS = 10

Download: TypeAlias = Callable[[int, int, Callable[[bytes], object]], None]
"""Passes the bytes from a start to a stop, in order, to a function."""


class Mirrors(quota.Tenant):
    """What the mirrors of one dataset share: when to leave the cache alone for a while."""

    full_until = 0.0
    """The cache had no room, so none is asked for until this time."""
    broken_until = 0.0
    """A write failed, so nothing is written until this time."""


class Mirror:
    def __init__(self, folder: Path, version: str, size: int, family: Mirrors) -> None:
        self.path = folder / f"bytes-1-{version}"
        self.shift = -(-_pages(size) * _ENTRY.itemsize // 4096) * 4096
        """Where the remote file's first byte is."""
        self._size, self._family = size, family
        self._has_existed = self._is_lost = False

    def recall(self, out: Array, offset: int) -> bool:
        """Fill `out` if all of it is here and sound."""
        try:
            with open(self.path, "rb", buffering=0) as file:
                self._has_existed = True
                is_whole = bool(self._load(file, out, offset).all())
        except OSError:
            return False
        if is_whole:
            cache.touch(self.path.parent)
        return is_whole

    def fetch(self, out: Array, offset: int, download: Download, block: int = BLOCK) -> None:
        """Fill `out`, downloading and keeping the blocks around it that no one else has.

        What cannot be kept, for whatever reason, is downloaded exactly as asked for.
        """
        kept = 0
        if file := self._open():
            with file:
                covered = self._cover(file, offset + len(out))
                if kept := min(len(out), max(0, covered - offset)):
                    start = offset // block * block
                    stop = min(-(-(offset + kept) // block) * block, covered)
                    # Whoever else wants these blocks waits, and then finds them here.
                    patience = 60 + (stop - start) / 1e6
                    with locks.holding(self.path, patience, (start, stop)):
                        self._complete(file, out[:kept], offset, range(start, stop), download)
        if kept < len(out):
            download(offset + kept, offset + len(out), filling(out[kept:]))

    def _open(self) -> io.FileIO | None:
        now = time.time()
        if now < self._family.broken_until:
            return None
        try:
            with suppress(FileNotFoundError):
                return io.FileIO(self.path, "r+")
            if self._has_existed:
                self._family.was_evicted()
                if not self._is_lost:  # Whatever took it may have left room.
                    self._is_lost, self._family.full_until = True, 0
            if now < self._family.full_until:
                return None
            return with_retries(self._create)
        except OSError:
            self._family.broken_until = now + _REST_SECONDS
            return None

    def _create(self) -> io.FileIO:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        if not self._has_existed:
            for other in self.path.parent.glob("bytes-*"):
                if other != self.path:  # Of an earlier version.
                    other.unlink(missing_ok=True)
        return io.FileIO(os.open(self.path, os.O_RDWR | os.O_CREAT, 0o666), "r+")

    def _cover(self, file: io.FileIO, stop: int) -> int:
        """Return how many of the first bytes there is room for, trying to make that `stop`."""
        folder, family, whole = self.path.parent, self._family, self.shift + self._size
        try:
            size = os.fstat(file.fileno()).st_size
            if size < self.shift + stop and time.time() >= family.full_until:
                least = min(self.shift + PAGE, whole)
                size = quota.grow(file, folder, whole, quota.Kind.BYTES, family, least)
                if size < whole:
                    family.full_until = time.time() + _REST_SECONDS
        except FileNotFoundError:  # The cache is being cleared.
            return 0
        except OSError:
            family.broken_until = time.time() + _REST_SECONDS
            return 0
        self._has_existed, self._is_lost = True, False
        cache.touch(folder)
        return self._size if size >= whole else max(0, size - self.shift) // PAGE * PAGE

    def _complete(
        self, file: io.FileIO, out: Array, offset: int, blocks: range, download: Download
    ) -> None:
        first, end = blocks.start // PAGE, _pages(blocks.stop)
        try:
            is_held = self._entries(file, first, end) != 0
            sound = self._load(file, out, offset)
            is_held[offset // PAGE - first :][: len(sound)] = sound
        except OSError:
            is_held = np.zeros(end - first, bool)
        # Where each run of pages that are not held begins and ends.
        edges = first + np.flatnonzero(np.diff(is_held, prepend=True, append=True))
        for start, stop in (PAGE * edges).reshape(-1, 2).tolist():
            stop = min(stop, self._size)
            writer = _Writer(file, self.shift, start, stop, filling(out, offset - start))
            download(start, stop, writer.receive)
            if writer.has_failed:
                self._family.broken_until = time.time() + _REST_SECONDS

    def _entries(self, file: io.FileIO, first: int, end: int) -> Array:
        entries = np.zeros(end - first, _ENTRY)
        _read(file, entries.view(np.uint8), first * _ENTRY.itemsize)
        return entries

    def _load(self, file: io.FileIO, out: Array, offset: int) -> Array:
        """Read a range as it is here, and return for each of its pages whether that is right."""
        stop = offset + len(out)
        first, end = offset // PAGE, _pages(stop)
        entries = self._entries(file, first, end)
        before = np.empty(offset - first * PAGE, np.uint8)
        after = np.empty(min(end * PAGE, self._size) - stop, np.uint8)
        parts = (before, first * PAGE), (out, offset), (after, stop)
        if not entries.any() or not all(_read(file, part, self.shift + at) for part, at in parts):
            return np.zeros(len(entries), bool)
        bounds = np.arange(first * PAGE - offset, (end + 1) * PAGE - offset, PAGE)
        bounds[0], bounds[-1] = 0, len(out)
        crcs = codec.active().checksums(out, bounds[:-1], bounds[1:])
        crcs[0] = crc32c(out[: bounds[1]].data, crc32c(before.data))
        crcs[-1] = crc32c(after.data, int(crcs[-1]))
        return (crcs | 1) == entries  # type: ignore[no-any-return]


class _Writer:
    """Writes a run of pages as it arrives, and passes it on whether or not that works."""

    def __init__(
        self, file: io.FileIO, shift: int, start: int, stop: int, also: Callable[[bytes], object]
    ) -> None:
        self._file, self._shift, self._at, self._stop, self._also = file, shift, start, stop, also
        self._pending = bytearray()
        self.has_failed = False

    def receive(self, piece: bytes) -> None:
        self._also(piece)
        if self.has_failed:
            return
        self._pending += piece
        size = len(self._pending)
        if self._at + size < self._stop:
            size -= size % BLOCK
        if size:
            data = memoryview(self._pending[:size])
            del self._pending[:size]
            entries = np.array(
                [crc32c(data[i : i + PAGE]) | 1 for i in range(0, size, PAGE)], _ENTRY
            )
            try:
                _write(self._file, data, self._shift + self._at)
                _write(self._file, entries.view(np.uint8).data, self._at // PAGE * _ENTRY.itemsize)
            except OSError:
                self.has_failed = True
            self._at += size


def filling(out: Array, skip: int = 0) -> Callable[[bytes], None]:
    """Return a function that takes pieces in order, where `out` begins `skip` bytes into them."""
    at = -skip

    def receive(piece: bytes) -> None:
        nonlocal at
        start, stop = max(at, 0), min(at + len(piece), len(out))
        if start < stop:
            out[start:stop] = np.frombuffer(piece, np.uint8, stop - start, start - at)
        at += len(piece)

    return receive


def _pages(size: int) -> int:
    return -(-size // PAGE)


def _read(file: io.FileIO, out: Array, offset: int) -> bool:
    file.seek(offset)
    while len(out) and (size := file.readinto(out.data)):
        out = out[size:]
    return not len(out)


def _write(file: io.FileIO, data: memoryview, offset: int) -> None:
    file.seek(offset)
    while len(data):
        data = data[file.write(data) :]
