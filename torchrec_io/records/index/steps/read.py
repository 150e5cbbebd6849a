"""Reads chosen values of chosen episodes through the step index, in a few native calls."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise, repeat
from typing import NamedTuple

import numpy as np

from .... import codec
from ....codec import memory
from ....codec.framing import Spans
from ....codec.interface import NO_DATA, Allocate, Array, Column, Key, Kind, ParseError
from ....errors import CorruptRecordError, printable
from ....storage.cache import CacheGone
from ...reader import IndexFiles, Reader
from ...records import Records
from ...spans import as_column, gathered, ramp
from ..find import Indexer
from .format import ENTRY, PIECE, StepIndex, key_id

_POSITION_BITS = 40  # A file's number and a position in its index make one sortable int64.


class Chosen(NamedTuple):
    """Some steps of some episodes: step `steps[i]` of the record in row `rows[i]`."""

    rows: Array
    steps: Array


class Request(NamedTuple):
    """Asks for one key: a row for each chosen step or, with None, for each whole record."""

    key: Key
    chosen: Chosen | None = None
    width: int = 1
    """How many values make a step."""
    allocate: Allocate | None = memory.empty
    """With None, bytes values are not copied end to end, but stay in the read buffer."""


class StepReader(IndexFiles):
    """Reads values by the step indexes of a reader's shards. After `CacheGone`, make a new one.

    It keeps nothing of the indexes in memory, so workers and ranks share the page cache's copy.
    """

    def __init__(self, reader: Reader, indexer: Indexer) -> None:
        self._reader, self._indexer = reader, indexer
        self._indexes = [index for index in indexer.ensure_local() if isinstance(index, StepIndex)]
        super().__init__(self._indexes)
        self._episodes_at = np.array([index.episodes_at for index in self._indexes], np.int64)
        self._heap_at = np.array([index.heap_at for index in self._indexes], np.int64)
        self._intact: set[int] = set()

    def entries(self, records: Records, keys: Sequence[Key]) -> tuple[Array, Array]:
        """Return `[records, keys]` entries, empty for a missing key, and which records are damaged.

        Raises `ParseError` for a key that holds another kind.
        """
        files = records.files
        positions = self._episodes_at[files] + PIECE.itemsize * records.numbers
        places, inverse = np.unique(files << _POSITION_BITS | positions, return_inverse=True)
        pieces, found, _ = self._fetch(places, None)
        listed = gathered(*found).view(ENTRY)
        owners, _ = ramp((found.ends - found.starts) // ENTRY.itemsize)
        wanted = np.array([key_id(key.name.encode(), key.is_list) for key in keys], np.uint64)
        numbers, columns = np.nonzero(listed["key"][:, None] == wanted)
        entries = np.zeros((len(places), len(keys)), ENTRY)
        entries[owners[numbers], columns] = listed[numbers]
        entries = entries[inverse]
        others = entries["kinds"] & ~np.array([1 << key.kind for key in keys], np.uint8)
        if others.any():
            row, column = np.argwhere(others)[0].tolist()
            raise ParseError(row, keys[column], Kind(int(others[row, column]).bit_length() - 1))
        return entries, pieces["in_shard"][inverse] != 0

    def columns(self, records: Records, requests: Sequence[Request]) -> list[Column]:
        """Return a column for each request. Entries are not kept: a rebuilt index may differ."""
        self.usage.mark()
        entries, _ = self.entries(records, [request.key for request in requests])
        heaps = records.files << _POSITION_BITS | self._heap_at[records.files]
        lookups = list(map(_Lookup, requests, entries.T, repeat(heaps)))
        places = np.concatenate([np.empty(0, np.int64), *(lookup.places for lookup in lookups)])
        bounds = np.cumsum([0, *(len(lookup.places) for lookup in lookups)]).tolist()
        # Requests for one key get the same spans, by which their images share a decode.
        places, uses = np.unique(places, return_inverse=True)
        _, found, damaged = self._fetch(places, np.unique(records.files))
        if len(damaged):
            raise self._damage(records, lookups, places[damaged[0]])
        parts = [found.where(uses[start:end]) for start, end in pairwise(bounds)]
        return list(map(_Lookup.column, lookups, parts))

    def _fetch(self, places: Array, shards: Array | None) -> tuple[Array, Spans, Array]:
        """Return the pieces listed at these sorted places, their bytes, and which are damaged.

        Pieces in a shard are read only if `shards` is given. Those must all be unchanged.
        Damage to anything but a shard raises `CacheGone`.
        """
        files, positions = places >> _POSITION_BITS, places & ((1 << _POSITION_BITS) - 1)
        listed = np.empty(len(places), PIECE)
        self.read(files, positions, np.full(len(places), PIECE.itemsize), listed.view(np.uint8))

        in_shard, sizes = listed["in_shard"] != 0, listed["size"].astype(np.int64)
        offsets = np.where(in_shard, listed["offset"], listed["offset"] + self._heap_at[files])
        in_reach = 0 if shards is None else self.content_sizes[files]
        limits = np.where(in_shard, in_reach, self.table.stamps[files, 1])
        if (outside := (offsets < 0) | (offsets > limits - sizes)).any():
            raise self.gone(files[outside.argmax()])
        # Zeros, as a crash leaves them, pass for an empty piece at the start of the heap.
        for file in set(files[(listed["offset"] | sizes | in_shard) == 0].tolist()) - self._intact:
            self._vet(file)
            self._intact.add(file)

        # The buffer has the pieces of the indexes first, and then those of the shards.
        layout = np.lexsort((offsets, files, in_shard))
        heap_pieces, shard_pieces = np.split(layout, [len(layout) - np.count_nonzero(in_shard)])
        ends = np.empty_like(sizes)
        ends[layout] = np.cumsum(sizes[layout])
        data, middle = memory.empty_bytes(int(sizes.sum())), int(sizes[heap_pieces].sum())
        self.read(files[heap_pieces], offsets[heap_pieces], sizes[heap_pieces], data[:middle])
        if shards is not None:
            # Reading nothing of a shard still shows whether it has changed.
            unread = np.setdiff1d(shards, files[shard_pieces])
            empty = [unread, np.zeros_like(unread), np.zeros_like(unread)]
            ranges = np.array([files, offsets, sizes]).take(shard_pieces, axis=1)
            rest = np.concatenate([ranges, empty], axis=1)
            self._reader.read_ranges(rest[0], rest[1], rest[2], data[middle:])

        found = Spans(data, ends - sizes, ends)
        if len(bad := np.flatnonzero(codec.active().checksums(*found) != listed["crc"])):
            if shards is None or not in_shard[bad[0]]:
                raise self.gone(files[bad[0]])
            self._vet(files[bad[0]])
            self._reader.sources.vet(int(files[bad[0]]), int(offsets[bad[0]]), int(sizes[bad[0]]))
        return listed, found, bad

    def _vet(self, file: int) -> None:
        """Raise `CacheGone` unless an index passes its checksum, which covers all its pieces."""
        with suppress(OSError, CorruptRecordError):
            if self._indexes[file].is_intact():
                return
        raise self.gone(file)

    def gone(self, file: int) -> CacheGone:
        """Return the error for a damaged index, which will be checked in full before its reuse."""
        self._indexer.suspects.add(self._indexes[file].file.name)
        return super().gone(file)

    def _damage(self, records: Records, lookups: "list[_Lookup]", place: int) -> CorruptRecordError:
        lookup = next(each for each in lookups if place in each.places)
        key, (row, first) = lookup.request.key, lookup.origin(place)
        return CorruptRecordError(
            f"{records.place(row)}: {'step' if key.is_list else 'value'} {first:,} of feature "
            f'"{printable(key.name)}" fails its checksum. Restore the file, or pass '
            'on_error="replace" to the dataset. If `torchrec-io verify` finds no damage, delete '
            f"the index {self.table.path(records.files[row])}."
        )


class _Lookup:
    """Works out which pieces a request needs, and makes its column from them.

    It reads runs: `counts[i]` values, or steps of a list, from `firsts[i]` on, in row `rows[i]`.
    """

    def __init__(self, request: Request, entries: Array, heaps: Array) -> None:
        self.request, counts = request, entries["count"].astype(np.int64)
        rows, firsts = request.chosen or (np.arange(len(counts)), np.zeros_like(counts))
        if request.chosen:
            firsts, counts = firsts * request.width, (counts[rows] > 0) * request.width
        self._rows, self._firsts, self._counts = rows, firsts, counts
        self._per_piece = np.maximum(entries["per_piece"], 1).astype(np.int64)[rows]
        lowest = firsts // self._per_piece
        self._spans = np.where(counts > 0, (firsts + counts - 1) // self._per_piece - lowest + 1, 0)
        self._runs, self._numbers = ramp(self._spans, lowest)
        places = (heaps + entries["table"])[rows[self._runs]] + PIECE.itemsize * self._numbers
        self.places, self._uses = np.unique(places, return_inverse=True)

    def origin(self, place: int) -> tuple[int, int]:
        """Return the record that owns the piece at a place, and the number of its first value."""
        use = int((self.places[self._uses] == place).argmax())
        run = self._runs[use]
        return int(self._rows[run]), int(self._numbers[use] * self._per_piece[run])

    def column(self, pieces: Spans) -> Column:
        (key, chosen, _, allocate), counts = self.request, self._counts
        if key.is_list:
            column = _from_lists(pieces.where(self._uses), key.kind, allocate)
            if chosen is None:
                return replace(column, steps=counts)
            sizes = np.zeros_like(counts)  # A step of a missing list is an empty row.
            sizes[counts > 0] = column.counts
            return Column.of(column.values, column.data, sizes)
        if key.kind is Kind.BYTES:
            return as_column(pieces.where(self._uses), counts, allocate)

        # A run's pieces are neighbours, so its values are too, from somewhere in its first piece.
        values, bounds = _numbers(pieces, key.kind, memory.empty)
        starts, filled = np.zeros_like(counts), counts > 0
        first_pieces = self._uses[(np.cumsum(self._spans) - self._spans)[filled]]
        starts[filled] = bounds[first_pieces] + (self._firsts % self._per_piece)[filled]
        starts, ends = values.itemsize * starts, values.itemsize * (starts + counts)
        runs = gathered(values.view(np.uint8), starts, ends, allocate or memory.empty)
        return Column.of(runs.view(values.dtype), NO_DATA, counts)


def _numbers(pieces: Spans, kind: Kind, allocate: Allocate) -> tuple[Array, Array]:
    """Decode packed numbers. Also return where each piece's numbers begin, and the last end."""
    bounds = np.concatenate([[0], np.cumsum(pieces.ends - pieces.starts)])
    if kind is Kind.FLOAT:
        return gathered(*pieces, allocate).view("<f4"), bounds // 4
    data = gathered(*pieces)
    last_bytes = np.flatnonzero(data < 128)
    values = allocate((len(last_bytes),), np.dtype(np.int64))
    codec.active().decode_varints(data, values)
    return values, last_bytes.searchsorted(bounds)


def _from_lists(lists: Spans, kind: Kind, allocate: Allocate | None) -> Column:
    """Return a row for each BytesList, FloatList or Int64List message."""
    fields = codec.active().split_fields(*lists)
    assert fields is not None  # They were split in the same way when they were indexed.
    bounds = fields[:, 0].searchsorted(np.arange(len(lists.starts) + 1))
    items = Spans(lists.data, fields[:, 2], fields[:, 3])
    if kind is Kind.BYTES:
        return as_column(items, np.diff(bounds), allocate)
    values, value_bounds = _numbers(items, kind, allocate or memory.empty)
    counts = np.diff(value_bounds[bounds])
    return Column.of(values, NO_DATA, counts)
