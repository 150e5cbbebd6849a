"""The C extension. Arrays are contiguous, and int64 unless they hold bytes or are described."""

from collections.abc import Callable
from typing import Any

from .interface import Array

def crc32c(data: bytes | Array, /) -> int: ...
def use_hardware_crc(hardware: bool, /) -> bool:
    """Choose between the CPU's instruction and the portable code; true if the former is in use."""

def scan(data: Array, ends: Array, /) -> int:
    """Store the ends of the records that `data` begins with, and return how many."""

def scan_cached(path: bytes, offset: int, file_size: int, max_bytes: int, ends: Array, /) -> int:
    """Like `scan`, for records from `offset` on that the page cache holds."""

def check(data: Array, starts: Array, ends: Array, level: int) -> int | None:
    """As `Engine.check`."""

def read(
    paths: bytes,
    stamps: Array,
    files: Array,
    offsets: Array,
    sizes: Array,
    out: Array,
    check: int,
    /,
) -> tuple[int, int]:
    """Read ranges end to end into `out`. Return a status, and the range that it concerns."""

def map_file(path: bytes, size: int, mtime_ns: int) -> tuple[int, int, object] | None:
    """As `Engine.map_file`."""

def permute(values: Array, size: int, bits: int, seeds: Array) -> None:
    """As `Engine.permute`, in place. `values` and `seeds` are uint64."""

def locate(indices: Array, spans: Array, entries: Array, out: Array) -> None:
    """As `Engine.locate`."""

def checksums(data: Array, starts: Array, ends: Array, out: Array, /) -> None:
    """Store each span's CRC32C in the uint32 `out`."""

def split_fields(data: Array, starts: Array, ends: Array, out: Array, /) -> int:
    """Store as many fields as fit the `[n, 4]` of `out`. Return how many there are, or -1."""

def decode_varints(data: Array, out: Array) -> None:
    """As `Engine.decode_varints`."""

def hash_buckets(data: Array, spans: Array, buckets: int, out: Array) -> None:
    """Store the Fingerprint64 of each `data[start:end]`, modulo `buckets`. `spans` is `[n, 2]`."""

def strings(data: Array, spans: Array, is_text: bool) -> list[Any]:
    """Return each `data[start:end]` as bytes or, decoded as UTF-8, as str."""

def split(items: list[Any], offsets: Array) -> list[list[Any]]:
    """Return each `items[offsets[i]:offsets[i + 1]]`."""

def collect(
    buffers: list[Array], owners: Array, starts: Array, ends: Array, out: Array, unit: int
) -> None:
    """As `Engine.collect`."""

def pack_rows(pieces: Array, values: Array, eos: Array, padding: Array, out: Array) -> None:
    """As `Engine.pack_rows`."""

def number_rows(pieces: Array, length: int, segments: Array, positions: Array) -> None:
    """As `Engine.number_rows`."""

def parse(
    text: bytes,
    keys: Array,
    counts: Array,
    outputs: list[Array],
    sequence: bool,
    check: int,
    /,
    *source: Any,
) -> tuple[list[int], list[bool], bool] | None:
    """Check and parse records, or return None to decline them.

    `source` is `data, starts, ends`; or `read`'s first five arguments.
    `counts` is int32 `[records, keys]`. Each key has an output for its values, then one for their
    spans if they are unhashed bytes of no fixed size, then one for a feature list's steps.

    Returns how many bytes each output needed, whether each key's counts differ, and whether the
    records hold other keys. Unless every output had room, their contents mean nothing.
    """

def encode(
    array_types: frozenset[type],
    keys: tuple[str, ...],
    values: tuple[Any, ...],
    rules: bytes,
    other: Callable[[int, Any], bytes],
    /,
) -> bytes:
    """As `Engine.try_encode`. It reads the buffers of only these exact types."""

def framed(payload: bytes) -> bytes: ...
