"""A batch's arrays as a few buffers, which is how they travel to a process or a device.

A large array is a buffer of its own, usually the block that it was parsed into. So keeping a
batch's labels does not keep its images. The small arrays are copied into one shared buffer.
"""

import functools
import math
from collections.abc import Callable
from operator import attrgetter
from typing import Any, TypeAlias

import numpy as np
import torch

from ... import codec
from ...codec import memory
from ...codec.interface import Array
from ...features import dtypes
from ...features.columns import memory_order

Forms: TypeAlias = tuple[tuple[np.dtype[Any], tuple[int, ...]], ...]
"""The dtype and shape of each array of a batch."""
Axes: TypeAlias = tuple[tuple[int, tuple[int, ...]], ...]
"""The number of each array that is not contiguous, and the axes that restore its memory format."""

_ALIGNMENT = 256  # As CUDA aligns its own blocks. Some kernels round by alignment.
_PADDING = np.zeros(_ALIGNMENT, np.uint8)
_form = attrgetter("dtype", "shape")


class Layout:
    """Where arrays of some forms lie. Batches mostly have the same forms, and so share one."""

    def __init__(self, forms: Forms, axes: Axes) -> None:
        self.forms, self.axes = forms, axes
        sizes = [math.prod(shape) * dtype.itemsize for dtype, shape in forms]
        self.large = [i for i, size in enumerate(sizes) if size >= memory.SMALL]
        self.small = [i for i, size in enumerate(sizes) if size < memory.SMALL]
        self.small.sort(key=lambda i: forms[i][0].num)  # So a device splits them with few gaps.
        self._sizes = [sizes[i] for i in self.small]

        # The shared buffer has each small array, and after it some padding: [arrays, 2].
        padded = [(size, -size % _ALIGNMENT) for size in self._sizes]
        lengths = np.array(padded or [(0, _ALIGNMENT)])
        self.size = int(lengths.sum())
        self._offsets = (lengths.sum(1).cumsum() - lengths.sum(1)).tolist()[: len(self.small)]
        sources = np.full_like(lengths, len(self.small))
        sources[:, 0] = np.arange(len(lengths))
        self._spans = sources.ravel(), np.zeros(lengths.size, np.int64), lengths.ravel()
        self._splits: dict[torch.dtype, tuple[list[int], dict[int, int]]] | None = None

    def fill(self, shared: Array, arrays: list[Array]) -> None:
        """Copy the small ones among `arrays` into the shared buffer."""
        sources = [*map(arrays.__getitem__, self.small), _PADDING]
        codec.active().collect(sources, *self._spans, shared, 1)

    def arrays(self, shared: Any, *large: Array) -> list[Array]:
        """Return the batch's arrays. The small ones are copied out of the shared buffer."""
        arrays: list[Any] = [None] * len(self.forms)
        for i, offset in zip(self.small, self._offsets, strict=True):
            dtype, shape = self.forms[i]
            arrays[i] = np.ndarray(shape, dtype, shared, offset).copy()
        for i, buffer in zip(self.large, large, strict=True):
            dtype, shape = self.forms[i]
            arrays[i] = np.ndarray(shape, dtype, buffer)
        for i, order in self.axes:
            arrays[i] = arrays[i].transpose(order)
        return arrays

    def tensors(self, shared: torch.Tensor, *large: torch.Tensor) -> list[torch.Tensor]:
        """Return the batch's tensors, given copies of its buffers on a device.

        Nearly every torch call lets go of the GIL, so one split makes all the views of a dtype.
        An "unsafe" split gives each its own version counter, so that autograd tells them apart.
        `data` does the same for a view.
        """
        tensors: list[Any] = [None] * len(self.forms)
        for i, tensor in zip(self.large, large, strict=True):
            tensors[i] = tensor
        self._splits = self._splits or self._plan_splits()
        for dtype, (lengths, piece_of) in self._splits.items():
            pieces = shared.view(dtype).unsafe_split_with_sizes(lengths)
            for i, piece in piece_of.items():
                shape = self.forms[i][1]
                tensors[i] = pieces[piece] if len(shape) == 1 else pieces[piece].view(shape).data
        for i, order in self.axes:
            tensors[i] = tensors[i].permute(order).data
        return tensors

    def _plan_splits(self) -> dict[torch.dtype, tuple[list[int], dict[int, int]]]:
        """By dtype, return the lengths that split the shared buffer, and each array's piece."""
        splits: dict[np.dtype[Any], tuple[list[int], dict[int, int]]] = {}
        ends: dict[np.dtype[Any], int] = {}
        for i, offset, size in zip(self.small, self._offsets, self._sizes, strict=True):
            dtype = self.forms[i][0]
            lengths, piece_of = splits.setdefault(dtype, ([], {}))
            if gap := offset - ends.get(dtype, 0):
                lengths.append(gap // dtype.itemsize)
            piece_of[i], ends[dtype] = len(lengths), offset + size
            lengths.append(size // dtype.itemsize)
        for dtype, (lengths, _) in splits.items():
            lengths.append((self.size - ends[dtype]) // dtype.itemsize)
        return {getattr(torch, dtypes.name_of(dtype)): split for dtype, split in splits.items()}


layout_of = functools.lru_cache(16)(Layout)


def pack(
    arrays: list[Array], adopt: Callable[[Array], bool], reserve: Callable[[int], Array]
) -> tuple[Layout, list[Array]]:
    """Return arrays as buffers in a pool that a process or a device can read, the shared one first.

    `adopt` says whether a large array lies in the pool already, and can travel where it is. All
    others are copied into bytes that `reserve` gives.
    """
    arrays, axes = list(arrays), []
    for i, array in enumerate(arrays):
        if not array.flags.c_contiguous:  # As `Tensor.to` does, keep any memory format.
            order = memory_order(array)
            arrays[i] = np.ascontiguousarray(array.transpose(order))
            axes.append((i, tuple(np.argsort(order).tolist())))
    layout, large = layout_of(tuple(map(_form, arrays)), tuple(axes)), []
    for array in map(arrays.__getitem__, layout.large):
        if adopt(array):
            large.append(array)
        else:
            large.append(np.ndarray(array.shape, array.dtype, reserve(array.nbytes)))
            large[-1][...] = array
    layout.fill(shared := reserve(layout.size), arrays)
    return layout, [shared, *large]


def address_of(array: Array) -> int:
    return array.__array_interface__["data"][0]  # type: ignore[no-any-return]
