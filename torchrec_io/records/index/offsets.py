"""Looking up where records lie, in the indexes of many shards at once."""

from typing import Any

import numpy as np

from ... import codec
from ...codec.framing import Check, FileTable, Ranges
from ...codec.interface import Array
from ...storage.cache.retry import CacheGone
from ...storage.files import LocalFile
from .format import BODY, Index

_MAX_RESIDENT_BYTES = 1 << 25
_NO_ENTRIES = np.empty(0, np.int64)


def index_gone(table: FileTable, file: int) -> CacheGone:
    path = table.path(file)
    return CacheGone(f"The index {path} is damaged or unreadable. Delete it, and start again.")


def read_indexes(ranges: Ranges, out: Array) -> None:
    """Fill `out` with these ranges of local index files, or raise `CacheGone`."""
    status, at = codec.active().read(ranges, Check.NOTHING, out)
    if status:
        raise index_gone(ranges.table, ranges.files[at])


class Offsets:
    """Reads entries from local index files as they are needed.

    The page cache then shares them between workers and ranks, however large they are. That costs
    a system call for each record of a shuffled batch, so indexes that are small in all are also
    kept in memory, which forked workers share. A mapping would serve for both, but kills the
    process if its file shrinks.

    Attributes:
        resident: All the indexes' entries, end to end; or none, if they are not kept in memory.
        firsts: Where each file's entries begin among those.
    """

    def __init__(self, indexes: list[Index]) -> None:
        files = [index.file for index in indexes if isinstance(index.file, LocalFile)]
        # Another rank may write the same index again, so its time is not compared.
        self._table = FileTable((file.location.path, file.size, -1) for file in files)
        self._content_sizes = np.array([index.header.content_size for index in indexes], np.int64)
        lengths = np.array([index.header.records + 1 for index in indexes], np.int64)
        self.firsts, self.resident = np.cumsum(lengths) - lengths, _NO_ENTRIES
        if 8 * lengths.sum() <= _MAX_RESIDENT_BYTES:
            entries = self._read(np.arange(len(files)), np.zeros_like(lengths), lengths)
            # A damaged index is left to `look_up`, which checks each entry that it uses.
            if all(map(_is_sound, np.split(entries, self.firsts[1:]), self._content_sizes)):
                self.resident = entries

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "resident": _NO_ENTRIES}

    def look_up(self, files: Array, numbers: Array) -> tuple[Array, Array]:
        """Read the offset and size of one or more records, by file and number."""
        if np.ptp(numbers) < 64 * len(numbers) and (files == files[0]).all():
            first = numbers.min(keepdims=True)  # Close together: one read serves them all.
            entries = self._read(files[:1], first, numbers.max() - first + 2)
            positions = numbers - first
        else:
            order = files.argsort()  # So that each index is opened once.
            entries = self._read(files[order], numbers[order], np.full(len(files), 2))
            positions = 2 * order.argsort()
        offsets, ends = entries[positions], entries[positions + 1]
        bad = (offsets < 0) | (ends < offsets) | (ends > self._content_sizes[files])
        if np.count_nonzero(bad):
            raise index_gone(self._table, files[bad.argmax()])
        return offsets, ends - offsets

    def _read(self, files: Array, firsts: Array, counts: Array) -> Array:
        entries = np.empty(counts.sum(), "<i8")
        ranges = np.array([files, BODY + 8 * firsts, 8 * counts], np.int64)
        read_indexes(Ranges(self._table, *ranges), entries.view(np.uint8))
        return entries


def _is_sound(entries: Array, content_size: int) -> bool:
    is_sorted = (entries[:-1] <= entries[1:]).all()
    return bool(is_sorted and entries[0] >= 0 and entries[-1] <= content_size)
