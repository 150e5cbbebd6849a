"""Reading any records of a set of shards, by number."""

from collections.abc import Sequence

import numpy as np

from .. import codec
from ..codec.interface import FRAMING, READ_DAMAGED, READ_OK, Array, Check, FileTable
from ..errors import CorruptRecordError
from . import compression, inflated, memory
from .batch import Records, too_large
from .index import Indexer, with_progress
from .index_format import BODY
from .patterns import Selection
from .storage import LocalFile, LocalPath, Source, each_file, in_threads

_CONCURRENT_REQUESTS = 64
_GAP = 1 << 16  # Reading this much that is not wanted beats making another request.


class _CacheGone(Exception):
    """An index or an inflated copy cannot be read any more."""


class Reader:
    """Random access to indexed shards.

    The offsets stay in their files, and are read as they are needed. So the page cache shares them
    between workers and ranks, and a reader's own size depends only on the number of shards.
    """

    def __init__(
        self, selection: Selection, indexer: Indexer, max_record_bytes: int, verify: bool
    ) -> None:
        self.shards = selection.shards
        self.names = [shard.name for shard in self.shards]
        self._indexer, self._limit = indexer, max_record_bytes
        # Headers are always checked, since they are what shows that the index is right.
        self._level = Check.PAYLOADS if verify else Check.HEADERS
        self.counts = self._open()
        for shard, declared in enumerate(selection.counts or ()):
            if declared != self.counts[shard]:
                raise selection.miscount(shard, self.counts[shard])
        self.spans = selection.bounded(self.counts)
        self._span_shards, starts, stops = np.array(self.spans, np.int64).reshape(-1, 3).T
        self._firsts = np.concatenate([[0], np.cumsum(stops - starts)])
        self._shifts = self._firsts[:-1] - starts

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def _open(self) -> list[int]:
        shards, remote = self.shards, any(shard.location.is_remote for shard in self.shards)
        found = list(zip(shards, self._indexer.ensure(), strict=True))
        indexes = each_file(lambda pair: self._indexer.localise(*pair), found, remote)
        sizes = [index.header.content_size for index in indexes]
        files: list[Source | None] = [
            inflated.find(shard, size) if compression.detect(shard.head) else shard
            for shard, size in zip(shards, sizes, strict=True)
        ]
        if missing := [number for number, file in enumerate(files) if file is None]:
            inflated.check_room(shards[missing[0]], sum(sizes[number] for number in missing))
            copies = with_progress(
                "Inflating",
                [shards[number] for number in missing],
                lambda i, report: inflated.create(shards[missing[i]], sizes[missing[i]], report),
            )
            for number, copy in zip(missing, copies, strict=True):
                files[number] = copy
        self._files = [file for file in files if file]
        self._sizes = np.array(sizes, np.int64)
        self._indexes = _table([index.file for index in indexes], exact=False)
        self._table = _table(self._files, exact=True)
        self._copied = {n for n, file in enumerate(self._files) if file is not shards[n]}
        return [index.header.records for index in indexes]

    def read(self, indices: Array) -> Records:
        """Read and check the records with these numbers, which are in range."""
        try:
            return self._read(indices)
        except _CacheGone:
            pass
        # Caches get cleared during long jobs.
        if self._open() == self.counts:
            try:
                return self._read(indices)
            except _CacheGone as gone:
                raise CorruptRecordError(*gone.args) from None
        raise CorruptRecordError("The files have changed. Create the dataset again.")

    def _read(self, indices: Array) -> Records:
        table = np.empty((5, len(indices)), np.int64)
        if not len(indices):
            return Records(np.empty(0, np.uint8), table, self.names)
        starts, ends, files, numbers, offsets = table
        order = indices.argsort()
        indices = indices[order]
        spans = self._firsts[1:].searchsorted(indices, "right")
        files[:] = self._span_shards[spans]
        np.subtract(indices, self._shifts[spans], out=numbers)
        offsets[:], sizes = self._look_up(files, numbers, spans[0] == spans[-1])
        np.cumsum(sizes, out=ends)
        np.subtract(ends, sizes, out=starts)

        if ends[-1] > self._limit and (length := int(sizes.max()) - FRAMING) > self._limit:
            where = Records(ends, table, self.names).place(int(sizes.argmax()))
            raise too_large(where, length, self._limit)
        records = Records(memory.empty_bytes(int(ends[-1])), table, self.names)
        self._fetch(records, sizes)
        records.table = np.empty_like(table)
        records.table[:, order] = table
        return records

    def _look_up(self, files: Array, numbers: Array, ascending: bool) -> tuple[Array, Array]:
        """Return each record's offset and size. `ascending`: they are of one file, in order."""
        count = len(numbers)
        if ascending and (span := int(numbers[-1] - numbers[0])) < 4 * count:
            positions = numbers - numbers[0]  # Close together: one read serves them all.
            ranges = files[:1], BODY + 8 * numbers[:1], np.array([8 * span + 16], np.int64)
            entries = np.empty(span + 2, "<i8")
        else:
            positions = np.arange(0, 2 * count, 2)
            ranges = files, BODY + 8 * numbers, np.full(count, 16, np.int64)
            entries = np.empty(2 * count, "<i8")
        assert self._indexes is not None
        out = entries.view(np.uint8)
        status, at = codec.active().read(self._indexes, *ranges, Check.NOTHING, out)
        if status == READ_OK:
            offsets, ends = entries[positions], entries[positions + 1]
            sizes = ends - offsets
            bad = (offsets < 0) | (ends < offsets) | (ends > self._sizes[files])
            if not bad.any():
                return offsets, sizes
            at = int(bad.argmax())
        path = self._indexes.path(files[at])
        raise _CacheGone(f"The index {path} is damaged or unreadable. Delete it, and start again.")

    def _fetch(self, records: Records, sizes: Array) -> None:
        engine = codec.active()
        _, _, files, _, offsets = records.table
        for number in self._copied and self._copied.intersection(files.tolist()):
            self.shards[number].check_unchanged()
        bad: int | None = None
        if self._table is None:
            _fetch_concurrently(self._files, records)
            bad = engine.check(records.data, records.starts, records.ends, self._level)
        else:
            status, at = engine.read(self._table, files, offsets, sizes, self._level, records.data)
            if status == READ_DAMAGED:
                bad = at
            elif status != READ_OK:
                file = self._files[files[at]]
                assert isinstance(file, LocalFile)
                if files[at] in self._copied:
                    raise _CacheGone(f"The inflated copy {file.name} is unreadable.")
                raise file.failure(status)
        if bad is not None:
            error = records.damage(bad)
            if files[bad] in self._copied:
                copy = self._files[files[bad]].name
                raise CorruptRecordError(f"{error} If it finds none, delete the copy {copy}.")
            raise error


