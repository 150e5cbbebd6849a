"""Reading any records of a set of shards, by number."""

import numpy as np

from .. import codec
from ..codec.framing import FRAMING, Check, Ranges
from ..codec.interface import Array
from ..errors import CorruptRecordError
from ..storage import compression
from ..storage.cache.retry import healing
from ..storage.discovery.patterns import Selection
from .index.find import Indexer
from .index.offsets import Offsets
from .records import FILE, NUMBER, OFFSET, ROWS, SIZE, START, Records, too_large
from .source import Copying, ShardFiles


class Reader:
    """Random access to indexed shards. It pickles to a size that depends only on their number."""

    def __init__(self, selection: Selection, indexer: Indexer, verify: bool) -> None:
        self.shards = selection.shards
        self.names = [shard.name for shard in self.shards]
        self.indexer, self._limit = indexer, indexer.limit
        # Headers are always checked, since they are what shows that the index is right.
        self._level = Check.PAYLOADS if verify else Check.HEADERS
        self.counts = healing(lambda: self._open("required"), lambda is_last: None)
        for shard, declared in enumerate(selection.counts or ()):
            if declared != self.counts[shard]:
                raise selection.count_error(shard, self.counts[shard])
        self.spans = selection.closed_spans(self.counts)
        files, starts, stops = np.array(self.spans, np.int64).reshape(-1, 3).T
        lengths = stops - starts
        self._length = int(lengths.sum())
        entries = self._offsets.firsts[files] + starts
        self._span_table = np.stack([lengths.cumsum() - lengths, files, starts, entries], axis=1)

    def __len__(self) -> int:
        return self._length

    def _open(self, copying: Copying) -> list[int]:
        shards, indexes = self.shards, self.indexer.ensure_local()
        sizes = [index.header.content_size for index in indexes]
        inflated = {n: sizes[n] for n, shard in enumerate(shards) if compression.detect(shard.head)}
        self.sources = ShardFiles(shards, inflated, copying)
        self._offsets = Offsets(indexes)
        self._may_exceed_limit = max(sizes, default=0) - FRAMING > self._limit
        return [index.header.records for index in indexes]

    def _reopen(self, is_last: bool) -> None:
        # Copies that vanish as fast as they are made are done without.
        if self._open("never" if is_last else "if possible") != self.counts:
            raise CorruptRecordError("The files have changed. Create the dataset again.")

    def locate(self, indices: Array) -> Records:
        """Find the records at these int64 indices, which are in range. They are read when used."""
        table, entries = np.empty((len(ROWS), len(indices)), np.int64), self._offsets.resident
        codec.active().locate(np.ascontiguousarray(indices), self._span_table, entries, table[:4])
        if len(indices) and not len(entries):
            table[OFFSET], table[SIZE] = healing(
                lambda: self._offsets.look_up(table[FILE], table[NUMBER]), self._reopen
            )
        return Records.unread(table, self.names, self, self._level)

    def read_ranges(self, files: Array, offsets: Array, sizes: Array, out: Array) -> None:
        """Fill `out` with parts of records, unchecked. Even an empty one shows a changed shard."""
        table = np.zeros((len(ROWS), len(files)), np.int64)
        table[FILE], table[OFFSET], table[SIZE] = files, offsets, sizes
        table[START] = np.cumsum(sizes) - sizes
        parts = Records(table, self.names, [out])
        self.sources.admit(parts)
        self.read_into(parts)

    # A reader is a `RecordSource`: its `sources`, with a size limit and a cache that heals.

    def admit(self, records: Records) -> None:
        if self._may_exceed_limit and len(records):
            lengths = records.sizes - FRAMING
            if lengths[i := int(lengths.argmax())] > self._limit:
                raise too_large(records.place(i), int(lengths[i]), self._limit)
        self.sources.admit(records)

    def in_files(self, records: Records) -> tuple[Ranges, Check] | None:
        return self.sources.in_files(records)

    def read_into(self, records: Records) -> None:
        healing(lambda: self.sources.read_into(records), self._reopen)
