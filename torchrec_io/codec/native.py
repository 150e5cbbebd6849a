"""The native engine: allocates outputs for the C extension, and hands it whole batches.

A batch is parsed as it is read, while its bytes are still in the CPU's cache, so the outputs must
exist before their sizes are known. A guess that is too small costs a second read and nothing else.
"""

import math
from functools import partial
from typing import Any

import numpy as np

from . import _native, memory
from .framing import FRAMING, Check, FileTable, Ranges, Spans
from .interface import NO_DATA, Allocate, Array, Column, Key, Kind, Parsed, Query, common_count
from .reference import Engine

_ARRAY_TYPES = frozenset({np.ndarray, np.int32, np.int64, np.float32, np.float64})
_BYTE, _FLOAT32, _INT64 = map(np.dtype, (np.uint8, np.float32, np.int64))
_DTYPES: dict[Kind, Any] = {Kind.BYTES: _BYTE, Kind.FLOAT: _FLOAT32, Kind.INT64: _INT64}
_MARGIN, _DECAY = 1.125, 0.99


class NativeEngine(Engine):
    name = "native"

    # These need no wrapper, and some are called for each record.
    check = staticmethod(_native.check)
    collect = staticmethod(_native.collect)
    decode_varints = staticmethod(_native.decode_varints)
    hash_buckets = staticmethod(_native.hash_buckets)
    locate = staticmethod(_native.locate)
    map_file = staticmethod(_native.map_file)
    number_rows = staticmethod(_native.number_rows)
    pack_rows = staticmethod(_native.pack_rows)
    permute = staticmethod(_native.permute)
    split = staticmethod(_native.split)
    strings = staticmethod(_native.strings)
    framed = staticmethod(_native.framed)
    try_encode = staticmethod(partial(_native.encode, _ARRAY_TYPES))

    def scan(self, data: Array, limit: int) -> Array:
        ends = np.empty(min(limit, len(data) // FRAMING), np.int64)
        return ends[: _native.scan(data, ends)]

    def scan_cached(self, table: FileTable, offset: int, limit: int, max_bytes: int) -> Array:
        ends = np.empty(limit, np.int64)
        path, size = table.paths[: table.paths.index(0)], int(table.stamps[0, 1])
        return ends[: _native.scan_cached(path, offset, size, max_bytes, ends)]

    def read(self, ranges: Ranges, level: Check, out: Array) -> tuple[int, int]:
        return _native.read(ranges.table.paths, ranges.table.stamps, *ranges[1:], out, level)

    def checksums(self, data: Array, starts: Array, ends: Array) -> Array:
        out = np.empty(len(starts), np.uint32)
        _native.checksums(data, np.ascontiguousarray(starts), np.ascontiguousarray(ends), out)
        return out

    def split_fields(self, data: Array, starts: Array, ends: Array) -> Array | None:
        spans = np.ascontiguousarray(starts), np.ascontiguousarray(ends)
        out = np.empty((2 * len(starts), 4), np.int64)
        while (count := _native.split_fields(data, *spans, out)) > len(out):
            out = np.empty((count, 4), np.int64)
        return None if count < 0 else out[:count]

    def try_parse(
        self, records: Spans | Ranges, level: Check, query: Query, allocate: Allocate
    ) -> Parsed | None:
        program = query.memo = query.memo or ParseProgram(query.keys, query.sequence)
        if parsed := program.run(records, level, allocate):
            return parsed
        # Perhaps these records' values begin another way, or have other sizes.
        general = tuple(key._replace(prefix=b"", form=None) for key in query.keys)
        if general != program.keys:
            program = ParseProgram(general, query.sequence)
            if parsed := program.run(records, level, allocate):
                query.memo = program
        return parsed


class ParseProgram:
    """A query, in the form that the extension takes.

    Keys with a `form` are parsed first, straight into their finished arrays.
    """

    def __init__(self, keys: tuple[Key, ...], sequence: bool) -> None:
        self.keys, self._sequence = keys, sequence
        self._forms = [key.form for key in keys if key.form]
        self._others = {position: key for position, key in enumerate(keys) if not key.form}
        text, rows = bytearray(), []
        self._dtypes: list[np.dtype[Any]] = []  # One for each output of the other keys.
        for name, kind, is_list, prefix, buckets, form in sorted(keys, key=lambda k: not k.form):
            row_bytes = form[0].itemsize * math.prod(form[1]) if form else 0
            sizes = len(name.encode()), len(prefix)
            rows.append((len(text), *sizes, kind, is_list, buckets, min(row_bytes, 2**62)))
            text += name.encode() + prefix
            if not form:
                self._dtypes.append(_DTYPES[Kind.INT64 if buckets else kind])
                self._dtypes += [_INT64] * ((kind is Kind.BYTES and not buckets) + is_list)
        self._text, self._table = bytes(text), np.array(rows, np.int64)
        self._row_bytes = [row[-1] for row in rows[: len(self._forms)]]
        self._forecast = Forecast(len(self._dtypes))

    def run(self, records: Spans | Ranges, level: Check, allocate: Allocate) -> Parsed | None:
        source: tuple[Any, ...] = records
        if isinstance(records, Ranges):
            source, sizes = (records.table.paths, records.table.stamps, *records[1:]), records.sizes
        else:
            sizes = records.ends - records.starts
        count, small, finished = len(sizes), memory.SMALL, len(self._forms)
        if count and sum(self._row_bytes) > 8 * sizes.item(0):
            return None  # No record can fill that, so it is not worth allocating.
        arrays = [  # No allocator has anything better than NumPy for a small array.
            (np.empty if count * size < small else allocate)((count, *shape), dtype)
            for size, (dtype, shape) in zip(self._row_bytes, self._forms, strict=True)
        ]
        counts = np.empty((count, len(self.keys)), np.int32)
        parse = partial(_native.parse, self._text, self._table, counts)
        if not self._others:
            result = parse(arrays, self._sequence, level, *source)
            return result and Parsed(arrays, result[2])
        room = self._forecast.room(sizes)
        for _ in range(2):
            pairs = zip(room, self._dtypes, strict=True)
            outputs = [allocate((size // dtype.itemsize,), dtype) for size, dtype in pairs]
            if (result := parse(arrays + outputs, self._sequence, level, *source)) is None:
                return None
            used, varies, has_others = result[0][finished:], result[1][finished:], result[2]
            if used == room or all(map(int.__le__, used, room)):
                self._forecast.learn(sizes, used)
                if used != room:
                    outputs = list(map(_trimmed, outputs, used))
                columns = self._columns(arrays, outputs, counts[:, finished:], varies)
                return Parsed(columns, has_others)
            room, outputs = used, []
        return None  # The file changed between the two reads.

    def _columns(
        self, arrays: list[Array], outputs: list[Array], counts: Array, varies: list[bool]
    ) -> list[Any]:
        """Return the finished arrays, with a column for each other key in its place among them."""
        columns: list[Any] = list(arrays)
        take = iter(outputs).__next__
        firsts = counts[0].tolist() if len(counts) else [None] * len(varies)
        found = zip(self._others.items(), counts.T, firsts, varies, strict=True)
        for (position, key), rows, first, differs in found:
            column = Column(take(), NO_DATA, rows, None if differs else first)
            if key.buckets:
                column.is_hashed = True
            elif key.kind is Kind.BYTES:
                column.data, column.values = column.values, take().reshape(-1, 2)
            if key.is_list:
                column.steps, column.counts = rows, take()
                column.width = common_count(column.counts)
            columns.insert(position, column)
        return columns


def _trimmed(output: Array, size: int) -> Array:
    part = output[: size // output.itemsize]
    return part if 2 * size >= output.nbytes else part.copy()  # So as not to hold on to the rest.


class Forecast:
    """Guesses the outputs' sizes. Threads may share one, since any state is a usable guess."""

    def __init__(self, outputs: int) -> None:
        # The last batch's records and output sizes; and for each output that has varied, its recent
        # peak in bytes for each byte of input.
        self._last: tuple[int, list[int], dict[int, float]] = 0, [0] * outputs, {}

    def room(self, sizes: Array) -> list[int]:
        """Return the bytes to allocate for each output, in whole items, for these records."""
        records, used, shares = self._last
        if records == len(sizes) and not shares:
            return used
        room = [-(-size * len(sizes) // (16 * max(records, 1))) * 16 for size in used]
        total = int(sizes.sum())
        for output, share in shares.items():
            room[output] = int(share * total * _MARGIN) // 16 * 16 + 256
        # No output takes more than eight times the input, however large the last batch was.
        return [min(size, 16 * (total // 2)) for size in room]

    def learn(self, sizes: Array, used: list[int]) -> None:
        records, last_used, last_shares = self._last
        if not len(sizes) or (records == len(sizes) and last_used == used):
            return
        shares, total = {}, max(int(sizes.sum()), 1)
        for output, (now, before) in enumerate(zip(used, last_used, strict=True)):
            if output in last_shares or now * records != before * len(sizes):
                shares[output] = max(now / total, last_shares.get(output, 0) * _DECAY)
        self._last = len(sizes), used, shares
