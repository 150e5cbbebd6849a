"""`features=None`: every feature, as it is stored."""

from contextlib import suppress
from itertools import islice
from typing import Any, TypeAlias

import numpy as np

from ..codec import messages
from ..codec.interface import Allocate, Kind, ParseError
from ..errors import FeatureError, TFRecordError
from ..records.records import Records
from ..records.scanner import MAX_RECORD_BYTES, first_records
from ..storage.files import Source
from . import explain
from .columns import Columns
from .decoder import SpecDecoder
from .fields import Field, Schema
from .lists import STORED_DTYPES
from .seeds import Seeds
from .sequences import FeatureList, VarLen
from .spec import derived

Kinds: TypeAlias = dict[tuple[str, bool], set[Kind]]
"""The kinds seen under each `(name, is_list)`."""

_PROBE_RECORDS, _PROBE_BYTES, _PROBE_FILES = 1000, 1 << 23, 8


class MixedKindsError(FeatureError):
    """A key has one kind in some records, and another in others."""


def survey(records: Records, known: Kinds, may_mix: bool = True) -> Kinds:
    """Return the keys of these records, each with its kinds in them and in `known`."""
    kinds: Kinds = {}
    after_examples = any(known.values())
    for row in range(len(records)):
        payload = records.payload(row)
        found = messages.entries(payload, True)
        # Among Examples, one that has only unknown fields is just an empty one.
        if found is None or (not after_examples and explain.is_foreign(payload)):
            raise explain.not_an_example(records, row)
        for (name, is_list), steps in found.items():
            try:
                key = name.decode(), is_list
            except UnicodeDecodeError:
                raise explain.not_an_example(records, row) from None
            seen = kinds[key] = kinds.get(key) or set(known.get(key, ()))
            for kind, _ in map(messages.contents, steps):
                if kind:
                    seen.add(kind)
                    after_examples = True
            if len(seen) > 1 and not may_mix:
                both = " and as ".join(map(str, sorted(seen)))
                raise MixedKindsError(
                    f"{records.place(row)}: {explain.named(*key)} is stored both as {both}, so no "
                    "one spec reads it. Use features=None."
                )
    return kinds


def name_in_sample(name: str, is_list: bool, kinds: Kinds) -> str:
    """Return a key's name in a sample. A feature list gets a prefix if a feature has its name."""
    while is_list and (name, False) in kinds:
        name = f"feature_lists/{name}"
    return name


def as_stored(kinds: Kinds) -> SpecDecoder:
    """Return a decoder for the keys that have at most one kind."""
    features = {}
    for name, is_list in sorted(key for key, seen in kinds.items() if len(seen) <= 1):
        label = name_in_sample(name, is_list, kinds)
        spec = VarLen(STORED_DTYPES[min(kinds[name, is_list], default=Kind.BYTES)])
        key = None if label == name else name
        features[label] = FeatureList(spec, key=key) if is_list else spec
    return SpecDecoder(features, as_stored=True)


class StoredDecoder:
    """Gives all that a record holds, without first reading all records to learn their keys.

    The keys of the first records are in every result, so that results look alike. A key that
    turns up later is in the results that have it.
    """

    features = derived(lambda self: self._known[1].features)
    schema = derived(lambda self: self._known[1].schema)

    def __init__(self, shards: list[Source]) -> None:
        self._shards = shards[:_PROBE_FILES]
        self._found: tuple[Kinds, SpecDecoder] | None = None

    @property
    def _known(self) -> tuple[Kinds, SpecDecoder]:
        if self._found is None:  # Threads that race find the same.
            kinds: Kinds = {}
            first = first_records(self._shards, _PROBE_BYTES, MAX_RECORD_BYTES)
            for records in islice(first, _PROBE_RECORDS):
                with suppress(TFRecordError):  # It is raised when that record is asked for.
                    kinds |= survey(records, kinds)
            self._found = kinds, as_stored(kinds)
        return self._found

    def decode(self, records: Records, seeds: Seeds, allocate: Allocate) -> Columns:
        kinds, decoder = self._known
        with suppress(ParseError):
            columns, has_others = decoder.parse(records, allocate)
            if any(kinds.values()) and not has_others:
                return decoder.from_parsed(records, columns, allocate, seeds)
        kinds = kinds | survey(records, kinds)
        decoded = as_stored(kinds).decode(records, seeds, allocate)
        fields = list(decoded.schema.fields)
        for (name, is_list), seen in kinds.items():
            if len(seen) > 1:  # Its kind differs between records, so it batches as strings do.
                path = (name_in_sample(name, is_list, kinds),)
                fields.append(Field(path, name, VarLen(bytes)))
                decoded.values.append(_read_each(records, name, is_list))
        return Columns(Schema(fields), decoded.values, records)


def _read_each(records: Records, name: str, is_list: bool) -> list[Any]:
    def read(feature: Any) -> Any:
        kind, values = messages.contents(feature)
        return list(values) if kind in (None, Kind.BYTES) else np.array(values, STORED_DTYPES[kind])

    samples = []
    for row in range(len(records)):
        found = messages.entries(records.payload(row), True) or {}
        steps = [read(feature) for feature in found.get((name.encode(), is_list), ())]
        samples.append(steps[0] if steps and not is_list else steps)
    return samples
