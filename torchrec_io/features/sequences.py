"""Features whose length varies: VarLen, and a SequenceExample's FeatureList."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from ..codec.interface import Allocate, Array, Column, Kind, Misfit, common_count
from ..errors import printable
from . import dtypes, lists
from .blob import Blob
from .fixed import Fixed
from .spec import Context, Spec, Stored, as_shape, checked_pad, derived, is_positive
from .values import Flat, Values, concatenate, nested, offsets_of, owner, rows_of, split, stack


class Container(Spec):
    """A spec that arranges what another spec, its `_item`, reads."""

    _item: ClassVar[Spec] = derived(lambda self: self.spec)
    _kind = derived(lambda self: self._item._kind)
    _buckets = derived(lambda self: self._item._buckets)
    _siblings = derived(lambda self: self._item._siblings)
    _image = derived(lambda self: self._item._image)
    _follows = derived(lambda self: self._item._follows)
    _keys = derived(lambda self: self._item._keys)
    _is_encoded = derived(lambda self: self._item._is_encoded)
    _is_media = derived(lambda self: self._item._is_media)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class _Sequence(Container):
    """Any number of items in each record."""

    pad: Any = None

    _is_sequence = True
    _stacks = derived(lambda self: self._item._stacks and not self._item._is_ragged)
    _is_dense = derived(lambda self: self.pad is not None and self._item._is_dense)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.key is None and not self._keys:
            self._set("key", self._item.key)
        if self.pad is not None and not self._stacks:
            raise ValueError(f"{self!r} gives lists, which cannot be padded.")
        self._set("pad", checked_pad(self.pad, self._item._dtype))

    @derived
    def _step(self) -> Spec | None:
        item, pad = self._item, self.pad
        if pad is not None and isinstance(item, Blob) and item.pad is None and item._shape != ():
            return replace(item, pad=pad)
        return item

    @property
    def _item_pad(self) -> Any:
        """The value that pads items of different shapes to one shape."""
        own = getattr(self._item, "pad", None)
        return self.pad if own is None else own

    def _decode_items(self, items: Column, counts: Array, context: Context, noun: str) -> Values:
        """Decode a column with a row for each item, and give each record its `counts` of them."""
        if self._kind is Kind.BYTES or self._follows:
            context = context._replace(owners=context.owners.repeat(counts))
        offsets, done = offsets_of(counts), 0  # A misfit's row counts from the items done.
        try:
            values = self._item._decode(items, context)
            if not self._stacks:
                return split(rows_of(values), counts)
            if isinstance(values, np.ndarray):
                return Flat(values, offsets)
            samples = []
            for group in split(rows_of(values), counts):
                samples.append(self._join(group) if group else self._item._no_items())
                done += len(group)
            return samples
        except Misfit as misfit:
            row = owner(counts, item := done + misfit.row)
            raise misfit.in_sequence(row, f"{noun} {item - offsets[row]}") from misfit.__cause__

    def _join(self, items: list[Any]) -> Any:
        """Stack one record's items, which are arrays of any shapes, into its sample."""
        return stack(items, self._item_pad, self._item._allocator(np.empty))

    def _batch(self, values: Values, allocate: Allocate) -> Values:
        item = self._item
        if not self._stacks:
            return item._laid_out(rows_of(values), allocate)
        strided = item._allocator(allocate)
        values = concatenate(values, self._item_pad, strided)
        if self.pad is not None:
            # A Flat with rows of different lengths is padded as bytes, which would lose strides.
            if strided is not allocate and common_count(np.diff(values.offsets)) is None:
                values = rows_of(values)
            values = stack(values, self.pad, strided)
        return item._laid_out(values, allocate)

    def _encode(self, value: Any, siblings: dict[str, list[int]]) -> Any:
        if isinstance(value, bytes | str) or not np.iterable(value):
            raise ValueError(f"expected a sequence, but found {type(value).__name__}")
        items = rows_of(value) if isinstance(value, np.ndarray) else value
        return [self._item._encode(item, siblings) for item in items]


