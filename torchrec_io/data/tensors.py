"""Between the NumPy arrays of the lower layers and tensors, without copying."""

from typing import Any

import numpy as np
import torch

from ..codec.interface import Array
from ..features.dtypes import BFLOAT16, DTYPES
from ..features.values import Flat
from .ragged import Ragged

NAMES = {getattr(torch, name): name for name in DTYPES}


def to_tensor(array: Array) -> torch.Tensor:
    if array.dtype.kind == "V":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def to_torch(value: Any) -> Any:
    """Convert a sample's or a batch's value, which may be lists of arrays or of strings."""
    if isinstance(value, np.ndarray):
        return to_tensor(value)
    if isinstance(value, Flat):
        return Ragged(to_tensor(value.values), to_tensor(value.offsets))
    if isinstance(value, list):
        return [item if isinstance(item, bytes | str) else to_torch(item) for item in value]
    return value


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
