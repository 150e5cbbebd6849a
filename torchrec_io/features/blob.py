"""The base class of the specs that read one bytes value, such as Raw, Image and Encoded."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..codec.interface import Allocate, Array, Column, Kind, Misfit
from . import dtypes
from .seeds import zero_seeds
from .spec import Context, Spec, check_default, checked_pad, derived, fits, frozen
from .values import Values, collect, rows_of, stack

MAX_RANK = 30  # NumPy 1 has room for 32 dimensions, and a batch of sequences adds two.


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Blob(Spec):
    """A spec that decodes one bytes value, a blob, to an array."""

    default: Any = None
    pad: Any = None
    stack: bool = True

    _kind = Kind.BYTES
    _stacks = derived(lambda self: self.stack)

    def __post_init__(self) -> None:
        """Check the shared arguments. A subclass must have normalised its own by now."""
        super().__post_init__()
        if self._dtype:  # Without one, as in Encoded, a default array must keep its own dtype.
            self._set("default", frozen(self.default))
        self._set("pad", checked_pad(self.pad, self._dtype))
        if self.pad is not None and not self.stack:
            raise ValueError("Give pad= or stack=False, not both.")
        check_default(self)

    @abstractmethod
    def _decode_blobs(self, data: Array, spans: Array, context: Context) -> Values:
        """Decode `data[start:end]` for each of one or more spans, which fill `data` end to end.

        The result may be a view of `data`. An `Image` takes spans that lie anywhere in it.
        """

    def _one_of_many(self, column: Column, row: int) -> "Blob":
        """Return the spec to suggest for each of the several values that a row holds."""
        return self

    def _decode_one(self, blob: Array) -> Array:
        """Decode a blob that belongs to no record, or raise ValueError."""
        context = Context(np.empty, zero_seeds(1), np.arange(1))
        spans = np.array([[0, len(blob)]])
        return np.asarray(self._decode_blobs(blob, spans, context)[0])

    def _default(self) -> Any:
        if isinstance(self.default, bytes):
            if self._siblings:
                raise ValueError("bytes have no shape here, so give numbers")
            return self._decode_one(np.frombuffer(bytearray(self.default), np.uint8))
        if self._dtype is None:
            raise ValueError("it needs a numeric dtype")
        array = dtypes.exactly(self.default, dtypes.DTYPES[self._dtype])
        if array.ndim == 0:
            return np.broadcast_to(array, [1 if n is None else n for n in self._shape or ()])
        self._check_shape(array.shape)
        return array

    def _check_shape(self, shape: tuple[int, ...]) -> None:
        if not fits(shape, self._shape):
            raise ValueError(f"its shape is {shape}, not {self._shape}")

    def _check_counts(self, column: Column) -> None:
        """Raise unless each row has one value, or has none and the default serves."""
        counts = column.counts
        bad = counts != 1 if self.default is None else counts > 1
        row = int(bad.argmax())
        if counts[row] > 1:
            item = self._one_of_many(column, row)
            raise Misfit(row, f"holds {counts[row]:,} values, not one. Use VarLen({item!r}).")
        if bad[row]:
            raise Misfit(row, "has no value.", missing=True)

    def _decode(self, column: Column, context: Context) -> Values:
        counts, spans = column.counts, column.values
        if not len(counts):
            return self._no_items()
        if column.width != 1:
            self._check_counts(column)
        if self.default is None:
            return self._decode_blobs(column.data, spans, context)

        # An empty string is one more way in which real files say "none".
        filled = spans[:, 1] > spans[:, 0]
        rows = np.flatnonzero(counts)[filled]
        found: Values = []
        if len(rows):
            context = context._replace(owners=context.owners[rows])
            try:
                found = self._decode_blobs(column.data, spans[filled], context)
            except Misfit as error:
                error.row = int(rows[error.row])
                raise
        if len(rows) == len(counts):
            return found
        samples = [self._default()] * len(counts)
        for row, sample in zip(rows.tolist(), rows_of(found), strict=True):
            samples[row] = sample
        values = collect(samples, len(samples), self._allocator(context.allocate))
        return self._laid_out(values, np.empty)

    def _batch(self, values: Values, allocate: Allocate) -> Values:
        if self._stacks:
            return self._laid_out(stack(values, self.pad, self._allocator(allocate)), allocate)
        return self._laid_out(rows_of(values), allocate)


def from_buffer(content: Any, dtype: str, shape: Sequence[int]) -> Array:
    """View aligned bytes as an array."""
    if dtype == "bool":  # Any byte but zero is true, yet torch assumes 0 or 1.
        return np.frombuffer(content, np.uint8).astype(bool).reshape(shape)
    return np.frombuffer(content, dtypes.DTYPES[dtype]).reshape(shape)
