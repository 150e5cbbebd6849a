"""The `Raw` spec, for an array saved with `tobytes()`."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from ..codec.interface import Array, Column, Misfit, common_count
from . import dtypes
from .blob import MAX_RANK, Blob, from_buffer
from .spec import Context, as_shape, derived
from .values import Values, split


@dataclass(frozen=True, eq=False, repr=False)
class Raw(Blob):
    """One bytes value that holds an array, as `tf.io.decode_raw` reads it.

    Args:
        dtype: A torch or NumPy dtype, or its name.
        shape: Each dimension is an int, one `-1`, or the name of an integer feature of the same
            record. A single name takes the whole shape from that feature.
        byteorder: "little" or "big".
        default: Serves for a missing or empty feature. A scalar is broadcast.
        pad: Pads a batch's arrays with this value, in every dimension, to the largest.
        stack: False makes a batch a list.
        key: The name in the file, if it is not the name in `features`.

    Examples:
        >>> spec = tio.Raw(torch.uint8, shape=("height", "width", 3))
        >>> tio.TFRecordDataset("train.tfrecord", {"image": spec})[0]["image"].shape
        torch.Size([8, 8, 3])
    """

    dtype: Any
    shape: Any = (-1,)
    _: KW_ONLY
    byteorder: Literal["little", "big"] = "little"

    _form = derived(lambda self: self._fixed_form() if self.byteorder == "little" else None)

    def __post_init__(self) -> None:
        self._set("dtype", dtypes.name_of(self.dtype))
        if self.dtype not in dtypes.DTYPES:
            raise TypeError(f"Raw holds numbers. Use Fixed({self.dtype}) for a string.")
        if self.byteorder not in ("little", "big"):
            raise ValueError(f'byteorder must be "little" or "big", not {self.byteorder!r}.')
        if not isinstance(self.shape, str):
            rule = "a dimension is a size, one -1, or the name of an integer feature"
            shape = as_shape(self.shape, _is_dimension, rule)
            if shape.count(-1) > 1:
                raise ValueError(f"Bad shape {shape}: {rule}.")
            self._set("shape", shape)
        super().__post_init__()

    @property
    def _shape(self) -> tuple[int | None, ...] | None:
        if isinstance(self.shape, str):
            return None
        return tuple(None if isinstance(dim, str) or dim < 0 else dim for dim in self.shape)

    @derived
    def _siblings(self) -> tuple[str, ...]:
        dims = [self.shape] if isinstance(self.shape, str) else self.shape
        return tuple(dim for dim in dims if isinstance(dim, str))

    def _one_of_many(self, column: Column, row: int) -> "Raw":
        start, end = column.values[column.counts[:row].sum()].tolist()
        size, itemsize = end - start, dtypes.DTYPES[self.dtype].itemsize
        whole = math.prod(dim or 1 for dim in self._shape or ()) * itemsize
        if size >= whole and size != itemsize:
            return self
        # Some writers store each pixel, or each row, as a value of its own.
        shape = () if size == itemsize else (-1,)
        return Raw(self.dtype, shape, byteorder=self.byteorder, key=self.key)

    def _decode_blobs(self, data: Array, spans: Array, context: Context) -> Values:
        sizes, shapes = spans[:, 1] - spans[:, 0], self._stored_shapes(context)
        if len(shapes) == 1 and (size := common_count(sizes)) is not None:
            return self._view(data, (len(spans), *self._fit(shapes[0], size, 0)))
        return [
            self._view(data[start:end], self._fit(shapes[row % len(shapes)], end - start, row))
            for row, (start, end) in enumerate(spans.tolist())
        ]

    def _stored_shapes(self, context: Context) -> list[list[int]]:
        """Return each row's shape with the names filled in, or the one that all rows have."""
        if isinstance(self.shape, str):
            return _stored_sizes(self.shape, MAX_RANK, context)
        axes = [_stored_sizes(n, 1, context) if isinstance(n, str) else [[n]] for n in self.shape]
        rows = range(max(map(len, axes), default=1))
        return [[sizes[row % len(sizes)][0] for sizes in axes] for row in rows]

    def _fit(self, shape: list[int], size: int, row: int) -> tuple[int, ...]:
        """Return the shape with any -1 worked out, if it accounts for exactly `size` bytes."""
        count = math.prod(dim for dim in shape if dim != -1)
        needs = count * dtypes.DTYPES[self.dtype].itemsize
        rest = 1  # The size of the dimension that is -1.
        if -1 in shape:
            rest = size // needs if needs else 0
        if rest * needs == size and abs(math.prod(filter(None, shape))) < 2**40:
            return tuple(rest if dim == -1 else dim for dim in shape)
        fits = {1: "uint8", 2: "float16 or int16", 4: "float32 or int32", 8: "float64 or int64"}
        advice = "Check its dtype and shape. If it is a JPEG or PNG, use Image."
        if -1 not in shape and count and size % count == 0 and size // count in fits:
            advice = f"It would fit {fits[size // count]}."
        here = f", here {tuple(shape)}," if self._siblings else ""
        multiple = "a multiple of " if -1 in shape else ""
        raise Misfit(
            row, f"holds {size:,} bytes, but {self!r}{here} needs {multiple}{needs:,}. {advice}"
        )

    def _view(self, data: Array, shape: tuple[int, ...]) -> Array:
        array = from_buffer(data, self.dtype, shape)
        return array.byteswap(inplace=True) if self.byteorder == "big" else array

    def _encode(self, value: Any, siblings: dict[str, list[int]]) -> list[bytes]:
        array = dtypes.for_writing(value, dtypes.DTYPES[self.dtype])
        if not array.size and self.default is not None and self._default().size:
            raise ValueError("it is empty, so it would be read as the default. Leave out default=")
        if self.shape != (-1,):
            self._check_shape(array.shape)
        if isinstance(self.shape, str):
            if not array.ndim:
                raise ValueError(f'a scalar has no shape to store in "{self.shape}"')
            needed = [(self.shape, list(array.shape))]
        else:
            pairs = zip(self.shape, array.shape, strict=False)
            needed = [(dim, [size]) for dim, size in pairs if isinstance(dim, str)]
        for name, sizes in needed:
            if siblings.setdefault(name, sizes) != sizes:
                raise ValueError(f'its shape is {array.shape}, but "{name}" is {siblings[name]}')
        return [(array.byteswap() if self.byteorder == "big" else array).tobytes()]


def _is_dimension(dim: object) -> bool:
    return isinstance(dim, str) or (isinstance(dim, int) and dim >= -1)


def _stored_sizes(name: str, most: int, context: Context) -> list[list[int]]:
    """Return the sizes that each row's record holds under `name`, or those that all hold."""
    column = context.sibling(name)
    first = column.values[: column.width]
    if column.width is not None and column.values.tobytes() == first.tobytes() * len(column.counts):
        rows = [first.tolist()]
    else:
        by_record = split(column.values.tolist(), column.counts)
        rows = [by_record[record] for record in context.owners.tolist()]
    for row, found in enumerate(rows):
        if not found or len(found) > most or min(found) < 0:
            has = f"holds {found!r:.60}" if found else "is missing or empty"
            if len(found) > MAX_RANK:
                has = f"holds over {MAX_RANK} dimensions, the limit"
            raise Misfit(row, f'takes its shape from "{name}", which {has}. Correct shape=.')
    return rows
