"""Decoded samples as columns: one value for each field, which holds all the rows."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .. import codec
from ..codec import memory
from ..codec.interface import Allocate, Array
from ..records.records import Records
from .fields import Schema
from .values import Flat, Values, row_of


class Picks(NamedTuple):
    """A choice of rows from several parts: row i is row `rows[i]` of the part `parts[i]`."""

    parts: Array
    rows: Array


class _Joined(NamedTuple):
    """Where joined rows came from."""

    origins: "list[Records | _Joined]"
    picks: Picks


@dataclass(slots=True)
class Columns:
    """Some samples, as NumPy arrays. This is a batch's form from the parser to the device."""

    schema: Schema
    values: list[Values]
    """One for each of the schema's fields."""
    origin: Records | _Joined

    @staticmethod
    def join(parts: "Sequence[Columns]", picks: Picks, allocate: Allocate) -> "Columns":
        """Return a copy of the picked rows of parts that have one schema."""
        values = _join_values([part.values for part in parts], picks, allocate)
        return Columns(parts[0].schema, values, _Joined([part.origin for part in parts], picks))

    def take(self, rows: Array) -> "Columns":
        """Return a copy of some rows of decoded records, which keeps no other row in memory."""
        assert isinstance(self.origin, Records)
        records = self.origin[rows]
        values = _join_values([self.values], Picks(np.zeros_like(rows), rows), memory.empty)
        return Columns(self.schema, values, records.compacted() if records.buffers else records)

    def record(self, row: int) -> Records:
        """Return the one record that a row came from."""
        origin = self.origin
        while isinstance(origin, _Joined):
            origin, row = origin.origins[origin.picks.parts[row]], origin.picks.rows[row]
        return origin[row : row + 1]


def _join_values(parts: list[list[Values]], picks: Picks, allocate: Allocate) -> list[Values]:
    """Copy the picked rows of each column. `parts` has each part's columns."""
    collect = partial(_collect, codec.active().collect, allocate, picks.parts)
    columns: list[Sequence[Any]] = list(zip(*parts, strict=True))
    row_ends = picks.rows + 1
    ragged = [i for i, column in enumerate(columns) if set(map(type, column)) == {Flat}]
    spans = dict(zip(ragged, _ragged_spans([columns[i] for i in ragged], picks), strict=True))
    joined: list[Any] = []
    for i, column in enumerate(columns):
        if i in spans:
            starts, ends, offsets = spans[i]
            values = collect([flat.values for flat in column], starts, ends, offsets.item(-1))
            joined.append(None if values is None else Flat(values, offsets))
        else:
            joined.append(collect(list(column), picks.rows, row_ends, len(row_ends)))
        if joined[-1] is None:
            pairs = zip(picks.parts.tolist(), picks.rows.tolist(), strict=True)
            joined[-1] = [row_of(column[part], row) for part, row in pairs]
    return joined


def _ragged_spans(columns: list[Sequence[Flat]], picks: Picks) -> Iterable[tuple[Array, ...]]:
    """For each ragged column, return where the picked rows start and end, and their new offsets.

    A batch may have hundreds of such columns, so all are worked out together.
    """
    if not columns:
        return []
    by_part = [np.array([flat.offsets for flat in part]) for part in zip(*columns, strict=True)]
    firsts = np.cumsum([0, *(offsets.shape[1] for offsets in by_part)])
    stored, places = np.concatenate(by_part, axis=1), firsts[picks.parts] + picks.rows
    starts, ends = stored.take(places, axis=1), stored.take(places + 1, axis=1)  # [columns, rows]
    offsets = np.zeros((len(columns), len(places) + 1), np.int64)
    np.cumsum(ends - starts, axis=1, out=offsets[:, 1:])
    return zip(starts, ends, offsets, strict=True)


def _collect(
    copy: Callable[..., None],
    allocate: Allocate,
    parts: Array,
    arrays: list[Any],
    starts: Array,
    ends: Array,
    total: int,
) -> Array | None:
    """Return rows `starts[i]:ends[i]` of each `arrays[parts[i]]`, in the first's memory format.

    Returns None unless all are arrays whose rows have one dtype and shape.
    """
    first, axes = arrays[0], None
    for array in arrays:
        if type(array) is not np.ndarray or array.dtype != first.dtype:
            return None
        if array.shape[1:] != first.shape[1:]:
            return None
        if not array.flags.c_contiguous:
            axes = [0, *(axis for axis in memory_order(first) if axis)]
    if axes:
        arrays = [np.ascontiguousarray(array.transpose(axes)) for array in arrays]
    out = allocate((total, *arrays[0].shape[1:]), first.dtype)
    if out.size:
        copy(arrays, parts, starts, ends, out, out.nbytes // total)
    return out.transpose(np.argsort(axes)) if axes else out


def memory_order(array: Array) -> list[int]:
    """Return an array's axes, from the outermost in memory to the innermost."""
    if array.flags.c_contiguous or 0 in array.strides:  # A broadcast axis has no place.
        return list(range(array.ndim))
    return sorted(range(array.ndim), key=lambda axis: -array.strides[axis])
