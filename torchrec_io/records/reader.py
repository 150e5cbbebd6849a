"""Reading any records of a set of shards, by number."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np

from ..codec.interface import FRAMING, NO_DATA, Array, Check, InFiles, InMemory
from ..errors import CorruptRecordError
from ..storage.cache.retry import healing
from ..storage.discovery.patterns import Selection
from ..storage.threads import each_file
from .index.find import Indexer
from .index.offsets import Offsets
from .records import (
    END,
    FILE,
    NUMBER,
    OFFSET,
    ROWS,
    START,
    Records,
    room_for,
    scratch_for,
    too_large,
)
from .source import Copying, Sources

_T = TypeVar("_T")


class Reader:
    """Random access to indexed shards. It pickles to a size that depends only on their number."""

    def __init__(
        self, selection: Selection, indexer: Indexer, max_record_bytes: int, verify: bool
    ) -> None:
        self.shards = selection.shards
        self.names = [shard.name for shard in self.shards]
        self.indexer, self._limit = indexer, max_record_bytes
        # Headers are always checked, since they are what shows that the index is right.
        self._level = Check.PAYLOADS if verify else Check.HEADERS
        self.counts = healing(lambda: self._open("required"), lambda is_last: None)
        for shard, declared in enumerate(selection.counts or ()):
            if declared != self.counts[shard]:
                raise selection.miscount(shard, self.counts[shard])
        self.spans = selection.bounded(self.counts)
        self._span_shards, starts, stops = np.array(self.spans, np.int64).reshape(-1, 3).T
        self._firsts = np.concatenate([[0], np.cumsum(stops - starts)])
        self._shifts = self._firsts[:-1] - starts

    def __len__(self) -> int:
        return int(self._firsts[-1])

    @property
    def has_offsets_in_memory(self) -> bool:
        """Whether `locate` reads nothing."""
        return self._offsets.resident is not None

    def _open(self, copying: Copying) -> list[int]:
        shards, remote = self.shards, any(shard.location.is_remote for shard in self.shards)
        found = list(zip(shards, self.indexer.ensure(), strict=True))
        indexes = each_file(lambda pair: self.indexer.localise(*pair), found, remote)
        sizes = [index.header.content_size for index in indexes]
        self.sources = Sources(shards, sizes, copying)
        self._offsets = Offsets(indexes)
        return [index.header.records for index in indexes]

    def locate(self, indices: Array) -> "Located":
        """Find the records with these numbers, which are in range. They are read when used."""
        table = np.zeros((len(ROWS), len(indices)), np.int64)
        sizes, files, numbers, offsets = table[END], table[FILE], table[NUMBER], table[OFFSET]
        spans = self._firsts[1:].searchsorted(indices, "right")
        files[:] = self._span_shards[spans]
        np.subtract(indices, self._shifts[spans], out=numbers)
        if len(indices):
            offsets[:], sizes[:] = self._healing(lambda: self._offsets.look_up(files, numbers))
        return Located(self, table, int(sizes.max(initial=0)))

    def read_ranges(self, files: Array, offsets: Array, sizes: Array, out: Array) -> None:
        """Fill `out` with parts of records, unchecked. Even an empty one shows a changed shard."""
        table = np.zeros((len(ROWS), len(files)), np.int64)
        table[END], table[FILE], table[OFFSET] = np.cumsum(sizes), files, offsets
        table[START] = table[END] - sizes
        parts = Records(out, table, self.names)
        self._admit(parts, 0)
        self._healing(lambda: self._fetch(parts, Check.NOTHING))

    def _healing(self, read: Callable[[], _T]) -> _T:
        return healing(read, self._refill)

    def _refill(self, is_last: bool) -> None:
        # Copies that vanish as fast as they are made are done without.
        if self._open("never" if is_last else "if possible") != self.counts:
            raise CorruptRecordError("The files have changed. Create the dataset again.")

    def _admit(self, records: Records, largest: int) -> None:
        """Raise if these records should not be read."""
        if largest - FRAMING > self._limit:
            lengths = records.sizes - FRAMING
            if lengths[i := int(lengths.argmax())] > self._limit:
                raise too_large(records.place(i), int(lengths[i]), self._limit)
        self.sources.admit(records.files)

    def _fetch(self, records: Records, level: Check) -> None:
        """Fill `records.data`, and check it."""
        sources = self.sources
        if (bad := sources.fill(records, level)) is not None:
            sources.vet(int(records.files[bad]), int(records.offsets[bad]), int(records.sizes[bad]))
            raise records.damage(bad)


class Located(Records):
    """Records that are still in their files. Until `load`, each one's end is its size."""

    def __init__(self, reader: Reader, table: Array, largest: int) -> None:
        # Only a payload's checksum shows that a mirror has all of it.
        level = Check.PAYLOADS if reader.sources.has_mirrors else reader._level
        super().__init__(NO_DATA, table, reader.names, level)
        self._reader, self._largest = reader, largest

    def __getitem__(self, which: slice | Array) -> Records:
        if not self.pending:
            return super().__getitem__(which)
        # A slice stays a view, since NumPy would give up the GIL to copy it.
        table = self.table[:, which] if isinstance(which, slice) else self.table[:, which].copy()
        return Located(self._reader, table, self._largest)

    def _source(self) -> InMemory | InFiles:
        sources = self._reader.sources
        is_unsafe = sources.has_mirrors and self.pending < Check.PAYLOADS
        if not self.pending or sources.table is None or is_unsafe:
            self.load()
            return super()._source()
        self._reader._admit(self, self._largest)
        scratch = scratch_for(len(self), min(self._largest, self._reader._limit + FRAMING))
        return InFiles(sources.table, self.files, sources.local_offsets(self), self.ends, scratch)

    def load(self) -> None:
        if not self.pending:
            return
        self._reader._admit(self, self._largest)
        loaded = room_for(self)
        self._reader._healing(lambda: self._reader._fetch(loaded, self._reader._level))
        self.data, self.table, self.pending = loaded.data, loaded.table, Check.NOTHING
