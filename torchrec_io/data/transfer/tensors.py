"""Finding a batch's tensors, and going between them and NumPy's arrays without copying."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

from ...codec import memory
from ...codec.interface import Array
from ...features.dtypes import BFLOAT16, DTYPES
from ...features.values import Flat
from ..compat.torch import keep_alive
from ..ragged import Ragged

NAMES = {getattr(torch, name): name for name in DTYPES}


def to_tensor(array: Array) -> torch.Tensor:
    is_bfloat16 = array.dtype.kind == "V"
    tensor = torch.from_numpy(array.view(np.int16) if is_bfloat16 else array)
    if array.nbytes >= memory.SMALL:
        # Sharing a tensor moves its storage and lets go of the array. Its memory would then be
        # recycled under any `tensor.numpy()` from before.
        keep_alive(tensor, array)
    return tensor.view(torch.bfloat16) if is_bfloat16 else tensor


def to_torch(value: Any) -> Any:
    """Convert a sample's or a batch's value, which may be lists of arrays or of strings."""
    if isinstance(value, np.ndarray):
        return to_tensor(value)
    if isinstance(value, Flat):
        return Ragged(to_tensor(value.values), to_tensor(value.offsets))
    if isinstance(value, list):
        return value.copy() if are_strings(value) else list(map(to_torch, value))
    return value


def are_strings(items: list[Any]) -> bool:
    """Whether a list, or lists of one depth, hold only strings. A batch may have 100,000."""
    while (kinds := set(map(type, items))) == {list}:
        items = list(chain.from_iterable(items))
    return kinds <= {bytes, str}


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """Rebuild nested containers, dataclasses among them, with `function` applied to the rest.

    Lists of strings are left as they are.
    """
    if isinstance(tree, torch.Tensor | bytes | str):
        return function(tree)
    if type(tree) is list and are_strings(tree):
        return tree
    if isinstance(tree, Ragged):
        return Ragged(function(tree.values), function(tree.offsets))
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
                object.__setattr__(
                    clone, field.name, map_leaves(function, getattr(tree, field.name))
                )
        return clone
    return function(tree)


def is_plain(value: Any) -> bool:
    """Whether a value is a tensor that NumPy can view without losing anything."""
    return (
        type(value) is torch.Tensor
        and value.is_cpu
        and value.dtype in NAMES
        and value.layout is torch.strided
        and not (value.requires_grad or value.is_nested or value.is_conj() or value.is_neg())
    )


def to_array(tensor: torch.Tensor) -> Array:
    if tensor.dtype is torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(BFLOAT16)
    return tensor.numpy()
