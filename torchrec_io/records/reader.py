"""Reading a set of shards' records by number, which their indexes turn into offsets."""

import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from .. import codec
from ..codec.framing import FRAMING, Check, FileTable, Ranges
from ..codec.interface import Array
from ..errors import CorruptRecordError
from ..storage import compression
from ..storage.cache import CacheGone, healing
from ..storage.discovery.patterns import Selection
from ..storage.files import LocalFile, Source
from ..storage.progress import Progress
from .index.find import Indexer
from .index.format import BODY, Index, usage_of
from .records import FILE, NUMBER, OFFSET, ROWS, SIZE, START, Records, too_large
from .scanner import Scanner
from .source import Copying, ShardFiles

_MAX_RESIDENT_BYTES = 1 << 25
_NO_ENTRIES = np.empty(0, np.int64)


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
        self._offsets.usage.mark()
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

    def admit(self, records: Records) -> tuple[Ranges, Check] | None:
        if self._may_exceed_limit and len(records):
            lengths = records.sizes - FRAMING
            if lengths[i := int(lengths.argmax())] > self._limit:
                raise too_large(records.place(i), int(lengths[i]), self._limit)
        return self.sources.admit(records)

    def read_into(self, records: Records) -> None:
        healing(lambda: self.sources.read_into(records), self._reopen)


class IndexFiles:
    """Some shards' local index files, from which an engine reads many ranges in one call."""

    def __init__(self, indexes: Sequence[Index]) -> None:
        files = [index.file for index in indexes if isinstance(index.file, LocalFile)]
        # Another rank may write the same index again, so its time is not compared.
        self.table = FileTable((file.location.path, file.size, -1) for file in files)
        self.content_sizes = np.array([index.header.content_size for index in indexes], np.int64)
        self.usage = usage_of(indexes)

    def read(self, files: Array, offsets: Array, sizes: Array, out: Array) -> None:
        """Fill `out` with these ranges, or raise `CacheGone`."""
        ranges = Ranges(self.table, files, offsets, sizes)
        status, at = codec.active().read(ranges, Check.NOTHING, out)
        if status:
            raise self.gone(files[at])

    def gone(self, file: int) -> CacheGone:
        path = self.table.path(file)
        return CacheGone(f"The index {path} is damaged or unreadable. Delete it, and start again.")


class Offsets(IndexFiles):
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
        super().__init__(indexes)
        lengths = np.array([index.header.records + 1 for index in indexes], np.int64)
        self.firsts, self.resident = np.cumsum(lengths) - lengths, _NO_ENTRIES
        if 8 * lengths.sum() <= _MAX_RESIDENT_BYTES:
            entries = self._read(np.arange(len(indexes)), np.zeros_like(lengths), lengths)
            # A damaged index is left to `look_up`, which checks each entry that it uses.
            if all(map(_is_sound, np.split(entries, self.firsts[1:]), self.content_sizes)):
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
        bad = (offsets < 0) | (ends < offsets) | (ends > self.content_sizes[files])
        if np.count_nonzero(bad):
            raise self.gone(files[bad.argmax()])
        return offsets, ends - offsets

    def _read(self, files: Array, firsts: Array, counts: Array) -> Array:
        entries = np.empty(counts.sum(), "<i8")
        self.read(files, BODY + 8 * firsts, 8 * counts, entries.view(np.uint8))
        return entries


def _is_sound(entries: Array, content_size: int) -> bool:
    is_sorted = (entries[:-1] <= entries[1:]).all()
    return bool(is_sorted and entries[0] >= 0 and entries[-1] <= content_size)


def read_all(
    selection: Selection, limit: int | None, max_record_bytes: int, first: int = 0
) -> Iterator[Records]:
    """Yield `limit` records from number `first` on, in checked blocks. It builds no index."""
    left, to_skip, done = limit or sys.maxsize, first, 0
    with Progress("Reading", sum(shard.size for shard in selection.shards)) as bar:
        for number, start, stop in selection.spans:
            if stop is not None and to_skip >= stop - start:
                to_skip -= stop - start
                continue
            shard = selection.shards[number]
            scanner = _scanner_at(shard, start + to_skip, max_record_bytes)
            to_skip -= max(0, scanner.number - start)
            while most := min(left, (stop or sys.maxsize) - scanner.number, 1024):
                if not (records := scanner.take(most, 1 << 24)):
                    break
                records.verify()
                left, first = left - len(records), 0
                bar.update(done + min(scanner.offset, shard.size) - bar.n)
                yield records
            if not left:
                return
            done += shard.size
    if first:
        raise ValueError(f"There is no record {first:,}: the files have {first - to_skip:,}.")


def _scanner_at(shard: Source, record: int, limit: int) -> Scanner:
    """Return a scanner at a record, or at the shard's end. Seeks by an index if one exists."""
    if record and (indexes := Indexer([shard], limit).find()):
        record = min(record, indexes[0].header.records)
        return Scanner(shard, limit, number=record, offset=int(indexes[0].offsets(record, 1)[0]))
    scanner = Scanner(shard, limit)
    while scanner.number < record and len(scanner.skip(record - scanner.number)):
        pass
    return scanner
