"""A batch's tensors as a few flat buffers, which is how they travel to a process or a device.

A large tensor has a buffer of its own, usually the one that it was parsed into. So keeping a
batch's labels does not keep its images. The small ones share the first buffer.
"""

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import numpy as np
import torch

from ...codec import memory
from ...codec.interface import Array
from ...features.dtypes import DTYPES
from .tensors import NAMES, to_array

_B = TypeVar("_B")

Slot: TypeAlias = tuple[int, int, str, tuple[int, ...], tuple[int, ...] | None]
"""A tensor's buffer, offset, dtype, shape and any unusual strides. Plain, to pickle quickly."""


def pack(
    tensors: list[torch.Tensor],
    adopt: Callable[[torch.Tensor], _B | None],
    reserve: Callable[[int], tuple[_B, Array]],
    alignment: int,
) -> tuple[list[Slot], list[_B]]:
    """`adopt` gives the buffer that a tensor already lies in. `reserve` gives one to fill."""
    slots: list[Slot] = []
    large: list[_B] = []
    small, size = [], 0
    for tensor in tensors:
        # As `Tensor.to` does, keep the order of the dimensions, and so any memory format.
        strides = None
        if not tensor.is_contiguous():
            strides = torch.empty_like(tensor, device="meta").stride()
        form = NAMES[tensor.dtype], tuple(tensor.shape), strides
        if tensor.nbytes < memory.SMALL:
            slots.append((0, size, *form))
            small.append((slots[-1], tensor))
            size += -(-tensor.nbytes // alignment) * alignment
            continue
        slots.append((len(large) + 1, 0, *form))
        buffer = adopt(tensor) if strides in (None, tensor.stride()) else None
        if buffer is None:
            buffer, array = reserve(tensor.nbytes)
            view(array, slots[-1])[...] = to_array(tensor)
        large.append(buffer)
    shared, array = reserve(max(size, alignment))
    for slot, tensor in small:
        view(array, slot)[...] = to_array(tensor)
    return slots, [shared, *large]


def view(buffer: Any, slot: Slot) -> Array:
    _, offset, name, shape, strides = slot
    dtype = DTYPES[name]
    in_bytes = strides and [stride * dtype.itemsize for stride in strides]
    return np.ndarray(shape, dtype, buffer, offset, in_bytes)


def view_on_device(buffer: torch.Tensor, slot: Slot) -> torch.Tensor:
    _, offset, name, shape, strides = slot
    typed = buffer.view(getattr(torch, name))
    strides = strides or _contiguous(shape)
    # `data` gives each its own version counter, so that autograd tells them apart.
    return typed.as_strided(shape, strides, offset // typed.itemsize).data


def _contiguous(shape: tuple[int, ...]) -> tuple[int, ...]:
    strides = [1] * len(shape)
    for i in reversed(range(len(shape) - 1)):
        strides[i] = strides[i + 1] * max(shape[i + 1], 1)
    return tuple(strides)
