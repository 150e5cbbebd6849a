"""Builds a shard's step index, in one pass that also verifies every checksum.

To find where values lie, the engine splits a whole chunk of records into protobuf fields, one level
of nesting at a time. Its parser is no help here, since that copies values out and does not say
where they were.
"""

from typing import NamedTuple

import numpy as np

from .... import codec
from ....codec import messages
from ....codec.framing import FOOTER, HEADER
from ....codec.interface import Array, Kind, ParseError, Query
from ....errors import FeatureError
from ....storage.files import Source
from ....storage.progress import Report
from ...records import Records
from ...scanner import Scanner
from ...spans import gathered, ramp
from ..format import encode
from ..scan import visit_records
from .format import ENTRY, PIECE, StepIndex, key_id

_SMALL = 256
"""A step's value of at most this many bytes is copied into the index."""
_FEWEST_STEPS = 64  # A list of numbers is taken to span at least this many steps.
# How many numbers make one piece. A piece costs the index 17 bytes, and is read whole.
_COPIED_NUMBERS, _NUMBERS_IN_PLACE = 64, 1024


class RareEncoding(Exception):
    """A record has unknown, merged or unpacked fields, and must be encoded again to be outlined."""


class Fields(NamedTuple):
    """Protobuf fields: `data[starts[i]:ends[i]]` is field `numbers[i]` of message `owners[i]`."""

    owners: Array
    numbers: Array
    starts: Array
    ends: Array

    def where(self, chosen: Array) -> "Fields":
        return Fields(*(column[chosen] for column in self))

    def joined(self, other: "Fields") -> "Fields":
        return Fields(*map(np.concatenate, zip(self, other, strict=True)))


class Outline(NamedTuple):
    """An entry for each key of each record. Its `Fields` have entries as owners."""

    records: Array
    keys: Array
    kinds: Array
    """For each entry, `1 << kind` for each kind that it holds."""
    singles: Fields
    """What becomes one piece each: a bytes value, or the list in one step of a feature list."""
    packed: Fields
    """The packed values of each feature that holds numbers, with their `Kind` in `numbers`."""


def build(shard: Source, limit: int, allow_damage: bool, report: Report) -> bytes:
    """Return a shard's step index. A damaged record, if allowed, has the footer 0 and no keys."""
    # The heap is the last section of the index: entries, tables of pieces, and small values.
    scanner, heap, sound = Scanner(shard, limit), bytearray(), []

    def visit(records: Records) -> None:
        crcs = gathered(records.data, records.ends - FOOTER, records.ends).view("<u4")
        sound.append((records.numbers.copy(), crcs.copy(), _add_records(heap, records)))

    offsets = visit_records(scanner, allow_damage, report, visit)
    footers, episodes = np.zeros(scanner.number, "<u4"), np.zeros(scanner.number, PIECE)
    episodes["in_shard"] = True
    for numbers, crcs, pieces in sound:
        footers[numbers], episodes[numbers] = crcs, pieces
    rest, damaged = [footers.tobytes() + episodes.tobytes(), heap], episodes["in_shard"].sum()
    return encode(shard, offsets, int(damaged), StepIndex.magic, rest)


def _append(heap: bytearray, array: Array) -> int:
    """Append an array's bytes to the heap, and return where they begin."""
    heap += array.tobytes()
    return len(heap) - array.nbytes


def _add_records(heap: bytearray, records: Records) -> Array:
    """Index records that lie in their buffer as in the shard. Return a piece for each."""
    try:
        records.parse(Query([], sequence=True), np.empty)
    except ParseError as error:
        raise FeatureError(
            f"{records.place(error.record)}: the record is no Example or SequenceExample, so it "
            "has no steps. Read it with TFRecordDataset and features=bytes."
        ) from None
    try:
        found = outline(records.data, records.starts + HEADER, records.ends - FOOTER)
    except RareEncoding:
        if len(records) > 1:
            singly = [_add_records(heap, records[i : i + 1]) for i in range(len(records))]
            return np.concatenate(singly)
        message = messages.SequenceExample.FromString(records.payload(0))
        message.DiscardUnknownFields()
        data = np.frombuffer(message.SerializeToString(), np.uint8)
        return _add(heap, data, outline(data, np.array([0]), np.array([len(data)])), 1, None)
    offset = int(records.offsets[0] - records.starts[0])
    return _add(heap, records.data, found, len(records), offset)


