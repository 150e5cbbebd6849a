"""Mirrors: sparse local files that cache what has been read of remote files (docs/formats.md).

A mirror is a table with a checksum for each page, 0 for a missing page, followed by the remote
file's bytes at their own offsets. So the engines read records from it as from any shard, and a hole
fails a record's checksum as damage does. Nothing is trusted unchecked, so no write needs to be
atomic.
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

PAGE = 1 << 14
BLOCK = 1 << 18
"""The smallest download, if the bytes will be cached."""
_CRC = np.dtype("<u4")
_BACKOFF_SECONDS = 10

Sink: TypeAlias = Callable[[bytes], object]
Download: TypeAlias = Callable[[int, int, Sink], None]
"""`download(start, stop, sink)` passes that range of the remote file to `sink`, in order."""


class Mirror:
    """The cached pages of one remote file."""

    def __init__(self, folder: Path, version: str, size: int, tenant: quota.Tenant) -> None:
        self.path = folder / f"bytes-1-{version}"
        self.shift = -(-_pages(size) * _CRC.itemsize // 4096) * 4096
        """The offset in the mirror of the remote file's first byte."""
        self._size, self._tenant = size, tenant
        self._has_existed = self._is_lost = False

    def read_cached(self, out: Array, offset: int) -> bool:
        """Fill `out` from the cache. Returns whether every page was present and passed its CRC."""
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
        """Fill `out`, downloading and caching the missing pages of the blocks that it touches.

        What cannot be cached, for whatever reason, is downloaded exactly as asked for.
        """
        cached = 0
        if file := self._open():
            with file:
                reserved = self._reserve(file, offset + len(out))
                if cached := min(len(out), max(0, reserved - offset)):
                    start = offset // block * block
                    stop = min(-(-(offset + cached) // block) * block, reserved)
                    # Other readers of these blocks wait for the lock, and then find them cached.
                    blocks = range(start, stop)
                    with locks.holding(self.path, 60 + len(blocks) / 1e6, (start, stop)):
                        self._download_missing(file, out[:cached], offset, blocks, download)
        if cached < len(out):
            download(offset + cached, offset + len(out), array_sink(out[cached:]))

    def _open(self) -> io.FileIO | None:
        now = time.time()
        if now < self._tenant.broken_until:
            return None
        try:
            with suppress(FileNotFoundError):
                return io.FileIO(self.path, "r+")
            if self._has_existed:
                self._tenant.was_evicted()
                if not self._is_lost:  # Whatever deleted the file may have freed space.
                    self._is_lost, self._tenant.full_until = True, 0
            if now < self._tenant.full_until:
                return None
            return cache.with_retries(self._create)
        except OSError:
            self._tenant.broken_until = now + _BACKOFF_SECONDS
            return None

    def _create(self) -> io.FileIO:
        cache.restore(self.path.parent)
        if not self._has_existed:
            for other in self.path.parent.glob("bytes-*"):
                if other != self.path:  # Of an earlier version.
                    other.unlink(missing_ok=True)
        return io.FileIO(os.open(self.path, os.O_RDWR | os.O_CREAT, 0o666), "r+")

    def _reserve(self, file: io.FileIO, stop: int) -> int:
        """Try to reserve space for the first `stop` remote bytes. Returns how many have space."""
        folder, tenant, whole = self.path.parent, self._tenant, self.shift + self._size
        try:
            size = os.fstat(file.fileno()).st_size
            if size < self.shift + stop and time.time() >= tenant.full_until:
                least = min(self.shift + PAGE, whole)
                size = quota.reserve(file, folder, whole, quota.Kind.BYTES, tenant, least)
                if size < whole:
                    tenant.full_until = time.time() + _BACKOFF_SECONDS
        except FileNotFoundError:  # The cache is being cleared.
            return 0
        except OSError:
            tenant.broken_until = time.time() + _BACKOFF_SECONDS
            return 0
        self._has_existed, self._is_lost = True, False
        cache.touch(folder)
        return self._size if size >= whole else max(0, size - self.shift) // PAGE * PAGE

    def _download_missing(
        self, file: io.FileIO, out: Array, offset: int, blocks: range, download: Download
    ) -> None:
        first, end = blocks.start // PAGE, _pages(blocks.stop)
        is_cached = self._stored_crcs(file, first, end) != 0
        sound = self._load(file, out, offset)
        is_cached[offset // PAGE - first :][: len(sound)] = sound
        # The first and end page of each run of missing pages.
        edges = first + np.flatnonzero(np.diff(is_cached, prepend=True, append=True))
        for start, stop in (PAGE * edges).reshape(-1, 2).tolist():
            stop = min(stop, self._size)
            sink = array_sink(out, offset - start)
            download(start, stop, self._caching(file, start, stop, sink))

    def _caching(self, file: io.FileIO, at: int, stop: int, sink: Sink) -> Sink:
        """Return a sink that writes pages to the mirror, and feeds `sink` even if that fails."""
        pending = bytearray()

        def receive(piece: bytes) -> None:
            nonlocal at
            sink(piece)
            pending.extend(piece)
            size = len(pending)
            if at + size < stop:
                size -= size % BLOCK
            if size:
                data = memoryview(pending[:size])
                del pending[:size]
                crcs = [crc32c(data[i : i + PAGE]) | 1 for i in range(0, size, PAGE)]
                try:
                    _write(file, data, self.shift + at)
                    _write(file, np.array(crcs, _CRC).view("u1").data, at // PAGE * _CRC.itemsize)
                except OSError:
                    self._tenant.broken_until = time.time() + _BACKOFF_SECONDS
                at += size

        return receive

    def _stored_crcs(self, file: io.FileIO, first: int, end: int) -> Array:
        stored = np.zeros(end - first, _CRC)
        _read(file, stored.view(np.uint8), first * _CRC.itemsize)
        return stored

    def _load(self, file: io.FileIO, out: Array, offset: int) -> Array:
        """Read a range from the mirror into `out`, and return whether each page passes its CRC."""
        stop = offset + len(out)
        first, end = offset // PAGE, _pages(stop)
        stored = self._stored_crcs(file, first, end)
        before = np.empty(offset - first * PAGE, np.uint8)
        after = np.empty(min(end * PAGE, self._size) - stop, np.uint8)
        parts = (before, first * PAGE), (out, offset), (after, stop)
        if not stored.any() or not all(_read(file, part, self.shift + at) for part, at in parts):
            return np.zeros(len(stored), bool)
        bounds = np.arange(first * PAGE - offset, (end + 1) * PAGE - offset, PAGE)
        bounds[0], bounds[-1] = 0, len(out)
        crcs = codec.active().checksums(out, bounds[:-1], bounds[1:])
        crcs[0] = crc32c(out[: bounds[1]].data, crc32c(before.data))
        crcs[-1] = crc32c(after.data, int(crcs[-1]))
        return (crcs | 1) == stored  # type: ignore[no-any-return]


def array_sink(out: Array, skip: int = 0) -> Sink:
    """Return a sink that copies consecutive pieces into `out`, less their first `skip` bytes."""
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
    """Fill `out`, and return whether that succeeded. What cannot be read counts as missing."""
    with suppress(OSError):
        file.seek(offset)
        while len(out) and (size := file.readinto(out.data)):
            out = out[size:]
    return not len(out)


def _write(file: io.FileIO, data: memoryview, offset: int) -> None:
    file.seek(offset)
    while len(data):
        data = data[file.write(data) :]