@dataclass(frozen=True, eq=False, repr=False)
class VarLen(_Sequence):
    """Any number of items. A sample is `[n, *shape]`, and a batch a `Ragged`. Missing is empty.

    Args:
        dtype: As for `Fixed`; or a spec for each bytes value, such as `Raw`, `Image` or `Hash`.
        shape: The shape of one item.
        pad: Makes a batch `[B, longest, *shape]`, padded with this value.
        key: The name in the file, if it is not the name in `features`.

    Examples:
        >>> dataset = tio.TFRecordDataset("train.tfrecord", {"tokens": tio.VarLen("int64", pad=-1)})
        >>> dataset[[1, 3]]["tokens"]
        tensor([[ 0, -1, -1],
                [ 0,  1,  2]])
    """

    dtype: Any
    shape: Any = ()

    _item = derived(lambda self: vars(self).get("_fixed", self.dtype))
    _step_width = derived(lambda self: math.prod(self.shape))

    def __post_init__(self) -> None:
        rule = "dimensions must be positive. The first, which varies, is left out"
        self._set("shape", as_shape(self.shape, is_positive, rule))
        if not isinstance(self.dtype, Spec):
            self._set("dtype", dtypes.name_of(self.dtype))
            self._set("_fixed", Fixed(self.dtype, self.shape))
        elif not isinstance(self.dtype, Blob) or self.shape:
            raise TypeError(
                "VarLen takes a dtype and a shape, or one Raw, SerializedTensor, Image, Audio, "
                f"Encoded or Hash; not {self!r}."
            )
        super().__post_init__()

    def _decode(self, column: Column, context: Context) -> Values:
        counts = column.counts
        if column.is_hashed:
            return Flat(column.values, offsets_of(counts))
        if isinstance(self.dtype, Blob):
            items = replace(column, counts=np.ones(len(column.values), np.int64), width=1)
            return self._decode_items(items, counts, context, "value")
        if (size := math.prod(self.shape)) > 1:
            counts = count_items(self, counts, size)
        if self.dtype not in dtypes.DTYPES:
            strings = lists.read_strings(column, self.dtype, self._errors)
            return split(nested(strings, self.shape), counts)
        values = lists.read_numbers(column, self.dtype)
        return Flat(values.reshape(-1, *self.shape), offsets_of(counts))

    def _encode(self, value: Any, siblings: dict[str, list[int]]) -> Stored:
        if isinstance(self.dtype, Blob):
            return [blob for item in super()._encode(value, siblings) for blob in item]
        stored, shape = lists.write(value, self.dtype, self._errors)
        if len(stored) % math.prod(self.shape) or (len(shape) > 1 and shape[1:] != self.shape):
            raise ValueError(f"its shape is {shape}, not any number of {self.shape}")
        return stored


@dataclass(frozen=True, eq=False, repr=False)
class FeatureList(_Sequence):
    """A SequenceExample's feature list. A sample is `[steps, ...]`, and a batch a `Ragged`.

    Steps that are `bytes`, `str` or `VarLen` come as lists. A missing list has no steps.

    Args:
        spec: What each step holds.
        pad: Makes a batch `[B, longest, ...]`, padded with this value.
        key: The name in the file, if it is not the name in `features`.

    Examples:
        >>> features = {"moves": tio.FeatureList(tio.Fixed(torch.float32, shape=(2,)))}
        >>> with tio.TFRecordWriter("episodes.tfrecord", features) as writer:
        ...     writer.write({"moves": torch.zeros(5, 2)})
        >>> tio.TFRecordDataset("episodes.tfrecord", features)[0]["moves"].shape
        torch.Size([5, 2])
    """

    spec: Spec

    _is_list = True

    def __post_init__(self) -> None:
        if not isinstance(self.spec, Fixed | VarLen | Blob):
            raise TypeError(
                f"FeatureList takes the spec of a step, such as Fixed; not {self.spec!r}."
            )
        if isinstance(self.spec, VarLen) and self.spec.pad is not None:
            raise ValueError("VarLen steps come as lists, which cannot be padded.")
        super().__post_init__()

    def _decode(self, column: Column, context: Context) -> Values:
        assert column.steps is not None
        if self._keys:
            check_equally_long(self._keys, [c.steps for c in (column, *context.others)], "steps")
        return self._decode_items(column, column.steps, context, "step")


def check_equally_long(keys: Sequence[str], counts: Sequence[Any], noun: str) -> None:
    """Raise `Misfit` unless lists that are read side by side have the same count in each row."""
    table = np.array(counts)
    if len(unequal := np.argwhere((table != table[0]).T)):
        row, other = unequal[0].tolist()
        raise Misfit(
            row,
            f'has {table[0, row]:,} {noun}, but "{printable(keys[other])}" has '
            f"{table[other, row]:,}. The lists in key= must be equally long: check their names.",
        )


def count_items(spec: object, counts: Array, size: int, cure: str = "Correct the shape.") -> Array:
    """Divide each row's count of values by the size of an item, or raise `Misfit`."""
    items, rest = np.divmod(counts, size)
    if rest.any():
        row = int(np.flatnonzero(rest)[0])
        problem = f"holds {counts[row]:,} values, but {spec} needs a multiple of {size:,}."
        raise Misfit(row, f"{problem} {cure}")
    return items  # type: ignore[no-any-return]
