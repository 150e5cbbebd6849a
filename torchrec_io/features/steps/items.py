"""Arranges the decoded steps of a feature into windows."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...codec import memory
from ...codec.interface import Allocate, Array
from ..fixed import Fixed
from ..raw import Raw
from ..spec import Spec
from ..values import Misfit, Values, nested, rows_of, stack

# Stand-in specs for values that no spec has decoded: one stacks them, and one makes a list.
STACKED, LISTED = Fixed("int64"), Raw("uint8", stack=False)


@dataclass(frozen=True, eq=False, repr=False)
class EmptyGroup(Fixed):
    """A stand-in spec for an empty dict in a sample, which has no fields to describe it."""

    def _batch(self, values: Values, allocate: Allocate) -> Any:
        return {}


def window_spec(item: Spec) -> Spec:
    """Return the spec that batches windows, given the spec of one step."""
    return item if item._stacks and not item._is_sequence else LISTED


class WindowBuffer:
    """An allocator for `count` distinct steps, which over-allocates to hold `places` steps.

    A window at an episode's edge repeats steps. They are decoded once, and then copied in place.
    """

    def __init__(self, allocate: Allocate, count: int, places: int) -> None:
        self.allocate, self._count, self._places = allocate, count, places
        self.block: Array | None = None

    def __call__(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        if self._count == self._places:
            return self.allocate(shape, dtype)
        if (size := math.prod(shape)) % self._count:  # Not an array of steps, so not the result.
            return memory.empty(shape, dtype)
        self.block = self.allocate((size // self._count * self._places,), dtype)
        return self.block[:size].reshape(shape)


def as_windows(
    values: Values, item: Spec, slots: Array | None, blank: Array, buffer: WindowBuffer
) -> Values:
    """Arrange steps as `[B, W]`, the shape of `blank`, which marks the places that get zeros.

    Place i takes step `slots[i]`. Without `slots` the steps are in place, and are not copied.
    """
    stacks = window_spec(item)._stacks
    if isinstance(values, np.ndarray) and stacks:
        if slots is not None:
            values = _repeated(values, item, slots, buffer)
        windows = values.reshape(*blank.shape, *values.shape[1:])
        if blank.any():
            windows[blank] = np.zeros((), windows.dtype)
        return windows
    steps = rows_of(values)
    if slots is not None:  # Editing one in place must not change another.
        steps = [copied(steps[slot]) for slot in slots.tolist()]
    for place in np.flatnonzero(blank).tolist():
        steps[place] = steps[place][:0] if item._is_sequence else _zeros(steps[place])
    groups = nested(steps, blank.shape[1:])
    if stacks:
        for row, group in enumerate(groups):
            try:
                groups[row] = stack(group, getattr(item, "pad", None), item._allocator(np.empty))
            except Misfit as misfit:
                raise Misfit(row, f"in one window {misfit.problem}") from None
    return groups


def _repeated(values: Array, item: Spec, slots: Array, buffer: WindowBuffer) -> Array:
    """Return `values[slots]`: in place, if the steps were decoded into the start of `buffer`."""
    shape = len(slots), *values.shape[1:]
    if (block := buffer.block) is not None and block.nbytes == len(slots) * values[0].nbytes:
        in_buffer = item._allocator(lambda shape, dtype: block.view(dtype).reshape(shape))
        out = in_buffer(shape, values.dtype)
        if (out.ctypes.data, out.strides) == (values.ctypes.data, values.strides):
            moved = np.flatnonzero(slots != np.arange(len(slots)))
            out[moved] = out[slots[moved]]
            return out
    out = item._allocator(buffer.allocate)(shape, values.dtype)
    out[...] = values[slots]
    return out


def copied(value: Any) -> Any:
    """Return a deep copy of an array, a string, or nested lists of them."""
    if isinstance(value, list):
        is_text = value and isinstance(value[0], str | bytes)
        return value.copy() if is_text else list(map(copied, value))
    return value.copy("K") if isinstance(value, np.ndarray) else value


def _zeros(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_zeros, value))
    return np.zeros_like(value) if isinstance(value, np.ndarray) else type(value)()
