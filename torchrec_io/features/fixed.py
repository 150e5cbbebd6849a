"""The `Fixed` spec, for a feature with the same number of values in every record."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any

from ..codec.interface import Array, Column, Misfit
from . import dtypes, lists
from .spec import Context, Spec, Stored, as_shape, check_default, derived, frozen, is_positive
from .values import Values, nested


@dataclass(frozen=True, eq=False, repr=False)
class Fixed(Spec):
    """Exactly `prod(shape)` values. A sample has `shape`, and a batch `[B, *shape]`.

    Args:
        dtype: A torch or NumPy dtype, or its name. Integers and bool read an `int64_list`, and
            floats a `float_list`. `bytes` and `str` read a `bytes_list`, and batch as a list.
        shape: The shape of a sample.
        default: Serves for a missing, kind-less or empty feature. A scalar is broadcast.
        key: The name in the file, if it is not the name in `features`.

    Examples:
        >>> tio.TFRecordDataset("train.tfrecord", {"label": tio.Fixed(torch.int64)})[3]
        {'label': tensor(3)}
    """

    dtype: Any
    shape: Any = ()
    _: KW_ONLY
    default: Any = None

    _kind = derived(lambda self: lists.kind_of(self.dtype))
    _stacks = derived(lambda self: self.dtype in dtypes.DTYPES)
    _is_dense = True
    _form = derived(lambda self: self._fixed_form() if self.dtype in ("int64", "float32") else None)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set("dtype", dtypes.name_of(self.dtype))
        rule = "dimensions must be positive. Use VarLen where the number of values varies"
        self._set("shape", as_shape(self.shape, is_positive, rule))
        self._set("default", frozen(self.default))
        lists.kind_of(self.dtype)  # Raises for a dtype that no list holds.
        check_default(self)

    def _default(self) -> Any:
        """Return the default as the flat values of one row."""
        size = math.prod(self.shape)
        values: Any
        if self._stacks:
            values = dtypes.exactly(self.default, dtypes.DTYPES[self.dtype]).reshape(-1)
        else:
            values = lists.flat_strings(self.default)[0]
            values = [value.decode() for value in values] if self.dtype == "str" else values
        if len(values) != size and isinstance(self.default, tuple):
            raise ValueError(f"it has {len(values)} values, not {size}")
        return values if self._stacks else values * (size // len(values))

    def _decode(self, column: Column, context: Context) -> Values:
        size, rows = math.prod(self.shape), len(column.counts)
        present = None if column.width == size or not rows else self._present(column.counts, size)
        if not self._stacks:
            strings = lists.read_strings(column, self.dtype, self._errors)
            if present is not None:
                found, default = iter(nested(strings, [size])), self._default()
                strings = [s for has in present for s in (next(found) if has else default)]
            return nested(strings, self.shape)
        values = lists.read_numbers(column, self.dtype)
        if present is not None:
            full = context.allocate((rows, size), values.dtype)
            full[~present] = self._default()
            full[present] = values.reshape(-1, size)
            values = full
        return values.reshape(rows, *self.shape)

    def _present(self, counts: Array, size: int) -> Array:
        """Return which rows have their values, if the default serves for all the others."""
        present: Array = counts == size
        bad = ~present if self.default is None else ~present & (counts != 0)
        if not bad.any():
            return present
        row = int(bad.argmax())
        if counts[row] == 0:
            raise Misfit(row, "has no value.", missing=True)
        found = "1 value" if counts[row] == 1 else f"{counts[row]:,} values"
        raise Misfit(
            row,
            f"holds {found}, but {self!r} needs {size:,}. Correct the shape, or use VarLen if the "
            "number varies.",
        )

    def _encode(self, value: Any, siblings: dict[str, list[int]]) -> Stored:
        stored, shape = lists.write(value, self.dtype, self._errors)
        # Flat values are unambiguous. Any other shape may be a transposed one.
        if len(stored) != math.prod(self.shape) or (len(shape) > 1 and shape != self.shape):
            raise ValueError(f"its shape is {shape}, not {self.shape}")
        return stored