def _add(heap: bytearray, data: Array, found: Outline, count: int, offset: int | None) -> Array:
    """Add the values, tables and entries of `count` records. With no `offset`, copy all values."""
    entries = np.zeros(len(found.keys), ENTRY)
    entries["key"], entries["kinds"], entries["per_piece"] = found.keys, found.kinds, 1
    singles, runs = found.singles, found.packed
    entries["count"] = np.bincount(singles.owners, minlength=len(entries))

    # A list of numbers does not say how many steps it spans. The record's other keys give a hint.
    steps = np.full(count, _FEWEST_STEPS)
    np.maximum.at(steps, found.records, entries["count"])
    is_large = runs.ends - runs.starts > _SMALL * steps[found.records[runs.owners]]
    per_piece = np.where(is_large, _NUMBERS_IN_PLACE, _COPIED_NUMBERS)
    blocks, counts = _cut(data, runs, per_piece)
    entries["count"][runs.owners], entries["per_piece"][runs.owners] = counts, per_piece

    in_shard = np.concatenate([singles.ends - singles.starts > _SMALL, is_large[blocks.owners]])
    parts = singles.joined(blocks._replace(owners=runs.owners[blocks.owners]))
    order = parts.owners.argsort(kind="stable")
    parts, in_shard = parts.where(order), in_shard[order] & (offset is not None)

    pieces = _pieces(data, parts.starts, parts.ends, offset or 0)
    pieces["in_shard"] = in_shard
    pieces["offset"][~in_shard] = _copy(
        heap, data, parts.where(~in_shard), pieces["crc"][~in_shard]
    )
    firsts = parts.owners.searchsorted(np.arange(len(entries)))
    entries["table"] = _append(heap, pieces) + PIECE.itemsize * firsts
    bounds = ENTRY.itemsize * found.records.searchsorted(np.arange(count + 1))
    return _pieces(entries.view(np.uint8), bounds[:-1], bounds[1:], _append(heap, entries))


def _pieces(data: Array, starts: Array, ends: Array, offset: int) -> Array:
    """Return a `PIECE` for each span of `data`, which begins at `offset` in its file."""
    pieces = np.zeros(len(starts), PIECE)
    pieces["offset"], pieces["size"] = offset + starts, ends - starts
    pieces["crc"] = codec.active().checksums(data, starts, ends)
    return pieces


