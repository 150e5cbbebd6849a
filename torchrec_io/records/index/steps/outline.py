"""Finds where the values of Examples lie in their bytes.

The engine splits a whole chunk of records into protobuf fields, one level of nesting at a time.
Its parser is no help here, since that copies values out and does not say where they were.
"""

from typing import NamedTuple

import numpy as np

from .... import codec
from ....codec.interface import Array, Kind
from .format import key_id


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
