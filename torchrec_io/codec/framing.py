"""How a record is framed, and how an engine is told where records lie."""

import os
import struct
from collections.abc import Iterable
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from crc32c import crc32c

from .interface import Array

HEADER, FOOTER = 12, 4
FRAMING = HEADER + FOOTER
NOT_OPEN = -1

# What `Engine.read` returns, besides 0 for success or an errno.
READ_CHANGED, READ_DAMAGED = -1, -2


class Check(IntEnum):
    """How much of a record to verify. Each level includes the ones before it."""

    NOTHING = 0
    HEADERS = 1
    PAYLOADS = 2


def mask(crc: Any) -> Any:
    """Return a CRC, or an int64 array of them, as a record stores it."""
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def payload_length(data: Array | bytes, at: int = 0) -> int | None:
    """Return the length in the header at `at`, or None if that is cut short or fails its CRC."""
    header = bytes(data[at : at + HEADER])
    if len(header) < HEADER:
        return None
    length, crc = struct.unpack("<QI", header)
    return int(length) if crc == mask(crc32c(header[:8])) else None


class FileTable:
    """Local files, each with the size and time in nanoseconds that it must still have, or -1."""

    def __init__(self, files: Iterable[tuple[str, int, int]]) -> None:
        paths, stamps = bytearray(), []
        for path, size, mtime_ns in files:
            stamps.append((len(paths), size, mtime_ns, NOT_OPEN, 0, 0))
            paths += os.fsencode(path) + b"\0"
        self.paths = bytes(paths)
        self.stamps = np.array(stamps, np.int64).reshape(-1, 6)

    @property
    def descriptors(self) -> Array:
        """Each file's descriptor, or `NOT_OPEN`. An engine may read it, and leaves it open."""
        return self.stamps[:, 3]

    def set_mapping(self, file: int | slice, address: int, inode: int) -> None:
        """Set the address at which a file is mapped, or 0. An engine may read it from there."""
        self.stamps[file, 5] = inode  # First, since another thread may be reading the table.
        self.stamps[file, 4] = address

    def path(self, file: int) -> str:
        start = int(self.stamps[file, 0])
        return os.fsdecode(self.paths[start : self.paths.index(0, start)])


class Spans(NamedTuple):
    """Some bytes in memory, such as framed records: the i-th are `data[starts[i]:ends[i]]`."""

    data: Array
    starts: Array
    ends: Array

    def where(self, chosen: Array | slice) -> "Spans":
        return Spans(self.data, self.starts[chosen], self.ends[chosen])


class Ranges(NamedTuple):
    """Some bytes in files: the i-th are `sizes[i]` bytes at `offsets[i]` in file `files[i]`."""

    table: FileTable
    files: Array
    offsets: Array
    sizes: Array
