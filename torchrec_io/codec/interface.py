"""What both engines take and give."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Allocate: TypeAlias = Callable[[tuple[int, ...], np.dtype[Any]], Array]
"""Like `np.empty`. The caller chooses where results live: shared memory, for one."""

HEADER, FOOTER = 12, 4
FRAMING = HEADER + FOOTER

# What `Engine.read` returns, besides an errno.
READ_OK, READ_CHANGED, READ_DAMAGED = 0, -1, -2
NOT_OPEN = -1


class Check(IntEnum):
    """How much of a record to verify. Each level includes the ones before it."""

    NOTHING = 0
    HEADERS = 1
    PAYLOADS = 2


class Kind(IntEnum):
    """The list that a feature holds, by its field number."""

    BYTES = 1
    FLOAT = 2
    INT64 = 3

    def __str__(self) -> str:
        return f"{self.name.lower()}_list"


class Key(NamedTuple):
    """A feature, or a SequenceExample's feature list, to read."""

    name: str
    kind: Kind
    is_list: bool = False
    prefix: bytes = b""
    """If all of the key's bytes values begin with this, an engine may leave it out."""
    buckets: int = 0
    """Unless 0, an engine may give what `hash_buckets` would, instead of the bytes values."""
    form: tuple[np.dtype[Any], tuple[int, ...]] | None = None
    """The dtype and shape that each record's values are, byte for byte, once any prefix is off.

    If they all are, an engine may give a finished `[records, *shape]` array instead of a `Column`.
    """


class Rule(NamedTuple):
    """The plain values that an engine may encode by itself for one feature. By default, none."""

    kind: int = 0
    low: int = 0
    high: int = 0
    """The bounds of an integer."""
    size: int = 0
    is_fixed: bool = False
    """Whether there are exactly `size` values, and not any multiple of it."""
    is_text: bool = False
    """Whether strings must be `str`."""


class Query:
    """The keys to read from each record. No two may share both name and `is_list`."""

    def __init__(self, keys: Iterable[Key], *, sequence: bool = False) -> None:
        self.keys = tuple(keys)
        # An Example has no feature lists, so their field is skipped unread unless it is wanted.
        self.sequence = sequence or any(key.is_list for key in self.keys)
        self.memo: Any = None
        """Whatever an engine wants to keep from one batch to the next."""

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "memo": None}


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


class InMemory(NamedTuple):
    """Record i, framing included, is `data[starts[i]:ends[i]]`."""

    data: Array
    starts: Array
    ends: Array


class InFiles(NamedTuple):
    """Record i, framing included, is `sizes[i]` bytes at `offsets[i]` in file `files[i]`."""

    table: FileTable
    files: Array
    offsets: Array
    sizes: Array


@dataclass(slots=True)
class Column:
    """One key's values over a batch. A row is a record or, in a feature list, a step."""

    values: Array
    """int64 or float32 `[n]`. For bytes, `[n, 2]`: where each value starts and ends in `data`."""
    data: Array
    """For bytes, the values end to end."""
    counts: Array
    """The number of values in each row."""
    width: int | None
    """The count that all rows share, if they do."""
    steps: Array | None = None
    """For a feature list, the number of rows in each record."""
    is_stripped: bool = False
    """Whether the key's prefix has been left out."""
    is_hashed: bool = False
    """Whether `values` are the ids of bytes values, in the key's buckets."""


class Parsed(NamedTuple):
    columns: list[Any]
    """For each key a `Column` or, if it has a `form`, perhaps an array."""
    has_others: bool
    """Whether some record holds a key that the query did not ask for."""


class Undecodable(ValueError):
    """A stored value, such as an image, is damaged. The message completes 'feature "name" ...'."""


class ParseError(Exception):
    """A record is malformed (`key` is None), or holds the kind `found` under `key`."""

    def __init__(self, record: int, key: Key | None = None, found: Kind | None = None) -> None:
        super().__init__(record, key, found)
        self.record, self.key, self.found = record, key, found


