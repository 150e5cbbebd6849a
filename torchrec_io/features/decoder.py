"""From records to each feature's values."""

from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np

from ..codec.framing import FOOTER, HEADER, Spans
from ..codec.interface import Allocate, Column, Key, Misfit, Parsed, ParseError, Query
from ..records.records import Records
from ..records.spans import as_column
from . import boxes, explain
from .columns import Columns
from .explain import SpellingCheck
from .fields import Field, Schema, flatten, is_optional
from .fixed import Fixed
from .origin import places
from .scene import Scene
from .seeds import Seeds
from .spec import Context, first_filled
from .values import Values

PAYLOADS = Schema([Field((), "", Fixed(bytes))])
"""The schema of `features=bytes`."""


class SpecDecoder:
    """Decodes Examples by a dict of specs, or bare records by one spec or as `bytes`."""

    def __init__(self, features: Any, *, as_stored: bool = False, only: str = "") -> None:
        """`as_stored` says that the names come from records, which may be SequenceExamples.

        `only` is the full path of the one feature to decode.
        """
        self.features, self.schema = features, PAYLOADS
        if features is not bytes:
            self.schema = Schema([field for field in flatten(features) if only in ("", field.name)])
        self.fields = self.schema.fields
        self._scene = Scene(self.fields)
        boxes.warn_if_left_behind(self.fields, boxes.object_detection_api)
        keys: dict[tuple[str, bool], Key] = {}
        for key in (key for field in self.fields for key in field.keys + field.sibling_keys):
            if (other := keys.setdefault((key.name, key.is_list), key)) != key:
                keys[key.name, key.is_list] = other._replace(prefix=b"", buckets=0, form=None)
            if other.kind != key.kind:
                raise ValueError(
                    f'Feature "{key.name}" is read both as {other.kind!s} and as {key.kind!s}.'
                )
        self._query = Query(keys.values(), sequence=as_stored)
        self._positions = {name: position for position, name in enumerate(keys)}
        # Each field's column, and whether another field has it too.
        at = self._positions
        positions = [at[f.key, f.spec._is_list] if f.keys else None for f in self.fields]
        self._images = {f.path: at[f.key, f.spec._is_list] for f in self.fields if f.spec._is_image}
        self._is_one_to_one = positions == list(range(len(keys)))
        uses = Counter(positions)
        self._sources = [(position, uses[position] > 1) for position in positions]
        pairs = zip(positions, self.fields, strict=True)
        optional = {at: field for at, field in pairs if at is not None and is_optional(field)}
        may_misspell = optional and not (as_stored or self.schema.is_bare)
        self._spelling = SpellingCheck(optional, keys) if may_misspell else None

    def decode(self, records: Records, seeds: Seeds, allocate: Allocate) -> Columns:
        """Read, check and decode records. One that does not fit is a `FeatureError`."""
        try:
            parsed = self.parse(records, allocate)
        except ParseError as error:
            raise explain.parse_error(records, error) from None
        if spelling := self._spelling:
            spelling.look(records, parsed.columns)
            if spelling.is_over:
                self._spelling = None
        if self._is_one_to_one and set(map(type, parsed.columns)) == {np.ndarray}:
            return Columns(self.schema, parsed.columns, records)  # The engine has finished them.
        return self.from_parsed(records, parsed.columns, allocate, seeds)

    def parse(self, records: Records, allocate: Allocate) -> Parsed:
        if self.fields and not self._query.keys:  # An Origin alone does not need an Example.
            records.load()
            return Parsed([], has_others=False)
        if self.schema.is_bare:
            records.load()
            column = payloads(records, None if self.features is bytes else allocate)
            return Parsed([column], has_others=False)
        return records.parse(self._query, allocate)

    def from_parsed(
        self, records: Records, columns: list[Any], allocate: Allocate, seeds: Seeds
    ) -> Columns:
        """Have each spec view its parsed column as samples."""

        def sibling(name: str) -> Column:
            found = [columns[self._positions[key, False]] for key in field.siblings[name]]
            return first_filled(found)

        owners, views = np.arange(len(records)), {}
        if self._images and not self.schema.is_bare:  # A bare image has nothing to share.
            images = {path: (columns[position], owners) for path, position in self._images.items()}
            views = self._scene.decode(images, seeds, allocate)
        context = Context(allocate, seeds, owners, sibling)
        decoded: list[Values] = []
        for field, (position, shared) in zip(self.fields, self._sources, strict=True):
            column = places(records, allocate) if position is None else columns[position]
            if type(column) is np.ndarray:
                decoded.append(column.copy() if shared else column)
                continue
            own = context
            if views and (view := views.get(field.path)):
                others = [columns[self._positions[key.name, key.is_list]] for key in field.keys[1:]]
                own = context._replace(view=view, others=others)
            elif shared:  # Editing one result in place must not change another.
                column = replace(column, values=column.values.copy(), data=column.data.copy())
            try:
                decoded.append(field.spec._decode(column, own))
            except Misfit as misfit:
                raise explain.misfit_error(records, field, misfit) from misfit.__cause__
        return Columns(self.schema, decoded, records)


def payloads(records: Records, allocate: Allocate | None) -> Column:
    """Return the payloads of loaded records, as a feature with one bytes value in each."""
    spans = Spans(records.data, records.starts + HEADER, records.ends - FOOTER)
    return as_column(spans, np.ones(len(records), np.int64), allocate)
