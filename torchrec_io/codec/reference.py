"""The reference engine: plain Python on protobuf and crc32c. It defines what is right."""

import errno
import os
import struct
from collections.abc import Callable
from itertools import groupby, pairwise
from typing import Any

import numpy as np
from crc32c import crc32c

from . import framing, messages
from .fingerprint import fingerprint64
from .framing import FOOTER, FRAMING, HEADER, Check, FileTable, Ranges, Spans
from .interface import NO_DATA, Allocate, Array, Column, Key, Kind, Parsed, ParseError, Query

EncodeValue = Callable[[int, Any], bytes]


class Engine:
    """All that is done to a batch's bytes. The native engine overrides it with faster code."""

    name = "python"

    def scan(self, data: Array, limit: int) -> Array:
        """Return the ends of up to `limit` whole records with sound headers at the start."""
        ends: list[int] = []
        at = 0
        while len(ends) < limit:
            length = framing.payload_length(data, at)
            if length is None or at + length + FRAMING > len(data):
                break
            at += length + FRAMING
            ends.append(at)
        return np.array(ends, np.int64)

    def scan_cached(self, table: FileTable, offset: int, limit: int, max_bytes: int) -> Array:
        """Like `scan`, from an offset in the table's first file, and reading only headers.

        It stops once the records reach `max_bytes`, and at one that may not be in the page cache.
        """
        return np.empty(0, np.int64)  # It cannot tell what is cached.

    def check(self, data: Array, starts: Array, ends: Array, level: Check) -> int | None:
        """Return the first record that fails the check."""
        for i, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
            if not _is_sound(data[start:end], level):
                return i
        return None

    def read(self, ranges: Ranges, level: Check, out: Array) -> tuple[int, int]:
        """Read and check ranges, end to end into `out`. Return a status, and its range.

        It opens only a few files at a time, and closes them, so any number can be read.
        """
        table, files, offsets, sizes = ranges
        bounds = [0, *np.cumsum(sizes).tolist()]
        for number, group in groupby(range(len(files)), files.tolist().__getitem__):
            own = list(group)
            try:
                with open(table.path(number), "rb") as file:
                    for i in own:
                        part = out[bounds[i] : bounds[i + 1]]
                        file.seek(offsets[i])
                        is_whole = file.readinto(part.data) == len(part)
                        if not (is_sound := is_whole and _is_sound(part, level)):
                            break
                    now = os.fstat(file.fileno())
            except OSError as error:
                return error.errno or errno.EIO, own[0]
            size, mtime_ns = table.stamps[number, 1:3].tolist()
            if size not in (-1, now.st_size) or mtime_ns not in (-1, now.st_mtime_ns):
                return framing.READ_CHANGED, own[0]
            if not is_sound:
                return (framing.READ_DAMAGED if is_whole else framing.READ_CHANGED), i
        return 0, len(files)

    def map_file(self, path: bytes, size: int, mtime_ns: int) -> tuple[int, int, object] | None:
        """Map a file for `FileTable.set_mapping`, if it has this size and time and can be mapped.

        Returns the address, the file's inode, and an object that keeps the mapping alive.
        """
        return None  # This engine always opens files by name.

    def permute(self, values: Array, size: int, bits: int, seeds: Array) -> None:
        """Permute uint64s below `size` in place, by a Feistel network with a round a seed."""
        # The network permutes a power of two. Walking its cycle until a value is back in range
        # permutes the range.
        outside = np.arange(len(values))
        while len(outside):
            values[outside] = again = _feistel(values[outside], bits, seeds)
            outside = outside[again >= size]

    def locate(self, indices: Array, spans: Array, entries: Array, out: Array) -> None:
        """Fill the four rows of `out` with each index's file, number in that, offset and size.

        A row of `spans` is a run of one file's records: the first one's index, the file, that
        record's number, and its position in `entries`, which holds all files' offsets. Without
        entries, the last two rows are left as they are.
        """
        chosen = spans[spans[:, 0].searchsorted(indices, "right") - 1]
        first_indices, files, first_numbers, first_entries = chosen.T
        within = indices - first_indices
        out[0], out[1] = files, first_numbers + within
        if len(entries):
            out[2] = entries[first_entries + within]
            out[3] = entries[first_entries + within + 1] - out[2]

    def checksums(self, data: Array, starts: Array, ends: Array) -> Array:
        """Return the CRC32C of each span of `data`, as uint32."""
        spans = zip(starts.tolist(), ends.tolist(), strict=True)
        return np.array([crc32c(data[start:end].data) for start, end in spans], np.uint32)

    def split_fields(self, data: Array, starts: Array, ends: Array) -> Array | None:
        """Return a row for each field of these protobuf messages: message, number, start, end.

        Returns None unless all are length-delimited, with a one-byte tag.
        """
        view, fields = data.data, []
        for message, (at, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
            while at < end:
                tag, size = view[at], 0
                if tag & 0x87 != 2 or tag < 8:
                    return None
                for i, byte in enumerate(view[at + 1 : min(at + 6, end)]):
                    size |= (byte & 127) << 7 * i
                    if byte < 128:
                        break
                else:
                    return None
                start = at + 2 + i
                if (at := start + size) > end:
                    return None
                fields.append((message, tag >> 3, start, at))
        return np.array(fields, np.int64).reshape(-1, 4)

    def decode_varints(self, data: Array, out: Array) -> None:
        """Fill the int64 `out` with the varints that make up `data`."""
        # On the wire, packed numbers are one bytes value.
        packed = messages.BytesList(value=[data.tobytes()]).SerializeToString()
        out[:] = list(messages.Int64List.FromString(packed).value)

    def hash_buckets(self, data: Array, spans: Array, buckets: int, out: Array) -> None:
        """Fill `out` with the FarmHash Fingerprint64 of each span, modulo `buckets`."""
        out[:] = [fingerprint64(string) % buckets for string in self.strings(data, spans, False)]

    def strings(self, data: Array, spans: Array, is_text: bool) -> list[Any]:
        """Return each span as bytes or as str. The first that is not UTF-8 raises its error."""
        view = data.data
        found = [view[start:end].tobytes() for start, end in spans.tolist()]
        return [string.decode() for string in found] if is_text else found

    def split(self, items: list[Any], offsets: Array) -> list[list[Any]]:
        """Return each `items[offsets[i]:offsets[i + 1]]`."""
        return [items[start:end] for start, end in pairwise(offsets.tolist())]

    def collect(
        self, buffers: list[Array], owners: Array, starts: Array, ends: Array, out: Array, unit: int
    ) -> None:
        """Fill `out` with each `buffers[owners[i]][starts[i]:ends[i]]`, in `unit`-byte items."""
        as_bytes = [np.frombuffer(buffer, np.uint8) for buffer in buffers]
        spans = zip(owners.tolist(), (starts * unit).tolist(), (ends * unit).tolist(), strict=True)
        parts = [as_bytes[owner][start:end] for owner, start, end in spans]
        np.concatenate([NO_DATA, *parts], out=np.frombuffer(out, np.uint8))

    def pack_rows(
        self, pieces: Array, values: Array, eos: Array, padding: Array, out: Array
    ) -> None:
        """Fill the rows of `out` with their pieces, and then from a row of padding.

        `pieces` is `[owners, counts, starts, ends]`. A piece is the next `count` items of its
        owner's row: those of `values[start:end]` and, if they run out, one `eos`.
        """
        out[:], filled = padding, [0] * len(out)
        for row, count, start, end in pieces.T.tolist():
            items = np.concatenate([values[start : min(end, start + count)], eos])
            out[row, filled[row] : filled[row] + count] = items[:count]
            filled[row] += count

    def number_rows(self, pieces: Array, length: int, segments: Array, positions: Array) -> None:
        """Give each item of such rows its piece's number, from 1, and its place in that piece."""
        segments[:] = positions[:] = 0
        for row, own in groupby(pieces[:2].T.tolist(), lambda piece: piece[0]):
            at = 0
            for segment, (_, count) in enumerate(own, 1):
                segments[row, at : at + count] = segment
                positions[row, at : at + count] = range(count)
                at += count

    def try_encode(
        self, keys: tuple[str, ...], values: tuple[Any, ...], rules: bytes, other: EncodeValue
    ) -> bytes | None:
        """Return an Example, or None to leave it all to the caller.

        `rules` is a `Rule` for each key, as int64s, or is empty to go by the values' types. For a
        value that is unusual or breaks its rule, `other(position, value)` gives the Feature.
        """
        return None  # This engine leaves every value to its spec.

    def try_parse(
        self, records: Spans | Ranges, level: Check, query: Query, allocate: Allocate
    ) -> Parsed | None:
        """Read, check and parse a batch in one go, to the result that `parse` gives.

        Returns None if anything is wrong or unusual. The caller then takes those steps one at a
        time, and so finds out which.
        """
        return None  # This engine always takes one step at a time.

    def parse(self, records: Spans, query: Query, allocate: Allocate) -> Parsed:
        """Return a column for each key, or raise `ParseError` for the first bad record."""
        data, starts, ends = records
        wanted = [(key.name.encode(), key.is_list) for key in query.keys]
        rows: list[list[Any]] = [[] for _ in wanted]
        steps: list[list[int]] = [[] for _ in wanted]
        has_others = False
        for i, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
            found = messages.entries(data[start + HEADER : end - FOOTER], query.sequence)
            if found is None:
                raise ParseError(i)
            for k, key in enumerate(query.keys):
                features = found.pop(wanted[k], ())
                for kind, values in map(messages.contents, features):
                    if kind not in (None, key.kind):
                        raise ParseError(i, key, kind)
                    rows[k].append(values)
                if key.is_list:
                    steps[k].append(len(features))
                elif not features:
                    rows[k].append(())
            has_others |= bool(found)
        columns = [_column(key, rows[k], steps[k], allocate) for k, key in enumerate(query.keys)]
        return Parsed(columns, has_others)

    def framed(self, payload: bytes) -> bytes:
        """Return a payload as a record."""
        length = struct.pack("<Q", len(payload))
        crcs = [struct.pack("<I", framing.mask(crc32c(part))) for part in (length, payload)]
        return b"".join([length, crcs[0], payload, crcs[1]])


def _is_sound(record: Array, level: Check) -> bool:
    if level >= Check.HEADERS and framing.payload_length(record) != len(record) - FRAMING:
        return False
    stored = int.from_bytes(record[-FOOTER:].data, "little")
    return level < Check.PAYLOADS or framing.mask(crc32c(record[HEADER:-FOOTER].data)) == stored


def _feistel(values: Array, bits: int, seeds: Array) -> Array:
    low_bits, high_bits = np.uint64(bits // 2), np.uint64(bits - bits // 2)
    high, low = values >> low_bits, values & np.uint64((1 << bits // 2) - 1)
    for round_seed in seeds:
        noise = (low + round_seed) * np.uint64(0x9E3779B97F4A7C15)
        noise ^= noise >> np.uint64(32)
        noise *= np.uint64(0xBF58476D1CE4E5B9)
        high ^= noise >> (np.uint64(64) - high_bits)
        high, low, high_bits, low_bits = low, high, low_bits, high_bits
    return high << low_bits | low  # type: ignore[no-any-return]


def _column(key: Key, rows: list[Any], steps: list[int], allocate: Allocate) -> Column:
    counts = np.array([len(row) for row in rows], np.int64)
    flat = [value for row in rows for value in row]
    data = NO_DATA
    if key.kind is Kind.BYTES:
        bounds = np.cumsum([0, *map(len, flat)], dtype=np.int64)
        data = allocate((int(bounds[-1]),), np.dtype(np.uint8))
        data[:] = np.frombuffer(b"".join(flat), np.uint8)
        values = np.stack([bounds[:-1], bounds[1:]], axis=1)
    else:
        values = allocate((len(flat),), np.dtype("f4" if key.kind is Kind.FLOAT else "i8"))
        values[:] = flat
    return Column.of(values, data, counts, np.array(steps, np.int64) if key.is_list else None)