def _cut(data: Array, runs: Fields, per_piece: Array) -> tuple[Fields, Array]:
    """Cut packed runs of numbers into blocks, owned by the runs. Also count each run's numbers."""
    is_int = runs.numbers == Kind.INT64
    counts = (runs.ends - runs.starts) // 4
    # With the runs of varints end to end, varint i lies between bounds i and i + 1.
    sizes = np.where(is_int, runs.ends - runs.starts, 0)
    places = np.cumsum(sizes) - sizes
    is_last_byte = gathered(data, runs.starts, runs.starts + sizes) < 128
    bounds = np.flatnonzero(np.concatenate([[True], is_last_byte]))
    firsts = bounds.searchsorted(places)
    counts[is_int] = (bounds.searchsorted(places + sizes) - firsts)[is_int]

    owners, numbers = ramp(-(-counts // per_piece))
    is_int, ints = is_int[owners], owners[is_int[owners]]

    def byte_of(values: Array) -> Array:
        within = 4 * values
        within[is_int] = bounds[firsts[ints] + values[is_int]] - places[ints]
        return runs.starts[owners] + within  # type: ignore[no-any-return]

    low = numbers * per_piece[owners]
    high = np.minimum(low + per_piece[owners], counts[owners])
    return Fields(owners, runs.numbers[owners], byte_of(low), byte_of(high)), counts


def _copy(heap: bytearray, data: Array, parts: Fields, crcs: Array) -> Array:
    """Copy parts into the heap, and return their offsets. Equal neighbours share one copy."""
    sizes = parts.ends - parts.starts
    alike = 1 + np.flatnonzero((crcs[1:] == crcs[:-1]) & (sizes[1:] == sizes[:-1]))
    these, previous = (gathered(data, parts.starts[i], parts.ends[i]) for i in (alike, alike - 1))
    is_new = np.ones(len(sizes), bool)
    is_new[alike] = not np.array_equal(these, previous)  # Equal checksums are no proof.
    start = _append(heap, gathered(data, parts.starts[is_new], parts.ends[is_new]))
    return start + np.cumsum(sizes * is_new) - sizes  # type: ignore[no-any-return]


def outline(data: Array, starts: Array, ends: Array) -> Outline:
    """Outline well-formed payloads, or raise `RareEncoding`."""

    def split(messages: Fields, highest: int) -> Fields:
        fields = codec.active().split_fields(data, messages.starts, messages.ends)
        if fields is None or (fields[:, 1] > highest).any():
            raise RareEncoding
        return Fields(*fields.T)

    sections = split(Fields(starts, starts, starts, ends), 2)  # Features, and feature lists.
    entries = split(sections, 1)
    halves = split(entries, 2)
    names = _one_each(halves.where(halves.numbers == 1), len(entries.owners))
    values = _one_each(halves.where(halves.numbers == 2), len(entries.owners))
    records, is_list = sections.owners[entries.owners], sections.numbers[entries.owners] == 2
    view = data.data
    spans = zip(names.starts.tolist(), names.ends.tolist(), is_list.tolist(), strict=True)
    keys = [key_id(bytes(view[start:end]), listed) for start, end, listed in spans]
    # Where a record has a key twice, the last one counts.
    last = dict(zip(zip(records.tolist(), keys, strict=True), range(len(keys)), strict=True))
    kept = np.sort(np.fromiter(last.values(), np.int64))
    values, is_list = values.where(kept)._replace(owners=np.arange(len(kept))), is_list[kept]

    kinds = np.zeros(len(kept), np.uint8)

    def lists_in(features: Fields) -> Fields:
        lists = _one_each(split(features, max(Kind)), len(features.owners))
        for kind in Kind:
            kinds[features.owners[lists.numbers == kind]] |= 1 << kind
        return lists._replace(owners=features.owners)

    feature_lists = values.where(is_list)
    steps = split(feature_lists, 1)
    steps = lists_in(steps._replace(owners=feature_lists.owners[steps.owners]))
    split(steps, 1)  # Raises for unpacked numbers, which the reader does not decode.

    lists = lists_in(values.where(~is_list))
    items = split(lists, 1)
    items = items._replace(owners=lists.owners[items.owners], numbers=lists.numbers[items.owners])
    is_bytes = items.numbers == Kind.BYTES
    strings, packed = items.where(is_bytes), items.where(~is_bytes)
    if (packed.owners[1:] == packed.owners[:-1]).any():
        raise RareEncoding
    key_ids = np.array(keys, np.uint64)[kept]
    return Outline(records[kept], key_ids, kinds, steps.joined(strings), packed)


def _one_each(fields: Fields, count: int) -> Fields:
    """Return the only field of each of `count` messages, or an empty one with the number 0."""
    if (fields.owners[1:] == fields.owners[:-1]).any():
        raise RareEncoding
    table = np.zeros((3, count), np.int64)
    table[:, fields.owners] = fields[1:]
    return Fields(np.arange(count), *table)
