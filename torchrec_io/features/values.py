"""One feature's values over many records, and how they become a batch."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np

from .. import codec
from ..codec.interface import Allocate, Array, Misfit, common_count
from . import dtypes


@dataclass(slots=True)
class Flat:
    """Rows of different lengths, end to end: row i is `values[offsets[i]:offsets[i + 1]]`."""

    values: Array
    offsets: Array

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, row: int) -> Array:
        return self.values[self.offsets[row] : self.offsets[row + 1]]


Values: TypeAlias = Array | Flat | list[Any]
"""Which of the three it is depends on the data. A spec's `_batch` gives the one it promises."""


def row_of(values: Values, row: int) -> Any:
    # The ellipsis keeps a single number an array, and a view.
    return values[row, ...] if isinstance(values, np.ndarray) else values[row]


def rows_of(values: Values) -> list[Any]:
    return values if isinstance(values, list) else [row_of(values, i) for i in range(len(values))]


def joined(parts: list[Values]) -> Values:
    """Return the rows of several parts: as one array, if all are arrays of one kind of row."""
    forms = {form_of(part[:0]) if isinstance(part, np.ndarray) else None for part in parts}
    if len(forms) == 1 and None not in forms:
        return np.concatenate(parts)  # type: ignore[arg-type]
    return [row for part in parts for row in rows_of(part)]


def offsets_of(counts: Array | Sequence[int]) -> Array:
    offsets = np.zeros(len(counts) + 1, np.int64)
    offsets[1:] = counts
    np.add.accumulate(offsets, out=offsets)
    return offsets


def owner(counts: Array, position: int) -> int:
    """Return the row that holds the value at `position`."""
    return int(np.cumsum(counts).searchsorted(position, "right"))


def split(items: list[Any], counts: Array) -> list[list[Any]]:
    return codec.active().split(items, offsets_of(counts))


def nested(items: list[Any], shape: Sequence[int]) -> list[Any]:
    """Group a flat list into lists of `shape`, as `reshape(-1, *shape)` would."""
    for size in reversed(shape):
        items = [items[at : at + size] for at in range(0, len(items), size or 1)]
    return items


def collect(arrays: Iterable[Any], count: int, allocate: Allocate) -> Values:
    """Copy arrays into one as they come, or into a list if they turn out to differ."""
    out: Array | None = None
    rest = iter(arrays)
    for i, array in enumerate(rest):
        if out is None and isinstance(array, np.ndarray):
            out = allocate((count, *array.shape), array.dtype)
        if out is None or form_of(array) != (out.shape[1:], out.dtype):
            done = [] if out is None else [row.copy() for row in rows_of(out[:i])]
            return done + [a.copy() if isinstance(a, np.ndarray) else a for a in (array, *rest)]
        out[i] = array
    return [] if out is None else out


def stack(values: Values, pad: Any, allocate: Allocate) -> Array:
    """Return one array with a row for each value, padded to the largest unless `pad` is None."""
    if isinstance(values, np.ndarray):
        return values
    if isinstance(values, Flat):
        return _pad_flat(values, pad, allocate)
    out = _canvas(values, pad, 0, allocate)
    for i, array in enumerate(values):
        if array.size:
            out[i, ...][tuple(map(slice, array.shape))] = array
    return out


def concatenate(values: Values, pad: Any, allocate: Allocate) -> Flat:
    """Join arrays along their first dimension. `pad` evens out the others."""
    if isinstance(values, Flat):
        return values
    if isinstance(values, np.ndarray):
        rows, length, *shape = values.shape
        return Flat(values.reshape(rows * length, *shape), np.arange(rows + 1) * length)
    out = _canvas(values, pad, 1, allocate)
    offsets = offsets_of([len(array) for array in values])
    for array, (start, end) in zip(values, pairwise(offsets.tolist()), strict=True):
        if array.size:
            out[(slice(start, end), *map(slice, array.shape[1:]))] = array
    return Flat(out, offsets)


def form_of(array: Any) -> object:
    """Return an array's shape and dtype, and None for anything else."""
    return (array.shape, array.dtype) if isinstance(array, np.ndarray) else None


def _canvas(arrays: list[Any], pad: Any, free: int, allocate: Allocate) -> Array:
    """Return padded room to stack arrays in or, if `free` is 1, to join their first dimensions."""
    for row, array in enumerate(arrays):
        if not isinstance(array, np.ndarray) or array.ndim < free:
            raise Misfit(row, f"is {array!r:.40}, which cannot be batched as its spec says.")
    # A sequence without items says nothing about their shape or type.
    model = next(filter(len, arrays), arrays[0]) if free else arrays[0]
    shapes = {model.shape[free:]}
    for row, array in enumerate(arrays):
        if free and not len(array):
            continue
        if array.dtype != model.dtype:
            found, first = dtypes.name_of(array.dtype), dtypes.name_of(model.dtype)
            advice = "Give them one dtype, in their specs or in a transform."
            raise Misfit(row, f"is {found}, but another is {first}. {advice}")
        shapes.add(array.shape[free:])
        if array.ndim != model.ndim or (pad is None and len(shapes) > 1):
            raise Misfit(
                row,
                f"has shape {array.shape[free:]}, but another has {model.shape[free:]}, so they "
                "cannot be stacked. Give them one shape. A Raw, SerializedTensor or Image also "
                "takes pad=value to pad to the largest, or stack=False for a list, and an Image "
                "size=(h, w).",
            )
    rows = sum(map(len, arrays)) if free else len(arrays)
    out = allocate((rows, *map(max, zip(*shapes, strict=True))), model.dtype)
    if len(shapes) > 1:
        out[...] = _padding(pad, out)
    return out


def _padding(pad: Any, out: Array) -> Array:
    try:
        return dtypes.exactly(pad, out.dtype)
    except ValueError as error:
        raise Misfit(0, f"cannot be padded: {error}.") from None


def _pad_flat(flat: Flat, pad: Any, allocate: Allocate) -> Array:
    starts, ends, item = flat.offsets[:-1], flat.offsets[1:], flat.values.shape[1:]
    if (length := common_count(lengths := ends - starts)) is not None:
        return flat.values.reshape(len(flat), length, *item)
    out = allocate((len(flat), max(lengths.tolist(), default=0), *item), flat.values.dtype)
    if out.size:
        # Each row is packed from one piece, so the value that would end a record is never used.
        pieces = np.array([np.arange(len(flat)), lengths, starts, ends])
        row = np.full(out.shape[1:], 0 if pad == 0 else _padding(pad, out), out.dtype)
        codec.active().pack_rows(pieces, np.ascontiguousarray(flat.values), row[:1], row, out)
    return out
