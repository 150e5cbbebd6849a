"""Builds a shard's step index, in one pass that also verifies every checksum.

To find where values lie, the engine splits a whole chunk of records into protobuf fields, one level
of nesting at a time. Its parser is no help here, since that copies values out and does not say
where they were.
"""

from contextlib import suppress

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
from ..scan import measure_records
from .format import ENTRY, PIECE, StepIndex, key_id

_SMALL = 256
"""A step's value of at most this many bytes is copied into the index."""
_FEWEST_STEPS = 64  # A list of numbers is taken to span at least this many steps.
# How many numbers make one piece. A piece costs the index 17 bytes, and is read whole.
_COPIED_NUMBERS, _NUMBERS_IN_PLACE = 64, 1024

_FIELD = np.dtype([(name, np.int64) for name in ("owner", "number", "start", "end")])
"""A protobuf field: `data[start:end]` is field `number` of the message `owner`."""


class RareEncoding(Exception):
    """A record has unknown, merged or unpacked fields, and must be encoded again to be outlined."""


def build(shard: Source, limit: int, allow_damage: bool, report: Report) -> bytes:
    """Return a shard's step index. A damaged record, if allowed, has the footer 0 and no keys."""
    # The heap is the last section of the index: entries, tables of pieces, and small values.
    scanner, heap = Scanner(shard, limit), bytearray()

    def add(records: Records) -> tuple[Array, Array]:
        crcs = gathered(records.data, records.ends - FOOTER, records.ends).view("<u4")
        return crcs.copy(), _add_records(heap, records)

    offsets, sound = measure_records(scanner, allow_damage, report, add)
    footers, episodes = np.zeros(scanner.number, "<u4"), np.zeros(scanner.number, PIECE)
    episodes["in_shard"] = True
    for numbers, (crcs, pieces) in sound:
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
    offset = int(records.offsets[0] - records.starts[0])
    with suppress(RareEncoding):
        return _add(heap, records.data, records.starts + HEADER, records.ends - FOOTER, offset)
    if len(records) > 1:
        return np.concatenate([_add_records(heap, records[i : i + 1]) for i in range(len(records))])
    message = messages.SequenceExample.FromString(records.payload(0))
    message.DiscardUnknownFields()
    data = np.frombuffer(message.SerializeToString(), np.uint8)
    return _add(heap, data, np.array([0]), np.array([len(data)]), None)


def _add(heap: bytearray, data: Array, starts: Array, ends: Array, offset: int | None) -> Array:
    """Add the values, tables and entries of these payloads. With no `offset`, copy all values."""
    records, entries, steps, items = _outline(data, starts, ends)
    runs = items.compress(items["number"] != Kind.BYTES)
    if 0 in np.diff(runs["owner"]):  # A list's numbers come in several runs.
        raise RareEncoding

    def add_tables(parts: Array, is_large: Array) -> None:
        """List a piece for each part, in the table of the entry that owns it."""
        pieces = _pieces(data, parts["start"], parts["end"], offset or 0)
        pieces["in_shard"] = is_large & (offset is not None)
        small = np.flatnonzero(pieces["in_shard"] == 0)
        pieces["offset"][small] = _copy(heap, data, parts.take(small), pieces["crc"][small])
        firsts = parts["owner"].searchsorted(np.arange(len(entries) + 1))
        own = np.flatnonzero(counts := np.diff(firsts))
        entries["table"][own] = _append(heap, pieces) + PIECE.itemsize * firsts[own]
        entries["count"][own] = counts[own]

    for parts in (steps, items.compress(items["number"] == Kind.BYTES)):
        add_tables(parts, parts["end"] - parts["start"] > _SMALL)
    # A list of numbers does not say how many steps it spans. The record's other keys give a hint.
    lengths = np.full(len(starts), _FEWEST_STEPS)
    np.maximum.at(lengths, records, entries["count"])
    is_large = runs["end"] - runs["start"] > _SMALL * lengths[records[runs["owner"]]]
    per_piece = np.where(is_large, _NUMBERS_IN_PLACE, _COPIED_NUMBERS)
    blocks, counts = _cut(data, runs, per_piece)
    add_tables(blocks, is_large[runs["owner"].searchsorted(blocks["owner"])])
    entries["count"][runs["owner"]], entries["per_piece"][runs["owner"]] = counts, per_piece
    bounds = ENTRY.itemsize * records.searchsorted(np.arange(len(starts) + 1))
    return _pieces(entries.view(np.uint8), bounds[:-1], bounds[1:], _append(heap, entries))


def _pieces(data: Array, starts: Array, ends: Array, offset: int) -> Array:
    """Return a `PIECE` for each span of `data`, which begins at `offset` in its file."""
    pieces = np.zeros(len(starts), PIECE)
    pieces["offset"], pieces["size"] = offset + starts, ends - starts
    pieces["crc"] = codec.active().checksums(data, starts, ends)
    return pieces


