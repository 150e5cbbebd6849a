"""The reference engine: plain Python on protobuf and crc32c. It defines what is right."""

import errno
import os
import struct
from collections.abc import Callable
from itertools import groupby, pairwise
from typing import Any, BinaryIO

import numpy as np
from crc32c import crc32c
from google.protobuf.message import DecodeError

from . import messages
from .fingerprint import fingerprint64
from .interface import (
    FOOTER,
    FRAMING,
    HEADER,
    NO_DATA,
    READ_CHANGED,
    READ_DAMAGED,
    READ_OK,
    Allocate,
    Array,
    Check,
    Column,
    FileTable,
    InFiles,
    InMemory,
    Key,
    Kind,
    Parsed,
    ParseError,
    Query,
    common_count,
)

NAME = "python"

_KINDS = {str(kind): kind for kind in Kind}


def mask(crc: int) -> int:
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def frame(payload: bytes) -> tuple[bytes, bytes]:
    """Return the header and the footer that make a payload a record."""
    length = struct.pack("<Q", len(payload))
    header = length + struct.pack("<I", mask(crc32c(length)))
    return header, struct.pack("<I", mask(crc32c(payload)))


def framed(payload: bytes) -> bytes:
    return payload.join(frame(payload))


def payload_length(data: Array | bytes, at: int = 0) -> int | None:
    """Return the length in the header at `at`, or None if that is cut short or fails its CRC."""
    header = bytes(data[at : at + HEADER])
    if len(header) < HEADER:
        return None
    length, crc = struct.unpack("<QI", header)
    return int(length) if crc == mask(crc32c(header[:8])) else None


def _is_sound(record: Array, level: Check) -> bool:
    if level >= Check.HEADERS and payload_length(record) != len(record) - FRAMING:
        return False
    return level < Check.PAYLOADS or (
        mask(crc32c(record[HEADER:-FOOTER].data)) == int.from_bytes(record[-FOOTER:].data, "little")
    )


def scan(data: Array, limit: int) -> Array:
    ends: list[int] = []
    at = 0
    while len(ends) < limit:
        length = payload_length(data, at)
        if length is None or at + length + FRAMING > len(data):
            break
        at += length + FRAMING
        ends.append(at)
    return np.array(ends, np.int64)


def scan_cached(table: FileTable, offset: int, limit: int, max_bytes: int) -> Array:
    return np.empty(0, np.int64)  # It cannot tell what is cached.


def check(data: Array, starts: Array, ends: Array, level: Check) -> int | None:
    for i, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
        if not _is_sound(data[start:end], level):
            return i
    return None


def _read_range(file: BinaryIO, offset: int, out: Array, level: Check) -> int:
    file.seek(offset)
    if file.readinto(out.data) < len(out):  # type: ignore[attr-defined]
        return READ_CHANGED
    return READ_OK if _is_sound(out, level) else READ_DAMAGED


def read(
    table: FileTable, files: Array, offsets: Array, sizes: Array, level: Check, out: Array
) -> tuple[int, int]:
    bounds = [0, *np.cumsum(sizes).tolist()]
    for number, group in groupby(range(len(files)), files.tolist().__getitem__):
        ranges = list(group)
        try:
            with open(table.path(number), "rb") as file:
                for i in ranges:
                    status = _read_range(file, offsets[i], out[bounds[i] : bounds[i + 1]], level)
                    if status != READ_OK:
                        break
                now = os.fstat(file.fileno())
        except OSError as error:
            return error.errno or errno.EIO, ranges[0]
        size, mtime_ns = table.stamps[number, 1:3].tolist()
        if size not in (-1, now.st_size) or mtime_ns not in (-1, now.st_mtime_ns):
            return READ_CHANGED, ranges[0]
        if status != READ_OK:
            return status, i
    return READ_OK, len(files)


def map_file(path: bytes, size: int, mtime_ns: int) -> tuple[int, int, object] | None:
    return None  # This engine always opens files by name.


def permute(values: Array, size: int, bits: int, seeds: Array) -> None:
    # The network permutes a power of two. Walking its cycle until a value is back in range
    # permutes the range.
    outside = np.arange(len(values))
    while len(outside):
        values[outside] = again = _feistel(values[outside], bits, seeds)
        outside = outside[again >= size]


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