def _table(files: Sequence[Source], exact: bool) -> FileTable | None:
    """Describe files to the engine, if all are local. Unless `exact`, they may be rewritten."""
    stamps = []
    for file in files:
        if not isinstance(file.location, LocalPath):
            return None
        stamps.append((file.location.path, file.size, file.version if exact else -1))
    return FileTable(stamps)


def _fetch_concurrently(sources: list[Source], records: Records) -> None:
    """Fill `records.data`, with one request for each group of neighbouring records."""
    starts, ends, files, _, offsets = records.table
    limits = offsets + ends - starts
    apart = (np.diff(files) != 0) | (np.diff(offsets) < 0) | (offsets[1:] - limits[:-1] > _GAP)
    bounds = [0, *(np.flatnonzero(apart) + 1).tolist(), len(records)]

    def fetch(group: int) -> None:
        first, stop = bounds[group : group + 2]
        base = int(offsets[first])
        span = np.empty(limits[stop - 1] - base, np.uint8)
        sources[files[first]].read_into(span, base)
        out = records.data[starts[first] : ends[stop - 1]]
        codec.active().gather(span, offsets[first:stop] - base, limits[first:stop] - base, out)

    in_threads(fetch, range(len(bounds) - 1), _CONCURRENT_REQUESTS)
