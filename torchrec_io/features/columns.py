"""Decoded samples as columns: one value for each field, which holds all the rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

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
        values = join_values([part.values for part in parts], picks, allocate)
        return Columns(parts[0].schema, values, _Joined([part.origin for part in parts], picks))

    def take(self, rows: Array) -> "Columns":
        """Return a copy of some rows of decoded records, which keeps no other row in memory."""
        assert isinstance(self.origin, Records)
        records = self.origin[rows]
        values = join_values([self.values], Picks(np.zeros_like(rows), rows), memory.empty)
        return Columns(self.schema, values, records.compacted() if records.buffers else records)

    def record(self, row: int) -> Records:
        """Return the one record that a row came from."""
        origin = self.origin
        while isinstance(origin, _Joined):
            origin, row = origin.origins[origin.picks.parts[row]], origin.picks.rows[row]
        return origin[row : row + 1]


def join_values(
    parts: Sequence[Sequence[Values]], picks: Picks, allocate: Allocate
) -> list[Values]:
    """Copy the picked rows of each column. `parts` has each part's columns."""
    joined: list[Values] = []
    ragged: dict[int, Sequence[Flat]] = {}
    count, row_ends = len(picks.rows), picks.rows + 1
    for column in zip(*parts, strict=True):
        if _are_alike(column):
            joined.append(_collect(column, picks.parts, picks.rows, row_ends, count, allocate))
        elif _are_alike([part.values if type(part) is Flat else None for part in column]):
            ragged[len(joined)] = column
            joined.append([])  # Filled in below.
        else:
            pairs = zip(picks.parts.tolist(), picks.rows.tolist(), strict=True)
            joined.append([row_of(column[part], row) for part, row in pairs])
    if ragged:
        for position, flat in zip(
            ragged, _join_ragged([*ragged.values()], picks, allocate), strict=True
        ):
            joined[position] = flat
    return joined


def _are_alike(arrays: Sequence[object]) -> bool:
    """Whether these are all arrays, with rows of one dtype and shape."""
    forms = {(a.dtype, a.shape[1:]) if type(a) is np.ndarray else None for a in arrays}
    return len(forms) == 1 and None not in forms


def _join_ragged(columns: list[Sequence[Flat]], picks: Picks, allocate: Allocate) -> list[Flat]:
    """Join many ragged columns. Their offsets are worked out together, in a few NumPy calls."""
    by_part = [np.array([flat.offsets for flat in part]) for part in zip(*columns, strict=True)]
    firsts = np.cumsum([0, *(offsets.shape[1] for offsets in by_part)])
    stored, places = np.concatenate(by_part, axis=1), firsts[picks.parts] + picks.rows
    starts, ends = stored.take(places, axis=1), stored.take(places + 1, axis=1)  # [columns, rows]
    offsets = np.zeros((len(columns), len(places) + 1), np.int64)
    np.cumsum(ends - starts, axis=1, out=offsets[:, 1:])
    joined = []
    for i, total in enumerate(offsets[:, -1].tolist()):
        values = [flat.values for flat in columns[i]]
        joined.append(
            Flat(_collect(values, picks.parts, starts[i], ends[i], total, allocate), offsets[i])
        )
    return joined


def _collect(
    arrays: Sequence[Array],
    parts: Array,
    starts: Array,
    ends: Array,
    total: int,
    allocate: Allocate,
) -> Array:
    """Return rows `starts[i]:ends[i]` of each `arrays[parts[i]]`, in the first's memory format."""
    axes = None
    if not all([array.flags.c_contiguous for array in arrays]):  # noqa: C419
        axes = [0, *(axis for axis in memory_order(arrays[0]) if axis)]
        arrays = [np.ascontiguousarray(array.transpose(axes)) for array in arrays]
    out = allocate((total, *arrays[0].shape[1:]), arrays[0].dtype)
    if out.size:
        codec.active().collect(list(arrays), parts, starts, ends, out, out.nbytes // total)
    return out if axes is None else out.transpose(np.argsort(axes))


def memory_order(array: Array) -> list[int]:
    """Return an array's axes, from the outermost in memory to the innermost."""
    if array.flags.c_contiguous or 0 in array.strides:  # A broadcast axis has no place.
        return list(range(array.ndim))
    return sorted(range(array.ndim), key=lambda axis: -array.strides[axis])