def _cut(data: Array, runs: Array, per_piece: Array) -> tuple[Array, Array]:
    """Cut packed runs of numbers into blocks. Also count each run's numbers."""
    is_int, sizes = runs["number"] == Kind.INT64, runs["end"] - runs["start"]
    # With the runs of varints end to end, varint i lies between bounds i and i + 1.
    places = np.cumsum(sizes * is_int) - sizes
    is_last_byte = gathered(data, runs["start"][is_int], runs["end"][is_int]) < 128
    bounds = np.flatnonzero(np.concatenate([[True], is_last_byte]))
    firsts = bounds.searchsorted(places)
    counts = np.where(is_int, bounds.searchsorted(places + sizes) - firsts, sizes // 4)

    sources, numbers = ramp(-(-counts // per_piece))
    blocks, before = runs.take(sources), numbers * per_piece[sources]
    # Floats have no varint to look up, and do not use the result.
    in_varints = bounds.take(firsts[sources] + before, mode="clip") - places[sources]
    blocks["start"] += np.where(is_int[sources], in_varints, 4 * before)
    later = np.flatnonzero(numbers)  # Each begins where the block before it ends.
    blocks["end"][later - 1] = blocks["start"][later]
    return blocks, counts


def _copy(heap: bytearray, data: Array, parts: Array, crcs: Array) -> Array:
    """Copy parts into the heap, and return their offsets. Equal neighbours share one copy."""
    starts, ends, sizes = parts["start"], parts["end"], parts["end"] - parts["start"]
    alike = 1 + np.flatnonzero((crcs[1:] == crcs[:-1]) & (sizes[1:] == sizes[:-1]))
    these, previous = (gathered(data, starts[i], ends[i]) for i in (alike, alike - 1))
    is_new = np.ones(len(sizes), bool)
    is_new[alike] = not np.array_equal(these, previous)  # Equal checksums are no proof.
    start = _append(heap, gathered(data, starts[is_new], ends[is_new]))
    return start + np.cumsum(sizes * is_new) - sizes  # type: ignore[no-any-return]


def _outline(data: Array, starts: Array, ends: Array) -> tuple[Array, Array, Array, Array]:
    """Return the record and the `ENTRY` of each key in well-formed payloads, and their fields.

    Those are the list in each step of a feature list, and the other features' items: bytes values
    and runs of packed numbers. Entries own them, and their number is their `Kind`.
    """

    def split(starts: Array, ends: Array, highest: int) -> Array:
        fields = codec.active().split_fields(data, starts, ends)
        if fields is None or (fields[:, 1] > highest).any():
            raise RareEncoding
        return fields.view(_FIELD)[:, 0]

    def items_of(lists: Array) -> Array:
        """Return the items of messages that only repeat one field, with their owner and number."""
        items = split(lists["start"], lists["end"], 1)
        items["number"] = lists["number"][items["owner"]]
        items["owner"] = lists["owner"][items["owner"]]
        return items

    pairs = items_of(split(starts, ends, 2))  # Of the features, and of the feature lists.
    records, is_list = pairs["owner"], pairs["number"] == 2
    halves = split(pairs["start"], pairs["end"], 2)
    names, bodies = (_one_each(halves.compress(halves["number"] == n), len(pairs)) for n in (1, 2))
    view = data.data
    spans = zip(names["start"].tolist(), names["end"].tolist(), is_list.tolist(), strict=True)
    keys = [key_id(bytes(view[start:end]), listed) for start, end, listed in spans]
    # Where a record has a key twice, the last one counts.
    last = dict(zip(zip(records.tolist(), keys, strict=True), range(len(keys)), strict=True))
    kept = np.fromiter(last.values(), np.int64)
    entries, bodies, is_list = np.zeros(len(kept), ENTRY), bodies.take(kept), is_list[kept]
    entries["key"], entries["per_piece"] = [key for _, key in last], 1
    bodies["owner"] = np.arange(len(kept))

    def lists_in(features: Array) -> Array:
        lists = _one_each(split(features["start"], features["end"], max(Kind)), len(features))
        lists["owner"] = features["owner"]
        for kind in Kind:
            entries["kinds"][lists["owner"][lists["number"] == kind]] |= 1 << kind
        return lists

    steps = lists_in(items_of(bodies.compress(is_list)))
    split(steps["start"], steps["end"], 1)  # Only to raise if numbers are not packed.
    return records[kept], entries, steps, items_of(lists_in(bodies.compress(~is_list)))


def _one_each(fields: Array, count: int) -> Array:
    """Return the only field of each of `count` messages, or an empty one with the number 0."""
    if 0 in np.diff(fields["owner"]):  # A message has two.
        raise RareEncoding
    table = np.zeros(count, _FIELD)
    table.put(fields["owner"], fields)
    return table