class Engine(Protocol):
    """An engine is a module. Record i, framing included, is `data[starts[i]:ends[i]]`."""

    NAME: str

    def scan(self, data: Array, limit: int) -> Array:
        """Return the ends of up to `limit` whole records with sound headers at the start."""

    def scan_cached(self, table: FileTable, offset: int, limit: int, max_bytes: int) -> Array:
        """Like `scan`, from an offset in the table's first file, and reading only headers.

        It stops once the records reach `max_bytes`, and at one that may not be in the page cache.
        """

    def check(self, data: Array, starts: Array, ends: Array, level: Check) -> int | None:
        """Return the first record that fails the check."""

    def read(
        self, table: FileTable, files: Array, offsets: Array, sizes: Array, level: Check, out: Array
    ) -> tuple[int, int]:
        """Read and check ranges, end to end into `out`. Return a status, and the range it is of.

        It opens only a few files at a time, and closes them, so any number can be read.
        """

    def map_file(self, path: bytes, size: int, mtime_ns: int) -> tuple[int, int, object] | None:
        """Map a file for `FileTable.set_mapping`, if it has this size and time and can be mapped.

        Returns the address, the file's inode, and an object that keeps the mapping alive.
        """

    def permute(self, values: Array, size: int, bits: int, seeds: Array) -> None:
        """Permute uint64s below `size` in place, by a Feistel network with a round a seed."""

    def locate(self, indices: Array, spans: Array, entries: Array, out: Array) -> None:
        """Fill the four rows of `out` with each index's file, number in that, offset and size.

        A row of `spans` is a run of one file's records: the first one's index, the file, that
        record's number, and its position in `entries`, which holds all files' offsets. Without
        entries, the last two rows are left as they are.
        """

    def gather(self, data: Array, starts: Array, ends: Array, out: Array, stride: int = 0) -> None:
        """Fill the bytes `out` with spans of `data`, each padded with zeros to any `stride`."""

    def checksums(self, data: Array, starts: Array, ends: Array) -> Array:
        """Return the CRC32C of each span of `data`, as uint32."""

    def split_fields(self, data: Array, starts: Array, ends: Array) -> Array | None:
        """Return a row for each field of these protobuf messages: message, number, start, end.

        Returns None unless all are length-delimited, with a one-byte tag.
        """

    def hash_buckets(self, data: Array, spans: Array, buckets: int, out: Array) -> None:
        """Fill `out` with the FarmHash Fingerprint64 of each span, modulo `buckets`."""

    def strings(self, data: Array, spans: Array, is_text: bool) -> list[Any]:
        """Return each span as bytes or as str. The first that is not UTF-8 raises its error."""

    def split(self, items: list[Any], offsets: Array) -> list[list[Any]]:
        """Return each `items[offsets[i]:offsets[i + 1]]`."""

    def collect(
        self, buffers: list[Array], owners: Array, starts: Array, ends: Array, out: Array, unit: int
    ) -> None:
        """Fill `out` with spans of contiguous buffers. Span i lies in `buffers[owners[i]]`.

        `starts` and `ends` count in units of `unit` bytes.
        """

    def framed(self, payload: bytes) -> bytes:
        """Return a payload as a record."""

    def try_encode(
        self,
        keys: tuple[str, ...],
        values: tuple[Any, ...],
        rules: bytes,
        other: Callable[[int, Any], bytes],
    ) -> bytes | None:
        """Return an Example, or None to leave it all to the caller.

        `rules` is a `Rule` for each key, as int64s, or is empty to go by the values' types. For a
        value that is unusual or breaks its rule, `other(position, value)` gives the Feature.
        """

    def try_parse(
        self, records: InMemory | InFiles, level: Check, query: Query, allocate: Allocate
    ) -> Parsed | None:
        """Read, check and parse a batch in one go, to the result that `reference.parse` gives.

        Returns None if anything is wrong or unusual. The caller then takes those steps one at a
        time, and so finds out which.
        """


NO_DATA = np.empty(0, np.uint8)


def common_count(counts: Array) -> int | None:
    """Return the value that all `counts` have, if there is one."""
    # Comparing bytes is several times quicker than NumPy's reduction, and keeps the GIL.
    is_common = len(counts) and counts.tobytes() == counts[:1].tobytes() * len(counts)
    return int(counts[0]) if is_common else None
