"""Going between NumPy's arrays and tensors without copying, and finding those in a batch."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

from ...codec.interface import Array
from ...features.dtypes import BFLOAT16
from ...features.values import Flat
from ..compat.torch import keep_alive
from ..ragged import Ragged


def view_as_tensor(array: Array) -> torch.Tensor:
    """Like `torch.from_numpy`, for our bfloat16 too."""
    if array.dtype.kind == "V":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def to_tensors(arrays: list[Array]) -> list[torch.Tensor]:
    """Return tensors for the user, which view these arrays."""
    try:
        tensors = list(map(torch.from_numpy, arrays))
    except TypeError:
        tensors = list(map(view_as_tensor, arrays))
    # Sharing a tensor moves its storage and lets go of the array. Its memory would then be reused
    # under any `tensor.numpy()` from before.
    keep_alive(tensors, arrays)
    return tensors


def to_torch(value: Any) -> Any:
    """Convert a sample's or a column's value, which may be lists of arrays or of strings."""
    if isinstance(value, np.ndarray):
        return to_tensors([value])[0]
    if isinstance(value, Flat):
        return Ragged(*to_tensors([value.values, value.offsets]))
    if isinstance(value, list):
        return value.copy() if are_strings(value) else list(map(to_torch, value))
    return value


def to_array(tensor: torch.Tensor) -> Array:
    if tensor.dtype is torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(BFLOAT16)
    return tensor.numpy()


def plain_arrays(values: list[Any]) -> list[Array] | None:
    """Return views of these values, if all are tensors that NumPy can view without any loss."""
    if all([type(value) is torch.Tensor and not value.requires_grad for value in values]):  # noqa: C419
        # NumPy refuses a tensor that is sparse, nested, conjugated, on a device or of a rare dtype.
        with suppress(TypeError, RuntimeError):
            return list(map(to_array, values))
    return None


def are_strings(items: list[Any]) -> bool:
    """Whether a list, or lists of one depth, hold only strings. A batch may have 100,000."""
    while (kinds := set(map(type, items))) == {list}:
        items = list(chain.from_iterable(items))
    return kinds <= {bytes, str}


class _Slot:
    """This class itself marks where an array belongs in a `FlatBatch`'s template."""


_LEAVES = frozenset({np.ndarray, torch.Tensor, bytes, str, type})


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """Rebuild nested containers, dataclasses among them, with `function` applied to the rest.

    Lists of strings are left as they are.
    """
    if type(tree) in _LEAVES:
        return function(tree)
    if type(tree) is Ragged or type(tree) is Flat:
        return Ragged(function(tree.values), function(tree.offsets))
    if type(tree) is list and are_strings(tree):
        return tree
    if isinstance(tree, PackedSequence):  # Its batch sizes must stay on the CPU.
        data, *indices = map(function, (tree.data, tree.sorted_indices, tree.unsorted_indices))
        return type(tree)(data, tree.batch_sizes, *indices)
    if isinstance(tree, Mapping):
        items = {name: map_leaves(function, value) for name, value in tree.items()}
        if type(tree) is dict or not isinstance(tree, MutableMapping):
            return items
        clone: Any = copy.copy(tree)
        for name, value in items.items():
            clone[name] = value
        return clone
    if isinstance(tree, tuple) and hasattr(tree, "_fields"):
        return type(tree)(*(map_leaves(function, item) for item in tree))
    if isinstance(tree, list | tuple):
        return (list if isinstance(tree, list) else tuple)(map_leaves(function, x) for x in tree)
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        clone = copy.copy(tree)  # Not `replace`, which would run __post_init__ again.
        for field in dataclasses.fields(tree):
            if hasattr(tree, field.name):
                value = map_leaves(function, getattr(tree, field.name))
                object.__setattr__(clone, field.name, value)
        return clone
    return function(tree)


@dataclasses.dataclass(slots=True)
class FlatBatch:
    """A finished batch whose tensors have not been made yet. Batches travel in this form."""

    arrays: list[Array]
    names: list[Any] | None = None
    """The keys, if the batch is a dict of the arrays alone, which is quicker to fill."""
    template: Any = None
    """Any other batch, with a slot in place of each array."""
    has_other_tensors: bool = False
    """Whether the template still holds tensors: sparse ones, say, or ones on a device."""

    @staticmethod
    def of(tree: Any, kind: type) -> "FlatBatch":
        """Flatten a batch whose values are of this `kind`: the arrays of columns, or tensors."""
        to_arrays: Callable[[list[Any]], Any] = plain_arrays if kind is torch.Tensor else list
        is_flat_dict = type(tree) is dict and set(map(type, tree.values())) == {kind}
        if is_flat_dict and (arrays := to_arrays(list(tree.values()))):
            return FlatBatch(arrays, list(tree))
        flat = FlatBatch([])

        def take(leaf: Any) -> Any:
            if isinstance(leaf, kind):
                if arrays := to_arrays([leaf]):
                    flat.arrays += arrays
                    return _Slot
                flat.has_other_tensors = True
            return leaf

        flat.template = map_leaves(take, tree)
        return flat

    def filled(self, tensors: list[torch.Tensor]) -> Any:
        """Return the batch, with one of these tensors in place of each array."""
        if self.names:
            return dict(zip(self.names, tensors, strict=True))
        rest = iter(tensors)
        return map_leaves(lambda leaf: next(rest) if leaf is _Slot else leaf, self.template)


def with_tensors(batch: Any) -> Any:
    """Make a `FlatBatch`'s tensors on the CPU. Any other batch has them already."""
    return batch.filled(to_tensors(batch.arrays)) if type(batch) is FlatBatch else batch
