"""Reading any records of a set of shards, by number."""

from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple, TypeVar

import numpy as np

from .. import codec
from ..codec import memory
from ..codec.interface import (
    FRAMING,
    NO_DATA,
    READ_DAMAGED,
    READ_OK,
    Array,
    Check,
    FileTable,
    InFiles,
    InMemory,
)
from ..errors import CorruptRecordError
from ..storage import compression, inflated
from ..storage.files import LocalFile, Source
from ..storage.patterns import Selection
from ..storage.progress import with_progress
from ..storage.threads import each_file, in_threads
from .batch import END, FILE, NUMBER, OFFSET, ROWS, START, Records, room_for, too_large
from .index.find import Indexer
from .index.offsets import CacheGone, Offsets

_T = TypeVar("_T")

_SCRATCH = 1 << 18
_CONCURRENT_REQUESTS = 64
_GAP = 1 << 16  # Reading this much that is not wanted beats making another request.


class _Files(NamedTuple):
    """What is really read: each shard, or its inflated copy."""

    sources: list[Source]
    table: FileTable | None
    """If all are local."""
    copies: set[int]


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

    @property
    def has_offsets_in_memory(self) -> bool:
        """Whether `locate` reads nothing."""
        return self._offsets.resident is not None

    def _open(self) -> list[int]:
        shards, remote = self.shards, any(shard.location.is_remote for shard in self.shards)
        found = list(zip(shards, self.indexer.ensure(), strict=True))
        indexes = each_file(lambda pair: self.indexer.localise(*pair), found, remote)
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
        self._offsets = Offsets(indexes)
        stamps = [(f.location.path, f.size, f.version) for f in files if isinstance(f, LocalFile)]
        # Replaced at once, so that another thread or a fork never sees half of a change.
        self.files = _Files(
            [file for file in files if file],
            FileTable(stamps) if len(stamps) == len(files) else None,
            {number for number, file in enumerate(files) if file is not shards[number]},
        )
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
        """Caches get cleared during long jobs. If that is why `read` fails, fill them again."""
        with suppress(CacheGone):
            return read()
        if self._open() != self.counts:
            raise CorruptRecordError("The files have changed. Create the dataset again.")
        try:
            return read()
        except CacheGone as gone:
            raise CorruptRecordError(*gone.args) from None

    def _admit(self, records: Records, largest: int) -> None:
        """Raise if these records should not be read."""
        if largest - FRAMING > self._limit:
            lengths = records.sizes - FRAMING
            if lengths[i := int(lengths.argmax())] > self._limit:
                raise too_large(records.place(i), int(lengths[i]), self._limit)
        if self.files.copies:
            for number in self.files.copies.intersection(records.files.tolist()):
                self.shards[number].check_unchanged()

    def _fetch(self, records: Records, level: Check) -> None:
        """Fill `records.data`, and check it."""
        engine, (sources, table, copies) = codec.active(), self.files
        files, offsets, sizes = records.files, records.offsets, records.sizes
        bad: int | None = None
        if table is None:
            _fetch_concurrently(sources, records)
            bad = engine.check(records.data, records.starts, records.ends, level)
        else:
            status, at = engine.read(table, files, offsets, sizes, level, records.data)
            if status == READ_DAMAGED:
                bad = at
            elif status != READ_OK:
                file = sources[files[at]]
                assert isinstance(file, LocalFile)
                if files[at] in copies:
                    raise CacheGone(f"The inflated copy {file.name} is unreadable.")
                raise file.failure(status)
        if bad is not None:
            error = records.damage(bad)
            if files[bad] in copies:
                copy = sources[files[bad]].name
                raise CorruptRecordError(f"{error} If it finds none, delete the copy {copy}.")
            raise error


class Located(Records):
    """Records that are still in their files. Until `load`, each one's end is its size."""

    def __init__(self, reader: Reader, table: Array, largest: int) -> None:
        super().__init__(NO_DATA, table, reader.names, reader._level)
        self._reader, self._largest = reader, largest

    def __getitem__(self, which: slice | Array) -> Records:
        if not self.pending:
            return super().__getitem__(which)
        table = self.table[:, which].copy()
        return Located(self._reader, table, int(table[END].max(initial=0)))

    def _source(self) -> InMemory | InFiles:
        table = self._reader.files.table
        if not self.pending or table is None:
            self.load()
            return super()._source()
        self._reader._admit(self, self._largest)
        sizes = self.ends
        size = max(
            min(self._largest, self._reader._limit + FRAMING),
            min(_SCRATCH, self._largest * len(sizes)),
        )
        return InFiles(table, self.files, self.offsets, sizes, memory.empty_bytes(size))

    def load(self) -> None:
        if not self.pending:
            return
        self._reader._admit(self, self._largest)
        loaded = room_for(self)
        self._reader._healing(lambda: self._reader._fetch(loaded, self.pending))
        self.data, self.table, self.pending = loaded.data, loaded.table, Check.NOTHING


def _fetch_concurrently(sources: list[Source], records: Records) -> None:
    """Fill `records.data`, with one request for each group of neighbouring records."""
    starts, ends = records.starts.tolist(), records.ends.tolist()
    files, offsets = records.files.tolist(), records.offsets.tolist()
    groups: list[list[int]] = []
    file, reach = -1, 0
    for i in sorted(range(len(records)), key=lambda i: (files[i], offsets[i])):
        if files[i] != file or offsets[i] > reach + _GAP:
            groups.append([])
        groups[-1].append(i)
        file, reach = files[i], offsets[i] + ends[i] - starts[i]

    def fetch(group: list[int]) -> None:
        base, last = offsets[group[0]], group[-1]
        span = np.empty(offsets[last] + ends[last] - starts[last] - base, np.uint8)
        sources[files[last]].read_into(span, base)
        for i in group:
            records.data[starts[i] : ends[i]] = span[offsets[i] - base :][: ends[i] - starts[i]]

    in_threads(fetch, groups, _CONCURRENT_REQUESTS)
