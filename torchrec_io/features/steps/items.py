"""What one step of a feature holds, and how steps become a window."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...codec import memory
from ...codec.interface import Allocate, Array
from ..blob import Blob
from ..fixed import Fixed
from ..image import Image
from ..raw import Raw
from ..sequences import FeatureList, VarLen
from ..spec import Spec
from ..tfds.specs import EncodedTensor, Nested, Viewed
from ..tfds.text import Texts, as_text
from ..values import Misfit, Values, nested, rows_of, stack

# For values that no spec has decoded. Only the way in which these two batch matters.
STACKED, LISTED = Fixed("int64"), Raw("uint8", stack=False)


@dataclass(frozen=True, eq=False, repr=False)
class EmptyGroup(Fixed):
    """Stands for a dict without features, which a list of fields could not describe."""

    def _batch(self, values: Values, allocate: Allocate) -> Any:
        return {}


def is_sequence(spec: Spec) -> bool:
    if isinstance(spec, Viewed):
        return spec.shape is None and is_sequence(spec.spec)
    return isinstance(spec, VarLen | FeatureList | Nested)


def is_image(spec: Spec) -> bool:
    if isinstance(spec, Viewed | Nested):
        return is_image(spec.spec)
    if isinstance(spec, VarLen | FeatureList):
        return is_image(spec._item)
    return isinstance(spec, Image)


def item_of(spec: Spec) -> Spec | None:
    """Return the spec of one step of a sequence, or None if it can only be decoded whole."""
    if isinstance(spec, Nested):
        return None if spec.lengths else item_of(spec.spec)
    if isinstance(spec, Viewed):
        inner = item_of(spec.spec)
        return None if inner is None else Viewed(inner, spec.dtype)
    assert isinstance(spec, VarLen | FeatureList)
    item = spec._item
    if isinstance(item, EncodedTensor) and item.shape_key:
        return None
    if isinstance(item, Blob) and item._shape != () and item.pad is None and spec.pad is not None:
        return replace(item, pad=spec.pad)
    return as_text(item) if isinstance(spec, Texts) else item


def width_of(spec: Spec) -> int:
    """Return how many values, or steps of a feature list, one step of a sequence is."""
    if isinstance(spec, Viewed | Nested):
        return width_of(spec.spec)
    return math.prod(spec.shape) if isinstance(spec, VarLen) else 1


def window_spec(item: Spec) -> Spec:
    """Return what batches windows of these items."""
    return item if item._stacks and not isinstance(item, VarLen) else LISTED


class Room:
    """Allocates for `count` steps that will fill `places`, with space after them for repeats."""

    def __init__(self, allocate: Allocate, count: int, places: int) -> None:
        self.allocate, self._count, self._places = allocate, count, places
        self.whole: Array | None = None

    def __call__(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        if self._count == self._places:
            return self.allocate(shape, dtype)
        if (size := math.prod(shape)) % self._count:  # It cannot be the result.
            return memory.empty(shape, dtype)
        self.whole = self.allocate((size // self._count * self._places,), dtype)
        return self.whole[:size].reshape(shape)


def as_windows(values: Values, item: Spec, slots: Array | None, blank: Array, room: Room) -> Values:
    """Arrange steps as `[B, W]`, the shape of `blank`, which marks the places that get zeros.

    Place i takes step `slots[i]`. Without `slots` the steps are in place, and are not copied.
    """
    stacks = window_spec(item)._stacks
    if isinstance(values, np.ndarray) and stacks:
        if slots is not None:
            values = _repeated(values, item, slots, room)
        windows = values.reshape(*blank.shape, *values.shape[1:])
        if blank.any():
            windows[blank] = np.zeros((), windows.dtype)
        return windows
    steps = rows_of(values)
    if slots is not None:  # Editing one in place must not change another.
        steps = [copied(steps[slot]) for slot in slots.tolist()]
    for place in np.flatnonzero(blank).tolist():
        steps[place] = steps[place][:0] if isinstance(item, VarLen) else _zeros(steps[place])
    groups = nested(steps, blank.shape[1:])
    if stacks:
        for row, group in enumerate(groups):
            try:
                groups[row] = stack(group, getattr(item, "pad", None), _strided(item, np.empty))
            except Misfit as misfit:
                raise Misfit(row, f"in one window {misfit.problem}") from None
    return groups


def _strided(item: Spec, allocate: Allocate) -> Allocate:
    return item._allocator(allocate) if isinstance(item, Blob) else allocate


def _repeated(values: Array, item: Spec, slots: Array, room: Room) -> Array:
    """Return `values[slots]`: in place, if the steps were decoded into the start of `room`."""
    shape = len(slots), *values.shape[1:]
    if (whole := room.whole) is not None and whole.nbytes == len(slots) * values[0].nbytes:
        in_room = _strided(item, lambda shape, dtype: whole.view(dtype).reshape(shape))
        out = in_room(shape, values.dtype)
        if (out.ctypes.data, out.strides) == (values.ctypes.data, values.strides):
            moved = np.flatnonzero(slots != np.arange(len(slots)))
            out[moved] = out[slots[moved]]
            return out
    out = _strided(item, room.allocate)(shape, values.dtype)
    out[...] = values[slots]
    return out


def copied(value: Any) -> Any:
    if isinstance(value, list):
        is_text = value and isinstance(value[0], str | bytes)
        return value.copy() if is_text else list(map(copied, value))
    return value.copy("K") if isinstance(value, np.ndarray) else value


def _zeros(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_zeros, value))
    return np.zeros_like(value) if isinstance(value, np.ndarray) else type(value)()