def locate(indices: Array, spans: Array, entries: Array, out: Array) -> None:
    chosen = spans[spans[:, 0].searchsorted(indices, "right") - 1]
    first_indices, files, first_numbers, first_entries = chosen.T
    within = indices - first_indices
    out[0], out[1] = files, first_numbers + within
    if len(entries):
        out[2] = entries[first_entries + within]
        out[3] = entries[first_entries + within + 1] - out[2]


def gather(data: Array, starts: Array, ends: Array, out: Array, stride: int = 0) -> None:
    flat, at = out.reshape(-1), 0
    for start, end in zip(starts.tolist(), ends.tolist(), strict=True):
        flat[at : at + end - start], flat[at + end - start : at + stride] = data[start:end], 0
        at += stride or end - start


def checksums(data: Array, starts: Array, ends: Array) -> Array:
    spans = zip(starts.tolist(), ends.tolist(), strict=True)
    return np.array([crc32c(data[start:end].data) for start, end in spans], np.uint32)


def split_fields(data: Array, starts: Array, ends: Array) -> Array | None:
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


def hash_buckets(data: Array, spans: Array, buckets: int, out: Array) -> None:
    out[:] = [fingerprint64(string) % buckets for string in strings(data, spans, False)]


def strings(data: Array, spans: Array, is_text: bool) -> list[Any]:
    view = data.data
    found = [view[start:end].tobytes() for start, end in spans.tolist()]
    return [string.decode() for string in found] if is_text else found


def split(items: list[Any], offsets: Array) -> list[list[Any]]:
    return [items[start:end] for start, end in pairwise(offsets.tolist())]


def collect(
    buffers: list[Array], owners: Array, starts: Array, ends: Array, out: Array, unit: int
) -> None:
    as_bytes = [np.frombuffer(buffer, np.uint8) for buffer in buffers]
    spans = zip(owners.tolist(), (starts * unit).tolist(), (ends * unit).tolist(), strict=True)
    parts = [as_bytes[owner][start:end] for owner, start, end in spans]
    np.concatenate([NO_DATA, *parts], out=np.frombuffer(out, np.uint8))


def entries(payload: Array | bytes, sequence: bool) -> dict[tuple[bytes, bool], Any] | None:
    """Map each `(name, is_list)` in a payload to its Feature messages: one, or one a step.

    Returns None for a malformed payload.
    """
    try:
        message = (messages.SequenceExample if sequence else messages.Example).FromString(
            bytes(payload)
        )
    except DecodeError:
        return None
    found = {(entry.key, False): [entry.value] for entry in message.features.entry}
    if sequence:
        found |= {(entry.key, True): entry.value.feature for entry in message.feature_lists.entry}
    return found


def contents(feature: Any) -> tuple[Kind | None, Any]:
    """Return a Feature message's kind and values."""
    field = feature.WhichOneof("kind")
    return (None, ()) if field is None else (_KINDS[field], getattr(feature, field).value)


def try_encode(
    keys: tuple[str, ...], values: tuple[Any, ...], rules: bytes, other: Callable[[int, Any], bytes]
) -> bytes | None:
    return None  # This engine leaves every value to its spec.


def try_parse(
    records: InMemory | InFiles, level: Check, query: Query, allocate: Allocate
) -> Parsed | None:
    return None  # This engine always takes one step at a time.


def parse(data: Array, starts: Array, ends: Array, query: Query, allocate: Allocate) -> Parsed:
    """Return a column for each key, or raise `ParseError` for the first bad record."""
    wanted = [(key.name.encode(), key.is_list) for key in query.keys]
    rows: list[list[Any]] = [[] for _ in wanted]
    steps: list[list[int]] = [[] for _ in wanted]
    has_others = False
    for i, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
        found = entries(data[start + HEADER : end - FOOTER], query.sequence)
        if found is None:
            raise ParseError(i)
        for k, key in enumerate(query.keys):
            features = found.pop(wanted[k], ())
            for kind, values in map(contents, features):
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
    return Column(
        values,
        data,
        counts,
        common_count(counts),
        np.array(steps, np.int64) if key.is_list else None,
    )
