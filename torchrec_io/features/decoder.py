"""From records to each feature's values."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Protocol

from ..codec.interface import Allocate, Column, Key, Kind, Parsed, ParseError, Query
from ..records.records import Records
from . import explain
from .fields import Field, flatten, is_optional
from .origin import Origin, places
from .seeds import Seeds
from .spec import Context, Features, first_filled
from .spelling import Watch
from .values import Misfit, Values


@dataclass(slots=True)
class Decoded:
    """The values of each field, for some records."""

    records: Records
    fields: list[Field]
    columns: list[Values]


class Decoder(Protocol):
    @property
    def features(self) -> Any: ...

    def decode(self, records: Records, allocate: Allocate, seeds: Seeds) -> Decoded:
        """Raises `FeatureError` for a record that does not fit."""


class SpecDecoder:
    """Decodes by the specs that it is given."""

    def __init__(self, features: Features, *, as_stored: bool = False) -> None:
        """`as_stored` says that the names come from records, which may be SequenceExamples."""
        self.fields = flatten(features)
        self.features = features
        self._stored = [field for field in self.fields if not isinstance(field.spec, Origin)]
        keys: dict[tuple[str, bool], Key] = {}
        for key in self._keys():
            if (other := keys.setdefault((key.name, key.is_list), key)) != key:
                keys[key.name, key.is_list] = other._replace(prefix=b"", buckets=0)
            if other.kind != key.kind:
                raise ValueError(
                    f'Feature "{key.name}" is read both as {other.kind!s} and as {key.kind!s}.'
                )
        self._query = Query(keys.values(), sequence=as_stored)
        self._positions = {name: position for position, name in enumerate(keys)}
        # Each field's column, and whether another field has it too.
        positions = [self._position(field) for field in self.fields]
        uses = Counter(positions)
        self._sources = [(position, uses[position] > 1) for position in positions]
        pairs = zip(positions, self.fields, strict=True)
        optional = {at: field for at, field in pairs if at is not None and is_optional(field)}
        self._watch = Watch(optional, keys) if optional and not as_stored else None

    def _position(self, field: Field) -> int | None:
        if isinstance(field.spec, Origin):
            return None
        return self._positions[field.key, field.spec._is_list]

    def _keys(self) -> Iterable[Key]:
        for field in self._stored:
            spec = field.spec
            yield Key(field.key, spec._kind, spec._is_list, spec._prefix, spec._buckets)
            yield from (Key(key, Kind.INT64) for keys in field.siblings.values() for key in keys)

    def decode(self, records: Records, allocate: Allocate, seeds: Seeds) -> Decoded:
        try:
            parsed = self.parse(records, allocate)
        except ParseError as error:
            raise explain.parse_error(records, error) from None
        if watch := self._watch:
            watch.look(records, parsed.columns)
            if watch.is_over:
                self._watch = None
        return self.shape(records, parsed.columns, allocate, seeds)

    def parse(self, records: Records, allocate: Allocate) -> Parsed:
        if self.fields and not self._stored:  # An Origin alone does not need an Example.
            records.load()
            return Parsed([], has_others=False)
        return records.parse(self._query, allocate)

    def shape(
        self, records: Records, columns: list[Column], allocate: Allocate, seeds: Seeds
    ) -> Decoded:
        def sibling(name: str) -> Column:
            found = [columns[self._positions[key, False]] for key in field.siblings[name]]
            return first_filled(found)

        context, decoded = Context(allocate, sibling, seeds), []
        for field, (position, shared) in zip(self.fields, self._sources, strict=True):
            column = places(records, allocate) if position is None else columns[position]
            if shared:  # Editing one result in place must not change another.
                column = replace(column, values=column.values.copy(), data=column.data.copy())
            try:
                decoded.append(field.spec._decode(column, context))
            except Misfit as misfit:
                raise explain.misfit_error(records, field, misfit) from None
        return Decoded(records, self.fields, decoded)
