"""Where the values of some Examples lie in their bytes, found one level of nesting at a time."""

from typing import NamedTuple

import numpy as np

from .... import codec
from ....codec import messages
from ....codec.interface import Array, Kind
from .format import key_id


class Unusual(Exception):
    """A record is encoded as no usual writer does it. `as_usual` makes one that is not."""


class Parts(NamedTuple):
    """Part i is `data[starts[i]:ends[i]]`. It is field `numbers[i]` of message `owners[i]`."""

    owners: Array
    numbers: Array
    starts: Array
    ends: Array

    def where(self, chosen: Array) -> "Parts":
        return Parts(*(column[chosen] for column in self))


class Outline(NamedTuple):
    """An entry for each key of each record. The parts' owners are entries, their numbers kinds."""

    records: Array
    keys: Array
    steps: Parts
    """The list that each step of a feature list holds. Its kind is 0 if it has none."""
    strings: Parts
    """Each value of a bytes feature."""
    runs: Parts
    """The packed values of a feature that holds numbers."""
    kinds: Array
    """For each entry, `1 << kind` for each kind that it holds."""


def outline(data: Array, starts: Array, ends: Array) -> Outline:
    """Take well-formed payloads apart, or raise `Unusual`."""

    def inside(parts: Parts, highest: int) -> Parts:
        fields = codec.active().split_fields(data, parts.starts, parts.ends)
        if fields is None or (fields[:, 1] > highest).any():
            raise Unusual
        return Parts(*fields.T)

    sections = inside(Parts(starts, starts, starts, ends), 2)  # Features, and feature lists.
    entries = inside(sections, 1)
    halves = inside(entries, 2)
    names = _one_each(halves.where(halves.numbers == 1), len(entries.owners))
    values = _one_each(halves.where(halves.numbers == 2), len(entries.owners))
    records, is_list = sections.owners[entries.owners], sections.numbers[entries.owners] == 2
    keys = _key_ids(data, names, is_list)
    # Where a record has a key twice, the last one counts.
    last = dict(zip(zip(records.tolist(), keys.tolist(), strict=True), names.owners, strict=True))
    kept = np.sort(np.fromiter(last.values(), np.int64))
    values, is_list = values.where(kept)._replace(owners=np.arange(len(kept))), is_list[kept]

    def lists_of(features: Parts) -> Parts:
        lists = _one_each(inside(features, max(Kind)), len(features.owners))
        return lists._replace(owners=features.owners)

    feature_lists = values.where(is_list)
    steps = inside(feature_lists, 1)
    steps = lists_of(steps._replace(owners=feature_lists.owners[steps.owners]))
    inside(steps, 1)  # Readers count on numbers being packed.

    lists = lists_of(values.where(~is_list))
    items = inside(lists, 1)
    items = items._replace(owners=lists.owners[items.owners], numbers=lists.numbers[items.owners])
    runs = items.where(items.numbers != Kind.BYTES)
    if (runs.owners[1:] == runs.owners[:-1]).any():
        raise Unusual

    kinds = np.zeros(len(kept), np.uint8)
    for kind in Kind:
        for parts in (steps, lists):
            kinds[parts.owners[parts.numbers == kind]] |= 1 << kind
    strings = items.where(items.numbers == Kind.BYTES)
    return Outline(records[kept], keys[kept], steps, strings, runs, kinds)


def _one_each(fields: Parts, count: int) -> Parts:
    """Return the only field of each of `count` messages, or an empty one with the number 0."""
    if (fields.owners[1:] == fields.owners[:-1]).any():
        raise Unusual
    table = np.zeros((3, count), np.int64)
    table[:, fields.owners] = fields[1:]
    return Parts(np.arange(count), *table)


def _key_ids(data: Array, names: Parts, is_list: Array) -> Array:
    view = data.data
    spans = zip(names.starts.tolist(), names.ends.tolist(), is_list.tolist(), strict=True)
    keys = [(bytes(view[start:end]), listed) for start, end, listed in spans]
    ids = {key: key_id(*key) for key in set(keys)}
    return np.array([ids[key] for key in keys], np.uint64)


def as_usual(payload: bytes) -> bytes:
    """Return a well-formed payload as protobuf itself would write it."""
    message = messages.SequenceExample.FromString(payload)
    message.DiscardUnknownFields()
    return bytes(message.SerializeToString())
