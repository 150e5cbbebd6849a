"""Between the NumPy arrays of the lower layers and tensors, without copying."""

from typing import Any

import numpy as np
import torch
from torch.utils._pytree import register_pytree_node

from ...codec import memory
from ...codec.interface import Array
from ...features.dtypes import BFLOAT16, DTYPES
from ...features.values import Flat
from ..ragged import Ragged

NAMES = {getattr(torch, name): name for name in DTYPES}


def to_tensor(array: Array) -> torch.Tensor:
    is_bfloat16 = array.dtype.kind == "V"
    tensor = torch.from_numpy(array.view(np.int16) if is_bfloat16 else array)
    if array.nbytes >= memory.SMALL:
        # Sharing a tensor moves its storage and lets go of the array. Its memory would then be
        # recycled under any `tensor.numpy()` from before.
        tensor.untyped_storage()._source = array  # type: ignore[attr-defined]
    return tensor.view(torch.bfloat16) if is_bfloat16 else tensor


def to_torch(value: Any) -> Any:
    """Convert a sample's or a batch's value, which may be lists of arrays or of strings."""
    if isinstance(value, np.ndarray):
        return to_tensor(value)
    if isinstance(value, Flat):
        return Ragged(to_tensor(value.values), to_tensor(value.offsets))
    if isinstance(value, list):
        return [item if isinstance(item, bytes | str) else to_torch(item) for item in value]
    return value


def register_like(kind: type, plain: type) -> None:
    """Have PyTorch's tree functions, and so torchvision's transforms, see `kind` as `plain`."""

    def flatten(tree: Any) -> tuple[list[Any], Any]:
        return (list(tree.values()), list(tree)) if plain is dict else (list(tree), None)

    def unflatten(values: Any, names: Any) -> Any:
        return plain(zip(names, values, strict=True) if plain is dict else values)

    register_pytree_node(kind, flatten, unflatten)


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
