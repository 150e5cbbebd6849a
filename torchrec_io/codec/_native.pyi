"""The C extension. Arrays are contiguous, and int64 unless they hold bytes or are described."""

from typing import Any

from .interface import Array

def crc32c(data: bytes | Array, /) -> int: ...
def use_hardware_crc(hardware: bool, /) -> bool:
    """Choose between the CPU's instruction and the portable code; true if the former is in use."""

def scan(data: Array, ends: Array, /) -> int:
    """Store the ends of the records that `data` begins with, and return how many."""

def check(data: Array, starts: Array, ends: Array, check: int, /) -> int:
    """Return the first record that fails the check, or -1."""

def read(
    paths: bytes,
    stamps: Array,
    files: Array,
    offsets: Array,
    sizes: Array,
    check: int,
    out: Array,
    /,
) -> tuple[int, int]:
    """Read ranges end to end into `out`. Return a status, and the range that it concerns."""

def gather(data: Array, starts: Array, ends: Array, out: Array, /) -> None:
    """Copy spans end to end into `out`, which they must fill."""

def locate(
    data: Array,
    starts: Array,
    ends: Array,
    names: bytes,
    keys: Array,
    cells: Array,
    totals: Array,
    sequence: bool,
    /,
) -> int:
    """Fill `cells` (uint32 [records, keys, 4]) and `totals` ([keys, 4]), as codec.h lays them out.

    Return the number of entries that no key asked for, or -1 to decline the batch.
    """

def fill(
    data: Array,
    starts: Array,
    ends: Array,
    names: bytes,
    keys: Array,
    cells: Array,
    outputs: list[Any],
    /,
) -> None:
    """Decode into `outputs`: each key's values, followed for a feature list by its step sizes."""
